"""No reply may make the client raise, and how it is split may not change its events.

The first byte says what the rest is: a whole HTTP response, a stream's body, a plain body, or
choices from which well-formed events with ill-typed fields are built. The second is a read's size.
With 4 added, the rest is a WebSocket's frames, its lines as messages, or those choices as messages.
"""

import contextlib
import json

from wsproto.utilities import generate_accept_token

from jac_proto._transport.websocket.lane import write_texts
from jac_proto.limits import Limits
from jac_proto.responses import (
    BadResponse,
    Failed,
    Finished,
    Operation,
    ResponsesConnection,
    ResponsesWebSocket,
    RetryPolicy,
    ToolLoop,
)
from tests.responses.support import answer, call, completed, delta, event, plain, said, streamed
from tests.sse.reference import in_reads

LIMITS = Limits(max_head_size=2000)
TYPES = ["error"] + [
    f"response.{name}"
    for name in [
        "created",
        "completed",
        "incomplete",
        "failed",
        "output_item.added",
        "output_item.done",
        "content_part.added",
        "content_part.done",
        "output_text.done",
        "output_text.delta",
        "refusal.delta",
        "reasoning_text.delta",
        "reasoning_summary_text.delta",
        "function_call_arguments.delta",
    ]
]
FIELDS = [
    "type",
    "response",
    "item",
    "part",
    "output",
    "content",
    "summary",
    "text",
    "delta",
    "output_index",
    "item_id",
    "sequence_number",
    "phase",
    "content_index",
    "error",
    "status",
    "usage",
    "input_tokens",
    "arguments",
    "call_id",
    "id",
    "name",
    "message",
    "code",
    "incomplete_details",
    "reason",
    "refusal",
]
VALUES = [
    *(None, True, 0, 1, -1, 1.5, 10**30, "", "{}", "\ud83e", "\udd96", "completed", "failed"),
    *("message", "reasoning", "function_call", said("hi"), call("f", "{}")),
]
SEEDS = [
    b"\x00\x07" + answer("你好"),
    b"\x00\x00HTTP/1.1 100 Continue\r\n\r\n" + plain(429, {"error": {}}, "Retry-After: 1"),
    b"\x01\x20" + event("output_item.added", item=call("f", "")) + delta("\ud83e") + completed(),
    b"\x01\xff" + completed(said("hi"), instructions="a" * 4096),  # This field stays undecoded.
    b"\x01\x03" + event("error", error={"message": "no", "code": 1}),
    b"\x02\x10" + json.dumps({"output": [said("hi"), call("f", "{}")], "usage": {}}).encode(),
    b"\x03" + bytes(range(256)),
    b"\x04\x02" + write_texts([b'{"type":"response.completed"}']) + b"\x88\x00",
    b'\x05\x09{"type":"error","status":400,"error":{"code":"previous_response_not_found"}}\n{}',
    b"\x07" + bytes(range(256)),
]


def value_from(choices, depth):
    choice = next(choices, 0)
    if choice < 128 or depth > 4:
        return VALUES[choice % len(VALUES)]
    if choice < 160:
        return [value_from(choices, depth + 1) for _ in range(choice % 3)]
    return object_from(choices, choice % 5, depth + 1)


def object_from(choices, size, depth):
    return {FIELDS[next(choices, 0) % len(FIELDS)]: value_from(choices, depth) for _ in range(size)}


def events_from(data):
    choices = iter(data)
    for choice in choices:
        fields = object_from(choices, choice // 64 + 1, 0) | {"type": TYPES[choice % len(TYPES)]}
        yield b"data: %b\n\n" % json.dumps(fields).encode()


UPGRADE = (
    b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Accept: %b\r\n\r\n" % generate_accept_token(b"A" * 22 + b"==")
)


def events_of(pieces, websocket):
    options = {"api_key": "secret-key", "limits": LIMITS}
    if websocket:
        connection = ResponsesWebSocket("http://127.0.0.1", 0, random=bytes, **options)
    else:
        connection = ResponsesConnection("http://127.0.0.1", 0, **options)
    connection.send_request(Operation.create({}, websocket), 0)
    connection.data_to_send()
    for piece in pieces:
        connection.receive_data(piece, 0)
    connection.receive_eof(0)
    events = connection.events()
    assert [event for event in events if isinstance(event, Finished | Failed)] == [events[-1]]
    return events


def use(events):
    """Does with the events all that the bindings do."""
    last = events[-1]
    if isinstance(last, Failed):
        assert str(last.error).isprintable() and "secret-key" not in str(last.error)
        assert (RetryPolicy().wait(last.error, 0) or 0) <= 120
    response = last.error.partial if isinstance(last, Failed) else last.response
    assert isinstance(response.text + response.reasoning + response.refusal, str)
    json.dumps([response.data, *(event.data for event in events[:-1])])
    with contextlib.suppress(BadResponse):
        ToolLoop({}).receive(response)


def run(data: bytes):
    kind, size = data[:2].ljust(2)
    rest = data[2:]
    wire = [
        lambda: rest,
        lambda: streamed(rest or b"\n"),
        lambda: plain(200, rest),
        lambda: streamed(*events_from(rest)),
        lambda: UPGRADE + rest,
        lambda: UPGRADE + write_texts(rest.splitlines()),
        lambda: UPGRADE + write_texts([each[6:] for each in events_from(rest)]),
        lambda: UPGRADE + write_texts([each[6:-2] for each in events_from(rest)]),
    ][kind % 8]()
    websocket = kind % 8 >= 4
    whole, split = events_of([wire], websocket), events_of(in_reads(wire, size + 1), websocket)
    assert whole[:-1] == split[:-1]
    assert whole[-1] == split[-1] or whole[-1].error.partial == split[-1].error.partial
    use(whole)
