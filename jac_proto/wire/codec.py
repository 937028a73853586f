"""JAC messages to and from JSON text: written exactly, read generously."""

import functools
import typing
from collections.abc import Callable
from typing import Any

import attrs
import msgspec

from jac_proto.errors import JacError
from jac_proto.jsontext import check_shape, dumps, parse
from jac_proto.limits import Limits
from jac_proto.model import ToolCall
from jac_proto.wire import chunk
from jac_proto.wire.chunk import REFUSED
from jac_proto.wire.messages import MESSAGES, AssistantChunk, Message, ToolOutput, Unknown
from jac_proto.wire.reported import REPORTED, unnested

_CLASSES: dict[str, type] = {rule.name: cls for cls, rule in MESSAGES.items()}
_CLASSES[chunk.TYPE] = chunk.Chunk


class _Head(msgspec.Struct, gc=False):
    type: str


_glance = msgspec.json.Decoder(_Head).decode


class Malformed(JacError):
    """Not a JAC message. The text names the field."""


def encode(message: Message) -> bytes:
    """The UTF-8 JSON of `message`. Fields that are None are left out."""
    if type(message) is ToolOutput and message.is_error is None and message.attachments is None:
        return dumps({"type": "tool.output", "call_id": message.call_id, "output": message.output})
    if isinstance(message, AssistantChunk):
        delta = chunk.Delta(message.content or None, message.thinking or None, message.tool_calls)
        return dumps(chunk.Chunk(chunk.TYPE, message.seq, delta))
    fields = _present(message, {"type": MESSAGES[type(message)].name})
    if isinstance(message, ToolOutput):
        fields["output"] = message.output  # The user's value, as it is, and null is a value too.
    return dumps(fields)


def decode(text: str, limits: Limits) -> Message | Unknown:
    """The message in `text`. Raises Malformed or LimitExceeded."""
    if len(text) > limits.max_json_items and (long_chunk := chunk.read_text_chunk(text)):
        return long_chunk
    name = type_of(text)
    check_shape(text, limits)
    if name is not None and name not in _CLASSES:
        return Unknown(name, text)
    try:
        # An error whose fields are nested would pass for one that has none.
        message: Any = _decode_generously(text) if name == "error" else _decoder(name)(text)
    except (*REFUSED, KeyError):
        message = _decode_generously(text)
    if type(message) is chunk.Chunk:
        return chunk.flatten(message, text)
    if type(message) is ToolCall and not message.call_id:
        raise Malformed("tool.call: `call_id` is missing")
    if type(message) is not Unknown:
        object.__setattr__(message, "_raw", text)
    return typing.cast("Message | Unknown", message)


def type_of(text: str) -> str | None:
    """A message's `type`, if it can be had without building anything that needs a limit."""
    try:
        return _glance(text).type
    except REFUSED:
        return None


def _decode_generously(text: str) -> Any:
    """The slow way, for nulls, lone surrogates and reported fields of another shape."""
    try:
        fields = parse(text)
    except (ValueError, RecursionError) as error:
        raise Malformed(f"a message is not JSON: {error}") from None
    name = fields.get("type") if isinstance(fields, dict) else None
    if not isinstance(name, str):
        raise Malformed("a message must be an object with a string `type`")
    if name not in _CLASSES:
        return Unknown(name, text)
    if name == "error":
        fields = unnested(fields)
    try:
        return msgspec.convert(_known(fields, _CLASSES[name]), _CLASSES[name])
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Malformed(f"{name}: {error}") from None


@functools.cache
def _decoder(name: str) -> Callable[[str], Any]:
    return msgspec.json.Decoder(_CLASSES[name]).decode


@functools.cache
def _shape(cls: type) -> dict[str, type | None]:
    """Each field of `cls`, with the declared class of its value or its elements."""

    def nested(hint: Any) -> type | None:
        if attrs.has(hint) or hint is chunk.Delta:
            return typing.cast(type, hint)
        return next(filter(None, map(nested, typing.get_args(hint))), None)

    return {name: nested(hint) for name, hint in typing.get_type_hints(cls).items()}


def _known(value: Any, cls: type | None) -> Any:
    """`value` without the nulls and the unknown fields of the objects that `cls` declares.

    Their reported fields are put into a shape that `cls` takes.
    """
    if cls and isinstance(value, list):
        return [_known(element, cls) for element in value]
    if cls and isinstance(value, dict):
        shape, readers = _shape(cls), REPORTED.get(cls, {})
        given = {k: v for k, v in value.items() if k in shape and v is not None}
        read = {k: readers[k](v) if k in readers else _known(v, shape[k]) for k, v in given.items()}
        return {k: v for k, v in read.items() if v is not None}
    return value


def _present(value: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """Add the fields of `value` that are not None."""
    for name, nested in _shape(type(value)).items():  # type: ignore[arg-type]
        if (field := getattr(value, name)) is None:
            continue
        if nested and isinstance(field, tuple):
            field = [_present(element, {}) for element in field]
        elif nested:
            field = _present(field, {})
        fields[name] = field
    return fields
