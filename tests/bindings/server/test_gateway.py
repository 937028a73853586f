import base64
import contextlib
import re
import select
import threading
import time

import openai
import pytest

from jac_bindings.models import Upstream, echo
from jac_bindings.threads import serve
from jac_proto.limits import Limits
from jac_proto.model import Image, Module, Usage
from jac_proto.responses import ResponseFailed, RetryPolicy, StatusError, TextDelta
from jac_proto.session.client_turn import TurnError
from tests.bindings import support
from tests.bindings.scripted import Scripted, then_close
from tests.bindings.support import talk
from tests.gateway.support import THOUGHT
from tests.responses.support import (
    LAST_CHUNK,
    SSE_HEAD,
    USAGE,
    answer,
    call,
    chunk,
    completed,
    delta,
    event,
    plain,
    read,
    said,
    streamed,
)

UPSTREAM_KEY = "sk-upstream-secret"
QUICKLY = RetryPolicy(first_wait=0.001)
PNG = b"\x89PNG\r\n\x1a\n\0"


def upstream(server, **options):
    return Upstream(server.url, "m", UPSTREAM_KEY, retry=QUICKLY, **options)


@contextlib.asynccontextmanager
async def gateway(rt, *steps, **options):
    with Scripted(*steps) as behind:
        async with talk(rt, upstream(behind), **options) as session:
            yield session, behind


def multiply(a: int, b: int) -> int:
    """Multiply two numbers."""
    return a * b


async def test_two_turns_carry_the_context_and_the_history_on_one_connection(rt):
    context = {
        "environment": {"os": "linux"},
        "modules": [Module("a.py", "x = 1")],
        "effort": "low",
    }
    async with gateway(rt, answer("one"), answer("two"), **context) as (session, behind):
        first = await session.ask("1?").result()
        assert (first.text, first.usage) == ("one", Usage(12, 356))
        assert (await session.ask("2?").result()).text == "two"
    request = behind.requests[1]
    asked, answered, again = (item["content"] for item in request["input"])
    assert (asked, answered[0]["text"], again) == ("1?", "one", "2?")
    assert (request["model"], request["reasoning"]["effort"]) == ("m", "low")
    assert "linux" in request["instructions"] and "x = 1" in request["instructions"]
    assert behind.headers[1]["authorization"] == f"Bearer {UPSTREAM_KEY}"
    assert behind.accepted == 1


async def test_a_recorded_call_runs_the_jac_clients_tool_and_thinking_is_shown(rt, shared_data):
    names = ("openai-tool-call.sse", "openai-reasoning-summary.sse", "openai-text.sse")
    steps = [streamed((shared_data / "streams" / name).read_bytes()) for name in names]
    async with gateway(rt, *steps, tools=[multiply], expose="always") as (session, behind):
        result = await session.ask("1231 * 2331?").result()
        await session.ask("again").result()
    assert result.text == "44" and result.thinking.startswith("**Calculating multiples")
    assert result.usage == Usage(58 + 51, 23 + 55, 48)
    assert behind.requests[0]["tools"][0]["description"] == "Multiply two numbers."
    _, called, output, reasoning, said, _ = behind.requests[2]["input"]
    assert called["call_id"] == output["call_id"] == "call_sVidsfFJ6zlzRpelrPkTPlpd"
    assert output["output"] == str(1231 * 2331)
    assert (reasoning["type"], said["content"][0]["text"]) == ("reasoning", "44")


async def test_uploads_reach_the_model_but_not_once_they_have_changed(rt, tmp_path):
    async with gateway(rt, answer("ok"), server={"files": tmp_path}) as (session, behind):
        files = [await session.send_file(PNG, "a.png"), await session.send_file(b"hi", "b.txt")]
        await session.ask("look", attachments=files).result()
        next(tmp_path.rglob("a.png")).unlink()
        next(tmp_path.rglob("b.txt")).write_text("no")
        await session.ask("again").result()
    before, after = (request["input"][0]["content"] for request in behind.requests)
    assert before[1]["image_url"] == f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
    assert before[2]["text"] == '<file name="b.txt">\nhi\n</file>'
    assert all("no longer" in part["text"] for part in after[1:])


