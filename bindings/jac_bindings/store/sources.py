"""Paths, bytes and file objects as things to send.

A token is looked up by what a file seems to be. A wrong guess costs one retry and no more,
because both sides compare the digest of the prefix before they resume.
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
_TICK = 2 * 10**9  # The coarsest file times, in nanoseconds.

# By `id` of a file object: two transfers of one object share its position.
_positions: "weakref.WeakValueDictionary[int, threading.Lock]" = weakref.WeakValueDictionary()


def as_source(thing: object, name: str | None, tokens: Tokens) -> Source:
    """A `Source` for a path, bytes or a seekable binary file. This call does no I/O.

    A file object is sent whole, wherever its position is, and is left open.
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
    """Have `source` fail, rather than send other bytes, if its file changes before it is opened.

    A model runs on after it has named a file, and may reuse it. This call looks at the file.
    """
    if isinstance(source, _PathSource | _ObjectSource):
        with contextlib.suppress(OSError, ValueError):  # Opening it will report that.
            source.pin()
    return source


def _required(name: str | None) -> str:
    if not name:
        raise LocalProtocolError("bytes and unnamed file objects need a name to be sent under")
    return name


@functools.cache
def _types() -> dict[str, str]:
    """By extension. `guess_type` would read files, and treat the name as a URL."""
    return {
        ".gz": "application/gzip",
        ".md": "text/markdown",
        ".webp": "image/webp",
        **mimetypes.types_map,
    }


def _version(fd: int) -> tuple[int, int]:
    status = os.fstat(fd)
    return status.st_size, status.st_mtime_ns


class _Remembering(Source):
    """Keeps its token in `Tokens`."""

    def __init__(self, name: str, tokens: Tokens) -> None:
        self.name = name
        self.mime = _types().get(os.path.splitext(name)[1].lower())
        self._tokens = tokens
        self._key: str | None = None
        self._opened = (0, 0)  # Its size and time.
        self._pinned: tuple[tuple[int, int], str | None] | None = None

    @abstractmethod
    def _open(self) -> int: ...

    def _sample(self, size: int) -> str:
        return hashlib.sha256(self.read(0, min(size, _SAMPLE_SIZE))).hexdigest()

    def _identity(self, size: int) -> str:
        return f"{size} {self._sample(size)}"

    def pin(self) -> None:
        try:
            size = self._open()
            # A file that has just been written can be written again with no change of time.
            fresh = not self._opened[1] or time.time_ns() - self._opened[1] < _TICK
            self._pinned = self._opened, self._sample(size) if fresh else None
        finally:
            self.close()

    def _strayed(self) -> bool:
        version, sample = self._pinned or (self._opened, None)
        return version != self._opened or bool(sample and sample != self._sample(version[0]))

    def open(self) -> int:
        size = self._open()
        if self._strayed():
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


class _PathSource(_Remembering):
    def __init__(self, path: str, name: str, tokens: Tokens) -> None:
        super().__init__(name, tokens)
        self._path = path
        self._fd = -1

    def _open(self) -> int:
        mode = os.stat(self._path).st_mode  # Before opening, which can disturb a device.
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
        return grown or _version(self._fd) != self._opened or self._strayed()

    def close(self) -> None:
        super().close()
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)


class _BytesSource(_Remembering):
    def __init__(self, data: bytes, name: str, tokens: Tokens) -> None:
        super().__init__(name, tokens)
        self._data = memoryview(data)

    def _open(self) -> int:
        return len(self._data)

    def read(self, offset: int, size: int) -> Data:
        return self._data[offset : offset + size]


class _ObjectSource(_Remembering):
    def __init__(self, file: BinaryIO, name: str, tokens: Tokens) -> None:
        super().__init__(name, tokens)
        self._file = file
        self._position = _positions.setdefault(id(file), threading.Lock())

    def pin(self) -> None:
        if type(self._file) is io.BytesIO:  # The two share their bytes until one is changed.
            self._file = io.BytesIO(self._file.getvalue())
        else:
            super().pin()

    def _open(self) -> int:
        self._opened = self._version()
        return self._opened[0]

    def _version(self) -> tuple[int, int]:
        try:
            with self._position:
                self._file.seek(0, os.SEEK_END)
                size = self._file.tell()
        except (OSError, ValueError) as error:
            raise OSError(f"{self.name} must be open and seekable: {error}") from None
        # Only a real file is asked: `fileno` makes a spooled one move to the disk.
        real = isinstance(getattr(self._file, "raw", self._file), io.FileIO)
        return size, _version(self._file.fileno())[1] if real else 0

    def read(self, offset: int, size: int) -> Data:
        try:
            pieces = []
            with self._position:
                self._file.seek(offset)
                while size and (piece := self._file.read(size)):
                    pieces.append(piece)
                    size -= len(piece)
            return b"".join(pieces)
        except (ValueError, TypeError) as error:
            raise OSError(f"{self.name} must be open for reading bytes: {error}") from None

    def changed(self) -> bool:
        return self._version() != self._opened or self._strayed()
