"""The gateway's CPU for a token, beside nginx, which reads none of it. Needs Linux and nginx.

This process is both the upstream and the clients. It spreads the tokens of 50 streams evenly, at
50 a second each, so that nearly every token wakes the gateway by itself.
"""

import asyncio
import contextlib
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks import bare, server_peers
from benchmarks.asking import Jac, Responses
from benchmarks.harness import Timed
from benchmarks.hosting import KEY, dial
from benchmarks.runtimes import host_ours

NGINX = """
daemon off; master_process off; pid nginx.pid; events {}
http {
    access_log off; client_body_temp_path temp; proxy_temp_path temp;
    fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    upstream behind { server 127.0.0.1:%d; keepalive 64; }
    server {
        listen 127.0.0.1:%d;
        location / {
            proxy_pass http://behind; proxy_buffering off;
            proxy_http_version 1.1; proxy_set_header Connection "";
        }
    }
}
"""
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
WORDS = {"English": " Triassic", "Chinese": "三叠纪"}


def host(runtime, port):
    from jac_bindings.models import Upstream

    host_ours(runtime, Upstream(f"http://127.0.0.1:{port}", "m"), keys=KEY)


@contextlib.contextmanager
def started(name, behind):
    """Gives the process id and the port of a gateway in front of the port `behind`."""
    with contextlib.ExitStack() as stack:
        if name == "nginx":
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            Path(folder, "nginx.conf").write_text(NGINX % (behind, port))
            nginx = shutil.which("nginx", path=os.environ["PATH"] + os.pathsep + "/usr/sbin")
            command = [nginx or "nginx", "-p", folder, "-c", "nginx.conf", "-e", "error.log"]
        else:
            command = [sys.executable, "-c", f"import {__name__} as m; m.host({name!r}, {behind})"]
        child = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        stack.callback(child.kill)
        if name != "nginx":
            port = int(child.stdout.readline())
        while child.poll() is None:
            with contextlib.suppress(ConnectionError), dial(port):
                break
            time.sleep(0.01)
        yield child.pid, port


def cpu(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(task.read_text().split()[0]) for task in tasks) / 1e9


def recorded(piece, count):
    """A response as HTTP chunks: its start, each of its tokens, and its end."""

    async def pieces():
        for _ in range(count):
            yield piece

    async def events():
        return [event.encode() async for event in server_peers.response_events(pieces())]

    chunks = [b"%x\r\n%b\r\n" % (len(event), event) for event in asyncio.run(events())]
    return HEAD + b"".join(chunks[:4]), chunks[4:-5], b"".join(chunks[-5:]) + b"0\r\n\r\n"


def read_request(peer):
    peer.reader.read(int(re.search(rb"(?i)content-length: *(\d+)", peer.read_head())[1]))


@contextlib.contextmanager
def asked(name, way, streams):
    """A gateway whose clients have each asked once: its id, its clients and its connections."""
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.settimeout(60)
        pid, port = stack.enter_context(started(name, listener.getsockname()[1]))
        askers, peers = [], []
        for _ in range(streams):
            askers.append(stack.enter_context((Responses if name == "nginx" else way)(port)))
            askers[-1].ask("hi")
            peers.append(stack.enter_context(bare.Peer(listener.accept()[0], client=False)))
            read_request(peers[-1])
        yield pid, askers, peers


def tokens(name, way, piece, streams, count):
    warm_up = 5
    start, middle, end = recorded(piece, warm_up + count)
    with asked(name, way, streams) as (pid, askers, peers):
        for peer in peers:
            peer.sock.sendall(start)
        due = time.monotonic() + 0.1
        for number, token in enumerate(middle):
            if number == warm_up:
                before = cpu(pid)
            for peer in peers:
                time.sleep(max(0, due - time.monotonic()))
                peer.sock.sendall(token)
                due += 0.02 / streams
        time.sleep(0.01)
        seconds = cpu(pid) - before
        for peer in peers:
            peer.sock.sendall(end)
        return Timed(seconds, {asker.answer().count(asker.TOKEN) - warm_up for asker in askers})


def requests(name, way, times):
    start, middle, end = recorded(" ok", 5)
    whole = b"".join([start, *middle, end])
    with asked(name, way, 1) as (pid, [asker], [peer]):
        before = cpu(pid)
        for _ in range(times):
            peer.sock.sendall(whole)
            answer = asker.answer()
            asker.ask("hi")
            read_request(peer)
        return Timed(cpu(pid) - before, answer.count(asker.TOKEN))


def run(bench):
    streams, count, times = bench.size(50, 2), bench.size(50, 2), bench.size(300, 2)
    for label, way, words, names in [
        ("a Responses client", Responses, "English", ["uvloop", "nginx", "asyncio"]),
        ("a Responses client, Chinese", Responses, "Chinese", ["uvloop", "nginx"]),
        ("a JAC client", Jac, "English", ["uvloop", "nginx"]),
    ]:
        bench.compare(
            f"lone tokens to {label}",
            {name: partial(tokens, name, way, WORDS[words], streams, count) for name in names},
            amount=streams * count,
            unit="tokens",
            expected={count},
            targets={"nginx": 0.5},
        )
    bench.compare(
        "requests of five tokens",
        {name: partial(requests, name, Responses, times) for name in ("uvloop", "nginx")},
        amount=times,
        unit="requests",
        expected=5,
    )
