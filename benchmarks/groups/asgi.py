"""Our ASGI app beside hand-written Starlette endpoints with json, both on uvicorn.

Both run the same async model and send the same messages. The peer checks nothing but the key.
"""

import json
import socket
import time
from functools import partial
from types import SimpleNamespace

from wsproto import ConnectionType, WSConnection
from wsproto.events import Request, TextMessage

from benchmarks.groups.responses_server import PEER, PIECES, async_model, compare, starlette_app
from benchmarks.harness import Timed
from benchmarks.hosting import KEY, hosted, receive, run_uvicorn

OURS = "jac_bindings.asgi + uvicorn"


def model(request):
    """A JAC message has no options, so there its text holds them."""
    if request.options:
        return async_model(request)
    return async_model(SimpleNamespace(options=json.loads(request.message.text)))


async def starlette_session(websocket):
    encode = json.JSONEncoder(separators=(",", ":")).encode
    if websocket.headers.get("authorization") != f"Bearer {KEY}":
        return await websocket.close()
    await websocket.accept("jac.v1")
    await websocket.receive_json()
    await websocket.send_text(encode({"type": "session.ready", "accepted_tools": []}))
    async for message in websocket.iter_json():
        seq = 0
        async for piece in async_model(SimpleNamespace(options=json.loads(message["content"]))):
            seq += 1
            chunk = {"type": "assistant.chunk", "seq": seq, "delta": {"content": piece}}
            await websocket.send_text(encode(chunk))
        usage = {"input_tokens": 0, "output_tokens": 0}
        await websocket.send_text(encode({"type": "assistant.done", "usage": usage}))


def host(name):
    from starlette.routing import WebSocketRoute

    from jac_bindings.asgi import App

    if name == PEER:
        run_uvicorn(starlette_app(WebSocketRoute("/jac/v1/session", starlette_session)))
    else:
        run_uvicorn(App(model, keys=KEY))


def read_through(sock, marker):
    data = bytearray()
    while marker not in data[-1000:]:
        data += receive(sock)
    return bytes(data)


def turns(port, options, times):
    """Asks `times` in one session. Only then are the last turn's frames parsed."""
    ws = WSConnection(ConnectionType.CLIENT)

    def frame(**message):
        return ws.send(TextMessage(json.dumps(message)))

    with socket.create_connection(("127.0.0.1", port), timeout=120) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        key = [(b"authorization", f"Bearer {KEY}".encode())]
        upgrade = Request("localhost", "/jac/v1/session", [], key, ["jac.v1"])
        sock.sendall(ws.send(upgrade))
        ws.receive_data(read_through(sock, b"\r\n\r\n"))
        list(ws.events())
        sock.sendall(frame(type="session.declare"))
        read_through(sock, b"session.ready")
        question = frame(type="user.message", content=json.dumps(options))
        start = time.perf_counter()
        for _ in range(times):
            sock.sendall(question)
            data = read_through(sock, b"assistant.done")
        seconds = time.perf_counter() - start
    ws.receive_data(data)
    messages = [json.loads(event.data) for event in ws.events() if isinstance(event, TextMessage)]
    return Timed(seconds, [message["delta"]["content"] for message in messages[:-1]])


def compare_jac(bench, ports, case, options, *, times=None, target=None):
    options = {"piece": "ok", **options}
    bench.compare(
        case,
        {name: partial(turns, port, options, times or 1) for name, port in ports.items()},
        amount=times or options["count"],
        unit="turns" if times else "chunks",
        expected=[options["piece"]] * options["count"],
        targets={PEER: target},
    )


def run(bench):
    count, times = bench.size(20_000, 50), bench.size(300, 2)
    with hosted(__name__, [OURS, PEER]) as ports:
        for protocol, measure in [("SSE", compare), ("JAC", compare_jac)]:
            measure = partial(measure, bench, ports)
            for script, piece in PIECES.items():
                measure(f"{protocol}, {script}", {"count": count, "piece": piece}, target=1)
            waiting = {"count": count, "pause": True}
            measure(f"{protocol}, a model that waits after each piece", waiting, target=1)
            measure(f"{protocol}, short replies of 20 pieces", {"count": 20}, times=times, target=1)
