"""What a Responses client gets of the events and items that a model yields."""

import json

import attrs
import pytest

from jac_proto.errors import ConnectionLost, LocalProtocolError
from jac_proto.gateway.machine import as_model_error
from jac_proto.model import Usage
from jac_proto.responses import BadResponse, ResponseCut, TextDelta
from tests.gateway.support import THOUGHT, recorded_events, relayed, yielded
from tests.responses.server.support import Call, make_site, validate
from tests.responses.support import JSON, USAGE, call, completed, delta, error_of, event, read, said

STREAM = {"input": "hi", "stream": True}
CREATED = event("created", response={"id": "theirs", "model": "big", "created_at": 1.5})


def texts(reply):
    return [item["content"][0]["text"] for item in reply.events[-1]["response"]["output"]]


def stream_of(*pieces):
    address = {"item_id": "m", "output_index": 0, "content_index": 0}
    return [
        CREATED,
        event("output_item.added", output_index=0, item=said("") | {"id": "m", "content": []}),
        event("content_part.added", **address, part={"type": "output_text", "text": ""}),
        *(
            delta(piece, **address, logprobs=[], sequence_number=3 + n, x=n)
            for n, piece in enumerate(pieces)
        ),
    ]


def test_the_guides_three_events_gain_all_that_strict_clients_need(shared_data):
    reply = relayed(CREATED, delta("a"), delta("b"), completed(said("ab"), usage=USAGE))
    assert reply.types == [
        *("created", "output_item.added", "content_part.added", *["output_text.delta"] * 2),
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]
    response = reply.events[-1]["response"]
    assert (response["model"], response["usage"]["total_tokens"]) == ("big", 368)
    assert response["id"].startswith("resp_")
    for each in reply.events:
        validate(shared_data, each)


def test_a_reply_that_was_not_streamed_is_streamed(shared_data):
    body = b'{"status":"completed","output":[{"type":"message","content":[%b]}]}'
    reply = relayed(body % b'{"type":"output_text","text":"hi"}', headers=JSON)
    assert texts(reply) == [e["delta"] for e in reply.events if "delta" in e] == ["hi"]
    for each in reply.events:
        validate(shared_data, each)


def test_a_sound_delta_is_passed_on_with_all_its_fields():
    wire = stream_of("a", "b", "c")
    assert recorded_events(wire[-1])[0] in relayed(*wire, completed()).events


def test_a_delta_that_a_model_has_changed_is_sent_as_changed():
    outputs, _ = yielded(*stream_of("a", "secret", "c"), completed())
    changed = [attrs.evolve(o, delta="*") if isinstance(o, TextDelta) else o for o in outputs]
    assert b"secret" not in Call(STREAM).answer(*changed).body


def test_unknown_events_and_items_pass():
    item = {"type": "acme:map", "id": "x", "tiles": [1]}
    reply = Call(STREAM).answer({"type": "acme:tick", "sequence_number": 9, "n": 1}, item, THOUGHT)
    assert reply.events[2] == {"type": "acme:tick", "sequence_number": 2, "n": 1}
    assert reply.events[-1]["response"]["output"] == [item, THOUGHT]


def test_an_item_with_a_part_that_we_do_not_know_passes():
    item = said("") | {"id": "m", "status": "completed", "content": [{"type": "output_audio"}]}
    assert Call(STREAM).answer(item).events[-1]["response"]["output"] == [item]


def test_a_model_may_add_its_own_text_and_usage_around_a_response():
    outputs, _ = yielded(*stream_of("b", "c"), completed(said("bc"), usage=USAGE))
    reply = Call(STREAM).answer("a", Usage(1, 1), *outputs, "d")
    assert texts(reply) == ["a", "bc", "d"]
    assert [e["output_index"] for e in reply.events if "delta" in e] == [0, 1, 1, 2]
    assert reply.events[-1]["response"]["usage"]["total_tokens"] == 370


def test_a_fallback_in_mid_stream_makes_one_response():
    first, _ = yielded(*stream_of("so far"))
    second, _ = yielded(*stream_of("a", "b"), completed(said("ab")))
    reply = Call(STREAM).answer(*first, *second)
    assert (reply.types.count("created"), texts(reply)) == (1, ["so far", "ab"])
    statuses = [item["status"] for item in reply.events[-1]["response"]["output"]]
    assert statuses == ["incomplete", "completed"]


def test_reasoning_that_comes_only_at_the_end_goes_before_what_it_led_to():
    output = relayed(delta("a"), completed(THOUGHT, said("a"))).events[-1]["response"]["output"]
    assert [item["type"] for item in output] == ["reasoning", "message"]


def test_items_that_share_an_index_are_kept_apart():
    done = event("output_item.done", output_index=0, item=call("f", "{}"))
    output = relayed(delta("a", output_index=0), done, completed()).events[-1]["response"]["output"]
    assert [item["type"] for item in output] == ["message", "function_call"]


def test_a_model_may_yield_a_failure_as_an_event():
    reply = Call(STREAM).answer("a", {"type": "error", "code": "busy", "message": "later"})
    assert reply.events[-1]["response"]["error"] == {"code": "busy", "message": "later"}


@pytest.mark.parametrize("value", [{}, {"type": "a\nb"}, {"type": "x", "n": float("nan")}])
def test_json_that_cannot_be_sent_raises(value):
    with pytest.raises(LocalProtocolError):
        Call(STREAM).add(value)


