"""What recording costs on streamed chunks, with the trace going to a real file."""

import itertools
import json
import tempfile
import time
from functools import cache, partial
from pathlib import Path

from benchmarks import bare
from benchmarks.asking import Jac
from benchmarks.groups import servers
from benchmarks.harness import Timed
from benchmarks.hosting import KEY, hosted
from benchmarks.runtimes import host_ours
from benchmarks.runtimes import run as run_on
from jac_bindings.asyncio import connect
from jac_proto import AssistantChunk, TraceReader

PIECES = {
    "English": "a streamed piece of plain English ",
    "Chinese": "这是一块三叶虫化石，来自寒武纪🙂",
}


@cache
def prepared(question):
    count, script = json.loads(question)
    chunk = {"type": "assistant.chunk", "delta": {"content": PIECES[script]}}
    texts = [json.dumps(chunk | {"seq": seq + 1}, ensure_ascii=False) for seq in range(count)]
    return b"".join(map(bare.text_frame, [*texts, '{"type":"assistant.done"}']))


def answer(peer, message):
    if message["type"] == "user.message":
        peer.sock.sendall(prepared(message["content"]))


def host(name):
    if name == "prepared":
        return bare.serve(answer)
    host_ours("asyncio", servers.model, keys=KEY, traces=name or None)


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
        bench.compare(case, contenders, amount=count, unit="chunks", expected=count)
        cost = 100 / bench.rows[-1]["ratios"]["not traced"]["median"] - 100
        bench.figure(f"{case}, time added by tracing", cost, "%", at_most=25)

    with (
        tempfile.TemporaryDirectory() as folder,
        hosted(__name__, ["prepared", "", folder]) as ports,
    ):
        url = f"ws://127.0.0.1:{ports['prepared']}"
        paths = (Path(folder, f"client-{number}") for number in itertools.count())
        for script in PIECES:
            plain = partial(read, url, json.dumps([count, script]))
            compare(f"connect, {script} chunks", partial(plain, paths), plain)
        compare(
            "serve, English chunks",
            *(partial(servers.replies, Jac, ports[name], count, 1) for name in (folder, "")),
        )
