"""Writes a response, as a stream of events or as one JSON object.

The JSON is put together from pieces of bytes. The settings and each text come up in three or four
events, and this way they are encoded once and kept once.
"""

from typing import Any, NamedTuple, TypeAlias

import msgspec

from jac_proto import jsontext
from jac_proto.http.exchange import Answer, Headers
from jac_proto.model import Usage
from jac_proto.sse import encode_comment, encode_event

Pieces: TypeAlias = tuple[bytes, ...]

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    # Without these, proxies gather or compress the events and so hold them back.
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),
)
_EVENT = b'event: %b\ndata: {"type":"%b","sequence_number":%%d,'
_DONE = encode_event("[DONE]")
_HEARTBEAT = encode_comment("ping")
_encode_lines = msgspec.json.Encoder().encode_lines


def encode(value: Any) -> bytes:
    """JSON that stays one line even for a reader that splits lines as Unicode does."""
    return _one_line(jsontext.dumps(value))


def _one_line(text: bytes) -> bytes:
    if text.isascii():
        return text
    text = text.replace(b"\xc2\x85", b"\\u0085")
    return text.replace(b"\xe2\x80\xa8", b"\\u2028").replace(b"\xe2\x80\xa9", b"\\u2029")


class TextKind(NamedTuple):
    """How one kind of streamed text is spelled: its item, its one part, and their events."""

    id_prefix: str
    item_start: bytes
    part_start: bytes
    part_index: bytes
    part_event: bytes
    text_event: bytes
    logprobs: bytes


ANSWER = TextKind(
    "msg",
    b'"type":"message","role":"assistant","content":[',
    b'{"type":"output_text","annotations":[],"logprobs":[],"text":',
    b'"content_index":0,',
    b"response.content_part",
    b"response.output_text",
    b'"logprobs":[],',
)
THINKING = TextKind(
    "rs",
    b'"type":"reasoning","summary":[',
    b'{"type":"summary_text","text":',
    b'"summary_index":0,',
    b"response.reasoning_summary_part",
    b"response.reasoning_summary_text",
    b"",
)


