import gc
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jac_proto.errors import ConnectionLost, LocalProtocolError, RemoteProtocolError, SessionError
from jac_proto.limits import Limits
from tests.transport.websocket.peers import (
    BINARY,
    CLOSE,
    PING,
    PONG,
    TEXT,
    Peer,
    close_payload,
    feed,
    frame,
    open_pair,
    parse,
)


def assert_refused(peer, code, words):
    assert peer.ours.closed
    assert isinstance(peer.ours.cause, RemoteProtocolError)
    assert peer.ours.cause.code == code
    assert words in peer.ours.cause.message
    assert peer.read()[-1] == (CLOSE, close_payload(code, peer.ours.cause.message))


def run_timers(websocket, until):
    """Fire each deadline on time, and return when the pings went out."""
    pings = []
    while (now := websocket.next_deadline()) is not None and now <= until:
        websocket.handle_timer(now)
        pings += [now for first, _ in parse(websocket.data_to_send()) if first == PING]
    return pings


# Sending


def test_each_frame_of_a_client_has_a_new_mask():
    client, _ = open_pair()
    client.send_texts([b""] * 20)
    for _ in range(20):
        client.send_binary(b"", b"")
    data = bytes(client.data_to_send())
    assert len({data[at + 2 : at + 6] for at in range(0, 240, 6)}) == 40


def test_a_payload_may_be_reused_once_it_is_sent(peer):
    payload = bytearray(b"a" * 2000)
    peer.ours.send_binary(b"head", payload)
    assert payload == b"a" * 2000
    payload[:] = bytes(2000)
    assert peer.read() == [(BINARY, b"head" + b"a" * 2000)]


def test_a_pong_overtakes_messages_but_never_splits_a_frame(peer):
    peer.ours.send_binary(b"", b"a" * 100)
    peer.ours.send_binary(b"", b"b" * 100)
    start = peer.ours.data_to_send(10)
    peer.send(PING, b"?")
    assert parse(start + peer.ours.data_to_send()) == [
        (BINARY, b"a" * 100),
        (PONG, b"?"),
        (BINARY, b"b" * 100),
    ]


@given(
    st.sampled_from(["client", "server"]),
    st.lists(st.tuples(st.sampled_from([TEXT, BINARY, PING, None]), st.integers(0, 125))),
)
def test_output_is_whole_and_in_order_however_it_is_taken(role, steps):
    peer, output = Peer(role), b""
    for kind, size in steps:
        if kind == TEXT:
            peer.ours.send_texts([b"x" * size])
        elif kind == BINARY:
            peer.ours.send_binary(b"", b"x" * size)
        elif kind == PING:
            peer.send(PING, b"x" * size)
        else:
            before = peer.ours.pending
            data = peer.ours.data_to_send(size)
            assert len(data) == min(size, before) == before - peer.ours.pending
            output += data
    sent = [(first, len(payload)) for first, payload in parse(output + peer.ours.data_to_send())]
    assert [s for s in sent if s[0] != PONG] == [s for s in steps if s[0] in (TEXT, BINARY)]
    assert [s[1] for s in sent if s[0] == PONG] == [s[1] for s in steps if s[0] == PING]


# Closing


def test_a_closing_handshake_is_clean_on_both_sides():
    client, server = open_pair()
    client.send_texts([b"bye"])
    client.close(1000, "", 1)
    assert not client.writable and not client.closed
    assert server.receive_data(client.data_to_send(), 1) == ["bye"]
    client.receive_data(server.data_to_send(), 1)
    for side in client, server:
        side.receive_eof(2)
        assert (side.opened, side.closed, side.writable, side.cause) == (True, True, False, None)
        assert (side.pending, side.next_deadline()) == (0, None)


@pytest.mark.parametrize("payload", [b"", close_payload(1000), close_payload(1001)])
def test_a_normal_close_is_echoed_and_has_no_cause(peer, payload):
    peer.send(CLOSE, payload)
    assert peer.ours.closed and peer.ours.cause is None
    assert peer.read() == [(CLOSE, payload)]


def test_another_close_code_is_a_session_error_in_one_harmless_line(peer):
    peer.send(CLOSE, close_payload(4002, "declared\n\x1b[2Jtwice"))
    assert isinstance(peer.ours.cause, SessionError)
    assert (peer.ours.cause.code, peer.ours.cause.message) == (4002, "declared [2Jtwice")


def test_the_echo_of_our_own_code_is_no_error(peer):
    peer.ours.close(4002, "declared twice", 0)
    peer.send(CLOSE, close_payload(4002))
    assert peer.ours.closed and peer.ours.cause is None
    assert peer.read() == [(CLOSE, close_payload(4002, "declared twice"))]


