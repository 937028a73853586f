"""A response's items in a form that its server will take back as input.

Building a request and the items of its input.
"""

from binascii import b2a_base64
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import msgspec

from jac_proto._support import jsontext
from jac_proto.errors import LimitExceeded, LocalProtocolError
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.model import Image, StoredFile, ToolCall, ToolResult, ToolSpec
from jac_proto.responses.response import FunctionCall, JSONObject, Response

Part: TypeAlias = str | Image | StoredFile
InputItem: TypeAlias = Mapping[str, Any] | ToolCall | ToolResult | Part
Input: TypeAlias = str | Iterable[InputItem]
"""A string, or items. Strings, images and files that stand together make one user's message."""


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
    parts: list[Part] = []
    several = isinstance(input, Iterable) and not isinstance(input, str | bytes | Mapping)
    for item in input if several else [input]:
        if isinstance(item, Part):
            parts.append(item)
            continue
        if parts:
            items.append(message("user", *parts))
            parts = []
        items.append(_item(item))
    return [*items, message("user", *parts)] if parts else items


def message(role: str, *parts: Part | Mapping[str, Any]) -> JSONObject:
    """A message from `user`, `assistant`, `system` or `developer`. A mapping is a part's JSON."""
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
    return Image(_data_url(data, mime), detail)


def json_format(schema: Mapping[str, Any], name: str = "answer", strict: bool = True) -> JSONObject:
    """The value of a request's `text` field that asks for an answer in this JSON Schema."""
    return {"format": {"type": "json_schema", "name": name, "schema": schema, "strict": strict}}


def _item(item: object) -> JSONObject:
    if isinstance(item, ToolCall):
        return {
            "type": "function_call",
            "call_id": item.call_id,
            "name": item.name,
            "arguments": encode_request(item.arguments).decode(),
        }
    if isinstance(item, ToolResult):
        return {"type": "function_call_output", "call_id": item.call_id, "output": _output(item)}
    if isinstance(item, Mapping):
        return dict(item)
    raise LocalProtocolError(f"an input item cannot be of type {type(item).__name__}")


def _output(result: ToolResult) -> str | list[JSONObject]:
    output: Any = result.output
    text = output if isinstance(output, str) else encode_request(output).decode()
    if result.is_error:  # The API has no flag for a failure, so the model is told in words.
        text = f"Error: {text}"
    if not result.attachments:
        return text
    return [_part("user", part) for part in (text, *result.attachments) if part]


def _part(role: str, part: object) -> JSONObject:
    if isinstance(part, str):
        return {"type": "output_text" if role == "assistant" else "input_text", "text": part}
    if isinstance(part, Image):
        return {"type": "input_image", "image_url": part.url, "detail": part.detail or "auto"}
    if isinstance(part, StoredFile):
        if part.data is None:
            raise LocalProtocolError(f"{part.name} is not in memory; read it with input_file(path)")
        if image_type(part.data):
            return _part(role, image_bytes(part.data))
        usual = "application/pdf" if part.data.startswith(b"%PDF-") else "application/octet-stream"
        url = _data_url(part.data, part.mime or usual)
        return {"type": "input_file", "filename": part.name, "file_data": url}
    if isinstance(part, Mapping):
        return dict(part)
    raise LocalProtocolError(f"a part of a message cannot be of type {type(part).__name__}")


def _data_url(data: bytes, mime: str) -> str:
    return f"data:{mime};base64,{b2a_base64(data, newline=False).decode()}"


def _tool(tool: object) -> JSONObject:
    if isinstance(tool, Mapping):
        return dict(tool)
    if not isinstance(tool, ToolSpec):
        raise LocalProtocolError(f"a tool's description cannot be of type {type(tool).__name__}")
    return {
        "type": "function",
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.parameters,
        "strict": False,  # Strict mode would make every optional parameter required.
    }


SEALED = "reasoning.encrypted_content"
_LONGEST_QUOTE = 1000
_SHORT = 256  # A text no longer than this is within any usual limit on JSON.
_skip_object = msgspec.json.Decoder(msgspec.defstruct("AnyObject", ())).decode


def is_kept(request: JSONObject, response: Response | None = None) -> bool:
    """Whether the server stores the response. It does unless either side says otherwise."""
    return request.get("store") is not False and not (
        response and response.undecoded.get("store") is False
    )


def with_sealed_reasoning(request: JSONObject, last: Response | None = None) -> JSONObject:
    """`request`, asking for reasoning in a form that can be sent back if none will be stored."""
    include = request.get("include", [])
    if is_kept(request, last) or not isinstance(include, list | tuple) or SEALED in include:
        return request
    return {**request, "include": [*include, SEALED]}


def blames_sealing(param: str | None, message: str) -> bool:
    """Whether a 400 with this `param` and message may object to `with_sealed_reasoning`."""
    return (param or "").startswith("include") or "ncrypted" in message


class Resender:
    """Takes out of a run of items what a server would refuse. `kept` says that it stores them."""

    def __init__(self, kept: bool, limits: Limits) -> None:
        self.dropped = False
        """The last reasoning item was left out, so the items that it led to lose their ids."""
        self._kept = kept
        self._limits = limits

    def item(self, item: JSONObject) -> JSONObject | None:
        """The next item as it can be sent, or None if it cannot."""
        kind = item.get("type")
        if kind == "reasoning":
            # With neither of these, the item only names what the server no longer has.
            self.dropped = not (self._kept or item.get("encrypted_content") or item.get("content"))
            return None if self.dropped else item
        if self.dropped and kind in ("message", "function_call", "custom_tool_call"):
            # By its id, a server would see that the item's reasoning is missing.
            item = {name: value for name, value in item.items() if name != "id"}
        if kind == "function_call":
            # A server that fills a chat template parses past calls, and refuses broken arguments.
            arguments = jsontext.as_text(item.get("arguments"))
            arguments = arguments if is_object(arguments, self._limits) else "{}"
            if arguments != item.get("arguments"):
                item = item | {"arguments": arguments}
        return item


def resendable(
    output: Iterable[JSONObject], kept: bool, limits: Limits = DEFAULT_LIMITS
) -> list[JSONObject]:
    """`output` without what a server would refuse. `kept` says that it has stored the items."""
    return [item for item in map(Resender(kept, limits).item, output) if item is not None]


def is_object(text: str, limits: Limits) -> bool:
    """Whether `text` is a JSON object, as a call's arguments must be."""
    try:
        if len(text) <= _SHORT:
            return _skip_object(text) is not None
    except ValueError:
        pass  # It may only have a lone surrogate, which the ordinary parser takes.
    try:
        return isinstance(jsontext.loads(text, limits), dict)
    except (ValueError, LimitExceeded, RecursionError):
        return False


def bad_arguments(call: FunctionCall, error: ValueError) -> ToolResult:
    """The answer to a call that cannot be parsed. It quotes what `resendable` takes out."""
    quoted = call.arguments[:_LONGEST_QUOTE]
    return ToolResult(
        call.call_id, f"the arguments are not valid: {error}. They were: {quoted}", True
    )
