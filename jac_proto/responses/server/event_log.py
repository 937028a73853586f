"""The events of a background response, which any number of clients may read from any point.

They are kept in compressed batches, since the events of one response repeat most of their text. The
last event is not among them. It holds the whole response, and is made again from that.
"""

import zlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

from jac_proto.limits import KIB

_BATCH_SIZE = 128 * KIB
_BATCH_OVERHEAD = 128


class Batch(NamedTuple):
    """The events with the numbers from `first` up to, but not including, `end`."""

    first: int
    end: int
    data: bytes
    """One line for each event, with its type, a space and its JSON, compressed by zlib."""


class EventLog:
    """Gathers events into batches. One thread may add to it while others read."""

    def __init__(self) -> None:
        self.batches: list[Batch] = []
        self.size = 0
        """The memory of the batches."""
        # The number of the first open line and the lines are one value, so a reader sees both.
        self._open: tuple[int, list[bytes]] = 0, []
        self._open_size = 0

    def add(self, name: bytes, texts: Sequence[bytes]) -> None:
        """Add an event of the type `name` for each of the JSON `texts`."""
        self._open[1].extend(map((name + b" ").__add__, texts))
        self._open_size += sum(map(len, texts))
        if self._open_size > _BATCH_SIZE:
            self.seal()

    def seal(self) -> None:
        """Make a batch of the events that are in none."""
        first, lines = self._open
        if lines:
            batch = Batch(first, first + len(lines), zlib.compress(b"\n".join(lines), 1))
            self.batches.append(batch)
            self.size += size_of([batch])
            self._open, self._open_size = (batch.end, []), 0

    def read(self, first: int) -> list[bytes]:
        """Return the next few events, from number `first`."""
        start, lines = self._open
        return lines[first - start :] if first >= start else read_batches(self.batches, first)


def read_batches(batches: Sequence[Batch], first: int) -> list[bytes]:
    """Return the events from number `first` to the end of the batch that holds it, if one does."""
    index = bisect_right(batches, first, key=itemgetter(1))
    if index == len(batches):
        return []
    batch = batches[index]
    return zlib.decompress(batch.data).split(b"\n")[first - batch.first :]


def by_type(lines: Iterable[bytes]) -> Iterator[tuple[bytes, list[bytes]]]:
    """Yield the type and the JSON texts of each run of events that have the same type."""
    name, texts = b"", list[bytes]()
    for line in lines:
        kind, _, text = line.partition(b" ")
        if kind != name and texts:
            yield name, texts
            texts = []
        name = kind
        texts.append(text)
    if texts:
        yield name, texts


def size_of(batches: Iterable[Batch]) -> int:
    """Return roughly the memory of these batches."""
    return sum([len(batch.data) + _BATCH_OVERHEAD for batch in batches])
