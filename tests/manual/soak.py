"""Soaks one runtime's server with mixed clients, then stops it with SIGTERM. Needs Linux.

    python -m tests.manual.soak asyncio --seconds 600

Every tenth of the time the clients rest, and the server reports what it holds.
"""

import argparse
import asyncio
import gc
import hashlib
import importlib
import io
import json
import os
import random
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from benchmarks.hosting import memory
from jac_bindings.threads import Responses, connect
from jac_proto import FileProgress, Limits, SendFile, ToolCall, ToolResult, TransferError

KEY = "soak-key"
CLIENTS = 6
PHOTO = random.Random(0).randbytes(3_000_000)


def model(request):
    text, last = request.message.text, request.conversation[-1]
    if isinstance(last, ToolResult):
        yield last.output
    elif text == "call":
        yield ToolCall("add", {"a": 1, "b": 2})
    elif text == "send":
        yield SendFile(PHOTO, "photo.bin")
    else:
        while text == "for ever":
            yield "word "
        yield from text


def holdings(server):
    gc.collect()
    return {
        "MiB": int(memory("VmRSS")),
        "objects": len(gc.get_objects()),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": threading.active_count(),
        "tasks": len(server._rt._running),
    }


def host(runtime, folder):
    """Reports for each line on stdin, and serves until SIGTERM."""
    serve = importlib.import_module(f"jac_bindings.{runtime}").serve
    # The sessions of the clients that vanish must have lapsed by the end of each rest.
    server = serve(model, keys=KEY, files=folder, limits=Limits(detached_lifetime=0.5))
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())

    def report():
        print(server.port, flush=True)
        for _ in open(0, closefd=False):  # noqa: SIM115
            print(json.dumps(holdings(server)), flush=True)

    async def main(sleep):
        async with server:
            threading.Thread(target=report, daemon=True).start()
            while not stop.is_set():
                await sleep(0.05)

    if runtime == "asyncio":
        asyncio.run(main(asyncio.sleep))
    elif runtime == "trio":
        trio = importlib.import_module("trio")
        trio.run(main, trio.sleep)
    else:
        with server:
            threading.Thread(target=report, daemon=True).start()
            stop.wait()


def add(a: int, b: int) -> int:
    return a + b


def chat(port, work):
    with connect(f"ws://127.0.0.1:{port}", api_key=KEY, tools=[add]) as session:
        assert session.ask("你好").result().text == "你好"
        assert session.ask("call").result().text == "3"


def cancel(port, work):
    with connect(f"ws://127.0.0.1:{port}", api_key=KEY) as session:
        next(iter(turn := session.ask("for ever")))
        turn.cancel()
        assert turn.result().finish_reason == "cancelled"


def vanish(port, work):
    with connect(f"ws://127.0.0.1:{port}", api_key=KEY, files=work) as session:
        turn = session.ask(random.choice(["for ever", "send"]))
        next(iter(turn))
        session.abort()


def reset(port, work):
    with socket.create_connection(("127.0.0.1", port)) as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        sock.sendall(b"POST /v1/resp")


def download(port, work):
    with connect(f"ws://127.0.0.1:{port}", api_key=KEY, files=work) as session:
        assert session.ask("send").result().files[0].path.read_bytes() == PHOTO


def responses(port, work):
    with Responses(f"http://127.0.0.1:{port}", api_key=KEY) as client:
        assert client.create(input="hello", store=False).text == "hello"
        next(iter(client.stream(input="for ever", store=False)))


def resume(port, work):
    name, url = f"{os.urandom(8).hex()}.bin", f"ws://127.0.0.1:{port}"

    def cut(event):
        if isinstance(event, FileProgress):
            first.abort()

    with connect(url, api_key=KEY, tokens=work, on_transfer=cut) as first, suppress(TransferError):
        first.send_file(PHOTO, name)
    with connect(url, api_key=KEY, tokens=work) as second:
        assert second.send_file(PHOTO, name).file.sha256 == hashlib.sha256(PHOTO).hexdigest()


def storm(port, seconds, done):
    def client():
        while time.monotonic() < end:
            kind = random.choice([chat, cancel, vanish, reset, download, responses, resume])
            with tempfile.TemporaryDirectory() as work:
                kind(port, work)
            done[kind.__name__] += 1
            time.sleep(0.1)

    end = time.monotonic() + seconds
    with ThreadPoolExecutor(CLIENTS) as pool:
        for future in [pool.submit(client) for _ in range(CLIENTS)]:
            future.result()


def terminate_in_an_upload(server, port, folder):
    """The seconds that the server takes to stop while a stalled upload holds it."""
    stalled = threading.Event()

    class Stalling(io.BytesIO):
        def read(self, size):
            if self.tell() > len(PHOTO) / 2:
                stalled.set()
                server.wait()
            return super().read(size)

    def send():
        url = f"ws://127.0.0.1:{port}"
        with connect(url, api_key=KEY, reconnect=False) as session, suppress(TransferError):
            session.send_file(Stalling(PHOTO), "stalled.bin")

    (sender := threading.Thread(target=send)).start()
    assert stalled.wait(30)
    start = time.monotonic()
    server.terminate()
    assert server.wait(30) == 0
    seconds = time.monotonic() - start
    sender.join()
    (partial,) = Path(folder).rglob("*.jacpart")
    kept = partial.read_bytes()
    assert kept and PHOTO.startswith(kept)
    return seconds


def soak(runtime, seconds, folder):
    words = [sys.executable, "-c", f"from {__spec__.name} import host; host(*{(runtime, folder)})"]
    with subprocess.Popen(
        words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as server:
        try:
            port, done, reports = int(server.stdout.readline()), Counter(), []
            for _ in range(10):
                storm(port, seconds / 10, done)
                time.sleep(2)
                server.stdin.write(b"\n")
                reports.append(json.loads(server.stdout.readline()))
                print(done.total(), "clients:", reports[-1], flush=True)
                for path in Path(folder).glob("*/*.bin"):
                    path.unlink()
            took = terminate_in_an_upload(server, port, folder)
        finally:
            server.kill()
    print(dict(done), f"\nSIGTERM took {took:.1f} s, and the partial was kept")
    early, last = reports[2], reports[-1]
    assert all(last[name] <= early[name] for name in ("descriptors", "threads", "tasks"))
    assert all(last[name] <= 1.15 * early[name] for name in ("MiB", "objects"))
    assert took < Limits().close_timeout + 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Soak a server.")
    parser.add_argument("runtime", choices=["asyncio", "trio", "threads"])
    parser.add_argument("--seconds", type=float, default=600)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as uploads:
        soak(args.runtime, args.seconds, uploads)
