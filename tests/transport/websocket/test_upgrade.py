import json

import pytest
from websockets.client import ClientProtocol
from websockets.server import ServerProtocol
from websockets.uri import parse_uri

from jac_proto._transport.http.credentials import Keys
from jac_proto._transport.websocket import ClientWebSocket, ServerWebSocket
from jac_proto.errors import ConnectionLost, HandshakeError, LocalProtocolError
from jac_proto.limits import Limits
from tests.transport.websocket.peers import PING, PONG, TEXT, URL, feed, frame, parse

# The nonce and its answer are those of RFC 6455, section 1.3.
REQUEST = (
    b"GET /chat HTTP/1.1\r\nHost: 127.0.0.1:8765\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\nSec-WebSocket-Version: 13\r\n"
    b"Sec-WebSocket-Protocol: jac.v1\r\nAuthorization: Bearer s3cret\r\n\r\n"
)
RESPONSE = (
    b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=\r\nSec-WebSocket-Protocol: jac.v1\r\n\r\n"
)


def new_client(**options):
    defaults = {
        "target": "/chat",
        "subprotocol": "jac.v1",
        "headers": [(b"Authorization", b"Bearer s3cret")],
        "random": lambda size: b"the sample nonce"[:size],
    }
    return ClientWebSocket(URL, 0, **defaults | options)


def new_server(**options):
    defaults = {"path": "/chat", "subprotocol": "jac.v1", "authenticate": Keys({"ann": "s3cret"})}
    return ServerWebSocket(0, **defaults | options)


def start(role, **options):
    """A new WebSocket, and the head that would open it."""
    if role == "server":
        return new_server(**options), REQUEST
    client = new_client(**options)
    client.data_to_send()
    return client, RESPONSE


def test_the_handshake_is_that_of_the_rfc():
    assert new_client().data_to_send() == REQUEST
    server = new_server()
    server.receive_data(REQUEST, 0)
    assert server.data_to_send() == RESPONSE
    assert (server.opened, server.writable, server.user) == (True, True, "ann")


def test_frames_read_with_the_head_are_kept_at_any_split(role):
    for size in range(1, 260, 7):
        ours, head = start(role, limits=Limits(max_head_size=len(REQUEST)))
        data = head + frame(TEXT, b"x" * 100, masked=role == "server")
        assert feed(ours, data, [size]) == ["x" * 100]


def test_a_pong_never_overtakes_the_upgrade():
    server = new_server()
    server.receive_data(REQUEST + frame(PING, masked=True), 0)
    assert parse(server.data_to_send().removeprefix(RESPONSE)) == [(PONG, b"")]


def test_a_websockets_client_connects():
    theirs = ClientProtocol(parse_uri("ws://127.0.0.1/chat"), subprotocols=["other", "jac.v1"])
    theirs.send_request(theirs.connect())
    server = new_server(authenticate=lambda key: "anyone")
    server.receive_data(b"".join(theirs.data_to_send()), 0)
    theirs.receive_data(server.data_to_send())
    theirs.send_text(b"hi")
    assert theirs.subprotocol == "jac.v1"
    assert server.receive_data(b"".join(theirs.data_to_send()), 0) == ["hi"]


def test_a_websockets_server_accepts_us():
    theirs, client = ServerProtocol(subprotocols=["jac.v1"]), new_client()
    theirs.receive_data(client.data_to_send())
    theirs.send_response(theirs.accept(theirs.events_received()[0]))
    theirs.send_text(b"hi")
    assert client.receive_data(b"".join(theirs.data_to_send()), 0) == ["hi"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"/chat", b"/prefix/chat?a=/b"),
        (b"Connection: Upgrade", b"connection: keep-alive, UPGRADE"),
        (b"Upgrade: websocket", b"Upgrade: WebSocket"),
        (b"/chat", b"http://127.0.0.1:8765/chat"),
        (b"\r\n\r\n", b'\r\nSec-WebSocket-Extensions: a; b ;c = 1, d;e="\\15"\r\n\r\n'),
        (b"Protocol: jac.v1", b"Protocol: x,\r\nSec-WebSocket-Protocol: a , jac.v1"),
        (b"\r\n\r\n", b"\r\nContent-Length: 0\r\nSec-WebSocket-Extensions: deflate\r\n\r\n"),
    ],
)
def test_the_server_accepts_other_spellings(old, new):
    server = new_server()
    server.receive_data(REQUEST.replace(old, new), 0)
    assert server.data_to_send() == RESPONSE


