"""Which connections a server keeps, so that those who show no key cannot fill it."""

from typing import Generic, Protocol, TypeVar

from jac_proto.limits import Limits

_GRACE = 1.0  # How long a new connection may say nothing before it can lose its place.


class _Client(Protocol):
    @property
    def known(self) -> bool: ...


Client = TypeVar("Client", bound=_Client)


class Lobby(Generic[Client]):
    """A server's open connections. One is `known` once it has shown a valid key."""

    def __init__(self, limits: Limits) -> None:
        self.clients: set[Client] = set()
        self._limits = limits
        self._newcomers: dict[Client, float] = {}

    @property
    def crowded(self) -> bool:
        """Whether `make_room` must succeed before the next connection is accepted."""
        return len(self._newcomers) >= self._limits.max_newcomers

    def enter(self, client: Client, now: float) -> bool:
        """Add a connection. False if it is one too many, and should be told so."""
        self.clients.add(client)
        self._newcomers[client] = now
        return len(self.clients) <= self._limits.max_connections

    def leave(self, client: Client) -> None:
        """A connection has closed."""
        self.clients.discard(client)
        self._newcomers.pop(client, None)

    def make_room(self, now: float) -> Client | None:
        """The connection to close for the next one's sake, if one has had its chance."""
        if self.crowded:
            oldest, since = next(iter(self._newcomers.items()))
            if (known := oldest.known) or now >= since + _GRACE:
                del self._newcomers[oldest]
                return None if known else oldest
        return None
