"""Keeps the fuzz targets working between runs of the real fuzzer."""

import importlib
import random

import pytest

from tests.fuzz import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_seeds_and_their_mutants_raise_nothing(name):
    target, rng = importlib.import_module(f"tests.fuzz.{name}"), random.Random(0)
    assert target.SEEDS
    for seed in target.SEEDS:
        target.run(bytes(seed))
    for _ in range(300):
        data = bytearray(rng.choice(target.SEEDS))
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
        target.run(bytes(data))
