"""What a model is given and what it yields. One model serves JAC and Responses alike."""

from jac_proto.model.check import checked, checked_error, checked_json
from jac_proto.model.conversation import (
    Image,
    Item,
    Memo,
    Message,
    Module,
    StoredFile,
    ToolCall,
    ToolResult,
    ToolSpec,
)
from jac_proto.model.output import (
    Finish,
    Output,
    ResponseEvent,
    SendFile,
    Thinking,
    ToolCallDelta,
    Usage,
)
from jac_proto.model.request import DEPTHS, Effort, Model, ModelRequest, Reply
from jac_proto.model.weight import ITEM_SIZE, weigh

__all__ = [
    "DEPTHS",
    "ITEM_SIZE",
    "Effort",
    "Finish",
    "Image",
    "Item",
    "Memo",
    "Message",
    "Model",
    "ModelRequest",
    "Module",
    "Output",
    "Reply",
    "ResponseEvent",
    "SendFile",
    "StoredFile",
    "Thinking",
    "ToolCall",
    "ToolCallDelta",
    "ToolResult",
    "ToolSpec",
    "Usage",
    "checked",
    "checked_error",
    "checked_json",
    "weigh",
]
