"""Replies as servers write them, built with the standard library alone."""

import json

from jac_proto.limits import DEFAULT_LIMITS
from jac_proto.responses import Failed, Finished, ResponseReader

SSE = {"Content-Type": "text/event-stream; charset=utf-8"}
JSON = {"Content-Type": "application/json"}
SSE_HEAD = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
)
LAST_CHUNK = b"0\r\n\r\n"
DONE = b"data: [DONE]\n\n"
USAGE = {"input_tokens": 12, "output_tokens": 356, "total_tokens": 368}


def event(name, **fields):
    name = name if name == "error" else f"response.{name}"
    return f"event: {name}\ndata: {json.dumps({'type': name, **fields})}\n\n".encode()


def delta(text, **fields):
    return event("output_text.delta", delta=text, **fields)


def completed(*output, **fields):
    return event("completed", response={"id": "r", "output": list(output), **fields})


def said(text):
    part = {"type": "output_text", "text": text}
    return {"type": "message", "role": "assistant", "content": [part]}


def call(name, arguments, call_id="call_1", **fields):
    return {
        "type": "function_call",
        "call_id": call_id,
        "name": name,
        "arguments": arguments,
    } | fields


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def streamed(*events):
    """A whole HTTP response, with one chunk for each event."""
    return SSE_HEAD + b"".join(map(chunk, events)) + LAST_CHUNK


def answer(text):
    return streamed(delta(text), completed(said(text), usage=USAGE), DONE)


def plain(status, body, *headers):
    """A whole HTTP response. A `body` that is not bytes becomes JSON."""
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    lines = [f"HTTP/1.1 {status} X", f"Content-Length: {len(body)}", *headers, "", ""]
    return "\r\n".join(lines).encode() + body


def read(*pieces, status=200, headers=SSE, limits=DEFAULT_LIMITS, api_key=None):
    """The events of a whole body, checked to end in exactly one outcome."""
    reader = ResponseReader(status, headers, limits=limits, api_key=api_key)
    events = []
    for piece in pieces:
        reader.receive_data(piece)
        events += reader.events()
    reader.receive_eof()
    events += reader.events()
    assert (
        [e for e in events if isinstance(e, Finished | Failed)] == events[-1:] == [reader.outcome]
    )
    return events


def response_of(*pieces, **options):
    return read(*pieces, **options)[-1].response


def error_of(*pieces, **options):
    return read(*pieces, **options)[-1].error


def comparable(events):
    """Exceptions compare by identity, so a failure is replaced with what it holds."""
    return [(type(e.error), vars(e.error)) if isinstance(e, Failed) else e for e in events]


def joined(events, kind):
    return "".join(e.delta for e in events if isinstance(e, kind))


# The messages of WebSocket mode.


def started(response_id):
    return {"type": "response.created", "response": {"id": response_id}}


def piece(text):
    return {"type": "response.output_text.delta", "delta": text}


def ended(response_id, *output):
    return {"type": "response.completed", "response": {"id": response_id, "output": list(output)}}


def failure(status, code, message="no"):
    return {"type": "error", "status": status, "error": {"code": code, "message": message}}
