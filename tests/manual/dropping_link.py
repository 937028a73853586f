"""Drops a real link under TLS, again and again, and checks that the session loses nothing.

    python -m tests.manual.dropping_link answer
    python -m tests.manual.dropping_link stress --cuts 300

`answer` streams for 60 seconds with a drop every 10, under each server and with the default limits.
Its cases run side by side. `stress` cuts at random during turns, tools and transfers both ways, on
each runtime in turn, to bring out races.
"""

import argparse
import contextlib
import itertools
import logging
import ssl
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

import trustme

from benchmarks.relay import Relay
from jac_bindings import threads
from jac_bindings.asgi import App
from jac_proto import (
    AssistantChunk,
    Limits,
    MemoryInbox,
    Reconnected,
    SendFile,
    ToolCall,
    ToolResult,
)
from jac_proto.limits import GIB
from tests.bindings.asgi_hosts import hosted
from tests.bindings.runtimes import RUNTIMES, Asyncio, Awaitable, leftovers
from tests.bindings.support import KEY, silence

WORDS_A_SECOND = 50
CUTS = {
    "loud": Relay.cut,
    "one-sided": lambda relay: relay.cut(tell_server=False),
    "silent": silence,
}
AUTHORITY = trustme.CA()
CERTIFICATE = AUTHORITY.issue_cert("127.0.0.1")
SERVER_TLS = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
CERTIFICATE.configure_cert(SERVER_TLS)
CLIENT_TLS = ssl.create_default_context()
AUTHORITY.configure_trust(CLIENT_TLS)


class Uvloop(Asyncio):
    def run(self, function):
        import uvloop

        uvloop.run(function())


@contextlib.contextmanager
def under_uvicorn(model, **options):
    with (
        CERTIFICATE.private_key_and_cert_chain_pem.tempfile() as pem,
        hosted(App(model, **options), "uvicorn", ssl_certfile=pem) as server,
    ):
        yield server
        time.sleep(1)  # uvicorn 0.59 raises if it is stopped while it answers a peer's Close.


def under_serve(model, **options):
    return threads.serve(model, ssl=SERVER_TLS, **options)


def long_answer(serve, cut, seconds, period):
    words, runs, pauses = [f"{n} " for n in range(int(seconds * WORDS_A_SECOND))], [], []
    over = threading.Event()

    def model(request):
        runs.append(start := time.monotonic())
        for number, word in enumerate(words):
            time.sleep(max(0, start + number / WORDS_A_SECOND - time.monotonic()))
            yield word

    def drop():
        for _ in range(int(seconds / period) - 1):
            if not over.wait(period):
                cut(relay)

    with (
        serve(model, keys=KEY) as server,
        Relay(server.port, delay=0.025) as relay,
        threads.connect(f"wss://127.0.0.1:{relay.port}", api_key=KEY, ssl=CLIENT_TLS) as session,
        ThreadPoolExecutor(2) as pool,
    ):
        events, text, last = pool.submit(list, session.events()), "", time.monotonic()
        pool.submit(drop)
        try:
            for event in session.ask("go"):
                text += event.content if isinstance(event, AssistantChunk) else ""
                pauses.append(-last + (last := time.monotonic()))
        finally:
            over.set()
            session.close()
            relay.cut()
    resumes = events.result()
    assert text == "".join(words) and len(runs) == 1
    assert set(resumes) == {Reconnected(resumed=True)}
    return f"whole from one run, {len(resumes)} resumes, longest pause {max(pauses):.2f} s"


def answer(seconds, period):
    cases = list(itertools.product((under_serve, under_uvicorn), CUTS))
    with leftovers(), ThreadPoolExecutor(len(cases)) as pool:
        results = pool.map(lambda case: long_answer(case[0], CUTS[case[1]], seconds, period), cases)
        for (serve, cut), result in zip(cases, results, strict=True):
            print(f"{serve.__name__}, {cut}: {result}", flush=True)


