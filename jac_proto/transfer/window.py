"""How many bytes a receiver lets its peer have on the way."""

import math
from typing import Protocol

from jac_proto.errors import TransferError
from jac_proto.limits import KIB, MIB

_SMALLEST = 2 * KIB
_UNNOTICED = 0.02  # Nobody minds this delay, and a window that long lets a fast disk work in bulk.


class Window(Protocol):
    """A session's flow-control policy. Its incoming files share `size`."""

    size: int

    def on_written(self, count: int, now: float) -> None:
        """`count` more bytes have reached their sink."""

    def on_round_trip(self, seconds: float, now: float) -> None:
        """A chunk came `seconds` after its credit: the round trip, plus any time in queues."""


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
    """Grows until a queue stands in front of chat, and then falls back to what the link holds.

    It judges by the shortest sample of each round trip, since bursts and lost segments delay only
    some chunks. A fall empties the queue, so sessions that share a link all see its true delay.
    """

    def __init__(self) -> None:
        self.size = 16 * KIB  # Half a second at 256 kbit/s, and about TCP's own first window.
        self._gain = 3.0  # Bytes of growth for each byte written.
        self._base = math.inf  # The round trip with no queue.
        self._jitter = 0.0
        self._queued = self._measuring = False
        self._round = self._last_round = _Round(-math.inf)
        self._clear_at = math.inf  # When a round last showed no queue.
        self._falls = 0  # in a row

    def on_written(self, count: int, now: float) -> None:
        """Grow, unless a queue shows, or a slow disk or small files leave the window unused."""
        self._round.written += count
        written = self._last_round.written + self._round.written
        rate = written / max(now - self._last_round.start, 0.001)
        if self._queued:
            self._gain = min(self._gain, 1.0)
        elif not self._measuring and self.size < 4 * rate * max(self._base, _UNNOTICED):
            self.size += int(self._gain * count)

    def on_round_trip(self, seconds: float, now: float) -> None:
        """Take a sample. The first whose credit was granted in this round ends the round."""
        this = self._round
        if this.start == -math.inf:
            this.start = now - seconds
        this.add(seconds)
        self._base = min(self._base, seconds)
        base = max(self._base, _UNNOTICED)
        allowance = self._allowance(base)
        self._queued = seconds > base + allowance
        if now - seconds >= this.start:
            if self._measuring:
                self._measure(this.shortest, now)
            else:
                self._adjust(this.shortest, base, allowance, now)
            # Jitter shows in every round, and a queue's swings only in some: so rise slowly.
            change = this.drop - self._jitter
            self._jitter += change / 2 if change < 0 else min(change, self._jitter + 0.005) / 8
            self._last_round, self._round = this, _Round(now)

    def _allowance(self, base: float) -> float:
        """The seconds of queue that we accept: one chunk's time, the jitter, and a fair part.

        That part gains 6 ms with each halving of the rate below 10 MB/s. So the fastest of the
        sessions on a link gives way first, until their shares are equal.
        """
        rate = self.size / base
        return base / 16 + 1.5 * self._jitter + 0.006 * math.log2(1 + 10e6 / rate)

    def _adjust(self, shortest: float, base: float, allowance: float, now: float) -> None:
        self._falls = self._falls + 1 if shortest > base + allowance else 0
        if shortest < base + allowance / 3:  # The longer no queue shows, the faster we grow.
            self._clear_at = now
            self._gain = max(self._gain, min(1.5 * self._gain, 1.0))
        elif self._falls > 4 or now > self._clear_at + 3 + 10 * base:
            # A delay that will not go may be no queue of ours, so find the base anew.
            self._measuring, self._base, self._falls = True, math.inf, 0
            self._scale(0.5)
        elif self._falls:
            self._scale(max(0.97 * base / shortest, 0.5))

    def _measure(self, shortest: float, now: float) -> None:
        """Halve for as long as the round trip falls with the window. Then undo the last step."""
        self._measuring = shortest < 0.7 * self._last_round.shortest
        self._scale(0.5 if self._measuring else 2)
        self._clear_at = now

    def _scale(self, factor: float) -> None:
        self.size = max(int(self.size * factor), _SMALLEST)
        self._gain = 9 / math.sqrt(self.size)  # Gently at first: 1% a round at 1 MB.


class _Round:
    """What happened in one round trip."""

    def __init__(self, start: float) -> None:
        self.start = start
        self.written = 0
        self.shortest = math.inf
        self.drop = 0.0  # The most that a sample fell short of an earlier one.
        self._longest = 0.0

    def add(self, seconds: float) -> None:
        self.shortest = min(self.shortest, seconds)
        self._longest = max(self._longest, seconds)
        self.drop = max(self.drop, self._longest - seconds)
