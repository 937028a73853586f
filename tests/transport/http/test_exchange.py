"""The stall rule that the HTTP server and the ASGI app share."""

from jac_proto._transport.http.exchange import StallTimer


def test_a_client_stalls_once_output_has_waited_for_the_whole_timeout():
    timer = StallTimer(60, 0)
    timer.since = 10
    assert timer.deadline == 70
    assert not timer.expired(69, True)
    assert timer.expired(70, True)


def test_a_client_with_nothing_to_read_has_not_stalled():
    timer = StallTimer(60, 0)
    assert (timer.expired(60, False), timer.deadline) == (False, 120)


def test_progress_at_an_unknown_time_earns_one_more_timeout():
    timer = StallTimer(60, 0)
    timer.progressed = True
    assert (timer.expired(60, True), timer.deadline) == (False, 120)
    assert timer.expired(120, True)
