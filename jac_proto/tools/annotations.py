"""Turns a type annotation into a JSON Schema, and reads a model's JSON back as that type.

`describe` makes both halves, as a `Field`. msgspec does the work, unless the annotation or its
default holds something of pydantic's. Before a value is read, `fitted` mends the JSON types that
small models often get wrong, such as `"4"` for an integer. `Tool` uses these for each parameter,
and `AnswerType` uses them for a whole answer.
"""

import contextlib
import dataclasses
import inspect
import json
import os
import re
import types
import typing
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import attrs
import msgspec

from jac_proto._support.jsontext import dumps, dumps_exact, loads
from jac_proto.errors import LimitExceeded, LocalProtocolError
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.tools.schema import (
    KINDS,
    Schema,
    complete_msgspec,
    portable,
    pydantic_generator,
    strict,
    target,
)

_EXACT = 2**53  # Above this, a float may differ from the integer that was written.
NO_DEFAULT: Any = inspect.Parameter.empty
_PYDANTIC = ("pydantic", "pydantic_core", "annotated_types")
# Each annotation is described as the one field of a class with these names. The class must not
# clash with a user's type in `$defs`, and pydantic forbids some names that a parameter may have.
_HOLDER = "_Holder"
_HELD = "held_value"
_KEY = "value"  # An answer that is not an object is asked for as an object with this one key.


@attrs.frozen
class Field:
    """One member of a JSON object, and how it becomes a Python value."""

    key: str
    schema: Schema
    read: Callable[[Any], Any]
    """Checks and builds the value. Raises ValueError."""
    required: bool = True
    make_default: Callable[[], Any] | None = None
    """Makes the default if that is a `pydantic.Field`, which the function must not be left with."""


class AnswerType:
    """The schema and the reader for an answer of any type that a tool's parameter may have."""

    def __init__(self, hint: Any) -> None:
        self._definitions: Schema = {}
        try:
            self._field = describe(_KEY, hint, NO_DEFAULT, self._definitions)
        except (TypeError, ValueError, NameError) as error:
            raise LocalProtocolError(f"cannot describe {hint!r}: {error}") from None
        name = hint.__name__ if isinstance(hint, type) else "value"
        self.name = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64]
        root = self._field.schema
        if "$ref" in root:
            root = self._definitions[target(root)]
        # Servers require the root of an answer's schema to be an object.
        self._wrapped = root.get("type") != "object"
        if self._wrapped:
            root = {"type": "object", "properties": {_KEY: root}, "required": [_KEY]}
        self.schema = root | {"$defs": self._definitions} if self._definitions else root
        self.strict = False
        """Whether `schema` suits strict mode, which has no way to say `dict` or `Any`."""
        with contextlib.suppress(ValueError):
            self.schema, self.strict = strict(self.schema), True

    def read(self, text: str, limits: Limits) -> Any:
        """Return the value that `text` stands for. Raises ValueError."""
        try:
            value = loads(text, limits)
        except LimitExceeded as error:
            raise ValueError(str(error)) from None
        if self._wrapped and isinstance(value, dict) and value.keys() == {_KEY}:
            value = value[_KEY]
        return self._field.read(fitted(value, self._field.schema, self._definitions, f"$.{_KEY}"))


def describe(name: str, hint: Any, default: Any, definitions: Schema) -> Field:
    """Make the field for a parameter, adding recursive types to `definitions`. Raises TypeError."""
    parts = [*_parts(hint, {}), default]
    if not any(map(_is_pydantic, parts)):
        field = _by_msgspec(name, hint, definitions)
    elif any(isinstance(part, msgspec.Meta) for part in parts):
        raise TypeError("pydantic would ignore its msgspec.Meta; use pydantic.Field")
    else:
        field = _by_pydantic(name, hint, default, definitions)
    for note in getattr(hint, "__metadata__", ()):
        if isinstance(note, str):
            field.schema.setdefault("description", note)
    if default is NO_DEFAULT or _is_field_info(default):
        return field
    if isinstance(default, str | int | float | None):
        with contextlib.suppress(ValueError):  # JSON cannot carry a default such as infinity.
            field.schema["default"] = json.loads(dumps_exact(default))
    return attrs.evolve(field, required=False, make_default=None)


