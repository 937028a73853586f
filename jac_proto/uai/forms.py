"""Reads a packet from any form, and writes it in any.

Every form is converted through the document, which is the packet as keyed JSON values. In the
keyless form and in CBOR, each record is an array in field order, with null for an absent field.

Only the fast reader in `lane.py` makes a typed `Packet`, so it alone decides what fits the schema.
When it refuses a document, the functions at the end of this module find every reason why.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias, get_args

import msgspec

from jac_proto.errors import LimitExceeded, LocalProtocolError
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.uai import syntax
from jac_proto.uai.envelope import Packet
from jac_proto.uai.issues import MAX_ISSUES, InvalidPacket, Issue, capped, child, past_limit, quote
from jac_proto.uai.registry import DEFAULT_REGISTRY, Form, Registry
from jac_proto.uai.shapes import FieldShape, Shape, keyed

FORMS: tuple[Form, ...] = get_args(Form)
"""The names of the forms that `encode` can write."""

LANE_REFUSALS = (ValueError, TypeError, RecursionError, LimitExceeded)
"""What the fast reader raises for a packet that is faulty, or is not keyed JSON in UTF-8."""

Source: TypeAlias = Packet[Any] | bytes | str | dict[str, Any] | list[Any]
"""A packet as a `Packet`, as the bytes or text of any form, or as a decoded JSON value."""

_indexes = re.compile(r"^(?:\[\d+\])*").findall


def parse(
    source: Source, *, registry: Registry = DEFAULT_REGISTRY, limits: Limits = DEFAULT_LIMITS
) -> Packet[Any]:
    """Read a packet and check it against its schema. `validate` also checks its claims.

    Args:
        source: The bytes or text of any form, a decoded JSON value, or a `Packet`.
        registry: The profiles to know.
        limits: The limits on the packet's size and depth.

    Raises:
        InvalidPacket: The packet cannot be read, or does not fit its profile.
    """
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
    """Return the bytes of a packet in one of the `FORMS`. Its checksum is left as it is.

    Args:
        source: A `Packet`, the bytes or text of any form, or a decoded JSON value.
        form: The form to write.
        registry: The profiles to know, and the order of their fields.
        limits: The limits on the packet's size and depth.

    Raises:
        InvalidPacket: `parse` would refuse the packet.
        LocalProtocolError: There is no such form.
    """
    if form not in FORMS:
        raise LocalProtocolError(f"no form {form!r}; there are {', '.join(FORMS)}")
    packet = parse(source, registry=registry, limits=limits)
    shape = registry.shapes[packet.profile]
    value = keyed(packet, shape)
    if form in ("keyless", "cbor"):
        value = _pack(value, shape)
    data = syntax.dump_cbor(value) if form == "cbor" else msgspec.json.encode(value)
    if form == "keyed":
        data = msgspec.json.format(data, indent=2) + b"\n"
    if len(data) > limits.max_packet_size:
        raise past_limit(limits.exceeded("max_packet_size"))
    return data


def to_document(
    source: Source, *, registry: Registry = DEFAULT_REGISTRY, limits: Limits = DEFAULT_LIMITS
) -> dict[str, Any]:
    """Return a packet as a keyed JSON value, with every field as it came and no schema check.

    Args:
        source: A `Packet`, the bytes or text of any form, or a decoded JSON value.
        registry: The order of the fields, for a keyless packet.
        limits: The limits on the packet's size and depth.

    Raises:
        InvalidPacket: The packet cannot be read.
    """
    value: Any = source
    if isinstance(source, Packet):
        value = keyed(source, _shape_of(source.profile, registry))
    elif isinstance(source, str):
        value = syntax.load(source.encode("utf-8", "surrogatepass"), limits)
    elif isinstance(source, bytes | bytearray | memoryview):
        value = syntax.load(bytes(source), limits)
    if isinstance(value, list):
        value = _unpack(value, registry)
    if not isinstance(value, dict):
        raise InvalidPacket([Issue("$", "bad_value", "a packet is an object or a keyless array")])
    return value


def from_document(document: dict[str, Any], registry: Registry, limits: Limits) -> Packet[Any]:
    """Return the typed packet for a keyed JSON value. Raises InvalidPacket."""
    data = syntax.dump(document, limits)
    try:
        return registry.lane.read(data, limits)
    except LimitExceeded as error:
        raise past_limit(error) from None
    except RecursionError:
        raise past_limit(limits.exceeded("max_json_depth")) from None
    except (ValueError, TypeError) as error:
        # If the schema has no issue, then a validator of a user's own class has refused the body.
        issues = capped(_schema_issues(document, registry))
        raise InvalidPacket(issues or [Issue("$.body", "bad_value", str(error)[:200])]) from None


def _shape_of(profile: Any, registry: Registry) -> Shape:
    """Return the shape of a packet of this profile, or the bare envelope's for an unknown one."""
    known = isinstance(profile, str) and profile in registry.shapes
    return registry.shapes[profile] if known else registry.envelope


