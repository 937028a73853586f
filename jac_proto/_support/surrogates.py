"""Repairs text in which a stream has cut a character in two.

JavaScript stores an emoji as a pair of surrogates, and a server may send them in different pieces.
Python can neither print nor encode a lone surrogate, so the two are joined before a user sees them.
"""


def mended(text: str) -> str:
    """Return `text` with each pair of surrogates joined. A lone surrogate becomes U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


class Mender:
    """Joins the surrogate pairs that are split between the pieces of one streamed text."""

    __slots__ = ("held",)

    def __init__(self) -> None:
        self.held = ""
        """The high surrogate that ended the last piece, or an empty string.

        While it is empty, a caller may skip `mend` for a piece that has no surrogates.
        """

    def mend(self, piece: str) -> str:
        """Return the text that can be shown now. A high surrogate at its end is kept back."""
        text, self.held = self.held + piece, ""
        if "\ud800" <= text[-1:] <= "\udbff":
            text, self.held = text[:-1], text[-1]
        return mended(text)

    def rest(self) -> str:
        """Return what is left to show when the text has ended."""
        text, self.held = self.held, ""
        return mended(text)
