"""Blocking HTTP clients, and every way to serve them."""

import contextlib
import json
import os
import shutil
import socket
from functools import partial

import httpx
import pytest

from jac_proto.errors import ModelError
from jac_proto.model import Image, Thinking, ToolCall, ToolResult, Usage
from tests.bindings.asgi_hosts import HOSTS, serve_asgi
from tests.bindings.runtimes import RUNTIMES, leftovers

KEYS = {"ann": "key-ann", "bob": "key-bob"}
ANN = {"Authorization": "Bearer key-ann"}


def describe(request):
    """Calls the first tool if it has one; else repeats the conversation, part by part."""
    yield Thinking("hm")
    if request.message.text == "fail":
        yield "so far"
        raise ModelError("out of fossils")
    if request.message.text == "crash":
        raise RuntimeError("a secret")
    last = request.conversation[-1]
    if isinstance(last, ToolResult):
        yield last.output
    elif request.tools:
        yield ToolCall(request.tools[0].name, {"query": "恐龙"})
    else:
        for item in request.conversation:
            yield from [f"<{p.url}>" if isinstance(p, Image) else p for p in item.content]
    yield Usage(3, 4, 1)


def visit(way, client, model=describe, keys=KEYS, **options):
    """Serves `model` on a runtime or under an ASGI server, and calls `client` with the port."""

    async def main():
        async with rt.serve(model, port=0, keys=keys, **options) as server:
            await rt.in_thread(client, server.port)

    with leftovers():
        if way in HOSTS:
            with serve_asgi(model, way, keys=keys, **options) as server:
                client(server.port)
        else:
            rt = RUNTIMES[way]()
            rt.run(main)


def on_servers(*ways):
    return pytest.mark.parametrize("visit", [partial(visit, way) for way in ways], ids=ways)


every_server = on_servers(*RUNTIMES, *HOSTS)
own_server = on_servers(*RUNTIMES)  # For what an ASGI app leaves to its server.


def post(port, content=None, **fields):
    url = f"http://127.0.0.1:{port}/v1/responses"
    return httpx.post(
        url, content=content or json.dumps(fields), headers=ANN, verify=False, timeout=30
    )


def http_client(server, key="key-ann"):
    """An httpx client whose paths start after `/v1`."""
    headers = {"Authorization": f"Bearer {key}"}
    return httpx.Client(base_url=server.url + "/v1", headers=headers, verify=False, timeout=30)


def events_in(lines):
    """The JSON of each event in the lines of a stream."""
    return (json.loads(line[6:]) for line in lines if line.startswith("data: {"))


def request_bytes(**fields):
    body = json.dumps(fields).encode()
    head = b"POST /v1/responses HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer key-ann\r\n"
    return head + b"Content-Length: %d\r\n\r\n" % len(body) + body


@contextlib.contextmanager
def dial(port, data):
    with socket.create_connection(("127.0.0.1", port), timeout=20) as sock:
        sock.sendall(data)
        yield sock


def read_until(sock, marker):
    data = b""
    while marker not in data:
        piece = sock.recv(1 << 20)
        assert piece, data
        data += piece
    return data


def need(program):
    """The path of a program that CI must have, and that a developer may lack."""
    path = shutil.which(program, path=os.environ["PATH"] + os.pathsep + "/usr/sbin")
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    return path
