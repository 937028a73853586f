"""Which connections a server keeps, so that those who show no key cannot fill it.

A newcomer is a connection that has yet to show a valid key. While there is room, every connection
is let in at once and none is closed, so a burst of real clients may take its time. When there is no
room, the oldest newcomer gives way to the next connection.

The oldest is first given a grace period, or a flood could push a client out before it had time to
show its key. Nothing that a newcomer sends extends that period. So the lobby turns over at a steady
rate, whatever a flood does, and the system's queue moves faster than clients give up.
"""

import math
from typing import Generic, Protocol, TypeVar

from jac_proto.limits import Limits

POLL_INTERVAL = 0.02
"""How often to call `make_room` while the lobby is crowded."""

# The grace period is the time in which this many connections a second would replace the newcomers.
# A faster turnover would let a flood's TLS handshakes take all of the server's time.
_TURNOVER = 512
_SHORTEST_GRACE = 1.0
_LONGEST_GRACE = 4.0  # This is well under the 10 s for which a queued client waits.
_REPORT_INTERVAL = 10.0


class _Client(Protocol):
    @property
    def known(self) -> bool: ...


Client = TypeVar("Client", bound=_Client)


class Lobby(Generic[Client]):
    """A server's open connections. One is `known` once it has shown a valid key.

    Call `enter` for a new one only while the lobby is not `crowded`. `descriptors` is how many
    files the process may have open.
    """

    def __init__(self, limits: Limits, descriptors: float = math.inf) -> None:
        self.clients: set[Client] = set()
        self._limits = limits
        self._descriptors = descriptors
        # This maps each newcomer to the time when it entered, with the oldest first.
        self._newcomers: dict[Client, float] = {}
        # These are being refused or closed, and do not count against `max_connections`.
        self._surplus: set[Client] = set()
        self._counted_at = -math.inf
        self._unreported = 0
        self._reported_at: float | None = None

    @property
    def crowded(self) -> bool:
        """Whether a newcomer has to show its key or go before another connection can enter."""
        # Newcomers leave as many descriptors as they take, for the work of those who have a key.
        free = max(self._descriptors - len(self.clients), 1)
        if len(self._newcomers) >= min(self._limits.max_newcomers, free):
            return True
        return self._full and not self._surplus.issuperset(self._newcomers)

    def enter(self, client: Client, now: float) -> bool:
        """Add a connection. Return False if it exceeds `max_connections` and should be refused."""
        if full := self._full:
            self._surplus.add(client)
        self.clients.add(client)
        self._newcomers[client] = now
        return not full

    def leave(self, client: Client) -> None:
        """A connection has closed."""
        self.clients.discard(client)
        self._surplus.discard(client)
        self._newcomers.pop(client, None)

    def make_room(self, now: float) -> Client | None:
        """Return the newcomer to close so that another can enter, if its grace period is over."""
        # Asking every newcomer whether it is known by now is too slow to do for each connection of
        # a flood, so it is done once in each interval.
        if self.crowded and now >= self._counted_at + POLL_INTERVAL:
            self._counted_at = now
            self._newcomers = {c: since for c, since in self._newcomers.items() if not c.known}
        if not self.crowded:
            return None
        oldest, since = next(iter(self._newcomers.items()))
        grace = min(max(len(self._newcomers) / _TURNOVER, _SHORTEST_GRACE), _LONGEST_GRACE)
        if oldest.known or now < since + grace:
            return None
        del self._newcomers[oldest]
        self._surplus.add(oldest)
        self._unreported += 1
        return oldest

    def report(self, now: float) -> int:
        """Return how many closed connections to log now. It is then 0 for ten seconds."""
        recent = self._reported_at is not None and now < self._reported_at + _REPORT_INTERVAL
        if recent or not self._unreported:
            return 0
        count, self._unreported, self._reported_at = self._unreported, 0, now
        return count

    @property
    def _full(self) -> bool:
        return len(self.clients) - len(self._surplus) >= self._limits.max_connections
