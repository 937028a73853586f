"""What a server session takes of the budget, and what it records."""

import attrs
import pytest

from jac_proto import FixedWindow, Limits, MemoryInbox, ModelError, SendFile, Usage
from jac_proto._support.budget import Budget
from jac_proto._transport.websocket import lane
from jac_proto.limits import KIB, MIB
from jac_proto.model import Finish
from jac_proto.wire.codec import FrameCodec
from tests.session.peers import ByteClient, RawClient, refused, summary


def share(size):
    return Budget(Limits(max_user_memory=size))


def outcomes(records):
    return [(record.kind, record.outcome) for record in records]


def test_a_short_conversation_takes_nothing(client):
    peer = client(budget=(budget := share(MIB))).declare()
    peer.model(peer.ask(), "hello")
    assert budget.held() == 0


def test_conversations_share_their_users_memory_until_they_close(client):
    budget, records = share(MIB), []
    first, second = (client(budget=budget, on_record=records.append).declare() for _ in "ab")
    first.model(first.ask("a" * 600_000))
    refused(second.send("user.message", content="a" * 600_000), 4904, "turn", "max_user_memory")
    assert outcomes(records)[1:] == [("refusal", "max_user_memory")]
    first.send("session.end")
    assert budget.held() == 0
    assert summary(second.model(second.ask("a" * 600_000))) == ["assistant.done"]


def test_a_reply_that_outgrows_the_share_fails_its_turn(client):
    peer = client(budget=(budget := share(100 * KIB))).declare()
    answers = peer.model(peer.ask(), *["a" * 1000] * 200)
    refused(answers[-1:], 4904, "turn", "max_user_memory")
    assert 80_000 < len(answers[:-1]) * 1000 <= budget.held() <= 100 * KIB


def begin_message(peer, size):
    peer.ours.receive_data(lane.write_header(lane.TEXT, size, lane.MASKED) + bytes(4), 0)
    return peer.read()


def test_a_message_counts_from_its_header_and_one_too_many_closes_with_4904():
    budget, records = share(MIB), []
    first, second = (ByteClient(budget=budget, on_record=records.append).declare() for _ in "ab")
    begin_message(first, 200_000)
    begin_message(second, 200_000)
    assert (first.close_code, second.close_code) == (None, 4904)
    assert outcomes(records) == [("refusal", "max_user_memory")]
    assert budget.held() >= 200_000
    first.ours.receive_eof(0)
    assert budget.held() == 0


@pytest.mark.parametrize(("first", "fits"), [("a", True), ("🦕", False)])
def test_a_whole_message_counts_as_decoded_and_only_while_it_is_read(first, fits):
    peer = ByteClient(budget=(budget := share(MIB))).declare()
    text = f'{{"type": "other", "text": "{first}{"a" * 200_000}"}}'.encode()
    begin_message(peer, len(text))
    peer.ours.receive_data(text, 0)
    peer.read()
    assert (peer.close_code, budget.held()) == (None if fits else 4904, 0)


def offer(peer, transfer_id, size=100 * MIB):
    return peer.send("file.offer", transfer_id=transfer_id, name="a", size=size)[0]


def uploader(budget, **options):
    return RawClient(budget=budget, inbox=MemoryInbox(), window=FixedWindow(16 * MIB), **options)


def test_windows_take_only_spare_memory_and_then_uploads_go_on_slowly():
    budget = share(48 * MIB)
    peers = [uploader(budget).declare() for _ in range(3)]
    credits = [offer(peer, 1)["credit"] for peer in peers]
    assert credits == [16 * MIB, 8 * MIB - 512 * KIB, 128 * KIB]
    peers[0].model(peers[0].ask("a" * 10 * MIB))
    for peer in peers:
        peer.send("session.end")
    assert budget.held() == 0


def test_an_offer_that_finds_no_room_is_told_to_come_again():
    records = []
    peer = uploader(share(600 * KIB), on_record=records.append).declare()
    assert [offer(peer, number, 10).get("reason") for number in (1, 3, 5)] == [
        None,
        None,
        "too_many",
    ]
    assert outcomes(records) == [("refusal", "max_user_memory")]
    peer.send("file.cancel", transfer_id=1)
    assert offer(peer, 7, 10)["type"] == "file.accept"


def test_a_download_that_finds_no_room_fails_its_turn():
    peer = RawClient(budget=share(MIB)).declare()
    refused(peer.model(peer.ask(), SendFile(b"abc", "a")), 4904, "turn", "max_user_memory")


def test_remembered_uploads_and_unread_answers_count():
    peer = uploader(budget := share(MIB)).declare()
    for number in range(1, 200, 2):
        peer.upload(number)
    assert 40_000 < (remembered := budget.held()) < 60_000
    for _ in range(100):
        peer.put('{"type": "tool.output", "call_id": "none"}')
    assert budget.held() > remembered + 40_000
    peer.ours.receive_close(None, 0)
    assert budget.held() == 0


def test_a_turn_has_one_record_with_its_user_model_tokens_and_time(client):
    records = []
    peer = client(on_record=records.append).declare(model="m" * 1000)
    peer.now = 1
    reply = peer.ask("a secret")
    peer.now = 3.5
    peer.model(reply, "another secret", Usage(3, 4, 1, 2))
    ids = peer.ready["session_id"], peer.ready["session_id"] + ".1"
    assert [attrs.astuple(each) for each in records] == [
        ("turn", "ann", "completed", 2.5, "m" * 200, 3, 4, 0, 2, False, *ids)
    ]


def test_every_way_for_a_turn_to_end_is_recorded(client):
    records = []
    peer = client({"max_conversation_size": 10_000}, on_record=records.append).declare()
    peer.model(peer.ask(), Finish("length"))
    peer.ask().fail("a secret", 0)
    peer.read()
    peer.ask().fail(ModelError("no", code="quota"), 0)
    peer.read()
    peer.model(peer.ask(), "a" * 10_000)
    peer.ask()
    peer.send("turn.cancel")
    peer.ask()
    peer.send("session.declare")
    assert [record.outcome for record in records] == [
        *("incomplete", "model_error", "quota", "max_conversation_size", "cancelled"),
        *("declared_twice", "cancelled"),
    ]


def test_each_transfer_has_one_record_with_its_bytes_and_time():
    records = []
    peer = uploader(None, on_record=records.append).declare()
    peer.upload(1)
    offer(peer, 3)
    peer.send_raw(FrameCodec().header(3, 0, 5) + b"12345")
    peer.now = 2
    peer.send("file.cancel", transfer_id=3, reason="interrupted")
    peer.model(peer.ask(), SendFile(b"abc", "a"))
    peer.send("file.reject", transfer_id=2, reason="a secret")
    files = [record for record in records if record.kind != "turn"]
    assert [(each.kind, each.outcome, each.size, each.seconds) for each in files] == [
        ("upload", "completed", 0, 0),
        ("upload", "interrupted", 5, 2),
        ("download", "failed", 0, 0),
    ]


def test_a_broken_frame_is_recorded_by_its_close_code():
    records = []
    begin_message(ByteClient(on_record=records.append), 17 * MIB)
    assert outcomes(records) == [("refusal", "1009")]


def test_a_reply_can_hold_its_request_after_the_session_has_closed(client):
    peer = client(budget=(budget := share(MIB))).declare()
    reply = peer.ask("a" * 100_000)
    peer.send("session.end")
    hold = reply.hold_request()
    assert budget.held() == hold.size > 100_000
    assert client().declare().ask().hold_request() is None
