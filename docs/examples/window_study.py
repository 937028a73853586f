"""Compares window policies in the simulator, on a link whose rate changes.

    python window_study.py PLOT.png [SECONDS]

Needs matplotlib. Four uploads run beside a chat, for SECONDS (2 or more) at each rate.
"""

import sys
from statistics import median

from matplotlib.figure import Figure

from jac_proto import AdaptiveWindow, FixedWindow
from jac_proto.testing import Link, Pair, Zeros, discard

MBIT = 125_000
RATES = [20, 100, 10]  # Mbit/s, one after another
ROUND_TRIP = 0.05
STEP = 0.5
POLICIES = {
    "fixed 64 KiB": lambda: FixedWindow(64 * 1024),
    "fixed 1 MiB": lambda: FixedWindow(1024 * 1024),
    "adaptive": AdaptiveWindow,
}


def study(window, seconds):
    """The throughput in each step, and the delay that the files add to each chat, with times."""
    pair = Pair(link=Link(delay=ROUND_TRIP / 2), server={"inbox": discard, "window": window})
    files = [pair.client.send_file(Zeros(10**11), pair.now) for _ in range(4)]
    start, rates, delays = pair.now, [], []

    def answered():  # The simulator calls this at each event, so the rate changes on time.
        pair.link.rate = RATES[min(int((pair.now - start) / seconds), len(RATES) - 1)] * MBIT
        return turn.ended

    while (began := pair.now - start) < len(RATES) * seconds:
        before = sum(file.offset for file in files)
        while (asked := pair.now - start) < began + STEP:
            turn = pair.client.send_message("ping", pair.now)
            pair.run_until(answered)
            delays.append((asked, 1000 * (pair.now - start - asked - ROUND_TRIP)))
        moved = sum(file.offset for file in files) - before
        rates.append(((began + asked) / 2, moved / (asked - began) / MBIT))
    return rates, delays


def main(path, seconds=10):
    seconds = float(seconds)
    figure = Figure(figsize=(8, 5.5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True)
    edges = [seconds * number for number in range(len(RATES) + 1)]
    top.stairs(RATES, edges, fill=True, color="0.9", label="the link's rate")
    for name, policy in POLICIES.items():
        rates, delays = study(policy(), seconds)
        top.plot(*zip(*rates, strict=True), label=name)
        bottom.plot(*zip(*delays, strict=True))
        for phase, rate in enumerate(RATES):
            got, added = [
                median(value for at, value in points if at // seconds == phase)
                for points in (rates, delays)
            ]
            print(f"{name:<13} on {rate:>3} Mbit/s: {got:5.1f} Mbit/s, chat +{added:.0f} ms")
    top.set(title="Four uploads and a chat, 50 ms round trip", ylabel="throughput (Mbit/s)")
    top.legend()
    bottom.set(xlabel="simulated seconds", ylabel="added to a chat (ms)", xlim=(0, edges[-1]))
    bottom.set_ylim(bottom=0)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
