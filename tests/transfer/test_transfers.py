"""Several transfers in one session: ids, the limit of four, turn-taking and closing."""

import json
from hashlib import sha256

import pytest

from jac_proto import Closed, FileFailed, FixedWindow, Limits, LocalProtocolError, TransferError
from jac_proto.transfer.manager import Transfers
from jac_proto.wire.messages import FileAccept, FileAck, FileOffer, FileReject
from tests.transfer.support import DATA, File, Raw, Spy, cancel, message, reject, resume


def kinds(sent):
    return [each["type"] if isinstance(each, dict) else each[0] for each in sent]


def start_many(peer, count, data=DATA):
    transfers = [peer.session.send_file(File(data), peer.now) for _ in range(count)]
    return transfers, [offer["transfer_id"] for offer in peer.take()]


@pytest.mark.parametrize("step", [-2, 0, 1], ids=["lower", "repeated", "our parity"])
def test_an_id_that_does_not_rise_or_is_ours_is_malformed(raw, step):
    peer = raw()
    peer.offer()
    peer.offer()
    (error,) = peer.send(message("offer", peer.id + step, name="a", size=1))
    assert (error["code"], "transfer_id" in error["message"]) == (4900, True)


def test_messages_for_an_unknown_transfer_are_dropped(raw):
    assert raw().send((7, 0, b"x"), message("ack", 8, offset=0, credit=1), cancel(9, "x")) == []


def test_the_fifth_offer_gets_too_many_until_one_ends(raw):
    peer = raw()
    assert kinds(peer.offer() + peer.offer() + peer.offer() + peer.offer(0)) == ["file.accept"] * 4
    fourth = peer.id
    assert peer.offer() == [reject(peer.id, "too_many")]
    peer.send(cancel(fourth, "cancelled"))
    assert kinds(peer.offer()) == ["file.accept"]


def test_both_directions_count_towards_the_limit(raw):
    peer = raw()
    peer.offer()
    peer.offer()
    _, ids = start_many(peer, 4)
    assert len(ids) == 2
    peer.send(*[message("accept", id, credit=0) for id in ids])
    assert peer.offer() == [reject(peer.id, "too_many")]


def test_further_files_wait_unopened_and_go_in_order(raw):
    peer = raw()
    sources = [File(bytes(size)) for size in range(10)]
    for source in sources:
        peer.session.send_file(source, 0)
    offers = peer.take()
    assert [source.opened for source in sources] == [1] * 4 + [0] * 6
    for offer in offers:
        offers += peer.send(reject(offer["transfer_id"], "refused"))
    assert [offer["size"] for offer in offers] == list(range(10))


def test_a_queued_file_ends_as_soon_as_it_is_cancelled(raw):
    peer = raw()
    transfers, _ = start_many(peer, 6)
    peer.session.cancel_transfer(transfers[5], 0)
    assert (peer.take(), peer.endings) == ([], ["cancelled"])
    peer.hang_up()
    assert peer.endings == ["cancelled"] + ["interrupted"] * 5
    assert isinstance(peer.events[-1], Closed)


@pytest.mark.parametrize(("role", "answer"), [("server", "file.accept"), ("client", "file.reject")])
def test_when_offers_cross_the_clients_wins(role, answer):
    peer = Raw(role)
    start_many(peer, 4)
    assert kinds(peer.offer()) == [answer]


def test_waiting_behind_a_moving_transfer_uses_up_no_retries(raw):
    peer = raw(limits={"max_offer_retries": 1})
    _, (moving, id) = start_many(peer, 2)
    peer.send(message("accept", moving, credit=0))
    for _ in range(20):
        (offer,) = peer.send(reject(id, "too_many")) + peer.wait(1)
        id = offer["transfer_id"]
    assert peer.endings == []


def test_files_take_turns_one_chunk_each_even_on_a_small_budget(raw):
    peer = raw()
    _, ids = start_many(peer, 3)
    take, peer.take = peer.take, list
    peer.send(*[message("accept", id, credit=900, max_chunk=100) for id in ids])
    assert kinds([chunk for _ in range(6) for chunk in take(budget=1)]) == ids * 2
    assert kinds(take()) == ids * 7


