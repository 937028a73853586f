"""The upgrade, the declare and the ready."""

import hashlib
import json

import pytest
from wsproto import ConnectionType, WSConnection

from jac_proto import (
    ClientConnection,
    Closed,
    ConnectionLost,
    HandshakeError,
    Keys,
    Module,
    ServerConnection,
    SessionDeclare,
    SessionError,
    ToolSpec,
)
from tests.session.peers import CAPS, KEY, LATER_CAPS, ByteServer, summary, tool, upgrade


def test_a_client_asks_for_the_path_and_subprotocol_with_its_key():
    request = ByteServer().request
    assert (request.target, request.subprotocols) == ("/jac/v1/session", ["jac.v1"])
    assert (b"authorization", b"Bearer " + KEY.encode()) in request.extra_headers


@pytest.mark.parametrize(
    ("request_", "status"),
    [(upgrade(key="wrong"), 401), (upgrade(subprotocols=()), 400), (upgrade(target="/x"), 404)],
)
def test_a_bad_upgrade_gets_a_json_error_that_the_client_shows(request_, status):
    ours = ServerConnection(Keys({"ann": KEY}), 0)
    ours.receive_data(WSConnection(ConnectionType.CLIENT).send(request_), 0)
    answer = ours.data_to_send()
    assert answer.startswith(b"HTTP/1.1 %d " % status)
    assert ours.finished
    client = ClientConnection("ws://127.0.0.1", 0)
    client.data_to_send()
    client.receive_data(answer, 0)
    (closed,) = client.events()
    assert (type(closed.cause), closed.cause.status) == (HandshakeError, status)
    assert json.loads(answer.partition(b"\r\n\r\n")[2])["error"]["message"] in str(closed.cause)


def test_the_five_seconds_start_at_the_upgrade():
    ours = ServerConnection(Keys({"ann": KEY}), 0)
    ours.handle_timer(7)
    assert ours.next_deadline() == 10
    ours.receive_data(WSConnection(ConnectionType.CLIENT).send(upgrade()), 7)
    assert (ours.next_deadline(), ours.user) == (12, "ann")


def test_an_upgrade_that_never_comes_closes_the_session():
    ours = ServerConnection(Keys({"ann": KEY}), 0)
    ours.handle_timer(10)
    assert "head_timeout" in str(ours.events()[0].cause)


def test_a_client_declares_its_context_first(server):
    raw = server(
        model="rex",
        environment={"os": "linux"},
        tools=[ToolSpec("dig", "Digs.", {"type": "object"})],
        modules=[Module("a.py", "x = 1", "python"), Module("b", "")],
        effort="low",
        expose="always",
    )
    assert raw.accept().declared == {
        "type": "session.declare",
        "version": "1.1",
        "model": "rex",
        "environment": {"os": "linux"},
        "tools": [tool("dig", description="Digs.", parameters={"type": "object"})],
        "modules": [
            {"name": "a.py", "content": "x = 1", "language": "python"},
            {"name": "b", "content": ""},
        ],
        "reasoning": {"expose": "always", "effort": "low"},
        "client_caps": ["file.transfer"],
    }


def test_a_bare_declare_gets_a_ready_with_the_defaults(client):
    raw = client(random=bytes)
    assert raw.send("session.declare") == [
        {
            "type": "session.ready",
            "session_id": "0" * 24,
            "accepted_tools": [],
            "reasoning": {"expose": "never", "effort": "medium", "depth": 5},
            "server_caps": [*CAPS, *LATER_CAPS, "turn.ids"],
            "owner": hashlib.sha256(b"5:owner3:ann").hexdigest()[:32],
        }
    ]
    assert raw.events() == [SessionDeclare()]
    assert raw.ask().request.effort is None


def test_the_model_gets_what_was_declared(client, tmp_path):
    raw = client(folder=lambda user: tmp_path / user).declare(
        model="rex", environment={"a": 1}, modules=[{"name": "m", "content": "c"}]
    )
    request = raw.ask().request
    assert (request.user, request.model, request.environment) == ("ann", "rex", {"a": 1})
    assert (request.modules, request.folder) == ((Module("m", "c"),), tmp_path / "ann")


