import json
import random
import struct

import pytest
import rfc8785
from hypothesis import given
from hypothesis import strategies as st

from jac_proto.uai import canonical_json
from tests.uai.support import json_values


@pytest.mark.parametrize("name", ["arrays", "french", "structures", "unicode", "values", "weird"])
def test_the_rfc_authors_vectors_pass(shared_data, name):
    value = json.loads((shared_data / f"jcs/input/{name}.json").read_bytes())
    assert canonical_json(value) == (shared_data / f"jcs/output/{name}.json").read_bytes()


@given(json_values)
def test_any_value_is_written_as_rfc8785_writes_it_and_is_left_unchanged(value):
    before = repr(value)
    assert canonical_json(value) == rfc8785.dumps(value)
    assert repr(value) == before


def test_floats_of_every_size_are_written_as_rfc8785_writes_them():
    rng = random.Random(1)
    floats = [float(f"{digits}e{power}") for power in range(-30, 30) for digits in (1, -1.5, 9.99)]
    floats += [rng.uniform(-1, 1) * 10.0 ** rng.randrange(-9, 23) for _ in range(5000)]
    floats += [struct.unpack(">d", b"\x3e" + rng.randbytes(7))[0] for _ in range(2000)]
    floats += [0.0, -0.0, 5e-324, 1.7976931348623157e308, 2.0**53, 9.999999999999999e-7]
    assert canonical_json(floats).split(b",") == rfc8785.dumps(floats).split(b",")


@pytest.mark.parametrize("last", [7, True, -1, 2**40, 2.0, 1e21, "a"])
def test_a_long_list_of_integers_may_end_in_anything(last):
    assert canonical_json([*range(99), last]) == rfc8785.dumps([*range(99), last])
    with pytest.raises(ValueError):
        canonical_json([*range(99), last, 2**53 + 1])


@given(st.floats(2.0**53, 1e22), st.sampled_from([1, -1]))
def test_a_large_double_is_written_the_same_when_read_back(size, sign):
    text = rfc8785.dumps([sign * size])
    assert canonical_json(json.loads(text)) == text


def test_keys_sort_by_utf16_units():
    assert canonical_json([{"\uffff": 1.0, "😀": (2,)}]) == '[{"😀":[2],"\uffff":1}]'.encode()


@pytest.mark.parametrize(
    "value",
    [
        float("nan"),
        -float("inf"),
        2**53 + 1,
        -(2**53) - 1,
        10**21,
        "\ud800",
        {"\ud800": 1},
        {1: 2},
        b"x",
    ],
)
def test_what_it_cannot_carry_is_a_value_error(value):
    with pytest.raises(ValueError):
        canonical_json({"a": [value]})


def test_a_value_that_contains_itself_is_a_value_error():
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="cannot carry"):
        canonical_json(loop)
