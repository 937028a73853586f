"""Our servers beside hand-written aiohttp and Starlette ones, with the same async model.

Unless its name says otherwise, each runs on uvloop. A client only collects the bytes.
"""

import asyncio
import contextlib
import json
import logging
import os
import re
import selectors
import statistics
import time
from functools import partial

from benchmarks import bare, server_peers
from benchmarks.asking import Jac, Responses
from benchmarks.harness import Timed
from benchmarks.hosting import KEY, allow_many_sockets, hosted, run_uvicorn
from benchmarks.runtimes import host_aiohttp, host_ours
from benchmarks.runtimes import run as run_on
from jac_proto import Thinking, ToolCallDelta

OURS, ASGI, AIOHTTP, STARLETTE = "ours", "ours on uvicorn", "aiohttp", "Starlette on uvicorn"
LIMIT = "the model and one write"
OTHERS = ["ours, plain asyncio", "ours, trio", "ours, threads"]
WORDS = {"English": " Triassic", "Chinese": "三叠纪", "thinking": " perhaps", "tool calls": "era"}
TLS, LOGGING = ", TLS", ", logging"
INTERVAL = 0.02  # 50 tokens a second
MOST_DELAY = 0.02
_DUE = re.compile(rb'"(?:delta|content)":"due ([0-9.]+)')


class Metronome:
    """Once all the streams wait, wakes each for one token at a time, and times every round."""

    def __init__(self, streams, steps):
        self.absent, self.beat, self.costs = streams, asyncio.Event(), []
        self.task = asyncio.create_task(self.run(streams, steps))

    async def run(self, streams, steps):
        while self.absent:
            await asyncio.sleep(0.01)
        for _ in range(steps + 1):
            start = time.process_time()
            self.beat.set()
            self.beat.clear()
            await asyncio.sleep(0)  # The streams have their turn before the pause starts.
            await asyncio.sleep(0.004)
            self.costs.append((time.process_time() - start) / streams)


metronome = None


async def lone(piece, streams, steps):
    global metronome
    if not (metronome and metronome.absent):
        metronome = Metronome(streams, steps)
    ours = metronome
    ours.absent -= 1
    for _ in range(steps):
        await ours.beat.wait()
        yield piece
    await ours.beat.wait()
    yield f"cost {statistics.median(ours.costs):.9f}"


async def paced(count, start):
    """Each piece carries the time at which it was due, so a late model counts as delay too."""
    for number in range(count):
        due = start + number * INTERVAL
        await asyncio.sleep(due - time.monotonic())
        yield f"due {due:.6f}"


async def burst(piece, count):
    for _ in range(count):
        yield piece


def pieces(text, thinking=str):
    script, *arguments = json.loads(text)
    if script == "paced":
        return paced(*arguments)
    make = {"thinking": thinking, "tool calls": partial(ToolCallDelta, 0)}.get(arguments[0], str)
    piece = make(WORDS[arguments[0]])
    return (lone if script == "lone" else burst)(piece, *arguments[1:])


def model(request):
    return pieces(request.message.text, Thinking)


def plain_model(request):
    _, words, count = json.loads(request.message.text)
    return (WORDS[words] for _ in range(count))


def host(name):
    allow_many_sockets()
    tls = bare.server_tls() if name.endswith(TLS) else None
    if name.endswith(LOGGING):
        logging.basicConfig(filename=os.devnull, level=logging.INFO)
    name = name.removesuffix(TLS).removesuffix(LOGGING)
    if name == AIOHTTP:
        host_aiohttp(server_peers.aiohttp_session(pieces), tls, "uvloop")
    elif name == STARLETTE:
        chain = tls and bare.tls_folder()[0] / "chain"
        run_uvicorn(server_peers.starlette_app(pieces), ssl_certfile=chain)
    elif name == LIMIT:
        run_on("uvloop", partial(server_peers.bare_server, pieces))
    elif name == ASGI:
        from jac_bindings.asgi import App

        run_uvicorn(App(model, keys=KEY))
    else:
        runtime = "uvloop" if name == OURS else name.split()[-1]
        host_ours(runtime, plain_model if runtime == "threads" else model, keys=KEY, ssl=tls)


def lone_tokens(way, port, words, streams, steps):
    with contextlib.ExitStack() as stack:
        askers = [stack.enter_context(way(port)) for _ in range(streams)]
        for asker in askers:
            asker.ask(json.dumps(["lone", words, streams, steps]))
        # One stream is read as it comes. The others' bytes wait in the kernel.
        answers = [asker.answer() for asker in reversed(askers)]
    cost = float(re.search(rb"cost ([0-9.]+)", answers[0])[1])
    return Timed(cost, {answer.count(asker.TOKEN) for answer in answers})


