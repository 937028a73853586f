"""One direction of one connection: a send buffer, the link's queue, and the way beyond it."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from random import Random
from typing import TypeAlias

from jac_proto.limits import KIB
from jac_proto.testing.link import Link
from jac_proto.testing.network import Network
from jac_proto.testing.reno import SEGMENT, Reno

_PIECE_TIME = 0.004  # Bytes arrive in pieces, each about this much of the link's time.

Marker: TypeAlias = Callable[[float], None]


class Pipe:
    """An ordered stream of bytes, which an empty piece ends."""

    def __init__(self, link: Link, network: Network, random: Random, *, up: bool) -> None:
        self.open = True
        self._link = link
        self._up = up
        self._random = random
        self._queue, self._queue_back = (
            (network.up, network.down) if up else (network.down, network.up)
        )
        self._reno = Reno()
        self._unsent = bytearray()
        self._end_unsent = False
        self._markers: deque[tuple[int, Marker]] = deque()  # by their place in the stream
        self._queued: deque[tuple[float, int]] = deque()
        self._pieces: deque[tuple[float, bytearray | Marker]] = deque()
        self._sent = self._taken = 0
        self._stalled_until = 0.0

    @property
    def room(self) -> int:
        """How many more bytes may enter now."""
        return max(0, self._ways()[0].buffer - len(self._unsent) - self._sent + self._taken)

    @property
    def delay(self) -> float:
        """Seconds one way, when nothing is queued."""
        return self._ways()[0].delay

    def backlog(self, now: float) -> int:
        """How many bytes wait, in the send buffer or in the link's queue."""
        return len(self._unsent) + sum(size for leaves_at, size in self._queued if leaves_at > now)

    def put(self, data: bytes | bytearray, now: float) -> None:
        """Send `data`. No bytes at all closes the pipe."""
        if self.open:
            self._unsent += data
            self.open, self._end_unsent = bool(data), not data
            self.transmit(now)

    def mark(self, marker: Marker, now: float) -> None:
        """Call `marker` when a message sent now would arrive. It takes no room, and is not lost."""
        if self.open:
            self._markers.append((self._sent + len(self._unsent), marker))
            self._send_markers(now)

    def transmit(self, now: float) -> None:
        """Move into the link's queue what may go now. Only a link with loss has a window."""
        if now < self._stalled_until:
            return
        link, reno = self._ways()[0], self._reno
        reno.take_acks(now)
        self._send_markers(now)
        whole = int(min(max(link.schedule.at(now) * _PIECE_TIME, KIB), 256 * KIB))
        while self._unsent:
            size = min(len(self._unsent), whole)
            if link.loss:
                size = min(len(self._unsent), max(whole // SEGMENT, 1) * SEGMENT, reno.burst)
                if not reno.admits(size, now):
                    return
            self._send(size, now)
            self._send_markers(now)
        if self._end_unsent:
            self._end_unsent = False
            self._send(0, now)

    def take(self, now: float) -> Iterator[bytearray]:
        """The pieces that have arrived. Those behind a late one wait for it."""
        while self.next_arrival() <= now:
            piece = self._pieces.popleft()[1]
            if isinstance(piece, bytearray):
                self._taken += len(piece)
                yield piece
            else:
                piece(now)

    def next_transmit(self) -> float:
        """When `transmit` next has work."""
        if not (self._unsent or self._end_unsent or self._markers):
            return math.inf
        ack = self._reno.next_ack()
        return max(self._stalled_until, 0.0 if ack == math.inf else ack)

    def next_arrival(self) -> float:
        """When `take` next has something."""
        return self._pieces[0][0] if self._pieces else math.inf

    def stall(self, seconds: float, now: float) -> None:
        """Hold everything where it is for `seconds`."""
        self._stalled_until = max(self._stalled_until, now) + seconds
        self._pieces = deque((max(at, now) + seconds, piece) for at, piece in self._pieces)

    def cut(self) -> None:
        """Lose what is on the way, and all that follows."""
        self.open = self._end_unsent = False
        self._taken = self._sent
        for waiting in self._unsent, self._markers, self._queued, self._pieces:
            waiting.clear()
        self._queue.forget(self)

    def _ways(self) -> tuple[Link, Link]:
        """The link in our direction, and in the other."""
        up, down = self._link, self._link.down or self._link
        return (up, down) if self._up else (down, up)

    def _send(self, size: int, now: float) -> None:
        (link, back), random = self._ways(), self._random
        arrival = self._enqueue(size, now) + link.delay + random.random() * link.jitter
        if link.loss:
            answer = max(arrival, self._queue_back.free_at) + back.delay
            lost = random.random() >= (1 - link.loss) ** math.ceil(size / SEGMENT)
            self._reno.sent(size, now, answer, lost)
            while lost:  # Each new try takes a round trip, and a segment's place in the queue.
                arrival += answer - now
                self._enqueue(min(size, SEGMENT), now)
                lost = random.random() < link.loss
        piece = self._unsent[:size]
        del self._unsent[:size]
        self._sent += size
        while link.split and len(piece) > (cut := random.randint(1, link.split)):
            self._pieces.append((arrival, piece[:cut]))
            del piece[:cut]
        self._pieces.append((arrival, piece))

    def _enqueue(self, size: int, now: float) -> float:
        """Join the link's queue, and tell when the last of `size` bytes will have left it."""
        leaves_at = self._ways()[0].schedule.passed_at(max(self._queue.free_at, now), size)
        self._queue.occupy(self, leaves_at)
        while self._queued and self._queued[0][0] <= now:
            self._queued.popleft()
        self._queued.append((leaves_at, size))
        return leaves_at

    def _send_markers(self, now: float) -> None:
        while self._markers and self._markers[0][0] <= self._sent and now >= self._stalled_until:
            arrival = max(self._queue.free_at, now) + self.delay
            self._pieces.append((arrival, self._markers.popleft()[1]))
