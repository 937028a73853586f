"""Numbers and encodes the events of one response, from `response.created` to the last."""

from typing import Any

import msgspec

from jac_proto import jsontext
from jac_proto.responses.response import JSONObject, member
from jac_proto.responses.server.outlet import Outlet

_UNKNOWN = dict.fromkeys(("completed_at", "incomplete_details", "error", "usage"))
# How the response ends, and what only this server can say of it.
_NOT_ADOPTED = {*_UNKNOWN, "status", "output", "id", "object", "store", "previous_response_id"}
_encode = msgspec.json.Encoder().encode
_encode_lines = msgspec.json.Encoder().encode_lines


def encode(value: Any) -> bytes:
    """JSON that stays one line even for a reader that splits lines as Unicode does."""
    return _one_line(jsontext.dumps(value))


def _one_line(text: bytes) -> bytes:
    if not (0xC2 in text or 0xE2 in text):  # Looking for one byte is far quicker than `replace`.
        return text
    text = text.replace(b"\xc2\x85", b"\\u0085")
    return text.replace(b"\xe2\x80\xa8", b"\\u2028").replace(b"\xe2\x80\xa9", b"\\u2029")


class Writer:
    """Gives `outlet` the events, if the response is a `stream`, and then the whole response.

    `head` holds the keys of the response that do not depend on how it ends.
    """

    def __init__(self, outlet: Outlet, head: JSONObject, stream: bool, store: bool) -> None:
        self.head = head
        self.sequence = 0
        """The next event's number. While it is 0, the response can still be refused."""
        self._outlet = outlet
        self._stream = stream
        self._store = store
        self._fixed = b""  # `head` can be large, and three events repeat it, so they share this.
        self._delta_name = self._delta = b""
        self._announced: set[str] = set()

    def start(self) -> None:
        """Begin the stream, unless it has begun."""
        if self._stream and not self.sequence:
            self._progress({"type": "response.created"}, "in_progress")
            self._progress({"type": "response.in_progress"}, "in_progress")

    def progress(self, event: JSONObject) -> None:
        """Pass on another server's event that holds a response with no output yet."""
        self.adopt(response := member(event, "response", dict))
        if event["type"] != "response.created":
            self._progress({"type": "response.created"}, "in_progress")
        rest = {name: value for name, value in event.items() if name != "response"}
        self._progress(rest, member(response, "status", str) or "in_progress")

    def adopt(self, response: JSONObject) -> None:
        """Take the keys of another server's response. Ours fill its gaps."""
        head = self.head | {
            name: value
            for name, value in response.items()
            if name not in _NOT_ADOPTED and (value is not None or name not in self.head)
        }
        if isinstance(head.get("created_at"), float):
            head["created_at"] = int(head["created_at"])
        if head != self.head:
            self.head, self._fixed = head, b""

    def pass_on(self, name: str, raw: bytes) -> None:
        """Write an event that already has the next number, and is one line."""
        if self._stream:
            if not raw.isascii():  # Nobody has read the fields that we do not know.
                raw = _one_line(raw.decode("utf-8", "replace").encode())
            self._outlet.events(name.encode(), [raw])
            self.sequence += 1

    def event(self, event: JSONObject) -> None:
        """Write any other event but the last."""
        if self._stream:
            self.start()
            data = encode({**event, "sequence_number": self.sequence})
            self._outlet.event(event["type"].encode(), data)
            self.sequence += 1

    def begin_deltas(self, event: JSONObject) -> None:
        """Make `event`, less its text, the pattern for `deltas`."""
        start = encode({name: value for name, value in event.items() if name != "delta"})[:-1]
        self._delta_name = event["type"].encode()
        self._delta = start.replace(b"%", b"%%") + b',"sequence_number":%d,"delta":%b}'

    def deltas(self, pieces: list[str]) -> None:
        """Write one event for each piece, in which there must be no surrogate."""
        if not self._stream:
            return
        if len(pieces) == 1:  # Usual for a model that waits between tokens.
            text = _encode(pieces[0])
            texts = [self._delta % (self.sequence, text if text.isascii() else _one_line(text))]
        else:
            lines = _one_line(_encode_lines(pieces)).splitlines()
            texts = list(map(self._delta.__mod__, enumerate(lines, self.sequence)))
        self._outlet.events(self._delta_name, texts)
        self.sequence += len(texts)

    def whole(self, outcome: JSONObject) -> JSONObject:
        """The response, given how it ends."""
        return {**self.head, **_UNKNOWN, **outcome}

    def end(self, event: JSONObject, outcome: JSONObject) -> None:
        """Write the last event."""
        response = self._response({**_UNKNOWN, **outcome})
        if self._stream:
            self.start()
            self._with_response(event, response)
        self._outlet.end(*response)

    def _progress(self, event: JSONObject, status: str) -> None:
        if self._stream and event["type"] not in self._announced:
            self._announced.add(event["type"])
            outcome: JSONObject = {**_UNKNOWN, "status": status, "store": self._store, "output": []}
            self._with_response(event, self._response(outcome))

    def _response(self, outcome: JSONObject) -> tuple[bytes, ...]:
        self._fixed = self._fixed or encode(self.head)[:-1] + b","
        return self._fixed, encode(outcome)[1:]

    def _with_response(self, event: JSONObject, response: tuple[bytes, ...]) -> None:
        start = encode({**event, "sequence_number": self.sequence})[:-1]
        self._outlet.event(event["type"].encode(), start, b',"response":', *response, b"}")
        self.sequence += 1
