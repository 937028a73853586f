"""The client's side of a JAC session, over whole WebSocket messages.

This module has the commands that an application gives. It checks each one before anything is sent,
so a wrong command raises and changes nothing. `turn_queue` acts on the server's messages.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict, Unpack, cast

import attrs

from jac_proto._support.jsontext import dumps_exact, parse
from jac_proto._support.redaction import Redactor
from jac_proto._support.request_ids import RequestIds, valid_request_id, valid_traceparent
from jac_proto.errors import ConnectionLost, LocalProtocolError
from jac_proto.limits import DEFAULT_LIMITS
from jac_proto.model import Effort, Image, Module, StoredFile, ToolCall, ToolSpec, Usage
from jac_proto.session.attachments import attach, named
from jac_proto.session.base import MessageSession
from jac_proto.session.channel import Channel, Closed
from jac_proto.session.client_turn import ClientTurn, TurnResult
from jac_proto.session.declaration import Declaration
from jac_proto.session.extensions import with_caps
from jac_proto.session.files import Files
from jac_proto.session.history import ClientHistory
from jac_proto.session.mailbox import Mailbox
from jac_proto.session.options import SessionOptions, option_fault, resolve
from jac_proto.session.reconnect import (
    DIALLING,
    LEAVING,
    ConnectionWanted,
    Reconnected,
    Reconnector,
)
from jac_proto.session.tool_messages import result_of
from jac_proto.session.turn_queue import ClientTurns
from jac_proto.tools import Toolbox, ToolOutcome, ToolRunner
from jac_proto.tools.output import SCALARS, ToolRan, is_image_url, take_apart, unsendable
from jac_proto.transfer.transfer import FileEvent, Transfer
from jac_proto.wire.chunk import ChunkReader
from jac_proto.wire.codec import Malformed, encode, encode_checked
from jac_proto.wire.codes import CAP_ATTACHMENTS, CAP_FILES, CAP_IDS, CAP_RESUME, VERSION
from jac_proto.wire.messages import (
    DECLARED,
    AssistantChunk,
    AssistantDone,
    Attachment,
    ErrorMessage,
    Reasoning,
    SessionCompact,
    SessionDeclare,
    SessionReady,
    ToolEntry,
    ToolOutput,
    ToolUpdate,
    Unknown,
    UserMessage,
    WireMessage,
)

TurnEvent: TypeAlias = (
    AssistantChunk | ToolCall | ToolRan | Usage | AssistantDone | ErrorMessage | Unknown
)
"""An event that can come during a turn. A `Usage` is that of the reply whose calls follow it."""
ClientEvent: TypeAlias = (
    SessionReady | TurnEvent | FileEvent | ConnectionWanted | Reconnected | Closed
)
"""Any event of a client session."""
Attachable: TypeAlias = Transfer | StoredFile | Image
"""What can go with a user's message: a finished upload, the file that one gave, or an image."""


class Context(TypedDict, total=False):
    """What a client declares, besides its tools."""

    model: str | None
    """The name of the model to use."""
    instructions: str | None
    """The model's system prompt."""
    history: Mapping[str, Any] | None
    """An earlier session's `history`, to carry on from."""
    environment: Mapping[str, Any] | None
    """Any JSON object, as more context for the model."""
    modules: Iterable[Module]
    """Source code, as more context for the model."""
    effort: Effort | None
    """How hard the model thinks: `minimal`, `low`, `medium` (the default) or `high`."""
    depth: int | None
    """The effort as a number from 0 to 8. It wins over `effort`."""
    expose: Literal["always", "on_done", "never"] | None
    """When the thinking is sent: `always` as it comes, `on_done`, or `never` (the default)."""
    options: Mapping[str, Any] | None
    """Settings such as `temperature`, which the model finds in `ModelRequest.options`."""


class ClientOptions(Context, SessionOptions, total=False):
    """The keyword options of `ClientSession` and `ClientConnection`."""

    tools: Iterable[ToolSpec] | Toolbox
    """The tools to declare. A turn that has a `runner` needs a `Toolbox` here."""
    reconnect: bool | Literal["always"]
    """True to go on over a new connection when one is lost, if the server can resume.

    With `"always"`, a session with any other server is restored from its history. In the core the
    default is False, because your loop has to act on `ConnectionWanted`.
    """


