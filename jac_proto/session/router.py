"""The inside of a session in either role: where each message goes, and how the session closes."""

import hashlib
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import attrs

from jac_proto.errors import (
    JacError,
    LimitExceeded,
    LocalProtocolError,
    RemoteProtocolError,
    SessionError,
)
from jac_proto.limits import DEFAULT_LIMITS
from jac_proto.pacing import RateMeter
from jac_proto.session.options import SessionOptions
from jac_proto.session.states import IDLE, NEW, READY, SESSION, TURN
from jac_proto.transfer.events import FileEvent
from jac_proto.transfer.storage import Source
from jac_proto.transfer.transfer import Transfer
from jac_proto.transfer.transfers import Transfers
from jac_proto.transfer.window import AdaptiveWindow
from jac_proto.wire.codec import Malformed, encode, type_of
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

if TYPE_CHECKING:
    from jac_proto.session.recorder import Recorder

NORMAL_CLOSE = 1000
_FRAMES = FrameCodec()


@attrs.frozen
class Closed:
    """The last event. `cause` is None after a proper `session.end`, which may give a `reason`."""

    cause: JacError | None = None
    reason: str | None = None


class Router(ABC):
    """A session's state, and the rules that both roles share."""

    role: str
    """`client` or `server`."""
    _trace: "Recorder | None" = None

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
        self._recorder = options.get("trace")
        self._setup: dict[str, Any] = {
            "inbox": options.get("inbox") is not None,
            "text_data": bool(self._text_data),
        }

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

    def _on_offer(self, transfer: Transfer) -> None:  # noqa: B027
        """The peer has offered a file."""

    def _on_file_event(self, event: FileEvent) -> None:
        self._events.append(event)

    def _on_limit(self, error: LimitExceeded, name: str | None, now: float) -> None:
        """A message, of the type `name` if that is known, has gone past a limit."""
        self._fail(Code.LIMIT, str(error), now)

    def _settle(self, now: float) -> None:
        """Do what was only waiting for other work to finish."""
        if self._ending and not self.closed and not self._busy():
            self._end_now(self._ending, now)

    def _end_now(self, ending: SessionEnd, now: float) -> None:
        self._send(ending)
        self._close(Closed(None, ending.reason), now)

    def _busy(self) -> bool:
        return bool(self._files.started)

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

    def _add_file(self, source: Source, now: float) -> Transfer:
        transfer = self._files.add(source, now)
        if self._trace:
            self._trace.sending(transfer, source)
        return transfer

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
            self._note("closed", now, self.close_code, closed.cause and str(closed.cause))
            self._on_close(closed, now)
            self._files.close(str(closed.cause or "the session ended"))
            self._after_close(now)

    def _after_close(self, now: float) -> None:  # noqa: B027
        """Where a connection closes its WebSocket."""

    def _note(self, kind: str, now: float, *fields: Any) -> None:
        if self._trace:
            self._trace.add(kind, now, *fields)

    def _open(self, now: float) -> None:
        """The WebSocket is open: the wait for the peer starts, and so does the trace."""
        self._waiting_since = now
        if self._recorder:
            self._trace, window = self._recorder, self._files.window
            self._setup |= {"role": self.role, "window": (type(window).__name__, window.size)}
            self._trace.start(now, self.limits, self._setup)
        del self._setup

    # Routing

    def _receive_chunks(self, chunks: list[AssistantChunk], now: float) -> None:
        if self._trace:
            self._trace.received_chunks(chunks, now)
        if self.state is READY:
            self._on_chunks(chunks, now)
        else:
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
            self._on_limit(message, type_of(data) if isinstance(data, str) else None, now)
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
        data, frames = [], []
        if self._files.started and not self.closed:
            texts += map(encode, self._files.acks())
            data = list(self._files.chunks(budget))
        if self._trace:
            self._trace.sent(texts, data, budget)
        for transfer_id, offset, chunk in data:
            if self._text_data:
                texts.append(encode(FileData(transfer_id, offset, bytes(chunk))))
            else:
                frames.append((self._frames.header(transfer_id, offset, len(chunk)), chunk))
        return texts, frames
