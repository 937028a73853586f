"""What a session reports about its files. Each transfer ends in one FileDone or one FileFailed.

A transfer as its user sees it, the states that it passes through, and why it may fail.
"""

from enum import Enum
from typing import TypeAlias

import attrs

from jac_proto._support.machine import Table
from jac_proto.errors import TransferError
from jac_proto.model import StoredFile

_EXPLANATIONS = {
    "too_many": "too many transfers at once",
    "too_large": "the file is too large for the receiver",
    "no_space": "the receiver has no room for the file",
    "refused": "the receiver does not take this file, or has no folder for files",
    "busy": "another process holds the partial file",
    "io_error": "the peer could not read or write the file",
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


@attrs.define(eq=False, repr=False)
class Transfer:
    """One file on its way. Its session keeps it up to date. When `ended`, it has either a `file`
    or an `error`.
    """

    name: str
    sending: bool
    user: str | None = None
    """On a server, whose transfer this is."""
    size: int = 0
    transfer_id: int | None = None
    """Each new offer of a file has a new id."""
    resumed_at: int = 0
    offset: int = 0
    """How many bytes the receiver has written."""
    granted: int = 0
    """The offset up to which the receiver lets the sender go."""
    state: TransferState = QUEUED
    ended: bool = False
    file: StoredFile | None = None
    error: TransferError | None = None
    declined: bool = False
    """Whether we chose not to take this incoming file, by refusing or cancelling it."""

    @property
    def credit(self) -> int:
        """How many bytes beyond `offset` may be on the way."""
        return max(0, self.granted - self.offset) if self.state in (FLOWING, COMPLETED) else 0

    def __repr__(self) -> str:
        return f"<Transfer {self.name!r} {self.offset}/{self.size} {self.state.value}>"


@attrs.frozen
class FileStarted:
    """An offer was accepted. An `offset` above 0 means that it resumes there."""

    transfer: Transfer
    offset: int


@attrs.frozen
class FileProgress:
    """The receiver has written `offset` bytes."""

    transfer: Transfer
    offset: int


@attrs.frozen
class FileDone:
    """The file is verified and stored. A sender's `file` has the name that the receiver chose."""

    transfer: Transfer
    file: StoredFile


@attrs.frozen
class FileFailed:
    """The transfer has ended without a file. The session goes on."""

    transfer: Transfer
    error: TransferError


FileEvent: TypeAlias = FileStarted | FileProgress | FileDone | FileFailed
