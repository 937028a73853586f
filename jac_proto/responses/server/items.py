"""Turns a request's `input` into the items of a conversation."""

from collections.abc import Callable
from typing import Any

from jac_proto import jsontext
from jac_proto.limits import Limits
from jac_proto.model import Image, Item, Message, ToolCall, ToolResult
from jac_proto.responses.server.fields import (
    Refusal,
    choice,
    none_of,
    optional,
    required,
    unsupported,
)

_ITEMS = ("message", "function_call", "function_call_output", "reasoning", "item_reference")
_ROLES = ("user", "assistant", "system", "developer")
_TEXT_FIELDS = {"input_text": "text", "output_text": "text", "refusal": "refusal"}


def read_input(
    value: str | list[Any],
    earlier: tuple[Item, ...],
    find: Callable[[str], Item | None],
    limits: Limits,
) -> tuple[Item, ...]:
    """The items that `value` adds to `earlier`. `find` looks up an output item by its id."""
    if isinstance(value, str):
        return (Message("user", (value,)),)
    _check_arguments(value, limits)
    calls = {item.call_id for item in earlier if isinstance(item, ToolCall)}
    items = []
    for index, fields in enumerate(value):
        try:
            item = _read_item(fields, find, limits)
            if isinstance(item, ToolCall):
                calls.add(item.call_id)
            elif isinstance(item, ToolResult) and item.call_id not in calls:
                raise Refusal("call_id", "matches no earlier function_call")
        except Refusal as refusal:
            raise refusal.inside(f"input[{index}]") from None
        if item is not None:
            items.append(item)
    return tuple(items)


def _check_arguments(items: list[Any], limits: Limits) -> None:
    """Arguments are JSON inside strings, which the body's check skipped. They share one limit.

    Only a call's count: a stray quote would hide all that follows, but in a call it is refused.
    """
    calls = [item for item in items if type(item) is dict and item.get("type") == "function_call"]
    texts = [call.get("arguments") for call in calls]
    jsontext.check_shape(",".join([text for text in texts if type(text) is str]), limits)


def _read_item(fields: Any, find: Callable[[str], Item | None], limits: Limits) -> Item | None:
    kind = optional(fields, "type", str)
    if kind is None:
        kind = "item_reference" if fields.keys() - {"type"} == {"id"} else "message"
    if kind == "message":
        role = required(fields, "role", str)
        if role not in _ROLES:
            raise none_of("role", _ROLES)
        return Message(role, _read_content(fields, "content"))
    if kind == "function_call":
        name, call_id = required(fields, "name", str), required(fields, "call_id", str)
        return ToolCall(name, _read_arguments(required(fields, "arguments", str), limits), call_id)
    if kind == "function_call_output":
        parts = _read_content(fields, "output")
        texts = [part for part in parts if isinstance(part, str)]
        if len(texts) < len(parts):
            raise Refusal("output", "may hold only text", "unsupported_value")
        return ToolResult(required(fields, "call_id", str), "".join(texts))
    if kind == "reasoning":  # Clients hand our summaries back. A model has no use for them.
        return None
    if kind == "item_reference":
        item_id = required(fields, "id", str)
        item = find(item_id)
        if item is None and not item_id.startswith("rs_"):
            raise Refusal("id", "names no item that this server still has", "item_not_found")
        return item
    raise none_of("type", _ITEMS)


def _read_arguments(text: str, limits: Limits) -> dict[str, Any]:
    try:
        arguments = jsontext.loads(text or "{}", limits)
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        raise Refusal("arguments", "must be the JSON text of an object")
    return arguments


def _read_content(fields: Any, name: str) -> tuple[str | Image, ...]:
    content = required(fields, name, str, list)
    if type(content) is str:
        return (content,)
    parts = []
    for index, part in enumerate(content):
        try:
            parts.append(_read_part(part))
        except Refusal as refusal:
            raise refusal.inside(f"{name}[{index}]") from None
    return tuple(parts)


def _read_part(part: Any) -> str | Image:
    kind = required(part, "type", str)
    if kind in _TEXT_FIELDS:
        text: str = required(part, _TEXT_FIELDS[kind], str)
        return text
    if kind != "input_image":
        raise none_of("type", [*_TEXT_FIELDS, "input_image"])
    if part.get("file_id") is not None:
        raise unsupported("file_id")
    url = required(part, "image_url", str)
    if not url[:8].lower().startswith(("https://", "http://", "data:")):
        raise Refusal("image_url", "must be an http, https or data URL")
    return Image(url, choice(part, "detail", ("auto", "low", "high", "original")))
