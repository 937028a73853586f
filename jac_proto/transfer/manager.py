"""All the transfers of one session: their ids, their limit, their shared window and their turns.

An outgoing file waits in a queue until fewer than `max_transfers` are being sent, and an incoming
one starts with its offer. A started transfer stays in `started` until its routine has cleaned up,
and is then retired with exactly one `FileDone` or `FileFailed`. Transfers take turns for jobs and
for the wire, so a large file does not hold up a small one.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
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
    FLOWING,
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
from jac_proto.wire.codes import DETACHED
from jac_proto.wire.messages import FileAck, FileMessage, FileOffer, FilePosition, FileReject

_CHUNK_OVERHEAD = 128  # Each chunk costs this much more, so a budget also bounds tiny chunks.
_LEAST_CREDIT = 16 * KIB  # A file gets this much even when the others have the whole window.
_LOW_MEMORY_CREDIT = 128 * KIB  # An upload gets this much when the server has no memory to spare.


class Payer(Protocol):
    """A server's account for one session, which reserves memory for transfers and records them."""

    def make_room(self, started: Collection[Transfer], sending: bool) -> None:
        """Reserve memory for one more transfer. Raises OverBudget."""

    def credit(self, wanted: int) -> int:
        """Return how many of the `wanted` bytes the user's budget lets the peer have on the way."""

    def refused(self, outcome: str) -> None:
        """Record that an offer was rejected for lack of memory."""

    def on_end(self, transfer: Transfer) -> None:
        """Record a transfer that has ended."""


