"""The turns that have a time limit, soonest first."""

import heapq
from itertools import count

from jac_proto.session.client_turn import ClientTurn


class Timeouts:
    """Thousands of turns may queue, and the deadline is asked for after every step."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, ClientTurn]] = []
        self._order = count()

    def add(self, turn: ClientTurn, deadline: float) -> None:
        """Give `turn` until `deadline`."""
        heapq.heappush(self._heap, (deadline, next(self._order), turn))

    def deadline(self) -> float | None:
        """When the next turn that has not yet settled runs out of time."""
        heap = self._heap
        while heap and heap[0][2].settled:
            heapq.heappop(heap)
        return heap[0][0] if heap else None

    def pop_late(self, now: float) -> ClientTurn | None:
        """A turn whose time has run out."""
        deadline = self.deadline()
        return None if deadline is None or now < deadline else heapq.heappop(self._heap)[2]
