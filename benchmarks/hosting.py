"""Runs a benchmark's server in a process of its own, and talks to it through a bare socket."""

import contextlib
import json
import socket
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness import Timed

KEY = "benchmark-key"


@contextlib.contextmanager
def hosted(module, names):
    """Calls `module.host(name)` in a child for each name, and gives the ports that they print."""
    with contextlib.ExitStack() as stack:
        children = {}
        for name in names:
            command = [sys.executable, "-c", f"import {module} as m; m.host({name!r})"]
            children[name] = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(children[name].kill)
        yield {name: int(child.stdout.readline()) for name, child in children.items()}


def memory(field, pid="self"):
    """A process's VmRSS or VmHWM in MiB. Needs Linux."""
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


def allow_many_sockets():
    """For this process and the servers that it starts."""
    import resource

    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def run_uvicorn(app):
    """uvicorn at its best: httptools, uvloop if it is installed, no log and no compression."""
    import uvicorn

    # With the protocol named, asyncio sets TCP_NODELAY on the connections.
    listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.bind(("127.0.0.1", 0))
    listener.listen(1024)
    print(listener.getsockname()[1], flush=True)
    config = uvicorn.Config(
        app,
        http="httptools",
        log_level="error",
        access_log=False,
        proxy_headers=False,
        ws_per_message_deflate=False,
    )
    uvicorn.Server(config).run([listener])


def dial(port):
    sock = socket.create_connection(("127.0.0.1", port), timeout=120)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def post(port, fields, check, times=1, clients=1):
    """Sends a request `times` on each connection. Only then does `check` get the last bodies."""
    body = json.dumps(fields, ensure_ascii=False).encode()
    request = (
        f"POST /v1/responses HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    ).encode() + body
    with contextlib.ExitStack() as stack:
        socks = [stack.enter_context(dial(port)) for _ in range(clients)]
        seconds, bodies = exchange(socks, request, _read_response, times)
    return Timed(seconds, [check(_unchunk(b) if fields.get("stream") else b) for b in bodies])


def exchange(socks, request, read, times):
    """The seconds for `times` rounds of one request on each socket, and the last answers."""
    start = time.perf_counter()
    for _ in range(times):
        for sock in socks:
            sock.sendall(request)
        answers = [read(sock) for sock in socks]
    return time.perf_counter() - start, answers


def _read_response(sock):
    data = bytearray()
    while b"\r\n\r\n" not in data:
        data += receive(sock)
    head, _, data = data.partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200"), head + data
    length = head.partition(b"content-length: ")[2].partition(b"\r")[0]
    while len(data) < int(length) if length else not data.endswith(b"\r\n0\r\n\r\n"):
        data += receive(sock)
    return bytes(data)


def receive(sock):
    if data := sock.recv(256 * 1024):
        return data
    raise ConnectionError("the server closed the connection")


def _unchunk(data):
    return b"".join(data.split(b"\r\n")[1::2])  # Neither server writes a CR in an event.
