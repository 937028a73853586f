"""Blocking file work, handed to the caller to run on any thread."""

import errno
from collections.abc import Callable, Generator
from typing import Any, Protocol, TypeAlias

from jac_proto.errors import TransferError
from jac_proto.transfer.storage import Data
from jac_proto.transfer.transfer import Transfer

Routine: TypeAlias = Generator[Callable[[], Any] | None, Any, None]
"""A transfer's life, in order. It yields a function to have it run as a job, or None to wait."""

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


class Hash(Protocol):
    """A running SHA-256. `hashlib.sha256()` is one; a binding's may work on another thread."""

    def update(self, data: Data, /) -> None:
        """Add bytes that will not change later."""

    def hexdigest(self) -> str:
        """The digest of all bytes so far."""


class Job:
    """One step of reading, writing or hashing. It touches no session state, so it needs no lock."""

    def __init__(self, owner: Transfer, function: Callable[[], Any]) -> None:
        self.owner = owner
        self.ran = False
        self.value: Any = None
        self.error: TransferError | None = None
        self._function = function

    def run(self) -> None:
        """Do the work. A failure is kept, and ends that transfer alone."""
        try:
            self.value = self._function()
        except Exception as error:
            self.error = as_transfer_error(error)
        self.ran = True


def as_transfer_error(error: Exception) -> TransferError:
    """What a failure of the disk, or of a user's code, means for a transfer."""
    if isinstance(error, TransferError):
        error.reason = str(error.reason)
        return error
    reason, detail = "io_error", f"{type(error).__name__}: {error}"
    if isinstance(error, OSError):
        reason = "no_space" if error.errno in _DISK_FULL else reason
        detail = (
            f"{error.filename}: {error.strerror}"
            if error.filename
            else error.strerror or str(error)
        )
    failure = TransferError(reason, detail)
    failure.__cause__ = error
    return failure
