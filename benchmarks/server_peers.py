"""Hand-written servers that send what ours does. They check nothing but the key.

Each takes a `model`, which is an async generator function of the user's text.
"""

import asyncio
import contextlib
import json
import time

from benchmarks.hosting import KEY

encode = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode
DONE = encode({"type": "assistant.done", "usage": {"input_tokens": 0, "output_tokens": 0}})


def fragment(piece):
    return {"tool_calls": [{"index": piece.index, "function": {"arguments": piece.arguments}}]}


def aiohttp_session(model):
    async def session(socket):
        with contextlib.suppress(ConnectionError):  # A client may leave in mid-answer.
            await converse(socket)

    async def converse(socket):
        async for received in socket:
            message = json.loads(received.data)
            if message["type"] == "session.declare":
                await socket.send_json({"type": "session.ready"})
            elif message["type"] == "user.message":
                seq = 0
                async for piece in model(message["content"]):
                    seq += 1
                    delta = {"content": piece} if type(piece) is str else fragment(piece)
                    chunk = {"type": "assistant.chunk", "seq": seq, "delta": delta}
                    await socket.send_str(encode(chunk))
                await socket.send_str(DONE)

    return session


def resource(status, output):
    ids = {"id": "resp_" + "0" * 32, "object": "response", "model": "m"}
    return ids | {"created_at": int(time.time()), "status": status, "output": output}


def message(text):
    part = {"type": "output_text", "annotations": [], "logprobs": [], "text": text}
    return {"id": "msg_" + "0" * 34, "type": "message", "role": "assistant", "content": [part]}


async def response_events(pieces):
    """The event stream of a response whose text is `pieces`."""
    sequence = -1

    def event(name, **fields):
        nonlocal sequence
        sequence += 1
        data = encode({"type": name, "sequence_number": sequence, **fields})
        return f"event: {name}\ndata: {data}\n\n"

    item, said = message(""), []
    address = {"item_id": item["id"], "output_index": 0, "content_index": 0}
    yield event("response.created", response=resource("in_progress", []))
    yield event("response.in_progress", response=resource("in_progress", []))
    yield event("response.output_item.added", output_index=0, item={**item, "content": []})
    yield event("response.content_part.added", **address, part=item["content"][0])
    async for piece in pieces:
        said.append(piece)
        yield event("response.output_text.delta", **address, logprobs=[], delta=piece)
    item = message(text := "".join(said))
    yield event("response.output_text.done", **address, logprobs=[], text=text)
    yield event("response.content_part.done", **address, part=item["content"][0])
    yield event("response.output_item.done", output_index=0, item=item)
    yield event("response.completed", response=resource("completed", [item]))
    yield "data: [DONE]\n\n"


async def bare_server(model):
    """The limit: it runs the model and writes each piece, with no JSON and no checks."""
    tasks, event = set(), b"event: response.output_text.delta\ndata: {%b}\n\n" % (b" " * 150)

    async def answer(transport, text):
        transport.write(b"HTTP/1.1 200 OK\r\n\r\n")
        async for piece in model(text):
            transport.write(b'%b"delta":%b' % (event, piece.encode()))
        transport.write(b"\r\n0\r\n\r\n")

    class Protocol(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport = transport

        def data_received(self, data):
            text = json.loads(data.partition(b"\r\n\r\n")[2])["input"]
            tasks.add(asyncio.create_task(answer(self.transport, text)))

    server = await asyncio.get_running_loop().create_server(Protocol, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


def starlette_app(model):
    from starlette.applications import Starlette
    from starlette.responses import Response, StreamingResponse
    from starlette.routing import Route, WebSocketRoute

    async def responses(request):
        if request.headers.get("authorization") != f"Bearer {KEY}":
            return Response(status_code=401)
        events = response_events(model((await request.json())["input"]))
        return StreamingResponse(events, media_type="text/event-stream")

    async def session(websocket):
        if websocket.headers.get("authorization") != f"Bearer {KEY}":
            return await websocket.close()
        await websocket.accept("jac.v1")
        await websocket.receive_json()
        await websocket.send_text(encode({"type": "session.ready"}))
        async for asked in websocket.iter_json():
            seq = 0
            async for piece in model(asked["content"]):
                seq += 1
                chunk = {"type": "assistant.chunk", "seq": seq, "delta": {"content": piece}}
                await websocket.send_text(encode(chunk))
            await websocket.send_text(DONE)

    routes = Route("/v1/responses", responses, methods=["POST"])
    return Starlette(routes=[routes, WebSocketRoute("/jac/v1/session", session)])
