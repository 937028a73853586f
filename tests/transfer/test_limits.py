"""Each file limit, just within and just past. The store's own are tested with the store."""

import pytest

from jac_proto import Limits, MemorySource
from jac_proto.testing import Pair
from tests.transfer.support import DATA, File, Spy, cancel, message, reject, sha


def test_max_transfers(raw):
    peer = raw(limits={"max_transfers": 1})
    assert peer.offer()[0]["type"] == "file.accept"
    assert peer.offer() == [reject(peer.id, "too_many")]


def test_max_file_size(raw):
    peer = raw(limits={"max_file_size": 1000})
    assert peer.offer(1000)[0]["type"] == "file.accept"
    assert peer.offer(1001) == [reject(peer.id, "too_large")]
    assert "max_file_size" in str(peer.events[-1].error)


def test_max_chunk_size(raw):
    peer = raw(limits={"max_chunk_size": 100})
    assert peer.offer()[0]["max_chunk"] == 100
    assert peer.send((peer.id, 0, bytes(100)))[0]["type"] == "file.ack"
    assert peer.send((peer.id, 100, bytes(101))) == [cancel(peer.id, "flow_violation")]


def test_a_chunk_in_base64_still_fits_max_message_size():
    options = {"limits": Limits(max_message_size=1000), "text_data": True}
    pair = Pair(client=options, server=options)
    assert pair.upload(MemorySource("a", DATA * 10)).file.sha256 == sha(DATA * 10)


@pytest.mark.parametrize(("policy", "credit"), [(299, 299), (300, 300), (301, 300)])
def test_max_window_size_binds_any_policy(raw, policy, credit):
    assert raw(window=policy, limits={"max_window_size": 300}).offer()[0]["credit"] == credit


def test_max_window_size_holds_for_files_that_come_one_after_another(raw):
    peer = raw(window=2**30, inbox=Spy())
    credits = [peer.offer(2**30)[0]["credit"] for _ in range(4)]
    assert credits == [16 * 2**20] + [16 * 2**10] * 3


def test_max_session_files():
    pair = Pair(server={"limits": Limits(max_session_files=2)})
    first, *kept = [pair.upload(MemorySource(name, b"")) for name in "abc"]
    assert pair.ask("these", kept).error is None
    assert pair.ask("that", [first]).error.code == 4903


def test_offer_timeout(raw):
    peer = raw(limits={"offer_timeout": 8})
    peer.start()
    assert peer.wait(7.75) == []
    assert peer.wait(0.25) == [cancel(peer.id, "timeout")]
    assert "offer_timeout" in str(peer.transfer.error)


@pytest.mark.parametrize("reason", ["too_many", "busy"])
def test_max_offer_retries(raw, reason):
    peer = raw(limits={"max_offer_retries": 3})
    peer.start(source := File(token="kept"))
    for pause in (0.1, 0.2, 0.4):
        assert peer.send(reject(peer.id, reason)) + peer.wait(pause - 0.01) == []
        (offer,) = peer.wait(0.02)
        peer.id = offer["transfer_id"]
    assert peer.send(reject(peer.id, reason)) + peer.wait(100) == []
    assert (peer.endings, source.token, source.opened) == ([reason], "kept", 0)


@pytest.mark.parametrize("sending", [True, False])
def test_stall_timeout(raw, sending):
    peer = raw(limits={"stall_timeout": 8})
    if sending:
        peer.start()
        peer.accept(0)
    else:
        peer.offer()
    assert peer.wait(7.75) == []
    peer.send(message("ack", peer.id, offset=0, credit=0) if sending else (peer.id, 0, b""))
    assert peer.wait(7.75) == []
    assert peer.wait(0.25) == [cancel(peer.id, "timeout")]
    assert "stall_timeout" in str(peer.events[-1].error)


def test_checkpoint_interval_counts_from_the_first_unsaved_write(raw):
    peer = raw(inbox=(sink := Spy()), limits={"checkpoint_interval": 4})
    peer.offer()
    peer.feed(DATA[:100])
    peer.wait(3.75)
    peer.feed(DATA[:200], 100)
    assert sink.calls[-1] == ("write", 100)
    peer.wait(0.25)
    assert sink.calls[-1] == ("checkpoint", 200, sha(DATA[:200]))
    peer.wait(50)
    peer.hang_up()
    assert [call[0] for call in sink.calls[3:]] == ["checkpoint", "close"]