def test_chat_and_acks_go_before_file_data():
    peer = Raw("client")
    peer.offer()
    incoming = peer.id
    peer.start()
    take, peer.take = peer.take, list
    peer.accept()
    peer.send((incoming, 0, b"x"))
    peer.session.run_jobs(0)
    peer.session.send_message("hello", 0)
    assert kinds(take()) == ["user.message", "file.ack", peer.id]


def test_a_graceful_end_waits_for_transfers_and_refuses_new_ones(raw):
    peer = raw()
    peer.offer()
    running = peer.id
    peer.session.end(0)
    assert peer.offer() == [reject(peer.id, "refused")]
    peer.id = running
    peer.feed()
    assert kinds(peer.complete()) == ["file.complete", "session.end"]


def test_while_we_do_not_read_the_peer_hears_acks_and_nothing_stalls():
    peer = Raw("client")
    peer.offer()
    peer.session.hold(True, 0)
    assert kinds(peer.wait(300)) == ["file.ack"] * 100
    peer.session.hold(False, peer.now)
    assert peer.wait(59) == []
    assert peer.wait(1) == [cancel(peer.id, "timeout")]


def test_a_flood_of_offers_past_the_limit_opens_nothing_and_ends_the_session(raw):
    peer = raw(inbox=(sink := Spy()), limits={"max_control_rate": 50})
    sent = [each for _ in range(100) for each in peer.offer()]
    assert sink.calls.count(("open",)) == 4
    assert (len(sent), sent[-1]["code"]) == (4 + 51 + 1, 4904)
    assert peer.endings == ["interrupted"] * 4


def test_a_flood_of_offers_and_cancels_cannot_pile_work_on_a_slow_disk(raw):
    peer = raw()
    peer.disk = False
    for _ in range(200):
        peer.offer()
        peer.send(cancel(peer.id, "cancelled"))
    assert len(peer.jobs) == 16
    peer.release()
    assert kinds(peer.offer()) == ["file.accept"]


def test_an_offer_that_is_cancelled_at_once_opens_no_sink(raw):
    peer = raw(inbox=(sink := Spy()))
    id = next(peer.ids)
    assert peer.send(message("offer", id, name="a", size=1), cancel(id, "cancelled")) == []
    assert (sink.calls, peer.endings) == ([], ["cancelled"])


def test_a_job_is_taken_back_once_after_it_has_run_by_its_own_session(raw):
    peer, other = raw(), raw()
    transfer = peer.session.send_file(File(), 0)
    job = peer.session.next_job(0)
    with pytest.raises(LocalProtocolError):
        peer.session.finish_job(job, 0)
    job.run()
    with pytest.raises(LocalProtocolError):
        other.session.finish_job(job, 0)
    with pytest.raises(LocalProtocolError):
        other.session.cancel_transfer(transfer, 0)
    peer.session.finish_job(job, 0)
    with pytest.raises(LocalProtocolError):
        peer.session.finish_job(job, 0)
    assert kinds(peer.take()) == ["file.offer"]


def bare(is_client=False):
    """A `Transfers` with no session, and the list that takes its messages and events."""
    output = []
    options = {"limits": Limits(), "inbox": None, "window": FixedWindow(), "new_hash": sha256}
    return Transfers(is_client=is_client, send=output.append, emit=output.append, **options), output


def work(files, now=0):
    while job := files.next_job(now):
        job.run()
        files.finish_job(job, now)


def test_an_offer_stands_only_once_it_is_accepted():
    files, _ = bare()
    transfer = files.add(File(), 0)
    work(files)
    assert not files.offer_stands(transfer)
    files.receive(FileReject(2, "too_many"), 0)
    work(files)
    assert not files.offer_stands(transfer)
    files.handle_timer(1)
    work(files, 1)
    files.receive(FileAccept(4, 0), 1)
    assert files.offer_stands(transfer)


