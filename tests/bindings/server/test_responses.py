"""The Responses side of `serve` and the ASGI app, seen by curl, openai and a bare socket."""

import json
import subprocess
import threading
import time

import openai
import pytest

from jac_proto.limits import Limits
from tests.bindings.http_support import (
    KEYS,
    dial,
    every_server,
    need,
    own_server,
    post,
    read_until,
    request_bytes,
)
from tests.responses.server.support import read_events, validate

FOSSIL_TOOL = {
    "type": "function",
    "name": "search_fossil",
    "description": "检索化石数据库",
    "parameters": {
        "type": "object",
        "properties": {"era": {"type": "string"}, "query": {"type": "string"}},
        "required": ["query"],
    },
}
ASK_FOSSILS = {"role": "user", "content": "查一下三叠纪的化石"}
PICTURE = {
    "role": "user",
    "content": [
        {"type": "input_text", "text": "这张图里是什么?"},
        {"type": "input_image", "image_url": "https://example.com/fossil.png"},
    ],
}
ROUND = [
    {
        "type": "function_call",
        "call_id": "call_1",
        "name": "search_fossil",
        "arguments": '{"era":"三叠纪","query":"恐龙"}',
    },
    {"type": "function_call_output", "call_id": "call_1", "output": '{"count":3,"items":[…]}'},
]


def sdk(port, key="key-ann", **options):
    url = f"http://127.0.0.1:{port}/v1"
    http = openai.DefaultHttpxClient(verify=False)  # Loading certificates is slow.
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=http, **options)


@every_server
def test_each_request_in_the_guide_works_with_curl(visit, shared_data):
    program = need("curl")

    def client(port):
        def curl(*flags, **fields):
            body = json.dumps({"model": "jurassic-1.1-tyranno", **fields}, ensure_ascii=False)
            command = [program, *flags, f"http://127.0.0.1:{port}/v1/responses"]
            command += ["-H", "Authorization: Bearer key-ann"]
            command += ["-H", "Content-Type: application/json", "-d", body]
            return subprocess.run(command, capture_output=True, check=True).stdout

        def output(**fields):
            response = json.loads(curl(**fields))
            validate(shared_data, response)
            assert (response["status"], response["usage"]["total_tokens"]) == ("completed", 7)
            return response["output"][0]

        def text(**fields):
            return output(**fields)["content"][0]["text"]

        assert text(input="用中文介绍侏罗纪AI通信标准") == "用中文介绍侏罗纪AI通信标准"
        assert text(input=[PICTURE]) == "这张图里是什么?<https://example.com/fossil.png>"
        inline = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
        mixed = {"role": "user", "content": [inline, *PICTURE["content"]]}
        assert text(input=[mixed]).startswith("<data:image/png;base64,AAAA>这张图里是什么?<https")
        assert output(input=[ASK_FOSSILS], tools=[FOSSIL_TOOL])["name"] == "search_fossil"
        assert text(input=[ASK_FOSSILS, *ROUND]) == '{"count":3,"items":[…]}'
        stream = curl("-N", input="你好", stream=True)
        assert stream.endswith(b"data: [DONE]\n\n")
        events = read_events(stream)
        assert [event["delta"] for event in events if "delta" in event] == ["你好"]
        for event in events:
            validate(shared_data, event)

    visit(client)


@every_server
def test_openai_creates_streams_and_continues(visit):
    def client(port):
        with sdk(port) as ann, sdk(port, "key-bob") as bob:
            assert [model.id for model in ann.models.list()] == ["describe"]
            image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
            first = ann.responses.create(model="m", input=[{"role": "user", "content": [image]}])
            assert (first.output_text, first.model) == ("<data:image/png;base64,AAAA>", "m")
            options = {"previous_response_id": first.id, "reasoning": {"summary": "auto"}}
            with ann.responses.stream(model="m", input="!", **options) as stream:
                deltas = [e.delta for e in stream if e.type == "response.output_text.delta"]
                second = stream.get_final_response()
            assert deltas == [first.output_text, first.output_text, "!"]
            assert second.output_text == "".join(deltas)
            assert second.output[0].summary[0].text == "hm"
            assert second.usage.output_tokens_details.reasoning_tokens == 1
            with pytest.raises(openai.BadRequestError) as caught:
                bob.responses.create(model="m", input="?", previous_response_id=first.id)
            assert caught.value.code == "previous_response_not_found"

    visit(client)


@every_server
def test_openai_makes_a_tool_round_trip(visit):
    def client(port):
        with sdk(port) as ann:
            options = {"model": "m", "tools": [FOSSIL_TOOL], "reasoning": {"effort": "low"}}
            with ann.responses.stream(input=[ASK_FOSSILS], **options) as stream:
                first = stream.get_final_response()
            call = first.output[-1]
            assert json.loads(call.arguments) == {"query": "恐龙"}
            result = {"type": "function_call_output", "call_id": call.call_id, "output": "3"}
            resent = ann.responses.create(input=[ASK_FOSSILS, *first.output, result], **options)
            stored = ann.responses.create(input=[result], previous_response_id=first.id, **options)
            assert resent.output_text == stored.output_text == "3"

    visit(client)


