"""The lane must agree with wsproto on any bytes, and no upgrade or tunnel may raise.

The first byte chooses the machine, and the second the size of a read.
"""

from jac_proto._transport.http.proxy import Proxy, Tunnel
from jac_proto._transport.websocket import ClientWebSocket, ServerWebSocket, lane
from jac_proto.errors import RemoteProtocolError
from jac_proto.limits import Limits
from tests.transport.websocket import peers
from tests.transport.websocket.peers import BINARY, CLOSE, PING, PONG, TEXT, URL

ROOMY = Limits(max_message_size=2**64, max_control_rate=10**9, max_unread_replies=10**9)
SMALL_HEADS = Limits(max_head_size=512)


def check_against_wsproto(role, data, sizes):
    peer = peers.Peer(role, ROOMY)
    messages = peers.feed(peer.ours, data, sizes)
    sent = peer.read()
    ending = None
    if peer.ours.closed:
        first, payload = sent.pop()
        assert first == CLOSE
        kind = "fault" if isinstance(peer.ours.cause, RemoteProtocolError) else "close"
        ending = kind, int.from_bytes(payload[:2]) or 1005
    expected_messages, pings, expected_ending = peers.wsproto_verdict(role, data)
    assert messages == expected_messages
    assert sent == [(PONG, ping) for ping in pings]
    if ending is None and expected_ending is not None:
        # wsproto can refuse part of a header or of a text. We do once that is whole.
        assert expected_ending[0] == "fault" and ends_inside_a_frame(data)
    else:
        assert ending == expected_ending


def ends_inside_a_frame(data):
    at = 0
    while at < len(data) and (header := lane.read_header(data[at : at + 14], 0)):
        at += header[0] + header[1]
    return at != len(data)


def run(data: bytes) -> None:
    if len(data) < 2:
        return
    choice, size, data = data[0] % 5, data[1] or 100_000, data[2:]
    if choice < 2:
        check_against_wsproto(("client", "server")[choice], data, [size])
        return
    if choice == 2:
        machine = ClientWebSocket(
            URL, 0, target="/", subprotocol="a", limits=SMALL_HEADS, random=bytes
        )
    elif choice == 3:
        machine = ServerWebSocket(
            0, path="/s", subprotocol="a", authenticate=lambda key: key, limits=SMALL_HEADS
        )
    else:
        machine = Tunnel(Proxy("127.0.0.1", 3128), URL, 0, SMALL_HEADS)
    for at in range(0, len(data), size):
        machine.receive_data(data[at : at + size], 0)
        machine.data_to_send()
    machine.receive_eof(0)
    assert machine.next_deadline() is None
    assert machine.cause is None or str(machine.cause).isprintable()


def _conversation(masked):
    frames = [
        (TEXT, "你好".encode()),
        (TEXT, b"x" * 130),
        (BINARY, b"\x00\xff"),
        (0x01, b"\xe4"),
        (PING, b"?"),
        (0x80, b"\xbd\xa0"),
        (CLOSE, peers.close_payload(4002, "no")),
    ]
    return b"".join(peers.frame(*frame, masked=masked) for frame in frames)


_UPGRADE = b"Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Protocol: a\r\n"

SEEDS: list[bytes] = [
    b"\x00\x00" + _conversation(False),
    b"\x01\x03" + _conversation(True),
    b"\x02\x07HTTP/1.1 101 OK\r\n%bSec-WebSocket-Accept: ICX+Yqv66kxgM0FcWaLWlFLwTAI=\r\n\r\n%b"
    % (_UPGRADE, _conversation(False)),
    b'\x02\x00HTTP/1.1 401 No\r\nContent-Length: 26\r\n\r\n{"error":{"message":"no"}}',
    b"\x02\x00HTTP/1.1 502 No\r\nTransfer-Encoding: chunked\r\n\r\n9\r\n<title>no\r\n0\r\n\r\n",
    b"\x03\x00GET /s HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer k\r\n%bSec-WebSocket-Version: 13"
    b"\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n%b" % (_UPGRADE, _conversation(True)),
    b"\x04\x01HTTP/1.1 200 OK\r\n\r\n",
]
