import pytest

from jac_proto.errors import ModelError
from jac_proto.model import Finish, Message, Thinking, Usage
from tests.responses.server.support import WEATHER, Call, make_site, validate_as

RULE = {"role": "developer", "content": "Answer in Irish."}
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
