"""A simulated network: the link, its virtual clock, and the byte streams that cross it.

Each direction of a connection is a `Pipe`. Bytes wait in its send buffer, pass through the link's
one queue for that direction at the link's rate, and arrive a delay later. Their time of arrival is
worked out when they enter the queue, so the clock can jump from one event to the next.

The invariant is that a pipe delivers every byte once and in order, as TCP does, unless it is cut.
So loss only delays bytes and shrinks the sender's congestion window.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from random import Random
from typing import Protocol, TypeAlias

import attrs
from attrs.validators import ge, lt, optional

from jac_proto.limits import KIB, MIB

_SEGMENT = 1448
"""The payload of an Ethernet frame, after the headers of IPv4 and of TCP with timestamps."""

# For speed, bytes travel in pieces that each take about this many seconds of the link.
_PIECE_TIME = 0.004

Marker: TypeAlias = Callable[[float], None]
"""A function that is called with the time at which a marked place in a stream arrives."""


@attrs.define(kw_only=True)
class Link:
    """A simulated link between clients and servers. Each field applies to each direction.

    All the pairs that are given the same `Link` share its rate, its queue and its clock. You may
    change a field at any time, and the change applies to the bytes that enter afterwards.

    Raises:
        ValueError: A field has an impossible value.
    """

    rate: float | Mapping[float, float] = attrs.field(default=math.inf)
    """The bytes a second, which are unlimited by default.

    It may be a schedule such as `{0: 1e6, 30: 1e5}`, whose keys are times on the clock. A schedule
    also slows the bytes that are already queued.
    """
    delay: float = attrs.field(default=0.0, validator=[ge(0), lt(math.inf)])
    """The seconds that a byte takes one way."""
    jitter: float = attrs.field(default=0.0, validator=[ge(0), lt(math.inf)])
    """The most seconds that are added to the delay at random. Bytes stay in order."""
    loss: float = attrs.field(default=0.0, validator=[ge(0), lt(1)])
    """The chance, below 1, that a TCP segment is lost and has to be sent again."""
    split: int | None = attrs.field(default=None, validator=optional(ge(1)))
    """If set, bytes arrive in pieces of random size, from one byte to this many."""
    buffer: int = attrs.field(default=4 * MIB, validator=ge(1))
    """The bytes in flight at which a sender must wait, as with a socket's send buffer."""
    down: Link | None = attrs.field(default=None)
    """Another `Link` for the way from server to client. The other fields then describe the way up.
    """

    # These two are for the simulator's own use.
    schedule: Schedule = attrs.field(init=False, repr=False, eq=False)
    network: Network = attrs.field(factory=lambda: Network(), init=False, repr=False, eq=False)

    @rate.validator
    def _make_schedule(self, field: object, rate: float | Mapping[float, float]) -> None:
        # attrs runs validators on assignment too, so the schedule follows a change of the rate.
        self.schedule = Schedule(rate)

    @down.validator
    def _check_down(self, field: object, down: object) -> None:
        if down is not None and (down is self or not isinstance(down, Link) or down.down):
            raise ValueError("'down' must be another Link, with no 'down' of its own")


class Actor(Protocol):
    """Something that acts on the virtual clock, such as one end of a pair."""

    def wake(self, now: float) -> None:
        """Prepare to look for commands, which the user may have given since the last run."""

    def due(self) -> float:
        """Return the time at which `step` next has work."""

    def step(self, now: float) -> None:
        """Do the work that is due."""


class Network:
    """The clock and the two queues that all pairs on a link share. It steps them in time order."""

    def __init__(self) -> None:
        self.now = 0.0
        self._running = False
        self.up, self.down = Bottleneck(), Bottleneck()
        self.actors: list[Actor] = []
        self.pairs = 0

    def settle(self) -> None:
        """Have the actors act on a change: at once, or next if one of them has made it."""
        if self._running:
            for actor in self.actors:
                actor.wake(self.now)
        else:
            self.run(lambda: False, 0.0)

    def run(self, condition: Callable[[], object], seconds: float) -> bool:
        """Run until `condition()` is true or `seconds` have passed, and tell whether it is."""
        if not 0 <= seconds < math.inf:
            raise ValueError(f"cannot run for {seconds} seconds")
        limit = self.now + seconds
        for actor in self.actors:
            actor.wake(self.now)
        self._running = True
        try:
            while not condition():
                times = [actor.due() for actor in self.actors]
                if (due := min(times)) > limit:
                    self.now = limit
                    return bool(condition())
                self.now = max(self.now, due)
                self.actors[times.index(due)].step(self.now)
        finally:
            self._running = False
        return True


