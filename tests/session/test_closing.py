"""Broken rules, errors from the peer, and the end of a session, in both roles."""

import pytest
from wsproto.events import CloseConnection

from jac_proto import (
    AssistantChunk,
    Closed,
    ConnectionLost,
    FileFailed,
    MemoryInbox,
    MemorySource,
    SessionError,
    Unknown,
)
from tests.session.peers import (
    EMPTY_SHA256,
    ByteClient,
    ByteServer,
    RawClient,
    RawServer,
    refused,
    summary,
)


@pytest.fixture(params=[RawClient, ByteClient, RawServer, ByteServer])
def raw(request):
    peer = request.param(inbox=MemoryInbox())
    peer.first_id = 1 if peer.session.role == "server" else 2
    return peer.declare() if peer.session.role == "server" else peer.accept()


def test_an_unknown_type_reaches_the_application_and_is_never_answered(raw):
    text = '{"type":"x.new","seq":"odd","more":[1]}'
    assert raw.send_raw(text) == []
    assert raw.events() == [Unknown("x.new", text)]


@pytest.mark.parametrize(
    ("message", "naming"),
    [
        ("{", "not JSON"),
        ("[]", "`type`"),
        ('{"type":"file.cancel","transfer_id":"a"}', "transfer_id"),
        ('{"type":"file.ack","transfer_id":1,"offset":0}', "credit"),
        (b"short", "header"),
        (b"\2" + bytes(15), "version"),
    ],
)
def test_a_malformed_message_closes_with_4900_and_names_the_field(raw, message, naming):
    assert raw.broke(raw.send_raw(message), 4900, naming)


def test_an_offer_with_the_other_sides_id_closes_with_4900(raw):
    answers = raw.send("file.offer", transfer_id=raw.first_id + 1, name="a", size=0)
    assert raw.broke(answers, 4900, "transfer_id")


@pytest.mark.parametrize(
    "type", ["session.ready", "assistant.chunk", "tool.call", "assistant.done"]
)
def test_a_servers_message_from_a_client_closes_with_4902(client, type):
    raw = client().declare()
    assert raw.broke(raw.send(type, name="a", call_id="a"), 4902, type)


@pytest.mark.parametrize(
    "type", ["session.declare", "user.message", "tool.output", "tool.update", "turn.cancel"]
)
def test_a_clients_message_from_a_server_closes_with_4902(server, type):
    raw = server().accept()
    assert raw.broke(raw.send(type, content="a", call_id="a"), 4902, type)


def test_events_before_a_fault_are_delivered_and_later_messages_are_not():
    raw = RawServer().accept()
    chunk = '{"type":"assistant.chunk","seq":%d}'
    raw.ours.receive_messages([chunk % 1, "{", chunk % 2, "{", '{"type":"x"}'], 0)
    first, last = raw.events()
    assert (first, last.cause.code) == (AssistantChunk(seq=1), 4900)
    assert summary(raw.read()) == [(4900, "session")]


@pytest.mark.parametrize(
    "error", [{"code": 4002}, {"code": "4002"}, {"code": 4555, "scope": "session"}]
)
def test_a_session_error_closes_and_is_not_answered(raw, error):
    assert raw.send("error", message="no", **error) == []
    (closed,) = raw.events()
    assert (type(closed.cause), closed.cause.code) == (SessionError, error["code"])


def test_our_end_is_followed_by_close_1000_and_crossing_messages_are_harmless(raw):
    raw.ours.end(0, "bye")
    raw.put('{"type":"assistant.chunk"}')
    raw.put('{"type":"session.end"}')
    raw.ours.end(0, "again", wait=False)
    assert raw.read() == [{"type": "session.end", "reason": "bye"}]
    assert (raw.close_code, raw.session.ended_here) == (1000, True)
    assert raw.events() == [Closed(None, "bye")]
    assert raw.events() == []


