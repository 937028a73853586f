"""The receiving side of one file."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from jac_proto.errors import TransferError
from jac_proto.model import StoredFile
from jac_proto.transfer.jobs import Routine
from jac_proto.transfer.side import BLOCK, Side, TransferContext
from jac_proto.transfer.storage import Data, Inbox, Offer, Sink, require
from jac_proto.transfer.transfer import (
    COMPLETED,
    FLOWING,
    OFFERED,
    FileProgress,
    FileStarted,
    Transfer,
    TransferState,
    explained,
)
from jac_proto.transfer.window import PolicyFault, Window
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

_TINY = 1024
_FEW = 16
_QUIET = 2.0
_MOST_TIMED = 1024
_LONGEST_LABEL = 255
_REJECTIONS = ("too_large", "no_space", "refused", "busy", "io_error")


class Incoming(Side):
    """Receives one file. `share` gives its part of the session's window."""

    def __init__(
        self,
        shared: TransferContext,
        transfer: Transfer,
        message: FileOffer,
        inbox: Inbox,
        share: Callable[[Transfer, float, float], int],
        now: float,
    ) -> None:
        super().__init__(shared, transfer, now)
        self._id = message.transfer_id
        self._inbox = inbox
        self._share = share
        self._move("file.offer")
        mime = message.mime if len(message.mime or "") <= _LONGEST_LABEL else None
        token = message.meta.resume.token if message.meta else None
        self._offer = Offer(
            transfer.name, transfer.size, mime, message.sha256, token, transfer.user
        )
        self._pieces: deque[Data] = deque()
        self._digest = shared.new_hash()
        self._received = self._hashed = self._saved = 0
        self._granting = False
        self._publishing = False
        self._grants: deque[tuple[int, float]] = deque()  # where new credit began, and when
        self._fed_at = now
        self._claimed = ""

    def decline(self, error: TransferError) -> None:
        """End by our own choice, unless the outcome is already settled."""
        if not self.transfer.error:
            self._fail(error)
            self.transfer.declined = self.transfer.error is error

    def _live(self) -> Routine:
        transfer = self.transfer
        try:
            yield from self._begin()
            sink: Sink = yield self._open
        except TransferError as error:
            return self.decline(error) if error.reason == "refused" else self._fail(error)
        transfer.resumed_at = transfer.offset = transfer.granted = self._received = sink.offset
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
            yield partial(self._close, sink, transfer.error)
        if file:
            transfer.file = file
            self._move("file.complete")
            self._shared.send(FileComplete(self._id, self._claimed, file.name))

    def _accept(self, sink: Sink) -> Routine:
        transfer = self.transfer
        yield from self._until(lambda: True)
        self._granting = not transfer.resumed_at
        credit = self._renew(self._now)
        yield from self._until(lambda: True)
        self._move("file.accept")
        meta = FileMeta(Resume(sink.token, sink.sha256 if sink.offset else None))
        self._shared.send(
            FileAccept(
                self._id, credit, transfer.offset, self._max_chunk, meta if sink.token else None
            )
        )
        self._shared.emit(FileStarted(transfer, transfer.offset))
        if transfer.resumed_at:
            yield from self._rehash(self._digest, sink.read, "bad_partial")
            if (yield self._digest.hexdigest) != sink.sha256:
                raise explained("bad_partial")
            self._granting = self._beat_due = True

    def _collect(self, sink: Sink) -> Routine:
        transfer = self.transfer

        def checkpoint_due() -> bool:
            return self._alarm is None and self._saved < transfer.offset

        while True:
            yield from self._until(
                lambda: self._pieces or transfer.state is COMPLETED or checkpoint_due()
            )
            if checkpoint_due():
                yield partial(self._checkpoint, sink)
            elif self._pieces:
                batch, size = [], 0
                while self._pieces and size < BLOCK:
                    batch.append(self._pieces.popleft())
                    size += len(batch[-1])
                yield partial(self._write, sink, batch)
                if self._saved == transfer.offset:
                    self._alarm = self._now + self._limits.checkpoint_interval
                transfer.offset += size
                self._beat_due = True
                with self._policy() as window:
                    window.on_written(size, self._now)
                self._shared.emit(FileProgress(transfer, transfer.offset))
            else:
                return

    # Jobs

    def _open(self) -> Sink:
        sink = self._inbox(self._offer)
        require(sink, Sink, "the result of an inbox")
        try:
            require(sink.offset, int, "Sink.offset")
            require(sink.token, str | None, "Sink.token")
            require(sink.sha256, str | None, "Sink.sha256")
            if not 0 <= sink.offset <= self._offer.size:
                raise ValueError(f"Sink.offset is {sink.offset}, which lies outside the file")
        except (TypeError, ValueError):
            sink.close(False)
            raise
        return sink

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
        file = sink.publish(sha256)
        require(file, StoredFile, "the result of Sink.publish")
        require(file.name, str, "StoredFile.name")
        return file

    def _close(self, sink: Sink, error: TransferError | None) -> None:
        self._digest.hexdigest()  # Ends any hashing in the background.
        # A sender that has sent nothing may never have seen the token, and loses nothing with it.
        known = self._received or self._claimed or sink.token == self._offer.token
        keep = error is None or bool(known and error.reason not in DISCARDING_REASONS)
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
            case FileComplete() if (
                self.transfer.state is FLOWING and self._received == self.transfer.size
            ):
                self._move("file.complete")
                self._claimed = message.sha256.lower()
            case _:
                return False
        return True

    def _on_data(self, offset: int, data: Data, now: float) -> None:
        end = offset + len(data)
        if not self._move("file.data"):
            self.violate(f"data while {self.transfer.state.value}")
        elif offset != self._received:
            self.violate(f"offset {offset} where {self._received} was due")
        elif end > self.transfer.granted or end > self.transfer.size or len(data) > self._max_chunk:
            self.violate("more than its credit, the file's size or max_chunk")
        elif data:
            self._received, self._fed_at = end, now
            self._keep(data)
            # The sender could not send this before it had the credit for the last byte.
            while len(self._grants) > 1 and self._grants[1][0] < end:
                self._grants.popleft()
            with self._policy() as window:
                window.on_round_trip(now - self._grants[0][1], now)

    def _keep(self, data: Data) -> None:
        # An object for each tiny chunk would take a hundred times the window.
        if len(data) >= _TINY:
            self._pieces.append(data)
        elif self._pieces and isinstance(last := self._pieces[-1], bytearray):
            last += data
        else:
            self._pieces.append(bytearray(data))

    def take_ack(self) -> FileAck | None:
        """The ack that is due. Made only now, so that a peer who reads slowly gets just one."""
        if not self._beat_due or self.transfer.state is OFFERED:
            return None
        self._beat_due = False
        credit = self._renew(self._now)
        return None if self.transfer.error else FileAck(self._id, self.transfer.offset, credit)

    def _renew(self, now: float) -> int:
        """The credit to announce. It follows bytes written, and `offset + credit` never falls."""
        transfer, allowed = self.transfer, 0
        self._spoke_at = now
        if self._granting:
            with self._policy() as window:
                allowed = transfer.offset + self._share(transfer, window.size, now)
        if allowed > transfer.granted:
            if len(self._grants) < _MOST_TIMED:
                self._grants.append((transfer.granted, now))
            transfer.granted = allowed
        return transfer.granted - transfer.offset

    @contextlib.contextmanager
    def _policy(self) -> Iterator[Window]:
        """The window policy may be a user's, whose fault ends only this transfer."""
        try:
            yield self._shared.window
        except Exception as error:
            fault = PolicyFault("io_error", f"the window policy raised {error!r}")
            fault.__cause__ = error
            self._fail(fault)

    def wants_credit(self, now: float) -> bool:
        """One that is whole, or has gone quiet, leaves its part of the window to the others."""
        return self._received < self.transfer.size and now - self._fed_at < _QUIET

    def _fail(self, error: TransferError, tell: bool = True) -> None:
        if not self._publishing:
            self._pieces.clear()  # Now, since a slow disk may hold up the routine for long.
            super()._fail(error, tell)

    def _tell(self, transfer_id: int, state: TransferState, reason: str) -> None:
        if state is OFFERED:
            self._shared.send(
                FileReject(transfer_id, reason if reason in _REJECTIONS else "refused")
            )
        else:
            self._shared.send(FileCancel(transfer_id, reason))