@pytest.mark.parametrize(
    ("old", "new", "status", "words"),
    [
        (b"s3cret", b"wrong", 401, "API key"),
        (b"Authorization", b"X", 401, "API key"),
        (REQUEST, b"POST /other HTTP/1.1\r\nHost: h\r\n\r\n", 401, "API key"),
        (b"/chat", b"/other?/chat", 404, "/chat"),
        (b"GET", b"POST", 405, "GET"),
        (b"HTTP/1.1", b"HTTP/1.0", 426, "HTTP/1.1"),
        (b"Upgrade: websocket", b"Upgrade: h2c", 426, "upgrade"),
        (b"Connection: Upgrade", b"Connection: close", 426, "upgrade"),
        (b"Version: 13", b"Version: 8", 426, "version 13"),
        (b"Version: 13", b"Version: 13,", 426, "version 13"),
        (b"/chat", b"http://chat", 404, "/chat"),
        (b"127.0.0.1:8765", b"a b", 400, "Host"),
        (b"/chat", b"/" + b"a" * 70_000, 414, "max_head_size"),
        (b"s3cret", b"a" * 70_000, 431, "max_head_size"),
        (b"dGhl", b"", 400, "Sec-WebSocket-Key"),
        (b"==", b"==,", 400, "Sec-WebSocket-Key"),
        (b"jac.v1", b"\xff, jac.v1", 400, "Sec-WebSocket-Protocol"),
        (b"\r\n\r\n", b"\r\nSec-WebSocket-Extensions: a; =\r\n\r\n", 400, "Extensions"),
        (b"\r\n\r\n", b"\r\nSec-WebSocket-Extensions:\r\n\r\n", 400, "Extensions"),
        (b"\r\n\r\n", b"\r\nContent-Length: 10\r\n\r\n", 400, "body"),
        (b"\r\n\r\n", b"\r\nTransfer-Encoding: chunked\r\n\r\n", 400, "body"),
        (b"jac.v1", b"jac.v2", 400, "jac.v1"),
        (b"Authorization:", b"Authorization :", 400, "not valid HTTP"),
        (b"GET", b"\x16\x03\x01", 400, "not valid HTTP"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_has_a_json_body_that_the_client_shows(old, new, status, words):
    server, client = new_server(), new_client()
    assert server.receive_data(REQUEST.replace(old, new) + frame(TEXT, masked=True), 0) == []
    answer = server.data_to_send()
    assert words in json.loads(answer.partition(b"\r\n\r\n")[2])["error"]["message"]
    assert b"s3cret" not in answer
    feed(client, answer, [7])
    for side in server, client:
        assert (side.opened, side.writable, side.closed) == (False, False, True)
        assert isinstance(side.cause, HandshakeError)
        assert side.cause.status == status
        assert words in str(side.cause)


def test_the_refusal_of_a_head_request_has_no_body():
    server = new_server()
    server.receive_data(REQUEST.replace(b"GET", b"HEAD"), 0)
    assert server.data_to_send().endswith(b"\r\n\r\n")


def test_a_hook_that_raises_is_a_500_that_tells_nothing():
    server = new_server(authenticate={}.__getitem__)
    server.receive_data(REQUEST, 0)
    assert server.cause.status == 500
    assert isinstance(server.cause.__cause__, KeyError)
    assert b"s3cret" not in server.data_to_send()


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (b"Connection: Upgrade", b"Connection: close", "Connection"),
        (b"Upgrade: websocket", b"Upgrade: h2c", "Upgrade"),
        (b"s3pP", b"S3pP", "Accept"),
        (b"xOo=", b"xOo=,", "Accept"),
        (b"jac.v1", b"jac.v2", "Protocol"),
        (b"jac.v1", b"", "Protocol"),
        (b"\r\n\r\n", b"\r\nSec-WebSocket-Extensions:\r\n\r\n", "Extensions"),
        (b"\r\n\r\n", b"\r\nSec-WebSocket-Extensions: permessage-deflate\r\n\r\n", "Extensions"),
        (b"HTTP/1.1", b"SSH-2.0", "not HTTP"),
        (RESPONSE, b"HTTP/1.1 302 Found\r\nLocation: /b\r\nContent-Length: 0\r\n\r\n", "302"),
    ],
)
def test_the_client_refuses_a_wrong_answer(old, new, words):
    client, _ = start("client")
    assert client.receive_data(RESPONSE.replace(old, new) + frame(TEXT, masked=False), 0) == []
    assert isinstance(client.cause, HandshakeError)
    assert words in str(client.cause)
    assert not client.opened and not client.pending


def test_the_client_skips_an_interim_answer_and_needs_no_subprotocol_back():
    client = new_client()
    answer = RESPONSE.replace(b"Sec-WebSocket-Protocol: jac.v1\r\n", b"")
    client.receive_data(b"HTTP/1.1 103 Early Hints\r\n\r\n" + answer, 0)
    assert client.opened


@pytest.mark.parametrize("ending", ["eof", "timeout", "endless"])
def test_a_refusal_that_never_ends_is_still_shown_without_the_key(ending):
    client = new_client()
    client.receive_data(b"HTTP/1.1 401 No\r\n\r\nbad key s3cret", 0)
    if ending == "eof":
        client.receive_eof(0)
    elif ending == "timeout":
        client.handle_timer(10)
    else:
        client.receive_data(b" " * 100_000, 0)
    assert client.cause.status == 401
    assert str(client.cause).endswith("HTTP 401: bad key [key]")


@pytest.mark.parametrize("size", [1, 1000])
def test_max_head_size(role, size):
    head = start(role)[1]
    fits, _ = start(role, limits=Limits(max_head_size=len(head)))
    over, _ = start(role, limits=Limits(max_head_size=len(head) - 1))
    feed(fits, head, [size])
    feed(over, head, [size])
    assert fits.opened and not over.opened
    assert "max_head_size" in str(over.cause)


def test_a_slow_upgrade_ends_at_head_timeout(role):
    ours, head = start(role)
    ours.receive_data(head[:20], 9)
    ours.receive_data(b"", 9)
    ours.handle_timer(9.9)
    assert not ours.closed
    ours.handle_timer(10)
    assert isinstance(ours.cause, ConnectionLost)
    assert "head_timeout" in str(ours.cause)


def test_eof_during_the_upgrade_is_a_lost_connection(role):
    ours, _ = start(role)
    ours.receive_eof(0)
    assert isinstance(ours.cause, ConnectionLost)
    assert "upgrade" in str(ours.cause)


def test_closing_before_the_upgrade_just_closes():
    client = new_client()
    client.close(1000, "", 0)
    assert (client.closed, client.cause, client.pending) == (True, None, 0)


@pytest.mark.parametrize(
    "options", [{"headers": [(b"X", b"s3cret\r\nY: z")]}, {"target": "/ s3cret"}, {"target": "/好"}]
)
def test_a_request_that_is_not_http_is_misuse_and_is_not_quoted(options):
    with pytest.raises(LocalProtocolError) as caught:
        new_client(**options)
    assert "s3cret" not in str(caught.value)
