"""Converts between bytes and JSON values, as JSON text, canonical JSON (RFC 8785) or CBOR.

A checksum covers a packet's canonical JSON, so every form must mean exactly one value that
canonical JSON can carry. The invariant is that `load` and `dump` refuse anything else, such as a
repeated key, NaN, a lone surrogate or an integer that would be rounded.

msgspec's sorted output is already canonical for nearly every value. `_prepare` finds the exceptions
in one walk, rewrites the common ones, and has the rfc8785 package write the others.
"""

import json
import math
import re
from array import array
from collections import Counter
from collections.abc import Iterator
from typing import Any

import cbor2
import msgspec
import rfc8785

from jac_proto._support import jsontext
from jac_proto.errors import LimitExceeded
from jac_proto.limits import Limits
from jac_proto.uai.issues import InvalidPacket, Issue, capped, child, past_limit

MAX_INTEGER = 2**53 - 1
"""The largest integer that every JSON reader holds exactly."""

_encode = msgspec.json.Encoder().encode

_encode_sorted = msgspec.json.Encoder(order="sorted").encode

_decode = msgspec.json.Decoder().decode
_BACKSLASH, _QUOTE = b'\\"'

_beyond_bmp = re.compile("[\U00010000-\U0010ffff]").search

_surrogate = re.compile("[\ud800-\udfff]").search


def canonical_json(value: Any) -> bytes:
    """Return the one spelling of the JSON `value` that RFC 8785 allows.

    Raises:
        ValueError: It holds NaN, an infinity, an integer that would be rounded, a lone surrogate, a
            key that is not a string, or anything else that is not JSON.
    """
    try:
        return _encode_sorted(_prepare([value])[0])
    except (TypeError, UnicodeError, RecursionError) as error:
        raise ValueError(f"canonical JSON cannot carry this value: {error}") from None


def load(data: bytes, limits: Limits) -> Any:
    """Return the value in a JSON text or a CBOR array. Raises InvalidPacket."""
    try:
        if len(data) > limits.max_packet_size:
            raise limits.exceeded("max_packet_size")
        return _load_cbor(data, limits) if _is_cbor(data) else _load_json(data, limits)
    except LimitExceeded as error:
        raise past_limit(error) from None
    except RecursionError:
        raise past_limit(limits.exceeded("max_json_depth")) from None


def dump(value: Any, limits: Limits) -> bytes:
    """Return `value` as minified JSON, with its keys in their own order. Raises InvalidPacket."""
    try:
        try:
            _prepare([value])
            return _encode(value)
        except (ValueError, TypeError) as error:
            issues = capped(_value_issues(value, "$")) or [Issue("$", "not_json", str(error))]
            raise InvalidPacket(issues) from None
    except RecursionError:
        raise past_limit(limits.exceeded("max_json_depth")) from None


def dump_cbor(value: Any) -> bytes:
    """Return a JSON value as CBOR, with no tags."""
    return cbor2.dumps(value, encoders={int: _write_integer})


def refuse_repeated_keys(text: bytes, value: Any) -> None:
    """Raise ValueError if an object in `text`, which was decoded to `value`, has a key twice.

    msgspec lets the last of two equal keys win, which leaves fewer strings than the text has.
    """
    written = _encode(value)
    if written != text and _count_quotes(written) != _count_quotes(text):
        raise ValueError("a key appears twice")


def check_values(container: Any, depth: int) -> None:
    """Raise ValueError for too large an integer, and RecursionError past `depth` levels."""
    if depth < 1:
        raise RecursionError
    for value in container.values() if type(container) is dict else container:
        kind = type(value)
        if kind is str or value is None:
            continue
        if kind is dict or kind is list:
            check_values(value, depth - 1)
        elif kind is int and abs(value) > MAX_INTEGER and not _can_carry(value):
            raise ValueError("an integer is too large")


def _can_carry(number: int) -> bool:
    """True if canonical JSON writes this integer unchanged: it is small, or it spells a double."""
    if abs(number) <= MAX_INTEGER:
        return True
    # From 1e21 on, a double is written with an exponent.
    return abs(number) < 10**21 and rfc8785.dumps(float(number)) == b"%d" % number


def _prepare(container: Any) -> Any:
    """Return a dict or list that msgspec writes canonically, copying it only if it must change."""
    result = container
    is_object = type(container) is dict
    if not is_object and len(container) > 64 and _all_small_naturals(container):
        return container
    for key, value in container.items() if is_object else enumerate(container):
        kind = type(value)
        if kind is str:
            continue
        if kind is int and (abs(value) <= MAX_INTEGER or _can_carry(value)):
            continue
        if kind is dict or kind is list:
            if not value or (part := _prepare(value)) is value:
                continue
        elif kind is float and (size := abs(value)) < 1e15:
            if value.is_integer():
                part = int(value)
            elif size >= 1e-5 or size < 1e-6:
                continue
            else:  # msgspec writes these numbers with an exponent, and the RFC writes them without.
                digits = _encode_sorted(size)[:-3].replace(b".", b"")
                part = msgspec.Raw((b"0.00000" if value > 0 else b"-0.00000") + digits)
        elif kind is bool or value is None:
            continue
        else:
            part = msgspec.Raw(rfc8785.dumps(value))
        if result is container:
            result = container.copy()
        result[key] = part
    if is_object and not (keys := "".join(container)).isascii() and _beyond_bmp(keys):
        # The RFC sorts keys by UTF-16 units and msgspec by code points. The two orders differ only
        # for characters beyond U+FFFF.
        order = sorted(result, key=lambda key: key.encode("utf-16-be"))
        members = [_encode_sorted(key) + b":" + _encode_sorted(result[key]) for key in order]
        return msgspec.Raw(b"{%b}" % b",".join(members))
    return result


