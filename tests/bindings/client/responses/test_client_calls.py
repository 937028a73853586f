"""Each call's options, the routes of stored responses, and stopping a call."""

import contextvars
import gc
import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from jac_bindings.images import input_file
from jac_proto.errors import JacError, LocalProtocolError
from jac_proto.limits import Limits
from jac_proto.responses import (
    ResponseCut,
    ResponseFailed,
    ResponseTimedOut,
    RetryPolicy,
    TextDelta,
)
from jac_proto.tools import ToolContext
from tests.bindings.scripted import Scripted, then_close
from tests.responses.support import (
    SSE_HEAD,
    answer,
    call,
    chunk,
    completed,
    delta,
    event,
    joined,
    plain,
    said,
    streamed,
)

QUICK = RetryPolicy(first_wait=0.001)
HI = plain(200, {"output": [said("hi")]})


async def test_a_calls_options_go_where_they_belong_and_never_into_the_body(rt):
    with Scripted(streamed(completed(call("absent", ""))), HI) as server:
        url = f"{server.url}/openai/responses?api-version=1"
        async with rt.Responses(url, headers={"api-key": "azure", "X-A": "client"}) as client:
            options = {
                "timeout": 60,
                "extra_headers": {"x-a": "call"},
                "extra_body": {"top_k": None},
            }
            await client.run(input="q", top_k=1, **options).result()
            await client.create(input="q")
    assert server.requests[0] == {"input": "q", "stream": True, "top_k": None}
    assert set(server.lines) == {"POST /openai/responses?api-version=1"}
    assert [(h["api-key"], h["x-a"]) for h in server.headers] == [
        ("azure", "call"),
        ("azure", "call"),
        ("azure", "client"),
    ]


@pytest.mark.parametrize(
    "wrong",
    [
        {"timeout": 0},
        {"timeout": "1"},
        {"extra_headers": {"a": "b"}},
        {"extra_body": [1]},
        {"extra_body": {"stream": True}},
        {"extra_query": {}},
        {"headers": {}},
        {"api_key": "k"},
        {"tools": {"type": "web_search"}},
    ],
    ids=str,
)
async def test_an_option_that_cannot_be_honoured_is_refused_before_connecting(rt, wrong):
    async with rt.Responses("http://host.test") as client:
        with pytest.raises(LocalProtocolError):
            client.stream(input="q", **wrong)
        with pytest.raises(LocalProtocolError):
            client.resume("r", **wrong)


async def test_a_key_function_is_asked_at_each_try_in_the_callers_context(rt):
    user, tries = contextvars.ContextVar("user"), iter(range(9))
    with Scripted(plain(503, b""), HI) as server:
        key = lambda: f"{user.get()}-{next(tries)}"  # noqa: E731
        async with rt.Responses(server.url, api_key=key, retry=QUICK) as client:
            for name in ("ann", "bob"):
                user.set(name)
                await client.create(input="q")
    assert [h["authorization"][7:] for h in server.headers] == ["ann-0", "ann-1", "bob-2"]


async def test_an_async_key_function_is_awaited_or_refused(rt):
    async def key():
        return "fresh"

    with Scripted(HI) as server:
        for function in (key, lambda: key()):
            try:
                async with rt.Responses(server.url, api_key=function) as client:
                    await client.create(input="q")
            except LocalProtocolError as error:
                assert rt.blocking and "async" in str(error)
    assert [h["authorization"] for h in server.headers] == ["Bearer fresh"] * (
        0 if rt.blocking else 2
    )


@pytest.mark.parametrize("key", [None, "", b"key", "two\nlines"])
async def test_a_key_function_that_gives_no_key_sends_nothing(rt, key):
    with pytest.raises(LocalProtocolError, match="allow_cleartext"):
        rt.Responses("http://host.test", api_key=lambda: "key")
    with Scripted(HI) as server:
        async with rt.Responses(server.url, api_key=lambda: key) as client:
            with pytest.raises(LocalProtocolError, match="key"):
                await client.create(input="q")
    assert server.accepted == 0


