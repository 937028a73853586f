"""Properties of the walls, over requests whose JSON text has been changed in any one place.

The server reads a usual request into Structs, which skip the walls and the check of each item.
So whatever such a request comes to must be what the same request comes to as ordinary JSON.
"""

import json
import random

import pytest

from jac_proto.errors import ModelError
from jac_proto.responses.server.body import UsualItem
from tests.gateway.support import THOUGHT, start
from tests.responses.server.support import Call
from tests.responses.support import call, said

MARK = "smuggled"
TEXT = {"type": "input_text", "text": "hi"}
FUNCTION = {"type": "function", "name": "f", "description": "d", "parameters": {}, "strict": True}
USUAL_ITEMS = [
    {"role": "developer", "content": "hi"},
    {"type": "message", "role": "user", "content": [TEXT]},
    said("a") | {"id": "msg_1", "status": "completed", "phase": "commentary"},
    THOUGHT | {"summary": [{"type": "summary_text", "text": "s"}]},
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "r"}]},
    {"type": "reasoning", "id": "rs_2", "summary": []},
    call("f", "{}", id="fc_1", namespace="n"),
    {"type": "function_call_output", "call_id": "call_1", "output": [TEXT]},
    {"type": "custom_tool_call", "call_id": "call_1", "name": "patch", "input": "x"},
    {"type": "custom_tool_call_output", "call_id": "call_1", "output": "ok"},
]
OTHER_ITEMS = [
    {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]},
    {"type": "additional_tools", "tools": [{"type": "custom", "name": "patch"}]},
    {"type": "configuration_update", "reasoning": {"effort": "low"}},
    {"type": "agent_message", "author": "a", "content": [TEXT]},
    {"type": "web_search_call", "id": "ws_1", "results": []},
]
USUAL_FIELDS = [
    {"tools": [FUNCTION]},
    {"instructions": "Be brief.", "service_tier": "auto"},
    {"reasoning": {"effort": "low"}, "text": {"format": {"type": "text"}}},
]
OTHER_FIELDS = [
    {"tools": [{"type": "namespace", "name": "n", "tools": [FUNCTION]}]},
    {"tools": [{"type": "web_search", "user_location": {"city": "Cork"}}]},
    {"tools": [FUNCTION], "tool_choice": {"type": "function", "name": "f"}},
    {"prompt_cache_options": {}, "stream_options": {}, "context_management": [{"type": "x"}]},
]


class Pairs(list):
    """A JSON object that may repeat a key."""


class Text(str):
    """JSON text that is written as it is."""


def written(value):
    if isinstance(value, Pairs):
        return "{" + ",".join(f"{json.dumps(key)}:{written(each)}" for key, each in value) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(written, value)) + "]"
    return value if isinstance(value, Text) else json.dumps(value)


def objects_in(value):
    """Each object in `value`, but for schemas, which may hold anything."""
    if isinstance(value, Pairs):
        yield value
        value = [each for key, each in value if key != "parameters"]
    for each in value if isinstance(value, list) else ():
        yield from objects_in(each)


def any_request(rng, items, fields):
    body = {"input": rng.choices(items, k=rng.randint(1, 3)), **rng.choice(fields)}
    return json.loads(json.dumps(body), object_pairs_hook=Pairs)


def insert(rng, pairs, key, value):
    pairs.insert(rng.randint(0, len(pairs)), (key, value))


def upstream_text(text, **settings):
    """What goes upstream for a request's text, or None if it is refused."""
    if not (client := Call(text.encode())).reply:
        assert client.status == 400
        return None
    try:
        return start(client.reply.request, public=False, **settings).next_attempt().operation.body
    except ModelError as error:
        assert (error.status, bool(error.param)) == (400, True)
        return None


seeds = pytest.mark.parametrize("seed", range(4))
UNLISTED = [
    *("x", "名", "file_id", "container_id", "server_url", "priority"),
    *("debug", "prompt", "extra_body", "ttl", "tags"),
]


