"""A server meets bad peers: how soon it refuses, at what peak of memory, and who else suffers.

The limits are the defaults, but for two timeouts that slow peers run into. Needs Linux.
"""

import contextlib
import json
import resource
import select
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count, repeat

from benchmarks import bare, files
from benchmarks.hosting import KEY, allow_many_sockets, dial, hosted, memory
from benchmarks.runtimes import host_ours
from jac_bindings.threads import Responses, connect
from jac_proto import JacError, Limits

MIB = 1024 * 1024
LIMITS = Limits(head_timeout=2, body_timeout=2)
OTHER_KEY = "another-key"
POST = f"POST /v1/responses HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n".encode()


async def model(request):
    text = request.message.text
    if text.startswith("read "):
        yield read_an_endless_line(text[5:])
    while text == "never stop":
        yield "word " * 100
    yield str(memory("VmHWM"))


def read_an_endless_line(url):
    with Responses(url) as client:
        try:
            client.stream(input="").result()
        except JacError as error:
            return f"{error} "


def host(name):
    if name == "capped":
        resource.setrlimit(resource.RLIMIT_AS, (1024 * MIB, 1024 * MIB))
        host_ours("asyncio", model, keys={"greedy": KEY, "other": OTHER_KEY})
    host_ours("asyncio", model, keys=KEY, files=files.here(), limits=LIMITS)


def message(type, **fields):
    return bare.text_frame(json.dumps({"type": type, **fields}, ensure_ascii=False), masked=True)


def post(body):
    return POST + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)


def push(sock, pieces, wanted):
    """Sends until the answer has `wanted`. Gives the seconds from the start."""
    start, heard, unsent, pieces = time.monotonic(), b"", b"", iter(pieces)
    sock.setblocking(False)
    while wanted.encode() not in heard:
        unsent = unsent or memoryview(next(pieces, b""))
        readable, writable, _ = select.select([sock], [sock] if unsent else [], [], 30)
        assert readable or writable, heard[-300:]
        if readable:
            data = sock.recv(MIB)
            assert data, heard[-300:]
            heard = heard[-300:] + data
        else:
            unsent = unsent[sock.send(unsent) :]
    return time.monotonic() - start


def over_jac(pieces, wanted):
    def attack(port):
        prepared = pieces()
        with bare.connect(port) as peer:
            return push(peer.sock, prepared, wanted)

    return attack


def over_http(pieces, wanted, allowed=0):
    def attack(port):
        prepared = pieces()
        with dial(port) as sock:
            return push(sock, prepared, wanted) - allowed

    return attack


