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
from jac_bindings._driver.service.records import Records
from jac_proto import ReplyWanted, ServerConnection, Usage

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


def short_turns(count, on_record):
    """The server's CPU time for turns of five words. With no I/O, a record weighs most."""
    server = ServerConnection(lambda key: "ann", 0, on_record=on_record)
    server.receive_data(
        bare.upgrade_request() + bare.text_frame('{"type":"session.declare"}', True), 0
    )
    question, start = (
        bare.text_frame('{"type":"user.message","content":"hi"}', True),
        time.process_time(),
    )
    for _ in range(count):
        server.receive_data(question, 0)
        [reply] = [event.reply for event in server.events() if isinstance(event, ReplyWanted)]
        for output in ("Five ", "words ", "and ", "no ", "more.", Usage(1, 5)):
            reply.add(output, 0)
        reply.finish(0)
        answer = b"".join(iter(server.data_to_send, b""))
    assert b"assistant.done" in answer
    return time.process_time() - start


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
            bench.figure(f"{case}: 99th-percentile delay", 1000 * centiles[98], "ms")
    if bench.wants(case := "a short turn: what records add when nobody listens"):
        turns, hook = bench.size(2000, 5), Records(None).add
        ratios = [
            short_turns(turns, hook) / short_turns(turns, None) for _ in range(5 * bench.rounds)
        ]
        bench.figure(case, 100 * (statistics.median(ratios) - 1), "%", at_most=5)
