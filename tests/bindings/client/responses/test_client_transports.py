"""Rules of the client that hold alike over server-sent events and over a WebSocket."""

import contextlib
import json

import pytest

from jac_bindings.models import Upstream
from jac_proto.errors import LocalProtocolError
from jac_proto.limits import Limits
from jac_proto.responses import BadResponse, ResponseError, ResponseFailed, StatusError, ToolRan
from jac_proto.session.client_turn import TurnError
from tests.bindings.client.responses.test_client_websocket import (
    ANSWER,
    CALLS,
    QUICK,
    Counter,
    scripted,
)
from tests.bindings.scripted import Scripted
from tests.bindings.support import talk
from tests.responses.support import call, ended, failure, piece, plain, said, started, streamed

BEGUN = [started("r0"), started("r0") | {"type": "response.in_progress"}]
OVERLOAD = failure(None, "server_is_overloaded")
FINAL = {"code": "server_error", "headers": {"x-should-retry": "false"}}


def over_sse(*steps):
    return Scripted(
        *(streamed(*(f"data: {json.dumps(e)}\n\n".encode() for e in step)) for step in steps)
    )


@pytest.fixture(params=["sse", "websocket"])
def connect(request, rt):
    websocket = request.param == "websocket"

    @contextlib.asynccontextmanager
    async def connect(*steps, **options):
        with (scripted if websocket else over_sse)(*steps) as server:
            async with rt.Responses(
                server.url, websocket=websocket, retry=QUICK, **options
            ) as client:
                yield client, server.requests

    return connect


def failed(code, *output):
    response = {"id": "r0", "error": {"code": code, "message": "no"}, "output": list(output)}
    return {"type": "response.failed", "response": response}


@pytest.mark.parametrize(
    "trouble",
    [
        [OVERLOAD],
        [*BEGUN, OVERLOAD, failed("server_is_overloaded")],
        [*BEGUN, failed("rate_limit_exceeded")],
        [*BEGUN, {"type": "keepalive"}, {"type": "error", "code": "server_error"}],
        [{"type": "rate_limits"}, failure(503, "busy")],
    ],
)
async def test_an_overload_before_any_output_is_retried(connect, trouble):
    async with connect(trouble, ANSWER, trouble, ANSWER, trouble) as (client, requests):
        assert (await client.create(input="q")).text == "done"
        seen = [event.type async for event in client.stream(input="q")]
        with pytest.raises(ResponseError):
            await client.run(input="q").result()
    harmless = [e["type"] for e in trouble if e["type"] not in ("error", "response.failed")]
    assert seen == harmless + [e["type"] for e in ANSWER]
    assert len(requests) == 2 + 2 + 3


@pytest.mark.parametrize(
    "trouble",
    [
        [failure(429, "insufficient_quota")],
        [*BEGUN, failed("insufficient_quota")],
        [{"type": "error", "status": 429, "error": {"type": "insufficient_quota", "code": "x"}}],
        [*BEGUN, failed("context_length_exceeded")],
        [*BEGUN, {"type": "error", "error": {"type": "server_error", "code": "model_error"}}],
        [*BEGUN, {"type": "response.failed", "response": {"error": FINAL}}],
        [*BEGUN, {"type": "error", "error": {"type": "server_error", "code": "silence_timeout"}}],
        [*BEGUN, piece("so far"), OVERLOAD],
        [*BEGUN, {"type": "response.output_item.added", "item": call("f", "")}, OVERLOAD],
        [*BEGUN, {"type": "response.audio.delta", "delta": "AAAA"}, OVERLOAD],
        [*BEGUN, failed("server_error", said("so far"))],
    ],
)
async def test_a_lasting_failure_or_one_after_output_is_not(connect, trouble):
    async with connect(trouble) as (client, requests):
        with pytest.raises(ResponseError):
            await client.create(input="q")
        with pytest.raises(ResponseError):
            await client.run(input="q").result()
    assert len(requests) == 2


async def test_nor_is_a_spent_quota_that_comes_as_a_status(rt):
    with Scripted(plain(429, {"error": {"code": "insufficient_quota"}})) as server:
        async with rt.Responses(server.url, retry=QUICK) as client:
            with pytest.raises(StatusError):
                await client.create(input="q")
    assert len(server.requests) == 1


