"""A JAC server streams a model's pieces to a client that only collects the bytes."""

import json
import time
from functools import partial

from benchmarks import bare
from benchmarks.harness import Timed
from benchmarks.hosting import KEY, hosted
from benchmarks.runtimes import host_aiohttp, host_ours
from jac_proto import Thinking

PIECES = {
    "English": "a streamed piece of plain English ",
    "Chinese": "这是一块三叶虫化石，来自寒武纪🙂",
}


def plain_model(request):
    count, script, field = json.loads(request.message.text)
    piece = PIECES[script]
    for _ in range(count):
        yield piece if field == "content" else Thinking(piece)


async def async_model(request):
    count, script, field = json.loads(request.message.text)
    piece = PIECES[script]
    for _ in range(count):
        yield piece if field == "content" else Thinking(piece)


async def aiohttp_session(socket):
    async def model(count, piece):
        for _ in range(count):
            yield piece

    async for received in socket:
        message = json.loads(received.data)
        if message["type"] == "session.declare":
            await socket.send_json({"type": "session.ready"})
        elif message["type"] == "user.message":
            count, script, field = json.loads(message["content"])
            seq = 0
            async for piece in model(count, PIECES[script]):
                seq += 1
                chunk = {"type": "assistant.chunk", "seq": seq, "delta": {field: piece}}
                await socket.send_str(json.dumps(chunk))
            await socket.send_json({"type": "assistant.done"})


def host(name):
    tls = bare.server_tls() if "TLS" in name else None
    if name.startswith("aiohttp"):
        host_aiohttp(aiohttp_session, tls)
    runtime = name.split(",")[0]
    model = plain_model if "plain" in name or runtime == "threads" else async_model
    host_ours(runtime, model, keys=KEY, ssl=tls)


def collect(port, tls, question):
    with bare.connect(port, tls, reasoning={"expose": "always"}) as peer:
        start, pieces, tail = time.perf_counter(), [], b""
        peer.send("user.message", content=question)
        while b"assistant.done" not in tail:
            pieces.append(peer.sock.recv(1 << 20))
            tail = tail[-300:] + pieces[-1][-600:]
            assert pieces[-1] and b'"error"' not in tail
        seconds = time.perf_counter() - start
    return Timed(seconds, b"".join(pieces).count(b"assistant.chunk"))


def turns(port, count, tools):
    """Short turns, one after another, in a session that has declared `tools`."""
    with bare.connect(port, tools=tools) as peer:
        start, chunks = time.perf_counter(), 0
        for _ in range(count):
            peer.send("user.message", content='[3, "English", "content"]')
            while peer.receive()["type"] == "assistant.chunk":
                chunks += 1
        return Timed(time.perf_counter() - start, chunks)


def run(bench):
    tls, count = bare.client_tls(), bench.size(200_000, 500)
    ours = ["asyncio", "asyncio, plain model", "trio", "threads"]
    peer = "aiohttp + json"
    with hosted(__name__, [*ours, peer, "asyncio, TLS", f"{peer}, TLS"]) as ports:

        def compare(case, names, targets, script="English", field="content", count=count):
            question, context = json.dumps([count, script, field]), tls if "TLS" in case else None
            return bench.compare(
                case,
                {name: partial(collect, ports[name], context, question) for name in names},
                amount=count,
                unit="chunks",
                expected=count,
                targets=targets,
            )

        compare("100-byte chunks", ["asyncio", peer], {peer: 2})
        compare("100-byte chunks, TLS", ["asyncio, TLS", f"{peer}, TLS"], {f"{peer}, TLS": 2})
        for name in ours[1:]:
            compare(f"100-byte chunks, {name}", [name, "asyncio", peer], {"asyncio": 0.5, peer: 2})
        compare("Chinese and emoji", ["asyncio", peer], {peer: 2}, script="Chinese")
        compare("thinking", ["asyncio", peer], {peer: 2}, field="thinking")
        small, large = (
            compare(f"growth, {n:,} chunks", ["asyncio"], {}, count=n)
            for n in (count // 4, count * 10 // 4)
        )
        if small and large:
            growth = 10 * small["asyncio"] / large["asyncio"]
            bench.figure("growth, time for ten times the chunks", growth, "x", at_most=12)

        tool = {"description": "Looks a fossil up.", "parameters": {"type": "object"}}
        tools = [{"type": "function", "function": {"name": f"t{n}", **tool}} for n in range(200)]
        small, large = (
            bench.compare(
                f"a conversation of {n:,} turns, with 200 tools",
                {name: partial(turns, ports[name], n, tools) for name in ("asyncio", peer)},
                amount=n,
                unit="turns",
                expected=3 * n,
            )
            for n in (bench.size(100, 2), bench.size(1000, 20))
        )
        if small and large:
            growth = 10 * small["asyncio"] / large["asyncio"]
            bench.figure("a conversation, time for ten times the turns", growth, "x", at_most=12)
