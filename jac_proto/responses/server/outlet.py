"""Where a response's events go. Only an outlet knows how they are framed."""

import math
from typing import Any, Protocol

from jac_proto.errors import ModelError
from jac_proto.http.exchange import Answer, Headers
from jac_proto.jsontext import dumps
from jac_proto.sse import encode_event

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    # Without these, proxies gather or compress the events and so hold them back.
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),
)
_DONE = encode_event("[DONE]")


class Outlet(Protocol):
    """One response's transport. All JSON comes as one line, and long JSON in pieces."""

    def event(self, name: bytes, *pieces: bytes) -> None:
        """Send one event of the type `name`."""

    def events(self, name: bytes, texts: list[bytes]) -> None:
        """Send one event for each of `texts`. Tokens come this way."""

    def end(self, *response: bytes) -> None:
        """The last event has been sent. `response` is the object that it held."""

    def refuse(self, error: ModelError) -> None:
        """End in an error, before any event has been sent."""


class WholeResponse:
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
        body = dumps({"error": error_object(error)})
        self._answer.json(error.status or 500, body, headers=retry_headers(error))


class EventStream:
    """Answers an HTTP request with server-sent events. The first event starts the answer."""

    def __init__(self, answer: Answer) -> None:
        self._answer = answer

    def event(self, name: bytes, *pieces: bytes) -> None:
        """Send one event."""
        answer = self._answer
        if answer.status is None:
            answer.status, answer.headers = 200, _STREAM_HEADERS
        answer.write(b"event: %b\ndata: " % name, *pieces, b"\n\n")

    def events(self, name: bytes, texts: list[bytes]) -> None:
        """Send several events, after the first."""
        head = b"event: %b\ndata: " % name
        self._answer.write(b"%b%b\n\n" % (head, (b"\n\n" + head).join(texts)))

    def end(self, *response: bytes) -> None:
        """Close the stream."""
        self._answer.write(_DONE)
        self._answer.ended = True

    def refuse(self, error: ModelError) -> None:
        """Send the error in place of a stream."""
        WholeResponse(self._answer).refuse(error)


def error_object(error: ModelError) -> dict[str, Any]:
    """What a client is told of `error`, in a body or in an event."""
    code = error.code or (None if error.type else "model_error")
    kind = error.type or (
        "invalid_request_error" if (error.status or 500) < 500 else "server_error"
    )
    return {"message": str(error), "type": kind, "param": error.param, "code": code}


def error_in_event(error: ModelError) -> dict[str, Any]:
    """Like `error_object`, with the headers that an HTTP status would have come with."""
    headers = {name.decode(): value.decode() for name, value in retry_headers(error)}
    return error_object(error) | ({"headers": headers} if headers else {})


def retry_headers(error: ModelError) -> Headers:
    """The headers that say whether, and when, to ask again."""
    headers = []
    if error.retry_after is not None:
        headers.append((b"retry-after", b"%d" % math.ceil(error.retry_after)))
        headers.append((b"retry-after-ms", b"%d" % round(error.retry_after * 1000)))
    if error.should_retry is not None:
        headers.append((b"x-should-retry", b"true" if error.should_retry else b"false"))
    return headers
