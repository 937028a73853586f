"""The sending side of one file. `Outgoing._attempt` follows the protocol from offer to end.

The sender never reads beyond its credit, and reads at most about one block ahead of the wire, so
its memory does not grow with the file. It hashes each block as it reads it, so the digest that it
states at the end is that of the bytes that it really sent.

Nor does it keep what it has sent. When a session resumes, `rewind` goes back to the first byte that
the receiver lacks, and the routine reads from there again. Those bytes are not hashed twice.
"""

import contextlib
from collections import deque
from collections.abc import Callable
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
from jac_proto.wire.codes import DETACHED, DISCARDING_REASONS, RESTARTING_REASONS, TEMPORARY_REASONS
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

# Cutting a window into this many chunks keeps the link full while acks travel back, and keeps each
# chunk short enough that chat does not wait long behind it.
_CHUNKS_PER_WINDOW = 24
_SMALLEST_CHUNK = 1400  # With its headers, this fills about one TCP segment.


class Outgoing(Side):
    """Sends one file, in as many attempts as it needs."""

    def __init__(
        self,
        context: TransferContext,
        transfer: Transfer,
        source: Source,
        earlier: list[Transfer],
        now: float,
    ) -> None:
        super().__init__(context, transfer, earlier, now)
        self._source = source
        self._stopped: TransferError | None = None
        self._retries = 0
        self._restarted = self._prefix_agreed = self._last_attempt = False
        self._blocks: deque[memoryview] = deque()
        self._accept: FileAccept | None = None
        self._sent = self._credit = self._chunk_limit = 0
        self._read_to = self._hashed_to = self._drops = 0
        self._session_lost = False
        self._sha256 = ""

    def offer_stands(self) -> bool:
        """Return True if the peer has accepted, and the file will not have to start from zero."""
        return self._prefix_agreed and self.transfer.state in (FLOWING, COMPLETED, CONFIRMED)

    def given_up(self) -> bool:
        """Return True after `stop`, even one that came too late to fail the transfer."""
        return self._stopped is not None

    def no_retry(self) -> None:
        """Make no further offer."""
        self._last_attempt = True

    def rewind(self, received: int) -> None:
        """Go on from the `received` bytes, since the rest was lost with a connection."""
        if self.transfer.state in (FLOWING, COMPLETED):
            if not self.transfer.offset <= received <= self._sent:
                self._peer_broke_rule(f"the impossible position {received}")
            elif received < self._sent:
                self._blocks.clear()
                self._sent = self._read_to = received

    def on_session_lost(self) -> None:
        """Offer the file again in the next session, where its token lets it resume."""
        self._session_lost = True
        self._fail(explained("interrupted"), tell=False)

    def _run(self) -> Routine:
        transfer = self.transfer
        while not transfer.error:
            try:
                yield from self._wait_for_earlier()
                transfer.size = yield self._open
            except TransferError as error:
                return self._fail(error)
            digest = self._context.new_hash()
            try:
                yield from self._attempt(digest)
            except TransferError as error:
                self._fail(error)
            self._blocks.clear()
            # A failure to close does not change the outcome.
            with contextlib.suppress(TransferError):
                yield partial(self._close, digest, transfer.error)
            if not self._retry():
                return None
            while self._wake_at is not None and not transfer.error:
                yield None

    def _attempt(self, digest: Hash) -> Routine:
        """Offer the file, check any resumed prefix, send the rest and wait for confirmation."""
        transfer = self.transfer
        source, context = self._source, self._context
        self._accept, transfer.resumed_at, transfer.offset, transfer.granted = None, 0, 0, 0
        token = source.token  # A trace has it only as the last job left it.
        yield from self._until(lambda: len(context.on_wire) < self._limits.max_transfers)
        transfer.transfer_id = transfer_id = context.next_id
        context.next_id += 2
        context.on_wire[transfer_id], self._drops = transfer, context.drops
        self._move("file.offer")
        self.active_at = self._now
        meta = FileMeta(Resume(token)) if token else None
        context.send(FileOffer(transfer_id, transfer.name, transfer.size, source.mime, None, meta))
        while transfer.state is OFFERED:
            yield None

        # Store the token before any data is sent, and even if the transfer has failed since it was
        # accepted, because the next attempt needs it to resume.
        resume = self._resume()
        if self._accept and resume.token != token:
            yield partial(source.remember, resume.token)
        self._raise_if_failed()

        # A file resumes only if our first bytes are the ones that the receiver has kept.
        yield from self._rehash(digest, source.read, "source_changed")
        if (
            transfer.resumed_at
            and resume.sha256
            and (yield digest.hexdigest) != resume.sha256.lower()
        ):
            raise explained("source_changed")

        self._hashed_to = transfer.resumed_at
        yield from self._read_rest(digest)
        self._sha256 = yield partial(self._final_digest, digest)
        while self._sent < transfer.size:
            yield from self._read_again(digest, lambda: not self._blocks)
        self._raise_if_failed()
        self._move("file.complete")
        context.send(FileComplete(transfer_id, self._sha256))
        while transfer.state is not CONFIRMED:
            yield from self._read_again(digest, lambda: transfer.state is CONFIRMED)

    def _read_rest(self, digest: Hash) -> Routine:
        """Read up to the end of the file, as the credit allows."""
        transfer = self.transfer
        while self._read_to < transfer.size:
            yield from self._until(self._may_read)
            # A receiver grants credit only after it has checked its own prefix.
            self._prefix_agreed, position = True, self._read_to
            size = min(BLOCK, transfer.granted - position, transfer.size - position)
            block = yield partial(self._read, digest, position, size)
            if position == self._read_to:  # Otherwise `rewind` was called meanwhile.
                self._blocks.append(block)
                self._read_to += size

    def _read_again(self, digest: Hash, ready: Callable[[], bool]) -> Routine:
        """Wait until `ready()`, or else read again what a `rewind` asks for."""
        yield from self._until(lambda: ready() or self._read_to < self.transfer.size)
        yield from self._read_rest(digest)

    def _may_read(self) -> bool:
        """Return True if there is credit to read on, and less than a block waits to be sent."""
        return self._sent > self._read_to - BLOCK and self._read_to < self.transfer.granted

    def _resume(self) -> Resume:
        return self._accept.meta.resume if self._accept and self._accept.meta else Resume()

    def _retry(self) -> bool:
        """Decide whether another attempt follows, and set the time for it.

        A receiver that is busy is asked again after a pause. A resume whose prefix turned out to be
        wrong starts again from zero, but only once. After a lost link the next offer is at once.
        """
        transfer = self.transfer
        if transfer.error is None or self._last_attempt:
            return False
        reason = transfer.error.reason
        if self._session_lost or (reason == DETACHED and self._context.drops > self._drops):
            self._session_lost = False
        elif reason in TEMPORARY_REASONS and self._retries < self._limits.max_offer_retries:
            self._wake_at = self._now + backoff(self._retries, 0.1, 5.0)
            # A `too_many` does not use up a retry while other files move, as room will come.
            moving = any(other.state is not OFFERED for other in self._context.on_wire.values())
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
        if position + size > self._hashed_to:
            digest.update(data[self._hashed_to - position :])
            self._hashed_to = position + size
        return data

    def _final_digest(self, digest: Hash) -> str:
        if self._source.changed():
            raise explained("source_changed")
        return digest.hexdigest()

    def _close(self, digest: Hash, error: TransferError | None) -> None:
        digest.hexdigest()  # This ends any hashing thread.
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
                    self._context.emit(FileProgress(transfer, transfer.offset))
            case FileAccept() if message.offset <= transfer.size and self._move("file.accept"):
                self._accept = message
                self._chunk_limit = min(message.max_chunk, self._max_chunk)
                self._prefix_agreed = not message.offset
                transfer.resumed_at = transfer.offset = message.offset
                self._sent = self._read_to = message.offset
                self._sent_at = now
                self._grant(message)
                self._context.emit(FileStarted(transfer, transfer.offset))
            case FileReject() if self._move("file.reject"):
                transfer.error = explained(message.reason)
            case FileComplete() if transfer.state is COMPLETED and self._sent == transfer.size:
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
        """Return the next chunk's offset and bytes, if any. An empty chunk is a heartbeat.

        `sharers` counts the files, this one included, among which the peer has divided its window.
        """
        state = self.transfer.state
        # A file that is complete has blocks again only after a `rewind`.
        if not (self._blocks or (self._heartbeat_due and state is FLOWING)):
            return None
        chunk = memoryview(b"")
        if self._blocks:
            size = max(self._credit * sharers // _CHUNKS_PER_WINDOW, _SMALLEST_CHUNK)
            chunk = self._blocks.popleft()
            # Send a short remainder with this chunk. A tiny chunk earns tiny credit, which causes
            # more tiny chunks. A slow link is the exception, as there a longer chunk would delay
            # chat.
            if size > 4 * _SMALLEST_CHUNK and len(chunk) < 1.5 * size:
                size = len(chunk)
            size = min(size, self._chunk_limit)
            if len(chunk) > size:
                self._blocks.appendleft(chunk[size:])
                chunk = chunk[:size]
        self._heartbeat_due, self._sent_at = False, self._now
        self._sent += len(chunk)
        return self._sent - len(chunk), chunk

    def stop(self, error: TransferError) -> None:
        """Fail with no retry, unless the file is complete and the receiver can still answer.

        After our `file.complete` the receiver may already have published the file, so its answer
        decides the outcome.
        """
        self._stopped = self._stopped or error
        if self.transfer.state is not COMPLETED or self._context.closed:
            self._fail(error)

    def _tell_peer(self, transfer_id: int, state: TransferState, reason: str) -> None:
        if state is not COMPLETED or self._sent < self.transfer.size:
            self._context.send(FileCancel(transfer_id, reason))
