"""The names that `jac_proto` exports."""

from jac_proto.access import AccessRecord
from jac_proto.budget import Budget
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
    Memo,
    Message,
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
from jac_proto.session.client import ClientEvent, ClientSession, TurnEvent
from jac_proto.session.connection import ClientConnection, ServerConnection
from jac_proto.session.extensions import Peer
from jac_proto.session.recorder import Recorder
from jac_proto.session.result import Mailbox, TurnError, TurnResult
from jac_proto.session.server import ServerEvent, ServerSession
from jac_proto.session.turn import ReplyWanted
from jac_proto.tools import Approve, Tool, ToolContext, ToolError, ToolLike
from jac_proto.trace import TraceError, TraceReader
from jac_proto.transfer.events import FileDone, FileEvent, FileFailed, FileProgress, FileStarted
from jac_proto.transfer.jobs import Job
from jac_proto.transfer.memory import MemoryInbox, MemorySource
from jac_proto.transfer.storage import Offer, Sink, Source
from jac_proto.transfer.transfer import Transfer
from jac_proto.transfer.window import AdaptiveWindow, FixedWindow, Window
from jac_proto.wire.codes import Code
from jac_proto.wire.frames import FrameCodec
from jac_proto.wire.messages import (
    AssistantChunk,
    AssistantDone,
    ErrorMessage,
    SessionDeclare,
    SessionReady,
    Unknown,
)

__all__ = [
    "AccessRecord",
    "AdaptiveWindow",
    "Approve",
    "AssistantChunk",
    "AssistantDone",
    "Budget",
    "ClientConnection",
    "ClientEvent",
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
    "Image",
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
    "ModelError",
    "ModelRequest",
    "Module",
    "Offer",
    "Output",
    "Peer",
    "Recorder",
    "RemoteProtocolError",
    "Reply",
    "ReplyWanted",
    "ResponseEvent",
    "SendFile",
    "ServerConnection",
    "ServerEvent",
    "ServerSession",
    "SessionDeclare",
    "SessionError",
    "SessionReady",
    "Sink",
    "Source",
    "StoredFile",
    "Thinking",
    "Tool",
    "ToolCall",
    "ToolCallDelta",
    "ToolContext",
    "ToolError",
    "ToolLike",
    "ToolResult",
    "ToolSpec",
    "TraceError",
    "TraceReader",
    "Transfer",
    "TransferError",
    "TurnError",
    "TurnEvent",
    "TurnResult",
    "Unknown",
    "Usage",
    "Window",
]
