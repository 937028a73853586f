"""A WebSocket that takes over a request which the HTTP server has parsed."""

import pytest

from jac_proto._transport.websocket import ClientWebSocket, ServerWebSocket
from tests.responses.server.support import key_of, make_site
from tests.transport.websocket.peers import TEXT, URL, frame


def request(**options):
    client = ClientWebSocket(URL, 0, headers=key_of("ann"), **options)
    return bytes(client.data_to_send())


GOOD = request(target="/ws", subprotocol="chat")


def new_socket():
    return ServerWebSocket(0, path="/ws", subprotocol="chat", authenticate=lambda key: "ann")


@pytest.mark.parametrize("piece_size", [1, 1000])
@pytest.mark.parametrize(
    ("data", "status"),
    [
        (GOOD, 101),
        (b"\r\n" + GOOD, 101),
        (GOOD.replace(b"/ws", b"/other"), 404),
        (GOOD.replace(b"chat", b"mail"), 400),
        (GOOD.replace(b"GET", b"HEAD"), 405),
        (GOOD.replace(b"Version: 13", b"Version: 8"), 426),
    ],
    ids=["good", "blank line first", "path", "subprotocol", "method", "version"],
)
def test_a_parsed_upgrade_is_answered_as_its_bytes_are(data, status, piece_size):
    http = make_site().connection(0)
    for start in range(0, len(data), piece_size):
        http.receive_data(data[start : start + piece_size], 0)
    [upgrade] = http.events()
    parsed, alone = new_socket(), new_socket()
    parsed.accept(upgrade, 0)
    alone.receive_data(upgrade.data, 0)
    answer = parsed.data_to_send()
    assert answer == alone.data_to_send() and answer.startswith(b"HTTP/1.1 %d " % status)
    assert (parsed.opened, parsed.closed, upgrade.rest) == (status == 101, status != 101, b"")


def test_a_message_sent_with_the_upgrade_is_not_lost():
    http, socket = make_site().connection(0), new_socket()
    http.receive_data(GOOD + frame(TEXT, b"early", masked=True), 0)
    [upgrade] = http.events()
    socket.accept(upgrade, 0)
    assert (socket.user, socket.receive_data(upgrade.rest, 0)) == ("ann", ["early"])