class Writer:
    """The wire form of one response. Unless it is streamed, nothing is written before the end."""

    def __init__(
        self, answer: Answer, response_id: str, settings: dict[str, Any], stream: bool, store: bool
    ) -> None:
        self._answer = answer
        self._id = response_id
        self._stream = stream
        self._fixed = encode({"id": response_id, "object": "response", **settings})[:-1]
        self._sequence = 0
        self._output: list[bytes] = []
        self._index = 0
        self._item_id = b""
        self._address = b""
        self._delta = b""
        if stream:
            answer.status = 200
            answer.headers = _STREAM_HEADERS
            response = self._response("in_progress", store)
            self._event(b"response.created", b'"response":', *response)
            self._event(b"response.in_progress", b'"response":', *response)

    def open_text(self, kind: TextKind) -> None:
        """Announce an item and its one part."""
        self._open_item(kind.id_prefix, kind.item_start, b"]")
        part = b'"part":%b""}' % kind.part_start
        self._event(kind.part_event + b".added", self._address, kind.part_index, part)
        name = kind.text_event + b".delta"
        self._delta = b'%b%b%b"delta":%%b}\n\n' % (
            _EVENT % (name, name),
            self._address,
            kind.part_index + kind.logprobs,
        )

    def deltas(self, pieces: list[str]) -> None:
        """Write one event for each piece of the open text. This is the hot path."""
        if not self._stream:
            return
        if len(pieces) == 1:  # Usual for a model that waits between tokens.
            self._answer.write(self._delta % (self._sequence, encode(pieces[0])))
            self._sequence += 1
            return
        try:
            texts = _one_line(_encode_lines(pieces)).splitlines()
        except UnicodeEncodeError:  # half of a surrogate pair
            texts = [encode(piece) for piece in pieces]
        self._answer.write(b"".join(map(self._delta.__mod__, enumerate(texts, self._sequence))))
        self._sequence += len(texts)

    def close_text(self, kind: TextKind, text: str, status: bytes) -> str:
        """End the open text, which came to `text`. Returns its item's id."""
        whole = encode(text)
        part = (kind.part_start, whole, b"}")
        address = self._address + kind.part_index
        self._event(kind.text_event + b".done", address, kind.logprobs, b'"text":', whole)
        self._event(kind.part_event + b".done", address, b'"part":', *part)
        return self._close_item(status, kind.item_start, *part, b"]")

    def call(self, call_id: str, name: str, arguments: str) -> str:
        """Write a whole function call. Returns its item's id."""
        name_field = b'"name":%b,' % encode(name)
        start = b'"type":"function_call","call_id":%b,%b"arguments":' % (
            encode(call_id),
            name_field,
        )
        text = encode(arguments)
        self._open_item("fc", start, b'""')
        event = b"response.function_call_arguments"
        self._event(event + b".delta", self._address, b'"delta":', text)
        self._event(event + b".done", self._address, name_field, b'"arguments":', text)
        return self._close_item(b"completed", start, text)

    def heartbeat(self) -> None:
        """Write a comment, which keeps a silent stream alive and which clients skip."""
        self._answer.write(_HEARTBEAT)

    def finish(self, usage: Usage, cut_by: str | None, stored: bool, completed_at: int) -> None:
        """End the response: completed, or incomplete for the reason `cut_by`."""
        if cut_by:
            details = {"reason": cut_by}
            self._end("incomplete", stored, usage=_usage(usage), incomplete_details=details)
        else:
            self._end("completed", stored, usage=_usage(usage), completed_at=completed_at)

    def fail(self, usage: Usage, code: str, message: str, headers: Headers) -> None:
        """End the response with an error. `headers` go with it unless the stream has begun."""
        if not self._stream:
            self._answer.error(500, message, code, headers=headers)
            return
        error = {"code": code, "message": message}
        self._event(b"error", b'"error":', encode({"type": "server_error", "param": None, **error}))
        self._end("failed", False, usage=_usage(usage), error=error)

    def _end(self, status: str, stored: bool, **outcome: Any) -> None:
        response = self._response(status, stored, **outcome)
        if self._stream:
            self._event(b"response." + status.encode(), b'"response":', *response)
            self._answer.write(_DONE)
            self._answer.ended = True
        else:
            self._answer.json(200, *response)

    def _response(self, status: str, store: bool, **outcome: Any) -> Pieces:
        unknown = dict.fromkeys(("completed_at", "incomplete_details", "error", "usage"))
        rest = encode({"status": status, "store": store, **unknown, **outcome})
        return (self._fixed, b',"output":[', *self._output, b"],", rest[1:])

    def _open_item(self, prefix: str, *fields: bytes) -> None:
        self._item_id = item_id(prefix, self._id, self._index).encode()
        self._address = b'"item_id":"%b","output_index":%d,' % (self._item_id, self._index)
        self._item_event(b"response.output_item.added", b"in_progress", fields)

    def _close_item(self, status: bytes, *fields: bytes) -> str:
        item = self._item_event(b"response.output_item.done", status, fields)
        self._output += (b",", *item) if self._index else item
        self._index += 1
        return self._item_id.decode()

    def _item_event(self, name: bytes, status: bytes, fields: Pieces) -> Pieces:
        item = (b'{"id":"%b","status":"%b",' % (self._item_id, status), *fields, b"}")
        self._event(name, b'"output_index":%d,"item":' % self._index, *item)
        return item

    def _event(self, name: bytes, *fields: bytes) -> None:
        if self._stream:
            self._answer.write(_EVENT % (name, name) % self._sequence, *fields, b"}\n\n")
            self._sequence += 1


def item_id(prefix: str, response_id: str, index: int) -> str:
    """The id of an output item. It holds its response's, so `response_of` needs no index."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def response_of(item_id: str) -> str:
    """The id of the response that an output item came in."""
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "input_tokens": usage.input_tokens,
        "input_tokens_details": {"cached_tokens": 0},
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.thinking_tokens},
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }
