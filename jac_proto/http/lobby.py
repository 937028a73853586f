"""Which connections a server keeps, so that those who show no key cannot fill it.

A newcomer is a connection that has yet to show a valid key. While there are too many, the server
accepts nothing, and later clients wait in the system's queue. A burst of real clients clears by
itself, since each one soon shows its key. A flood does not, so its connections must be closed.

At first the two look alike, because a program that opens a thousand connections can leave each of
them silent for seconds. These rules tell them apart:

- A newcomer is charged only for the time in which the lobby is crowded and the server waits for
  it. Time in which the server is busy, or is looking up its key, is not charged.
- A newcomer is closed once it has used up its allowance. Each step of TLS earns a new allowance.
  Single bytes do not, or a flood could keep its places by trickling them.
- The allowance is long until many newcomers have held a place and left without a key. That shows
  a flood, and the allowance is then short, so that the queue moves faster than clients give up.
"""

from collections import deque
from typing import Generic, Literal, Protocol, TypeAlias, TypeVar

import attrs

from jac_proto.limits import Limits

POLL_INTERVAL = 0.01
"""How often to call `make_room` while the lobby is crowded."""

_PATIENCE = 4.0  # The usual allowance. It is well under the 10 s for which a queued client waits.
_GRACE = 0.5  # The allowance during a flood. Time that one step has not used is kept.
_LONGEST_CHARGE = 0.1  # Any more time between two polls means that the server itself was busy.
_FLOOD_MEMORY = 10.0  # How long a newcomer that left without a key counts towards a flood.
_REPORT_INTERVAL = 10.0

Standing: TypeAlias = Literal["kept waiting", "expected", "answered", "known"]
"""A connection is waiting for the server, is expected to send its request, has been answered
without showing a valid key, or has shown one."""


class _Client(Protocol):
    @property
    def standing(self) -> Standing: ...

    @property
    def tls_steps(self) -> int: ...


Client = TypeVar("Client", bound=_Client)


@attrs.define
class _Newcomer:
    seen_at: float
    charged: float = 0.0
    tls_steps: int = 0
    charged_before_step: float = 0.0


class Lobby(Generic[Client]):
    """A server's open connections. Accept another only while the lobby is not `crowded`."""

    def __init__(self, limits: Limits) -> None:
        self.clients: set[Client] = set()
        self._limits = limits
        self._newcomers: dict[Client, _Newcomer] = {}
        self._surplus: set[Client] = set()  # These are refused or closing, and hold no place.
        # When the latest newcomers left without a key. Half a lobby of them makes a flood.
        self._departures: deque[float] = deque(maxlen=limits.max_newcomers // 2 + 1)
        self._unreported = 0
        self._reported_at: float | None = None

    @property
    def crowded(self) -> bool:
        """Whether there are too many newcomers, or a newcomer holds the server's last place."""
        if len(self._newcomers) > self._limits.max_newcomers:
            return True
        return self._full and not self._surplus.issuperset(self._newcomers)

    def enter(self, client: Client, now: float) -> bool:
        """Add a connection. False if it is one too many, and should be told so."""
        if full := self._full:
            self._surplus.add(client)
        self.clients.add(client)
        self._newcomers[client] = _Newcomer(now)
        return not full

    def leave(self, client: Client, now: float) -> None:
        """A connection has closed."""
        self.clients.discard(client)
        self._surplus.discard(client)
        newcomer = self._newcomers.pop(client, None)
        # A flood that hangs up just before its allowance ends is still a flood.
        if newcomer and newcomer.charged >= _GRACE and client.standing != "known":
            self._departures.append(now)

    def make_room(self, now: float) -> list[Client]:
        """The connections to close, which have used up their allowance in a crowded lobby."""
        if self.crowded:  # Only then is it worth finding out who has shown a key meanwhile.
            self._newcomers = {c: n for c, n in self._newcomers.items() if c.standing != "known"}
        if not self.crowded:
            return []
        flooded = self._flooded(now)
        overdue = [each for each in self._newcomers if self._charge(each, flooded, now)]
        for client in overdue:
            del self._newcomers[client]
            self._surplus.add(client)
            self._departures.append(now)
        self._unreported += len(overdue)
        return overdue

    def report(self, now: float) -> int:
        """How many closed connections to log now. After a report it is 0 for ten seconds."""
        recent = self._reported_at is not None and now < self._reported_at + _REPORT_INTERVAL
        if recent or not self._unreported:
            return 0
        count, self._unreported, self._reported_at = self._unreported, 0, now
        return count

    @property
    def _full(self) -> bool:
        return len(self.clients) - len(self._surplus) >= self._limits.max_connections

    def _flooded(self, now: float) -> bool:
        times = self._departures
        return len(times) == times.maxlen and now < times[0] + _FLOOD_MEMORY

    def _charge(self, client: Client, flooded: bool, now: float) -> bool:
        """Charge a newcomer for the time since the last poll. True if it is now overdue."""
        newcomer, standing = self._newcomers[client], client.standing
        elapsed, newcomer.seen_at = now - newcomer.seen_at, now
        if standing == "answered":
            # All of its time counts, since its own requests may be what keeps the server busy.
            newcomer.charged += elapsed
        elif standing == "expected":
            newcomer.charged += min(elapsed, _LONGEST_CHARGE)
        else:
            return False
        if (steps := client.tls_steps) > newcomer.tls_steps:
            newcomer.tls_steps, newcomer.charged_before_step = steps, newcomer.charged
        if flooded or standing == "answered":
            return newcomer.charged >= _GRACE * (1 + steps)
        return newcomer.charged - newcomer.charged_before_step >= _PATIENCE
