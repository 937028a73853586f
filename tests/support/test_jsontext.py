import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jac_proto._support.jsontext import as_text, check_shape, dumps, dumps_exact, loads
from jac_proto.errors import LimitExceeded
from jac_proto.limits import DEFAULT_LIMITS, Limits

texts = st.text('"\\[]{},a化\ud83e', max_size=6)
values = st.recursive(
    st.none() | st.integers() | texts,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(texts, inner, max_size=4),
    max_leaves=15,
)


def shape(value):
    """The depth and the number of items. An empty array or object counts as holding one."""
    if not isinstance(value, list | dict):
        return 0, 0
    inner = [shape(v) for v in (value.values() if isinstance(value, dict) else value)] or [(0, 0)]
    return 1 + max(depth for depth, _ in inner), sum(1 + items for _, items in inner)


@given(values)
def test_any_value_is_written_and_read_as_the_standard_library_does(value):
    assert json.loads(dumps(value)) == json.loads(dumps_exact(value)) == value
    text = json.dumps(value)
    assert loads(text, DEFAULT_LIMITS) == loads(text.encode(), DEFAULT_LIMITS) == value


@given(values, st.booleans())
def test_depth_and_items_are_counted_exactly_whatever_the_strings_hold(value, escaped):
    text, (depth, items) = json.dumps([[value]], ensure_ascii=escaped), shape([[value]])
    check_shape(text, Limits(max_json_depth=depth, max_json_items=items))
    for name, most in (("max_json_depth", depth), ("max_json_items", items)):
        with pytest.raises(LimitExceeded, match=name):
            check_shape(text, Limits(**{name: most - 1}))


def test_a_flood_of_strings_is_refused_before_it_is_split():
    with pytest.raises(LimitExceeded, match="max_json_items"):
        check_shape('"a"' * 100, Limits(max_json_items=10))


@pytest.mark.parametrize("text", ["a", "\ud83e"])
def test_nan_is_written_as_null_with_or_without_a_surrogate(text):
    assert json.loads(dumps([text, math.nan, -math.inf])) == [text, None, None]


def _circular():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize("value", [math.nan, ["\ud83e", math.inf], object(), _circular()])
def test_exact_writing_refuses_what_json_cannot_carry(value):
    with pytest.raises(ValueError, match="JSON cannot carry"):
        dumps_exact(value)


@pytest.mark.parametrize("text", ["", "NaN", "[-Infinity]", "1e999", "{", b'"\xff"', "1" * 5000])
def test_what_is_not_json_or_has_no_finite_value_is_refused(text):
    with pytest.raises(ValueError):
        loads(text, DEFAULT_LIMITS)


def test_numbers_beside_a_surrogate_are_read_as_usual():
    assert loads('["\\ud83e",1.5,2]', DEFAULT_LIMITS) == ["\ud83e", 1.5, 2]


def test_as_text_leaves_a_string_alone():
    assert (as_text('"a"'), as_text({"a": "化"})) == ('"a"', '{"a":"化"}')


@pytest.mark.parametrize("value", [math.nan, [math.inf], [1, math.nan], {"null": -math.inf}])
def test_a_number_that_json_lacks_is_refused_wherever_it_stands(value):
    with pytest.raises(ValueError, match="JSON cannot carry"):
        dumps_exact(value)
