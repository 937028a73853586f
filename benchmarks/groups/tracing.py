"""What recording costs on streamed chunks, with the trace going to a real file."""

import itertools
import json
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.groups import chat, chat_server
from benchmarks.harness import Timed
from benchmarks.hosting import KEY, hosted
from benchmarks.runtimes import host_ours
from benchmarks.runtimes import run as run_on
from jac_bindings.asyncio import connect
from jac_proto import AssistantChunk, TraceReader

SHAPES = ("100-byte chunks", "Chinese and emoji, raw")


def host(name):
    if name == "prepared":
        return chat.host("plain")
    host_ours("asyncio", chat_server.async_model, keys=KEY, traces=name or None)


def read(url, question, paths=None):
    """Counts the chunks that arrive. With `paths`, a trace has to hold them all."""
    path = next(paths) if paths else None

    async def main():
        async with connect(url, api_key=KEY, trace=path) as session:
            start, count = time.perf_counter(), 0
            async for event in session.ask(question):
                count += type(event) is AssistantChunk
            return Timed(time.perf_counter() - start, count)

    timed = run_on("asyncio", main)
    if path:
        heard = [r.fields["messages"] for r in TraceReader(path.read_bytes()) if r.kind == "in"]
        assert sum("assistant.chunk" in text for run in heard for text in run) == timed.result
        path.unlink()
    return timed


def run(bench):
    count = bench.size(200_000, 500)

    def compare(case, traced, plain):
        if not bench.wants(case):
            return
        plain()  # The server prepares its bytes.
        contenders = {"traced": traced, "not traced": plain}
        rates = bench.compare(case, contenders, amount=count, unit="chunks", expected=count)
        cost = 100 * (rates["not traced"] / rates["traced"] - 1)
        bench.figure(f"{case}, time added by tracing", cost, "%", at_most=25)

    with (
        tempfile.TemporaryDirectory() as folder,
        hosted(__name__, ["prepared", "", folder]) as ports,
    ):
        url = f"ws://127.0.0.1:{ports['prepared']}"
        paths = (Path(folder, f"client-{number}") for number in itertools.count())
        for shape in SHAPES:
            plain = partial(read, url, json.dumps([shape, count]))
            compare(f"connect, {shape}", partial(plain, paths), plain)
        question = json.dumps([count, "English", "content"])
        compare(
            "serve, 100-byte chunks",
            *(partial(chat_server.collect, ports[name], None, question) for name in (folder, "")),
        )
