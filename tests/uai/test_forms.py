import json

import cbor2
import jsonschema
import pytest
import rfc8785
from hypothesis import given, settings
from hypothesis import strategies as st

from jac_proto import uai
from jac_proto.errors import LocalProtocolError
from jac_proto.limits import Limits
from tests.uai.support import (
    NOW,
    SAMPLES,
    TEXT,
    changed,
    documents,
    found,
    json_values,
    request,
    resealed,
)

PROFILES = list(uai.DEFAULT_REGISTRY.profiles)


@pytest.mark.parametrize("profile", PROFILES)
@settings(max_examples=20)
@given(data=st.data())
def test_every_profile_round_trips_through_every_form(profile, data):
    document = data.draw(documents(profile))
    jsonschema.Draft202012Validator(uai.DEFAULT_REGISTRY.json_schema(profile)).validate(document)
    exact = json.dumps(document, sort_keys=True)  # Tells 1 from 1.0 and from true.
    text = json.dumps(document).encode()
    for form in uai.FORMS:
        text = uai.encode(text, form)
        assert json.dumps(uai.to_document(text), sort_keys=True) == exact
        assert uai.parse(text) == uai.parse(document)


def places(value):
    """Every (container, key) in a document."""
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@settings(max_examples=200)
@given(st.sampled_from(list(SAMPLES)), st.integers(0, 999), st.sampled_from("=-+"), json_values)
def test_any_change_to_a_sealed_packet_is_caught(name, at, action, value):
    document = changed(SAMPLES[name], {})
    before = uai.canonical_json(document)
    every = list(places(document))
    holder, key = every[at % len(every)]
    if action == "=":
        holder[key] = value
    elif action == "-":
        del holder[key]
    elif isinstance(holder, list):
        holder.append(value)
    else:
        holder["added"] = value
    unchanged = uai.canonical_json(document) == before
    assert uai.validate(json.dumps(document).encode(), None).valid == unchanged


@pytest.mark.parametrize("form", uai.FORMS)
def test_no_flipped_bit_passes_as_another_packet(form):
    data = uai.encode(TEXT, form)
    for at in range(len(data)):
        report = uai.validate(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :], NOW)
        assert not report.valid or report.packet == SAMPLES["request"]


def test_keyless_is_arrays_in_field_order_with_null_for_absent_and_open_objects_keyed():
    values = json.loads(uai.encode(TEXT, "keyless"))
    assert values[:2] == ["1.0", "uai.intent.request.v1"]
    assert values[4] == ["service", "beta"]
    assert values[8] == ["identify", "三叶虫", None, {"depth": 12.5, "tags": ['a "find"', None]}]
    assert cbor2.loads(uai.encode(TEXT, "cbor")) == values


def test_keyless_may_spell_out_its_last_nulls():
    values = json.loads(uai.encode(TEXT, "keyless"))
    values[4].append(None)
    assert found(values) == []


@pytest.mark.parametrize("change", [{"source.nickname": "al"}, {"target.uri": None}])
def test_a_packet_that_a_form_cannot_carry_exactly_is_refused(change):
    with pytest.raises(uai.InvalidPacket, match=next(iter(change))):
        uai.encode(changed(TEXT, change), "keyless")


def test_a_form_that_would_be_too_large_to_read_back_is_refused():
    with pytest.raises(uai.InvalidPacket, match="max_packet_size"):
        uai.encode(TEXT, "keyed", limits=Limits(max_packet_size=len(TEXT)))


def test_an_unknown_form_is_named():
    with pytest.raises(LocalProtocolError, match="there are keyed, minified"):
        uai.encode(TEXT, "yaml")


@pytest.mark.parametrize("kind", [bytes.decode, bytearray, memoryview, json.loads, uai.parse])
def test_a_packet_may_be_given_as_text_a_buffer_or_a_value(kind):
    assert uai.validate(kind(TEXT), NOW).packet == SAMPLES["request"]


def test_sealing_copies_and_needs_no_integrity_field():
    document = json.loads(TEXT)
    del document["integrity"]
    assert uai.seal(document) == SAMPLES["request"]
    assert "integrity" not in document


@pytest.mark.parametrize("number", [2.0**53, 1e16, -1.2345678901234567e19, 2.0**64, 1e20, 1e21])
def test_a_large_double_stays_valid_in_canonical_json_and_then_in_every_form(number):
    packet = request(parameters={"n": number}, extensions=[{"n": [number]}])
    canonical = rfc8785.dumps(uai.to_document(packet))
    assert found(canonical) == found(json.loads(canonical)) == []
    for form in uai.FORMS:
        report = uai.validate(uai.encode(canonical, form), NOW)
        assert (report.issues, report.packet.integrity) == ([], packet.integrity)
        assert float(report.packet.body.parameters["n"]) == number


def test_an_error_takes_the_members_of_rfc_9457_at_the_end_of_the_keyless_order():
    members = {"type": "https://beta.example/dark", "title": "Too dark", "instance": "/photos/1"}
    packet = resealed(SAMPLES["error"], {f"body.{name}": text for name, text in members.items()})
    assert found(packet) == []
    before = [500, "task_failed", "the photo is too dark"]
    assert json.loads(uai.encode(SAMPLES["error"], "keyless"))[8] == before
    assert json.loads(uai.encode(packet, "keyless"))[8] == [*before, None, *members.values()]
