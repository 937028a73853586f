"""A source and a sink that keep files in memory, for embedders and tests."""

import os
from collections.abc import Callable

from jac_proto.errors import TransferError
from jac_proto.limits import MIB
from jac_proto.model import StoredFile
from jac_proto.transfer.storage import Data, Offer, Sink, Source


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