@pytest.mark.parametrize("stage", ["key", "tls", "reply", "text", "retry", "tool"])
async def test_the_timeout_is_for_the_whole_call_wherever_it_waits(rt, tls, stage):
    released = threading.Event()

    def slow() -> str:
        return str(released.wait(30))

    step = {
        "text": SSE_HEAD + chunk(delta("so far")),
        "retry": plain(429, b"", "Retry-After: 119"),
        "tool": streamed(completed(call("slow", ""))),
    }.get(stage, b"")
    with Scripted(step) as server:
        url, key = server.url, slow if stage == "key" else None
        if stage == "tls":
            url, server.talk = url.replace("http", "https"), lambda sock: released.wait(30)
        limits = Limits(connect_timeout=100)
        async with rt.Responses(url, api_key=key, ssl=tls[1], limits=limits) as client:
            with pytest.raises(ResponseTimedOut, match=r"0\.3 s") as caught:
                await client.run(input="q", tools=[slow], timeout=0.3).result()
            released.set()
    assert isinstance(caught.value, JacError) and len(server.requests) <= 1
    assert caught.value.partial.text == ("so far" if stage == "text" else "")


@pytest.mark.parametrize("target", ["client", "stream"])
async def test_closing_cancels_the_running_tool_and_starts_no_other(rt, target):
    contexts = []

    def work(context: ToolContext) -> None:
        contexts.append(context)
        deadline = time.monotonic() + 2
        while not context.cancelled and time.monotonic() < deadline:
            time.sleep(0.005)

    with Scripted(streamed(completed(call("work", "", "a"), call("work", "", "b")))) as server:
        client = rt.Responses(server.url)
        run = client.run(input="q", tools=[work])

        async def ask():
            with pytest.raises(LocalProtocolError, match=f"the {target} is closed"):
                await run.result()

        async def close():
            await rt.until(lambda: contexts)
            await (client if target == "client" else run).close()

        await rt.gather(ask, close)
        await client.close()
    assert [context.cancelled for context in contexts] == [True]
    assert [item["call_id"] for item in run.history[1:]] == ["a", "b", "a", "b"]


async def test_run_does_without_sealed_reasoning_where_it_is_refused(rt):
    with Scripted(plain(400, {"error": {"param": "include"}}), HI) as server:
        async with rt.Responses(server.url) as client:
            assert (await client.run(input="q", store=False).result()).text == "hi"
    assert ["include" in request for request in server.requests] == [True, False]


async def test_silence_never_sends_a_request_twice(rt):
    with Scripted(b"") as server:
        limits = Limits(silence_timeout=0.1)
        async with rt.Responses(server.url, retry=QUICK, limits=limits) as client:
            with pytest.raises(ResponseCut, match="silent"):
                await client.stream(input="q").result()
        await rt.until(lambda: server.requests)
    assert len(server.requests) == 1


async def test_an_unstreamed_request_outlasts_the_silence_timeout(rt):
    with Scripted(lambda sock, _: time.sleep(0.2) or sock.sendall(HI)) as server:
        async with rt.Responses(server.url, limits=Limits(silence_timeout=0.05)) as client:
            assert (await client.create(input="q")).text == "hi"
    assert len(server.requests) == 1


async def test_a_client_that_is_dropped_unclosed_warns_and_closes_its_connections(rt):
    with Scripted(HI) as server:
        client = rt.Responses(server.url)
        await client.create(input="q")
        with pytest.warns(ResourceWarning, match="not closed"):
            del client
            gc.collect()
        await rt.until(lambda: not server.open)
        await rt.sleep(0.02)


