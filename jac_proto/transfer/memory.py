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
        self._sinks: dict[str, _MemorySink] = {}
        self._named: dict[tuple[str | None, str], list[StoredFile]] = {}
        self._used = 0

    @property
    def files(self) -> list[StoredFile]:
        """The files that have arrived whole."""
        return [sink.file for sink in self._sinks.values() if sink.file]

    def find(self, user: str, name: str) -> list[StoredFile]:
        """This user's files of that name, for a history that names one."""
        return list(self._named.get((user, name), ()))

    def __call__(self, offer: Offer) -> Sink:
        """The sink for `offer`."""
        earlier = self._sinks.get(offer.token or "")
        if earlier and earlier.identity != (offer.user, offer.name, offer.size):
            earlier = None
        if earlier is None:
            if self._used + _cost(offer) > self._capacity:
                raise TransferError("no_space", "the inbox is full")
            self._used += _cost(offer)
        token = earlier.key if earlier else self._random(16).hex()
        sink = self._sinks[token] = _MemorySink(
            offer, token, earlier, self._sinks, self._free, self._keep
        )
        return sink

    def _keep(self, offer: Offer, file: StoredFile) -> None:
        self._named.setdefault((offer.user, offer.name), []).append(file)

    def _free(self, offer: Offer) -> None:
        self._used -= _cost(offer)


def _cost(offer: Offer) -> int:
    return max(offer.size, 256)  # Empty files take room too.


class _MemorySink(Sink):
    def __init__(
        self,
        offer: Offer,
        token: str,
        earlier: "_MemorySink | None",
        sinks: "dict[str, _MemorySink]",
        free: Callable[[Offer], None],
        keep: Callable[[Offer, StoredFile], None],
    ) -> None:
        self.token = self.key = token
        self.identity = (offer.user, offer.name, offer.size)
        self.file: StoredFile | None = earlier.file if earlier else None
        self._sinks, self._free, self._keep = sinks, free, keep
        self._offer = offer
        self.saved: tuple[int, str | None] = earlier.saved if earlier else (0, None)
        self.offset, self.sha256 = self.saved
        self.data: bytearray = earlier.data[: self.offset] if earlier else bytearray()

    def read(self, offset: int, size: int) -> Data:
        return ((self.file and self.file.data) or self.data)[offset : offset + size]

    def write(self, data: Data) -> None:
        self.data += data

    def checkpoint(self, offset: int, sha256: str) -> None:
        self.saved = (offset, sha256)

    def publish(self, sha256: str) -> StoredFile:
        if self._sinks.get(self.key) is not self:
            raise TransferError("interrupted", "a newer connection has taken this file over")
        if self.file is None:
            offer = self._offer
            self.file = StoredFile(
                offer.name, offer.size, sha256, offer.mime, data=bytes(self.data)
            )
            self.data, self.saved = bytearray(), (offer.size, sha256)
            self._keep(offer, self.file)
        return self.file

    def close(self, keep: bool) -> None:
        if not keep and not self.file and self._sinks.get(self.key) is self:
            del self._sinks[self.key]
            self._free(self._offer)
