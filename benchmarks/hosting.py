"""Runs a benchmark's server in a process of its own, and talks to it through a bare socket."""

import contextlib
import socket
import subprocess
import sys
from pathlib import Path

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


def run_uvicorn(app, **options):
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
        **options,
    )
    uvicorn.Server(config).run([listener])


def dial(port):
    sock = socket.create_connection(("127.0.0.1", port), timeout=120)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def receive(sock):
    if data := sock.recv(256 * 1024):
        return data
    raise ConnectionError("the server closed the connection")
