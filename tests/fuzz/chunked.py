"""The chunk lane must agree with h11 on any body. The first byte is the size of a read."""

import h11

from jac_proto._transport.http.client import HTTPClient, ResponseEnd
from jac_proto.limits import DEFAULT_LIMITS
from tests.responses.support import SSE_HEAD
from tests.sse.reference import in_reads

SEEDS = [
    b"\x001\r\na\r\n00B\r\nhello\r\nyou!\r\n0\r\n\r\n",
    b"\x052\r\nab\r\n1;x=y\r\nc\r\n1\r\nd\r\n0\r\nTrailer: x\r\n\r\n",
    b"\xff2\r\nabc\r\n",
]


def by_h11(wire):
    connection, body = h11.Connection(h11.CLIENT), b""
    connection.send(h11.Request(method="GET", target="/", headers=[("Host", "h")]))
    connection.receive_data(wire)
    connection.receive_data(b"")
    try:
        while not isinstance(event := connection.next_event(), h11.EndOfMessage):
            body += event.data if isinstance(event, h11.Data) else b""
    except h11.RemoteProtocolError:
        return body, False
    return body, True


def by_us(pieces):
    client, body = HTTPClient(DEFAULT_LIMITS), b""
    client.send_request("POST", "/", [(b"Host", b"h")], b"")
    for piece in pieces:
        for part in client.receive_data(piece):
            if isinstance(part, ResponseEnd):
                return body, not part.error
            body += part if isinstance(part, bytes) else b""
    return body, not client.receive_eof().error


def check_against_h11(pieces):
    assert by_us(pieces) == by_h11(b"".join(pieces))


def run(data: bytes):
    check_against_h11([SSE_HEAD, *in_reads(data[1:], data[0] + 1 if data else 1)])
