"""A JAC client reads streamed chunks from a server that only replays prepared bytes.

Every contender decodes each message, looks at its type and adds up the length of its text.
"""

import asyncio
import json
import socket
import time
from functools import cache, partial

import aiohttp
import msgspec
import picows
from websockets.asyncio.client import connect as websockets_connect

from benchmarks import bare
from benchmarks.harness import Timed
from benchmarks.hosting import KEY, hosted
from benchmarks.runtimes import RUNTIMES, binding
from benchmarks.runtimes import run as run_on
from jac_proto import AssistantChunk, ClientConnection

ENGLISH = "a streamed piece of plain English "
CHINESE = "这是一块三叶虫化石，来自寒武纪🙂"
CALL = {"index": 0, "function": {"arguments": '{"era": "Tri'}}
compact = partial(json.dumps, separators=(",", ":"), ensure_ascii=False)


def chunk(seq, **delta):
    return {"type": "assistant.chunk", "seq": seq, "delta": delta}


SHAPES = {
    "100-byte chunks": lambda seq: compact(chunk(seq, content=ENGLISH)),
    "Chinese and emoji, raw": lambda seq: compact(chunk(seq, content=CHINESE)),
    "tool-call fragments": lambda seq: compact(chunk(seq, tool_calls=[CALL])),
    "4 KB chunks": lambda seq: compact(chunk(seq, content=ENGLISH * 120)),
    "one 10 MB chunk": lambda seq: compact(chunk(seq, content=ENGLISH * 300_000)),
}


@cache
def stream(shape, count):
    texts = [*map(SHAPES[shape], range(1, count + 1)), '{"type":"assistant.done"}']
    return b"".join(map(bare.text_frame, texts))


def host(name):
    def handle(peer, message):
        if message["type"] == "user.message":
            peer.sock.sendall(stream(*json.loads(message["content"])))

    bare.serve(handle, bare.server_tls() if name == "tls" else None)


def ours(runtime, url, tls, question):
    connect = partial(binding(runtime).connect, url, api_key=KEY, ssl=tls)
    if runtime == "threads":
        with connect() as session:
            start, size = time.perf_counter(), 0
            for event in session.ask(question):
                if type(event) is AssistantChunk:
                    size += len(event.content) + 1
            return Timed(time.perf_counter() - start, size)

    async def main():
        async with connect() as session:
            start, size = time.perf_counter(), 0
            async for event in session.ask(question):
                if type(event) is AssistantChunk:
                    size += len(event.content) + 1
            return Timed(time.perf_counter() - start, size)

    return run_on(runtime, main)


def core(url, tls, question, read_size=256 * 1024):
    connection = ClientConnection(url, 0)
    with socket.create_connection((connection.url.host, connection.url.port)) as sock:
        while not connection.session.ready:
            sock.sendall(connection.data_to_send())
            connection.receive_data(sock.recv(4096), 0)
        start, size = time.perf_counter(), 0
        turn = connection.send_message(question, 0)
        sock.sendall(connection.data_to_send())
        while not turn.ended:
            connection.receive_data(sock.recv(read_size), 0)
            for event in connection.events():
                if type(event) is AssistantChunk:
                    size += len(event.content) + 1
        return Timed(time.perf_counter() - start, size)


class Delta(msgspec.Struct, gc=False):
    content: str = ""
    thinking: str = ""
    tool_calls: list | None = None


class Typed(msgspec.Struct, gc=False):
    type: str
    seq: int = 0
    delta: Delta | None = None


decode_typed = msgspec.json.Decoder(Typed).decode


def asking(question):
    return json.dumps({"type": "user.message", "content": question})


async def with_websockets(typed, url, tls, question):
    options = {"compression": None, "max_size": None, "max_queue": None, "proxy": None}
    async with websockets_connect(url, ssl=tls, **options) as websocket:
        start, size = time.perf_counter(), 0
        await websocket.send(asking(question))
        if typed:
            while (message := decode_typed(await websocket.recv(False))).type == "assistant.chunk":
                size += len(message.delta.content) + 1
        else:
            while (message := json.loads(await websocket.recv()))["type"] == "assistant.chunk":
                size += len(message["delta"].get("content", "")) + 1
        return Timed(time.perf_counter() - start, size)


