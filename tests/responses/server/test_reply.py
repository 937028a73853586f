import enum
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jac_proto.errors import LocalProtocolError, ModelError
from jac_proto.model import Finish, Memo, SendFile, Thinking, ToolCall, ToolCallDelta, Usage
from jac_proto.responses import Finished, Response
from jac_proto.responses.events import Delta
from tests.responses.server.support import WEATHER, Call, make_site, validate
from tests.responses.support import said

PLAIN = {"input": "hi"}
STREAM = {"input": "hi", "stream": True}
THINK = {**STREAM, "reasoning": {"effort": "low"}}
ITEM = {"type": "web_search_call"}
CALL_ITEM = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
EVERYTHING = [
    *[Thinking("h"), Thinking("m"), "a", "b", Memo({"k": 1})],
    *[ToolCallDelta(0, "{"), ToolCall("weather", {"at": "北京"}), Usage(1, 2, 1), Usage(3, 4)],
]


def deltas(call):
    return [e["delta"] for e in call.events if e["type"] == "response.output_text.delta"]


def text_of(response):
    return response["output"][-1]["content"][0]["text"]


def test_a_stream_has_the_whole_lifecycle_and_ends_with_done():
    call = Call(THINK).answer(*EVERYTHING)
    assert call.types == [
        *["created", "in_progress"],
        *["output_item.added", "reasoning_summary_part.added"],
        *["reasoning_summary_text.delta"] * 2,
        *["reasoning_summary_text.done", "reasoning_summary_part.done", "output_item.done"],
        *["output_item.added", "content_part.added"],
        *["output_text.delta"] * 2,
        *["output_text.done", "content_part.done", "output_item.done"],
        *["output_item.added", "function_call_arguments.delta"],
        *["function_call_arguments.done", "output_item.done"],
        "completed",
    ]
    assert call.body.endswith(b"\n\ndata: [DONE]\n\n")
    assert call.exchange.done
    assert not call.reply.active


def test_the_final_response_holds_the_items_that_were_streamed():
    events = Call(THINK).answer(*EVERYTHING).events
    response = events[-1]["response"]
    thinking, message, call = output = response["output"]
    assert output == [e["item"] for e in events if e["type"] == "response.output_item.done"]
    assert all(e["item_id"] == output[e["output_index"]]["id"] for e in events if "item_id" in e)
    assert (thinking["summary"][0]["text"], message["content"][0]["text"]) == ("hm", "ab")
    assert (call["name"], json.loads(call["arguments"])) == ("weather", {"at": "北京"})
    assert response["usage"] == {
        "input_tokens": 4,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": 6,
        "output_tokens_details": {"reasoning_tokens": 1},
        "total_tokens": 10,
    }
    assert response["created_at"] == response["completed_at"] == 1_700_000_000


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"reasoning": {"effort": "minimal", "summary": "auto"}, "instructions": "x", "model": "m"},
        {"tools": [{**WEATHER, "strict": True}], "tool_choice": WEATHER, "max_tool_calls": 1},
        {"tools": [WEATHER], "tool_choice": {"type": "allowed_tools", "tools": [WEATHER]}},
        {"text": {"format": {"type": "json_schema", "name": "n", "schema": {"type": "object"}}}},
        {"text": {"format": {"type": "json_object"}}, "temperature": 0, "metadata": {"a": "b"}},
        {"text": {"verbosity": "low"}, "store": False, "parallel_tool_calls": False},
    ],
)
def test_all_that_we_write_fits_the_open_responses_schema(shared_data, fields, stream):
    body = {"input": "hi", "stream": stream, **fields}
    for outputs in (EVERYTHING, ["cut", Finish("length")], []):
        call = Call(body).answer(*outputs)
        for value in call.events if stream else [call.json]:
            validate(shared_data, value)


def test_a_failure_after_the_200_is_an_error_event_and_a_failed_response(shared_data):
    call = Call(STREAM).add("so far")
    call.reply.fail("out of fossils", 0)
    *_, error, failed = call.events
    assert (error["type"], error["error"]["message"]) == ("error", "out of fossils")
    assert failed["response"]["error"] == {"code": "model_error", "message": "out of fossils"}
    assert text_of(failed["response"]) == "so far"
    assert failed["response"]["output"][0]["status"] == "incomplete"
    assert call.body.endswith(b"data: [DONE]\n\n")
    for event in call.events:
        validate(shared_data, event)


