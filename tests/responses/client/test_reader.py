import json

import pytest

from jac_proto.errors import LocalProtocolError
from jac_proto.model import Usage
from jac_proto.responses import (
    ArgumentsDelta,
    FunctionCall,
    ItemAdded,
    ItemDone,
    Operation,
    OtherEvent,
    ReasoningDelta,
    ResponseCut,
    ResponseReader,
    TextDelta,
)
from tests.responses.support import (
    DONE,
    JSON,
    SSE,
    USAGE,
    call,
    completed,
    delta,
    error_of,
    event,
    joined,
    read,
    response_of,
    said,
)

GUIDE_REPLY = """{
"id": "resp_8f21",
"object": "response",
"status": "completed",
"output": [
{
"type": "message",
"role": "assistant",
"content": [ { "type": "output_text", "text": "JAC-1.1 是……" } ]
}
],
"usage": {
"input_tokens": 12,
"output_tokens": 356,
"total_tokens": 368
}
}"""


def done(index, item):
    return event("output_item.done", output_index=index, item=item)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_guides_sample_reply_is_read(encoding):
    events = read(GUIDE_REPLY.encode(encoding), headers=JSON)
    response = events[-1].response
    assert (response.id, response.status) == ("resp_8f21", "completed")
    assert response.text == joined(events, TextDelta) == "JAC-1.1 是……"
    assert response.usage == Usage(12, 356)


def test_the_guides_three_event_stream_is_read():
    events = read(
        event("created", response={"id": "resp_8f21"}),
        delta("你") + delta("好"),
        event("completed", response={"usage": USAGE}),
        DONE,
    )
    assert [e.type.removeprefix("response.") for e in events] == [
        *("created", "output_text.delta", "output_text.delta", "completed")
    ]
    response = events[-1].response
    assert (response.id, response.text, response.usage) == ("resp_8f21", "你好", Usage(12, 356))
    assert response.output == [said("你好") | {"status": "completed"}]


@pytest.mark.parametrize("output", [None, [], "", [None]])
def test_a_null_or_empty_final_output_is_rebuilt_from_the_finished_items(output):
    items = [said("hi"), call("f", "{}", status="completed")]
    ending = event("completed", response={"output": output})
    assert response_of(done(1, items[1]), done(0, items[0]), ending).output == items


def test_reasoning_left_out_at_the_end_goes_back_in_front():
    thought = {"type": "reasoning", "id": "rs", "summary": []}
    assert response_of(done(0, thought), completed(said("hi"))).output == [thought, said("hi")]


def test_the_ids_that_were_streamed_stand():
    streamed, final = call("f", "{}", "seen", id="a"), call("f", "{}", "renamed", id="b")
    assert response_of(done(0, streamed), completed(final)).output == [streamed]


def test_items_with_no_index_follow_each_other():
    items = [call("f", "{}", "a"), call("g", "{}", "b")]
    stream = [event(f"output_item.{end}", item=item) for item in items for end in ("added", "done")]
    assert response_of(*stream, completed()).output == items


def test_overlapping_items_and_parts_that_start_at_one_are_kept_apart():
    partial = error_of(
        delta("b", output_index=1, content_index=2),
        event("reasoning_text.delta", delta="hm", output_index=0),
        delta("a", output_index=1, content_index=1) + delta("c", output_index=1, content_index=2),
    ).partial
    assert (partial.reasoning, partial.text) == ("hm", "abc")


@pytest.mark.parametrize("name", ["reasoning", "reasoning_text", "reasoning_summary_text"])
def test_every_spelling_of_reasoning_is_read(name):
    events = read(event(f"{name}.delta", delta="hm"), completed())
    assert joined(events, ReasoningDelta) == events[-1].response.reasoning == "hm"


def test_blocks_with_no_data_and_unknown_events_do_no_harm():
    events = read(
        b"id: 1\n\n: ping\n\nretry: 5\n\nevent: x\n\ndata:\n\n",
        b'data: {"type":"acme:new","n":1}\n\ndata: {}\n\n',
        event("output_item.added", item=None),
        event("output_text.delta", delta=None),
        completed(said("hi")),
    )
    assert events[0] == OtherEvent("acme:new", {"type": "acme:new", "n": 1})
    assert [type(e) for e in events[1:-1]] == [OtherEvent, ItemAdded, OtherEvent, TextDelta]
    assert events[-1].response.text == "hi"


