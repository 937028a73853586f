"""A simulated byte stream: ordered and lossless like TCP, with a rate, a delay and a queue."""

import math
from collections import deque
from collections.abc import Iterator
from random import Random

import attrs
from attrs.validators import ge, gt, lt, optional

from jac_proto.limits import KIB, MIB

_PIECE_TIME = 0.004  # Bytes arrive in pieces, each about this much of the link's time.


@attrs.define(kw_only=True)
class Link:
    """Each direction of a link. A change applies to the bytes that enter after it."""

    rate: float = attrs.field(default=math.inf, validator=gt(0))
    """Bytes a second."""
    delay: float = attrs.field(default=0.0, validator=[ge(0), lt(math.inf)])
    """Seconds one way."""
    jitter: float = attrs.field(default=0.0, validator=[ge(0), lt(math.inf)])
    """Up to this many seconds more, at random. Bytes stay in order."""
    split: int | None = attrs.field(default=None, validator=optional(ge(1)))
    """Deliver bytes in pieces of random size, from one byte to this many."""
    buffer: int = attrs.field(default=4 * MIB, validator=ge(1))
    """Bytes on the way at which the sender must wait, as with a socket's send buffer."""


class Pipe:
    """One direction of one connection. An empty piece is the end of the stream."""

    def __init__(self, link: Link, random: Random) -> None:
        self.open = True
        self._link = link
        self._random = random
        self._pieces: deque[tuple[float, memoryview]] = deque()
        self._queued = 0
        self._free_at = 0.0

    @property
    def room(self) -> int:
        """How many more bytes may enter now."""
        return max(0, self._link.buffer - self._queued)

    def put(self, data: bytes | bytearray, now: float) -> None:
        """Send `data`. No bytes at all closes the pipe."""
        if not self.open:
            return
        link, random, view = self._link, self._random, memoryview(bytes(data))
        self.open = bool(view)
        self._queued += len(view)
        whole = int(min(max(link.rate * _PIECE_TIME, KIB), 256 * KIB))
        while True:
            size = random.randint(1, link.split) if link.split else whole
            piece, view = view[:size], view[size:]
            self._free_at = max(self._free_at, now) + len(piece) / link.rate
            arrival = self._free_at + link.delay + random.random() * link.jitter
            self._pieces.append((arrival, piece))
            if not view:
                return

    def take(self, now: float) -> Iterator[memoryview]:
        """The pieces that have arrived."""
        while self._pieces and self._pieces[0][0] <= now:
            piece = self._pieces.popleft()[1]
            self._queued -= len(piece)
            yield piece

    def next_arrival(self) -> float | None:
        """When `take` next has something."""
        return self._pieces[0][0] if self._pieces else None

    def stall(self, seconds: float, now: float) -> None:
        """Hold everything where it is for `seconds`."""
        self._free_at = max(self._free_at, now) + seconds
        self._pieces = deque((max(at, now) + seconds, piece) for at, piece in self._pieces)

    def cut(self) -> None:
        """Lose what is on the way, and all that follows."""
        self.open, self._queued = False, 0
        self._pieces.clear()
