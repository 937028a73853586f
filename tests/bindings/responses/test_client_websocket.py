"""`Responses(websocket=True)` against a scripted server of the `websockets` package."""

import contextlib
import json
import socket
import threading

import pytest
from websockets.sync.server import serve

from jac_proto.errors import LocalProtocolError
from jac_proto.responses import ResponseCut, RetryPolicy, StatusError, TextDelta
from tests.responses.support import call, ended, failure, joined, piece, said, started

QUICK = RetryPolicy(first_wait=0.001)
CUT = "hang up"
CALLS = [started("r1"), ended("r1", call("count", "{}"))]
ANSWER = [started("r2"), piece("done"), ended("r2", said("done"))]


@contextlib.contextmanager
def scripted(*steps, tls=None):
    """Each request takes the next step, a list of events. The last step repeats."""
    steps = list(steps)

    def talk(ws):
        server.peers.append(ws)
        for text in ws:
            server.requests.append(json.loads(text))
            server.used.append(server.peers.index(ws))
            for each in steps.pop(0) if steps[1:] else steps[0]:
                if each == CUT:
                    return ws.socket.shutdown(socket.SHUT_RDWR)
                ws.send(json.dumps(each))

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
async def test_every_way_of_asking_shares_one_connection_past_a_failure(rt, tls, secure):
    steps = ANSWER, [failure(400, "bad")], ANSWER, CALLS, ANSWER
    with scripted(*steps, tls=tls[0] if secure else None) as server:
        async with rt.Responses(server.url, websocket=True, api_key="k", ssl=tls[1]) as client:
            assert (await client.create(input="q")).text == "done"
            with pytest.raises(StatusError, match="400"):
                await client.create(input="q")
            assert joined([e async for e in client.stream(input="q")], TextDelta) == "done"
            assert (await client.run(input="q", tools=[Counter().count]).result()).text == "done"
            with pytest.raises(LocalProtocolError, match="background"):
                await client.create(input="q", background=True)
        [ws] = server.peers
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
