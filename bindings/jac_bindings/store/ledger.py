"""One folder's private bookkeeping: who holds each transfer, and how much the folder contains.

Every process that uses the folder takes the same lock to change either.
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

# A refusal pays for counting this many files again, or waits this long for a new count.
_FILES_PER_REFUSAL = 100
_COUNT_LIFETIME = 5.0
_TALLY_SIZE = 128


class Ledger:
    """The lock and the tally. A crash leaves the tally too high, never too low."""

    def __init__(self, path: Path, limits: Limits, *, on_server: bool) -> None:
        self.path = path
        self.private = path / PRIVATE
        self.limits = limits
        self._on_server = on_server
        self._tally_path = str(self.private / "tally")
        self._threads = threading.Lock()
        self._fd = -1
        self._counted_at = 0.0
        self._unpaid = 0

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other threads and processes out. The other methods need this."""
        with self._threads:
            # Windows cannot wait for a lock, and a stopped process must not hang us.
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

    def reserve(self, size: int) -> None:
        """Count a new partial, or reject it by the name of the quota."""
        tally = (self._read() or self.recount()).plus(1, size)
        excess = tally.excess(self.limits, on_server=self._on_server)
        if excess:
            # Files may have been deleted by hand. A flood of refusals must not keep us counting.
            self._unpaid -= _FILES_PER_REFUSAL
            if self._unpaid <= 0 or time.monotonic() - self._counted_at > _COUNT_LIFETIME:
                tally = self.recount().plus(1, size)
                excess = tally.excess(self.limits, on_server=self._on_server)
        if excess:
            raise TransferError("no_space", str(self.limits.exceeded(excess)))
        self._write(tally)

    def settle(self, size: int, *, published: bool) -> None:
        """A partial that was offered with `size` is gone."""
        if tally := self._read():
            self._write(tally.plus(-1, -size, size if published else 0))

    def unpublish(self, size: int) -> None:
        """A published file of `size` bytes is gone."""
        if (tally := self._read()) and tally.published_bytes >= size:
            self._write(tally.plus(0, 0, -size))
        else:  # It was put there by hand, and never counted.
            self.recount()

    def recount(self) -> Tally:
        """Replace the tally with what is really there."""
        tally = Tally()
        names = os.listdir(self.private)
        for name in names:
            if name.endswith(PARTIAL_SUFFIX):
                record = Slot(self, name.removesuffix(PARTIAL_SUFFIX)).load()
                tally = tally.plus(1, record.size if record else 0)
        published = os.listdir(self.path) if self._on_server else []
        statuses = [disk.regular(os.path.join(self.path, name)) for name in published]
        tally = tally.plus(0, 0, sum([status.st_size for status in statuses if status]))
        self._counted_at, self._unpaid = time.monotonic(), len(names) + len(published)
        self._write(tally)
        return tally

    def _read(self) -> Tally | None:
        return decode(Tally, disk.read_at(self._fd, 0, _TALLY_SIZE))

    def _write(self, tally: Tally) -> None:
        # In place and at one length, so that a full disk can still record a deletion.
        os.lseek(self._fd, 0, os.SEEK_SET)
        disk.write_all(self._fd, encode(tally).ljust(_TALLY_SIZE, b"\0"))


class Slot:
    """The private files of one transfer. Only the holder changes them."""

    def __init__(self, ledger: Ledger, key: str) -> None:
        self.ledger = ledger
        self._stem = f"{ledger.private}{os.sep}{key}"
        self.partial = self._stem + PARTIAL_SUFFIX
        self._record = self._stem + ".record"
        self._draft = self._stem + ".draft"
        self._lock = self._stem + ".lock"
        self._held: int | None = None

    @property
    def held(self) -> bool:
        """Whether we are the holder."""
        return self._held is not None

    def load(self) -> Record | None:
        """The record, if there is a readable one."""
        return decode(Record, disk.load(self._record))

    def save(self, record: Record, *, durable: bool) -> None:
        """Replace the record in one step."""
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

    def hold(self) -> bool:
        """Become the holder, unless there is one."""
        self._held = disk.try_lock(self._lock)
        return self.held

    def let_go(self, *, tidy: bool = True) -> None:
        """Stop being the holder. Without `tidy` the lock file stays, and no lock is needed."""
        held, self._held = self._held, None
        if held is not None:
            disk.unlock(held)
            if tidy:
                disk.remove(self._draft)
                disk.remove(self._lock)

    def create(self, record: Record) -> None:
        """Make an empty partial and its record."""
        self.ledger.reserve(record.size)
        os.close(disk.open_file(self.partial, disk.CREATE))
        with disk.opened(self._record, disk.CREATE) as fd:
            disk.write_all(fd, encode(record))

    def finish(self, record: Record) -> None:
        """Remove the partial's name, once the final one is durable."""
        disk.remove(self.partial)
        self.ledger.settle(record.size, published=True)

    def discard(self, record: Record | None) -> None:
        """Remove the partial and the record. A published file is not touched."""
        partial = disk.regular(self.partial)
        disk.remove(self.partial)
        disk.remove(self._record)
        if partial:
            self.ledger.settle(record.size if record else 0, published=partial.st_nlink > 1)
