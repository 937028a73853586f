"""What both roles of a session do alike: read, route, send, transfer files and close."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypedDict, TypeVar

import attrs

from jac_proto.errors import (
    JacError,
    LimitExceeded,
    LocalProtocolError,
    RemoteProtocolError,
    SessionError,
)
from jac_proto.limits import DEFAULT_LIMITS, MIB, Limits
from jac_proto.pacing import RateMeter, earliest
from jac_proto.session.states import IDLE, NEW, READY, SESSION, TURN
from jac_proto.transfer.events import FileEvent
from jac_proto.transfer.jobs import Hash, Job
from jac_proto.transfer.storage import Inbox, Source
from jac_proto.transfer.transfer import Transfer
from jac_proto.transfer.transfers import Transfers
from jac_proto.transfer.window import AdaptiveWindow, Window
from jac_proto.wire.codec import Malformed, decode, encode
from jac_proto.wire.codes import Code
from jac_proto.wire.frames import FrameCodec
from jac_proto.wire.messages import (
    MESSAGES,
    AssistantChunk,
    ErrorMessage,
    FileData,
    FileMessage,
    FileOffer,
    Message,
    SessionEnd,
    Unknown,
)

EventT = TypeVar("EventT")
NORMAL_CLOSE = 1000
_FRAMES = FrameCodec()


@attrs.frozen
class Closed:
    """The last event. `cause` is None after a proper `session.end`, which may give a `reason`."""

    cause: JacError | None = None
    reason: str | None = None


class SessionOptions(TypedDict, total=False):
    """The settings that both roles take."""

    limits: Limits
    inbox: Inbox | None
    """Where incoming files go. Without one, every offer is rejected."""
    window: Window | None
    """The flow-control policy for incoming files. Adaptive by default."""
    frames: FrameCodec
    """The layout of binary `file.data`."""
    text_data: bool
    """Send `file.data` as base64 text. Both forms are always read."""
    new_hash: Callable[[], Hash]
    """Makes a SHA-256."""


class Session(ABC, Generic[EventT]):
    """A JAC session over whole WebSocket messages."""

    role: str
    """`client` or `server`."""

    def __init__(self, now: float, options: SessionOptions) -> None:
        if unknown := options.keys() - SessionOptions.__optional_keys__:
            raise TypeError(f"unknown option {', '.join(sorted(unknown))}")
        self.limits = options.get("limits", DEFAULT_LIMITS)
        self.state = NEW
        self.turn_state = IDLE
        self.closed: Closed | None = None
        """Set as soon as the session is over. As an event it follows the last file job."""
        self.close_code = NORMAL_CLOSE
        """Once `closed`, send the remaining messages and close the WebSocket with this code."""
        self._frames = options.get("frames", _FRAMES)
        self._text_data = options.get("text_data", False)
        self._events: list[Any] = []
        self._outbox: list[bytes] = []
        self._unread = 0
        self._meter = RateMeter(self.limits.max_control_rate, now)
        self._waiting_since = now
        self._ending: SessionEnd | None = None
        self._reported_close = False
        self._files = Transfers(
            is_client=self.role == "client",
            limits=self.limits,
            inbox=options.get("inbox"),
            window=options.get("window") or AdaptiveWindow(),
            new_hash=options.get("new_hash", hashlib.sha256),
            send=self._send,
            emit=self._on_file_event,
        )

    # Input

    def receive_message(self, message: str | bytes, now: float) -> None:
        """Take one WebSocket message. Never raises because of the peer."""
        self.receive_messages((message,), now)

    def receive_messages(self, messages: Sequence[str | bytes | bytearray], now: float) -> None:
        """Take several messages that arrived together."""
        limits = self.limits
        chunks: list[AssistantChunk] = []  # A run of them is handled in one go, for speed.
        for data in messages:
            try:
                if len(data) > limits.max_message_size:
                    raise limits.exceeded("max_message_size")
                message: Any = (
                    decode(data, limits) if isinstance(data, str) else self._frames.decode(data)
                )
            except (Malformed, LimitExceeded) as error:
                message = error
            if type(message) is AssistantChunk:
                chunks.append(message)
                continue
            if chunks:
                self._receive_chunks(chunks, now)
                chunks = []
            if self.closed:
                return
            self._receive(message, data, now)
        if chunks:
            self._receive_chunks(chunks, now)
        self._settle(now)

    def receive_close(self, cause: JacError | None, now: float) -> None:
        """The WebSocket has closed: properly if `cause` is None."""
        self._close(Closed(cause), now)

    def handle_timer(self, now: float) -> None:
        """Act on the deadlines that have passed. Harmless when early or repeated."""
        self._files.handle_timer(now)
        if not self.closed and (deadline := self._deadline()) is not None and now >= deadline:
            self._on_deadline(now)
        self._settle(now)

    # Output

    def events(self) -> list[EventT]:
        """What has happened since the last call."""
        events, self._events = self._events, []
        if self.closed and not self._reported_close and not self._files.started:
            self._reported_close = True
            events.append(self.closed)
        return events

    def messages_to_send(self, max_bytes: int = MIB) -> list[str | bytes]:
        """All waiting chat and control, then about `max_bytes` of file data. Call until empty."""
        texts, frames = self._take_output(max_bytes)
        return [*map(bytes.decode, texts), *map(b"".join, frames)]

    def next_deadline(self) -> float | None:
        """When `handle_timer` is next needed."""
        if self.closed:
            return None
        if self._files.started:
            return earliest(self._deadline(), self._files.next_deadline())
        return self._deadline()

    # Commands

    def send_file(self, source: Source, now: float) -> Transfer:
        """Queue a file. It is offered when the limit on transfers allows."""
        self._require_ready()
        return self._files.add(source, now)

    def cancel_transfer(self, transfer: Transfer, now: float, *, keep: bool = False) -> None:
        """End a transfer and delete its partial; with `keep`, interrupt it so that it can resume.

        Too late once the whole file has been sent: the receiver's verdict then stands.
        """
        if not self._files.owns(transfer):
            raise LocalProtocolError("that transfer belongs to another session")
        self._files.stop(transfer, "interrupted" if keep else "cancelled")

    def end(self, now: float, reason: str | None = None, *, wait: bool = True) -> None:
        """Send `session.end`: after running work has finished, or without `wait` at once."""
        self._ending = SessionEnd(reason)
        if not wait:
            self._send(self._ending)
            self._close(Closed(None, reason), now)
        self._settle(now)

    @property
    def ended_here(self) -> bool:
        """Whether `end` has been called."""
        return self._ending is not None

    # File work

    @property
    def transferring(self) -> bool:
        """Whether any transfer is queued, running or cleaning up."""
        return bool(self._files.started)

    def next_job(self, now: float) -> Job | None:
        """File work to run on any thread and give to `finish_job`. Call until None."""
        job = self._files.next_job(now)
        self._settle(now)
        return job

    def finish_job(self, job: Job, now: float) -> None:
        """Take back a job that has run. `next_job` then acts on its result."""
        self._files.finish_job(job, now)

    def run_jobs(self, now: float) -> None:
        """Do all waiting file work here and now. Right for files in memory."""
        while job := self.next_job(now):
            job.run()
            self.finish_job(job, now)

    # For the roles

    @abstractmethod
    def _on_message(self, message: Message, now: float) -> None:
        """Act on a message that only the peer's role sends."""

    @abstractmethod
    def _on_turn_error(self, error: ErrorMessage, now: float) -> None:
        """The peer has sent an error that ends the open turn."""

    @abstractmethod
    def _on_close(self, closed: Closed, now: float) -> None:
        """End the open turn."""

    @abstractmethod
    def _deadline(self) -> float | None:
        """When the wait for the peer runs out."""

    @abstractmethod
    def _on_deadline(self, now: float) -> None:
        """It has run out."""

    def _on_chunks(self, chunks: list[AssistantChunk], now: float) -> None:
        self._receive(chunks[0], "", now)

    def _on_offer(self, transfer: Transfer) -> None:
        """The peer has offered a file."""

    def _on_file_event(self, event: FileEvent) -> None:
        self._events.append(event)

    def _on_limit(self, error: LimitExceeded, text: str | bytes | bytearray, now: float) -> None:
        self._fail(Code.LIMIT, str(error), now)

    def _settle(self, now: float) -> None:
        """Do what was only waiting for other work to finish."""
        if self._ending and not self.closed and not self._busy():
            self.end(now, self._ending.reason, wait=False)

    def _busy(self) -> bool:
        return self.transferring

    def _move(self, trigger: str) -> bool:
        state = SESSION.after(self.state, trigger)
        self.state = state or self.state
        return state is not None

    def _move_turn(self, trigger: str) -> bool:
        state = TURN.after(self.turn_state, trigger)
        self.turn_state = state or self.turn_state
        return state is not None

    def _require_ready(self) -> None:
        if self.state is not READY or self._ending:
            state = "ending" if self.state is READY else self.state.value
            raise LocalProtocolError(f"the session is {state}, not ready")

    def _send(self, message: Message) -> None:
        if not self.closed:
            self._outbox.append(encode(message))

    def _within_rate(self, now: float) -> bool:
        """Count a message that costs us work and brings none. A flood of them ends the session."""
        if not self._meter.allow(now):
            self._fail(Code.LIMIT, str(self.limits.exceeded("max_control_rate")), now)
        return not self.closed

    def _fail(self, code: Code, text: str, now: float) -> None:
        """The peer has broken a rule: tell it, and close."""
        if not self.closed:
            self._send(ErrorMessage(code.value, text, "session"))
            self.close_code = code.value
            self._close(Closed(RemoteProtocolError(code.value, text)), now)

    def _close(self, closed: Closed, now: float) -> None:
        if self._move("close"):
            self.closed = closed
            self._on_close(closed, now)
            self._files.close(str(closed.cause or "the session ended"))
            self._after_close(now)

    def _after_close(self, now: float) -> None:
        """Where a connection closes its WebSocket."""

    # Routing

    def _receive_chunks(self, chunks: list[AssistantChunk], now: float) -> None:
        if self.state is READY:
            self._on_chunks(chunks, now)
        elif not self.closed:
            self._receive(chunks[0], "", now)

    def _receive(self, message: Any, data: str | bytes | bytearray, now: float) -> None:
        known = MESSAGES.get(type(message))
        if known is None:
            return self._receive_other(message, data, now)
        name, sender = known
        if sender == self.role:
            self._fail(Code.OUT_OF_ORDER, f"{name} may come only from the {sender}", now)
        elif isinstance(message, SessionEnd):
            self._close(Closed(None, message.reason), now)
        elif isinstance(message, ErrorMessage):
            self._receive_error(message, now)
        elif not name.startswith("session.") and not self._move("turns and files"):
            self._fail(Code.OUT_OF_ORDER, f"{name} came before the session was ready", now)
        elif sender != "both":
            self._on_message(message, now)
        else:
            self._receive_file_message(message, now)
        if self._outbox and not isinstance(message, FileData):
            self._unread += 1
            if self._unread > self.limits.max_unread_replies:
                self._fail(Code.LIMIT, str(self.limits.exceeded("max_unread_replies")), now)

    def _receive_other(self, message: Any, data: str | bytes | bytearray, now: float) -> None:
        if isinstance(message, Unknown):
            self._events.append(message)
        elif isinstance(message, Malformed):
            self._fail(Code.MALFORMED, str(message)[:500], now)
        elif isinstance(message, LimitExceeded):
            self._on_limit(message, data, now)
        elif self.state is READY:
            transfer_id, offset, payload = message
            self._files.receive_data(transfer_id, offset, payload, now)
        else:
            self._fail(Code.OUT_OF_ORDER, "file.data came before the session was ready", now)

    def _receive_error(self, error: ErrorMessage, now: float) -> None:
        if error.ends == "session":
            self._close(Closed(SessionError(error.code, error.message)), now)
        elif error.ends == "turn" and self._move_turn("error"):
            self._on_turn_error(error, now)
        elif error.scope != "turn":
            self._events.append(error)

    def _receive_file_message(self, message: FileMessage, now: float) -> None:
        if not isinstance(message, FileOffer):
            return self._files.receive(message, now)
        try:
            transfer = self._files.receive_offer(message, now, refuse=bool(self._ending))
        except Malformed as error:
            return self._fail(Code.MALFORMED, str(error), now)
        if transfer:
            self._on_offer(transfer)
        else:
            self._within_rate(now)

    def _take_output(self, budget: int) -> tuple[list[bytes], list[tuple[bytes, memoryview]]]:
        """Text messages, then binary ones as header and bytes. Chosen now, so chat goes first."""
        texts, self._outbox, self._unread = self._outbox, [], 0
        frames = []
        if self._files.started and not self.closed:
            texts += map(encode, self._files.acks())
            for transfer_id, offset, chunk in self._files.chunks(budget):
                if self._text_data:
                    texts.append(encode(FileData(transfer_id, offset, bytes(chunk))))
                else:
                    frames.append((self._frames.header(transfer_id, offset, len(chunk)), chunk))
        return texts, frames
