"""`Responses(websocket=True)` against a scripted server of the `websockets` package."""

import contextlib
import json
import socket
import threading
import time

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from jac_bindings.models import echo
from jac_proto.errors import LocalProtocolError
from jac_proto.responses import ResponseCut, ResponseError, ResponseFailed, RetryPolicy, TextDelta
from tests.responses.support import call, ended, failure, joined, piece, said, started

QUICK = RetryPolicy(first_wait=0.001)
CUT = "hang up"
PAUSE = "pause"
CALLS = [started("r1"), ended("r1", call("count", "{}"))]
ANSWER = [started("r2"), piece("done"), ended("r2", said("done"))]
FAILED = {"type": "response.failed", "response": {"id": "r0", "error": {"message": "broke"}}}


@contextlib.contextmanager
def scripted(*steps, tls=None):
    """Each request takes the next step, a list of events. The last step repeats."""
    steps = list(steps)

    def talk(ws):
        with contextlib.suppress(ConnectionClosed):
            follow_script(ws)

    def follow_script(ws):
        server.peers.append(ws)
        for text in ws:
            server.requests.append(json.loads(text))
            server.used.append(server.peers.index(ws))
            for each in steps.pop(0) if steps[1:] else steps[0]:
                if each == CUT:
                    return ws.socket.shutdown(socket.SHUT_RDWR)
                time.sleep(0.02) if each == PAUSE else ws.send(json.dumps(each))

    with serve(talk, "127.0.0.1", 0, ssl=tls) as server:
        server.peers, server.requests, server.used = [], [], []
        server.url = f"http{'s' if tls else ''}://127.0.0.1:{server.socket.getsockname()[1]}"
        (thread := threading.Thread(target=server.serve_forever)).start()
        yield server
    thread.join()


class Counter:
    def __init__(self, then=lambda: None):
        self.runs, self.then = 0, then

    def count(self) -> int:
        self.runs += 1
        self.then()
        return self.runs


@pytest.mark.parametrize("secure", [False, True])
async def test_every_way_of_asking_shares_one_connection_until_a_failure(rt, tls, secure):
    steps = ANSWER, [FAILED], ANSWER, CALLS, ANSWER
    with scripted(*steps, tls=tls[0] if secure else None) as server:
        async with rt.Responses(server.url, websocket=True, api_key="k", ssl=tls[1]) as client:
            assert (await client.create(input="q")).text == "done"
            with pytest.raises(ResponseFailed, match="broke"):
                await client.create(input="q")
            assert joined([e async for e in client.stream(input="q")], TextDelta) == "done"
            assert (await client.run(input="q", tools=[Counter().count]).result()).text == "done"
            with pytest.raises(LocalProtocolError, match="background"):
                await client.create(input="q", background=True)
        assert server.used == [0, 0, 1, 1, 1]
        ws = server.peers[1]
        await rt.until(lambda: ws.close_code)
    assert (ws.request.headers["Authorization"], ws.close_code) == ("Bearer k", 1000)
    last = server.requests[-1]
    assert last["previous_response_id"] == "r1" and last["tools"]
    assert last["input"] == [{"type": "function_call_output", "call_id": "call_1", "output": "1"}]


@pytest.mark.parametrize(
    "trouble",
    [
        "during the tool",
        [CUT],
        [started("lost"), CUT],
        [failure(400, "previous_response_not_found")],
        [failure(400, "websocket_connection_limit_reached")],
    ],
    ids=str,
)
async def test_run_recovers_with_the_whole_history_and_runs_no_tool_twice(rt, trouble):
    early = isinstance(trouble, str)
    with scripted(CALLS, *([] if early else [trouble]), ANSWER) as server:
        tool = Counter(lambda: early and server.peers[0].socket.shutdown(socket.SHUT_RDWR))
        async with rt.Responses(server.url, websocket=True, retry=QUICK) as client:
            events = [event async for event in client.run(input="q", tools=[tool.count])]
    assert (joined(events, TextDelta), tool.runs) == ("done", 1)
    last = server.requests[-1]
    assert "previous_response_id" not in last
    assert [item["type"] for item in last["input"]] == [
        "message",
        "function_call",
        "function_call_output",
    ]


async def test_run_asks_again_after_part_of_an_answer_only_if_nobody_has_seen_it(rt):
    cut = [started("lost"), piece("do"), CUT]
    with scripted(cut, ANSWER, cut) as server:
        async with rt.Responses(server.url, websocket=True, retry=QUICK) as client:
            assert (await client.run(input="q").result()).text == "done"
            with pytest.raises(ResponseCut):
                _ = [event async for event in client.run(input="q")]
    assert len(server.requests) == 3


