"""Events on their way from a connection to the user's loop."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from operator import length_hint
from typing import Any, Generic, Self, TypeVar

from jac_bindings._driver.runtime.base import run_sync

EventT = TypeVar("EventT")


class Feed(ABC, Generic[EventT]):
    """A queue of batches, so that a reader takes the lock once a read, not once an event."""

    def __init__(self) -> None:
        self.pending: Iterator[EventT] = iter(())
        """What a reader has taken and not yet handed on."""
        self.batches: deque[tuple[list[Any], int]] = deque()
        self.size = 0
        self.readers: set[int] = set()

    def put(self, events: list[Any], size: int) -> None:
        """Queue events that take about `size` bytes."""
        self.batches.append((events, size))
        self.size += size

    def take(self) -> list[Any]:
        """The oldest batch."""
        events, size = self.batches.popleft()
        self.size -= size
        return events

    def advance(self) -> bool:
        """Make the oldest batch `pending`, unless another reader has. False if there is none."""
        if not length_hint(self.pending):
            if not self.batches:
                return False
            self.pending = iter(self.take())
        return True

    @abstractmethod
    async def refill(self) -> bool:
        """Wait for more `pending` events. False at the end."""

    @abstractmethod
    def left(self) -> None:
        """A reader has gone. This may run in a finaliser, so it takes no lock."""


class _Reader(Generic[EventT]):
    """One loop over a feed. Leaving the loop drops it, which is how the feed finds out."""

    def __init__(self, feed: Feed[EventT], owner: object = None) -> None:
        self._feed = feed
        self._owner = owner  # Kept alive for as long as the loop runs.
        feed.readers.add(id(self))

    def __del__(self) -> None:
        self._feed.readers.discard(id(self))
        self._feed.left()


class AsyncReader(_Reader[EventT]):
    """An async iterator of a feed's events."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> EventT:
        while True:
            for event in self._feed.pending:
                return event
            if not await self._feed.refill():
                raise StopAsyncIteration


class SyncReader(_Reader[EventT]):
    """A blocking iterator of a feed's events."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> EventT:
        while True:
            for event in self._feed.pending:
                return event
            if not run_sync(self._feed.refill()):
                raise StopIteration
