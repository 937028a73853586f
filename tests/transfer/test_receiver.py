import base64
import errno

import pytest

from jac_proto import FileProgress, FileStarted, FixedWindow, Sink, StoredFile, TransferError
from tests.transfer.support import (
    DATA,
    DISCARDING,
    KEEPING,
    Spy,
    cancel,
    message,
    reject,
    resume,
    sha,
)

MIB = 2**20


def test_a_file_is_accepted_acked_published_and_confirmed(raw):
    peer = raw(inbox=(sink := Spy()))
    assert peer.offer(mime="x/y") == [
        message("accept", peer.id, offset=0, credit=400, max_chunk=MIB, meta=resume("token"))
    ]
    assert peer.send((peer.id, 0, DATA[:300])) == [message("ack", peer.id, offset=300, credit=400)]
    peer.feed(start=300)
    assert ("publish",) not in sink.calls
    assert peer.complete() == [message("complete", peer.id, sha256=sha(DATA), name="stored.bin")]
    assert (sink.data, sink.offer.mime) == (DATA, "x/y")
    assert sink.calls[-2:] == [("publish",), ("close", True)]
    offsets = [e.offset for e in peer.events if isinstance(e, FileStarted | FileProgress)]
    assert (offsets, peer.endings) == ([0, *range(300, 1001, 100)], ["done"])


def test_data_may_come_as_base64_text(raw):
    peer = raw()
    peer.offer(3)
    peer.send(message("data", peer.id, offset=0, data=base64.b64encode(b"abc").decode()))
    peer.complete(b"abc")
    assert peer.inbox.files[0].data == b"abc"


def test_a_digest_in_capitals_is_read(raw):
    peer = raw()
    peer.offer(0, sha256=sha(b"").upper())
    (echo,) = peer.send(message("complete", peer.id, sha256=sha(b"").upper()))
    assert (echo["sha256"], peer.endings) == (sha(b""), ["done"])


@pytest.mark.parametrize(("offered", "claimed"), [(None, b"other"), (sha(b"other"), DATA)])
def test_a_wrong_digest_publishes_nothing_and_deletes_the_partial(raw, offered, claimed):
    peer = raw(inbox=(sink := Spy()))
    peer.offer(sha256=offered)
    peer.feed()
    assert peer.complete(claimed) == [cancel(peer.id, "checksum_mismatch")]
    assert ("publish",) not in sink.calls
    assert sink.calls[-1] == ("close", False)


def test_credit_follows_bytes_written_not_bytes_received(raw):
    peer = raw()
    peer.offer()
    peer.disk = False
    assert peer.send((peer.id, 0, DATA[:400])) == []
    assert peer.wait(3) == [message("ack", peer.id, offset=0, credit=400)]
    assert peer.release() == [message("ack", peer.id, offset=400, credit=400)]


def test_credit_is_never_taken_back_when_the_window_shrinks(raw):
    peer = raw()
    peer.offer()
    first = peer.id
    assert peer.offer()[0]["credit"] == 200
    assert peer.send((first, 0, DATA[:50])) == [message("ack", first, offset=50, credit=350)]
    assert peer.send((first, 50, DATA[50:400])) == [message("ack", first, offset=400, credit=200)]


def test_a_quiet_file_leaves_its_share_to_the_others(raw):
    peer = raw()
    peer.offer()
    peer.offer()
    peer.wait(5)
    assert peer.send((peer.id, 0, DATA[:100]))[0]["credit"] == 400


VIOLATIONS = {
    "a gap": lambda id: (id, 101, b"x"),
    "an overlap": lambda id: (id, 99, b"x"),
    "a misplaced empty chunk": lambda id: (id, 0, b""),
    "an overrun of credit": lambda id: (id, 100, bytes(201)),
    "an early complete": lambda id: message("complete", id, sha256=sha(DATA[:100])),
    "an ack from the sender": lambda id: message("ack", id, offset=0, credit=1),
    "an accept from the sender": lambda id: message("accept", id, credit=1),
    "a reject from the sender": lambda id: reject(id, "busy"),
}


