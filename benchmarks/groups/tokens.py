"""A client's CPU for tokens that come one to a packet, on 200 streams, as they do from a model.

Every contender decodes each message, looks at its type and takes its text.
"""

import asyncio
import itertools
import json
import os
import re
import tempfile
from functools import cache, partial

import aiohttp
import openai
from websockets.asyncio.client import connect as websockets_connect

from benchmarks import bare, lone
from benchmarks.hosting import KEY
from benchmarks.runtimes import binding
from jac_proto import AssistantChunk, ClientConnection
from jac_proto.responses import ArgumentsDelta, ReasoningDelta, TextDelta

WORDS = {
    "English": [" the", " Triassic", ",", " and", " fossils"],
    "Chinese": ["化石", "来自", "，", "三叠", "纪"],
    "thinking": [" first", " check", " the", " layer", "."],
    "tool calls": ['{"', "era", '":', ' "Tri', "assic"],
}
DELTAS = (TextDelta, ReasoningDelta, ArgumentsDelta)
dumps = partial(json.dumps, ensure_ascii=False)


def word(kind, number):
    return WORDS[kind][number % 5]


class Jac:
    scheme = "ws"

    def __init__(self, kind):
        self.kind = kind

    def greet(self, peer):
        lone.upgrade(peer)
        peer.receive()
        peer.send("session.ready")
        peer.receive()

    def token(self, number):
        text = word(self.kind, number)
        delta = {"thinking" if self.kind == "thinking" else "content": text}
        if self.kind == "tool calls":
            delta = {"tool_calls": [{"index": 0, "function": {"arguments": text}}]}
        return bare.text_frame(
            dumps({"type": "assistant.chunk", "seq": number + 1, "delta": delta})
        )


class Sse:
    scheme = "http"
    ID = "item_" + "a" * 48

    def __init__(self, kind):
        self.kind = kind

    def greet(self, peer):
        peer.reader.read(int(re.search(rb"(?i)content-length: *(\d+)", peer.read_head())[1]))
        peer.sock.sendall(
            b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n"
            b"transfer-encoding: chunked\r\n\r\n" + self.opening()
        )

    def frame(self, **event):
        data = f"event: {event['type']}\ndata: {dumps(event)}\n\n".encode()
        return b"%x\r\n%b\r\n" % (len(data), data)

    def opening(self):
        item = {
            "thinking": {"type": "reasoning", "summary": []},
            "tool calls": {"type": "function_call", "call_id": "c", "name": "f", "arguments": ""},
        }.get(self.kind, {"type": "message", "role": "assistant", "content": []})
        added = {"sequence_number": 1, "output_index": 0, "item": item | {"id": self.ID}}
        created = {"sequence_number": 0, "response": {"id": "r", "output": []}}
        return self.frame(type="response.created", **created) + self.frame(
            type="response.output_item.added", **added
        )

    def token(self, number):
        name, fields = {
            "thinking": ("reasoning_summary_text", {"summary_index": 0}),
            "tool calls": ("function_call_arguments", {}),
        }.get(self.kind, ("output_text", {"content_index": 0, "logprobs": []}))
        return self.frame(
            type=f"response.{name}.delta",
            sequence_number=number + 2,
            item_id=self.ID,
            output_index=0,
            delta=word(self.kind, number),
            **fields,
        )


class Socket(Sse):
    """The same events in WebSocket mode."""

    def greet(self, peer):
        lone.upgrade(peer)
        peer.receive()
        peer.sock.sendall(self.opening())

    def frame(self, **event):
        return bare.text_frame(dumps(event))


def text_of(delta):
    if calls := delta.get("tool_calls"):
        return calls[0]["function"]["arguments"]
    return delta.get("content") or delta["thinking"]


def text_in(chunk):
    if calls := chunk.tool_calls:
        return calls[0]["function"]["arguments"]
    return chunk.content or chunk.thinking


async def jac_ours(runtime, url, tls, tick, traces=None):
    trace = traces and next(traces)
    async with binding(runtime).connect(url, api_key=KEY, ssl=tls, trace=trace) as session:
        async for event in session.ask("go"):
            if type(event) is AssistantChunk:
                tick(text_in(event))


def jac_threads(url, tls, tick):
    with binding("threads").connect(url, api_key=KEY, ssl=tls) as session:
        for event in session.ask("go"):
            if type(event) is AssistantChunk:
                tick(text_in(event))


async def jac_core(url, tls, tick):
    connection, loop = ClientConnection(url, 0), asyncio.get_running_loop()

    class Protocol(asyncio.Protocol):
        def data_received(self, data):
            only_chunks = connection.receive_data(data, loop.time())
            for event in connection.events():
                if type(event) is AssistantChunk:
                    tick(text_in(event))
                else:
                    connection.send_message("go", loop.time())
            if not only_chunks:
                transport.write(connection.data_to_send())

    transport, _ = await loop.create_connection(Protocol, "127.0.0.1", connection.url.port)
    transport.write(connection.data_to_send())
    await asyncio.Event().wait()


async def jac_websockets(url, tls, tick):
    async with websockets_connect(url, ssl=tls, proxy=None, compression=None) as socket:
        await socket.send("{}"), await socket.recv(), await socket.send("{}")
        while (message := json.loads(await socket.recv()))["type"] == "assistant.chunk":
            tick(text_of(message["delta"]))


def jac_websockets_threads(url, tls, tick):
    from websockets.sync.client import connect

    with connect(url, ssl=tls, proxy=None, compression=None) as socket:
        socket.send("{}"), socket.recv(), socket.send("{}")
        while (message := json.loads(socket.recv()))["type"] == "assistant.chunk":
            tick(text_of(message["delta"]))


