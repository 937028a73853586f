"""Runs a session's file jobs on threads, for a client or a server.

The core hands out reading, writing and hashing as jobs, at most one at a time for each transfer. A
thread runs a job without the session's lock, gives it back under the lock and takes the next job
itself, so a transfer never waits for the event loop between jobs.

Large files get a thread each. The jobs of small files run one after another on a single thread, and
the runtime hears of them together, because threads that trade the interpreter's lock at every
system call take about three times as long. A second thread times the running job and takes over the
queue if that job turns out to be slow, so that one stuck file holds up no other.
"""

import contextlib
import hashlib
import queue
import threading
from collections import deque
from time import monotonic
from typing import Any

from jac_bindings._driver.callbacks import CallbackQueue, OnTransfer, job_runtime
from jac_bindings._driver.monitor import Monitor
from jac_bindings._driver.runtime.base import LARGE_READ, SMALL_READ, log
from jac_proto._transport.websocket.masking import load_numpy
from jac_proto.limits import KIB, MIB
from jac_proto.session.base import MessageSession
from jac_proto.transfer.jobs import Job
from jac_proto.transfer.storage import Data
from jac_proto.transfer.transfer import FileEvent, FileFailed

_SMALL_FILE = 64 * KIB
_SLOW_JOB = 0.001  # A job that takes more seconds than this is waiting, so others may begin.
_HASH_INLINE = 2 * MIB  # Hashing this many bytes takes too little time to be worth a thread.
_HASH_BACKLOG = 3  # This many pieces may wait to be hashed, each at most a chunk or a block.


class FileJobs:
    """The threads that run one session's jobs. There are none while no file is moving."""

    def __init__(
        self, monitor: Monitor, session: MessageSession[Any], on_transfer: OnTransfer | None
    ) -> None:
        self._monitor = monitor
        self._session = session
        self._reports = CallbackQueue(monitor.rt, on_transfer) if on_transfer else None
        self._changed = threading.Condition(monitor.lock)
        self._jobs: deque[Job] = deque()
        # These count the threads without a job, and those among them that are timing `_small_job`.
        self._idle = self._watching = 0
        # This is set when jobs have ended since the monitor last advanced.
        self._unreported = False
        # While a small file's job runs, other jobs wait for it, but only until `_slow_at`.
        self._small_job: Job | None = None
        self._slow_at = 0.0

    def start(self, now: float) -> None:
        """Hand out every job that is due. Call it under the lock."""
        self._collect(now)
        self._wake_thread()

    def report(self, event: FileEvent) -> None:
        """Pass `event` to the user's callback, and log it if our own disk or code is at fault."""
        if isinstance(event, FileFailed) and (cause := event.error.__cause__):
            transfer = event.transfer
            if self._session.role == "server" or not transfer.sending:
                verb = "send" if transfer.sending else "receive"
                trace = None if isinstance(cause, OSError) else cause
                log.error("could not %s %r: %s", verb, transfer.name, event.error, exc_info=trace)
        if self._reports:
            self._reports.put(event)

    def _collect(self, now: float) -> None:
        """Queue the session's new jobs, and let the threads end if no file is moving."""
        while job := self._session.next_job(now):
            self._jobs.append(job)
        transferring = self._session.transferring
        self._monitor.read_size = LARGE_READ if transferring else SMALL_READ
        if not transferring:
            self._changed.notify_all()

    def _wake_thread(self) -> None:
        """If there is work, make sure that a thread will look at it."""
        if not (self._jobs or self._unreported):
            return
        if not self._idle:
            self._monitor.rt.start_thread(self._work)
            self._idle += 1
        elif not (self._small_job and self._watching):
            self._changed.notify()

    def _work(self) -> None:
        monitor, session = self._monitor, self._session
        job_runtime.set(monitor.rt)
        with monitor.lock:
            job = self._take()
        while job:
            if job.owner.size >= MIB and job.owner.sending == (session.role == "client"):
                # Masking a large file needs numpy. Import it here, or the event loop would stall
                # while it did so.
                load_numpy()
            job.run()
            with monitor.lock:
                session.finish_job(job, now := monotonic())
                self._collect(now)
                self._idle += 1
                self._unreported = True
                if self._small_job is job:
                    self._small_job = None
                job = self._take()

    def _take(self) -> Job | None:
        """Wait under the lock for a job that may begin. Return None once no file is moving."""
        jobs = self._jobs
        while jobs or self._unreported or self._session.transferring:
            now = monotonic()
            if not (jobs or self._unreported):
                self._changed.wait()
            elif self._small_job and now < self._slow_at:
                self._watching += 1
                self._changed.wait(self._slow_at - now)
                self._watching -= 1
            elif self._unreported and (
                self._small_job or not jobs or jobs[0].owner.size > _SMALL_FILE
            ):
                self._report_to_runtime(now)
            else:
                job = jobs.popleft()
                self._small_job = job if job.owner.size <= _SMALL_FILE else None
                self._slow_at = now + _SLOW_JOB
                self._idle -= 1
                # If no thread can be started, this one runs the remaining jobs in turn.
                with contextlib.suppress(RuntimeError):
                    self._wake_thread()
                return job
        self._idle -= 1
        return None

    def _report_to_runtime(self, now: float) -> None:
        self._unreported = False
        if self._monitor.rt.blocking:  # On threads this one may advance, which saves a wake-up.
            self._monitor.advance(now)
        else:
            self._monitor.soon()


class ThreadedHash:
    """A SHA-256 that runs on a thread of its own, so that hashing overlaps reading and writing.

    It implements the core's `Hash`. The thread ends at each `hexdigest`.
    """

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._size = 0
        self._thread: threading.Thread | None = None
        self._pieces: queue.SimpleQueue[Data | None] = queue.SimpleQueue()
        self._hashed: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._backlog = 0

    def update(self, data: Data, /) -> None:
        """Add bytes that will not change later. This blocks while the thread is too far behind."""
        self._size += len(data)
        if self._size <= _HASH_INLINE:
            return self._hash.update(data)
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="jac-proto-hash", daemon=True)
            self._thread.start()
        self._pieces.put(data)
        if self._backlog < _HASH_BACKLOG:
            self._backlog += 1
        else:
            self._hashed.get()

    def hexdigest(self) -> str:
        """Wait for the thread, and return the digest of all the bytes so far."""
        if self._thread:
            self._pieces.put(None)
            self._thread.join()
            self._thread, self._hashed, self._backlog = None, queue.SimpleQueue(), 0
        return self._hash.hexdigest()

    def _run(self) -> None:
        while (data := self._pieces.get()) is not None:
            self._hash.update(data)
            self._hashed.put(None)
