"""One asyncio server with 10,000 idle sessions, and the cost of its records. Needs Linux."""

import contextlib
import statistics
import time

from benchmarks import bare
from benchmarks.hosting import KEY, allow_many_sockets, hosted, memory
from benchmarks.runtimes import host_aiohttp, host_ours
from benchmarks.server_peers import aiohttp_session
from jac_bindings._driver.server.service import Records
from jac_proto import ReplyWanted, ServerConnection, Usage


async def pieces(question):
    yield str(1024 * memory("VmRSS"))


def model(request):
    return pieces(request.message.text)


def host(name):
    if name == "aiohttp":
        host_aiohttp(aiohttp_session(pieces))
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
            stack.enter_context(bare.connect(port, client_caps=["file.transfer", "session.resume"]))
        return (resident(first) - before) / count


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
            bench.figure(case, each, "KiB each", at_most=11 if name == "ours" else None)
    if bench.wants(case := "a short turn: what records add when nobody listens"):
        turns, hook = bench.size(2000, 5), Records(None).add
        ratios = [
            short_turns(turns, hook) / short_turns(turns, None) for _ in range(5 * bench.rounds)
        ]
        bench.figure(case, 100 * (statistics.median(ratios) - 1), "%", at_most=5)
