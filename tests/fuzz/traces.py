"""Traces: any bytes are refused with TraceError, or can be shown safely and replayed."""

import contextlib
from pathlib import Path

from jac_bindings.cli.terminal import printable
from jac_bindings.cli.trace import json_lines, mermaid, timeline
from jac_proto import MemorySource, SendFile, Thinking, ToolCall, TraceError, TraceReader, Usage
from jac_proto.testing import replay, script
from tests.traces import ROLES, Recorded, dig, joined, records


def _seeds():
    model = script(
        [Thinking("a"), ToolCall("dig", {"era": "b"})], ["c", Usage(1), SendFile(b"d", "e")]
    )
    pair = Recorded(model, tools=[dig], files=True)
    pair.ask("f", [pair.upload(MemorySource("g", b"h"))])
    pair.client.end(pair.now)
    pair.run(1)
    for role in ROLES:  # The simulator's idle timers would take most of the mutations.
        yield joined(record for record in records(pair.trace(role)) if record.kind != "timer")


SEEDS = [*_seeds(), (Path(__file__).parents[1] / "session/version-2.jactrace").read_bytes()]


def run(data: bytes) -> None:
    read = []
    with contextlib.suppress(TraceError):
        read.extend(TraceReader(data))
    for show in (timeline, json_lines, mermaid):
        for line in show(read):
            assert printable(line) == line and "\n" not in line
    with contextlib.suppress(TraceError):
        assert replay(data).records <= len(read)