def test_a_resumed_offer_stands_only_once_it_has_credit():
    files, _ = bare()
    transfer = files.add(File(token="t"), 0)
    work(files)
    files.receive(FileAccept(2, 0, 100), 0)
    work(files)
    assert not files.offer_stands(transfer)
    files.receive(FileAck(2, 100, 100), 0)
    work(files)
    assert files.offer_stands(transfer)


@pytest.mark.parametrize("early", [True, False], ids=["before the rejection", "after it"])
def test_no_retry_makes_a_rejection_final(early):
    files, output = bare()
    transfer = files.add(File(), 0)
    work(files)
    if early:
        files.no_retry(transfer)
    files.receive(FileReject(2, "too_many"), 0)
    work(files)
    files.no_retry(transfer)
    work(files)
    assert [type(each) for each in output] == [FileOffer, FileFailed]
    assert transfer.error.reason == ("too_many" if early else "interrupted")
    assert files.offer_stands(transfer)


def test_a_missed_file_has_failed_already():
    files, output = bare(is_client=True)
    transfer = files.missed("../a.bin", error := TransferError("io_error"), 0)
    assert output == [FileFailed(transfer, error)]
    assert (transfer.name, transfer.ended, transfer.declined) == ("a.bin", True, False)
    assert files.owns(transfer)


@pytest.mark.parametrize(
    ("inbox", "declined"),
    [
        (None, True),
        (Spy(open=TransferError("refused")), True),
        (Spy(open=TransferError("no_space")), False),
        (Spy(open=OSError()), False),
    ],
)
def test_only_a_refusal_counts_as_declined(raw, inbox, declined):
    peer = raw(inbox=inbox)
    peer.offer()
    assert peer.events[-1].transfer.declined is declined


@pytest.mark.parametrize("ours", [True, False])
def test_only_our_own_cancel_counts_as_declined(raw, ours):
    peer = raw()
    peer.offer()
    transfer = peer.events[-1].transfer
    if not ours:
        peer.session.receive_message(json.dumps(cancel(peer.id, "cancelled")), 0)
    peer.session.cancel_transfer(transfer, 0)
    peer.take()
    assert (transfer.error.reason, transfer.declined) == ("cancelled", ours)


def test_credit_is_what_may_still_be_on_the_way(raw):
    peer = raw()
    peer.start()
    assert peer.transfer.credit == 0
    peer.accept(300)
    peer.send(message("ack", peer.id, offset=100, credit=250))
    assert peer.transfer.credit == 250
    peer.hang_up()
    assert peer.transfer.credit == 0


def test_a_file_sent_again_waits_for_the_verdict_on_its_stopped_attempt(raw):
    peer = raw()
    peer.start(source := File())
    peer.accept(meta=resume("token"))
    assert kinds(peer.take()) == ["file.complete"]
    peer.session.cancel_transfer(peer.transfer, 0, keep=True)  # Too late: all of it has gone.
    peer.session.send_file(source, 0)
    assert peer.take() == []
    (offer,) = peer.complete()
    assert offer["meta"] == resume("token")


def test_a_resume_waits_until_the_interrupted_attempt_has_saved_its_checkpoint(raw):
    peer = raw()
    token = peer.offer()[0]["meta"]["resume"]["token"]
    peer.feed(DATA[:300])
    peer.disk = False
    peer.send(cancel(peer.id, "interrupted"))
    peer.offer(meta=resume(token))
    peer.jobs.reverse()
    assert peer.release()[0]["offset"] == 300


def test_a_partial_whose_token_may_never_have_arrived_is_not_kept(raw):
    peer = raw(inbox=(sink := Spy()))
    peer.offer()
    peer.send(cancel(peer.id, "interrupted"))
    assert sink.calls[-1] == ("close", False)


def test_cancelling_a_transfer_that_has_ended_changes_nothing(raw):
    peer = raw()
    peer.start()
    peer.send(reject(peer.id, "refused"))
    peer.session.cancel_transfer(peer.transfer, 0)
    assert (peer.take(), peer.endings) == ([], ["refused"])
