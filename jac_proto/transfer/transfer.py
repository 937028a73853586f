"""A transfer as its user sees it: its states, its events and the reasons why it may fail.

A transfer reports `FileStarted` when it is accepted and `FileProgress` as it moves, and it ends in
exactly one `FileDone` or `FileFailed`.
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
    "detached": "the connection was lost, and the sender has yet to come back",
    "checksum_mismatch": "the SHA-256 does not match",
    "source_changed": "the file changed while it was sent",
    "bad_partial": "the partial file is damaged",
    "timeout": "the transfer stalled",
}


class TransferState(Enum):
    """Where a transfer stands on the wire."""

    QUEUED = "queued"
    """The file is waiting to be offered, or to be offered again."""
    OFFERED = "offered"
    """The offer has not been answered yet."""
    FLOWING = "flowing"
    """The offer has been accepted, and data may be sent."""
    COMPLETED = "completed"
    """The sender has sent every byte and the digest, and waits for confirmation."""
    CONFIRMED = "confirmed"
    """The receiver has verified and stored the file."""
    FAILED = "failed"
    """The attempt has failed. Until the transfer has `ended`, a sender may still try again."""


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
    """One file that is being sent or received. Its session keeps it up to date.

    Once it has `ended`, it has either a `file` or an `error`.
    """

    name: str
    """The name under which the file was offered. On the receiver it has been made safe."""
    sending: bool
    """True if this side sends the file, and False if it receives it."""
    user: str | None = None
    """On a server, whose transfer this is."""
    size: int = 0
    """The file's size in bytes. On the sender it is 0 until the file has been opened."""
    transfer_id: int | None = None
    """The transfer's id on the wire. Each new offer of a file has a new id."""
    resumed_at: int = 0
    """The offset at which this attempt began, which is 0 unless it resumed."""
    offset: int = 0
    """How many bytes the receiver has written."""
    granted: int = 0
    """The offset up to which the receiver lets the sender go."""
    state: TransferState = QUEUED
    """Where the transfer stands on the wire."""
    ended: bool = False
    """True once the outcome is final and the file has been closed."""
    file: StoredFile | None = None
    """The verified file, if the transfer has succeeded."""
    error: TransferError | None = None
    """Why the transfer failed, if it did."""
    declined: bool = False
    """True if this side chose not to take an incoming file, by refusing or cancelling it."""

    @property
    def credit(self) -> int:
        """How many bytes beyond `offset` may be on the way."""
        return max(0, self.granted - self.offset) if self.state in (FLOWING, COMPLETED) else 0

    def __repr__(self) -> str:
        return f"<Transfer {self.name!r} {self.offset}/{self.size} {self.state.value}>"


@attrs.frozen
class FileStarted:
    """An offer has been accepted."""

    transfer: Transfer
    """The transfer that has started."""
    offset: int
    """Where the transfer begins. A value above 0 means that it resumes there."""


@attrs.frozen
class FileProgress:
    """The receiver has written more of a file."""

    transfer: Transfer
    """The transfer that has moved."""
    offset: int
    """How many bytes the receiver has written in all."""


@attrs.frozen
class FileDone:
    """A file has been verified and stored. This is the last event of its transfer."""

    transfer: Transfer
    """The transfer that has ended."""
    file: StoredFile
    """The stored file. On both sides it has the name that the receiver chose."""


@attrs.frozen
class FileFailed:
    """A transfer has ended without a file. This is its last event, and the session goes on."""

    transfer: Transfer
    """The transfer that has ended."""
    error: TransferError
    """Why the transfer failed."""


FileEvent: TypeAlias = FileStarted | FileProgress | FileDone | FileFailed
"""Any event about a transfer."""


def explained(reason: str) -> TransferError:
    """Return the error for a `reason` that came without any detail, with its usual explanation."""
    return TransferError(reason[:100], _EXPLANATIONS.get(reason, "the peer ended the transfer"))
