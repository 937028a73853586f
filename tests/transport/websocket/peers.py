"""Frames written from RFC 6455 alone, and WebSockets that are already open."""

import struct
from itertools import cycle

from wsproto.connection import Connection, ConnectionState, ConnectionType
from wsproto.events import CloseConnection, Message, Ping

from jac_proto._transport.http.url import parse_url
from jac_proto._transport.websocket import ClientWebSocket, ServerWebSocket
from jac_proto.limits import DEFAULT_LIMITS

TEXT, BINARY, CLOSE, PING, PONG = 0x81, 0x82, 0x88, 0x89, 0x8A
URL = parse_url("ws://127.0.0.1:8765")
KEY = bytes.fromhex("37fa213d")


def xor(data, key):
    return bytes(a ^ b for a, b in zip(data, cycle(key)))


def frame(first, payload=b"", *, masked, width=None, size=None):
    """`width` forces the bytes of the extended length, and `size` the length that is claimed."""
    size = len(payload) if size is None else size
    if width is None:
        width = 0 if size < 126 else 2 if size < 65536 else 8
    second = {0: size, 2: 126, 8: 127}[width] | (0x80 if masked else 0)
    head = bytes([first, second]) + (size.to_bytes(width) if width else b"")
    return head + KEY + xor(payload, KEY) if masked else head + payload


def close_payload(code, reason=""):
    return struct.pack("!H", code) + reason.encode()


def parse(data):
    """The first byte and the unmasked payload of each frame."""
    frames, at = [], 0
    while at < len(data):
        first, masked, size = data[at], data[at + 1] & 0x80, data[at + 1] & 0x7F
        start = at + 2 + {126: 2, 127: 8}.get(size, 0)
        if size >= 126:
            size = int.from_bytes(data[at + 2 : start])
        key, start = (data[start : start + 4], start + 4) if masked else (bytes(4), start)
        at = start + size
        assert at <= len(data)
        frames.append((first, xor(data[start:at], key)))
    return frames


def open_pair(limits=DEFAULT_LIMITS):
    client = ClientWebSocket(URL, 0, target="/", subprotocol=None, limits=limits)
    server = ServerWebSocket(
        0, path=None, subprotocol=None, authenticate=lambda key: "ann", limits=limits
    )
    server.receive_data(client.data_to_send(), 0)
    client.receive_data(server.data_to_send(), 0)
    assert client.opened and server.opened
    return client, server


class Peer:
    """Plays the other end of `ours`, an open WebSocket."""

    def __init__(self, role, limits=DEFAULT_LIMITS):
        self.masked = role == "server"
        self.ours = open_pair(limits)[self.masked]

    def frame(self, first, payload=b"", **options):
        return frame(first, payload, masked=self.masked, **options)

    def send(self, first, payload=b"", now=0, **options):
        return self.ours.receive_data(self.frame(first, payload, **options), now)

    def read(self):
        return parse(self.ours.data_to_send())


def feed(websocket, data, sizes):
    """Pass `data` in reads of these sizes, through one buffer that is spoilt after each."""
    buffer = memoryview(bytearray(max(sizes)))
    messages, at = [], 0
    for size in cycle(sizes):
        piece = data[at : at + size]
        if not piece:
            return messages
        at += size
        buffer[: len(piece)] = piece
        messages += websocket.receive_data(buffer[: len(piece)], 0)
        buffer[: len(piece)] = b"\xff" * len(piece)


def wsproto_verdict(role, data):
    """What wsproto alone makes of `data`: messages, pings, and how it ended, if it did."""
    connection = Connection(ConnectionType[role.upper()])
    connection.receive_data(data)
    messages, pings, pieces = [], [], []
    for event in connection.events():
        if isinstance(event, Message):
            pieces.append(event.data)
            if event.message_finished:
                messages.append(event.data[:0].join(pieces))
                pieces = []
        elif isinstance(event, Ping):
            pings.append(event.payload)
        elif isinstance(event, CloseConnection):
            fault = connection.state is ConnectionState.OPEN
            return messages, pings, ("fault" if fault else "close", event.code)
    return messages, pings, None
