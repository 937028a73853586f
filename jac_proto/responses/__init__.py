"""The client's side of the Responses API: requests, events, errors and machines.

The server's side is in `jac_proto.responses.server`.
"""

from jac_proto._support.redaction import Redactor as Secrets
from jac_proto._transport.http.proxy import Proxy, choose_proxy
from jac_proto.model import Image
from jac_proto.responses.client.http import ResponseReader, ResponsesConnection
from jac_proto.responses.client.operation import Operation
from jac_proto.responses.client.parsed import BadAnswer, ParsedResponse
from jac_proto.responses.client.retry import RetryPolicy
from jac_proto.responses.client.tool_loop import ToolLoop
from jac_proto.responses.client.websocket import ResponsesWebSocket
from jac_proto.responses.errors import (
    BadResponse,
    ResponseCut,
    ResponseError,
    ResponseFailed,
    ResponseRefused,
    ResponseTimedOut,
    StatusError,
)
from jac_proto.responses.events import (
    ArgumentsDelta,
    Delta,
    Event,
    Failed,
    Finished,
    ItemAdded,
    ItemDone,
    OtherEvent,
    ReasoningDelta,
    RefusalDelta,
    TextDelta,
    ToolRan,
)
from jac_proto.responses.request import (
    Input,
    build_request,
    encode_request,
    image_bytes,
    json_format,
    message,
)
from jac_proto.responses.response import FunctionCall, Response
from jac_proto.responses.stream import EventReader
from jac_proto.tools.output import file_bytes

__all__ = [
    "ArgumentsDelta",
    "BadAnswer",
    "BadResponse",
    "Delta",
    "Event",
    "EventReader",
    "Failed",
    "Finished",
    "FunctionCall",
    "Image",
    "Input",
    "ItemAdded",
    "ItemDone",
    "Operation",
    "OtherEvent",
    "ParsedResponse",
    "Proxy",
    "ReasoningDelta",
    "RefusalDelta",
    "Response",
    "ResponseCut",
    "ResponseError",
    "ResponseFailed",
    "ResponseReader",
    "ResponseRefused",
    "ResponseTimedOut",
    "ResponsesConnection",
    "ResponsesWebSocket",
    "RetryPolicy",
    "Secrets",
    "StatusError",
    "TextDelta",
    "ToolLoop",
    "ToolRan",
    "build_request",
    "choose_proxy",
    "encode_request",
    "file_bytes",
    "image_bytes",
    "json_format",
    "message",
]