def test_the_json_type_counts_and_not_the_events_name():
    wire = b'data: {"delta" : "hi",\ndata: "type": "response.output_text.delta"}\nevent: error\n\n'
    assert response_of(wire, completed()).text == "hi"


def test_numbers_of_any_type_and_nulls_are_accepted():
    events = read(
        delta("a", output_index=1.0, content_index=None, extra=[1]),
        completed(created_at=1.5, usage={"input_tokens": 3.0, "output_tokens": None}),
    )
    assert (events[0].delta, events[0].output_index, events[0].data["extra"]) == ("a", 1, [1])
    assert events[-1].response.usage == Usage(3, 0)


def test_an_emoji_cut_between_deltas_comes_whole():
    events = read(delta("a\ud83e"), delta("\udd96b"), completed())
    assert [e.delta for e in events[:-1]] == ["a", "🦖b"]
    assert events[-1].response.text == "a🦖b"


@pytest.mark.parametrize(
    "pieces", [["a\ud83e", "b", "c\ud83e", "\udd96"], ["\udd96", "b"], ["a\ud83e"], ["\ud83e"] * 2]
)
def test_half_an_emoji_whose_other_half_never_comes_is_replaced_in_its_place(pieces):
    text = "".join(pieces).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    events = read(*map(delta, pieces), completed())
    assert joined(events, TextDelta) == events[-1].response.text == text


def test_half_an_emoji_does_not_move_to_another_item():
    arguments = event("function_call_arguments.delta", delta="\udd96", output_index=1)
    partial = error_of(delta("a\ud83e"), arguments).partial
    assert (partial.text, partial.calls[0].arguments) == ("a\ufffd", "\ufffd")


def test_a_call_is_complete_only_if_the_server_says_so():
    events = read(
        event("output_item.added", output_index=0, item=call("f", "")),
        event("function_call_arguments.delta", output_index=0, delta="{}"),
        event("function_call_arguments.done", output_index=0, arguments="{}"),
        completed(),
    )
    assert events[-1].response.calls == [FunctionCall("call_1", "f", "{}", complete=False)]


def test_arguments_sent_as_an_object_are_not_lost():
    response = response_of(completed(call("f", {"a": 1}), call("g", None)))
    assert [each.parse().arguments for each in response.calls] == [{"a": 1}, {}]


def test_text_that_came_with_no_deltas_is_given_as_one():
    events = read(done(0, said("whole")), completed())
    assert [type(e) for e in events[:-1]] == [ItemDone, TextDelta]
    assert events[1].delta == events[1].data["delta"] == "whole"


@pytest.mark.parametrize("name", ["incomplete", "completed"])
def test_a_response_that_hit_its_token_limit_says_so(name):
    details = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    last = read(delta("a"), event(name, response=details))[-1]
    assert (last.type, last.response.status) == ("response.incomplete", "incomplete")
    assert (last.response.text, last.response.incomplete_reason) == ("a", "max_output_tokens")


def test_a_background_response_is_returned_as_queued():
    body = json.dumps({"id": "r", "status": "queued"}).encode()
    assert response_of(body, headers=JSON).status == "queued"


def test_input_after_the_last_event_is_ignored():
    assert response_of(completed(said("a")) + delta("b"), b"data: {\n\n").text == "a"


def test_result_gives_the_response_or_raises_its_error():
    reader = ResponseReader(200, [(b"Content-Type", b"TEXT/event-stream")])
    with pytest.raises(LocalProtocolError, match="not ended"):
        reader.result()
    reader.receive_data(completed(said("hi")))
    assert reader.result().text == "hi"
    reader = ResponseReader(200, SSE)
    reader.receive_eof()
    with pytest.raises(ResponseCut):
        reader.result()


