from jac_proto._support.machine import RateMeter, backoff, earliest


def test_earliest_skips_never_but_not_zero():
    assert (earliest(), earliest(None), earliest(2, None, 0, 1)) == (None, None, 0)


def test_backoff_doubles_up_to_its_cap_and_never_overflows():
    assert [backoff(attempt, 0.5, 3) for attempt in (0, 1, 2, 3, 10**6)] == [0.5, 1, 2, 3, 3]


def test_a_meter_allows_one_burst_however_long_it_was_idle():
    meter = RateMeter(3, 0)
    assert [meter.allow(1000) for _ in range(4)] == [True, True, True, False]


def test_a_meter_allows_its_rate_for_ever_and_no_more():
    steady, fast = RateMeter(4, 0), RateMeter(4, 0)
    assert all(steady.allow(tick / 4) for tick in range(1000))
    assert not all(fast.allow(tick / 5) for tick in range(1000))
