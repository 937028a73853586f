"""Parameters' types, with pydantic as the judge."""

import dataclasses
import datetime
import decimal
import enum
import math
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NotRequired

import annotated_types
import jsonschema
import msgspec
import pydantic
import pytest
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from jac_proto import LocalProtocolError, Tool, ToolError
from jac_proto.limits import DEFAULT_LIMITS
from jac_proto.tools.annotations import AnswerType
from tests.tools.support import nodes, run, taking


class Era(enum.Enum):
    JURASSIC = "jurassic"
    TRIASSIC = "triassic"


class Site(BaseModel):
    title: str = Field(min_length=1)
    depth: int = Field(3, ge=0)


class Survey(BaseModel, extra="forbid"):
    sites: list[Site]
    best: Site | None = None


class Bone(BaseModel):
    kind: Literal["bone"]
    size: int


class Egg(BaseModel):
    kind: Literal["egg"]
    size: str


class Clade(BaseModel):
    name: str
    children: list["Clade"] = []


class Dated(BaseModel, strict=True):
    day: datetime.date


@dataclasses.dataclass
class Layer:
    depth: int
    below: "Layer | None" = None


@dataclasses.dataclass
class Crate:
    weight: Annotated[int, Field(gt=0)]
    lid: int = Field(1, le=2)


@dataclasses.dataclass
class Label:
    title: str


class Query(TypedDict):
    title: str
    depth: NotRequired[int]


class Point(NamedTuple):
    x: int
    y: int


Find = Annotated[Bone | Egg, Field(discriminator="kind")]
SIGNATURES = [
    (int,),
    (float, math.inf),
    (bool, False),
    (str | None, None),
    (Literal["a", "b"],),
    (Era, Era.JURASSIC),
    (list,),
    (Sequence[int],),
    (tuple[int, str],),
    (dict[str, list[float]],),
    (int | str,),
    (Path,),
    (list[Path],),
    (str | Path,),
    (Any,),
    (int, Field(..., gt=0)),
    (int, Field(4, multiple_of=2, le=10)),
    (list[int], Field(default_factory=list, max_length=2)),
    (Annotated[int, Field(gt=0)],),
    (Annotated[list[int], Field(default_factory=list)],),
    (Annotated[str, Field(pattern="^a", max_length=3)], "a"),
    (list[Annotated[int, annotated_types.Lt(3)]],),
    (pydantic.PositiveFloat | None, None),
    (Site,),
    (Survey,),
    (dict[str, Site],),
    (Find,),
    (Clade,),
    (Layer,),
    (Crate,),
    (Layer | Label,),
    (Query,),
]
VALUES = [
    *(-1, 0, 1, 4, 12, 2.5, -0.5, True, None, "", "a", "abcd", "b", "jurassic"),
    *([], [1], [1, 2, 3], [1, "a"], ["a"], [1, "a", 2], {}, {"a": [1.5]}, {"a": {"title": "t"}}),
    *({"title": "t"}, {"title": ""}, {"title": "t", "depth": -1}, {"title": "t", "more": 1}),
    *({"sites": [{"title": "t"}]}, {"sites": [{}]}, {"sites": [], "more": 1}),
    *({"kind": "bone", "size": 1}, {"kind": "egg", "size": "1"}, {"kind": "egg", "size": 1}),
    *({"name": "a", "children": [{"name": "b"}]}, {"name": "a", "children": [{}]}),
    *({"depth": 1, "below": {"depth": 2}}, {"depth": 1, "below": {}}),
    *({"weight": 1}, {"weight": 0}, {"weight": 1, "lid": 3}),
]


def outcome(function, *args, **kwargs):
    try:
        return [function(*args, **kwargs)]
    except (ToolError, pydantic.ValidationError):
        return []


@pytest.mark.parametrize("signature", SIGNATURES, ids=lambda signature: str(signature[0])[:40])
def test_schemas_and_checks_agree_with_pydantics_own(signature):
    tool = Tool(taking(*signature))
    theirs = pydantic.create_model("Theirs", x=(*signature, Field())[:2])
    jsonschema.Draft202012Validator.check_schema(tool.spec.parameters)
    fits_ours = jsonschema.Draft202012Validator(tool.spec.parameters).is_valid
    fits_theirs = jsonschema.Draft202012Validator(theirs.model_json_schema()).is_valid
    accepted = 0
    for arguments in [{}, *({"x": value} for value in VALUES)]:
        assert fits_ours(arguments) == fits_theirs(arguments), arguments
        built = [each.x for each in outcome(theirs.model_validate, arguments)]
        assert outcome(run, tool, **arguments) == (built if fits_theirs(arguments) else [])
        accepted += fits_theirs(arguments)
    assert accepted


@pytest.mark.parametrize("signature", [*SIGNATURES, (Point,), (set,), (tuple[()],)], ids=str)
def test_only_a_recursive_type_has_a_reference_and_every_array_has_items(signature):
    found = list(nodes(Tool(taking(*signature)).spec.parameters))
    recursive = signature[0] in (Clade, Layer, Layer | Label)
    assert any("$ref" in node for node in found) == recursive == ("$defs" in found[0])
    assert all(isinstance(node["items"], dict) for node in found if node.get("type") == "array")
    assert not any("oneOf" in node or "discriminator" in node for node in found)


