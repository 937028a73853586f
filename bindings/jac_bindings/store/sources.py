"""Makes a `Source` of a path, of bytes or of a file object, and finds its resume token.

A token is looked up by what a file seems to be: its name with its real path, or with its size and
first bytes. A wrong guess costs only one retry, because both sides compare the digest of the bytes
that have already arrived before they resume.
"""

import contextlib
import errno
import functools
import hashlib
import io
import mimetypes
import os
import stat
import threading
import time
import weakref
from abc import abstractmethod
from typing import BinaryIO, cast

from jac_bindings.store import disk
from jac_bindings.store.tokens import Tokens
from jac_proto.errors import LocalProtocolError
from jac_proto.transfer.storage import Data, Source
from jac_proto.transfer.transfer import explained

_SAMPLE_SIZE = 4096
_MTIME_RESOLUTION = 2 * 10**9  # Some filesystems keep times only to this many nanoseconds.

# Two transfers of one file object share its position, so there is a lock for each object, by its
# `id`.
_seek_locks: "weakref.WeakValueDictionary[int, threading.Lock]" = weakref.WeakValueDictionary()


def as_source(thing: object, name: str | None, tokens: Tokens) -> Source:
    """Return a `Source` for a file. This call does no I/O.

    Args:
        thing: A path, bytes or a seekable binary file. A file object is sent whole, wherever its
            position is, and is left open. A `Source` is returned as it is.
        name: The name under which to offer it. None means the file's own name.
        tokens: Where its resume token is kept.

    Raises:
        LocalProtocolError: `thing` is none of those kinds, or it has no name and none is given.
    """
    if isinstance(thing, Source):
        return thing
    if not isinstance(name, str | None):
        raise LocalProtocolError(f"a file's name must be a str, not {type(name).__name__}")
    if isinstance(thing, str | os.PathLike):
        path = os.fsdecode(thing)
        return _PathSource(path, name or os.path.basename(path), tokens)
    if isinstance(thing, bytes | bytearray | memoryview):
        # Copy what is mutable, since the caller may reuse it while we send.
        return _BytesSource(bytes(thing), _required(name), tokens)
    if isinstance(thing, io.TextIOBase):
        raise LocalProtocolError("a file to send must be opened in binary mode ('rb')")
    if not (hasattr(thing, "read") and hasattr(thing, "seek")):
        raise LocalProtocolError(
            f"a file to send is a path, bytes or a seekable binary file, not {type(thing).__name__}"
        )
    own_name = getattr(thing, "name", None)
    if not name and isinstance(own_name, str | bytes | os.PathLike):
        name = os.path.basename(os.fsdecode(own_name))
    return _ObjectSource(cast(BinaryIO, thing), _required(name), tokens)


def pinned(source: Source) -> Source:
    """Make `source` fail, rather than send other bytes, if its file changes before it is opened.

    A model runs on after it has yielded a file, and may overwrite it. This call reads from the
    file, so it blocks.
    """
    if isinstance(source, _PathSource | _ObjectSource):
        with contextlib.suppress(OSError, ValueError):  # Opening it will report that.
            source.pin()
    return source


class _ResumableSource(Source):
    """A source that keeps its token in `Tokens`, so that another object for the file can resume."""

    def __init__(self, name: str, tokens: Tokens) -> None:
        self.name = name
        self.mime = _types().get(os.path.splitext(name)[1].lower())
        self._tokens = tokens
        self._key: str | None = None
        self._opened = (0, 0)  # This is the file's size and modification time at `open`.
        self._pinned: tuple[tuple[int, int], str | None] | None = None

    @abstractmethod
    def _open(self) -> int:
        """Open the file, set `_opened`, and return the size."""

    def _sample(self, size: int) -> str:
        return hashlib.sha256(self.read(0, min(size, _SAMPLE_SIZE))).hexdigest()

    def _identity(self, size: int) -> str:
        return f"{size} {self._sample(size)}"

    def pin(self) -> None:
        """Note what the file is like now, for `open` and `changed` to compare with."""
        try:
            size = self._open()
            # A file that has just been written can be written again without a change in its time,
            # so its first bytes are compared too.
            fresh = not self._opened[1] or time.time_ns() - self._opened[1] < _MTIME_RESOLUTION
            self._pinned = self._opened, self._sample(size) if fresh else None
        finally:
            self.close()

    def _differs_from_pin(self) -> bool:
        version, sample = self._pinned or (self._opened, None)
        return version != self._opened or bool(sample and sample != self._sample(version[0]))

    def open(self) -> int:
        size = self._open()
        if self._differs_from_pin():
            self.close()
            raise explained("source_changed")
        self._key = self._tokens.claim(self, self.name, self._identity(size))
        if self._key:
            self.token = self._tokens.get(self._key) or self.token
        return size

    def remember(self, token: str | None) -> None:
        self.token = token
        if self._key:
            self._tokens.put(self._key, token)

    def close(self) -> None:
        if self._key:
            self._tokens.release(self._key, self)