def test_the_peers_end_is_answered_by_close_1000_alone(raw):
    assert raw.send("session.end", reason="bye") == []
    assert (raw.close_code, raw.session.ended_here) == (1000, False)
    assert raw.events() == [Closed(None, "bye")]


def test_a_graceful_end_lets_a_running_file_finish_and_takes_no_new_one(raw):
    raw.send("file.offer", transfer_id=raw.first_id, name="a", size=0)
    raw.ours.end(0)
    assert raw.read() == []
    late = raw.send("file.offer", transfer_id=raw.first_id + 2, name="b", size=0)
    assert summary(late) == ["file.reject"]
    answers = raw.send("file.complete", transfer_id=raw.first_id, sha256=EMPTY_SHA256)
    assert summary(answers) == ["file.complete", "session.end"]


def test_closed_is_the_last_event_after_the_files_have_cleaned_up(raw):
    raw.ours.send_file(MemorySource("a", b"abc"), 0)
    raw.read()
    assert raw.ours.next_deadline() == 120
    raw.ours.end(0, wait=False)
    assert (raw.events(), raw.session.transferring) == ([], True)
    raw.read()
    assert [type(event) for event in raw.events()] == [FileFailed, Closed]


@pytest.mark.parametrize(("keep", "reason"), [(False, "cancelled"), (True, "interrupted")])
def test_a_cancelled_transfer_leaves_the_session_open(raw, keep, reason):
    transfer = raw.ours.send_file(MemorySource("a", b"abc"), 0)
    raw.read()
    raw.ours.cancel_transfer(transfer, 0, keep=keep)
    assert [message["reason"] for message in raw.read()] == [reason]
    assert not raw.ours.closed


def test_a_server_that_is_ending_finishes_its_turn_and_opens_no_other(client):
    raw = client().declare()
    raw.ours.send_file(MemorySource("a", b""), 0)
    raw.read()
    reply = raw.ask()
    raw.ours.end(0)
    assert summary(raw.model(reply, "a")) == ["assistant.chunk", "assistant.done"]
    assert refused(raw.send("user.message", content="more"), 4903, "turn", "ending")
    assert summary(raw.send("file.reject", transfer_id=2)) == ["session.end"]


def test_an_end_in_mid_turn_is_never_taken_for_a_finished_turn(server):
    raw = server().accept()
    result = raw.turn()
    raw.send("session.end", reason="bye")
    assert (type(result.error), result.done) == (ConnectionLost, None)
    assert "bye" in str(result.error)


def test_a_lost_transport_is_told_apart_and_comes_after_the_last_message():
    raw = ByteServer().accept()
    result = raw.turn()
    raw.put('{"type":"assistant.chunk","seq":1}')
    raw.ours.receive_eof(0)
    chunk, closed = raw.events()
    assert (chunk.seq, type(closed.cause), result.error) == (1, ConnectionLost, closed.cause)
    assert (raw.ours.finished, raw.ours.next_deadline()) == (True, None)


def test_a_close_code_alone_reports_the_error():
    raw = ByteServer().accept()
    raw.ours.receive_data(raw.socket.send(CloseConnection(4002, "twice")), 0)
    assert str(raw.events()[0].cause) == "twice (code 4002)"


def test_a_peer_that_never_answers_our_close_is_dropped():
    raw = ByteServer().accept()
    raw.ours.end(0)
    assert (raw.ours.finished, raw.ours.next_deadline()) == (False, 5)
    raw.wait(5)
    assert raw.ours.finished
    assert raw.events() == [Closed()]


def test_the_end_waits_for_a_job_that_is_out(raw):
    raw.ours.send_file(MemorySource("a", b"abc"), 0)
    job = raw.ours.next_job(0)
    raw.ours.end(0, wait=False)
    raw.read()
    assert raw.events() == []
    job.run()
    raw.ours.finish_job(job, 0)
    raw.read()
    assert [type(event) for event in raw.events()] == [FileFailed, Closed]
