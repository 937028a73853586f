"""Canonical JSON (RFC 8785).

msgspec's sorted output is already canonical for nearly every value. One walk finds the rest,
mends the common cases, and has rfc8785 write the others.
"""

import re
from array import array
from typing import Any

import msgspec
import rfc8785

MAX_INTEGER = 2**53 - 1
"""The largest integer that every JSON reader holds exactly."""

_encode = msgspec.json.Encoder(order="sorted").encode
_beyond_bmp = re.compile("[\U00010000-\U0010ffff]").search


def can_carry(number: int) -> bool:
    """Whether canonical JSON writes this integer as it is: it is small, or spells a double."""
    if abs(number) <= MAX_INTEGER:
        return True
    # From 1e21 on, a double is written with an exponent.
    return abs(number) < 10**21 and rfc8785.dumps(float(number)) == b"%d" % number


def canonical_json(value: Any) -> bytes:
    """The one spelling of `value` that RFC 8785 allows.

    Raises ValueError for NaN, an infinity, an integer that it would have to round, a lone
    surrogate, a key that is no string, and anything that is not JSON.
    """
    try:
        return _encode(prepared([value])[0])
    except (TypeError, UnicodeError, RecursionError) as error:
        raise ValueError(f"canonical JSON cannot carry this value: {error}") from None


def _small_naturals(items: list[Any]) -> bool:
    """Whether all fit 32 unsigned bits, as token ids do. An array checks that with no loop."""
    try:
        array("I", items)
    except (TypeError, OverflowError):
        return False
    return True


def prepared(container: Any) -> Any:
    """A dict or list that msgspec writes canonically: this one, or a copy with parts replaced."""
    result = container
    is_object = type(container) is dict
    if not is_object and len(container) > 64 and _small_naturals(container):
        return container
    for key, value in container.items() if is_object else enumerate(container):
        kind = type(value)
        if kind is str:
            continue
        if kind is int and (abs(value) <= MAX_INTEGER or can_carry(value)):
            continue
        if kind is dict or kind is list:
            if not value or (part := prepared(value)) is value:
                continue
        elif kind is float and (size := abs(value)) < 1e15:
            if value.is_integer():
                part = int(value)
            elif size >= 1e-5 or size < 1e-6:
                continue
            else:  # msgspec starts on exponents one place before ECMAScript does.
                digits = _encode(size)[:-3].replace(b".", b"")
                part = msgspec.Raw((b"0.00000" if value > 0 else b"-0.00000") + digits)
        elif kind is bool or value is None:
            continue
        else:
            part = msgspec.Raw(rfc8785.dumps(value))
        if result is container:
            result = container.copy()
        result[key] = part
    if is_object and not (keys := "".join(container)).isascii() and _beyond_bmp(keys):
        # The RFC sorts by UTF-16 units and msgspec by code points. They differ only here.
        order = sorted(result, key=lambda key: key.encode("utf-16-be"))
        members = [_encode(key) + b":" + _encode(result[key]) for key in order]
        return msgspec.Raw(b"{%b}" % b",".join(members))
    return result
