"""A server may quote the key when it explains itself. No event or error of ours repeats it."""

import pytest
from wsproto.events import CloseConnection

from jac_proto import ClientConnection, MemorySource, Recorder
from jac_proto.testing import replay
from tests.session.peers import KEY, ByteServer


@pytest.mark.parametrize(
    ("type", "field", "fields"),
    [
        *[("error", "message", {"scope": scope}) for scope in ("message", "turn", "session")],
        ("session.end", "reason", {}),
        ("file.reject", "reason", {"transfer_id": 1}),
        ("file.cancel", "reason", {"transfer_id": 1}),
    ],
)
def test_a_key_that_a_message_quotes_is_hidden(type, field, fields):
    raw = ByteServer().accept()
    upload = raw.ours.send_file(MemorySource("a", b"a"), 0)
    raw.read()
    result = raw.turn()
    raw.send(type, **{field: f"revoked: {KEY}"}, **fields)
    shown = repr([raw.events(), result.error, upload.error])
    assert "revoked: [key]" in shown and KEY[:8] not in shown


def test_a_key_that_a_close_frame_quotes_is_hidden():
    raw = ByteServer().accept()
    raw.ours.receive_data(raw.socket.send(CloseConnection(1008, f"revoked: {KEY}")), 0)
    raw.read()
    shown = repr(raw.events())
    assert "revoked: [key]" in shown and KEY[:8] not in shown


def error_after(**fields):
    raw = ByteServer().accept()
    result = raw.turn()
    raw.send("error", scope="turn", **fields)
    return result.error


@pytest.mark.parametrize("near", [KEY[:-1], KEY[1:], KEY[:8], KEY.upper()])
def test_text_that_is_only_near_the_key_is_left_alone(near):
    assert error_after(code=4906, message=f"no {near}").message == f"no {near}"


def test_a_key_in_an_errors_codes_is_hidden():
    error = error_after(code=KEY, model_code=KEY, message="no")
    assert (error.code, error.model_code) == ("[key]", "[key]")


def test_cutting_a_long_explanation_leaves_no_part_of_the_key():
    assert error_after(code=4906, message="." * 9993 + KEY).message == "." * 9993 + "[key]"


@pytest.mark.parametrize("start", ["." * 290, "<p>" + "<b>" * 1362], ids=["line", "page"])
def test_cutting_a_refused_upgrade_leaves_no_part_of_the_key(start):
    client = ClientConnection("ws://127.0.0.1", 0, api_key=KEY)
    client.receive_data(f"HTTP/1.1 400 No\r\n\r\n{start}{KEY}".encode(), 0)
    client.receive_eof(0)
    assert str(client.closed.cause).endswith("[key]")


def test_an_unknown_message_keeps_its_text_out_of_its_repr():
    raw = ByteServer().accept()
    raw.send("file.resume", token="s3cret")
    (event,) = raw.events()
    assert "s3cret" in event.raw and "s3cret" not in repr(event)


def test_a_session_whose_key_was_quoted_replays_from_its_trace():
    records = []
    raw = ByteServer(trace=Recorder(records.append, secret=KEY)).accept()
    raw.send("error", code=4001, message=f"{KEY}, that is {KEY}...", scope="session")
    assert KEY[:8].encode() not in b"".join(records)
    assert replay(b"".join(records)).difference is None


@pytest.mark.parametrize("key", ["hunter2", "turn", "1", 'a"b'])
def test_a_short_key_is_hidden_in_texts_and_spares_the_format(key):
    records, text = [], f"{key}\n{key} é{key}x"
    options = dict(trace=Recorder(records.append, secret=key), instructions=text)
    raw = ByteServer(**options).accept(["turn.cancel", "session.instructions"])
    raw.ours.send_message(text, 0)
    raw.say(text)
    raw.send("tool.call", call_id="call_1", name="dig", arguments={"for": [text]})
    raw.ours.send_tool_output("call_1", text, 0)
    raw.send("news", text=text)
    raw.ours.cancel_turn(0)
    raw.send("error", code=4906, message="no", scope="turn")
    raw.ours.end(0, text)
    raw.read()
    trace = b"".join(records)
    assert b"hunter2\\" not in trace and b"hunter2 " not in trace
    assert trace.count(b"*\\n*") >= 6
    assert replay(trace).difference is None


def test_a_client_gives_its_recorder_a_short_key_and_short_headers():
    records, headers = [], {"X-Api-Key": "Token hunter2", "X-Team": "ammonites"}
    raw = ByteServer(trace=Recorder(records.append), headers=headers).accept()
    raw.turn()
    raw.say("hunter2 of the ammonites")
    assert b"******* of the *********" in b"".join(records)
