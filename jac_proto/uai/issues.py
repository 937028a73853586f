"""The values that say what is wrong with a packet, and where."""

import json
from collections.abc import Iterable
from itertools import islice
from typing import Literal

import attrs

from jac_proto.errors import JacError, LimitExceeded

MAX_ISSUES = 1000
"""The most issues that one check lists, so that a hostile packet cannot make a huge report."""

_MAX_QUOTE = 80
_MAX_PATH = 500


@attrs.define
class Issue:
    """One error or warning about a packet."""

    path: str
    """A JSONPath into the keyed form, such as `$.delivery.expires_at`."""
    code: str
    """A word for programs to act on, such as `expired`."""
    message: str
    """What is wrong, for a person to read."""
    severity: Literal["error", "warning"] = "error"
    """Only an `error` makes the packet invalid."""

    def __str__(self) -> str:
        return f"{self.path}: {self.message} ({self.code})"


@attrs.define
class Unchecked:
    """A claim of a packet that the validator has neither confirmed nor refuted."""

    path: str
    """The JSONPath of the claim."""
    reason: str
    """Why it was not checked."""


class InvalidPacket(JacError):
    """A packet could not be read, built or written.

    Args:
        issues: The reasons, of which there must be at least one.
    """

    def __init__(self, issues: Iterable[Issue]) -> None:
        self.issues = capped(issues)
        """The reasons. After the first 1,000, a last issue says that there are more."""
        super().__init__(self.issues)

    def __str__(self) -> str:
        more = len(self.issues) - 1
        return f"{self.issues[0]}, and {more} more" if more else str(self.issues[0])


def capped(issues: Iterable[Issue]) -> list[Issue]:
    """Return the first `MAX_ISSUES` issues, and then one that says so if there are more."""
    listed = list(islice(issues, MAX_ISSUES + 1))
    if len(listed) > MAX_ISSUES:
        listed[-1] = Issue("$", "too_many_issues", f"only the first {MAX_ISSUES} are listed")
    return listed


def past_limit(error: LimitExceeded) -> InvalidPacket:
    """Return the error for a packet that is too large or too deep."""
    return InvalidPacket([Issue("$", "limit_exceeded", str(error))])


def quote(text: str) -> str:
    """Return a sender's text, shortened and escaped, for use in a message or a path."""
    short = text if len(text) <= _MAX_QUOTE else text[:_MAX_QUOTE] + "..."
    return json.dumps(short, ensure_ascii=not short.isprintable())


def child(path: str, key: str | int) -> str:
    """Return the path of a member or an element. A path that is already very long does not grow."""
    if len(path) > _MAX_PATH:
        return path
    if isinstance(key, int):
        return f"{path}[{key}]"
    plain = len(key) <= _MAX_QUOTE and key.isascii() and key.isidentifier()
    return f"{path}.{key}" if plain else f"{path}[{quote(key)}]"
