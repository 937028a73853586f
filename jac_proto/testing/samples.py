"""Measures a pair at regular times, without changing its run."""

import math
from collections.abc import Callable, Iterable

from jac_proto.testing.network import Network
from jac_proto.testing.pipe import Pipe
from jac_proto.transfer.events import FileDone, FileFailed, FileProgress, FileStarted
from jac_proto.transfer.transfer import Transfer


class Intake:
    """Follows the files that one end receives, over all of its connections."""

    def __init__(self) -> None:
        self.written = 0
        self._offsets: dict[Transfer, int] = {}

    @property
    def credit(self) -> int:
        """What the end has granted beyond the bytes that it has written."""
        return sum(transfer.credit for transfer in self._offsets)

    def follow(self, events: Iterable[object]) -> None:
        """Take the end's events."""
        for event in events:
            match event:
                case FileStarted(transfer, offset) if not transfer.sending:
                    self._offsets[transfer] = offset
                case FileProgress(transfer, offset) if not transfer.sending:
                    self.written += offset - self._offsets[transfer]
                    self._offsets[transfer] = offset
                case FileDone(transfer) | FileFailed(transfer):
                    self._offsets.pop(transfer, None)


class Sampler:
    """Adds to `rows` every so often. `pipes` gives the pair's current way up and way down."""

    def __init__(
        self,
        every: float,
        network: Network,
        pipes: Callable[[], tuple[Pipe, Pipe]],
        intakes: tuple[Intake, Intake],
    ) -> None:
        if not 0 < every < math.inf:
            raise ValueError(f"cannot sample every {every} seconds")
        self.rows: list[dict[str, float]] = []
        self._every = every
        self._network = network
        self._pipes = pipes
        self._intakes = intakes
        self._start = network.now
        self._count = 0

    def wake(self, now: float) -> None:
        """Commands change nothing here."""

    def due(self) -> float:
        """When the next row is due."""
        return self._start + self._count * self._every

    def step(self, now: float) -> None:
        """Add a row. Its chat delay is filled in when a marker has been there and back."""
        up, down = self._pipes()
        idle = up.delay + down.delay
        queues = self._network.up.wait(now) + self._network.down.wait(now)
        row = {"time": now}
        for name, pipe, intake in zip(("up", "down"), (up, down), self._intakes, strict=True):
            row[f"bytes_{name}"] = intake.written
            row[f"credit_{name}"] = intake.credit
            row[f"queue_{name}"] = pipe.backlog(now)
        row |= {"round_trip": idle + queues, "chat_delay": math.nan}
        self.rows.append(row)
        self._count += 1

        def answered(at: float) -> None:
            row["chat_delay"] = max(0.0, round(at - now - idle, 9))

        up.mark(lambda at: down.mark(answered, at), now)
