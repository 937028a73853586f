"""Where a transfer's bytes come from and go to: a `Source` on one side, a `Sink` on the other.

The core calls their methods only inside a `Job`, one at a time for each transfer, so they may
block. The core does all the hashing itself. This module also has a source and an inbox that keep
files in memory, and `jac_bindings.store` has the ones for the disk.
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
    """A file that the peer wants to send."""

    name: str
    """The file's name, which has been made safe to use as one component of a path."""
    size: int
    """The file's size in bytes."""
    mime: str | None = None
    """The media type that the sender claims, if any."""
    sha256: str | None = None
    """The digest, if the sender states one in advance. It is checked when the file is whole."""
    token: str | None = attrs.field(default=None, repr=False)
    """The `Sink.token` of an earlier attempt, if the sender wants to resume."""
    user: str | None = None
    """On a server, who makes the offer."""


def _refuse_async(subclass: type, *methods: str) -> None:
    for name in methods:
        if inspect.iscoroutinefunction(getattr(subclass, name)):
            raise TypeError(f"{subclass.__name__}.{name} runs in a thread, and cannot be async")


class Source(ABC):
    """A file to send. Subclass it, set `name`, and write `open` and `read`.

    Each attempt opens the source, reads it from the start and closes it. The methods run in jobs,
    one at a time, so they may block and cannot be async. An exception from any of them but `close`
    fails only this transfer. Raise `TransferError` to choose the reason.
    """

    name: str
    """The name under which the file is offered."""
    mime: str | None = None
    """The file's media type, if it is known."""
    token: str | None = None
    """The receiver's resume token from an earlier attempt. `open` may load it."""

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        _refuse_async(cls, "open", "read", "changed", "remember", "close")

    @abstractmethod
    def open(self) -> int:
        """Begin an attempt, and return the file's size in bytes."""

    @abstractmethod
    def read(self, offset: int, size: int) -> Data:
        """Return the `size` bytes at `offset`, in a buffer that will not change later.

        Returning fewer means that the file has shrunk, and fails the transfer with
        `source_changed`.
        """

    def changed(self) -> bool:
        """Return True if the file has been modified since `open`, which fails the transfer."""
        return False

    def remember(self, token: str | None) -> None:
        """Keep the receiver's `token` for a later attempt, or forget it if that is None.

        By default the token is kept on this object, so sending the same object again resumes.
        """
        self.token = token

    def close(self) -> None:  # noqa: B027
        """End an attempt that `open` began."""


class Sink(ABC):
    """A place for one incoming file. Subclass it, and write `write` and `publish`.

    The methods run in jobs, one at a time, so they may block and cannot be async. An exception from
    any of them but `close` fails only this transfer. Raise `TransferError` to choose the reason.

    A sink that can resume also sets `token` to a new secret, and saves what `checkpoint` gives it.
    For a later offer with that token, it sets `offset` and `sha256` to the saved values and
    supplies `read`.
    """

    token: str | None = None
    """The secret that the sender must present to resume, or None if the sink cannot resume."""
    offset: int = 0
    """How many bytes an earlier attempt left here."""
    sha256: str | None = None
    """The digest that was recorded for those bytes."""

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        _refuse_async(cls, "read", "write", "checkpoint", "publish", "close")

    def read(self, offset: int, size: int) -> Data:
        """Return the `size` bytes at `offset` from the earlier attempt, to be hashed again."""
        raise TransferError("bad_partial", "this sink cannot be read back")

    @abstractmethod
    def write(self, data: Data) -> None:
        """Append `data`. The bytes are unverified until `publish` is called."""

    def checkpoint(self, offset: int, sha256: str) -> None:  # noqa: B027
        """Save a point at which the file can resume, by the time `close` returns at the latest.

        Args:
            offset: How many bytes to make durable.
            sha256: The digest of those bytes.
        """

    @abstractmethod
    def publish(self, sha256: str) -> StoredFile:
        """Make the file available, now that it is whole and matches the sender's digest.

        Args:
            sha256: The verified digest, in lower-case hex.

        Returns:
            The stored file. The sender is told its name.
        """

    def close(self, keep: bool) -> None:  # noqa: B027
        """Release the sink. This is always the last call.

        Args:
            keep: If False, delete any unpublished bytes and forget the token.
        """


Inbox: TypeAlias = Callable[[Offer], Sink]
"""A function that returns the sink for an offer, or raises `TransferError` to reject it."""


