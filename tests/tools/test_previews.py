import json

from jac_proto import AssistantChunk, ToolCall, ToolCallDelta, ToolResult
from jac_proto.previews import Previews
from jac_proto.responses import Finished
from jac_proto.testing import Pair
from tests.responses.support import call, completed, event, read

PIECES = ['{"text": "Dea', "r \\ud83e", '\\udd96"}']
SHOWN = [("write", {"text": text}) for text in ("Dea", "Dear ", "Dear 🦖")]


def shown(events):
    previews = Previews()
    return [(c.name, c.arguments) for each in events for c in previews.add(each) if c.text]


def test_a_jac_turn_gives_the_arguments_so_far_in_each_round():
    def model(request):
        if sum(isinstance(item, ToolResult) for item in request.conversation) < 2:
            yield from (ToolCallDelta(0, piece, "write") for piece in PIECES)
            yield ToolCall("write", {"text": "Dear 🦖"})

    def write(text: str):
        pass

    pair = Pair(model, tools=[write])
    pair.ask("hi")
    assert shown(pair.client_events) == SHOWN * 2


def test_a_responses_stream_gives_the_same():
    events = read(
        event("output_item.added", output_index=0, item=call("write", "")),
        *(event("function_call_arguments.delta", output_index=0, delta=each) for each in PIECES),
        completed(call("write", "".join(PIECES))),
    )
    assert shown(events * 2) == SHOWN * 2


def test_the_last_preview_of_each_recorded_call_is_that_call(shared_data):
    compared = 0
    for path in sorted((shared_data / "streams").glob("*.sse")):
        previews, events = Previews(), read(path.read_bytes())
        last = {c.call_id: c for each in events for c in previews.add(each)}
        for made in events[-1].response.calls if isinstance(events[-1], Finished) else ():
            preview = last[made.call_id]
            assert preview.name == made.name
            assert not made.complete or preview.arguments == made.parse().arguments, path
            compared += 1
    assert compared


def test_interleaved_and_broken_fragments_raise_nothing():
    def chunk(index, text):
        return AssistantChunk(tool_calls=[{"index": index, "function": {"arguments": text}}])

    odd = AssistantChunk(tool_calls=[{"index": "x", "function": 3}])
    events = [odd, chunk(1, '{"a": 1,'), chunk(2, "[" * 9999), chunk(1, "oops\ud83e")]
    assert json.dumps([arguments for _, arguments in shown(events)]) == '[{"a": 1}, {}, {"a": 1}]'
