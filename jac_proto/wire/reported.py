"""The fields that we only report. The guide leaves their shapes open, so we read any shape.

Each reader gives what it can make of a value, or None for the field's default. The value itself
stays in the message's `raw`.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import msgspec

from jac_proto.jsontext import as_text
from jac_proto.wire import messages as m
from jac_proto.wire.chunk import Chunk, Delta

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