@pytest.mark.parametrize(
    ("hint", "written", "meant"),
    [
        (int, "4", 4),
        (int, 4.0, 4),
        (int, "4.0", 4),
        (float, "2.5", 2.5),
        (bool, "true", True),
        (bool, "False", False),
        (int | None, "null", None),
        (Literal[1, 2], "2", 2),
        (list[int], "[1,2]", [1, 2]),
        (list[int], '["1", 2.0]', [1, 2]),
        (tuple[int, str], ["1", "2"], (1, "2")),
        (dict[int, int], '{"1": "2"}', {1: 2}),
        (Point, "[1, 2]", Point(1, 2)),
        (Site, '{"title": "4", "depth": "4"}', Site(title="4", depth=4)),
        (Layer, {"depth": "1", "below": '{"depth": 2}'}, Layer(1, Layer(2))),
        (Find, {"kind": "bone", "size": "4"}, Bone(kind="bone", size=4)),
        (Dated, {"day": "1861-01-02"}, Dated(day=datetime.date(1861, 1, 2))),
        (decimal.Decimal, 1.5, decimal.Decimal("1.5")),
        (Find, {"kind": "egg", "size": "4"}, Egg(kind="egg", size="4")),
        (str, "[1,2]", "[1,2]"),
        (str | None, "null", "null"),
        (int | str, "4", "4"),
        (list[str] | str, '["a"]', '["a"]'),
        (Any, "4", "4"),
        (object, "4", "4"),
    ],
)
def test_arguments_are_read_as_meant_but_a_string_is_never_reinterpreted(hint, written, meant):
    assert repr(run(taking(hint), x=written)) == repr(meant)


@pytest.mark.parametrize(
    ("hint", "written"),
    [
        *((int, each) for each in (4.5, "four", True, "true", 1e300, "[" * 1000)),
        *((float, "NaN"), (str, 4), (Path, 4), (list[int], "1"), (bool, 1)),
        (Annotated[int, Field(gt=0)], "-1"),
        (Annotated[bool, Field()], "yes"),
    ],
)
def test_what_has_no_sure_meaning_is_refused_with_its_place(hint, written):
    with pytest.raises(ToolError, match=r"\$\.x"):
        run(taking(hint), x=written)


def test_a_field_gives_its_description_alias_and_fresh_default():
    def move(
        _origin: str = Field(alias="from", description="Where from"),
        schema: list[int] = Field(default_factory=list),  # noqa: B008
        speed: Annotated[int, "In knots"] = 1,
    ):
        schema.append(speed)
        return _origin, schema

    tool = Tool(move)
    properties = tool.spec.parameters["properties"]
    assert properties["from"] == {"type": "string", "description": "Where from"}
    assert properties["speed"]["description"] == "In knots"
    assert [run(tool, **{"from": "Cork"}) for _ in "12"] == [("Cork", [1])] * 2


def test_a_class_does_not_inherit_its_description():
    assert Tool(Site).spec.description == ""


def test_pydantic_1_is_refused_by_name():
    with pytest.raises(LocalProtocolError, match=r"pydantic\.v1"):
        Tool(taking(int, pytest.importorskip("pydantic.v1").Field(1)))


def test_two_recursive_types_of_one_name_are_refused():
    class Layer(BaseModel):
        above: "Layer | None"

    def compare(one: Layer, other: globals()["Layer"]):
        pass

    with pytest.raises(LocalProtocolError, match="two different recursive types are named Layer"):
        Tool(compare)


class Opaque:
    pass


@pytest.mark.parametrize(
    "signature",
    [
        (Opaque,),
        (Opaque, Field()),
        (list[Layer | Label],),
        (Annotated[list[Site], msgspec.Meta(min_length=1)],),
    ],
)
def test_what_cannot_be_described_is_refused_with_its_parameter(signature):
    with pytest.raises(LocalProtocolError, match="cannot describe the tool tool: its parameter x"):
        Tool(taking(*signature))


@pytest.mark.parametrize(
    ("hint", "text", "value"),
    [
        (Site, '{"title": "t", "depth": 1}', Site(title="t", depth=1)),
        (Layer, '{"depth": 1, "below": {"depth": 2, "below": null}}', Layer(1, Layer(2))),
        (list[Find], '{"value": [{"kind": "egg", "size": "1"}]}', [Egg(kind="egg", size="1")]),
        (set[uuid.UUID], '{"value": []}', set()),
        (tuple[Era, Path], '{"value": ["jurassic", "a"]}', (Era.JURASSIC, Path("a"))),
        (Annotated[Path, Field()], '{"value": "a"}', Path("a")),
    ],
)
def test_an_answers_schema_keeps_the_rules_of_strict_mode(hint, text, value):
    answer = AnswerType(hint)
    assert answer.strict and answer.schema["type"] == "object"
    for node in nodes(answer.schema):
        assert not node.keys() & {"default", "oneOf", "prefixItems", "uniqueItems"}
        assert node.get("format", "uuid") == "uuid" and ("$ref" not in node or len(node) == 1)
        if node.get("type") == "object":
            assert (node["required"], node["additionalProperties"]) == (
                [*node["properties"]],
                False,
            )
    jsonschema.validate(msgspec.json.decode(text), answer.schema)
    assert answer.read(text, DEFAULT_LIMITS) == value


@pytest.mark.parametrize("hint", [dict[str, int], list, list[dict]])
def test_a_free_form_answer_is_not_asked_for_in_strict_mode(hint):
    assert not AnswerType(hint).strict
