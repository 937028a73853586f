"""Schemas agree with what we accept, and keep to what strict servers take."""

import dataclasses
import enum
import json
import re
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, TypedDict
from uuid import UUID

import jsonschema
import msgspec
import pydantic
import pytest
from msgspec import Meta
from pydantic.json_schema import GenerateJsonSchema

from jac_proto.limits import DEFAULT_LIMITS
from jac_proto.tools.annotations import NO_DEFAULT, AnswerType, describe

# jsonschema checks these formats only if other packages are installed. RFC 3339 defines them.
CLOCK = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?([Zz]|[+-]([01]\d|2[0-3]):[0-5]\d)"
SPAN = r"T(?=\d)(\d+H)?(\d+M)?(\d+S)?"
RFC_3339 = {
    "time": CLOCK,
    "date-time": rf"\d{{4}}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])[Tt]{CLOCK}",
    "duration": rf"P(\d+W|(?=.)(\d+Y)?(\d+M)?(\d+D)?({SPAN})?)",
}
FORMATS = jsonschema.FormatChecker(())
FORMATS.checkers.update(jsonschema.Draft202012Validator.FORMAT_CHECKER.checkers)
for name in RFC_3339.keys() - FORMATS.checkers.keys():
    FORMATS.checks(name)(lambda v, p=RFC_3339[name]: not isinstance(v, str) or re.fullmatch(p, v))

AWARE, NAIVE = "2024-02-29T10:30:00+01:00", "2024-02-29T10:30:00"
ID, ID_1 = "9b2e4c1a-7f3d-4e8b-a6c5-0d1f2a3b4c5d", "9b2e4c1a-7f3d-1e8b-a6c5-0d1f2a3b4c5d"
VALUES = [
    *("", "next Tuesday", "a/b.txt", "YWJj", "YQ==", "YQ", "red", None, True, [], {}, 2, 1.25),
    *(AWARE, NAIVE, "2024-02-29t10:30:00.123456789z", "2024-13-01T10:30:00Z"),
    *("2024-02-29", "2023-02-29", "10:30:00", "10:30:00.5Z", "10:30:00-08:00", "25:00:00Z"),
    *("P3D", "PT90M", "P1DT2H3M4S", "P2W", "P1Y", "P1M", "P", "PT", "PT0.5S", "-P1D"),
    *(ID, ID.upper(), ID_1, ID[:-1], "12.50", "-7", "1.234", "12345.6", "1e3", "1,5", "$5", "."),
]


class Colour(enum.Enum):
    RED = "red"


def by_pydantic(hint):
    return Annotated[hint, pydantic.Field()]


# Each type, and the values that we accept although the schema does not ask for them.
NUMBERS = [2, 1.25, "12.50", "-7", "1.234", "12345.6"]
TYPES = [
    (datetime, [NAIVE]),
    (Annotated[datetime, Meta(tz=True)], []),
    (Annotated[datetime, Meta(tz=False)], []),
    (date, []),
    (time, ["10:30:00"]),
    (Annotated[time, Meta(tz=True)], []),
    (Annotated[time, Meta(tz=False)], []),
    (timedelta, ["PT0.5S", "-P1D"]),
    (UUID, []),
    (Decimal, [2, 1.25, "1e3"]),
    (Path, []),
    (bytes, []),
    (Colour, []),
    (Literal[2, "red"], []),
    (datetime | date | None, [NAIVE]),
    (by_pydantic(datetime), [NAIVE, "2024-02-29", *NUMBERS]),
    (pydantic.AwareDatetime, NUMBERS),
    (pydantic.NaiveDatetime, ["2024-02-29"]),
    (by_pydantic(date), []),
    (by_pydantic(time), ["10:30:00", 2, 1.25]),
    (by_pydantic(timedelta), ["PT0.5S", "-P1D", "10:30:00", 2, 1.25]),
    (by_pydantic(UUID), []),
    (pydantic.UUID4, []),
    (by_pydantic(Decimal), ["1e3"]),
    (pydantic.condecimal(max_digits=5, decimal_places=2), []),
    (by_pydantic(Path), []),
]


def allows(schema, value):
    return jsonschema.Draft202012Validator(schema, format_checker=FORMATS).is_valid(value)


def accepts(answer, value):
    try:
        answer.read(json.dumps({"value": value}), DEFAULT_LIMITS)
    except ValueError:
        return False
    return True


def loose_schema(hint):
    """The schema that a tool's parameter gets."""
    definitions = {}
    return describe("value", hint, NO_DEFAULT, definitions).schema | {"$defs": definitions}


@pytest.mark.parametrize(("hint", "tolerated"), TYPES, ids=str)
def test_a_schema_allows_what_we_accept_and_nothing_else(hint, tolerated):
    answer = AnswerType(hint)
    assert answer.strict
    accepted = [value for value in VALUES if accepts(answer, value)]
    for schema in (answer.schema["properties"]["value"], loose_schema(hint)):
        allowed = [value for value in VALUES if allows(schema, value)]
        assert allowed
        assert [value for value in allowed if value not in accepted] == []
        assert [value for value in accepted if value not in allowed + tolerated] == []


