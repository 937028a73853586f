"""The sending side of one file."""

import contextlib
from collections import deque
from functools import partial

from jac_proto._support.machine import backoff
from jac_proto.errors import TransferError
from jac_proto.model import StoredFile
from jac_proto.transfer.jobs import Hash, Routine
from jac_proto.transfer.side import BLOCK, Side, TransferContext, as_bytes
from jac_proto.transfer.storage import Source, require
from jac_proto.transfer.transfer import (
    COMPLETED,
    CONFIRMED,
    FLOWING,
    OFFERED,
    FileProgress,
    FileStarted,
    Transfer,
    TransferState,
    explained,
)
from jac_proto.wire.codes import DISCARDING_REASONS, PASSING_REASONS, RESTARTING_REASONS
from jac_proto.wire.messages import (
    FileAccept,
    FileAck,
    FileCancel,
    FileComplete,
    FileMessage,
    FileMeta,
    FileOffer,
    FileReject,
    Resume,
)

# Several chunks to a window keep the link full while acks travel, and keep each one short.
_CHUNKS_PER_WINDOW = 24
_SMALLEST_CHUNK = 1400  # With its headers, about one TCP segment.


class Outgoing(Side):
    """Sends one file, in as many attempts as it needs."""

    def __init__(
        self, shared: TransferContext, transfer: Transfer, source: Source, now: float
    ) -> None:
        super().__init__(shared, transfer, now)
        self._source = source
        self._stopped: TransferError | None = None
        self._retries = 0
        self._restarted = self._trusted = self._last_attempt = False
        self._blocks: deque[memoryview] = deque()
        self._accept: FileAccept | None = None
        self._sent = self._credit = self._chunk_limit = 0
        self._sha256 = ""

    def offer_stands(self) -> bool:
        """Whether the peer has accepted, and not as a resume that may yet start again."""
        return self._trusted and self.transfer.state in (FLOWING, COMPLETED, CONFIRMED)

    def winding_up(self) -> bool:
        """A stop counts even when it came too late to end the transfer."""
        return self._stopped is not None

    def no_retry(self) -> None:
        """Make no further offer."""
        self._last_attempt = True

    def _live(self) -> Routine:
        transfer = self.transfer
        while not transfer.error:
            try:
                yield from self._begin()
                transfer.size = yield self._open
            except TransferError as error:
                return self._fail(error)
            digest = self._shared.new_hash()
            try:
                yield from self._attempt(digest)
            except TransferError as error:
                self._fail(error)
            self._blocks.clear()
            with contextlib.suppress(TransferError):  # The outcome stands, whatever this does.
                yield partial(self._close, digest, transfer.error)
            if not self._retry():
                return None
            while self._alarm is not None and not transfer.error:
                yield None

    def _attempt(self, digest: Hash) -> Routine:
        transfer = self.transfer
        source, shared = self._source, self._shared
        self._accept, transfer.resumed_at, transfer.offset, transfer.granted = None, 0, 0, 0
        yield from self._until(lambda: len(shared.on_wire) < self._limits.max_transfers)
        transfer.transfer_id = transfer_id = shared.next_id
        shared.next_id += 2
        shared.on_wire[transfer_id] = transfer
        self._move("file.offer")
        self.active_at = self._now
        meta = FileMeta(Resume(source.token)) if source.token else None
        shared.send(FileOffer(transfer_id, transfer.name, transfer.size, source.mime, None, meta))
        while transfer.state is OFFERED:
            yield None

        # The token is worth keeping even if the transfer has failed since.
        resume = self._resume()
        if self._accept and resume.token != source.token:
            yield partial(source.remember, resume.token)
        yield from self._until(lambda: True)
        yield from self._rehash(digest, source.read, "source_changed")
        if (
            transfer.resumed_at
            and resume.sha256
            and (yield digest.hexdigest) != resume.sha256.lower()
        ):
            raise explained("source_changed")

        position = transfer.resumed_at
        while position < transfer.size:
            yield from self._until(partial(self._may_read, position))
            self._trusted = True  # Credit means that the receiver trusts its prefix too.
            size = min(BLOCK, transfer.granted - position, transfer.size - position)
            self._blocks.append((yield partial(self._read, digest, position, size)))
            position += size

        self._sha256 = yield partial(self._seal, digest)
        yield from self._until(lambda: not self._blocks)
        self._move("file.complete")
        shared.send(FileComplete(transfer_id, self._sha256))
        yield from self._until(lambda: transfer.state is CONFIRMED)

    def _may_read(self, position: int) -> bool:
        return self._sent > position - BLOCK and position < self.transfer.granted

    def _resume(self) -> Resume:
        return self._accept.meta.resume if self._accept and self._accept.meta else Resume()

    def _retry(self) -> bool:
        """After an attempt, decide whether another follows, and when."""
        transfer = self.transfer
        if transfer.error is None or self._last_attempt:
            return False
        reason = transfer.error.reason
        if reason in PASSING_REASONS and self._retries < self._limits.max_offer_retries:
            self._alarm = self._now + backoff(self._retries, 0.1, 5.0)
            # Waiting behind transfers that are moving is queueing, not failing.
            moving = any(other.state is not OFFERED for other in self._shared.on_wire.values())
            self._retries += reason == "busy" or not moving
        elif reason in RESTARTING_REASONS and transfer.resumed_at and not self._restarted:
            self._restarted = True
        else:
            return False
        transfer.error = self._stopped
        return not self._stopped and self._move("retry")

    # Jobs

    def _open(self) -> int:
        source = self._source
        size = source.open()
        try:
            require(size, int, "the result of Source.open")
            require(source.mime, str | None, "Source.mime")
            require(source.token, str | None, "Source.token")
            if not 0 <= size < 2**63:
                raise ValueError(f"Source.open returned {size}, which is no size")
        except (TypeError, ValueError):
            source.token = None
            source.close()
            raise
        return size

    def _read(self, digest: Hash, position: int, size: int) -> memoryview:
        if len(data := as_bytes(self._source.read(position, size))) != size:
            raise explained("source_changed")
        digest.update(data)
        return data

    def _seal(self, digest: Hash) -> str:
        if self._source.changed():
            raise explained("source_changed")
        return digest.hexdigest()

    def _close(self, digest: Hash, error: TransferError | None) -> None:
        digest.hexdigest()  # Ends any hashing in the background.
        try:
            if error and error.reason in DISCARDING_REASONS:
                self._source.remember(None)
        finally:
            self._source.close()

    # The wire

    def _on_message(self, message: FileMessage, now: float) -> bool:
        transfer = self.transfer
        match message:
            case FileAck() if message.offset <= self._sent and self._move("file.ack"):
                self._grant(message)
                if message.offset > transfer.offset:
                    transfer.offset = message.offset
                    self._shared.emit(FileProgress(transfer, transfer.offset))
            case FileAccept() if message.offset <= transfer.size and self._move("file.accept"):
                self._accept = message
                self._chunk_limit = min(message.max_chunk, self._max_chunk)
                self._trusted = not message.offset
                transfer.resumed_at = transfer.offset = self._sent = message.offset
                self._spoke_at = now
                self._grant(message)
                self._shared.emit(FileStarted(transfer, transfer.offset))
            case FileReject() if self._move("file.reject"):
                transfer.error = explained(message.reason)
            case FileComplete() if transfer.state is COMPLETED:
                if message.sha256.lower() != self._sha256:
                    self._fail(explained("checksum_mismatch"))
                else:
                    self._move("file.complete")
                    transfer.offset = transfer.size
                    name = message.name or transfer.name
                    transfer.file = StoredFile(name, transfer.size, self._sha256, self._source.mime)
            case _:
                return False
        return True

    def _grant(self, message: FileAccept | FileAck) -> None:
        self.transfer.granted = max(self.transfer.granted, message.offset + message.credit)
        self._credit = message.credit

    def take_chunk(self, sharers: int) -> tuple[int, memoryview] | None:
        """The next offset and bytes for the wire. No bytes means that we are still at work.

        `sharers` counts the files, with this one, among which the peer has divided its window.
        """
        if self.transfer.state is not FLOWING or not (self._blocks or self._beat_due):
            return None
        chunk = memoryview(b"")
        if self._blocks:
            size = max(self._credit * sharers // _CHUNKS_PER_WINDOW, _SMALLEST_CHUNK)
            chunk = self._blocks.popleft()
            # A scrap would come back as a scrap of credit, and in time all chunks would be scraps.
            # On a slow link, short chunks matter more.
            if size > 4 * _SMALLEST_CHUNK and len(chunk) < 1.5 * size:
                size = len(chunk)
            size = min(size, self._chunk_limit)
            if len(chunk) > size:
                self._blocks.appendleft(chunk[size:])
                chunk = chunk[:size]
        self._beat_due, self._spoke_at = False, self._now
        self._sent += len(chunk)
        return self._sent - len(chunk), chunk

    def stop(self, error: TransferError) -> None:
        """After our `file.complete` the verdict is the receiver's, unless it can no longer come."""
        self._stopped = self._stopped or error
        if self.transfer.state is not COMPLETED or self._shared.closed:
            self._fail(error)

    def _tell(self, transfer_id: int, state: TransferState, reason: str) -> None:
        if state is not COMPLETED:
            self._shared.send(FileCancel(transfer_id, reason))
