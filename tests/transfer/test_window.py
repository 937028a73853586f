"""The adaptive window on simulated links. Every time here is virtual."""

import pytest

from jac_proto import AdaptiveWindow, FixedWindow
from jac_proto.testing import Link, Pair, Zeros, discard

MB = 1e6


def busy(rate, round_trip, files=1, jitter=0, **options):
    return join(Link(rate=rate, delay=round_trip / 2, jitter=jitter), files, **options)


def join(link, files=1, window=None, **options):
    window = window or AdaptiveWindow()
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
    pair, transfers, _ = busy(12.5 * MB, 0.1)
    pair.run(1)
    assert measure(pair, transfers, 4)[0] > 0.9


@pytest.mark.parametrize(("round_trip", "files"), [(0.02, 1), (0.1, 1), (0.3, 1), (0.1, 4)])
def test_chat_stays_usable_at_256_kbit(round_trip, files):
    pair, transfers, _ = busy(32_000, round_trip, files)
    pair.run(1.5 * round_trip)
    assert measure(pair, transfers, 3)[1] < 0.6
    share, added = measure(pair, transfers, 30)
    assert share > 0.85
    assert added < 0.25


@pytest.mark.parametrize("at", [2.0, 2.6, 5.3])
def test_a_fall_from_100_to_10_mbit_holds_chat_up_little_longer_than_it_must(at):
    pair, _, _ = join(Link(rate={0: 12.5 * MB, at: 1.25 * MB}, delay=0.05))
    rows = pair.sample(0.01)
    pair.run(at + 5)
    assert 0.8 < max(row["chat_delay"] for row in rows) < 1.1
    assert max(row["chat_delay"] for row in rows[-100:]) < 0.1


@pytest.mark.parametrize(("round_trip", "fewest"), [(0.1, 2.8), (0.02, 6)])
def test_opening_it_costs_a_short_file_under_three_round_trips(round_trip, fewest):
    """The fewest are those of the offer, the verdict and the file's bytes at the link's rate."""
    pair, _, _ = busy(12.5 * MB, round_trip, files=0)
    start = pair.now
    assert pair.upload(Zeros(10**6)).file
    assert fewest < (pair.now - start) / round_trip < fewest + 3


@pytest.mark.parametrize(("rate", "round_trip", "gap"), [(2 * MB, 0.05, 0), (2 * MB, 0.1, 2)])
@pytest.mark.usefixtures("uncovered")
def test_four_sessions_share_a_link_equally(rate, round_trip, gap):
    link, transfers = Link(rate=rate, delay=round_trip / 2), []
    for _ in range(4):
        pair, [transfer], _ = join(link)
        transfers.append(transfer)
        pair.run(gap)
    pair.run(4)
    before = [each.offset for each in transfers]
    share, added = measure(pair, transfers, 8)
    moved = [each.offset - offset for each, offset in zip(transfers, before, strict=True)]
    assert sum(moved) ** 2 / (4 * sum(each**2 for each in moved)) > 0.95  # Jain's index
    assert share > 0.9
    assert added < 0.15


def test_a_neighbour_that_keeps_the_queue_full_does_not_starve_it():
    pair, transfers, _ = busy(MB, 0.05)
    pair.run(2)
    join(pair.link, window=FixedWindow(200_000))
    pair.run(6)
    assert measure(pair, transfers, 8)[0] > 0.15


def test_jitter_is_not_taken_for_a_queue():
    pair, transfers, _ = busy(2 * MB, 0.05, jitter=0.03)
    pair.run(4)
    assert measure(pair, transfers, 6)[0] > 0.8


def test_a_slow_disk_does_not_blow_it_up():
    window, now = AdaptiveWindow(), 0
    while now < 60:  # Data comes at once, and is written at 1 MB/s.
        window.on_round_trip(0.001, now := now + 0.001)
        window.on_written(window.size, now := now + window.size / MB)
    assert window.size < 400_000


@pytest.mark.parametrize("round_trip", [0, 0.02])
@pytest.mark.usefixtures("uncovered")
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
@pytest.mark.usefixtures("uncovered")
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
    assert 80_000 <= window.size < 400_000  # Four files are on the way at once.


@pytest.mark.parametrize("round_trip", [0.06, 0.1])
def test_opening_it_does_not_hold_up_chat(round_trip):
    pair, transfers, _ = busy(4 * 2**20, round_trip, files=4)
    assert measure(pair, transfers, 3)[1] < 0.1
