"""The names and orders that UAI-1 leaves to its registries, as one value that can be replaced."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any, Literal, TypeAlias

import attrs

from jac_proto.errors import LocalProtocolError
from jac_proto.uai import envelope as profiles
from jac_proto.uai.lane import Lane
from jac_proto.uai.shapes import FieldOrder, Shape, field_orders, json_schema, packet_shape

Form: TypeAlias = Literal["keyed", "minified", "keyless", "cbor"]
"""The name of a form in which a packet can be written."""


@attrs.frozen
class Binding:
    """A way to carry packets over HTTP."""

    form: Form
    """The form in which packets are written."""
    media_type: str
    """The media type that stands for it in `Content-Type` and `Accept`."""


def _read_only(mapping: Mapping[Any, Any]) -> Mapping[Any, Any]:
    # A registry caches what it derives from its mappings, so they must not change.
    return MappingProxyType(dict(mapping))


@attrs.frozen(kw_only=True, eq=False)
class Registry:
    """The profiles, transport bindings, channels, error codes and levels that packets may use.

    It is frozen. Add a profile with `with_profile`, and replace any other part with
    `attrs.evolve(DEFAULT_REGISTRY, ...)`.
    """

    profiles: Mapping[str, type] = attrs.field(converter=_read_only)
    """The class of each profile's body, by the profile's name."""
    field_order: FieldOrder = attrs.field(converter=_read_only)
    """The wire order of a class's fields, for each class where it differs from their own."""
    bindings: Mapping[str, Binding] = attrs.field(converter=_read_only)
    """The transport bindings, by name. The first is the default."""
    channels: Mapping[str, Sequence[str]] = attrs.field(converter=_read_only)
    """The fields of `trust` that each channel requires."""
    error_codes: Mapping[str, int] = attrs.field(converter=_read_only)
    """The HTTP status that goes with each error code."""
    levels: Mapping[str, Sequence[str]] = attrs.field(converter=_read_only)
    """The levels from low to high, each with the checks that it needs beyond the one below."""

    def with_profile(self, name: str, body: type) -> "Registry":
        """Return a copy of the registry with one more profile.

        Args:
            name: The profile's name.
            body: An attrs class whose optional fields default to None. Its validators run on each
                packet that is read.

        Raises:
            TypeError: `body` is not an attrs class, has an async validator, or has a field that
                JSON cannot carry unchanged.
        """
        if not attrs.has(body):
            raise TypeError(f"the body of {name} must be an attrs class")
        packet_shape(body, self.field_order)
        return attrs.evolve(self, profiles={**self.profiles, name: body})

    def profile_of(self, body: object) -> str:
        """Return the name of the profile whose class `body` is an instance of.

        Raises:
            LocalProtocolError: No profile has that class.
        """
        for name, cls in self.profiles.items():
            if type(body) is cls:
                return name
        raise LocalProtocolError(f"no profile in the registry has a {type(body).__name__} body")

    def json_schema(self, profile: str) -> dict[str, Any]:
        """Return the JSON Schema of a whole keyed packet of this `profile`.

        Raises:
            LocalProtocolError: There is no such profile.
        """
        if profile not in self.profiles:
            raise LocalProtocolError(f"no profile {profile}; there are {', '.join(self.profiles)}")
        schema = json_schema(self.shapes[profile])
        schema["properties"]["profile"] = {"const": profile}
        dialect = "https://json-schema.org/draft/2020-12/schema"
        return {"$schema": dialect, "title": profile, **schema}

    def export(self) -> dict[str, Any]:
        """Return the whole registry as a JSON value."""
        return {
            "profiles": list(self.profiles),
            "field_order": {name: field_orders(shape) for name, shape in self.shapes.items()},
            "bindings": {name: attrs.asdict(value) for name, value in self.bindings.items()},
            "channels": {name: list(fields) for name, fields in self.channels.items()},
            "error_codes": dict(self.error_codes),
            "levels": {name: list(checks) for name, checks in self.levels.items()},
        }

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """Each profile's fields, for this package's own use."""
        return {name: packet_shape(body, self.field_order) for name, body in self.profiles.items()}

    @cached_property
    def envelope(self) -> Shape:
        """The fields of a packet whose profile is unknown, for this package's own use."""
        return packet_shape(Any, self.field_order)

    @cached_property
    def lane(self) -> Lane:
        """The reader of keyed JSON, for this package's own use."""
        return Lane(self.envelope, self.shapes)


DEFAULT_REGISTRY = Registry(
    profiles={
        "uai.intent.request.v1": profiles.IntentRequest,
        "uai.intent.response.v1": profiles.IntentResponse,
        "uai.capability.statement.v1": profiles.CapabilityStatement,
        "uai.error.v1": profiles.Problem,
        "uai.conformance.result.v1": profiles.ConformanceResult,
        "uai.task.status.v1": profiles.TaskStatus,
    },
    field_order={},
    bindings={
        "http-keyed": Binding("minified", "application/json"),
        "http-keyless": Binding("keyless", "application/x.uai-keyless+json"),
        "http-cbor": Binding("cbor", "application/cbor"),
    },
    channels={
        "public-web": (),
        "private-api": ("auth_scheme", "principal"),
        "mtls": ("principal",),
        "signed-envelope": ("principal", "signature_ref"),
        "credentialed": ("principal", "credential_ref"),
    },
    error_codes={
        "invalid_packet": 400,
        "untrusted": 403,
        "not_found": 404,
        "replayed": 409,
        "out_of_order": 409,
        "expired": 410,
        "too_large": 413,
        "wrong_target": 421,
        "unsupported_intent": 422,
        "task_failed": 500,
        "busy": 503,
    },
    levels={
        "well-formed": ("syntax", "schema"),
        "sealed": ("trace", "times", "trust", "body", "integrity"),
        "signed": ("signature",),
    },
)
"""The registry that applies wherever none is given. It has the six published profiles."""
