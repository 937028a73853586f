"""A model's files in one turn. Each is accepted, or reported, before the turn ends."""

from collections.abc import Callable
from typing import TypeAlias

from jac_proto.errors import LocalProtocolError, TransferError
from jac_proto.model import SendFile
from jac_proto.session.channel import Channel
from jac_proto.session.files import Files
from jac_proto.transfer.memory import MemorySource
from jac_proto.transfer.storage import Source
from jac_proto.transfer.transfer import Transfer, explained
from jac_proto.wire.codes import CAP_FILES, Code
from jac_proto.wire.messages import ErrorMessage, UnsentFile

MakeSource: TypeAlias = Callable[[str, SendFile], Source]

_CLIENTS_REASONS = ("refused", "too_large", "no_space")


def memory_source(user: str, file: SendFile) -> Source:
    """The `MakeSource` of a server that has no disk."""
    if isinstance(file.source, Source):
        return file.source
    if isinstance(file.source, bytes) and file.name:
        return MemorySource(file.name, file.source)
    raise LocalProtocolError("this server sends only a Source, or bytes with a name")


class ModelFiles:
    """A client counts a file as a turn's only if its last offer comes within that turn."""

    def __init__(self, channel: Channel, files: Files, make_source: MakeSource) -> None:
        self._channel = channel
        self._files = files
        self._make_source = make_source
        self._waiting: dict[Transfer, None] = {}

    def add(self, file: SendFile, now: float) -> None:
        """Queue a file."""
        source = self._make_source(self._files.transfers.user or "", file)
        self._channel.note("file", now, source.name, source.mime, True)
        if self._files.wanted:
            self._waiting[self._files.add(source, now)] = None
        else:
            why = TransferError("refused", f"the client does not list {CAP_FILES}")
            self._report(source.name, None, why)

    def settled(self) -> bool:
        """Whether no file needs another offer."""
        transfers, waiting = self._files.transfers, self._waiting
        while waiting and transfers.offer_stands(last := next(reversed(waiting))):
            transfers.no_retry(last)
            del waiting[last]
        return not waiting

    def on_failed(self, transfer: Transfer, error: TransferError) -> None:
        """Tell the client of a file that it may know nothing about."""
        rejected = transfer.transfer_id is not None and error.reason in _CLIENTS_REASONS
        if transfer in self._waiting and not rejected:
            self._report(transfer.name, transfer.transfer_id, error)

    def stop(self) -> None:
        """The turn ends early, so a file that the client has not accepted stays behind."""
        transfers, waiting, self._waiting = self._files.transfers, self._waiting, {}
        for transfer in waiting:
            if transfers.offer_stands(transfer):
                transfers.no_retry(transfer)
            else:
                transfers.stop(transfer, "interrupted")
                self._report(transfer.name, transfer.transfer_id, explained("interrupted"))

    def _report(self, name: str, transfer_id: int | None, error: TransferError) -> None:
        why = error.detail if error.reason == "refused" else error.reason  # A path is ours alone.
        text = f"the file {name[:200]!r} could not be offered: {why}"
        file = UnsentFile(name[:1000], error.reason, transfer_id)
        self._channel.send(ErrorMessage(Code.NOT_POSSIBLE.value, text, "message", file=file))