def replies(way, port, count, times):
    with way(port) as asker:
        start = time.perf_counter()
        for _ in range(times):
            asker.ask(json.dumps(["burst", "English", count]))
            answer = asker.answer()
        return Timed(time.perf_counter() - start, answer.count(way.TOKEN))


def delay(way, port, streams, count):
    """The 99th percentile of the time from a token being due to its arrival.

    All the streams begin within 20 ms, as real ones do not, so their first tokens do not count.
    """
    with contextlib.ExitStack() as stack, selectors.DefaultSelector() as selector:
        askers = [stack.enter_context(way(port)) for _ in range(streams)]
        start, reads = time.monotonic() + 0.2 + streams / 1000, []
        for number, asker in enumerate(askers):
            # Half as many again follow, so that no stream's ending delays a token that counts.
            asker.ask(json.dumps(["paced", count * 2, start + INTERVAL * number / streams]))
            selector.register(asker.sock, selectors.EVENT_READ)
        first, delays = start + count // 2 * INTERVAL, []
        last = first + count * INTERVAL
        while (now := time.monotonic()) < last + 4 * MOST_DELAY:
            reads += [
                (key.fileobj.recv(65536), time.monotonic()) for key, _ in selector.select(0.1)
            ]
    for data, at in reads:
        dues = map(float, _DUE.findall(data))
        delays += [at - due for due in dues if first <= due + 1e-5 < last]
    delays += [now - start] * (streams * count - len(delays))  # These never came.
    return statistics.quantiles(delays, n=100)[98]


def capacity(way, name, bench):
    """The most streams whose delay is within the limit, to about 5%. A miss gets a second try."""

    def holds(streams):
        with hosted(__name__, [name]) as ports:
            return delay(way, ports[name], streams, count) < MOST_DELAY

    low, high = 0, None
    streams, count = bench.size(1000, 5), bench.size(40, 3)
    while high is None or high - low > max(20, low / 16):
        held = holds(streams) or holds(streams)
        if bench.quick:
            return streams
        low, high = (streams, high) if held else (low, streams)
        streams = 2 * low if high is None else (low + high) // 2
    return low


def run(bench):
    allow_many_sockets()
    ways = {"JAC": (Jac, AIOHTTP, 1), "Responses": (Responses, STARLETTE, 1.3)}
    streams, steps = bench.size(200, 3), bench.size(40, 3)
    tls = bare.client_tls()
    variants = [OURS + LOGGING, OURS + TLS, AIOHTTP + TLS, STARLETTE + TLS]
    with hosted(__name__, [OURS, ASGI, AIOHTTP, STARLETTE, LIMIT, *OTHERS, *variants]) as ports:

        def compare(case, measure, names, target, **options):
            contenders = {name: partial(measure, ports[name]) for name in names}
            bench.compare(case, contenders, targets={names[1]: target}, **options)

        for label, (way, peer, target) in ways.items():
            more = [OTHERS[0], OURS + LOGGING] + [LIMIT] * (way is Responses)
            cases = [
                ("English", way, "English", [OURS, peer, *more], target),
                ("Chinese", way, "Chinese", [OURS, peer], target),
                ("thinking", way, "thinking", [OURS, peer], target),
                ("ASGI", way, "English", [ASGI, STARLETTE], None),
                ("TLS", partial(way, tls=tls), "English", [OURS + TLS, peer + TLS], None),
            ]
            if way is Jac:  # The Responses server sends no fragments of a local model's calls.
                cases.append(("tool calls", way, "tool calls", [OURS, peer], target))
            for case, asker, words, names, goal in cases:
                lone = partial(lone_tokens, asker, words=words, streams=streams, steps=steps)
                each = {"amount": 1, "unit": "tokens", "expected": {steps + 1}}
                compare(f"{label}, lone tokens, {case}", lone, names, goal, **each)
            for case, count, times, unit, names in [
                ("a burst", bench.size(100_000, 50), 1, "tokens", [OURS, peer, *OTHERS]),
                ("short replies", 20, bench.size(300, 2), "replies", [OURS, peer, OURS + LOGGING]),
            ]:
                measure = partial(replies, way, count=count, times=times)
                amount, goal = (count, 2) if unit == "tokens" else (times, None)
                compare(
                    f"{label}, {case}",
                    measure,
                    names,
                    goal,
                    amount=amount,
                    unit=unit,
                    expected=count,
                )
    for label, (way, peer, _) in ways.items():
        for name in (OURS, peer):
            if bench.wants(case := f"{label}, streams on one core, {name}"):
                bench.figure(case, capacity(way, name, bench), "streams of 50 tokens a second")
