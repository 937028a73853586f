"""This library's additions to `tool.call` and `tool.output`.

A call's `more` field says that further calls of the same round follow. An output's `attachments`
carry the images and files that the tool returned.
"""

import json

from jac_proto._support.jsontext import as_text
from jac_proto.model import Image, StoredFile, ToolCall, ToolResult
from jac_proto.tools.output import file_bytes, is_image_url
from jac_proto.transfer.names import safe_name
from jac_proto.wire.codec import Malformed, encode
from jac_proto.wire.messages import Attachment, ToolOutput


def encode_call(call: ToolCall, more: bool) -> bytes:
    """Return the JSON of `call`, marked if `more` calls of its round follow."""
    return encode(call)[:-1] + b',"more":true}' if more else encode(call)


def has_more(call: ToolCall) -> bool:
    """Return whether the server said that `call` is not the last of its round."""
    return json.loads(call.raw or "{}").get("more") is True


def attach(part: Image | StoredFile) -> Attachment:
    """Return an image, or a file that is in memory, in its form on the wire."""
    if isinstance(part, Image):
        return Attachment("image", part.url, part.detail)
    return Attachment("file", name=safe_name(part.name), mime=part.mime, data=part.data)


def attached(output: ToolOutput) -> tuple[Image | StoredFile, ...]:
    """Return the images and files of `output` as a model gets them. Raises Malformed."""
    return tuple(map(detach, output.attachments or ()))


def result_of(output: ToolOutput) -> ToolResult:
    """Return `output` as a model gets it. Raises Malformed."""
    text, is_error = as_text(output.output), bool(output.is_error)
    return ToolResult(output.call_id, text, is_error, attached(output))


def detach(part: Attachment) -> Image | StoredFile:
    """Return the image or file that came as `part`. Raises Malformed."""
    if part.type == "image" and part.url and is_image_url(part.url):
        return Image(part.url, part.detail)
    if part.type == "file" and part.name and part.data is not None:
        return file_bytes(part.data, safe_name(part.name), part.mime)
    raise Malformed(
        "each of a tool's `attachments` needs a data:, http: or https: `url` if it is an "
        "image, and a `name` and `data` if it is a file"
    )
