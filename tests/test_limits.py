import math
import pickle

import attrs
import pytest

from jac_proto.limits import Limits


def test_the_defaults_that_the_guide_fixes():
    limits = Limits()
    assert (limits.declare_timeout, limits.max_tool_rounds, limits.max_transfers) == (5, 8, 4)


@pytest.mark.parametrize("value", [0, -1, math.inf, math.nan])
def test_every_limit_is_positive_and_finite(value):
    for name in attrs.fields_dict(Limits):
        with pytest.raises(ValueError, match=name):
            Limits(**{name: value})


def test_the_error_names_the_limit_and_its_value_even_in_another_process():
    error = pickle.loads(pickle.dumps(Limits(max_tools=3).exceeded("max_tools")))
    assert (error.limit, str(error)) == ("max_tools", "the limit max_tools (3) was exceeded")


def test_the_defaults_for_runs_and_stored_responses():
    limits = Limits()
    assert (limits.max_user_runs, limits.max_user_database_size) == (2048, 2**30)
    assert limits.database_lifetime == 7 * 24 * 3600
    # A worker renews after a quarter of its lease, and has time to try again if that hangs.
    assert limits.background_lease / 4 + limits.store_timeout < limits.background_lease < 30
