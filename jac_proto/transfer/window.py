"""How many bytes a receiver lets its peer have on the way."""

import math
from typing import Protocol

from jac_proto.errors import TransferError
from jac_proto.limits import KIB, MIB


class Window(Protocol):
    """A session's flow-control policy. Its incoming files share `size`."""

    size: int

    def on_written(self, count: int, now: float) -> None:
        """`count` more bytes have reached their sink."""

    def on_round_trip(self, seconds: float, now: float) -> None:
        """New credit took `seconds` to bring data: the round trip, plus any time in queues."""


class PolicyFault(TransferError):
    """A user's policy has raised. Its exception is the `__cause__`."""


class FixedWindow:
    """Always `size` bytes."""

    def __init__(self, size: int = 1 * MIB) -> None:
        self.size = size

    def on_written(self, count: int, now: float) -> None:
        """Ignored."""

    def on_round_trip(self, seconds: float, now: float) -> None:
        """Ignored."""


class AdaptiveWindow:
    """Holds what the link carries in a round trip, and a little more.

    That little more is all that queues in front of chat. It also hides the true round trip, so
    now and then the window closes until the queue is empty, and measures again.
    """

    GAIN = 1.2
    PROBE = 1.5  # The gain while no queue shows. Chat waits behind whatever it overshoots.
    SLACK = 0.025
    SMALLEST = 16 * KIB

    def __init__(self) -> None:
        self.size = 256 * KIB
        self._shortest = self._latest = math.inf
        self._since = self._written_at = self._refilled_at = -math.inf
        self._count = self._peak = 0
        self._drain_at = math.inf
        self._size_before_drain = 0

    def on_written(self, count: int, now: float) -> None:
        """Measure the rate over about a round trip, and follow it."""
        idle, self._written_at = now - self._written_at, now
        if idle >= 1 + 2 * self._shortest or self._size_before_drain or now < self._refilled_at:
            self._since, self._count = now, 0
            return
        self._count += count
        elapsed = now - self._since
        if elapsed >= self._shortest + self.SLACK or (self._count >= 2 * self.size and elapsed):
            self._follow(self._count / elapsed, now)
            self._since, self._count = now, 0

    def on_round_trip(self, seconds: float, now: float) -> None:
        """Keep the shortest sample since the queue was last empty."""
        self._latest = seconds
        if self._drain_at == math.inf:
            self._drain_at = now + _drain_interval(seconds)
        elif self._size_before_drain and now - seconds >= self._drain_at:
            self._on_drained(seconds, now)
        self._shortest = min(self._shortest, seconds)

    def _on_drained(self, seconds: float, now: float) -> None:
        """`seconds` is the round trip with the window partly closed."""
        before, self._shortest = self._shortest, seconds
        if seconds < 0.85 * before and self.size > self.SMALLEST:
            # It fell with the window, so it was a queue, and some of that may be left.
            shrink = self._target(seconds) / self._target(before)
            self._size_before_drain = max(int(self._size_before_drain * shrink), self.SMALLEST)
            self._drain_at, self.size = now, max(self.size // 2, self.SMALLEST)
            return
        self.size, self._size_before_drain = self._size_before_drain, 0
        # After a big change one sample may mislead, so look again soon.
        steady = abs(seconds - before) < before / 4 + self.SLACK
        self._drain_at = now + (_drain_interval(seconds) if steady else 6 * seconds)
        self._refilled_at = now + 2 * seconds

    def _target(self, round_trip: float) -> float:
        """How many seconds of traffic the window should hold."""
        return self.GAIN * round_trip + self.SLACK

    def _follow(self, rate: float, now: float) -> None:
        shortest, size = self._shortest, self.size
        target = self._target(shortest)
        if self._latest > (shortest + target) / 2:
            wanted = max(rate * target, size / 2)
        else:  # No queue, so a low rate is the fault of the window or of small files.
            wanted = max(rate * (self.PROBE * shortest + self.SLACK), size)
        self.size = max(int(min(wanted, 2 * size)), self.SMALLEST)
        self._peak = max(self._peak, size)
        # A collapse may mean that the round trip has grown, and only looks like a queue.
        if now >= self._drain_at or self.size < self._peak / 3:
            self._peak = 0
            self._drain_at, self._size_before_drain = now, self.size
            # No deeper, since what is held back now comes as one burst afterwards.
            self.size = max(int(0.75 * min(rate * shortest, self.size)), self.SMALLEST)


def _drain_interval(round_trip: float) -> float:
    """A drain costs up to half a round trip of traffic."""
    return min(max(20 * round_trip, 1.0), 10.0)
