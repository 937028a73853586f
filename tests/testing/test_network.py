"""Links that are shared, uneven, scheduled or lossy, and the samples that show it."""

import math
from random import Random

import pytest

from jac_proto import AdaptiveWindow, FixedWindow, MemorySource
from jac_proto.testing import Link, Pair, Zeros, discard

MB = 1_000_000


def uploading(link, window=100_000, seed=0):
    """A pair with an endless upload. `window` is a policy or a fixed size."""
    window = FixedWindow(window) if isinstance(window, int) else window
    pair = Pair(link=link, server={"inbox": discard, "window": window}, seed=seed)
    pair.file = pair.client.send_file(Zeros(10**11), pair.now)
    return pair


def rates(pairs, seconds):
    before = [pair.file.offset for pair in pairs]
    pairs[0].run(seconds)
    return [(pair.file.offset - at) / seconds for pair, at in zip(pairs, before, strict=True)]


def chat(pair):
    start = pair.now
    assert pair.ask("hi").text == "hi"
    return pair.now - start


# Sharing


def test_pairs_on_one_link_share_its_rate_and_its_clock():
    link = Link(rate=MB, delay=0.01)
    pairs = [uploading(link), uploading(link, 300_000)]
    pairs[1].run(1)
    assert pairs[0].now == pairs[1].now
    assert rates(pairs, 5) == pytest.approx([0.25 * MB, 0.75 * MB], rel=0.05)


def test_a_chat_waits_behind_the_upload_of_a_neighbour():
    link = Link(rate=MB)
    quiet = Pair(link=link)
    assert chat(quiet) < 0.001
    uploading(link, 500_000).run(1)
    assert 0.43 < chat(quiet) < 0.51


def test_a_cut_or_a_stall_leaves_the_link_to_the_neighbour():
    link = Link(rate=MB, delay=0.01)
    one, other = uploading(link), uploading(link)
    one.stall(3)
    other.run(0.5)
    assert rates([one, other], 2) == pytest.approx([0, MB], rel=0.03)
    one.cut(down=60)
    assert (one.client.session.detached, other.client.session.detached) == (True, False)
    other.run(0.5)
    assert rates([one, other], 2) == pytest.approx([0, MB], rel=0.03)


def test_a_new_connection_does_not_wait_for_the_bytes_that_a_cut_lost():
    pair = uploading(Link(rate=10_000), MB)
    pair.run(1)
    pair.reconnect()
    assert pair.client.session.ready and pair.now < 1.5


def test_neighbours_with_one_seed_have_different_luck():
    link = Link(delay=0.01, loss=0.01)
    one, other = rates([uploading(link), uploading(link)], 2)
    assert one != pytest.approx(other, rel=0.01)


# Directions and schedules


def test_each_direction_can_differ():
    pair = Pair(link=Link(rate=100_000, delay=0.01, down=Link(rate=MB, delay=0.04)))
    assert chat(pair) == pytest.approx(0.05, abs=0.002)
    for sender, seconds in (pair.client, 10), (pair.server, 1):
        start, transfer = pair.now, sender.send_file(Zeros(MB), pair.now)
        pair.run_until(lambda: transfer.file)  # noqa: B023
        assert seconds < pair.now - start < seconds + 0.7


def test_the_rate_follows_a_schedule_even_for_bytes_that_are_queued():
    link = Link(rate={2: 100_000, 0: MB, 4: math.inf}, buffer=10 * MB)
    pair = Pair(link=link, server={"inbox": discard, "window": FixedWindow(5 * MB)})
    rows = pair.sample(0.5)
    pair.upload(Zeros(5 * MB))
    assert pair.now == pytest.approx(4)
    queued = [row["queue_up"] for row in rows]
    left = [queued[2] - queued[3], queued[5] - queued[6]]
    assert left == pytest.approx([500_000, 50_000], abs=4500)


# Loss