def fragments(size):
    frame = bare.header(0, size, masked=True) + b"x" * size
    yield b"\x01" + frame[1:]
    yield from repeat((b"\x00" + frame[1:]) * (1 + 65536 // size))


def endless_conversation(port):
    question, start = message("user.message", content="🦕" + "x" * 100_000), time.monotonic()
    with bare.connect(port) as peer:
        while True:
            peer.sock.sendall(question)
            while (answer := peer.receive())["type"] == "assistant.chunk":
                pass
            if answer["type"] == "error":
                assert "max_conversation_size" in answer["message"]
                return time.monotonic() - start


def endless_line(port):
    """Here the server's process is the client, of a server that never ends its first line."""

    def answer():
        with listener.accept()[0] as sock, contextlib.suppress(OSError):
            sock.recv(MIB)  # The request.
            sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: ")
            while True:
                sock.sendall(b"x" * MIB)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer, daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        return over_jac(asking(lambda: f"read {url}"), "max_event_size")(port)


def asking(content):
    return lambda: [message("user.message", content=content())]


def updating(schema):
    text = '{"type":"tool.update","add":[{"name":"t","parameters":{"a":%s}}]}'
    return lambda: [bare.text_frame(text % schema(), masked=True)]


def posting(text):
    return lambda: [post(json.dumps({"input": text()}, ensure_ascii=False).encode())]


PING = bare.header(9, 0, masked=True)
CHUNK = b"10000\r\n" + b" " * 0x10000 + b"\r\n"
PAST_A_LIMIT = {
    "a huge message": over_jac(lambda: [bare.header(1, 1 << 40, True)], "max_message_size"),
    "endless tiny fragments": over_jac(lambda: fragments(1), "max_fragments"),
    "endless large fragments": over_jac(lambda: fragments(60_000), "max_message_size"),
    "deep nesting": over_jac(updating(lambda: "[" * 8_000_000 + "]" * 8_000_000), "max_json_depth"),
    "too many values": over_jac(updating(lambda: f"[{'{},' * 5_000_000}0]"), "max_json_items"),
    "a flood of pings": over_jac(lambda: repeat(PING * 1000), "max_control_rate"),
    "a flood of offers": over_jac(
        lambda: (message("file.offer", transfer_id=n, name="a", size=9) for n in count(1, 2)),
        "max_control_rate",
    ),
    "a flood of tool updates": over_jac(lambda: repeat(*updating(lambda: 0)()), "max_control_rate"),
    "an endless conversation": endless_conversation,
    "an endless SSE line": endless_line,
    "an endless head": over_http(lambda: repeat(b"GET /" * 1000), "max_head_size"),
    "an endless body": over_http(
        lambda: [POST + b"Transfer-Encoding: chunked\r\n\r\n", *[CHUNK] * 1000], "max_body_size"
    ),
    "a slow upgrade": over_http(lambda: [bare.upgrade_request()[:-2]], "head_timeout", 2),
    "a slow body": over_http(lambda: [post(b"{}")[:-1]], "body_timeout", 2),
}


def largest_requests():
    """The kind and the bytes of each largest body and message."""
    for first in ("x", "🦕"):
        text = first + "x" * (16 * MIB - 99)
        yield "body", post(json.dumps({"input": text + text[1:]}, ensure_ascii=False).encode())
        yield "JAC", message("user.message", content=text)
        yield "Responses", message("response.create", input=text)


def open_for(kind, port):
    sock = dial(port)
    if kind == "JAC":
        sock.sendall(bare.upgrade_request() + message("session.declare"))
    elif kind == "Responses":
        sock.sendall(bare.upgrade_request().replace(bare.PATH.encode(), b"/v1/responses"))
    return sock


def peak_memory(port, key=KEY):
    with connect(f"ws://127.0.0.1:{port}", api_key=key) as session:
        return float(session.ask("your peak?").result().text)


def one_greedy_user(port, connections, seconds):
    """How long each of another user's turns took meanwhile. They raise if they fail."""
    requests, end = list(largest_requests()), time.monotonic() + seconds

    def be_greedy(number):
        kind, data = requests[number % len(requests)]
        unfinished = number // len(requests) % 2
        while time.monotonic() < end:
            with contextlib.suppress(OSError), open_for(kind, port) as sock:
                sock.sendall(memoryview(data)[: len(data) - unfinished])
                time.sleep(1)

    taken, short = [], post(b'{"input":"hi"}').replace(KEY.encode(), OTHER_KEY.encode())
    with ThreadPoolExecutor(connections) as pool:
        greedy = pool.map(be_greedy, range(connections))
        while time.monotonic() < end:
            start = time.monotonic()
            if len(taken) % 2:
                assert peak_memory(port, OTHER_KEY)
            else:
                with dial(port) as sock:  # Our own client would hide a 503 by trying again.
                    push(sock, [short], '"status":"completed"')
            taken.append(time.monotonic() - start)
            time.sleep(0.05)
        list(greedy)
    return taken


def alone(attack):
    """What `attack` gives against a new server, and that server's peak memory."""
    with files.workplace(), hosted(__name__, ["server"]) as ports:
        return attack(ports["server"]), peak_memory(ports["server"])


def run(bench):
    allow_many_sockets()
    if bench.wants(case := "a peer past a limit"):
        results = [alone(each) for each in list(PAST_A_LIMIT.values())[: bench.size(None, 2)]]
        seconds, peak = map(max, zip(*results, strict=True))
        bench.figure(f"{case}: the slowest refusal", seconds, "s", at_most=1)
        bench.figure(f"{case}: the highest peak of memory", peak, "MiB", at_most=120)
    if bench.wants(case := "the largest legal body") and not bench.quick:
        for text, first in (("ASCII", "x"), ("with an emoji", "🦕")):
            body = posting(lambda first=first: first + "x" * (32 * MIB - 99))
            bench.figure(
                f"{case}, {text}: peak memory", alone(over_http(body, "HTTP/1.1"))[1], "MiB"
            )
    if bench.wants(case := "200 greedy connections of one user, in 1 GiB of address space"):
        with hosted(__name__, ["capped"]) as ports:
            taken = one_greedy_user(ports["capped"], bench.size(200, 12), bench.size(20, 1))
            peak = peak_memory(ports["capped"], OTHER_KEY)
        bench.figure(f"{case}: another user's turns, all successful", len(taken), "turns")
        bench.figure(f"{case}: the slowest of them", max(taken), "s")
        bench.figure(f"{case}: peak memory", peak, "MiB")
