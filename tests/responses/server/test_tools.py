import pytest

from jac_proto.model import ToolCall, ToolResult, ToolSpec
from tests.responses.server.support import WEATHER, Call, make_site

PATCH = {
    "type": "custom",
    "name": "patch",
    "description": "Edits a file.",
    "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "a"+'},
}
SEARCH = {"type": "web_search"}
MUSEUM = {"type": "namespace", "name": "museum", "description": "Ours.", "tools": [WEATHER, PATCH]}


def post(tools, **fields):
    return Call({"input": "hi", "tools": tools, **fields})


def made(call, *outputs):
    (item,) = call.answer(*outputs).json["output"]
    return {name: value for name, value in item.items() if name not in ("id", "status")}


def test_a_tool_that_a_plain_model_cannot_use_is_only_an_offer():
    tools = [SEARCH, WEATHER, {"type": "tool_search"}, {"type": "vendor:new"}]
    call = post(tools)
    assert call.reply.request.tools == (ToolSpec("weather"),)
    assert call.reply.request.raw["tools"] == tools
    assert [tool["name"] for tool in call.answer("ok").json["tools"]] == ["weather"]


def test_a_custom_tool_is_a_function_of_one_string_and_its_call_goes_back_as_text():
    call = post([PATCH])
    (tool,) = call.reply.request.tools
    assert (tool.name, tool.description, tool.parameters["required"]) == (
        "patch",
        "Edits a file.",
        ["input"],
    )
    assert 'lark grammar:\nstart: "a"+' in tool.parameters["properties"]["input"]["description"]
    assert made(call, ToolCall("patch", {"input": "aa\n"}, "c")) == {
        "type": "custom_tool_call",
        "call_id": "c",
        "name": "patch",
        "input": "aa\n",
    }


@pytest.mark.parametrize(("arguments", "text"), [({}, ""), ({"text": "a"}, '{"text":"a"}')])
def test_a_custom_tool_is_given_what_the_model_wrote_even_in_another_shape(arguments, text):
    assert made(post([PATCH]), ToolCall("patch", arguments))["input"] == text


def test_a_tool_in_a_namespace_has_a_longer_name_and_its_call_goes_back_in_two_fields():
    call = post([WEATHER, MUSEUM])
    tools = call.reply.request.tools
    assert [(tool.name, tool.description) for tool in tools] == [
        ("weather", ""),
        ("museum__weather", "Ours."),
        ("museum__patch", "Edits a file."),
    ]
    assert made(call, ToolCall("museum__weather", {"at": "Cork"}, "c")) == {
        "type": "function_call",
        "call_id": "c",
        "name": "weather",
        "namespace": "museum",
        "arguments": '{"at":"Cork"}',
    }


@pytest.mark.parametrize("stored", [True, False])
def test_a_model_finds_its_calls_again_as_it_made_them(stored):
    site = make_site()
    calls = [ToolCall("museum__patch", {"input": "a"}, "c1"), ToolCall("museum__weather", {}, "c2")]
    first = Call({"input": "hi", "tools": [MUSEUM]}, site).answer(*calls).json
    results = [
        {"type": "custom_tool_call_output", "call_id": "c1", "output": "done"},
        {"type": "function_call_output", "call_id": "c2", "output": "rain"},
    ]
    if stored:
        body = {"previous_response_id": first["id"], "input": results}
    else:
        body = {"input": first["output"] + results}
    conversation = Call(body, site).reply.request.conversation
    assert conversation[-4:] == (*calls, ToolResult("c1", "done"), ToolResult("c2", "rain"))


def test_tools_may_be_declared_in_the_input_and_then_stay_with_the_conversation():
    site = make_site()
    newer = {**WEATHER, "description": "newer"}
    extra = {"type": "additional_tools", "role": "developer", "tools": [MUSEUM, newer, SEARCH]}
    first = Call({"input": [extra, {"role": "user", "content": "hi"}], "tools": [WEATHER]}, site)
    assert first.reply.request.tools[0] == ToolSpec("weather", "newer")
    again = Call({"input": "more", "previous_response_id": first.answer("ok").json["id"]}, site)
    names = {tool.name for tool in again.reply.request.tools}
    assert names == {"weather", "museum__weather", "museum__patch"}


@pytest.mark.parametrize(
    ("sent", "seen"),
    [
        ("required", "required"),
        ({"type": "custom", "name": "patch"}, {"type": "function", "name": "patch"}),
        (
            {"type": "function", "name": "weather", "namespace": "museum"},
            {"type": "function", "name": "museum__weather"},
        ),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [SEARCH, WEATHER]},
            {"type": "allowed_tools", "mode": "required", "tools": [WEATHER]},
        ),
    ],
)
def test_a_choice_is_given_in_terms_of_the_tools_that_the_model_sees(sent, seen):
    call = post([WEATHER, PATCH, MUSEUM, SEARCH], tool_choice=sent)
    request = call.reply.request
    assert (request.options["tool_choice"], request.raw["tool_choice"]) == (seen, sent)
    assert call.answer("ok").status == 200


@pytest.mark.parametrize(
    ("choice", "param"),
    [
        (SEARCH, "tool_choice.type"),
        ("required", "tool_choice"),
        ({"type": "allowed_tools", "mode": "required", "tools": [SEARCH]}, "tool_choice.tools"),
    ],
)
def test_a_choice_that_forces_a_tool_which_was_left_out_is_refused(choice, param):
    call = post([SEARCH], tool_choice=choice).answer("I cannot search")
    assert (call.status, call.error["param"]) == (400, param)


def test_tools_in_namespaces_count_towards_the_limit():
    site = make_site(max_tools=2)
    assert Call({"input": "a", "tools": [MUSEUM]}, site).reply
    assert Call({"input": "a", "tools": [MUSEUM, WEATHER]}, site).error["code"] == "max_tools"


def test_two_tools_that_would_have_one_name_are_refused():
    clash = {**WEATHER, "name": "museum__weather"}
    assert post([clash, MUSEUM]).error["param"] == "tools[1].tools[0].name"


def test_a_later_tool_cannot_take_the_calls_of_a_tool_in_a_namespace():
    crm = {"type": "namespace", "name": "crm", "tools": [{"type": "function", "name": "delete"}]}
    later = {"type": "additional_tools", "tools": [{"type": "function", "name": "crm__delete"}]}
    call = Call({"tools": [crm], "input": [later, {"role": "user", "content": "hi"}]})
    assert (call.status, call.error["param"]) == (400, "input[0].tools[0].name")
