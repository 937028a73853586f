"""What a client is told, and what is recorded, when a server stops or the client does."""

import asyncio
import contextlib
import json
import math
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect as websocket

from jac_bindings.asgi import App
from jac_bindings.threads import serve
from jac_proto import Limits
from tests.bindings.asgi_hosts import hosted, serve_asgi, until
from tests.bindings.http_support import ANN, KEYS, events_in, http_client, post
from tests.bindings.runtimes import leftovers
from tests.bindings.support import Gated, RawClient
from tests.databases import Sqlite

CREATE = '{"type": "response.create", "input": "wait"}'
HEADERS = [(b"authorization", b"Bearer key-ann")]


def until_closed(peer):
    """The messages that a WebSocket gets, and its close code."""
    messages = []
    with pytest.raises(ConnectionClosed) as caught:
        while True:
            messages.append(json.loads(peer.recv(30)))
    return messages, caught.value.rcvd and caught.value.rcvd.code


# Each of these asks a `Gated` model to wait, and returns how the answer ends.


def plain(server):
    reply = post(server.port, input="silent")
    body = reply.json()
    return reply.status_code, body["error"]["code"] if reply.is_error else body["status"]


def streamed(server, **fields):
    *_, before, last = events_in(
        post(server.port, input="wait", stream=True, **fields).iter_lines()
    )
    return before["type"], last["type"], (last["response"]["error"] or {}).get("code")


def background(server):
    return streamed(server, background=True)


def socket_mode(server):
    with websocket(server.ws_url + "/v1/responses", additional_headers=ANN, proxy=None) as peer:
        peer.send(CREATE)
        messages, code = until_closed(peer)
    return messages[-1]["type"], code


def jac(server):
    with RawClient(server, "key-ann") as peer:
        peer.declare()
        peer.send("user.message", content="wait")
        messages, code = until_closed(peer.socket)
    return "assistant.done" in [each["type"] for each in messages], messages[-1]["type"], code


CUT_SHORT = {
    plain: (503, "shutdown"),
    streamed: ("error", "response.failed", "shutdown"),
    background: ("error", "response.failed", "shutdown"),
    socket_mode: ("response.failed", 1001),
    jac: (False, "session.end", 1001),
}
FINISHED = {
    plain: (200, "completed"),
    streamed: ("response.output_item.done", "response.completed", None),
    background: ("response.output_item.done", "response.completed", None),
    socket_mode: ("response.completed", 1001),
    jac: (True, "session.end", 1001),
}


def refuses(port):
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", port)) != 0


@pytest.mark.parametrize("finish", [False, True], ids=["cut-short", "finished"])
async def test_running_work_finishes_within_the_drain_or_ends_in_its_protocols_way(
    rt, finish, tmp_path
):
    model, records, store = Gated(), [], tmp_path / "store"
    with ThreadPoolExecutor(6) as pool:
        async with rt.serve(model, keys=KEYS, store=store, on_record=records.append) as server:
            endings = {client: pool.submit(client, server) for client in FINISHED}
            await rt.until(lambda: len(model.running) == 5)
            if finish:
                pool.submit(lambda: (until(lambda: refuses(server.port)), model.go.set()))
            await server.close(drain=math.inf if finish else 0.2)
        endings = {client: ending.result() for client, ending in endings.items()}
    assert endings == (FINISHED if finish else CUT_SHORT)
    assert [record.outcome for record in records] == ["completed" if finish else "shutdown"] * 5
    assert len(Sqlite(store).sql("SELECT id FROM jac_responses")) == (4 if finish else 1)


@pytest.mark.parametrize("way", [serve, serve_asgi])
def test_a_background_response_that_outlasts_close_timeout_is_stored_as_failed(way, database):
    model, records = Gated(), []
    options = {"keys": KEYS, "store": database.store, "on_record": records.append}
    with leftovers():
        with way(model, limits=Limits(close_timeout=0.5), **options) as server:
            started = post(server.port, input="wait", background=True).json()
        with serve(model, **options) as server, http_client(server) as http:
            failed = http.get(f"/responses/{started['id']}").json()
    assert (failed["status"], failed["error"]["code"]) == ("failed", "shutdown")
    assert failed["output"][0]["content"][0]["text"] == "wait"
    assert [(record.outcome, record.id) for record in records] == [("shutdown", started["id"])]


@pytest.mark.parametrize("way", [serve, serve_asgi])
def test_a_detached_session_ends_at_once(way):
    model, records = Gated(), []
    limits = Limits(close_timeout=1000)
    with leftovers(), way(model, keys=KEYS, on_record=records.append, limits=limits) as server:
        with RawClient(server, "key-ann") as peer:
            peer.declare(client_caps=["session.resume"])
            peer.send("user.message", content="wait")
            until(lambda: model.running)
            peer.socket.socket.shutdown(socket.SHUT_RDWR)
        post(server.port, input="x")
    assert [record.outcome for record in records] == ["completed", "shutdown"]


def test_a_locked_store_does_not_keep_a_server_from_closing(database):
    model, limits = Gated(), Limits(close_timeout=0.2, store_timeout=1000)
    with leftovers(), serve(model, keys=KEYS, store=database.store, limits=limits) as server:
        post(server.port, input="wait", background=True)
        with database.locked():
            server.close()


