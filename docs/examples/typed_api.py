"""A tour of the public API that passes `mypy --strict` and pyright with no casts."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from typing import assert_never, assert_type

import jac_proto as jac
from jac_bindings import threads
from jac_bindings.asgi import App
from jac_bindings.asyncio import Responses, connect, serve
from jac_proto.responses import Finished, TextDelta
from jac_proto.sse import SSEDecoder
from jac_proto.uai import canonical_json


def add(a: int, b: int) -> int:
    return a + b


def plain(request: jac.ModelRequest) -> Iterator[jac.Output]:
    yield jac.Thinking("hm")
    yield request.message.text


async def waiting(request: jac.ModelRequest) -> AsyncIterator[jac.Output]:
    yield request.message.text


async def on_asyncio() -> str:
    said = ""
    async with serve(waiting, keys={"ann": "key"}, files=jac.MemoryInbox()) as server:
        async with connect(server.ws_url, api_key="key", tools=[add], effort="low") as session:
            photo = await session.send_file(b"bytes", "photo.png")
            async for event in session.ask("a", attachments=[photo]):
                match event:
                    case jac.AssistantChunk(content):
                        said += content
                    case jac.AssistantDone(usage):
                        assert_type(usage.output_tokens, int)
                    case jac.ToolCall() | jac.ErrorMessage() | jac.Unknown():
                        pass
                    case _:
                        assert_never(event)
        async with Responses(server.url, api_key="key") as client:
            async for piece in client.stream(model="any", input="b", temperature=0.5):
                if isinstance(piece, TextDelta):
                    said += piece.delta
                elif isinstance(piece, Finished):
                    said += piece.response.text
    return said


def on_threads() -> str:
    with (
        threads.serve(plain, limits=jac.Limits(max_tools=4)) as server,
        threads.connect(server.ws_url, api_key=server.key) as session,
    ):
        return session.ask("c").result().text


def in_the_core() -> str:
    client, server = jac.ClientSession(0.0), jac.ServerSession(0.0)
    server.receive_messages(client.messages_to_send(), 0.0)
    client.receive_messages(server.messages_to_send(), 0.0)
    assert_type(client.events(), list[jac.ClientEvent])
    assert_type(client.send_message("d", 0.0), jac.TurnResult)
    return SSEDecoder().feed(b"data: " + canonical_json({"e": 1.0}) + b"\n\n")[0].data


App(plain, keys="key")
print(asyncio.run(on_asyncio()), on_threads(), in_the_core())
