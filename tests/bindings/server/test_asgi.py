"""What is particular to the ASGI app. The suites of both protocols also run through it."""

import asyncio
import contextvars
import json
import random
import runpy
import threading
from pathlib import Path

import httpx
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect as websocket

from benchmarks.relay import Relay
from jac_bindings._driver.server.outputs import current_scope
from jac_bindings.asgi import App
from jac_bindings.models import echo
from jac_bindings.threads import Responses, connect, serve
from jac_proto.errors import JacError
from jac_proto.limits import Limits
from tests.bindings.asgi_hosts import HOSTS, hosted, serve_asgi, skip_unless_it_ends_connections
from tests.bindings.http_support import KEYS, post
from tests.bindings.runtimes import leftovers

PATH = "/jac/v1/session"
HEADERS = [(b"authorization", b"Bearer key-ann")]
EXAMPLE = Path(__file__).parents[3] / "docs" / "examples" / "fastapi_mount.py"


@pytest.fixture(params=HOSTS)
def host(request):
    with leftovers():
        yield request.param


def raw(server, path=PATH, key="key-ann", subprotocol="jac.v1", **options):
    headers = {"Authorization": f"Bearer {key}"}
    url = server.ws_url + path
    return websocket(url, subprotocols=[subprotocol], additional_headers=headers, **options)


def call(app, scope, received):
    """What `app` sends, under a bare server with a loop of its own."""
    sent = []

    async def receive():
        await asyncio.sleep(0)
        return received.pop(0) if received else await asyncio.Future()

    async def send(message):
        sent.append(message)

    asyncio.run(app(scope, receive, send))
    return sent


def test_an_upgrade_is_refused_as_serve_refuses_it(host, caplog):
    def keys(key):
        return {"key-ann": "ann", "wrong": None}[key]

    def refusals(server):
        for fault in {"key": "wrong"}, {"key": "crash"}, {"path": "/a"}, {"subprotocol": "chat"}:
            with pytest.raises(InvalidStatus) as caught, raw(server, **fault):
                pass
            response = caught.value.response
            challenge = response.headers.get("WWW-Authenticate")
            yield response.status_code, challenge, json.loads(response.body)

    with serve_asgi(echo, host, keys=keys) as server, serve(echo, keys=keys) as own:
        ours = list(refusals(server))
        assert "the key check failed" in caplog.text
        assert ours == list(refusals(own))
    assert [status for status, _, _ in ours] == [401, 500, 404, 400]


def test_a_session_is_read_to_its_end_after_our_close():
    """hypercorn never closes a connection whose messages its app leaves unread."""
    declare = {"type": "websocket.receive", "text": '{"type":"session.declare"}'}
    received = [{"type": "websocket.connect"}, *[declare] * 50, {"type": "websocket.disconnect"}]
    scope = {"type": "websocket", "path": PATH, "headers": HEADERS, "subprotocols": ["jac.v1"]}
    assert call(App(echo, keys=KEYS), scope, received)[-1]["code"] == 4002
    assert received == []


def test_the_body_of_a_refused_request_is_drained_but_only_after_the_refusal():
    """hypercorn's last `send` waits for room in the queue that holds the body."""
    received = [{"type": "http.request", "body": b"a", "more_body": True}] * 50
    scope = {"type": "http", "method": "POST", "path": "/v1/responses", "headers": []}
    sent = []

    async def receive():
        assert sent
        return received.pop() if received else await asyncio.Future()

    async def send(message):
        while sent and received:
            await asyncio.sleep(0)
        sent.append(message)

    asyncio.run(asyncio.wait_for(App(echo)(scope, receive, send), 20))
    assert sent[0]["status"] == 401


def test_the_model_of_a_session_that_never_reads_is_stopped(host):
    stopped = threading.Event()
    yielded = 0

    async def model(request):
        nonlocal yielded
        try:
            while True:
                yielded += 1
                yield "x" * 100_000
        finally:
            stopped.set()

    with (
        serve_asgi(model, host, keys=KEYS, limits=Limits(stall_timeout=0.1)) as server,
        raw(server, max_queue=1, compression=None, close_timeout=0) as ws,
    ):
        ws.send('{"type":"session.declare"}')
        ws.send('{"type":"user.message","content":"go"}')
        assert stopped.wait(20)
        assert yielded < 200  # So it was not max_conversation_size that stopped it.


