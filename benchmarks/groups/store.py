"""The CPU of stored and background responses, and how it grows at ten times the size. Needs Linux.

Each link of a chain brings 2.5 KB of the user's text. The client and the server use the same
runtime. A cold worker is a new process on the same SQLite file, which has not seen the chain.
"""

import tempfile
from functools import partial

from benchmarks import agent
from benchmarks.growth import UNREAD, Meter, each, entered, play, serving, settled
from benchmarks.hosting import KEY
from benchmarks.runtimes import RUNTIMES
from jac_proto.responses import Delta

WORDS = agent.text(2500, "link")
SETTINGS = [(runtime, kind) for runtime in RUNTIMES for kind in ("memory", "SQLite")]


def client_of(binding, server):
    return entered(binding.Responses(f"http://127.0.0.1:{server.port}", api_key=KEY))


async def chains(binding, meter, server, start_worker, usual, rounds):
    async def link(client, previous, model=None):
        asked = client.create(model=model, input=WORDS, previous_response_id=previous)
        return await settled(asked)

    async with client_of(binding, server) as client:
        ends = {}
        for length in usual, 10 * usual:
            chain = [None]
            with meter("create, the mean over a chain", length, server, length):
                for _ in range(length):
                    chain.append((await link(client, chain[-1], UNREAD)).id)
            ends[length] = chain
        for length, (*_, last) in [*ends.items()] * rounds:
            with meter("continue, with a model that reads it all", length, server):
                response = await link(client, last)
            assert response.text.startswith(f"{2 * length + 1}:")
            with meter("retrieve", length, server):
                assert (await settled(client.retrieve(response.id))).text == response.text
            with meter("list all items", length, server):
                items = await settled(client.input_items(response.id))
            assert agent.texts(items) == [WORDS, "Noted."] * length + [WORDS]
            with meter("delete the last link", length, server):
                await settled(client.delete(response.id))
        for _ in range(min(2, rounds) if start_worker else 0):
            with start_worker() as worker:
                async with client_of(binding, worker) as other:
                    await link(other, (await link(other, None)).id)
                    for length, chain in ends.items():
                        with meter("continue on a cold worker", length, worker):
                            response = await link(other, chain[-1])
                        assert response.text.startswith(f"{2 * length + 1}:")
        for length, (_, *chain) in ends.items():
            with meter("delete, the mean over a chain", length, server, length):
                for response_id in chain:
                    await settled(client.delete(response_id))


async def streams(binding, meter, server, start_worker, usual, rounds):
    async with client_of(binding, server) as client:
        for count in (usual, 10 * usual) * rounds:
            words = f"Recite {count} English"
            tokens = ["1:", *agent.answer([words])[1:]]
            for case, background in ("in the foreground", False), ("in the background", True):
                with meter(case, count, server):
                    events = await each(client.stream(input=words, background=background))
                deltas = [event for event in events if isinstance(event, Delta)]
                assert [event.delta for event in deltas] == tokens
            for case, had in ("resumed at its start", 1), ("resumed for ten tokens", count - 10):
                after = deltas[had - 1].data["sequence_number"]
                with meter(case, count, server):
                    rest = await each(client.resume(events[-1].response.id, after))
                assert [event.delta for event in rest if isinstance(event, Delta)] == tokens[had:]


def run(bench):
    for name, scenario, usual in [
        ("a chain of 100", chains, bench.size(100, 2)),
        ("a stream of 1,000 tokens", streams, bench.size(1000, 20)),
    ]:
        for runtime, kind in bench.size(SETTINGS, [("asyncio", "SQLite")]):
            if not bench.wants(part := f"{name}, {kind}, {runtime}"):
                continue
            with tempfile.TemporaryDirectory() as folder:
                store = f"{folder}/responses.sqlite" if kind == "SQLite" else kind
                start, meter = partial(serving, runtime, store), Meter()
                with start() as server:
                    shared = start if kind == "SQLite" else None
                    play(runtime, scenario, meter, server, shared, usual, bench.rounds)
            meter.report(bench, part)
