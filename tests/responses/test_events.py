"""The fields that repeat a request are decoded only for a caller who reads them."""

import json
import pickle

import msgspec
import pytest

from jac_proto.limits import Limits
from jac_proto.responses import Finished, OtherEvent
from tests.gateway.support import relayed
from tests.responses.support import completed, error_of, event, read, said

ECHO = {
    "instructions": 'Be "brief", 恐龙.\n' * 300,
    "tools": [{"type": "function", "name": f"f{n}", "parameters": {}} for n in range(50)],
}
STREAM = event("created", response={"id": "r", **ECHO}) + completed(said("hi"), **ECHO)


def test_a_response_can_be_used_without_decoding_them():
    created, _, finished = read(STREAM)
    assert (finished.response.id, finished.response.text) == ("r", "hi")
    for response in (created.undecoded["response"], finished.response.undecoded):
        assert [type(response[name]) for name in ECHO] == [msgspec.Raw] * 2


def test_data_has_every_field_as_plain_json():
    created, _, finished = read(STREAM)
    assert (created.data, finished.data) == (json.loads(created.raw), json.loads(finished.raw))
    assert finished.response.data == {"id": "r", "output": [said("hi")], **ECHO}
    assert created.data is created.data


def test_a_pattern_and_a_comparison_see_the_decoded_fields():
    match read(STREAM):
        case [OtherEvent("response.created", first), _, Finished(_, "response.completed", last)]:
            assert first["response"]["tools"] == last["response"]["tools"] == ECHO["tools"]
        case other:
            pytest.fail(f"no match: {other}")
    assert read(STREAM)[0] == OtherEvent("response.created", first)


def test_they_survive_pickling():
    assert pickle.loads(pickle.dumps(read(STREAM))) == read(STREAM)


def test_an_error_has_them_decoded():
    error = error_of(event("failed", response={"error": {"message": "no"}, **ECHO}))
    assert error.data["response"]["tools"] == error.partial.data["tools"] == ECHO["tools"]


def test_a_gateways_client_gets_them_whole():
    response = relayed(STREAM).events[-1]["response"]
    assert {name: response[name] for name in ECHO} == ECHO


def test_bad_utf_8_in_them_is_replaced_for_the_caller_and_for_a_gateways_client():
    wire = completed(instructions="a" * 5000 + "?").replace(b"?", b"\xff")
    mended = "a" * 5000 + "\ufffd"
    assert read(wire)[-1].response.data["instructions"] == mended
    assert relayed(wire).events[-1]["response"]["instructions"] == mended


def test_one_that_nests_too_deep_is_never_parsed():
    wire = completed(tools=["a" * 5000, 0]).replace(b"0]", b"[" * 200 + b"]" * 201)
    assert read(wire)[-1].response.data["tools"] is None


def test_the_limits_hold_for_the_rest_of_such_an_event():
    wire = completed(said("hi"), **ECHO)
    assert error_of(wire, limits=Limits(max_json_depth=5)).code == "max_json_depth"


def test_a_long_event_of_another_shape_is_parsed_whole():
    wire = event("created", response=ECHO, tags=["a"])
    assert read(wire, completed())[0].undecoded["response"] == ECHO
