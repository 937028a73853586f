"""Every JAC message and its rule. A field is required only where nothing works without it.

Where a session stands, and the form of the rules that move it.
"""

from collections.abc import Mapping
from enum import StrEnum
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

import attrs
from msgspec import Meta

from jac_proto._support.jsontext import FromJson, parse
from jac_proto.model import Module, ToolCall, ToolSpec, Usage
from jac_proto.wire.codes import Code


class State(StrEnum):
    """Both roles go through the same states, moved by the messages that they send and receive."""

    NEW = "new"
    DECLARED = "declared"
    IDLE = "idle"
    TURN = "turn"
    CLOSED = "closed"


NEW, DECLARED, IDLE, TURN, CLOSED = State

READY = {IDLE: IDLE, TURN: TURN}
"""The moves of a message that may come once the session is ready, and changes no state."""
ALWAYS = {NEW: NEW, DECLARED: DECLARED, **READY}


class Row(NamedTuple):
    """One row of the dispatch table."""

    name: str
    sender: Literal["client", "server", "both"]
    moves: Mapping[State, State]
    """Each state in which the message is allowed, and the state that follows it."""
    handler: str
    """The part of the receiving session that acts on it, and that part's method."""
    otherwise: Code = Code.OUT_OF_ORDER
    """The error that ends the session if it comes in any other state."""


TransferId: TypeAlias = Annotated[int, Meta(ge=0, le=2**32 - 1)]
Count: TypeAlias = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Caps: TypeAlias = list[str] | dict[str, Any]


def has_cap(caps: Caps, name: str) -> bool:
    """Whether a list of capabilities, or a map of them to booleans, includes `name`."""
    return bool(caps.get(name)) if isinstance(caps, dict) else name in caps


@attrs.frozen
class Reasoning:
    """`expose` is always, on_done or never. `effort` stands for a `depth`, but a given one wins."""

    expose: str | None = None
    effort: str | None = None
    depth: int | None = None


@attrs.frozen
class ToolEntry:
    """A declared tool. We write the Chat API form, `function`, and also read the flat one."""

    type: str = "function"
    function: ToolSpec | None = None
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None

    @property
    def spec(self) -> ToolSpec | None:
        """The tool, or None if this is not a named function."""
        spec = self.function or ToolSpec(self.name or "", self.description or "")
        if self.parameters is not None:
            spec = attrs.evolve(spec, parameters=self.parameters)
        return spec if self.type == "function" and spec.name else None


@attrs.frozen
class SessionDeclare(FromJson):
    """The client's context, sent once."""

    version: str | None = None
    model: str | None = None
    environment: dict[str, Any] | None = None
    tools: tuple[ToolEntry, ...] = ()
    modules: tuple[Module, ...] = ()
    reasoning: Reasoning | None = None
    client_caps: Caps | None = None
    instructions: str | None = None
    history: dict[str, Any] | None = attrs.field(default=None, repr=False)
    """An earlier session's conversation. `session.history` has its form."""


@attrs.frozen
class SessionReady(FromJson):
    """The server's answer to the declare."""

    session_id: str | None = None
    accepted_tools: tuple[str, ...] = ()
    reasoning: Reasoning | None = None
    server_caps: Caps = attrs.Factory(list)
    owner: str | None = None
    """Marks the uploads in a history as this user's."""

    @property
    def accepted_count(self) -> int:
        """How many tools the server took. One that gives only a count may leave us no names."""
        count = parse(self.raw or "{}").get("accepted_tools")
        return count if type(count) is int else len(self.accepted_tools)


@attrs.frozen
class UserMessage(FromJson):
    """Opens a turn. `attachments` are the ids of uploads that finished in this session."""

    content: str
    attachments: tuple[int, ...] | None = None