async def jac_aiohttp(url, tls, tick):
    async with aiohttp.ClientSession() as client, client.ws_connect(url, ssl=tls or True) as socket:
        await socket.send_str("{}"), await socket.receive(), await socket.send_str("{}")
        while (message := json.loads((await socket.receive()).data))["type"] == "assistant.chunk":
            tick(text_of(message["delta"]))


async def responses_ours(runtime, url, tls, tick, **options):
    async with binding(runtime).Responses(url, api_key=KEY, ssl=tls, **options) as client:
        async for event in client.stream(model="m", input="go"):
            if type(event) in DELTAS:
                tick(event.delta)


def responses_threads(url, tls, tick):
    with binding("threads").Responses(url, api_key=KEY, ssl=tls) as client:
        for event in client.stream(model="m", input="go"):
            if type(event) in DELTAS:
                tick(event.delta)


async def responses_aiohttp(url, tls, tick):
    async with aiohttp.ClientSession() as client, client.post(url, json={}, ssl=tls or True) as got:
        async for line in got.content:
            if (
                line.startswith(b"data:")
                and (event := json.loads(line[5:]))["type"][-6:] == ".delta"
            ):
                tick(event["delta"])


@cache
def openai_client(url, tls, asynchronous):
    if asynchronous:
        http = openai.DefaultAsyncHttpxClient(verify=tls or True, trust_env=False)
        return openai.AsyncOpenAI(base_url=url, api_key=KEY, http_client=http)
    http = openai.DefaultHttpxClient(verify=tls or True, trust_env=False)
    return openai.OpenAI(base_url=url, api_key=KEY, http_client=http)


async def responses_openai(url, tls, tick):
    responses = openai_client(url, tls, True).responses
    async for event in await responses.create(model="m", input="go", stream=True):
        if event.type[-6:] == ".delta":
            tick(event.delta)


async def responses_openai_socket(url, tls, tick):
    options = {"compression": None, "proxy": None}
    async with openai_client(url, tls, True).responses.connect(
        websocket_connection_options=options
    ) as connection:
        await connection.response.create(model="m", input="go")
        async for event in connection:
            if event.type[-6:] == ".delta":
                tick(event.delta)


def responses_openai_threads(url, tls, tick):
    responses = openai_client(url, tls, False).responses
    for event in responses.create(model="m", input="go", stream=True):
        if event.type[-6:] == ".delta":
            tick(event.delta)


def run(bench):
    streams, steps = bench.size(200, 3), bench.size(40, 5)

    def compare(case, script, loop, readers, targets=None, secure=False, pause=0):
        """A reader may be given with a loop of its own."""
        contenders = {
            name: partial(
                lone.measure,
                script,
                *(reader if isinstance(reader, tuple) else (loop, reader)),
                streams,
                steps,
                secure,
                pause,
            )
            for name, reader in readers.items()
        }
        expected = streams * sum(len(word(script.kind, step)) for step in range(steps))
        bench.compare(case, contenders, amount=1, unit="tokens", expected=expected, targets=targets)

    jac = {"websockets": jac_websockets, "aiohttp": jac_aiohttp}
    responses = {"aiohttp": responses_aiohttp, "openai": responses_openai}
    for name, script, ours, peers, targets in (
        ("JAC", Jac, jac_ours, jac, {"websockets": 1.4, "aiohttp": 1.1}),
        ("Responses", Sse, responses_ours, responses, {"aiohttp": 1.5, "openai": 6}),
    ):
        everyone, english = {"ours": partial(ours, "asyncio")} | peers, script("English")
        fastest = {name: everyone[name] for name in ("ours", "aiohttp")}
        for kind in WORDS:
            readers = everyone if kind in ("English", "Chinese") else fastest
            compare(f"{name}, {kind}, uvloop", script(kind), "uvloop", readers, targets)
        compare(f"{name}, TLS, uvloop", english, "uvloop", fastest, secure=True)
        compare(f"{name}, plain asyncio", english, "asyncio", fastest)
        compare(f"{name}, TLS, plain asyncio", english, "asyncio", fastest, secure=True)
        on_uvloop = {"ours on uvloop": ("uvloop", everyone["ours"])}
        compare(f"{name}, trio", english, "trio", {"ours": partial(ours, "trio")} | on_uvloop)
        compare(f"{name}, anyio", english, "uvloop", {"ours": partial(ours, "anyio")} | on_uvloop)

    over_socket = {
        "ours": partial(responses_ours, "asyncio", websocket=True),
        "openai": responses_openai_socket,
    }
    for kind in ("English", "Chinese"):
        case = f"Responses over WebSocket, {kind}, uvloop"
        compare(case, Socket(kind), "uvloop", over_socket)

    english, on_uvloop = Jac("English"), {"ours on uvloop": partial(jac_ours, "asyncio")}
    blocking = {"ours": jac_threads, "websockets": jac_websockets_threads}
    compare("JAC, threads", english, "threads", blocking, {"websockets": 1.7})
    blocking = {"ours": responses_threads, "openai": responses_openai_threads}
    compare("Responses, threads", Sse("English"), "threads", blocking, {"openai": 2.4})
    compare("JAC, the bare core", english, "uvloop", {"ours": jac_core} | on_uvloop)
    with tempfile.TemporaryDirectory() as folder:
        traces = (f"{folder}/{os.getpid()}-{number}" for number in itertools.count())
        traced = {"ours": partial(jac_ours, "asyncio", traces=traces)}
        compare(
            "JAC, traced, at 50 tokens a second", english, "uvloop", traced | on_uvloop, pause=0.02
        )
