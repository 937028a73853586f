"""Events on their way from a connection to the user's loop."""

from abc import ABC, abstractmethod
from collections import deque
from typing import Generic, Self, TypeVar

from jac_bindings._driver.runtime.base import Bell, run_sync
from jac_proto.errors import JacError

EventT = TypeVar("EventT")


class Feed(ABC, Generic[EventT]):
    """A queue that a reader pops without the lock. Its owner rings `bell` after any change."""

    def __init__(self, events: deque[EventT], bell: Bell) -> None:
        self.events = events
        self.bell = bell
        self.calm = False
        """A reader that has run out of events need only wait for the bell."""
        self.readers: set[int] = set()
        self.reported: type | None = None
        """A reader reports each event of this type to `taken`."""

    @abstractmethod
    async def refill(self) -> bool:
        """A reader has run out while not `calm`. Return True to look again, or False at the end."""

    @abstractmethod
    def left(self) -> None:
        """A reader has gone. This may run in a finaliser, so it takes no lock."""

    def interrupted(self) -> None:
        """A reader's step has been cancelled. This may run in a finaliser too."""

    def taken(self, event: EventT) -> None:
        """A reader has taken an event of the type `reported`."""


class FeedReader(Generic[EventT]):
    """One loop over a feed. Leaving the loop drops it, which is how the feed finds out."""

    def __init__(self, feed: Feed[EventT], owner: object = None) -> None:
        self._feed = feed
        self._owner = owner  # Kept alive for as long as the loop runs.
        feed.readers.add(id(self))
        feed.calm = False  # The bell wakes only one reader, so the feed has to count them again.

    def __del__(self) -> None:
        if hasattr(self, "_feed"):  # Ctrl-C may have come before `__init__` began.
            self._feed.readers.discard(id(self))
            self._feed.left()


class AsyncReader(FeedReader[EventT]):
    """An async iterator of a feed's events."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> EventT:
        feed = self._feed
        try:
            while not feed.events:
                if feed.calm:
                    await feed.bell.wait()
                elif not await feed.refill():
                    raise StopAsyncIteration
            event = feed.events.popleft()
            if type(event) is feed.reported:
                feed.taken(event)
        except BaseException as error:
            if not isinstance(error, StopAsyncIteration | JacError):
                feed.interrupted()
            del self  # The traceback would keep the reader, after its loop has been left.
            raise
        return event


class SyncReader(FeedReader[EventT]):
    """A blocking iterator of a feed's events."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> EventT:
        feed = self._feed
        try:
            while True:
                if feed.events:
                    try:
                        event = feed.events.popleft()
                    except IndexError:  # Another thread was quicker.
                        continue
                    if type(event) is feed.reported:
                        feed.taken(event)
                    return event
                if not run_sync(_wait(feed)):
                    raise StopIteration
        except BaseException as error:
            if not isinstance(error, StopIteration | JacError):
                feed.interrupted()
            del self  # As in `AsyncReader`.
            raise


async def _wait(feed: Feed[EventT]) -> bool:
    if not feed.calm:
        return await feed.refill()
    await feed.bell.wait()
    return True
