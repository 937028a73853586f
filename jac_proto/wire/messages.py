"""Every JAC message, and the table that says who may send it and when.

A message is a class whose fields are those of its JSON, so `wire.codec` reads and writes it with no
further code. A field is required only if the message is useless without it.

The client and the server follow the same table, `MESSAGES`, both when they send and when they
receive. Their states therefore agree whenever no message is on its way.

docs/contributing.md lists the steps that a new message takes, of which the first is here.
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
    """The state of a session. Each message that it sends or receives may change it."""

    NEW = "new"
    """The client has not sent `session.declare` yet."""
    DECLARED = "declared"
    """The client has declared, and the server has not answered yet."""
    IDLE = "idle"
    """The session is ready, and no turn is open."""
    TURN = "turn"
    """A turn is open."""
    CLOSED = "closed"
    """The session is over."""


NEW, DECLARED, IDLE, TURN, CLOSED = State

READY = {IDLE: IDLE, TURN: TURN}
"""The moves of a message that is allowed once the session is ready, and keeps its state."""
ALWAYS = {NEW: NEW, DECLARED: DECLARED, **READY}
"""The moves of a message that is allowed in any open session, and keeps its state."""


class Rule(NamedTuple):
    """Who may send a message, in which states, and which state follows it."""

    name: str
    sender: Literal["client", "server", "both"]
    moves: Mapping[State, State]
    """Each state in which the message is allowed, and the state that follows it."""
    otherwise: Code = Code.OUT_OF_ORDER
    """The error that ends the session if the message arrives in any other state."""


TransferId: TypeAlias = Annotated[int, Meta(ge=0, le=2**32 - 1)]
Count: TypeAlias = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Caps: TypeAlias = list[str] | dict[str, Any]


def has_cap(caps: Caps, name: str) -> bool:
    """Return whether `caps`, a list of names or a map of names to booleans, includes `name`."""
    return bool(caps.get(name)) if isinstance(caps, dict) else name in caps


@attrs.frozen
class Reasoning:
    """How hard the model thinks, and when the client is sent that thinking."""

    expose: str | None = None
    """When the thinking is sent: `always`, `on_done` or `never`."""
    effort: str | None = None
    """`minimal`, `low`, `medium` or `high`, which stand for the depths 0, 2, 5 and 8."""
    depth: int | None = None
    """A number from 0 to 8. If both are given, it takes precedence over `effort`."""


@attrs.frozen
class ToolEntry:
    """A tool that a client declares, in the Chat API's nested form or in the flat form."""

    type: str = "function"
    """The kind of tool. Only `function` is accepted."""
    function: ToolSpec | None = None
    """The tool in the nested form, which is the one that this library writes."""
    name: str | None = None
    """The tool's name, in the flat form."""
    description: str | None = None
    """The tool's description, in the flat form."""
    parameters: dict[str, Any] | None = None
    """The JSON Schema of the tool's arguments, in the flat form."""

    @property
    def spec(self) -> ToolSpec | None:
        """The tool from either form, or None if the entry is not a function with a name."""
        spec = self.function or ToolSpec(self.name or "", self.description or "")
        if self.parameters is not None:
            spec = attrs.evolve(spec, parameters=self.parameters)
        return spec if self.type == "function" and spec.name else None


@attrs.frozen
class SessionDeclare(FromJson):
    """The client's context, which is the first message and a server's first event."""

    version: str | None = None
    """The version of JAC that the client speaks."""
    model: str | None = None
    """The name of the model that the client wants."""
    environment: dict[str, Any] | None = None
    """Any JSON object, as context for the model."""
    tools: tuple[ToolEntry, ...] = ()
    """The tools that the client offers to run."""
    modules: tuple[Module, ...] = ()
    """Source code, as context for the model."""
    reasoning: Reasoning | None = None
    """The reasoning settings that the client asks for."""
    client_caps: Caps | None = None
    """The client's capabilities, as a list of names or a map of names to booleans."""
    instructions: str | None = None
    """The model's system prompt."""
    history: dict[str, Any] | None = attrs.field(default=None, repr=False)
    """An earlier session's conversation, as a client's `history` property gave it."""
    history_follows: bool | None = None
    """True if the history is too long for this message, and follows in parts."""
    options: dict[str, Any] | None = None
    """Settings for the model, such as `temperature`."""


