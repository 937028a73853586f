"""How fast the simulator runs, and how well it agrees with real sockets through the relay."""

import statistics
import time

from benchmarks.files import MIB
from benchmarks.groups import link
from jac_proto.testing import Link, Pair, Zeros, discard


def simulated(rate, round_trip):
    return Pair(link=Link(rate=rate, delay=round_trip / 2), server={"inbox": discard})


def busy(seconds):
    """The time it takes to simulate four uploads, hashed at both ends, and constant chat."""
    start = time.perf_counter()
    pair = simulated(link.FAST, 0.1)
    transfers = [pair.client.send_file(Zeros(10**11), pair.now) for _ in range(4)]
    end = pair.now + seconds
    while pair.now < end:
        assert pair.ask("ping").text == "ping"
    assert sum(each.offset for each in transfers) > 0.9 * link.FAST * (seconds - 1)
    return time.perf_counter() - start


def predict(rate, round_trip, count, mebibytes):
    """Bytes a second, as `link.move` measures them."""
    pair = simulated(rate, round_trip)
    start = pair.now
    transfers = [pair.client.send_file(Zeros(mebibytes * MIB), start) for _ in range(count)]
    pair.run_until(lambda: all(transfer.file for transfer in transfers))
    return count * mebibytes * MIB / (pair.now - start)


def run(bench):
    seconds = bench.size(60, 2)
    if bench.wants(case := f"{seconds} s of a busy 100 Mbit/s link"):
        taken = statistics.median(busy(seconds) for _ in range(bench.rounds))
        bench.figure(case, taken, "s", at_most=6)

    cases = {
        "one file at 100 Mbit/s, 100 ms round trip": (link.FAST, 0.1, 1, bench.size(64, 1)),
        "four files at 4 MiB/s, 20 ms round trip": (link.SLOW, 0.02, 4, 6),
        # Here the window's opening decides the result, and the link's rate does not.
        "a short file at 100 Mbit/s, 300 ms round trip": (link.FAST, 0.3, 1, 16),
    }
    with link.server() as port:
        for case in filter(bench.wants, list(cases)[: bench.size(None, 1)]):
            rate, round_trip, count, mebibytes = cases[case]
            with link.linked(port, rate, round_trip) as session:
                real = link.move(session, "up", count, mebibytes)
            predicted = predict(*cases[case])
            bench.figure(f"{case}, relay", real / MIB, "MiB/s")
            bench.figure(f"{case}, simulator", predicted / MIB, "MiB/s")
            bench.figure(f"{case}, difference", 100 * abs(predicted / real - 1), "%", at_most=10)
