"""The sink that writes one incoming file to the disk: its partial, checkpoints and publishing.

Whatever refers to something is written only after that thing is durable. The record's offset moves
only after the partial has been synced, the final name is linked only after the record has it, and
the partial's own name is removed only after the folder has been synced. Every state that a crash
can leave is therefore one from which `recover` can go on.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

import attrs

from jac_bindings.store import disk
from jac_bindings.store.ledger import Slot
from jac_bindings.store.space import Reservation, Space
from jac_proto.errors import TransferError
from jac_proto.model import StoredFile
from jac_proto.transfer.names import free_name
from jac_proto.transfer.record import Record
from jac_proto.transfer.storage import Data, Sink

_IDLE_TIME = 1.0  # A sink that is not used for this many seconds has probably lost its connection.


class FileSink(Sink):
    """Writes to the partial of a slot that the caller has locked, and unlocks it at the end.

    With `published`, the file was stored earlier but its confirmation was lost. The sink then only
    reads that file, so that it can be verified and confirmed again.
    """

    def __init__(
        self,
        slot: Slot,
        record: Record,
        space: Space,
        token: str,
        mime: str | None,
        *,
        published: bool,
    ) -> None:
        self.token = token
        self.offset = record.offset
        self.sha256 = record.sha256 or None
        self._slot = slot
        self._folder = slot.ledger.path
        self._record = record
        self._mime = mime
        self._published = published
        self._calls = threading.Lock()
        self._closed = False
        self._used_at = time.monotonic()
        self._checkpoints = _Checkpoints(slot)
        self._space = space
        self._fd: int | None = None
        if published:
            self._reservation = Reservation(0)
            path = os.path.join(self._folder, record.stored)
            self._fd = disk.open_file(path, os.O_RDONLY | disk.NO_FOLLOW)
            return
        self._reservation = space.reserve(self._folder, record.size - record.offset)
        try:
            self._fd = disk.open_file(slot.partial, os.O_RDWR | os.O_APPEND | disk.NO_FOLLOW)
        except BaseException:
            space.release(self._reservation)
            raise

    def read(self, offset: int, size: int) -> Data:
        """Return bytes of the earlier attempt."""
        with self._call() as fd:
            return disk.read_at(fd, offset, size)

    def write(self, data: Data) -> None:
        """Append to the partial."""
        with self._call() as fd:
            disk.write_all(fd, data)
            self._reservation.remaining -= len(data)

    def checkpoint(self, offset: int, sha256: str) -> None:
        """Start to make the first `offset` bytes durable, and return at once."""
        if self._fd is None and not self._closed:
            return  # `publish` was tried, and has recorded all that can be trusted.
        with self._call() as fd:
            if offset > self._record.offset:
                self._record = self._updated_record(offset, sha256, "")
                self._checkpoints.start(fd, self._record)
                self._space.update()

    def publish(self, sha256: str) -> StoredFile:
        """Give the file a final name that survives a crash."""
        with self._call() as fd:
            size = self._record.size
            self._checkpoints.wait()
            self._checkpoints.check()
            if os.fstat(fd).st_size != size:
                raise TransferError("bad_partial", "something else changed the received file")
            if self._published:
                # The sender has just renewed its token, so the record must last as long.
                self._slot.save(
                    self._updated_record(size, sha256, self._record.stored), durable=False
                )
                disk.sync_folder(self._folder)
            else:
                self._publish(fd, sha256)
            name = self._record.stored
            return StoredFile(name, size, sha256, self._mime, self._folder / name)

    def close(self, keep: bool) -> None:
        """Wait for the last checkpoint and unlock the slot. Without `keep`, discard its files."""
        if self._release(keep) and keep and not self._checkpoints.reported:
            self._checkpoints.check()

    def is_in_use(self) -> bool:
        """Return True if a connection still uses the sink. This can block for up to a second."""
        used_at = self._used_at
        while not self._closed and time.monotonic() < used_at + _IDLE_TIME:
            time.sleep(_IDLE_TIME / 100)
        return not self._closed and self._used_at != used_at

    def revoke(self) -> None:
        """Close the sink so that a newer connection can resume, once any running call has ended."""
        self._release(keep=True)

    @contextlib.contextmanager
    def _call(self) -> Iterator[int]:
        """Give the descriptor for one call, during which the sink cannot be revoked."""
        with self._calls:
            if self._fd is None:
                raise TransferError("interrupted", "another connection took over this file")
            self._checkpoints.check()
            self._used_at = time.monotonic()
            yield self._fd

    def _updated_record(self, offset: int, sha256: str, stored: str) -> Record:
        return attrs.evolve(
            self._record, time=int(time.time()), offset=offset, sha256=sha256, stored=stored
        )

    def _publish(self, fd: int, sha256: str) -> None:
        slot, ledger, size = self._slot, self._slot.ledger, self._record.size
        folder = f"{self._folder}{os.sep}"
        # The descriptor is given up first, so that no checkpoint can follow a failed fsync and
        # vouch for bytes that were lost. Windows also cannot rename or remove an open file.
        self._fd = None
        try:
            disk.sync(fd)
        finally:
            os.close(fd)
        while True:
            name = free_name(self._record.name, lambda name: os.path.lexists(folder + name))
            self._record = self._updated_record(size, sha256, name)
            # The name is recorded before the link is made, so that the file can be found after a
            # crash. If another transfer takes the name meanwhile, the link fails and we pick again.
            slot.save(self._record, durable=True)
            with contextlib.suppress(FileExistsError):
                disk.publish(slot.partial, folder + name)
                break
        disk.sync_folder(self._folder)
        with ledger.locked():
            slot.finish(self._record)
            slot.unlock()  # Unlocking here saves `close` from taking the ledger's lock again.

    def _release(self, keep: bool) -> bool:
        """Close the file and unlock the slot. Return False if that had been done already."""
        with self._calls:
            if self._closed:
                return False
            self._closed = True
            self._space.release(self._reservation)
            self._checkpoints.wait()
            fd, self._fd = self._fd, None
            try:
                if fd is not None:
                    os.close(fd)
                if self._slot.locked:
                    with self._slot.ledger.locked():
                        if not keep:
                            self._slot.discard(self._record)
                        self._slot.unlock()
            finally:
                self._slot.unlock(tidy=False)
            return True


class _Checkpoints:
    """Saves checkpoints on a thread, so that writing need not wait for fsync.

    Each one syncs the partial and then replaces the record. The thread ends when it is idle.
    """

    def __init__(self, slot: Slot) -> None:
        self.reported = False
        self._slot = slot
        self._lock = threading.Lock()
        self._next: Record | None = None
        self._running = False
        self._thread: threading.Thread | None = None
        self._failure: OSError | None = None

    def start(self, fd: int, record: Record) -> None:
        with self._lock:
            self._next = record  # On a slow disk, only the latest request matters.
            if not self._running:
                self.wait()
                thread = threading.Thread(target=self._run, args=(fd,), name="jac-checkpoint")
                thread.start()
                self._thread, self._running = thread, True

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def check(self) -> None:
        """Raise the error of a checkpoint that has failed."""
        if self._failure:
            self.reported = True
            raise self._failure

    def _run(self, fd: int) -> None:
        while True:
            with self._lock:
                record, self._next = self._next, None
                # A failed fsync may have dropped the bytes, and a second one would not say so.
                if record is None or self._failure:
                    self._running = False
                    return
            try:
                disk.sync(fd)
                self._slot.save(record, durable=True)
            except OSError as error:
                self._failure = error
