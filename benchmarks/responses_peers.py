"""The clients that the `responses` group runs beside ours. Each counts the deltas' characters."""

import asyncio
import base64
import codecs
import time
from typing import Union
from urllib.parse import urlsplit

import httptools
import httpx2
import msgspec
import openai
from httpx_sse import _decoders

from benchmarks.harness import Timed

SDK = "openai"
STACK = "httptools + httpx-sse + msgspec"
DELTAS = {
    f"response.{name}.delta"
    for name in (
        "output_text",
        "reasoning_text",
        "reasoning_summary_text",
        "function_call_arguments",
    )
}


class Delta(msgspec.Struct, gc=False):
    delta: str
    output_index: int
    content_index: int = 0


_TYPES = tuple(msgspec.defstruct("Delta", [], bases=(Delta,), tag=name) for name in DELTAS)
_decode_delta = msgspec.json.Decoder(Union[_TYPES]).decode  # noqa: UP007


class Stack(asyncio.Protocol):
    def __init__(self):
        self.size = 0
        self.ended = None
        self._body = []
        self.on_body = self._body.append
        self._feed = httptools.HttpResponseParser(self).feed_data
        self._text = codecs.getincrementaldecoder("utf-8")().decode
        self._lines = _decoders.SSELineDecoder().decode
        self._event = _decoders.SSEDecoder().decode

    def data_received(self, data):
        self._feed(data)
        body, decode = b"".join(self._body), self._event
        self._body.clear()
        for line in self._lines(self._text(body)):
            if (event := decode(line)) is not None:
                try:
                    self.size += len(_decode_delta(event.data).delta)
                except msgspec.DecodeError:
                    if event.data != "[DONE]":
                        msgspec.json.decode(event.data)

    def on_message_complete(self):
        if self.ended:
            self.ended.set()


def stack_in_memory(replies):
    stack, start = Stack(), time.perf_counter()
    for reads in replies:
        for data in reads:
            stack.data_received(data)
    return Timed(time.perf_counter() - start, stack.size)


async def stack_over_socket(url, context, model, input, times):
    place, start = urlsplit(url), time.perf_counter()
    transport, stack = await asyncio.get_running_loop().create_connection(
        Stack, place.hostname, place.port, ssl=context
    )
    for _ in range(times):
        stack.ended = asyncio.Event()
        body = msgspec.json.encode({"model": model, "input": input(), "stream": True})
        transport.write(b"POST / HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        await stack.ended.wait()
    transport.abort()
    return Timed(time.perf_counter() - start, stack.size)


def sdk_in_memory(replies):
    bodies, headers = iter(replies), {"content-type": "text/event-stream"}
    transport = httpx2.MockTransport(
        lambda _: httpx2.Response(200, headers=headers, content=iter(next(bodies)))
    )
    http = httpx2.Client(transport=transport)
    with openai.OpenAI(base_url="http://127.0.0.1", api_key="key", http_client=http) as client:
        create = client.responses.create
        size, start = 0, time.perf_counter()
        for _ in replies:
            for event in create(model="m", input="hello", stream=True):
                if event.type in DELTAS:
                    size += len(event.delta)
        return Timed(time.perf_counter() - start, size)


async def sdk_over_socket(url, context, model, input, times):
    http = httpx2.AsyncClient(verify=context or False, trust_env=False)
    async with openai.AsyncOpenAI(base_url=url, api_key="key", http_client=http) as client:
        create = client.responses.create
        size, start = 0, time.perf_counter()
        for _ in range(times):
            async for event in await create(model=model, input=input(), stream=True):
                if event.type in DELTAS:
                    size += len(event.delta)
        return Timed(time.perf_counter() - start, size)


def image_input(data):
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    return [{"role": "user", "content": [{"type": "input_image", "image_url": url}]}]
