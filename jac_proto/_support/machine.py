"""The parts that the state machines share: their interface, their tables and their timing.

No machine reads a clock. Each takes the time as `now`, and says by `next_deadline` when it next
needs to be called.
"""

from collections.abc import Mapping
from typing import Generic, Protocol, TypeVar

State = TypeVar("State")


class Machine(Protocol):
    """The methods by which an I/O loop drives a machine that reads and writes bytes."""

    def receive_data(self, data: bytes | memoryview, now: float) -> bool | None:
        """Take bytes from the peer. Bad input never raises, and no reference to `data` is kept.

        A machine may return True if the bytes produced only events. The loop then need not look for
        output, file jobs or an earlier deadline.
        """

    def receive_eof(self, now: float) -> None:
        """Take the news that the connection has ended."""

    def handle_timer(self, now: float) -> None:
        """Act on the deadlines that have passed. An early or repeated call is harmless."""

    def data_to_send(self, max_bytes: int = ...) -> bytes | bytearray:
        """Return the next bytes for the peer, which are empty if there are none."""

    def next_deadline(self) -> float | None:
        """Return the time at which `handle_timer` is next needed, or None."""


class Table(Generic[State]):
    """A machine's transitions, from which the manual's state diagrams are also drawn.

    Args:
        name: The title of its diagram.
        moves: The next state for each `(state, trigger)`. The first state is the initial one.
    """

    def __init__(self, name: str, moves: Mapping[tuple[State, str], State]) -> None:
        self.name = name
        self.moves = moves

    def after(self, state: State, trigger: str) -> State | None:
        """Return the state that `trigger` leads to, or None if it is not allowed in `state`."""
        return self.moves.get((state, trigger))


class RateMeter:
    """A leaky bucket, which allows `rate` occurrences a second and bursts of up to `rate`."""

    __slots__ = ("_at", "_rate", "_used")

    def __init__(self, rate: int, now: float) -> None:
        self._rate = rate
        self._used = 0.0
        self._at = now

    def allow(self, now: float) -> bool:
        """Count one occurrence, and tell whether it is within the rate."""
        self._used = max(0.0, self._used - (now - self._at) * self._rate) + 1
        self._at = now
        return self._used <= self._rate


def earliest(*deadlines: float | None) -> float | None:
    """Return the earliest of these deadlines, where None means never."""
    first = None
    for deadline in deadlines:
        if deadline is not None and (first is None or deadline < first):
            first = deadline
    return first


def backoff(attempt: int, first: float, longest: float) -> float:
    """Return the wait before retry number `attempt`, from 0. It doubles up to `longest`."""
    return min(first * 2.0 ** min(attempt, 64), longest)