def test_tools_are_read_in_both_forms_and_others_are_not_accepted(client):
    flat = {"type": "function", "name": "b", "description": "B", "parameters": {"x": 1}}
    raw = client().declare(tools=[tool("a"), flat, {"type": "web_search"}, {"type": "function"}])
    assert raw.ready["accepted_tools"] == ["a", "b"]
    assert raw.ask().request.tools == (ToolSpec("a"), ToolSpec("b", "B", {"x": 1}))


@pytest.mark.parametrize(
    ("wanted", "effort", "depth"),
    [
        ({"effort": "minimal"}, "minimal", 0),
        ({"effort": "low"}, "low", 2),
        ({"effort": "medium"}, "medium", 5),
        ({"effort": "high"}, "high", 8),
        ({"effort": "high", "depth": 0}, "minimal", 0),
        ({"depth": 1}, "low", 1),
        ({"effort": "low", "depth": 8}, "high", 8),
    ],
)
def test_effort_stands_for_a_depth_and_a_given_depth_wins(client, wanted, effort, depth):
    raw = client().declare(reasoning=wanted)
    assert raw.ready["reasoning"] == {"expose": "never", "effort": effort, "depth": depth}
    request = raw.ask().request
    assert (request.effort, request.depth) == (effort, depth)


@pytest.mark.parametrize(
    ("field", "value"), [("expose", "often"), ("effort", "vast"), ("depth", 9), ("depth", -1)]
)
def test_impossible_reasoning_closes_with_4900_and_names_the_field(client, field, value):
    raw = client()
    assert raw.broke(raw.send("session.declare", reasoning={field: value}), 4900, field)


def test_a_second_declare_closes_with_4002(client):
    raw = client().declare()
    assert raw.broke(raw.send("session.declare"), 4002)


def test_no_declare_within_five_seconds_closes_with_4901(client):
    raw = client()
    assert raw.wait(4.9) == raw.send("x.hello") == []
    assert raw.broke(raw.wait(0.1), 4901, "declare_timeout")


def test_a_declare_just_in_time_ends_the_wait(client):
    raw = client()
    raw.wait(4.9)
    assert raw.declare().wait(10_000) == []


@pytest.mark.parametrize(
    "message",
    [
        '{"type":"user.message","content":"hi"}',
        '{"type":"tool.output","call_id":"a"}',
        '{"type":"tool.update"}',
        '{"type":"turn.cancel"}',
        '{"type":"assistant.chunk"}',
        '{"type":"file.offer","transfer_id":1,"name":"a","size":1}',
        b"\1" + bytes(15),
    ],
)
def test_a_message_before_the_declare_closes_with_4902(client, message):
    raw = client()
    assert raw.broke(raw.send_raw(message), 4902)


def test_a_chunk_before_the_ready_closes_with_4902(server):
    raw = server()
    raw.read()
    assert raw.broke(raw.say("early"), 4902, "before the session was ready")


def test_a_second_ready_closes_with_4902(server):
    raw = server().accept()
    assert raw.broke(raw.send("session.ready"), 4902, "after the session was ready")


def test_a_client_gives_up_on_a_ready_that_does_not_come(server):
    raw = server()
    raw.read()
    assert raw.wait(29.9) == raw.send("x.hello") == []
    assert summary(raw.wait(0.1)) == ["session.end"]
    cause = raw.events()[-1].cause
    assert type(cause) is ConnectionLost
    assert "ready_timeout" in str(cause)


def test_an_error_in_place_of_the_ready_ends_the_session(server):
    raw = server()
    raw.read()
    raw.send("error", code=1, message="a remark", scope="message")
    assert not raw.ours.closed
    assert raw.send("error", code=4001, message="no such model") == []
    closed = raw.events()[-1]
    assert (type(closed), type(closed.cause), closed.cause.code) == (Closed, SessionError, 4001)