async def test_cancelling_a_turn_closes_the_upstream_request(rt):
    async with gateway(rt, SSE_HEAD + chunk(delta("and on")), answer("next")) as (session, behind):
        turn = session.ask("go")
        async for _ in turn:
            turn.cancel()
        assert (await turn.result()).finish_reason == "cancelled"
        await rt.until(lambda: not behind.open)
        assert (await session.ask("more").result()).text == "next"


@pytest.mark.parametrize(
    ("step", "words", "partial"),
    [
        (plain(401, {"error": {"message": f"bad {UPSTREAM_KEY}"}}), "refused the gateway", ""),
        (plain(400, {"error": {"message": f"too long for {UPSTREAM_KEY}"}}), "too long", ""),
        (then_close(SSE_HEAD + chunk(delta("so far"))), "closed before", "so far"),
    ],
    ids=["key", "request", "cut"],
)
async def test_an_upstream_failure_ends_the_turn_and_not_the_session(
    rt, step, words, partial, caplog
):
    async with gateway(rt, step, plain(503, b""), answer("fine")) as (session, _):
        with pytest.raises(TurnError, match=words) as caught:
            await session.ask("q").result()
        assert caught.value.partial.text == partial
        assert (await session.ask("q").result()).text == "fine"
    assert "upstream request failed" in caplog.text
    assert UPSTREAM_KEY not in f"{caught.value} {caplog.text}"


@pytest.mark.parametrize(
    ("reason", "finish"), [("max_output_tokens", "length"), ("content_filter", "content_filter")]
)
async def test_a_reply_cut_short_says_why(rt, reason, finish):
    ending = event("incomplete", response={"incomplete_details": {"reason": reason}})
    async with gateway(rt, streamed(delta("so far"), ending)) as (session, _):
        result = await session.ask("q").result()
    assert (result.text, result.finish_reason) == ("so far", finish)


async def test_the_gateway_also_answers_the_responses_api(rt, tls):
    async with (
        rt.serve(echo, keys=UPSTREAM_KEY, ssl=tls[0]) as behind,
        rt.serve(upstream(behind, ssl=tls[1])) as front,
        rt.Responses(front.url, api_key=front.key) as client,
    ):
        run = client.run(input='/call multiply {"a": 6, "b": 7}', tools=[multiply])
        assert (await run.result()).text == "42"
        with pytest.raises(ResponseFailed, match="no file named"):
            await client.stream(input="/send absent").result()


@contextlib.asynccontextmanager
async def responses_gateway(rt, *steps, retry=None, **options):
    with Scripted(*steps) as behind:
        model = Upstream(behind.url, "m", UPSTREAM_KEY, retry=retry, **options)
        async with (
            rt.serve(model) as front,
            rt.Responses(front.url, api_key=front.key, retry=QUICKLY) as client,
        ):
            yield client, behind


TOO_LONG = {"message": "too long", "code": "context_length_exceeded", "param": "input"}


@pytest.mark.parametrize(
    "rejection",
    [
        *(plain(status, {"error": TOO_LONG}) for status in (400, 413, 422)),
        streamed(event("created", response={}), event("error", error=TOO_LONG)),
    ],
    ids=["400", "413", "422", "in the stream"],
)
async def test_a_message_that_the_upstream_rejects_is_withdrawn(rt, rejection):
    async with gateway(rt, answer("one"), rejection, answer("two")) as (session, behind):
        await session.ask("1?").result()
        with pytest.raises(TurnError, match="too long") as caught:
            await session.ask("huge").result()
        assert caught.value.model_code == "context_length_exceeded"
        assert (await session.ask("2?").result()).text == "two"
    said = [item["content"] for item in behind.requests[2]["input"] if item["role"] == "user"]
    assert said == ["1?", "2?"]