@pytest.mark.parametrize("round_trip", [0.02, 0.2])
@pytest.mark.parametrize("loss", [0.001, 0.02])
@pytest.mark.parametrize("policy", [FixedWindow, AdaptiveWindow])
@pytest.mark.usefixtures("uncovered")
def test_throughput_under_loss_follows_the_mathis_formula(loss, round_trip, policy):
    pair = uploading(Link(rate=12.5 * MB, delay=round_trip / 2, loss=loss), policy())
    sawtooth = round_trip / math.sqrt(loss)
    pair.run(3 * sawtooth)
    [rate] = rates([pair], (25 if loss < 0.01 else 60) * sawtooth)
    assert rate == pytest.approx(1.22 * 1448 / (round_trip * math.sqrt(loss)), rel=0.25)


def test_rare_loss_leaves_the_rate_as_the_limit():
    pair = uploading(Link(rate=MB, delay=0.005, loss=0.0001))
    pair.run(1)
    assert rates([pair], 3) == pytest.approx([MB], rel=0.03)


def test_a_lost_segment_costs_a_round_trip_for_each_try():
    pair = Pair(link=Link(delay=0.05, loss=0.2, down=Link(delay=0.05)))
    tries = [round(chat(pair) / 0.1, 6) for _ in range(300)]
    assert {1, 2, 3} <= set(tries) <= set(range(1, 10))
    assert tries.count(1) / 300 == pytest.approx(0.8, abs=0.07)


def test_heavy_loss_changes_no_byte_and_a_close_still_comes_last():
    data = Random(0).randbytes(200_000)
    pair = Pair(link=Link(rate=MB, delay=0.01, jitter=0.01, loss=0.3, split=900))
    pair.client.send_file(MemorySource("a", data), pair.now)
    pair.stall(1)
    pair.client.end(pair.now)
    pair.run_until(lambda: pair.client.finished and pair.server.finished)
    assert pair.uploads[0].data == data
    assert pair.client.closed.cause is pair.server.closed.cause is None


# Samples


def test_samples_show_a_standing_queue():
    pair = uploading(Link(rate=MB, delay=0.05), 400_000)
    start, rows = pair.now, pair.sample(0.25)
    pair.run(3.1)
    assert [row["time"] - start for row in rows] == pytest.approx([n / 4 for n in range(13)])
    row = rows[8]
    assert row == {
        "time": start + 2,
        "bytes_up": pytest.approx(1.85 * MB, abs=50_000),
        "credit_up": 400_000,
        "queue_up": pytest.approx(275_000, abs=30_000),
        "bytes_down": 0,
        "credit_down": 0,
        "queue_down": 0,
        "round_trip": pytest.approx(0.1 + row["queue_up"] / MB, abs=0.005),
        "chat_delay": pytest.approx(row["round_trip"] - 0.1, abs=0.001),
    }
    assert math.isnan(rows[-1]["chat_delay"])  # It is still on its way.


@pytest.mark.parametrize("loss", [0, 0.01])
def test_the_sampled_chat_delay_is_what_a_real_turn_takes(loss):
    pair = uploading(Link(rate=MB, delay=0.05, loss=loss, down=Link(delay=0.05)), 300_000)
    for _ in range(5):
        pair.run(1)
        rows = pair.sample(1000)
        assert chat(pair) - 0.1 == pytest.approx(rows[0]["chat_delay"], rel=0.1)


def test_samples_count_downloads_and_go_on_after_a_reconnect():
    pair = Pair(link=Link(rate=MB))
    rows = pair.sample(0.1)
    for _ in range(2):
        pair.server.send_file(Zeros(300_000), pair.now)
        pair.run(1)
        pair.reconnect()
    assert [rows[-1][name] for name in ("bytes_down", "credit_down", "bytes_up")] == [600_000, 0, 0]


def test_sampling_does_not_change_a_run():
    def run(sampled):
        pair = uploading(Link(rate=MB, delay=0.02, jitter=0.01, loss=0.01), AdaptiveWindow())
        if sampled:
            pair.sample(0.003)
        return [chat(pair) for _ in range(30)], pair.file.offset

    assert run(True) == run(False)


@pytest.mark.parametrize("every", [0, -1, math.nan])
def test_an_impossible_interval_is_refused(every):
    with pytest.raises(ValueError, match="cannot sample"):
        Pair().sample(every)
