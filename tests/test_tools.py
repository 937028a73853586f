import dataclasses
import datetime
import functools
from typing import Annotated, Literal

import jsonschema
import msgspec
import pytest

from jac_proto import LocalProtocolError, Tool, ToolCall, ToolContext, ToolError, ToolSpec
from jac_proto.tools import Toolbox
from jac_proto.tools.round import ToolRound

CONTEXT = ToolContext("call_1", print)


def search(
    query: Annotated[str, msgspec.Meta(description="What to find")],
    era: Literal["jurassic", "triassic"] = "triassic",
    most: int | None = None,
):
    """Search the fossils."""
    return query, era, most


@dataclasses.dataclass
class Site:
    name: str
    found: datetime.date


def run(tool, **arguments):
    return tool.bind(arguments, CONTEXT)()


def test_the_name_description_and_schema_come_from_the_function():
    assert Tool(search).spec == ToolSpec(
        "search",
        "Search the fossils.",
        {
            "type": "object",
            "properties": {
                "query": {"type": "string", "description": "What to find"},
                "era": {"enum": ["jurassic", "triassic"], "default": "triassic"},
                "most": {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None},
            },
            "required": ["query"],
            "additionalProperties": False,
        },
    )
    assert run(Tool(search), query="rex\ud83e", most=3) == ("rex\ud83e", "triassic", 3)


@pytest.mark.parametrize(
    ("arguments", "naming"),
    [
        ({}, "query"),
        ({"query": 1}, "query"),
        ({"query": "", "era": "modern"}, "era"),
        ({"query": "", "most": True}, "most"),
        ({"query": "", "other": 1}, "other"),
        ({"query": "", "\ud83e": 1}, "search"),
    ],
)
def test_arguments_that_do_not_fit_are_named(arguments, naming):
    with pytest.raises(ToolError, match=naming):
        Tool(search).bind(arguments, CONTEXT)


def test_nested_types_are_described_and_built_and_other_defaults_are_left_to_the_function():
    def visit(sites: list[Site], crew: tuple[str, ...] = ("ann",), note=None, *rest, **more):
        return sites, crew, note

    tool, arguments = Tool(visit), {"sites": [{"name": "a", "found": "1861-01-02"}], "note": [1]}
    jsonschema.validate(arguments, tool.spec.parameters)
    assert tool.spec.parameters["required"] == ["sites"]
    assert msgspec.json.encode(tool.spec)
    assert run(tool, **arguments) == ([Site("a", datetime.date(1861, 1, 2))], ("ann",), [1])


def test_an_explicit_schema_passes_arguments_as_they_come():
    tool = Tool(lambda **given: given, name="any", description="Any.", parameters={"a": 1})
    assert (tool.spec, run(tool, x=[1])) == (ToolSpec("any", "Any.", {"a": 1}), {"x": [1]})


@pytest.mark.parametrize("parameters", [None, {}])
def test_a_model_cannot_change_what_a_partial_has_bound(parameters):
    tool = Tool(functools.partial(search, era="jurassic"), parameters=parameters)
    assert "era" not in tool.spec.parameters.get("properties", ())
    assert run(tool, query="a") == ("a", "jurassic", None)
    with pytest.raises(ToolError, match="era"):
        run(tool, query="a", era="triassic")


def test_the_context_is_given_to_the_tool_and_hidden_from_the_model():
    def whose(context: ToolContext):
        return context.call_id

    assert (Tool(whose).spec.parameters["properties"], run(Tool(whose))) == ({}, "call_1")
    assert run(Tool(whose, parameters={}), context="forged") == "call_1"


def test_methods_and_callable_objects_are_tools_and_async_ones_are_told_apart():
    class Digger:
        def dig(self, metres: int):
            return metres

        async def __call__(self, metres: int):
            pass

    method, instance = Tool(Digger().dig), Tool(Digger(), name="dig")
    assert method.spec.parameters == instance.spec.parameters
    assert (method.is_async, instance.is_async, run(method, metres=2)) == (False, True, 2)


def positional(a, /):
    pass


def unresolved(a: "Missing"):  # noqa: F821
    pass


def opaque(a: ToolRound):
    pass


@pytest.mark.parametrize("function", [lambda: 1, "search", positional, unresolved, opaque])
def test_what_cannot_be_described_is_refused_at_once(function):
    with pytest.raises(LocalProtocolError):
        Tool(function)


def test_a_toolbox_finds_tools_by_their_one_name():
    box = Toolbox([search, Tool(search, name="find")])
    assert [spec.name for spec in box.specs] == ["search", box.find("find").spec.name]
    with pytest.raises(ToolError, match="no tool named dig"):
        box.find("dig")
    with pytest.raises(LocalProtocolError, match="two tools"):
        Toolbox([search, search])


def test_calls_run_in_order_and_only_concurrent_neighbours_together():
    queue = ToolRound(
        Toolbox([Tool(search, name="r", concurrent=True), Tool(search, name="w")]), print
    )
    for name in "rrww?r":
        queue.add(ToolCall(name))
    groups = []
    while group := list(iter(queue.take, None)):
        groups.append("".join(run.call.name for run in group))
        for run in group:
            queue.finish(run)
    assert groups == ["rr", "w", "w", "?", "r"]


def test_only_the_annotations_that_a_model_fills_need_to_resolve():
    def count(database: "Missing", site: "Site") -> "Missing":  # noqa: F821
        return database, site.name

    tool = Tool(functools.partial(count, database="main"))
    assert run(tool, site={"name": "a", "found": "1861-01-02"}) == ("main", "a")
    assert run(Tool(unresolved, parameters={}), a=1) is None


def test_a_class_and_a_function_in_a_wrapper_object_keep_their_types():
    class Logged:
        def __init__(self, function):
            functools.update_wrapper(self, function)

        def __call__(self, **arguments):
            return self.__wrapped__(**arguments)

    assert Tool(Logged(search)).spec == Tool(search).spec
    assert run(Tool(Site), name="a", found="1861-01-02") == Site("a", datetime.date(1861, 1, 2))


def test_a_parameters_type_may_be_named_arguments():
    def apply(given: dataclasses.make_dataclass("Arguments", [("depth", int)])):
        return given.depth

    jsonschema.validate({"given": {"depth": 2}}, Tool(apply).spec.parameters)
    assert run(Tool(apply), given={"depth": 2}) == 2
