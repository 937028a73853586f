"""Draws the manual's chart from saved results: python -m benchmarks.chart OUT.png FILE.json..."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.gateways import RUST

# A label, and the group, case and peers of its row. The bar is for the fastest of those peers, and
# is left out if none of them ran. A later file outranks an earlier one.
STARLETTE = "Starlette on uvicorn"
BARS = [
    ("Responses client / openai", "tokens", "Responses, English, uvloop", "openai"),
    ("Responses client / aiohttp", "tokens", "Responses, English, uvloop", "aiohttp"),
    (
        "Responses WebSocket / openai",
        "tokens",
        "Responses over WebSocket, English, uvloop",
        "openai",
    ),
    ("JAC client / websockets", "tokens", "JAC, English, uvloop", "websockets"),
    ("JAC client / aiohttp", "tokens", "JAC, English, uvloop", "aiohttp"),
    ("JAC server / aiohttp", "servers", "JAC, lone tokens, English", "aiohttp"),
    ("Responses server / Starlette", "servers", "Responses, lone tokens, English", STARLETTE),
    ("Gateway, 342 KB / Rust", "gateway", "an agent's request of 342 KB", *RUST),
    ("Gateway, a token / Rust", "gateway", "a token on 50 streams, English", *RUST),
    ("Tool round trip / websockets", "round_trip", "asyncio, an async tool", "websockets"),
    ("Download / picows", "transfer", "both ends, down", "picows"),
    ("Upload / picows", "transfer", "both ends, up", "picows"),
]


def main(picture, *reports):
    rows = [row for name in reports for row in json.loads(Path(name).read_text())["rows"]]
    ratios = {(row["group"], row["case"]): row.get("ratios") for row in rows}
    axes = (figure := Figure((8, 4.6), layout="constrained")).subplots()
    for label, group, case, *peers in reversed(BARS):
        row = ratios[group, case]
        if not (ran := [row[peer] for peer in peers if peer in row]):
            continue
        ratio = min(ran, key=lambda ratio: ratio["median"])
        median, target = ratio["median"], ratio["target"] or 0
        axes.barh(label, median, color="#2a7f62" if median >= target else "#c8742b")
        if target:
            axes.plot(target, label, "k|", markersize=16)
        axes.text(max(median, target) + 0.15, label, f"{median:.1f}x", va="center")
    axes.axvline(1, color="grey", linewidth=0.8, linestyle=":")
    axes.set_xlabel("Our speed over the peer's. A tick marks the target; orange is a miss.")
    axes.margins(x=0.11)
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
