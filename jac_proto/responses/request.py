"""Building a request and the items of its input."""

from binascii import b2a_base64
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from jac_proto import jsontext
from jac_proto.errors import LocalProtocolError
from jac_proto.model import Image, ToolCall, ToolResult, ToolSpec
from jac_proto.responses.response import JSONObject

InputItem: TypeAlias = Mapping[str, Any] | ToolCall | ToolResult | str | Image
Input: TypeAlias = str | Iterable[InputItem]
"""A string, or items. Strings and images that stand together make one message from the user."""


def build_request(
    *,
    model: str | None = None,
    input: Input | None = None,
    tools: Iterable[ToolSpec | Mapping[str, Any]] = (),
    **fields: Any,
) -> JSONObject:
    """A request. Other `fields` go to the server as they are; those that are None are left out."""
    request = {
        "model": model,
        "input": input if input is None or isinstance(input, str) else input_items(input),
        "tools": [_tool(tool) for tool in tools] or None,
        **fields,
    }
    return {name: value for name, value in request.items() if value is not None}


def encode_request(request: JSONObject) -> bytes:
    """The body for `POST /v1/responses`."""
    try:
        return jsontext.dumps_exact(request)
    except ValueError as error:
        raise LocalProtocolError(f"the request cannot be sent: {error}") from None


def input_items(input: Input) -> list[JSONObject]:
    """`input` as a list of JSON items."""
    items: list[JSONObject] = []
    parts: list[str | Image] = []
    for item in [input] if isinstance(input, str | Mapping | Image) else input:
        if isinstance(item, str | Image):
            parts.append(item)
            continue
        if parts:
            items.append(message("user", *parts))
            parts = []
        items.append(_item(item))
    return [*items, message("user", *parts)] if parts else items


def message(role: str, *parts: str | Image | Mapping[str, Any]) -> JSONObject:
    """A message from `user`, `assistant`, `system` or `developer`: text, images or JSON parts."""
    if len(parts) == 1 and isinstance(parts[0], str):
        return {"type": "message", "role": role, "content": parts[0]}
    return {"type": "message", "role": role, "content": [_part(role, part) for part in parts]}


def image_type(data: bytes) -> str | None:
    """The media type of a PNG, JPEG, GIF or WebP image, from its first twelve bytes."""
    if data.startswith(b"\x89PNG\r\n\x1a\n"):
        return "image/png"
    if data.startswith(b"\xff\xd8\xff"):
        return "image/jpeg"
    if data.startswith((b"GIF87a", b"GIF89a")):
        return "image/gif"
    return "image/webp" if data.startswith(b"RIFF") and data[8:12] == b"WEBP" else None


def image_bytes(data: bytes, mime: str | None = None, detail: str | None = None) -> Image:
    """An image that travels in the request. `mime` is needed only for an unusual format."""
    if not (mime := mime or image_type(data)):
        raise LocalProtocolError("not a PNG, JPEG, GIF or WebP image")
    return Image(f"data:{mime};base64,{b2a_base64(data, newline=False).decode()}", detail)


def json_format(schema: Mapping[str, Any], name: str = "answer", strict: bool = True) -> JSONObject:
    """The value of a request's `text` field that asks for an answer in this JSON Schema."""
    return {"format": {"type": "json_schema", "name": name, "schema": schema, "strict": strict}}


def _item(item: object) -> JSONObject:
    if isinstance(item, ToolCall):
        return {
            "type": "function_call",
            "call_id": item.call_id,
            "name": item.name,
            "arguments": jsontext.dumps(item.arguments).decode(),
        }
    if isinstance(item, ToolResult):
        # The API has no flag for a failure, so the model is told in words.
        output = f"Error: {item.output}" if item.is_error else item.output
        return {"type": "function_call_output", "call_id": item.call_id, "output": output}
    if isinstance(item, Mapping):
        return dict(item)
    raise LocalProtocolError(f"an input item cannot be of type {type(item).__name__}")


def _part(role: str, part: str | Image | Mapping[str, Any]) -> JSONObject:
    if isinstance(part, str):
        return {"type": "output_text" if role == "assistant" else "input_text", "text": part}
    if isinstance(part, Image):
        return {"type": "input_image", "image_url": part.url, "detail": part.detail or "auto"}
    return dict(part)


def _tool(tool: ToolSpec | Mapping[str, Any]) -> JSONObject:
    if not isinstance(tool, ToolSpec):
        return dict(tool)
    return {
        "type": "function",
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.parameters,
        "strict": False,  # Strict mode would make every optional parameter required.
    }
