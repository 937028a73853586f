"""How fast the simulator runs, and how well it agrees with real sockets through the relay."""

import contextlib
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import files
from benchmarks.files import MIB
from benchmarks.groups import link
from benchmarks.hosting import KEY
from jac_bindings.threads import connect
from jac_proto.testing import Link, Pair, Zeros, discard


def busy(seconds):
    """The time it takes to simulate four uploads, hashed at both ends, and constant chat."""
    start = time.perf_counter()
    pair = Pair(link=Link(rate=link.FAST, delay=0.05), server={"inbox": discard})
    transfers = [pair.client.send_file(Zeros(10**11), pair.now) for _ in range(4)]
    end = pair.now + seconds
    while pair.now < end:
        assert pair.ask("ping").text == "ping"
    assert sum(each.offset for each in transfers) > 0.9 * link.FAST * (seconds - 1.5)
    return time.perf_counter() - start


def predicted(rate, round_trip, sizes):
    """The seconds that each session takes to upload its mebibytes, when all start together."""
    shared = Link(rate=rate, delay=round_trip / 2)
    pairs = [Pair(link=shared, server={"inbox": discard}) for _ in sizes]
    start, times = pairs[0].now, []
    transfers = [
        pair.client.send_file(Zeros(size * MIB), start)
        for pair, size in zip(pairs, sizes, strict=True)
    ]
    for transfer in transfers:  # The smallest comes first.
        pairs[0].run_until(lambda: transfer.file)  # noqa: B023
        times.append(pairs[0].now - start)
    return times


def measured(port, rate, round_trip, sizes):
    """The same, on real sockets."""

    def upload(session, source):
        start = time.perf_counter()
        assert session.send_files([source])[0].file
        return time.perf_counter() - start

    sources = [files.source(size) for size in sizes]
    with (
        link.relayed(port, rate, round_trip) as url,
        contextlib.ExitStack() as stack,
        ThreadPoolExecutor(len(sizes)) as pool,
    ):
        inbox = files.here() / "received"
        sessions = [stack.enter_context(connect(url, api_key=KEY, files=inbox)) for _ in sizes]
        return list(pool.map(upload, sessions, sources))


def run(bench):
    seconds = bench.size(60, 2)
    if bench.wants(case := f"{seconds} s of a busy 100 Mbit/s link"):
        taken = statistics.median(busy(seconds) for _ in range(bench.rounds))
        bench.figure(case, taken, "s", at_most=6)

    two = bench.size((24, 48), (1, 2))
    cases = {
        "two sessions at 4 MiB/s, 50 ms round trip": (link.SLOW, 0.05, two),
        # Here the window's opening decides the result, and the link's rate does not.
        "a short file at 100 Mbit/s, 300 ms round trip": (link.FAST, 0.3, [16]),
    }
    with link.server() as port:
        for case in filter(bench.wants, list(cases)[: bench.size(None, 1)]):
            times = zip(predicted(*cases[case]), measured(port, *cases[case]), strict=True)
            worst = max(abs(ours / real - 1) for ours, real in times)
            bench.figure(f"{case}, difference from real sockets", 100 * worst, "%", at_most=10)
