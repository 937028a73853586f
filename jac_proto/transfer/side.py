"""What the sending side and the receiving side of a transfer have in common.

Each side has two parts. Its message handlers change the transfer's state at once, and never block.
Its routine is a generator that does the file work in protocol order: it yields a function to have
it run as a job, and gets the result back, or yields None to wait for a message or a timer.

A transfer has at most one job out at a time, so its source or sink needs no lock. A failure only
sets `transfer.error`. The routine raises that at its next check and goes on to its clean-up, and
the transfer has ended only when the routine has returned.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import attrs

from jac_proto._support.machine import earliest
from jac_proto.errors import TransferError
from jac_proto.limits import MIB, Limits
from jac_proto.transfer.jobs import Hash, Job, Routine
from jac_proto.transfer.storage import Data
from jac_proto.transfer.transfer import (
    COMPLETED,
    CONFIRMED,
    FAILED,
    FLOWING,
    OFFERED,
    QUEUED,
    TRANSFER,
    FileEvent,
    Transfer,
    TransferState,
    explained,
)
from jac_proto.transfer.window import Window
from jac_proto.wire.messages import FileCancel, FileMessage

BLOCK = 1 * MIB
"""The most file bytes in one job. This repays a switch of threads and still fits the cache."""


@attrs.define
class TransferContext:
    """The settings, callbacks and state that all the transfers of one session share."""

    limits: Limits
    window: Window
    new_hash: Callable[[], Hash]
    send: Callable[[FileMessage], None]
    emit: Callable[[FileEvent], None]
    next_id: int
    on_wire: dict[int, Transfer] = attrs.Factory(dict)
    """The transfers that have been offered and are neither confirmed nor failed, by id."""
    paused: bool = False
    """True while we are not reading or not connected, so that the peer's silence is no stall."""
    drops: int = 0
    """How many connections the session has lost."""
    closed: bool = False
    """True once the session is over."""


