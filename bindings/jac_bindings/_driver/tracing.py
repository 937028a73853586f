"""Writes traces to files, on a thread that exists only while there is something to write."""

import contextlib
import errno
import os
import secrets
import threading
import time

from jac_bindings._driver.runtime.base import Runtime, log
from jac_proto.limits import MIB
from jac_proto.session.recorder import Recorder

# How long records wait to share a write. A crash loses about that much. A write costs as much as
# fifty tokens, so it must not come with each of them.
_GATHER = 0.25
_WORTH_A_WRITE = MIB
_MOST_WAITING = 64 * MIB


class TraceFile:
    """A new file that only its owner can read. It holds no descriptor between writes."""

    rt: Runtime
    """Set it before each session. Its `join` waits for the last write."""

    def __init__(self, path: str | os.PathLike[str], files: bool, key: str | None = None) -> None:
        self.recorder = Recorder(self._add, files=files, secret=key)
        self._path = os.path.abspath(path)
        self._taken = threading.Condition()
        self._waiting: list[bytes] = []
        self._size = 0
        self._created = self._used = self._writing = self._failed = False

    def create(self) -> None:
        """Make the file now rather than at the first write. Raises OSError if it exists."""
        if not self._created:
            try:
                os.close(os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
            except FileExistsError:
                why = "it exists, and a trace never overwrites a file"
                raise FileExistsError(errno.EEXIST, why, self._path) from None
            self._created = True

    def remove_if_unused(self) -> None:
        """Leave no empty file in the way of the next attempt to connect."""
        if self._created and not self._used:
            self._created = False
            with contextlib.suppress(OSError):
                os.unlink(self._path)

    def _add(self, record: bytes) -> None:
        with self._taken:
            while self._size > _MOST_WAITING:  # A slow disk slows the session, and loses nothing.
                self._taken.wait()
            if self._failed:
                return
            self._waiting.append(record)
            self._size += len(record)
            if not self._writing:
                self.rt.start_thread(self._write)
                self._writing = self._used = True
            elif self._is_due():
                self._taken.notify_all()

    def _is_due(self) -> bool:
        return self.recorder.closed or self._size > _WORTH_A_WRITE

    def _write(self) -> None:
        while True:
            with self._taken:
                self._taken.wait_for(self._is_due, _GATHER)
                records, self._waiting, self._size = self._waiting, [], 0
                self._taken.notify_all()
            try:
                self._append(records)
            except OSError as error:
                log.warning("the trace %s ends here: %s", self._path, error.strerror)
                self._failed = True
            with self._taken:
                if not self._waiting:
                    self._writing = False
                    return

    def _append(self, records: list[bytes]) -> None:
        if not self._failed:
            self.create()
            with open(self._path, "r+b") as file:  # Unlike "ab", this never makes a file.
                file.seek(0, os.SEEK_END)
                file.write(b"".join(records))  # One call, since each has to win the GIL back.


class TraceFolder:
    """Holds a server's traces: a file for each session that got past the key check."""

    def __init__(self, path: str | os.PathLike[str], files: bool) -> None:
        self._path = os.path.abspath(path)
        self._files = files
        os.makedirs(self._path, 0o700, exist_ok=True)
        if not os.access(self._path, os.W_OK | os.X_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), self._path)

    def recorder(self, rt: Runtime, key: str | None) -> Recorder:
        """The recorder for one new session, which was opened with `key`."""
        name = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()) + f"-{secrets.token_hex(6)}.jactrace"
        trace = TraceFile(os.path.join(self._path, name), self._files, key)
        trace.rt = rt
        return trace.recorder