async def test_stored_responses_are_read_compacted_cancelled_and_deleted(rt):
    packed = [
        {"type": "message", "role": "user", "content": [{"text": "q"}]},
        {"type": "compaction"},
    ]
    steps = [
        HI,
        plain(200, {"data": [{"id": "a"}], "has_more": True}),
        plain(200, {"data": [{"id": "b"}], "has_more": False}),
        plain(200, {"object": "response.compaction", "output": packed}),
        plain(200, {"status": "cancelled"}),
        plain(204, b""),
    ]
    with Scripted(*steps) as server:
        # These routes are HTTP's in either mode.
        async with rt.Responses(server.url.replace("http", "ws"), websocket=True) as client:
            assert (await client.retrieve("r")).text == "hi"
            assert await client.input_items("r") == [{"id": "a"}, {"id": "b"}]
            compacted = await client.compact(model="m", input="q", extra_body={"a": 1})
            assert (compacted.output, compacted.text) == (packed, "")
            assert (await client.cancel("r", extra_body={"b": 2})).status == "cancelled"
            await client.delete("r")
            with pytest.raises(LocalProtocolError, match="extra_body"):
                await client.delete("r", extra_body={"b": 2})
    assert server.lines[2].endswith("&after=a") and server.accepted == 1
    assert server.requests[3:] == [{"model": "m", "input": "q", "a": 1}, {"b": 2}, None]


async def test_a_background_response_can_be_awaited(rt):
    states = [plain(200, {"id": "r", "status": s}) for s in ("queued", "in_progress", "cancelled")]
    with Scripted(*states[:2], plain(503, b""), HI, states[2], states[1]) as server:
        async with rt.Responses(server.url, retry=QUICK) as client:
            queued = await client.create(input="q", background=True)
            assert (await client.wait(queued.id)).text == "hi"
            with pytest.raises(ResponseFailed, match="cancelled"):
                await client.wait("r")
            with pytest.raises(ResponseTimedOut):
                await client.wait("r", timeout=0.05)
    assert set(server.lines[1:]) == {"GET /v1/responses/r"}


async def test_a_cut_background_stream_goes_on_where_it_stopped(rt):
    start = event("created", response={"id": "r"}) + delta("a", sequence_number=1)
    rest = streamed(delta("b", sequence_number=2), completed())
    with Scripted(then_close(SSE_HEAD + chunk(start)), rest) as server:
        async with rt.Responses(server.url, retry=QUICK) as client:
            events = [e async for e in client.stream(input="q", background=True)]
            assert joined([e async for e in client.resume("r", 1)], TextDelta) == "b"
    assert joined(events, TextDelta) == events[-1].response.text == "ab"
    assert server.lines[1:] == ["GET /v1/responses/r?stream=true&starting_after=1"] * 2


async def test_a_local_file_goes_as_input_file(rt, tmp_path):
    (path := tmp_path / "化石.pdf").write_bytes(b"%PDF-1")
    with Scripted(answer("read")) as server:
        async with rt.Responses(server.url) as client:
            await client.create(input=[input_file(path)])
    [part] = server.requests[0]["input"][0]["content"]
    assert (part["filename"], part["file_data"]) == (
        "化石.pdf",
        "data:application/pdf;base64,JVBERi0x",
    )


SUSPENDED = """
import sys
from jac_proto.limits import Limits
from tests.bindings.runtimes import RUNTIMES

async def main():
    async with rt.Responses(sys.argv[2], limits=Limits(silence_timeout=0.5)) as client:
        print((await client.stream(input="q").result()).text)

rt = RUNTIMES[sys.argv[1]]()
rt.run(main)
"""


@pytest.mark.skipif(not hasattr(signal, "SIGSTOP"), reason="needs SIGSTOP")
@pytest.mark.parametrize("name", ["asyncio", "trio", "threads"])
def test_a_client_that_was_suspended_reads_its_answer_before_it_blames_the_server(name):
    def answer_while_it_sleeps(sock, request):
        time.sleep(0.05)  # By now it waits, with its timer set.
        os.kill(child.pid, signal.SIGSTOP)
        time.sleep(0.05)
        sock.sendall(answer("hi"))
        time.sleep(0.6)
        os.kill(child.pid, signal.SIGCONT)

    with Scripted(answer_while_it_sleeps) as server:
        command = [sys.executable, "-c", SUSPENDED, name, server.url]
        child = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        assert child.communicate(timeout=60)[0] == "hi\n"
    assert len(server.requests) == 1
