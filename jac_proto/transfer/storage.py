"""Where a transfer's bytes come from and go to.

The core calls these methods only inside a `Job`, one at a time for each transfer, so they may
block. They report trouble with `TransferError` or `OSError`. Hashing is not their business.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import UnionType
from typing import TypeAlias

import attrs

from jac_proto.errors import TransferError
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
