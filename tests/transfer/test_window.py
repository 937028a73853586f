"""The adaptive window on simulated links. Every time here is virtual."""

import pytest

from jac_proto import AdaptiveWindow
from jac_proto.testing import Link, Pair, Zeros, discard

MB = 1e6


def busy(rate, round_trip, files=1, **options):
    window = AdaptiveWindow()
    link = Link(rate=rate, delay=round_trip / 2)
    pair = Pair(link=link, server={"inbox": discard, "window": window}, **options)
    return pair, [pair.client.send_file(Zeros(10**11), pair.now) for _ in range(files)], window


def measure(pair, transfers, seconds):
    """The share of the link that the files get, and the most that they add to a chat."""
    start, before, added = pair.now, sum(each.offset for each in transfers), 0
    while (asked := pair.now) < start + seconds:
        pair.ask("ping")
        added = max(added, pair.now - asked - 2 * pair.link.delay)
        pair.run(0.05)
    moved = sum(each.offset for each in transfers) - before
    return moved / (pair.now - start) / pair.link.rate, added


def test_one_file_fills_a_long_fast_link():
    pair, transfers, window = busy(12.5 * MB, 0.1)
    assert window.size == 256 * 1024
    pair.run(1)
    assert measure(pair, transfers, 4)[0] > 0.9


@pytest.mark.parametrize("round_trip", [0, 0.02])
def test_four_files_share_a_slow_link_and_leave_chat_quick(round_trip):
    pair, transfers, _ = busy(4 * 2**20, round_trip, files=4)
    share, added = measure(pair, transfers, 3)
    assert share > 0.9
    assert added < 0.1
    assert min(each.offset for each in transfers) > 0.8 * max(each.offset for each in transfers)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((MB, 0.01), (MB, 0.2)),
        ((MB, 0.2), (MB, 0.01)),
        ((4 * MB, 0.05), (0.4 * MB, 0.05)),
        ((0.2 * MB, 0.05), (3 * MB, 0.05)),
    ],
    ids=["longer", "shorter", "slower", "faster"],
)
def test_it_recovers_when_the_link_changes(before, after):
    pair, transfers, _ = busy(*before)
    pair.run(2.5)
    pair.link.rate, pair.link.delay = after[0], after[1] / 2
    pair.run(5)
    share, added = measure(pair, transfers, 3)
    assert share > 0.85
    assert added < 0.15


def test_it_recovers_from_a_stall():
    pair, transfers, _ = busy(2 * MB, 0.05)
    pair.run(2)
    pair.stall(10)
    pair.run(12)
    share, added = measure(pair, transfers, 2)
    assert share > 0.9
    assert added < 0.1


def test_it_opens_within_a_few_round_trips_on_a_very_fast_link():
    pair, _, window = busy(2000 * MB, 0.0002)
    pair.run_until(lambda: window.size >= 8 * 2**20, timeout=0.02)


def test_small_files_neither_close_it_nor_blow_it_up():
    pair, _, window = busy(12.5 * MB, 0.1, files=0)
    transfers = [pair.client.send_file(Zeros(20_000), pair.now) for _ in range(40)]
    pair.run_until(lambda: transfers[-1].ended)
    assert window.size == 256 * 1024


@pytest.mark.parametrize("round_trip", [0.06, 0.1])
def test_opening_it_does_not_hold_up_chat(round_trip):
    pair, transfers, _ = busy(4 * 2**20, round_trip, files=4)
    assert measure(pair, transfers, 3)[1] < 0.1
