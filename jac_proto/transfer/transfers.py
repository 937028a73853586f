"""All of one session's transfers: ids, the limit of four, the shared window, and turn-taking."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator

from jac_proto.errors import LocalProtocolError, TransferError
from jac_proto.limits import KIB, Limits
from jac_proto.pacing import earliest
from jac_proto.transfer.events import FileDone, FileEvent, FileFailed
from jac_proto.transfer.jobs import Hash, Job
from jac_proto.transfer.receiver import Incoming
from jac_proto.transfer.sender import Outgoing
from jac_proto.transfer.storage import Data, Inbox, Offer, Sink, Source
from jac_proto.transfer.transfer import OFFERED, Transfer, explained
from jac_proto.transfer.window import Window
from jac_proto.wire.codec import Malformed
from jac_proto.wire.messages import FileAck, FileMessage, FileOffer, FileReject

_CHUNK_OVERHEAD = 128  # So that a budget also bounds the number of tiny chunks.
_TRICKLE = 16 * KIB


class Transfers:
    """Owned by a session, which passes it file messages and takes its output."""

    def __init__(
        self,
        *,
        is_client: bool,
        limits: Limits,
        inbox: Inbox | None,
        window: Window,
        new_hash: Callable[[], Hash],
        send: Callable[[FileMessage], None],
        emit: Callable[[FileEvent], None],
    ) -> None:
        self.limits = limits
        self.window = window
        self.new_hash = new_hash
        self.send = send
        self.emit = emit
        self.user: str | None = None
        self.held = False
        self.closed = False
        # Base64 makes a chunk a third larger, and it must still fit a message.
        self.max_chunk = max(1, min(limits.max_chunk_size, limits.max_message_size * 3 // 4 - 96))
        self.started: list[Transfer] = []
        """Those whose routines run. A transfer stays here for its clean-up."""
        self._is_client = is_client
        self._inbox = inbox
        self._queued: OrderedDict[Transfer, None] = OrderedDict()
        self._never_started: deque[Transfer] = deque()
        self._on_wire: dict[int, Transfer] = {}
        self._next_id = 1 if is_client else 2
        self._peer_id = -1

    # For the session

    def add(self, source: Source, now: float) -> Outgoing:
        """Queue a file."""
        transfer = Outgoing(self, source, now)
        self._queued[transfer] = None
        self._start_queued()
        return transfer

    def stop(self, transfer: Transfer, reason: str) -> None:
        """End one transfer, if it can still be ended."""
        self._stop(transfer, explained(reason))

    def owns(self, transfer: Transfer) -> bool:
        """Whether `transfer` belongs to this session."""
        return transfer._owner is self

    def close(self, detail: str) -> None:
        """The session is over: interrupt everything. Clean-up jobs follow."""
        self.closed = True
        for transfer in (*self.started, *self._queued):
            self._stop(transfer, TransferError("interrupted", detail))

    def hold(self, held: bool, now: float) -> None:
        """While the caller does not read, the peer's silence is no stall."""
        self.held = held
        for transfer in self.started:
            transfer._active_at = now

    def receive_offer(self, offer: FileOffer, now: float, refuse: bool) -> Incoming | None:
        """Begin to receive, or return None after `too_many`. Raises Malformed."""
        if offer.transfer_id % 2 == self._is_client or offer.transfer_id <= self._peer_id:
            parity = "even" if self._is_client else "odd"
            raise Malformed(f"file.offer: `transfer_id` must be {parity} and above the last one")
        self._peer_id = offer.transfer_id
        # When offers cross the client's wins, so a server does not count its unanswered ones.
        taken = sum(
            self._is_client or not (other.sending and other.state is OFFERED)
            for other in self._on_wire.values()
        )
        most = self.limits.max_transfers
        # Ended transfers may still be cleaning up, and each of those holds a thread.
        if taken >= most or len(self.started) >= 4 * most:
            self.send(FileReject(offer.transfer_id, "too_many"))
            return None
        transfer = self._on_wire[offer.transfer_id] = Incoming(self, offer, now)
        self.started.append(transfer)
        if refuse or self._inbox is None:
            why = "the session is ending" if refuse else "there is no folder for incoming files"
            transfer._stop(TransferError("refused", why))
        elif offer.size > self.limits.max_file_size:
            transfer._stop(TransferError("too_large", str(self.limits.exceeded("max_file_size"))))
        return transfer

    def receive(self, message: FileMessage, now: float) -> None:
        """Pass on any other file message. One for a transfer that has ended is dropped."""
        if transfer := self._on_wire.get(message.transfer_id):
            transfer._receive(message, now)

    def receive_data(self, transfer_id: int, offset: int, data: Data, now: float) -> None:
        """Pass on the bytes of a binary message."""
        transfer = self._on_wire.get(transfer_id)
        if isinstance(transfer, Incoming):
            transfer._on_data(offset, data, now)
        elif transfer:
            transfer._violate("data for a file that we send")

    def acks(self) -> Iterator[FileAck]:
        """The acks that are due."""
        for transfer in self._on_wire.values():
            if isinstance(transfer, Incoming) and (ack := transfer._take_ack()):
                yield ack

    def chunks(self, budget: int) -> Iterator[tuple[int, int, memoryview]]:
        """Id, offset and bytes of one chunk from each file in turn, until `budget` is used."""
        senders = deque(pair for pair in self._on_wire.items() if pair[1].sending)
        while senders and budget > 0:
            transfer_id, transfer = pair = senders.popleft()
            assert isinstance(transfer, Outgoing)
            if chunk := transfer._take_chunk():
                senders.append(pair)
                self._on_wire[transfer_id] = self._on_wire.pop(transfer_id)  # To the back.
                budget -= len(chunk[1]) + _CHUNK_OVERHEAD
                yield transfer_id, *chunk

    def next_job(self, now: float) -> Job | None:
        """Let each routine go on, until one of them wants a job."""
        while self._never_started:
            self._never_started.popleft()._end()
        index = 0
        while index < len(self.started):
            transfer = self.started[index]
            if job := transfer._next_job(now):
                self.started.append(self.started.pop(index))
                return job
            # One that has ended may have made room for another, before or after it.
            index = 0 if transfer.ended else index + 1
        return None

    def finish_job(self, job: Job, now: float) -> None:
        """Take back a job that has run."""
        transfer: Transfer = job.owner
        if not (job.ran and self.owns(transfer) and transfer._working and transfer._job is job):
            raise LocalProtocolError("finish_job needs a job of this session that has just run")
        transfer._finish_job(now)

    def handle_timer(self, now: float) -> None:
        """Act on the deadlines that have passed."""
        for transfer in self.started:
            transfer._handle_timer(now)

    def next_deadline(self) -> float | None:
        """When `handle_timer` is next needed."""
        return earliest(*[transfer._next_deadline() for transfer in self.started])

    # For the transfers

    def open_sink(self, offer: Offer) -> Sink:
        """Ask the inbox. Runs as a job."""
        assert self._inbox
        return self._inbox(offer)

    def may_offer(self) -> bool:
        """Whether one more transfer fits the limit."""
        return len(self._on_wire) < self.limits.max_transfers

    def flowing(self) -> bool:
        """Whether any transfer has been accepted and has not ended."""
        return any(transfer.state is not OFFERED for transfer in self._on_wire.values())

    def register(self, transfer: Outgoing) -> int:
        """Give an offer its id."""
        self._on_wire[self._next_id] = transfer
        self._next_id += 2
        return self._next_id - 2

    def share(self, transfer: Incoming, now: float) -> int:
        """An incoming file's part of the window."""
        sharers, free = 1, self.limits.max_window_size
        for other in self._on_wire.values():
            if isinstance(other, Incoming) and other is not transfer:
                sharers += other._wants_credit(now)
                free -= other._allowed - other.offset
        share = min(self.window.size, self.limits.max_window_size) // sharers
        # Credit cannot be taken back, so a newcomer may find none free. It still gets a trickle.
        return max(1, min(share, max(free, _TRICKLE)))

    def release(self, transfer: Transfer) -> None:
        """A transfer has ended on the wire."""
        if transfer.transfer_id is not None:
            self._on_wire.pop(transfer.transfer_id, None)

    def retire(self, event: FileDone | FileFailed) -> None:
        """A transfer has cleaned up."""
        if event.transfer in self.started:
            self.started.remove(event.transfer)
        self._start_queued()
        self.emit(event)

    def _stop(self, transfer: Transfer, error: TransferError) -> None:
        transfer._stop(error)
        if transfer in self._queued:  # It has nothing to clean up, and need not wait its turn.
            del self._queued[transfer]
            self._never_started.append(transfer)

    def _start_queued(self) -> None:
        room = self.limits.max_transfers - sum(transfer.sending for transfer in self.started)
        for _ in range(min(room, len(self._queued))):
            self.started.append(self._queued.popitem(last=False)[0])
