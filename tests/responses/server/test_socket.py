"""WebSocket mode over bytes, with wsproto as the client."""

import json

import pytest
from wsproto import ConnectionType, WSConnection
from wsproto.events import AcceptConnection, CloseConnection, Ping, Request, TextMessage

from jac_proto.errors import HandshakeError
from jac_proto.responses.server.websocket import subprotocol_for
from tests.responses.server.support import key_of, make_site

CREATE = TextMessage(json.dumps({"type": "response.create", "input": "hi"}))


class Peer:
    def __init__(self, path="/v1/responses", subprotocols=(), **limits):
        self.ws = WSConnection(ConnectionType.CLIENT)
        site = make_site(**limits)
        http = site.connection(0)
        request = Request("h", path, extra_headers=key_of("ann"), subprotocols=[*subprotocols])
        http.receive_data(self.ws.send(request), 0)
        self.server = site.websocket(*http.events(), 0)
        self.accepted = self.server and self.read()[0]

    def send(self, event):
        self.server.receive_data(self.ws.send(event), 0)

    def read(self):
        while data := self.server.data_to_send(1000):
            self.ws.receive_data(bytes(data))
        return list(self.ws.events())


@pytest.mark.parametrize("path", ["/v1/responses", "/ai/responses/?a=b"])
@pytest.mark.parametrize(("offered", "chosen"), [([], None), (["other", "responses"], "responses")])
def test_the_upgrade_needs_no_subprotocol(path, offered, chosen):
    accepted = Peer(path, offered).accepted
    assert (type(accepted), accepted.subprotocol) == (AcceptConnection, chosen)


def test_an_upgrade_at_another_path_is_left_to_another_machine():
    assert Peer("/jac/v1/session").server is None


def test_the_path_of_an_upgrade_decides_which_subprotocol_is_chosen():
    offered = ["jac.v1", "responses"]
    assert subprotocol_for("/v1/responses", offered) == "responses"
    assert subprotocol_for("/jac/v1/session", offered) == "jac.v1"
    with pytest.raises(HandshakeError):
        subprotocol_for("/other", offered)


def test_each_event_is_one_text_message():
    peer = Peer()
    peer.send(CREATE)
    (reply,) = peer.server.events()
    reply.add("化石", 0)
    reply.finish(0)
    events = [json.loads(message.data) for message in peer.read()]
    assert [event["sequence_number"] for event in events] == list(range(9))
    assert (events[4]["delta"], events[-1]["type"]) == ("化石", "response.completed")


@pytest.mark.parametrize("how", ["close", "eof", "silence", "max_message_size"])
def test_the_end_of_the_connection_stops_the_model(how):
    peer = Peer(max_message_size=100)
    peer.send(CREATE)
    (reply,) = peer.server.events()
    if how == "eof":
        peer.server.receive_eof(0)
    elif how == "silence":
        peer.server.handle_timer(peer.server.next_deadline())
        ping, *heartbeat = peer.read()
        assert (ping, len(heartbeat), reply.active) == (Ping(), 2, True)
        peer.server.handle_timer(peer.server.next_deadline())
    else:
        peer.send(CloseConnection(1000) if how == "close" else TextMessage("a" * 101))
    assert (reply.active, peer.server.finished, peer.server.next_deadline()) == (False, True, None)


def test_the_notice_of_the_hours_end_comes_before_the_close():
    peer = Peer(websocket_lifetime=5)
    peer.server.handle_timer(peer.server.next_deadline())
    notice, close = peer.read()
    assert json.loads(notice.data)["error"]["code"] == "websocket_connection_limit_reached"
    assert close.code == 1000


def test_an_idle_connection_is_told_at_once_that_the_server_is_going_away():
    peer = Peer()
    peer.server.drain(0)
    assert [event.code for event in peer.read()] == [1001]
