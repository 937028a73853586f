import base64
import json

import pytest

from jac_proto import FileProgress, FileStarted, MemorySource, StoredFile
from tests.transfer.support import (
    DATA,
    DISCARDING,
    KEEPING,
    File,
    cancel,
    message,
    reject,
    resume,
    sha,
)

MIB = 2**20


def test_a_file_is_offered_sent_within_credit_and_confirmed(raw):
    peer = raw()
    offer = peer.start(source := MemorySource("a.bin", DATA, "x/y"))
    id = 1 if peer.session.role == "client" else 2
    assert offer == message("offer", id, name="a.bin", size=1000, mime="x/y")
    assert peer.accept(600, meta=resume("token")) == [(id, 0, DATA[:600])]
    assert peer.send(message("ack", id, offset=600, credit=600)) == [(id, 600, DATA[600:])]
    assert peer.take() == [message("complete", id, sha256=sha(DATA))]
    assert not peer.transfer.ended
    peer.send(message("ack", id, offset=1000, credit=600))
    peer.send(message("complete", id, sha256=sha(DATA).upper(), name="a (1).bin"))
    assert peer.transfer.file == StoredFile("a (1).bin", 1000, sha(DATA), "x/y")
    assert [e.offset for e in peer.events if type(e) in (FileStarted, FileProgress)] == [
        0,
        600,
        1000,
    ]
    assert source.token == "token"  # So that sending it again only confirms it.
    assert repr(peer.transfer) == "<Transfer 'a.bin' 1000/1000 confirmed>"


def test_data_goes_as_base64_text_when_asked_for(raw):
    peer = raw(text_data=True)
    peer.start()
    text = base64.b64encode(DATA).decode()
    assert peer.accept() == [message("data", peer.id, offset=0, data=text)]


def test_a_chunk_is_at_most_max_chunk_and_a_remainder_of_credit_is_used(raw):
    peer = raw()
    peer.start()
    assert [len(chunk[2]) for chunk in peer.accept(701, max_chunk=300)] == [300, 300, 101]


@pytest.mark.parametrize(("credit", "size"), [(14_000, 1400), (240_000, 10_000), (2**40, MIB)])
def test_chunks_shrink_with_the_window(raw, credit, size):
    peer = raw()
    peer.start(File(bytes(2 * MIB)))
    assert {len(chunk[2]) for chunk in peer.accept(credit, max_chunk=2**30)} == {size}


def test_endless_credit_does_not_pull_the_file_into_memory(raw):
    peer, reads = raw(), []
    peer.start(source := File(bytes(8 * MIB)))
    source.fault = reads.append
    peer.session.receive_message(
        f'{{"type":"file.accept","transfer_id":{peer.id},"credit":{2**60}}}', 0
    )
    peer.session.run_jobs(0)
    assert reads == ["read"]


def test_repeated_and_older_acks_are_harmless(raw):
    peer = raw()
    peer.start()
    peer.accept(100)
    newer, older = (message("ack", peer.id, offset=at, credit=100) for at in (100, 50))
    assert peer.send(newer, older) == [(peer.id, 100, DATA[100:200])]
    assert peer.send(newer, older) == []
    assert peer.transfer.offset == 100


def test_an_empty_file_goes_straight_to_complete(raw):
    peer = raw()
    peer.start(File(b""))
    assert peer.accept(0) == [message("complete", peer.id, sha256=sha(b""))]
    peer.complete(b"")
    assert peer.transfer.file.name == "a.bin"


@pytest.mark.parametrize("stated", [{}, {"sha256": sha(DATA[:600]).upper()}])
def test_a_resume_presents_the_token_and_sends_only_the_rest(raw, stated):
    peer = raw()
    assert peer.start(File(token="old"))["meta"] == resume("old")
    assert peer.accept(offset=600, meta=resume("old", **stated)) == [(peer.id, 600, DATA[600:])]
    assert peer.take() == [message("complete", peer.id, sha256=sha(DATA))]
    assert peer.transfer.resumed_at == 600


