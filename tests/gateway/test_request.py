import re

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jac_proto.errors import LocalProtocolError, ModelError
from jac_proto.gateway import Gateway
from jac_proto.limits import Limits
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
from tests.gateway.support import THOUGHT, request_for, saying, sent, upload, upstream_body, user
from tests.responses.support import call, said

PNG = b"\x89PNG\r\n\x1a\n"
ENCRYPTED_REASONING = "reasoning.encrypted_content"


def test_a_bare_request_asks_the_upstream_to_store_nothing_and_to_seal_its_reasoning():
    assert sent(user("hi")) == {
        "model": "m",
        "input": [{"type": "message", "role": "user", "content": "hi"}],
        "stream": True,
        "store": False,
        "include": [ENCRYPTED_REASONING],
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


def screenshot(number, size):
    image = Image(f"data:image/png;base64,{number:04}{'A' * size}")
    return ToolCall("look", {}, f"c{number}"), ToolResult(f"c{number}", "", False, (image,))


@pytest.mark.parametrize("count", [3, 4, 12])
def test_older_images_from_tools_become_notes_so_that_the_newest_fit(count):
    rounds = [item for number in range(count) for item in screenshot(number, 10_000)]
    body = sent(user("q"), *rounds, limits=Limits(max_body_size=37_000))
    outputs = [item["output"] for item in body["input"] if "output" in item]
    assert [output[0]["image_url"][22:26] for output in outputs[-3:]] == [
        f"{number:04}" for number in range(count - 3, count)
    ]
    assert all(note.startswith("[an image cannot go to the model") for note in outputs[:-3])


def test_an_image_that_the_user_has_just_sent_fails_its_turn_if_it_cannot_fit():
    with pytest.raises(ModelError, match=r"an image cannot go.*max_body_size"):
        sent(user(Image("data:," + "A" * 2000)), limits=Limits(max_body_size=1000))


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.sampled_from([0, 300, 3000, 90_000]), st.integers(1, 250)), max_size=25),
    st.integers(0, 6000),
)
def test_attachments_never_outgrow_a_request_that_has_room_for_their_notes(files, spare):
    def conversation(scale):
        uploads = [upload("名" * length, b"x" * max(size, scale)) for size, length in files]
        return *[user("see", each) for each in uploads], user("next")

    only_notes = sent(*conversation(90_000), limits=Limits(max_body_size=80_000))
    limit = len(encode_request(only_notes)) + spare
    assert len(encode_request(sent(*conversation(0), limits=Limits(max_body_size=limit)))) <= limit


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


extra_fields = st.dictionaries(
    st.sampled_from(["top_k", "min_p", "stop"]),
    st.none() | st.integers(-9, 9) | st.text(max_size=3),
)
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
    [{"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": "go"}],
    [{"type": "function_call_output", "name": "wait", "namespace": "agents", "output": "done"}],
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
    extra_fields,
    st.lists(st.sampled_from(ITEMS), min_size=1, max_size=4),
)
def test_a_responses_request_passes_untouched(fields, extra, groups):
    items = [item for group in groups for item in group]
    body = {**fields, **extra, "input": items, "model": "any", "store": False}
    passed = upstream_body(request_for(body), allow=["acme:note"])
    assert passed == body | {"model": "m", "stream": True}


def test_a_request_that_is_not_in_the_background_does_not_say_so():
    assert "background" not in upstream_body(request_for({"input": "hi", "background": False}))


def test_reasoning_is_sealed_for_a_history_that_we_keep():
    body = upstream_body(request_for({"input": "hi", "include": ["x"]}))
    assert (body["input"], body["store"], body["include"]) == (
        "hi",
        False,
        ["x", ENCRYPTED_REASONING],
    )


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
        upstream_body(request_for({"input": "hi", "model": "y"}), {"x": "y", "z": "z"})
    assert (caught.value.status, caught.value.code) == (404, "model_not_found")


@pytest.mark.parametrize(
    ("model", "options"),
    [("", {}), ([], {}), ([1], {}), ("m", {"input": "x"}), ("m", {"top_p": float("nan")})],
)
def test_bad_settings_are_refused_at_set_up(model, options):
    with pytest.raises(LocalProtocolError):
        Gateway(model, options=options)


@pytest.mark.parametrize("allow", [[""], ["mcp", None]])
def test_allow_takes_only_names(allow):
    with pytest.raises(LocalProtocolError, match="allow must be a list of names"):
        Gateway("m", allow=allow)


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


def test_a_changed_conversation_is_refused_if_it_lacks_part_of_the_input():
    body = saying({"type": "input_file", "file_url": "https://a.example/a.pdf"})
    request = request_for(body | {"top_logprobs": 2})
    changed = attrs.evolve(request, conversation=(user("first"), *request.conversation))
    assert upstream_body(request)["input"] == body["input"]
    with pytest.raises(ModelError, match="file_url"):
        upstream_body(changed)


def test_the_size_of_a_request_counts_its_values_wherever_they_are():
    measure = Gateway("m").measure
    few = measure(request_for({"input": "hi", "tools": TOOLS}))
    many = measure(request_for({"input": "hi", "unknown": {"a": [[0] * 50] * 50}}))
    assert few.json_values < 100 and many.json_values >= 2500
    assert (many.items, many.file_bytes) == (0, 0)


def test_the_size_of_a_request_counts_no_more_file_bytes_than_could_be_sent():
    request = ModelRequest(user="u", conversation=(user(upload("a", b"x" * 5000)),))
    assert Gateway("m").measure(request) == (0, 1, 5001)
    assert Gateway("m", limits=Limits(max_body_size=1000)).measure(request).file_bytes == 1000
