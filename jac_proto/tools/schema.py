"""Rewrites the JSON Schemas of msgspec and pydantic into forms that model servers accept.

`portable` writes references out and drops what servers refuse, and `strict` narrows the result for
strict mode. A strict server lets the model write anything that the schema allows, so for values
that JSON carries as text, such as times and decimals, the schema must allow only text that we can
read. `complete_msgspec` and `pydantic_generator` add what each library leaves unsaid about that.
The patterns keep to the plainest syntax, since servers turn them into grammars.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from msgspec import inspect as types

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

_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?"
# The formats `date-time` and `time` demand an offset, so a value without one needs a pattern.
_NAIVE_DATETIME = f"^{_DATE}T{_TIME}$"
_NAIVE_TIME = f"^{_TIME}$"
# The format `duration` also allows years, months and weeks, which msgspec refuses.
_CLOCK = "T([0-9]+H([0-9]+M)?([0-9]+S)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DURATION = f"^P([0-9]+D|([0-9]+D)?{_CLOCK})$"
_BASE64 = "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
_INTEGER = "^(0|-?[1-9][0-9]*)$"


def target(schema: Schema) -> str:
    """Return the name of the definition that a `$ref` points to."""
    return str(schema["$ref"]).removeprefix("#/$defs/")


def portable(schema: Schema, definitions: Schema, kept: Schema) -> Schema:
    """Return `schema` with its references written out. Recursive definitions go into `kept`."""
    recursive = {name for name in definitions if _reaches(name, definitions)}
    used: list[str] = []

    def rewrite(node: Schema) -> Schema:
        if "$ref" in node and (name := target(node)) not in recursive:
            return rewrite(definitions[name] | {k: v for k, v in node.items() if k != "$ref"})
        if "$ref" in node and name not in used:
            used.append(name)
        return _plain(_mapped(node, rewrite))

    schema = rewrite(schema)
    for name in used:  # `rewrite` appends to this list as it finds more references.
        if kept.setdefault(name, found := rewrite(definitions[name])) != found:
            raise TypeError(f"two different recursive types are named {name}")
    return schema


def strict(schema: Schema) -> Schema:
    """Narrow a portable schema for strict mode. Raises ValueError if it allows free-form values.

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


def complete_msgspec(hint: Any, schema: Schema, definitions: Schema) -> None:
    """Add formats and patterns, in place, to what msgspec has written for `hint`."""
    pairs, seen = [(types.type_info(hint), schema)], set()
    for kind, node in pairs:  # The loop appends each type's members to this list.
        kind = _bare(kind)
        if "$ref" in node:
            if (name := target(node)) in seen:
                continue
            seen.add(name)
            node = definitions[name]
        for word, value in _text_form(kind).items():
            node.setdefault(word, value)  # A user's `extra_json_schema` wins.
        if isinstance(kind, types.DictType) and (keys := _key_form(_bare(kind.key_type))):
            node["propertyNames"] = keys | node.get("propertyNames", {})
        pairs += [pair for pair in _members(kind, node) if isinstance(pair[1], dict)]


def pydantic_generator() -> Any:
    """Return a class for pydantic's `schema_generator`. Pydantic is optional, so it loads here."""
    from pydantic.json_schema import GenerateJsonSchema

    class Generator(GenerateJsonSchema):
        def datetime_schema(self, schema: Any) -> Schema:
            if schema.get("tz_constraint") == "naive":
                return {"type": "string", "pattern": _NAIVE_DATETIME}
            return super().datetime_schema(schema)

        def decimal_schema(self, schema: Any) -> Schema:
            # Some versions of pydantic allow any string, and others write a lookahead.
            found = super().decimal_schema(schema)
            for option in found.get("anyOf", [found]):
                if option.get("type") == "string":
                    digits, places = schema.get("max_digits"), schema.get("decimal_places")
                    option["pattern"] = _decimal(digits, places)
            return found

        def uuid_schema(self, schema: Any) -> Schema:
            # Pydantic names formats such as `uuid4`, which no server knows.
            found = super().uuid_schema(schema) | {"format": "uuid"}
            if version := schema.get("version"):
                groups = ("H{8}", "H{4}", f"{version}H{{3}}", "[89abAB]H{3}", "H{12}")
                found["pattern"] = f"^{'-'.join(groups)}$".replace("H", "[0-9a-fA-F]")
            return found

        def dict_schema(self, schema: Any) -> Schema:
            found = super().dict_schema(schema)
            if schema.get("keys_schema", {}).get("type") == "int":
                found["propertyNames"] = {"pattern": _INTEGER}
            return found

    return Generator


