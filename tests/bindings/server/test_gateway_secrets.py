"""An upstream quotes a client's text back. What the client is told shows nothing of the key."""

import json

import httpx
import pytest
from websockets.sync.client import connect as websocket

from jac_bindings.models import Upstream
from jac_bindings.threads import connect, serve
from jac_proto import TurnError
from jac_proto.responses import RetryPolicy
from tests.bindings.http_support import ANN, KEYS
from tests.bindings.scripted import Scripted
from tests.responses.support import delta, event, plain, streamed

KEY = "sk-7Hq2x9Lm4Zp1Vb8n3Rt6"
CODE = "missing_required_parameter"


def error(message, **fields):
    return {"message": message, "code": CODE, "param": "input[0].x", "type": "bad", **fields}


FAILURES = {
    "status": lambda text: plain(400, {"error": error(text)}),
    "text": lambda text: plain(500, text.encode()),
    "page": lambda text: plain(502, f"<p>{text}</p>".encode()),
    "event": lambda text: streamed(event("error", error=error(text))),
    "late": lambda text: streamed(delta("a"), event("failed", response={"error": error(text)})),
    "not an event": lambda text: streamed(f"data: {text}\n\n".encode()),
    "not a response": lambda text: plain(200, text.encode(), "Content-Type: text/plain"),
}


def replies(key, fail, text="hi", **options):
    """The errors that each kind of client gets, and the outcomes in the gateway's records."""

    def step(sock, request):
        asked = request["input"]
        sock.sendall(fail(asked if isinstance(asked, str) else asked[-1]["content"]))

    def failure(events):
        found = next(each for each in events if each["type"] in ("error", "response.failed"))
        return found.get("error") or found["response"]["error"]

    records, told = [], []
    with Scripted(step) as behind:
        model = Upstream(behind.url, "m", key, retry=RetryPolicy(retries=0), **options)
        with serve(model, keys=KEYS, on_record=records.append) as gateway:
            with httpx.Client(base_url=gateway.url, headers=ANN, verify=False) as http:
                for stream in (False, True):
                    reply = http.post("/v1/responses", json={"input": text, "stream": stream})
                    if reply.is_error:
                        told.append(reply.json()["error"])
                    else:
                        lines = [line for line in reply.iter_lines() if line.startswith("data: {")]
                        told.append(failure(json.loads(line[6:]) for line in lines))
            with websocket(gateway.ws_url + "/v1/responses", additional_headers=ANN) as ws:
                ws.send(json.dumps({"type": "response.create", "input": text}))
                told.append(failure(map(json.loads, ws)))
            with connect(gateway.ws_url, api_key=KEYS["ann"]) as session:
                with pytest.raises(TurnError) as caught:
                    session.ask(text).result()
                told.append({"message": caught.value.message, "code": caught.value.model_code})
    return told, sorted(record.outcome for record in records)


@pytest.mark.parametrize("fail", FAILURES.values(), ids=FAILURES)
def test_replies_are_the_same_whatever_the_key_is(fail):
    guesses = f"{KEY[:8]} {KEY[:-1]}_ {KEY[1:]} {KEY.lower()} no-key-required x EMPTY ollama 0"
    expected = replies(None, fail, guesses)
    assert all(guesses in each["message"] for each in expected[0])
    for key in (KEY, "sk-no-key-required", "x", "EMPTY", "ollama"):
        assert replies(key, fail, guesses, headers={"X-Retries": "0"}) == expected


def test_a_placeholder_key_does_not_garble_a_code():
    told, outcomes = replies("sk-no-key-required", FAILURES["status"])
    assert [each["code"] for each in told] == [CODE] * 4 and "[key]" not in outcomes


@pytest.mark.parametrize("fail", FAILURES.values(), ids=FAILURES)
def test_a_key_that_the_upstream_quotes_reaches_no_client_and_no_log(fail, caplog):
    told, _ = replies(KEY, lambda text: fail(f"{text} with {KEY}"))
    assert all("hi with [key]" in each["message"] for each in told)
    assert "with [key]" in caplog.text and KEY[:6] not in caplog.text


@pytest.mark.parametrize(
    "fields", [{"code": "invalid_api_key"}, {"type": "authentication_error"}, {"code": 403}]
)
@pytest.mark.parametrize(
    "wrap",
    [
        lambda said: plain(401, {"error": said}),
        lambda said: plain(400, {"error": said}),
        lambda said: plain(200, {"error": said}),
        lambda said: streamed(event("error", error=said)),
        lambda said: streamed(delta("a"), event("failed", response={"error": said})),
    ],
    ids=["401", "400", "200", "event", "late"],
)
def test_a_refusal_that_quotes_a_masked_key_is_replaced_however_it_comes(wrap, fields):
    told, _ = replies(KEY, lambda text: wrap(error(f"bad key {KEY[:7]}***{KEY[-4:]}", **fields)))
    assert all(each["message"].startswith("the upstream server refused") for each in told)
    assert KEY[:7] not in repr(told)


def test_a_header_that_is_part_of_a_code_does_not_garble_it():
    told, _ = replies(KEY, FAILURES["status"], headers={"X-Feature": "missing_required"})
    assert [each["code"] for each in told] == [CODE] * 4
