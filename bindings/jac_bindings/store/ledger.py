"""The private files in a folder's `.jac`: the tally for its quotas, and each transfer's slot.

There are two kinds of lock, and both are file locks, which the system releases when a process dies.
The ledger's lock is taken briefly, by any process, to change the tally or to create, lock or remove
a slot. A slot's lock is kept for as long as its transfer runs, so that only one process writes to
the partial.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from jac_bindings.store import disk
from jac_proto.errors import TransferError
from jac_proto.limits import Limits
from jac_proto.transfer.names import PARTIAL_SUFFIX
from jac_proto.transfer.record import Found, Record, Tally, decode, encode

PRIVATE = ".jac"

_FILES_PER_REFUSAL = 100  # A folder of 1,000 files is counted again at every tenth refusal.
_COUNT_LIFETIME = 5.0  # A refusal always counts again if the count is this many seconds old.
_TALLY_SIZE = 128


class Ledger:
    """A folder's lock and its tally.

    The tally rises before a file is made and falls after it is removed, so a crash can leave it too
    high but never too low.
    """

    def __init__(self, path: Path, limits: Limits, *, on_server: bool) -> None:
        self.path = path
        self.private = path / PRIVATE
        self.limits = limits
        self._on_server = on_server
        self._tally_path = str(self.private / "tally")
        self._threads = threading.Lock()
        self._fd = -1
        self._counted_at = 0.0
        self._recount_cost = 0

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other threads and processes out. Call every other method inside this block."""
        with self._threads:
            # Poll, because Windows cannot wait for a lock and a stopped process must not hang this
            # one.
            deadline = time.monotonic() + self.limits.stall_timeout
            while (fd := disk.try_lock(self._tally_path)) is None:
                if time.monotonic() > deadline:
                    raise TransferError("busy", f"another process has locked {self.private}")
                time.sleep(0.001)
            self._fd = fd
            try:
                yield
            finally:
                disk.unlock(fd)

    def add_partial(self, size: int) -> None:
        """Count a new partial, or raise TransferError naming the quota that it exceeds."""
        tally = (self._read() or self.recount()).plus(1, size)
        excess = tally.excess(self.limits, on_server=self._on_server)
        if excess:
            # Files may have been deleted by hand, so count again before refusing. Counting is
            # rationed, or a flood of refused offers would keep the disk busy.
            self._recount_cost -= _FILES_PER_REFUSAL
            if self._recount_cost <= 0 or time.monotonic() - self._counted_at > _COUNT_LIFETIME:
                tally = self.recount().plus(1, size)
                excess = tally.excess(self.limits, on_server=self._on_server)
        if excess:
            raise TransferError("no_space", str(self.limits.exceeded(excess)))
        self._write(tally)

    def remove_partial(self, size: int, *, published: bool) -> None:
        """Stop counting a partial of `size` bytes, which was either published or discarded."""
        if tally := self._read():
            self._write(tally.plus(-1, -size, size if published else 0))

    def remove_published(self, size: int) -> None:
        """Stop counting a published file of `size` bytes, which has been deleted."""
        if (tally := self._read()) and tally.published_bytes >= size:
            self._write(tally.plus(0, 0, -size))
        else:  # It was put there by hand, and never counted.
            self.recount()

    def recount(self) -> Tally:
        """Count the files, and replace the tally with the result."""
        tally = Tally()
        names = os.listdir(self.private)
        for name in names:
            if name.endswith(PARTIAL_SUFFIX):
                record = Slot(self, name.removesuffix(PARTIAL_SUFFIX)).load()
                tally = tally.plus(1, record.size if record else 0)
        published = os.listdir(self.path) if self._on_server else []
        statuses = [disk.regular(os.path.join(self.path, name)) for name in published]
        tally = tally.plus(0, 0, sum([status.st_size for status in statuses if status]))
        self._counted_at, self._recount_cost = time.monotonic(), len(names) + len(published)
        self._write(tally)
        return tally

    def _read(self) -> Tally | None:
        return decode(Tally, disk.read_at(self._fd, 0, _TALLY_SIZE))

    def _write(self, tally: Tally) -> None:
        # The tally is rewritten in place at a fixed length, so that this works on a full disk.
        os.lseek(self._fd, 0, os.SEEK_SET)
        disk.write_all(self._fd, encode(tally).ljust(_TALLY_SIZE, b"\0"))


class Slot:
    """The four private files of one transfer, which are all named by `key`, a hash of its token.

    They are the partial, the record, the draft of the next record, and the lock file. Only whoever
    has locked the slot may change them.
    """

    def __init__(self, ledger: Ledger, key: str) -> None:
        self.ledger = ledger
        self._stem = f"{ledger.private}{os.sep}{key}"
        self.partial = self._stem + PARTIAL_SUFFIX
        self._record = self._stem + ".record"
        self._draft = self._stem + ".draft"
        self._lock = self._stem + ".lock"
        self._lock_fd: int | None = None

    @property
    def locked(self) -> bool:
        """True while this object has the slot's lock."""
        return self._lock_fd is not None

    def load(self) -> Record | None:
        """Return the record, or None if it is missing or damaged."""
        return decode(Record, disk.load(self._record))

    def save(self, record: Record, *, durable: bool) -> None:
        """Replace the record atomically. If `durable`, wait until that has reached the disk."""
        disk.save(self._record, encode(record), self._draft, durable=durable)

    def inspect(self, record: Record | None) -> Found:
        """Look at the partial and at the published file."""
        partial, stored = disk.regular(self.partial), None
        if record and record.stored:
            stored = disk.regular(os.path.join(self.ledger.path, record.stored))
        return Found(
            partial.st_size if partial else None,
            partial is not None and partial.st_nlink > 1,
            stored.st_size if stored else None,
        )

    # The methods below need the ledger's lock.

    def try_lock(self) -> bool:
        """Take the slot's lock, or return False if someone else has it."""
        self._lock_fd = disk.try_lock(self._lock)
        return self.locked

    def unlock(self, *, tidy: bool = True) -> None:
        """Release the slot's lock and remove its lock file.

        Without `tidy` the lock file stays, and the ledger's lock is not needed.
        """
        fd, self._lock_fd = self._lock_fd, None
        if fd is not None:
            disk.unlock(fd)
            if tidy:
                disk.remove(self._draft)
                disk.remove(self._lock)

    def create(self, record: Record) -> None:
        """Make an empty partial and its record."""
        self.ledger.add_partial(record.size)
        os.close(disk.open_file(self.partial, disk.CREATE))
        with disk.opened(self._record, disk.CREATE) as fd:
            disk.write_all(fd, encode(record))

    def finish(self, record: Record) -> None:
        """Remove the partial's own name, once the final name is durable.

        The record stays, so that the file can be confirmed again if the confirmation is lost.
        """
        disk.remove(self.partial)
        self.ledger.remove_partial(record.size, published=True)

    def discard(self, record: Record | None) -> None:
        """Remove the partial and the record. A published file is not touched."""
        partial = disk.regular(self.partial)
        disk.remove(self.partial)
        disk.remove(self._record)
        if partial:
            self.ledger.remove_partial(record.size if record else 0, published=partial.st_nlink > 1)
