"""What a session reports about its files. Each transfer ends in one FileDone or one FileFailed."""

from typing import TypeAlias

import attrs

from jac_proto.errors import TransferError
from jac_proto.model import StoredFile
from jac_proto.transfer.transfer import Transfer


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