@pytest.mark.parametrize("size", [1, 5, 9999])
@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf", b"\r\n: hello\n\n"])
def test_an_event_stream_with_no_content_type_is_read(start, size):
    wire = start + delta("hi") + completed()
    pieces = [wire[at : at + size] for at in range(0, len(wire), size)]
    assert response_of(*pieces, headers={}).text == "hi"


def test_calls_with_no_index_keep_their_deltas_apart_by_id():
    events = read(
        event("output_item.added", item=call("f", "", "a")),
        event("output_item.added", item=call("f", "", "b", id="item")),
        *(
            event("function_call_arguments.delta", item_id=name, delta=text)
            for name, text in [("a", "[1"), ("item", "[2"), ("a", "]"), ("item", "]")]
        ),
        event("output_item.done", item=call("f", "[1]", "a")),
    )
    assert [e.output_index for e in events[:-1]] == [0, 1, 0, 1, 0, 1, 0]
    assert joined([e for e in events[:-1] if e.output_index], ArgumentsDelta) == "[2]"
    assert [each.arguments for each in events[-1].error.partial.calls] == ["[1]", "[2]"]


def test_an_unannounced_item_with_no_index_is_replaced_by_its_ending():
    thought = event("reasoning_text.delta", delta="hm")
    response = response_of(
        thought, delta("h"), event("output_item.done", item=said("hi")), completed()
    )
    assert (response.reasoning, response.text, len(response.output)) == ("hm", "hi", 2)


def test_commentary_is_not_part_of_the_answer():
    looking = said("I will look.") | {"phase": "commentary"}
    response = response_of(completed(looking, said("Three.") | {"phase": "final_answer"}))
    assert (response.text, response.commentary) == ("Three.", "I will look.")


@pytest.mark.parametrize(("allowed", "status"), [(356, "incomplete"), (357, "completed")])
def test_a_reply_that_used_all_its_tokens_was_cut_short_whatever_the_server_says(allowed, status):
    operation = Operation.create({"max_output_tokens": allowed})
    reader = ResponseReader(200, SSE, operation=operation)
    reader.receive_data(completed(said("a"), status="completed", usage=USAGE))
    echoed = response_of(completed(said("a"), usage=USAGE, max_output_tokens=allowed))
    for response in (reader.result(), echoed):
        assert response.status == status
        assert response.incomplete_reason == (None if allowed > 356 else "max_output_tokens")
    assert reader.result().data["status"] == "completed"


@pytest.mark.parametrize(
    ("used", "reasoning", "status"),
    [
        (267, 252, "completed"),  # xAI does not count reasoning against the limit.
        (101, 0, "completed"),
        (100, 85, "completed"),  # So its total may equal the limit by chance.
        (100, 0, "incomplete"),  # Ollama
        (100, None, "incomplete"),  # llama.cpp
        (100, 100, "incomplete"),
    ],
)
def test_only_a_stop_at_the_limit_overrules_the_server(used, reasoning, status):
    usage = {"output_tokens": used, "output_tokens_details": {"reasoning_tokens": reasoning}}
    response = response_of(completed(call("f", "{}"), usage=usage, max_output_tokens=100))
    assert (response.status, response.calls[0].complete) == (status, status == "completed")


def test_a_response_has_its_headers_and_cached_tokens():
    ending = completed(usage=USAGE | {"input_tokens_details": {"cached_tokens": 8}})
    response = response_of(ending, headers=SSE | {"X-Request-Id": "req_1"})
    assert (response.headers["x-request-id"], response.cached_tokens) == ("req_1", 8)


def test_every_event_keeps_its_json_as_it_came():
    wire = [event("created"), done(0, said("")), delta("a\ud83e"), delta("\udd96"), completed()]
    assert [e.raw for e in read(*wire)] == [each.split(b"data: ")[1][:-2] for each in wire]


@pytest.mark.parametrize(
    ("error", "advised"),
    [({"code": 404}, True), ({"code": "model_not_found"}, False), ({"param": "model"}, False)],
)
def test_a_404_that_blames_nothing_says_that_the_api_may_be_missing(error, advised):
    failure = error_of(json.dumps({"error": error}).encode(), status=404)
    assert ("Chat Completions" in str(failure), failure.data) == (advised, {"error": error})