@pytest.mark.parametrize("status", [429, 503])
async def test_a_message_stays_when_the_upstream_is_at_fault(rt, status):
    async with gateway(rt, *[plain(status, b"later")] * 3, answer("ok")) as (session, behind):
        with pytest.raises(TurnError, match="later"):
            await session.ask("1?").result()
        await session.ask("2?").result()
    assert [item["content"] for item in behind.requests[3]["input"]] == ["1?", "2?"]


async def test_a_tools_output_that_the_upstream_rejects_becomes_a_note(rt):
    calling = streamed(completed(call("multiply", '{"a": 111, "b": 111}')))
    steps = calling, plain(400, {"error": TOO_LONG}), answer("ok")
    async with gateway(rt, *steps, tools=[multiply]) as (session, behind):
        with pytest.raises(TurnError):
            await session.ask("1?").result()
        await session.ask("2?").result()
    _, called, note, _ = behind.requests[2]["input"]
    assert called["call_id"] == note["call_id"]
    assert "ran" in note["output"] and "12321" not in note["output"]


async def test_broken_arguments_give_the_model_an_error_and_another_try(rt):
    broken = streamed(completed(call("multiply", '{"a":6,"b":7} done')))
    sound = streamed(completed(call("multiply", '{"a":6,"b":7}', "call_2")))
    async with gateway(rt, broken, sound, answer("42"), tools=[multiply]) as (session, behind):
        assert (await session.ask("q").result()).text == "42"
    _, first, error, _, output = behind.requests[2]["input"]
    assert (first["arguments"], error["call_id"], output["output"]) == ("{}", "call_1", "42")
    assert "not valid" in error["output"]


async def test_a_model_that_never_mends_its_arguments_runs_out_of_rounds(rt):
    async with gateway(rt, streamed(completed(call("multiply", "[")))) as (session, behind):
        with pytest.raises(TurnError, match="8 rounds"):
            await session.ask("q").result()
    assert len(behind.requests) == 9


async def test_a_tool_with_a_chinese_name_works_with_a_strict_upstream(rt):
    def 查询化石() -> str:
        return "三叶虫"

    def calling(sock, request):
        name = request["tools"][0]["name"]
        assert name.isascii()
        sock.sendall(streamed(completed(call(name, "{}"))))

    async with gateway(rt, calling, answer("ok"), tools=[查询化石]) as (session, behind):
        await session.ask("q").result()
    assert behind.requests[1]["input"][2]["output"] == "三叶虫"


@pytest.mark.parametrize(("expose", "summary"), [("never", None), ("always", "auto")])
async def test_a_summary_is_asked_for_only_if_it_will_be_shown(rt, expose, summary):
    async with gateway(rt, answer("ok"), effort="high", expose=expose) as (session, behind):
        await session.ask("q").result()
    assert behind.requests[0]["reasoning"].get("summary") == summary


async def test_a_reply_that_used_all_of_max_output_tokens_is_cut_short(rt):
    with Scripted(answer("so far")) as behind:
        async with talk(rt, upstream(behind, options={"max_output_tokens": 356})) as session:
            assert (await session.ask("q").result()).finish_reason == "length"


async def test_an_upstream_that_cannot_seal_its_reasoning_still_answers(rt):
    refusal = plain(400, {"error": {"message": "not supported", "param": "include"}})
    async with gateway(rt, refusal, answer("ok")) as (session, behind):
        assert [await support.answer(session, "q") for _ in range(2)] == ["ok", "ok"]
    assert ["include" in request for request in behind.requests] == [True, False, False]


@pytest.mark.parametrize("retry", [None, QUICKLY], ids=["by the client", "by the gateway"])
async def test_retries_never_multiply(rt, retry):
    busy = plain(429, {"error": {"message": "slow", "code": "rate"}}, "retry-after-ms: 1")
    async with responses_gateway(rt, busy, retry=retry) as (client, behind):
        with pytest.raises(StatusError) as caught:
            await client.stream(input="hi").result()
    assert (caught.value.status, caught.value.code, len(behind.requests)) == (429, "rate", 3)


