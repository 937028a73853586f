"""What all state machines have in common: a transition table and the byte-level interface.

Arithmetic on time: deadlines, backoff and rates.
"""

from collections.abc import Mapping
from typing import Generic, Protocol, TypeVar


def earliest(*deadlines: float | None) -> float | None:
    """The first of these deadlines, where None means never."""
    first = None
    for deadline in deadlines:
        if deadline is not None and (first is None or deadline < first):
            first = deadline
    return first


def backoff(attempt: int, first: float, longest: float) -> float:
    """The wait before retry number `attempt`, counted from 0. It doubles up to `longest`."""
    return min(first * 2.0 ** min(attempt, 64), longest)


class RateMeter:
    """Allows `rate` occurrences a second, in bursts of as many."""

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


State = TypeVar("State")


class Table(Generic[State]):
    """The moves of one machine, as `{(state, trigger): next state}`. The first state starts."""

    def __init__(self, name: str, moves: Mapping[tuple[State, str], State]) -> None:
        self.name = name
        self.moves = moves

    def after(self, state: State, trigger: str) -> State | None:
        """The state that `trigger` leads to, or None if it is not allowed in `state`."""
        return self.moves.get((state, trigger))


class Machine(Protocol):
    """The part of a byte-level machine that an I/O loop drives."""

    def receive_data(self, data: bytes | memoryview, now: float) -> bool | None:
        """Take bytes from the peer. Never raises because of them, and keeps no reference.

        True says that they brought nothing but events: no output, job or earlier deadline.
        """

    def receive_eof(self, now: float) -> None:
        """The transport has ended."""

    def handle_timer(self, now: float) -> None:
        """Act on the deadlines that have passed. Harmless when early or repeated."""

    def data_to_send(self, max_bytes: int = ...) -> bytes | bytearray:
        """The next bytes for the peer. Empty when there are none."""

    def next_deadline(self) -> float | None:
        """When `handle_timer` is next needed."""
