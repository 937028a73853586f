"""Whether to send a failed request again, and when."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Literal, TypeAlias

import attrs

from jac_proto.errors import ConnectionLost, JacError
from jac_proto.pacing import backoff
from jac_proto.responses.errors import ResponseCut, ResponseError, StatusError
from jac_proto.responses.operation import Operation
from jac_proto.responses.stream import EventReader

Shown: TypeAlias = Literal["events", "text", "nothing"]
"""What the caller has seen of a reply that it must not be given twice."""


@attrs.frozen(kw_only=True)
class RetryPolicy:
    """Retries a lost connection and the statuses 408, 409, 429 and 5xx. Times are in seconds."""

    retries: int = 2
    first_wait: float = 0.5
    longest_wait: float = 8.0
    longest_retry_after: float = 120.0
    """If the server asks for a longer wait than this, the request fails at once."""
    random: Callable[[int], bytes] = attrs.field(default=os.urandom, repr=False)

    def wait(self, error: Exception, attempt: int, delivered: bool = False) -> float | None:
        """The wait before the next try, or None to give up.

        `attempt` counts the retries so far. `delivered` says that the caller has had an event,
        which another try would repeat.
        """
        if delivered or attempt >= self.retries:
            return None
        if isinstance(error, StatusError):
            if not _worth_retrying(error.status or 0, error.headers):
                return None
            if (asked := retry_after(error.headers)) is not None:
                return asked if asked <= self.longest_retry_after else None
        elif not isinstance(error, ConnectionLost):
            return None
        elif isinstance(error, ResponseCut) and error.code in ("silence_timeout", "reply_timeout"):
            return None  # The model may well be at work, and would run twice.
        # Up to a quarter less, so that clients which failed together do not return together.
        jitter = 1 - self.random(1)[0] / 1024
        return backoff(attempt, self.first_wait, self.longest_wait) * jitter

    def poll_wait(self, polls: int) -> float:
        """The wait before asking again about a background response that is still running."""
        return backoff(polls, self.first_wait, self.longest_wait / 4)


class Attempts:
    """The tries at one operation. A background stream is resumed, and never started again."""

    def __init__(self, operation: Operation, policy: RetryPolicy) -> None:
        self.operation = operation
        """What to send next."""
        self._policy = policy
        self._count = 0

    def wait(self, error: JacError, reader: EventReader | None, shown: Shown) -> float | None:
        """The wait before the next try, or None to give up. `reader` read the failed one."""
        if reader and self.operation.background and (bookmark := reader.bookmark()):
            resumed = self.operation.resumed(*bookmark, reader)
            if resumed.query != self.operation.query:
                self._count = 0  # Only tries that bring nothing are counted.
            self.operation = resumed
        delivered = shown == "events" and bool(reader and reader.began)
        if shown == "text" and isinstance(error, ResponseError):
            delivered = bool(error.partial.text or error.partial.commentary)
        if self.operation.reader:
            delivered = False
            if isinstance(error, ResponseCut):  # Reading on is safe even after silence.
                error = ConnectionLost()
        self._count += 1
        return self._policy.wait(error, self._count - 1, delivered)


def _worth_retrying(status: int, headers: Mapping[str, str]) -> bool:
    if (advice := headers.get("x-should-retry")) in ("true", "false"):
        return advice == "true"
    return status in (408, 409, 429) or status >= 500


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds for which a reply's headers ask us to wait."""
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if (value := float(headers[name])) >= 0:
                return value / per_second
    if "retry-after" in headers and "date" in headers:
        from email.utils import parsedate_to_datetime as parse  # Slow to import, and rare.

        # A date is measured against the server's own clock, so ours may be wrong.
        with suppress(ValueError, OverflowError):
            then, now = (parse(headers[n]).replace(tzinfo=None) for n in ("retry-after", "date"))
            return max(0.0, (then - now).total_seconds())
    return None