@pytest.mark.parametrize("hint", [hint for hint, _ in TYPES] + [pydantic.HttpUrl], ids=str)
def test_a_strict_schema_keeps_to_the_subset_that_openai_documents(hint):
    formats = "date-time time date duration email hostname ipv4 ipv6 uuid"
    schema = AnswerType(hint).schema["properties"]["value"]
    for option in schema.get("anyOf", [schema]):
        assert {"type"} <= option.keys() <= {"type", "description", "enum", "format", "pattern"}
        assert option.get("format", "date") in formats.split()
        assert "(?" not in option.get("pattern", "")


@dataclasses.dataclass
class Visit:
    at: datetime
    then: "Visit | None" = None


class Row(TypedDict):
    at: datetime


class Pair(NamedTuple):
    note: str
    at: datetime


class Packed(msgspec.Struct, array_like=True, tag=True):
    at: datetime
    note: str


class Start(msgspec.Struct, tag=True, rename={"at": "when"}):
    at: datetime


class Note(msgspec.Struct, tag=True):
    when: str


@pytest.mark.parametrize(
    ("hint", "place"),
    [
        (list[datetime], lambda v: [v]),
        (tuple[str, datetime], lambda v: ["a", v]),
        (dict[str, datetime], lambda v: {"a": v}),
        (dict[datetime, str], lambda v: {v: "a"}),
        (Annotated[datetime, Meta(description="When")] | int | None, lambda v: v),
        (Visit, lambda v: {"at": AWARE, "then": {"at": v}}),
        (Row, lambda v: {"at": v}),
        (Pair, lambda v: ["a", v]),
        (Packed, lambda v: ["Packed", v, "a"]),
        (Note | None | Start, lambda v: {"type": "Start", "when": v}),
        (Start | Note | list[datetime], lambda v: [v]),
        (Start | list[str] | Note, lambda v: {"type": "Start", "when": v}),
    ],
)
def test_a_datetime_has_its_format_wherever_it_stands(hint, place):
    assert allows(loose_schema(hint), place(AWARE))
    assert not allows(loose_schema(hint), place("next Tuesday"))


def test_a_string_beside_a_datetime_gets_no_format():
    assert allows(loose_schema(Start | Note | None), {"type": "Note", "when": "next Tuesday"})


@pytest.mark.parametrize("hint", [dict[int, str], by_pydantic(dict[int, str])])
@pytest.mark.parametrize(("key", "valid"), [("0", True), ("-12", True), ("one", False)])
def test_the_keys_of_a_dict_are_described(hint, key, valid):
    assert allows(loose_schema(hint), {key: "a"}) == valid
    assert accepts(AnswerType(list[hint]), [{key: "a"}]) == valid


@pytest.mark.parametrize(
    ("digits", "places", "good", "bad"),
    [(2, 2, "0.25", "1.25"), (3, 0, "125", "1.5"), (None, 1, "12345.6", "1.25")],
)
def test_a_decimals_text_keeps_to_its_digits(digits, places, good, bad):
    hint = pydantic.condecimal(max_digits=digits, decimal_places=places)
    assert [allows(loose_schema(hint), text) for text in (good, bad)] == [True, False]
    assert [accepts(AnswerType(hint), text) for text in (good, bad)] == [True, False]


def test_the_lookahead_that_some_versions_of_pydantic_give_a_decimal_is_replaced(monkeypatch):
    theirs = {"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!^[-+.]*$)\d*$"}]}
    monkeypatch.setattr(GenerateJsonSchema, "decimal_schema", lambda self, schema: theirs)
    text = AnswerType(by_pydantic(Decimal)).schema["properties"]["value"]["anyOf"][1]
    assert text == {"type": "string", "pattern": r"^-?[0-9]+(\.[0-9]+)?$"}


@pytest.mark.parametrize("pattern", ["^(?!b)", "^(?=a)", "(?<!b)$", "(?<=a)$", r"^\\?(?!b)a"])
def test_a_users_lookaround_is_put_in_words_and_still_checked(pattern):
    hint = Annotated[str, Meta(pattern=pattern, description="A name.")]
    expected = {"type": "string", "description": f"A name. (pattern: {pattern})"}
    assert loose_schema(hint) == expected | {"$defs": {}}
    assert AnswerType(hint).schema["properties"]["value"] == expected
    assert accepts(AnswerType(hint), "a") and not accepts(AnswerType(hint), "b")


@pytest.mark.parametrize("pattern", [r"\(?=", "[(?!]", "(?:a)"])
def test_a_pattern_that_only_resembles_a_lookaround_stays(pattern):
    assert loose_schema(Annotated[str, Meta(pattern=pattern)])["pattern"] == pattern
