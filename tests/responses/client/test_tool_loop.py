import pytest

from jac_proto.errors import LocalProtocolError
from jac_proto.limits import Limits
from jac_proto.model import ToolCall, ToolResult, Usage
from jac_proto.responses import BadResponse, Response, StatusError, ToolLoop
from tests.responses.support import USAGE, call, said

QUESTION = {"type": "message", "role": "user", "content": "q"}


def reply(*output, status="completed"):
    return Response(status, list(output), {"usage": USAGE})


def output(text, call_id="call_1"):
    return {"type": "function_call_output", "call_id": call_id, "output": text}


def test_the_next_request_has_the_history_with_reasoning_unchanged():
    loop = ToolLoop({"model": "m", "input": "q"})
    items = [{"type": "reasoning", "encrypted_content": "opaque"}, call("f", '{"a": 1}')]
    assert loop.receive(reply(*items)) == [ToolCall("f", {"a": 1}, "call_1")]
    [ran] = loop.answer([ToolResult("call_1", "2")])
    assert (ran.call.name, ran.result.output) == ("f", "2")
    assert loop.request == {"model": "m", "input": [QUESTION, *items, output("2")]}
    assert loop.receive(reply(said("done"))) is None
    assert loop.history == [QUESTION, *items, output("2"), said("done")]
    assert loop.usage == Usage(24, 712)


@pytest.mark.parametrize("arguments", ['{"a":', "[1]", "[" * 999])
def test_a_call_with_bad_arguments_is_answered_with_an_error_and_not_run(arguments):
    loop = ToolLoop({})
    calls = loop.receive(reply(call("f", arguments, "bad"), call("g", "", "good")))
    assert calls == [ToolCall("g", {}, "good")]
    loop.answer([ToolResult("good", "ok")])
    refusal, result = loop.request["input"][2:]
    assert refusal["call_id"] == "bad" and refusal["output"].startswith("Error: the arguments")
    assert result == output("ok", "good")


def test_an_unfinished_call_is_never_run():
    cut = call("f", "{}", status="incomplete")
    assert ToolLoop({}).receive(reply(call("f", "{}"), cut, status="incomplete")) is None
    with pytest.raises(BadResponse, match="unfinished"):
        ToolLoop({}).receive(reply(cut))


def test_the_round_after_the_limit_is_refused_by_name():
    loop = ToolLoop({})
    for _ in range(8):
        loop.receive(reply(call("f", "{}")))
        loop.answer([ToolResult("call_1", "")])
    with pytest.raises(BadResponse, match="max_tool_rounds"):
        loop.receive(reply(call("f", "{}")))


def test_more_calls_than_the_limit_are_refused_by_name():
    limits = Limits(max_tools=2)
    assert len(ToolLoop({}, limits).receive(reply(*[call("f", "{}")] * 2))) == 2
    with pytest.raises(BadResponse, match="max_tools"):
        ToolLoop({}, limits).receive(reply(*[call("f", "{}")] * 3))


@pytest.mark.parametrize(
    ("choice", "kept"),
    [
        ("required", None),
        ({"type": "function"}, None),
        ({"type": "allowed_tools", "mode": "required"}, {"type": "allowed_tools", "mode": "auto"}),
        ("auto", "auto"),
    ],
)
def test_a_forced_call_is_forced_only_once(choice, kept):
    loop = ToolLoop({"tool_choice": choice})
    loop.receive(reply(call("f", "{}")))
    loop.answer([ToolResult("call_1", "")])
    assert loop.request.get("tool_choice") == kept


def test_a_conversation_that_the_server_keeps_gets_only_the_results():
    loop = ToolLoop({"input": "q", "conversation": "c"})
    loop.receive(reply(call("f", "{}")))
    loop.answer([ToolResult("call_1", "2")])
    assert loop.request["input"] == [output("2")]


def test_steps_out_of_order_are_refused_and_change_nothing():
    loop = ToolLoop({})
    with pytest.raises(LocalProtocolError):
        loop.answer([])
    loop.receive(reply(call("f", "{}")))
    with pytest.raises(LocalProtocolError):
        loop.receive(reply(said("early")))
    with pytest.raises(LocalProtocolError):
        loop.answer([ToolResult("other", "")])
    loop.answer([ToolResult("call_1", "2")])
    assert loop.history == [call("f", "{}"), output("2")]


