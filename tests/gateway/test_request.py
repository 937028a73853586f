import re

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jac_proto.errors import LocalProtocolError, ModelError
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.model import (
    Image,
    Memo,
    Message,
    ModelRequest,
    Module,
    ToolCall,
    ToolResult,
    ToolSpec,
)
from jac_proto.responses import encode_request
from tests.gateway.support import THOUGHT, upstream_body, request_for, sent, upload, user
from tests.responses.support import call, said

PNG = b"\x89PNG\r\n\x1a\n"
SEALED = "reasoning.encrypted_content"


def test_a_bare_request_asks_the_upstream_to_store_nothing_and_to_seal_its_reasoning():
    assert sent(user("hi")) == {
        "model": "m",
        "input": [{"type": "message", "role": "user", "content": "hi"}],
        "stream": True,
        "store": False,
        "include": [SEALED],
    }


def test_history_and_tools_carry_over():
    request = sent(
        user("q"),
        Message("assistant", ("a",)),
        ToolCall("f", {}, "c"),
        ToolResult("c", "no", is_error=True),
        tools=(ToolSpec("f"),),
    )
    assert [item.get("role") or item["type"] for item in request["input"]] == [
        *("user", "assistant", "function_call", "function_call_output")
    ]
    assert request["input"][3]["output"] == "Error: no"
    assert request["tools"][0]["name"] == "f"


def test_effort_carries_over_and_asks_for_a_summary_if_anyone_will_see_it():
    assert sent(effort="high", depth=8)["reasoning"] == {"effort": "high", "summary": "auto"}
    assert sent(effort="high", shows_thinking=False)["reasoning"] == {"effort": "high"}
    assert sent(effort="minimal", depth=0)["reasoning"] == {"effort": "minimal"}


def test_the_environment_and_modules_join_the_instructions():
    request = sent(
        instructions="Be brief.",
        environment={"os": "linux"},
        modules=(Module('a".py', "x = 1", "python"),),
    )
    assert request["instructions"] == (
        'Be brief.\n\n<environment>\n{"os":"linux"}\n</environment>\n\n'
        '<module name="a\\".py" language="python">\nx = 1\n</module>'
    )


def test_the_operators_fields_win_over_the_clients():
    request = sent(
        options={"temperature": 2, "top_p": 0.5, "max_output_tokens": 9999},
        effort="low",
        fixed={
            "max_output_tokens": 10,
            "temperature": None,
            "reasoning": None,
            "include": None,
            "store": None,
        },
    )
    assert request == {"model": "m", "input": [], "stream": True} | {
        **{"top_p": 0.5, "max_output_tokens": 10}
    }


def test_uploads_become_images_and_text():
    message = user(
        "see", upload("a.png", PNG), upload("b.txt", "\ufeff侏".encode()), Image("data:,")
    )
    _, image, text, by_url = sent(message)["input"][0]["content"]
    assert image["image_url"] == "data:image/png;base64,iVBORw0KGgo="
    assert text["text"] == '<file name="b.txt">\n侏\n</file>'
    assert by_url["image_url"] == "data:,"
    assert is_slow(ModelRequest(user="u", conversation=(message,)))


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"\xff\xfe", "neither"),
        (b"a\0", "neither"),
        (None, "no longer"),
        (b"x" * 1001, "max_body_size"),
    ],
)
def test_an_upload_that_cannot_go_fails_its_own_turn_and_no_later_one(data, words):
    message, limits = user(upload("bad.bin", data)), Limits(max_body_size=1000)
    with pytest.raises(ModelError, match=f"bad.bin.*{words}") as caught:
        sent(message, limits=limits)
    assert caught.value.rejects_input
    assert words in sent(message, user("next"), limits=limits)["input"][0]["content"]


def test_the_newest_uploads_have_the_room_and_each_use_counts():
    old, new = upload("old", b"x" * 400), upload("new", b"y" * 400)
    items = sent(user(old), user(new), user(new), limits=Limits(max_body_size=1400))["input"]
    assert ["max_body_size" in item["content"] for item in items] == [True, False, False]


@pytest.mark.parametrize(
    ("data", "text"),
    [(PNG + bytes(8000), ""), (b'"' * 6000, ""), (b"x" * 6000, "y" * 6000)],
    ids=["base64", "escapes", "the rest of the request"],
)
def test_an_upload_counts_as_it_is_sent_or_it_would_fail_every_later_turn(data, text):
    limits, first = Limits(max_body_size=10_000), user(text, upload("a", data))
    with pytest.raises(ModelError, match="max_body_size"):
        sent(first, limits=limits)
    assert len(encode_request(sent(first, user("next"), limits=limits))) <= 10_000


