"""The receiving side of one file."""

from __future__ import annotations

import contextlib
from collections import deque
from functools import partial
from typing import TYPE_CHECKING

from jac_proto.errors import TransferError
from jac_proto.model import StoredFile
from jac_proto.transfer.events import FileProgress, FileStarted
from jac_proto.transfer.jobs import Routine
from jac_proto.transfer.names import safe_name
from jac_proto.transfer.storage import Data, Offer, Sink
from jac_proto.transfer.transfer import (
    BLOCK,
    COMPLETED,
    FLOWING,
    OFFERED,
    Transfer,
    TransferState,
    explained,
)
from jac_proto.wire.codes import DISCARDING_REASONS
from jac_proto.wire.messages import (
    FileAccept,
    FileAck,
    FileCancel,
    FileComplete,
    FileData,
    FileMessage,
    FileMeta,
    FileOffer,
    FileReject,
    Resume,
)

if TYPE_CHECKING:
    from jac_proto.transfer.transfers import Transfers

_TINY = 1024
_FEW = 16
_QUIET = 2.0
_LONGEST_LABEL = 255
_REJECTIONS = ("too_large", "no_space", "refused", "busy")


class Incoming(Transfer):
    """A file that we receive."""

    sending = False
    transfer_id: int

    def __init__(self, owner: Transfers, message: FileOffer, now: float) -> None:
        super().__init__(owner, safe_name(message.name), now)
        self.transfer_id = message.transfer_id
        self.size = message.size
        self._move("file.offer")
        mime = message.mime if len(message.mime or "") <= _LONGEST_LABEL else None
        token = message.meta.resume.token if message.meta else None
        self._offer = Offer(self.name, self.size, mime, message.sha256, token, owner.user)
        self._pieces: deque[Data] = deque()
        self._digest = owner.new_hash()
        self._received = self._allowed = self._hashed = self._saved = 0
        self._granting = False
        self._publishing = False
        self._probe: tuple[int, float] | None = None
        self._fed_at = now
        self._claimed = ""

    def _live(self) -> Routine:
        try:
            yield from self._until(lambda: True)
            sink: Sink = yield partial(self._owner.open_sink, self._offer)
        except TransferError as error:
            return self._fail(error)
        self.resumed_at = self.offset = self._received = self._allowed = sink.offset
        self._hashed = self._saved = sink.offset
        file = None
        try:
            yield from self._accept(sink)
            yield from self._collect(sink)
            # From here a file may appear at any moment, so nothing else may end the transfer.
            self._publishing = True
            file = yield partial(self._publish, sink)
        except TransferError as error:
            self._publishing = False
            self._fail(error)
        with contextlib.suppress(TransferError):  # The outcome stands, whatever this does.
            yield partial(self._close, sink, self.error)
        if file:
            self.file = file
            self._move("file.complete")
            self._owner.send(FileComplete(self.transfer_id, self._claimed, file.name))

    def _accept(self, sink: Sink) -> Routine:
        yield from self._until(lambda: True)
        self._move("file.accept")
        self._granting = not self.resumed_at
        meta = FileMeta(Resume(sink.token, sink.sha256 if sink.offset else None))
        self._owner.send(
            FileAccept(
                self.transfer_id,
                self._renew(self._now),
                self.offset,
                self._owner.max_chunk,
                meta if sink.token else None,
            )
        )
        self._owner.emit(FileStarted(self, self.offset))
        if self.resumed_at:
            yield from self._rehash(self._digest, sink.read, "bad_partial")
            if (yield self._digest.hexdigest) != sink.sha256:
                raise explained("bad_partial")
            self._granting = self._beat_due = True

    def _collect(self, sink: Sink) -> Routine:
        def checkpoint_due() -> bool:
            return self._alarm is None and self._saved < self.offset

        while True:
            yield from self._until(
                lambda: self._pieces or self.state is COMPLETED or checkpoint_due()
            )
            if checkpoint_due():
                yield partial(self._checkpoint, sink)
            elif self._pieces:
                batch, size = [], 0
                while self._pieces and size < BLOCK:
                    batch.append(self._pieces.popleft())
                    size += len(batch[-1])
                yield partial(self._write, sink, batch)
                if self._saved == self.offset:
                    self._alarm = self._now + self._limits.checkpoint_interval
                self.offset += size
                self._beat_due = True
                self._owner.window.on_written(size, self._now)
                self._owner.emit(FileProgress(self, self.offset))
            else:
                return

    # Jobs

    def _write(self, sink: Sink, batch: list[Data]) -> None:
        # A copy costs less than a write and a hand-over to the hash for each of many pieces.
        for piece in [b"".join(batch)] if len(batch) > _FEW else batch:
            sink.write(piece)
            self._digest.update(piece)
            self._hashed += len(piece)

    def _checkpoint(self, sink: Sink) -> None:
        sink.checkpoint(self._hashed, self._digest.hexdigest())
        self._saved = self._hashed

    def _publish(self, sink: Sink) -> StoredFile:
        sha256 = self._digest.hexdigest()
        if sha256 != self._claimed or sha256 != (self._offer.sha256 or sha256).lower():
            raise explained("checksum_mismatch")
        return sink.publish(sha256)

    def _close(self, sink: Sink, error: TransferError | None) -> None:
        self._digest.hexdigest()  # Ends any hashing in the background.
        keep = error is None or error.reason not in DISCARDING_REASONS
        try:
            if error and keep and self._saved < self._hashed:
                self._checkpoint(sink)
        finally:
            sink.close(keep)

    # The wire

    def _on_message(self, message: FileMessage, now: float) -> bool:
        match message:
            case FileData():
                self._on_data(message.offset, message.data, now)
            case FileComplete() if self.state is FLOWING and self._received == self.size:
                self._move("file.complete")
                self._claimed = message.sha256.lower()
            case _:
                return False
        return True

    def _on_data(self, offset: int, data: Data, now: float) -> None:
        self._now = self._active_at = now
        end = offset + len(data)
        if not self._move("file.data"):
            self._violate(f"data while {self.state.value}")
        elif offset != self._received:
            self._violate(f"offset {offset} where {self._received} was due")
        elif end > self._allowed or end > self.size or len(data) > self._owner.max_chunk:
            self._violate("more than its credit, the file's size or max_chunk")
        elif data:
            self._received, self._fed_at = end, now
            self._keep(data)
            if self._probe and end > self._probe[0]:
                self._owner.window.on_round_trip(now - self._probe[1], now)
                self._probe = None

    def _keep(self, data: Data) -> None:
        # An object for each tiny chunk would take a hundred times the window.
        if len(data) >= _TINY:
            self._pieces.append(data)
        elif self._pieces and isinstance(last := self._pieces[-1], bytearray):
            last += data
        else:
            self._pieces.append(bytearray(data))

    def _take_ack(self) -> FileAck | None:
        """The ack that is due. Made only now, so that a peer who reads slowly gets just one."""
        if not self._beat_due or self.state is OFFERED:
            return None
        self._beat_due = False
        return FileAck(self.transfer_id, self.offset, self._renew(self._now))

    def _renew(self, now: float) -> int:
        """The credit to announce. It follows bytes written, and `offset + credit` never falls."""
        self._spoke_at = now
        allowed = self.offset + self._owner.share(self, now) if self._granting else 0
        if allowed > self._allowed:
            self._probe = self._probe or (self._allowed, now)
            self._allowed = allowed
        return self._allowed - self.offset

    def _wants_credit(self, now: float) -> bool:
        """One that is whole, or has gone quiet, leaves its part of the window to the others."""
        return self._received < self.size and now - self._fed_at < _QUIET

    def _fail(self, error: TransferError, tell: bool = True) -> None:
        if not self._publishing:
            self._pieces.clear()  # Now, since a slow disk may hold up the routine for long.
            super()._fail(error, tell)

    def _tell(self, transfer_id: int, state: TransferState, reason: str) -> None:
        if state is OFFERED:
            self._owner.send(
                FileReject(transfer_id, reason if reason in _REJECTIONS else "refused")
            )
        else:
            self._owner.send(FileCancel(transfer_id, reason))