@pytest.mark.parametrize("arguments", ['{"port":"Cork"} done', "[1]", "", None])
def test_arguments_that_a_strict_server_could_not_parse_are_not_sent_back(arguments):
    loop = ToolLoop({})
    calls = loop.receive(reply(call("f", arguments)))
    loop.answer([ToolResult(each.call_id, "") for each in calls])
    sent, answer = loop.request["input"]
    assert sent == call("f", "{}") and (arguments or "") in answer["output"]


BARE = {"type": "reasoning", "id": "rs", "summary": []}


@pytest.mark.parametrize(("asked", "echoed"), [({"store": False}, {}), ({}, {"store": False})])
def test_reasoning_that_was_not_stored_never_goes_back_as_a_bare_id(asked, echoed):
    loop = ToolLoop(asked | {"include": ["other"]})
    assert len(loop.request["include"]) == (2 if asked else 1)
    sealed = BARE | {"encrypted_content": "opaque"}
    raw = BARE | {"content": [{"type": "reasoning_text", "text": "hm"}]}
    second = call("f", "{}", "b", id="fc_b")
    items = [BARE, call("f", "{}", "a", id="fc_a"), sealed, raw, second]
    loop.receive(Response("completed", items, echoed))
    loop.answer([ToolResult("a", ""), ToolResult("b", "")])
    assert loop.request["input"][:4] == [call("f", "{}", "a"), sealed, raw, second]
    assert loop.request["include"] == ["other", "reasoning.encrypted_content"]


def test_reasoning_that_was_stored_goes_back_by_its_id():
    loop = ToolLoop({})
    loop.receive(reply(BARE, said("hi")))
    assert (loop.history, loop.request) == ([BARE, said("hi")], {})


@pytest.mark.parametrize(("arguments", "short"), [("{}", True), ("{", False)])
def test_the_continuation_has_only_the_new_items_unless_the_servers_copy_is_broken(
    arguments, short
):
    loop = ToolLoop({"model": "m", "input": "q"})
    calls = loop.receive(Response("completed", [call("f", arguments)], {"id": "r"}))
    loop.answer([ToolResult("call_1", "2") for _ in calls])
    expected = {"model": "m", "previous_response_id": "r", "input": [output("2")]}
    assert loop.continuation == (expected if short else None)


def test_a_cancelled_round_leaves_a_history_in_which_every_call_has_an_output():
    loop = ToolLoop({})
    loop.receive(reply(call("f", "{}")))
    loop.cancel()
    assert loop.history[1]["call_id"] == "call_1" and "cancelled" in loop.history[1]["output"]


@pytest.mark.parametrize("asked", [{"store": False}, {"store": False, "include": ["other"]}])
def test_a_server_that_refuses_to_seal_reasoning_is_not_asked_again(asked):
    loop, refusal = ToolLoop(asked), StatusError("no", 400, param="include")
    assert not loop.refused(StatusError("no", 400, param="model"))
    assert loop.refused(refusal) and loop.request == asked
    loop.receive(reply(call("f", "{}")))
    loop.answer([ToolResult("call_1", "")])
    assert loop.request.get("include") == asked.get("include") and not loop.refused(refusal)


def test_a_call_into_a_namespace_is_never_given_under_its_bare_name():
    response = reply(call("delete", "{}", namespace="crm"), call("delete", "{}", "call_2"))
    loop = ToolLoop({})
    assert [each.name for each in loop.receive(response)] == ["crm__delete", "delete"]
    assert [(each.namespace, each.name) for each in response.calls] == [
        ("crm", "delete"),
        (None, "delete"),
    ]
    assert loop.history == response.output


def test_a_call_in_a_namespace_does_not_run_the_tool_that_has_its_joined_name():
    loop = ToolLoop({"tools": [{"type": "function", "name": "crm__delete"}]})
    assert loop.receive(reply(call("delete", "{}", namespace="crm"))) == []
    [ran] = loop.answer([])
    assert ran.result == ToolResult(
        "call_1", "there is no tool named delete in the namespace crm", True
    )


def test_cancelling_between_rounds_changes_nothing():
    loop = ToolLoop({"input": "q"})
    loop.cancel()
    assert loop.history == [QUESTION]