def test_a_resume_at_full_length_goes_straight_to_complete(raw):
    peer = raw()
    peer.start(File(token="old"))
    sent = peer.accept(0, offset=1000, meta=resume("old", sha256=sha(DATA)))
    assert sent == [message("complete", peer.id, sha256=sha(DATA))]


def test_another_prefix_cancels_and_offers_afresh_but_only_once(raw):
    peer = raw()
    peer.start(source := File(token="old"))
    other = {"offset": 600, "meta": resume("old", sha256=sha(bytes(600)))}
    assert peer.accept(**other) == [
        cancel(peer.id, "source_changed"),
        message("offer", peer.id + 2, name="a.bin", size=1000),
    ]
    peer.id += 2
    assert peer.accept(**other) == [cancel(peer.id, "source_changed")]
    assert (peer.endings, source.opened) == (["source_changed"], 0)


@pytest.mark.parametrize("reason", KEEPING + DISCARDING)
@pytest.mark.parametrize("offset", [0, 600])
def test_the_reason_for_a_cancel_decides_on_the_token_and_a_retry(raw, reason, offset):
    peer = raw()
    peer.start(source := File())
    peer.accept(0, offset=offset, meta=resume("token"))
    sent = peer.send(cancel(peer.id, reason))
    assert source.token == ("token" if reason in KEEPING else None)
    if offset and reason in ("checksum_mismatch", "source_changed", "bad_partial"):
        assert sent == [message("offer", peer.id + 2, name="a.bin", size=1000)]
    else:
        assert (sent, peer.endings, source.opened) == ([], [reason], 0)


@pytest.mark.parametrize("offset", [0, 600])
def test_a_source_that_shrinks_while_it_is_sent_cancels(raw, offset):
    peer = raw()
    peer.start(source := File())
    source.data = DATA[:500]
    assert peer.accept(offset=offset)[0] == cancel(peer.id, "source_changed")


def test_a_source_that_was_edited_is_never_completed(raw):
    peer = raw()
    peer.start(source := File())
    source.edited = True
    assert peer.accept() + peer.take() == [cancel(peer.id, "source_changed")]


def test_a_source_that_cannot_be_opened_is_never_offered(raw):
    peer = raw()
    transfer = peer.session.send_file(File(open=FileNotFoundError(2, "No such file", "a.bin")), 0)
    assert peer.take() == []
    assert str(transfer.error) == "a.bin: No such file (io_error)"


def test_a_read_error_keeps_the_token_and_outranks_a_failure_to_close(raw):
    peer = raw()
    peer.start(source := File(read=OSError("bad sector"), close=OSError("worse")))
    assert peer.accept(meta=resume("token")) == [cancel(peer.id, "io_error")]
    assert (source.token, peer.transfer.error.detail) == ("token", "bad sector")


def test_a_token_is_kept_even_if_the_link_drops_right_after_the_accept(raw):
    peer = raw()
    peer.start(source := File())
    end = {"type": "session.end"}
    peer.send(message("accept", peer.id, credit=1, meta=resume("token")), end)
    assert (source.token, peer.endings) == ("token", ["interrupted"])


VIOLATIONS = {
    "an ack before the accept": (False, lambda id: message("ack", id, offset=0, credit=9)),
    "an accept past the end": (False, lambda id: message("accept", id, offset=1001, credit=9)),
    "an ack of unsent bytes": (True, lambda id: message("ack", id, offset=101, credit=9)),
    "a second accept": (True, lambda id: message("accept", id, credit=9)),
    "a late reject": (True, lambda id: reject(id, "busy")),
    "an early confirmation": (True, lambda id: message("complete", id, sha256=sha(DATA))),
    "data from the receiver": (True, lambda id: (id, 0, b"x")),
    "text data from the receiver": (True, lambda id: message("data", id, offset=0, data="")),
}


@pytest.mark.parametrize(("accepted", "wrong"), VIOLATIONS.values(), ids=VIOLATIONS)
def test_a_violation_ends_the_transfer_and_not_the_session(raw, accepted, wrong):
    peer = raw()
    peer.start()
    if accepted:
        peer.accept(100)
    assert peer.send(wrong(peer.id)) == [cancel(peer.id, "flow_violation")]
    assert (peer.endings, peer.session.closed) == (["flow_violation"], None)


