"""Whether to send a failed request again, and when."""

import os
from collections.abc import Callable
from typing import Literal, TypeAlias

import attrs

from jac_proto._support.machine import backoff
from jac_proto.errors import ConnectionLost, JacError, ModelError
from jac_proto.responses.client.operation import Operation
from jac_proto.responses.errors import (
    ResponseCut,
    ResponseError,
    ResponseFailed,
    StatusError,
    reported_error,
)
from jac_proto.responses.stream import NOT_FOUND, EventReader

Shown: TypeAlias = Literal["events", "text", "nothing"]
"""What the caller has seen of a reply that it must not be given twice."""
_SILENCE = ("silence_timeout", "reply_timeout")


@attrs.frozen(kw_only=True)
class RetryPolicy:
    """Retries a lost connection and the statuses 408, 409, 429 and 5xx. Times are in seconds.

    An error inside a response is judged by the status that it implies, if no output came before it.
    """

    retries: int = 2
    first_wait: float = 0.5
    longest_wait: float = 8.0
    longest_retry_after: float = 120.0
    """If the server asks for a longer wait than this, the request fails at once."""
    random: Callable[[int], bytes] = attrs.field(default=os.urandom, repr=False)

    def wait(self, error: Exception, attempt: int, delivered: bool = False) -> float | None:
        """The wait before the next try, or None to give up.

        `attempt` counts the retries so far. `delivered` says that the caller has had something
        that another try would repeat.
        """
        if delivered or attempt >= self.retries:
            return None
        if isinstance(error, ResponseCut | ResponseFailed) and error.code in _SILENCE:
            return None  # The model may well be at work, and would run twice.
        if isinstance(error, ResponseFailed) and error.code == "model_error":
            return None  # Our own server reports a fault in its model's code this way.
        if isinstance(error, StatusError | ResponseFailed):
            status = error.status if isinstance(error, StatusError) else None
            reported = reported_error(error.data, status, error.headers)
            refused = isinstance(error, StatusError) or not error.partial.output
            if not (refused and _worth_retrying(reported)):
                return None
            if (asked := reported.retry_after) is not None:
                return asked if asked <= self.longest_retry_after else None
        elif not isinstance(error, ConnectionLost):
            return None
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
        operation = self.operation
        if isinstance(error, ResponseCut) and error.code == NOT_FOUND and operation.short_body:
            # The server has forgotten what the short form continues. The whole request has not
            # been tried yet, so it goes at once and is no retry.
            self.operation = attrs.evolve(operation, short_body=b"", follows=None)
            return 0.0
        if isinstance(error, ResponseFailed) and (
            operation.background or operation.method == "GET"
        ):
            return None  # Reading a failed response again would only give the same failure.
        if reader and self.operation.background and (bookmark := reader.bookmark()):
            resumed = self.operation.resumed(*bookmark, reader)
            if resumed.query != self.operation.query:
                self._count = 0  # Only tries that bring nothing are counted.
            self.operation = resumed
        delivered = shown == "events" and bool(reader and reader.began)
        if isinstance(error, StatusError | ResponseFailed):
            delivered = bool(reader and reader.had_output)
        elif shown == "text" and isinstance(error, ResponseError):
            delivered = bool(error.partial.text or error.partial.commentary)
        if self.operation.reader:
            delivered = False
            if isinstance(error, ResponseCut):  # Reading on is safe even after silence.
                error = ConnectionLost()
        self._count += 1
        return self._policy.wait(error, self._count - 1, delivered)


def _worth_retrying(reported: ModelError) -> bool:
    if "insufficient_quota" in (reported.code, reported.type):
        return False  # It has the status of a rate limit, but waiting does not end it.
    if reported.should_retry is not None:
        return reported.should_retry
    status = reported.status or 0
    return status in (408, 409, 429) or status >= 500
