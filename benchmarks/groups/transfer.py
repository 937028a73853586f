"""One large file, read or written and verified, over loopback.

With a spare core the other end is a bare peer that neither hashes nor touches a file. With both
ends here, each library talks to itself in another process. Every event loop is uvloop.
"""

import asyncio
import hashlib
import os
import socket
import statistics
import subprocess
import sys
import time
from functools import partial

import uvloop

from benchmarks import bare, files, transfer_peers
from benchmarks.files import BLOCK, MIB
from benchmarks.harness import Timed
from benchmarks.hosting import KEY, hosted
from benchmarks.runtimes import RUNTIMES, binding, host_ours
from benchmarks.runtimes import run as run_on
from jac_proto import SendFile

LIBRARIES = ("websockets", "aiohttp", "picows")


def bare_download(peer, size):
    peer.send("file.offer", transfer_id=2, name="file", size=size)
    peer.send("assistant.done")
    sent, allowed, block = 0, 0, memoryview(BLOCK)
    while sent < size:
        if sent == allowed:
            grant = peer.receive()
            allowed = max(allowed, grant["offset"] + grant["credit"])
            continue
        data = block[sent % MIB :][: allowed - sent]
        header = bare.header(2, len(data) + 16) + bare.FILE_HEADER.pack(1 << 24, 2, sent)
        peer.sock.sendall(header, getattr(socket, "MSG_MORE", 0))
        peer.sock.sendall(data)
        sent += len(data)
    peer.send("file.complete", transfer_id=2, sha256=files.digest(size // MIB))


def bare_upload(peer, offer):
    number, got = offer["transfer_id"], 0
    peer.send("file.accept", transfer_id=number, offset=0, credit=16 * MIB, max_chunk=MIB)
    while isinstance(message := peer.receive(), int):
        got += message - 16
        peer.send("file.ack", transfer_id=number, offset=got, credit=16 * MIB)
    peer.send("file.complete", transfer_id=number, sha256=message["sha256"])


def bare_peer(peer, message):
    match message["type"]:
        case "user.message":
            bare_download(peer, int(message["content"]) * MIB)
        case "file.offer":
            bare_upload(peer, message)
        case "get":
            peer.receive()
            frame = bare.header(2, MIB // 4)
            frames = b"".join(frame + BLOCK[at : at + MIB // 4] for at in range(0, MIB, MIB // 4))
            for _ in range(message["size"]):
                peer.sock.sendall(frames)
            peer.send("end", sha256=files.digest(message["size"]))
        case "put":
            peer.send("ready")
            while isinstance(message := peer.receive(), int):
                pass
            peer.send("end", sha256=message["sha256"])


def model(request):
    yield SendFile(files.source(int(request.message.text)), fresh_name())


def fresh_name():
    return f"{os.urandom(8).hex()}.bin"


def host(name):
    library, _, variant = name.partition(", ")
    tls = bare.server_tls() if variant == "TLS" else None
    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
    if variant == "no numpy":
        sys.modules["numpy"] = None
    if library == "bare":
        bare.serve(bare_peer)
    elif library in RUNTIMES:
        host_ours(library, model, keys=KEY, ssl=tls, files=files.here() / f"received {name}")
    transfer_peers.host(library, tls)


def ours(runtime, url, tls, direction, mebibytes):
    files.clear()
    inbox, path = files.here() / "received", files.source(mebibytes)
    session = binding(runtime).connect(url, api_key=KEY, ssl=tls, files=inbox)

    def start():
        if direction == "up":
            return session.send_file(path, fresh_name())
        return session.ask(str(mebibytes)).result()

    def timed(began, result):
        file = result.file if direction == "up" else result.files[0]
        return Timed(time.perf_counter() - began, file.sha256)

    async def main():
        async with session:
            return timed(time.perf_counter(), await start())

    if runtime != "threads":
        return run_on(runtime, main)
    with session:
        return timed(time.perf_counter(), start())


def without_numpy(*arguments):
    with files.no_numpy():
        return ours("asyncio", *arguments)


def small_files(bench, port):
    """One `jac-proto send`, from its first line of output to its last."""
    count, case = bench.size(3000, 20), "small files in one send"
    if not bench.wants(case):
        return
    (folder := files.here() / "small").mkdir()
    names = [f"{number}.bin" for number in range(count)]
    for name in names:
        (folder / name).write_bytes(os.urandom(1000))
    env = {**os.environ, "JAC_API_KEY": KEY, "XDG_STATE_HOME": str(files.here() / "received")}
    words = [sys.executable, "-m", "jac_bindings.cli", "send", f"ws://127.0.0.1:{port}", *names]
    rates = []
    for _ in range(bench.rounds):
        files.clear()
        with subprocess.Popen(words, env=env, cwd=folder, stdout=subprocess.PIPE) as command:
            times = [time.perf_counter() for _ in command.stdout]
        assert (command.returncode, len(times)) == (0, count)
        rates.append((count - 1) / (times[-1] - times[0]))
    bench.figure(case, statistics.median(rates), "files/s")


def sha256(url, tls, direction, mebibytes):
    start, running = time.perf_counter(), hashlib.sha256()
    for _ in range(mebibytes):
        running.update(BLOCK)
    return Timed(time.perf_counter() - start, running.hexdigest())


def writing(url, tls, direction, mebibytes):
    """No receiver can be faster than this."""
    files.clear()
    (folder := files.here() / "received").mkdir()
    start = time.perf_counter()
    with (folder / "file").open("wb", buffering=0) as file:
        written = sum(file.write(BLOCK) for _ in range(mebibytes))
    return Timed(time.perf_counter() - start, files.digest(written // MIB))


CLIENTS = {
    **{runtime: partial(ours, runtime) for runtime in RUNTIMES},
    **{library: partial(transfer_peers.transfer, library) for library in LIBRARIES},
    "SHA-256 alone": sha256,
    "writing alone": writing,
    "asyncio, no numpy": without_numpy,
}


def counted(function, costs):
    """Runs a contender, and adds the CPU of this process to `costs`."""
    files.clear()
    start = time.process_time()
    result = function()
    costs.append(time.process_time() - start)
    return result


def run(bench):
    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
    try:
        compare_all(bench)
    finally:
        asyncio.set_event_loop_policy(None)


def compare_all(bench):
    size, tls = bench.size(512, 4), bare.client_tls()

    def compare(case, direction, targets, server=None, subject="asyncio", size=size):
        if not bench.wants(case := f"{case}, {direction}"):
            return
        files.source(size)
        secure = "TLS" in case
        contenders = {}
        for name in (subject, *targets):
            port = ports.get(server or (f"{name}, TLS" if secure else name), ports["asyncio"])
            url = f"{'wss' if secure else 'ws'}://127.0.0.1:{port}"
            contenders[name] = partial(CLIENTS[name], url, tls if secure else None, direction, size)
        if server:
            contenders[subject]()  # The bare peer works its digest out once.
        expected, costs = files.digest(size), {name: [] for name in contenders}
        contenders = {name: partial(counted, contenders[name], costs[name]) for name in costs}
        bench.compare(case, contenders, amount=size, unit="MiB", expected=expected, targets=targets)
        for name in costs if server else ():
            cost = statistics.median(costs[name]) / size * 1e6
            bench.figure(f"{case}, the CPU of {name}", cost, "µs a MiB")

    servers = [
        "bare",
        *RUNTIMES,
        *LIBRARIES,
        "asyncio, no numpy",
        "asyncio, TLS",
        "websockets, TLS",
    ]
    with files.workplace(), hosted(__name__, servers) as ports:
        for way in ("down", "up"):
            targets = {"SHA-256 alone": 0.8, "picows": None}
            targets |= {"writing alone": None} if way == "down" else {}
            compare("a spare core", way, targets, server="bare")
            compare("both ends", way, {"picows": 0.95, "websockets": None, "aiohttp": None})
            compare("both ends, TLS", way, {"websockets": None}, size=size // 4)
        compare("runtimes", "up", {"trio": None, "threads": None}, size=size // 2)
        compare("without numpy", "up", {"websockets": None}, None, "asyncio, no numpy", size // 2)
        small_files(bench, ports["asyncio"])
    if bench.wants("on disk, down"):
        with files.workplace(on_disk=True), hosted(__name__, ["asyncio", "websockets"]) as ports:
            compare("on disk", "down", {"websockets": None}, size=size // 2)
