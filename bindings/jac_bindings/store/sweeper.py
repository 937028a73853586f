"""Starts the removal of expired files now and then, on a thread that no offer has to wait for."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from jac_bindings.store import disk
from jac_proto.errors import TransferError
from jac_proto.limits import Limits

log = logging.getLogger("jac_proto.store")


class Sweeper:
    """Runs `sweep` at intervals, which are an hour long by default.

    The time of a marker file in `private` tells all the processes when any of them last swept.
    """

    def __init__(self, private: Path, limits: Limits, sweep: Callable[[], None]) -> None:
        self._marker = private / "swept"
        self._interval = limits.resume_lifetime / (7 * 24)
        self._sweep = sweep
        self._swept_at = 0.0
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    def start_if_due(self) -> None:
        """Start a sweep if one is due, and return at once.

        A sweep can safely be cut short at any step, so its thread is a daemon.
        """
        with self._lock, sweeping(self._marker.parent):
            if self._fresh() or (self._thread and self._thread.is_alive()):
                return
            status = disk.regular(str(self._marker))
            self._swept_at = status.st_mtime if status else 0.0
            if self._fresh():
                return
            self._marker.touch()
            self._swept_at = time.time()
            if status:  # A folder without the marker is new, and has nothing to sweep.
                thread = threading.Thread(target=self._run, name="jac-sweep", daemon=True)
                thread.start()
                self._thread = thread

    def wait(self) -> bool:
        """Wait for a sweep that may make room. Return False if there was none to wait for."""
        if thread := self._thread:
            thread.join()
            self._thread = None
        return thread is not None

    def _fresh(self) -> bool:
        return abs(time.time() - self._swept_at) < self._interval

    def _run(self) -> None:
        with sweeping(self._marker.parent):
            self._sweep()


@contextlib.contextmanager
def sweeping(path: str | Path) -> Iterator[None]:
    """Log a failure in the block, so that one bad file stops neither a sweep nor an offer."""
    try:
        yield
    except (OSError, TransferError) as error:
        log.warning("could not sweep %s: %s", path, error)