class MemorySource(Source):
    """A source for bytes in memory. Sending the same object again resumes.

    Args:
        name: The name under which the file is offered.
        data: The file's bytes. They are copied if they could change.
        mime: The file's media type.
    """

    def __init__(self, name: str, data: Data, mime: str | None = None) -> None:
        self.name = name
        self.mime = mime
        self._data = memoryview(bytes(data))

    def open(self) -> int:
        """Return the size."""
        return len(self._data)

    def read(self, offset: int, size: int) -> Data:
        """Return a view of the `size` bytes at `offset`."""
        return self._data[offset : offset + size]


class MemoryInbox:
    """An inbox that keeps each file in memory, as `StoredFile.data`.

    Use the same inbox in the next session, and an interrupted file resumes.

    Args:
        capacity: The most bytes to keep in all. An offer beyond that is rejected with `no_space`.
        random: A function that returns that many random bytes, from which tokens are made.
    """

    def __init__(self, capacity: int = 256 * MIB, random: Callable[[int], bytes] = os.urandom):
        self._capacity = capacity
        self._random = random
        self._contents = _Contents()

    @property
    def files(self) -> list[StoredFile]:
        """The files that have arrived whole."""
        # The dict is copied because a job on another thread may add a file meanwhile.
        return [sink.file for sink in self._contents.sinks.copy().values() if sink.file]

    def find(self, user: str, name: str) -> list[StoredFile]:
        """Return the files that `user` has sent under `name`, which a history may refer to."""
        return list(self._contents.named.get((user, name), ()))

    def __call__(self, offer: Offer) -> Sink:
        """Return the sink for `offer`, which resumes the earlier attempt that its token names.

        Raises:
            TransferError: The inbox is full.
        """
        contents = self._contents
        earlier = contents.sinks.get(token := offer.token or "")
        if not (earlier and earlier.identity == (offer.user, offer.name, offer.size)):
            if contents.used + _cost(offer) > self._capacity:
                raise TransferError("no_space", "the inbox is full")
            contents.used += _cost(offer)
            token = self._random(16).hex()
        sink = contents.sinks[token] = _MemorySink(contents, offer, token)
        return sink


class _Contents:
    """What a `MemoryInbox` holds, which it shares with its sinks."""

    def __init__(self) -> None:
        self.sinks: dict[str | None, _MemorySink] = {}  # This has the latest sink for each token.
        self.named: dict[tuple[str | None, str], list[StoredFile]] = {}
        self.used = 0


class _MemorySink(Sink):
    def __init__(self, contents: _Contents, offer: Offer, token: str) -> None:
        earlier = contents.sinks.get(token)
        self.token = token
        self.identity = (offer.user, offer.name, offer.size)
        self.file: StoredFile | None = earlier.file if earlier else None
        self.saved: tuple[int, str | None] = earlier.saved if earlier else (0, None)
        self.offset, self.sha256 = self.saved
        self.data: bytearray = earlier.data[: self.offset] if earlier else bytearray()
        self._contents = contents
        self._offer = offer

    def read(self, offset: int, size: int) -> Data:
        return ((self.file and self.file.data) or self.data)[offset : offset + size]

    def write(self, data: Data) -> None:
        self.data += data

    def checkpoint(self, offset: int, sha256: str) -> None:
        self.saved = (offset, sha256)

    def publish(self, sha256: str) -> StoredFile:
        offer, latest = self._offer, self._contents.sinks.get(self.token) is self
        # Several sessions of one client may download a file at once under one token, and each must
        # get its bytes. On a server, only the newest connection may publish.
        if not latest and offer.user is not None:
            raise TransferError("interrupted", "a newer connection has taken this file over")
        if self.file is None:
            self.file = StoredFile(
                offer.name, offer.size, sha256, offer.mime, data=bytes(self.data)
            )
            self.data, self.saved = bytearray(), (offer.size, sha256)
            if latest:
                self._contents.named.setdefault((offer.user, offer.name), []).append(self.file)
        return self.file

    def close(self, keep: bool) -> None:
        if not keep and not self.file and self._contents.sinks.get(self.token) is self:
            del self._contents.sinks[self.token]
            self._contents.used -= _cost(self._offer)


def require(value: object, kind: type | UnionType, what: str) -> None:
    """Raise TypeError unless a value from a user's source or sink is of the right `kind`."""
    if isinstance(value, bool) or not isinstance(value, kind):
        raise TypeError(
            f"{what} must be {getattr(kind, '__name__', kind)}, not {type(value).__name__}"
        )


def _cost(offer: Offer) -> int:
    return max(offer.size, 256)  # Empty files take room too.
