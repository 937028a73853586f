"""Runs a server's database jobs on a few threads, so that a slow store stalls no connection."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Protocol, TypeAlias

from jac_bindings._driver.monitor import Monitor
from jac_bindings._driver.runtime.base import log
from jac_bindings.store.database import SqlDatabase
from jac_proto.responses.server import StoreJob
from jac_proto.responses.server.storage import describe

_MOST_THREADS = 8
_SWEEP_INTERVAL = 600.0

_Queue: TypeAlias = "queue.SimpleQueue[Callable[[], object] | None]"


class HasJobs(Protocol):
    """A machine of the Responses server."""

    def next_job(self) -> StoreJob | None:
        """Return a job to run, if one is due."""


class StoreJobs:
    """A pool of threads that grows when all are busy. They also delete what has expired.

    The threads belong to no runtime, because an ASGI app may serve several event loops.
    """

    def __init__(self, database: SqlDatabase) -> None:
        self.database = database
        self._lock = threading.Lock()
        self._queue: _Queue = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._unfinished = 0
        self._sweep_at = 0.0

    def run_for(self, machine: HasJobs, monitor: Monitor) -> None:
        """Start the jobs of `machine`, and have its timer handled after each."""
        while job := machine.next_job():
            with self._lock:
                self._put(partial(_run, job, monitor))

    def sweep_soon(self) -> None:
        """Start a thread if there is none, so that even an unused server deletes what expires."""
        with self._lock:
            self._put(lambda: None)

    def stop(self) -> list[threading.Thread]:
        """Return the threads, which now finish the queued jobs, close the connections and end.

        A later job starts new threads.
        """
        with self._lock:
            threads, self._threads = self._threads, []
            jobs, self._queue = self._queue, queue.SimpleQueue()
        for _ in threads:
            jobs.put(None)
        return threads

    def _put(self, work: Callable[[], object]) -> None:
        """Queue `work`. Call this under the lock."""
        self._unfinished += 1
        self._queue.put(work)
        if len(self._threads) < min(self._unfinished, _MOST_THREADS):
            thread = threading.Thread(
                target=self._serve, args=[self._queue], name="jac-proto-store", daemon=True
            )
            # If no thread can be started, the job waits for another or runs out of time.
            with contextlib.suppress(RuntimeError):
                thread.start()
                self._threads.append(thread)

    def _serve(self, jobs: _Queue) -> None:
        while True:
            with contextlib.suppress(queue.Empty):
                if not (work := jobs.get(timeout=_SWEEP_INTERVAL)):
                    return self.database.close()
                work()
                del work  # It refers to a whole conversation.
                with self._lock:
                    self._unfinished -= 1
            with self._lock:
                if time.monotonic() >= self._sweep_at and jobs is self._queue:
                    self._sweep_at = time.monotonic() + _SWEEP_INTERVAL
                    self._put(self._sweep)

    def _sweep(self) -> None:
        """Delete one batch. Another follows behind the jobs that have come meanwhile."""
        try:
            if self.database.sweep(time.time()):
                self._sweep_at = 0.0
        except Exception as error:
            log.error("expired responses could not be deleted: %s", describe(error))


def _run(job: StoreJob, monitor: Monitor) -> None:
    job.run()
    with contextlib.suppress(RuntimeError):  # No thread can be started. The machine has a timer.
        monitor.rt.call_soon(monitor.wake)