async def test_a_status_that_has_no_name_passes(rt):
    async with responses_gateway(rt, plain(529, b"overloaded")) as (client, _):
        with pytest.raises(StatusError, match="529"):
            await client.create(input="hi")


async def test_a_stored_history_goes_upstream_whole_under_the_operators_headers(rt):
    first = streamed(completed(THOUGHT, said("one") | {"id": "msg_1"}, model="m-2027"))
    headers = {"api-key": "secret"}
    async with responses_gateway(rt, first, answer("two"), headers=headers) as (client, behind):
        one = await client.create(model="any", input="1?")
        await client.create(input="2?", previous_response_id=one.id)
    request = behind.requests[1]
    assert (one.data["model"], request["input"][1:3]) == ("m-2027", one.output)
    assert ("previous_response_id" in request, request["store"]) == (False, False)
    assert behind.headers[1]["api-key"] == "secret"


@pytest.mark.parametrize("allow", [(), ["image_url"]])
async def test_an_upstream_on_loopback_is_given_no_url_unless_allowed(rt, allow):
    async with responses_gateway(rt, answer("ok"), allow=allow) as (client, behind):
        with contextlib.nullcontext() if allow else pytest.raises(StatusError, match="image_url"):
            await client.create(input=[Image("https://a.example/a.png")])
    assert len(behind.requests) == len(allow)


async def test_an_allowed_header_goes_upstream_but_never_in_place_of_the_operators(rt):
    theirs = {"Session-Id": "s1", "X-Team": "client", "X-Other": "1"}
    with Scripted(answer("ok")) as behind:
        allow = ["session-id", "x-team", "authorization"]
        async with (
            rt.serve(upstream(behind, allow=allow, headers={"X-Team": "operator"})) as front,
            rt.Responses(front.url, api_key=front.key, headers=theirs) as client,
        ):
            await client.create(input="hi")
    [headers] = behind.headers
    assert (headers["session-id"], headers["x-team"]) == ("s1", "operator")
    assert (headers["authorization"], "x-other" in headers) == (f"Bearer {UPSTREAM_KEY}", False)


async def test_a_field_that_is_not_listed_is_refused_before_any_connection_is_made(rt):
    async with responses_gateway(rt, answer("ok")) as (client, behind):
        with pytest.raises(StatusError, match="allow='priority'") as caught:
            await client.create(input="hi", priority=-1)
    assert (caught.value.status, caught.value.code, behind.accepted) == (400, "not_allowed", 0)


async def test_compaction_is_the_upstreams_own_when_it_has_one(rt):
    output = [
        {"type": "message", "role": "user", "content": "1?", "id": "m", "status": "completed"}
    ]
    output.append({"type": "compaction", "id": "cmp_1", "encrypted_content": "theirs"})
    compacted = plain(200, {"object": "response.compaction", "output": output, "usage": USAGE})
    async with responses_gateway(rt, compacted, answer("ok")) as (client, behind):
        shorter = await client.compact(model="any", input="1?")
        await client.create(input=shorter.output)
    assert (shorter.output, shorter.usage) == (output, Usage(12, 356))
    assert behind.requests[0] == {"input": "1?", "model": "m"}
    assert behind.requests[1]["input"] == output


@pytest.mark.parametrize(
    "lack",
    [
        plain(404, b""),
        plain(400, {"error": {"message": "no such response: compact"}}),
        plain(200, {"error": "no such path"}, "Content-Type: application/json"),
    ],
    ids=["404", "400", "200 with an error"],
)
async def test_an_upstream_with_no_compaction_is_asked_for_a_summary(rt, lack):
    async with responses_gateway(rt, lack, answer("gist")) as (client, behind):
        shorter = await client.compact(model="any", input="1?")
        await client.create(input=shorter.output)
    assert "summary" in behind.requests[1]["input"][-1]["content"]
    assert behind.requests[2]["input"][-1]["content"].endswith("gist")


