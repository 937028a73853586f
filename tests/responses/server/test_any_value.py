"""A byte fuzzer seldom changes a value's type and leaves the JSON whole, so this does."""

import json

import pytest

from tests.fuzz import responses_request

BODIES = [json.loads(seed) for seed in responses_request.SEEDS if seed.startswith(b"{")]
VALUES = [None, 7, "\ud83e", [[]], {"type": {}}]


def variants(value):
    """`value` with each value in it replaced, in turn, by each of `VALUES`."""
    yield from VALUES
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from ({**value, name: other} for other in variants(inner))
    elif isinstance(value, list):
        for at, inner in enumerate(value):
            yield from ([*value[:at], other, *value[at + 1 :]] for other in variants(inner))


@pytest.mark.parametrize("body", BODIES)
def test_any_value_in_any_place_gets_a_well_formed_answer(body):
    for variant in variants(body):
        responses_request.run(json.dumps(variant).encode())