@attrs.define(weakref_slot=False)
class AssistantChunk:
    """A piece of the reply, with its `delta` laid flat. `wire.chunk` has its shape on the wire.

    `tool_calls` holds indexed fragments in the Chat API form. They are only a preview.
    """

    content: str = ""
    thinking: str = ""
    tool_calls: list[dict[str, Any]] | None = None
    seq: int | None = None
    raw: str | None = attrs.field(default=None, repr=False, eq=False)


@attrs.frozen
class Attachment:
    """In a tool's output: an `image` by its `url`, or a `file` with its `data` as base64."""

    type: Literal["image", "file"]
    url: str | None = attrs.field(default=None, repr=False)
    detail: str | None = None
    name: str | None = None
    mime: str | None = None
    data: bytes | None = attrs.field(default=None, repr=False)


@attrs.frozen
class ToolOutput(FromJson):
    """The one answer to a `tool.call`."""

    call_id: str
    output: Any = None
    is_error: bool | None = None
    attachments: tuple[Attachment, ...] | None = None


@attrs.frozen
class ToolUpdate(FromJson):
    """Changes the tools from the next round on. Adding a known name replaces it."""

    add: tuple[ToolEntry, ...] = ()
    remove: tuple[str, ...] = ()


@attrs.frozen
class SessionUsage:
    """Input and output tokens, summed over the session."""

    total_tokens: int = 0


@attrs.frozen
class AssistantDone(FromJson):
    """Ends a turn. `finish_reason` is stop, length, content_filter or cancelled."""

    usage: Usage = attrs.Factory(Usage)
    stats: dict[str, Any] = attrs.Factory(dict)
    session_usage: SessionUsage = SessionUsage()
    finish_reason: str = "stop"


@attrs.frozen
class TurnCancel(FromJson):
    """Asks the server to stop the model and end the turn."""


@attrs.frozen
class SessionEnd(FromJson):
    """Ends the session. The WebSocket Close follows."""

    reason: str | None = None


@attrs.frozen
class UnsentFile:
    """A model's file that the server has given up on, with the id of its last offer if any."""

    name: str = ""
    reason: str = "io_error"
    transfer_id: int | None = None


@attrs.frozen
class ErrorMessage(FromJson):
    """An `error`. Its `scope` is message, turn or session."""

    code: int | str = 0
    message: str = ""
    scope: str | None = None
    usage: Usage | None = None
    model_code: str | None = None
    """The code that the model, or a gateway's upstream, gave for its failure."""
    withdrawn: bool | None = None
    """True if the model rejected its latest input, which has therefore left the conversation.

    False on an error 4903 or 4904 says that the reply passed a limit, so the input stays.
    """
    file: UnsentFile | None = None

    @property
    def ends(self) -> str:
        """The scope. Without one, 4002 ends the session and any other code the open turn."""
        if self.scope in ("message", "turn", "session"):
            return self.scope
        return "session" if str(self.code) == str(Code.DECLARED_TWICE.value) else "turn"


@attrs.frozen
class Resume:
    """The receiver's token and, in an accept, the digest of the bytes that it already has."""

    token: str | None = attrs.field(default=None, repr=False)
    sha256: str | None = None


@attrs.frozen
class FileMeta:
    """The `meta` of an offer or an accept."""

    resume: Resume = Resume()


@attrs.frozen
class FileOffer(FromJson):
    """Proposes a file. Ids only rise: odd ones are the client's, even ones the server's."""

    transfer_id: TransferId
    name: str
    size: Count
    mime: str | None = None
    sha256: str | None = None
    meta: FileMeta | None = None


@attrs.frozen
class FileAccept(FromJson):
    """Lets the sender send from `offset` up to `offset + credit`."""

    transfer_id: TransferId
    credit: Count
    offset: Count = 0
    max_chunk: Annotated[int, Meta(ge=1)] = 1024 * 1024
    meta: FileMeta | None = None


@attrs.frozen
class FileReject(FromJson):
    """Declines an offer: too_many, too_large, no_space, io_error, refused or busy."""

    transfer_id: TransferId
    reason: str = "refused"


