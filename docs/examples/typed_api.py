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
                    case jac.ToolRan(result=result):
                        assert_type(result, jac.ToolResult)
                    case jac.Usage():
                        assert_type(event.input_tokens, int)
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


def in_a_long_conversation() -> str:
    def overflowing(request: jac.ModelRequest) -> Iterator[jac.Output]:
        assert_type(request.session_id, str | None)
        if request.message.text == "more":
            raise jac.ModelError("too long", status=400, code="context_length_exceeded")
        yield f"{request.options['temperature']}"

    with threads.serve(overflowing, keys="key", files=jac.MemoryInbox()) as server:
        url, image = server.ws_url, jac.Image("data:image/png;base64,AAAA")
        [stored] = threads.upload(url, [jac.SendFile(b"bytes", "a.txt")], api_key="key")
        options = {"temperature": 0.2}
        with threads.connect(url, api_key="key", options=options, reconnect="always") as session:
            result = session.ask("f", [image, stored], options={"temperature": 1}).result()
            assert_type(result.round_usage, list[jac.Usage])
            said = result.text
            try:
                session.ask("more").result()
            except jac.TurnError as error:
                assert_type(error.retry_after, float | None)
                said += f",{error.status},{session.compact(timeout=60).text}"
        for event in session.events():
            if isinstance(event, jac.Reconnected):
                assert_type(event.resumed, bool)
    return said


def in_the_core() -> str:
    client, server = jac.ClientSession(0.0, reconnect=True), jac.ServerSession(0.0, resumable=True)
    server.receive_messages(client.messages_to_send(), 0.0)
    client.receive_messages(server.messages_to_send(), 0.0)
    assert_type(client.events(), list[jac.ClientEvent])
    assert_type(client.send_message("d", 0.0), jac.TurnResult)
    assert_type(client.compact(0.0), jac.TurnResult)
    sessions = jac.SessionTable[jac.ServerSession]()
    sessions.add("ann", server.resume_token or "", server)
    for wanted in server.events():
        if isinstance(wanted, jac.ResumeWanted):
            assert_type(sessions.find(wanted), jac.ServerSession | None)
    client.receive_close(jac.ConnectionLost("cut"), 1.0)
    client.handle_timer(1.0)
    assert any(isinstance(event, jac.ConnectionWanted) for event in client.events())
    return SSEDecoder().feed(b"data: " + canonical_json({"e": 1.0}) + b"\n\n")[0].data


App(plain, keys="key")
print(asyncio.run(on_asyncio()), on_threads(), in_a_long_conversation(), in_the_core())
