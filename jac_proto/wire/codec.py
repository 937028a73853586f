"""JAC messages to and from JSON text: written exactly, read generously.

`file.data` as a binary message. The guide names it but gives no layout, so this one is ours.

The fields that we only report. The guide leaves their shapes open, so we read any shape.

Each reader gives what it can make of a value, or None for the field's default. The value itself
stays in the message's `raw`.
"""

import functools
import struct
import typing
from collections.abc import Callable
from typing import Any, TypeAlias

import attrs
import msgspec

from jac_proto._support.jsontext import as_text, check_shape, dumps, parse
from jac_proto.errors import JacError
from jac_proto.limits import Limits
from jac_proto.model import ToolCall
from jac_proto.wire import chunk
from jac_proto.wire import messages as m
from jac_proto.wire.chunk import REFUSED, Chunk, Delta
from jac_proto.wire.messages import MESSAGES, AssistantChunk, ToolOutput, Unknown, WireMessage

_HEADER = struct.Struct(">IIQ")
_VERSION_1 = 1 << 24  # A version byte, then three zero bytes.


class FrameCodec:
    """A 16-byte big-endian header: version, transfer id, offset. Subclass it for another layout."""

    def header(self, transfer_id: int, offset: int, size: int) -> bytes:
        """What goes before `size` file bytes."""
        return _HEADER.pack(_VERSION_1, transfer_id, offset)

    def decode(self, message: bytes | bytearray) -> tuple[int, int, memoryview]:
        """The transfer id, the offset and the file bytes. Raises Malformed."""
        if len(message) < _HEADER.size:
            raise Malformed("a binary message is shorter than its 16-byte header")
        version, transfer_id, offset = _HEADER.unpack_from(message)
        if version != _VERSION_1:
            raise Malformed("a binary message's `version` is not 1 and three zero bytes")
        return transfer_id, offset, memoryview(message)[_HEADER.size :]


Reader: TypeAlias = Callable[[Any], Any]


def _as(hint: Any) -> Reader:
    """Reads a value of that type. A number may be written as `3.0` or `"3"`."""

    def read(value: Any) -> Any:
        try:
            return msgspec.convert(value, hint, strict=False)
        except (msgspec.ValidationError, UnicodeError):
            return None

    return read


def _object(**hints: Any) -> Reader:
    """Reads an object field by field, so that one odd field does not cost the others."""

    def read(value: Any) -> Any:
        if not isinstance(value, dict):
            return None
        fields = {name: _as(hint)(value.get(name)) for name, hint in hints.items()}
        return {name: field for name, field in fields.items() if field is not None}

    return read


def _names(value: Any) -> list[str] | None:
    """Names, or objects that have one, or the keys of a map."""
    if isinstance(value, dict):
        return [name for name, there in value.items() if there not in (False, None)]
    return list(filter(None, map(_name, value))) if isinstance(value, list) else None


def _name(entry: Any) -> str | None:
    if isinstance(entry, dict):
        return _name(entry.get("name") or entry.get("function"))
    return entry if isinstance(entry, str) else None


def _caps(value: Any) -> Any:
    return value if isinstance(value, dict) else _names([value] if type(value) is str else value)


def _code(value: Any) -> int | str:
    number = None if isinstance(value, str) else _as(int)(value)
    return as_text(value) if number is None else number


_text = _as(str)
_usage = _object(input_tokens=int, output_tokens=int, thinking_tokens=int)

REPORTED: dict[type, dict[str, Reader]] = {
    m.SessionDeclare: {"version": as_text, "client_caps": _caps},
    m.SessionReady: {
        "session_id": as_text,
        "accepted_tools": _names,
        "reasoning": _object(expose=str, effort=str, depth=int),
        "server_caps": _caps,
        "owner": _text,
    },
    Chunk: {"seq": _as(int)},
    Delta: {"thinking": _text, "tool_calls": _as(list[dict[str, Any]])},
    m.AssistantDone: {
        "usage": _usage,
        "stats": _as(dict[str, Any]),
        "session_usage": _object(total_tokens=int),
        "finish_reason": as_text,
    },
    m.SessionEnd: {"reason": as_text},
    m.ErrorMessage: {
        "code": _code,
        "message": as_text,
        "scope": _text,
        "usage": _usage,
        "model_code": as_text,
        "withdrawn": _as(bool),
        "file": _object(name=str, reason=str, transfer_id=int),
    },
    m.FileOffer: {"mime": _text},
    # As text, an odd reason is an unknown one. The default, `cancelled`, would delete the partial.
    m.FileCancel: {"reason": as_text},
    m.FileReject: {"reason": as_text},
    m.FileComplete: {"name": _text},
}
"""For each class on the wire, its reported fields and their readers."""


def unnested(fields: dict[str, Any]) -> dict[str, Any]:
    """An `error` laid flat, if its fields are inside an `error`, `data` or `payload` object."""
    flat = {name: value for name, value in fields.items() if value is not None}
    for name in ("error", "data", "payload"):
        if isinstance(inner := fields.get(name), dict):
            flat = unnested(inner) | flat
    if isinstance(text := fields.get("error"), str):
        flat.setdefault("message", text)
    return flat


_CLASSES: dict[str, type] = {rule.name: cls for cls, rule in MESSAGES.items()}
_CLASSES[chunk.TYPE] = chunk.Chunk


class _Head(msgspec.Struct, gc=False):
    type: str


_glance = msgspec.json.Decoder(_Head).decode


class Malformed(JacError):
    """Not a JAC message. The text names the field."""


def encode(message: WireMessage) -> bytes:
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


def decode(text: str, limits: Limits) -> WireMessage | Unknown:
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
    return typing.cast("WireMessage | Unknown", message)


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
