"""How many bytes a receiver lets its peer have on the way."""

import math
from typing import Protocol

from jac_proto.errors import TransferError
from jac_proto.limits import KIB, MIB

_SMALLEST = 2 * KIB
_MOST_JITTER = 0.1  # Larger swings come from loss, and a longer queue would only feed them.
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
    some chunks. A queue can pass for the link's own delay, so now and then it halves and looks.
    """

    def __init__(self) -> None:
        self.size = 16 * KIB  # Half a second at 256 kbit/s, and about TCP's own first window.
        self._gain = 3.0  # Bytes of growth for each byte written.
        self._base = math.inf  # The round trip with no queue.
        self._measured = math.inf  # The base at the last look.
        self._looked_at = math.inf
        self._rate = 0.0  # Bytes a second, before the look.
        self._jitter = 0.0
        self._queued = self._looking = False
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
        elif not self._looking and self.size < 4 * rate * max(self._base, _UNNOTICED):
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
            this.size = self.size
            if self._looking:
                self._look(now)
            else:
                self._adjust(this.shortest, base, allowance, now)
            # Jitter shows in every round, and a queue's swings only in some: so rise slowly.
            change = min(this.drop, _MOST_JITTER) - self._jitter
            self._jitter += change / 2 if change < 0 else min(change, self._jitter + 0.005) / 8
            self._last_round, self._round = this, _Round(now, seconds)

    def _allowance(self, base: float) -> float:
        """The seconds of queue that we accept: a chunk's time, the jitter, and a fair part.

        That part gains up to 8 ms with each halving of the rate. So the fastest of the sessions
        on a link gives way first, and most, until their shares are equal.
        """
        rate = self.size / base
        return base / 24 + 1.5 * self._jitter + 0.008 * math.log2(1 + 6e6 / rate)

    def _adjust(self, shortest: float, base: float, allowance: float, now: float) -> None:
        slight = allowance / 3
        patience = 2 + 10 * base  # A look costs up to a round trip of traffic.
        self._falls = self._falls + 1 if shortest > base + allowance else 0
        if clear := shortest < base + slight:
            self._clear_at = now
        if self._falls > 4 or now > self._clear_at + patience:
            self._base = math.inf  # A delay that will not go may be no queue of ours.
        # A base that has fallen hid a queue, and may hide more. Our neighbours see it fall too,
        # so we all look at once, and the queue empties.
        fallen = base < self._measured - slight and self._gain < 1
        if self._base == math.inf or fallen or now > self._looked_at + 3 * patience:
            self._looking, self._falls = True, 0
            self._rate = self.size / max(self._round.latest, base)
            self._scale(0.5)
        elif self._falls:
            # The samples may still show the window as it was before the last fall.
            cause = max(self.size, self._last_round.size)
            fitting = cause * (0.92 * base + slight / 2 + self._jitter / 2) / shortest
            self._scale(min(max(fitting / self.size, 0.5), 1))
        elif clear:  # The longer no queue shows, the faster we grow.
            self._gain = max(self._gain, min(1.5 * self._gain, 1.0))
        else:
            self._gain = max(self._gain / 2, _gentle_gain(self.size))

    def _look(self, now: float) -> None:
        """Halve until the base stays about where it was. Then go back to the old rate."""
        noise = 1.5 * self._jitter
        settled = 0.95 * self._measured - noise < self._base < 1.3 * self._measured + noise
        self._looking = not settled and self._base > _UNNOTICED
        fitting = self._rate * (max(self._base, _UNNOTICED) + noise)
        self._scale(0.5 if self._looking else fitting / self.size)
        self._measured = self._base
        self._looked_at = self._clear_at = now

    def _scale(self, factor: float) -> None:
        self.size = max(int(self.size * factor), _SMALLEST)
        self._gain = _gentle_gain(self.size)


def _gentle_gain(size: int) -> float:
    """About 1% a round trip for a window of 1 MB, and 10% for one of 10 kB."""
    return 9 / math.sqrt(size)


class _Round:
    """What happened in one round trip."""

    def __init__(self, start: float, last_sample: float = 0.0) -> None:
        self.start = start
        self.written = 0
        self.size = 0  # The window at its end.
        self.shortest = self.latest = math.inf
        self.drop = 0.0  # The most that a sample fell short of an earlier one.
        self._longest = last_sample  # A small window may bring only one sample a round.

    def add(self, seconds: float) -> None:
        self.latest = seconds
        self.shortest = min(self.shortest, seconds)
        self._longest = max(self._longest, seconds)
        self.drop = max(self.drop, self._longest - seconds)
