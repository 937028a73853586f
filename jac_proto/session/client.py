"""The client's side of a JAC session."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeAlias, TypedDict, Unpack

from jac_proto.errors import ConnectionLost, LimitExceeded, LocalProtocolError, SessionError
from jac_proto.jsontext import check_shape, dumps_exact
from jac_proto.model import Effort, Module, ToolCall, ToolSpec
from jac_proto.session.base import Closed, Session
from jac_proto.session.options import SessionOptions
from jac_proto.session.reasoning import resolve
from jac_proto.session.result import TurnError, TurnResult
from jac_proto.session.states import DECLARED, IDLE, READY, REPLYING
from jac_proto.transfer.events import FileEvent
from jac_proto.transfer.storage import Source
from jac_proto.transfer.transfer import Transfer
from jac_proto.wire.codec import Malformed, decode, encode
from jac_proto.wire.codes import CAP_CANCEL, CAP_FILES, VERSION, Code
from jac_proto.wire.messages import (
    AssistantChunk,
    AssistantDone,
    ErrorMessage,
    Message,
    Reasoning,
    SessionDeclare,
    SessionEnd,
    SessionReady,
    ToolEntry,
    ToolOutput,
    ToolUpdate,
    TurnCancel,
    Unknown,
    UserMessage,
    has_cap,
)

TurnEvent: TypeAlias = AssistantChunk | ToolCall | AssistantDone | ErrorMessage | Unknown
ClientEvent: TypeAlias = SessionReady | TurnEvent | FileEvent | Closed

_ALWAYS_JSON = (str, int, type(None))
_RECORD_SIZE = 512  # Roughly what a turn's result keeps for a call or a file, beyond its text.


class Context(TypedDict, total=False):
    """What a client declares, besides its tools."""

    model: str | None
    environment: Mapping[str, Any] | None
    modules: Iterable[Module]
    effort: Effort | None
    depth: int | None
    expose: Literal["always", "on_done", "never"] | None


class ClientOptions(Context, SessionOptions, total=False):
    """The settings of a client session."""

    tools: Iterable[ToolSpec]


class ClientSession(Session[ClientEvent]):
    """A client over whole WebSocket messages. Make it when the WebSocket opens; it declares."""

    role = "client"

    def __init__(self, now: float, **options: Unpack[ClientOptions]) -> None:
        reasoning = Reasoning(
            options.pop("expose", None), options.pop("effort", None), options.pop("depth", None)
        )
        environment = options.pop("environment", None)
        declare = SessionDeclare(
            VERSION,
            options.pop("model", None),
            None if environment is None else dict(environment),
            _entries(options.pop("tools", ())),
            tuple(options.pop("modules", ())),
            reasoning,
            [CAP_FILES],
        )
        super().__init__(now, options)
        self.ready: SessionReady | None = None
        """The server's `session.ready`, once it has come."""
        self._turn: TurnResult | None = None
        self._calls: set[str] = set()
        self._expired: dict[str, None] = {}
        self._cancelled = False
        self._held = False
        try:
            resolve(reasoning)
        except Malformed as error:
            raise LocalProtocolError(str(error)) from None
        self._outbox.append(self._checked(declare, declare.environment))
        self._move("session.declare")
        self._setup["declare"] = self._outbox[0]
        self._open(now)

    def send_message(
        self, content: str, now: float, attachments: Iterable[Transfer] = ()
    ) -> TurnResult:
        """Open a turn. `attachments` are finished uploads. The result fills as events come."""
        self._require_ready()
        if not isinstance(content, str):
            raise LocalProtocolError(f"a message must be a str, not {type(content).__name__}")
        ids = tuple(map(self._attachment_id, attachments))
        text = self._checked(UserMessage(content, ids or None))
        if not self._move_turn("user.message"):
            raise LocalProtocolError("a turn is open; read it to its end or cancel it first")
        self._command(text, now)
        self._turn, self._cancelled, self._waiting_since = TurnResult(), False, now
        return self._turn

    def send_tool_output(
        self, call_id: str, output: Any, now: float, *, is_error: bool = False
    ) -> None:
        """Answer a `ToolCall`. An answer that comes after the end of its turn is dropped."""
        if call_id not in self._calls:
            if call_id in self._expired:
                return
            raise LocalProtocolError(f"no tool call {call_id!r} waits for an output")
        message = ToolOutput(call_id, output, bool(is_error) or None)
        self._command(self._checked(message, output), now)
        self._calls.remove(call_id)
        self._waiting_since = now
        if not self._calls:
            self._move_turn("last tool.output")

    def update_tools(
        self, now: float, add: Iterable[ToolSpec] = (), remove: Iterable[str] = ()
    ) -> None:
        """Change the tools from the next round on."""
        self._require_ready()
        if isinstance(remove, str):
            raise LocalProtocolError("`remove` takes a list of names, not one name")
        self._command(self._checked(ToolUpdate(_entries(add), tuple(remove))), now)

    def cancel_turn(self, now: float) -> bool:
        """Give up the open turn, if there is one. Its tool calls then need no answer from you.

        Read on until it ends. False if the server cannot cancel, so that it runs its course.
        """
        if self._turn and not self._cancelled:
            self._note("cancel", now)
            self._cancelled = True
            if self._may_cancel():
                self._send(TurnCancel())
            self._decline_calls(now)
        return self._turn is not None and self._may_cancel()

    def _may_cancel(self) -> bool:
        return bool(self.ready and has_cap(self.ready.server_caps, CAP_CANCEL))

    def _decline_calls(self, now: float) -> None:
        """A server that cannot cancel would wait for these outputs, so it gets errors."""
        calls = sorted(self._calls)
        if not self._may_cancel():
            for call_id in calls:
                self._send(ToolOutput(call_id, "the user has cancelled this turn", True))
        self._expire_calls()
        self._waiting_since = now
        if calls:
            self._move_turn("last tool.output")

    def send_file(self, source: Source, now: float) -> Transfer:
        """Queue a file. It is offered when the limit on transfers allows."""
        if self.ready and not has_cap(self.ready.server_caps, CAP_FILES):
            raise LocalProtocolError(f"the server does not list {CAP_FILES}")
        return super().send_file(source, now)

    def hold(self, held: bool, now: float) -> None:
        """Say that you have stopped reading, or started again. Waits for the peer pause too."""
        self._note("hold", now, bool(held))
        self._held, self._waiting_since = held, now
        self._files.hold(held, now)

    def _command(self, text: bytes, now: float) -> None:
        if self._trace:
            self._trace.add("send", now, text)
        self._outbox.append(text)

    def _checked(self, message: Message, value: Any = None) -> bytes:
        """The JSON of `message`, which holds the user's `value`, if the server could read it."""
        try:
            if not isinstance(value, _ALWAYS_JSON):
                dumps_exact(value)
            text = encode(message)
            if len(text) > self.limits.max_message_size:
                raise self.limits.exceeded("max_message_size")
            check_shape(text, self.limits)
            if type(message) in (SessionDeclare, ToolUpdate):
                decode(text.decode(), self.limits)  # A wrong type would cost the whole session.
        except (TypeError, ValueError, LimitExceeded, Malformed) as error:
            raise LocalProtocolError(str(error)) from None
        return text

    def _attachment_id(self, upload: Transfer) -> int:
        ours = isinstance(upload, Transfer) and self._files.owns(upload) and upload.sending
        if ours and upload.file and upload.transfer_id:
            return upload.transfer_id
        raise LocalProtocolError(f"{upload!r} is not an upload that finished in this session")

    # The server's messages

    def _on_chunks(self, chunks: list[AssistantChunk], now: float) -> None:
        self._events += chunks
        self._waiting_since = now
        if turn := self._turn:
            turn._add_chunks(chunks)
            self._check_size(turn, now)

    def _receive(self, message: Any, data: str | bytes | bytearray, now: float) -> None:
        if self.state is READY:
            # Any message ends a silence: a turn may be waiting to offer a file behind others.
            self._waiting_since = now
        super()._receive(message, data, now)

    def _on_message(self, message: Message, now: float) -> None:
        if isinstance(message, SessionReady):
            if not self._move("session.ready"):
                return self._fail(Code.OUT_OF_ORDER, "session.ready came twice", now)
            self.ready = message
        self._events.append(message)
        if (turn := self._turn) and isinstance(message, ToolCall):
            self._on_call(turn, message, now)
        elif turn and isinstance(message, AssistantDone):
            self._move_turn("assistant.done")
            turn.done = turn.last_event = message
            turn.usage = message.usage
            self._forget_turn()

    def _on_call(self, turn: TurnResult, call: ToolCall, now: float) -> None:
        if call.call_id in self._calls:
            self._events.pop()
            return self._fail(Code.MALFORMED, "tool.call: this `call_id` is already waiting", now)
        if len(self._calls) >= self.limits.max_tools:
            self._events.pop()
            return self._fail(Code.LIMIT, str(self.limits.exceeded("max_tools")), now)
        self._move_turn("tool.call")
        self._calls.add(call.call_id)
        turn.tool_calls.append(call)
        turn._size += len(call.raw or "") + _RECORD_SIZE
        if self._cancelled:
            self._decline_calls(now)
        self._check_size(turn, now)

    def _on_offer(self, transfer: Transfer) -> None:
        if turn := self._turn:
            turn.transfers.append(transfer)
            turn._size += _RECORD_SIZE
            self._check_size(turn, transfer._now)

    def _check_size(self, turn: TurnResult, now: float) -> None:
        if turn._size > self.limits.max_output_size:
            self._fail(Code.LIMIT, str(self.limits.exceeded("max_output_size")), now)

    def _receive_error(self, error: ErrorMessage, now: float) -> None:
        if self.state is DECLARED and error.scope != "message":
            # With no turn to end, it can only be the answer to our declare.
            self._close(Closed(SessionError(error.code, error.message)), now)
        else:
            super()._receive_error(error, now)

    def _on_turn_error(self, error: ErrorMessage, now: float) -> None:
        assert self._turn
        self._events.append(error)
        self._turn.last_event = error
        self._turn.error = TurnError(error.code, error.message, self._turn)
        self._turn.usage = error.usage or self._turn.usage
        self._forget_turn()

    def _on_close(self, closed: Closed, now: float) -> None:
        if self._turn:
            why = f": {closed.reason}" if closed.reason else ""
            self._turn.error = closed.cause or ConnectionLost(f"the session ended in mid-turn{why}")
            self.turn_state = IDLE
            self._forget_turn()

    def _forget_turn(self) -> None:
        self._turn = None
        self._expire_calls()

    def _expire_calls(self) -> None:
        self._expired.update(dict.fromkeys(self._calls))
        self._calls.clear()
        while len(self._expired) > self.limits.max_tools:
            del self._expired[next(iter(self._expired))]

    def _deadline(self) -> float | None:
        if self.state is DECLARED:
            return self._waiting_since + self.limits.ready_timeout
        if self.turn_state is REPLYING and not self._held:
            return self._waiting_since + self.limits.silence_timeout
        return None

    def _on_deadline(self, now: float) -> None:
        limit = "ready_timeout" if self.state is DECLARED else "silence_timeout"
        text = f"the server is silent: {self.limits.exceeded(limit)}"
        self._send(SessionEnd(text))
        self._close(Closed(ConnectionLost(text)), now)


def _entries(tools: Iterable[ToolSpec]) -> tuple[ToolEntry, ...]:
    specs = tuple(tools)
    for spec in specs:
        if not (isinstance(spec, ToolSpec) and spec.name):
            raise LocalProtocolError(f"{spec!r} is not a named ToolSpec; use Tool(function).spec")
    return tuple(ToolEntry("function", spec) for spec in specs)
