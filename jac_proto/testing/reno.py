"""What loss does to a TCP sender: the congestion window of RFC 5681, without its timeouts."""

import math
from collections import deque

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
