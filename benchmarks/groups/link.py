"""Files on a slow or long link, with default settings: is the link full, and is chat quick?

The client, the relay and the server each have a process. Times include the offer, the opening
of the window, the last fsync and the confirmation.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import files
from benchmarks.files import MIB
from benchmarks.hosting import KEY, hosted
from benchmarks.runtimes import host_ours
from jac_bindings.threads import connect
from jac_proto import SendFile

FAST = 12_500_000  # 100 Mbit/s
SLOW = 4 * MIB
THIN = 32_000  # 256 kbit/s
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
def linked(port, rate, round_trip):
    """A session through a new relay."""
    with (
        relayed(port, rate, round_trip) as url,
        connect(url, api_key=KEY, files=files.here() / "received") as session,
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


def chats_beside(port, rate, round_trip, sources):
    """For each chat during an upload of `sources`: when it began, and what the upload added."""
    with linked(port, rate, round_trip) as session, ThreadPoolExecutor(1) as pool:
        idle = statistics.median(chat(session) for _ in range(3))
        start, chats = time.perf_counter(), []
        moving = pool.submit(session.send_files, sources)
        while not (chats and moving.done()):
            chats.append((time.perf_counter() - start, chat(session) - idle))
            time.sleep(0.02)
        assert all(transfer.file for transfer in moving.result())
    return chats


def four_files(bench, port):
    if bench.wants(case := "most added to chat by four files at 4 MiB/s, 100 ms round trip"):
        sources = batch(4, bench.size(12, 1))
        chats = chats_beside(port, bench.size(SLOW, FAST), bench.size(0.1, 0.01), sources)
        bench.figure(case, 1000 * max(added for _, added in chats), "ms", at_most=100)


def thin_link(bench, port):
    if bench.wants(case := "most added to chat by a file at 256 kbit/s, 100 ms round trip"):
        source = SendFile(bytes(bench.size(800_000, 8000)), "thin.bin")
        chats = chats_beside(port, THIN, bench.size(0.1, 0.01), [source])
        first = max(added for at, added in chats if at < 2)
        later = max((added for at, added in chats if at >= 2), default=0)
        bench.figure(f"{case}, in the first 2 s", 1000 * first, "ms", at_most=1500)
        bench.figure(f"{case}, afterwards", 1000 * later, "ms", at_most=250)


def run(bench):
    with server() as port:
        fill(bench, port, "up")
        fill_with_twisted(bench)
        four_files(bench, port)
        thin_link(bench, port)
