"""One user fills a share of the memory, and another goes on."""

import contextlib
import threading

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect as websocket

from jac_bindings.models import echo
from jac_bindings.threads import connect
from jac_proto import Limits, Thinking, TurnError
from jac_proto._transport.websocket import lane
from jac_proto.limits import KIB, MIB
from tests.bindings.asgi_hosts import until
from tests.bindings.http_support import (
    dial,
    every_server,
    own_server,
    post,
    read_until,
    request_bytes,
)
from tests.bindings.server.test_keys import statuses
from tests.bindings.support import KEY, RawClient

LIMITS = Limits(max_user_memory=4 * MIB)


@every_server
def test_unfinished_bodies_fill_only_their_users_share(visit):
    unfinished = request_bytes(input="a" * 3 * MIB)[:1000]
    waiting = unfinished.partition(b"\r\n\r\n")[0] + b"\r\nExpect: 100-continue\r\n\r\n"

    def client(port):
        with dial(port, waiting) as first:
            read_until(first, b" 100 ")
            # hypercorn says Continue before the app has seen the request.
            until(lambda: post(port, input="a" * 400_000).status_code == 503)
            with dial(port, unfinished) as second:
                answer = read_until(second, b"}}").lower()
            assert answer.startswith(b"http/1.1 503") and b"retry-after: 1\r\n" in answer
            assert b'"code":"max_user_memory"' in answer
            assert statuses(port, "key-bob") == (200, 101)
        until(lambda: post(port, input="a" * 400_000).status_code == 200)

    visit(client, echo, limits=LIMITS)


@own_server
@pytest.mark.parametrize("path", ["/jac/v1/session", "/v1/responses"])
def test_a_message_that_cannot_fit_closes_its_websocket_before_it_has_come(visit, path):
    def client(port):
        offered = ["jac.v1", "bearer.key-ann"]
        with websocket(f"ws://127.0.0.1:{port}{path}", subprotocols=offered, proxy=None) as peer:
            peer.socket.sendall(lane.write_header(lane.TEXT, 5 * MIB, lane.MASKED) + bytes(4))
            with pytest.raises(ConnectionClosed, match=r"4904.*max_user_memory"):
                peer.recv(30)

    visit(client, echo, limits=LIMITS)


@every_server
def test_conversations_fill_only_their_users_share(visit):
    def ok(request):
        yield "ok"

    def client(port):
        url = f"ws://127.0.0.1:{port}"
        with connect(url, api_key="key-ann") as ann, connect(url, api_key="key-bob") as bob:
            with pytest.raises(TurnError, match=r"max_user_memory.*4904"):
                for _ in range(200):
                    ann.ask("a" * 4000).result()
            assert bob.ask("a" * 4000).result().text == "ok"
        until(lambda: post(port, input="a" * 4000).status_code == 200)

    visit(client, ok, limits=Limits(max_user_memory=200 * KIB))


@every_server
@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_outgrows_the_share_fails_and_gives_its_memory_back(visit, stream):
    def client(port):
        reply = post(port, input="go", stream=stream)
        assert '"code":"max_user_memory"' in reply.text
        assert stream or (reply.status_code, reply.headers["retry-after"]) == (503, "1")
        until(lambda: post(port, input="a" * 300_000).status_code == 200)

    def model(request):
        while request.message.text == "go":
            yield "a" * 10_000
        yield "ok"

    visit(client, model, limits=Limits(max_user_memory=4 * MIB))


async def test_output_that_nobody_reads_counts_and_all_is_given_back(rt):
    def thinker(request):
        while True:
            yield Thinking("a" * 100_000)

    def stall(stack):
        peer = stack.enter_context(RawClient(server, max_queue=1, close_timeout=0))
        peer.declare(reasoning={"expose": "always"})
        peer.send("user.message", content="go")

    records = []
    options = {"limits": Limits(max_user_memory=800 * KIB), "on_record": records.append}
    async with rt.serve(thinker, keys=KEY, **options) as server:
        with contextlib.ExitStack() as stack:
            for _ in range(2):
                await rt.in_thread(stall, stack)
            await rt.until(lambda: len(records) == 2)
            assert [record.outcome for record in records] == ["max_user_memory", "disconnected"]
            await rt.in_thread(stack.close)
        await rt.until(lambda: not server.service.budget.held())


@pytest.mark.parametrize("protocol", ["jac", "responses"])
async def test_a_request_counts_for_as_long_as_a_cancelled_model_keeps_it(rt, protocol):
    entered, go_on, records = threading.Event(), threading.Event(), []

    def blocked(request):
        entered.set()
        go_on.wait(30)
        yield "late"

    def ask_and_leave():
        with contextlib.ExitStack() as stack:
            if protocol == "jac":
                peer = stack.enter_context(RawClient(server, "key-ann"))
                peer.declare()
                peer.send("user.message", content="a" * MIB)
            else:
                stack.enter_context(dial(server.port, request_bytes(input="a" * MIB)))
            assert entered.wait(30)

    async with rt.serve(blocked, keys="key-ann", on_record=records.append) as server:
        await rt.in_thread(ask_and_leave)
        await rt.until(lambda: records and server.service.model.limiter.abandoned)
        assert records[0].outcome == ("cancelled" if protocol == "jac" else "disconnected")
        assert server.service.budget.held() >= MIB
        go_on.set()
        await rt.until(lambda: not server.service.budget.held())
