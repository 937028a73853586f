import json

import pytest

from jac_proto.errors import LimitExceeded
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.model import Usage
from jac_proto.wire import codec
from jac_proto.wire.codec import Malformed, encode
from jac_proto.wire.messages import (
    MESSAGES,
    AssistantChunk,
    AssistantDone,
    SessionEnd,
    ToolOutput,
    Unknown,
)
from tests.wire.samples import REPORTED, SAMPLES

REQUIRED = {
    "session.history": ["text"],
    "session.resume": ["resume_token", "received"],
    "session.resumed": ["received"],
    "session.ack": ["received"],
    "user.message": ["content"],
    "tool.call": ["call_id", "name"],
    "tool.output": ["call_id"],
    "file.offer": ["transfer_id", "name", "size"],
    "file.accept": ["transfer_id", "credit"],
    "file.reject": ["transfer_id"],
    "file.data": ["transfer_id", "offset", "data"],
    "file.ack": ["transfer_id", "offset", "credit"],
    "file.complete": ["transfer_id", "sha256"],
    "file.cancel": ["transfer_id"],
}
each_type = pytest.mark.parametrize("type", SAMPLES)


def decode(message):
    return codec.decode(
        message if isinstance(message, str) else json.dumps(message), DEFAULT_LIMITS
    )


def test_there_is_a_sample_of_every_message():
    assert SAMPLES.keys() == {rule.name for rule in MESSAGES.values()}


@each_type
def test_a_message_is_written_exactly(type):
    value, fields = SAMPLES[type]
    assert json.loads(encode(value)) == {"type": type, **fields}
    assert value.raw is None


@each_type
@pytest.mark.parametrize(
    "extra", [{}, {"new": {"tool_calls": 1}}, {"\ud83e": "\ud83e"}, {"x": 1, "y": None}]
)
def test_unknown_fields_change_nothing_and_stay_reachable(type, extra):
    value, fields = SAMPLES[type]
    text = json.dumps({**extra, **fields, "type": type})
    assert (decode(text), decode(text).raw) == (value, text)


@each_type
def test_a_null_means_the_default_and_only_what_is_needed_is_required(type):
    fields = {"type": type, **SAMPLES[type][1]}
    for name in SAMPLES[type][1]:
        without, null = {k: v for k, v in fields.items() if k != name}, {**fields, name: None}
        if name not in REQUIRED.get(type, ()):
            assert decode(without) == decode(null)
            continue
        for message in (without, null):
            with pytest.raises(Malformed, match=f"{type}.*{name}"):
                decode(message)


@each_type
def test_a_field_of_the_wrong_type_is_named(type):
    for name in SAMPLES[type][1].keys() - {"output", *REPORTED.get(type, ())}:
        with pytest.raises(Malformed, match=name):
            decode({"type": type, **SAMPLES[type][1], name: 1.5})


def test_nulls_inside_declared_objects_are_defaults_but_a_users_own_stay():
    function = {"name": "dig", "description": None, "parameters": {"default": None}}
    declare = decode({"type": "session.declare", "tools": [{"type": None, "function": function}]})
    spec = declare.tools[0].spec
    assert (spec.description, spec.parameters) == ("", {"default": None})


def test_another_message_may_use_the_names_of_a_chunks_fields():
    end = {"type": "session.end", "delta": {"tool_calls": []}}
    assert decode(end) == decode(end | {"seq": "x"}) == SessionEnd()
    assert decode(end | {"type": "x.new"}).type == "x.new"


def test_none_is_left_out_except_as_a_tools_output():
    assert encode(SessionEnd()) == b'{"type":"session.end"}'
    assert encode(ToolOutput("a")) == b'{"type":"tool.output","call_id":"a","output":null}'


@pytest.mark.parametrize("value", [AssistantChunk("a\ud83e"), ToolOutput("\udd96", {"\ud83e": 1})])
def test_a_lone_surrogate_travels_escaped(value):
    assert decode(encode(value).decode("ascii")) == value


def test_an_unknown_type_is_a_value():
    assert decode('{"type":"x"}') == Unknown("x", '{"type":"x"}')


@pytest.mark.parametrize(
    "text",
    [
        "",
        "null",
        '{"type":1}',
        '{"seq":1}',
        '{"type":"turn.cancel"} x',
        '{"type":"tool.output","call_id":"a","output":NaN}',
        '{"type":"tool.output","call_id":"a","output":1e999}',
        '{"type":"file.ack","transfer_id":4294967296,"offset":0,"credit":0}',
        '{"type":"file.ack","transfer_id":1,"offset":-1,"credit":0}',
        '{"type":"file.data","transfer_id":1,"offset":0,"data":"not base64"}',
        '{"type":"file.data","transfer_id":1,"offset":0,"data":"\\ud83e"}',
    ],
)
def test_what_is_no_message_is_malformed(text):
    with pytest.raises(Malformed):
        decode(text)


@pytest.mark.parametrize("type", ["assistant.chunk", "tool.call", "x"])
def test_endless_nesting_is_refused_by_name(type):
    with pytest.raises(LimitExceeded, match="max_json_depth"):
        decode(f'{{"type":"{type}","a":' + "[" * 100_000)


def test_no_repr_shows_a_token():
    for type in "file.offer", "file.accept", "session.ready", "session.resume":
        shown = repr(decode({"type": type, **SAMPLES[type][1]}))
        assert "'t'" not in shown and '"t"' not in shown


def test_an_unknown_type_with_a_lone_surrogate_is_still_no_error():
    text = '{"type":"x\\ud83e"}'
    assert (decode(text).type, decode(text).raw) == ("x\ud83e", text)


def test_only_what_a_long_chunk_builds_counts_as_items():
    limits, start = Limits(max_json_items=10), '{"type":"assistant.chunk","delta":'
    assert codec.decode(start + '{"content":"a,b,c"}}', limits).content == "a,b,c"
    with pytest.raises(LimitExceeded, match="max_json_items"):
        codec.decode(start + '{"tool_calls":[' + "{}," * 10 + "{}]}}", limits)


@pytest.mark.parametrize("cached", [0, 2])
def test_usage_has_cached_tokens_on_the_wire_only_if_there_are_some(cached):
    usage = json.loads(encode(AssistantDone(Usage(3, 4, 1, cached))))["usage"]
    guides = {"input_tokens": 3, "output_tokens": 4, "thinking_tokens": 1}
    assert usage == guides | ({"cached_tokens": 2} if cached else {})
