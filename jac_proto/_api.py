"""The names that `jac_proto` exports."""

from jac_proto.access import AccessRecord
from jac_proto.budget import Budget, Hold
from jac_proto.errors import (
    ConnectionLost,
    HandshakeError,
    JacError,
    LimitExceeded,
    LocalProtocolError,
    ModelError,
    RemoteProtocolError,
    SessionError,
    TransferError,
)
from jac_proto.http.auth import Keys
from jac_proto.limits import Limits
from jac_proto.model import (
    Finish,
    Image,
    Item,
    Memo,
    Message,
    Model,
    ModelRequest,
    Module,
    Output,
    Reply,
    ResponseEvent,
    SendFile,
    StoredFile,
    Thinking,
    ToolCall,
    ToolCallDelta,
    ToolResult,
    ToolSpec,
    Usage,
)
from jac_proto.session.channel import Closed
from jac_proto.session.client import ClientEvent, ClientOptions, ClientSession, TurnEvent
from jac_proto.session.connection import ClientConnection
from jac_proto.session.extensions import Peer
from jac_proto.session.recorder import Recorder
from jac_proto.session.result import Mailbox, TurnError, TurnResult
from jac_proto.session.server import ServerEvent, ServerOptions, ServerSession
from jac_proto.session.server_connection import ServerConnection
from jac_proto.session.server_turn import ReplyWanted
from jac_proto.tools import Approve, Tool, ToolContext, ToolError, ToolLike
from jac_proto.trace import TraceError, TraceReader
from jac_proto.transfer.events import FileDone, FileEvent, FileFailed, FileProgress, FileStarted
from jac_proto.transfer.jobs import Hash, Job
from jac_proto.transfer.memory import MemoryInbox, MemorySource
from jac_proto.transfer.storage import Inbox, Offer, Sink, Source
from jac_proto.transfer.transfer import Transfer, TransferState
from jac_proto.transfer.window import AdaptiveWindow, FixedWindow, Window
from jac_proto.wire.codes import Code
from jac_proto.wire.frames import FrameCodec
from jac_proto.wire.messages import (
    AssistantChunk,
    AssistantDone,
    ErrorMessage,
    Reasoning,
    SessionDeclare,
    SessionReady,
    SessionUsage,
    ToolEntry,
    Unknown,
    UnsentFile,
)
from jac_proto.wire.states import State

__all__ = [
    "AccessRecord",
    "AdaptiveWindow",
    "Approve",
    "AssistantChunk",
    "AssistantDone",
    "Budget",
    "ClientConnection",
    "ClientEvent",
    "ClientOptions",
    "ClientSession",
    "Closed",
    "Code",
    "ConnectionLost",
    "ErrorMessage",
    "FileDone",
    "FileEvent",
    "FileFailed",
    "FileProgress",
    "FileStarted",
    "Finish",
    "FixedWindow",
    "FrameCodec",
    "HandshakeError",
    "Hash",
    "Hold",
    "Image",
    "Inbox",
    "Item",
    "JacError",
    "Job",
    "Keys",
    "LimitExceeded",
    "Limits",
    "LocalProtocolError",
    "Mailbox",
    "Memo",
    "MemoryInbox",
    "MemorySource",
    "Message",
    "Model",
    "ModelError",
    "ModelRequest",
    "Module",
    "Offer",
    "Output",
    "Peer",
    "Reasoning",
    "Recorder",
    "RemoteProtocolError",
    "Reply",
    "ReplyWanted",
    "ResponseEvent",
    "SendFile",
    "ServerConnection",
    "ServerEvent",
    "ServerOptions",
    "ServerSession",
    "SessionDeclare",
    "SessionError",
    "SessionReady",
    "SessionUsage",
    "Sink",
    "Source",
    "State",
    "StoredFile",
    "Thinking",
    "Tool",
    "ToolCall",
    "ToolCallDelta",
    "ToolContext",
    "ToolEntry",
    "ToolError",
    "ToolLike",
    "ToolResult",
    "ToolSpec",
    "TraceError",
    "TraceReader",
    "Transfer",
    "TransferError",
    "TransferState",
    "TurnError",
    "TurnEvent",
    "TurnResult",
    "Unknown",
    "UnsentFile",
    "Usage",
    "Window",
]