async def with_aiohttp(typed, url, tls, question):
    async with (
        aiohttp.ClientSession() as client,
        client.ws_connect(url, ssl=tls or True, max_msg_size=0) as websocket,
    ):
        start, size, receive = time.perf_counter(), 0, websocket.receive
        await websocket.send_str(asking(question))
        if typed:
            while (message := decode_typed((await receive()).data)).type == "assistant.chunk":
                size += len(message.delta.content) + 1
        else:
            while (message := json.loads((await receive()).data))["type"] == "assistant.chunk":
                size += len(message["delta"].get("content", "")) + 1
        return Timed(time.perf_counter() - start, size)


async def with_picows(typed, url, tls, question):
    done, size = asyncio.Event(), 0

    class Plain(picows.WSListener):
        def on_ws_frame(self, transport, frame):
            nonlocal size
            if (message := json.loads(frame.get_payload_as_utf8_text()))["type"][-1] == "k":
                size += len(message["delta"].get("content", "")) + 1
            else:
                done.set()

    class WithMsgspec(picows.WSListener):
        def on_ws_frame(self, transport, frame):
            nonlocal size
            if (message := decode_typed(frame.get_payload_as_memoryview())).type[-1] == "k":
                size += len(message.delta.content) + 1
            else:
                done.set()

    listener = WithMsgspec if typed else Plain
    transport, _ = await picows.ws_connect(listener, url, ssl_context=tls, max_frame_size=1 << 25)
    start = time.perf_counter()
    transport.send(picows.WSMsgType.TEXT, asking(question).encode())
    await done.wait()
    seconds = time.perf_counter() - start
    transport.disconnect()
    await transport.wait_disconnected()
    return Timed(seconds, size)


def peer(function, typed):
    return lambda *arguments: asyncio.run(function(typed, *arguments))


PEERS = {
    f"{name} + {'msgspec' if typed else 'json'}": peer(function, typed)
    for typed in (False, True)
    for name, function in [
        ("websockets", with_websockets),
        ("aiohttp", with_aiohttp),
        ("picows", with_picows),
    ]
}
OURS = {runtime: partial(ours, runtime) for runtime in RUNTIMES} | {"bare core": core}
HEADLINE = {"websockets + json": 4, "aiohttp + json": 2}


def run(bench):
    tls = bare.client_tls()
    with hosted(__name__, ["plain", "tls"]) as ports:

        def compare(case, shape, count, names, targets, secure=False):
            if not bench.wants(case):
                return None
            url = (
                f"wss://127.0.0.1:{ports['tls']}" if secure else f"ws://127.0.0.1:{ports['plain']}"
            )
            arguments = url, tls if secure else None, json.dumps([shape, count])
            content = json.loads(SHAPES[shape](1))["delta"].get("content", "")
            contenders = {name: partial((OURS | PEERS)[name], *arguments) for name in names}
            contenders[names[0]]()  # The server prepares its bytes.
            expected = count * (len(content) + 1)
            return bench.compare(
                case, contenders, amount=count, unit="chunks", expected=expected, targets=targets
            )

        many, usual = bench.size(200_000, 500), "100-byte chunks"
        compare(usual, usual, many, ["asyncio", *PEERS], HEADLINE)
        compare(f"{usual}, TLS", usual, many, ["asyncio", *HEADLINE], HEADLINE, secure=True)
        for name in ("trio", "threads", "bare core"):
            compare(f"{usual}, {name}", usual, many, [name, "asyncio"], {"asyncio": 0.5})
        for shape, target in (("Chinese and emoji, raw", 5), ("tool-call fragments", 4)):
            targets = HEADLINE | {"websockets + json": target}
            compare(shape, shape, many // 2, ["asyncio", *HEADLINE], targets)
        for shape, count in (("4 KB chunks", many // 20), ("one 10 MB chunk", 1)):
            compare(shape, shape, count, ["asyncio", *HEADLINE], {"websockets + json": 1})
        small, large = (
            compare(f"growth, {count:,} chunks", usual, count, ["asyncio"], {})
            for count in (many // 4, many * 10 // 4)
        )
        if small and large:
            growth = 10 * small["asyncio"] / large["asyncio"]
            bench.figure("growth, time for ten times the chunks", growth, "x")
