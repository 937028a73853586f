"""Runs a session's file jobs on threads, for either role.

SHA-256 on a thread of its own, so that hashing overlaps reading and writing.
"""

import contextlib
import hashlib
import queue
import threading
from collections import deque
from time import monotonic
from typing import Any

from jac_bindings._driver.callbacks import (
    OnTransfer,
    Reports,
    job_runtime,
)
from jac_bindings._driver.monitor import Monitor
from jac_bindings._driver.runtime.base import LARGE_READ, SMALL_READ, log
from jac_proto._transport.websocket.masking import load_numpy
from jac_proto.limits import KIB, MIB
from jac_proto.session.base import MessageSession
from jac_proto.transfer.jobs import Job
from jac_proto.transfer.storage import Data
from jac_proto.transfer.transfer import FileEvent, FileFailed

_INLINE = 2 * MIB  # A file this small is hashed before a thread would have paid for itself.
_BACKLOG = 3  # Pieces, each of at most `max_chunk_size` or a block.


class ThreadedHash:
    """A `jac_proto.transfer.jobs.Hash`. Its thread ends at each `hexdigest`."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._size = 0
        self._thread: threading.Thread | None = None
        self._pieces: queue.SimpleQueue[Data | None] = queue.SimpleQueue()
        self._hashed: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._backlog = 0

    def update(self, data: Data, /) -> None:
        """Add bytes that will not change later. Blocks while the thread is behind."""
        self._size += len(data)
        if self._size <= _INLINE:
            return self._hash.update(data)
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="jac-proto-hash", daemon=True)
            self._thread.start()
        self._pieces.put(data)
        if self._backlog < _BACKLOG:
            self._backlog += 1
        else:
            self._hashed.get()

    def hexdigest(self) -> str:
        """The digest of all bytes so far."""
        if self._thread:
            self._pieces.put(None)
            self._thread.join()
            self._thread, self._hashed, self._backlog = None, queue.SimpleQueue(), 0
        return self._hash.hexdigest()

    def _run(self) -> None:
        while (data := self._pieces.get()) is not None:
            self._hash.update(data)
            self._hashed.put(None)


_SMALL_FILE = 64 * KIB
_PATIENCE = 0.001  # A job that takes longer is waiting for something, so others may begin.


class FileJobs:
    """Has threads for a session's jobs, and none while no file moves.

    A thread takes its next job itself, so a transfer does not wait for the runtime between jobs.
    Small files' jobs run one after another, and the runtime hears of them together, because
    threads that trade the interpreter's lock at every system call take far longer. A second
    thread watches, so that a job which turns out to be slow holds up no other.
    """

    def __init__(
        self, monitor: Monitor, session: MessageSession[Any], on_transfer: OnTransfer | None
    ) -> None:
        self._monitor = monitor
        self._session = session
        self._reports = Reports(monitor.rt, on_transfer) if on_transfer else None
        self._changed = threading.Condition(monitor.lock)
        self._jobs: deque[Job] = deque()
        self._idle = self._watching = 0  # Threads; those that watch are among the idle.
        self._untold = False  # Jobs have ended that the runtime has not heard of.
        self._alone: Job | None = None  # A small file's job, which others wait for...
        self._alone_until = 0.0  # ...but no longer than this.

    def start(self, now: float) -> None:
        """Hand out every job that is due. Call it under the lock."""
        self._collect(now)
        self._call_help()

    def report(self, event: FileEvent) -> None:
        """Tell the user's callback, and the log if our own disk or code is at fault."""
        if isinstance(event, FileFailed) and (cause := event.error.__cause__):
            transfer = event.transfer
            if self._session.role == "server" or not transfer.sending:
                verb = "send" if transfer.sending else "receive"
                trace = None if isinstance(cause, OSError) else cause
                log.error("could not %s %r: %s", verb, transfer.name, event.error, exc_info=trace)
        if self._reports:
            self._reports.put(event)

    def _collect(self, now: float) -> None:
        while job := self._session.next_job(now):
            self._jobs.append(job)
        transferring = self._session.transferring
        self._monitor.read_size = LARGE_READ if transferring else SMALL_READ
        if not transferring:
            self._changed.notify_all()

    def _call_help(self) -> None:
        if not (self._jobs or self._untold):
            return
        if not self._idle:
            self._monitor.rt.start_thread(self._work)
            self._idle += 1
        elif not (self._alone and self._watching):
            self._changed.notify()

    def _work(self) -> None:
        monitor, session = self._monitor, self._session
        job_runtime.set(monitor.rt)
        with monitor.lock:
            job = self._take()
        while job:
            if job.owner.size >= MIB and job.owner.sending == (session.role == "client"):
                load_numpy()  # Masking is about to want it, and would import it on the event loop.
            job.run()
            with monitor.lock:
                session.finish_job(job, now := monotonic())
                self._collect(now)
                self._idle += 1
                self._untold = True
                if self._alone is job:
                    self._alone = None
                job = self._take()

    def _take(self) -> Job | None:
        """Wait for a job that may begin. None once no file moves."""
        jobs = self._jobs
        while jobs or self._untold or self._session.transferring:
            now = monotonic()
            if not (jobs or self._untold):
                self._changed.wait()
            elif self._alone and now < self._alone_until:
                self._watching += 1
                self._changed.wait(self._alone_until - now)
                self._watching -= 1
            elif self._untold and (self._alone or not jobs or jobs[0].owner.size > _SMALL_FILE):
                self._tell(now)
            else:
                job = jobs.popleft()
                self._alone = job if job.owner.size <= _SMALL_FILE else None
                self._alone_until = now + _PATIENCE
                self._idle -= 1
                with contextlib.suppress(RuntimeError):  # With no more threads, we do it all.
                    self._call_help()
                return job
        self._idle -= 1
        return None

    def _tell(self, now: float) -> None:
        self._untold = False
        if self._monitor.rt.blocking:  # There any thread may, which saves waking another.
            self._monitor.advance(now)
        else:
            self._monitor.soon()
