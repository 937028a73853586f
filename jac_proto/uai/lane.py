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
from jac_proto.uai import envelope, profiles
from jac_proto.uai.canonical import prepared
from jac_proto.uai.envelope import Packet
from jac_proto.uai.shapes import Field, Shape
from jac_proto.uai.syntax import count_quotes

_encode = msgspec.json.Encoder().encode
_CLASSES = bytes.maketrans(b"123456789{,:-", b"000000000[,,,")
_LONG = b"0" * 16  # As many digits as the first integer that is too large.
_OUR_MODULES = (envelope.__name__, profiles.__name__)

Lane = Callable[[bytes, Limits], Packet[Any]]
_Copier = Callable[[Any], tuple[Packet[Any], int, list[Any]]]


def make_lane(shapes: Mapping[str, Shape]) -> Lane:
    """A reader for these profiles. It raises ValueError, RecursionError or LimitExceeded."""
    copiers = {_twin(shape, name): _copier(shape, name) for name, shape in shapes.items()}
    decode = msgspec.json.Decoder(reduce(or_, copiers)).decode
    own_depth = max(map(_depth, shapes.values()))

    def read(data: bytes, limits: Limits) -> Packet[Any]:
        size = len(data)
        if size > limits.max_packet_size:
            raise limits.exceeded("max_packet_size")
        if measured := size > limits.max_json_items:
            jsontext.check_shape(data, limits)
        twin = decode(data)
        packet, strings, loose = copiers[type(twin)](twin)
        marks = _encode(loose).translate(_CLASSES)
        if count_quotes(data) != 2 * strings + count_quotes(marks):
            raise ValueError("a key appears twice")
        if not measured and marks.count(b"[") + own_depth > limits.max_json_depth:
            jsontext.check_shape(data, limits)
        if marks.find(_LONG) > 0 and (b"," + _LONG in marks or b"[" + _LONG in marks):
            prepared(loose)  # Raises if those digits are an integer, and too large.
        return packet

    return read


def _depth(shape: Shape) -> int:
    inner = [_depth(field.record) + field.many for field in shape.fields.values() if field.record]
    return 1 + max(inner, default=0)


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
    """Compile `twin -> (packet, strings and keys counted, values whose strings were not)`.

    Only the field names of registered classes reach the source; nothing from a packet does.
    """
    names: dict[str, Any] = {"new": object.__new__, "profile": profile}
    lines = _copy_record(shape, "twin", "packet", names)
    lines = ["strings = 0", "loose = []", *lines, "return packet, strings, loose"]
    exec("\n".join(["def copy(twin):", *_indented(lines)]), names)
    copy: _Copier = names["copy"]
    return copy


def _copy_record(shape: Shape, source: str, target: str, names: dict[str, Any]) -> list[str]:
    cls = f"class{len(names)}"
    names[cls] = shape.cls
    lines, values, certain = [], {}, 0
    for index, (name, field) in enumerate(shape.fields.items()):
        value = values[name] = f"{cls}_{index}"
        is_tag = shape.cls is Packet and name == "profile"
        lines.append(f"{value} = profile" if is_tag else f"{value} = {source}.{name}")
        strings, steps = _copy_field(field, value, names)
        if field.required:
            certain += strings
            lines += steps
        else:
            lines += [f"if {value} is not None:", *_indented([f"strings += {strings}", *steps])]
    lines.append(f"strings += {certain}")
    if shape.cls.__module__ in _OUR_MODULES:  # Their constructors do nothing but store.
        stores = [f"{target}.{name} = {value}" for name, value in values.items()]
        return [*lines, f"{target} = new({cls})", *stores]
    arguments = [f"{field.alias}={values[field.name]}" for field in attrs.fields(shape.cls)]
    return [*lines, f"{target} = {cls}({', '.join(arguments)})"]


def _copy_field(field: Field, value: str, names: dict[str, Any]) -> tuple[int, list[str]]:
    """The strings that a present field is sure to hold, key included, and the steps for more."""
    if field.record and field.many:
        steps = _copy_record(field.record, f"{value}_twin", f"{value}_item", names)
        loop = f"for {value}_at, {value}_twin in enumerate({value}):"
        return 1, [loop, *_indented([*steps, f"{value}[{value}_at] = {value}_item"])]
    if field.record:
        return 1, _copy_record(field.record, value, value, names)
    match inspect.type_info(field.hint):
        case inspect.StrType():
            return 2, []
        case inspect.LiteralType(values=options) if all(type(item) is str for item in options):
            return 2, []
        case inspect.BoolType():
            return 1, []
        case inspect.ListType(item_type=inspect.StrType()):
            return 1, [f"strings += len({value})"]
    return 1, [f"loose.append({value})"]


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
