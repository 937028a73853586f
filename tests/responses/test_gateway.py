import pytest

from jac_proto.errors import ConnectionLost, ModelError
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.model import (
    Finish,
    Image,
    Memo,
    Message,
    ModelRequest,
    Module,
    StoredFile,
    Thinking,
    ToolCall,
    ToolCallDelta,
    ToolResult,
    ToolSpec,
    Usage,
)
from jac_proto.responses import encode_request
from jac_proto.responses.gateway import Translator, has_files, upstream_request
from tests.responses.support import USAGE, call, completed, delta, error_of, event, read, said

PNG = b"\x89PNG\r\n\x1a\n"
THOUGHT = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "opaque"}


def user(*content):
    return Message("user", content)


def upload(name, data):
    return StoredFile(name, len(data or b""), "", data=data)


def sent(*conversation, fixed=(), limits=DEFAULT_LIMITS, **fields):
    request = ModelRequest(user="u", conversation=conversation, **fields)
    return upstream_request(request, dict(fixed), lambda file: file.data, limits)


def outputs(*wire):
    return list(Translator(DEFAULT_LIMITS).outputs(read(*wire)))


def after_failure(error):
    given = []
    try:
        given.extend(Translator(DEFAULT_LIMITS).failure(error))
    except ModelError as raised:
        given.append(str(raised))
    return given


def test_a_bare_request_asks_for_nothing_more():
    assert sent(user("hi"), fixed={"model": "m"}) == {
        "model": "m",
        "input": [{"type": "message", "role": "user", "content": "hi"}],
        "stream": True,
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


def test_effort_carries_over_and_asks_for_a_summary_if_there_is_thinking():
    assert sent(effort="high", depth=8)["reasoning"] == {"effort": "high", "summary": "auto"}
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
        fixed={"model": "m", "max_output_tokens": 10, "temperature": None, "reasoning": None},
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
    assert has_files(ModelRequest(user="u", conversation=(message,)))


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
    with pytest.raises(ModelError, match=f"bad.bin.*{words}"):
        sent(message, limits=limits)
    assert words in sent(message, user("next"), limits=limits)["input"][0]["content"]


def test_the_newest_uploads_have_the_room_and_each_use_counts():
    old, new = upload("old", b"x" * 400), upload("new", b"y" * 400)
    items = sent(user(old), user(new), user(new), limits=Limits(max_body_size=1300))["input"]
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


def test_text_thinking_and_usage_carry_back():
    summary = [event("reasoning_summary_text.delta", delta="s", summary_index=i) for i in (0, 0, 1)]
    assert outputs(*summary, delta("hi", output_index=1), completed(usage=USAGE))[:5] == [
        *(Thinking("s"), Thinking("s"), Thinking("\n\ns"), "hi", Usage(12, 356))
    ]


def test_a_call_is_previewed_and_given_only_when_the_response_is_complete():
    assert outputs(
        event("output_item.added", output_index=3, item=call("f", "")),
        event("function_call_arguments.delta", output_index=3, delta='{"a":1}'),
        completed(call("f", '{"a":1}')),
    ) == [
        ToolCallDelta(0, "", "f", "call_1"),
        ToolCallDelta(0, '{"a":1}'),
        ToolCall("f", {"a": 1}, "call_1"),
    ]
    cut = event("incomplete", response={"output": [call("f", "{}")]})
    assert outputs(cut) == [Finish("length")]


@pytest.mark.parametrize("item", [call("f", "[]"), call("f", "{}", status="in_progress")])
def test_a_call_that_cannot_be_run_fails_the_reply(item):
    with pytest.raises(ModelError, match="upstream"):
        outputs(completed(item))


def test_reasoning_goes_back_unchanged_in_front_of_what_it_led_to():
    second = THOUGHT | {"id": "rs_2"}
    text, memo, *calls = outputs(
        completed(
            {"type": "web_search_call"},
            THOUGHT,
            said("so") | {"id": "msg_1"},
            second,
            call("f", "{}", id="fc_1"),
            call("g", "{}", "call_2"),
        )
    )
    items = sent(user("q"), Message("assistant", (text,)), memo, *calls)["input"][1:]
    assert [item.get("id") for item in items] == ["rs_1", "msg_1", "rs_2", "fc_1", None]
    assert (items[0], items[2], items[1]["content"][0]["text"]) == (THOUGHT, second, "so")


def test_another_models_memo_is_left_out():
    assert len(sent(user("q"), Memo({"other": 1}))["input"]) == 1


def test_an_upstream_failure_is_told_without_its_address_or_key():
    assert after_failure(ConnectionLost("cannot connect to 10.0.0.1")) == [
        "the upstream server cannot be reached"
    ]
    assert after_failure(error_of(b"bad key sk-ab***yz", status=401)) == [
        "the upstream server refused the gateway (HTTP 401)"
    ]
    failed = event("failed", response={"error": {"message": "too long"}, "usage": USAGE})
    assert after_failure(error_of(failed)) == [
        *(Usage(12, 356), "upstream: the response failed: too long")
    ]


def test_a_content_filter_is_a_reason_to_finish():
    filtered = event("incomplete", response={"incomplete_details": {"reason": "content_filter"}})
    assert after_failure(error_of(filtered)) == [Finish("content_filter")]
