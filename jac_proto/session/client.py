"""The client's side of a JAC session."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict, Unpack

import attrs

from jac_proto._support.jsontext import check_shape, dumps_exact
from jac_proto._support.redaction import Redactor
from jac_proto.errors import LimitExceeded, LocalProtocolError
from jac_proto.model import Effort, Module, StoredFile, ToolCall, ToolSpec
from jac_proto.session.base import MessageSession
from jac_proto.session.channel import Closed
from jac_proto.session.client_turn import ClientTurn, Mailbox, TurnResult
from jac_proto.session.extensions import with_caps
from jac_proto.session.options import SessionOptions, resolve
from jac_proto.session.tool_messages import attach
from jac_proto.session.turn_queue import ClientTurns
from jac_proto.tools.output import SCALARS, take_apart, unsendable
from jac_proto.transfer.transfer import FileEvent, Transfer
from jac_proto.wire.chunk import ChunkReader
from jac_proto.wire.codec import Malformed, decode, encode
from jac_proto.wire.codes import CAP_ATTACHMENTS, CAP_FILES, CAP_HISTORY, CAP_INSTRUCTIONS, VERSION
from jac_proto.wire.messages import (
    DECLARED,
    AssistantChunk,
    AssistantDone,
    Attachment,
    ErrorMessage,
    Reasoning,
    SessionDeclare,
    SessionReady,
    ToolEntry,
    ToolOutput,
    ToolUpdate,
    Unknown,
    UserMessage,
    WireMessage,
    has_cap,
)

TurnEvent: TypeAlias = AssistantChunk | ToolCall | AssistantDone | ErrorMessage | Unknown
ClientEvent: TypeAlias = SessionReady | TurnEvent | FileEvent | Closed

_ALWAYS_JSON = (str, int, type(None))


class Context(TypedDict, total=False):
    """What a client declares, besides its tools."""

    model: str | None
    instructions: str | None
    """What the model should do throughout: its system prompt."""
    history: Mapping[str, Any] | None
    """An earlier session's `history`, to carry on from."""
    environment: Mapping[str, Any] | None
    modules: Iterable[Module]
    effort: Effort | None
    depth: int | None
    expose: Literal["always", "on_done", "never"] | None


class ClientOptions(Context, SessionOptions, total=False):
    """The settings of a client session."""

    tools: Iterable[ToolSpec]


