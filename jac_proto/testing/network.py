"""What the pairs on one link have in common: the clock, and a queue in each direction."""

import math
from collections.abc import Callable
from typing import Protocol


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
