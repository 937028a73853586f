"""Which upstream requests one reply takes: retries, a simpler request, and compaction."""

import pytest

from jac_proto.errors import ConnectionLost, ModelError
from jac_proto.gateway import Gateway
from jac_proto.model import ModelRequest, Usage
from jac_proto.responses import ResponseCut, RetryPolicy, TextDelta
from tests.gateway.support import (
    THOUGHT,
    Served,
    answered,
    body_of,
    drive,
    replied,
    request_for,
    user,
)
from tests.responses.support import USAGE, completed, delta, event, read, said

OVER_JAC = ModelRequest(user="u", conversation=(user("hi"),))
STEADY = RetryPolicy(random=bytes)
CREATED = event("created", response={})
OVERLOADED = event("error", code="server_is_overloaded")
HI = {"role": "user", "content": "hi"}


def failing(status, **error):
    return replied(status, {"error": {"message": "no"} | error})


def run(*replies, request=OVER_JAC, **settings):
    return drive(Gateway("m", **settings).start(request), *replies)


# Retries


@pytest.mark.parametrize(
    "failure",
    [ConnectionLost(), failing(429), failing(503), read(CREATED, OVERLOADED)],
    ids=["connection", "429", "503", "in the stream"],
)
def test_a_passing_failure_is_retried_for_a_jac_client_and_left_to_a_responses_client(failure):
    attempts, outputs, error = run(failure, answered())
    assert (len(attempts), error, outputs[-1].response.text) == (2, None, "ok")
    assert attempts[0].operation == attempts[1].operation
    attempts, _, error = run(failure, answered(), request=request_for({"input": "hi"}))
    assert (len(attempts), error.should_retry) == (1, None)


def test_with_a_policy_the_gateway_retries_for_any_client_and_tells_it_not_to():
    attempts, _, error = run(failing(503), request=request_for({"input": "hi"}), retry=STEADY)
    assert [attempt.delay for attempt in attempts] == [0, 0.5, 1]
    assert (error.status, error.should_retry) == (503, False)


def test_a_policy_of_no_retries_leaves_them_to_the_client():
    attempts, _, error = run(failing(503), retry=RetryPolicy(retries=0))
    assert (len(attempts), error.should_retry) == (1, None)


@pytest.mark.parametrize(("seconds", "delays"), [("7", [0, 7]), ("600", [0])])
def test_a_retry_waits_as_long_as_the_upstream_asks_within_reason(seconds, delays):
    attempts, _, _ = run(replied(429, {}, **{"Retry-After": seconds}), answered())
    assert [attempt.delay for attempt in attempts] == delays


@pytest.mark.parametrize(
    "failure",
    [
        failing(400),
        failing(401),
        failing(429, code="insufficient_quota"),
        read(CREATED),
        read(CREATED, delta("a"), OVERLOADED),
        ResponseCut("silent", code="silence_timeout"),
    ],
    ids=["400", "401", "quota", "cut after it began", "after output", "silence"],
)
def test_nothing_is_retried_that_would_fail_again_or_run_the_model_twice(failure):
    attempts, _, error = run(failure, answered())
    assert (len(attempts), error.should_retry) == (1, False)


def test_a_client_sees_one_response_however_many_attempts_it_took():
    body, replies = {"input": "hi", "stream": True}, [read(CREATED, OVERLOADED), answered()]
    types = Served(retry=STEADY).post(body, *replies).types
    assert (types.count("created"), "error" in types, types[-1]) == (1, False, "completed")


def test_the_operator_is_given_the_cause_of_a_failure_that_ends_the_reply():
    call, lost = Gateway("m").start(OVER_JAC), ConnectionLost("cannot connect to 10.0.0.1")
    causes = []
    for _ in range(3):
        call.next_attempt()
        call.fail(lost)
        causes.append(call.cause)
    assert causes == [None, None, lost]


@pytest.mark.parametrize(("request_", "tries"), [(OVER_JAC, 3), (request_for({"input": "hi"}), 1)])
def test_an_os_error_counts_as_a_lost_connection_and_only_the_operator_sees_it(request_, tries):
    call = Gateway("m").start(request_)
    for _ in range(tries):
        assert call.next_attempt()
        assert call.fail(ConnectionRefusedError("no route to 10.0.0.1")) == []
    with pytest.raises(ModelError, match=r"^the upstream server cannot be reached$") as failed:
        call.next_attempt()
    assert (failed.value.status, failed.value.code) == (502, "upstream_error")
    assert "10.0.0.1" in str(call.cause)


def test_events_come_out_the_same_in_a_batch_as_one_at_a_time():
    events = read(CREATED, delta("a"), b'data: {"x": 1}\n\n', delta("b"), completed(said("ab")))
    _, batch, _ = run(events)
    call = Gateway("m").start(OVER_JAC)
    assert [output for each in events for output in call.receive([each])] == batch
    assert [each.delta for each in batch if isinstance(each, TextDelta)] == ["a", "b"]
    assert len(batch) == 4


# Asking again more simply

CANNOT_SEAL = failing(400, param="include")
FOREIGN_SEAL = failing(400, code="invalid_encrypted_content")


def includes(gateway, *replies, request=OVER_JAC):
    attempts, _, _ = drive(gateway.start(request), *replies)
    return [body_of(attempt).get("include") for attempt in attempts]