@pytest.mark.parametrize("way", [serve, serve_asgi])
@pytest.mark.parametrize("outcome", ["cancelled", "disconnected"])
def test_a_proper_close_is_a_cancel_and_a_lost_link_is_not(way, outcome):
    model, records = Gated(), []
    with leftovers(), way(model, keys=KEYS, on_record=records.append) as server:
        url = server.ws_url + "/v1/responses"
        with (
            websocket(url, additional_headers=ANN, proxy=None) as peer,
            RawClient(server, "key-ann") as raw,
        ):
            peer.send(CREATE)
            raw.declare()
            raw.send("user.message", content="wait")
            until(lambda: len(model.running) == 2)
            for each in peer, raw.socket:
                if outcome == "cancelled":
                    each.close(1001)  # A browser sends this when its page is closed.
                else:
                    each.socket.shutdown(socket.SHUT_RDWR)
        until(lambda: len(records) == 2)
    assert [record.outcome for record in records] == [outcome] * 2


def test_uvicorns_shutdown_is_recorded_as_one_and_ends_each_request_properly():
    model, records = Gated(), []
    app = App(model, keys=KEYS, on_record=records.append)
    # uvicorn closes each WebSocket itself, at once.
    expected = CUT_SHORT | {socket_mode: ("response.output_text.delta", 1012)}
    del expected[background], expected[jac]
    with leftovers(), ThreadPoolExecutor(4) as pool:
        with hosted(app, timeout_graceful_shutdown=0.1) as server:
            endings = {client: pool.submit(client, server) for client in expected}
            session = pool.submit(jac, server)
            until(lambda: len(model.running) == 4)
        assert {client: ending.result() for client, ending in endings.items()} == expected
        assert session.result()[-1] == 1012
    assert [record.outcome for record in records] == ["shutdown"] * 4


def test_when_hypercorn_on_trio_cancels_its_calls_each_client_is_told():
    model, records = Gated(), []
    expected = {client: CUT_SHORT[client] for client in (plain, streamed, socket_mode, jac)}
    with leftovers(), ThreadPoolExecutor(4) as pool:
        with serve_asgi(model, "hypercorn-trio", keys=KEYS, on_record=records.append) as server:
            endings = {client: pool.submit(client, server) for client in expected}
            until(lambda: len(model.running) == 4)
        assert {client: ending.result() for client, ending in endings.items()} == expected
    assert [record.outcome for record in records] == ["shutdown"] * 4


def text(message):
    return {"type": "websocket.receive", "text": message}


CALLS = {
    "http": (
        {"type": "http", "method": "POST", "path": "/v1/responses"},
        [{"type": "http.request", "body": b'{"input": "wait", "stream": true}'}],
    ),
    "responses": (
        {"type": "websocket", "path": "/v1/responses"},
        [{"type": "websocket.connect"}, text(CREATE)],
    ),
    "jac": (
        {"type": "websocket", "path": "/jac/v1/session", "subprotocols": ["jac.v1"]},
        [
            {"type": "websocket.connect"},
            text('{"type": "session.declare"}'),
            text('{"type": "user.message", "content": "wait"}'),
        ],
    ),
}


@pytest.mark.parametrize("rt", ["asyncio", "trio"], indirect=True)
@pytest.mark.parametrize("client", ["reading", "stuck", "gone"])
@pytest.mark.parametrize("kind", CALLS)
async def test_a_cancelled_asgi_call_ends_properly_if_its_client_still_reads(rt, kind, client):
    model, records, sent, cancelled = Gated(), [], [], []
    app = App(model, keys=KEYS, on_record=records.append, limits=Limits(close_timeout=0.2))
    scope, received = CALLS[kind][0] | {"headers": HEADERS}, list(CALLS[kind][1])

    async def receive():
        return received.pop(0) if received else await rt.sleep(1000)

    async def send(message):
        if cancelled and client == "gone":
            raise RuntimeError("the connection has been closed")
        if cancelled and client == "stuck":
            await rt.sleep(1000)
        sent.append(message)

    async def answered():
        await rt.until(lambda: "wait" in str(sent))
        cancelled.append(True)

    async with app.lifespan():
        if rt.name == "trio":
            async with trio.open_nursery() as nursery:
                nursery.start_soon(app, scope, receive, send)
                await answered()
                nursery.cancel_scope.cancel()
        else:
            task = asyncio.create_task(app(scope, receive, send))
            await answered()
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled()
    assert [record.outcome for record in records] == ["shutdown"]
    if client == "reading" and kind == "http":
        assert b"event: response.failed" in sent[-1]["body"] and not sent[-1]["more_body"]
    elif client == "reading":
        last = "session.end" if kind == "jac" else "response.failed"
        assert (json.loads(sent[-2]["text"])["type"], sent[-1]["code"]) == (last, 1001)


async def test_clients_that_have_connected_but_are_not_yet_accepted_get_their_answers(rt):
    request = b"GET /v1/models HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer key-ann\r\n\r\n"
    with contextlib.ExitStack() as stack:
        async with rt.serve(Gated(), keys=KEYS) as server:
            # Nothing here lets an event loop run, so it accepts none of these before it closes.
            address = "127.0.0.1", server.port
            clients = [stack.enter_context(socket.create_connection(address, 30)) for _ in range(9)]
            for client in clients:
                client.sendall(request)
                client.shutdown(socket.SHUT_WR)
        assert [client.recv(12) for client in clients] == [b"HTTP/1.1 200"] * 9
