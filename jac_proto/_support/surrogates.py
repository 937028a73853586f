"""Mending an emoji that a stream has cut in two, as JavaScript servers do."""


def mended(text: str) -> str:
    """`text` with each pair of surrogates made whole. One that has no partner becomes U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


class Mender:
    """Makes each piece of one streamed text printable: a first half waits for its second."""

    __slots__ = ("held",)

    def __init__(self) -> None:
        self.held = ""
        """The half that waits. While there is none, a piece without surrogates needs no `mend`."""

    def mend(self, piece: str) -> str:
        """What can be shown now."""
        text, self.held = self.held + piece, ""
        if "\ud800" <= text[-1:] <= "\udbff":
            text, self.held = text[:-1], text[-1]
        return mended(text)

    def rest(self) -> str:
        """What is left to show when the text has ended."""
        text, self.held = self.held, ""
        return mended(text)