class ClientSession(MessageSession[ClientEvent]):
    """A client over whole WebSocket messages. It declares by itself.

    Make it when the WebSocket opens. Or make it earlier with `opened=False`, and call `open` then.
    """

    _turns: ClientTurns

    def __init__(
        self, now: float, *, opened: bool = True, **options: Unpack[ClientOptions]
    ) -> None:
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
            list(with_caps((CAP_FILES,), options.pop("caps", None))),
            options.pop("instructions", None) or None,
        )
        past = options.pop("history", None)
        super().__init__("client", ClientTurns, now, options)
        self._turns.offered = tuple([entry.spec.name for entry in declare.tools if entry.spec])
        self._chunks = ChunkReader(self.limits)
        try:
            resolve(reasoning)
        except Malformed as error:
            raise LocalProtocolError(str(error)) from None
        if past is not None and (past := self._turns.past.restore(past))["items"]:
            declare = attrs.evolve(declare, history=past)
            self._turns.needs += (CAP_HISTORY,)
        if declare.instructions:
            self._turns.needs += (CAP_INSTRUCTIONS,)
        self._channel.send(declare, self._checked(declare, declare.environment))
        if opened:
            self.open(now)

    def open(self, now: float, secrets: Redactor | None = None) -> None:
        """The WebSocket has opened. `secrets` are hidden if the server quotes them."""
        self._dispatcher.secrets = secrets or Redactor()
        self._open(now, declare=self._channel.outbox[0])

    @property
    def ready(self) -> SessionReady | None:
        """The server's `session.ready`, once it has come."""
        return self._turns.ready

    @property
    def history(self) -> dict[str, Any]:
        """The conversation so far as plain JSON, from which a later session can carry on.

        A turn that is open, or was cut off, counts as far as it has come. Raises LimitExceeded.
        """
        return self._turns.history()

    def receive_messages(self, messages: Sequence[str | bytes | bytearray], now: float) -> bool:
        """Take several messages that arrived together. True if they brought only chunks.

        Then there is nothing to do but read those: no output, job or earlier deadline.
        """
        channel, done = self._channel, 0
        while done < len(messages) and not channel.closed:
            turn = self._turns.open
            rest = map(messages.__getitem__, range(done, len(messages))) if done else messages
            if turn and turn.whole and (chunks := self._chunks.read(rest)):
                if channel.trace:
                    channel.trace.received_chunks(chunks, now)
                if turn.add_chunks(chunks, now) and len(chunks) == len(messages):
                    return True
                done += len(chunks)
            else:
                if channel.state is not DECLARED:
                    # Any message ends a silence: a turn may wait to offer a file behind others.
                    channel.waiting_since = now
                self._dispatcher.receive(messages[done], now)
                done += 1
        self._settle(now)
        return False

    def send_message(
        self,
        content: str,
        now: float,
        attachments: Iterable[Transfer] = (),
        *,
        mailbox: Mailbox | None = None,
        timeout: float | None = None,
    ) -> TurnResult:
        """Start a turn, after any earlier ones. The result fills as events come.

        `attachments` are finished uploads. A `mailbox` gets this turn's events, apart from others.
        Unless it and its files have ended within `timeout` seconds, it is cancelled and fails.
        """
        self._channel.require_ready()
        if not isinstance(content, str):
            raise LocalProtocolError(f"a message must be a str, not {type(content).__name__}")
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise LocalProtocolError(f"a timeout must be a positive number, not {timeout!r:.80}")
        uploads = [self._attachment(upload) for upload in attachments]
        message = UserMessage(content, tuple([number for number, _ in uploads]) or None)
        files = tuple([file for _, file in uploads])
        turn = ClientTurn(self._channel, message, self._checked(message), files, mailbox)
        self._turns.add(turn, now, None if timeout == math.inf else timeout)
        return turn.result

    def send_tool_output(
        self, call_id: str, output: Any, now: float, *, is_error: bool = False
    ) -> None:
        """Answer a `ToolCall`. An answer that comes after the end of its turn is dropped.

        `output` is whatever a tool may return, with any file in memory.
        """
        if self._turns.awaits(call_id):
            value, parts = (output, None) if type(output) in SCALARS else self._split(output)
            message = ToolOutput(call_id, value, bool(is_error) or None, parts)
            self._turns.answered(message, self._command(message, value, now), now)

    def send_tool_outcome(self, call_id: str, output: Any, is_error: bool, now: float) -> None:
        """Like `send_tool_output`, but the model is told if `output` cannot be sent."""
        try:
            self.send_tool_output(call_id, output, now, is_error=is_error)
        except LocalProtocolError as error:
            self.send_tool_output(call_id, unsendable(error), now, is_error=True)

    @property
    def update_unseen(self) -> bool:
        """Whether the calls that come now were made with the tools from before `update_tools`."""
        return self._turns.update_unseen

    def update_tools(
        self, now: float, add: Iterable[ToolSpec] = (), remove: Iterable[str] = ()
    ) -> None:
        """Change the tools from the next round on."""
        self._channel.require_ready()
        if isinstance(remove, str):
            raise LocalProtocolError("`remove` takes a list of names, not one name")
        self._command(ToolUpdate(_entries(add), tuple(remove)), None, now)
        self._turns.update_unseen = True

    def cancel_turn(self, now: float, turn: TurnResult | None = None) -> bool:
        """Give up `turn`, or the open one. Its tool calls then need no answer from you.

        Read on until it ends. False if the server cannot cancel, so that it runs its course.
        """
        return self._turns.cancel(turn, now)

    def abandon_turn(self, turn: TurnResult, now: float, abandoned: bool = True) -> None:
        """Let `turn` run on, but cancel it as soon as a later one waits for it."""
        self._turns.abandon(turn, abandoned, now)

    def hold(self, held: bool, now: float) -> None:
        """Say that you have stopped reading, or started again. Waits for the peer pause too."""
        self._channel.note("hold", now, bool(held))
        self._turns.held, self._channel.waiting_since = held, now
        self._transfers.hold(held, now)

    def _split(self, output: Any) -> tuple[Any, tuple[Attachment, ...] | None]:
        try:
            parts = tuple(map(attach, (returned := take_apart(output)).attachments()))
        except ValueError as error:
            raise LocalProtocolError(str(error)) from None
        if parts and not (self.ready and has_cap(self.ready.server_caps, CAP_ATTACHMENTS)):
            text = f"it holds an image or a file, and the server does not list {CAP_ATTACHMENTS}"
            raise LocalProtocolError(text)
        return returned.value, parts or None

    def _command(self, message: WireMessage, value: Any, now: float) -> bytes:
        text = self._checked(message, value)
        self._channel.note("send", now, text)
        self._channel.send(message, text)
        return text

    def _checked(self, message: WireMessage, value: Any = None) -> bytes:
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

    def _attachment(self, upload: Transfer) -> tuple[int, StoredFile]:
        ours = isinstance(upload, Transfer) and self._transfers.owns(upload) and upload.sending
        if ours and upload.file and upload.transfer_id:
            return upload.transfer_id, upload.file
        raise LocalProtocolError(
            f"{upload!r} is not an upload that finished in this session;"
            " attach the Transfer that send_file gave"
        )


def _entries(tools: Iterable[ToolSpec]) -> tuple[ToolEntry, ...]:
    specs = tuple(tools)
    for spec in specs:
        if not (isinstance(spec, ToolSpec) and spec.name):
            raise LocalProtocolError(f"{spec!r} is not a named ToolSpec; use Tool(function).spec")
    return tuple(ToolEntry("function", spec) for spec in specs)
