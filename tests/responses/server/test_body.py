"""A request's long strings stay undecoded, and it means the same as if it had been parsed whole."""

import json

import pytest

from tests.gateway.support import start
from tests.responses.server.support import Call, make_site

PLACES = [
    b'{"input":"a","instructions":"%b"}',
    b'{"input":[{"type":"message","role":"user","content":"%b"}]}',
    b'{"input":[{"role":"user","content":[{"type":"input_text","text":"%b"}]}]}',
    b'{"input":[{"type":"function_call_output","call_id":"c","output":"%b"}]}',
    b'{"input":[{"type":"reasoning","summary":[{"type":"summary_text","text":"%b"}]}]}',
    b'{"input":"a","tools":[{"type":"function","name":"f","description":"%b"}]}',
    b'{"input":"a","tools":[{"type":"function","name":"f","parameters":{"title":"%b"}}]}',
]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("padding", [0, 100_000])
@pytest.mark.parametrize("bad", [b"\xff", b"\xe6\x81", b"\xed\xa0\x80", b"\n", b"\\x", b"\\u12"])
def test_a_string_that_is_not_utf_8_or_not_json_is_refused_however_long(place, padding, bad):
    call = Call(place % (b"a" * padding + bad + b"z" * padding))
    assert (call.reply, call.status, call.error["code"]) == (None, 400, "invalid_json")


def test_the_refusal_of_a_long_request_says_which_byte_is_bad():
    body = PLACES[0] % ("恐".encode() * 30_000 + b"\xff")
    position = body.index(b"\xff")
    assert f"byte {position} is not UTF-8" in Call(body).error["message"]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("shift", range(4))
def test_a_long_string_arrives_whole_wherever_its_characters_fall(place, shift):
    body = place % ("a" * shift + "🦖" * 20_000 + '\\"\\u00e9').encode()
    assert Call(body).reply.request.raw == json.loads(body)


@pytest.mark.parametrize("place", PLACES)
def test_half_an_emoji_is_kept(place):
    assert Call(place % b"\\ud83e").reply.request.raw == json.loads(place % b"\\ud83e")


def without_repeats(pairs):
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


@pytest.mark.parametrize(
    "fields",
    [
        '"input":"FIRST","input":"last"',
        '"input":[{"role":"user","content":"FIRST"}],"inp\\u0075t":"last"',
        '"input":"a","instructions":"FIRST","instructions":"last"',
        '"input":"a","text":{"FIRST":1},"text":{"verbosity":"FIRST","verbosity":"low"}',
        '"input":[{"type":"message","role":"user","content":"FIRST","content":"last"}]',
        '"input":[{"type":"FIRST","type":"message","role":"user","content":"last"}]',
        '"input":[{"type":"reasoning","role":"user","content":"last","type":"message"}]',
        '"input":[{"role":"user","content":[{"type":"input_text","text":"FIRST","text":"last"}]}]',
        '"input":"a","tools":[{"type":"FIRST","name":"f","type":"function"}]',
        '"input":"a","tools":[{"type":"function","name":"FIRST","name":"f"}]',
    ],
)
def test_of_a_repeated_key_only_the_last_reaches_a_model_or_an_upstream(fields):
    body = f"{{{fields}}}".encode()
    assert Call(body).reply.request.raw == json.loads(body)
    upstream = start(Call(body).reply.request).next_attempt().operation.body
    assert "FIRST" not in str(json.loads(upstream, object_pairs_hook=without_repeats))


def test_a_tool_that_begins_as_a_function_and_ends_as_another_type_is_the_other_type():
    body = b'{"input":"a","tools":[{"type":"function","name":"f","type":"web_search"}]}'
    assert Call(body).reply.request.tools == ()


@pytest.mark.parametrize(
    ("item", "param"),
    [
        ({"type": "message", "role": "user", "content": 7}, "content"),
        ({"role": "user", "content": [{"type": "input_text", "text": {}}]}, "content[0].text"),
        ({"type": "function_call_output", "call_id": "c", "output": None}, "output"),
        ({"type": "custom_tool_call", "call_id": "c", "name": "f", "input": []}, "input"),
    ],
)
def test_a_value_that_would_stay_undecoded_is_still_checked_for_its_type(item, param):
    call = Call({"input": [item]})
    assert (call.reply, call.error["param"]) == (None, f"input[0].{param}")


@pytest.mark.parametrize("parts", [1, 8, 9])
def test_the_values_in_usual_items_count_towards_max_json_items(parts):
    content = [{"type": "input_text", "text": "a"}] * parts
    body = {"input": [{"type": "message", "role": "user", "content": content}] * 10}
    values = 1 + 10 * (4 + 3 * parts)
    assert Call(body, make_site(max_json_items=values + 1)).reply
    assert Call(body, make_site(max_json_items=values - 1)).error["code"] == "max_json_items"


def test_a_schema_that_stays_undecoded_counts_towards_max_json_depth():
    schema = {"a": json.loads("[" * 6 + "]" * 6)}
    body = {"input": "a", "tools": [{"type": "function", "name": "f", "parameters": schema}]}
    assert Call(body, make_site(max_json_depth=10)).reply
    assert Call(body, make_site(max_json_depth=9)).error["code"] == "max_json_depth"