@pytest.mark.parametrize("wrong", VIOLATIONS.values(), ids=VIOLATIONS)
def test_a_violation_ends_that_transfer_alone(raw, wrong):
    peer = raw()
    peer.offer()
    good = peer.id
    peer.offer()
    peer.send((peer.id, 0, DATA[:100]))
    assert peer.send(wrong(peer.id)) == [cancel(peer.id, "flow_violation")]
    assert peer.send((peer.id, 100, b"late"), cancel(peer.id, "cancelled")) == []
    peer.id = good
    peer.feed()
    peer.complete()
    assert peer.endings == ["flow_violation", "done"]
    assert [file.data for file in peer.inbox.files] == [DATA]


def test_bytes_past_the_offered_size_are_a_violation(raw):
    peer = raw()
    peer.offer(10)
    assert peer.send((peer.id, 0, bytes(11))) == [cancel(peer.id, "flow_violation")]


def test_data_before_the_accept_is_a_violation(raw):
    peer = raw(inbox=(sink := Spy()))
    peer.disk = False
    peer.offer()
    assert peer.send((peer.id, 0, b"")) == [reject(peer.id, "refused")]
    assert peer.release() == []
    assert (peer.endings, sink.calls) == (["flow_violation"], [("open",), ("close", False)])


@pytest.mark.parametrize("reason", KEEPING + DISCARDING)
def test_the_reason_for_a_cancel_decides_whether_the_partial_stays(raw, reason):
    peer = raw(inbox=(sink := Spy()))
    peer.offer()
    peer.feed(DATA[:100])
    assert peer.send(cancel(peer.id, reason)) == []
    kept = [("checkpoint", 100, sha(DATA[:100])), ("close", True)]
    assert sink.calls[2:] == (kept if reason in KEEPING else [("close", False)])
    assert peer.endings == [reason]


def test_a_lost_connection_keeps_the_partial_and_closed_comes_last(raw):
    peer = raw(inbox=(sink := Spy()))
    peer.offer()
    peer.feed(DATA[:100])
    assert peer.hang_up() == []
    assert sink.calls[2:] == [("checkpoint", 100, sha(DATA[:100])), ("close", True)]
    assert [type(event).__name__ for event in peer.events[-2:]] == ["FileFailed", "Closed"]


@pytest.mark.parametrize(("keep", "reason"), [(False, "cancelled"), (True, "interrupted")])
def test_the_receiver_can_cancel_or_interrupt(raw, keep, reason):
    peer = raw(inbox=(sink := Spy()))
    peer.offer()
    peer.feed(DATA[:100])
    peer.session.cancel_transfer(peer.events[-1].transfer, 0, keep=keep)
    assert (peer.take(), sink.calls[-1]) == ([cancel(peer.id, reason)], ("close", keep))


@pytest.mark.parametrize("call", ["write", "publish"])
@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (OSError(errno.ENOSPC, "No space left"), "no_space"),
        (OSError(errno.EDQUOT, "Quota exceeded", "a.bin"), "no_space"),
        (OSError(errno.EIO, "I/O error"), "io_error"),
        (KeyError("a bug in a user's sink"), "io_error"),
    ],
)
def test_a_failing_disk_ends_the_transfer_and_keeps_the_partial(raw, call, error, reason):
    peer = raw(inbox=(sink := Spy(**{call: error})))
    peer.offer(3)
    assert (peer.send((peer.id, 0, b"abc")) + peer.complete(b"abc"))[-1] == cancel(peer.id, reason)
    assert (sink.calls[-1], peer.session.closed) == (("close", True), None)
    assert peer.events[-1].error.__cause__ is error


def test_a_failure_to_close_does_not_undo_a_published_file(raw):
    peer = raw(inbox=Spy(close=OSError("too late")))
    peer.offer(0)
    assert peer.complete(b"")[0]["type"] == "file.complete"


@pytest.mark.parametrize("reason", ["too_large", "no_space", "refused", "busy", "io_error"])
def test_an_inbox_rejects_with_one_of_the_wires_reasons(raw, reason):
    peer = raw(inbox=Spy(open=TransferError(reason)))
    assert peer.offer() == [reject(peer.id, reason)]
    assert peer.endings == [reason]


def test_without_an_inbox_every_offer_is_refused(raw):
    peer = raw(inbox=None)
    assert peer.offer() == [reject(peer.id, "refused")]


def test_an_inbox_sees_a_safe_name_and_no_endless_type(raw):
    peer = raw(inbox=(sink := Spy()))
    peer.offer(name="../../化石\0.png", mime="x" * 256, meta=resume("secret"))
    assert (sink.offer.name, sink.offer.mime, sink.offer.token) == ("化石_.png", None, "secret")
    assert "secret" not in repr([sink.offer, peer.events])


