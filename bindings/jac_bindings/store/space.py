"""Reserves the disk space that running transfers still need, among all of a store's processes.

Without reservations, several large files could each find enough free space and then fill the disk
together. Each process writes its total to a file of its own, which it keeps locked. The system
releases that lock when the process dies, so a dead process reserves nothing.
"""

import contextlib
import errno
import os
import secrets
import shutil
import threading
from pathlib import Path

import attrs

from jac_bindings.store import disk
from jac_proto.errors import TransferError
from jac_proto.limits import MIB, Limits

# A total of at most this many bytes is not worth telling other processes.
_UNSHARED_TOTAL = 1 * MIB
_TOTAL_AT = 1  # The total starts at this offset, as Windows lets nobody read the locked byte.


@attrs.define(eq=False)
class Reservation:
    """The bytes that one transfer has yet to write. Its sink counts `remaining` down."""

    remaining: int


class Space:
    """This process's reservations in a store. `private` is the store's own private folder."""

    def __init__(self, private: Path, limits: Limits) -> None:
        self._folder = os.path.join(private, "reserved")
        self._margin = limits.min_free_space
        self._lock = threading.Lock()
        self._reservations: set[Reservation] = set()
        self._name = ""
        self._fd: int | None = None

    def reserve(self, path: Path, size: int) -> Reservation:
        """Reserve `size` bytes in the folder `path`, or raise TransferError with `no_space`."""
        reservation = Reservation(size)
        try:
            with self._lock:
                self._reservations.add(reservation)
                self._check(path)
                self._write_total()
                if self._fd is not None:
                    self._check(path)  # Another process may have passed its own check meanwhile.
        except BaseException:
            self.release(reservation)
            raise
        return reservation

    def release(self, reservation: Reservation) -> None:
        """Give back whatever is left of a reservation."""
        with self._lock:
            self._reservations.discard(reservation)
        self.update()

    def update(self) -> None:
        """Let other processes know that this one's total has fallen."""
        # If this fails, the old total is too high, which is safe.
        with self._lock, contextlib.suppress(OSError):
            self._write_total()

    def _total(self) -> int:
        return sum([reservation.remaining for reservation in self._reservations])

    def _check(self, path: Path) -> None:
        needed = self._total() + self._other_processes()
        try:
            usage = shutil.disk_usage(path)
        except OSError as error:
            if error.errno == errno.ENOSYS:
                return
            raise
        # Some network and memory filesystems report no size at all.
        if usage.total and usage.free - needed < self._margin:
            raise TransferError(
                "no_space",
                f"{path} has {usage.free:,} bytes free, and running transfers need {needed:,}"
                f" plus min_free_space ({self._margin:,})",
            )

    def _write_total(self) -> None:
        total = self._total()
        if total > _UNSHARED_TOTAL and self._fd is None:
            Path(self._folder).mkdir(exist_ok=True)
            self._name = secrets.token_hex(16)
            self._fd = disk.try_lock(os.path.join(self._folder, self._name))
        if (fd := self._fd) is None:
            return
        if total > _UNSHARED_TOTAL:
            os.lseek(fd, _TOTAL_AT, os.SEEK_SET)
            disk.write_all(fd, min(total, 2**64 - 1).to_bytes(8))
        else:
            self._fd = None
            disk.unlock(fd)
            disk.remove(os.path.join(self._folder, self._name))

    def _other_processes(self) -> int:
        try:
            names = os.listdir(self._folder)
        except FileNotFoundError:
            return 0
        return sum([_live_total(os.path.join(self._folder, n)) for n in names if n != self._name])


def _live_total(path: str) -> int:
    """Return the total in another process's file. If that process has died, remove the file."""
    # Windows says PermissionError for a file that is being removed.
    with contextlib.suppress(FileNotFoundError, PermissionError):
        with disk.opened(path, os.O_RDONLY) as fd:
            total = int.from_bytes(disk.read_at(fd, _TOTAL_AT, 8))
        # An empty file is new, and its owner is about to lock it.
        if not total or (lock := disk.try_lock(path)) is None:
            return total
        disk.unlock(lock)
        disk.remove(path)
    return 0
