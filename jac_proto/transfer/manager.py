"""All of one session's transfers: ids, the limit of four, the shared window, and turn-taking."""

from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from inspect import iscoroutinefunction
from typing import Protocol
from weakref import WeakSet

from jac_proto._support.budget import OverBudget
from jac_proto._support.machine import earliest
from jac_proto.errors import LocalProtocolError, TransferError
from jac_proto.limits import KIB, Limits
from jac_proto.transfer.jobs import Hash, Job
from jac_proto.transfer.names import safe_name
from jac_proto.transfer.receiver import Incoming
from jac_proto.transfer.sender import Outgoing
from jac_proto.transfer.side import Side, TransferContext
from jac_proto.transfer.storage import Inbox, Offer, Sink, Source
from jac_proto.transfer.transfer import (
    FAILED,
    OFFERED,
    QUEUED,
    FileDone,
    FileEvent,
    FileFailed,
    Transfer,
    explained,
)
from jac_proto.transfer.window import Window
from jac_proto.wire.codec import Malformed
from jac_proto.wire.messages import FileAck, FileMessage, FileOffer, FileReject

_CHUNK_OVERHEAD = 128  # So that a budget also bounds the number of tiny chunks.
_TRICKLE = 16 * KIB
_FRUGAL = 128 * KIB  # An upload's credit when the server has no memory to spare.


