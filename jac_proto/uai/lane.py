"""The fast path from keyed JSON to a `Packet`. It only accepts or refuses; `forms.py` says why.

msgspec cannot refuse an unknown field of an attrs class. So each class has a twin, which is a
msgspec Struct with the same fields that can. The text is decoded into the twins, and they are then
copied into the attrs values.
"""

from collections.abc import Mapping
from typing import Any

import attrs
import msgspec
from msgspec import inspect
from msgspec.structs import asdict, astuple

from jac_proto._support import jsontext
from jac_proto.limits import Limits
from jac_proto.uai.envelope import (
    Conversation,
    Delivery,
    Integrity,
    Packet,
    Party,
    Provenance,
    Trust,
)
from jac_proto.uai.shapes import FieldShape, Shape
from jac_proto.uai.syntax import MAX_INTEGER, check_values, refuse_repeated_keys

_ANYTHING_BUT_NULL = bool | int | float | str | list[Any] | dict[str, Any]


class Lane:
    """Reads packets of these profiles from keyed JSON."""

    def __init__(self, envelope: Shape, profiles: Mapping[str, Shape]) -> None:
        # The body stays text until the profile has said what it is.
        fields = envelope.fields | {"body": FieldShape(msgspec.Raw, required=True)}
        self._decode = msgspec.json.Decoder(_twin(Shape(Packet, fields))).decode
        self._depth = max(map(_depth, profiles.values()))
        self._bodies = {
            name: (msgspec.json.Decoder(_twin(body)).decode, _Copier(body))
            for name, shape in profiles.items()
            if (body := shape.fields["body"].record)
        }

    def read(self, data: bytes, limits: Limits) -> Packet[Any]:
        """Return the packet in `data`. Raises ValueError, RecursionError or LimitExceeded."""
        depth = limits.max_json_depth
        if len(data) > limits.max_packet_size:
            raise limits.exceeded("max_packet_size")
        if len(data) > limits.max_json_items or depth < self._depth:
            jsontext.check_shape(data, limits)
        twin = self._decode(data)
        if twin.profile not in self._bodies:
            raise ValueError("the profile is not registered")
        decode_body, copier = self._bodies[twin.profile]
        twin.body = decode_body(twin.body)
        refuse_repeated_keys(data, twin)
        if twin.extensions:
            check_values(twin.extensions, depth - 1)
        return Packet(
            twin.uai_version,
            twin.profile,
            twin.message_id,
            Party(*astuple(twin.source)),
            Party(*astuple(twin.target)),
            Conversation(**asdict(twin.conversation)),
            Delivery(*astuple(twin.delivery)),
            Trust(*astuple(twin.trust)),
            copier.copy(twin.body, depth - 1),
            Provenance(**asdict(twin.provenance)),
            Integrity(*astuple(twin.integrity)),
            twin.extensions,
        )


class _Copier:
    """Makes a body from its twin. It calls the constructor, since the class may be a user's."""

    def __init__(self, shape: Shape) -> None:
        self._cls = shape.cls
        self._records: list[tuple[str, _Copier, bool]] = []
        # The types of these fields bound neither nesting nor integers, so their values are checked.
        self._unbounded: list[str] = []
        for attribute in attrs.fields(shape.cls):
            field = shape.fields[attribute.name]
            if field.record:
                self._records.append((attribute.alias, _Copier(field.record), field.many))
            elif not _is_bounded(field.hint):
                self._unbounded.append(attribute.alias)

    def copy(self, twin: Any, depth: int) -> Any:
        values = asdict(twin)
        for name in self._unbounded:
            if values[name]:
                check_values([values[name]], depth)
        for name, inner, many in self._records:
            if (value := values[name]) is not None and many:
                values[name] = [inner.copy(item, depth - 2) for item in value]
            elif value is not None:
                values[name] = inner.copy(value, depth - 1)
        return self._cls(**values)


def _is_bounded(hint: Any) -> bool:
    """True if no value of this type can be nested deeply or be too large an integer."""
    match inspect.type_info(hint):
        case inspect.StrType() | inspect.LiteralType() | inspect.ListType(inspect.StrType()):
            return True
        case inspect.IntType(ge=int(low), le=int(high)):
            return max(-low, high) <= MAX_INTEGER
    return False


def _depth(shape: Shape) -> int:
    """Return how deep the records go, with one level more for a list or an object in the last."""
    inner = [_depth(field.record) + field.many for field in shape.fields.values() if field.record]
    return 1 + max(inner, default=1)


def _twin(shape: Shape) -> Any:
    """Return a Struct whose attributes have the names and the order of the class's arguments."""
    fields: list[Any] = []
    for attribute in attrs.fields(shape.cls):
        name, field = attribute.name, shape.fields[attribute.name]
        hint = _twin(field.record) if field.record else field.hint
        if field.many:
            hint = list[hint]  # type: ignore[valid-type]
        default = msgspec.field(name=name, default=msgspec.NODEFAULT if field.required else None)
        fields.append((attribute.alias, _ANYTHING_BUT_NULL if hint is Any else hint, default))
    return msgspec.defstruct(
        shape.cls.__name__,
        fields,
        kw_only=True,
        forbid_unknown_fields=True,
        omit_defaults=True,
        gc=False,
    )
