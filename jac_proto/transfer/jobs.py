"""Blocking file work, which the core hands to its caller to run on any thread."""

import errno
from collections.abc import Callable, Generator
from typing import Any, Protocol, TypeAlias

from jac_proto.errors import TransferError
from jac_proto.transfer.storage import Data
from jac_proto.transfer.transfer import Transfer

Routine: TypeAlias = Generator[Callable[[], Any] | None, Any, None]
"""A generator that yields a function to have it run as a job, or yields None to wait."""

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


class Hash(Protocol):
    """A running SHA-256, such as `hashlib.sha256()`. A binding's may work on another thread."""

    def update(self, data: Data, /) -> None:
        """Add `data`, whose bytes will not change later."""

    def hexdigest(self) -> str:
        """Return the digest of all the bytes so far, in lower-case hex. More may be added after."""


class Job:
    """One step of reading, writing or hashing a file, which may block.

    Take a job from a machine's `next_job`, call `run` on any thread, and give the job back to
    `finish_job`. A job touches none of the machine's state, so it needs no lock while it runs.

    Args:
        owner: The transfer that the work is for.
        function: The work.
    """

    def __init__(self, owner: Transfer, function: Callable[[], Any]) -> None:
        self.owner = owner
        """The transfer that the work is for."""
        self.ran = False
        """True once `run` has returned."""
        self.value: Any = None
        """What the work returned."""
        self.error: TransferError | None = None
        """Why the work failed, if it did."""
        self._function = function

    def run(self) -> None:
        """Do the work. An exception is kept in `error`, and fails only the job's own transfer."""
        try:
            self.value = self._function()
        except Exception as error:
            self.error = as_transfer_error(error)
        self.ran = True


def as_transfer_error(error: Exception) -> TransferError:
    """Return the TransferError that stands for a failure of the disk or of a user's code."""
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