class Side(ABC):
    """Our side of one transfer.

    `earlier` lists abandoned attempts that may be at the same file. They still have its token or
    its partial file, so this one waits until they have cleaned up.
    """

    def __init__(
        self, context: TransferContext, transfer: Transfer, earlier: list[Transfer], now: float
    ) -> None:
        self.transfer = transfer
        self.active_at = now
        """When the peer was last heard from or a job last ended. A stall is timed from here."""
        self._now = self._sent_at = now
        self._earlier = earlier
        self._context = context
        self._limits = limits = context.limits
        # Base64 makes a chunk a third larger, and it must still fit a message.
        self._max_chunk = max(1, min(limits.max_chunk_size, limits.max_message_size * 3 // 4 - 96))
        # The routine sets this to be woken at a time, and `handle_timer` clears it then.
        self._wake_at: float | None = None
        self._heartbeat_due = False
        self._job: Job | None = None
        self._job_running = False
        self._routine = self._run()

    @abstractmethod
    def _run(self) -> Routine:
        """Do all of the transfer's file work, and then its clean-up."""

    @abstractmethod
    def _on_message(self, message: FileMessage, now: float) -> bool:
        """Act on a message from the peer. Return False if it is not allowed in this state."""

    def receive(self, message: FileMessage, now: float) -> None:
        """Take a message about this file."""
        self._now = self.active_at = now
        if isinstance(message, FileCancel):
            self._fail(explained(message.reason), tell=False)
        elif not self._on_message(message, now):
            self._peer_broke_rule(f"{type(message).__name__} while {self.transfer.state.value}")

    @abstractmethod
    def on_session_lost(self) -> None:
        """Leave the wire without a word, because the peer has forgotten this transfer."""

    def given_up(self) -> bool:
        """Return True if the transfer has been given up, though it may still be cleaning up."""
        return self.transfer.error is not None

    def stop(self, error: TransferError) -> None:
        """Fail with no retry, because the user has asked or the session is over."""
        self._fail(error)

    def _move(self, trigger: str) -> bool:
        """Change state as the table says for `trigger`. Return False if it has no such move."""
        transfer = self.transfer
        if (state := TRANSFER.after(transfer.state, trigger)) is None:
            return False
        transfer.state = state
        on_wire, transfer_id = self._context.on_wire, transfer.transfer_id or 0
        if state in (CONFIRMED, FAILED) and on_wire.get(transfer_id) is transfer:
            del on_wire[transfer_id]
        return True

    def _peer_broke_rule(self, what: str) -> None:
        """Fail, because the peer has sent `what`."""
        self._fail(TransferError("flow_violation", f"the peer sent {what}"))

    def _fail(self, error: TransferError, tell: bool = True) -> None:
        """Record the first failure. Pass `tell=False` if the peer knows of it already."""
        transfer = self.transfer
        before = transfer.state
        if self._move("failure"):
            transfer.error = error
            if tell and transfer.transfer_id is not None and before is not QUEUED:
                self._tell_peer(transfer.transfer_id, before, error.reason)

    @abstractmethod
    def _tell_peer(self, transfer_id: int, state: TransferState, reason: str) -> None:
        """Let the peer know that we have given up in `state`."""

    # The routine

    def next_job(self, now: float) -> Job | None:
        """Run the routine until it wants a job, waits or ends, and return any job."""
        if self._job_running:
            return None
        self._now = now
        last, self._job = self._job, None
        try:
            if last and last.error:
                function = self._routine.throw(last.error)
            else:
                function = self._routine.send(last.value if last else None)
        except StopIteration:
            self.transfer.ended = True
            return None
        if function:
            self._job, self._job_running = Job(self.transfer, function), True
        return self._job

    def finish_job(self, job: Job, now: float) -> bool:
        """Take back the job that is out. Return False if `job` is not that one."""
        if not (self._job_running and self._job is job):
            return False
        self.handle_timer(now)
        self._job_running = False
        self.active_at = now
        return True

    def _until(self, ready: Callable[[], object]) -> Routine:
        """Wait until `ready()` is true. This raises as soon as the transfer has failed."""
        while not (self.transfer.error or ready()):
            yield None
        self._raise_if_failed()

    def _raise_if_failed(self) -> None:
        """Raise a failure that came while the routine was waiting, as it does for each job."""
        if self.transfer.error:
            raise self.transfer.error

    def _wait_for_earlier(self) -> Routine:
        yield from self._until(lambda: all(each.ended for each in self._earlier))

    def _rehash(self, digest: Hash, read: Callable[[int, int], Data], short: str) -> Routine:
        """Hash the bytes before `resumed_at`. A short read fails with the reason `short`.

        Each block is a job of its own, so that a cancellation need not wait for a whole large file.
        """

        def step(start: int) -> None:
            size = min(BLOCK, self.transfer.resumed_at - start)
            if len(data := as_bytes(read(start, size))) != size:
                raise explained(short)
            digest.update(data)

        for start in range(0, self.transfer.resumed_at, BLOCK):
            yield partial(step, start)
            self._raise_if_failed()

    # Timers

    def next_deadline(self) -> float | None:
        """Return the time at which `handle_timer` is next needed, if any."""
        return earliest(self._wake_at, self._heartbeat_at(), self._stall_at())

    def handle_timer(self, now: float) -> None:
        """Act on the deadlines that have passed."""
        self._now = now
        if self._wake_at is not None and now >= self._wake_at:
            self._wake_at = None
        if (heartbeat := self._heartbeat_at()) is not None and now >= heartbeat:
            self._heartbeat_due, self._sent_at = True, now
        if (stall := self._stall_at()) is not None and now >= stall:
            limit = "offer_timeout" if self.transfer.state is OFFERED else "stall_timeout"
            self._fail(TransferError("timeout", str(self._limits.exceeded(limit))))

    def _heartbeat_at(self) -> float | None:
        """Return when to tell the peer that we are alive, while we are the slow side.

        The heartbeat is an empty chunk from a sender, or an ack from a receiver.
        """
        if (self._job_running or self._context.paused) and self.transfer.state in (
            FLOWING,
            COMPLETED,
        ):
            return self._sent_at + self._limits.stall_timeout / 20
        return None

    def _stall_at(self) -> float | None:
        """Return when the peer's silence becomes a timeout, or None while we are the slow side."""
        if (
            self._job_running
            or self._context.paused
            or self.transfer.state not in (OFFERED, FLOWING, COMPLETED)
        ):
            return None
        limits = self._limits
        return self.active_at + (
            limits.offer_timeout if self.transfer.state is OFFERED else limits.stall_timeout
        )


def as_bytes(data: Data) -> memoryview:
    """View what a user's `read` returned as bytes. Raises TypeError if it is not a buffer."""
    return memoryview(data).cast("B")