def test_a_pdf_goes_as_a_file():
    [part] = sent(user(upload("a.pdf", b"%PDF-1.7")))["input"][0]["content"]
    data = "data:application/pdf;base64,JVBERi0xLjc="
    assert part == {"type": "input_file", "filename": "a.pdf", "file_data": data}


def test_what_a_tool_attached_goes_in_its_output_and_never_fails_the_reply():
    files = upload("a.png", PNG), upload("b.txt", b"hi"), upload("c.bin", b"\0"), Image("data:,")
    items = sent(user("q"), ToolCall("f", {}, "c"), ToolResult("c", "see", False, files))["input"]
    text, *images = items[2]["output"]
    assert text["text"].startswith(
        'see\n\n<file name="b.txt">\nhi\n</file>\n\n[the attachment c.bin'
    )
    assert [part["image_url"][:10] for part in images] == ["data:image", "data:,"]


def test_unusual_tool_names_become_distinct_usual_ones():
    names = ["查询化石", "查询矿物", "fs.read", "fs_read", "x" * 65, "x" * 66]
    body = sent(ToolCall("fs.read", {}, "c"), tools=tuple(map(ToolSpec, names)))
    given = [tool["name"] for tool in body["tools"]]
    assert all(re.fullmatch("[a-zA-Z0-9_-]{1,64}", name) for name in given)
    assert (len(set(given)), given[3], body["input"][0]["name"]) == (6, "fs_read", given[2])


def test_another_models_memo_is_left_out():
    assert len(sent(user("q"), Memo({"other": 1}))["input"]) == 1


def test_the_operators_tools_join_the_clients():
    body = sent(tools=(ToolSpec("f"),), fixed={"tools": [{"type": "web_search"}]})
    assert [tool["type"] for tool in body["tools"]] == ["function", "web_search"]


values = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("x"), inner),
    max_leaves=3,
)
unknown = st.dictionaries(st.sampled_from(["x_a", "top_k", "名"]), values, max_size=2)
ITEMS = [
    [{"role": "developer", "content": "be brief"}],
    [said("wait") | {"phase": "commentary", "id": "msg_1"}],
    [{"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": "AA"}}]}],
    [THOUGHT, call("f", '{"a": 1}', id="fc_1", namespace="n")],
    [call("f", "{}"), {"type": "function_call_output", "call_id": "call_1", "output": "ok"}],
    [{"type": "custom_tool_call", "call_id": "c", "name": "patch", "input": "*** x"}],
    [{"type": "web_search_call", "id": "ws", "action": {"url": "https://a.example"}}],
    [{"type": "compaction", "encrypted_content": "theirs"}],
    [{"type": "acme:note", "text": "x"}],
]
TOOLS = [
    {"type": "function", "name": "fs.read", "strict": True, "parameters": {"file_id": "x"}},
    {"type": "custom", "name": "patch", "format": {"type": "text"}},
    {"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f"}]},
    {"type": "web_search"},
]
FIELDS = {
    "instructions": st.text(max_size=3),
    "reasoning": st.just({"effort": "max", "summary": "detailed", "context": "all"}),
    "include": st.just(["message.output_text.logprobs"]),
    "text": st.just({"verbosity": "low"}),
    "top_logprobs": st.integers(0, 5),
    "service_tier": st.just("auto"),
    "metadata": st.just({"file_id": "x"}),
    "temperature": st.sampled_from([None, 0, 0.5]),
    "tools": st.lists(st.sampled_from(TOOLS), unique_by=id),
}


@settings(max_examples=60)
@given(
    st.fixed_dictionaries({}, optional=FIELDS),
    unknown,
    st.lists(st.tuples(st.sampled_from(ITEMS), unknown), min_size=1, max_size=4),
)
def test_a_responses_request_passes_untouched(fields, extra, groups):
    items = [item | more for group, more in groups for item in group]
    body = {**fields, **extra, "input": items, "model": "any", "store": False}
    assert upstream_body(request_for(body)) == body | {"model": "m", "stream": True}


def test_reasoning_is_sealed_for_a_history_that_we_keep():
    body = upstream_body(request_for({"input": "hi", "include": ["x"]}))
    assert (body["input"], body["store"], body["include"]) == ("hi", False, ["x", SEALED])


def test_reasoning_never_goes_back_as_a_bare_id():
    bare = {"type": "reasoning", "id": "rs_1", "summary": []}
    body = upstream_body(request_for({"input": [bare, said("a") | {"id": "msg_1"}]}))
    assert body["input"] == [said("a")]


