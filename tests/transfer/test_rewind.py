"""Files in a session that outlives its connection."""

import random

import pytest

from jac_proto import (
    ConnectionLost,
    FileDone,
    FileFailed,
    FileStarted,
    FixedWindow,
    Limits,
    MemoryInbox,
    MemorySource,
    Reconnected,
)
from jac_proto.testing import Link
from tests.session.peers import redial, resumable_server, seen, summary
from tests.traces import Recorded, assert_replays
from tests.transfer.support import sha

DATA = random.Random(1).randbytes(200_000)
each_way = pytest.mark.parametrize("up", [True, False], ids=["up", "down"])


def started(up=True, offset=50_000, **options):
    """A pair in which a file has got past `offset`."""
    client, server = {"window": FixedWindow(20_000)}, {"window": FixedWindow(20_000)}
    server |= options.pop("server", {})
    pair = Recorded(link=Link(rate=200_000, delay=0.02), client=client, server=server, **options)
    pair.source = MemorySource("bones", DATA)
    pair.file = (pair.client if up else pair.server).send_file(pair.source, pair.now)
    pair.run_until(lambda: pair.file.offset >= offset)
    return pair


def arrived(pair):
    pair.run_until(lambda: pair.file.ended)
    assert_replays(pair)
    return [file.data for file in pair.uploads + pair.downloads]


@each_way
@pytest.mark.parametrize("silent", [False, True])
def test_the_same_transfer_goes_on_from_the_first_byte_that_is_missing(up, silent):
    pair = started(up, job_time=0.01)
    for offset in 100_000, 150_000:
        pair.cut(silent=silent)
        pair.run_until(lambda offset=offset: pair.file.offset > offset)
    assert arrived(pair) == [DATA] and pair.file.file.sha256 == sha(DATA)
    events = seen(pair, FileStarted | FileDone | FileFailed)
    assert [type(event) for event in events] == [FileStarted, FileDone]


@each_way
def test_the_last_bytes_and_the_digest_may_be_lost_together(up):
    pair = started(up)
    pair.run_until(lambda: pair.file.state.value == "completed")
    pair.cut()
    assert arrived(pair) == [DATA]


@each_way
def test_the_time_with_no_connection_is_no_stall(up):
    pair = started(up, both={"limits": Limits(stall_timeout=2)})
    pair.cut(down=20)
    assert arrived(pair) == [DATA]


def test_a_source_that_changes_under_a_rewind_is_never_published():
    pair = started()
    pair.source.read = lambda offset, size: bytes(size) if offset < sent else DATA[offset:][:size]
    sent = pair.file.granted
    pair.cut()
    assert (arrived(pair), pair.file.error.reason) == ([], "checksum_mismatch")


def test_a_server_that_waits_long_lets_go_of_an_upload_which_then_resumes_by_its_token():
    pair = started()
    pair.cut(down=10)
    pair.run(3.1)
    assert pair.server.session.detached and pair.server.session.transfers == []
    assert arrived(pair) == [DATA] and pair.file.resumed_at >= 50_000
    assert seen(pair, FileFailed) == [] and seen(pair, Reconnected) == [Reconnected(resumed=True)]


def test_it_does_not_let_go_of_an_upload_that_has_all_arrived():
    pair = started(offset=0, job_time=4)
    pair.run_until(
        lambda: [t for t in pair.server.session.transfers if t.state.value == "completed"]
    )
    pair.cut(down=20)
    assert (arrived(pair), pair.file.resumed_at) == ([DATA], 0)


def test_an_upload_resumes_by_its_token_in_a_restored_session():
    pair = started()
    queued = [pair.client.send_file(MemorySource(f"{n}", b"a"), pair.now) for n in range(5)]
    pair.restart_server(down=1)
    assert sorted(arrived(pair)) == sorted([DATA, *[b"a"] * 5]) and pair.file.resumed_at >= 50_000
    assert all(each.file for each in queued) and seen(pair, FileFailed) == []


def test_a_cancelled_upload_is_not_offered_to_the_restored_session():
    pair = started()
    pair.restart_server(down=1)
    pair.client.cancel_transfer(pair.file, pair.now)
    assert pair.ask("hi").text == "hi"
    assert (arrived(pair), pair.file.error.reason) == ([], "cancelled")


def test_a_download_fails_as_interrupted_when_the_server_has_lost_it():
    pair = started(up=False)
    pair.restart_server()
    assert pair.ask("hi").text == "hi"
    assert [event.error.reason for event in seen(pair, FileFailed)] == ["interrupted"]
    again = pair.file = pair.server.send_file(pair.source, pair.now)
    assert arrived(pair) == [DATA] and again.resumed_at >= 50_000


