"""Arguments as small models write them: `"4"` or `4.0` for an integer, `"[1,2]"` for an array."""

import contextlib
from collections.abc import Iterator
from typing import Any

from jac_proto.errors import LimitExceeded
from jac_proto.jsontext import loads
from jac_proto.limits import DEFAULT_LIMITS
from jac_proto.tools.schema import KINDS, Schema, target

_EXACT = 2**53  # Past this, a float may not be the integer that was written.


def fitted(value: Any, schema: Schema, definitions: Schema, path: str = "$") -> Any:
    """`value` in the JSON types that `schema` asks for. Raises ValueError if one cannot be had.

    A value that already has a fitting type is never changed, so a string stays a string wherever
    one is allowed. Bounds and the like are left to the type's own check.
    """
    kind = KINDS.get(type(value))
    if kind == schema.get("type") and kind != "object" and kind != "array":
        return value
    options = list(_options(schema, definitions))
    for reading in _readings(value):
        if fitting := [option for option in options if _has_type(reading, option)]:
            break
    else:
        if any(option["type"] == "string" for option in options):
            return value  # A Decimal is described as a string, but takes a number too.
        wanted = " | ".join(dict.fromkeys(option["type"] for option in options))
        raise ValueError(f"Expected `{wanted}`, got `{kind}` - at `{path}`")
    if len(fitting) > 1 and isinstance(reading, dict):
        fitting = [option for option in fitting if _has_tags(reading, option)]
    return _fit_members(reading, fitting[0], definitions, path) if len(fitting) == 1 else reading


def _fit_members(value: Any, schema: Schema, definitions: Schema, path: str) -> Any:
    if isinstance(value, dict):
        known, rest = schema.get("properties", {}), schema.get("additionalProperties")
        return {
            key: fitted(member, inner, definitions, f"{path}.{key}")
            if (inner := known.get(key, rest)) and inner is not True
            else member
            for key, member in value.items()
        }
    if isinstance(value, list) and (rest := schema.get("items")):
        first = schema.get("prefixItems", ())
        return [
            fitted(item, first[at] if at < len(first) else rest, definitions, f"{path}[{at}]")
            for at, item in enumerate(value)
        ]
    return value


def _options(schema: Schema, definitions: Schema) -> Iterator[Schema]:
    """The alternatives of a schema, each with at most one type."""
    if "$ref" in schema:
        yield from _options(definitions[target(schema)], definitions)
    elif "anyOf" in schema:
        for option in schema["anyOf"]:
            yield from _options(option, definitions)
    elif isinstance(kinds := schema.get("type"), list):
        yield from (schema | {"type": kind} for kind in kinds)
    else:
        yield schema


def _readings(value: Any) -> Iterator[Any]:
    """What the model may have meant, the most literal first."""
    yield value
    if isinstance(value, str):
        with contextlib.suppress(ValueError, LimitExceeded):
            value = loads(value.lower() if value in ("True", "False") else value, DEFAULT_LIMITS)
            yield value
    if isinstance(value, float) and value.is_integer() and abs(value) < _EXACT:
        yield int(value)


def _has_type(value: Any, schema: Schema) -> bool:
    kind = KINDS.get(type(value))
    wanted = schema.get("type", kind)
    return bool(wanted == kind or (wanted, kind) == ("number", "integer"))


def _has_tags(value: dict[str, Any], schema: Schema) -> bool:
    """Whether an object has the keys and the constants of this member of a union."""
    return all(key in value for key in schema.get("required", ())) and all(
        value[key] in inner.get("enum", [inner.get("const", value[key])])
        for key, inner in schema.get("properties", {}).items()
        if key in value
    )
