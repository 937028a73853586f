"""Any events that an upstream or a model gives make a sound stream, and plain outputs for JAC."""

import contextlib
import json

from jac_proto.errors import LocalProtocolError, ModelError
from jac_proto.limits import DEFAULT_LIMITS
from jac_proto.model import Memo, ToolCall, checked
from tests.gateway.support import THOUGHT, sent, translated, yielded
from tests.responses.server.support import Call
from tests.responses.support import call, said

TEXTS = ["output_text", "refusal", "reasoning", "reasoning_summary_text", "function_call_arguments"]
TYPES = [
    *(f"{name}.{stage}" for name in TEXTS for stage in ("delta", "done")),
    *(
        f"{name}.{stage}"
        for name in ("output_item", "content_part", "reasoning_summary_part")
        for stage in ("added", "done")
    ),
    *("created", "in_progress", "completed", "incomplete", "output_text.annotation.added"),
]
ITEMS = [
    *(said("hi"), said("hm") | {"phase": "commentary", "id": "a"}, THOUGHT),
    *(call("f", "{}"), call("g", "[", "b", id="a"), {"type": "acme:thing"}, {"id": "a"}),
]
ODD = [None, True, -1, 1.5, 10**30, "", "\ud83e", [], [1], {}, {"type": []}]
FIELDS = {
    "output_index": [0, 1, 2],
    "content_index": [0, 1],
    "summary_index": [0, 1],
    "item_id": ["a", "b"],
    "delta": ["x", "{}", "\udd96"],
    "text": ["x"],
    "item": ITEMS,
    "part": [{"type": kind, "text": ""} for kind in ("output_text", "summary_text", "other")],
    "response": [{"output": ITEMS[n : n + 3], "usage": {"input_tokens": n}} for n in range(6)],
}
INNER = ["id", "type", "status", "content", "summary", "call_id", "name", "arguments", "output"]
INNER += ["usage", "created_at", "completed_at", "incomplete_details", "text"]
SEEDS = [bytes(range(start, 256, step)) for start in range(3) for step in (1, 3, 5, 7)]


def pick(choices, options):
    return options[next(choices, 0) % len(options)]


def events_from(data):
    choices = iter(data)
    for choice in choices:
        event = {"type": f"response.{TYPES[choice % len(TYPES)]}"}
        for name, usual in FIELDS.items():
            how = next(choices, 0) % 8
            if how < 6:
                event[name] = pick(choices, usual if how else ODD)
            if how == 1 and isinstance(event[name], dict):
                event[name] = event[name] | {pick(choices, INNER): pick(choices, ODD)}
        yield event


def check_stream(outputs):
    reply = Call({"input": "hi", "stream": True})
    with contextlib.suppress(LocalProtocolError):
        reply.add(*outputs)
    reply.reply.handle_timer(20)  # A heartbeat holds the output, in whatever state it is.
    events = reply.answer().events  # This checks the framing and the numbers.
    assert events[0]["type"] == "response.created"
    assert events[-1]["type"] in ("response.completed", "response.incomplete", "response.failed")
    added, done = (
        [event["output_index"] for event in events if event["type"].endswith(f"_item.{stage}")]
        for stage in ("added", "done")
    )
    assert added == sorted(done) == list(range(len(events[-1]["response"]["output"])))


def check_translation(outputs):
    with contextlib.suppress(ModelError, LocalProtocolError):
        plain = [checked(output, DEFAULT_LIMITS) for output in translated(*outputs)]
        sent(*(output for output in plain if isinstance(output, Memo | ToolCall)))


def run(data: bytes):
    events = list(events_from(data))
    wire = [b"data: %b\n\n" % json.dumps(event).encode() for event in events]
    for outputs in (events, yielded(*wire)[0]):
        check_stream(outputs)
        check_translation(outputs)
