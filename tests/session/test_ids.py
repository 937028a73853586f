"""A turn's request id and `traceparent`, which need the capability `turn.ids`."""

import pytest

from jac_proto import LocalProtocolError
from jac_proto.testing import script
from tests.session.peers import CAPS

TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
IDS = {"request_id": "mine", "traceparent": TRACE}


@pytest.mark.parametrize(("caps", "sent"), [(CAPS, {}), ([*CAPS, "turn.ids"], IDS)])
def test_ids_go_only_to_a_server_that_lists_them(server, caps, sent):
    peer = server().accept(caps)
    result = peer.ours.send_message("hi", 0, **IDS)
    assert peer.read() == [{"type": "user.message", "content": "hi", **sent}]
    assert result.request_id == sent.get("request_id")


def test_the_error_of_a_turn_has_its_id(server):
    peer = server().accept([*CAPS, "turn.ids"])
    result = peer.ours.send_message("hi", 0, timeout=1, **IDS)
    peer.wait(2)
    assert result.error.request_id == "mine"


@pytest.mark.parametrize("name", IDS)
def test_a_client_refuses_an_id_that_is_not_valid(server, name):
    peer = server().accept()
    with pytest.raises(LocalProtocolError, match=name.replace("_", " ")):
        peer.ours.send_message("hi", 0, **{name: "not valid"})
    assert peer.read() == []


@pytest.mark.parametrize("given", ["", "a\r\nb", "mine\n", "x" * 65, TRACE + "\n"])
def test_a_server_ignores_ids_that_are_not_valid(client, given):
    peer = client().declare()
    request = peer.ask(request_id=given, traceparent=given).request
    assert (request.request_id, request.traceparent) == (f"{request.session_id}.1", None)


def test_a_turn_and_a_compaction_with_ids_replay(recorded):
    pair = recorded(script(["one"], ["two"], ["a summary"]))
    pair.run_until(lambda: pair.client.session.ready)
    session = pair.client.session
    turns = [session.send_message(text, pair.now, **IDS) for text in "ab"]
    turns.append(session.compact(pair.now, **IDS))
    pair.run_until(lambda: turns[-1].ended)
    assert [(turn.request_id, turn.error) for turn in turns] == [("mine", None)] * 3