def test_an_unstreamed_failure_is_a_500():
    call = Call(PLAIN).add("so far")
    assert (call.status, call.exchange.pending, call.exchange.next_deadline()) == (None, 0, None)
    call.reply.fail("out of fossils", 0)
    assert (call.status, call.error["type"]) == (500, "server_error")
    assert call.error["message"] == "out of fossils"


@pytest.mark.parametrize(
    ("finish", "reason"), [("length", "max_output_tokens"), ("content_filter", "content_filter")]
)
def test_a_reply_cut_short_is_incomplete(finish, reason):
    last = Call(STREAM).answer("a", Finish(finish)).events[-1]
    assert last["type"] == "response.incomplete"
    assert last["response"]["incomplete_details"] == {"reason": reason}
    assert last["response"]["output"][0]["status"] == "incomplete"


def test_thinking_is_shown_only_to_a_request_that_has_reasoning():
    output = Call(PLAIN).answer("a", Thinking("secret"), "b").json["output"]
    assert [item["content"][0]["text"] for item in output] == ["ab"]


def test_a_preview_alone_is_never_shown_as_a_call():
    assert Call(PLAIN).answer(ToolCallDelta(0, "{}", "weather", "c1")).json["output"] == []


@pytest.mark.parametrize("made", [ToolCall("f"), CALL_ITEM], ids=["call", "item"])
def test_a_call_is_held_until_the_model_ends_and_the_stream_stays_alive_meanwhile(made):
    call = Call(STREAM).add("a")
    for now in (5, 10, 15):
        call.reply.add(made, now)
    assert b"function_call" not in call.body
    call.exchange.handle_timer(25)
    assert (call.types[-1], b"function_call" in call.body) == ("in_progress", False)
    output = call.answer("b").events[-1]["response"]["output"]
    assert [item["type"] for item in output[-4:]] == ["message", *["function_call"] * 3]


@pytest.mark.parametrize("kind", ["custom_tool_call", "apply_patch_call", "shell_call"])
def test_every_kind_of_call_item_is_withheld_from_a_reply_cut_short(kind):
    assert (
        kind.encode() not in Call(STREAM).answer(CALL_ITEM | {"type": kind}, Finish("length")).body
    )


def test_a_call_that_the_model_ran_itself_stays_before_its_output():
    items = [{"type": kind, "call_id": "c"} for kind in ("shell_call", "shell_call_output")]
    output = Call(PLAIN).answer(*items, "a").json["output"]
    assert [item["type"] for item in output] == ["shell_call", "shell_call_output", "message"]


def test_a_held_call_that_a_relayed_response_then_lists_is_sent_once():
    ending = {"type": "response.completed", "response": {"output": [CALL_ITEM]}}
    output = Call(PLAIN).answer(CALL_ITEM, CALL_ITEM | {"call_id": "d"}, ending).json["output"]
    assert [item["call_id"] for item in output] == ["c", "d"]


def test_a_model_may_relay_a_response_that_was_not_streamed():
    finished = Finished(Response("completed", data={"output": [said("hi")]}), "response.completed")
    assert deltas(Call(STREAM).answer(finished)) == ["hi"]


def test_a_delta_of_a_type_that_we_do_not_know_is_passed_on_and_adds_no_text():
    raw = b'{"type":"response.audio.delta","delta":"AAAA"}'
    call = Call(STREAM).answer(*[Delta("AAAA", 0, 0, "response.audio.delta", raw)] * 2)
    assert call.types[2:] == ["audio.delta", "audio.delta", "completed"]
    assert call.events[-1]["response"]["output"] == []


def test_the_fields_of_relayed_responses_do_not_pile_up():
    events = [{"type": "response.in_progress", "response": {f"k{n}": "a"}} for n in range(100)]
    response = Call(PLAIN).answer(*events).json
    assert ("k99" in response, "k50" in response) == (True, False)


def test_a_call_in_an_event_is_passed_on_at_once():
    call = Call(STREAM).add({"type": "response.output_item.done", "item": CALL_ITEM})
    assert call.events[-1]["item"]["call_id"] == "c"


