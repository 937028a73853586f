import dataclasses
import datetime
import functools
import math
import subprocess
import sys
from typing import Annotated, Literal

import jsonschema
import msgspec
import pytest

from jac_proto import LocalProtocolError, Tool, ToolContext, ToolError, ToolSpec
from jac_proto.tools import Toolbox
from tests.tools.support import run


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


def test_the_name_description_and_schema_come_from_the_function():
    assert Tool(search).spec == ToolSpec(
        "search",
        "Search the fossils.",
        {
            "type": "object",
            "properties": {
                "query": {"type": "string", "description": "What to find"},
                "era": {"type": "string", "enum": ["jurassic", "triassic"], "default": "triassic"},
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
        run(search, **arguments)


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
    def whose(context: Annotated[ToolContext | None, "Ours"]):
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


def yields(a: int):
    yield a


def anonymous(*args, **kwargs):
    pass


def unresolved(a: "Missing"):  # noqa: F821
    pass


def opaque(a: Toolbox):
    pass


@pytest.mark.parametrize("function", [lambda: 1, "search", yields, anonymous, unresolved, opaque])
def test_what_cannot_be_described_is_refused_at_once(function):
    with pytest.raises(LocalProtocolError):
        Tool(function)


def test_a_toolbox_finds_tools_by_their_one_name():
    box = Toolbox([search, Tool(search, name="find")])
    assert [spec.name for spec in box.specs] == ["search", "find"] == list(box.tools)
    with pytest.raises(LocalProtocolError, match="two tools"):
        Toolbox([search, search])
    with pytest.raises(LocalProtocolError, match="`approve` must be a function"):
        Toolbox([search], approve=True)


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


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def dig(crew: str, metres: int = 1):
    """Dig."""
    return crew, metres


@functools.wraps(dig)
def supplies_its_own_crew(metres=1):
    return dig("ann", metres)


class Crew:
    """Dig."""

    @logged
    def __call__(self, metres: int = 1):
        return dig("ann", metres)

    def named(self, crew: str, metres: int = 1):
        """Dig."""
        return dig(crew, metres)

    @classmethod
    @logged
    def together(cls, metres: int = 1, /):
        """Dig."""
        return dig("ann", metres)

    ann = functools.partialmethod(named, "ann")


@pytest.mark.parametrize(
    "function",
    [
        functools.partial(dig, "ann"),
        functools.partial(logged(dig), crew="ann"),
        functools.partial(functools.cache(dig), "ann"),
        functools.update_wrapper(functools.partial(dig, "ann"), dig),
        functools.partial(functools.update_wrapper(functools.partial(dig, crew="ann"), dig)),
        logged(functools.partial(dig, crew="ann")),
        supplies_its_own_crew,
        Crew(),
        Crew().ann,
        Crew.together,
        functools.partial(Crew().named, crew="ann"),
    ],
)
def test_any_callable_is_a_tool_however_it_is_wrapped_or_bound(function):
    spec = Tool(function).spec
    assert spec.description == "Dig."
    assert spec.parameters["properties"] == {"metres": {"type": "integer", "default": 1}}
    assert (run(function), run(function, metres=2)) == (("ann", 1), ("ann", 2))
    with pytest.raises(ToolError, match="crew"):
        run(function, crew="bob")


def test_functions_written_in_c_are_tools():
    assert run(math.sqrt, x=9) == 3
    assert run(Tool(dict, parameters={}), a=1) == {"a": 1}
    with pytest.raises(ToolError, match="x is missing"):
        run(Tool(math.sqrt, parameters={}))


GOOGLE = """Dig a trench.

Args:
    crew (str): Who digs,
        by name.

Keyword Args:
    metres: How deep.

Never dig in the rain.

Returns:
    What was found.
"""
NUMPY = """Dig a trench.

Parameters
----------
crew : str
    Who digs,
    by name.

metres
    How deep.

Take care

Notes
-----
Never dig in the rain.
"""
SPHINX = """Dig a trench.

:param str crew: Who digs,
    by name.
:param metres: How deep.
:type metres: int
:returns: What was found.
"""


@pytest.mark.parametrize(
    ("docstring", "rest"),
    [
        (GOOGLE, "Never dig in the rain.\n\nReturns:\n    What was found."),
        (NUMPY, "Take care\n\nNotes\n-----\nNever dig in the rain."),
        (SPHINX, ":returns: What was found."),
    ],
)
def test_a_docstrings_section_on_parameters_moves_into_the_schema(docstring, rest):
    documented = logged(dig)
    documented.__doc__ = docstring
    spec = Tool(documented).spec
    assert spec.description == f"Dig a trench.\n\n{rest}"
    notes = [each["description"] for each in spec.parameters["properties"].values()]
    assert notes == ["Who digs,\nby name.", "How deep."]


def test_a_section_that_cannot_be_parsed_stays_in_the_description():
    documented = logged(dig)
    documented.__doc__ = "Dig.\n\nArgs:\n    whatever you like"
    assert Tool(documented).spec.description == documented.__doc__


def test_an_update_makes_another_toolbox():
    box = Toolbox([search, dig, ToolSpec("ask")], approve=bool)
    other = box.updated(Toolbox([ToolSpec("dig"), Tool(search, name="ask")]), ["search"])
    assert (other.names, list(other.tools), other.approve) == ({"dig", "ask"}, ["ask"], bool)
    assert list(box.tools) == ["search", "dig"]


def test_a_client_loads_neither_pydantic_nor_the_docstring_parser():
    program = """
import sys
import jac_bindings.asyncio, jac_bindings.threads
from jac_proto import Tool
def dig(metres: int = 1):
    "Dig."
Tool(dig)
print({"pydantic", "docstring_parser", "jiter"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
