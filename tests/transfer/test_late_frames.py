"""Data that was on its way when its transfer ended."""

from tests.transfer.support import DATA, cancel


def test_data_that_crosses_a_cancel_is_dropped_and_costs_later_files_no_credit(raw):
    peer = raw(window=400, limits={"max_window_size": 400})
    for _ in range(10):
        assert peer.offer()[0]["credit"] == 400
        transfer = peer.events[-1].transfer
        peer.send((peer.id, 0, DATA[:100]))
        peer.session.cancel_transfer(transfer, 0)
        assert peer.take() == [cancel(peer.id, "cancelled")]
        assert peer.send((peer.id, 100, DATA[100:400])) == []
    assert peer.offer()[0]["credit"] == 400
    peer.feed()
    peer.complete()
    assert [file.data for file in peer.inbox.files] == [DATA]
