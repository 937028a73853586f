"""Cutting data into WebSocket messages and putting it together again, with no I/O.

Uploads are masked and downloads are not. websockets runs with its C extension, except in the
rows without numpy, which also show its pure-Python masking.
"""

import gc
import random
import sys
import time
import tracemalloc
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import websockets.frames
import websockets.utils
from websockets.protocol import Protocol, Side
from wsproto.connection import Connection, ConnectionType
from wsproto.events import BytesMessage, TextMessage

from benchmarks.harness import Timed
from jac_proto.http.url import parse_url
from jac_proto.limits import KIB, MIB, Limits
from jac_proto.websocket import ClientWebSocket, ServerWebSocket, masking

HEADER = bytes(16)
READ = 256 * KIB
OTHER = {"client": "server", "server": "client"}
LIMITS = Limits()
TEXTS = {
    "100-byte": "a streamed piece of text, " * 3 + "x" * 16,
    "300-byte": "a streamed piece of text, " * 11 + "x" * 8,
    "Chinese": '{"type":"assistant.chunk","delta":{"content":"这是一块三叶虫化石，来自寒武纪🙂"}}',
}


def opened(role):
    client = ClientWebSocket(parse_url("ws://127.0.0.1"), 0, target="/", subprotocol=None)
    server = ServerWebSocket(0, path=None, subprotocol=None, authenticate=lambda key: "user")
    server.receive_data(client.data_to_send(), 0)
    client.receive_data(server.data_to_send(), 0)
    return client if role == "client" else server


# Each library as three functions: frame a chunk, frame texts, and read bytes into messages.


class Ours:
    def __init__(self, role):
        self.websocket = opened(role)

    def chunk(self, payload):
        self.websocket.send_binary(HEADER, payload)
        return self.websocket.data_to_send()

    def texts(self, texts):
        self.websocket.send_texts(texts)
        return self.websocket.data_to_send()

    def read(self, data):
        return self.websocket.receive_data(data, 0)


class Websockets:
    def __init__(self, role):
        self.protocol = Protocol(Side[role.upper()], max_size=LIMITS.max_message_size)

    def chunk(self, payload):
        self.protocol.send_binary(HEADER + payload)
        return b"".join(self.protocol.data_to_send())

    def texts(self, texts):
        for text in texts:
            self.protocol.send_text(text)
        return b"".join(self.protocol.data_to_send())

    def read(self, data):
        self.protocol.receive_data(data)
        frames = self.protocol.events_received()
        return [frame.data.decode() if frame.opcode == 1 else frame.data for frame in frames]


class Wsproto:
    def __init__(self, role):
        self.connection = Connection(ConnectionType[role.upper()])
        self.pieces = []

    def chunk(self, payload):
        return self.connection.send(BytesMessage(HEADER + payload))

    def texts(self, texts):
        return b"".join([self.connection.send(TextMessage(text.decode())) for text in texts])

    def read(self, data):
        self.connection.receive_data(data)
        messages = []
        for event in self.connection.events():
            self.pieces.append(event.data)
            if event.message_finished:
                messages.append(event.data[:0].join(self.pieces))
                self.pieces = []
        return messages


LIBRARIES = {"jac-proto": Ours, "websockets": Websockets, "wsproto": Wsproto}


def cut(data, size):
    view = memoryview(data)
    return [view[at : at + size] for at in range(0, len(view), size)]


def send(library, role, method, batches):
    """Times the framing of `batches`. The result is what websockets reads from the last."""
    frame = getattr(library(role), method)
    start = time.perf_counter()
    for batch in batches:
        wire = frame(batch)
    seconds = time.perf_counter() - start
    return Timed(seconds, Websockets(OTHER[role]).read(wire))


def receive(library, role, reads):
    """Times the reading of `reads`. The result is the number of messages, and the last."""
    read, count = library(role).read, 0
    start = time.perf_counter()
    for data in reads:
        messages = read(data)
        count += len(messages)
    return Timed(time.perf_counter() - start, (count, messages[-1]))


def copy(chunks, result):
    start = time.perf_counter()
    for chunk in chunks:
        bytes(chunk)
    return Timed(time.perf_counter() - start, result)


@contextmanager
def no_numpy():
    masking.load_numpy.cache_clear()
    with mock.patch.dict(sys.modules):
        sys.modules["numpy"] = None
        yield
    masking.load_numpy.cache_clear()