class Pipe:
    """One direction of one connection: an ordered stream of bytes, ended by an empty piece."""

    def __init__(self, link: Link, network: Network, random: Random, *, up: bool) -> None:
        self.open = True
        self._link = link
        self._up = up
        self._random = random
        self._queue, self._queue_back = (
            (network.up, network.down) if up else (network.down, network.up)
        )
        self._reno = _Reno()
        self._unsent = bytearray()
        self._end_unsent = False
        # Each marker has the offset in the stream that it follows.
        self._markers: deque[tuple[int, Marker]] = deque()
        self._queued: deque[tuple[float, int]] = deque()
        self._pieces: deque[tuple[float, bytearray | Marker]] = deque()
        self._sent = self._taken = 0
        self._stalled_until = 0.0

    @property
    def room(self) -> int:
        """The number of bytes that may still enter the send buffer."""
        return max(0, self._directions()[0].buffer - len(self._unsent) - self._sent + self._taken)

    @property
    def delay(self) -> float:
        """The seconds that a byte takes one way when nothing is queued."""
        return self._directions()[0].delay

    def backlog(self, now: float) -> int:
        """Return how many bytes wait in the send buffer or in the link's queue."""
        return len(self._unsent) + sum(size for leaves_at, size in self._queued if leaves_at > now)

    def put(self, data: bytes | bytearray, now: float) -> None:
        """Send `data`. Empty data closes the pipe."""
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
        """Move bytes from the send buffer to the link's queue, as far as the window allows.

        Only a link with loss has a congestion window.
        """
        if now < self._stalled_until:
            return
        link, reno = self._directions()[0], self._reno
        reno.take_acks(now)
        self._send_markers(now)
        whole = int(min(max(link.schedule.at(now) * _PIECE_TIME, KIB), 256 * KIB))
        while self._unsent:
            size = min(len(self._unsent), whole)
            if link.loss:
                size = min(len(self._unsent), max(whole // _SEGMENT, 1) * _SEGMENT, reno.burst)
                if not reno.admits(size, now):
                    return
            self._send(size, now)
            self._send_markers(now)
        if self._end_unsent:
            self._end_unsent = False
            self._send(0, now)

    def take(self, now: float) -> Iterator[bytearray]:
        """Yield the pieces that have arrived. Those behind a late piece wait for it."""
        while self.next_arrival() <= now:
            piece = self._pieces.popleft()[1]
            if isinstance(piece, bytearray):
                self._taken += len(piece)
                yield piece
            else:
                piece(now)

    def next_transmit(self) -> float:
        """Return the time at which `transmit` next has work."""
        if not (self._unsent or self._end_unsent or self._markers):
            return math.inf
        ack = self._reno.next_ack()
        return max(self._stalled_until, 0.0 if ack == math.inf else ack)

    def next_arrival(self) -> float:
        """Return the time at which `take` next has a piece."""
        return self._pieces[0][0] if self._pieces else math.inf

    def stall(self, seconds: float, now: float) -> None:
        """Stop all bytes where they are for `seconds`."""
        self._stalled_until = max(self._stalled_until, now) + seconds
        self._pieces = deque((max(at, now) + seconds, piece) for at, piece in self._pieces)

    def cut(self) -> None:
        """Lose what is on the way, and all that follows."""
        self.open = self._end_unsent = False
        self._taken = self._sent
        for waiting in self._unsent, self._markers, self._queued, self._pieces:
            waiting.clear()
        self._queue.forget(self)

    def _directions(self) -> tuple[Link, Link]:
        """Return the link for this pipe's direction, and the link for the other."""
        up, down = self._link, self._link.down or self._link
        return (up, down) if self._up else (down, up)

    def _send(self, size: int, now: float) -> None:
        (link, back), random = self._directions(), self._random
        arrival = self._enqueue(size, now) + link.delay + random.random() * link.jitter
        if link.loss:
            answer = max(arrival, self._queue_back.free_at) + back.delay
            lost = random.random() >= (1 - link.loss) ** math.ceil(size / _SEGMENT)
            self._reno.sent(size, now, answer, lost)
            while lost:  # Each new try takes a round trip, and a segment's place in the queue.
                arrival += answer - now
                self._enqueue(min(size, _SEGMENT), now)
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
        leaves_at = self._directions()[0].schedule.passed_at(max(self._queue.free_at, now), size)
        self._queue.occupy(self, leaves_at)
        while self._queued and self._queued[0][0] <= now:
            self._queued.popleft()
        self._queued.append((leaves_at, size))
        return leaves_at

    def _send_markers(self, now: float) -> None:
        while self._markers and self._markers[0][0] <= self._sent and now >= self._stalled_until:
            arrival = max(self._queue.free_at, now) + self.delay
            self._pieces.append((arrival, self._markers.popleft()[1]))


class Bottleneck:
    """The queue of one direction. Bytes leave in the order that they came, whoever sent them."""

    def __init__(self) -> None:
        self.free_at = 0.0
        """The time at which the last queued byte will have left."""
        self._last: dict[object, float] = {}

    def wait(self, now: float) -> float:
        """Return the seconds that a byte would wait if it joined the queue now."""
        return max(0.0, self.free_at - now)

    def occupy(self, sender: object, until: float) -> None:
        """Note that bytes of `sender` have joined the queue, and will have left at `until`."""
        self.free_at = self._last[sender] = until

    def forget(self, sender: object) -> None:
        """Drop the queued bytes of `sender`, so that later bytes need not wait for them."""
        self._last.pop(sender, None)
        self.free_at = max(self._last.values(), default=0.0)


class Schedule:
    """A link's rate, which may change at given times."""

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
        """Return the bytes a second at `time`."""
        return self._rates[bisect_right(self._ends, time)]

    def passed_at(self, time: float, size: float) -> float:
        """Return when `size` bytes will have passed, if the first of them does at `time`."""
        step = bisect_right(self._ends, time)
        while size > (room := (self._ends[step] - time) * self._rates[step]):
            time, size, step = self._ends[step], size - room, step + 1
        return time + size / self._rates[step]


class _Reno:
    """A TCP sender's congestion window, as in RFC 5681 but without its timeouts.

    It doubles each round trip until a loss. After that it gains a segment each round trip, and
    halves at each loss.
    """

    def __init__(self) -> None:
        self._window = 10.0 * _SEGMENT  # This is the initial window of RFC 6928.
        self._in_flight = 0
        self._halved_at = -math.inf
        self._full_at = -math.inf
        self._acks: deque[tuple[float, float, int, bool]] = deque()

    @property
    def burst(self) -> int:
        """The most bytes to send as one piece. Larger pieces make the simulation faster."""
        return max(1, int(self._window / 8 / _SEGMENT)) * _SEGMENT

    def admits(self, size: int, now: float) -> bool:
        """Return whether `size` more bytes fit in the window, and note the time if they do not."""
        if self._in_flight + size <= self._window:
            return True
        self._full_at = now
        return False

    def sent(self, size: int, now: float, answered_at: float, lost: bool) -> None:
        """Note that a piece has left. At `answered_at` the sender learns whether it was lost."""
        self._in_flight += size
        self._acks.append((answered_at, now, size, lost))

    def next_ack(self) -> float:
        """Return the time at which the next acknowledgement arrives."""
        return self._acks[0][0] if self._acks else math.inf

    def take_acks(self, now: float) -> None:
        """Grow or halve the window for the acknowledgements that have arrived."""
        while self.next_ack() <= now:
            at, sent_at, size, lost = self._acks.popleft()
            self._in_flight -= size
            if sent_at < self._halved_at:
                # The window halves only once for all that was in flight at the time of a loss.
                continue
            if lost:
                self._window, self._halved_at = max(self._window / 2, 2 * _SEGMENT), at
            elif sent_at <= self._full_at:  # A window that is not used does not grow.
                slow_start = self._halved_at == -math.inf
                self._window += size if slow_start else _SEGMENT * size / self._window
