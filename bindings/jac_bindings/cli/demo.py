"""`jac-proto demo`, which starts a server on loopback and shows each feature against it."""

import argparse
import asyncio
import hashlib
import os
import socket
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from jac_bindings.asyncio import Responses, Server, connect, serve
from jac_bindings.models import echo
from jac_proto.errors import TransferError
from jac_proto.limits import MIB
from jac_proto.model import ModelRequest, ToolCall
from jac_proto.responses import TextDelta
from jac_proto.transfer.transfer import FileDone, FileEvent, FileFailed, FileProgress
from jac_proto.transfer.window import FixedWindow
from jac_proto.wire.messages import AssistantChunk, AssistantDone

_SIZE = 16 * MIB


def configure(parser: argparse.ArgumentParser) -> None:
    """Describe `demo`, which has no arguments."""
    parser.epilog = "It uses the scripted echo model and a temporary folder, and needs no network."


def run(args: argparse.Namespace) -> int:
    """Show each part in turn."""
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(_demo(Path(folder)))
    return 0


def count_fossils(era: str) -> dict[str, object]:
    """Count the fossils of an era in the collection."""
    return {"era": era, "fossils": ["Triassic", "Triassic", "Jurassic", "Triassic"].count(era)}


async def _demo(folder: Path) -> None:
    ended: asyncio.Queue[FileEvent] = asyncio.Queue()

    def note(event: FileEvent) -> None:
        if isinstance(event, FileDone | FileFailed):
            ended.put_nowait(event)

    # With a small window, the cut below is sure to fall inside the file.
    async with serve(echo, files=folder / "server", window=FixedWindow, on_transfer=note) as server:
        print(f"A server with the scripted echo model is listening on {server.url}")
        await _chat(server)
        await _cut_answer()
        await _files(server, folder, ended)
        await _responses(server)


async def _chat(server: Server) -> None:
    questions = {
        "1. A streamed turn": "Each word of this answer is one chunk.",
        "2. A tool loop": '/call count_fossils {"era": "Triassic"}',
    }
    async with connect(server.ws_url, api_key=server.key, tools=[count_fossils]) as session:
        for title, question in questions.items():
            print(f"\n{title}\n   > {question}\n   ", end="")
            async for event in session.ask(question):
                match event:
                    case AssistantChunk(content=content) if content:
                        print(content, end="|", flush=True)
                    case ToolCall(name=name, arguments=arguments):
                        print(f"the server calls {name}({arguments})\n   ", end="")
                    case AssistantDone(stats=stats):
                        print(f"\n   {stats['chunks']} chunks, tool rounds: {stats['tool_rounds']}")


async def _cut_answer() -> None:
    print("\n3. An answer that survives a cut\n   ", end="")
    requests: list[ModelRequest] = []
    sockets: list[socket.socket] = []

    async def count(request: ModelRequest) -> AsyncIterator[str]:
        requests.append(request)
        for number in range(1, 11):
            await asyncio.sleep(0.05)
            yield str(number)

    def dial(host: str, port: int) -> socket.socket:
        sockets.append(socket.create_connection((host, port)))
        return sockets[-1]

    async with (
        serve(count) as server,
        connect(server.url, api_key=server.key, dial=dial) as session,
    ):
        async for event in session.ask("Count to ten."):
            if isinstance(event, AssistantChunk):
                print(event.content, end="|", flush=True)
                if event.content == "3":
                    print(" the link is cut ", end="|")
                    sockets[0].shutdown(socket.SHUT_RDWR)
    print(f"\n   connections: {len(sockets)}, runs of the model: {len(requests)}")


async def _files(server: Server, folder: Path, ended: asyncio.Queue[FileEvent]) -> None:
    print("\n4. An upload, cut and resumed")
    path = folder / "fossil.bin"
    path.write_bytes(data := os.urandom(_SIZE))
    expected = hashlib.sha256(data).hexdigest()
    await _cut_upload(server, path)
    await ended.get()  # Wait until the server has saved the partial file.
    async with connect(server.ws_url, api_key=server.key, files=folder / "inbox") as session:
        upload = await session.send_file(path)
        print(f"   a new connection resumed {upload.name} at {upload.resumed_at:,} bytes")
        _verify(server.service.folder("default"), upload.name, expected)

        print(f"\n5. A download\n   > /send {upload.name}")
        await session.ask(f"/send {upload.name}").result()
        _verify(folder / "inbox", upload.name, expected)


async def _cut_upload(server: Server, path: Path) -> None:
    def cut(event: FileEvent) -> None:
        if isinstance(event, FileProgress) and event.offset >= _SIZE // 4:
            session.abort()

    async with connect(server.ws_url, api_key=server.key, on_transfer=cut) as session:
        try:
            await session.send_file(path)
        except TransferError as error:
            print(f"   {error}")


def _verify(folder: Path | None, name: str, expected: str) -> None:
    assert folder
    data = (folder / name).read_bytes()
    if hashlib.sha256(data).hexdigest() != expected:
        raise TransferError("checksum_mismatch", f"{name} differs from what was sent")
    print(f"   verified: {len(data):,} bytes on disk, SHA-256 {expected[:16]}...")


async def _responses(server: Server) -> None:
    print("\n6. The Responses API over SSE, on the same port")
    async with Responses(server.url, api_key=server.key) as client:
        async for event in client.stream(model="echo", input="Hello again"):
            detail = f" {event.delta!r}" if isinstance(event, TextDelta) else ""
            print(f"   {event.type}{detail}")