def test_the_openai_package_reads_every_recording_through_the_gateway(shared_data):
    paths = [p for p in sorted(shared_data.glob("*/*.sse")) if not re.search("error|incom", p.name)]
    with (
        Scripted(*(streamed(path.read_bytes()) for path in paths)) as behind,
        serve(upstream(behind), port=0) as front,
        openai.OpenAI(base_url=f"{front.url}/v1", api_key=front.key) as client,
    ):
        for path in paths:
            with client.responses.stream(model="m", input="hi") as stream:
                output = stream.get_final_response().output
            theirs = read(path.read_bytes())[-1]
            whole = theirs.error.partial if "refusal" in path.name else theirs.response
            assert [item.type for item in output] == [item["type"] for item in whole.output]


class Paced:
    """An upstream's step that sends a token each time the client has had the last."""

    def __init__(self, piece, count):
        self.pieces, self.taken = [piece] * count, threading.Semaphore(0)

    def __call__(self, sock, request):
        sock.sendall(SSE_HEAD)
        for piece in self.pieces:
            sock.sendall(chunk(delta(piece)))
            if not self.taken.acquire(timeout=20):
                return
        sock.sendall(chunk(completed()) + LAST_CHUNK)


async def test_tokens_that_come_one_at_a_time_reach_either_client_at_once(rt):
    paced = Paced("侏", 300)  # More than go between two pauses.
    async with gateway(rt, paced) as (session, _):
        async for _ in (turn := session.ask("q")):
            paced.taken.release()
        assert (await turn.result()).text == "侏" * 300
    paced = Paced("侏", 300)
    async with responses_gateway(rt, paced) as (client, _):
        async for each in (stream := client.stream(input="q")):
            if isinstance(each, TextDelta):
                paced.taken.release()
        assert (await stream.result()).text == "侏" * 300


async def test_a_limit_that_a_lone_token_passes_closes_the_upstream_request(rt):
    paced, limits = Paced("x" * 1000, 50), Limits(max_output_size=20_000)
    async with gateway(rt, paced, server={"limits": limits}) as (session, behind):
        with pytest.raises(TurnError, match="max_output_size"):
            async for _ in session.ask("q"):
                paced.taken.release()
        [sock] = behind.open
        await rt.until(lambda: select.select([sock], [], [], 0)[0])
        paced.taken.release(50)


async def test_a_failed_compaction_is_the_upstreams_error(rt):
    async with responses_gateway(rt, plain(400, {"error": TOO_LONG})) as (client, behind):
        with pytest.raises(StatusError, match="too long"):
            await client.compact(model="any", input="1?")
    assert behind.lines == ["POST /v1/responses/compact", "POST /v1/responses"]


async def test_uploads_on_their_way_upstream_count_against_their_users_memory(rt, tmp_path):
    server = {"files": tmp_path, "limits": Limits(max_user_memory=5_000_000)}
    async with gateway(rt, answer("ok"), server=server) as (session, behind):
        for name in "ab":  # The second turn sends both files.
            file = await session.send_file(name.encode() * 900_000, name)
            turn = session.ask("look", attachments=[file])
            with (
                pytest.raises(TurnError, match="max_user_memory")
                if name == "b"
                else contextlib.nullcontext()
            ):
                await turn.result()
    assert len(behind.requests) == 1


async def test_a_client_that_does_not_stream_outwaits_a_silent_upstream(rt):
    def slow(sock, request):
        time.sleep(0.15)
        sock.sendall(answer("ok"))

    async with responses_gateway(rt, slow, limits=Limits(silence_timeout=0.02)) as (client, _):
        assert (await client.create(input="hi")).text == "ok"


@pytest.mark.parametrize("websocket", [False, True])
async def test_retries_of_an_overload_in_a_stream_do_not_multiply_either(rt, websocket):
    overload = streamed(event("created", response={}), event("error", code="server_is_overloaded"))
    with Scripted(*[overload] * 9) as behind:
        async with (
            rt.serve(upstream(behind)) as front,
            rt.Responses(
                front.url, api_key=front.key, retry=QUICKLY, websocket=websocket
            ) as client,
        ):
            with pytest.raises(ResponseFailed):
                await client.stream(input="q").result()
    assert len(behind.requests) == 3