async def test_nor_is_a_background_response_that_has_failed(rt):
    with over_sse([*BEGUN, failed("server_error")]) as server:
        async with rt.Responses(server.url, retry=QUICK) as client:
            with pytest.raises(ResponseFailed):
                await client.stream(input="q", background=True).result()
            with pytest.raises(ResponseFailed):
                await client.wait("r0")
    assert len(server.requests) == 2


async def test_the_gateway_retries_an_overload_for_a_jac_client(rt):
    with over_sse([*BEGUN, OVERLOAD], ANSWER, [*BEGUN, piece("so far"), OVERLOAD]) as behind:
        async with talk(rt, Upstream(behind.url, "m")) as session:
            assert (await session.ask("q").result()).text == "done"
            with pytest.raises(TurnError):
                await session.ask("q").result()
    assert len(behind.requests) == 3


@pytest.mark.parametrize("retry", [None, QUICK], ids=["the client's", "the gateway's"])
async def test_a_responses_client_gets_past_an_overload_behind_the_gateway(rt, retry):
    key = "a-key-of-some-length"
    with over_sse([*BEGUN, OVERLOAD], ANSWER) as behind:
        async with (
            rt.serve(Upstream(behind.url, "m", retry=retry), keys=key) as server,
            rt.Responses(server.url, api_key=key, retry=QUICK) as client,
        ):
            events = [event async for event in client.stream(input="q")]
    assert (events[-1].response.text, len(behind.requests)) == ("done", 2)
    assert [event.type for event in events].count("response.created") == (1 if retry else 2)


async def test_a_call_into_a_namespace_runs_no_local_function(connect):
    ran = []

    def delete() -> None:
        ran.append("delete")

    def crm__delete() -> None:
        ran.append("crm__delete")

    item = call("delete", "{}", namespace="crm")
    custom = {"type": "custom_tool_call", "call_id": "c", "name": "delete", "input": "{}"}
    for tools in ([delete], [delete, crm__delete]):
        async with connect([ended("r1", item)], [ended("r2", custom)]) as (client, _):
            run = client.run(input="q", tools=tools)
            [answered] = [event async for event in run if isinstance(event, ToolRan)]
        assert ran == [] and answered.call.namespace == "crm"
        assert run.history[1] == item
        assert run.history[2]["output"].startswith("Error: there is no tool named")


async def test_tools_run_though_reasoning_took_the_usage_past_the_limit(connect):
    usage = {"output_tokens": 267, "output_tokens_details": {"reasoning_tokens": 252}}
    calls = CALLS[-1] | {"response": CALLS[-1]["response"] | {"usage": usage}}
    async with connect([calls], ANSWER) as (client, _):
        tool = Counter()
        response = await client.run(input="q", tools=[tool.count], max_output_tokens=100).result()
    assert (response.text, tool.runs) == ("done", 1)


@pytest.mark.parametrize(("rounds", "runs"), [(12, 12), (1, 1), (None, 3)])
async def test_max_tool_rounds_is_an_option_of_run_and_is_not_sent(connect, rounds, runs):
    async with connect(CALLS, limits=Limits(max_tool_rounds=3)) as (client, requests):
        tool = Counter()
        with pytest.raises(BadResponse, match="max_tool_rounds"):
            await client.run(input="q", tools=[tool.count], max_tool_rounds=rounds).result()
    assert tool.runs == runs
    assert not any("max_tool_rounds" in request for request in requests)


async def test_max_tool_rounds_is_refused_elsewhere_and_unless_it_is_a_count(connect):
    async with connect(ANSWER) as (client, requests):
        for ask in (
            lambda **given: client.create(input="q", **given),
            lambda **given: client.stream(input="q", **given).result(),
            lambda **given: client.parse(int, input="q", **given),
            lambda **given: client.compact(input="q", **given),
            lambda **given: client.retrieve("r", **given),
        ):
            with pytest.raises(LocalProtocolError, match="only run"):
                await ask(max_tool_rounds=50)
        for bad in (0, -1, 2.5, "8", True):
            with pytest.raises(LocalProtocolError, match="positive integer"):
                await client.run(input="q", max_tool_rounds=bad).result()
    assert requests == []
