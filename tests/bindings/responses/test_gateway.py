import base64
import contextlib

import pytest

from jac_bindings.models import Upstream, echo
from jac_proto.model import Module, Usage
from jac_proto.responses import ResponseFailed, RetryPolicy
from jac_proto.session.result import TurnError
from tests.bindings.scripted import Scripted, then_close
from tests.bindings.support import talk
from tests.responses.support import SSE_HEAD, answer, chunk, delta, event, plain, streamed

UPSTREAM_KEY = "sk-upstream-secret"
PNG = b"\x89PNG\r\n\x1a\n\0"


def upstream(server, **options):
    return Upstream(server.url, "m", UPSTREAM_KEY, retry=RetryPolicy(first_wait=0.001), **options)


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
    assert [(item["role"], item["content"]) for item in request["input"]] == [
        *(("user", "1?"), ("assistant", "one"), ("user", "2?"))
    ]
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
