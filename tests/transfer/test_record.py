import cbor2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jac_proto.errors import TransferError
from jac_proto.limits import Limits
from jac_proto.transfer.record import (
    Found,
    Record,
    Recovery,
    SavedToken,
    Tally,
    check_size,
    decode,
    encode,
    recover,
)
from tests.fuzz import records

DIGEST = "ab" * 32
FIELDS = dict(v=1, user="", name="a", size=9, time=0, offset=9, sha256=DIGEST, stored="a")

# Version 1, written out from RFC 8949. Every later release must go on reading these bytes.
FROZEN = [
    (
        b"\xa8\x61v\x01\x64user\x63ann\x64name\x65\xe7\x9f\xb3.a"
        b"\x64size\x1b\x00\x00\x00\x02\x00\x00\x00\x00\x64time\x1a\x6b\x49\xd2\x00"
        b"\x66offset\x19\x01\x00\x66sha256\x78\x40" + DIGEST.encode() + b"\x66stored\x60",
        Record("ann", "石.a", 2**33, 1_800_000_000, 256, DIGEST),
    ),
    (
        b"\xa3\x61v\x01\x65token\x43abc\x64time\x1a\x6b\x49\xd2\x00",
        SavedToken(b"abc", 1_800_000_000),
    ),
    (
        b"\xa4\x61v\x01\x68partials\x01\x6dpartial_bytes\x02\x6fpublished_bytes\x03",
        Tally(1, 2, 3),
    ),
]


@pytest.mark.parametrize(("data", "value"), FROZEN, ids=["record", "token", "tally"])
def test_version_1_is_frozen(data, value):
    assert decode(type(value), data) == value
    assert encode(value) == data


@pytest.mark.parametrize(("data", "value"), FROZEN, ids=["record", "token", "tally"])
def test_a_value_cut_anywhere_is_unreadable(data, value):
    assert {decode(type(value), data[:end]) for end in range(len(data))} == {None}


def test_an_unknown_field_is_ignored():
    data = cbor2.dumps(FIELDS | {"later": [1]})
    assert decode(Record, data) == Record("", "a", 9, 0, 9, DIGEST, "a")


@pytest.mark.parametrize(
    "change",
    [
        {"v": 2},
        {"size": "9"},
        {"time": True},
        {"time": -1},
        {"time": 2**2000},
        {"user": None},
        {"offset": 10, "stored": ""},
        {"offset": 8},
        {"sha256": ""},
        {"stored": "../a"},
    ],
)
def test_a_record_that_makes_no_sense_is_unreadable(change):
    assert decode(Record, cbor2.dumps(FIELDS | change)) is None


@given(st.sampled_from(records.SEEDS), st.integers(0, 160), st.integers(0, 4), st.binary())
def test_damage_never_raises(seed, at, length, noise):
    records.run(seed[:at] + noise + seed[at + length :])


def test_a_token_stays_out_of_its_repr():
    assert "secret" not in repr(SavedToken(b"secret", 0))


PARTIAL = Record("", "a", 9, 1000, 4, DIGEST)
VERIFIED = Record("", "a", 9, 1000, 9, DIGEST, "a")


@pytest.mark.parametrize(
    ("record", "found", "recovery"),
    [
        (PARTIAL, Found(4, False, None), Recovery.RESUME),
        (PARTIAL, Found(7, False, None), Recovery.RESUME),
        (PARTIAL, Found(3, False, None), Recovery.DISCARD),
        (PARTIAL, Found(None, False, None), Recovery.DISCARD),
        (PARTIAL, Found(9, True, None), Recovery.DISCARD),
        (None, Found(4, False, None), Recovery.DISCARD),
        (VERIFIED, Found(9, False, None), Recovery.RESUME),
        (VERIFIED, Found(9, False, 9), Recovery.RESUME),
        (VERIFIED, Found(9, True, 9), Recovery.CONFIRM),
        (VERIFIED, Found(9, True, None), Recovery.DISCARD),
        (VERIFIED, Found(None, False, 9), Recovery.CONFIRM),
        (VERIFIED, Found(None, False, 8), Recovery.DISCARD),
    ],
)
def test_recovery(record, found, recovery):
    limits = Limits(resume_lifetime=60)
    assert recover(record, found, 1060, limits) is recovery
    assert recover(record, found, 1061, limits) is Recovery.DISCARD


def test_a_tally_adds_up_and_never_goes_below_zero():
    assert Tally(1, 10, 5).plus(1, 7).plus(-1, -10, 10) == Tally(1, 7, 15)
    assert Tally().plus(-1, -10) == Tally()


@pytest.mark.parametrize(
    ("tally", "on_server", "excess"),
    [
        (Tally(2, 10, 10), True, None),
        (Tally(3, 10, 0), False, "max_partials"),
        (Tally(2, 11, 0), False, "max_partial_bytes"),
        (Tally(2, 10, 11), True, "max_published_bytes"),
        (Tally(2, 10, 11), False, None),
    ],
)
def test_a_tally_names_the_quota_that_it_exceeds(tally, on_server, excess):
    limits = Limits(max_partials=2, max_partial_bytes=10, max_published_bytes=20)
    assert tally.excess(limits, on_server=on_server) == excess


@pytest.mark.parametrize("limit", ["max_file_size", "max_partial_bytes"])
def test_a_file_that_could_never_fit_is_too_large(limit):
    check_size(10, Limits(**{limit: 10}))
    with pytest.raises(TransferError, match=limit) as caught:
        check_size(11, Limits(**{limit: 10}))
    assert caught.value.reason == "too_large"
