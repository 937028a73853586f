"""The client, the gateway and the JAC edge make the same of one stream."""

import pytest

from jac_proto.errors import ModelError
from jac_proto.model import Finish, Thinking
from jac_proto.responses import Response, ResponseFailed
from tests.gateway.support import recorded_events, relayed, translated, yielded
from tests.responses.server.support import Call
from tests.responses.support import completed, delta, error_of, event, response_of, said

THOUGHT = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]}
THINK = event("reasoning_summary_text.delta", delta="hm", output_index=0)
SAY = delta("a", output_index=0) + delta("b", output_index=0)


def item(stage, data):
    return event(f"output_item.{stage}", output_index=0, item=data)


BEGIN_THOUGHT = item("added", {"type": "reasoning", "summary": []})
BEGIN_MESSAGE = item("added", {"type": "message", "role": "assistant", "content": []})


def by_the_client(wire):
    response = response_of(wire)
    return response.status, response.reasoning, response.text


def over_responses(call):
    last = call.events[-1]["response"]
    response = Response(last["status"], last["output"])
    streamed = [e["delta"] for e in call.events if e["type"] == "response.output_text.delta"]
    assert "".join(streamed) == response.text
    return response.status, response.reasoning, response.text


def over_jac(outputs):
    plain = translated(*outputs)
    return (
        "incomplete" if Finish("length") in plain else "completed",
        "".join(output.text for output in plain if isinstance(output, Thinking)),
        "".join(output for output in plain if isinstance(output, str)),
    )


def from_a_model(wire):
    """What a Responses client gets when a model yields the stream's events as dicts."""
    return Call({"input": "hi", "stream": True}).answer(*recorded_events(wire))


every_reader = pytest.mark.parametrize(
    "read",
    [
        pytest.param(by_the_client, id="client"),
        pytest.param(lambda wire: over_responses(relayed(wire)), id="gateway"),
        pytest.param(lambda wire: over_jac(yielded(wire)[0]), id="gateway to JAC"),
        pytest.param(lambda wire: over_responses(from_a_model(wire)), id="model"),
        pytest.param(lambda wire: over_jac(recorded_events(wire)), id="model to JAC"),
    ],
)


@every_reader
@pytest.mark.parametrize(
    "output", [[], [THOUGHT, said("ab")], [said("ab")]], ids=["no", "both", "one"]
)
@pytest.mark.parametrize(
    "stream",
    [
        pytest.param(THINK + SAY, id="unannounced"),
        pytest.param(BEGIN_THOUGHT + THINK + SAY, id="only reasoning announced"),
        pytest.param(BEGIN_THOUGHT + THINK + item("done", THOUGHT) + SAY, id="reasoning ended"),
        pytest.param(BEGIN_THOUGHT + BEGIN_MESSAGE + THINK + SAY, id="both open"),
        pytest.param(THINK + SAY + item("done", said("ab")) + item("done", THOUGHT), id="late end"),
    ],
)
def test_reasoning_and_a_message_that_share_an_index_are_both_kept(read, stream, output):
    assert read(stream + completed(*output)) == ("completed", "hm", "ab")


@every_reader
def test_a_completed_event_whose_status_is_incomplete_cuts_the_reply_short(read):
    assert read(SAY + completed(status="incomplete")) == ("incomplete", "", "ab")


@every_reader
def test_text_that_comes_after_its_item_has_ended_is_no_part_of_the_response(read):
    wire = SAY + item("done", said("ab")) + delta("c", output_index=0) + completed()
    assert read(wire) == ("completed", "", "ab")


@pytest.mark.parametrize(
    "fields",
    [
        {"status": "failed", "error": {"code": "boom", "message": "it broke"}},
        {"status": "completed", "error": {"code": "boom", "message": "it broke"}},
        {"status": "failed"},
        {"status": "cancelled"},
    ],
)
def test_a_completed_event_that_holds_a_failure_is_a_failure_to_all(fields):
    wire = SAY + completed(said("ab"), **fields)
    error, (_, raised) = error_of(wire), yielded(wire)
    assert (type(error), error.partial.text, type(raised)) == (ResponseFailed, "ab", ModelError)
    with pytest.raises(ModelError) as at_the_edge:
        translated(*recorded_events(wire))
    codes = {error.code, raised.code, at_the_edge.value.code}
    for call in (relayed(wire), from_a_model(wire)):
        assert over_responses(call) == ("failed", "", "ab")
        codes.add(call.events[-1]["response"]["error"]["code"])
    assert "error" not in fields or codes == {"boom"}


@every_reader
def test_an_item_that_ends_twice_is_there_once(read):
    assert read(SAY + item("done", said("ab")) * 2 + completed()) == ("completed", "", "ab")
