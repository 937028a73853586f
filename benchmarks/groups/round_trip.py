"""A server calls a client's tool again and again, each time after the last answer."""

import asyncio
import importlib
import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import aiohttp
import trio

from benchmarks import bare
from benchmarks.harness import Timed
from benchmarks.hosting import KEY, hosted
from benchmarks.runtimes import binding
from benchmarks.runtimes import run as run_on
from jac_proto import Tool

OPTIONS = {"compression": None, "proxy": None}


def host(name):
    def handle(peer, message):
        if message["type"] == "user.message":
            total = 0
            for number in range(int(message["content"])):
                peer.send(
                    "tool.call", call_id=f"c{number}", name="add", arguments={"a": total, "b": 1}
                )
                total = peer.receive()["output"]
            peer.send("assistant.done", stats={"total": total})

    bare.serve(handle)


def add(a: int, b: int) -> int:
    return a + b


async def add_in_loop(a: int, b: int) -> int:
    return a + b


def ours(runtime, function, url, count):
    connect = partial(
        binding(runtime).connect, url, api_key=KEY, tools=[Tool(function, name="add")]
    )
    if runtime == "threads":
        with connect() as session:
            start = time.perf_counter()
            result = session.ask(str(count)).result()
            return Timed(time.perf_counter() - start, result.done.stats["total"])

    async def main():
        async with connect() as session:
            start = time.perf_counter()
            result = await session.ask(str(count)).result()
            return Timed(time.perf_counter() - start, result.done.stats["total"])

    return run_on(runtime, main)


def output(call, value):
    return json.dumps({"type": "tool.output", "call_id": call["call_id"], "output": value})


async def answer_calls(send, receive, tool, count):
    start = time.perf_counter()
    await send(json.dumps({"type": "user.message", "content": str(count)}))
    while (message := json.loads(await receive()))["type"] == "tool.call":
        await send(output(message, await tool(**message["arguments"])))
    return Timed(time.perf_counter() - start, message["stats"]["total"])


def with_websockets(runtime, tool, url, count):
    connect = importlib.import_module(f"websockets.{runtime}.client").connect

    async def main():
        async with connect(url, **OPTIONS) as websocket:
            return await answer_calls(websocket.send, websocket.recv, tool, count)

    return run_on(runtime, main)


def with_sync_websockets(url, count):
    from websockets.sync.client import connect

    with connect(url, **OPTIONS) as websocket, ThreadPoolExecutor(1) as pool:
        start = time.perf_counter()
        websocket.send(json.dumps({"type": "user.message", "content": str(count)}))
        while (message := json.loads(websocket.recv()))["type"] == "tool.call":
            websocket.send(output(message, pool.submit(add, **message["arguments"]).result()))
        return Timed(time.perf_counter() - start, message["stats"]["total"])


def with_aiohttp(url, count):
    async def main():
        async with aiohttp.ClientSession() as client, client.ws_connect(url) as websocket:
            return await answer_calls(websocket.send_str, websocket.receive_str, add_in_loop, count)

    return asyncio.run(main())


def run(bench):
    count = bench.size(5000, 20)
    hops = {
        "asyncio": partial(asyncio.to_thread, add),
        "trio": lambda a, b: trio.to_thread.run_sync(add, a, b),
    }
    cases = {}
    for runtime, hop in hops.items():
        cases[f"{runtime}, an async tool"] = {
            "ours": partial(ours, runtime, add_in_loop),
            "websockets": partial(with_websockets, runtime, add_in_loop),
        }
        cases[f"{runtime}, a plain tool in a thread"] = {
            "ours": partial(ours, runtime, add),
            "websockets": partial(with_websockets, runtime, hop),
        }
    cases["asyncio, an async tool"]["aiohttp"] = with_aiohttp
    cases["threads, a plain tool in a thread"] = {
        "ours": partial(ours, "threads", add),
        "websockets": with_sync_websockets,
    }
    with hosted(__name__, ["bare"]) as ports:
        url = f"ws://127.0.0.1:{ports['bare']}"
        for case, contenders in cases.items():
            bench.compare(
                case,
                {name: partial(function, url, count) for name, function in contenders.items()},
                amount=count,
                unit="round trips",
                expected=count,
                targets={"websockets": 1.1},
            )
