"""Keyed JSON to a `Packet` in one pass. It says only yes or no; `schema` explains a no.

msgspec checks a private Struct twin of each class, unknown fields included, which it cannot do
for attrs classes. A generated function copies the twin into the attrs values, and counts the
strings and keys that it meets. msgspec lets the last of two equal keys win, so a text with more
strings than that count has a duplicate.
"""

from collections.abc import Callable, Mapping
from functools import reduce
from operator import or_
from typing import Any

import attrs
import msgspec
from msgspec import inspect

from jac_proto import jsontext
from jac_proto.limits import Limits
from jac_proto.uai import envelope, issues, profiles
from jac_proto.uai.canonical import MAX_INTEGER
from jac_proto.uai.envelope import Packet
from jac_proto.uai.shapes import Field, Shape
from jac_proto.uai.syntax import count_quotes, count_strings

_OUR_MODULES = (envelope.__name__, issues.__name__, profiles.__name__)
_NOT_ITEMS = bytes(set(range(256)) - set(b"[{,"))
_BACKSLASH = ord("\\")
_QUOTE = ord('"')

Lane = Callable[[bytes, Limits], Packet[Any]]
_Copier = Callable[[Any, int], tuple[Packet[Any], int]]


def make_lane(shapes: Mapping[str, Shape]) -> Lane:
    """A reader for these profiles. It raises ValueError, RecursionError or LimitExceeded."""
    copiers = {_twin(shape, name): _copier(shape, name) for name, shape in shapes.items()}
    decode = msgspec.json.Decoder(reduce(or_, copiers)).decode
    own_depth = max(map(_depth, shapes.values()))

    def read(data: bytes, limits: Limits) -> Packet[Any]:
        size, depth, items = len(data), limits.max_json_depth, limits.max_json_items
        if size > limits.max_packet_size:
            raise limits.exceeded("max_packet_size")
        if depth < own_depth or (size > items and len(data.translate(None, _NOT_ITEMS)) > items):
            jsontext.check_shape(data, limits)
        twin = decode(data)
        packet, strings = copiers[type(twin)](twin, depth)
        if 2 * strings != (count_quotes(data) if _BACKSLASH in data else data.count(_QUOTE)):
            raise ValueError("a key appears twice")
        return packet

    return read


def _depth(shape: Shape) -> int:
    """How deep the records go, with one level more for a list or an object in the last."""
    inner = [_depth(field.record) + field.many for field in shape.fields.values() if field.record]
    return 1 + max(inner, default=1)


def _twin(shape: Shape, profile: str | None = None) -> Any:
    fields: list[Any] = []
    for name, field in shape.fields.items():
        hint = _twin(field.record) if field.record else field.hint
        if field.many:
            hint = list[hint]  # type: ignore[valid-type]
        elif hint is Any:
            hint = bool | int | float | str | list[Any] | dict[str, Any]  # Anything but null.
        if profile is None or name != "profile":
            fields.append((name, hint) if field.required else (name, hint, None))
    return msgspec.defstruct(
        shape.cls.__name__,
        fields,
        kw_only=True,
        forbid_unknown_fields=True,
        gc=False,
        tag=profile,
        tag_field=profile and "profile",
    )


def _copier(shape: Shape, profile: str) -> _Copier:
    """Compile `(twin, the depth allowed) -> (packet, its strings and keys)`.

    Only the field names of registered classes reach the source; nothing from a packet does.
    """
    names: dict[str, Any] = {"new": object.__new__, "count": count_strings, "profile": profile}
    strings, steps = _copy_record(shape, "twin", "packet", 1, names)
    lines = [f"strings = {strings}", *steps, "return packet, strings"]
    exec("\n".join(["def copy(twin, depth):", *_indented(lines)]), names)
    copy: _Copier = names["copy"]
    return copy


def _copy_record(
    shape: Shape, source: str, target: str, level: int, names: dict[str, Any]
) -> tuple[int, list[str]]:
    """The strings that a record is sure to hold, and the steps that copy it and count the rest."""
    cls = f"class{len(names)}"
    names[cls] = shape.cls
    lines, values, certain = [], {}, 0
    for name, field in shape.fields.items():
        value = f"{cls}_{name}"
        read = "profile" if shape.cls is Packet and name == "profile" else f"{source}.{name}"
        strings, steps = _copy_field(field, value, level, names)
        if field.required:
            certain += strings
            lines += [f"{value} = {read}", *steps] if steps else []
            values[name] = value if steps else read
        else:
            present = f"if ({value} := {read}) is not None:"
            lines += [present, *_indented([f"strings += {strings}", *steps])]
            values[name] = value
    if shape.cls.__module__ in _OUR_MODULES:  # Their constructors do nothing but store.
        stores = [f"made.{name} = {value}" for name, value in values.items()]
        return certain, [*lines, f"made = new({cls})", *stores, f"{target} = made"]
    arguments = [f"{field.alias}={values[field.name]}" for field in attrs.fields(shape.cls)]
    return certain, [*lines, f"{target} = {cls}({', '.join(arguments)})"]


def _copy_field(
    field: Field, value: str, level: int, names: dict[str, Any]
) -> tuple[int, list[str]]:
    """The same for a field that is present, key included, in a record `level` deep."""
    if field.record and field.many:
        each, steps = _copy_record(
            field.record, f"{value}_twin", f"{value}[{value}_at]", level + 2, names
        )
        loop = f"for {value}_at, {value}_twin in enumerate({value}):"
        return 1, [loop, *_indented([f"strings += {each}", *steps])]
    if field.record:
        strings, steps = _copy_record(field.record, value, value, level + 1, names)
        return 1 + strings, steps
    if field.hint == envelope.Fraction:
        return 1, []
    match inspect.type_info(field.hint):
        case inspect.StrType():
            return 2, []
        case inspect.LiteralType(values=options) if all(type(item) is str for item in options):
            return 2, []
        case inspect.BoolType():
            return 1, []
        case inspect.IntType(ge=int(low), le=int(high)) if max(-low, high) <= MAX_INTEGER:
            return 1, []
        case inspect.ListType(item_type=inspect.StrType()):
            return 1, [f"strings += len({value})"]
        case inspect.ListType() | inspect.DictType():
            return 1, [f"if {value}: strings += count({value}, depth - {level})"]
    return 1, [f"strings += count([{value}], depth - {level - 1})"]


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
