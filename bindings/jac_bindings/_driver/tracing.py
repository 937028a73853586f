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

# Records are gathered for this many seconds, since one write costs as much as fifty tokens. A
# crash loses the records of about that long.
_FLUSH_INTERVAL = 0.25
_FLUSH_SIZE = MIB
_MAX_BUFFER_SIZE = 64 * MIB


class TraceFile:
    """A new trace file that only its owner can read. It is open only during a write."""

    _rt: Runtime

    def __init__(self, path: str | os.PathLike[str], files: bool, key: str | None = None) -> None:
        self._recorder = Recorder(self._add, files=files, secret=key)
        self._path = os.path.abspath(path)
        self._changed = threading.Condition()
        self._waiting: list[bytes] = []
        self._size = 0
        self._created = self._used = self._writing = self._failed = False

    def recorder_on(self, rt: Runtime) -> Recorder:
        """Return the recorder for a session on `rt`, whose `join` waits for the writes."""
        self._rt = rt
        return self._recorder

    def create(self) -> None:
        """Create the file now and not at the first write. Raises OSError if it exists."""
        if not self._created:
            try:
                os.close(os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
            except FileExistsError:
                why = "it exists, and a trace never overwrites a file"
                raise FileExistsError(errno.EEXIST, why, self._path) from None
            self._created = True

    def remove_if_unused(self) -> None:
        """Delete the file if it is still empty, since it would fail the next attempt to connect."""
        if self._created and not self._used:
            self._created = False
            with contextlib.suppress(OSError):
                os.unlink(self._path)

    def _add(self, record: bytes) -> None:
        with self._changed:
            # A slow disk makes the session wait, so that no record is lost.
            while self._size > _MAX_BUFFER_SIZE:
                self._changed.wait()
            if self._failed:
                return
            self._waiting.append(record)
            self._size += len(record)
            if not self._writing:
                self._rt.start_thread(self._write)
                self._writing = self._used = True
            elif self._is_due():
                self._changed.notify_all()

    def _is_due(self) -> bool:
        return self._recorder.closed or self._size > _FLUSH_SIZE

    def _write(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(self._is_due, _FLUSH_INTERVAL)
                records, self._waiting, self._size = self._waiting, [], 0
                self._changed.notify_all()
            try:
                self._append(records)
            except OSError as error:
                log.warning("the trace %s ends here: %s", self._path, error.strerror)
                self._failed = True
            with self._changed:
                if not self._waiting:
                    self._writing = False
                    return

    def _append(self, records: list[bytes]) -> None:
        if not self._failed:
            self.create()
            with open(self._path, "r+b") as file:  # Unlike "ab", this never makes a file.
                file.seek(0, os.SEEK_END)
                # The records go in one call, since the thread must wait for the GIL after each.
                file.write(b"".join(records))


class TraceFolder:
    """Holds a server's traces: a file for each session that got past the key check."""

    def __init__(self, path: str | os.PathLike[str], files: bool) -> None:
        self._path = os.path.abspath(path)
        self._files = files
        os.makedirs(self._path, 0o700, exist_ok=True)
        if not os.access(self._path, os.W_OK | os.X_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), self._path)

    def recorder(self, rt: Runtime, key: str | None) -> Recorder:
        """Return the recorder for one new session, which was opened with `key`."""
        name = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()) + f"-{secrets.token_hex(6)}.jactrace"
        return TraceFile(os.path.join(self._path, name), self._files, key).recorder_on(rt)
