"""A file transfer on each peer library: binary messages, hashlib and a file, and nothing else.

They keep no credit, no resume record and no partial. A client says {"type": "get" or "put"}, the
sender ends with its digest, and the receiver answers with its own.
"""

import asyncio
import hashlib
import json
import time

import aiohttp
import picows
import websockets.asyncio.client
import websockets.asyncio.server

from benchmarks import files
from benchmarks.harness import Timed
from benchmarks.runtimes import host_aiohttp

# The fastest of 64 KiB, 256 KiB and 1 MiB for each.
CHUNKS = {"websockets": 256 * 1024, "aiohttp": 256 * 1024, "picows": 256 * 1024}
_WEBSOCKETS = {"compression": None, "max_size": None}


class Websockets:
    chunk = CHUNKS["websockets"]

    def __init__(self, socket):
        self.send_text = self.send_bytes = socket.send
        self._socket = socket

    async def receive(self, receiver=None):
        while not isinstance(message := await self._socket.recv(), str):
            receiver.write(message)
        return json.loads(message)


class Aiohttp:
    chunk = CHUNKS["aiohttp"]

    def __init__(self, socket):
        self.send_text, self.send_bytes = socket.send_str, socket.send_bytes
        self._socket = socket

    async def receive(self, receiver=None):
        while not isinstance(message := (await self._socket.receive()).data, str):
            receiver.write(message)
        return json.loads(message)


class Picows(picows.WSListener):
    chunk = CHUNKS["picows"]

    def __init__(self):
        self._texts, self._writable, self._receiver = asyncio.Queue(), asyncio.Event(), None
        self._writable.set()

    def on_ws_connected(self, transport):
        self.transport = transport

    def pause_writing(self):
        self._writable.clear()

    def resume_writing(self):
        self._writable.set()

    def on_ws_frame(self, transport, frame):
        if frame.msg_type == picows.WSMsgType.BINARY:
            self._receiver.write(frame.get_payload_as_memoryview())
        elif frame.msg_type == picows.WSMsgType.TEXT:
            self._texts.put_nowait(frame.get_payload_as_utf8_text())

    async def send_text(self, text):
        self.transport.send(picows.WSMsgType.TEXT, text.encode())

    async def send_bytes(self, data):
        await self._writable.wait()
        self.transport.send(picows.WSMsgType.BINARY, data)

    async def receive(self, receiver=None):
        self._receiver = receiver
        return json.loads(await self._texts.get())


async def _send(peer, mebibytes):
    await peer.receive()  # The receiver is ready.
    running = hashlib.sha256()
    for data in files.read(mebibytes, running, peer.chunk):
        await peer.send_bytes(data)
    await peer.send_text(json.dumps({"type": "end", "sha256": running.hexdigest()}))
    assert (await peer.receive())["sha256"] == running.hexdigest()
    return running.hexdigest()


async def _receive(peer):
    receiver = files.Receiver()
    await peer.send_text('{"type": "ready"}')
    claimed = (await peer.receive(receiver))["sha256"]
    assert receiver.finish() == claimed
    await peer.send_text(json.dumps({"type": "end", "sha256": claimed}))
    return claimed


async def _client(peer, direction, mebibytes):
    start = time.perf_counter()
    kind = "get" if direction == "down" else "put"
    await peer.send_text(json.dumps({"type": kind, "size": mebibytes}))
    result = await (_receive(peer) if direction == "down" else _send(peer, mebibytes))
    return Timed(time.perf_counter() - start, result)


async def _server(peer):
    wish = await peer.receive()
    await (_send(peer, wish["size"]) if wish["type"] == "get" else _receive(peer))


def transfer(library, url, tls, direction, mebibytes):
    async def main():
        if library == "websockets":
            connect = websockets.asyncio.client.connect
            async with connect(url, ssl=tls, proxy=None, **_WEBSOCKETS) as socket:
                return await _client(Websockets(socket), direction, mebibytes)
        if library == "aiohttp":
            async with aiohttp.ClientSession() as client, client.ws_connect(url) as socket:
                return await _client(Aiohttp(socket), direction, mebibytes)
        transport, peer = await picows.ws_connect(Picows, url)
        try:
            return await _client(peer, direction, mebibytes)
        finally:
            transport.disconnect()
            await transport.wait_disconnected()

    files.clear()
    return asyncio.run(main())


def host(library, tls):
    class PicowsServer(Picows):
        def on_ws_connected(self, transport):
            self.transport, self._task = transport, asyncio.create_task(_server(self))

    async def main():
        if library == "websockets":
            server = await websockets.asyncio.server.serve(
                lambda socket: _server(Websockets(socket)), "127.0.0.1", 0, ssl=tls, **_WEBSOCKETS
            )
        else:
            server = await picows.ws_create_server(lambda request: PicowsServer(), "127.0.0.1", 0)
        print(server.sockets[0].getsockname()[1], flush=True)
        await asyncio.Event().wait()

    if library == "aiohttp":
        host_aiohttp(lambda socket: _server(Aiohttp(socket)))
    asyncio.run(main())