@seeds
def test_a_key_that_is_not_listed_reaches_the_upstream_only_if_it_is_allowed(seed):
    rng, outcomes = random.Random(seed), set()
    for _ in range(400):
        body = any_request(rng, USUAL_ITEMS + OTHER_ITEMS, USUAL_FIELDS + OTHER_FIELDS)
        pairs = rng.choice([*objects_in(body)])
        in_other_cases = [change(key) for key, _ in pairs for change in (str.upper, str.title)]
        key, allowed = rng.choice(UNLISTED + in_other_cases), rng.choice(UNLISTED)
        insert(rng, pairs, key, rng.choice([MARK, [MARK], {"type": MARK}]))
        sent = upstream_text(written(body), allow=[allowed])
        outcomes.add(outcome := sent and MARK.encode() in sent)
        assert not outcome or key == allowed, written(body)
    assert outcomes == {None, False, True}  # It was refused, dropped and passed.


# Each of these is refused wherever its key is listed, so none may hide behind a harmless twin.
TWINS = {
    "type": ["mcp", "item_reference", "input_file", "function", "message"],
    "service_tier": ["priority"],
    "image_url": [f"http://a.example/{MARK}"],
    "reasoning": [{"mode": MARK}],
    "tools": [[{"type": MARK}]],
    "content": [[{"type": "input_file", "file_id": MARK}]],
    "output": [[{"type": "input_file", "file_id": MARK}]],
    "input": [[{"type": MARK}]],
}


@seeds
def test_a_repeated_key_goes_upstream_once_with_the_value_that_was_judged(seed):
    rng, outcomes = random.Random(seed), set()
    for _ in range(300):
        body = any_request(rng, USUAL_ITEMS + OTHER_ITEMS, USUAL_FIELDS + OTHER_FIELDS)
        places = [(pairs, key) for pairs in objects_in(body) for key, _ in pairs if key in TWINS]
        pairs, key = rng.choice(places)
        insert(rng, pairs, key, rng.choice(TWINS[key]))
        sent = upstream_text(text := written(body))
        without_repeats = upstream_text(json.dumps(json.loads(text)))
        assert json.loads(sent or "0") == json.loads(without_repeats or "0"), text
        outcomes.add(bool(sent))
        if sent:
            assert MARK.encode() not in sent and b"priority" not in sent, text
            for pairs in objects_in(json.loads(sent, object_pairs_hook=Pairs)):
                assert len({key.casefold() for key, _ in pairs}) == len(pairs), text
    assert outcomes == {False, True}


KEYS = [
    *("type", "id", "status", "role", "content", "phase", "text", "annotations", "logprobs"),
    *("call_id", "name", "namespace", "arguments", "input", "output", "summary"),
    *("encrypted_content", "description", "parameters", "strict", "x"),
]
VALUES = [
    *(None, True, 0, 1.5, "", "x", "侏\n", "\ud800", "[", "call_1", f"msg_{'0' * 32}_1"),
    *("user", "assistant", "message", "reasoning", "function_call", "output_text", "summary_text"),
    *([], ["x"], [None], [TEXT], [TEXT] * 9, [{"type": "summary_text", "text": "s"}], {}, TEXT),
    *map(Text, ['"\\x"', '"\\u12"', '"a\nb"', '"\\u0075ser"', ' "a" ', "[1,]", "01"]),
]


def forms_of(text):
    """What the upstream and a plain model are asked, or refused, and whether Structs held it."""
    if not (client := Call(text.encode())).reply:
        return (client.error["code"], client.error["param"]), False
    request = client.reply.request
    items = [item for each in request.as_read.own for item in each.read()]
    try:
        upstream = json.loads(start(request).next_attempt().operation.body)
    except ModelError as error:
        upstream = str(error)
    plain = request.conversation, request.tools, request.instructions, str(request.objection)
    raw = {name: value for name, value in request.raw.items() if name != "unusual"}
    return (upstream, plain, raw), any(isinstance(item, UsualItem) for item in items)


@seeds
def test_the_structs_agree_with_the_walls_and_with_the_reader_of_ordinary_json(seed):
    rng, held_by_structs = random.Random(seed), 0
    for _ in range(600):
        body = any_request(rng, USUAL_ITEMS, USUAL_FIELDS)
        pairs = rng.choice([*objects_in(body)])
        key, _ = pairs.pop(rng.randrange(len(pairs))) if rng.random() < 0.7 else (None, None)
        if rng.random() < 0.85:
            insert(rng, pairs, key or rng.choice(KEYS), rng.choice(VALUES))
        usual, structs = forms_of(written(body))
        # No Struct has this field, and the walls drop it because it is null.
        ordinary, unwanted = forms_of(written(Pairs([*body, ("unusual", None)])))
        assert (usual, unwanted) == (ordinary, False), written(body)
        held_by_structs += structs
    assert held_by_structs > 150