class _PathSource(_ResumableSource):
    def __init__(self, path: str, name: str, tokens: Tokens) -> None:
        super().__init__(name, tokens)
        self._path = path
        self._fd = -1

    def _open(self) -> int:
        # Check before opening, because opening can disturb a device.
        mode = os.stat(self._path).st_mode
        if not stat.S_ISREG(mode):
            cause = "Is a folder" if stat.S_ISDIR(mode) else "Not a regular file"
            raise OSError(errno.EINVAL, cause, self._path)
        self._fd = disk.open_file(self._path, os.O_RDONLY)
        self._opened = _version(self._fd)
        return self._opened[0]

    def _identity(self, size: int) -> str:
        return os.path.realpath(self._path)

    def read(self, offset: int, size: int) -> Data:
        return disk.read_at(self._fd, offset, size)

    def changed(self) -> bool:
        # The files in /proc claim to be empty, and must not arrive that way.
        grown = bool(self.read(self._opened[0], 1))
        return grown or _version(self._fd) != self._opened or self._differs_from_pin()

    def close(self) -> None:
        super().close()
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)


class _BytesSource(_ResumableSource):
    def __init__(self, data: bytes, name: str, tokens: Tokens) -> None:
        super().__init__(name, tokens)
        self._data = memoryview(data)

    def _open(self) -> int:
        return len(self._data)

    def read(self, offset: int, size: int) -> Data:
        return self._data[offset : offset + size]


class _ObjectSource(_ResumableSource):
    def __init__(self, file: BinaryIO, name: str, tokens: Tokens) -> None:
        super().__init__(name, tokens)
        self._file = file
        self._seek_lock = _seek_locks.setdefault(id(file), threading.Lock())

    def pin(self) -> None:
        # The copy shares the original's bytes until either is changed.
        if type(self._file) is io.BytesIO:
            self._file = io.BytesIO(self._file.getvalue())
        else:
            super().pin()

    def _open(self) -> int:
        self._opened = self._version()
        return self._opened[0]

    def _version(self) -> tuple[int, int]:
        try:
            with self._seek_lock:
                self._file.seek(0, os.SEEK_END)
                size = self._file.tell()
        except (OSError, ValueError) as error:
            raise OSError(f"{self.name} must be open and seekable: {error}") from None
        # Only a real file is asked for its time, since `fileno` moves a spooled file to the disk.
        real = isinstance(getattr(self._file, "raw", self._file), io.FileIO)
        return size, _version(self._file.fileno())[1] if real else 0

    def read(self, offset: int, size: int) -> Data:
        try:
            pieces = []
            with self._seek_lock:
                self._file.seek(offset)
                while size and (piece := self._file.read(size)):
                    pieces.append(piece)
                    size -= len(piece)
            return b"".join(pieces)
        except (ValueError, TypeError) as error:
            raise OSError(f"{self.name} must be open for reading bytes: {error}") from None

    def changed(self) -> bool:
        return self._version() != self._opened or self._differs_from_pin()


def _required(name: str | None) -> str:
    if not name:
        raise LocalProtocolError("bytes and unnamed file objects need a name to be sent under")
    return name


@functools.cache
def _types() -> dict[str, str]:
    """Return media types by extension. `guess_type` would read files and treat names as URLs."""
    return {
        ".gz": "application/gzip",
        ".md": "text/markdown",
        ".webp": "image/webp",
        **mimetypes.types_map,
    }


def _version(fd: int) -> tuple[int, int]:
    status = os.fstat(fd)
    return status.st_size, status.st_mtime_ns
