"""Whether to send a failed request again, and when."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress

import attrs

from jac_proto.errors import ConnectionLost
from jac_proto.pacing import backoff
from jac_proto.responses.errors import StatusError


@attrs.frozen(kw_only=True)
class RetryPolicy:
    """Retries a lost connection and the statuses 408, 409, 429 and 5xx. Times are seconds."""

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
            if (asked := _retry_after(error.headers)) is not None:
                return asked if asked <= self.longest_retry_after else None
        elif not isinstance(error, ConnectionLost):
            return None
        # Up to a quarter less, so that clients which failed together do not return together.
        jitter = 1 - self.random(1)[0] / 1024
        return backoff(attempt, self.first_wait, self.longest_wait) * jitter


def _worth_retrying(status: int, headers: Mapping[str, str]) -> bool:
    if (advice := headers.get("x-should-retry")) in ("true", "false"):
        return advice == "true"
    return status in (408, 409, 429) or status >= 500


def _retry_after(headers: Mapping[str, str]) -> float | None:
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
