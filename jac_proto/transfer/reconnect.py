"""Decides whether and when `upload` connects again for files that were interrupted."""

from jac_proto._support.machine import backoff
from jac_proto.errors import ConnectionLost, HandshakeError, JacError
from jac_proto.limits import Limits
from jac_proto.transfer.transfer import Transfer

_TEMPORARY_STATUSES = (408, 429, 502, 503, 504)
_TEMPORARY_CLOSE_CODES = (1011, 1012, 1013)  # The server failed, is restarting or is overloaded.


class Reconnects:
    """Allows `max_reconnects` attempts in a row that move no file forward."""

    def __init__(self, limits: Limits) -> None:
        self._most = limits.max_reconnects
        self._failures = 0
        self._best: int | None = None

    def worth_resuming(self, transfer: Transfer) -> bool:
        """Return True if an ended transfer failed only because of its connection."""
        return transfer.error is not None and transfer.error.reason in ("interrupted", "timeout")

    def reached(self, progress: int) -> None:
        """Note that a session has ended. `progress` adds up the bytes and files that arrived."""
        if self._best is None or progress > self._best:
            self._best, self._failures = progress, 0

    def wait(self, cause: JacError | None) -> float | None:
        """Return the seconds to wait before connecting again, or None to give up.

        `cause` is why the last session ended or failed to open. A server that has never been
        reached is not tried again, since a wrong address is more likely than a bad link.
        """
        temporary = (
            cause is None
            or isinstance(cause, ConnectionLost)
            or (isinstance(cause, HandshakeError) and cause.status in _TEMPORARY_STATUSES)
            or getattr(cause, "code", None) in _TEMPORARY_CLOSE_CODES
        )
        if self._best is None or not temporary or self._failures >= self._most:
            return None
        self._failures += 1
        return backoff(self._failures - 1, 0.25, 15.0)