async def storm(rt, serve, cuts, seed):
    """Runs turns and uploads side by side until the link has been cut `cuts` times."""
    random, counts, over = Random(seed), Counter(), threading.Event()
    data, text = random.randbytes(300_000), "".join(f"{n} " for n in range(300))
    there, here = MemoryInbox(2 * GIB), MemoryInbox(2 * GIB)

    def model(request):
        counts["runs"] += 1
        if isinstance(request.conversation[-1], ToolResult):
            yield SendFile(data, f"{counts['runs']}.bin")
            yield from text.partition("150")
        else:
            yield from text
            yield ToolCall("pay")

    def pay():
        counts["paid"] += 1

    def key():
        counts["dials"] += 1
        return KEY

    def drop(port):
        for _ in range(cuts):
            dials = counts["dials"]
            time.sleep(random.random() ** 2 * 0.08)
            relay.target = 0 if random.random() < 0.05 else port  # The relay then hangs up.
            random.choices(list(CUTS.values()), (10, 10, 1))[0](relay)
            counts["cuts"] += 1
            deadline = time.monotonic() + 1
            while counts["dials"] == dials and time.monotonic() < deadline:
                if over.wait(0.001):
                    return
            time.sleep(0.002)
            relay.target = port
        over.set()

    async def turns():
        while not over.is_set():
            assert (await session.ask("go").result()).text == text * 2
            counts["turns"] += 1

    async def uploads():
        while not over.is_set():
            await session.send_file(data, f"{counts['uploads']}.bin")
            counts["uploads"] += 1

    limits = Limits(probe_timeout=0.5, head_timeout=0.5, connect_timeout=0.5, max_reconnects=100)
    options = {"api_key": key, "ssl": CLIENT_TLS, "tools": [pay], "files": here, "limits": limits}
    async with serve(model, keys=KEY, files=there) as server:
        with Relay(server.port) as relay, ThreadPoolExecutor(1) as pool:
            async with rt.connect(f"wss://127.0.0.1:{relay.port}", **options) as session:
                first, dropping = session.ready.session_id, pool.submit(drop, server.port)
                try:
                    await rt.gather(turns, uploads)
                finally:
                    over.set()
                dropping.result()
                assert session.ready.session_id == first
    assert counts["runs"] == 2 * counts["paid"] == 2 * counts["turns"]
    assert (len(here.files), len(there.files)) == (counts["turns"], counts["uploads"])
    assert all(file.data == data for file in here.files + there.files)
    print(dict(counts), flush=True)


def stress(cuts, seed, names):
    sys.setswitchinterval(1e-4)  # Threads then change places in many more ways.
    errors = logging.Handler(logging.WARNING)
    errors.emit = (logged := []).append
    logging.getLogger("jac_proto").addHandler(errors)
    for name in names:
        rt = {**RUNTIMES, "uvloop": Uvloop, "uvicorn": RUNTIMES["threads"]}[name]()

        def serve(model, name=name, rt=rt, **options):
            if name == "uvicorn":
                return Awaitable(under_uvicorn(model, **options))
            return rt.serve(model, ssl=SERVER_TLS, **options)

        print(name, end=": ")
        with leftovers():
            rt.run(lambda rt=rt, serve=serve: storm(rt, serve, cuts, seed))
        assert not logged, [errors.format(record) for record in logged]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("check", choices=["answer", "stress"])
    parser.add_argument("--seconds", type=float, default=60, help="the length of the answer")
    parser.add_argument("--period", type=float, default=10, help="seconds between its drops")
    parser.add_argument("--cuts", type=int, default=300, help="for each runtime, under stress")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--on", nargs="+", default=[*RUNTIMES, "uvloop", "uvicorn"])
    args = parser.parse_args()
    logging.getLogger("asyncio").setLevel(logging.ERROR)  # It warns of uvicorn's last writes.
    if args.check == "answer":
        answer(args.seconds, args.period)
    else:
        stress(args.cuts, args.seed, args.on)


if __name__ == "__main__":
    main()
