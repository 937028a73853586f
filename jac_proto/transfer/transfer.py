"""What the sender and the receiver of a file have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import TYPE_CHECKING

from jac_proto.errors import TransferError
from jac_proto.limits import MIB
from jac_proto.machine import Table
from jac_proto.model import StoredFile
from jac_proto.pacing import earliest
from jac_proto.transfer.events import FileDone, FileFailed
from jac_proto.transfer.jobs import Hash, Job, Routine
from jac_proto.transfer.storage import Data
from jac_proto.wire.messages import FileCancel, FileMessage

if TYPE_CHECKING:
    from jac_proto.transfer.transfers import Transfers

BLOCK = 1 * MIB
"""File bytes in one job: enough to pay for a thread hop, few enough to stay in the cache."""

_EXPLANATIONS = {
    "too_many": "too many transfers at once",
    "too_large": "the file is too large for the receiver",
    "no_space": "the receiver has no room for the file",
    "refused": "the receiver does not take this file, or has no folder for files",
    "busy": "another process holds the partial file",
    "cancelled": "the transfer was cancelled",
    "interrupted": "the transfer was interrupted",
    "checksum_mismatch": "the SHA-256 does not match",
    "source_changed": "the file changed while it was sent",
    "bad_partial": "the partial file is damaged",
    "timeout": "the transfer stalled",
}


def explained(reason: str) -> TransferError:
    """The error for a reason that comes with no detail."""
    return TransferError(reason[:100], _EXPLANATIONS.get(reason, "the peer ended the transfer"))


class TransferState(Enum):
    """Where a transfer stands on the wire."""

    QUEUED = "queued"
    OFFERED = "offered"
    FLOWING = "flowing"
    COMPLETED = "completed"
    CONFIRMED = "confirmed"
    FAILED = "failed"


QUEUED, OFFERED, FLOWING, COMPLETED, CONFIRMED, FAILED = TransferState

TRANSFER = Table(
    "transfer",
    {
        (QUEUED, "file.offer"): OFFERED,
        (QUEUED, "failure"): FAILED,
        (OFFERED, "file.accept"): FLOWING,
        (OFFERED, "file.reject"): FAILED,
        (OFFERED, "failure"): FAILED,
        (FLOWING, "file.data"): FLOWING,
        (FLOWING, "file.ack"): FLOWING,
        (FLOWING, "file.complete"): COMPLETED,
        (FLOWING, "failure"): FAILED,
        (COMPLETED, "file.ack"): COMPLETED,
        (COMPLETED, "file.complete"): CONFIRMED,
        (COMPLETED, "failure"): FAILED,
        (FAILED, "retry"): QUEUED,
    },
)


class Transfer(ABC):
    """One file on its way. When `ended`, it has either a `file` or an `error`.

    Messages change its state at once. Its routine follows, one job at a time.
    """

    sending: bool

    def __init__(self, owner: Transfers, name: str, now: float) -> None:
        self.name = name
        self.size = 0
        self.transfer_id: int | None = None
        self.resumed_at = 0
        self.offset = 0
        """How many bytes the receiver has written."""
        self.state = QUEUED
        self.ended = False
        self.file: StoredFile | None = None
        self.error: TransferError | None = None
        self._offer_stands = False  # Offered, and not as a resume that may yet start again.
        self._owner = owner
        self._limits = owner.limits
        self._now = self._active_at = self._spoke_at = now
        self._alarm: float | None = None
        self._beat_due = False
        self._job: Job | None = None
        self._working = False
        self._routine = self._live()

    @property
    def user(self) -> str | None:
        """On a server, whose transfer this is."""
        return self._owner.user

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} {self.offset}/{self.size} {self.state.value}>"

    @abstractmethod
    def _live(self) -> Routine:
        """All of the transfer's file work, with its clean-up."""

    @abstractmethod
    def _on_message(self, message: FileMessage, now: float) -> bool:
        """Act on a message from the peer. False if it is not allowed now."""

    def _receive(self, message: FileMessage, now: float) -> None:
        self._now = self._active_at = now
        if isinstance(message, FileCancel):
            self._fail(explained(message.reason), tell=False)
        elif not self._on_message(message, now):
            self._violate(f"{type(message).__name__} while {self.state.value}")

    def _move(self, trigger: str) -> bool:
        if (state := TRANSFER.after(self.state, trigger)) is None:
            return False
        self.state = state
        if state in (CONFIRMED, FAILED):
            self._owner.release(self)
        return True

    def _stop(self, error: TransferError) -> None:
        """End for good: the user has asked, or the session is over."""
        self._fail(error)

    def _fail(self, error: TransferError, tell: bool = True) -> None:
        before = self.state
        if self._move("failure"):
            self.error = error
            if tell and self.transfer_id is not None and before is not QUEUED:
                self._tell(self.transfer_id, before, error.reason)

    @abstractmethod
    def _tell(self, transfer_id: int, state: TransferState, reason: str) -> None:
        """Let the peer know that we have given up in `state`."""

    def _violate(self, what: str) -> None:
        self._fail(TransferError("flow_violation", f"the peer sent {what}"))

    # The routine

    def _next_job(self, now: float) -> Job | None:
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
            self._end()
            return None
        if function:
            self._job, self._working = Job(self, function), True
        return self._job

    def _finish_job(self, now: float) -> None:
        self._handle_timer(now)
        self._working = False
        self._active_at = now

    def _end(self) -> None:
        self.ended = True
        if self.file:
            self._owner.retire(FileDone(self, self.file))
        else:
            assert self.error
            self._owner.retire(FileFailed(self, self.error))

    def _until(self, ready: Callable[[], object]) -> Routine:
        """Wait until `ready()`. Raises as soon as the transfer has failed."""
        while not (self.error or ready()):
            yield None
        if self.error:
            raise self.error

    def _rehash(self, digest: Hash, read: Callable[[int, int], Data], short: str) -> Routine:
        """Hash the bytes before `resumed_at`, in steps that a failure can come between."""

        def step(start: int) -> None:
            size = min(BLOCK, self.resumed_at - start)
            if len(data := read(start, size)) != size:
                raise explained(short)
            digest.update(data)

        for start in range(0, self.resumed_at, BLOCK):
            yield partial(step, start)
            yield from self._until(lambda: True)

    # Timers

    def _next_deadline(self) -> float | None:
        return earliest(self._alarm, self._beat_at(), self._stall_at())

    def _handle_timer(self, now: float) -> None:
        self._now = now
        if self._alarm is not None and now >= self._alarm:
            self._alarm = None
        if (beat := self._beat_at()) is not None and now >= beat:
            self._beat_due, self._spoke_at = True, now
        if (stall := self._stall_at()) is not None and now >= stall:
            limit = "offer_timeout" if self.state is OFFERED else "stall_timeout"
            self._fail(TransferError("timeout", str(self._limits.exceeded(limit))))

    def _beat_at(self) -> float | None:
        """While we are the slow side, the peer must hear that it is no stall."""
        if (self._working or self._owner.held) and self.state in (FLOWING, COMPLETED):
            return self._spoke_at + self._limits.stall_timeout / 20
        return None

    def _stall_at(self) -> float | None:
        if self._working or self._owner.held or self.state not in (OFFERED, FLOWING, COMPLETED):
            return None
        limits = self._limits
        return self._active_at + (
            limits.offer_timeout if self.state is OFFERED else limits.stall_timeout
        )
