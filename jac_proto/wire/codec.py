"""Turns JAC messages into JSON text or binary frames, and back.

Messages are written in one exact form and read leniently, because the protocol's guide leaves many
shapes open. `decode` first tries msgspec's strict decoder, which is fast. If that refuses the text,
it parses plain JSON, tidies it, and converts the result.

Leniency stops at the fields that decide what is said, run or stored. A wrong type in one of those
makes the message malformed. The other fields are only reported to the application, and `REPORTED`
lists them. They never make a message malformed, and their original values stay in its `raw`.
"""

import functools
import struct
import typing
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

import attrs
import msgspec

from jac_proto._support.jsontext import as_text, check_shape, dumps, dumps_exact, parse
from jac_proto.errors import JacError, LimitExceeded, LocalProtocolError
from jac_proto.limits import Limits
from jac_proto.model import ToolCall
from jac_proto.wire import chunk
from jac_proto.wire import messages as m
from jac_proto.wire.chunk import REFUSED, Chunk, Delta
from jac_proto.wire.messages import MESSAGES, AssistantChunk, ToolOutput, Unknown, WireMessage

_HEADER = struct.Struct(">IIQ")
_VERSION_1 = 1 << 24  # The header starts with a version byte and three zero bytes.
_ALWAYS_JSON = (str, int, type(None))
_CLASSES: dict[str, type] = {rule.name: cls for cls, rule in MESSAGES.items()}
_CLASSES[chunk.TYPE] = chunk.Chunk


class Malformed(JacError):
    """The peer sent something that is not a valid JAC message. The text names the field."""


class FrameCodec:
    """The layout of `file.data` as a binary message.

    The protocol's guide gives no layout, so this one is the library's own. It has a big-endian
    header of 16 bytes: the version 1, three zero bytes, a 32-bit transfer id and a 64-bit offset.
    For another layout, override both methods and pass an instance as `frames=`.
    """

    def header(self, transfer_id: int, offset: int, size: int) -> bytes:
        """Return the bytes that go before a piece of a file.

        Args:
            transfer_id: The transfer that the piece belongs to.
            offset: Where in the file the piece starts.
            size: The length of the piece in bytes.
        """
        return _HEADER.pack(_VERSION_1, transfer_id, offset)

    def decode(self, message: bytes | bytearray) -> tuple[int, int, memoryview]:
        """Take a binary message apart.

        Args:
            message: One whole binary WebSocket message.

        Returns:
            The transfer id, the offset, and a view of the file's bytes.

        Raises:
            JacError: The message does not have this layout. Any exception from this method ends the
                session with error 4900.
        """
        if len(message) < _HEADER.size:
            raise Malformed("a binary message is shorter than its 16-byte header")
        version, transfer_id, offset = _HEADER.unpack_from(message)
        if version != _VERSION_1:
            raise Malformed("a binary message's `version` is not 1 and three zero bytes")
        return transfer_id, offset, memoryview(message)[_HEADER.size :]


def encode(message: WireMessage) -> bytes:
    """Return the JSON of `message` as UTF-8, without the fields that are None."""
    if type(message) is ToolOutput and message.is_error is None and message.attachments is None:
        return dumps({"type": "tool.output", "call_id": message.call_id, "output": message.output})
    if isinstance(message, AssistantChunk):
        delta = chunk.Delta(message.content or None, message.thinking or None, message.tool_calls)
        return dumps(chunk.Chunk(chunk.TYPE, message.seq, delta))
    fields = _add_fields(message, {"type": MESSAGES[type(message)].name})
    if isinstance(message, ToolOutput):
        fields["output"] = message.output  # A tool may return None, so this null is written.
    return dumps(fields)


def encode_checked(message: WireMessage, value: Any, limits: Limits) -> bytes:
    """Encode a client's `message`, and raise LocalProtocolError if the server would refuse it.

    `value` is the part of the message that came from the application. It is checked apart, because
    the encoder would silently change something like NaN that JSON cannot carry.
    """
    try:
        if not isinstance(value, _ALWAYS_JSON):
            dumps_exact(value)
        text = encode(message)
        if len(text) > limits.max_message_size:
            raise limits.exceeded("max_message_size")
        check_shape(text, limits)
        # A server ends the session over a field of the wrong type, so read the message as it
        # would. The two that every turn sends are spared, since their methods check them.
        if type(message) not in (m.UserMessage, ToolOutput):
            decode(text.decode(), limits)
    except (TypeError, ValueError, LimitExceeded, Malformed) as error:
        raise LocalProtocolError(str(error)) from None
    return text


def decode(text: str, limits: Limits) -> WireMessage | Unknown:
    """Return the message in `text`. Raises Malformed or LimitExceeded."""
    if len(text) > limits.max_json_items and (long_chunk := chunk.read_text_chunk(text)):
        return long_chunk
    name = type_of(text)
    check_shape(text, limits)
    if name is not None and name not in _CLASSES:
        return Unknown(name, text)
    try:
        # Every field of an error is optional, so the strict decoder would miss nested ones.
        message: Any = _decode_leniently(text) if name == "error" else _decoder(name)(text)
    except (*REFUSED, KeyError):
        message = _decode_leniently(text)
    if type(message) is chunk.Chunk:
        return chunk.flatten(message, text)
    if type(message) is ToolCall and not message.call_id:
        raise Malformed("tool.call: `call_id` is missing")
    if type(message) is not Unknown:
        object.__setattr__(message, "_raw", text)
    return typing.cast("WireMessage | Unknown", message)


def type_of(text: str) -> str | None:
    """Return a message's `type`, or None if it cannot be read.

    The other fields are skipped and not built, so this is safe on a text that exceeds the limits.
    """
    try:
        return _decode_head(text).type
    except REFUSED:
        return None


