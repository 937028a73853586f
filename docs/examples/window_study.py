"""Compares window policies on five simulated links, in one picture and one table.

    python window_study.py PLOT.png [SECONDS]

Needs matplotlib. Each upload runs for SECONDS (30 by default, and at least 8). The table's
throughput, later delay and fairness leave out the first 3 seconds.
"""

import math
import sys

from matplotlib.figure import Figure

from jac_proto import AdaptiveWindow, FixedWindow
from jac_proto.testing import Link, Pair, Zeros, discard

MBIT = 125_000
EVERY = 0.05
START = 3


class RateWindow:
    """Holds 1.5 times what was written in the shortest round trip: the obvious thing to try."""

    def __init__(self):
        self.size, self.shortest, self.written, self.since = 256 * 1024, math.inf, 0, None

    def on_round_trip(self, seconds, now):
        self.shortest = min(self.shortest, seconds)

    def on_written(self, count, now):
        self.written += count
        if self.since is None:
            self.written, self.since = 0, now
        elif now - self.since > 2 * self.shortest:
            self.size = max(1.5 * self.shortest * self.written / (now - self.since), 4096)
            self.written, self.since = 0, now


POLICIES = {
    "fixed 64 KiB": lambda: FixedWindow(64 * 1024),
    "fixed 2 MiB": lambda: FixedWindow(2048 * 1024),
    "by rate": RateWindow,
    "adaptive": AdaptiveWindow,
}


def scenes(seconds):
    """For each: the number of sessions, and their link. Every round trip is 100 ms."""
    return {
        "256 kbit/s": (1, {"rate": 0.256 * MBIT}),
        "100 then 10 Mbit/s": (1, {"rate": {0: 100 * MBIT, seconds / 2: 10 * MBIT}}),
        "steady 50 Mbit/s": (1, {"rate": 50 * MBIT}),
        "1% loss": (1, {"rate": 50 * MBIT, "loss": 0.01}),
        "four sessions, 20 Mbit/s": (4, {"rate": 20 * MBIT}),
    }


def study(policy, sessions, link, seconds):
    """Each session's samples, from when the last has joined. They join a second apart."""
    link, pairs = Link(delay=0.05, **link), []
    for number in range(sessions):
        if number:
            pairs[0].run(1)
        pairs.append(pair := Pair(link=link, server={"inbox": discard, "window": policy()}))
        pair.client.send_file(Zeros(10**11), pair.now)
    samples = [pair.sample(EVERY) for pair in pairs]
    pair.run(seconds)
    count = len(samples[0])
    # A chat that is sent at the end still has to come back.
    pair.run_until(
        lambda: not math.isnan(samples[-1][count - 1]["chat_delay"]) or pair.client.closed
    )
    return [rows[:count] for rows in samples]


def mbits(rows):
    return (
        (rows[-1]["bytes_up"] - rows[0]["bytes_up"]) / (rows[-1]["time"] - rows[0]["time"]) / MBIT
    )


def summary(samples):
    settled = round(START / EVERY)
    rates = [mbits(rows[settled:]) for rows in samples]
    delays = [row["chat_delay"] for row in samples[-1]]
    fairness = sum(rates) ** 2 / (len(rates) * sum(rate**2 for rate in rates))  # Jain's index
    return sum(rates), max(delays[:settled]), max(delays[settled:]), fairness


def draw(top, bottom, samples, **style):
    second, tenth = round(1 / EVERY), len(samples[0]) // 10
    edges = range(0, len(samples[0]) + 1, tenth)
    for rows in samples:
        rates = [mbits(rows[edge : edge + tenth + 1]) for edge in edges[:-1]]
        top.stairs(rates, [edge * EVERY for edge in edges], baseline=None, **style)
    delays = [max(row["chat_delay"], 0.001) for row in samples[-1]]
    # The worst of each half second, since that is what a person notices.
    steps = range(0, len(delays), second // 2)
    worst = [max(delays[step : step + second // 2]) for step in steps]
    return bottom.plot([step * EVERY for step in steps], worst, **style)[0]


def main(path, seconds=30):
    seconds = float(seconds)
    figure = Figure(figsize=(15, 6), layout="constrained")
    tops, bottoms = figure.subplots(2, 5, sharex=True)
    print(f"{'':40}Mbit/s  most added to chat, s  fairness\n{'':48}at first    later")
    for (scene, setup), top, bottom in zip(scenes(seconds).items(), tops, bottoms, strict=True):
        lines = []
        for number, (name, policy) in enumerate(POLICIES.items()):
            samples = study(policy, *setup, seconds)
            width = 2 if policy is AdaptiveWindow else 1
            lines.append(draw(top, bottom, samples, color=f"C{number}", linewidth=width))
            print(
                f"{scene:<26}{name:<12}",
                "{:7.2f} {:9.2f} {:8.2f} {:13.3f}".format(*summary(samples)),
            )
        top.set(title=scene, ylim=(0, None))
        bottom.set(xlabel="simulated seconds", yscale="log", ylim=(0.001, 100), xlim=(0, seconds))
        bottom.yaxis.set_major_formatter("{x:g}")
        bottom.grid(axis="y")
    tops[0].set(ylabel="each session's upload (Mbit/s)")
    bottoms[0].set(ylabel="added to a chat (s)")
    figure.legend(lines, POLICIES, loc="outside upper center", ncols=len(POLICIES))
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3) or (sys.argv[2:] and not float(sys.argv[2]) >= 8):
        sys.exit(__doc__)
    main(*sys.argv[1:])
