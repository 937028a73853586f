"""When a client dials again, and when it gives up."""

import pytest

from jac_proto import (
    Closed,
    ConnectionLost,
    ConnectionWanted,
    HandshakeError,
    Limits,
    LocalProtocolError,
    Reconnected,
    Recorder,
    SessionError,
    ToolCall,
    Unknown,
)
from jac_proto.testing import Link, Pause, replay, script
from tests.session.peers import (
    TOKEN,
    ByteServer,
    finish,
    redial,
    resumable_server,
    seen,
    summary,
)

CUT = ConnectionLost("cut")


def dialling(limits=None):
    """Our client has lost its link in mid-turn, and has asked for another."""
    raw = resumable_server(limits)
    raw.result = raw.turn()
    raw.ours.receive_close(CUT, 0)
    raw.wait(0)
    assert raw.events() == [ConnectionWanted(CUT, resumes=True)]
    return raw


def over_bytes():
    """The same with a `ClientConnection`, which has not asked yet."""
    raw = ByteServer(reconnect=True)
    raw.read()
    raw.send("session.ready", server_caps=["session.resume"], resume_token=TOKEN)
    raw.result = raw.turn()
    raw.ours.receive_eof(0)
    return raw


# Noticing


@pytest.mark.parametrize("cut_at", [0.3, 3.9, 4.1, 7.9, 19.9])
def test_silence_in_a_turn_is_noticed_within_15_seconds(recorded, cut_at):
    pair = recorded(script([Pause(100), "late"]), Link(delay=0.05))
    turn = pair.client.send_message("", pair.now)
    pair.run(cut_at)
    pair.cut(silent=True)
    pair.run_until(lambda: seen(pair, Reconnected), 15)
    assert finish(pair, turn).text == "late"


def test_a_slow_model_is_not_taken_for_a_dead_link(recorded):
    pair = recorded(script([Pause(200), "late"]), Link(delay=1))
    assert (pair.ask("").text, seen(pair, Reconnected)) == ("late", [])


def test_a_message_that_takes_longer_than_a_probe_gets_through_a_slow_link(recorded):
    pair = recorded(script("read"), Link(rate=5000))
    assert (pair.ask("a" * 300_000).text, len(pair.server.requests)) == ("read", 1)


def test_a_long_message_that_is_sent_again_gets_the_usual_time_until_it_has_arrived():
    raw = resumable_server()
    assert raw.ours.patience is None
    raw.ours.send_message("a" * 100_000, 0), raw.read()
    assert raw.ours.patience == 12
    redial(raw), raw.send("session.resumed", received=0)
    assert raw.ours.patience is None
    raw.send("session.ack", received=1)
    assert raw.ours.patience == 12


@pytest.mark.parametrize("use", ["ask", "listen", "extension"])
def test_an_idle_session_dials_only_when_it_is_used(recorded, use):
    pair = recorded()
    pair.ask("hi")
    pair.run(2)
    pair.cut()
    pair.run(50)
    assert pair.client.session.detached and pair.client.next_deadline() is None
    if use == "ask":
        assert pair.ask("again").text == "again"
    elif use == "listen":
        pair.client.listen(True, pair.now)
    else:
        pair.client.send_extension("x", {}, pair.now)
    pair.run()
    assert seen(pair, Reconnected) == [Reconnected(resumed=True)]


def test_a_session_that_is_no_longer_needed_stops_dialling_and_gets_a_new_minute(recorded):
    pair = recorded()
    pair.cut(down=130)
    turn = pair.client.send_message("hi", pair.now, timeout=50)
    assert finish(pair, turn).error.code == "timeout"
    pair.run(40)
    assert not pair.client.closed and pair.client.next_deadline() is None
    assert pair.ask("again").text == "again"


# Trying again


def test_refusals_are_tried_for_60_seconds_and_then_the_turn_fails(recorded):
    pair = recorded(script(["so far", Pause(500)]))
    turn = pair.client.send_message("", pair.now)
    pair.run(1)
    pair.cut(down=1000)
    queued = pair.client.send_message("behind it", pair.now)
    assert isinstance(finish(pair, turn).error, ConnectionLost) and pair.now == pytest.approx(61)
    assert "reconnect_timeout" in str(turn.error) and "the server is down" in str(turn.error)
    assert (turn.text, queued.error, pair.client.closed.cause) == ("so far", turn.error, turn.error)


def test_the_waits_between_attempts_grow_from_a_tenth_of_a_second_to_three():
    raw, waits = dialling(), []
    for _ in range(7):
        raw.ours.receive_close(CUT, raw.now)
        waits.append(raw.ours.next_deadline() - raw.now)
        raw.wait(waits[-1] + 1e-9)
    assert waits == pytest.approx([0.1, 0.2, 0.4, 0.8, 1.6, 3, 3])


def test_a_dial_that_never_ends_is_given_up_too():
    raw = dialling()
    raw.wait(60)
    assert str(raw.result.error).startswith("cut; reconnecting failed")
    assert not raw.ours.dialling


@pytest.mark.parametrize(
    ("status", "again"),
    [(401, False), (403, False), (404, False), (429, True), (500, True), (502, True), (503, True)],
)
def test_a_refused_key_is_final_and_a_failing_server_is_asked_again(status, again):
    raw = over_bytes()
    raw.ours.handle_timer(0)
    raw.ours.reconnect(0, "jac-a-newer-key")
    assert b"Bearer jac-a-newer-key" in raw.ours.data_to_send()
    raw.ours.receive_data(b"HTTP/1.1 %d No\r\nContent-Length: 0\r\n\r\n" % status, 0)
    raw.events()
    raw.ours.handle_timer(1)
    if again:
        assert [event.cause.status for event in raw.events()] == [status]
    else:
        assert (type(raw.result.error), raw.result.error.status) == (HandshakeError, status)


