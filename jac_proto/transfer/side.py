"""What the sender and the receiver of a file have in common."""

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
"""File bytes in one job: enough to pay for a thread hop, few enough to stay in the cache."""


def as_bytes(data: Data) -> memoryview:
    """What a user's `read` returned, counted in bytes. Raises TypeError for anything else."""
    return memoryview(data).cast("B")


@attrs.define
class TransferContext:
    """What all the transfers of one session work with."""

    limits: Limits
    window: Window
    new_hash: Callable[[], Hash]
    send: Callable[[FileMessage], None]
    emit: Callable[[FileEvent], None]
    next_id: int
    on_wire: dict[int, Transfer] = attrs.Factory(dict)
    """Those that have been offered and have not ended, by id."""
    held: bool = False
    closed: bool = False


class Side(ABC):
    """Our end of a `transfer`. Messages change its state at once; its routine follows, by jobs."""

    def __init__(self, shared: TransferContext, transfer: Transfer, now: float) -> None:
        self.transfer = transfer
        self.after: list[Transfer] = []
        """Interrupted attempts that this one may resume. It waits until they have cleaned up."""
        self.active_at = self._now = self._spoke_at = now
        self._shared = shared
        self._limits = limits = shared.limits
        # Base64 makes a chunk a third larger, and it must still fit a message.
        self._max_chunk = max(1, min(limits.max_chunk_size, limits.max_message_size * 3 // 4 - 96))
        self._alarm: float | None = None
        self._beat_due = False
        self._job: Job | None = None
        self._working = False
        self._routine = self._live()

    @abstractmethod
    def _live(self) -> Routine:
        """All of the transfer's file work, with its clean-up."""

    @abstractmethod
    def _on_message(self, message: FileMessage, now: float) -> bool:
        """Act on a message from the peer. False if it is not allowed now."""

    def receive(self, message: FileMessage, now: float) -> None:
        """Take a message about this file."""
        self._now = self.active_at = now
        if isinstance(message, FileCancel):
            self._fail(explained(message.reason), tell=False)
        elif not self._on_message(message, now):
            self.violate(f"{type(message).__name__} while {self.transfer.state.value}")

    def _move(self, trigger: str) -> bool:
        transfer = self.transfer
        if (state := TRANSFER.after(transfer.state, trigger)) is None:
            return False
        transfer.state = state
        if state in (CONFIRMED, FAILED) and transfer.transfer_id is not None:
            self._shared.on_wire.pop(transfer.transfer_id, None)
        return True

    def winding_up(self) -> bool:
        """Whether it has been given up, though it has yet to end."""
        return self.transfer.error is not None

    def stop(self, error: TransferError) -> None:
        """End for good: the user has asked, or the session is over."""
        self._fail(error)

    def _fail(self, error: TransferError, tell: bool = True) -> None:
        transfer = self.transfer
        before = transfer.state
        if self._move("failure"):
            transfer.error = error
            if tell and transfer.transfer_id is not None and before is not QUEUED:
                self._tell(transfer.transfer_id, before, error.reason)

    @abstractmethod
    def _tell(self, transfer_id: int, state: TransferState, reason: str) -> None:
        """Let the peer know that we have given up in `state`."""

    def violate(self, what: str) -> None:
        """Fail, because the peer has sent `what`."""
        self._fail(TransferError("flow_violation", f"the peer sent {what}"))

    # The routine

    def next_job(self, now: float) -> Job | None:
        """Let the routine go on until it wants a job, waits or ends."""
        if self._working:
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
            self._job, self._working = Job(self.transfer, function), True
        return self._job

    def finish_job(self, job: Job, now: float) -> bool:
        """Take back the job that is out. False if `job` is not that one."""
        if not (self._working and self._job is job):
            return False
        self.handle_timer(now)
        self._working = False
        self.active_at = now
        return True

    def _until(self, ready: Callable[[], object]) -> Routine:
        """Wait until `ready()`. Raises as soon as the transfer has failed."""
        while not (self.transfer.error or ready()):
            yield None
        if self.transfer.error:
            raise self.transfer.error

    def _begin(self) -> Routine:
        yield from self._until(lambda: all(earlier.ended for earlier in self.after))

    def _rehash(self, digest: Hash, read: Callable[[int, int], Data], short: str) -> Routine:
        """Hash the bytes before `resumed_at`, in steps that a failure can come between."""

        def step(start: int) -> None:
            size = min(BLOCK, self.transfer.resumed_at - start)
            if len(data := as_bytes(read(start, size))) != size:
                raise explained(short)
            digest.update(data)

        for start in range(0, self.transfer.resumed_at, BLOCK):
            yield partial(step, start)
            yield from self._until(lambda: True)

    # Timers

    def next_deadline(self) -> float | None:
        """When `handle_timer` is next needed."""
        return earliest(self._alarm, self._beat_at(), self._stall_at())

    def handle_timer(self, now: float) -> None:
        """Act on the deadlines that have passed."""
        self._now = now
        if self._alarm is not None and now >= self._alarm:
            self._alarm = None
        if (beat := self._beat_at()) is not None and now >= beat:
            self._beat_due, self._spoke_at = True, now
        if (stall := self._stall_at()) is not None and now >= stall:
            limit = "offer_timeout" if self.transfer.state is OFFERED else "stall_timeout"
            self._fail(TransferError("timeout", str(self._limits.exceeded(limit))))

    def _beat_at(self) -> float | None:
        """While we are the slow side, the peer must hear that it is no stall."""
        if (self._working or self._shared.held) and self.transfer.state in (FLOWING, COMPLETED):
            return self._spoke_at + self._limits.stall_timeout / 20
        return None

    def _stall_at(self) -> float | None:
        if (
            self._working
            or self._shared.held
            or self.transfer.state not in (OFFERED, FLOWING, COMPLETED)
        ):
            return None
        limits = self._limits
        return self.active_at + (
            limits.offer_timeout if self.transfer.state is OFFERED else limits.stall_timeout
        )
