"""How many bytes a receiver lets its peer have on the way."""

from typing import Protocol

from jac_proto.limits import KIB, MIB


class Window(Protocol):
    """A session's flow-control policy. Its incoming files share `size` equally."""

    size: int

    def on_written(self, count: int, now: float) -> None:
        """`count` more bytes have reached their sink."""

    def on_round_trip(self, seconds: float, now: float) -> None:
        """New credit took `seconds` to bring data: the round trip, plus any time in queues."""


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

    While the window is the bottleneck, that little more makes it grow. Once the link is, the
    surplus is all that queues in front of chat.
    """

    GAIN = 1.25
    SLACK = 0.03
    SMALLEST = 32 * KIB

    def __init__(self) -> None:
        self.size = 256 * KIB
        self._round_trip: float | None = None
        self._since: float | None = None
        self._last = 0.0
        self._count = 0

    def on_written(self, count: int, now: float) -> None:
        """Measure the rate over at least a round trip, and follow it."""
        idle, self._last = now - self._last, now
        if self._since is None or self._round_trip is None or idle > 1 + 2 * self._round_trip:
            self._since, self._count = now, 0
            return
        self._count += count
        elapsed = now - self._since
        if elapsed >= self._round_trip + self.SLACK or (self._count >= 2 * self.size and elapsed):
            wanted = self._count / elapsed * (self.GAIN * self._round_trip + self.SLACK)
            wanted = min(max(wanted, 0.75 * self.size), 2 * self.size)
            self.size = max(int(wanted), self.SMALLEST)
            self._since, self._count = now, 0

    def on_round_trip(self, seconds: float, now: float) -> None:
        """Keep the shortest sample, which has the least queueing in it."""
        if self._round_trip is None or seconds < self._round_trip:
            self._round_trip = seconds
