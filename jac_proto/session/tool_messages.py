"""What we add to `tool.call` and `tool.output`: the end of a round, and images and files."""

import json

from jac_proto._support.jsontext import as_text
from jac_proto.model import Image, StoredFile, ToolCall, ToolResult
from jac_proto.tools.output import file_bytes, is_image_url
from jac_proto.transfer.names import safe_name
from jac_proto.wire.codec import Malformed, encode
from jac_proto.wire.messages import Attachment, ToolOutput


def encode_call(call: ToolCall, more: bool) -> bytes:
    """The JSON of a call, which says whether `more` calls of its round follow."""
    return encode(call)[:-1] + b',"more":true}' if more else encode(call)


def has_more(call: ToolCall) -> bool:
    """Whether the server has said that this call is not the last of its round."""
    return json.loads(call.raw or "{}").get("more") is True


def attach(part: Image | StoredFile) -> Attachment:
    """An image, or a file in memory, as it travels."""
    if isinstance(part, Image):
        return Attachment("image", part.url, part.detail)
    return Attachment("file", name=safe_name(part.name), mime=part.mime, data=part.data)


def attached(output: ToolOutput) -> tuple[Image | StoredFile, ...]:
    """The images and files of an output, as a model gets them. Raises Malformed."""
    return tuple(map(detach, output.attachments or ()))


def result_of(output: ToolOutput) -> ToolResult:
    """An output as a model gets it. Raises Malformed."""
    text, is_error = as_text(output.output), bool(output.is_error)
    return ToolResult(output.call_id, text, is_error, attached(output))


def detach(part: Attachment) -> Image | StoredFile:
    """Undo `attach`. Raises Malformed."""
    if part.type == "image" and part.url and is_image_url(part.url):
        return Image(part.url, part.detail)
    if part.type == "file" and part.name and part.data is not None:
        return file_bytes(part.data, safe_name(part.name), part.mime)
    raise Malformed(
        "each of a tool's `attachments` needs a data:, http: or https: `url` if it is an "
        "image, and a `name` and `data` if it is a file"
    )
