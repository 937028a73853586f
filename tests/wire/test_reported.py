"""A server may shape a field that we only report in its own way."""

import json

import pytest

from jac_proto import AssistantChunk, AssistantDone, ErrorMessage, ToolSpec, Usage
from jac_proto.limits import DEFAULT_LIMITS
from jac_proto.wire import codec
from tests.session.peers import KEY, ByteServer, RawServer
from tests.wire.samples import REPORTED, SAMPLES

ODD = [True, -1, 1.5, 10**30, "", "\ud83e", [], [1, None, {}], {}, {"\ud83e": {"name": []}}]


def decode(type, **fields):
    return codec.decode(json.dumps({"type": type, **fields}), DEFAULT_LIMITS)


@pytest.mark.parametrize("type, name", [(t, name) for t in REPORTED for name in REPORTED[t]])
def test_no_shape_is_malformed_or_costs_another_field(type, name):
    value, fields = SAMPLES[type]
    for odd in ODD:
        inner = [dict.fromkeys(fields[name], odd)] if isinstance(fields.get(name), dict) else []
        for given in odd, *inner:
            read = decode(type, **fields | {name: given})
            others = fields.keys() - {name, "delta"}
            assert all(getattr(read, other) == getattr(value, other) for other in others)


@pytest.mark.parametrize(
    "accepted, names, count",
    [
        (["a", "b"], ("a", "b"), 2),
        ([{"name": "a"}, {"type": "function", "function": {"name": "b"}}, 3], ("a", "b"), 2),
        ({"a": {}, "b": False}, ("a",), 1),
        (2, ("a", "b"), 2),
        (1, (), 1),
        ("all", (), 0),
    ],
)
def test_accepted_tools_may_be_names_objects_or_a_count(accepted, names, count):
    raw = RawServer(tools=[ToolSpec("a"), ToolSpec("b")])
    raw.send("session.ready", accepted_tools=accepted)
    assert (raw.session.ready.accepted_tools, raw.session.ready.accepted_count) == (names, count)


@pytest.mark.parametrize("caps", [[{"name": "a"}, 1], "a"])
def test_capabilities_may_be_objects_or_one_name(caps):
    assert decode("session.ready", server_caps=caps).server_caps == ["a"]


@pytest.mark.parametrize(
    "fields",
    [
        {"error": {"code": 4302, "message": "deep", "type": "x"}},
        {"code": 4302.0, "error": "deep"},
        {"code": 4302, "message": None, "error": {"code": "loop", "message": "deep"}},
        {"data": {"error": {"code": 4302, "message": "deep"}}},
    ],
)
def test_an_errors_fields_may_be_nested(fields):
    assert decode("error", **fields) == ErrorMessage(4302, "deep")


def test_a_nested_error_ends_what_a_flat_one_does_and_shows_no_key():
    raw = RawServer().accept()
    turn = raw.turn()
    raw.send("error", error={"code": 4302, "message": "deep"})
    assert (turn.error.code, turn.error.message, raw.ours.closed) == (4302, "deep", None)
    raw = ByteServer().accept()
    raw.send("error", error={"code": 4002, "message": {"key": KEY}})
    assert raw.ours.closed.cause.code == 4002 and KEY not in str(raw.ours.closed.cause)


def test_what_can_be_read_is_kept():
    usage = {"input_tokens": 3.0, "output_tokens": "2", "thinking_tokens": {}}
    assert decode("assistant.done", usage=usage, stats=[]) == AssistantDone(Usage(3, 2))
    delta = {"content": "a", "thinking": {}, "tool_calls": {"index": 0}}
    assert decode("assistant.chunk", seq="x", delta=delta) == AssistantChunk("a")
    assert decode("session.ready", session_id=7).session_id == "7"
    assert decode("file.cancel", transfer_id=1, reason={"code": 7}).reason == '{"code":7}'