def _plain(node: Schema) -> Schema:
    """Leave out what only costs tokens, and spell out what servers insist on."""
    node.pop("title", None)
    if _LOOKAROUND.search(_ESCAPE_OR_CLASS.sub("_", node.get("pattern", ""))):
        _move_to_description(node, "pattern")  # OpenAI refuses it, even outside strict mode.
    if node.pop("discriminator", None) and "oneOf" in node:
        # Servers know `anyOf` better, and it means the same when tags keep the options apart.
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
    """Return a copy of `node` with `change` applied to the schemas in it, but not to data."""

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
    """Return True if a definition leads back to itself."""
    found = list(_references(definitions[name]))
    for each in found:
        found += set(_references(definitions[each])).difference(found)
    return name in found


def _decimal(digits: int | None = None, places: int | None = None) -> str:
    """Return the pattern of a decimal. A limit on `digits` alone is left to the type's check."""
    whole = "[0-9]+"
    if digits is not None and places is not None:
        whole = f"[0-9]{{1,{digits - places}}}" if digits > places else "0"
    if places == 0:
        return f"^-?{whole}$"
    fraction = "[0-9]+" if places is None else f"[0-9]{{1,{places}}}"
    return rf"^-?{whole}(\.{fraction})?$"


def _bare(kind: types.Type) -> types.Type:
    return _bare(kind.type) if isinstance(kind, types.Metadata) else kind


def _text_form(kind: types.Type) -> Schema:
    """Return the keywords that describe the text of a type that msgspec reads from a string."""
    match kind:
        case types.DateTimeType(tz=tz):
            return {"pattern": _NAIVE_DATETIME} if tz is False else {"format": "date-time"}
        case types.TimeType(tz=tz):
            return {"pattern": _NAIVE_TIME} if tz is False else {"format": "time"}
        case types.DateType():
            return {"format": "date"}
        case types.TimeDeltaType():
            return {"format": "duration", "pattern": _DURATION}
        case types.UUIDType():
            return {"format": "uuid"}
        case types.DecimalType():
            return {"pattern": _decimal()}
        case types.BytesType() | types.ByteArrayType() | types.MemoryViewType():
            return {"pattern": _BASE64}
    return {}


def _key_form(kind: types.Type) -> Schema:
    return {"pattern": _INTEGER} if isinstance(kind, types.IntType) else _text_form(kind)


def _members(kind: types.Type, node: Schema) -> Iterator[tuple[types.Type, Any]]:
    """Yield each type that is directly inside `kind`, with its part of the schema `node`."""
    places = node.get("prefixItems", [])
    if isinstance(kind, types.CollectionType):
        yield kind.item_type, node.get("items")
    elif isinstance(kind, types.DictType):
        yield kind.value_type, node.get("additionalProperties")
    elif isinstance(kind, types.TupleType):
        yield from zip(kind.item_types, places, strict=False)
    elif isinstance(kind, types.UnionType):
        # msgspec writes the structs after the other members, perhaps in an `anyOf` of their own.
        members = [each for each in map(_bare, kind.types) if not isinstance(each, types.NoneType)]
        members.sort(key=lambda each: isinstance(each, types.StructType) and not each.array_like)
        options = [inner for each in node.get("anyOf", ()) for inner in each.get("anyOf", [each])]
        yield from zip(members, options, strict=False)
    elif fields := getattr(kind, "fields", ()):
        # In an array, a struct's tag comes before its fields.
        yield from zip((field.type for field in fields), places[-len(fields) :], strict=False)
        properties = node.get("properties", {})
        yield from ((field.type, properties.get(field.encode_name)) for field in fields)
