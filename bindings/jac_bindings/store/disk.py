"""The few disk operations that the store needs, with the same meaning on every system."""

import contextlib
import errno
import os
import stat
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from jac_proto.transfer.record import MAX_STORED_SIZE
from jac_proto.transfer.storage import Data

if sys.platform == "win32":
    import msvcrt

    # Windows needs neither guard: making a symlink takes a privilege, and opening a pipe does not
    # wait.
    _ALWAYS, NO_FOLLOW = os.O_BINARY, 0

    def _pread(fd: int, size: int, offset: int) -> bytes:
        os.lseek(fd, offset, os.SEEK_SET)
        return os.read(fd, size)

else:
    import fcntl

    # Without O_NONBLOCK, opening a FIFO waits for a writer. Regular files ignore it.
    _ALWAYS, NO_FOLLOW = os.O_NONBLOCK | os.O_NOCTTY, os.O_NOFOLLOW
    _pread = os.pread

T = TypeVar("T")
CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_AT_FDCWD, _RENAME_NOREPLACE = -100, 1  # These are Linux's values.
_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY}


def open_file(path: str, flags: int, mode: int = 0o666) -> int:
    """Open a file in binary mode without waiting on a pipe, and return its descriptor."""
    return os.open(path, flags | _ALWAYS, mode)


@contextlib.contextmanager
def opened(path: str, flags: int, mode: int = 0o600) -> Iterator[int]:
    """Open one of the store's own files for the length of a block, never through a symlink."""
    fd = open_file(path, flags | NO_FOLLOW, mode)
    try:
        yield fd
    finally:
        os.close(fd)


def read_at(fd: int, offset: int, size: int) -> bytes:
    """Return the `size` bytes at `offset`, or fewer at the end of the file."""
    data = _pread(fd, size, offset)
    while len(data) < size and (more := _pread(fd, size - len(data), offset + len(data))):
        data += more
    return data


def write_all(fd: int, data: Data) -> None:
    """Write all of `data` without copying it, however little the system takes at a time."""
    view = memoryview(data)
    while view:
        view = view[os.write(fd, view) :]


def load(path: str) -> bytes:
    """Return the bytes of a small stored value, or no bytes if the file is missing."""

    def read() -> bytes:
        with opened(path, os.O_RDONLY) as fd:
            return os.read(fd, MAX_STORED_SIZE)

    try:
        return _retry_on_windows(read)
    except FileNotFoundError:
        return b""


def save(path: str, data: bytes, draft: str, *, durable: bool) -> None:
    """Replace a small file atomically, by writing `draft` and renaming it.

    If `durable`, the new file has reached the disk when this returns.
    """
    with opened(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as fd:
        write_all(fd, data)
        if durable:
            sync(fd)
    _retry_on_windows(lambda: os.replace(draft, path))
    if durable:
        sync_folder(os.path.dirname(path))


def remove(path: str) -> None:
    """Remove a name, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        _retry_on_windows(lambda: os.unlink(path))


def _retry_on_windows(action: Callable[[], T]) -> T:
    """Call `action`, and on Windows retry for up to a second if another user has the file open.

    There, reading a file and replacing or removing it each make the other fail.
    """
    if sys.platform == "win32":
        for _ in range(100):
            with contextlib.suppress(PermissionError):
                return action()
            time.sleep(0.01)
    return action()


def regular(path: str) -> os.stat_result | None:
    """Return the status of a regular file, or None for a symlink, anything else or nothing."""
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        return None
    return status if stat.S_ISREG(status.st_mode) else None


def sync(fd: int) -> None:
    """Wait until a file's bytes have reached the disk."""
    if sys.platform == "darwin":
        try:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)  # On macOS, fsync stops at the drive's cache.
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
    os.fsync(fd)


def sync_folder(path: str | Path) -> None:
    """Wait until a folder's entries have reached the disk, where the system can do that."""
    if sys.platform != "win32":
        fd = os.open(path, os.O_RDONLY)
        try:
            sync(fd)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
        finally:
            os.close(fd)


def make_folder(path: Path, mode: int = 0o777) -> None:
    """Create a folder and its parents so that they survive a crash, as their files must."""
    if not path.is_dir():
        if not path.parent.exists() and path.parent != path:
            make_folder(path.parent)
        path.mkdir(mode, exist_ok=True)
        sync_folder(path.parent)


def make_private(path: Path) -> None:
    """Create a folder that only we can enter. Refuse one that someone else may have planted."""
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        make_folder(path.parent)
        path.mkdir(0o700, exist_ok=True)
        sync_folder(path.parent)
        status = os.lstat(path)
    ours = stat.S_ISDIR(status.st_mode)
    if sys.platform != "win32" and ours and status.st_uid != os.geteuid():
        # A USB stick or a network share shows one owner for everything on it.
        ours = status.st_uid == path.parent.stat().st_uid
    if not ours:
        raise OSError(f"{path} must be a real folder that belongs to this user")


def close_to_others(path: Path) -> None:
    """Take away whatever access other accounts have to a folder."""
    mode = stat.S_IMODE(path.stat().st_mode)
    if sys.platform != "win32" and mode & 0o077:
        path.chmod(mode & ~0o077)


def publish(partial: str, path: str) -> None:
    """Give a closed file its final name, or raise FileExistsError. Nothing is overwritten."""
    try:
        os.link(partial, path)
    except FileExistsError:
        raise
    except (OSError, AttributeError):
        # A filesystem without hard links may give any error, so try a rename, in which a real fault
        # shows again. With no safe rename either, take the name with an empty file first.
        if not _rename_new(partial, path):
            os.close(open_file(path, CREATE))
            try:
                os.replace(partial, path)
            except OSError:
                remove(path)
                raise


def _rename_new(old: str, new: str) -> bool:
    """Rename atomically without ever replacing a file. Return False if that was not done."""
    if sys.platform == "win32":
        os.rename(old, new)
        return True
    import ctypes

    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(
        rename
        and rename(_AT_FDCWD, os.fsencode(old), _AT_FDCWD, os.fsencode(new), _RENAME_NOREPLACE) == 0
    )


def try_lock(path: str) -> int | None:
    """Create and lock a file. Return its descriptor, or None if it is locked already.

    The system releases the lock when the process dies.
    """
    fd = open_file(path, os.O_RDWR | os.O_CREAT | NO_FOLLOW, 0o600)
    try:
        if sys.platform == "win32":
            msvcrt.locking(fd, msvcrt.LK_NBLCK, 1)
        else:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(fd)
        # Wine reports a lock that is taken with errno 0.
        if isinstance(error, BlockingIOError | PermissionError) or error.errno == 0:
            return None
        raise
    return fd


def unlock(fd: int) -> None:
    """Undo `try_lock`. Closing alone would leave the lock with any forked child."""
    try:
        if sys.platform == "win32":
            os.lseek(fd, 0, os.SEEK_SET)
            msvcrt.locking(fd, msvcrt.LK_UNLCK, 1)
        else:
            fcntl.flock(fd, fcntl.LOCK_UN)
    finally:
        os.close(fd)
