"""The CPU that long conversations take, and how it grows at ten times the size. Needs Linux.

Each earlier turn has a tool round of 3 KB, so 100 turns are about as large as an agent's request.
The client and the plain model's server use the same runtime. The gateway is `jac-proto serve`.
"""

import time
from functools import cache, partial

import httpx2
import openai

from benchmarks import agent
from benchmarks.gateways import MOCK, OURS, started
from benchmarks.growth import Meter, each, entered, play, serving, settled
from benchmarks.harness import Timed
from benchmarks.hosting import KEY
from benchmarks.relay import Relay
from benchmarks.runtimes import RUNTIMES
from jac_proto import Reconnected


def shell(command: str) -> str:
    """Runs a command."""
    return "ok"


@cache
def history(turns):
    """A saved conversation, and the texts that the mock upstream finds in it."""
    items, texts = [], []
    for number in range(turns):
        question, answer = agent.text(150, number), agent.text(150, -number)
        call, output = {"call_id": f"call_{number}"}, agent.text(2770, number % 100)
        items += [
            {"type": "message", "role": "user", "content": question},
            {"type": "tool_call", "name": "shell", "arguments": {"command": question}, **call},
            {"type": "tool_result", "output": output, **call},
            {"type": "message", "role": "assistant", "content": answer},
        ]
        texts += [question, "shell", output, answer]
    return {"version": 1, "items": items}, texts


async def long_request(binding, port, fields, times, sdk=None):
    """Streams the answer to an agent's request, with our client or with the class `sdk`."""
    url = f"http://127.0.0.1:{port}/v1"
    if sdk:
        http = httpx2.Client if sdk is openai.OpenAI else httpx2.AsyncClient
        client = sdk(base_url=url, api_key=KEY, http_client=http(trust_env=False))
        stream = partial(client.responses.create, stream=True)
    else:
        stream = (client := binding.Responses(url, api_key=KEY)).stream
    async with entered(client):
        await each(await settled(stream(model=agent.MODEL, input="Hi")))
        start = time.process_time()
        for _ in range(times):
            events = await each(await settled(stream(model=agent.MODEL, store=False, **fields)))
        seconds = time.process_time() - start
    return Timed(seconds, "".join(getattr(event, "delta", "") for event in events))


def long_requests(bench, upstream):
    for rounds, times in [(bench.size(100, 1), bench.size(3, 1)), (bench.size(1000, 10), 1)]:
        fields = agent.request(rounds)
        ask = (long_request, upstream.port, fields, times)
        for runtime, sdk in [("asyncio", openai.AsyncOpenAI), ("threads", openai.OpenAI)]:
            bench.compare(
                f"an agent's request after {rounds:,} tool rounds, in the client, {runtime}",
                {"ours": partial(play, runtime, *ask), "openai": partial(play, runtime, *ask, sdk)},
                amount=times,
                unit="requests",
                expected="".join(agent.answer(agent.texts(fields["input"]))),
                rounds=3,
            )


async def late_turns(binding, meter, server, turns, whole_receipt):
    saved, texts = history(turns)
    session = binding.connect(
        f"ws://127.0.0.1:{server.port}", api_key=KEY, tools=[shell], history=saved
    )
    with meter("connect(history=)", turns, server):
        await settled(session.open())
    try:
        for case, words, rounds in [
            ("the first turn", "Go on.", 0),
            *[("a later turn", "Go on.", 0)] * 3,
            ("a turn of five tool rounds", "Work.", 5),
        ]:
            with meter(case, turns, server):
                said = (await settled(session.ask(words).result())).text
            texts = [*texts, words, *["shell", "ok"] * rounds]
            assert said.startswith(agent.answer(texts)[0] if whole_receipt else f"{len(texts)}:")
            texts.append(said)
        with meter("reading the history", turns):
            assert len(session.history["items"]) == len(texts)
        with meter("compact()", turns, server):
            summary = (await settled(session.compact())).text
        # The model is given all but the latest turn, and the request for a summary.
        assert summary.startswith(f"{len(texts) - 12 + 1}:"), summary
        assert len(session.history["items"]) == 1 + 12
    finally:
        await settled(session.close())


async def resume(binding, meter, server, count):
    """The link's delay keeps the whole answer on its way until the cut, so it is all sent twice."""
    words = f"Recite {count} English"
    with Relay(server.port, delay=0.005) as relay:
        url = f"ws://127.0.0.1:{relay.port}"
        async with entered(binding.connect(url, api_key=KEY)) as session:
            for case in "an answer of 1,000 tokens", "the same, cut and resumed":
                if "cut" in case:
                    relay.cut_after(500, "down")
                with meter(case, count, server):
                    said = (await settled(session.ask(words).result())).text
                assert said.partition(":")[2] == "".join(agent.answer([words])[1:])
            events = session.events()
            event = await anext(events) if hasattr(events, "__anext__") else next(events)
            assert event == Reconnected(resumed=True)


def run(bench):
    def measure(part, runtime, scenario, server, usual, *args):
        if bench.wants(part := f"{part}, {runtime}"):
            meter = Meter()
            with server as running:
                for size in (usual, 10 * usual) * min(3, bench.rounds):
                    play(runtime, scenario, meter, running, size, *args)
            meter.report(bench, part)

    turns, tokens = bench.size(100, 10), bench.size(1000, 20)
    with started(MOCK) as upstream:
        long_requests(bench, upstream)
        gateway = started(OURS, upstream.port)
        measure("100 turns through the gateway", "asyncio", late_turns, gateway, turns, True)
    for runtime in bench.size(RUNTIMES, ["threads"]):
        measure("100 turns with a plain model", runtime, late_turns, serving(runtime), turns, False)
        measure("resume", runtime, resume, serving(runtime), tokens)
