"""Whether to send a failed request again, and when.

`RetryPolicy` judges an error by itself. `Attempts` adds what depends on the call: what the user has
already been given, and whether the stream can be resumed instead of started again.
"""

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
"""Which part of a reply reaches the user as it comes, and so must not be given twice."""
_SILENCE = ("silence_timeout", "reply_timeout")


@attrs.frozen(kw_only=True)
class RetryPolicy:
    """When to send a failed request again. Times are in seconds.

    A lost connection and the statuses 408, 409, 429 and 5xx are retried. An error inside a response
    is judged by the status that it implies, if no output came before it. Silence is never retried,
    since the model may still be at work.
    """

    retries: int = 2
    """How many tries may follow the first."""
    first_wait: float = 0.5
    """The wait before the first retry. It doubles each time, less up to a quarter at random."""
    longest_wait: float = 8.0
    """The wait stops doubling here."""
    longest_retry_after: float = 120.0
    """A server's `Retry-After` replaces our wait. If it is longer than this, the request fails."""
    random: Callable[[int], bytes] = attrs.field(default=os.urandom, repr=False)
    """Gives the random bytes that vary the waits."""

    def wait(self, error: Exception, attempt: int, delivered: bool = False) -> float | None:
        """Return the seconds to wait before the next try, or None to give up.

        Args:
            error: Why the last try failed.
            attempt: How many retries there have been so far.
            delivered: Whether the user has had something that another try would repeat.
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
        # Take up to a quarter off, so that clients which failed together do not return together.
        jitter = 1 - self.random(1)[0] / 1024
        return backoff(attempt, self.first_wait, self.longest_wait) * jitter

    def poll_wait(self, polls: int) -> float:
        """Return the seconds to wait before asking again about a background response.

        Args:
            polls: How many such waits there have been so far.
        """
        return backoff(polls, self.first_wait, self.longest_wait / 4)


class Attempts:
    """The tries at one operation. A background stream is resumed, and never started again."""

    def __init__(self, operation: Operation, policy: RetryPolicy) -> None:
        self.operation = operation
        """What to send next."""
        self._policy = policy
        self._count = 0

    def wait(self, error: JacError, reader: EventReader | None, shown: Shown) -> float | None:
        """Return the seconds to wait before sending `operation`, or None to give up.

        `reader` is the one that read the failed try, or None if that was never sent.
        """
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
                self._count = 0  # This try brought new events, so the retries start afresh.
            self.operation = resumed
        delivered = shown == "events" and bool(reader and reader.began)
        if isinstance(error, StatusError | ResponseFailed):
            delivered = bool(reader and reader.had_output)
        elif shown == "text" and isinstance(error, ResponseError):
            delivered = bool(error.partial.text or error.partial.commentary)
        if self.operation.reader:
            delivered = False
            # Resuming does not run the model again, so even silence counts as a lost connection.
            if isinstance(error, ResponseCut):
                error = ConnectionLost()
        self._count += 1
        return self._policy.wait(error, self._count - 1, delivered)


def _worth_retrying(reported: ModelError) -> bool:
    if "insufficient_quota" in (reported.code, reported.type):
        return False  # A spent quota has the status of a rate limit, but waiting does not end it.
    if reported.should_retry is not None:
        return reported.should_retry
    status = reported.status or 0
    return status in (408, 409, 429) or status >= 500
