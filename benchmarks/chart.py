"""Draws the manual's chart from saved results: python -m benchmarks.chart OUT.png FILE.json..."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

# A label, and the group, case and peer of its row. A later file outranks an earlier one.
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
    ("Gateway / nginx", "gateway", "lone tokens to a Responses client", "nginx"),
    ("Tool round trip / websockets", "round_trip", "asyncio, an async tool", "websockets"),
    ("Download / picows", "transfer", "both ends, down", "picows"),
    ("Upload / picows", "transfer", "both ends, up", "picows"),
]


def main(picture, *reports):
    rows = [row for name in reports for row in json.loads(Path(name).read_text())["rows"]]
    ratios = {(row["group"], row["case"]): row.get("ratios") for row in rows}
    axes = (figure := Figure((8, 4.6), layout="constrained")).subplots()
    for label, group, case, peer in reversed(BARS):
        ratio = ratios[group, case][peer]
        colour = "#2a7f62" if ratio["median"] >= ratio["target"] else "#c8742b"
        axes.barh(label, ratio["median"], color=colour)
        axes.plot(ratio["target"], label, "k|", markersize=16)
        axes.text(
            max(ratio["median"], ratio["target"]) + 0.15,
            label,
            f"{ratio['median']:.1f}x",
            va="center",
        )
    axes.axvline(1, color="grey", linewidth=0.8, linestyle=":")
    axes.set_xlabel("Our speed over the peer's. A tick marks the target; orange is a miss.")
    axes.margins(x=0.11)
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