@attrs.frozen
class HistoryPart(FromJson):
    """A piece of the text of a long history. `more` marks each piece but the last."""

    text: str = attrs.field(repr=False)
    more: bool | None = None


@attrs.frozen
class SessionReady(FromJson):
    """The server's answer to `session.declare`, which is a client's first event."""

    session_id: str | None = None
    """The server's name for this session."""
    accepted_tools: tuple[str, ...] = ()
    """The names of the tools that the server accepted."""
    reasoning: Reasoning | None = None
    """The reasoning settings in force."""
    server_caps: Caps = attrs.Factory(list)
    """The server's capabilities, as a list of names or a map of names to booleans."""
    owner: str | None = None
    """A mark that stands for the user. A history includes it to say whose uploads it names."""
    resume_token: str | None = attrs.field(default=None, repr=False)
    """The secret with which this session can be resumed, if it can. It is in `raw` too."""

    @property
    def accepted_count(self) -> int:
        """How many tools the server accepted.

        Some servers send only this number. `accepted_tools` is then empty, unless they accepted
        every tool.
        """
        count = parse(self.raw or "{}").get("accepted_tools")
        return count if type(count) is int else len(self.accepted_tools)


@attrs.frozen
class FilePosition:
    """Says that `offset` bytes of an incoming file had arrived when the connection was lost."""

    transfer_id: TransferId
    offset: Count


@attrs.frozen
class SessionResume(FromJson):
    """Asks for an earlier session, as the first message of a new connection.

    `received` counts the server's messages that have arrived. `attempt` rises with each request,
    so that one which was delayed on the way cannot displace a later one.
    """

    resume_token: str = attrs.field(repr=False)
    received: Count
    attempt: Count = 0
    files: tuple[FilePosition, ...] = ()


@attrs.frozen
class SessionResumed(FromJson):
    """Grants a `session.resume`. `received` counts the client's messages that have arrived."""

    received: Count
    files: tuple[FilePosition, ...] = ()


@attrs.frozen
class SessionAck(FromJson):
    """Confirms the peer's first `received` messages, which it then need not keep."""

    received: Count


@attrs.frozen
class SessionMemo(FromJson):
    """Says that the model keeps a `Memo`, so the client's history cannot replace this session."""


@attrs.frozen
class Attachment:
    """An image by its `url`, a tool's file by its `data`, or an upload by its name and digest."""

    type: Literal["image", "file", "upload"]
    url: str | None = attrs.field(default=None, repr=False)
    detail: str | None = None
    name: str | None = None
    mime: str | None = None
    data: bytes | None = attrs.field(default=None, repr=False)
    size: Count | None = None
    sha256: str | None = None


@attrs.frozen
class UserMessage(FromJson):
    """Opens a turn. A number among its `attachments` is the id of an upload of this session."""

    content: str
    attachments: tuple[int | Attachment, ...] | None = None
    options: dict[str, Any] | None = None
    request_id: str | None = None
    traceparent: str | None = None


@attrs.frozen
class SessionCompact(FromJson):
    """Opens a turn in which the server replaces the older part of the conversation."""

    request_id: str | None = None
    traceparent: str | None = None


@attrs.define(weakref_slot=False)
class AssistantChunk:
    """A piece of the model's reply, with the fields of its `delta` at the top level."""

    content: str = ""
    """The next piece of the answer, which may be empty."""
    thinking: str = ""
    """The next piece of the reasoning, which may be empty."""
    tool_calls: list[dict[str, Any]] | None = None
    """Indexed fragments of tool calls, in the Chat API's form.

    They are only a preview. A tool runs only for a `ToolCall` event.
    """
    seq: int | None = None
    """The chunk's number. This library's server counts from 1 in each turn."""
    raw: str | None = attrs.field(default=None, repr=False, eq=False)
    """The message's JSON text, in which you can reach fields that this class lacks."""