@pytest.mark.parametrize("reason", ["too_large", "no_space", "refused", "x" * 5000])
def test_a_rejection_ends_the_transfer_with_its_reason(raw, reason):
    peer = raw()
    peer.start()
    assert peer.send(reject(peer.id, reason)) + peer.wait(100) == []
    assert peer.endings == [reason[:100]]


def test_a_rejection_is_not_hidden_by_the_end_of_the_session(raw):
    peer = raw()
    peer.start()
    peer.send(reject(peer.id, "too_large"), {"type": "session.end"})
    assert peer.endings == ["too_large"]


@pytest.mark.parametrize("wait", [False, True])
def test_a_cancel_stops_the_retries(raw, wait):
    peer = raw()
    peer.start()
    peer.disk = wait
    peer.send(reject(peer.id, "busy"))
    peer.session.cancel_transfer(peer.transfer, 0)
    assert (peer.release(), peer.endings) == ([], ["cancelled"])


@pytest.mark.parametrize(("keep", "reason"), [(False, "cancelled"), (True, "interrupted")])
def test_only_an_explicit_cancel_forgets_the_token(raw, keep, reason):
    peer = raw()
    peer.start(source := File())
    peer.accept(100, meta=resume("token"))
    peer.session.cancel_transfer(peer.transfer, 0, keep=keep)
    assert (peer.take(), source.token) == ([cancel(peer.id, reason)], "token" if keep else None)


@pytest.fixture
def completed(raw):
    peer = raw()
    peer.source = File()
    peer.start(peer.source)
    peer.accept(meta=resume("token"))
    assert peer.take()[0]["type"] == "file.complete"
    return peer


def test_after_its_complete_a_sender_cannot_cancel(completed):
    completed.session.cancel_transfer(completed.transfer, 0)
    assert completed.take() + completed.complete() == []
    assert completed.endings == ["done"]


def test_a_confirmation_of_another_digest_is_no_success(completed):
    assert completed.complete(b"other") == []
    assert completed.endings == ["checksum_mismatch"]


@pytest.mark.parametrize("reason", ["timeout", "interrupted"])
def test_with_no_verdict_the_token_is_kept(completed, reason):
    assert (completed.wait(60) if reason == "timeout" else completed.hang_up()) == []
    assert (completed.endings, completed.source.token) == ([reason], "token")


def test_long_local_work_sends_empty_chunks_and_is_no_stall(raw):
    peer = raw()
    peer.start()
    peer.disk = False
    peer.accept(offset=600)
    assert peer.wait(300) == [(peer.id, 600, b"")] * 100
    assert peer.release() == [(peer.id, 600, DATA[600:])]


def test_the_documented_loop_fills_the_window_in_one_round_trip(raw):
    peer = raw()
    peer.start(File(bytes(20 * 2**20)))
    session, sent = peer.session, 0
    session.receive_message(json.dumps(message("accept", peer.id, credit=16 * 2**20)), 0)
    while True:
        session.handle_timer(0)
        session.run_jobs(0)
        while messages := session.messages_to_send():
            sent += sum(len(each) - 16 for each in messages)
        if session.next_deadline() > 0:  # Here a loop would sleep.
            break
    assert sent == 16 * 2**20


def test_files_that_share_a_window_have_chunks_as_large_as_one_file_would(raw):
    peer, numbers = raw(), []
    for _ in range(2):
        peer.start(File(bytes(MIB)))
        numbers.append(peer.id)
    accepts = [message("accept", n, offset=0, credit=120_000, max_chunk=MIB) for n in numbers]
    assert {len(chunk[2]) for chunk in peer.send(*accepts)} == {10_000}


def test_a_scrap_goes_with_the_chunk_before_it(raw):
    peer = raw()
    peer.start(File(bytes(24_000)))
    assert [len(chunk[2]) for chunk in peer.accept(240_000, max_chunk=MIB)] == [10_000, 14_000]
