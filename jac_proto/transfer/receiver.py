"""The receiving side of one file. `Incoming._run` follows the protocol from offer to end.

Credit is granted only for bytes that have been written, so a slow disk slows the sender and the
bytes in memory never exceed the window. A file is published only if its digest matches the
sender's, and is confirmed only after it has been published.
"""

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

_TINY_CHUNK = 1024  # Chunks shorter than this are joined as they arrive.
_JOIN_ABOVE = 16  # More pieces than this in one job are joined and written at once.
_QUIET_TIME = 2.0  # After this many seconds without data, a file gives up its share of the window.
_MAX_TIMED_GRANTS = 1024
_MAX_MIME_LENGTH = 255
_REJECTIONS = ("too_large", "no_space", "refused", "busy", "io_error")


class Incoming(Side):
    """Receives one file. `share(transfer, window, now)` gives its part of the session's window."""

    def __init__(
        self,
        context: TransferContext,
        transfer: Transfer,
        message: FileOffer,
        inbox: Inbox,
        share: Callable[[Transfer, float, float], int],
        earlier: list[Transfer],
        now: float,
    ) -> None:
        super().__init__(context, transfer, earlier, now)
        self._id = message.transfer_id
        self._inbox = inbox
        self._share = share
        self._move("file.offer")
        mime = message.mime if len(message.mime or "") <= _MAX_MIME_LENGTH else None
        token = message.meta.resume.token if message.meta else None
        self._offer = Offer(
            transfer.name, transfer.size, mime, message.sha256, token, transfer.user
        )
        self._pieces: deque[Data] = deque()
        self._digest = context.new_hash()
        # These count the bytes that have arrived, that have been written and hashed, and that the
        # last checkpoint covers.
        self._received = self._hashed = self._saved = 0
        self._granting = False
        self._publishing = False
        # Each grant of credit is kept as the offset at which it begins and the time when it was
        # made, to measure the round trip.
        self._grants: deque[tuple[int, float]] = deque()
        self._data_at = now
        self._sender_sha256 = ""
        self._has_digest = self._resumed = self._session_lost = False

    def checkpoint_now(self) -> None:
        """Have what is written made durable without waiting for `checkpoint_interval`."""
        self._wake_at = None

    def on_resume(self, now: float) -> int:
        """Carry on over a new connection, and return how many bytes have arrived."""
        self._resumed = True
        self._heartbeat_due = self.transfer.state is not OFFERED  # The last ack may be lost.
        # The time without a connection must not be taken for a round trip.
        self._grants = deque([(self._received, now)])
        return self._received

    def on_session_lost(self) -> None:
        """Fail, unless the file is being published. Only its sender could offer it again."""
        self._session_lost = True
        self._fail(TransferError("interrupted", "the server has lost the session"), tell=False)

    def decline(self, error: TransferError) -> None:
        """Fail by our own choice, unless the transfer has failed or is being published."""
        if not self.transfer.error:
            self._fail(error)
            self.transfer.declined = self.transfer.error is error

    def _run(self) -> Routine:
        transfer = self.transfer
        try:
            yield from self._wait_for_earlier()
            sink: Sink = yield self._open
        except TransferError as error:
            return self.decline(error) if error.reason == "refused" else self._fail(error)
        transfer.resumed_at = transfer.offset = transfer.granted = self._received = sink.offset
        self._hashed = self._saved = sink.offset
        file = None
        try:
            yield from self._accept(sink)
            yield from self._write_all(sink)
            # From here the file may appear under its final name at any moment, so a cancellation or
            # a timeout must no longer fail the transfer.
            self._publishing = True
            file = yield partial(self._publish, sink)
        except TransferError as error:
            self._publishing = False
            self._fail(error)
        with contextlib.suppress(TransferError):  # A failure to close does not change the outcome.
            yield partial(self._close, sink, transfer.error)
        if file:
            transfer.file = file
            self._move("file.complete")
            if not self._session_lost:
                self._context.send(FileComplete(self._id, self._sender_sha256, file.name))

    def _accept(self, sink: Sink) -> Routine:
        """Accept the offer, and check any bytes that an earlier attempt has left in the sink."""
        transfer = self.transfer
        self._raise_if_failed()
        self._granting = not transfer.resumed_at
        credit = self._renew_credit(self._now)
        self._raise_if_failed()  # The window policy may have raised.
        self._move("file.accept")
        meta = FileMeta(Resume(sink.token, sink.sha256 if sink.offset else None))
        self._context.send(
            FileAccept(
                self._id, credit, transfer.offset, self._max_chunk, meta if sink.token else None
            )
        )
        self._context.emit(FileStarted(transfer, transfer.offset))
        if transfer.resumed_at:
            # The kept bytes may have been damaged since, so no credit is granted until they have
            # been hashed again. That also brings our running digest up to the offset.
            yield from self._rehash(self._digest, sink.read, "bad_partial")
            if (yield self._digest.hexdigest) != sink.sha256:
                raise explained("bad_partial")
            self._granting = self._heartbeat_due = True

    def _write_all(self, sink: Sink) -> Routine:
        """Write what arrives, with checkpoints, until the sender has said that it is complete."""
        transfer = self.transfer

        def checkpoint_due() -> bool:
            return self._wake_at is None and self._saved < transfer.offset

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
                if self._saved == transfer.offset:  # This is the first write since a checkpoint.
                    self._wake_at = self._now + self._limits.checkpoint_interval
                transfer.offset += size
                self._heartbeat_due = True
                with self._policy() as window:
                    window.on_written(size, self._now)
                self._context.emit(FileProgress(transfer, transfer.offset))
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
        # One copy costs less than writing and hashing each of many small pieces.
        for piece in [b"".join(batch)] if len(batch) > _JOIN_ABOVE else batch:
            sink.write(piece)
            self._digest.update(piece)
            self._hashed += len(piece)

    def _checkpoint(self, sink: Sink) -> None:
        sink.checkpoint(self._hashed, self._digest.hexdigest())
        self._saved = self._hashed

    def _publish(self, sink: Sink) -> StoredFile:
        sha256 = self._digest.hexdigest()
        if sha256 != self._sender_sha256 or sha256 != (self._offer.sha256 or sha256).lower():
            raise explained("checksum_mismatch")
        file = sink.publish(sha256)
        require(file, StoredFile, "the result of Sink.publish")
        require(file.name, str, "StoredFile.name")
        return file

    def _close(self, sink: Sink, error: TransferError | None) -> None:
        """Close the sink, with a last checkpoint if the file failed in a way that can resume."""
        self._digest.hexdigest()  # This ends any hashing thread.
        # A sender that has sent nothing may never have seen the token, so nobody could resume the
        # empty partial file and it is not kept.
        known = self._received or self._sender_sha256 or sink.token == self._offer.token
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
            # After a resume, the digest may come ahead of the last data, which is sent again.
            case FileComplete() if self.transfer.state is FLOWING and (
                self._received == self.transfer.size or self._resumed
            ):
                self._sender_sha256, self._has_digest = message.sha256.lower(), True
            case _:
                return False
        if self._has_digest and self._received == self.transfer.size:
            self._move("file.complete")
        return True

    def _on_data(self, offset: int, data: Data, now: float) -> None:
        end = offset + len(data)
        if not self._move("file.data"):
            self._peer_broke_rule(f"data while {self.transfer.state.value}")
        elif offset != self._received:
            self._peer_broke_rule(f"offset {offset} where {self._received} was due")
        elif end > self.transfer.granted or end > self.transfer.size or len(data) > self._max_chunk:
            self._peer_broke_rule("more than its credit, the file's size or max_chunk")
        elif data:
            self._received, self._data_at = end, now
            self._buffer(data)
            # The sender needed credit for this chunk's last byte, so the round trip is timed from
            # the grant that covers that byte.
            while len(self._grants) > 1 and self._grants[1][0] < end:
                self._grants.popleft()
            with self._policy() as window:
                window.on_round_trip(now - self._grants[0][1], now)

    def _buffer(self, data: Data) -> None:
        # An object for each tiny chunk could take a hundred times the window in memory.
        if len(data) >= _TINY_CHUNK:
            self._pieces.append(data)
        elif self._pieces and isinstance(last := self._pieces[-1], bytearray):
            last += data
        else:
            self._pieces.append(bytearray(data))

    def take_ack(self) -> FileAck | None:
        """Return any ack that is due.

        An ack is made only when it can be sent, so acks do not pile up for a peer that reads
        slowly.
        """
        if not self._heartbeat_due or self.transfer.state is OFFERED:
            return None
        self._heartbeat_due = False
        credit = self._renew_credit(self._now)
        return None if self.transfer.error else FileAck(self._id, self.transfer.offset, credit)

    def _renew_credit(self, now: float) -> int:
        """Return the credit to announce. The limit `offset + credit` never falls."""
        transfer, allowed = self.transfer, 0
        self._sent_at = now
        if self._granting:
            with self._policy() as window:
                allowed = transfer.offset + self._share(transfer, window.size, now)
        if allowed > transfer.granted:
            if len(self._grants) < _MAX_TIMED_GRANTS:
                self._grants.append((transfer.granted, now))
            transfer.granted = allowed
        return transfer.granted - transfer.offset

    @contextlib.contextmanager
    def _policy(self) -> Iterator[Window]:
        """Give the window policy, which may be a user's. Its exception fails only this transfer."""
        try:
            yield self._context.window
        except Exception as error:
            fault = PolicyFault("io_error", f"the window policy raised {error!r}")
            fault.__cause__ = error
            self._fail(fault)

    def wants_credit(self, now: float) -> bool:
        """Return False once the file is whole or has gone quiet, so that others get its share."""
        return self._received < self.transfer.size and now - self._data_at < _QUIET_TIME

    def _fail(self, error: TransferError, tell: bool = True) -> None:
        if not self._publishing:
            self._pieces.clear()  # Now, since a slow disk may hold up the routine for long.
            super()._fail(error, tell)

    def _tell_peer(self, transfer_id: int, state: TransferState, reason: str) -> None:
        if self._session_lost:
            return
        if state is OFFERED:
            self._context.send(
                FileReject(transfer_id, reason if reason in _REJECTIONS else "refused")
            )
        else:
            self._context.send(FileCancel(transfer_id, reason))
