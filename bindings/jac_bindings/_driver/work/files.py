"""Runs a session's file jobs on threads, for either role."""

import queue
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, TypeAlias

from jac_bindings._driver.runtime.base import LARGE_READ, SMALL_READ, log
from jac_bindings._driver.runtime.monitor import Monitor
from jac_proto.limits import MIB
from jac_proto.session.base import Session
from jac_proto.transfer.events import FileEvent
from jac_proto.transfer.jobs import Job
from jac_proto.transfer.storage import Inbox, Offer, Sink
from jac_proto.transfer.transfer import explained
from jac_proto.websocket.masking import load_numpy

AcceptFile: TypeAlias = Callable[[Offer], bool]
OnTransfer: TypeAlias = Callable[[FileEvent], object]


def guarded(inbox: Inbox, accept: AcceptFile | None) -> Inbox:
    """`inbox`, for the offers that `accept` agrees to."""

    def decide(offer: Offer) -> Sink:
        if accept and not accept(offer):
            raise explained("refused")
        return inbox(offer)

    return decide


class FileJobs:
    """Has a thread for each job in progress, and none while no file moves.

    A thread takes its next job itself, so a transfer does not wait for the runtime between jobs.
    """

    def __init__(
        self, monitor: Monitor, session: Session[Any], on_transfer: OnTransfer | None
    ) -> None:
        self._monitor = monitor
        self._session = session
        self._on_transfer = on_transfer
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
        """Tell the user's callback, on the runtime and outside the lock."""
        if self._on_transfer:
            self._monitor.rt.call_user(partial(_call, self._on_transfer, event))

    def _work(self, job: Job | None) -> None:
        monitor, session = self._monitor, self._session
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


def _call(callback: OnTransfer, event: FileEvent) -> None:
    try:
        callback(event)
    except Exception:
        log.exception("on_transfer failed")
