"""The items that real clients send to a plain model's server, and those that they send back."""

import pytest

from jac_proto.model import Message, Thinking, ToolCall, ToolResult
from tests.responses.server.support import Call, fetch, make_site, validate
from tests.responses.support import call, said

QUESTION = {"role": "user", "content": "and?"}
ENCRYPTED = {"reasoning": {}, "include": ["reasoning.encrypted_content"]}


def text(words):
    return {"type": "input_text", "text": words}


def conversation_of(*items):
    asked = Call({"input": list(items)}).answer("ok")
    assert asked.status == 200, asked.error
    return asked.reply.request.conversation


@pytest.mark.parametrize("how", ["resent", "by reference", "by previous response"])
@pytest.mark.parametrize(
    "items",
    [
        [{"type": "mcp_call", "server_label": "s", "name": "f", "arguments": "{}", "output": "3"}],
        [{"type": "mcp_list_tools", "id": "mcpl_1", "server_label": "s", "tools": []}],
        [{"type": "mcp_approval_request", "id": "mcpr_1", "name": "f"}],
        [{"type": "image_generation_call", "id": "ig_1", "result": "AAAA"}],
        [{"type": "shell_call", "call_id": "c"}, {"type": "shell_call_output", "call_id": "c"}],
        [{"type": "acme:thing"}],
        [{"type": "acme:thing", "id": "theirs"}],
    ],
    ids=lambda items: items[0]["type"],
)
def test_the_server_takes_back_the_items_that_it_has_sent(items, how):
    site = make_site()
    first = Call({"input": "hi"}, site).answer(*items, "done").json
    assert [item["type"] for item in first["output"][:-1]] == [item["type"] for item in items]
    body = {
        "resent": {"input": [*first["output"], QUESTION]},
        "by reference": {"input": [*({"id": item["id"]} for item in first["output"]), QUESTION]},
        "by previous response": {"input": [QUESTION], "previous_response_id": first["id"]},
    }[how]
    second = Call(body, site).answer("ok")
    assert second.status == 200
    assert [item.text for item in second.reply.request.conversation[-2:]] == ["done", "and?"]


def test_it_takes_back_its_own_message_with_a_part_that_it_cannot_read():
    message = said("here")
    message["content"].append({"type": "output_audio", "data": "AAAA"})
    output = Call({"input": "hi"}).answer(message).json["output"]
    assert conversation_of(*output) == (Message("assistant", ("here",)),)


def test_a_broken_item_of_a_models_own_does_not_end_a_stored_conversation():
    site = make_site()
    broken = [{"type": "custom_tool_call"}, {"type": "tool_search_output", "tools": [7]}]
    first = Call({"input": "hi"}, site).answer(*broken).json
    second = Call({"input": "and?", "previous_response_id": first["id"]}, site).answer("ok")
    assert [item.text for item in second.reply.request.conversation] == ["hi", "and?"]
    assert second.status == 200


@pytest.mark.parametrize("kind", ["computer_call_output", "mcp_approval_response"])
def test_an_item_that_a_client_wrote_for_the_model_to_act_on_is_never_dropped_in_silence(kind):
    asked = Call({"input": [QUESTION, {"type": kind, "id": "theirs"}]}).answer("ok")
    assert (asked.status, asked.error["param"]) == (400, "input[1].type")


def update(**fields):
    return {"type": "configuration_update", **fields}


def test_the_last_configuration_update_sets_the_effort_and_lasts_through_a_stored_conversation():
    site = make_site()
    updates = [update(reasoning={"effort": effort}) for effort in ("none", "high", None)]
    first = Call({"input": [QUESTION, *updates], "reasoning": {"effort": "low"}}, site).answer("ok")
    second = Call({"input": "more", "previous_response_id": first.json["id"]}, site).answer("ok")
    for asked in (first, second):
        request = asked.reply.request
        assert (asked.status, request.effort, request.depth) == (200, "high", 8)
    assert first.reply.request.conversation == (Message("user", ("and?",)),)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"text": {"verbosity": "low"}}, "text"),
        ({"reasoning": {"effort": "low", "mode": "pro"}}, "reasoning.mode"),
        ({"reasoning": {"effort": 7}}, "reasoning.effort"),
        ({"reasoning": "low"}, "reasoning"),
    ],
)
def test_an_update_of_anything_else_is_refused_by_name(fields, param):
    asked = Call({"input": [QUESTION, update(**fields)]})
    if asked.reply:  # A gateway could have honoured it.
        asked.answer("ok")
    assert (asked.status, asked.error["param"]) == (400, f"input[1].{param}")


def test_another_agents_message_is_the_users_words():
    task = {"type": "encrypted_content", "encrypted_content": "Count the fossils."}
    item = {"type": "agent_message", "author": "/root", "content": [text("Task:"), task]}
    assert conversation_of(item) == (Message("user", ("Task:", "Count the fossils.")),)
    asked = Call({"input": [{"role": "user", "content": [task]}]}).answer("ok")
    assert asked.error["param"] == "input[0].content[0].type"


@pytest.mark.parametrize("output", ["3 left", [text("3 left")]])
def test_an_output_with_a_name_in_place_of_a_call_id_is_a_report_from_that_tool(output):
    item = {"type": "function_call_output", "name": "watch", "namespace": "fs", "output": output}
    report = Message("user", ("The tool fs__watch reports:\n", "3 left"))
    assert conversation_of(item) == conversation_of(item | {"call_id": None}) == (report,)


def test_an_output_with_both_answers_its_call_and_one_with_neither_is_refused():
    item = {"type": "function_call_output", "output": "3"}
    both = item | {"name": "f", "call_id": "c"}
    assert conversation_of(call("f", "{}", "c"), both) == (
        ToolCall("f", {}, "c"),
        ToolResult("c", "3"),
    )
    assert Call({"input": [item]}).error["param"] == "input[0].call_id"


def test_reasoning_has_encrypted_content_in_every_event_if_the_client_asks(shared_data):
    events = Call({"input": "hi", "stream": True, **ENCRYPTED}).answer(Thinking("hm")).events
    items = [event["item"] for event in events if "item" in event]
    items += events[-1]["response"]["output"]
    assert [item["encrypted_content"] for item in items] == ["jac-reasoning-1"] * 3
    for event in events:
        validate(shared_data, event)
    assert conversation_of(items[-1], QUESTION) == (Message("user", ("and?",)),)


def test_reasoning_has_none_otherwise_and_nor_has_a_message():
    unasked = Call({"input": "hi", "reasoning": {}}).answer(Thinking("hm"))
    assert b"encrypted_content" not in unasked.body
    assert b"encrypted_content" not in Call({"input": "hi", **ENCRYPTED}).answer("a").body


def test_the_input_list_shows_a_models_odd_message_as_it_was():
    site = make_site()
    first = Call({"input": "hi"}, site).answer(said("") | {"content": [7]}).json
    second = Call({"input": "and?", "previous_response_id": first["id"]}, site).answer("ok").json
    listing = fetch(site, "GET", f"/v1/responses/{second['id']}/input_items")[1]
    assert listing["data"][1] == first["output"][0]
