"""Runs a session's file jobs on threads, for either role."""

import queue
from functools import partial
from time import monotonic
from typing import Any

from jac_bindings._driver.runtime.base import LARGE_READ, SMALL_READ, log
from jac_bindings._driver.runtime.monitor import Monitor
from jac_bindings._driver.work.callbacks import (
    OnTransfer,
    Reports,
    job_runtime,
)
from jac_proto.limits import MIB
from jac_proto.session.base import Session
from jac_proto.transfer.events import FileEvent, FileFailed
from jac_proto.transfer.jobs import Job
from jac_proto.websocket.masking import load_numpy


class FileJobs:
    """Has a thread for each job in progress, and none while no file moves.

    A thread takes its next job itself, so a transfer does not wait for the runtime between jobs.
    """

    def __init__(
        self, monitor: Monitor, session: Session[Any], on_transfer: OnTransfer | None
    ) -> None:
        self._monitor = monitor
        self._session = session
        self._reports = Reports(monitor.rt, on_transfer) if on_transfer else None
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._idle = 0

    def start(self, now: float) -> None:
        """Hand out every job that is due. Call it under the lock."""
        while job := self._session.next_job(now):
            if self._idle:
                self._idle -= 1
                self._jobs.put(job)
            else:
                self._monitor.rt.start_thread(partial(self._work, job))
        transferring = self._session.transferring
        self._monitor.read_size = LARGE_READ if transferring else SMALL_READ
        while self._idle and not transferring:
            self._idle -= 1
            self._jobs.put(None)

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

    def _work(self, job: Job | None) -> None:
        monitor, session = self._monitor, self._session
        job_runtime.set(monitor.rt)
        while job:
            if job.owner.size >= MIB and job.owner.sending == (session.role == "client"):
                load_numpy()  # Masking is about to want it, and would import it on the event loop.
            job.run()
            with monitor.lock:
                now = monotonic()
                session.finish_job(job, now)
                job = session.next_job(now)
                self._idle += job is None
                self.start(now)
                monitor.soon()
            job = job or self._jobs.get()
