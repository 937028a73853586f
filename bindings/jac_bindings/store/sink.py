"""One incoming file: its partial, its checkpoints and the order of publishing."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

import attrs

from jac_bindings.store import disk
from jac_bindings.store.ledger import Slot
from jac_bindings.store.space import Claim, Space
from jac_proto.errors import TransferError
from jac_proto.model import StoredFile
from jac_proto.transfer.names import free_name
from jac_proto.transfer.record import Record
from jac_proto.transfer.storage import Data, Sink

_IDLE = 1.0


class FileSink(Sink):
    """Writes to a slot that it holds. With `published`, it only confirms the file again."""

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
            self._claim = Claim(0)
            path = os.path.join(self._folder, record.stored)
            self._fd = disk.open_file(path, os.O_RDONLY | disk.NO_FOLLOW)
            return
        self._claim = space.reserve(self._folder, record.size - record.offset)
        try:
            self._fd = disk.open_file(slot.partial, os.O_RDWR | os.O_APPEND | disk.NO_FOLLOW)
        except BaseException:
            space.release(self._claim)
            raise

    def read(self, offset: int, size: int) -> Data:
        """Return bytes of the earlier attempt."""
        with self._call() as fd:
            return disk.read_at(fd, offset, size)

    def write(self, data: Data) -> None:
        """Append to the partial."""
        with self._call() as fd:
            disk.write_all(fd, data)
            self._claim.remaining -= len(data)

    def checkpoint(self, offset: int, sha256: str) -> None:
        """Start to make the first `offset` bytes durable, and return at once."""
        if self._fd is None and not self._closed:
            return  # `publish` was tried, and has recorded all that can be trusted.
        with self._call() as fd:
            if offset > self._record.offset:
                self._record = self._advanced(offset, sha256, "")
                self._checkpoints.start(fd, self._record)
                self._space.restate()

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
                self._slot.save(self._advanced(size, sha256, self._record.stored), durable=False)
                disk.sync_folder(self._folder)
            else:
                self._publish(fd, sha256)
            name = self._record.stored
            return StoredFile(name, size, sha256, self._mime, self._folder / name)

    def close(self, keep: bool) -> None:
        """Let go of the transfer, once the last checkpoint has ended."""
        if self._release(keep) and keep and not self._checkpoints.reported:
            self._checkpoints.check()

    def is_moving(self) -> bool:
        """Whether its connection still works on it. Finding out takes up to a second."""
        used_at = self._used_at
        while not self._closed and time.monotonic() < used_at + _IDLE:
            time.sleep(_IDLE / 100)
        return not self._closed and self._used_at != used_at

    def revoke(self) -> None:
        """Hand the transfer to a newer connection, once the running disk call has ended."""
        self._release(keep=True)

    @contextlib.contextmanager
    def _call(self) -> Iterator[int]:
        with self._calls:
            if self._fd is None:
                raise TransferError("interrupted", "another connection took over this file")
            self._checkpoints.check()
            self._used_at = time.monotonic()
            yield self._fd

    def _advanced(self, offset: int, sha256: str, stored: str) -> Record:
        return attrs.evolve(
            self._record, time=int(time.time()), offset=offset, sha256=sha256, stored=stored
        )

    def _publish(self, fd: int, sha256: str) -> None:
        slot, ledger, size = self._slot, self._slot.ledger, self._record.size
        folder = f"{self._folder}{os.sep}"
        # From here a failure leaves no descriptor, so no checkpoint can follow a failed fsync.
        # Windows also cannot rename or remove an open file.
        self._fd = None
        try:
            disk.sync(fd)
        finally:
            os.close(fd)
        while True:
            name = free_name(self._record.name, lambda name: os.path.lexists(folder + name))
            self._record = self._advanced(size, sha256, name)
            slot.save(self._record, durable=True)
            with contextlib.suppress(FileExistsError):
                disk.publish(slot.partial, folder + name)
                break
        disk.sync_folder(self._folder)
        with ledger.locked():
            slot.finish(self._record)
            slot.let_go()  # Now, to spare `close` the lock.

    def _release(self, keep: bool) -> bool:
        with self._calls:
            if self._closed:
                return False
            self._closed = True
            self._space.release(self._claim)
            self._checkpoints.wait()
            fd, self._fd = self._fd, None
            try:
                if fd is not None:
                    os.close(fd)
                if self._slot.held:
                    with self._slot.ledger.locked():
                        if not keep:
                            self._slot.discard(self._record)
                        self._slot.let_go()
            finally:
                self._slot.let_go(tidy=False)
            return True


class _Checkpoints:
    """Syncs the partial and then replaces the record, on a thread that ends when it is idle."""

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