class Payer(Protocol):
    """On a server, what charges a session's user for its transfers and records them."""

    def make_room(self, started: Collection[Transfer], sending: bool) -> None:
        """Pay for one more transfer. Raises OverBudget."""

    def credit(self, wanted: int) -> int:
        """How much of `wanted` may be on its way to us."""

    def refused(self, outcome: str) -> None:
        """An offer found no room."""

    def on_end(self, transfer: Transfer) -> None:
        """A transfer has ended."""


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
        for name in ("on_written", "on_round_trip"):
            if not callable(method := getattr(window, name, None)) or iscoroutinefunction(method):
                raise LocalProtocolError(f"a window policy needs a plain method {name}")
        self.window = window
        self.user: str | None = None
        self.account: Payer | None = None
        self.started: dict[Transfer, Side] = {}
        """Those whose routines run, in the order of their next jobs. One stays for its clean-up."""
        self._shared = TransferContext(
            limits, window, new_hash, send, emit, next_id=1 if is_client else 2
        )
        self._on_wire = self._shared.on_wire
        self._limits = limits
        self._is_client = is_client
        self._inbox = inbox
        self._queued: OrderedDict[Transfer, Side] = OrderedDict()
        self._never_started: list[Transfer] = []
        self._peer_id = -1
        self._moved_at = 0.0
        self._due = False  # Output has been taken since then, so a file may be read further.

    # Commands

    def add(self, source: Source, now: float) -> Transfer:
        """Queue a file."""
        if not isinstance(name := getattr(source, "name", None), str):
            raise LocalProtocolError(f"a file's name must be a str, not {type(name).__name__}")
        if self.account and not self._queued:
            self.account.make_room(self.started, sending=True)
        self._owned.add(transfer := Transfer(name, True, self.user))
        side = self._queued[transfer] = Outgoing(self._shared, transfer, source, now)
        side.after = self._winding_up(transfer)
        self._start_queued()
        return transfer

    def missed(self, name: str, error: TransferError, now: float) -> Transfer:
        """Report, as failed, an incoming file that the peer could not offer."""
        self._owned.add(transfer := Transfer(safe_name(name), False, self.user))
        transfer.state, transfer.error = FAILED, error
        self._retire(transfer)
        return transfer

    def stop(self, transfer: Transfer, reason: str) -> None:
        """End one transfer by our own choice, if it can still be ended."""
        if isinstance(side := self.started.get(transfer), Incoming):
            side.decline(explained(reason))
        else:
            self._stop(transfer, explained(reason))

    def no_retry(self, transfer: Transfer) -> None:
        """Never offer an outgoing file again. One that waits to be offered is interrupted."""
        if transfer.state is QUEUED:
            self.stop(transfer, "interrupted")
        elif isinstance(side := self.started.get(transfer), Outgoing):
            side.no_retry()

    def offer_stands(self, transfer: Transfer) -> bool:
        """Whether an outgoing file has been accepted and needs no new offer, or has ended."""
        side = self.started.get(transfer)
        return transfer.ended or (isinstance(side, Outgoing) and side.offer_stands())

    def owns(self, transfer: Transfer) -> bool:
        """Whether `transfer` belongs to this session."""
        return transfer in self._owned

    def close(self, detail: str) -> None:
        """The session is over: interrupt everything. Clean-up jobs follow."""
        self._shared.closed = True
        for transfer in (*self.started, *self._queued):
            self._stop(transfer, TransferError("interrupted", detail))

    def hold(self, held: bool, now: float) -> None:
        """While the caller does not read, the peer's silence is no stall."""
        self._shared.held = held
        for side in self.started.values():
            side.active_at = now

    # Input

    def receive_offer(self, offer: FileOffer, now: float, refuse: bool) -> Transfer | None:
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
        most = self._limits.max_transfers
        # Ended transfers may still be cleaning up, and each of those holds a thread.
        if taken >= most or len(self.started) >= 4 * most or not self._can_receive():
            self._shared.send(FileReject(offer.transfer_id, "too_many"))
            return None
        transfer = Transfer(safe_name(offer.name), False, self.user, offer.size, offer.transfer_id)
        self._owned.add(transfer)
        self._on_wire[offer.transfer_id] = transfer
        side = Incoming(self._shared, transfer, offer, self._open_sink, self._share, now)
        if offer.meta and offer.meta.resume.token:
            side.after = self._winding_up(transfer)
        self.started[transfer] = side
        if refuse or self._inbox is None:
            why = "the session is ending" if refuse else "there is no folder for incoming files"
            side.decline(TransferError("refused", why))
        elif offer.size > self._limits.max_file_size:
            side.stop(TransferError("too_large", str(self._limits.exceeded("max_file_size"))))
        return transfer

    def receive(self, message: FileMessage, now: float) -> None:
        """Pass on any other file message. One for a transfer that has ended is dropped."""
        if transfer := self._on_wire.get(message.transfer_id):
            self.started[transfer].receive(message, now)

    # Output

    def acks(self) -> Iterator[FileAck]:
        """The acks that are due."""
        return filter(None, map(Incoming.take_ack, self._incoming()))

    def chunks(self, budget: int) -> Iterator[tuple[int, int, memoryview]]:
        """Id, offset and bytes of one chunk from each file in turn, until `budget` is used."""
        senders = deque(pair for pair in self._on_wire.items() if pair[1].sending)
        sharers = len(senders)
        while senders and budget > 0:
            transfer_id, transfer = pair = senders.popleft()
            side = self.started[transfer]
            if isinstance(side, Outgoing) and (chunk := side.take_chunk(sharers)):
                senders.append(pair)
                self._on_wire[transfer_id] = self._on_wire.pop(transfer_id)  # To the back.
                budget -= len(chunk[1]) + _CHUNK_OVERHEAD
                self._due = True
                yield transfer_id, *chunk

    # Jobs and timers

    def next_job(self, now: float) -> Job | None:
        """Let each routine go on, until one of them wants a job."""
        self._moved_at = now
        stopped, self._never_started = self._never_started, []
        for transfer in stopped:
            self._retire(transfer)
        waiting = deque(self.started)
        while waiting:
            transfer = waiting.popleft()
            if job := self.started[transfer].next_job(now):
                self.started[transfer] = self.started.pop(transfer)  # To the back.
                return job
            if transfer.ended:  # It may have made room for another, before or after it.
                self._retire(transfer)
                waiting = deque(self.started)
        self._due = False
        return None

    def finish_job(self, job: Job, now: float) -> None:
        """Take back a job that has run."""
        side = self.started.get(job.owner)
        if not (job.ran and side and side.finish_job(job, now)):
            raise LocalProtocolError("finish_job needs a job of this session that has just run")

    def handle_timer(self, now: float) -> None:
        """Act on the deadlines that have passed."""
        self._due = False
        for side in self.started.values():
            side.handle_timer(now)

    def next_deadline(self) -> float | None:
        """When `handle_timer` and `next_job` are next needed. That may be in the past."""
        if self._due:
            return self._moved_at
        return earliest(*[side.next_deadline() for side in self.started.values()])

    def _open_sink(self, offer: Offer) -> Sink:
        assert self._inbox
        return self._inbox(offer)

    def _winding_up(self, new: Transfer) -> list[Transfer]:
        """Earlier attempts at what may be the same file, which still hold its token or partial."""
        return [
            old
            for old, side in self.started.items()
            if (old.name, old.sending) == (new.name, new.sending) and side.winding_up()
        ]

    def _can_receive(self) -> bool:
        if self.account:
            try:
                self.account.make_room(self.started, sending=False)
            except OverBudget as error:
                self.account.refused(error.limit)
                return False
        return True

    def _incoming(self) -> list[Incoming]:
        sides = [self.started[transfer] for transfer in self._on_wire.values()]
        return [side for side in sides if isinstance(side, Incoming)]

    @cached_property
    def _owned(self) -> WeakSet[Transfer]:
        """Made late, since most sessions move no file."""
        return WeakSet()

    def _share(self, transfer: Transfer, window: float, now: float) -> int:
        """An incoming file's part of the window, in whole bytes."""
        others = [side for side in self._incoming() if side.transfer is not transfer]
        most = self._limits.max_window_size
        share = int(min(window, most)) // (1 + sum(side.wants_credit(now) for side in others))
        taken = sum(side.transfer.credit for side in others)
        if self.account:
            needed = max(min(share, transfer.size - transfer.offset), transfer.credit)
            if (spared := self.account.credit(taken + needed)) < taken + needed:
                most = min(most, max(spared, taken + _FRUGAL))
        free = most - taken
        # Credit cannot be taken back, so a newcomer may find none free. It still gets a trickle.
        return max(1, min(share, max(free, _TRICKLE)))

    def _retire(self, transfer: Transfer) -> None:
        transfer.ended = True
        self.started.pop(transfer, None)
        self._start_queued()
        if self.account:
            self.account.on_end(transfer)
        if transfer.file:
            self._shared.emit(FileDone(transfer, transfer.file))
        else:
            assert transfer.error
            self._shared.emit(FileFailed(transfer, transfer.error))

    def _stop(self, transfer: Transfer, error: TransferError) -> None:
        if side := self._queued.pop(transfer, None):
            self._never_started.append(transfer)  # It has nothing to clean up, so need not wait.
        if side := side or self.started.get(transfer):
            side.stop(error)

    def _start_queued(self) -> None:
        room = self._limits.max_transfers - sum(transfer.sending for transfer in self.started)
        for _ in range(min(room, len(self._queued))):
            self.started.update([self._queued.popitem(last=False)])
