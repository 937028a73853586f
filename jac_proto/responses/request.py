"""Builds the JSON of a request, from Python values and from the output of earlier responses.

A server does not take back everything that it gives out. `Resender` leaves out or repairs the items
that it would refuse, so that a conversation can go on without anything being stored.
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
"""A request's input: a string, or a list of items.

Strings, images and files that stand together become one message from the user. A mapping goes
unchanged, and a `ToolCall` or `ToolResult` becomes the API's item for it.
"""

ENCRYPTED_REASONING = "reasoning.encrypted_content"
"""The `include` value that asks for reasoning in a form that a later request can carry."""
_LONGEST_QUOTE = 1000
_SHORT = 256  # JSON this short is within any usual limit, so only its syntax needs checking.
_skip_object = msgspec.json.Decoder(msgspec.defstruct("AnyObject", ())).decode


def build_request(
    *,
    model: str | None = None,
    input: Input | None = None,
    tools: Iterable[ToolSpec | Mapping[str, Any]] = (),
    **fields: Any,
) -> JSONObject:
    """Return the JSON of a request.

    Args:
        model: The model's name.
        input: A string, or a list of items.
        tools: The tools to offer, each as a `ToolSpec` or as the API's own JSON.
        **fields: Other fields, which go as they are. Any argument that is None is left out.

    Raises:
        LocalProtocolError: An item or a tool is of a type that cannot be sent.
    """
    request = {
        "model": model,
        "input": input if input is None or isinstance(input, str) else input_items(input),
        "tools": [_tool(tool) for tool in tools] or None,
        **fields,
    }
    return {name: value for name, value in request.items() if value is not None}


def encode_request(request: JSONObject) -> bytes:
    """Return the JSON `request` as the body for `POST /v1/responses`.

    Raises:
        LocalProtocolError: The request holds a value that JSON cannot represent.
    """
    try:
        return jsontext.dumps_exact(request)
    except ValueError as error:
        raise LocalProtocolError(f"the request cannot be sent: {error}") from None


def input_items(input: Input) -> list[JSONObject]:
    """Return `input` as a list of JSON items."""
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
        items.append(input_item(item))
    return [*items, message("user", *parts)] if parts else items


def message(role: str, *parts: Part | Mapping[str, Any]) -> JSONObject:
    """Return a message as an input item.

    Args:
        role: `user`, `assistant`, `system` or `developer`.
        *parts: Strings, images, files in memory, or the API's own JSON for a part.

    Raises:
        LocalProtocolError: A part is of another type, or is a file that is not in memory.
    """
    if len(parts) == 1 and isinstance(parts[0], str):
        return {"type": "message", "role": role, "content": parts[0]}
    return {"type": "message", "role": role, "content": [_part(role, part) for part in parts]}


def image_type(data: bytes) -> str | None:
    """Return the media type of a PNG, JPEG, GIF or WebP image, from its first twelve bytes."""
    if data.startswith(b"\x89PNG\r\n\x1a\n"):
        return "image/png"
    if data.startswith(b"\xff\xd8\xff"):
        return "image/jpeg"
    if data.startswith((b"GIF87a", b"GIF89a")):
        return "image/gif"
    return "image/webp" if data.startswith(b"RIFF") and data[8:12] == b"WEBP" else None


def image_bytes(data: bytes, mime: str | None = None, detail: str | None = None) -> Image:
    """Return an image that travels in the request, as a base64 URL.

    Args:
        data: The image file's bytes.
        mime: Its media type. PNG, JPEG, GIF and WebP are recognised without it.
        detail: How closely the model should look, such as `low` or `high`. The default is `auto`.

    Raises:
        LocalProtocolError: The format is not recognised, and `mime` is not given.
    """
    if not (mime := mime or image_type(data)):
        raise LocalProtocolError("not a PNG, JPEG, GIF or WebP image")
    return Image(_data_url(data, mime), detail)


def json_format(schema: Mapping[str, Any], name: str = "answer", strict: bool = True) -> JSONObject:
    """Return the value for a request's `text` field that asks for an answer in JSON.

    Args:
        schema: The JSON Schema of the answer.
        name: A name for the schema, which the API requires.
        strict: Have the server enforce the schema, which must then keep to strict mode's rules.
    """
    return {"format": {"type": "json_schema", "name": name, "schema": schema, "strict": strict}}


def is_stored(request: JSONObject, response: Response | None = None) -> bool:
    """Return True if the server stores the response, as it does unless either side says not."""
    return request.get("store") is not False and not (
        response and response.undecoded.get("store") is False
    )


def with_encrypted_reasoning(request: JSONObject, last: Response | None = None) -> JSONObject:
    """Return `request`, asking for encrypted reasoning if the response will not be stored.

    The server could not look the reasoning up by its id, so the next request has to carry it.
    """
    include = request.get("include", [])
    if (
        is_stored(request, last)
        or not isinstance(include, list | tuple)
        or ENCRYPTED_REASONING in include
    ):
        return request
    return {**request, "include": [*include, ENCRYPTED_REASONING]}


def blames_encrypted_reasoning(param: str | None, message: str) -> bool:
    """Return True if a 400 may be objecting to the field that `with_encrypted_reasoning` adds."""
    return (param or "").startswith("include") or "ncrypted" in message


class Resender:
    """Makes a response's items fit to send back as input. `kept` says that they are stored."""

    def __init__(self, kept: bool, limits: Limits) -> None:
        self.dropped = False
        """Whether the last reasoning item was left out. The items after it then lose their ids."""
        self._kept = kept
        self._limits = limits

    def item(self, item: JSONObject) -> JSONObject | None:
        """Return the next item in a form that can be sent, or None if it must be left out."""
        kind = item.get("type")
        if kind == "reasoning":
            # Reasoning with no content is only an id, which means nothing unless it is stored.
            self.dropped = not (self._kept or item.get("encrypted_content") or item.get("content"))
            return None if self.dropped else item
        if self.dropped and kind in ("message", "function_call", "custom_tool_call"):
            # A server that knows this item by its id would refuse it without its reasoning.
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
    """Return `output` without what a server would refuse. `kept` says that it is stored."""
    return [item for item in map(Resender(kept, limits).item, output) if item is not None]


def is_object(text: str, limits: Limits) -> bool:
    """Return True if `text` is a JSON object, as a call's arguments must be."""
    try:
        if len(text) <= _SHORT:
            return _skip_object(text) is not None
    except ValueError:
        pass  # msgspec refuses a lone surrogate, which the ordinary parser below accepts.
    try:
        return isinstance(jsontext.loads(text, limits), dict)
    except (ValueError, LimitExceeded, RecursionError):
        return False


def bad_arguments(call: FunctionCall, error: ValueError) -> ToolResult:
    """Return the error result for a call whose arguments cannot be parsed.

    The result quotes them, because the call itself goes back to the model with `{}`.
    """
    quoted = call.arguments[:_LONGEST_QUOTE]
    return ToolResult(
        call.call_id, f"the arguments are not valid: {error}. They were: {quoted}", True
    )


def input_item(item: object) -> JSONObject:
    """Return a `ToolCall`, a `ToolResult` or a mapping as one JSON item."""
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
