"""Each recording is held to what its own `.done` and last events state."""

import json
import random

import pytest

from jac_proto.model import Usage
from jac_proto.responses import (
    ArgumentsDelta,
    Finished,
    ReasoningDelta,
    RefusalDelta,
    ResponseCut,
    ResponseFailed,
    ResponseRefused,
    ResponsesConnection,
    TextDelta,
)
from tests.conftest import SHARED_DATA
from tests.responses.support import comparable, error_of, joined, read, streamed
from tests.sse.reference import by_the_standard, cut_at, in_reads

NAMES = sorted(path.name for path in (SHARED_DATA / "streams").glob("*.sse")) or ["missing"]


@pytest.fixture(params=NAMES)
def recording(request, shared_data):
    return (shared_data / "streams" / request.param).read_bytes()


def wire_events(recording):
    return [json.loads(data) for _, data, _ in by_the_standard(recording) if data != "[DONE]"]


def stated(wire, name, field):
    return [event[field] for event in wire if event["type"] == f"response.{name}.done"]


def parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def test_a_recording_assembles_to_what_it_states(recording):
    wire, events = wire_events(recording), read(recording)
    last, final = events[-1], wire[-1]["response"]
    refusal = "".join(stated(wire, "refusal", "refusal"))
    if final["status"] == "failed":
        assert type(last.error) is ResponseFailed
        assert last.error.code == final["error"]["code"]
        assert final["error"]["message"] in str(last.error)
        return
    if refusal:
        assert type(last.error) is ResponseRefused and refusal in str(last.error)
    response = last.error.partial if refusal else last.response

    assert (response.id, response.status) == (final["id"], final["status"])
    assert response.incomplete_reason == (final.get("incomplete_details") or {}).get("reason")
    assert response.refusal == joined(events, RefusalDelta) == refusal
    text = "".join(stated(wire, "output_text", "text"))
    assert response.text == joined(events, TextDelta) == text
    thoughts = stated(wire, "reasoning_text", "text") or stated(
        wire, "reasoning_summary_text", "text"
    )
    assert joined(events, ReasoningDelta) == "".join(thoughts)
    assert response.reasoning == "\n\n".join(thoughts)
    items = stated(wire, "output_item", "item")
    assert sorted(item["type"] for item in response.output) == sorted(i["type"] for i in items)
    # vLLM writes the arguments with other spacing in its last event.
    calls = [item for item in items if item["type"] == "function_call"]
    assert [(c.call_id, c.name, parsed(c.arguments), c.complete) for c in response.calls] == [
        (item["call_id"], item["name"], parsed(item["arguments"]), item["status"] == "completed")
        for item in calls
    ]
    assert joined(events, ArgumentsDelta).strip() in (
        "",
        "".join(item["arguments"] for item in calls).strip(),
    )
    usage = final["usage"]
    thinking = usage["output_tokens_details"]["reasoning_tokens"]
    cached = usage["input_tokens_details"]["cached_tokens"]
    assert response.usage == Usage(usage["input_tokens"], usage["output_tokens"], thinking, cached)


def test_every_event_of_a_recording_is_passed_on_with_all_its_fields(recording):
    wire, events = wire_events(recording), read(recording)
    assert [event.data for event in events[:-1]] == wire[: len(events) - 1]
    assert wire[len(events) - 1]["type"] in ("error", "response.completed", "response.incomplete")


def test_a_recording_gives_the_same_events_however_it_is_split_or_saved(recording):
    expected, rng = comparable(read(recording)), random.Random(0)
    for pieces in [
        in_reads(recording, 1),
        in_reads(recording, 1460),
        in_reads(b"\xef\xbb\xbf" + recording.replace(b"\n", b"\r\n"), 97),
        *(cut_at(recording, rng.sample(range(len(recording)), 8)) for _ in range(5)),
    ]:
        assert comparable(read(*pieces)) == expected


def test_a_recording_comes_through_http_in_any_chunks_and_reads(recording):
    expected = read(recording)
    for chunk_size, read_size in ((211, 13), (4096, 1460), (29, 65536)):
        connection = ResponsesConnection("http://127.0.0.1", 0)
        connection.send_request(b"{}", 0)
        connection.data_to_send()
        for piece in in_reads(streamed(*in_reads(recording, chunk_size)), read_size):
            connection.receive_data(piece, 0)
        *events, last = connection.events()
        assert events == expected[:-1] and connection.state == "idle"
        assert last == expected[-1] or last.error.partial == expected[-1].error.partial


def test_a_recording_cut_before_its_last_event_is_never_a_success(recording):
    whole = read(recording)
    if not isinstance(whole[-1], Finished):
        return
    end = recording.removesuffix(b"data: [DONE]\n\n").rstrip(b"\n")
    for at in [*range(0, len(end), len(end) // 12), len(end), len(end) + 1]:
        error = error_of(recording[:at])
        assert type(error) is ResponseCut
        assert whole[-1].response.text.startswith(error.partial.text)
    assert error.partial.text == whole[-1].response.text
