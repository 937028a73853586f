"""Real servers' streams come through with the same events and items."""

import pytest

from jac_proto.errors import ModelError
from jac_proto.model import Memo, Thinking, ToolCall, Usage
from tests.conftest import SHARED_DATA
from tests.gateway.support import Served, recorded_events, relayed, translated, yielded
from tests.responses.support import read

RECORDINGS = [path.relative_to(SHARED_DATA).as_posix() for path in SHARED_DATA.glob("*/*.sse")]
every_recording = pytest.mark.parametrize("name", sorted(RECORDINGS) or ["none"])
OUR_OWN = {"id", "store", "background", "previous_response_id"}
UNSTEADY = ("copilot", "openrouter", "vllm")  # Their ids change from one event to another.


def assert_holds(ours, theirs, skipped, path=""):
    """All that `theirs` says is in `ours`, which may fill its gaps."""
    if isinstance(theirs, dict):
        for key, value in theirs.items():
            if key not in skipped and not (path == ".response" and key in OUR_OWN):
                assert key in ours, f"{path}.{key}"
                if value is not None:
                    assert_holds(ours[key], value, skipped, f"{path}.{key}")
    elif isinstance(theirs, list) and (theirs or path != ".response.output"):
        assert len(ours) == len(theirs), path
        for our, their in zip(ours, theirs, strict=True):
            assert_holds(our, their, skipped, path + "[]")
    elif theirs != []:
        assert ours == theirs, path


@every_recording
def test_a_responses_client_gets_the_same_events_and_items(shared_data, name):
    data = (shared_data / name).read_bytes()
    skipped = {"id", "item_id", "call_id"} if any(word in name for word in UNSTEADY) else set()
    theirs, ours = recorded_events(data), relayed(data).events
    if "llama-cpp" in name:  # It never ends a call's arguments.
        ours = [event for event in ours if not event["type"].endswith("arguments.done")]
    assert [event["type"] for event in ours] == [event["type"] for event in theirs]
    for our, their in zip(ours, theirs, strict=True):
        assert_holds(our, their, skipped)


@every_recording
def test_ids_and_indexes_are_steady(shared_data, name):
    events = relayed((shared_data / name).read_bytes()).events
    response = events[-1]["response"]
    assert {event["response"]["id"] for event in events if "response" in event} == {response["id"]}
    ids = [item["id"] for item in response["output"]]
    assert all(
        event["item_id"] == ids[event["output_index"]] for event in events if "item_id" in event
    )


@every_recording
def test_a_client_that_does_not_stream_gets_the_same_items(shared_data, name):
    data = (shared_data / name).read_bytes()
    whole, last = relayed(data, body={"input": "hi"}), relayed(data).events[-1]["response"]
    if last["status"] == "failed":
        assert (whole.status, whole.error["code"]) == (429, "insufficient_quota")
    else:
        assert whole.json["output"] == last["output"]
        assert whole.json["usage"] == last["usage"]


@every_recording
@pytest.mark.parametrize("way", ["resent", "chained", "referred to"])
def test_a_second_turn_with_its_output_passes(shared_data, name, way):
    resends_a_container = way == "resent" and "code-interpreter" in name
    served = Served(allow=["code_interpreter", "container_id"] if resends_a_container else [])
    first = served.post({"input": "1?", "stream": True}, read((shared_data / name).read_bytes()))
    response, again = first.events[-1]["response"], {"role": "user", "content": "2?"}
    if response["status"] == "failed":
        return
    output = response["output"]
    body = {
        "resent": {"input": [*output, again]},
        "chained": {"input": [again], "previous_response_id": response["id"]},
        "referred to": {"input": [*({"id": item["id"]} for item in output), again]},
    }[way]
    assert served.post(body).status == 200
    kept = [
        item
        for item in output
        if item["type"] != "reasoning" or item.get("encrypted_content") or item.get("content")
    ]
    passed = served.sent["input"][way == "chained" : -1]
    cut_short = {"arguments"} if "incomplete" in name else set()
    assert_holds(passed, kept, {"id"} | cut_short)


@every_recording
def test_a_jac_client_gets_what_our_responses_client_reads(shared_data, name):
    data = (shared_data / name).read_bytes()
    outputs, error = yielded(data)
    if "refusal" in name:
        with pytest.raises(ModelError, match="the model refused"):
            translated(*outputs)
    elif error is None:
        response, plain = read(data)[-1].response, translated(*outputs)
        assert "".join(each for each in plain if isinstance(each, str)) == response.text
        thinking = "".join(each.text for each in plain if isinstance(each, Thinking))
        assert thinking == "\n\n".join(filter(None, [response.reasoning, response.commentary]))
        calls = [call.parse() for call in response.calls if response.status == "completed"]
        assert [each for each in plain if isinstance(each, ToolCall)] == calls
        assert sum((each for each in plain if isinstance(each, Usage)), Usage()) == response.usage
        [memo] = [each for each in plain if isinstance(each, Memo)]
        assert_holds(memo.items, response.output, {"id"})
