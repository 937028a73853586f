"""Cutting data into WebSocket messages and putting it together again, with no I/O.

Uploads are masked and downloads are not. websockets runs with its C extension, except in the
rows without numpy, which also show its pure-Python masking.
"""

import random
import time
from functools import partial
from unittest import mock

import websockets.frames
import websockets.utils
from websockets.protocol import Protocol, Side
from wsproto.connection import Connection, ConnectionType
from wsproto.events import BytesMessage

from benchmarks.files import no_numpy
from benchmarks.harness import Timed
from jac_proto._transport.http.url import parse_url
from jac_proto._transport.websocket import ClientWebSocket, ServerWebSocket, masking
from jac_proto.limits import KIB, MIB, Limits

HEADER = bytes(16)
CHUNK = READ = 256 * KIB
OTHER = {"client": "server", "server": "client"}
LIMITS = Limits()


def opened(role):
    client = ClientWebSocket(parse_url("ws://127.0.0.1"), 0, target="/", subprotocol=None)
    server = ServerWebSocket(0, path=None, subprotocol=None, authenticate=lambda key: "user")
    server.receive_data(client.data_to_send(), 0)
    client.receive_data(server.data_to_send(), 0)
    return client if role == "client" else server


# Each library as two functions: frame a chunk, and read bytes into messages.


class Ours:
    def __init__(self, role):
        self.websocket = opened(role)

    def chunk(self, payload):
        self.websocket.send_binary(HEADER, payload)
        return self.websocket.data_to_send()

    def read(self, data):
        return self.websocket.receive_data(data, 0)


class Websockets:
    def __init__(self, role):
        self.protocol = Protocol(Side[role.upper()], max_size=LIMITS.max_message_size)

    def chunk(self, payload):
        self.protocol.send_binary(HEADER + payload)
        return b"".join(self.protocol.data_to_send())

    def read(self, data):
        self.protocol.receive_data(data)
        return [frame.data for frame in self.protocol.events_received()]


class Wsproto:
    def __init__(self, role):
        self.connection = Connection(ConnectionType[role.upper()])
        self.pieces = []

    def chunk(self, payload):
        return self.connection.send(BytesMessage(HEADER + payload))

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


def send(library, role, chunks):
    """Times the framing of `chunks`. The result is what websockets reads from the last."""
    frame = library(role).chunk
    start = time.perf_counter()
    for chunk in chunks:
        wire = frame(chunk)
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


def without_c(contender):
    with mock.patch.object(websockets.frames, "apply_mask", websockets.utils.apply_mask):
        return contender()


def chunks_in_one_direction(bench, sender, label, pure):
    data = random.Random(0).randbytes(bench.size(32 * MIB, CHUNK))
    chunks = cut(data, CHUNK)
    reads = cut(b"".join(map(Ours(sender).chunk, chunks)), READ)
    last = HEADER + chunks[-1]
    for step, expected, work in (
        ("split and frame", [last], lambda library: send(library, sender, chunks)),
        ("reassemble", (len(chunks), last), lambda library: receive(library, OTHER[sender], reads)),
    ):
        contenders = {name: partial(work, library) for name, library in LIBRARIES.items()}
        if pure:
            contenders["websockets without C"] = partial(without_c, contenders["websockets"])
        contenders["plain copy"] = partial(copy, chunks, expected)
        case = f"{step} {CHUNK // KIB} KiB chunks, {label}"
        bench.compare(case, contenders, amount=len(data) / MIB, unit="MiB", expected=expected)


def run(bench):
    masking.load_numpy()
    chunks_in_one_direction(bench, "server", "unmasked", pure=False)
    chunks_in_one_direction(bench, "client", "masked", pure=False)
    with no_numpy():
        chunks_in_one_direction(bench, "client", "masked without numpy", pure=True)