async def test_a_continuation_goes_to_the_connection_that_remembers_its_response(rt):
    with scripted([started("a")], [ended("b")], [ended("c")]) as server:
        async with rt.Responses(server.url, websocket=True) as client:
            first = client.stream(input="q", store=False)
            async for _ in first:
                break
            await client.create(input="q", store=False)
            server.peers[0].send(json.dumps(ended("a")))
            await first.result()
            for name in "ba":
                await client.create(input="q", previous_response_id=name)
    assert server.used == [0, 1, 1, 0]


async def test_a_new_key_or_other_headers_get_a_connection_of_their_own(rt):
    keys = iter("aab" + "b" * 30)
    with scripted(ANSWER) as server:
        async with rt.Responses(server.url, websocket=True, api_key=lambda: next(keys)) as client:
            for _ in range(3):
                await client.create(input="q")
            for number in range(20):
                await client.create(input="q", extra_headers={"X-Request": str(number)})
            await rt.until(lambda: server.peers[0].close_code)  # They do not pile up.
    assert server.used[:4] == [0, 0, 1, 2]
    headers = server.peers[2].request.headers
    assert (headers["Authorization"], headers["X-Request"]) == ("Bearer b", "0")


def answering(text):
    return [started(text), ended(text, said(text))]


@pytest.mark.parametrize("before", [[], [started("r0")]], ids=["at once", "after created"])
@pytest.mark.parametrize("status", [None, 400])
async def test_a_failure_that_is_told_twice_is_not_charged_to_the_next_request(rt, before, status):
    twice = [*before, failure(status, "broke"), PAUSE, FAILED | {"response": {"id": "other"}}]
    with scripted(twice, answering("Ann"), answering("Bob")) as server:
        async with rt.Responses(server.url, websocket=True) as client:
            with pytest.raises(ResponseError) as caught:
                await client.create(input="q")
            assert caught.value.code == "broke"
            for name in ("Ann", "Bob"):
                assert (await client.create(input=name)).text == name
    assert server.used == [0, 1, 1]


@pytest.mark.parametrize(
    "first",
    [
        [started("r0"), FAILED, PAUSE, failure(None, "broke")],
        [started("r0"), ended("r0"), PAUSE, ended("r0")],
    ],
    ids=["error after failed", "completed twice"],
)
async def test_nor_is_a_message_that_follows_the_last_event(rt, first):
    with scripted(first, answering("Ann"), answering("Bob")) as server:
        async with rt.Responses(server.url, websocket=True, retry=RetryPolicy(retries=0)) as client:
            with contextlib.suppress(ResponseFailed):
                await client.create(input="q")
            for name in ("Ann", "Bob"):
                assert (await client.create(input=name)).text == name


async def test_nor_to_the_whole_history_that_follows_a_short_form(rt):
    forgotten = [failure(400, "previous_response_not_found"), PAUSE, FAILED]
    with scripted(CALLS, forgotten, answering("Ann"), answering("Bob")) as server:
        async with rt.Responses(server.url, websocket=True, retry=RetryPolicy(retries=0)) as client:
            assert (await client.run(input="q", tools=[Counter().count]).result()).text == "Ann"
            assert (await client.create(input="q")).text == "Bob"
    assert server.used == [0, 0, 1, 1]


async def test_twenty_conversations_that_are_not_stored_share_a_client(rt):
    async with (
        rt.serve(echo, keys="a-key-of-some-length") as server,
        rt.Responses(server.url, api_key="a-key-of-some-length", websocket=True) as client,
    ):
        latest = dict.fromkeys(range(20))
        for turn in range(3):
            for who, previous in latest.items():
                text = f"{who} {turn}"
                got = await client.create(input=text, store=False, previous_response_id=previous)
                assert (got.text, got.data["previous_response_id"]) == (text, previous)
                latest[who] = got.id
            await client.delete((await client.create(input="stored")).id)  # This goes over HTTP.


@pytest.mark.parametrize(("asked", "said_so"), [(False, None), (None, False)])
async def test_past_32_conversations_the_least_recently_used_gives_way(rt, asked, said_so):
    steps = [[ended("") | {"response": {"id": str(n), "store": said_so}}] for n in range(35)]
    with scripted(*steps) as server:
        async with rt.Responses(server.url, websocket=True) as client:
            for previous in [*[None] * 32, "0", None, None]:
                await client.create(input="q", store=asked, previous_response_id=previous)
            await client.create(input="q", store=asked, extra_headers={"X-Other": "1"})
            await rt.until(lambda: server.peers[3].close_code)
            assert sum(not ws.close_code for ws in server.peers) == 32
    assert server.used == [*range(32), 0, 1, 2, 32]


async def test_stored_conversations_need_only_one_connection(rt):
    with scripted(*(answering(str(n)) for n in range(6))) as server:
        async with rt.Responses(server.url, websocket=True) as client:
            for previous in (None, None, "0", "1", None, "2"):
                await client.create(input="q", previous_response_id=previous)
    assert server.used == [0] * 6