@every_server
def test_openai_raises_each_kind_of_error(visit):
    def client(port):
        with sdk(port, "wrong") as stranger, pytest.raises(openai.AuthenticationError):
            stranger.responses.create(model="m", input="hi")
        with sdk(port) as ann:
            with pytest.raises(openai.BadRequestError) as caught:
                ann.responses.create(model="m", input="hi", tool_choice={"type": "web_search"})
            assert caught.value.param == "tool_choice.type"
            with pytest.raises(openai.APIError, match="out of fossils"):
                list(ann.responses.create(model="m", input="fail", stream=True))
            with pytest.raises(openai.InternalServerError, match="the model failed") as caught:
                ann.responses.create(model="m", input="crash")
            assert "secret" not in caught.value.response.text
            # This comes last, since hypercorn drops a connection that is answered before its body.
            with pytest.raises(openai.NotFoundError, match="/v1/responses"):
                ann.chat.completions.create(model="m", messages=[])

    visit(client)


@every_server
def test_a_delta_arrives_while_the_model_waits_and_then_heartbeats_do(visit):
    seen = threading.Event()

    def model(request):
        yield "first"
        assert seen.wait(20)

    def client(port):
        with dial(port, request_bytes(input="hi", stream=True)) as sock:
            read_until(sock, b'"delta":"first"')
            read_until(sock, b"event: response.in_progress\n")
            seen.set()
            assert b"response.completed" in read_until(sock, b"[DONE]")

    visit(client, model, limits=Limits(ping_interval=0.05))


@every_server
@pytest.mark.parametrize("transport", ["stream", "websocket"])
def test_a_strict_openai_client_takes_heartbeats_in_the_middle_of_a_text(visit, transport):
    seen = threading.Event()

    def model(request):
        yield "first"
        assert seen.wait(20)
        yield " and last"

    def over_a_stream(ann):
        with ann.responses.stream(model="m", input="hi") as stream:
            yield from stream
            assert stream.get_final_response().output_text == "first and last"

    def over_a_websocket(ann):
        with ann.responses.connect() as connection:
            connection.response.create(model="m", input="hi")
            for event in connection:
                yield type(event).model_validate(event.to_dict())
                if event.type == "response.completed":
                    return

    def client(port):
        deltas = []
        with sdk(port, _strict_response_validation=True) as ann:
            for event in (over_a_stream if transport == "stream" else over_a_websocket)(ann):
                if event.type == "response.output_text.delta":
                    deltas.append(event.delta)
                elif event.type == "response.in_progress" and deltas == ["first"]:
                    assert event.response.output_text == "first"
                    seen.set()
        assert (deltas, event.response.output_text) == (["first", " and last"], "first and last")

    visit(client, model, limits=Limits(ping_interval=0.05))


@every_server
def test_a_model_sees_the_clients_own_headers_over_both_transports(visit):
    def model(request):
        yield json.dumps([request.headers.get(name) for name in ("session-id", "authorization")])

    def client(port):
        shown = '["s1", null]'
        extra = {"extra_headers": {"Session-Id": "s1"}}
        with sdk(port) as ann, ann.responses.connect(**extra) as connection:
            assert ann.responses.create(model="m", input="hi", **extra).output_text == shown
            connection.response.create(model="m", input="hi")
            last = next(event for event in connection if event.type == "response.completed")
            assert last.response.output_text == shown

    visit(client, model)


@every_server
def test_a_limit_that_is_found_when_the_model_reads_its_request_refuses_that_request(visit):
    deep = ROUND[0] | {"arguments": "[" * 200 + "]" * 200}

    def client(port):
        for stream in (False, True):
            response = post(port, input=[deep], stream=stream)
            assert response.status_code == 400
            assert response.json()["error"]["code"] == "max_json_depth"

    visit(client)


@every_server
@pytest.mark.parametrize("stream", [False, True])
def test_the_model_stops_when_the_client_leaves(visit, stream):
    started, stopped = threading.Event(), threading.Event()

    def model(request):
        try:
            while True:
                yield "more"
                started.set()
                time.sleep(0.005)
        finally:
            stopped.set()

    def client(port):
        with dial(port, request_bytes(input="hi", stream=stream)):
            assert started.wait(20)
        assert stopped.wait(20)

    visit(client, model)


@every_server
def test_a_model_is_told_its_users_folder(visit, tmp_path):
    def model(request):
        yield str(request.folder)

    def client(port):
        text = post(port, input="hi").json()["output"][0]["content"][0]["text"]
        assert text.startswith(str(tmp_path))

    visit(client, model, files=tmp_path)


@every_server
def test_a_key_check_that_fails_is_logged_and_lets_nobody_in(visit, caplog):
    def keys(key):
        raise OSError("the database is down")

    def client(port):
        response = post(port, input="hi")
        assert (response.status_code, response.json()["error"]["code"]) == (500, "key_check_failed")
        assert "database" not in response.text

    visit(client, keys=keys)
    assert "the database is down" in caplog.text


@own_server
def test_pipelined_requests_are_answered_and_an_idle_connection_closes(visit):
    def client(port):
        requests = request_bytes(input="one", stream=True) + request_bytes(input="two")
        with dial(port, requests) as sock:
            data = b"".join(iter(lambda: sock.recv(65536), b""))
        assert data.count(b"HTTP/1.1 200 OK") == 2
        assert data.index(b'"one"') < data.index(b"[DONE]") < data.index(b'"two"')

    visit(client, limits=Limits(keepalive_timeout=0.1))


async def test_shutting_down_finishes_the_reply_in_hand(rt):
    started = threading.Event()

    def model(request):
        started.set()
        time.sleep(0.1)
        yield "finished"

    results = []
    async with rt.serve(model, port=0, keys=KEYS) as server:
        port = server.port
        thread = threading.Thread(target=lambda: results.append(post(port, input="hi")))
        thread.start()
        await rt.until(started.is_set)
    thread.join()
    assert "finished" in results[0].text
