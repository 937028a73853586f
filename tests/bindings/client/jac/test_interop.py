"""Our client and server against peers that share no code with ours.

The peers are written from the wire format, on `websockets`, `json`, `struct` and `hashlib`.
They compare whole messages, so a field that we add or rename shows here.
"""

import asyncio
import base64
import contextlib
import hashlib
import json
import random
import struct
from concurrent.futures import Future, ThreadPoolExecutor
from unittest.mock import ANY

import pytest
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve

from jac_proto import SendFile, Thinking, ToolCall, ToolResult, Usage

KEY = "interop-key"
UP, DOWN = random.Random(1).randbytes(700_001), random.Random(2).randbytes(600_003)
HEADER = struct.Struct(">B3xIQ")
WINDOW, MAX_CHUNK = 100_000, 30_000
SCHEMA = {"type": "object", "properties": {"era": {"type": "string"}}, "required": ["era"]}
FUNCTION = {"name": "search_fossil", "description": "检索化石数据库", "parameters": ANY}


class Peer:
    """What the two foreign roles share. Chat that arrives during a transfer is kept for later."""

    def __init__(self, websocket, text_data):
        self.websocket = websocket
        self.text_data = text_data
        self.kept = []

    async def send(self, type, **fields):
        await self.websocket.send(json.dumps({"type": type, **fields}))

    async def next(self, about_files=False):
        while True:
            for message in self.kept:
                if message["type"].startswith("file.") == about_files:
                    self.kept.remove(message)
                    return message
            raw = await asyncio.wait_for(self.websocket.recv(), 30)
            if isinstance(raw, bytes):
                assert raw[:4] == b"\x01\0\0\0"
                _, number, offset = HEADER.unpack_from(raw)
                message = dict(type="file.data", transfer_id=number, offset=offset, data=raw[16:])
            elif (message := json.loads(raw))["type"] == "file.data":
                message["data"] = base64.b64decode(message["data"], validate=True)
            self.kept.append(message)

    async def upload(self, number, name, data):
        await self.send("file.offer", transfer_id=number, name=name, size=len(data))
        accept = await self.next(about_files=True)
        assert (accept["type"], accept["transfer_id"], accept["offset"]) == (
            "file.accept",
            number,
            0,
        )
        sent, allowed = 0, accept["credit"]
        while sent < len(data):
            if sent == allowed:
                ack = await self.next(about_files=True)
                assert ack == dict(type="file.ack", transfer_id=number, offset=ANY, credit=ANY)
                assert ack["offset"] <= sent and ack["offset"] + ack["credit"] >= allowed
                allowed = ack["offset"] + ack["credit"]
                continue
            piece = data[sent : min(allowed, sent + accept["max_chunk"])]
            if self.text_data:
                encoded = base64.b64encode(piece).decode()
                await self.send("file.data", transfer_id=number, offset=sent, data=encoded)
            else:
                await self.websocket.send(HEADER.pack(1, number, sent) + piece)
            sent += len(piece)
        digest = hashlib.sha256(data).hexdigest()
        await self.send("file.complete", transfer_id=number, sha256=digest)
        while (verdict := await self.next(about_files=True))["type"] == "file.ack":
            pass
        assert verdict == dict(type="file.complete", transfer_id=number, sha256=digest, name=name)

    async def download(self, number, name):
        offer = await self.next(about_files=True)
        assert (offer["type"], offer["transfer_id"], offer["name"]) == ("file.offer", number, name)
        data, allowed = b"", WINDOW
        await self.send(
            "file.accept", transfer_id=number, offset=0, credit=WINDOW, max_chunk=MAX_CHUNK
        )
        while (message := await self.next(about_files=True))["type"] == "file.data":
            assert (message["transfer_id"], message["offset"]) == (number, len(data))
            data += message["data"]
            assert len(message["data"]) <= MAX_CHUNK and len(data) <= allowed
            if len(data) == allowed:  # Only now, so that a sender who ignores credit is caught.
                allowed += WINDOW
                await self.send("file.ack", transfer_id=number, offset=len(data), credit=WINDOW)
        digest = hashlib.sha256(data).hexdigest()
        assert message == dict(type="file.complete", transfer_id=number, sha256=digest)
        assert len(data) == offer["size"]
        await self.send("file.complete", transfer_id=number, sha256=digest, name=name)
        return data


