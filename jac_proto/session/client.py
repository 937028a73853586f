"""The client's side of a JAC session, over whole WebSocket messages.

This module has the commands that an application gives. It checks each one before anything is sent,
so a wrong command raises and changes nothing. `turn_queue` acts on the server's messages.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, TypeAlias, TypedDict, Unpack

import attrs

from jac_proto._support.jsontext import check_shape, dumps_exact
from jac_proto._support.redaction import Redactor
from jac_proto.errors import LimitExceeded, LocalProtocolError
from jac_proto.limits import DEFAULT_LIMITS
from jac_proto.model import Effort, Module, StoredFile, ToolCall, ToolSpec
from jac_proto.session.base import MessageSession
from jac_proto.session.channel import Closed
from jac_proto.session.client_turn import ClientTurn, TurnResult
from jac_proto.session.extensions import with_caps
from jac_proto.session.history import ClientHistory
from jac_proto.session.mailbox import Mailbox
from jac_proto.session.options import SessionOptions, resolve
from jac_proto.session.tool_messages import attach
from jac_proto.session.turn_queue import ClientTurns
from jac_proto.tools import Toolbox, ToolOutcome, ToolRunner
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
"""An event that can come during a turn."""
ClientEvent: TypeAlias = SessionReady | TurnEvent | FileEvent | Closed
"""Any event of a client session."""

_ALWAYS_JSON = (str, int, type(None))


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


class ClientOptions(Context, SessionOptions, total=False):
    """The keyword options of `ClientSession` and `ClientConnection`."""

    tools: Iterable[ToolSpec] | Toolbox
    """The tools to declare. A turn that has a `runner` needs a `Toolbox` here."""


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

    def __init__(
        self, now: float, *, opened: bool = True, **options: Unpack[ClientOptions]
    ) -> None:
        reasoning = Reasoning(
            options.pop("expose", None), options.pop("effort", None), options.pop("depth", None)
        )
        environment, tools = options.pop("environment", None), options.pop("tools", ())
        declare = SessionDeclare(
            VERSION,
            options.pop("model", None),
            None if environment is None else dict(environment),
            _entries(tools),
            tuple(options.pop("modules", ())),
            reasoning,
            list(with_caps((CAP_FILES,), options.pop("caps", None))),
            options.pop("instructions", None) or None,
        )
        try:
            resolve(reasoning)
        except Malformed as error:
            raise LocalProtocolError(str(error)) from None
        past, needs = None, []
        if (history := options.pop("history", None)) is not None:
            past = ClientHistory(options.get("limits", DEFAULT_LIMITS))
            if (restored := past.restore(history))["items"]:
                declare = attrs.evolve(declare, history=restored)
                needs.append(CAP_HISTORY)
        if declare.instructions:
            needs.append(CAP_INSTRUCTIONS)
        make_turns = partial(
            ClientTurns,
            offered=tuple([entry.spec.name for entry in declare.tools if entry.spec]),
            needs=tuple(needs),
            toolbox=tools if isinstance(tools, Toolbox) else None,
            past=past,
        )
        super().__init__("client", make_turns, now, options)
        self._chunks = ChunkReader(self.limits)
        self._channel.send(declare, self._checked(declare, declare.environment))
        if opened:
            self.open(now)

    def open(self, now: float, secrets: Redactor | None = None) -> None:
        """Say that the WebSocket has opened, if the session was made with `opened=False`.

        Args:
            now: The time.
            secrets: Hides the credentials in any error of the server's that quotes them.
        """
        self._dispatcher.secrets = secrets or Redactor()
        self._open(now, declare=self._channel.outbox[0])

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
                    # File data counts too, since a turn may be waiting for a free transfer slot.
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
        runner: ToolRunner | None = None,
    ) -> TurnResult:
        """Start a turn, after any earlier ones.

        Args:
            content: What the user says.
            now: The time.
            attachments: Uploads of this session that have finished.
            mailbox: Gets this turn's events, which then do not appear in `events()`.
            timeout: Seconds after which the turn is cancelled and fails, unless it and its files
                have ended. The time starts now, even if the turn has to wait behind others.
            runner: A new `ToolRunner`. The session adds each of the turn's calls to it, with the
                tools that the model was shown, and cancels it when the turn is cancelled or ends.

        Returns:
            The turn's result, which fills as events come.

        Raises:
            LocalProtocolError: The session is not ready or is over, or an argument is wrong.
        """
        self._channel.require_ready()
        if not isinstance(content, str):
            raise LocalProtocolError(f"a message must be a str, not {type(content).__name__}")
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise LocalProtocolError(f"a timeout must be a positive number, not {timeout!r:.80}")
        if runner and not self._turns.toolbox:
            raise LocalProtocolError("a `runner` needs a session whose `tools` are a Toolbox")
        if runner and runner.cancelled:
            raise LocalProtocolError("this `runner` has been cancelled; make one for each turn")
        uploads = [self._attachment(upload) for upload in attachments]
        message = UserMessage(content, tuple([number for number, _ in uploads]) or None)
        files = tuple([file for _, file in uploads])
        turn = ClientTurn(self._channel, message, self._checked(message), files, mailbox, runner)
        self._turns.add(turn, now, None if timeout == math.inf else timeout)
        return turn.result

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
        """Send an answer from `ToolRunner.finish`. If it cannot be sent, the model is told why.

        Args:
            outcome: The answer. It is dropped if its turn has ended.
            now: The time.

        Raises:
            LocalProtocolError: No such call is waiting.
        """
        if self._turns.awaits(call_id := outcome.call.call_id):
            try:
                self._send_output(call_id, outcome.output, outcome.is_error, now)
            except LocalProtocolError as error:
                self._send_output(call_id, unsendable(error), True, now)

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
        self._transfers.hold(held, now)

    def _send_output(self, call_id: str, output: Any, is_error: bool, now: float) -> None:
        value, parts = (output, None) if type(output) in SCALARS else self._split(output)
        message = ToolOutput(call_id, value, bool(is_error) or None, parts)
        self._turns.answered(message, self._command(message, value, now), now)

    def _split(self, output: Any) -> tuple[Any, tuple[Attachment, ...] | None]:
        """Return a tool's output as a JSON value, and the images and files that go beside it."""
        try:
            parts = tuple(map(attach, (returned := take_apart(output)).attachments()))
        except ValueError as error:
            raise LocalProtocolError(str(error)) from None
        if parts and not (self.ready and has_cap(self.ready.server_caps, CAP_ATTACHMENTS)):
            text = f"it holds an image or a file, and the server does not list {CAP_ATTACHMENTS}"
            raise LocalProtocolError(text)
        return returned.value, parts or None

    def _command(self, message: WireMessage, value: Any, now: float) -> bytes:
        """Check, trace and send `message`. `value` is what the application has put into it."""
        text = self._checked(message, value)
        self._channel.note("send", now, text)
        self._channel.send(message, text)
        return text

    def _checked(self, message: WireMessage, value: Any = None) -> bytes:
        """Encode `message`, and raise LocalProtocolError if the server would refuse it.

        `value` is the part of the message that came from the application. It is checked apart,
        because the encoder would silently change something like NaN that JSON cannot carry.
        """
        try:
            if not isinstance(value, _ALWAYS_JSON):
                dumps_exact(value)
            text = encode(message)
            if len(text) > self.limits.max_message_size:
                raise self.limits.exceeded("max_message_size")
            check_shape(text, self.limits)
            # A server ends the session over a field of the wrong type, so read the message as it
            # would. The two that every turn sends are spared, since their methods check them.
            if type(message) not in (UserMessage, ToolOutput):
                decode(text.decode(), self.limits)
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


def _entries(tools: Iterable[ToolSpec] | Toolbox) -> tuple[ToolEntry, ...]:
    specs = tools.specs if isinstance(tools, Toolbox) else list(tools)
    for spec in specs:
        if not (isinstance(spec, ToolSpec) and spec.name):
            raise LocalProtocolError(f"{spec!r} is not a named ToolSpec; use Tool(function).spec")
    return tuple(ToolEntry("function", spec) for spec in specs)
