"""Writes to a terminal safely. A peer's text could otherwise move the cursor or fake a line."""

import os
import re
import sys

# This matches controls other than tab and newline, direction overrides, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_BREAK = re.compile("[\t\n\u2028\u2029]")


class UsageError(Exception):
    """The command line is wrong."""


def printable(text: str) -> str:
    """Return `text` with everything that a terminal would act on spelled out, as in `\\x1b`."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    """Return `text` printable and on one line. Inner spaces stay, since a file name has them."""
    return " ".join(filter(None, [part.strip(" ") for part in _BREAK.split(printable(text))]))


def complain(message: str) -> None:
    """Name the cause of a failure on stderr."""
    print(f"jac-proto: {one_line(message)}", file=sys.stderr)


def key_hint(error: Exception) -> str:
    """Return the words to add to `error` if it is about the key."""
    # Errors of both protocols have a status, and importing them all would slow every command.
    if getattr(error, "status", None) != 401 or hasattr(error, "model_code"):
        return ""  # The status of a turn's error is the model's, which has a key of its own.
    return " (check JAC_API_KEY)" if os.environ.get("JAC_API_KEY") else " (set JAC_API_KEY)"
