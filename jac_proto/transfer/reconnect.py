"""When to connect again for files that a lost connection has interrupted."""

from jac_proto._support.machine import backoff
from jac_proto.errors import ConnectionLost, HandshakeError, JacError
from jac_proto.limits import Limits
from jac_proto.transfer.transfer import Transfer

_PASSING_STATUSES = (408, 429, 502, 503, 504)


class Reconnects:
    """Allows `max_reconnects` attempts in a row that move no file forward."""

    def __init__(self, limits: Limits) -> None:
        self._most = limits.max_reconnects
        self._failures = 0
        self._best: int | None = None

    def worth_resuming(self, transfer: Transfer) -> bool:
        """Whether an ended transfer failed only because of its connection."""
        return transfer.error is not None and transfer.error.reason in ("interrupted", "timeout")

    def reached(self, progress: int) -> None:
        """A session has ended, with `progress` bytes and files at the receiver in all."""
        if self._best is None or progress > self._best:
            self._best, self._failures = progress, 0

    def wait(self, cause: JacError | None) -> float | None:
        """How long to wait after a session ended, or failed to open, for `cause`. None: give up.

        A server that was never reached is more likely a wrong address than a bad link.
        """
        passing = (
            cause is None
            or isinstance(cause, ConnectionLost)
            or (isinstance(cause, HandshakeError) and cause.status in _PASSING_STATUSES)
            or getattr(cause, "code", None) in (1011, 1012, 1013)  # Failed, restarting, overloaded.
        )
        if self._best is None or not passing or self._failures >= self._most:
            return None
        self._failures += 1
        return backoff(self._failures - 1, 0.25, 15.0)
