"""Reads and writes JSON, within limits.

A peer's text is measured before it is parsed, because a short text can build a great many objects
or overflow the stack. `check_shape` does that with byte operations and builds no value.

msgspec does the parsing and writing. It refuses lone surrogates, which peers do send, since
JavaScript can cut an emoji in two. Those texts go through the standard library.
"""

import json
import math
import re
from itertools import accumulate
from typing import Any

import msgspec

from jac_proto.limits import Limits

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_has_null = re.compile(rb"null(?<![^:,\[]null)").search
# With so few brackets, commas and quotes, it does no harm to count those inside strings too.
_FEW_MARKS = 2000
_DEPTH_STEP = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}


class FromJson:
    """A value that remembers the JSON it was read from, so that unknown fields stay reachable."""

    __slots__ = ("_raw",)

    @property
    def raw(self) -> str | None:
        """The JSON text as it arrived, with any unknown fields, or None for a value made here."""
        return getattr(self, "_raw", None)


def dumps(value: Any) -> bytes:
    """Return compact JSON. A lone surrogate is escaped, and NaN becomes null."""
    try:
        return _encode(value)
    except UnicodeEncodeError:
        plain = json.loads(json.dumps(_builtins(value)), parse_constant=lambda _: None)
        return json.dumps(plain, separators=(",", ":")).encode()


def dumps_exact(value: Any) -> bytes:
    """Like `dumps`, but raises ValueError for what JSON cannot carry, NaN included."""
    try:
        text = dumps(value)
        # NaN is written as null, so only a text with a null value needs the slow check. The four
        # letters alone turn up in any long base64.
        if b"null" in text and _has_null(text):
            json.dumps(_builtins(value, str_keys=True), allow_nan=False)
    except (TypeError, ValueError, RecursionError, msgspec.EncodeError) as error:
        raise ValueError(f"JSON cannot carry this value: {error}") from None
    return text


def decoded(value: Any) -> Any:
    """Return a copy of `value` with no Struct or `msgspec.Raw` left in it. Raises ValueError."""
    return parse(dumps(value))


def loads(text: str | bytes, limits: Limits) -> Any:
    """Parse a peer's JSON. Raises ValueError or LimitExceeded."""
    check_shape(text, limits)
    return parse(text)


def parse(text: str | bytes) -> Any:
    """Parse JSON that is ours or has passed `check_shape`. Raises ValueError."""
    try:
        return _decode(text)
    except (msgspec.DecodeError, UnicodeError):
        text = text if isinstance(text, str) else text.decode()
        return json.loads(text, parse_constant=_finite, parse_float=_finite)


def check_shape(text: str | bytes, limits: Limits, depth: int = 0) -> int:
    """Raise LimitExceeded if parsing `text` would nest too deep or build too many values.

    `depth` is how many arrays and objects are around `text`. The result is an upper bound on the
    number of its values.
    """
    deepest = limits.max_json_depth - depth
    if len(text) <= deepest and len(text) <= limits.max_json_items:
        return len(text) // 2
    data = utf8(text) if isinstance(text, str) else text
    marks = data.translate(None, _NOT_STRUCTURE)
    opened = marks.count(b"[") + marks.count(b"{")
    if opened <= deepest and len(marks) <= min(_FEW_MARKS, limits.max_json_items):
        return opened + marks.count(b",")
    # The cheap bounds were not enough, so leave out the characters that are inside strings.
    if b'\\"' in data:
        marks = _marks(data)
    if marks.count(b'"') > 4 * limits.max_json_items + 2:
        raise limits.exceeded("max_json_items")
    marks = _outside_strings(marks)
    brackets = marks.replace(b",", b"")
    steps = map(_DEPTH_STEP.__getitem__, brackets[: 2 * limits.max_json_items])
    if max(accumulate(steps), default=0) > deepest:
        raise limits.exceeded("max_json_depth")
    if (values := len(marks) - len(brackets) // 2) > limits.max_json_items:
        raise limits.exceeded("max_json_items")
    return values


def count_values(data: bytes) -> int:
    """Return about how many values are in JSON text that is ours or has passed `check_shape`."""
    marks = _outside_strings(_marks(data))
    return len(marks) - marks.count(b"]") - marks.count(b"}")


def _marks(data: bytes) -> bytes:
    """Return the brackets, commas and unescaped quotes of a JSON text."""
    if b'\\"' in data:
        # A replacement of the same length takes one pass over the text, and a deletion takes two.
        data = data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    return data.translate(None, _NOT_STRUCTURE)


def _outside_strings(marks: bytes) -> bytes:
    return b"".join(marks.replace(b'""', b"").split(b'"')[::2])


def utf8(text: str) -> bytes:
    """Return the UTF-8 of `text`, even if it has lone surrogates."""
    return text.encode("utf-8", "surrogatepass")


def as_text(value: Any) -> str:
    """Return a string as it is, and any other value as JSON text."""
    return value if isinstance(value, str) else dumps(value).decode()


def _builtins(value: Any, str_keys: bool = False) -> Any:
    return msgspec.to_builtins(value, str_keys=str_keys, enc_hook=_parse_raw)


def _parse_raw(value: Any) -> Any:
    if type(value) is not msgspec.Raw:
        raise TypeError(f"Encoding objects of type {type(value).__name__} is unsupported")
    return parse(bytes(value))


def _finite(number: str) -> float:
    if not math.isfinite(value := float(number)):
        raise ValueError(f"{number[:40]} is not a finite number")
    return value