@pytest.mark.parametrize("character", ["x", "🦖"])
def test_a_limit_never_fails_a_reply_that_has_begun_to_send_its_calls(character):
    endings = set()
    for size in range(0, 4000, 13):
        calls = [ToolCall("f"), ToolCall("f", {"a": character * size}), CALL_ITEM]
        call = Call(STREAM, make_site(max_output_size=4000)).answer(*calls)
        endings.add((call.types[-1], len(call.events[-1]["response"]["output"])))
    assert endings == {("completed", 3), ("failed", 0)}


def test_call_ids_are_kept_unless_empty_or_used():
    old = {"type": "function_call", "call_id": "old", "name": "f", "arguments": "{}"}
    calls = [ToolCall("f", {}, call_id) for call_id in ("a", "a", "", "old")]
    ids = [item["call_id"] for item in Call({"input": [old]}).answer(*calls).json["output"]]
    assert ids[0] == "a"
    assert len({*ids, "old", ""}) == 6


def test_a_file_fails_the_response_and_says_why():
    call = Call(PLAIN).add("here", SendFile(b"data", "a.txt"))
    assert (call.status, call.error["code"], call.reply.active) == (
        500,
        "unsupported_output",
        False,
    )
    assert (b"x-should-retry", b"false") in call.exchange.answer.headers


@pytest.mark.parametrize(
    "output",
    [
        b"x",
        None,
        Thinking(1),
        ToolCall("f", {"a": float("nan")}),
        Memo({"a": object()}),
        Finish(""),
    ],
)
def test_what_a_model_may_not_yield_raises_and_changes_nothing(output):
    call = Call(STREAM).add("a")
    with pytest.raises(LocalProtocolError):
        call.add(output)
    assert text_of(call.answer("b").events[-1]["response"]) == "ab"


def test_a_subclass_of_str_is_text():
    assert deltas(Call(STREAM).answer("a", enum.StrEnum("Word", {"B": "b"}).B, "")) == ["a", "b"]


def test_unicode_line_ends_are_escaped_everywhere():
    text = "a\u2028b\u2029c\x85d"
    call = Call({**STREAM, "instructions": text}).answer(text, ToolCall("f", {"a": text}))
    assert deltas(call) == [text]
    assert call.body.decode().splitlines() == call.body.decode().split("\n")[:-1]


def test_a_lone_surrogate_does_not_end_the_stream_and_a_cut_pair_is_mended():
    call = Call({**STREAM, "instructions": "\ud800"}).answer("\ud83e", "\udd96", "\udc80")
    assert deltas(call) == ["🦖", "\ufffd"]
    assert text_of(call.events[-1]["response"]) == "🦖\ufffd"


@given(st.lists(st.tuples(st.text(min_size=1) | st.just("%d %b\r\n"), st.booleans())))
def test_each_piece_is_one_delta_whenever_the_bytes_are_taken(steps):
    call = Call(STREAM)
    for piece, take in steps:
        call.add(piece)
        assert call.exchange.pending > 0
        if take:
            assert call.body.endswith(b"\n\n")
            assert call.exchange.pending == 0
    assert deltas(call.answer()) == [piece for piece, _ in steps]


@pytest.mark.parametrize("body", [PLAIN, STREAM])
def test_output_is_bounded(body):
    body = body | {"reasoning": {}}
    site = make_site(max_output_size=10_000)
    assert b'"completed"' in Call(body, site).answer("é" * 4500).body
    for last in ([], [ToolCall("f")], [SendFile(b"")], [Memo({})], [Thinking("a")], [ITEM]):
        call = Call(body, site).answer("é" * 4500, "!" * 1000, *last)
        error = call.events[-2]["error"] if "stream" in body else call.error
        assert error["code"] == "max_output_size"


@pytest.mark.parametrize("outputs", [["word " * 10], [ToolCall("f")], [Thinking("a"), "b"]])
def test_a_model_that_never_ends_is_stopped(outputs):
    call = Call({**PLAIN, "reasoning": {}}, make_site(max_output_size=10_000))
    for _ in range(1000):
        call.add(*outputs)
    assert not call.reply.active
    assert call.error["code"] == "max_output_size"


