"""A source and a sink that keep files in memory, for embedders and tests.

Where a transfer's bytes come from and go to.

The core calls these methods only inside a `Job`, one at a time for each transfer, so they may
block. They report trouble with `TransferError` or `OSError`. Hashing is not their business.
"""

import inspect
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import UnionType
from typing import TypeAlias

import attrs

from jac_proto.errors import TransferError
from jac_proto.limits import MIB
from jac_proto.model import StoredFile

Data: TypeAlias = bytes | bytearray | memoryview


@attrs.frozen
class Offer:
    """A file that the peer wants to send. `name` has been made safe."""

    name: str
    size: int
    mime: str | None = None
    sha256: str | None = None
    token: str | None = attrs.field(default=None, repr=False)
    user: str | None = None
    """On a server, who makes the offer."""


def require(value: object, kind: type | UnionType, what: str) -> None:
    """Check a value from a user's source or sink, before it can reach the wire."""
    if isinstance(value, bool) or not isinstance(value, kind):
        raise TypeError(
            f"{what} must be {getattr(kind, '__name__', kind)}, not {type(value).__name__}"
        )


def _refuse_async(subclass: type, *methods: str) -> None:
    for name in methods:
        if inspect.iscoroutinefunction(getattr(subclass, name)):
            raise TypeError(f"{subclass.__name__}.{name} runs in a thread, and cannot be async")


class Source(ABC):
    """A file to send. Each attempt opens it, reads it from the start and closes it."""

    name: str
    mime: str | None = None
    token: str | None = None
    """The receiver's resume token from an earlier attempt. `open` may load it."""

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        _refuse_async(cls, "open", "read", "changed", "remember", "close")

    @abstractmethod
    def open(self) -> int:
        """Begin an attempt, and return the size."""

    @abstractmethod
    def read(self, offset: int, size: int) -> Data:
        """Return `size` bytes that will not change later. Fewer means that the file shrank."""

    def changed(self) -> bool:
        """Whether the file was modified since `open`."""
        return False

    def remember(self, token: str | None) -> None:
        """Keep the token for a later attempt, or forget it."""
        self.token = token

    def close(self) -> None:  # noqa: B027
        """End an attempt that `open` began."""


class Sink(ABC):
    """A place for one incoming file. One that cannot resume needs only `write` and `publish`."""

    token: str | None = None
    """What the sender must present to resume."""
    offset: int = 0
    """How many bytes an earlier attempt left here."""
    sha256: str | None = None
    """The digest that was recorded for those bytes."""

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        _refuse_async(cls, "read", "write", "checkpoint", "publish", "close")

    def read(self, offset: int, size: int) -> Data:
        """Return bytes of the earlier attempt, so that they can be hashed again."""
        raise TransferError("bad_partial", "this sink cannot be read back")

    @abstractmethod
    def write(self, data: Data) -> None:
        """Append `data`. It is not verified until `publish`."""

    def checkpoint(self, offset: int, sha256: str) -> None:  # noqa: B027
        """Make the first `offset` bytes durable, by the time `close` returns at the latest."""

    @abstractmethod
    def publish(self, sha256: str) -> StoredFile:
        """The whole file is written and its digest matches: make it available."""

    def close(self, keep: bool) -> None:  # noqa: B027
        """Always the last call. Without `keep`, delete what is unpublished and forget the token."""


Inbox: TypeAlias = Callable[[Offer], Sink]
"""Gives the sink for an offer, or raises `TransferError` with the reason to reject it."""


class MemorySource(Source):
    """Sends `data` under `name`. Sending the same object again resumes."""

    def __init__(self, name: str, data: Data, mime: str | None = None) -> None:
        self.name = name
        self.mime = mime
        self._data = memoryview(bytes(data))

    def open(self) -> int:
        """Return the size."""
        return len(self._data)

    def read(self, offset: int, size: int) -> Data:
        """Return a view of the bytes."""
        return self._data[offset : offset + size]


class MemoryInbox:
    """Receives files as `StoredFile.data`, up to `capacity` bytes in all.

    Use the same inbox in the next session, and an interrupted file resumes.
    """

    def __init__(self, capacity: int = 256 * MIB, random: Callable[[int], bytes] = os.urandom):
        self._capacity = capacity
        self._random = random
        self._shelf = _Shelf()

    @property
    def files(self) -> list[StoredFile]:
        """The files that have arrived whole."""
        # A copy, since another thread's job may add one meanwhile.
        return [sink.file for sink in self._shelf.sinks.copy().values() if sink.file]

    def find(self, user: str, name: str) -> list[StoredFile]:
        """This user's files of that name, for a history that names one."""
        return list(self._shelf.named.get((user, name), ()))

    def __call__(self, offer: Offer) -> Sink:
        """The sink for `offer`."""
        shelf = self._shelf
        earlier = shelf.sinks.get(token := offer.token or "")
        if not (earlier and earlier.identity == (offer.user, offer.name, offer.size)):
            if shelf.used + _cost(offer) > self._capacity:
                raise TransferError("no_space", "the inbox is full")
            shelf.used += _cost(offer)
            token = self._random(16).hex()
        sink = shelf.sinks[token] = _MemorySink(shelf, offer, token)
        return sink


class _Shelf:
    def __init__(self) -> None:
        self.sinks: dict[str | None, _MemorySink] = {}  # The latest for each token.
        self.named: dict[tuple[str | None, str], list[StoredFile]] = {}
        self.used = 0


def _cost(offer: Offer) -> int:
    return max(offer.size, 256)  # Empty files take room too.


class _MemorySink(Sink):
    def __init__(self, shelf: _Shelf, offer: Offer, token: str) -> None:
        earlier = shelf.sinks.get(token)
        self.token = token
        self.identity = (offer.user, offer.name, offer.size)
        self.file: StoredFile | None = earlier.file if earlier else None
        self.saved: tuple[int, str | None] = earlier.saved if earlier else (0, None)
        self.offset, self.sha256 = self.saved
        self.data: bytearray = earlier.data[: self.offset] if earlier else bytearray()
        self._shelf = shelf
        self._offer = offer

    def read(self, offset: int, size: int) -> Data:
        return ((self.file and self.file.data) or self.data)[offset : offset + size]

    def write(self, data: Data) -> None:
        self.data += data

    def checkpoint(self, offset: int, sha256: str) -> None:
        self.saved = (offset, sha256)

    def publish(self, sha256: str) -> StoredFile:
        offer, latest = self._offer, self._shelf.sinks.get(self.token) is self
        # A client's sessions may fetch one file at once, under one token. Each turn gets its bytes.
        if not latest and offer.user is not None:
            raise TransferError("interrupted", "a newer connection has taken this file over")
        if self.file is None:
            self.file = StoredFile(
                offer.name, offer.size, sha256, offer.mime, data=bytes(self.data)
            )
            self.data, self.saved = bytearray(), (offer.size, sha256)
            if latest:
                self._shelf.named.setdefault((offer.user, offer.name), []).append(self.file)
        return self.file

    def close(self, keep: bool) -> None:
        if not keep and not self.file and self._shelf.sinks.get(self.token) is self:
            del self._shelf.sinks[self.token]
            self._shelf.used -= _cost(self._offer)
