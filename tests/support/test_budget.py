import pytest

from jac_proto._support.budget import Budget, Hold, OverBudget
from jac_proto.limits import Limits


@pytest.fixture
def budget():
    return Budget(Limits(max_memory=1000, max_user_memory=300))


def test_a_user_past_the_share_is_refused_and_another_is_not(budget):
    first, second, other = Hold(budget, "ann"), Hold(budget, "ann"), Hold(budget, "bob")
    first.resize(200)
    with pytest.raises(OverBudget, match=r"max_user_memory \(300\)"):
        second.resize(101)
    assert (second.size, budget.held("ann")) == (0, 200)
    other.resize(300)
    first.resize(199)
    second.resize(101)
    assert (budget.held("ann"), budget.held()) == (300, 600)


def test_users_who_take_all_they_can_leave_room_for_the_next(budget):
    holds = [Hold(budget, name) for name in "abcdef"]
    for hold in holds:
        with pytest.raises(OverBudget) as refused:
            while True:
                hold.resize(hold.size + 1)
    assert [hold.size for hold in holds] == [300, 300, 200, 100, 50, 25]
    assert refused.value.limit == "max_memory"


def test_what_can_be_spared_for_a_window_is_half_of_each_limit(budget):
    holds = [Hold(budget, name) for name in "abcde"]
    assert [hold.stretch(400, window=True) for hold in holds] == [150, 150, 150, 50, 0]
    assert (holds[0].stretch(10), holds[4].stretch(20), budget.held()) == (10, 20, 380)


def test_caches_leave_a_quarter_of_the_whole_free(budget):
    holds = [Hold(budget, name) for name in "abcd"]
    assert [hold.stretch(400) for hold in holds] == [300, 300, 150, 0]


def test_an_overdraft_goes_a_quarter_past_the_share(budget):
    hold = Hold(budget, "ann")
    hold.resize(375, overdraft=True)
    with pytest.raises(OverBudget):
        hold.resize(376, overdraft=True)


def test_what_exists_already_is_counted_past_the_share_and_may_shrink(budget):
    hold = Hold(budget, "ann")
    hold.force(500)
    hold.resize(400)
    with pytest.raises(OverBudget):
        Hold(budget, "ann").resize(1)
    hold.release()
    assert budget.held() == 0


def test_a_hold_that_is_dropped_stops_counting(budget):
    Hold(budget, "ann").resize(300)
    assert budget.held() == 0