def without_c(contender):
    with mock.patch.object(websockets.frames, "apply_mask", websockets.utils.apply_mask):
        return contender()


def chunks_in_one_direction(bench, sender, size, label, pure):
    data = random.Random(size).randbytes(bench.size(min(32 * MIB, 4096 * size), size))
    chunks = cut(data, size)
    reads = cut(b"".join(map(Ours(sender).chunk, chunks)), READ)
    last = HEADER + chunks[-1]
    for step, expected, work in (
        ("split and frame", [last], lambda library: send(library, sender, "chunk", chunks)),
        ("reassemble", (len(chunks), last), lambda library: receive(library, OTHER[sender], reads)),
    ):
        contenders = {name: partial(work, library) for name, library in LIBRARIES.items()}
        if pure:
            contenders["websockets without C"] = partial(without_c, contenders["websockets"])
        contenders["plain copy"] = partial(copy, chunks, expected)
        case = f"{step} {size // KIB} KiB chunks, {label}"
        bench.compare(case, contenders, amount=len(data) / MIB, unit="MiB", expected=expected)


def texts_in_one_direction(bench, sender, name, text):
    count = bench.size(10_000, 200)
    texts = [f"{number:06}{text}" for number in range(count)]
    encoded = [text.encode() for text in texts]
    batches = [encoded[at : at + 100] for at in range(0, count, 100)]
    label = f"{name} texts, {'masked' if sender == 'client' else 'unmasked'}"
    compare = partial(bench.compare, amount=count, unit="messages")
    compare(
        f"frame {label}",
        {key: partial(send, each, sender, "texts", batches) for key, each in LIBRARIES.items()},
        expected=texts[-100:],
    )
    framer = Ours(sender)
    for how, reads in (
        ("in bulk", cut(framer.texts(encoded), READ)),
        ("one a read", [memoryview(framer.texts([text])) for text in encoded]),
    ):
        compare(
            f"read {label}, {how}",
            {key: partial(receive, each, OTHER[sender], reads) for key, each in LIBRARIES.items()},
            expected=(count, texts[-1]),
        )


def growth(bench):
    def one_message(size, read_size):
        reads = cut(Ours("client").chunk(bytes(size)), read_size)
        return lambda: receive(Ours, "server", reads).seconds

    def many_texts(count):
        reads = [Ours("server").texts([b"x" * 100] * count)]
        return lambda: receive(Ours, "client", reads).seconds

    def fragments(count):
        reads = [b"\x02\x01x" + b"\x00\x01x" * count + b"\x80\x00"]
        return lambda: receive(Ours, "client", reads).seconds

    def backlog(count):
        def drain():
            websocket, chunk = opened("server"), bytes(KIB)
            start = time.perf_counter()
            for _ in range(count):
                websocket.send_binary(HEADER, chunk)
            while websocket.data_to_send(4 * KIB):
                pass
            return time.perf_counter() - start

        return drain

    for name, make, size in (
        ("one message in 1,460-byte reads", partial(one_message, read_size=1460), 1_500_000),
        ("one message, a byte a read", partial(one_message, read_size=1), 5000),
        ("texts in one read", many_texts, 1000),
        ("fragments of one message", fragments, 2000),
        ("a backlog taken in small writes", backlog, 1000),
    ):
        case = f"time for 10x input: {name}"
        if bench.wants(case):
            size = bench.size(size, size // 100)
            runs = make(size), make(10 * size)
            small, large = (min(run() for _ in range(bench.rounds)) for run in runs)
            bench.figure(case, large / small, "x", at_most=12)


def idle_memory(bench):
    case = "memory of an idle WebSocket"
    if bench.wants(case):
        tracemalloc.start()
        servers = [opened("server") for _ in range(bench.size(500, 10))]
        gc.collect()
        bench.figure(case, tracemalloc.get_traced_memory()[0] / len(servers) / KIB, "KiB")
        tracemalloc.stop()


def run(bench):
    masking.load_numpy()
    for sender, label, pure in (
        ("server", "unmasked", False),
        ("client", "masked", False),
        ("client", "masked without numpy", True),
    ):
        with no_numpy() if pure else nullcontext():
            for size in (KIB, 16 * KIB, 256 * KIB, MIB):
                chunks_in_one_direction(bench, sender, size, label, pure)
    for sender in OTHER:
        for name, text in TEXTS.items():
            texts_in_one_direction(bench, sender, name, text)
    growth(bench)
    idle_memory(bench)
