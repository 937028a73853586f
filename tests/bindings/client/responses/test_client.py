import base64
import socket
import time

import pytest

from jac_bindings.images import image_file
from jac_bindings.models import echo
from jac_proto.errors import ConnectionLost, HandshakeError, LocalProtocolError
from jac_proto.limits import Limits
from jac_proto.model import ToolSpec, Usage
from jac_proto.responses import (
    BadResponse,
    Finished,
    ResponseCut,
    ResponseFailed,
    RetryPolicy,
    StatusError,
    TextDelta,
    ToolRan,
)
from tests.bindings.scripted import Scripted, then_close
from tests.responses.support import (
    SSE_HEAD,
    USAGE,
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
BUSY = plain(503, {"error": {"message": "busy"}})
PNG = b"\x89PNG\r\n\x1a\n"


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@pytest.mark.parametrize("websocket", [False, True])
@pytest.mark.parametrize("secure", [False, True])
async def test_create_stream_and_run_work_against_our_server(rt, tls, secure, websocket):
    async with (
        rt.serve(echo, ssl=tls[0] if secure else None) as server,
        rt.Responses(server.url, api_key=server.key, ssl=tls[1], websocket=websocket) as client,
    ):
        assert (await client.create(input="你好 🦖")).text == "你好 🦖"
        events = [event async for event in client.stream(input="one two three")]
        assert [e.delta for e in events if isinstance(e, TextDelta)] == ["one ", "two ", "three"]
        assert events[-1].response.text == "one two three"
        run = client.run(input='/call add {"a": 2, "b": 3}', tools=[add])
        assert (await run.result()).text == "5"


async def test_the_request_carries_the_key_and_any_field(rt):
    with Scripted(plain(200, {"output": [said("hi")]})) as server:
        async with rt.Responses(server.url, api_key="sk-secret") as client:
            tools = [add, ToolSpec("other"), {"type": "web_search"}]
            await client.create(model="m", input="q", tools=tools, top_k=3)
            assert "secret" not in repr(getattr(client, "_value", client))
    [request] = server.requests
    assert [tool.get("name") for tool in request.pop("tools")] == ["add", "other", None]
    assert request == {"model": "m", "input": "q", "top_k": 3}
    assert server.headers[0]["authorization"] == "Bearer sk-secret"


async def test_an_event_is_given_as_soon_as_it_arrives(rt):
    with Scripted(SSE_HEAD + chunk(delta("first"))) as server:
        async with rt.Responses(server.url) as client:
            async for first in client.stream(input="q"):
                assert first.delta == "first"
                break


async def test_misuse_is_refused_before_anything_is_sent(rt):
    with pytest.raises(LocalProtocolError, match="allow_cleartext"):
        rt.Responses("http://host.test", api_key="key")
    with Scripted(answer("hi")) as server:
        async with rt.Responses(server.url) as client:
            with pytest.raises(LocalProtocolError, match="stream"):
                await client.create(input="q", stream=True)
            with pytest.raises(LocalProtocolError, match="cannot be sent"):
                client.stream(input="q", temperature=float("nan"))
        with pytest.raises(LocalProtocolError, match="closed"):
            await client.create(input="q")
    assert server.accepted == 0


@pytest.mark.parametrize(
    ("step", "kind"),
    [
        (then_close(SSE_HEAD + chunk(delta("so far"))), ResponseCut),
        (streamed(delta("so far"), event("error", message="no")), ResponseFailed),
        (SSE_HEAD + chunk(delta("so far")), ResponseCut),
    ],
    ids=["cut", "failed", "silent"],
)
async def test_a_failure_comes_after_the_output_which_is_never_repeated(rt, step, kind):
    with Scripted(step) as server:
        async with rt.Responses(server.url, limits=Limits(silence_timeout=0.25)) as client:
            stream, events = client.stream(input="q"), []
            with pytest.raises(kind) as caught:
                async for each in stream:
                    events.append(each)
            with pytest.raises(kind):
                await stream.result()
    assert joined(events, TextDelta) == caught.value.partial.text == "so far"
    assert len(server.requests) == 1


async def test_a_lost_connection_and_a_busy_server_are_retried(rt):
    with Scripted(then_close(SSE_HEAD), BUSY, answer("hi")) as server:
        async with rt.Responses(server.url, retry=QUICK) as client:
            assert joined([e async for e in client.stream(input="q")], TextDelta) == "hi"
    assert server.requests == [{"input": "q", "stream": True}] * 3


async def test_create_retries_a_cut_stream_since_it_has_shown_nothing(rt):
    with Scripted(then_close(SSE_HEAD + chunk(delta("lost"))), answer("hi")) as server:
        async with rt.Responses(server.url, retry=QUICK) as client:
            assert (await client.create(input="q")).text == "hi"


@pytest.mark.parametrize(
    ("reply", "status", "tries"),
    [
        (BUSY, 503, 3),
        (plain(401, b""), 401, 1),
        (plain(429, b"", "Retry-After: 3600"), 429, 1),
        (plain(307, b"", "Location: /elsewhere"), 307, 1),
    ],
    ids=["busy", "wrong key", "long wait", "redirect"],
)
async def test_the_last_status_is_raised_when_retrying_is_of_no_use(rt, reply, status, tries):
    with Scripted(reply) as server:
        async with rt.Responses(server.url, retry=QUICK) as client:
            with pytest.raises(StatusError) as caught:
                await client.create(input="q")
    assert (caught.value.status, len(server.requests), server.accepted) == (status, tries, 1)


async def test_retry_after_replaces_our_own_wait(rt):
    # Our own wait would outlast the test.
    retry = RetryPolicy(first_wait=3600, longest_wait=3600)
    with Scripted(plain(429, b"", "Retry-After: 0.01"), answer("hi")) as server:
        async with rt.Responses(server.url, retry=retry) as client:
            assert (await client.create(input="q")).text == "hi"


async def test_a_server_that_is_not_there_is_named(rt):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # The port is ours, but takes no connection.
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        async with rt.Responses(f"http://{address}", retry=QUICK) as client:
            with pytest.raises(ConnectionLost, match=address):
                await client.create(input="q")


async def test_a_certificate_that_is_not_trusted_is_refused_at_once(rt, tls):
    with Scripted(answer("hi"), tls=tls[0]) as server:
        async with rt.Responses(server.url, api_key="key") as client:
            with pytest.raises(HandshakeError, match="certificate"):
                await client.create(input="q")
    assert (server.accepted, server.requests) == (1, [])


async def test_a_handshake_that_never_ends_hits_the_connect_deadline(rt, tls):
    with Scripted(b"") as server:
        server.talk = lambda sock: all(iter(lambda: sock.recv(9999), b""))
        options = {"limits": Limits(connect_timeout=0.1), "retry": RetryPolicy(retries=0)}
        async with rt.Responses(
            f"https://127.0.0.1:{server.port}", ssl=tls[1], **options
        ) as client:
            with pytest.raises(ConnectionLost, match=r"TLS: .*connect_timeout"):
                await client.create(input="q")


async def test_a_slow_reader_holds_the_server_back_and_loses_nothing(rt):
    sent, limits = [], Limits(event_queue_size=10_000, silence_timeout=0.4)

    def flood(sock, request):
        sock.sendall(SSE_HEAD)
        for _ in range(300):
            sent.append(sock.sendall(chunk(delta("x" * 100_000))))
        sock.sendall(chunk(completed()))

    with Scripted(flood) as server:
        async with rt.Responses(server.url, limits=limits) as client:
            events = []
            async for each in client.stream(input="q"):
                if not events:
                    await rt.sleep(0.5)
                    assert len(sent) < 300
                events.append(each)
    assert len(joined(events, TextDelta)) == len(events[-1].response.text) == 30_000_000


async def test_run_answers_each_call_and_keeps_the_history(rt):
    def fail() -> None:
        raise ValueError("no luck")

    calls = [
        call("add", '{"a": 1, "b": 2}', "c1"),
        call("add", '{"a": "one"}', "c2"),
        call("fail", "", "c3"),
        call("absent", "", "c4"),
    ]
    with Scripted(streamed(completed(*calls, usage=USAGE)), BUSY, answer("three")) as server:
        async with rt.Responses(server.url, retry=QUICK) as client:
            run = client.run(input="q", tools=[add, fail])
            events = [event async for event in run]
    assert [type(e) for e in events] == [Finished, *[ToolRan] * 4, TextDelta, Finished]
    outputs = [item["output"] for item in server.requests[-1]["input"][5:]]
    assert outputs[0] == "3" and all(output.startswith("Error: ") for output in outputs[1:])
    assert "ValueError" in outputs[2] and "absent" in outputs[3]
    assert run.history == [*server.requests[-1]["input"], said("three")]
    assert run.usage == Usage(24, 712)


async def test_run_stops_at_the_round_limit(rt):
    with Scripted(streamed(completed(call("add", '{"a": 1, "b": 2}')))) as server:
        async with rt.Responses(server.url, limits=Limits(max_tool_rounds=2)) as client:
            with pytest.raises(BadResponse, match="max_tool_rounds"):
                await client.run(input="q", tools=[add]).result()
    assert len(server.requests) == 3


async def test_no_tool_runs_for_stream_for_a_cut_reply_or_after_the_caller_has_left(rt):
    ran = []

    def mark() -> None:
        ran.append(time.monotonic())

    asks = streamed(completed(call("mark", "{}")))
    cut = streamed(event("incomplete", response={"output": [call("mark", "{}")]}))
    with Scripted(asks, cut, asks) as server:
        async with rt.Responses(server.url) as client:
            assert (await client.stream(input="q", tools=[mark]).result()).calls[0].name == "mark"
            assert (await client.run(input="q", tools=[mark]).result()).status == "incomplete"
            async for _ in client.run(input="q", tools=[mark]):
                break
    assert not ran and len(server.requests) == 3


async def test_an_async_tool_needs_an_async_runtime(rt):
    async def later() -> str:
        await rt.sleep(0)
        return "now"

    async with rt.serve(echo) as server, rt.Responses(server.url, api_key=server.key) as client:
        if rt.blocking:
            with pytest.raises(LocalProtocolError, match="later"):
                client.run(input="", tools=[later])
        else:
            assert (await client.run(input="/call later", tools=[later]).result()).text == "now"


async def test_a_large_local_image_goes_whole(rt, tls, tmp_path):
    (path := tmp_path / "化石.bin").write_bytes(data := PNG + bytes(range(256)) * 12_000)
    with Scripted(answer("a fossil"), tls=tls[0]) as server:
        async with rt.Responses(server.url, ssl=tls[1]) as client:
            await client.create(input=["what?", image_file(path)])
    url = server.requests[0]["input"][0]["content"][1]["image_url"]
    assert base64.b64decode(url.removeprefix("data:image/png;base64,")) == data


def test_a_file_that_is_no_image_or_too_large_is_refused_by_name(tmp_path):
    (path := tmp_path / "notes.png").write_text("text")
    with pytest.raises(LocalProtocolError, match=r"notes\.png: not a PNG"):
        image_file(path)
    path.write_bytes(PNG)
    assert image_file(path, "low", Limits(max_body_size=8)).detail == "low"
    with pytest.raises(LocalProtocolError, match="max_body_size"):
        image_file(path, limits=Limits(max_body_size=7))


async def test_an_output_that_json_cannot_carry_is_an_error_for_the_model(rt):
    def measure() -> float:
        return float("nan")

    async with rt.serve(echo) as server, rt.Responses(server.url, api_key=server.key) as client:
        said = (await client.run(input="/call measure", tools=[measure]).result()).text
    assert said.startswith("Error: the output cannot be sent: JSON cannot carry")
