"""Describes the fields of a packet's attrs classes, once for all the code that needs them.

The schema check, the keyless form, the fast reader and the exported JSON Schema all read the same
`Shape`, so they cannot disagree. A user's own profile gets a shape in the same way.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from inspect import iscoroutinefunction
from operator import or_
from types import NoneType, UnionType
from typing import Any, NamedTuple, Union, get_args, get_origin, get_type_hints

import attrs
import msgspec
from msgspec import inspect

from jac_proto.uai.envelope import Packet

FieldOrder = Mapping[type, Sequence[str]]

_SCALARS = (
    inspect.AnyType | inspect.NoneType | inspect.BoolType | inspect.IntType | inspect.FloatType
) | (inspect.StrType | inspect.LiteralType)


class FieldShape(NamedTuple):
    """One field. It holds a `record`, a list of them if `many`, or else JSON of type `hint`."""

    hint: Any
    required: bool
    record: "Shape | None" = None
    many: bool = False


class Shape(NamedTuple):
    """A class and its fields in wire order."""

    cls: type
    fields: dict[str, FieldShape]


def packet_shape(body: Any, order: FieldOrder) -> Shape:
    """Return the shape of a packet with this class of body.

    Raises TypeError if JSON could not carry the body unchanged.
    """
    return _shape(Packet, order, {"body": body}, ())


def keyed(value: Any, shape: Shape) -> Any:
    """Return an attrs value as dicts in wire order. A value that does not fit is left as it is."""
    if not isinstance(value, shape.cls):
        return value
    members = {}
    for name, field in shape.fields.items():
        if (member := getattr(value, name)) is None:
            continue
        if field.record and field.many and isinstance(member, list | tuple):
            member = [keyed(item, field.record) for item in member]
        elif field.record:
            member = keyed(member, field.record)
        members[name] = member
    return members


def json_schema(shape: Shape) -> dict[str, Any]:
    """Return the JSON Schema of a shape."""
    properties = {}
    for name, field in shape.fields.items():
        schema = json_schema(field.record) if field.record else msgspec.json.schema(field.hint)
        properties[name] = {"type": "array", "items": schema} if field.many else schema
        if not schema:
            properties[name] = {"not": {"type": "null"}}
    return {
        "type": "object",
        "properties": properties,
        "required": [name for name, field in shape.fields.items() if field.required],
        "additionalProperties": False,
    }


def field_orders(shape: Shape, path: str = "$") -> dict[str, list[str]]:
    """Return the keyless order of every record in a shape, by its path."""
    orders = {path: list(shape.fields)}
    for name, field in shape.fields.items():
        if field.record:
            orders |= field_orders(field.record, f"{path}.{name}{'[*]' * field.many}")
    return orders


def is_async(function: object) -> bool:
    """True if calling `function` gives a coroutine, which nothing in this package can await."""
    return iscoroutinefunction(function) or iscoroutinefunction(type(function).__call__)


def _shape(cls: type, order: FieldOrder, given: dict[str, Any], outer: tuple[type, ...]) -> Shape:
    """Return the shape of `cls`.

    `given` overrides type hints, and `outer` are the classes around it.
    """
    if cls in outer:
        raise TypeError(f"{cls.__name__} contains itself; use dict[str, Any] for a tree")
    hints = get_type_hints(cls, include_extras=True) | given
    if is_async(getattr(cls, "__attrs_post_init__", None)):
        raise TypeError(f"{cls.__name__}.__attrs_post_init__ is async, so it would never run")
    fields = {}
    for attribute in attrs.fields(cls):
        if is_async(attribute.validator) or is_async(attribute.converter):
            where = f"{cls.__name__}.{attribute.name}"
            raise TypeError(
                f"the validator or converter of {where} is async, so it would never run"
            )
        hint = _without_none(hints.get(attribute.name, Any))
        many = get_origin(hint) is list
        inner = get_args(hint)[0] if many else hint
        # Only a default of None makes a field optional. If any other default did, reading a packet
        # would add a field to it and break its checksum.
        required = attribute.default is not None
        if attrs.has(inner):
            record = _shape(inner, order, {}, (*outer, cls))
            fields[attribute.name] = FieldShape(hint, required, record, many)
        elif _is_json(inspect.type_info(hint)):
            fields[attribute.name] = FieldShape(hint, required)
        else:
            raise TypeError(
                f"{cls.__name__}.{attribute.name} must be plain JSON (str, int, float, bool,"
                " Literal, list, dict), an attrs class or a list of one"
            )
    names = order.get(cls, fields)
    if sorted(names) != sorted(fields):
        raise TypeError(f"the order of {cls.__name__} must name each of its fields once")
    return Shape(cls, {name: fields[name] for name in names})


def _without_none(hint: Any) -> Any:
    if get_origin(hint) not in (Union, UnionType):
        return hint
    return reduce(or_, [option for option in get_args(hint) if option is not NoneType])


def _is_json(info: inspect.Type) -> bool:
    match info:
        case inspect.ListType(item_type=inner) | inspect.Metadata(type=inner):
            return _is_json(inner)
        case inspect.DictType(key_type=inspect.StrType() | inspect.AnyType()):
            return _is_json(info.value_type)
        case inspect.UnionType():
            return all(map(_is_json, info.types))
    return isinstance(info, _SCALARS)