class Transfers:
    """The transfers of a session, which passes in its file messages and takes the output."""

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
        account: Payer | None = None,
    ) -> None:
        for name in ("on_written", "on_round_trip"):
            if not callable(method := getattr(window, name, None)) or iscoroutinefunction(method):
                raise LocalProtocolError(f"a window policy needs a plain method {name}")
        self.window = window
        self.user: str | None = None
        """On a server, the session's user, once the client has been authenticated."""
        self.account = account
        self.started: dict[Transfer, Side] = {}
        """The transfers whose routines are running, in the order in which they get jobs."""
        self._context = TransferContext(
            limits, window, new_hash, send, emit, next_id=1 if is_client else 2
        )
        self._on_wire = self._context.on_wire
        self._limits = limits
        self._is_client = is_client
        self._inbox = inbox
        self._queued: OrderedDict[Transfer, Side] = OrderedDict()
        self._never_started: list[Transfer] = []
        self.first_id = 0
        """Our lower ids belong to a session that the peer has lost."""
        self._peer_id = -1
        self._finished_bytes = 0
        self._advanced_at = 0.0
        # This is set when chunks have been taken since the routines last ran, which lets a sender
        # read further.
        self._may_read_more = False

    # Commands

    def add(self, source: Source, now: float) -> Transfer:
        """Queue a file."""
        if not isinstance(name := getattr(source, "name", None), str):
            raise LocalProtocolError(f"a file's name must be a str, not {type(name).__name__}")
        if self.account and not self._queued:
            self.account.make_room(self.started, sending=True)
        self._owned.add(transfer := Transfer(name, True, self.user))
        earlier = self._earlier_attempts(transfer)
        self._queued[transfer] = Outgoing(self._context, transfer, source, earlier, now)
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
        """Return True if an outgoing file has ended, or is accepted and needs no new offer."""
        side = self.started.get(transfer)
        return transfer.ended or (isinstance(side, Outgoing) and side.offer_stands())

    def owns(self, transfer: Transfer) -> bool:
        """Return True if `transfer` belongs to this session."""
        return transfer in self._owned

    def close(self, detail: str) -> None:
        """Interrupt every transfer, because the session is over. Their clean-up jobs follow."""
        self._context.closed = True
        for transfer in (*self.started, *self._queued):
            self._stop(transfer, TransferError("interrupted", detail))

    def hold(self, held: bool, now: float) -> None:
        """Say whether the peer cannot be heard for now. Its silence is then no stall."""
        self._context.paused = held
        for side in self.started.values():
            side.active_at = now

    # A new connection

    @property
    def progress(self) -> int:
        """A number that grows with each byte and each file that arrives, at either end."""
        return self._finished_bytes + sum(transfer.offset for transfer in self.started)

    def on_drop(self, now: float) -> None:
        """Wait for a new connection, and save what has arrived in case none comes."""
        self._context.drops += 1
        self.hold(True, now)
        for side in self._incoming():
            side.checkpoint_now()

    def release_partials(self) -> None:
        """Close the incoming files that wait for data. Their sender will offer them again."""
        for side in self._incoming():
            if side.transfer.state is FLOWING:
                side.stop(explained(DETACHED))

    def positions(self, now: float) -> tuple[FilePosition, ...]:
        """Have the incoming files carry on, and return how far each has arrived."""
        return tuple(
            FilePosition(side.transfer.transfer_id or 0, side.on_resume(now))
            for side in self._incoming()
        )

    def rewind(self, positions: Iterable[FilePosition]) -> None:
        """Have the outgoing files carry on from the peer's `positions`."""
        for position in positions:
            transfer = self._on_wire.get(position.transfer_id)
            if transfer and isinstance(side := self.started[transfer], Outgoing):
                side.rewind(position.offset)

    def on_session_lost(self) -> None:
        """Prepare for a new session with the peer, in which our files are offered again."""
        for transfer in list(self._on_wire.values()):
            self.started[transfer].on_session_lost()
        self._on_wire.clear()
        self.first_id, self._peer_id = self._context.next_id, -1

    # Input

    def receive_offer(self, offer: FileOffer, now: float, refuse: bool) -> Transfer | None:
        """Begin to receive a file, or reject it with `too_many` and return None.

        With `refuse`, the transfer is made and declined at once. An id that breaks the rules raises
        Malformed.
        """
        if offer.transfer_id % 2 == self._is_client or offer.transfer_id <= self._peer_id:
            parity = "even" if self._is_client else "odd"
            raise Malformed(f"file.offer: `transfer_id` must be {parity} and above the last one")
        self._peer_id = offer.transfer_id
        # When offers cross, the client's has priority, so a server does not count its own offers
        # that are still unanswered.
        taken = sum(
            self._is_client or not (other.sending and other.state is OFFERED)
            for other in self._on_wire.values()
        )
        most = self._limits.max_transfers
        # Failed transfers may still be cleaning up, and each of those occupies a thread.
        if taken >= most or len(self.started) >= 4 * most or not self._can_receive():
            self._context.send(FileReject(offer.transfer_id, "too_many"))
            return None
        transfer = Transfer(safe_name(offer.name), False, self.user, offer.size, offer.transfer_id)
        self._owned.add(transfer)
        self._on_wire[offer.transfer_id] = transfer
        earlier = self._earlier_attempts(transfer) if offer.meta and offer.meta.resume.token else []
        side = Incoming(self._context, transfer, offer, self._open_sink, self._share, earlier, now)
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
        """Return the acks that are due."""
        return filter(None, map(Incoming.take_ack, self._incoming()))

    def chunks(self, budget: int) -> Iterator[tuple[int, int, memoryview]]:
        """Yield each file's next id, offset and bytes in turn, until `budget` bytes are used."""
        senders = deque(pair for pair in self._on_wire.items() if pair[1].sending)
        sharers = len(senders)
        while senders and budget > 0:
            transfer_id, transfer = pair = senders.popleft()
            side = self.started[transfer]
            if isinstance(side, Outgoing) and (chunk := side.take_chunk(sharers)):
                senders.append(pair)
                self._on_wire[transfer_id] = self._on_wire.pop(transfer_id)  # It goes last.
                budget -= len(chunk[1]) + _CHUNK_OVERHEAD
                self._may_read_more = True
                yield transfer_id, *chunk

    # Jobs and timers

    def next_job(self, now: float) -> Job | None:
        """Run each routine in turn, and return the first job that one of them wants."""
        self._advanced_at = now
        stopped, self._never_started = self._never_started, []
        for transfer in stopped:
            self._retire(transfer)
        waiting = deque(self.started)
        while waiting:
            transfer = waiting.popleft()
            if job := self.started[transfer].next_job(now):
                self.started[transfer] = self.started.pop(transfer)  # It goes last.
                return job
            # Its end may let any other transfer go on, so look at them all again.
            if transfer.ended:
                self._retire(transfer)
                waiting = deque(self.started)
        self._may_read_more = False
        return None

    def finish_job(self, job: Job, now: float) -> None:
        """Take back a job that has run."""
        side = self.started.get(job.owner)
        if not (job.ran and side and side.finish_job(job, now)):
            raise LocalProtocolError("finish_job needs a job of this session that has just run")

    def handle_timer(self, now: float) -> None:
        """Act on the deadlines that have passed."""
        self._may_read_more = False
        for side in self.started.values():
            side.handle_timer(now)

    def next_deadline(self) -> float | None:
        """Return when `handle_timer` and `next_job` are next needed, which may be in the past."""
        if self._may_read_more:
            return self._advanced_at
        return earliest(*[side.next_deadline() for side in self.started.values()])

    def _open_sink(self, offer: Offer) -> Sink:
        assert self._inbox
        return self._inbox(offer)

    def _earlier_attempts(self, new: Transfer) -> list[Transfer]:
        """Return the abandoned transfers of the same name that are still cleaning up."""
        return [
            old
            for old, side in self.started.items()
            if (old.name, old.sending) == (new.name, new.sending) and side.given_up()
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
        """Every transfer of this session. The set is made late, as most sessions move no file."""
        return WeakSet()

    def _share(self, transfer: Transfer, window: float, now: float) -> int:
        """Return an incoming file's part of the window, in whole bytes."""
        others = [side for side in self._incoming() if side.transfer is not transfer]
        most = self._limits.max_window_size
        share = int(min(window, most)) // (1 + sum(side.wants_credit(now) for side in others))
        taken = sum(side.transfer.credit for side in others)
        if self.account:
            needed = max(min(share, transfer.size - transfer.offset), transfer.credit)
            if (spared := self.account.credit(taken + needed)) < taken + needed:
                most = min(most, max(spared, taken + _LOW_MEMORY_CREDIT))
        free = most - taken
        # Credit cannot be taken back, so a new file may find none free. It still gets a little.
        return max(1, min(share, max(free, _LEAST_CREDIT)))

    def _retire(self, transfer: Transfer) -> None:
        """Forget a transfer that has ended, start the next in the queue and report the outcome."""
        transfer.ended = True
        self.started.pop(transfer, None)
        self._start_queued()
        if self.account:
            self.account.on_end(transfer)
        if transfer.file:
            self._finished_bytes += transfer.size + 1
            self._context.emit(FileDone(transfer, transfer.file))
        else:
            assert transfer.error
            self._context.emit(FileFailed(transfer, transfer.error))

    def _stop(self, transfer: Transfer, error: TransferError) -> None:
        if side := self._queued.pop(transfer, None):
            # It has nothing to clean up, so it ends without waiting for its turn.
            self._never_started.append(transfer)
        if side := side or self.started.get(transfer):
            side.stop(error)

    def _start_queued(self) -> None:
        room = self._limits.max_transfers - sum(transfer.sending for transfer in self.started)
        for _ in range(min(room, len(self._queued))):
            self.started.update([self._queued.popitem(last=False)])
