"""Messages and capabilities of the user's own, in both roles."""

import pytest

from jac_proto import (
    ClientSession,
    Limits,
    LocalProtocolError,
    Mailbox,
    Recorder,
    ServerSession,
    Unknown,
)
from jac_proto.testing import Pair, replay
from jac_proto.wire.messages import MESSAGES
from tests.session.peers import RawClient, RawServer, nested, refused

SMALL = {"max_message_size": 1000, "max_json_depth": 8, "max_json_items": 50}


@pytest.fixture(params=["client", "server"])
def peer(request, client, server):
    return client(SMALL).declare() if request.param == "server" else server(SMALL).accept()


def test_caps_are_added_to_the_built_in_ones(client, server):
    caps = ["x.dig", "file.transfer"]
    assert server(caps=caps).accept().declared["client_caps"] == ["file.transfer", "x.dig"]
    listed = client().declare().ready["server_caps"]
    assert client(caps=iter(caps)).declare().ready["server_caps"] == [*listed, "x.dig"]


@pytest.mark.parametrize("role", [ClientSession, ServerSession])
@pytest.mark.parametrize("caps", ["x.dig", [1], [""], 7])
def test_caps_must_be_names(role, caps):
    with pytest.raises(LocalProtocolError, match="caps"):
        role(0, caps=caps)


def test_an_extension_goes_out_flat_and_arrives_as_unknown(peer):
    fields = {"深度": [1, None], "half": "\ud83e"}
    peer.ours.send_extension("x.dig", fields, 0)
    assert peer.read() == [{"type": "x.dig", **fields}]
    assert peer.send("x.dug", **fields) == []
    (event,) = peer.events()
    assert (type(event), event.type, event.fields) == (Unknown, "x.dug", fields)


def test_what_the_peer_could_not_read_is_refused_here(peer):
    for type, fields, naming in [
        *((rule.name, {}, "built-in") for rule in MESSAGES.values()),
        ("", {}, "name"),
        (None, {}, "name"),
        ("x", [], "dict"),
        ("x", {"type": "session.end"}, "`type`"),
        ("x", {"a": float("nan")}, "JSON"),
        ("x", {"a": object()}, "JSON"),
        ("x", {"a": "a" * 1000}, "max_message_size"),
        ("x", {"a": nested(9)}, "max_json_depth"),
        ("x", {"a": [0] * 60}, "max_json_items"),
    ]:
        with pytest.raises(LocalProtocolError, match=naming):
            peer.ours.send_extension(type, fields, 0)
    assert peer.read() == []


def test_it_needs_a_session_that_is_ready_but_may_go_while_that_ends():
    for session in ClientSession(0), ServerSession(0):
        with pytest.raises(LocalProtocolError, match="not ready"):
            session.send_extension("x", {}, 0)
    raw = RawClient().declare()
    raw.ask()
    raw.ours.end(0)
    raw.ours.send_extension("x", {}, 0)
    assert raw.read() == [{"type": "x"}]


def test_one_that_arrives_past_a_limit_never_reaches_the_application():
    raw = RawClient(SMALL).declare()
    assert refused(raw.send("x", a=nested(9)), 4904, "message", "max_json_depth")
    assert raw.events() == []
    raw = RawServer(SMALL).accept()
    assert raw.broke(raw.send("x", a=[0] * 60), 4904, "max_json_items")


def test_an_answer_in_mid_turn_is_not_lost_with_the_turns_events():
    raw, mailbox = RawServer().accept(), Mailbox()
    raw.ours.send_message("hi", 0, mailbox=mailbox)
    raw.send("x.dug")
    assert [event.type for event in (*mailbox.events, *raw.events())] == ["x.dug"] * 2


def test_the_simulator_runs_a_handler_and_both_ends_replay_without_the_private_fields():
    def on_extension(message, peer):
        peer.send_extension("file.pong", {"user": peer.user, "resume": {"token": "s3cret"}})
        peer.send_file(b"abc", message.fields["name"])

    traces = bytearray(), bytearray()
    client, server = ({"caps": ["ping"], "trace": Recorder(trace.extend)} for trace in traces)
    pair = Pair(client=client, server=server, on_extension=on_extension)
    for name in "ab":
        pair.client.send_extension("ping", {"name": name, "token": "s3cret"}, pair.now)
        pair.run(1)
    pair.server.session.refuse_extension("no", pair.now)
    pair.server.session.refuse_extension(Limits().exceeded("max_memory"), pair.now)
    pair.run(1)
    assert [event.code for event in pair.client_events[-2:]] == [4903, 4904]
    assert next(e for e in pair.client_events if isinstance(e, Unknown)).fields["user"] == "default"
    assert [file.name for file in pair.downloads] == ["a", "b"]
    assert [replay(trace).difference for trace in traces] == [None, None]
    assert b"s3cret" not in b"".join(traces)


def test_what_a_handler_sends_after_the_end_is_dropped():
    raw = RawClient().declare()
    raw.send("session.end")
    raw.ours.peer(lambda action: action(0)).send_extension("x", {})
    raw.ours.refuse_extension("no", 0)
    assert raw.read() == []


def test_the_simulator_refuses_an_async_handler():
    async def handler(message, peer):
        pass

    with pytest.raises(LocalProtocolError, match="async on_extension"):
        Pair(on_extension=handler)
    pair = Pair(on_extension=lambda *given: handler(*given))
    pair.client.send_extension("x", {}, pair.now)
    with pytest.raises(LocalProtocolError, match="async on_extension"):
        pair.run(1)
