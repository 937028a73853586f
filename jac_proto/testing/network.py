"""One direction of one connection: a send buffer, the link's queue, and the way beyond it.

What the pairs on one link have in common: the clock, and a queue in each direction.

What loss does to a TCP sender: the congestion window of RFC 5681, without its timeouts.

The description of a simulated link.
"""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from random import Random
from typing import Any, Protocol, TypeAlias

import attrs
from attrs.validators import ge, lt, optional

from jac_proto.limits import KIB, MIB


class Actor(Protocol):
    """Something that happens on the clock."""

    def wake(self, now: float) -> None:
        """The user has had control, and may have given commands."""

    def due(self) -> float:
        """When `step` next has work."""

    def step(self, now: float) -> None:
        """Do that work."""


class Bottleneck:
    """The queue of one direction. Bytes leave in the order that they came, whoever sent them."""

    def __init__(self) -> None:
        self.free_at = 0.0
        """When the last byte will have left."""
        self._last: dict[object, float] = {}

    def wait(self, now: float) -> float:
        """How long a byte that joins now has to wait."""
        return max(0.0, self.free_at - now)

    def occupy(self, sender: object, until: float) -> None:
        """Bytes of `sender` have joined the queue, and will have left at `until`."""
        self.free_at = self._last[sender] = until

    def forget(self, sender: object) -> None:
        """The bytes of `sender` are lost, so later ones need not wait for them."""
        self._last.pop(sender, None)
        self.free_at = max(self._last.values(), default=0.0)


class Network:
    """Steps its actors in the order of their times."""

    def __init__(self) -> None:
        self.now = 0.0
        self.up, self.down = Bottleneck(), Bottleneck()
        self.actors: list[Actor] = []
        self.pairs = 0

    def run(self, condition: Callable[[], object], seconds: float) -> bool:
        """Run until `condition()` is true or `seconds` have passed, and tell whether it is."""
        if not 0 <= seconds < math.inf:
            raise ValueError(f"cannot run for {seconds} seconds")
        limit = self.now + seconds
        for actor in self.actors:
            actor.wake(self.now)
        while not condition():
            times = [actor.due() for actor in self.actors]
            if (due := min(times)) > limit:
                self.now = limit
                return bool(condition())
            self.now = max(self.now, due)
            self.actors[times.index(due)].step(self.now)
        return True


SEGMENT = 1448
"""What an Ethernet frame carries after the headers of IPv4, and of TCP with timestamps."""


class Reno:
    """Doubles each round trip until a loss. Then it gains a segment in each, and halves on loss."""

    def __init__(self) -> None:
        self._window = 10.0 * SEGMENT  # RFC 6928
        self._in_flight = 0
        self._halved_at = -math.inf
        self._full_at = -math.inf
        self._acks: deque[tuple[float, float, int, bool]] = deque()

    @property
    def burst(self) -> int:
        """How many bytes may go as one piece. Piece by piece is faster than segment by segment."""
        return max(1, int(self._window / 8 / SEGMENT)) * SEGMENT

    def admits(self, size: int, now: float) -> bool:
        """Whether `size` more bytes fit the window."""
        if self._in_flight + size <= self._window:
            return True
        self._full_at = now
        return False

    def sent(self, size: int, now: float, answered_at: float, lost: bool) -> None:
        """A piece has left. At `answered_at` the sender learns whether it came through."""
        self._in_flight += size
        self._acks.append((answered_at, now, size, lost))

    def next_ack(self) -> float:
        """When `take_acks` next has something."""
        return self._acks[0][0] if self._acks else math.inf

    def take_acks(self, now: float) -> None:
        """Act on the answers that have come."""
        while self.next_ack() <= now:
            at, sent_at, size, lost = self._acks.popleft()
            self._in_flight -= size
            if sent_at < self._halved_at:
                continue  # One halving answers for all that was on the way at the time.
            if lost:
                self._window, self._halved_at = max(self._window / 2, 2 * SEGMENT), at
            elif sent_at <= self._full_at:  # A window that is not used does not grow.
                slow_start = self._halved_at == -math.inf
                self._window += size if slow_start else SEGMENT * size / self._window


class Schedule:
    """A rate over time."""

    def __init__(self, rate: float | Mapping[float, float]) -> None:
        rates = rate if isinstance(rate, Mapping) else {0.0: rate}
        if 0 not in rates or not all(0 <= time < math.inf for time in rates):
            raise ValueError("a schedule for 'rate' must start at time 0, and its times be finite")
        if wrong := [value for value in rates.values() if not value > 0]:
            raise ValueError(f"'rate' must be > 0: {wrong[0]}")
        starts = sorted(rates)
        self._rates = [rates[start] for start in starts]
        self._ends = [*starts[1:], math.inf]

    def at(self, time: float) -> float:
        """Bytes a second at `time`."""
        return self._rates[bisect_right(self._ends, time)]

    def passed_at(self, time: float, size: float) -> float:
        """When `size` bytes have passed, if the first does at `time`."""
        step = bisect_right(self._ends, time)
        while size > (room := (self._ends[step] - time) * self._rates[step]):
            time, size, step = self._ends[step], size - room, step + 1
        return time + size / self._rates[step]


def _schedule(link: "Link", field: Any, rate: float | Mapping[float, float]) -> None:
    link.schedule = Schedule(rate)


def _check_down(link: "Link", field: Any, down: Any) -> None:
    if down is not None and (down is link or not isinstance(down, Link) or down.down):
        raise ValueError("'down' must be another Link, with no 'down' of its own")


@attrs.define(kw_only=True)
class Link:
    """A link between clients and servers. A change applies to the bytes that enter after it.

    All the pairs that are given one `Link` share its rate, its queue and its clock.
    """

    rate: float | Mapping[float, float] = attrs.field(default=math.inf, validator=_schedule)
    """Bytes a second, or a schedule of them such as `{0: 1e6, 30: 1e5}`, by the link's clock."""
    delay: float = attrs.field(default=0.0, validator=[ge(0), lt(math.inf)])
    """Seconds one way."""
    jitter: float = attrs.field(default=0.0, validator=[ge(0), lt(math.inf)])
    """Up to this many seconds more, at random. Bytes stay in order."""
    loss: float = attrs.field(default=0.0, validator=[ge(0), lt(1)])
    """The chance that a TCP segment is lost, and has to be sent again."""
    split: int | None = attrs.field(default=None, validator=optional(ge(1)))
    """Deliver bytes in pieces of random size, from one byte to this many."""
    buffer: int = attrs.field(default=4 * MIB, validator=ge(1))
    """Bytes on the way at which a sender must wait, as with a socket's send buffer."""
    down: "Link | None" = attrs.field(default=None, validator=_check_down)
    """The direction from server to client, if it differs. The other fields then mean up."""

    # The simulator's own.
    schedule: Schedule = attrs.field(init=False, repr=False, eq=False)
    network: Network = attrs.field(factory=Network, init=False, repr=False, eq=False)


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
