"""Brings events from a connection to the application's loop, for both protocols.

A `Feed` is a queue that a connection fills, and a reader is the iterator that one loop uses. Every
token passes through here, so a reader pops events without the lock. When the queue is empty and
the feed is on its fast path, the reader only waits for the bell, or on threads reads the socket
itself. Anything else, such as the end of the stream or a paused socket, takes the feed off that
path, and the reader calls `refill`.

Python does not tell an iterator that its loop has been left. The loop holds the only reference to
its reader, however, so the reader's finaliser reports it.
"""

from abc import ABC, abstractmethod
from collections import deque
from typing import Generic, Self, TypeVar

from jac_bindings._driver.link import SocketLink
from jac_bindings._driver.runtime.base import Bell, run_sync
from jac_bindings._driver.runtime.shared_reading import stop_reading_here
from jac_proto.errors import JacError

EventT = TypeVar("EventT")


class Feed(ABC, Generic[EventT]):
    """A queue that a reader pops without the lock. Its owner rings `bell` after any change."""

    def __init__(self, events: deque[EventT], bell: Bell, reported: type | None = None) -> None:
        self.events = events
        self.bell = bell
        self.fast_path = False
        """Whether a reader that has run out of events need only wait for the bell."""
        self.link: SocketLink | None = None
        """The link that fills `events`, while the feed is on its fast path."""
        self.readers: set[int] = set()
        """The identities of the live readers. A finaliser can change a set without a lock."""
        self.reported = reported
        """A reader reports each event of this type to `taken`."""

    @abstractmethod
    async def refill(self) -> bool:
        """Wait for more events. Return True for the reader to look again, or False at the end."""

    @abstractmethod
    def left(self) -> None:
        """Note that a reader has gone. This may run in a finaliser, so it must take no lock."""

    def interrupted(self) -> None:
        """Note that a reader's wait has been cancelled. This may run in a finaliser too."""

    def taken(self, event: EventT) -> None:
        """Note that a reader has taken an event of the type `reported`."""


class FeedReader(Generic[EventT]):
    """One loop over a feed. Leaving the loop drops it, which is how the feed finds out."""

    def __init__(self, feed: Feed[EventT], owner: object = None) -> None:
        self._feed = feed
        self._owner = owner  # Dropping the owner would cancel it, so the loop keeps it alive.
        feed.readers.add(id(self))
        # The bell wakes only one reader, so the feed must check whether there are now several.
        feed.fast_path = False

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
                if feed.fast_path:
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

    def __del__(self) -> None:
        super().__del__()
        stop_reading_here()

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
                shared = feed.link.shared if feed.fast_path and feed.link else None
                if not ((shared and shared.read_here(feed.events)) or run_sync(_wait(feed))):
                    raise StopIteration
        except BaseException as error:
            if not isinstance(error, StopIteration | JacError):
                feed.interrupted()
            del self  # The traceback would keep the reader, after its loop has been left.
            raise


async def _wait(feed: Feed[EventT]) -> bool:
    if not feed.fast_path:
        stop_reading_here()
        return await feed.refill()
    await feed.bell.wait()
    return True
