"""One user's finished uploads on a server: list them, find one, delete one."""

import functools
import hashlib
import os
from pathlib import Path

from jac_bindings.store import disk
from jac_bindings.store.ledger import Ledger
from jac_proto.limits import DEFAULT_LIMITS
from jac_proto.model import StoredFile
from jac_proto.transfer.names import safe_name


class Uploads:
    """The files in a user's `folder`, such as `ModelRequest.folder`. Its methods block.

    A name may come straight from a peer. It reaches only a regular file directly in the folder,
    and any other name is treated like a file that is not there.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder)

    def sizes(self) -> dict[str, int]:
        """Each file's size, by name and in order."""
        names = sorted(os.listdir(self._folder)) if self._folder.is_dir() else []
        return {name: status.st_size for name in names if (status := self._status(name))}

    def path(self, name: str) -> Path | None:
        """Where the file is, or None."""
        return self._folder / name if self._status(name) else None

    def find(self, name: str) -> StoredFile | None:
        """The file, with the digest of the bytes that it has now, or None."""
        if not (status := self._status(name)):
            return None
        path, version = self._folder / name, (status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
        return StoredFile(name, status.st_size, _digest(path, status.st_size, version), path=path)

    def delete(self, name: str) -> bool:
        """Delete the file and give its room back to the user's quota. False if it is not there."""
        if not self._status(name):
            return False
        ledger = Ledger(self._folder, DEFAULT_LIMITS, on_server=True)
        disk.make_private(ledger.private)
        with ledger.locked():
            if status := self._status(name):
                disk.remove(str(self._folder / name))
                disk.sync_folder(self._folder)  # After a crash the tally may only be too high.
                ledger.unpublish(status.st_size)
        return status is not None

    def _status(self, name: object) -> os.stat_result | None:
        if isinstance(name, str) and name == safe_name(name):
            return disk.regular(str(self._folder / name))
        return None


@functools.lru_cache(4096)  # A client may connect anew for each message.
def _digest(path: Path, size: int, version: tuple[int, ...]) -> str:
    with disk.opened(str(path), os.O_RDONLY) as fd, open(fd, "rb", closefd=False) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
