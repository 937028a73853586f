"""A JAC peer on a blocking socket that does almost no work, to leave a core to the contender."""

import base64
import hashlib
import json
import os
import socket
import ssl
import struct
import tempfile
import threading
from functools import cache
from pathlib import Path

from benchmarks.hosting import KEY

MIB = 1024 * 1024
PATH = "/jac/v1/session"
HEADERS = {"Authorization": f"Bearer {KEY}"}
FILE_HEADER = struct.Struct(">IIQ")
_ACCEPT = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


@cache
def tls_folder():
    """A throwaway certificate for 127.0.0.1, which child processes find through the environment."""
    if name := os.environ.get("BENCHMARK_TLS"):
        return Path(name), None
    import trustme

    folder, authority = tempfile.TemporaryDirectory(), trustme.CA()
    os.environ["BENCHMARK_TLS"] = folder.name
    authority.cert_pem.write_to_path(Path(folder.name, "roots"))
    chain = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    chain.write_to_path(Path(folder.name, "chain"))
    return Path(folder.name), folder


def client_tls():
    return ssl.create_default_context(cafile=tls_folder()[0] / "roots")


def server_tls():
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(tls_folder()[0] / "chain")
    return context


def header(opcode, size, masked=False):
    """A client's frames get a key of zeros, which needs no masking."""
    bit, key = (128, bytes(4)) if masked else (0, b"")
    if size < 126:
        return bytes([128 | opcode, bit | size]) + key
    if size < 65536:
        return bytes([128 | opcode, bit | 126]) + size.to_bytes(2) + key
    return bytes([128 | opcode, bit | 127]) + size.to_bytes(8) + key


def text_frame(text, masked=False):
    data = text.encode()
    return header(1, len(data), masked) + data


class Peer:
    def __init__(self, sock, client):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sock, self.client = sock, client
        self.reader = sock.makefile("rb")
        self._scratch = None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.reader.close()
        self.sock.close()

    def read_head(self):
        return b"".join(iter(self.reader.readline, b"\r\n"))

    def send(self, type, **fields):
        self.sock.sendall(text_frame(json.dumps({"type": type, **fields}), self.client))

    def receive(self):
        """A text message as a dict, and a binary one as its size, unread. None at the Close."""
        read = self.reader.read
        first, size = read(2) or (8, 0)
        masked, size = size & 128, size & 127
        if size >= 126:
            size = int.from_bytes(read(2 if size == 126 else 8))
        key = read(4) if masked else bytes(4)
        if first & 15 == 2:
            self._scratch = self._scratch or memoryview(bytearray(MIB + 16))
            return self.reader.readinto(self._scratch[:size])
        stream = (key * (size // 4 + 1))[:size]
        data = (int.from_bytes(read(size)) ^ int.from_bytes(stream)).to_bytes(size)
        if first & 15 == 8:
            self.sock.sendall(header(8, len(data), self.client) + data)
            return None
        return json.loads(data) if first & 15 == 1 else self.receive()


def connect(port, tls=None, **declared):
    """A client that has declared and is ready."""
    sock = socket.create_connection(("127.0.0.1", port))
    peer = Peer(tls.wrap_socket(sock, server_hostname="127.0.0.1") if tls else sock, client=True)
    peer.sock.sendall(upgrade_request())
    assert b" 101 " in peer.read_head()
    peer.send("session.declare", **declared)
    assert peer.receive()["type"] == "session.ready"
    return peer


def upgrade_request():
    return (
        f"GET {PATH} HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        f"Sec-WebSocket-Key: {'A' * 22}==\r\nSec-WebSocket-Version: 13\r\n"
        f"Sec-WebSocket-Protocol: jac.v1\r\nAuthorization: Bearer {KEY}\r\n\r\n"
    ).encode()


def serve(handle, tls=None):
    """Prints its port. `handle(peer, message)` gets each message after the declare."""

    def session(sock):
        with Peer(tls.wrap_socket(sock, server_side=True) if tls else sock, client=False) as peer:
            head = peer.read_head()
            nonce = head[head.lower().index(b"sec-websocket-key:") :].split()[1]
            accept = base64.b64encode(hashlib.sha1(nonce + _ACCEPT).digest())
            peer.sock.sendall(
                b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
                b"Sec-WebSocket-Accept: %b\r\n\r\n" % accept
            )
            while (message := peer.receive()) is not None:
                if message["type"] == "session.declare":
                    peer.send("session.ready", server_caps=["file.transfer"])
                else:
                    handle(peer, message)

    def quietly(sock):
        try:  # noqa: SIM105
            session(sock)
        except OSError:  # Some clients leave without waiting for our Close.
            pass

    with socket.create_server(("127.0.0.1", 0)) as listener:
        print(listener.getsockname()[1], flush=True)
        while True:
            threading.Thread(target=quietly, args=(listener.accept()[0],), daemon=True).start()
