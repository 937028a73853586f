"""Draws the manual's chart from saved results: python -m benchmarks.chart OUT.png FILE.json..."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

# A label, and the group, case and peer of its row. A later file outranks an earlier one.
BARS = [
    ("Responses client / openai", "responses", "core: 200-byte events, 64 KiB reads", "openai"),
    ("Canonical JSON / rfc8785", "uai", "Canonical JSON, six profiles, 1 KB each", "rfc8785"),
    (
        "Responses server / Starlette",
        "servers",
        "Responses, lone tokens, English",
        "Starlette on uvicorn",
    ),
    ("JAC server / aiohttp", "servers", "JAC, lone tokens, English", "aiohttp"),
    ("JAC client / websockets", "chat", "100-byte chunks", "websockets + json"),
    ("SSE / httpx-sse", "sse", "200-byte events, 64 KiB reads", "httpx-sse"),
    ("JAC client / aiohttp", "chat", "100-byte chunks", "aiohttp + json"),
    (
        "UAI-1 parsing / pydantic",
        "uai",
        "Parse with the schema check, six profiles, minified",
        "pydantic",
    ),
    ("Download / websockets", "transfer", "both ends, down", "websockets"),
    ("Upload / websockets", "transfer", "both ends, up", "websockets"),
    ("Tool round trip / websockets", "round_trip", "asyncio, an async tool", "websockets"),
    ("JAC client / picows + msgspec", "chat", "100-byte chunks", "picows + msgspec"),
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