def test_once_publishing_has_begun_nothing_fails_the_transfer(raw):
    peer = raw()
    peer.offer(0)
    peer.disk = False
    peer.complete(b"")
    peer.send(cancel(peer.id, "cancelled"))
    peer.hang_up()
    peer.release()
    assert (peer.endings, len(peer.inbox.files)) == (["done"], 1)


def test_tiny_chunks_are_written_together(raw):
    peer = raw(inbox=(sink := Spy()), window=4000)
    peer.offer(4000)
    tiny = [(peer.id, offset, b"a") for offset in range(500)]
    peer.send(*tiny, (peer.id, 500, b"b" * 2000), (peer.id, 2500, b"c"))
    assert sink.calls[1:] == [("write", 500), ("write", 2000), ("write", 1)]
    assert sink.data == b"a" * 500 + b"b" * 2000 + b"c"


def test_a_resume_states_its_prefix_and_grants_credit_after_checking_it(raw):
    peer = raw(inbox=(sink := Spy(DATA[:600])))
    accept, ack = peer.offer(meta=resume("token"))
    assert (accept["offset"], accept["credit"]) == (600, 0)
    assert accept["meta"] == resume("token", sha256=sha(DATA[:600]))
    assert ack == message("ack", peer.id, offset=600, credit=400)
    peer.feed(start=600)
    peer.complete()
    assert (sink.data, peer.endings) == (DATA, ["done"])


@pytest.mark.parametrize("on_disk", [bytes(600), DATA[:599]], ids=["altered", "short"])
def test_a_damaged_partial_is_deleted(raw, on_disk):
    peer = raw(inbox=(sink := Spy(DATA[:600])))
    sink.data = on_disk
    assert peer.offer()[1:] == [cancel(peer.id, "bad_partial")]
    assert sink.calls[-1] == ("close", False)


class Minimal(Sink):
    def write(self, data):
        pass

    def publish(self, sha256):
        return StoredFile("a", 0, sha256)


def test_a_sink_that_cannot_resume_gives_no_token(raw):
    peer = raw(inbox=lambda offer: Minimal())
    assert "meta" not in peer.offer()[0]
    peer.feed()
    peer.wait(10)
    peer.complete()
    assert peer.endings == ["done"]


def test_a_prefix_that_cannot_be_read_back_is_not_trusted(raw):
    sink = Minimal()
    sink.offset = 5
    peer = raw(inbox=lambda offer: sink)
    assert peer.offer()[1:] == [cancel(peer.id, "bad_partial")]


def test_long_local_work_repeats_the_ack_and_is_no_stall(raw):
    peer = raw()
    peer.offer(0)
    peer.disk = False
    peer.complete(b"")
    assert peer.wait(300) == [message("ack", peer.id, offset=0, credit=400)] * 100
    peer.release()
    assert peer.endings == ["done"]


def test_empty_chunks_from_a_busy_sender_are_no_stall(raw):
    peer = raw()
    peer.offer()
    for _ in range(5):
        assert peer.wait(59) + peer.send((peer.id, 0, b"")) == []
    assert peer.wait(60) == [cancel(peer.id, "timeout")]


def test_each_chunk_is_timed_from_the_credit_for_its_last_byte(raw, monkeypatch):
    samples = []
    monkeypatch.setattr(FixedWindow, "on_round_trip", lambda _, took, now: samples.append(took))
    peer = raw(window=400)
    peer.offer()
    for start, end in (0, 200), (200, 400), (400, 500), (500, 801):
        peer.wait(1)
        peer.send((peer.id, start, DATA[start:end]))
    assert samples == [1, 2, 2, 1]


def test_tiny_grants_are_not_all_remembered(raw, monkeypatch):
    samples = []
    monkeypatch.setattr(FixedWindow, "on_round_trip", lambda _, took, now: samples.append(took))
    peer = raw(window=2000)
    peer.offer(10_000)
    for offset in range(1100):
        peer.send((peer.id, offset, b"x"))
    peer.wait(1)
    peer.send((peer.id, 1100, b"x"))
    peer.wait(1)
    peer.send((peer.id, 1101, bytes(2000)))
    assert samples[-1] == 2  # It is timed from older credit, and so never seems too quick.
