"""Rounds of tool calls on our server."""

import pytest

from jac_proto import ToolCall, ToolCallDelta, ToolResult
from tests.session.peers import refused, summary, tool


def results(reply):
    return [item for item in reply.request.conversation if isinstance(item, ToolResult)]


def test_the_turn_goes_on_once_all_calls_are_answered_in_any_order(client):
    raw = client().declare()
    sent = raw.model(raw.ask(), "so", ToolCall("dig", {"m": 3}, "a"), ToolCall("dig", {}, "b"))
    call = {"type": "tool.call", "call_id": "a", "name": "dig", "arguments": {"m": 3}}
    assert sent[1] == call | {"more": True}
    assert raw.send("tool.output", call_id="b", output="no", is_error=True) == raw.events() == []
    raw.send("tool.output", call_id="a", output={"count": 3})
    reply = raw.reply()
    assert results(reply) == [ToolResult("a", '{"count":3}'), ToolResult("b", "no", True)]
    chunk, done = raw.model(reply, "three")
    assert (chunk["seq"], done["stats"]["tool_rounds"]) == (2, 1)


@pytest.mark.parametrize(("limits", "rounds"), [({}, 8), ({"max_tool_rounds": 2}, 2)])
def test_the_round_past_the_limit_gets_4302_and_continue_works(client, limits, rounds):
    raw = client(limits).declare()
    reply = raw.ask()
    for _ in range(rounds):
        for call in raw.model(reply, ToolCall("dig"), ToolCall("dig")):
            raw.send("tool.output", call_id=call["call_id"])
        reply = raw.reply()
    assert summary(raw.model(reply, ToolCall("dig"))) == [(4302, "turn")]
    reply = raw.ask("continue")
    calls = [item for item in reply.request.conversation if isinstance(item, ToolCall)]
    assert len(calls) == len(results(reply)) == 2 * rounds
    assert summary(raw.model(reply, ToolCall("dig"))) == ["tool.call"]


def test_an_answer_after_the_last_allowed_round_is_no_error(client):
    raw = client({"max_tool_rounds": 1}).declare().in_round("a")
    raw.send("tool.output", call_id="a")
    assert summary(raw.model(raw.reply())) == ["assistant.done"]


def test_call_ids_are_unique_in_the_session_whatever_the_model_says(client):
    raw = client().declare()
    ids = []
    for _ in range(2):
        calls = [ToolCall("dig", {}, wanted) for wanted in ("call_2", "call_2", "")]
        ids += [call["call_id"] for call in raw.model(raw.ask(), *calls)]
        raw.send("turn.cancel")
    assert ids[0] == "call_2"
    assert len(set(ids) - {""}) == 6


def test_fragments_have_the_chat_api_form_and_the_id_of_their_call(client):
    raw = client().declare().in_round("a")
    raw.send("turn.cancel")
    first, second, call = raw.model(
        raw.ask(),
        ToolCallDelta(0, '{"m"', "dig", "a"),
        ToolCallDelta(0, ":3}"),
        ToolCall("dig", {"m": 3}, "a"),
    )
    function = {"name": "dig", "arguments": '{"m"'}
    assert call["call_id"] != "a"
    assert first["delta"] == {
        "tool_calls": [
            {"index": 0, "id": call["call_id"], "type": "function", "function": function}
        ]
    }
    assert second["delta"] == {"tool_calls": [{"index": 0, "function": {"arguments": ":3}"}}]}


def test_an_output_for_a_mere_preview_is_refused(client):
    raw = client().declare()
    raw.ask().add(ToolCallDelta(0, "{}", "dig", "a"), 0)
    raw.read()
    assert refused(raw.send("tool.output", call_id="a"), 4903, "message", "'a'")


@pytest.mark.parametrize("call_id", ["a", "never made"])
def test_a_second_or_unknown_output_is_refused_and_the_round_goes_on(client, call_id):
    raw = client().declare().in_round("a", "b")
    raw.send("tool.output", call_id="a", output="first")
    assert refused(raw.send("tool.output", call_id=call_id, output="x"), 4903, "message", call_id)
    raw.send("tool.output", call_id="b")
    assert [result.output for result in results(raw.reply())] == ["first", "null"]


def test_an_output_for_an_ended_turn_is_dropped(client):
    raw = client().declare().in_round("a")
    raw.send("turn.cancel")
    assert raw.send("tool.output", call_id="a", output="late") == []
    reply = raw.ask()
    assert raw.send("tool.output", call_id="a", output="late") == []
    assert [result.is_error for result in results(reply)] == [True]


def test_a_late_output_ends_the_turn_with_4905_and_each_output_restarts_the_wait(client):
    raw = client().declare()
    raw.now = 50
    raw.in_round("a", "b")
    assert raw.wait(599) == raw.send("tool.output", call_id="a") == raw.wait(599) == []
    assert refused(raw.wait(1), 4905, "turn", "tool_timeout")
    assert raw.ask().active


def test_a_tool_update_has_no_reply_and_applies_from_the_next_round(client):
    raw = client().declare(tools=[tool("a"), tool("b")])
    reply = raw.ask()
    assert (
        raw.send("tool.update", add=[tool("b", description="new"), tool("c")], remove=["a"]) == []
    )
    assert [spec.name for spec in reply.request.tools] == ["a", "b"]
    raw.model(reply, ToolCall("a", {}, "x"))
    raw.send("tool.output", call_id="x")
    assert [(t.name, t.description) for t in raw.reply().request.tools] == [("b", "new"), ("c", "")]


@pytest.mark.parametrize(
    ("update", "naming"),
    [
        ({"add": [tool("b")], "remove": ["a", "z"]}, "'z'"),
        ({"add": [tool("b"), {"type": "function"}], "remove": ["a"]}, "name"),
    ],
)
def test_a_bad_tool_update_is_refused_whole(client, update, naming):
    raw = client().declare(tools=[tool("a")])
    assert refused(raw.send("tool.update", **update), 4903, "message", naming)
    assert [spec.name for spec in raw.ask().request.tools] == ["a"]


def test_a_call_goes_out_as_it_was_when_the_model_yielded_it(client):
    raw, arguments = client().declare(), {}
    reply = raw.ask()
    for arguments["metres"] in (1, 2):
        reply.add(ToolCall("dig", arguments), 0)
    assert [call["arguments"] for call in raw.model(reply)] == [{"metres": 1}, {"metres": 2}]