def test_tool_calls_are_bounded():
    site = make_site(max_tools=2)
    assert Call(PLAIN, site).answer(*[ToolCall("f")] * 2).status == 200
    assert Call(PLAIN, site).answer(*[ToolCall("f")] * 3).error["code"] == "max_tools"
    assert Call(PLAIN, site).answer(*[CALL_ITEM] * 2).status == 200
    assert Call(PLAIN, site).answer(*[CALL_ITEM] * 3).error["code"] == "max_tools"


def test_a_silent_stream_gets_an_event_after_each_ping_interval(shared_data):
    call = Call(STREAM, now=100)
    call.reply.add("a", 105)
    assert call.exchange.next_deadline() == 125
    before = call.events
    call.exchange.handle_timer(124.9)
    assert call.events == before
    call.exchange.handle_timer(125)
    *earlier, heartbeat = call.events
    validate(shared_data, heartbeat)
    assert (earlier, heartbeat["type"]) == (before, "response.in_progress")
    # A client may replace its copy of the response with this one.
    assert text_of(heartbeat["response"]) == "a"
    assert heartbeat["response"]["output"][0]["id"] == before[-1]["item_id"]
    assert call.exchange.next_deadline() == 145
    assert call.answer().exchange.next_deadline() is None


def test_heartbeats_do_not_pile_up_for_a_client_that_is_not_reading():
    call = Call(STREAM).add("a")
    before = call.types
    for now in range(20, 200, 20):
        call.exchange.handle_timer(now)
    assert call.types == [*before, "in_progress"]


def test_a_heartbeat_that_finds_the_output_too_large_gives_way_to_the_failure():
    call = Call(STREAM, make_site(max_output_size=2000)).add("a")
    assert call.types[-1] == "output_text.delta"
    call.add("a" * 2000).exchange.handle_timer(20)
    assert call.types[-2:] == ["error", "failed"]


def test_a_model_that_outlives_its_reply_pays_for_its_request():
    site = make_site()
    call = Call({"input": "a" * 10_000}, site)
    held = site.budget.held()
    call.exchange.abandon()
    hold = call.reply.hold_request()
    assert site.budget.held() == held > 30_000
    hold.release()
    assert site.budget.held() == 0


def test_a_client_that_leaves_makes_the_reply_inactive_and_the_rest_is_dropped():
    call = Call(STREAM).add("a")
    before = call.body
    call.exchange.abandon()
    assert not call.reply.active
    call.answer("b", ToolCall("f")).reply.fail("late", 0)
    assert call.body == before


@pytest.mark.parametrize("body", [PLAIN, STREAM])
def test_an_error_before_any_output_sets_the_status_and_the_retry_headers(body):
    call = Call(body).add(Usage(1))
    fields = {"code": "slow_down", "param": "input", "type": "tokens"}
    call.reply.fail(ModelError("wait", status=429, retry_after=1.5, should_retry=True, **fields), 0)
    assert (call.status, call.error) == (429, {"message": "wait", **fields})
    headers = dict(call.exchange.answer.headers)
    assert (headers[b"retry-after"], headers[b"retry-after-ms"]) == (b"2", b"1500")
    assert headers[b"x-should-retry"] == b"true"


def test_an_error_with_no_status_is_no_reason_to_repeat_a_stream():
    call = Call(STREAM)
    call.reply.fail("no", 0)
    assert (call.status, call.types) == (200, ["created", "in_progress", "error", "failed"])


def test_a_stream_that_is_silent_from_the_start_begins_with_its_first_heartbeat():
    call = Call(STREAM)
    assert call.status is None
    call.exchange.handle_timer(20)
    assert (call.status, call.types) == (200, ["created", "in_progress"])
    call.reply.fail(ModelError("wait", status=429, code="slow_down"), 21)
    assert call.events[-1]["response"]["error"]["code"] == "slow_down"


def test_half_an_emoji_that_ends_a_text_is_replaced():
    call = Call(STREAM).add("a", "\ud83e")
    assert deltas(call) == ["a"]
    assert deltas(call.add("\udd96", "\ud83e").answer()) == ["a", "🦖", "\ufffd"]


def test_a_reply_that_the_budget_cannot_hold_may_be_tried_again():
    call = Call(PLAIN, make_site(max_user_memory=1_000_000)).answer(*["x" * 100_000] * 10)
    assert (call.status, call.error["code"]) == (503, "max_user_memory")
    assert (b"retry-after", b"1") in call.exchange.answer.headers