async def foreign_client(url, text_data):
    async with connect(
        url + "/jac/v1/session",
        subprotocols=["jac.v1"],
        additional_headers={"Authorization": f"Bearer {KEY}"},
    ) as websocket:
        assert websocket.subprotocol == "jac.v1"
        peer = Peer(websocket, text_data)
        await peer.send(
            "session.declare",
            tools=[{"type": "function", "function": {**FUNCTION, "parameters": SCHEMA}}],
            reasoning={"expose": "always", "effort": "low"},
        )
        assert await peer.next() == {
            "type": "session.ready",
            "session_id": ANY,
            "accepted_tools": ["search_fossil"],
            "reasoning": {"expose": "always", "effort": "low", "depth": 2},
            "server_caps": [
                "file.transfer",
                "turn.cancel",
                "tool.attachments",
                "session.history",
                "session.instructions",
                "session.history.parts",
                "session.options",
                "session.compact",
                "message.attachments",
                "turn.ids",
                "session.resume",
            ],
            "owner": ANY,
        }
        await peer.upload(1, "化石.bin", UP)
        await peer.send("user.message", content="三叠纪", attachments=[1])
        assert await peer.next() == dict(
            type="assistant.chunk", seq=1, delta={"thinking": "查一下"}
        )
        call = await peer.next()
        assert call == dict(
            type="tool.call", call_id=ANY, name="search_fossil", arguments={"era": "三叠纪"}
        )
        await peer.send("tool.output", call_id=call["call_id"], output={"count": 3})
        assert await peer.download(2, "report.bin") == DOWN
        assert await peer.next() == dict(
            type="assistant.chunk", seq=2, delta={"content": "共 3 条"}
        )
        assert await peer.next() == {
            "type": "assistant.done",
            "usage": {"input_tokens": 120, "output_tokens": 88, "thinking_tokens": 8},
            "stats": {"duration_ms": ANY, "first_chunk_ms": ANY, "chunks": 2, "tool_rounds": 1},
            "session_usage": {"total_tokens": 208},
            "finish_reason": "stop",
        }
        await asyncio.wait_for(await websocket.ping(), 30)
        await peer.send("session.end")
        await asyncio.wait_for(websocket.wait_closed(), 30)
        assert websocket.close_code == 1000


async def foreign_session(websocket, text_data):
    assert websocket.request.path == "/jac/v1/session"
    assert websocket.request.headers["Authorization"] == f"Bearer {KEY}"
    peer = Peer(websocket, text_data)
    declare = await peer.next()
    assert declare == {
        "type": "session.declare",
        "version": "1.1",
        "tools": [{"type": "function", "function": FUNCTION}],
        "modules": [],
        "reasoning": {"expose": "always", "effort": "low"},
        "client_caps": ["file.transfer", "session.resume"],
    }
    assert SCHEMA.items() <= declare["tools"][0]["function"]["parameters"].items()
    await peer.send(
        "session.ready", accepted_tools=["search_fossil"], server_caps=["file.transfer"]
    )
    assert await peer.download(1, "化石.bin") == UP
    assert await peer.next() == dict(type="user.message", content="三叠纪", attachments=[1])
    await peer.send("assistant.chunk", seq=8, delta={"thinking": "查一下"})
    await peer.send(
        "tool.call", call_id="call_1", name="search_fossil", arguments={"era": "三叠纪"}
    )
    assert await peer.next() == dict(type="tool.output", call_id="call_1", output={"count": 3})
    await peer.upload(2, "report.bin", DOWN)
    # One message in three frames.
    await websocket.send(
        ['{"type":"assistant.chunk",', '"seq":9,', '"delta":{"content":"共 3 条"}}']
    )
    await asyncio.wait_for(await websocket.ping(), 30)
    usage = {"input_tokens": 120, "output_tokens": 88}
    await peer.send("assistant.done", usage=usage, session_usage={"total_tokens": 208})
    assert await peer.next() == {"type": "session.end"}
    await asyncio.wait_for(websocket.wait_closed(), 30)
    assert websocket.close_code == 1000


@contextlib.contextmanager
def foreign_server(text_data):
    """Serves one session in a thread of its own. Its failed assertions fail the test."""
    port = Future()

    async def main():
        session = asyncio.Future()

        async def handler(websocket):
            session.set_result(task := asyncio.create_task(foreign_session(websocket, text_data)))
            await asyncio.wait([task])

        async with serve(handler, "127.0.0.1", 0, subprotocols=["jac.v1"]) as server:
            port.set_result(server.sockets[0].getsockname()[1])
            await (await asyncio.wait_for(session, 30))

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(asyncio.run, main())
        try:
            yield f"ws://127.0.0.1:{port.result(30)}"
        finally:
            running.result(60)


def model(request):
    last = request.conversation[-1]
    if not isinstance(last, ToolResult):
        yield Thinking("查一下")
        yield ToolCall(request.tools[0].name, {"era": request.message.text})
        return
    assert request.attachments[0].path.read_bytes() == UP
    yield SendFile(DOWN, "report.bin")
    yield f"共 {json.loads(last.output)['count']} 条"
    yield Usage(120, 88, 8)


def search_fossil(era: str):
    """检索化石数据库"""
    return {"count": len(era)}


both_forms = pytest.mark.parametrize("text_data", [False, True], ids=["binary", "base64"])


@both_forms
async def test_a_foreign_client_completes_a_session_with_our_server(rt, tmp_path, text_data):
    async with rt.serve(model, keys=KEY, files=tmp_path) as server:
        await rt.in_thread(asyncio.run, foreign_client(server.ws_url, text_data))
    assert (tmp_path / "default" / "化石.bin").read_bytes() == UP


@both_forms
async def test_our_client_completes_a_session_with_a_foreign_server(rt, tmp_path, text_data):
    options = dict(tools=[search_fossil], files=tmp_path, expose="always", effort="low")
    with foreign_server(text_data) as url:
        async with rt.connect(url, api_key=KEY, text_data=text_data, **options) as session:
            upload = await session.send_file(UP, "化石.bin")
            result = await session.ask("三叠纪", attachments=[upload]).result()
    assert (result.thinking, result.text, result.usage) == ("查一下", "共 3 条", Usage(120, 88))
    assert [file.path.read_bytes() for file in result.files] == [DOWN]
