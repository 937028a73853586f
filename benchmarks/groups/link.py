"""Files on a slow or long link, with default settings: is the link full, and is chat quick?

The client, the relay and the server each have a process. Times include the offer, the opening
of the window, the last fsync and the confirmation.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import files
from benchmarks.files import MIB
from benchmarks.hosting import KEY, hosted
from benchmarks.runtimes import host_ours
from jac_bindings.threads import connect
from jac_proto import FileDone, SendFile

FAST = 12_500_000  # 100 Mbit/s
SLOW = 4 * MIB
TWISTED = Path(__file__).parents[2] / "docs" / "examples" / "twisted_files.py"


def batch(count, mebibytes):
    return [SendFile(files.source(mebibytes), f"{number}.bin") for number in range(count)]


def model(request):
    match request.message.text.split():
        case ["send", count, mebibytes]:
            yield from batch(int(count), int(mebibytes))
    yield "ok"


def host(name):
    host_ours("threads", model, keys=KEY, files=files.here() / "received-by-server")


@contextlib.contextmanager
def server():
    with files.workplace(), hosted(__name__, ["jac"]) as ports:
        yield ports["jac"]


@contextlib.contextmanager
def relayed(port, rate, round_trip):
    """The URL of a new relay."""
    files.clear()
    command = [sys.executable, "-m", "benchmarks.relay", str(port)]
    command += ["--rate", str(rate), "--delay", str(round_trip / 2)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as relay:
        yield f"ws://127.0.0.1:{int(relay.stdout.readline())}"
        relay.communicate()


@contextlib.contextmanager
def linked(port, rate, round_trip, **options):
    """A session through a new relay."""
    with (
        relayed(port, rate, round_trip) as url,
        connect(url, api_key=KEY, files=files.here() / "received", **options) as session,
    ):
        yield session


def move(session, direction, count, mebibytes):
    """Bytes a second, for `count` files at once."""
    sources, start = batch(count, mebibytes), time.perf_counter()
    if direction == "up":
        transfers = session.send_files(sources)
    else:
        transfers = session.ask(f"send {count} {mebibytes}").result().transfers
    seconds = time.perf_counter() - start
    found = [(transfer.resumed_at, transfer.file.sha256) for transfer in transfers]
    assert found == [(0, files.digest(mebibytes))] * count
    return count * mebibytes * MIB / seconds


def chat(session):
    start = time.perf_counter()
    assert session.ask("ping").result().text == "ok"
    return time.perf_counter() - start


def fill(bench, port, direction):
    mebibytes = bench.size(256, 1)
    case = f"{direction}: {mebibytes} MiB at 100 Mbit/s, 100 ms round trip"
    if bench.wants(case):
        with linked(port, FAST, bench.size(0.1, 0.01)) as session:
            rate = move(session, direction, 1, mebibytes)
        bench.figure(case, 100 * rate / FAST, "% of the link", at_least=90)


def fill_with_twisted(bench):
    """The manual's example, which drives the bare core at both ends."""
    mebibytes = bench.size(256, 1)
    case = f"up, by the Twisted example: {mebibytes} MiB at 100 Mbit/s, 100 ms round trip"
    if not bench.wants(case):
        return
    env = {**os.environ, "JAC_API_KEY": KEY, "XDG_STATE_HOME": str(files.here() / "received")}

    def example(*words):
        words = [sys.executable, "-u", TWISTED, *words]
        return subprocess.Popen(words, env=env, stdout=subprocess.PIPE, text=True)

    round_trip = bench.size(0.1, 0.01)
    with example("serve", "0", files.here() / "twisted") as server:
        try:
            port = int(server.stdout.readline().rpartition(":")[2])
            with (
                relayed(port, FAST, round_trip) as url,
                example("send", url, files.source(mebibytes)) as client,
            ):
                assert client.stdout.readline() == "starting at 0\n"
                offered_at = time.perf_counter() - round_trip
                assert client.stdout.readline().startswith(files.digest(mebibytes))
                rate = mebibytes * MIB / (time.perf_counter() - offered_at)
        finally:
            server.terminate()
    bench.figure(case, 100 * rate / FAST, "% of the link", at_least=90)


def share(bench, port, direction, round_trip):
    mebibytes, link_rate = bench.size(12, 1), bench.size(SLOW, 4 * SLOW)
    case = f"{direction}: four files at 4 MiB/s, {round_trip * 1000:g} ms round trip"
    if not bench.wants(case):
        return
    transfers, slowest, times = set(), [], []
    started = threading.Event()

    def watch(event):
        transfers.add(event.transfer)
        started.set()
        if isinstance(event, FileDone):
            slowest.append(min(each.offset for each in transfers) if len(transfers) == 4 else 0)

    with (
        linked(port, link_rate, round_trip, on_transfer=watch) as session,
        ThreadPoolExecutor(1) as pool,
    ):
        idle = statistics.median(chat(session) for _ in range(5))
        moving = pool.submit(move, session, direction, 4, mebibytes)
        assert started.wait(30)
        while not (times and moving.done()):
            times.append(chat(session) - idle)
            time.sleep(0.02)
    bench.figure(f"{case}, throughput", 100 * moving.result() / link_rate, "% of the link")
    bench.figure(f"{case}, median added to chat", 1000 * statistics.median(times), "ms")
    bench.figure(f"{case}, most added to chat", 1000 * max(times), "ms", at_most=100)
    progress = 100 * slowest[0] / (mebibytes * MIB)
    bench.figure(f"{case}, the slowest when the first ends", progress, "% done", at_least=50)


def run(bench):
    with server() as port:
        fill_with_twisted(bench)
        for direction in "up", "down":
            fill(bench, port, direction)
            for round_trip in bench.size((0.02, 0.1), (0.02,)):
                share(bench, port, direction, round_trip)
