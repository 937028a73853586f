"""The keyless form: each record is an array in field order, with null for an absent field."""

from typing import Any

from jac_proto.uai.issues import MAX_ISSUES, InvalidPacket, Issue, child
from jac_proto.uai.registry import Registry
from jac_proto.uai.schema import profile_issues, shape_of
from jac_proto.uai.shapes import Shape


def pack(record: dict[str, Any], shape: Shape) -> list[Any]:
    """The keyless form of a keyed record that fits its shape."""
    values = []
    for name, field in shape.fields.items():
        value = record.get(name)
        if value is not None and field.record:
            inner = field.record
            value = [pack(item, inner) for item in value] if field.many else pack(value, inner)
        values.append(value)
    while values and values[-1] is None:
        values.pop()
    return values


def unpack(values: list[Any], registry: Registry) -> Any:
    """The keyed form of a keyless packet. Raises InvalidPacket."""
    profile = dict(zip(registry.envelope.fields, values, strict=False)).get("profile")
    if not isinstance(profile, str):
        message = "an array must be one keyless packet, with its profile's name in place"
        raise InvalidPacket([Issue("$", "keyless_shape", message)])
    issues = list(profile_issues(profile, registry))
    document = _unpack(values, shape_of(profile, registry), "$", issues)
    if issues:
        raise InvalidPacket(issues)
    return document


def _unpack(values: Any, shape: Shape, path: str, issues: list[Issue]) -> Any:
    if len(issues) > MAX_ISSUES:
        return None
    if not isinstance(values, list):
        issues.append(Issue(path, "keyless_shape", "expected an array in the keyless form"))
        return None
    if len(values) > len(shape.fields):
        message = f"{len(values)} values for {len(shape.fields)} fields"
        issues.append(Issue(path, "keyless_overflow", message))
    record = {}
    for (name, field), value in zip(shape.fields.items(), values, strict=False):
        if value is None:
            continue
        if field.record and field.many and isinstance(value, list):
            where = child(path, name)
            value = [
                _unpack(item, field.record, child(where, index), issues)
                for index, item in enumerate(value)
            ]
        elif field.record:
            value = _unpack(value, field.record, child(path, name), issues)
        record[name] = value
    return record
