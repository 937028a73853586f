"""The room on a disk that running transfers have been promised.

Each process states its total in a file of its own, which it keeps locked. The system lets go of
that lock when the process dies, so an abandoned partial reserves nothing.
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

_TRIFLE = 1 * MIB  # A total this small is not worth a file.
_TOTAL_AT = 1  # Windows lets nobody read the locked first byte.


@attrs.define(eq=False)
class Claim:
    """One transfer's part. Its sink counts `remaining` down."""

    remaining: int


class Space:
    """Shared by all the folders of a store. `private` is the store's own private folder."""

    def __init__(self, private: Path, limits: Limits) -> None:
        self._folder = os.path.join(private, "reserved")
        self._margin = limits.min_free_space
        self._lock = threading.Lock()
        self._claims: set[Claim] = set()
        self._name = ""
        self._fd: int | None = None

    def reserve(self, path: Path, size: int) -> Claim:
        """Promise `size` bytes in the folder `path`, or raise `no_space`."""
        claim = Claim(size)
        try:
            with self._lock:
                self._claims.add(claim)
                self._check(path)
                self._state()
                if self._fd is not None:
                    self._check(path)  # Another process may have passed its own check meanwhile.
        except BaseException:
            self.release(claim)
            raise
        return claim

    def release(self, claim: Claim) -> None:
        """Give back whatever is left of a promise."""
        with self._lock:
            self._claims.discard(claim)
        self.restate()

    def restate(self) -> None:
        """Let other processes know that our total has fallen."""
        with self._lock, contextlib.suppress(OSError):  # The old figure errs on the safe side.
            self._state()

    def _total(self) -> int:
        return sum([claim.remaining for claim in self._claims])

    def _check(self, path: Path) -> None:
        needed = self._total() + self._elsewhere()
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

    def _state(self) -> None:
        total = self._total()
        if total > _TRIFLE and self._fd is None:
            Path(self._folder).mkdir(exist_ok=True)
            self._name = secrets.token_hex(16)
            self._fd = disk.try_lock(os.path.join(self._folder, self._name))
        if (fd := self._fd) is None:
            return
        if total > _TRIFLE:
            os.lseek(fd, _TOTAL_AT, os.SEEK_SET)
            disk.write_all(fd, min(total, 2**64 - 1).to_bytes(8))
        else:
            self._fd = None
            disk.unlock(fd)
            disk.remove(os.path.join(self._folder, self._name))

    def _elsewhere(self) -> int:
        try:
            names = os.listdir(self._folder)
        except FileNotFoundError:
            return 0
        return sum([_live_total(os.path.join(self._folder, n)) for n in names if n != self._name])


def _live_total(path: str) -> int:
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
