"""Frames a response for its transport: as one JSON body, or as server-sent events.

The writer decides which events there are, and only a `Framer` knows how they travel. WebSocket mode
and `/responses/compact` have framers of their own.
"""

import math
from typing import Any, Protocol

from jac_proto._support.jsontext import dumps
from jac_proto._transport.http.exchange import Answer, Headers
from jac_proto.errors import ModelError
from jac_proto.sse import encode_event

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    # Without these, proxies gather or compress the events and so hold them back.
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),
)
_DONE = encode_event("[DONE]")


class EventSink(Protocol):
    """Takes one response. Each JSON text is a single line, and a long one comes in pieces."""

    def event(self, name: bytes, *pieces: bytes) -> None:
        """Send one event of the type `name`."""

    def events(self, name: bytes, texts: list[bytes]) -> None:
        """Send one event for each of `texts`. Tokens come this way."""

    def end(self, *response: bytes) -> None:
        """Finish after the last event. `response` is the JSON of the response that it held."""


class Framer(EventSink, Protocol):
    """Sends one response to the client that waits for it."""

    def refuse(self, error: ModelError) -> None:
        """Send an error in place of the response. No event has been sent."""


class JsonFramer:
    """Answers an HTTP request with one JSON object. It is given no events."""

    def __init__(self, answer: Answer) -> None:
        self._answer = answer

    def event(self, name: bytes, *pieces: bytes) -> None:
        """Drop the event."""

    def events(self, name: bytes, texts: list[bytes]) -> None:
        """Drop the events."""

    def end(self, *response: bytes) -> None:
        """Send the response."""
        self._answer.json(200, *response)

    def refuse(self, error: ModelError) -> None:
        """Send the error."""
        body = dumps({"error": _error_object(error)})
        self._answer.json(error.status or 500, body, headers=retry_headers(error))


class SseFramer:
    """Answers an HTTP request with server-sent events. The first event starts the answer."""

    def __init__(self, answer: Answer) -> None:
        self._answer = answer

    def start(self) -> None:
        """Start the answer."""
        self._answer.status, self._answer.headers = 200, _STREAM_HEADERS

    def event(self, name: bytes, *pieces: bytes) -> None:
        """Send one event."""
        if self._answer.status is None:
            self.start()
        self._answer.write(b"event: %b\ndata: " % name, *pieces, b"\n\n")

    def events(self, name: bytes, texts: list[bytes]) -> None:
        """Send several events, after the first."""
        data = texts[0] if len(texts) == 1 else (b"\n\nevent: %b\ndata: " % name).join(texts)
        self._answer.write(b"event: %b\ndata: %b\n\n" % (name, data))

    def end(self, *response: bytes) -> None:
        """Close the stream."""
        self._answer.write(_DONE)
        self._answer.ended = True

    def refuse(self, error: ModelError) -> None:
        """Send the error in place of a stream."""
        JsonFramer(self._answer).refuse(error)


def error_in_event(error: ModelError) -> dict[str, Any]:
    """Return `error` as an event holds it, with the headers that HTTP would have carried."""
    headers = {name.decode(): value.decode() for name, value in retry_headers(error)}
    return _error_object(error) | ({"headers": headers} if headers else {})


def _error_object(error: ModelError) -> dict[str, Any]:
    """Return what a client is told of `error`, in a body or in an event."""
    code = error.code or (None if error.type else "model_error")
    kind = error.type or (
        "invalid_request_error" if (error.status or 500) < 500 else "server_error"
    )
    return {"message": str(error), "type": kind, "param": error.param, "code": code}


def retry_headers(error: ModelError) -> Headers:
    """Return the headers that say whether, and when, to ask again."""
    headers = []
    if error.retry_after is not None:
        headers.append((b"retry-after", b"%d" % math.ceil(error.retry_after)))
        headers.append((b"retry-after-ms", b"%d" % round(error.retry_after * 1000)))
    if error.should_retry is not None:
        headers.append((b"x-should-retry", b"true" if error.should_retry else b"false"))
    return headers