class _Head(msgspec.Struct, gc=False):
    type: str


_decode_head = msgspec.json.Decoder(_Head).decode


def _decode_leniently(text: str) -> Any:
    """Read a message that has nulls, lone surrogates or reported fields of an unusual shape."""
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
        fields = _flatten_error(fields)
    try:
        return msgspec.convert(_normalize(fields, _CLASSES[name]), _CLASSES[name])
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Malformed(f"{name}: {error}") from None


def _flatten_error(fields: dict[str, Any]) -> dict[str, Any]:
    """Lift an error's fields out of any nested `error`, `data` or `payload` object."""
    flat = {name: value for name, value in fields.items() if value is not None}
    for name in ("error", "data", "payload"):
        if isinstance(inner := fields.get(name), dict):
            flat = _flatten_error(inner) | flat
    if isinstance(text := fields.get("error"), str):
        flat.setdefault("message", text)
    return flat


@functools.cache
def _decoder(name: str) -> Callable[[str], Any]:
    return msgspec.json.Decoder(_CLASSES[name]).decode


@functools.cache
def _field_classes(cls: type) -> dict[str, type | None]:
    """Map each field of `cls` to the message class of its value or elements, or else to None."""

    def nested(hint: Any) -> type | None:
        if attrs.has(hint) or hint is chunk.Delta:
            return typing.cast(type, hint)
        return next(filter(None, map(nested, typing.get_args(hint))), None)

    return {name: nested(hint) for name, hint in typing.get_type_hints(cls).items()}


def _normalize(value: Any, cls: type | None) -> Any:
    """Return parsed JSON in a form that msgspec can convert to `cls`.

    Nulls and unknown fields are dropped, and reported fields go through their readers. Free-form
    JSON, such as a tool's arguments, has no `cls` and is left as it is.
    """
    if cls and isinstance(value, list):
        return [_normalize(element, cls) for element in value]
    if cls and isinstance(value, dict):
        shape, readers = _field_classes(cls), REPORTED.get(cls, {})
        given = {k: v for k, v in value.items() if k in shape and v is not None}
        read = {
            k: readers[k](v) if k in readers else _normalize(v, shape[k]) for k, v in given.items()
        }
        return {k: v for k, v in read.items() if v is not None}
    return value


def as_fields(value: Any) -> dict[str, Any]:
    """Return the JSON object for a part of a message, such as a `Usage`."""
    return _add_fields(value, {})


def _add_fields(value: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """Add to `fields` each field of `value` that is not None, and return `fields`."""
    for name, nested in _field_classes(type(value)).items():  # type: ignore[arg-type]
        # The guide's `usage` has no `cached_tokens`, so that is written only if there are some.
        if (field := getattr(value, name)) is None or (name == "cached_tokens" and not field):
            continue
        if nested and isinstance(field, tuple):
            field = [each if type(each) is int else _add_fields(each, {}) for each in field]
        elif nested:
            field = _add_fields(field, {})
        fields[name] = field
    return fields


# Readers of reported fields. Each returns None to ask for the default of its field.

Reader: TypeAlias = Callable[[Any], Any]


def _as(hint: Any) -> Reader:
    """Make a reader for values of the type `hint`. It takes `3.0` or `"3"` for an integer."""

    def read(value: Any) -> Any:
        try:
            return msgspec.convert(value, hint, strict=False)
        except (msgspec.ValidationError, UnicodeError):
            return None

    return read


def _object(**hints: Any) -> Reader:
    """Make a reader that takes an object field by field, so that a bad one spoils no other."""

    def read(value: Any) -> Any:
        if not isinstance(value, dict):
            return None
        fields = {name: _as(hint)(value.get(name)) for name, hint in hints.items()}
        return {name: field for name, field in fields.items() if field is not None}

    return read


def _names(value: Any) -> list[str] | None:
    """Read names from a list of strings, a list of objects with names, or a map to booleans."""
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
read_usage = _object(input_tokens=int, output_tokens=int, thinking_tokens=int, cached_tokens=int)

REPORTED: dict[type, dict[str, Reader]] = {
    m.SessionDeclare: {"version": as_text, "client_caps": _caps},
    m.SessionReady: {
        "session_id": as_text,
        "accepted_tools": _names,
        "reasoning": _object(expose=str, effort=str, depth=int),
        "server_caps": _caps,
        "owner": _text,
        "resume_token": _text,
    },
    Chunk: {"seq": _as(int)},
    Delta: {"thinking": _text, "tool_calls": _as(list[dict[str, Any]])},
    m.AssistantDone: {
        "usage": read_usage,
        "stats": _as(dict[str, Any]),
        "session_usage": _object(total_tokens=int),
        "finish_reason": as_text,
        "compacted": _object(summary=str, kept_turns=int),
    },
    m.SessionEnd: {"reason": as_text, "reconnect": _as(bool)},
    m.ErrorMessage: {
        "code": _code,
        "message": as_text,
        "scope": _text,
        "usage": read_usage,
        "model_code": as_text,
        "withdrawn": _as(bool),
        "file": _object(name=str, reason=str, transfer_id=int),
        "status": _as(int),
        "retry_after": _as(Annotated[float, msgspec.Meta(ge=0, le=1e9)]),
    },
    m.FileOffer: {"mime": _text},
    # A reason of the wrong type becomes text, and so counts as unknown. If it took the default,
    # `cancelled`, the partial file would be deleted.
    m.FileCancel: {"reason": as_text},
    m.FileReject: {"reason": as_text},
    m.FileComplete: {"name": _text},
}
"""The fields of each class that are only reported, with the function that reads each."""