class ClientSession(MessageSession[ClientEvent]):
    """A JAC client over whole WebSocket messages. It sends its `session.declare` by itself.

    Args:
        now: The time, in seconds on any clock that does not go back.
        opened: Pass False to make the session before the WebSocket opens, and call `open` then.

    Keyword Args:
        tools (Iterable[ToolSpec] | Toolbox): A `ToolSpec` for each tool, or a `Toolbox` if a
            `ToolRunner` is to run them.
        model (str): The name of the model to use.
        instructions (str): The model's system prompt.
        history (Mapping[str, Any]): An earlier session's `history`, to carry on from.
        environment (Mapping[str, Any]): Any JSON object, as more context for the model.
        modules (Iterable[Module]): Source code, as more context for the model.
        effort (str): How hard the model thinks: `minimal`, `low`, `medium` (the default) or `high`.
        depth (int): The effort as a number from 0 to 8. It wins over `effort`.
        expose (str): When the thinking is sent: `always`, `on_done` or `never` (the default).
        options (Mapping[str, Any]): Settings for the model, such as `temperature`.
        reconnect (bool | str): True or `"always"` to outlive a connection. Act on each
            `ConnectionWanted` event then: call `open` with a new WebSocket, or `receive_close`.
        limits (Limits): The sizes and timeouts.
        inbox (Inbox): A plain function from an `Offer` to a `Sink`. Without it, every offer is
            refused.
        window (Window): The policy for incoming files. The default is a new `AdaptiveWindow`.
        frames (FrameCodec): The layout of binary file data.
        text_data (bool): Whether to send file data as base64 text.
        new_hash (Callable[[], Hash]): Makes each transfer's SHA-256.
        trace (Recorder): A `Recorder` for the session.
        caps (Iterable[str]): Capabilities of your own, to declare beside the built-in ones.

    Raises:
        LocalProtocolError: An option has a value that cannot be declared.
        TypeError: An option is unknown.
    """

    _turns: ClientTurns
    _recovery: Reconnector

    def __init__(
        self, now: float, *, opened: bool = True, **options: Unpack[ClientOptions]
    ) -> None:
        reasoning = Reasoning(
            options.pop("expose", None), options.pop("effort", None), options.pop("depth", None)
        )
        environment, tools = options.pop("environment", None), options.pop("tools", ())
        reconnect = options.pop("reconnect", False)
        caps = [
            cap for cap in with_caps((CAP_FILES,), options.pop("caps", None)) if cap != CAP_RESUME
        ]
        declare = SessionDeclare(
            VERSION,
            options.pop("model", None),
            None if environment is None else dict(environment),
            _entries(tools),
            tuple(options.pop("modules", ())),
            reasoning,
            [*caps, CAP_RESUME] if reconnect else caps,
            options.pop("instructions", None) or None,
            options=_model_options(options.pop("options", None)),
        )
        try:
            resolve(reasoning)
        except Malformed as error:
            raise LocalProtocolError(str(error)) from None
        limits, past = options.get("limits", DEFAULT_LIMITS), None
        if (history := options.pop("history", None)) is not None:
            past = ClientHistory(limits)
            history = past.restore(history)
        self._declaration = declaration = Declaration(declare, limits)
        self._always = reconnect == "always"

        def make_role(channel: Channel, files: Files) -> tuple[ClientTurns, Reconnector]:
            toolbox = tools if isinstance(tools, Toolbox) else None
            turns = ClientTurns(channel, files, declaration, toolbox, past)
            return turns, Reconnector(channel, files.transfers, turns, declaration, self._always)

        super().__init__("client", make_role, now, options)
        self._chunks = ChunkReader(self.limits)
        first, *parts = declaration.messages(history)
        self._channel.send(declare, first)
        self._channel.outbox += parts
        if opened:
            self.open(now)

    def open(self, now: float, secrets: Redactor | None = None) -> None:
        """Say that a WebSocket has opened, after `opened=False` or a `ConnectionWanted` event.

        Args:
            now: The time.
            secrets: Hides the credentials in any error of the server's that quotes them.

        Raises:
            LocalProtocolError: The session has a connection already, or has not asked for one.
        """
        channel = self._channel
        if self.ready and not (channel.closed or self.dialling):
            raise LocalProtocolError("the session has not asked for a new connection")
        self._dispatcher.secrets = secrets or Redactor()
        if self.ready and not channel.closed:
            channel.note("open", now)
            self._recovery.open(now)
        elif not self.ready:
            declare = channel.outbox[0]
            if len(channel.outbox) > 1 and self._recorder:  # A replay needs the history whole.
                declare = encode(attrs.evolve(self._declaration.declare, history=self.history))
            self._open(now, declare=declare, **({"always": True} if self._always else {}))

    @property
    def dialling(self) -> bool:
        """Whether a `ConnectionWanted` event still waits for `open` or `receive_close`."""
        return self._recovery.phase is DIALLING and not self.closed

    @property
    def hanging_up(self) -> bool:
        """Whether to close the WebSocket and call `receive_close`, though the session goes on."""
        return self._recovery.phase is LEAVING

    @property
    def patience(self) -> float | None:
        """The seconds of silence after which to give up the WebSocket, or None for the usual."""
        return self._recovery.patience

    @property
    def ready(self) -> SessionReady | None:
        """The server's `session.ready`, once it has come."""
        return self._turns.ready

    @property
    def history(self) -> dict[str, Any]:
        """The conversation so far as plain JSON, from which a later session can carry on.

        A turn that is open, or was cut off, counts as far as it has come.

        Raises:
            LimitExceeded: The conversation has grown too large to keep.
        """
        return self._turns.history()

    def receive_messages(self, messages: Sequence[str | bytes | bytearray], now: float) -> bool:
        """Take several messages that arrived together. This never raises because of the peer.

        Args:
            messages: Whole WebSocket messages, in order.
            now: The time.

        Returns:
            True if they were all chunks of an answer. There is then nothing to do but read the
            events, since there is no new output, job or earlier deadline.
        """
        channel, delivery, done = self._channel, self._delivery, 0
        while done < len(messages) and not channel.closed:
            turn = self._turns.open
            rest = map(messages.__getitem__, range(done, len(messages))) if done else messages
            if (
                turn
                and turn.whole
                and not delivery.suspended
                and (chunks := self._chunks.read(rest))
            ):
                delivery.received += len(chunks)
                if channel.trace:
                    channel.trace.received_chunks(chunks, now)
                if turn.add_chunks(chunks, now) and len(chunks) == len(messages):
                    return True
                done += len(chunks)
            else:
                if channel.state is not DECLARED or self._declaration.has_parts:
                    # File data counts too, since a turn may be waiting for a free transfer slot.
                    channel.waiting_since = now
                self._dispatcher.receive(messages[done], now)
                done += 1
        self._settle(now)
        return False

    def handle_timer(self, now: float) -> None:
        """Act on the deadlines that have passed by `now`. An early or repeated call is harmless."""
        # A trace has a turn only once it is sent. One that waits for a connection is a reason to
        # dial, so the trace shows it as a listener.
        if not (self._turns.queued and self.detached) or self._recovery.listening:
            return super().handle_timer(now)
        self._channel.note("listen", now, True)
        super().handle_timer(now)
        self._channel.note("listen", now, False)

    def send_message(
        self,
        content: str,
        now: float,
        attachments: Iterable[Attachable] = (),
        *,
        options: Mapping[str, Any] | None = None,
        mailbox: Mailbox | None = None,
        timeout: float | None = None,
        runner: ToolRunner | None = None,
        request_id: str | None = None,
        traceparent: str | None = None,
    ) -> TurnResult:
        """Start a turn, after any earlier ones.

        Args:
            content: What the user says.
            now: The time.
            attachments: Finished uploads of this session, files that this user has uploaded in any
                session, and images.
            options: Settings for the model in this turn, on top of the session's `options`.
            mailbox: Gets this turn's events, which then do not appear in `events()`.
            timeout: Seconds after which the turn is cancelled and fails, unless it and its files
                have ended. The time starts now, even if the turn has to wait behind others.
            runner: A new `ToolRunner`. The session adds each of the turn's calls to it, with the
                tools that the model was shown, and cancels it when the turn is cancelled or ends.
            request_id: The id under which the server logs the turn: up to 64 letters, digits, dots,
                hyphens and underscores.
            traceparent: The W3C trace context that the server's work joins. Neither this nor the
                id is sent to a server that does not list `turn.ids`.

        Returns:
            The turn's result, which fills as events come.

        Raises:
            LocalProtocolError: The session is not ready or is over, or an argument is wrong.
        """
        self._channel.require_ready()
        if not isinstance(content, str):
            raise LocalProtocolError(f"a message must be a str, not {type(content).__name__}")
        if runner and not self._turns.toolbox:
            raise LocalProtocolError("a `runner` needs a session whose `tools` are a Toolbox")
        if runner and runner.cancelled:
            raise LocalProtocolError("this `runner` has been cancelled; make one for each turn")
        settings, parts = _model_options(options), [self._attachment(each) for each in attachments]
        ids = self._ids(request_id, traceparent)
        message = UserMessage(content, tuple([sent for sent, _ in parts]) or None, settings, *ids)
        self._turns.require_caps(message)
        text, kept = encode_checked(message, None, self.limits), tuple([p for _, p in parts])
        return self._queue(
            ClientTurn(self._channel, message, text, kept, mailbox, runner), timeout, now
        )

    def compact(
        self,
        now: float,
        *,
        mailbox: Mailbox | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
        traceparent: str | None = None,
    ) -> TurnResult:
        """Have the server replace the older part of the conversation with a summary.

        It is a turn like any other, so it waits behind earlier ones and can be cancelled. `history`
        changes with it. If it fails or is cancelled in time, nothing changes.

        Args:
            now: The time.
            mailbox: Gets this turn's events, as for `send_message`.
            timeout: Seconds after which it is cancelled and fails, as for `send_message`.
            request_id: The id under which the server logs it.
            traceparent: The W3C trace context that the server's work joins.

        Returns:
            The turn's result, whose `text` is the summary at the end.

        Raises:
            LocalProtocolError: The session is not ready or is over, or the server cannot compact.
        """
        self._channel.require_ready()
        self._turns.require_caps(message := SessionCompact(*self._ids(request_id, traceparent)))
        turn = ClientTurn(self._channel, message, encode(message), (), mailbox, None)
        return self._queue(turn, timeout, now)

    def send_tool_output(
        self, call_id: str, output: Any, now: float, *, is_error: bool = False
    ) -> None:
        """Answer a `ToolCall`. An answer that comes after the end of its turn is dropped.

        Args:
            call_id: The call's id.
            output: Anything that a tool may return. A file must be in memory.
            now: The time.
            is_error: Whether to tell the model that the call failed.

        Raises:
            LocalProtocolError: No such call is waiting, the turn's runner is going to answer it,
                or the output cannot be sent.
        """
        if self._turns.awaits(call_id):
            runner = self._turns.open and self._turns.open.runner
            for call in runner.pending if runner else ():
                if call.call_id == call_id:
                    raise LocalProtocolError(f"the session answers calls to {call.name} itself")
            self._send_output(call_id, output, is_error, now)

    def answer_call(self, outcome: ToolOutcome, now: float) -> None:
        """Send an answer from `ToolRunner.finish`, and give the turn a `ToolRan` event.

        If the answer cannot be sent, the model is told why.

        Args:
            outcome: The answer. It is dropped if its turn has ended.
            now: The time.

        Raises:
            LocalProtocolError: No such call is waiting.
        """
        if self._turns.awaits(call_id := outcome.call.call_id):
            try:
                sent = self._send_output(call_id, outcome.output, outcome.is_error, now)
            except LocalProtocolError as error:
                sent = self._send_output(call_id, unsendable(error), True, now)
            if (turn := self._turns.open) and turn.has_reader:
                turn.put(ToolRan(outcome.call, result_of(sent)))

    def update_tools(
        self, now: float, add: Iterable[ToolSpec] | Toolbox = (), remove: Iterable[str] = ()
    ) -> None:
        """Change the tools, from the model's next reply on.

        Args:
            now: The time.
            add: Tools to add, or to put in the place of others with their names. If they are a
                `Toolbox`, its `approve` is ignored and the session's own still applies.
            remove: The names of tools to take away.

        Raises:
            LocalProtocolError: The session is not ready or is over, or an argument is wrong.
        """
        self._channel.require_ready()
        if isinstance(remove, str):
            raise LocalProtocolError("`remove` takes a list of names, not one name")
        update = ToolUpdate(_entries(add), tuple(remove))
        if toolbox := self._turns.toolbox:
            specs = [entry.spec for entry in update.add if entry.spec]
            added = add if isinstance(add, Toolbox) else Toolbox(specs)
            toolbox = toolbox.updated(added, update.remove)
        self._command(update, None, now)
        self._turns.toolbox = toolbox
        self._declaration.update_tools(update)

    def cancel_turn(self, now: float, turn: TurnResult | None = None) -> bool:
        """Cancel a turn and its runner. Its calls then need no answer. Read on until it ends.

        Args:
            now: The time.
            turn: The turn to cancel, by default the open one.

        Returns:
            False if the turn has ended already, or if the server cannot cancel, so that the model
            runs to its end.
        """
        return self._turns.cancel(turn, now)

    def abandon_turn(self, turn: TurnResult, now: float, abandoned: bool = True) -> None:
        """Let a turn run on, but cancel it as soon as a later one waits for it.

        Args:
            turn: The turn that nobody is reading.
            now: The time.
            abandoned: Pass False to undo an earlier call.
        """
        self._turns.abandon(turn, abandoned, now)

    def hold(self, held: bool, now: float) -> None:
        """Say that you have stopped reading from the peer, or started again.

        The timers that wait for the peer pause meanwhile, so that it is not blamed for the silence.

        Args:
            held: True when you stop, and False when you start again.
            now: The time.
        """
        self._channel.note("hold", now, bool(held))
        self._turns.paused, self._channel.waiting_since = held, now
        self._transfers.hold(held or self._delivery.suspended, now)

    def abort(self, now: float) -> None:
        """Close the session at the time `now` as a lost connection would, without reconnecting."""
        if not self.closed:
            cause = ConnectionLost("the connection was aborted")
            self._channel.note("transport", now, str(cause))
            self._channel.close(Closed(cause), now)

    def listen(self, listening: bool, now: float) -> None:
        """Say whether you are waiting for events outside a turn.

        An idle session that has lost its connection asks for a new one only while you are.

        Args:
            listening: True when you begin to wait, and False when you stop.
            now: The time.
        """
        self._channel.note("listen", now, bool(listening))
        self._recovery.listening = listening

    def _ids(self, request_id: str | None, traceparent: str | None) -> RequestIds:
        """Check a turn's ids, and return those to send."""
        if request_id != valid_request_id(request_id):
            raise LocalProtocolError("a request id must match [A-Za-z0-9._-]{1,64}")
        if traceparent is not None and not valid_traceparent(traceparent):
            raise LocalProtocolError("this is not a W3C traceparent")
        known = self._turns.server_has(CAP_IDS)
        return RequestIds(request_id, traceparent) if known else RequestIds(None, None)

    def _queue(self, turn: ClientTurn, timeout: float | None, now: float) -> TurnResult:
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise LocalProtocolError(f"a timeout must be a positive number, not {timeout!r:.80}")
        self._turns.add(turn, now, None if timeout == math.inf else timeout)
        return turn.result

    def _send_output(self, call_id: str, output: Any, is_error: bool, now: float) -> ToolOutput:
        value, parts = (output, None) if type(output) in SCALARS else self._split(output)
        message = ToolOutput(call_id, value, bool(is_error) or None, parts)
        self._turns.answered(message, self._command(message, value, now), now)
        return message

    def _split(self, output: Any) -> tuple[Any, tuple[Attachment, ...] | None]:
        """Return a tool's output as a JSON value, and the images and files that go beside it."""
        try:
            parts = tuple(map(attach, (returned := take_apart(output)).attachments()))
        except ValueError as error:
            raise LocalProtocolError(str(error)) from None
        if parts and not self._turns.server_has(CAP_ATTACHMENTS):
            text = f"it holds an image or a file, and the server does not list {CAP_ATTACHMENTS}"
            raise LocalProtocolError(text)
        return returned.value, parts or None

    def _command(self, message: WireMessage, value: Any, now: float) -> bytes:
        """Check, trace and send `message`. `value` is what the application has put into it."""
        text = encode_checked(message, value, self.limits)
        self._channel.note("send", now, text)
        self._channel.send(message, text)
        return text

    def _attachment(self, given: Attachable) -> tuple[int | Attachment, Image | StoredFile]:
        """Return an attachment as it is sent, and as the history keeps it."""
        part: Image | StoredFile
        if isinstance(given, Transfer) and given.sending and given.file and given.transfer_id:
            part = named(given.file)
            if self._transfers.owns(given):
                return given.transfer_id, part
        elif isinstance(given, StoredFile) and given.data is None:
            part = named(given)
        elif isinstance(given, Image) and is_image_url(given.url) and _is_text(given.detail):
            part = given
        else:
            raise LocalProtocolError(
                f"{given!r:.200} is not an upload that finished; attach what send_file or upload"
                " gave, or an Image with a data:, http: or https: URL"
            )
        return attach(part), part


def _is_text(value: object) -> bool:
    return value is None or isinstance(value, str)


def _model_options(options: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Return a copy of the `options` for a model, or None. Raises LocalProtocolError."""
    if options is None:
        return None
    if not isinstance(options, Mapping):
        raise LocalProtocolError(f"`options` must be a dict, not {type(options).__name__}")
    if fault := option_fault(options):
        raise LocalProtocolError(fault)
    try:
        return cast(dict[str, Any], parse(dumps_exact(dict(options)))) or None
    except ValueError as error:
        raise LocalProtocolError(f"`options`: {error}") from None


def _entries(tools: Iterable[ToolSpec] | Toolbox) -> tuple[ToolEntry, ...]:
    specs = tools.specs if isinstance(tools, Toolbox) else list(tools)
    for spec in specs:
        if not (isinstance(spec, ToolSpec) and spec.name):
            raise LocalProtocolError(f"{spec!r} is not a named ToolSpec; use Tool(function).spec")
    return tuple(ToolEntry("function", spec) for spec in specs)