def test_relayed_output_is_bounded():
    outputs, _ = yielded(*stream_of(*["x" * 100] * 200), completed())
    reply = Call(STREAM, make_site(max_output_size=10_000)).answer(*outputs)
    assert reply.events[-1]["response"]["error"]["code"] == "max_output_size"


def test_what_only_a_plain_model_cannot_honour_is_not_refused_when_it_relays():
    body = {"input": [{"type": "acme:note"}]}
    assert Call(body).answer(Usage(1), "hi").status == 400
    assert Call(body).answer(Usage(1), said("hi"), "!").status == 200
    (crashed := Call(body)).reply.fail("the model failed", 0)
    assert (crashed.status, crashed.error["param"]) == (400, "input[0].type")


def test_an_upstreams_status_code_param_and_retry_headers_reach_the_client():
    error = {"message": "slow", "type": "tokens", "param": "input", "code": "rate_limit_exceeded"}
    headers = JSON | {"Retry-After": "7", "x-should-retry": "true"}
    reply = relayed(
        b'{"error": %b}' % str(error).replace("'", '"').encode(), status=429, headers=headers
    )
    assert (reply.status, reply.error) == (429, error)
    assert {(b"retry-after", b"7"), (b"x-should-retry", b"true")} < {*reply.exchange.answer.headers}


@pytest.mark.parametrize(
    ("status", "rejects"),
    [(400, True), (413, True), (422, True), (404, False), (429, False), (500, False), (529, False)],
)
def test_only_some_statuses_reject_the_input_in_the_head_or_in_the_stream(status, rejects):
    for error in (error_of(b"no", status=status), error_of(event("error", code=status))):
        failure = as_model_error(error)
        assert (failure.status, failure.rejects_input) == (status, rejects)


@pytest.mark.parametrize(
    ("detail", "rejects"),
    [
        ({"code": "context_length_exceeded"}, True),
        ({"type": "exceed_context_size_error"}, True),
        ({"code": "new", "type": "invalid_request_error"}, True),
        ({"code": "rate_limit_exceeded", "type": "invalid_request_error"}, False),
        ({"code": "server_error"}, False),
        ({}, False),
    ],
)
def test_a_code_in_a_stream_may_reject_the_input(detail, rejects):
    detail = detail | {"message": "no"}
    for wire in (event("error", error=detail), event("failed", response={"error": detail})):
        assert as_model_error(error_of(wire)).rejects_input is rejects


def test_a_failure_is_told_without_the_upstreams_address_or_key():
    lost = as_model_error(ConnectionLost("cannot connect to 10.0.0.1"))
    assert (str(lost), lost.status) == ("the upstream server cannot be reached", 502)
    refused = as_model_error(error_of(b"bad key sk-ab***yz", status=401))
    assert str(refused) == "the upstream server refused the gateway (HTTP 401)"
    assert as_model_error(BadResponse("not JSON")).status == 502
    assert "internal" not in str(as_model_error(error_of(b"see http://internal", status=302)))


@pytest.mark.parametrize("kind", [{"code": "invalid_api_key"}, {"type": "authentication_error"}])
def test_a_refusal_of_the_key_with_any_status_does_not_quote_it(kind):
    body = json.dumps({"error": kind | {"message": "bad key sk-ab***yz"}}).encode()
    refused = as_model_error(error_of(body, status=400, headers=JSON))
    assert str(refused) == "the upstream server refused the gateway"


def test_silence_is_no_reason_to_run_the_model_again():
    silent = as_model_error(ResponseCut("silent", code="silence_timeout"))
    assert (silent.status, silent.should_retry) == (504, False)


def test_the_usage_of_a_failed_response_is_counted():
    outputs, error = yielded(event("failed", response={"error": {"message": "no"}, "usage": USAGE}))
    assert (outputs, str(error)) == ([Usage(12, 356)], "no")


def test_bytes_that_are_not_utf_8_are_not_passed_on():
    wire = b"".join(stream_of("a", "b", "c")).replace(b'"x": 2', b'"x": "\xff"')
    assert [each["x"] for each in relayed(wire).events if "delta" in each] == [0, 1, "\ufffd"]


def test_a_delta_after_its_item_has_ended_is_dropped():
    done = event("output_item.done", output_index=0, item=said("a"))
    reply = relayed(delta("a", output_index=0), done, delta("b", output_index=0), completed())
    assert [each["delta"] for each in reply.events if "delta" in each] == ["a"]


def test_a_part_of_no_known_place_leaves_its_item_whole():
    item = {"type": "function_call", "call_id": "c", "name": "f", "arguments": ""}
    reply = Call(STREAM).answer(
        {"type": "response.output_item.added", "output_index": 0, "item": item},
        {"type": "response.function_call_arguments.delta", "output_index": 0, "delta": "{}"},
        {"type": "response.content_part.added", "output_index": 0, "part": {"type": "x"}},
    )
    [ended] = reply.events[-1]["response"]["output"]
    assert (ended["arguments"], ended["content"]) == ("{}", [{"type": "x"}])


def test_a_response_that_was_not_streamed_can_be_yielded():
    last = read(json.dumps({"status": "completed", "output": [said("a")]}).encode(), headers=JSON)[
        -1
    ]
    assert texts(Call(STREAM).answer(last)) == ["a"]


def test_an_items_event_with_no_item_is_dropped():
    reply = Call(STREAM).answer({"type": "response.output_item.added", "output_index": 0}, "a")
    assert (reply.types.count("output_item.added"), texts(reply)) == (1, ["a"])