def test_an_upload_that_a_shutdown_interrupts_resumes(host, tmp_path):
    skip_unless_it_ends_connections(host)
    path = tmp_path / "bones.bin"
    path.write_bytes(random.Random(0).randbytes(3_000_000))
    options = {"keys": KEYS, "files": tmp_path / "server"}
    client = {"api_key": "key-ann", "tokens": tmp_path / "tokens", "reconnect": False}
    with Relay(0) as relay:
        url = f"ws://127.0.0.1:{relay.port}"
        with serve_asgi(echo, host, **options) as server:
            relay.target = server.port
            relay.cut_after(1_500_000, "up", tell_server=False)
            with connect(url, **client) as session, pytest.raises(JacError):
                session.send_file(path)
        with serve_asgi(echo, host, **options) as server:
            relay.target = server.port
            with connect(url, **client) as session:
                assert session.send_file(path).resumed_at > 0
    assert next(tmp_path.glob("server/*/bones.bin")).read_bytes() == path.read_bytes()


def test_the_lifespan_closes_the_model_on_the_runtime_that_ran_it(host):
    seen = []

    class Model:
        async def __call__(self, request):
            current_scope.get().keep_open(self)
            seen.append(current_scope.get().rt)
            yield "ok"

        def close(self, rt):
            seen.append(rt)

    with serve_asgi(Model(), host, keys=KEYS) as server:
        post(server.port, input="hi")
        (rt,) = seen
    assert seen == [rt, rt]


def test_a_model_never_sees_another_requests_context(host):
    variable = contextvars.ContextVar("variable", default="unset")

    def model(request):
        yield variable.get()

    app, marks = App(model, keys=KEYS), iter(["first", "second"])

    async def middleware(scope, receive, send):
        if scope["type"] == "http":
            variable.set(next(marks))
            await app(scope, receive, send)
        else:
            await App(model)(scope, receive, send)

    with hosted(middleware, host) as server:
        post(server.port, input="hi")
        assert "first" not in post(server.port, input="hi").text


def test_the_fastapi_example_serves_both_protocols_beside_its_own_routes(
    host, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAC_API_KEY", "secret")
    with hosted(runpy.run_path(str(EXAMPLE))["api"], host) as server:
        assert "trilobite" in httpx.get(f"{server.url}/fossils", verify=False).json()
        with connect(f"{server.ws_url}/ai", api_key="secret") as session:
            assert session.ask("a Trilobite").result().text == "trilobite: Cambrian\n"
            session.send_file(b"bones", "bones.txt")
        with Responses(f"{server.url}/ai", api_key="secret") as client:
            assert client.create(model="m", input="coelophysis").text == "coelophysis: Triassic\n"
    assert next(tmp_path.glob("uploads/*/bones.txt")).read_bytes() == b"bones"


def test_an_app_outlives_its_loop():
    app = App(echo, keys=KEYS)
    scope = {"type": "http", "method": "POST", "path": "/v1/responses", "headers": HEADERS}
    for _ in range(2):
        start, body = call(app, scope, [{"type": "http.request", "body": b'{"input":"fossil"}'}])
        assert (start["status"], b'"fossil"' in body["body"]) == (200, True)


def test_without_the_extension_a_refused_upgrade_is_closed_unaccepted():
    scope = {"type": "websocket", "path": PATH, "headers": []}
    assert call(App(echo), scope, [{"type": "websocket.connect"}]) == [{"type": "websocket.close"}]
    assert call(App(echo), scope, [{"type": "websocket.disconnect"}]) == []


def test_an_unknown_kind_of_scope_is_refused():
    with pytest.raises(ValueError, match="webtransport"):
        call(App(echo), {"type": "webtransport"}, [])


def test_headers_may_come_as_any_iterable_and_in_any_case():
    headers = iter([[b"Authorization", b"Bearer key-ann"], [b"Content-Encoding", b"gzip"]])
    scope = {"type": "http", "method": "POST", "path": "/v1/responses", "headers": headers}
    start, _ = call(App(echo, keys=KEYS), scope, [{"type": "http.request", "body": b"{}"}])
    assert start["status"] == 415


def test_a_failed_cleanup_is_reported_to_the_server():
    class Model:
        async def __call__(self, request):
            current_scope.get().keep_open(self)
            yield "ok"

        def close(self, rt):
            raise RuntimeError("stuck")

    sent = []

    app = App(Model(), keys=KEYS)
    scope = {"type": "http", "method": "POST", "path": "/v1/responses", "headers": HEADERS}
    call(app, scope, [{"type": "http.request", "body": b'{"input": "hi"}'}])

    async def receive():
        return {"type": "lifespan.shutdown" if sent else "lifespan.startup"}

    async def send(message):
        sent.append(message["type"])

    with pytest.raises(RuntimeError, match="stuck"):
        asyncio.run(app({"type": "lifespan"}, receive, send))
    assert sent == ["lifespan.startup.complete", "lifespan.shutdown.failed"]
