"""From HTTP bytes to typed events, in the bare core and through each runtime.

The peers are the openai package, and a stack of the fastest parts: httptools, httpx-sse's bare
decoders and msgspec. The stack assembles no response and checks no limit. In the core's rows the
openai package is given the body, so it parses no HTTP. The other rows read from a server in
another process that replays prepared bytes.
"""

import asyncio
import random
import time
import tracemalloc
from functools import partial

import trio

import jac_bindings.asyncio
import jac_bindings.threads
import jac_bindings.trio
from benchmarks import replay, responses_peers, streams
from benchmarks.harness import Timed
from benchmarks.replay import HEAD, as_http, chunks
from benchmarks.responses_peers import SDK, STACK
from benchmarks.streams import READ, in_reads
from jac_proto.responses import Delta, Finished, ResponsesConnection, image_bytes

TARGETS = {SDK: 10, STACK: 2}
NO_SLOWER = {SDK: 1}


def core(replies):
    connection, size = ResponsesConnection("http://127.0.0.1", 0), 0
    for reads in replies:
        connection.send_request(b"{}", 0.0)
        connection.data_to_send()
        for data in reads:
            connection.receive_data(data, 0.0)
            for event in connection.events():
                if isinstance(event, Delta):
                    size += len(event.delta)
        assert isinstance(event, Finished)
    return size


async def ask(binding, url, context, model, input, times):
    async with binding.Responses(url, api_key="key", ssl=context) as client:
        size, start = 0, time.perf_counter()
        for _ in range(times):
            async for event in client.stream(model=model, input=input()):
                if isinstance(event, Delta):
                    size += len(event.delta)
        return Timed(time.perf_counter() - start, size)


def on_threads(url, context, model, input, times):
    with jac_bindings.threads.Responses(url, api_key="key", ssl=context) as client:
        size, start = 0, time.perf_counter()
        for _ in range(times):
            for event in client.stream(model=model, input=input()):
                if isinstance(event, Delta):
                    size += len(event.delta)
        return Timed(time.perf_counter() - start, size)


RUNTIMES = {
    "asyncio": lambda *args: asyncio.run(ask(jac_bindings.asyncio, *args)),
    "trio": lambda *args: trio.run(ask, jac_bindings.trio, *args),
    "threads": on_threads,
}


def run(bench):
    in_the_core(bench, bench.size(10_000, 100))
    memory(bench, bench.size(20_000, 100))
    with replay.server() as places:
        over_sockets(bench, places, bench.size(30_000, 100))


def in_the_core(bench, count):
    def compare(case, replies, size, targets):
        def split(pieces):
            return in_reads(b"".join(pieces), READ)

        wires = [split([HEAD, *chunks(events)]) for events in replies]
        bench.compare(
            f"core: {case}",
            {
                "ours": partial(core, wires),
                SDK: partial(responses_peers.sdk_in_memory, list(map(split, replies))),
                STACK: partial(responses_peers.stack_in_memory, wires),
            },
            amount=sum(map(len, replies)),
            unit="events",
            expected=size,
            targets=targets,
        )

    events, text = streams.reply(count)
    compare("200-byte events, 64 KiB reads", [events], len(text), TARGETS)
    # The peers have no verdict on the two that end in an error.
    recorded = [
        events
        for events in streams.recordings()
        if not any(b'"response.failed"' in e or b'"response.refusal.done"' in e for e in events)
    ] * bench.size(5, 1)
    if recorded:
        size = responses_peers.stack_in_memory([[as_http(events)] for events in recorded]).result
        compare("the recordings", recorded, size, NO_SLOWER)

    def deltas(times):
        return partial(core, [in_reads(as_http(streams.reply(count * times)[0]))])

    streams.growth(bench, "deltas", deltas)


def memory(bench, count):
    """Ten times the events for the same text should take no more memory."""

    def peak(deltas, piece):
        replies = [in_reads(as_http(streams.reply(deltas, piece)[0]))]
        tracemalloc.start()
        core(replies)
        _, size = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return size

    if bench.wants("memory"):
        few, many = peak(count // 10, "x" * 1000), peak(count, "x" * 100)
        bench.figure("memory, peak", many / (count * 100), "times the text")
        bench.figure("memory, same text in ten times the events", many / few, "times", at_most=1.1)


def over_sockets(bench, places, count):
    for scheme, (url, context) in places.items():

        def compare(case, deltas, times, amount, unit, targets, inputs, url=url, context=context):
            ours, theirs = ((url, context, str(deltas), input, times) for input in inputs)
            contenders = {name: partial(function, *ours) for name, function in RUNTIMES.items()}
            contenders[SDK] = lambda: asyncio.run(responses_peers.sdk_over_socket(*theirs))
            if STACK in targets:
                contenders[STACK] = lambda: asyncio.run(responses_peers.stack_over_socket(*theirs))
            size = len(streams.reply(deltas)[1]) * times
            replay.prepare(places["http"][0], deltas)
            bench.compare(
                case, contenders, amount=amount, unit=unit, expected=size, targets=targets
            )

        hello, short = [lambda: "hello"] * 2, bench.size(200, 3)
        compare(f"{scheme}: a long reply", count, 1, count, "events", TARGETS, hello)
        compare(f"{scheme}: short replies", 10, short, short, "requests", NO_SLOWER, hello)
        if not context:
            continue
        image = random.Random(0).randbytes(bench.size(7_500_000, 1000))
        inputs = [
            lambda image=image: [image_bytes(image, "image/png")],
            partial(responses_peers.image_input, image),
        ]
        compare(f"{scheme}: a 10 MB base64 image", 1, 3, 3, "requests", NO_SLOWER, inputs)