@attrs.frozen
class FileData(FromJson):
    """File bytes in a text message, as base64. `wire.frames` has the binary form."""

    transfer_id: TransferId
    offset: Count
    data: bytes = attrs.field(repr=False)


@attrs.frozen
class FileAck(FromJson):
    """`offset` bytes are written, and `credit` more may follow."""

    transfer_id: TransferId
    offset: Count
    credit: Count


@attrs.frozen
class FileComplete(FromJson):
    """From the sender, the digest. From the receiver, the confirmation with the stored `name`."""

    transfer_id: TransferId
    sha256: str
    name: str | None = None


@attrs.frozen
class FileCancel(FromJson):
    """Ends a transfer from either side."""

    transfer_id: TransferId
    reason: str = "cancelled"


@attrs.frozen
class Unknown:
    """A message of a type that we do not know, such as an extension. It is never an error."""

    type: str
    raw: str = attrs.field(repr=False)  # It may hold a resume token.

    @property
    def fields(self) -> dict[str, Any]:
        """All but its `type`, parsed anew. Raises ValueError for a number too large for a float."""
        return {name: value for name, value in parse(self.raw).items() if name != "type"}


FileMessage: TypeAlias = (
    FileOffer | FileAccept | FileReject | FileData | FileAck | FileComplete | FileCancel
)
FromClient: TypeAlias = SessionDeclare | UserMessage | ToolOutput | ToolUpdate | TurnCancel
FromServer: TypeAlias = SessionReady | AssistantChunk | ToolCall | AssistantDone
WireMessage: TypeAlias = FromClient | FromServer | SessionEnd | ErrorMessage | FileMessage

MESSAGES: dict[type[WireMessage], Row] = {
    SessionDeclare: Row(
        "session.declare", "client", {NEW: DECLARED}, "turns.on_declare", Code.DECLARED_TWICE
    ),
    SessionReady: Row("session.ready", "server", {DECLARED: IDLE}, "turns.on_ready"),
    UserMessage: Row("user.message", "client", {IDLE: TURN}, "turns.on_message"),
    AssistantChunk: Row("assistant.chunk", "server", READY, "turns.on_chunk"),
    ToolCall: Row("tool.call", "server", READY, "turns.on_call"),
    ToolOutput: Row("tool.output", "client", READY, "turns.on_output"),
    ToolUpdate: Row("tool.update", "client", READY, "turns.on_update"),
    AssistantDone: Row("assistant.done", "server", {IDLE: IDLE, TURN: IDLE}, "turns.on_done"),
    TurnCancel: Row("turn.cancel", "client", READY, "turns.on_cancel"),
    SessionEnd: Row("session.end", "both", ALWAYS, "channel.on_end"),
    ErrorMessage: Row("error", "both", ALWAYS, "turns.on_notice"),
    FileOffer: Row("file.offer", "both", READY, "files.on_offer"),
    FileAccept: Row("file.accept", "both", READY, "files.on_message"),
    FileReject: Row("file.reject", "both", READY, "files.on_message"),
    FileData: Row("file.data", "both", READY, "files.on_message"),
    FileAck: Row("file.ack", "both", READY, "files.on_message"),
    FileComplete: Row("file.complete", "both", READY, "files.on_message"),
    FileCancel: Row("file.cancel", "both", READY, "files.on_message"),
}
"""The dispatch table: each message's `type`, sender, allowed states and handler."""
ERRORS = {
    "message": MESSAGES[ErrorMessage],
    "turn": Row("error", "both", ALWAYS | {TURN: IDLE}, "turns.on_error"),
    "session": Row("error", "both", ALWAYS, "channel.on_error"),
}
"""An `error` has a row for each thing that it can end."""
UNKNOWN = Row("any other type", "both", ALWAYS, "turns.on_notice")


def rule_for(message: WireMessage | Unknown) -> Row:
    """The row that `message` obeys."""
    if type(message) is ErrorMessage:
        return ERRORS[message.ends]
    return UNKNOWN if isinstance(message, Unknown) else MESSAGES[type(message)]
