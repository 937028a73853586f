"""The sending side of one file."""

from __future__ import annotations

import contextlib
from collections import deque
from functools import partial
from typing import TYPE_CHECKING

from jac_proto.errors import TransferError
from jac_proto.limits import KIB
from jac_proto.model import StoredFile
from jac_proto.pacing import backoff
from jac_proto.transfer.events import FileProgress, FileStarted
from jac_proto.transfer.jobs import Hash, Routine
from jac_proto.transfer.storage import Source
from jac_proto.transfer.transfer import (
    BLOCK,
    COMPLETED,
    CONFIRMED,
    FLOWING,
    OFFERED,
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

if TYPE_CHECKING:
    from jac_proto.transfer.transfers import Transfers

# Several chunks to a window keep the link full while acks travel, and keep each one short.
_CHUNKS_PER_WINDOW = 8
_SMALLEST_CHUNK = 4 * KIB


class Outgoing(Transfer):
    """A file that we send. Each new offer of it has a new `transfer_id`."""

    sending = True

    def __init__(self, owner: Transfers, source: Source, now: float) -> None:
        super().__init__(owner, source.name, now)
        self._source = source
        self._stopped: TransferError | None = None
        self._retries = 0
        self._restarted = False
        self._blocks: deque[memoryview] = deque()
        self._accept: FileAccept | None = None
        self._sent = self._allowed = self._credit = self._max_chunk = 0
        self._sha256 = ""

    def _live(self) -> Routine:
        while not self.error:
            try:
                self.size = yield self._source.open
            except TransferError as error:
                return self._fail(error)
            digest = self._owner.new_hash()
            try:
                yield from self._attempt(digest)
            except TransferError as error:
                self._fail(error)
            self._blocks.clear()
            with contextlib.suppress(TransferError):  # The outcome stands, whatever this does.
                yield partial(self._close, digest, self.error)
            if not self._retry():
                return None
            while self._alarm is not None and not self.error:
                yield None

    def _attempt(self, digest: Hash) -> Routine:
        source, owner = self._source, self._owner
        self._accept, self.resumed_at, self.offset = None, 0, 0
        yield from self._until(owner.may_offer)
        self.transfer_id = transfer_id = owner.register(self)
        self._move("file.offer")
        self._active_at = self._now
        meta = FileMeta(Resume(source.token)) if source.token else None
        self._offer_stands = not source.token
        owner.send(FileOffer(transfer_id, self.name, self.size, source.mime, None, meta))
        while self.state is OFFERED:
            yield None

        # The token is worth keeping even if the transfer has failed since.
        resume = self._resume()
        if self._accept and resume.token != source.token:
            yield partial(source.remember, resume.token)
        yield from self._until(lambda: True)
        yield from self._rehash(digest, source.read, "source_changed")
        if self.resumed_at and resume.sha256 and (yield digest.hexdigest) != resume.sha256.lower():
            raise explained("source_changed")

        position = self.resumed_at
        while position < self.size:
            yield from self._until(partial(self._may_read, position))
            self._offer_stands = True  # Credit means that the receiver trusts its prefix too.
            size = min(BLOCK, self._allowed - position, self.size - position)
            self._blocks.append((yield partial(self._read, digest, position, size)))
            position += size

        self._sha256 = yield partial(self._seal, digest)
        yield from self._until(lambda: not self._blocks)
        self._move("file.complete")
        owner.send(FileComplete(transfer_id, self._sha256))
        yield from self._until(lambda: self.state is CONFIRMED)

    def _may_read(self, position: int) -> bool:
        return self._sent > position - BLOCK and position < self._allowed

    def _resume(self) -> Resume:
        return self._accept.meta.resume if self._accept and self._accept.meta else Resume()

    def _retry(self) -> bool:
        """After an attempt, decide whether another follows, and when."""
        if self.error is None:
            return False
        reason = self.error.reason
        if reason in PASSING_REASONS and self._retries < self._limits.max_offer_retries:
            self._alarm = self._now + backoff(self._retries, 0.1, 5.0)
            # Waiting behind transfers that are moving is queueing, not failing.
            self._retries += reason == "busy" or not self._owner.flowing()
        elif reason in RESTARTING_REASONS and self.resumed_at and not self._restarted:
            self._restarted = True
        else:
            return False
        self.error = self._stopped
        return not self._stopped and self._move("retry")

    # Jobs

    def _read(self, digest: Hash, position: int, size: int) -> memoryview:
        if len(data := self._source.read(position, size)) != size:
            raise explained("source_changed")
        digest.update(data)
        return memoryview(data)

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
        match message:
            case FileAck() if message.offset <= self._sent and self._move("file.ack"):
                self._grant(message)
                if message.offset > self.offset:
                    self.offset = message.offset
                    self._owner.emit(FileProgress(self, self.offset))
            case FileAccept() if message.offset <= self.size and self._move("file.accept"):
                self._accept = message
                self._max_chunk = min(message.max_chunk, self._owner.max_chunk)
                self.resumed_at = self.offset = self._sent = self._allowed = message.offset
                self._spoke_at = now
                self._grant(message)
                self._owner.emit(FileStarted(self, self.offset))
            case FileReject() if self._move("file.reject"):
                self.error = explained(message.reason)
            case FileComplete() if self.state is COMPLETED:
                if message.sha256.lower() != self._sha256:
                    self._fail(explained("checksum_mismatch"))
                else:
                    self._move("file.complete")
                    self.offset = self.size
                    name = message.name or self.name
                    self.file = StoredFile(name, self.size, self._sha256, self._source.mime)
            case _:
                return False
        return True

    def _grant(self, message: FileAccept | FileAck) -> None:
        self._allowed = max(self._allowed, message.offset + message.credit)
        self._credit = message.credit

    def _take_chunk(self) -> tuple[int, memoryview] | None:
        """The next offset and bytes for the wire. No bytes means that we are still at work."""
        if self.state is not FLOWING or not (self._blocks or self._beat_due):
            return None
        chunk = memoryview(b"")
        if self._blocks:
            size = min(max(self._credit // _CHUNKS_PER_WINDOW, _SMALLEST_CHUNK), self._max_chunk)
            chunk = self._blocks.popleft()
            if len(chunk) > size:
                self._blocks.appendleft(chunk[size:])
                chunk = chunk[:size]
        self._beat_due, self._spoke_at = False, self._now
        self._sent += len(chunk)
        return self._sent - len(chunk), chunk

    def _stop(self, error: TransferError) -> None:
        # After our `file.complete` the verdict is the receiver's, unless it can no longer come.
        if self.state is not COMPLETED or self._owner.closed:
            self._stopped = self._stopped or error
            self._fail(error)

    def _tell(self, transfer_id: int, state: TransferState, reason: str) -> None:
        if state is not COMPLETED:
            self._owner.send(FileCancel(transfer_id, reason))
