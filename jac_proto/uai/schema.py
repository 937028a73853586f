"""Names every way in which a keyed document departs from its profile."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from jac_proto.uai.issues import Issue, child, quote
from jac_proto.uai.registry import Registry
from jac_proto.uai.shapes import FieldShape, Shape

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
