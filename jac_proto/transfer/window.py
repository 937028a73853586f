"""Policies for the window, which is how many bytes a receiver lets its peer have on the way.

Files and chat share one connection. Too small a window leaves the link idle, and too large a one
builds a queue in the network that chat has to wait in. The ideal is the link's rate times its round
trip, and the receiver can estimate both from when its credit comes back as data.
"""

import math
from typing import Protocol

from jac_proto.errors import TransferError
from jac_proto.limits import KIB, MIB

_SMALLEST = 2 * KIB
# Swings of more seconds than this come from loss, and allowing a longer queue for them would only
# cause more loss.
_MOST_JITTER = 0.1
# Nobody notices a delay of this many seconds, and a window that long lets a fast disk write in
# bulk.
_HARMLESS_DELAY = 0.02


class Window(Protocol):
    """A session's flow-control policy. Any object with these members will do.

    The methods must be plain functions that do not block. An exception from one fails the transfer
    that met it.
    """

    size: int
    """How many bytes may be on the way, shared equally among the session's incoming files."""

    def on_written(self, count: int, now: float) -> None:
        """Note that `count` more bytes have been written to their sink at the time `now`."""

    def on_round_trip(self, seconds: float, now: float) -> None:
        """Note that a chunk has arrived at the time `now`.

        Args:
            seconds: The time since the chunk's credit was granted, which is the round trip plus any
                time spent in queues.
            now: The current time.
        """


class PolicyFault(TransferError):
    """A user's window policy has raised an exception, which is the `__cause__`."""


class FixedWindow:
    """A window that never changes.

    Args:
        size: The window in bytes.
    """

    def __init__(self, size: int = 1 * MIB) -> None:
        self.size = size

    def on_written(self, count: int, now: float) -> None:
        """Do nothing with `count` and `now`."""

    def on_round_trip(self, seconds: float, now: float) -> None:
        """Do nothing with `seconds` and `now`."""


class AdaptiveWindow:
    """The default window, which fills the link without building a queue in front of chat.

    It starts at 16 KiB and grows until the round trip lengthens, which shows a queue. It then falls
    back to what the link holds. It judges each round trip by its shortest sample, since bursts and
    lost segments delay only some chunks. A standing queue looks like the link's own delay, so now
    and then it probes: it halves for a moment and measures the round trip again.
    """

    def __init__(self) -> None:
        # This takes half a second at 256 kbit/s, and is about the size of TCP's first window.
        self.size = 16 * KIB
        self._gain = 3.0  # The window grows by this many bytes for each byte written.
        self._base = math.inf  # This is our estimate of the round trip with no queue.
        self._measured = math.inf  # This is what `_base` was at the last probe.
        self._probed_at = math.inf
        self._rate = 0.0  # This is the rate just before the probe, in bytes a second.
        self._jitter = 0.0
        self._queued = self._probing = False
        self._round = self._last_round = _Round(-math.inf)
        self._clear_at = math.inf  # This is when a round last showed no queue.
        self._falls = 0  # This counts the rounds in a row that have shown a queue.

    def on_written(self, count: int, now: float) -> None:
        """Grow for the `count` bytes that have been written by `now`.

        The window stays as it is while a queue shows, or while a slow disk or small files leave it
        unused.
        """
        self._round.written += count
        written = self._last_round.written + self._round.written
        rate = written / max(now - self._last_round.start, 0.001)
        if self._queued:
            self._gain = min(self._gain, 1.0)
        elif not self._probing and self.size < 4 * rate * max(self._base, _HARMLESS_DELAY):
            self.size += int(self._gain * count)

    def on_round_trip(self, seconds: float, now: float) -> None:
        """Take a sample of `seconds` at the time `now`, and adjust once in each round trip.

        A round ends with the first sample whose credit was granted during that round.
        """
        this = self._round
        if this.start == -math.inf:
            this.start = now - seconds
        this.add(seconds)
        self._base = min(self._base, seconds)
        base = max(self._base, _HARMLESS_DELAY)
        allowance = self._allowance(base)
        self._queued = seconds > base + allowance
        if now - seconds >= this.start:
            this.size = self.size
            if self._probing:
                self._probe(now)
            else:
                self._adjust(this.shortest, base, allowance, now)
            # Jitter shows in every round, but the swings of a queue only in some. The estimate
            # therefore falls quickly and rises slowly.
            change = min(this.drop, _MOST_JITTER) - self._jitter
            self._jitter += change / 2 if change < 0 else min(change, self._jitter + 0.005) / 8
            self._last_round, self._round = this, _Round(now, seconds)

    def _allowance(self, base: float) -> float:
        """Return how many seconds of queue are acceptable.

        The three terms are the time of one chunk, the jitter, and a term for fairness that gains up
        to 8 ms with each halving of the rate. The fastest session on a link thus tolerates the
        least queue and gives way first, until the shares are equal.
        """
        rate = self.size / base
        return base / 24 + 1.5 * self._jitter + 0.008 * math.log2(1 + 6e6 / rate)

    def _adjust(self, shortest: float, base: float, allowance: float, now: float) -> None:
        """At the end of a round, start a probe, shrink the window or change how fast it grows."""
        slight = allowance / 3
        patience = 2 + 10 * base  # A probe costs up to a round trip of traffic, so probes are rare.
        self._falls = self._falls + 1 if shortest > base + allowance else 0
        if clear := shortest < base + slight:
            self._clear_at = now
        if self._falls > 4 or now > self._clear_at + patience:
            # A delay that will not go away may not be our queue, so measure the base again.
            self._base = math.inf
        # If the base has fallen, it included a queue and may still do so. Other sessions on the
        # link see it fall too, so all probe at once and the queue empties.
        fallen = base < self._measured - slight and self._gain < 1
        if self._base == math.inf or fallen or now > self._probed_at + 3 * patience:
            self._probing, self._falls = True, 0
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

    def _probe(self, now: float) -> None:
        """Keep halving until the base round trip has settled, and then return to the old rate."""
        noise = 1.5 * self._jitter
        settled = 0.95 * self._measured - noise < self._base < 1.3 * self._measured + noise
        self._probing = not settled and self._base > _HARMLESS_DELAY
        fitting = self._rate * (max(self._base, _HARMLESS_DELAY) + noise)
        self._scale(0.5 if self._probing else fitting / self.size)
        self._measured = self._base
        self._probed_at = self._clear_at = now

    def _scale(self, factor: float) -> None:
        self.size = max(int(self.size * factor), _SMALLEST)
        self._gain = _gentle_gain(self.size)


def _gentle_gain(size: int) -> float:
    """Return a gain of about 1% a round trip for a 1 MB window, and 10% for a 10 kB one."""
    return 9 / math.sqrt(size)


class _Round:
    """What happened in one round trip."""

    def __init__(self, start: float, last_sample: float = 0.0) -> None:
        self.start = start
        self.written = 0
        self.size = 0  # This is the window's size at the end of the round.
        self.shortest = self.latest = math.inf
        self.drop = 0.0  # This is the most that a sample fell short of an earlier one.
        self._longest = last_sample  # A small window may bring only one sample a round.

    def add(self, seconds: float) -> None:
        self.latest = seconds
        self.shortest = min(self.shortest, seconds)
        self._longest = max(self._longest, seconds)
        self.drop = max(self.drop, self._longest - seconds)