def _all_small_naturals(items: list[Any]) -> bool:
    """True if all fit in 32 unsigned bits, as token ids do. `array` checks that without a loop."""
    try:
        array("I", items)
    except (TypeError, OverflowError):
        return False
    return True


def _count_quotes(text: bytes) -> int:
    """Count the quotation marks that open or close a string in valid JSON."""
    if _BACKSLASH not in text:
        return text.count(_QUOTE)
    if b'\\\\"' in text:  # Only after two backslashes is it unclear if a mark is escaped.
        text = text.replace(b"\\\\", b"")
    return text.count(_QUOTE) - text.count(b'\\"')


def _load_json(data: bytes, limits: Limits) -> Any:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        message = f"the text is not {error.encoding.upper()} at byte {error.start}"
        raise _refusal("bad_encoding", f"{message}; save it as UTF-8") from None
    data = text.encode()
    jsontext.check_shape(data, limits)
    try:
        value = _decode(data)
        refuse_repeated_keys(data, value)
        check_values([value], limits.max_json_depth + 1)
        return value
    except ValueError:
        pass
    # The text has a fault. The standard library's parser accepts more, so it lets us say what the
    # fault is and where.
    try:
        value = json.loads(text, object_pairs_hook=_Members, parse_int=_integer)
    except json.JSONDecodeError as error:
        where = f"{error.msg}: line {error.lineno}, column {error.colno}"
        message = (
            f"this is not JSON: {where}" if text.strip() else "there is no packet: it is empty"
        )
        raise _refusal("bad_json", message) from None
    raise InvalidPacket(capped(_value_issues(value, "$")) or [Issue("$", "bad_json", "not JSON")])


class _Members(dict[str, Any]):
    """An object that remembers which keys it was given twice."""

    __slots__ = ("repeated",)

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        keys = Counter(key for key, _ in pairs) if len(pairs) > len(self) else {}
        self.repeated = [key for key, count in keys.items() if count > 1]


def _integer(digits: str) -> int:
    # `int` refuses very long numbers, and 23 characters are already out of range.
    return int(digits[:23])


def _value_issues(value: Any, path: str) -> Iterator[Issue]:
    """Yield an issue for each part of `value` that canonical JSON cannot carry."""
    if isinstance(value, dict):
        for key in getattr(value, "repeated", ()):
            yield Issue(child(path, key), "duplicate_key", "this key appears more than once")
        for key, member in value.items():
            if isinstance(key, str):
                yield from _value_issues(key, where := child(path, key))
                yield from _value_issues(member, where)
            else:
                yield Issue(path, "not_json", f"a key is {type(key).__name__}, not a string")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _value_issues(item, child(path, index))
    elif isinstance(value, str):
        if _surrogate(value):
            yield Issue(path, "bad_string", "this string has half of a surrogate pair")
    elif isinstance(value, float):
        if not math.isfinite(value):
            what = "NaN" if math.isnan(value) else "infinity or a number this large"
            yield Issue(path, "bad_number", f"canonical JSON cannot carry {what}")
    elif isinstance(value, int):
        if not _can_carry(value):
            message = "canonical JSON would change this integer past 2^53 - 1; make it a string"
            yield Issue(path, "bad_number", message)
    elif value is not None:
        yield Issue(path, "not_json", f"JSON has no {type(value).__name__}")


def _is_cbor(data: bytes) -> bool:
    """True if `data` starts a CBOR array. No JSON text starts with such a byte."""
    return b"\x80" <= data[:1] <= b"\x9f"


def _load_cbor(data: bytes, limits: Limits) -> Any:
    _scan_cbor(data, limits)
    try:
        value = cbor2.loads(data, max_depth=limits.max_json_depth + 1, allow_duplicate_keys=False)
    except cbor2.CBORDecodeError as error:
        if "duplicate" in str(error).lower():
            raise _refusal("duplicate_key", "a CBOR map has one key twice") from None
        raise _refusal("bad_cbor", f"this is not CBOR: {error}") from None
    dump(value, limits)
    return value


def _scan_cbor(data: bytes, limits: Limits) -> None:
    """Refuse what cbor2 would let through: too many items, tags, and bytes after the array."""
    at = items = 0
    # Each open container has the number of its items still to come, and whether it is a map.
    containers = [(1, False)]
    while containers:
        left, is_map = containers.pop()
        if not left:
            continue
        containers.append((left - 1, is_map))
        if at >= len(data):
            raise _refusal("bad_cbor", "the CBOR is cut short")
        major, size = divmod(data[at], 32)
        if major in (2, 6) or size > 27 or (is_map and left % 2 == 0 and major != 3):
            what = "a tag, a byte string, an indefinite length or a key that is not text"
            raise _refusal("bad_cbor", f"byte {at} of the CBOR starts {what}")
        at += 1
        if size >= 24:
            width = 1 << (size - 24)
            size = int.from_bytes(data[at : at + width])
            at += width
        if major == 3:
            at += size
        elif major in (4, 5):
            items += size
            containers.append((size * (major - 3), major == 5))
            if items > limits.max_json_items:
                raise limits.exceeded("max_json_items")
            if len(containers) - 1 > limits.max_json_depth:
                raise limits.exceeded("max_json_depth")
    if at < len(data):
        raise _refusal("bad_cbor", f"more follows the CBOR array, from byte {at}")


def _write_integer(encoder: cbor2.CBOREncoder, number: int) -> None:
    if abs(number) < 2**64:
        encoder.encode_int(number)
    # A larger integer would need a tag. It can only be the spelling of a double, so write that.
    else:
        encoder.encode_float(float(number))


def _refusal(code: str, message: str) -> InvalidPacket:
    return InvalidPacket([Issue("$", code, message)])
