"""Runs a server's database jobs on a few threads, so that a slow store stalls no connection."""

import queue
import threading
import time
from collections.abc import Callable
from typing import Protocol

from jac_bindings._driver.monitor import Monitor
from jac_bindings._driver.runtime.base import log
from jac_bindings.store.database import SqlDatabase
from jac_proto.errors import StoreError
from jac_proto.responses.server import StoreJob

_MOST_THREADS = 8
_SWEEP_INTERVAL = 600.0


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
        self._queue: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._unfinished = 0
        self._sweep_at = 0.0

    def run_for(self, machine: HasJobs, monitor: Monitor) -> None:
        """Start the jobs of `machine`, and have its timer handled after each."""
        while job := machine.next_job():
            self._submit(job, monitor)

    def sweep_soon(self) -> None:
        """Start a thread if there is none, so that even an unused server deletes what expires."""
        self._put(lambda: None)

    def close(self, deadline: float) -> None:
        """Let the queued jobs finish until `deadline`, and close the connections. This blocks."""
        with self._lock:
            threads, self._threads = self._threads, []
            jobs, self._queue = self._queue, queue.SimpleQueue()
        for _ in threads:
            jobs.put(None)
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        self.database.close()

    def _submit(self, job: StoreJob, monitor: Monitor) -> None:
        def run() -> None:
            job.run()
            monitor.rt.call_soon(monitor.wake)

        self._put(run)

    def _put(self, work: Callable[[], object]) -> None:
        with self._lock:
            self._unfinished += 1
            self._queue.put(work)
            if len(self._threads) < min(self._unfinished, _MOST_THREADS):
                thread = threading.Thread(
                    target=self._serve, args=[self._queue], name="jac-proto-store", daemon=True
                )
                thread.start()
                self._threads.append(thread)

    def _serve(self, jobs: "queue.SimpleQueue[Callable[[], object] | None]") -> None:
        while True:
            try:
                if not (work := jobs.get(timeout=_SWEEP_INTERVAL)):
                    return
            except queue.Empty:
                pass
            else:
                work()
                del work  # It refers to a whole conversation.
                with self._lock:
                    self._unfinished -= 1
            if time.monotonic() >= self._sweep_at and jobs is self._queue:
                self._sweep_at = time.monotonic() + _SWEEP_INTERVAL
                self._put(self._sweep)

    def _sweep(self) -> None:
        """Delete one batch. Another follows behind the jobs that have come meanwhile."""
        try:
            if self.database.sweep(time.time()):
                self._sweep_at = 0.0
        except StoreError as error:
            log.error("expired responses could not be deleted: %s", error)
