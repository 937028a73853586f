"""SHA-256 on a thread of its own, so that hashing overlaps reading and writing."""

import hashlib
import queue
import threading

from jac_proto.limits import MIB
from jac_proto.transfer.storage import Data

_INLINE = 2 * MIB  # A file this small is hashed before a thread would have paid for itself.
_BACKLOG = 3  # Pieces, each of at most `max_chunk_size` or a block.


class ThreadedHash:
    """A `jac_proto.transfer.jobs.Hash`. Its thread ends at each `hexdigest`."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._size = 0
        self._thread: threading.Thread | None = None
        self._pieces: queue.SimpleQueue[Data | None] = queue.SimpleQueue()
        self._hashed: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._backlog = 0

    def update(self, data: Data, /) -> None:
        """Add bytes that will not change later. Blocks while the thread is behind."""
        self._size += len(data)
        if self._size <= _INLINE:
            return self._hash.update(data)
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="jac-proto-hash", daemon=True)
            self._thread.start()
        self._pieces.put(data)
        if self._backlog < _BACKLOG:
            self._backlog += 1
        else:
            self._hashed.get()

    def hexdigest(self) -> str:
        """The digest of all bytes so far."""
        if self._thread:
            self._pieces.put(None)
            self._thread.join()
            self._thread, self._hashed, self._backlog = None, queue.SimpleQueue(), 0
        return self._hash.hexdigest()

    def _run(self) -> None:
        while (data := self._pieces.get()) is not None:
            self._hash.update(data)
            self._hashed.put(None)
