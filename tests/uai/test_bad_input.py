import json

import cbor2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jac_proto import uai
from jac_proto.limits import Limits
from tests.uai.support import (
    BETA,
    NOW,
    SAMPLES,
    TEXT,
    changed,
    found,
    json_values,
    request,
    texts,
    with_depth,
)

DEPTH = "$.body.parameters.depth"
CBOR = uai.encode(TEXT, "cbor")
CBOR_DEPTH = cbor2.dumps(12.5)


def refusal(data, **options):
    """The issues, which `parse` and `validate` must agree on."""
    with pytest.raises(uai.InvalidPacket) as caught:
        uai.parse(data, **options)
    assert caught.value.issues == uai.validate(data, NOW, **options).issues
    return [(issue.path, issue.code) for issue in caught.value.issues]


@pytest.mark.parametrize(
    "number",
    [b"NaN", b"-Infinity", b"1e999", b"9007199254740993", b"-9007199254740993", b"9" * 5000]
    + [b"%d" % number for number in (2**60, 10**21, -(10**21), 10**40)],
    ids=lambda number: number[:20],
)
def test_a_number_that_canonical_json_cannot_carry_is_named(number):
    assert refusal(with_depth(number)) == [(DEPTH, "bad_number")]


def test_half_a_surrogate_pair_is_named():
    assert refusal(with_depth(rb'"\ud83d"')) == [(DEPTH, "bad_string")]


@pytest.mark.parametrize(
    ("old", "new", "path"),
    [
        (b'{"uai_version"', b'{"extensions":[],"uai_version"', "$.extensions"),
        (b'"message_id"', b'"profile":"uai.intent.request.v1","message_id"', "$.profile"),
        (b'"sequence"', b'"sequence":7,"sequence"', "$.conversation.sequence"),
        (b'"depth"', rb'"d\u0065pth":1,"depth"', DEPTH),
        # Escapes that could make up for the quotation marks of the key that was dropped.
        (b'"depth"', rb'"a":"\u0022\u0022","depth":1,"depth"', DEPTH),
        (b'"depth"', rb'"a":"\\","b":"\\","depth":1,"depth"', DEPTH),
    ],
)
def test_a_duplicate_key_is_named(old, new, path):
    assert refusal(TEXT.replace(old, new)) == [(path, "duplicate_key")]


@given(st.lists(st.tuples(texts, json_values), max_size=4), st.booleans())
def test_an_object_is_refused_if_and_only_if_it_repeats_a_key(pairs, ascii_only):
    members = [json.dumps({key: value}, ensure_ascii=ascii_only)[1:-1] for key, value in pairs]
    data = with_depth(f"{{{','.join(members)}}}".encode())
    if len(dict(pairs)) == len(pairs):
        packet = uai.DEFAULT_REGISTRY.lane.read(data, Limits())
        assert packet.body.parameters["depth"] == dict(pairs)
    else:
        assert {code for _, code in refusal(data)} == {"duplicate_key"}


