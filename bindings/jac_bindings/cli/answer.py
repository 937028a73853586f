"""Shows a streamed reply: the answer on stdout, and everything else on stderr."""

import sys
from typing import TextIO

from jac_bindings.cli.progress import say
from jac_bindings.cli.terminal import printable
from jac_proto.mending import Mender
from jac_proto.model import Usage


class _Text:
    """One stream of pieces. They are escaped for a terminal, and left as they are for a pipe."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._terminal = stream.isatty()
        self._mender = Mender()
        self._held = ""
        self._in_line = False

    def write(self, piece: str) -> None:
        text, self._held = self._held + self._mender.mend(piece), ""
        if text[-1:] == "\r":  # Half a CRLF waits for its other half.
            text, self._held = text[:-1], text[-1]
        self._put(text)

    def end_line(self) -> None:
        self._put(self._held + self._mender.rest())
        self._held = ""
        if self._in_line:
            self._put("\n")

    def _put(self, text: str) -> None:
        if text:
            self._in_line = not text.endswith("\n")
            self._stream.write(printable(text) if self._terminal else text)
            self._stream.flush()


class Printer:
    """One reply. Leaving its `with` block ends any open line."""

    def __init__(self) -> None:
        self.started = False
        """Whether any of the answer has been shown."""
        self._text = _Text(sys.stdout)
        self._thinking = _Text(sys.stderr)

    def __enter__(self) -> "Printer":
        return self

    def __exit__(self, *error: object) -> None:
        self._thinking.end_line()
        self._text.end_line()

    def text(self, piece: str) -> None:
        """Show a piece of the answer."""
        if piece:
            self.started = True
            self._thinking.end_line()
            self._text.write(piece)

    def thinking(self, piece: str) -> None:
        """Show a piece of the reasoning."""
        if piece:
            self._thinking.write(piece)


def show_ending(usage: Usage | None, cut_short: str | None) -> None:
    """Show what a reply cost, and why it stopped if it did so early."""
    if cut_short:
        say(f"[the answer was cut short: {cut_short}]")
    if usage and usage != Usage():
        thinking = f", {usage.thinking_tokens} of them thinking" if usage.thinking_tokens else ""
        say(f"[tokens: {usage.input_tokens} in, {usage.output_tokens} out{thinking}]")