def _pack(record: dict[str, Any], shape: Shape) -> list[Any]:
    """Return the keyless form of a keyed record that fits its shape."""
    values = []
    for name, field in shape.fields.items():
        value = record.get(name)
        if value is not None and field.record:
            inner = field.record
            value = [_pack(item, inner) for item in value] if field.many else _pack(value, inner)
        values.append(value)
    while values and values[-1] is None:
        values.pop()
    return values


def _unpack(values: list[Any], registry: Registry) -> Any:
    """Return the keyed form of a keyless packet. Raises InvalidPacket."""
    profile = dict(zip(registry.envelope.fields, values, strict=False)).get("profile")
    if not isinstance(profile, str):
        message = "an array must be one keyless packet, with its profile's name in place"
        raise InvalidPacket([Issue("$", "keyless_shape", message)])
    issues = list(_profile_issues(profile, registry))
    document = _unpack_record(values, _shape_of(profile, registry), "$", issues)
    if issues:
        raise InvalidPacket(issues)
    return document


def _unpack_record(values: Any, shape: Shape, path: str, issues: list[Issue]) -> Any:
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
                _unpack_record(item, field.record, child(where, index), issues)
                for index, item in enumerate(value)
            ]
        elif field.record:
            value = _unpack_record(value, field.record, child(path, name), issues)
        record[name] = value
    return record


def _schema_issues(document: Any, registry: Registry) -> Iterator[Issue]:
    """Yield all that is wrong with the profile's name and with the fields."""
    profile = document.get("profile") if isinstance(document, dict) else None
    yield from _profile_issues(profile, registry)
    yield from _record_issues(document, _shape_of(profile, registry), "$")


def _profile_issues(profile: Any, registry: Registry) -> Iterator[Issue]:
    """Yield an issue if `profile` is a name that is not registered."""
    if isinstance(profile, str) and profile not in registry.profiles:
        if meant := _intended_name(profile, registry.profiles):
            yield _alias_issue("$.profile", meant)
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
        elif meant := _intended_name(key, shape.fields):
            misspelt.add(meant)
            yield _alias_issue(child(path, key), meant)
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
    # The path in msgspec's message has the indexes of arrays, but not the keys of objects.
    indexes = _indexes(inner)[0]
    return Issue(path + indexes, "bad_value", reason[:1].lower() + reason[1:200])


def _alias_issue(path: str, meant: str) -> Issue:
    return Issue(path, "unsupported_alias", f"aliases are not supported; write {quote(meant)}")


def _intended_name(alias: str, names: Iterable[str]) -> str | None:
    """Return the name of which `alias` is a misspelling, as `messageId` is of `message_id`."""
    stem = _stem(alias)
    return next((name for name in names if _stem(name) == stem), None)


def _stem(name: str) -> str:
    bare = name.lower().strip().removeprefix("uai.").removesuffix(".v1")
    return bare.replace("_", "").replace("-", "").replace(".", "")