def test_messages_before_a_close_can_be_answered_and_later_ones_are_ignored(peer):
    data = peer.frame(TEXT, b"a") + peer.frame(CLOSE) + peer.frame(TEXT, b"b")
    assert peer.ours.receive_data(data, 0) == ["a"]
    assert peer.ours.closed and peer.ours.writable and peer.ours.pending
    assert peer.send(TEXT, b"c") == []
    peer.ours.send_texts([b"answer"])
    peer.ours.close(1000, "", 0)
    peer.ours.receive_eof(0)
    assert peer.read() == [(TEXT, b"answer"), (CLOSE, b"")]
    assert not peer.ours.writable


def test_after_our_close_sends_are_dropped_but_pings_are_answered(peer):
    peer.ours.close(1000, "", 0)
    peer.ours.close(1011, "again", 0)
    peer.ours.send_texts([b"late"])
    peer.ours.send_binary(b"", b"late")
    assert peer.send(TEXT, b"crossed") == ["crossed"]
    assert peer.read() == [(CLOSE, close_payload(1000))]
    peer.send(PING, b"still there?")
    assert peer.read() == [(PONG, b"still there?")]


def test_a_fault_after_our_close_sends_no_second_close(peer):
    peer.ours.close(1000, "", 0)
    peer.send(0x83)
    assert peer.ours.cause.code == 1002
    assert peer.read() == [(CLOSE, close_payload(1000))]


def test_a_reason_is_cut_between_characters(peer):
    peer.ours.close(1000, "\ud83d" + "好" * 100, 0)
    assert peer.read() == [(CLOSE, close_payload(1000, "?" + "好" * 40))]


@pytest.mark.parametrize("code", [999, 1004, 1005, 1006, 1015, 2999, 5000])
def test_a_code_that_cannot_be_sent_is_misuse(peer, code):
    with pytest.raises(LocalProtocolError, match=str(code)):
        peer.ours.close(code, "", 0)
    assert peer.ours.writable and not peer.ours.pending


def test_closing_has_a_deadline_even_while_messages_are_unread(peer):
    peer.ours.hold(True, 0)
    run_timers(peer.ours, 20)
    peer.ours.close(1000, "", 21)
    peer.send(TEXT, b"chatter", now=25)
    peer.ours.handle_timer(25.9)
    assert not peer.ours.closed
    peer.ours.handle_timer(26)
    assert isinstance(peer.ours.cause, ConnectionLost)
    assert "close_timeout" in str(peer.ours.cause)


def test_eof_without_a_close_is_a_lost_connection(peer):
    peer.ours.send_texts([b"for nobody"])
    assert peer.send(TEXT, b"cut", size=10) == []
    peer.ours.receive_eof(0)
    assert isinstance(peer.ours.cause, ConnectionLost)
    assert (peer.ours.closed, peer.ours.writable, peer.ours.pending) == (True, False, 0)


# Faults and limits


def test_what_came_before_a_fault_is_delivered_and_answered(peer):
    data = peer.frame(TEXT, b"a") + peer.frame(PING, b"?") + peer.frame(0xC1) + peer.frame(TEXT)
    assert peer.ours.receive_data(data, 0) == ["a"]
    assert [(first, payload[:2]) for first, payload in peer.read()] == [
        (PONG, b"?"),
        (CLOSE, close_payload(1002)),
    ]


def test_the_wrong_masking_closes_with_1002(peer):
    assert peer.ours.receive_data(frame(TEXT, b"a" * 200, masked=not peer.masked), 0) == []
    assert_refused(peer, 1002, "masked")


@pytest.mark.parametrize("text", [b"\xff", b"\xed\xa0\x80", b"\xe4\xbd"])
def test_text_that_is_not_utf8_closes_with_1007(peer, text):
    assert peer.send(TEXT, text) == []
    assert_refused(peer, 1007, "UTF-8")


@pytest.mark.parametrize("first", [TEXT, BINARY])
@pytest.mark.parametrize("limit", [10, 200, 70_000])
def test_max_message_size(role, first, limit):
    peer = Peer(role, Limits(max_message_size=limit))
    data = peer.frame(first, b"x" * limit) + peer.frame(first, b"x" * (limit + 1))
    assert [len(message) for message in peer.ours.receive_data(data, 0)] == [limit]
    assert_refused(peer, 1009, "max_message_size")


def test_a_huge_message_is_refused_at_its_header(peer):
    peer.send(BINARY, size=1 << 40)
    assert_refused(peer, 1009, "max_message_size")