@attrs.frozen
class ToolOutput(FromJson):
    """The answer to a `tool.call`. Each call gets exactly one."""

    call_id: str
    output: Any = None
    is_error: bool | None = None
    attachments: tuple[Attachment, ...] | None = None


@attrs.frozen
class ToolUpdate(FromJson):
    """Changes the tools from the model's next reply on. Adding a known name replaces it."""

    add: tuple[ToolEntry, ...] = ()
    remove: tuple[str, ...] = ()


@attrs.frozen
class SessionUsage:
    """The tokens that a whole session has used."""

    total_tokens: int = 0
    """The input and output tokens of all turns so far."""


@attrs.frozen
class Compacted:
    """What a compaction has made of the conversation."""

    summary: str = ""
    """The summary, which has replaced the older part."""
    kept_turns: int = 0
    """How many of the latest turns follow the summary unchanged, which is 0 or 1."""


@attrs.frozen
class AssistantDone(FromJson):
    """The last event of a turn that has not failed."""

    usage: Usage = attrs.Factory(Usage)
    """The tokens that the turn used, over all of its replies."""
    stats: dict[str, Any] = attrs.Factory(dict)
    """The server's figures for the turn.

    This library's server gives `duration_ms`, `first_chunk_ms`, `chunks` and `tool_rounds`.
    """
    session_usage: SessionUsage = SessionUsage()
    """The tokens that the session has used so far."""
    finish_reason: str = "stop"
    """`stop`, `length`, `content_filter` or `cancelled`."""
    compacted: Compacted | None = None
    """The outcome, if this turn was a compaction that has changed the conversation."""


@attrs.frozen
class TurnCancel(FromJson):
    """Asks the server to stop the model and end the turn."""


@attrs.frozen
class SessionEnd(FromJson):
    """Ends the session. The WebSocket Close follows. `reconnect` invites the client to return."""

    reason: str | None = None
    reconnect: bool | None = None


@attrs.frozen
class UnsentFile:
    """A file from the model that the server could not deliver."""

    name: str = ""
    """The file's name."""
    reason: str = "io_error"
    """Why it was not delivered, in the words of `TransferError.reason`."""
    transfer_id: int | None = None
    """The id of its last offer, or None if it was never offered."""


@attrs.frozen
class ErrorMessage(FromJson):
    """An `error` message from the peer.

    The bindings give it as an event only if it ends nothing. The core also gives one that ends a
    turn.
    """

    code: int | str = 0
    """The error's code. `Code` has those that this library sends."""
    message: str = ""
    """The peer's explanation."""
    scope: str | None = None
    """What the error ends, as the peer gave it: `message`, `turn` or `session`. See `ends`."""
    usage: Usage | None = None
    """The tokens that a failed turn had used."""
    model_code: str | None = None
    """The code that the model, or a gateway's upstream, gave for its failure."""
    withdrawn: bool | None = None
    """True if the model rejected its latest input, which has therefore left the conversation.

    On an error 4903 or 4904, False says that the reply exceeded a limit, so the input stays.
    """
    file: UnsentFile | None = None
    """The model's file that could not be delivered, if that is what the error reports."""
    status: int | None = None
    """The HTTP status that the model, or a gateway's upstream, gave for its failure."""
    retry_after: float | None = None
    """The seconds that the model has asked the client to wait before it tries again."""

    @property
    def ends(self) -> str:
        """What the error ends: `message` for nothing, `turn` or `session`.

        This is `scope` if the peer gave a known one. Otherwise error 4002 ends the session, and any
        other error ends the open turn.
        """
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
    """Proposes a file. Each side's ids rise. The client's are odd, and the server's are even."""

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
    """Declines an offer, because of too_many, too_large, no_space, io_error, refused or busy."""

    transfer_id: TransferId
    reason: str = "refused"


@attrs.frozen
class FileData(FromJson):
    """A piece of a file. As a text message it has its `data` in base64."""

    transfer_id: TransferId
    offset: Count
    data: bytes = attrs.field(repr=False)


