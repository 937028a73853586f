import pytest

from jac_proto.errors import ModelError
from jac_proto.gateway.conversation import upstream_name
from jac_proto.gateway.translator import broken_calls
from jac_proto.model import (
    Finish,
    Memo,
    Message,
    Thinking,
    ToolCall,
    ToolCallDelta,
    ToolResult,
    ToolSpec,
    Usage,
)
from tests.gateway.support import THOUGHT, sent, translated, user, yielded
from tests.responses.support import USAGE, call, completed, delta, event, said


def outputs(*wire, **options):
    given, error = yielded(*wire)
    assert error is None
    return [each for each in translated(*given, **options) if each != Usage()]


def only(kinds, plain):
    return [each for each in plain if isinstance(each, kinds)]


def resent(plain):
    """The input of the next request, as a JAC session would have it."""
    text = "".join(only(str, plain))
    answer = [Message("assistant", (text,))] if text else []
    return sent(user("q"), *answer, *only((Memo, ToolCall), plain))["input"][1:]


def test_text_thinking_and_usage_carry_back():
    summary = [event("reasoning_summary_text.delta", delta="s", summary_index=i) for i in (0, 0, 1)]
    answer = [delta(text, output_index=1) for text in "hi"]
    assert outputs(*summary, *answer, completed(usage=USAGE))[:-1] == [
        *(Thinking("s"), Thinking("s"), Thinking("\n\ns"), "h", "i", Usage(12, 356))
    ]


def test_a_response_counts_its_own_usage_if_the_model_does_not():
    ending = {"type": "response.completed", "response": {"usage": USAGE}}
    assert translated(ending) == [Usage(12, 356)]


def test_commentary_is_not_glued_to_the_answer():
    aside = said("Let me see.") | {"phase": "commentary"}
    start = event("output_item.added", output_index=0, item=aside | {"content": []})
    plain = outputs(start, delta("Let me see.", output_index=0), completed(aside, said("Four.")))
    assert only((str, Thinking), plain) == [Thinking("Let me see."), "Four."]
    assert [item.get("phase") for item in resent(plain)] == ["commentary", None]


def test_a_call_is_previewed_and_given_only_when_the_response_is_complete():
    name, tools = upstream_name("fs.read"), (ToolSpec("fs.read"),)
    plain = outputs(
        event("output_item.added", output_index=3, item=call(name, "")),
        event("function_call_arguments.delta", output_index=3, delta='{"a"'),
        event("function_call_arguments.delta", output_index=3, delta=":1}"),
        completed(call(name, '{"a":1}')),
        tools=tools,
    )
    assert only((ToolCall, ToolCallDelta), plain) == [
        ToolCallDelta(0, "", "fs.read", "call_1"),
        *(ToolCallDelta(0, '{"a"'), ToolCallDelta(0, ":1}")),
        ToolCall("fs.read", {"a": 1}, "call_1"),
    ]
    cut = outputs(event("incomplete", response={"output": [THOUGHT, call("f", "{}")]}))
    assert (only((Finish, ToolCall), cut), resent(cut)) == ([Finish("length")], [])


def test_a_call_in_a_namespace_is_for_none_of_the_clients_tools_and_goes_back_as_it_came():
    declared = {"delete", "crm__delete", "crm__delete_", "crm.delete"}
    item = call("delete", "{}", id="fc_1", status="completed", namespace="crm")
    plain = outputs(completed(item), tools=tuple(map(ToolSpec, declared)))
    [name] = {each.name for each in only((ToolCall, ToolCallDelta), plain)} - {None}
    assert name not in declared
    assert resent(plain) == [item]


def test_a_models_own_memo_is_not_sent_upstream_whatever_its_keys():
    for data in ({"responses": 1}, {"responses": {"items": [said("x")], "answers": []}}):
        assert len(sent(user("q"), Memo(data))["input"]) == 1


def test_a_reply_that_used_all_its_tokens_is_cut_short_whatever_the_server_says():
    assert Finish("length") in outputs(completed(said("a"), usage=USAGE, max_output_tokens=356))


def test_a_content_filter_is_a_reason_to_finish():
    filtered = event("incomplete", response={"incomplete_details": {"reason": "content_filter"}})
    assert outputs(filtered) == [Finish("content_filter")]


def test_a_call_that_was_left_unfinished_fails_the_reply():
    with pytest.raises(ModelError, match="unfinished"):
        outputs(completed(call("f", "{}", status="in_progress")))


def test_broken_arguments_are_answered_with_an_error_and_go_back_as_json():
    plain = outputs(completed(call("f", '{"port":"Cork"} done'), call("g", "{}", "call_2")))
    assert only(ToolCall, plain) == [ToolCall("g", {}, "call_2")]
    broken, sound, answer = resent(plain)
    assert (broken["arguments"], sound["name"], answer["call_id"]) == ("{}", "g", "call_1")
    assert answer["output"].startswith("Error:") and '"Cork"} done' in answer["output"]


def test_a_broken_call_is_shown_to_a_plain_model_and_goes_upstream_only_once():
    [memo] = only(Memo, outputs(completed(call("f", "["))))
    broken, error = broken_calls(memo)
    assert (broken, error.call_id, error.is_error) == (ToolCall("f", {}, "call_1"), "call_1", True)
    assert sent(memo, broken, error) == sent(memo)


def test_the_upstreams_items_go_back_as_they_came():
    cited = {"type": "output_text", "text": "so", "annotations": [{"url": "x"}], "logprobs": []}
    items = [
        {"type": "web_search_call", "id": "ws_1", "action": {"query": "q"}},
        {"type": "code_interpreter_call", "id": "ci_1", "container_id": "cntr_1"},
        THOUGHT,
        said("") | {"id": "msg_1", "status": "completed", "content": [cited], "x": 1},
        THOUGHT | {"id": "rs_2"},
        call("f", '{ "a": 1 }', id="fc_1", status="completed"),
    ]
    assert resent(outputs(completed(*items))) == items


def test_a_call_goes_back_under_the_id_that_the_session_gave_it():
    [memo] = only(Memo, outputs(completed(call("f", "{}"))))
    items = sent(memo, ToolCall("f", {}, "call_7"), ToolResult("call_7", "ok"))["input"]
    assert [item["call_id"] for item in items] == ["call_7", "call_7"]


def test_text_that_a_wrapping_model_added_goes_back_too():
    [said_back] = resent(["Note: ", *outputs(completed(said("hi")))])
    assert said_back["content"] == "Note: hi"


def test_items_with_no_response_around_them_are_translated_at_the_end():
    plain = translated(said("hi"), call("f", "{}"))
    assert only((str, ToolCall), plain) == ["hi", ToolCall("f", {}, "call_1")]