def test_a_bad_certificate_is_final():
    raw, error = over_bytes(), HandshakeError("the certificate has expired")
    raw.ours.handle_timer(0)
    raw.ours.dial_failed(error, 0)
    assert raw.result.error is error


@pytest.mark.parametrize(("code", "again"), [(None, True), (1012, True), (1008, False)])
def test_a_close_is_a_drop_unless_its_code_blames_the_client(code, again):
    raw = resumable_server()
    raw.ours.receive_close(code and SessionError(code, "no"), 0)
    assert (raw.ours.detached, bool(raw.ours.closed)) == (again, not again)


def test_connections_that_carry_nothing_are_given_up():
    raw = resumable_server({"max_reconnects": 3})
    turn = raw.turn()
    for _ in range(3):
        redial(raw)
        assert summary(raw.send("session.resumed", received=0)) == ["user.message"]
    raw.ours.receive_close(CUT, raw.now)
    assert "max_reconnects" in str(turn.error)


def test_any_number_of_drops_is_survived_while_a_slow_tool_runs(recorded):
    pair = recorded(script(ToolCall("dig", {}, "c"), "found"))
    turn = pair.client.send_message("go", pair.now)
    for _ in range(3 * Limits().max_reconnects):
        pair.run(10)
        pair.cut()
    pair.client.send_tool_output("c", "a tooth", pair.now)
    assert (finish(pair, turn).text, turn.error) == ("found", None)


# The server's answer


def test_the_request_has_the_token_the_count_and_a_rising_attempt():
    raw = resumable_server()
    raw.turn(), raw.say("a"), raw.call("c")
    request = {"type": "session.resume", "resume_token": TOKEN, "received": 2, "files": []}
    assert [redial(raw), redial(raw)] == [[request | {"attempt": n}] for n in (1, 2)]


def test_notices_may_come_before_the_answer_and_are_not_counted():
    raw = resumable_server()
    raw.turn(), redial(raw)
    raw.send("x.hello"), raw.send("error", scope="message")
    assert [type(event).__name__ for event in raw.events()] == [Unknown.__name__, "ErrorMessage"]
    assert redial(raw)[0]["received"] == 0


@pytest.mark.parametrize("type", ["assistant.chunk", "session.ready", "session.ack"])
def test_anything_else_in_place_of_the_answer_ends_the_session(type):
    raw = resumable_server()
    turn = raw.turn()
    redial(raw), raw.send(type, received=0)
    assert (turn.error.code, turn.text) == (4902, "")


def test_an_answer_that_was_not_asked_for_ends_the_session():
    raw = resumable_server()
    assert raw.broke(raw.send("session.resumed", received=0), 4902, "unasked")


def test_a_refusal_or_a_plain_end_in_place_of_the_answer_is_final():
    refused, ended = dialling(), dialling()
    refused.ours.open(0), ended.ours.open(0)
    refused.send("error", code=4904, message="no room", scope="session")
    ended.send("session.end", reason="revoked")
    assert (refused.result.error.code, ended.ours.closed) == (4904, Closed(None, "revoked"))


def test_a_goodbye_in_place_of_the_answer_does_not_give_the_session_up():
    raw = dialling()
    raw.ours.open(0)
    raw.send("session.end", reconnect=True)
    assert raw.ours.hanging_up and raw.say("this connection is over") == []
    assert summary(redial(raw)) == ["session.resume"]
    assert (raw.result.ended, raw.result.text) == (False, "")


def test_a_connection_that_is_of_no_further_use_is_closed_at_once():
    raw = ByteServer(reconnect=True)
    raw.read()
    raw.send("session.ready", server_caps=["session.resume"], resume_token=TOKEN)
    raw.send("session.end", reconnect=True)
    assert raw.ours.next_deadline() == 0
    raw.wait(0)
    assert (raw.close_code, raw.ours.closed) == (1000, None)


# Stopping


@pytest.mark.parametrize("way", ["end", "abort"])
def test_closing_never_dials_or_waits(recorded, way):
    pair = recorded(script(["so far", Pause(500)]))
    turn = pair.client.send_message("", pair.now)
    pair.run(1)
    pair.cut(down=0.05)
    getattr(pair.client.session, way)(pair.now)
    pair.client.session.abort(pair.now)
    assert pair.client.closed and isinstance(turn.error, ConnectionLost)
    pair.run(30)
    assert pair.server.session.detached and seen(pair, Reconnected) == []


def test_an_abort_while_the_client_hangs_up_is_final():
    raw = resumable_server(trace=Recorder((trace := bytearray()).extend))
    raw.send("session.end", reconnect=True)
    assert raw.ours.hanging_up
    raw.ours.abort(0)
    assert raw.ours.closed and replay(trace).difference is None


def test_a_connection_is_taken_only_when_it_was_asked_for():
    raw = over_bytes()
    for start in raw.ours.reconnect, raw.session.open:
        with pytest.raises(LocalProtocolError, match="has not asked"):
            start(0)


def test_a_connection_that_opens_after_the_close_is_sent_nothing():
    raw = dialling()
    raw.ours.end(0)
    raw.ours.open(0)
    assert raw.read() == []