def test_an_upstream_that_cannot_seal_is_asked_again_without_and_then_never():
    gateway, sealed = Gateway("m"), ["reasoning.encrypted_content"]
    for _ in range(2):  # A client could provoke these refusals, so they prove nothing.
        assert includes(gateway, CANNOT_SEAL) == [sealed, None]
    assert includes(gateway, CANNOT_SEAL, answered()) == [sealed, None]
    assert includes(gateway, answered()) == [None]


def test_what_else_a_client_asks_to_include_is_still_asked_for():
    request = request_for({"input": "hi", "include": ["x"]})
    assert includes(Gateway("m"), CANNOT_SEAL, answered(), request=request)[1] == ["x"]


@pytest.mark.parametrize("failure", [failing(400), failing(422, param="include")])
def test_no_other_refusal_is_taken_to_be_about_sealing(failure):
    assert len(includes(Gateway("m"), failure)) == 1


def test_reasoning_that_another_provider_sealed_is_left_out_when_refused():
    served = Served()
    body = {"input": [THOUGHT, said("a") | {"id": "msg_1"}]}
    assert served.post(body, FOREIGN_SEAL, answered()).status == 200
    assert served.sent["input"] == [said("a")]
    assert served.post(body, FOREIGN_SEAL).error["code"] == "invalid_encrypted_content"
    assert len(served.attempts) == 4


# Compaction

THEIRS = {"type": "compaction", "id": "cmp_1", "encrypted_content": "theirs"}
KEPT = HI | {"type": "message", "id": "msg_1", "status": "completed"}
COMPACTED = replied(
    200, {"object": "response.compaction", "output": [KEPT, THEIRS], "usage": USAGE}
)
LACKS = {
    "404": replied(404, "Not Found"),
    "400": failing(400),
    "405": failing(405),
    "501": failing(501),
    "200 with an error": replied(200, {"error": "no such path"}),
    "200 with a page": read(b"<html>", headers={"Content-Type": "text/html"}),
    "an ordinary answer": read(delta("hello"), completed(said("hello"))),
    "a closed connection": ConnectionLost(),
}
either_way = pytest.mark.parametrize("by_trigger", [False, True], ids=["/compact", "trigger"])


def compact(served, by_trigger, *replies, **fields):
    body = {"model": "any", "input": [HI]} | fields
    if by_trigger:
        return served.post(body | {"input": [HI, {"type": "compaction_trigger"}]}, *replies)
    return served.post(body, *replies, path="/v1/responses/compact")


@either_way
def test_a_compaction_is_the_upstreams_own_when_it_has_one(by_trigger):
    answer = compact(served := Served(), by_trigger, COMPACTED).json
    assert answer["output"] == ([THEIRS] if by_trigger else [KEPT, THEIRS])
    assert answer["usage"]["total_tokens"] == 368
    assert [attempt.operation.path for attempt in served.attempts] == ["/compact"]
    assert served.sent == {"input": [HI], "model": "m"}


@either_way
@pytest.mark.parametrize("lack", LACKS)
def test_an_upstream_that_lacks_compaction_is_asked_for_a_summary(by_trigger, lack):
    served, tools = Served(), [{"type": "function", "name": "f"}]
    client = compact(served, by_trigger, LACKS[lack], answered(said("gist")), tools=tools)
    assert [attempt.operation.path for attempt in served.attempts] == ["/compact", ""]
    history, prompt = served.sent["input"]
    assert (history, "summary" in prompt["content"], "tools" in served.sent) == (HI, True, False)
    [item] = client.json["output"]
    assert item["type"] == "compaction"
    served.post({"input": [item]})
    assert served.sent["input"][0]["content"].endswith("\n\ngist")


@pytest.mark.parametrize("replies", [[COMPACTED], [LACKS["404"], answered()]], ids=["own", "ours"])
def test_a_streamed_trigger_gives_one_item_which_is_the_compaction(replies):
    events = compact(Served(), True, *replies, stream=True).events
    done = [each["item"] for each in events if each["type"] == "response.output_item.done"]
    assert [item["type"] for item in done] == ["compaction"]
    assert events[-1]["response"]["output"] == done


@either_way
def test_a_compaction_that_fails_both_ways_is_the_upstreams_error(by_trigger):
    client = compact(Served(), by_trigger, failing(400, code="context_length_exceeded"))
    assert (client.status, client.error["code"]) == (400, "context_length_exceeded")


def test_a_silent_compaction_is_not_followed_by_a_summary():
    client = compact(served := Served(), False, ResponseCut("silent", code="reply_timeout"))
    assert (client.status, len(served.attempts)) == (504, 1)


def test_a_compaction_has_the_operators_price_and_instructions():
    ours = {"instructions": "ours", "service_tier": "flex"}
    served = Served(options=ours | {"top_p": 1})
    compact(served, False, COMPACTED, input="hi", instructions="theirs")
    assert served.sent == {"input": "hi", "model": "m", **ours}


@either_way
def test_a_compaction_passes_the_same_walls(by_trigger):
    client = compact(served := Served(), by_trigger, COMPACTED, priority=1)
    assert (client.error["param"], served.attempts) == ("priority", [])


def test_a_compaction_without_a_model_is_refused():
    client = Served().post({"input": "hi"}, path="/v1/responses/compact")
    assert (client.status, client.error["param"]) == (400, "model")


def test_the_usage_of_an_attempt_that_is_retried_is_counted():
    failed = event("failed", response={"error": {"code": "server_error"}, "usage": USAGE})
    _, outputs, _ = run(read(failed), answered())
    assert [each for each in outputs if isinstance(each, Usage)] == [Usage(12, 356)] * 2
