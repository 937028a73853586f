"""What can be wrong with a packet, and where."""

import json
from collections.abc import Iterable
from itertools import islice
from typing import Literal

import attrs

from jac_proto.errors import JacError, LimitExceeded

MAX_ISSUES = 1000
"""Issues that one step lists before it gives up, so that a report stays small."""

_MAX_QUOTE = 80
_MAX_PATH = 500


@attrs.define
class Issue:
    """One finding. `path` is a JSONPath into the keyed form, such as `$.delivery.expires_at`."""

    path: str
    code: str
    message: str
    severity: Literal["error", "warning"] = "error"

    def __str__(self) -> str:
        return f"{self.path}: {self.message} ({self.code})"


@attrs.define
class Unchecked:
    """A claim that the validator neither confirmed nor refuted, and why."""

    path: str
    reason: str


class InvalidPacket(JacError):
    """A packet could not be read, built or written. `issues` has every reason."""

    def __init__(self, issues: Iterable[Issue]) -> None:
        self.issues = capped(issues)
        super().__init__(self.issues)

    def __str__(self) -> str:
        more = len(self.issues) - 1
        return f"{self.issues[0]}, and {more} more" if more else str(self.issues[0])


def capped(issues: Iterable[Issue]) -> list[Issue]:
    """The first `MAX_ISSUES` issues, then one that says so if there are more."""
    listed = list(islice(issues, MAX_ISSUES + 1))
    if len(listed) > MAX_ISSUES:
        listed[-1] = Issue("$", "too_many_issues", f"only the first {MAX_ISSUES} are listed")
    return listed


def past_limit(error: LimitExceeded) -> InvalidPacket:
    """The refusal of a packet that is too large or too deep."""
    return InvalidPacket([Issue("$", "limit_exceeded", str(error))])


def quote(text: str) -> str:
    """A sender's text, short and escaped, for use in a message or a path."""
    short = text if len(text) <= _MAX_QUOTE else text[:_MAX_QUOTE] + "..."
    return json.dumps(short, ensure_ascii=not short.isprintable())


def child(path: str, key: str | int) -> str:
    """The path of a member or an element. Past some length it stays at an ancestor."""
    if len(path) > _MAX_PATH:
        return path
    if isinstance(key, int):
        return f"{path}[{key}]"
    plain = len(key) <= _MAX_QUOTE and key.isascii() and key.isidentifier()
    return f"{path}.{key}" if plain else f"{path}[{quote(key)}]"
