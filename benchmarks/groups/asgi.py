"""Our ASGI app beside hand-written Starlette endpoints with json, both on uvicorn.

Both run the same async model and send the same messages. The peer checks nothing but the key.
"""

import contextlib
import json
from functools import partial
from types import SimpleNamespace

from wsproto import ConnectionType, WSConnection
from wsproto.events import Request, TextMessage

from benchmarks.groups.responses_server import PEER, PIECES, async_model, compare, starlette_app
from benchmarks.harness import Timed
from benchmarks.hosting import KEY, dial, exchange, hosted, receive, run_uvicorn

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


def open_session(sock):
    ws = WSConnection(ConnectionType.CLIENT)
    key = [(b"authorization", f"Bearer {KEY}".encode())]
    sock.sendall(ws.send(Request("localhost", "/jac/v1/session", [], key, ["jac.v1"])))
    ws.receive_data(read_through(sock, b"\r\n\r\n"))
    list(ws.events())
    sock.sendall(ws.send(TextMessage('{"type":"session.declare"}')))
    read_through(sock, b"session.ready")
    return ws


def streamed_text(ws, data):
    ws.receive_data(data)
    messages = [json.loads(event.data) for event in ws.events() if isinstance(event, TextMessage)]
    return [message["delta"]["content"] for message in messages[:-1]]


def turns(port, options, times, clients):
    """Asks `times` in each session. Only then are the last turn's frames parsed."""
    with contextlib.ExitStack() as stack:
        socks = [stack.enter_context(dial(port)) for _ in range(clients)]
        sessions = list(map(open_session, socks))
        message = {"type": "user.message", "content": json.dumps(options)}
        question = sessions[0].send(TextMessage(json.dumps(message)))
        read = partial(read_through, marker=b"assistant.done")
        seconds, answers = exchange(socks, question, read, times)
    return Timed(seconds, list(map(streamed_text, sessions, answers)))


def compare_jac(bench, ports, case, options, *, times=None, clients=1, target=None):
    options = {"piece": "ok", **options}
    bench.compare(
        case,
        {name: partial(turns, port, options, times or 1, clients) for name, port in ports.items()},
        amount=times or options["count"] * clients,
        unit="turns" if times else "chunks",
        expected=[[options["piece"]] * options["count"]] * clients,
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
            waiting["count"] = bench.size(100, 5)
            measure(f"{protocol}, 200 such models at once", waiting, clients=200, target=1)
            measure(f"{protocol}, short replies of 20 pieces", {"count": 20}, times=times, target=1)