def test_what_a_wrapping_model_changes_goes_upstream_and_the_rest_is_not_lost():
    body = {"input": [THOUGHT, said("a")], "tools": TOOLS, "top_k": 1, "seed": 2, "store": False}
    request = request_for(body | {"reasoning": {"effort": "high", "summary": "auto"}})
    changes = {"instructions": "Be brief.", "effort": "low", "options": {"seed": 3}}
    expected = {"instructions": "Be brief.", "reasoning": {"effort": "low", "summary": "auto"}}
    del body["top_k"]
    assert upstream_body(attrs.evolve(request, **changes)) == {
        **body,
        **expected,
        **{"seed": 3, "model": "m", "stream": True},
    }
    redacted = upstream_body(attrs.evolve(request, conversation=(user("***"),), tools=()))
    assert ([item["content"] for item in redacted["input"]], "tools" in redacted) == (
        ["***"],
        False,
    )


@pytest.mark.parametrize(
    ("models", "wanted", "chosen"),
    [("m", "other", "m"), (["a", "b"], "b", "b"), (["a", "b"], None, "a"), ({"x": "y"}, "z", "y")],
)
def test_the_requests_model_only_selects(models, wanted, chosen):
    assert upstream_body(request_for({"input": "hi", "model": wanted}), models)["model"] == chosen


def test_a_model_that_is_not_on_offer_is_refused_by_name():
    with pytest.raises(ModelError, match="'y'; choose one of: x, z") as caught:
        plan(request_for({"input": "hi", "model": "y"}), {"x": "y", "z": "z"})
    assert (caught.value.status, caught.value.code) == (404, "model_not_found")


@pytest.mark.parametrize(
    ("model", "options"),
    [("", {}), ([], {}), ([1], {}), ("m", {"input": "x"}), ("m", {"top_p": float("nan")})],
)
def test_bad_settings_are_refused_at_set_up(model, options):
    with pytest.raises(LocalProtocolError):
        Policy(model, options, (), DEFAULT_LIMITS)


def test_an_upstream_that_cannot_seal_is_asked_again_without_and_then_never():
    policy = Policy("m", {}, (), DEFAULT_LIMITS)
    request = ModelRequest(user="u", conversation=(user("hi"),))
    body = policy.upstream_body(request, None)
    assert policy.simpler(body, ModelError("too long", status=400)) is None
    assert policy.simpler(body, ModelError("encrypted", status=500)) is None
    refusal = ModelError("not supported with this model", status=400, param="include")
    simpler = policy.simpler(body, refusal)
    assert "include" not in simpler and policy.simpler(simpler, refusal) is None
    assert policy.upstream_body(request, None) == body  # One user's refusal proves nothing.
    policy.learn(body, simpler)
    assert policy.upstream_body(request, None) == simpler


def test_reasoning_that_another_provider_sealed_is_left_out_when_refused():
    policy = Policy("m", {}, (), DEFAULT_LIMITS)
    refusal = ModelError("no", status=400, code="invalid_encrypted_content")
    simpler = policy.simpler({"input": [THOUGHT, said("a") | {"id": "msg_1"}]}, refusal)
    assert simpler == {"input": [said("a")]}
    assert policy.simpler(simpler, refusal) is None


def test_the_tools_that_a_wrapping_model_leaves_alone_keep_their_form():
    look, wipe = ({"type": "function", "name": name, "strict": True} for name in ("look", "wipe"))
    patch, spaced = {"type": "custom", "name": "patch"}, {"type": "namespace", "name": "fs"}
    late = {"type": "additional_tools", "role": "developer"}
    tools = [patch, spaced | {"tools": [look, wipe]}, {"type": "web_search"}]
    tools.append({"type": "namespace", "name": "db", "tools": [wipe]})
    request = request_for({"input": [late | {"tools": [look, wipe]}, said("a")], "tools": tools})
    safe = [tool for tool in request.tools if "wipe" not in tool.name]
    changed = attrs.evolve(request, tools=(*safe, ToolSpec("ours", "")))
    for each in (changed, attrs.evolve(changed, conversation=(user("b"),))):
        body = upstream_body(each)
        assert body["tools"][:2] == [patch, spaced | {"tools": [look]}]
        assert [tool["name"] for tool in body["tools"][2:]] == ["ours"]
        assert body["input"][0] == late | {"tools": [look]}


def test_a_request_with_many_values_anywhere_is_planned_off_the_event_loop():
    assert not is_slow(request_for({"input": "hi", "tools": TOOLS}))
    assert is_slow(request_for({"input": "hi", "unknown": {"a": [[0] * 50] * 50}}))