@pytest.mark.parametrize(
    ("data", "code", "words"),
    [
        (b"", "bad_json", "it is empty"),
        (TEXT[:-1], "bad_json", "line 1, column"),
        (TEXT + b"\n" + TEXT, "bad_json", "line 2, column 1"),
        (b"7", "bad_value", "an object or a keyless array"),
        (b"[" + TEXT + b"]", "keyless_shape", "one keyless packet"),
        (TEXT.decode().encode("gbk"), "bad_encoding", "not UTF-8 at byte"),
        (b"[" * 100_000, "limit_exceeded", "max_json_depth"),
        (CBOR[:-1], "bad_cbor", "cut short"),
        (CBOR + b"\n", "bad_cbor", "more follows"),
        (b"\x81\x61\xff", "bad_cbor", "not CBOR"),
        (b"\x81" * 100_000, "limit_exceeded", "max_json_depth"),
        (b"\x9b" + b"\xff" * 8, "limit_exceeded", "max_json_items"),
        (CBOR.replace(CBOR_DEPTH, b"\xc2\x41\x01"), "bad_cbor", "a tag"),
        (CBOR.replace(CBOR_DEPTH, b"\xa1\x01\x01"), "bad_cbor", "not text"),
        (CBOR.replace(CBOR_DEPTH, b"\xa2\x61a\x01\x61a\x02"), "duplicate_key", "twice"),
        (CBOR.replace(CBOR_DEPTH, b"\xf9\x7e\x00"), "bad_number", "NaN"),
        (CBOR.replace(CBOR_DEPTH, b"\xf7"), "not_json", "JSON has no"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_packet_gets_one_issue_that_says_why(data, code, words):
    assert [code for _, code in refusal(data)] == [code]
    assert words in uai.validate(data, NOW).issues[0].message


@pytest.mark.parametrize("value", [b"bytes", {1, 2}, {1: 2}])
def test_a_python_value_that_is_not_json_is_named(value):
    assert refusal(changed(TEXT, {"body.parameters.depth": value})) == [(DEPTH, "not_json")]


def test_a_typed_packet_with_a_wrong_part_is_named():
    packet = uai.parse(TEXT)
    packet.source = "alpha"
    assert found(packet)[0] == ("$.source", "bad_value")


def test_a_python_value_that_contains_itself_is_too_deep():
    document = changed(TEXT, {})
    document["extensions"].append(document)
    assert refusal(document) == [("$", "limit_exceeded")]


def items(value):
    inner = value.values() if isinstance(value, dict) else value
    return sum(1 + (items(item) if isinstance(item, dict | list) else 0) for item in inner)


@pytest.mark.parametrize("form", uai.FORMS)
def test_each_limit_refuses_just_past_its_value_by_name(form):
    packet = request(parameters={"a": [[["[[,,{{"]]]}, extensions=[{"b": 1}])
    data = uai.encode(packet, form)
    decoded = cbor2.loads(data) if form == "cbor" else json.loads(data)
    edges = {
        "max_packet_size": max(len(data), len(uai.encode(packet))),
        "max_json_depth": 6,
        "max_json_items": max(items(decoded), items(uai.to_document(packet))),
    }
    for name, edge in edges.items():
        assert found(data, limits=Limits(**{name: edge})) == []
        with pytest.raises(uai.InvalidPacket, match=name):
            uai.parse(data, limits=Limits(**{name: edge - 1}))
        assert not uai.validate(data, NOW, limits=Limits(**{name: edge - 1}))


def test_the_envelopes_own_nesting_counts_against_the_limit():
    with pytest.raises(uai.InvalidPacket, match="max_json_depth"):
        uai.parse(uai.encode(SAMPLES["status"]), limits=Limits(max_json_depth=2))


def test_nesting_past_the_interpreters_stack_is_a_limit_too():
    data = with_depth(b"[" * 50_000 + b"]" * 50_000)
    assert refusal(data, limits=Limits(max_json_depth=10**6)) == [("$", "limit_exceeded")]


def test_a_report_stays_small_however_many_faults_lie_however_deep():
    key = json.dumps("\x1b" * 80).encode()
    data = with_depth(b"{%b:" % key * 100 + b"[" + b"NaN," * 5000 + b"1]" + b"}" * 100)
    report = uai.validate(data, NOW)
    assert (len(report.issues), report.issues[-1].code) == (1001, "too_many_issues")
    evidence = uai.encode(BETA.packet(BETA.party, report.as_result(), NOW))
    assert len(evidence) < 2_000_000
    assert "\x1b" not in report.issues[0].path


def test_countless_faults_in_a_keyless_packet_are_cut_short():
    values = json.loads(uai.encode(SAMPLES["capability"], "keyless"))
    values[8][2] = [7] * 5000
    assert refusal(values)[-1] == ("$", "too_many_issues")


@pytest.mark.parametrize("form", ["keyed", "keyless"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_a_bom_crlf_spacing_or_another_unicode_encoding_changes_nothing(form, encoding):
    text = json.dumps(json.loads(uai.encode(TEXT, form)), indent="\t", ensure_ascii=False)
    data = f"\n {text}\n\n".replace("\n", "\r\n").encode(encoding)
    assert uai.validate(data, NOW) == uai.validate(TEXT, NOW)
