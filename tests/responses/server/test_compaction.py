import pytest

from jac_proto.errors import ModelError
from jac_proto.model import Finish, Message, Thinking, Usage
from tests.responses.server.support import WEATHER, Call, make_site, validate, validate_as
from tests.responses.support import completed, delta, event, read

RULE = {"role": "developer", "content": "Answer in Irish."}
TRIGGER = {"type": "compaction_trigger"}
HISTORY = [RULE, {"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}]


def compact(site=None, user="ann", **fields):
    return Call({"model": "m", **fields}, site, user, path="/v1/responses/compact")


def test_the_model_is_asked_for_a_summary_in_plain_text_with_no_tools():
    fields = {"input": HISTORY, "tools": [WEATHER], "tool_choice": "required", "stream": True}
    request = compact(**fields).reply.request
    assert [item.text for item in request.conversation[:3]] == ["Answer in Irish.", "one", "two"]
    assert "summary" in request.message.text
    assert (request.compact, request.tools, request.options) == (True, (), {"store": False})
    assert request.raw == {
        "model": "m",
        "input": HISTORY,
        "tools": [WEATHER],
        "tool_choice": "required",
    }


def test_the_answer_fits_the_schema_and_is_not_stored(shared_data):
    site = make_site()
    result = compact(site, input=HISTORY).answer(Thinking("hm"), "short", Usage(9, 2)).json
    validate_as(shared_data, "CompactResource", result)
    assert [item["type"] for item in result["output"]] == ["message", "compaction"]
    assert (result["usage"]["total_tokens"], site.budget.held()) == (11, 0)


def test_a_summary_comes_back_as_the_users_words_to_any_server_of_ours():
    output = compact(input=HISTORY).answer("They met 恐龙.").json["output"]
    request = Call({"input": [*output, {"role": "user", "content": "go on"}]}).reply.request
    rule, summary, last = request.conversation
    assert (rule, last.text) == (Message("developer", ("Answer in Irish.",)), "go on")
    assert (summary.role, summary.text[-12:]) == ("user", "They met 恐龙.")
    assert request.raw["input"][1] == {"type": "message", "role": "user", "content": summary.text}


def test_a_stored_conversation_is_compacted_for_its_user_alone():
    site = make_site()
    previous = Call({"input": "one"}, site).answer("two").json["id"]
    request = compact(site, previous_response_id=previous).reply.request
    assert [item.text for item in request.conversation[:2]] == ["one", "two"]
    refused = compact(site, "bob", previous_response_id=previous)
    assert refused.error["code"] == "previous_response_not_found"


@pytest.mark.parametrize("outputs", [[], [" \n"], ["half a", Finish("length")]])
def test_a_summary_that_is_not_whole_is_never_offered_in_place_of_the_history(outputs):
    call = compact(input="hi").answer(*outputs)
    assert (call.status, call.error["code"]) == (500, "compaction_failed")


def test_a_summary_that_is_too_large_once_it_is_encoded_fails_by_the_limits_name():
    site = make_site(max_output_size=4000)
    assert compact(site, input="hi").answer("a" * 2500).status == 200
    assert compact(site, input="hi").answer("a" * 3200).error["code"] == "max_output_size"


def test_a_models_failure_keeps_its_status():
    call = compact(input="hi")
    call.reply.fail(ModelError("too long", status=400, code="context_length_exceeded"), 0)
    assert (call.status, call.error["code"]) == (400, "context_length_exceeded")


@pytest.mark.parametrize("content", ["gAAAAB", "jac-summary-1:!", "jac-summary-1:/w==", 7])
def test_a_plain_model_is_never_left_to_go_on_without_a_summary_that_we_cannot_read(content):
    call = Call({"input": [{"type": "compaction", "encrypted_content": content}]})
    if call.reply:
        assert call.reply.request.raw["input"][0]["encrypted_content"] == content
        call.answer("who are you?")
    assert (call.status, call.error["param"]) == (400, "input[0].encrypted_content")


def test_the_endpoint_needs_a_model():
    call = Call({"input": HISTORY}, path="/v1/responses/compact")
    assert (call.status, call.error["param"]) == (400, "model")
    assert call.error["code"] == "missing_required_parameter"


def test_a_last_item_compaction_trigger_asks_the_model_for_the_same_summary():
    fields = {"tools": [WEATHER], "reasoning": {}}
    request = Call({"input": [*HISTORY, TRIGGER], **fields}).reply.request
    assert request.conversation == compact(input=HISTORY, **fields).reply.request.conversation
    assert (request.compact, request.tools, request.shows_thinking) == (True, (), False)
    assert request.raw["input"] == HISTORY


def test_a_triggers_stream_has_the_compaction_item_and_nothing_of_the_models_text(shared_data):
    call = Call({"input": [*HISTORY, TRIGGER], "stream": True, "reasoning": {}})
    call.add(Thinking("hm"), "They ", "met.")
    call.exchange.handle_timer(20)
    assert call.types == ["created", "in_progress"]
    call.exchange.handle_timer(40)
    call.answer(Usage(9, 2))
    assert call.types[2:] == ["in_progress", "output_item.added", "output_item.done", "completed"]
    *_, heartbeat, _, done, last = call.events
    assert (heartbeat["response"]["output"], last["response"]["output"]) == ([], [done["item"]])
    assert (done["item"]["type"], last["response"]["usage"]["total_tokens"]) == ("compaction", 11)
    for each in call.events:
        validate(shared_data, each)
    assert Call({"input": [done["item"]]}).reply.request.message.text.endswith("\nThey met.")


def test_a_response_that_continues_a_trigger_has_the_rules_and_the_summary_for_its_history():
    site = make_site()
    previous = Call({"input": [*HISTORY, TRIGGER]}, site).answer("short").json["id"]
    request = Call({"input": "go on", "previous_response_id": previous}, site).reply.request
    rule, summary, last = (item.text for item in request.conversation)
    assert (rule, summary[-6:], last) == ("Answer in Irish.", "\nshort", "go on")


def test_a_trigger_whose_summary_is_cut_short_fails_and_shows_none_of_it():
    call = Call({"input": [*HISTORY, TRIGGER], "stream": True}).answer("half a", Finish("length"))
    failed = call.events[-1]["response"]
    assert (failed["error"]["code"], failed["output"]) == ("compaction_failed", [])


@pytest.mark.parametrize(
    ("items", "param"), [([TRIGGER, *HISTORY], "input[0].type"), ([TRIGGER], "input")]
)
def test_a_trigger_must_come_last_and_after_something(items, param):
    call = Call({"input": items})
    assert (call.status, call.error["param"]) == (400, param)


def test_a_models_own_compaction_is_passed_on_and_a_trigger_gets_only_its_item():
    kept = {"type": "message", "id": "m", "role": "user", "content": "one", "status": "completed"}
    sealed = {"type": "compaction", "id": "cmp_1", "encrypted_content": "gAAAAB"}
    assert compact(input=HISTORY).answer(kept, sealed).json["output"] == [kept, sealed]
    assert Call({"input": [*HISTORY, TRIGGER]}).answer(kept, sealed).json["output"] == [sealed]


def test_a_summary_that_a_model_relays_as_deltas_is_hidden_too():
    events = read(delta("They "), delta("met."), event("new"), completed())
    call = Call({"input": [*HISTORY, TRIGGER], "stream": True}).answer(*events)
    assert call.types[2:] == ["output_item.added", "output_item.done", "completed"]
    request = Call({"input": call.events[-1]["response"]["output"]}).reply.request
    assert request.message.text.endswith("\nThey met.")
