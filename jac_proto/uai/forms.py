"""Reading a packet from any form, and writing it in any."""

from typing import Any, TypeAlias, get_args

import msgspec

from jac_proto.errors import LimitExceeded, LocalProtocolError
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.uai import keyless, syntax
from jac_proto.uai.envelope import Packet
from jac_proto.uai.issues import InvalidPacket, Issue, capped, past_limit
from jac_proto.uai.registry import DEFAULT_REGISTRY, Form, Registry
from jac_proto.uai.schema import schema_issues, shape_of
from jac_proto.uai.shapes import keyed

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
        value = keyless.pack(value, shape)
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
        value = keyless.unpack(value, registry)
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