def fitted(value: Any, schema: Schema, definitions: Schema, path: str = "$") -> Any:
    """Return `value` in the JSON types that `schema` asks for, or raise ValueError.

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


def union_members(hint: Any) -> tuple[Any, ...]:
    """Return the types that a union joins, or else only `hint`, without any `Annotated`."""
    hint = typing.get_args(hint)[0] if typing.get_origin(hint) is Annotated else hint
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint) if is_union else (hint,)


def _by_msgspec(name: str, hint: Any, definitions: Schema) -> Field:
    holder = msgspec.defstruct(_HOLDER, [(_HELD, hint)], rename={_HELD: name})
    try:
        _, found = msgspec.json.schema_components([holder], schema_hook=_path_schema)
    except TypeError:
        # msgspec takes only unions whose members differ in their JSON type.
        if len(members := union_members(hint)) == 1:
            raise
        notes = getattr(hint, "__metadata__", ())
        hints = [Annotated[member, *notes] if notes else member for member in members]
        return _first_of([_by_msgspec(name, each, definitions) for each in hints])

    def read(value: Any) -> Any:
        if type(value) is hint:  # A bare `int`, `str` or the like has nothing more to check.
            return value
        held = msgspec.convert({name: value}, holder, str_keys=True, dec_hook=_read_path)
        return getattr(held, _HELD)

    complete_msgspec(holder, found[_HOLDER], found)
    return Field(name, portable(found[_HOLDER]["properties"][name], found, definitions), read)


def _first_of(fields: list[Field]) -> Field:
    def read(value: Any) -> Any:
        problems = []
        for field in fields:
            try:
                return field.read(value)
            except ValueError as error:
                problems.append(str(error))
        raise ValueError("; or ".join(problems))

    return Field(fields[0].key, {"anyOf": [field.schema for field in fields]}, read)


def _path_schema(kind: type) -> Schema:
    if kind is object:
        return {"title": "Any"}  # msgspec would treat an empty schema as a missing one.
    if isinstance(kind, type) and issubclass(kind, os.PathLike) and not inspect.isabstract(kind):
        return {"type": "string"}
    raise TypeError(f"JSON has no form for {getattr(kind, '__name__', kind)}")


def _read_path(kind: type, value: Any) -> Any:
    return value if kind is object else kind(value)


def _by_pydantic(name: str, hint: Any, default: Any, definitions: Schema) -> Field:
    try:
        import pydantic

        given: Any = {_HELD: (hint, default if _is_field_info(default) else pydantic.Field())}
        holder = pydantic.create_model(_HOLDER, **given)
        whole = holder.model_json_schema(schema_generator=pydantic_generator())
    except Exception as error:  # Pydantic's errors share no base, and it may be missing or old.
        raise TypeError(f"pydantic 2 cannot describe it: {error}".splitlines()[0]) from None
    [(key, schema)] = whole["properties"].items()
    shown = name if key == _HELD else key

    def build(members: dict[str, Any]) -> Any:
        try:  # A strict model accepts a date as text only when it is validating JSON.
            return getattr(holder.model_validate_json(dumps(members)), _HELD)
        except pydantic.ValidationError as error:
            problems = [
                f"{each['msg']} - at `{'.'.join(map(str, ('$', shown, *each['loc'][1:])))}`"
                for each in error.errors()[:10]
            ]
            raise ValueError("; ".join(problems)) from None

    schema = portable(schema, whole.get("$defs", {}), definitions)
    required = "required" in whole
    return Field(shown, schema, lambda v: build({key: v}), required, lambda: build({}))


def _parts(hint: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """Yield everything that an annotation is made of, without looking inside pydantic's types."""
    if id(hint) in seen:
        return
    seen[id(hint)] = hint
    yield hint
    inner = [typing.get_origin(hint), *typing.get_args(hint)]
    # A `type` alias and a `NewType` keep the type that they stand for under these names.
    inner += [getattr(hint, name, None) for name in ("__value__", "__supertype__")]
    if isinstance(hint, type) and not _is_pydantic(hint):
        with contextlib.suppress(NameError):  # msgspec or pydantic reports the name later.
            inner += typing.get_type_hints(hint, include_extras=True).values()
        if dataclasses.is_dataclass(hint):
            inner += [field.default for field in dataclasses.fields(hint)]
    for part in inner:
        yield from _parts(part, seen)


def _is_pydantic(part: Any) -> bool:
    kind = part if isinstance(part, type) else type(part)
    modules = [base.__module__ for base in kind.__mro__]
    if any(module.startswith("pydantic.v1") for module in modules):
        raise TypeError("pydantic.v1 is not supported; use pydantic 2")
    hooks = ("__get_pydantic_core_schema__", "__pydantic_validator__")
    return any(module.partition(".")[0] in _PYDANTIC for module in modules) or any(
        hasattr(kind, hook) for hook in hooks
    )


def _is_field_info(default: Any) -> bool:
    return any(base.__module__ == "pydantic.fields" for base in type(default).__mro__)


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
    """Yield the alternatives of a schema, each with at most one type."""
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
    """Yield what the model may have meant, the most literal first."""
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
    """Return True if an object has the keys and the constants of this member of a union."""
    return all(key in value for key in schema.get("required", ())) and all(
        value[key] in inner.get("enum", [inner.get("const", value[key])])
        for key, inner in schema.get("properties", {}).items()
        if key in value
    )
