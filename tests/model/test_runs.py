"""Which runs of a model a server starts."""

from contextlib import nullcontext

import pytest

from jac_proto import AccessRecord, Budget, Limits, ModelError
from jac_proto._support.budget import Hold
from jac_proto.model.runs import Run, RunLimiter, may_queue


def make_limiter(waiting_records=0, **limits):
    return RunLimiter(Limits(**limits), nullcontext(), lambda: waiting_records)


def abandoned_run(limiter, user):
    run = Run(limiter, user)
    assert run.enter()
    run.abandon(lambda: None)
    return run


def test_a_user_with_too_many_abandoned_runs_waits_a_second_and_is_then_refused():
    limiter = make_limiter(max_user_abandoned_runs=2)
    abandoned_run(limiter, "ann")
    assert limiter.admit("ann", 10, 10) is None
    run = abandoned_run(limiter, "ann")
    assert limiter.admit("ann", 10, 10.5) == 10.55
    with pytest.raises(ModelError) as refusal:
        limiter.admit("ann", 10, 11)
    assert (refusal.value.status, refusal.value.code) == (429, "max_user_abandoned_runs")
    run.leave()
    assert limiter.admit("ann", 10, 11) is None


def test_the_limit_on_all_abandoned_runs_spares_a_user_who_has_none():
    limiter = make_limiter(max_abandoned_runs=2)
    abandoned_run(limiter, "ann")
    abandoned_run(limiter, "bob")
    assert limiter.admit("eve", 0, 0) is None
    with pytest.raises(ModelError) as refusal:
        limiter.admit("bob", 0, 1)
    assert (refusal.value.status, refusal.value.code) == (429, "max_abandoned_runs")


def test_no_run_starts_while_the_records_are_far_behind():
    assert make_limiter(49_999).admit("ann", 0, 0) is None
    with pytest.raises(ModelError) as refusal:
        make_limiter(50_000).admit("ann", 0, 0)
    assert (refusal.value.status, refusal.value.code) == (503, "records_behind")


def test_an_abandoned_run_and_its_request_count_until_the_last_thread_has_left():
    limiter, budget = make_limiter(), Budget()
    run, request = Run(limiter, "ann"), Hold(budget, "ann")
    request.resize(1000)
    assert run.enter() and run.enter()
    run.abandon(lambda: request)
    run.leave()
    assert (run.enter(), limiter.abandoned, budget.held()) == (False, {"ann": 1}, 1000)
    run.leave()
    assert (limiter.abandoned, budget.held()) == ({}, 0)


def test_a_run_that_has_returned_is_not_counted_when_its_reply_ends():
    limiter = make_limiter()
    run = Run(limiter, "ann")
    assert run.enter()
    run.leave()
    run.abandon(lambda: pytest.fail("nothing is left to reserve for"))
    assert limiter.abandoned == {}


@pytest.mark.parametrize(("kind", "most"), [("refusal", 10_000), ("upload", 100_000)])
def test_waiting_records_are_bounded_but_none_with_tokens_is_dropped(kind, most):
    record = AccessRecord(kind, "ann", "completed")
    assert may_queue(record, most - 1) and not may_queue(record, most)
    assert may_queue(AccessRecord("turn", "ann", "completed", output_tokens=1), 10**6)


def test_max_user_runs_refuses_one_user_with_429_until_a_run_ends():
    limiter = make_limiter(max_user_runs=2)
    for user in ("ann", "ann", "bob"):
        limiter.acquire(user)
    with pytest.raises(ModelError) as refusal:
        limiter.acquire("ann")
    assert (refusal.value.status, refusal.value.code) == (429, "max_user_runs")
    for user in ("ann", "bob"):
        limiter.release(user)
        limiter.acquire(user)
