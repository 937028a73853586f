"""A server of its own meets each bad peer: how soon it refuses, and at what peak of memory.

The limits are the defaults, but for two timeouts. Needs Linux.
"""

import contextlib
import json
import select
import socket
import threading
import time
from itertools import count, repeat

from benchmarks import bare, files
from benchmarks.hosting import KEY, allow_many_sockets, dial, hosted, memory
from benchmarks.runtimes import host_ours
from jac_bindings.threads import Responses, connect
from jac_proto import JacError, Limits

MIB = 1024 * 1024
LIMITS = Limits(head_timeout=2, body_timeout=2)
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


def again_and_again(attack):
    return lambda port: [attack(port) for _ in range(12)]


def half_a_message(port):
    with bare.connect(port) as peer:
        peer.sock.sendall(bare.header(1, 16 * MIB, masked=True) + b"x" * 15 * MIB)


def never_reading(port):
    with bare.connect(port) as peer:
        peer.send("user.message", content="never stop")
        time.sleep(3)


def many_connections(port):
    with contextlib.ExitStack() as stack:
        for _ in range(2500):
            stack.enter_context(dial(port)).sendall(b"GET / HTTP/1.1\r\nA: " + b"a" * 60_000)


def endless_line(port):
    """Here the server's process is the client, of a server that never ends its first line."""

    def answer():
        with listener.accept()[0] as sock, contextlib.suppress(OSError):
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
JUST_WITHIN = {
    "the largest message": over_jac(asking(lambda: "x" * (16 * MIB - 99)), "assistant.done"),
    "the largest message, with an emoji": over_jac(
        asking(lambda: "🦕" + "x" * (16 * MIB - 99)), '"type"'
    ),
    "the most values": over_jac(
        lambda: updating(lambda: f"[{'{},' * 249_000}0]")() + asking(lambda: "hi")(), '"type"'
    ),
    "the largest body": over_http(posting(lambda: "x" * (32 * MIB - 99)), "HTTP/1.1"),
    "the largest body, with an emoji": over_http(
        posting(lambda: "🦕" + "x" * (32 * MIB - 99)), "HTTP/1.1"
    ),
    "full conversations, one after another": again_and_again(endless_conversation),
    "half messages, one after another": again_and_again(half_a_message),
    "the largest bodies, one after another": again_and_again(
        over_http(posting(lambda: "x" * (32 * MIB - 999)), "HTTP/1.1")
    ),
    "a peer that never reads": never_reading,
    "a flood of connections": many_connections,
}


def run(bench):
    allow_many_sockets()
    cases = PAST_A_LIMIT | JUST_WITHIN
    for case in filter(bench.wants, list(cases)[: bench.size(None, 3)]):
        with files.workplace(), hosted(__name__, ["server"]) as ports:
            seconds = cases[case](ports["server"])
            with connect(f"ws://127.0.0.1:{ports['server']}", api_key=KEY) as next_client:
                peak = float(next_client.ask("your peak?").result().text)
        if case in PAST_A_LIMIT:
            bench.figure(f"{case}: refused after", seconds, "s", at_most=1)
        bench.figure(f"{case}: peak memory", peak, "MiB", at_most=120)