@attrs.frozen
class FileAck(FromJson):
    """Says that `offset` bytes are written, and that `credit` more may follow."""

    transfer_id: TransferId
    offset: Count
    credit: Count


@attrs.frozen
class FileComplete(FromJson):
    """The sender states the digest with it. The receiver confirms, and adds the stored `name`."""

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
    """A message of a type that is not built in, such as an extension. It is never an error."""

    type: str
    """The message's `type`."""
    raw: str = attrs.field(repr=False)
    """The message's JSON text. `repr` leaves it out, since it may hold a resume token."""

    @property
    def fields(self) -> dict[str, Any]:
        """All of the message's fields except `type`, parsed afresh on each access.

        Raises:
            ValueError: A number in the message is too large for a float.
        """
        return {name: value for name, value in parse(self.raw).items() if name != "type"}


FileMessage: TypeAlias = (
    FileOffer | FileAccept | FileReject | FileData | FileAck | FileComplete | FileCancel
)
FromClient: TypeAlias = (
    SessionDeclare
    | HistoryPart
    | SessionResume
    | UserMessage
    | SessionCompact
    | ToolOutput
    | ToolUpdate
    | TurnCancel
)
"""The messages that only a client sends."""
FromServer: TypeAlias = (
    SessionReady | SessionResumed | SessionMemo | AssistantChunk | ToolCall | AssistantDone
)
"""The messages that only a server sends."""
WireMessage: TypeAlias = (
    FromClient | FromServer | SessionAck | SessionEnd | ErrorMessage | FileMessage
)

MESSAGES: dict[type[WireMessage], Rule] = {
    SessionDeclare: Rule("session.declare", "client", {NEW: DECLARED}, Code.DECLARED_TWICE),
    HistoryPart: Rule("session.history", "client", {DECLARED: DECLARED}),
    SessionReady: Rule("session.ready", "server", {DECLARED: IDLE}),
    SessionResume: Rule("session.resume", "client", {NEW: DECLARED}),
    SessionResumed: Rule("session.resumed", "server", READY),
    SessionAck: Rule("session.ack", "both", {DECLARED: DECLARED, **READY}),
    SessionMemo: Rule("session.memo", "server", READY),
    UserMessage: Rule("user.message", "client", {IDLE: TURN}),
    SessionCompact: Rule("session.compact", "client", {IDLE: TURN}),
    AssistantChunk: Rule("assistant.chunk", "server", READY),
    ToolCall: Rule("tool.call", "server", READY),
    ToolOutput: Rule("tool.output", "client", READY),
    ToolUpdate: Rule("tool.update", "client", READY),
    AssistantDone: Rule("assistant.done", "server", {IDLE: IDLE, TURN: IDLE}),
    TurnCancel: Rule("turn.cancel", "client", READY),
    SessionEnd: Rule("session.end", "both", ALWAYS),
    ErrorMessage: Rule("error", "both", ALWAYS),
    FileOffer: Rule("file.offer", "both", READY),
    FileAccept: Rule("file.accept", "both", READY),
    FileReject: Rule("file.reject", "both", READY),
    FileData: Rule("file.data", "both", READY),
    FileAck: Rule("file.ack", "both", READY),
    FileComplete: Rule("file.complete", "both", READY),
    FileCancel: Rule("file.cancel", "both", READY),
}
"""The message table, which gives each message's `type`, its sender and its allowed states."""
ERRORS = {
    "message": MESSAGES[ErrorMessage],
    "turn": Rule("error", "both", ALWAYS | {TURN: IDLE}),
    "session": MESSAGES[ErrorMessage],
}
"""The rule of an `error`, which depends on what the error ends."""
UNKNOWN = Rule("any other type", "both", ALWAYS)


def rule_for(message: WireMessage | Unknown) -> Rule:
    """Return the rule that `message` obeys."""
    if type(message) is ErrorMessage:
        return ERRORS[message.ends]
    return UNKNOWN if isinstance(message, Unknown) else MESSAGES[type(message)]