@pytest.mark.parametrize("digest", [sha(b""), "0" * 64], ids=["good", "bad"])
def test_a_download_that_is_being_published_ends_without_a_word_to_the_new_server(digest):
    raw = resumable_server(inbox=MemoryInbox())
    raw.send("file.offer", transfer_id=2, name="a", size=0)
    raw.put(f'{{"type":"file.complete","transfer_id":2,"sha256":"{digest}"}}')
    job = raw.ours.next_job(0)
    redial(raw), raw.send("error", code=4907, scope="session"), redial(raw)
    raw.send("session.ready")
    job.run()
    raw.ours.finish_job(job, raw.now)
    assert raw.read() == []
    assert type(raw.events()[-1]) is (FileDone if digest == sha(b"") else FileFailed)


def sending():
    """Our client has sent a whole file and its digest, and has asked to resume."""
    raw = resumable_server()
    raw.file = raw.ours.send_file(MemorySource("a", b"0123456789"), 0)
    raw.read(), raw.send("file.accept", transfer_id=1, credit=10)
    raw.send("file.ack", transfer_id=1, offset=2, credit=8)
    redial(raw)
    return raw


def test_a_block_that_was_being_read_during_the_rewind_is_not_sent_out_of_order():
    raw = resumable_server()
    raw.ours.send_file(MemorySource("a", b"0123456789"), 0)
    raw.read(), raw.send("file.accept", transfer_id=1, credit=4)
    raw.put('{"type":"file.ack","transfer_id":1,"offset":2,"credit":8}')
    job = raw.ours.next_job(0)
    redial(raw), raw.send("session.resumed", received=1, files=[{"transfer_id": 1, "offset": 3}])
    job.run()
    raw.ours.finish_job(job, raw.now)
    (frame,), (complete,) = raw.read(), raw.read()
    assert (frame[16:], complete["sha256"]) == (b"3456789", sha(b"0123456789"))


def test_a_position_for_an_offer_whose_answer_was_lost_changes_nothing():
    raw = resumable_server()
    raw.ours.send_file(MemorySource("a", b"0123456789"), 0)
    raw.read(), redial(raw)
    raw.send("session.resumed", received=1, files=[{"transfer_id": 1, "offset": 4}])
    assert raw.send("file.accept", transfer_id=1, offset=4, credit=6)[0][16:] == b"456789"


@pytest.mark.parametrize(("offset", "again"), [(2, [b"23456789"]), (9, [b"9"]), (10, [])])
def test_only_the_bytes_after_the_peers_position_are_sent_again(offset, again):
    files = [{"transfer_id": 1, "offset": offset}]
    frames = sending().send("session.resumed", received=2, files=files)
    assert [frame[16:] for frame in frames] == again


@pytest.mark.parametrize("offset", [1, 11])
def test_an_impossible_position_fails_only_that_file(offset):
    raw = sending()
    files = [{"transfer_id": 1, "offset": offset}, {"transfer_id": 99, "offset": 0}]
    raw.send("session.resumed", received=2, files=files)
    assert (raw.file.error.reason, raw.ours.closed) == ("flow_violation", None)


def test_a_confirmation_of_bytes_that_are_still_to_be_sent_again_fails_the_file():
    raw = sending()
    raw.put('{"type":"session.resumed","received":2,"files":[{"transfer_id":1,"offset":5}]}')
    answers = raw.send("file.complete", transfer_id=1, sha256=sha(b"0123456789"))
    assert (summary(answers), raw.file.error.reason) == (["file.cancel"], "flow_violation")


def test_a_peer_cannot_have_a_file_offered_for_ever_by_saying_that_it_was_detached():
    raw = sending()
    raw.send("session.resumed", received=2)
    assert summary(raw.send("file.cancel", transfer_id=1, reason="detached")) == ["file.offer"]
    assert raw.send("file.cancel", transfer_id=3, reason="detached") == []
    assert raw.file.error.reason == "detached"


def test_an_upload_goes_on_through_any_number_of_drops_while_it_moves():
    pair = started(offset=0, both={"limits": Limits(max_reconnects=2)})
    for offset in range(10_000, 190_000, 30_000):
        pair.run_until(lambda offset=offset: pair.file.offset > offset)
        pair.cut()
    assert arrived(pair) == [DATA]


def test_an_upload_that_cannot_reconnect_is_interrupted():
    pair = started()
    pair.cut(down=100)
    assert (arrived(pair), pair.file.error.reason) == ([], "interrupted")
    assert isinstance(pair.client.closed.cause, ConnectionLost)
