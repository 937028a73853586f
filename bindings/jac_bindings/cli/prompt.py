"""Reads questions from a terminal, and takes a pasted block as one.

Where readline and the terminal both have bracketed paste, the block arrives inside one line of
`input`. Elsewhere a paste looks like very fast typing. So when a line is complete, we also take all
that follows it without a pause. If that ends in the middle of a line, the user finishes the line.

A terminal that edits lines itself does not show us an unfinished one, and cuts a long one short.
Its line editing is therefore off while we take the rest of a block.
"""

import codecs
import locale
import os
import re
import sys
from collections.abc import Iterator

from jac_bindings.cli.terminal import complain, printable

END_OF_INPUT = "Ctrl-Z then Enter" if sys.platform == "win32" else "Ctrl-D"

_PAUSE = 0.1  # The seconds without input that end a block.
_CUT_LINE = 4095  # The bytes that Linux keeps of a longer line.
_PASTE_MARKS = re.compile("\x1b\\[20[01]~")
# Once line editing is off, a Ctrl-D that was typed earlier reads as one of these.
_END_MARKS = "\0\x04"


def questions() -> Iterator[str]:
    """Yield what the user types or pastes, until the end of the input."""
    editing, more = _start_readline(), True
    while more:
        try:
            text, more = _read_block(editing)
        except EOFError:
            break
        # Ctrl-C does not leave, since it may have been meant for a turn that has just ended.
        except KeyboardInterrupt:
            print(f"\n[{END_OF_INPUT} leaves]", file=sys.stderr)
            continue
        if text.strip():
            yield text.strip("\n")
    print(file=sys.stderr)


def _start_readline() -> bool:
    """Give `input` line editing, and return False if that cannot be done."""
    # `input` would put its prompt among piped answers. In the C locale, readline takes the bytes of
    # other scripts for editing keys.
    if not sys.stdout.isatty() or codecs.lookup(locale.getencoding()).name == "ascii":
        return False
    try:
        import readline
    except ImportError:
        return False
    gnu = "libedit" not in (readline.__doc__ or "")
    if sys.platform != "win32" and gnu and os.environ.get("TERM", "dumb") != "dumb":
        readline.parse_and_bind("set enable-bracketed-paste on")
    return True


if sys.platform == "win32":
    import msvcrt

    def _read_block(editing: bool) -> tuple[str, bool]:
        """Return a question, and whether more may follow."""
        print("> ", end="", file=sys.stderr, flush=True)
        lines = [input()]
        while msvcrt.kbhit():
            lines.append(input())
        return "\n".join(lines), True

else:
    import select
    import termios

    def _read_block(editing: bool) -> tuple[str, bool]:
        """Return a question, and whether more may follow."""
        text, prompt, cut = "", "> ", False
        while not text.endswith("\n"):
            if editing:
                text += input(prompt) + "\n"
            else:
                print(prompt, end="", file=sys.stderr, flush=True)
                select.select([sys.stdin], [], [])
            data = _read_until_pause(echo=not editing)
            if not (editing or data):
                raise EOFError
            cut |= not editing and _CUT_LINE in map(len, data.splitlines())
            rest = _PASTE_MARKS.sub("", data.decode(sys.stdin.encoding, "replace"))
            typed = re.sub("\r\n?", "\n", rest.rstrip(_END_MARKS))
            if editing:
                print(printable(typed), end="", flush=True)
            text, prompt = text + typed, ""
            if rest.endswith(tuple(_END_MARKS)) and text[-1:] in ("", "\n"):
                return text, False
        if cut:
            complain(f"not sent: the terminal cut a line at {_CUT_LINE} bytes; pipe the question")
            return "", True
        return text, True

    def _read_until_pause(echo: bool) -> bytes:
        """Return the input that is waiting, and all that follows it closely."""
        fd, data = sys.stdin.fileno(), bytearray()
        try:
            usual, raw = termios.tcgetattr(fd), termios.tcgetattr(fd)
        except termios.error:  # The terminal has hung up.
            raise EOFError from None
        raw[3] &= ~(termios.ICANON if echo else termios.ICANON | termios.ECHO)
        raw[6][termios.VMIN], raw[6][termios.VTIME] = 1, 0
        try:
            termios.tcsetattr(fd, termios.TCSANOW, raw)
            while select.select([fd], [], [], _PAUSE)[0] and (piece := os.read(fd, 65536)):
                data += piece
        finally:
            termios.tcsetattr(fd, termios.TCSANOW, usual)
        return bytes(data)
