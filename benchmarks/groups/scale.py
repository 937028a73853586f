"""One asyncio server with 10,000 idle sessions, and with 1,000 that stream at once. Needs Linux."""

import asyncio
import contextlib
import json
import re
import selectors
import statistics
import time

from benchmarks import bare
from benchmarks.hosting import KEY, allow_many_sockets, hosted, memory
from benchmarks.runtimes import host_aiohttp, host_ours

INTERVAL = 0.05  # Each session's model makes 20 pieces a second.
_DUE = re.compile(rb"due ([0-9.]+)")


async def pieces(question):
    """Each piece carries the time at which it was due, so a late model counts as delay too."""
    if question == "memory":
        yield str(1024 * memory("VmRSS"))
        return
    count, start = json.loads(question)
    for number in range(count):
        due = start + number * INTERVAL
        await asyncio.sleep(due - time.monotonic())
        yield f"due {due:.6f} and a few more words"


def model(request):
    return pieces(request.message.text)


async def aiohttp_session(socket):
    async for received in socket:
        message = json.loads(received.data)
        if message["type"] == "session.declare":
            await socket.send_json({"type": "session.ready"})
        elif message["type"] == "user.message":
            seq = 0
            async for piece in pieces(message["content"]):
                seq += 1
                chunk = {"type": "assistant.chunk", "seq": seq, "delta": {"content": piece}}
                await socket.send_str(json.dumps(chunk))
            await socket.send_json({"type": "assistant.done"})


def host(name):
    if name == "aiohttp":
        host_aiohttp(aiohttp_session)
    host_ours("asyncio", model, keys=KEY)


def resident(peer):
    peer.send("user.message", content="memory")
    kibibytes = float(peer.receive()["delta"]["content"])
    peer.receive()
    return kibibytes


def idle(port, count):
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(bare.connect(port))
        before = resident(first)
        for _ in range(count):
            stack.enter_context(bare.connect(port))
        return (resident(first) - before) / count


def streaming(port, count, chunks):
    """The delays of each session's chunks."""
    with contextlib.ExitStack() as stack, selectors.DefaultSelector() as selector:
        peers = [stack.enter_context(bare.connect(port)) for _ in range(count)]
        start, reads = time.monotonic() + 0.3 + count / 1000, [[] for _ in peers]
        for number, peer in enumerate(peers):
            question = json.dumps([chunks, start + INTERVAL * number / count])
            peer.send("user.message", content=question)
            selector.register(peer.sock, selectors.EVENT_READ, reads[number])
        while selector.get_map():
            for key, _ in selector.select():
                key.data.append((data := key.fileobj.recv(65536), time.monotonic()))
                if not data or b"assistant.done" in data:
                    selector.unregister(key.fileobj)
    delays = [
        [at - float(due) for data, at in each for due in _DUE.findall(data)] for each in reads
    ]
    assert all(len(each) == chunks for each in delays)
    return delays


def run(bench):
    allow_many_sockets()
    for name in ("ours", "aiohttp"):
        if bench.wants(case := f"idle sessions, {name}"):
            with hosted(__name__, [name]) as ports:
                each = idle(ports[name], bench.size(10_000, 20))
            bench.figure(case, each, "KiB each", at_most=32 if name == "ours" else None)
    for name in ("ours", "aiohttp"):
        if bench.wants(case := f"streaming sessions, {name}"):
            with hosted(__name__, [name]) as ports:
                delays = streaming(ports[name], bench.size(1000, 10), bench.size(200, 3))
            centiles = statistics.quantiles([delay for each in delays for delay in each], n=100)
            bench.figure(f"{case}: median delay", 1000 * centiles[49], "ms")
            bench.figure(f"{case}: 99th percentile", 1000 * centiles[98], "ms")
            slowest = max(map(statistics.median, delays))
            bench.figure(f"{case}: median of the slowest session", 1000 * slowest, "ms")