def test_fragments_count_together_towards_max_message_size(role):
    peer = Peer(role, Limits(max_message_size=10))
    for _ in range(2):
        assert peer.send(0x01, b"12345") + peer.send(0x80, b"67890") == ["1234567890"]
    assert peer.send(0x01, b"12345") + peer.send(0x80, b"678901") == []
    assert_refused(peer, 1009, "max_message_size")


@pytest.mark.parametrize("extra", [(0x00, b""), (0x80, b"d")])
def test_max_fragments(role, extra):
    peer = Peer(role, Limits(max_fragments=3))
    two = peer.frame(0x02, b"a") + peer.frame(0x00, b"b")
    three = two + peer.frame(0x00, b"c")
    allowed = two + peer.frame(0x80, b"c") + three + peer.frame(0x80)
    assert peer.ours.receive_data(allowed + three, 0) == [b"abc", b"abc"]
    assert not peer.ours.closed
    peer.send(*extra)
    assert_refused(peer, 1008, "max_fragments")


@pytest.mark.parametrize("first", [PING, PONG])
def test_max_control_rate(role, first):
    peer = Peer(role, Limits(max_control_rate=5))
    for now in range(3):
        peer.ours.receive_data(peer.frame(first) * 5, now)
    assert not peer.ours.closed
    peer.send(first, now=2)
    assert_refused(peer, 1008, "max_control_rate")


def test_a_peer_that_pings_and_never_reads_is_closed(role):
    peer = Peer(role, Limits(max_unread_replies=3))
    peer.ours.receive_data(peer.frame(PING) * 3, 0)
    assert peer.read() == [(PONG, b"")] * 3
    peer.ours.receive_data(peer.frame(PING) * 3, 0)
    assert not peer.ours.closed
    peer.send(PING)
    assert_refused(peer, 1008, "max_unread_replies")


def test_memory_follows_the_bytes_that_came_and_not_the_size_that_was_claimed(peer):
    data = peer.frame(BINARY, b"x" * 5000, size=16 << 20)
    tracemalloc.start()
    try:
        feed(peer.ours, data, [1])
        assert tracemalloc.get_traced_memory()[1] < 20_000
    finally:
        tracemalloc.stop()


def test_an_idle_websocket_is_small():
    def size():
        tracemalloc.start()
        try:
            pairs = [open_pair() for _ in range(50)]
            gc.collect()
            return tracemalloc.get_traced_memory()[0] / (2 * len(pairs))
        finally:
            tracemalloc.stop()

    # A sample also counts whatever else the process allocates meanwhile.
    assert min(size() for _ in range(3)) < 5000


# Keepalive


def test_a_silent_peer_is_pinged_and_then_lost(peer):
    peer.ours.handle_timer(19.9)
    assert not peer.ours.pending
    assert run_timers(peer.ours, 39.9) == [20]
    assert not peer.ours.closed
    run_timers(peer.ours, 40)
    assert isinstance(peer.ours.cause, ConnectionLost)
    assert "ping_timeout" in str(peer.ours.cause)
    peer.ours.handle_timer(100)
    assert not peer.ours.pending


def test_any_byte_keeps_a_busy_connection_alive(peer):
    pings = []
    for step, byte in enumerate(peer.frame(BINARY, b"slow and steady"), 1):
        pings += run_timers(peer.ours, step * 39)
        peer.ours.receive_data(bytes([byte]), step * 39)
        assert peer.ours.heard_at == step * 39
    assert not peer.ours.closed
    assert pings[:3] == [20, 40, 60]


def test_a_late_timer_still_gives_the_peer_time_to_answer(peer):
    peer.ours.handle_timer(1000)
    assert peer.read() == [(PING, b"")]
    assert peer.ours.next_deadline() == 1020


def test_while_held_we_keep_pinging_and_silence_is_no_fault(peer):
    peer.ours.hold(True, 0)
    assert run_timers(peer.ours, 110) == [20, 40, 60, 80, 100]
    peer.ours.hold(False, 110)
    run_timers(peer.ours, 130)
    peer.ours.hold(False, 130)
    assert not peer.ours.closed
    run_timers(peer.ours, 140)
    assert peer.ours.closed


def test_pings_do_not_pile_up_unsent(peer):
    peer.ours.hold(True, 0)
    for now in range(20, 200, 20):
        peer.ours.handle_timer(now)
    assert peer.read() == [(PING, b"")]


@pytest.mark.parametrize("max_bytes", [3, 1000])
def test_texts_that_are_taken_at_once_respect_the_size_asked_for(peer, max_bytes):
    first = peer.ours.take_texts([b"one", b"two"], max_bytes)
    rest = peer.ours.data_to_send()
    assert len(first) <= max_bytes and bool(rest) == (max_bytes == 3)
    assert len(first + rest) in (10, 18)  # Two frames, with a mask each if a client sends them.
