"""Reading a packet from any form, and writing it in any.

Names every way in which a keyed document departs from its profile.

The keyless form: each record is an array in field order, with null for an absent field.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias, get_args

import msgspec

from jac_proto.errors import LimitExceeded, LocalProtocolError
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.uai import jsontext as syntax
from jac_proto.uai.envelope import Packet
from jac_proto.uai.issues import MAX_ISSUES, InvalidPacket, Issue, capped, child, past_limit, quote
from jac_proto.uai.registry import DEFAULT_REGISTRY, Form, Registry
from jac_proto.uai.shapes import FieldShape, Shape, keyed

_indexes = re.compile(r"^(?:\[\d+\])*").findall


def shape_of(profile: Any, registry: Registry) -> Shape:
    """The shape for a packet that names `profile`; the bare envelope's if there is none."""
    known = isinstance(profile, str) and profile in registry.shapes
    return registry.shapes[profile] if known else registry.envelope


def schema_issues(document: Any, registry: Registry) -> Iterator[Issue]:
    """All that is wrong with the profile's name and with the fields."""
    profile = document.get("profile") if isinstance(document, dict) else None
    yield from profile_issues(profile, registry)
    yield from _record_issues(document, shape_of(profile, registry), "$")


def profile_issues(profile: Any, registry: Registry) -> Iterator[Issue]:
    """The issue with a name that is no registered profile."""
    if isinstance(profile, str) and profile not in registry.profiles:
        if meant := _meant(profile, registry.profiles):
            yield _alias("$.profile", meant)
        else:
            yield Issue("$.profile", "unknown_profile", f"{quote(profile)} is not registered")


def _record_issues(value: Any, shape: Shape, path: str) -> Iterator[Issue]:
    if not isinstance(value, dict):
        yield Issue(path, "bad_value", "expected an object")
        return
    misspelt = set()
    for key, member in value.items():
        if key in shape.fields:
            yield from _field_issues(member, shape.fields[key], child(path, key))
        elif meant := _meant(key, shape.fields):
            misspelt.add(meant)
            yield _alias(child(path, key), meant)
        else:
            yield Issue(child(path, key), "unknown_field", "additions belong in extensions")
    for name, field in shape.fields.items():
        if field.required and name not in value and name not in misspelt:
            yield Issue(child(path, name), "missing_field", "this field is required")


def _field_issues(value: Any, field: FieldShape, path: str) -> Iterator[Issue]:
    if value is None:
        advice = "this field is required" if field.required else "leave the field out instead"
        yield Issue(path, "bad_value", f"null is not allowed; {advice}")
    elif field.record is None:
        try:
            msgspec.convert(value, field.hint)
        except msgspec.ValidationError as error:
            yield _bad_value(str(error), field, path)
    elif not field.many:
        yield from _record_issues(value, field.record, path)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _record_issues(item, field.record, child(path, index))
    else:
        yield Issue(path, "bad_value", "expected an array")


def _bad_value(reason: str, field: FieldShape, path: str) -> Issue:
    if options := msgspec.json.schema(field.hint).get("enum"):
        return Issue(path, "bad_value", f"expected {' or '.join(map(repr, options))}")
    reason, _, inner = reason.replace("`", "").partition(" - at $")
    indexes = _indexes(inner)[0]  # msgspec names the elements on the way, but not the keys.
    return Issue(path + indexes, "bad_value", reason[:1].lower() + reason[1:200])


def _alias(path: str, meant: str) -> Issue:
    return Issue(path, "unsupported_alias", f"aliases are not supported; write {quote(meant)}")


def _meant(alias: str, names: Iterable[str]) -> str | None:
    """The name that `alias` respells, as `messageId` or `intent.request` do."""
    stem = _stem(alias)
    return next((name for name in names if _stem(name) == stem), None)


def _stem(name: str) -> str:
    bare = name.lower().strip().removeprefix("uai.").removesuffix(".v1")
    return bare.replace("_", "").replace("-", "").replace(".", "")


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


FORMS: tuple[Form, ...] = get_args(Form)

LANE_REFUSALS = (ValueError, TypeError, RecursionError, LimitExceeded)
"""What the lane raises for another form or encoding, or for a fault that the long way names."""

Source: TypeAlias = Packet[Any] | bytes | str | dict[str, Any] | list[Any]
"""A packet: typed, as the bytes or text of any form, or as an already decoded JSON value."""


def parse(
    source: Source, *, registry: Registry = DEFAULT_REGISTRY, limits: Limits = DEFAULT_LIMITS
) -> Packet[Any]:
    """Read any form and check the schema, but no claim: see `validate`. Raises InvalidPacket."""
    if type(source) is bytes:
        try:
            return registry.lane.read(source, limits)
        except LANE_REFUSALS:
            pass
    return from_document(to_document(source, registry=registry, limits=limits), registry, limits)


def encode(
    source: Source,
    form: Form = "minified",
    *,
    registry: Registry = DEFAULT_REGISTRY,
    limits: Limits = DEFAULT_LIMITS,
) -> bytes:
    """Write a packet in a form. Raises InvalidPacket rather than write what `parse` refuses."""
    if form not in FORMS:
        raise LocalProtocolError(f"no form {form!r}; there are {', '.join(FORMS)}")
    packet = parse(source, registry=registry, limits=limits)
    shape = registry.shapes[packet.profile]
    value = keyed(packet, shape)
    if form in ("keyless", "cbor"):
        value = pack(value, shape)
    data = syntax.dump_cbor(value) if form == "cbor" else msgspec.json.encode(value)
    if form == "keyed":
        data = msgspec.json.format(data, indent=2) + b"\n"
    if len(data) > limits.max_packet_size:
        raise past_limit(limits.exceeded("max_packet_size"))
    return data


def to_document(
    source: Source, *, registry: Registry = DEFAULT_REGISTRY, limits: Limits = DEFAULT_LIMITS
) -> dict[str, Any]:
    """The keyed JSON value, with every field as it came and no schema check."""
    value: Any = source
    if isinstance(source, Packet):
        value = keyed(source, shape_of(source.profile, registry))
    elif isinstance(source, str):
        value = syntax.load(source.encode("utf-8", "surrogatepass"), limits)
    elif isinstance(source, bytes | bytearray | memoryview):
        value = syntax.load(bytes(source), limits)
    if isinstance(value, list):
        value = unpack(value, registry)
    if not isinstance(value, dict):
        raise InvalidPacket([Issue("$", "bad_value", "a packet is an object or a keyless array")])
    return value


def from_document(document: dict[str, Any], registry: Registry, limits: Limits) -> Packet[Any]:
    """The typed packet for a keyed JSON value. Raises InvalidPacket."""
    data = syntax.dump(document, limits)
    try:
        return registry.lane.read(data, limits)
    except LimitExceeded as error:
        raise past_limit(error) from None
    except RecursionError:
        raise past_limit(limits.exceeded("max_json_depth")) from None
    except (ValueError, TypeError) as error:
        # With no issue in the schema, it was a validator of a user's own class that refused.
        issues = capped(schema_issues(document, registry))
        raise InvalidPacket(issues or [Issue("$.body", "bad_value", str(error)[:200])]) from None
