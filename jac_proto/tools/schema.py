"""JSON Schemas in the forms that model servers accept."""

import re
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

Schema: TypeAlias = dict[str, Any]

KINDS: dict[type, str] = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
"""The schema's word for each type of parsed JSON."""

# What OpenAI's guide to structured outputs lists for strict mode.
_STRICT_FORMATS = {"date-time", "time", "date", "duration", "uuid"}
_STRICT_FORMATS |= {"email", "hostname", "ipv4", "ipv6"}
_STRICT_WORDS = {"type", "description", "enum", "const", "anyOf", "$ref", "$defs", "properties"}
_STRICT_WORDS |= {"items", "minItems", "maxItems", "pattern", "format", "multipleOf"}
_STRICT_WORDS |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_LOOKAROUND = re.compile(r"\(\?<?[=!]")
_ESCAPE_OR_CLASS = re.compile(r"\\.|\[(\\.|[^\]\\])*\]")


def target(schema: Schema) -> str:
    """The name of the definition that a `$ref` points to."""
    return str(schema["$ref"]).removeprefix("#/$defs/")


def portable(schema: Schema, definitions: Schema, kept: Schema) -> Schema:
    """`schema` with its references written out. Recursive definitions are added to `kept`."""
    recursive = {name for name in definitions if _reaches(name, definitions)}
    used: list[str] = []

    def rewrite(node: Schema) -> Schema:
        if "$ref" in node and (name := target(node)) not in recursive:
            return rewrite(definitions[name] | {k: v for k, v in node.items() if k != "$ref"})
        if "$ref" in node and name not in used:
            used.append(name)
        return _plain(_mapped(node, rewrite))

    schema = rewrite(schema)
    for name in used:  # It grows meanwhile.
        if kept.setdefault(name, found := rewrite(definitions[name])) != found:
            raise TypeError(f"two different recursive types are named {name}")
    return schema


def strict(schema: Schema) -> Schema:
    """A portable schema for strict mode. Raises ValueError if it holds a free-form value.

    Every property becomes required, and keywords that strict mode refuses are left out.
    """
    if "$ref" in schema:
        return {"$ref": schema["$ref"]}
    if not schema.keys() & {"type", "anyOf", "enum"}:
        raise ValueError("a value of any type")
    kept = _mapped({k: v for k, v in schema.items() if k in _STRICT_WORDS}, strict)
    if "format" in kept and kept["format"] not in _STRICT_FORMATS:
        _move_to_description(kept, "format")
    if "enum" in kept and "type" not in kept:  # Strict mode wants a type for each value.
        by_kind: dict[str, list[Any]] = {}
        for value in kept.pop("enum"):
            by_kind.setdefault(KINDS[type(value)], []).append(value)
        kept["anyOf"] = [{"type": kind, "enum": values} for kind, values in by_kind.items()]
    if kept.get("type") == "object":
        if "properties" not in kept:
            raise ValueError("an object with any keys")
        kept |= {"required": list(kept["properties"]), "additionalProperties": False}
    return kept


def _plain(node: Schema) -> Schema:
    """Leave out what only costs tokens, and spell out what servers insist on."""
    node.pop("title", None)
    if _LOOKAROUND.search(_ESCAPE_OR_CLASS.sub("_", node.get("pattern", ""))):
        _move_to_description(node, "pattern")  # OpenAI refuses it, even outside strict mode.
    if node.pop("discriminator", None) and "oneOf" in node:  # Tags keep the options apart.
        node["anyOf"] = node.pop("oneOf")
    if "type" not in node and len(kinds := {KINDS[type(v)] for v in node.get("enum", ())}) == 1:
        node["type"] = kinds.pop()
    if node.get("type") == "array" and not node.get("items"):
        # After a tuple's `prefixItems` this allows nothing more, since `maxItems` ends it.
        places = node.get("prefixItems", [{}])
        options = [place for index, place in enumerate(places) if place not in places[:index]]
        node["items"] = options[0] if len(options) == 1 else {"anyOf": options}
    return node


def _move_to_description(node: Schema, word: str) -> None:
    """Tell the model in words of a keyword that servers refuse. The type still checks it."""
    note = f"({word}: {node.pop(word)})"
    node["description"] = f"{node.get('description', '')} {note}".lstrip()


def _mapped(node: Schema, change: Callable[[Schema], Schema]) -> Schema:
    """A copy of `node` with `change` applied to the schemas in it, but not to data."""

    def each(value: Any) -> Any:
        return change(value) if isinstance(value, dict) else value

    copy = dict(node)
    for word, value in node.items():
        if word in ("properties", "patternProperties", "$defs"):
            copy[word] = {name: each(schema) for name, schema in value.items()}
        elif word in ("anyOf", "oneOf", "allOf", "prefixItems"):
            copy[word] = list(map(each, value))
        elif word in ("items", "additionalProperties", "propertyNames", "contentSchema", "not"):
            copy[word] = each(value)
    return copy


def _references(node: Schema) -> Iterator[str]:
    nodes = [node]

    def note(child: Schema) -> Schema:
        nodes.append(child)
        return child

    for each in nodes:
        _mapped(each, note)
        if "$ref" in each:
            yield target(each)


def _reaches(name: str, definitions: Schema) -> bool:
    """Whether a definition leads back to itself."""
    found = list(_references(definitions[name]))
    for each in found:
        found += set(_references(definitions[each])).difference(found)
    return name in found
