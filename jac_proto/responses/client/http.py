"""The client's end of HTTP: a connection from bytes to events, and the reader of one body.

`ResponsesConnection` writes requests and takes the HTTP framing off their replies. It gives each
body to a `ResponseReader`, which also serves a program that has an HTTP client of its own. A body
may be an event stream, a plain response or an error, and all three come out as the same events.
"""

import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Mapping

from jac_proto._support.machine import Table
from jac_proto._support.redaction import Redactor
from jac_proto._transport.http.client import Head, HTTPClient, ResponseEnd
from jac_proto._transport.http.credentials import user_headers
from jac_proto._transport.http.errors import error_message
from jac_proto._transport.http.proxy import Proxy
from jac_proto._transport.http.url import Url
from jac_proto.errors import ConnectionLost, LimitExceeded, LocalProtocolError
from jac_proto.limits import DEFAULT_LIMITS, MIB, Limits
from jac_proto.responses.client.connection import AWAITING_REPLY, BaseConnection
from jac_proto.responses.client.operation import Operation
from jac_proto.responses.errors import BadResponse, ResponseCut, ResponseError, StatusError
from jac_proto.responses.events import Event, Failed, Finished
from jac_proto.responses.response import Response, member
from jac_proto.responses.stream import MAX_ERROR_BODY, EventReader, header_dict, parse_object
from jac_proto.sse import SSEDecoder

_STATES = Table(
    "Responses client",
    {
        ("idle", "request"): "waiting",
        ("waiting", "head"): "reading",
        ("reading", "last event"): "draining",
        ("draining", "end of body"): "idle",
        **{(state, "close"): "closed" for state in ("idle", "waiting", "reading", "draining")},
    },
)
_HEADERS = {
    b"user-agent": b"jac-proto",
    b"accept": b"application/json, text/event-stream",
    b"accept-encoding": b"identity",  # A server that compresses would hold events back.
}
_STATUSES = {"completed", "incomplete", "failed", "cancelled", "queued", "in_progress"}
_STREAM_START = re.compile(rb"(\xef\xbb\xbf)?[\r\n]{0,64}(data|event|id|retry|):").match
_NO_ENDPOINT = " (the URL may be wrong, or the server may have only Chat Completions)"


class ResponsesConnection(BaseConnection):
    """An HTTP/1.1 connection to a Responses server, which carries one request at a time.

    Drive it as you would a `ClientConnection`. The events of each request end in exactly one
    `Finished` or `Failed`.

    Args:
        url: The server's base URL or endpoint, starting with `http://` or `https://`.
        now: The current time in seconds, on any clock that does not go back.
        api_key: Sent as a bearer key.
        headers: Sent with every request. Like the key, they are kept out of errors.
        allow_cleartext: Also send the key and headers without TLS to a host that is not loopback.
        limits: The sizes and timeouts.
        proxy: What `choose_proxy` gave, if your socket goes through a proxy.

    Raises:
        LocalProtocolError: The URL, the key or a header cannot be used.
    """

    def __init__(
        self,
        url: str | Url,
        now: float,
        *,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        allow_cleartext: bool = False,
        limits: Limits = DEFAULT_LIMITS,
        proxy: Proxy | None = None,
    ) -> None:
        super().__init__(url, now, _STATES, limits)
        check_http_url(self.url)
        self._headers = user_headers(self.url, api_key, headers, allow_cleartext)
        self._allow_cleartext = allow_cleartext
        self._proxy = proxy if proxy and proxy.forwards else None
        self._http = HTTPClient(limits)
        self._body: ResponseReader | None = None
        self._used = False
        self._prepare({})

    def takes(self, operation: Operation) -> bool:
        """Return True unless `operation` was made for a WebSocket."""
        return not operation.websocket

    def suits(self, operation: Operation) -> bool:
        """Return True for any `operation`, since a server ties nothing to one HTTP connection."""
        return True

    def send_request(self, request: Operation | bytes, now: float) -> None:
        """Queue a request for `data_to_send`.

        Args:
            request: An operation, or a body from `encode_request`.
            now: The current time.

        Raises:
            LocalProtocolError: The connection is not `idle`, the operation is for a WebSocket, or
                one of its headers cannot be sent.
        """
        operation = request if isinstance(request, Operation) else Operation(request)
        self._check_idle()
        if not self.takes(operation):
            raise LocalProtocolError("this operation is for a WebSocket")
        if operation.headers != self._given:
            self._prepare(operation.headers)
        headers = self._lines if operation.body else self._lines_without_body
        target = self.url.responses_target(operation.path, operation.query)
        if self._proxy:
            target = self.url.absolute(target)
        self._http.send_request(operation.method, target, headers, operation.body)
        self._expect_reply(operation, self._secrets, now)
        self._used = True

    def receive_data(self, data: bytes | memoryview, now: float) -> bool:
        """Take `data` from the server at the time `now`.

        This never raises because of the bytes, and keeps no reference to them.

        Returns:
            True if they brought nothing but events for the queue. There is then no new output,
                earlier deadline or backpressure to look for.
        """
        data, body, lane = bytes(data), self._body, self._http.lane
        # A token usually comes as one read that holds one whole chunk, which needs no HTTP parser.
        if body and lane and (content := lane.whole_chunk(data)):
            room = self._count_input(len(data), now)
            body.receive_data(content)
            if not self.reader.outcome:
                return room
            self._see_outcome()
        elif self.state == "draining":
            self._receive(data)
        elif self.state not in ("idle", "closed"):
            room = self._count_input(len(data), now)
            self._receive(data)
            return room and self.state == "reading"
        elif data:
            self._move("close")
        return False

    def receive_eof(self, now: float) -> None:
        """Note that the socket has ended at `now`. An unfinished reply fails with `ResponseCut`."""
        if self.state in AWAITING_REPLY:
            self._end(self._http.receive_eof())
        self._move("close")

    def next_deadline(self) -> float | None:
        """Return when the server will have been silent, or the connection unused, for too long."""
        if not self._used or self.held or self.state == "closed":
            return None
        if self.state == "idle":
            return self._heard_at + self._limits.keepalive_timeout
        if self.state == "draining":
            return self._heard_at + self._limits.close_timeout
        return self._silence_deadline()

    def handle_timer(self, now: float) -> None:
        """Close if `now` is past the deadline, and fail any request. An early call is harmless."""
        deadline = self.next_deadline()
        if deadline is not None and now >= deadline:
            self._close_for_silence()

    def data_to_send(self, max_bytes: int = MIB) -> bytes:
        """Return at most `max_bytes` for the server, or no bytes if none wait."""
        return b"" if self.state == "closed" else self._http.data_to_send(max_bytes)

    def _prepare(self, given: Mapping[str, str]) -> None:
        """Build the header lines for requests whose own headers are `given`.

        The lines are kept, since nearly every request has the headers of the one before.
        """
        url, proxy = self.url, self._proxy
        users = self._headers | user_headers(url, None, given, self._allow_cleartext)
        ours = {b"host": url.authority.encode(), **(proxy.headers if proxy else {}), **_HEADERS}
        self._lines = list((ours | {b"content-type": b"application/json"} | users).items())
        self._lines_without_body = list((ours | users).items())
        self._secrets = Redactor(((proxy.secrets if proxy else {}) | users).items())
        self._given = dict(given)

    def _receive(self, data: bytes) -> None:
        for part in self._http.receive_data(data):
            if isinstance(part, Head):
                self._begin(part)
            elif isinstance(part, ResponseEnd):
                self._end(part)
            elif self._body:
                self._body.receive_data(part)
                self._see_outcome()

    def _begin(self, head: Head) -> None:
        self._move("head")
        reader, operation = self.reader, self._operation
        self._body = ResponseReader(
            head.status, head.headers, limits=self._limits, operation=operation, into=reader
        )
        if self._proxy and head.status == 407:
            self._body = None  # The body is not read, since it may quote the credentials.
            self._close(StatusError, self._proxy.refusal("the request", head.status))
        elif reader.headers.get("content-encoding", "").lower() not in ("", "identity"):
            self._close(BadResponse, "the reply is compressed, though we asked for it not to be")

    def _end(self, end: ResponseEnd) -> None:
        if isinstance(end.error, ConnectionLost):
            self._close(ResponseCut, str(end.error))
        elif isinstance(end.error, LimitExceeded):
            self._close(BadResponse, str(end.error), end.error.limit)
        elif end.error:
            self._close(BadResponse, f"the reply is not valid HTTP: {end.error}")
        else:
            if self._body:
                self._body.receive_eof()
                self._see_outcome()
            self._move("end of body" if self._http.idle else "close")

    def _see_outcome(self) -> None:
        if self.reader.outcome:
            self._body = None
            self._move("last event")

    def _close(self, kind: type[ResponseError], message: str, code: str | None = None) -> None:
        if self.state in AWAITING_REPLY:
            (self._body or self.reader).fail(kind, message, code)
        self._body = None
        self._move("close")


class ResponseReader:
    """Turns the body of one HTTP reply into events, for use with any HTTP client.

    The events end in exactly one `Finished` or `Failed`. Nothing that the server sends makes a
    method raise, apart from `result`.

    Args:
        status: The reply's HTTP status.
        headers: The reply's headers.
        api_key: The key that was sent. It is given only so that errors do not show it.
        limits: The sizes that the reply must keep to.
        operation: What was asked. The default is a request for a new response.
        into: The `EventReader` to use, if you already have one.
    """

    def __init__(
        self,
        status: int,
        headers: Mapping[str, str] | Iterable[tuple[bytes, bytes]],
        *,
        api_key: str | None = None,
        limits: Limits = DEFAULT_LIMITS,
        operation: Operation | None = None,
        into: EventReader | None = None,
    ) -> None:
        self._operation = operation or Operation()
        self._reader = into or self._operation.new_reader(limits)
        self._reader.status, self._reader.headers = status, header_dict(headers)
        if api_key:
            self._reader.secrets = Redactor([(b"api-key", api_key.encode())])
        self._status = status
        self._limits = limits
        self._body = bytearray()
        self._succeeded = 200 <= status < 300
        content_type = self._reader.headers.get("content-type", "")
        self._media_type = content_type.partition(";")[0].strip().lower()
        streamed = self._succeeded and self._media_type == "text/event-stream"
        self._sse = SSEDecoder(limits) if streamed else None

    @property
    def outcome(self) -> Finished | Failed | None:
        """The last event, once it has come. Later input is ignored."""
        return self._reader.outcome

    def receive_data(self, data: bytes | memoryview) -> None:
        """Take `data`, the next bytes of the body."""
        if self._reader.outcome:
            return
        try:
            if sse := self._sse:
                self._reader.read(sse.feed_data(data))
                if sse.error:
                    raise sse.error
            else:
                self._add_to_body(data)
        except LimitExceeded as error:
            self.fail(BadResponse, str(error), error.limit)

    def receive_eof(self) -> None:
        """Note that the body has ended. A reply that is not a stream is parsed now."""
        if self._sse or self.outcome:
            self._reader.end()
        elif self._succeeded:
            self._read_plain_body()
        else:
            self._read_error_body()

    def fail(self, kind: type[ResponseError], message: str, code: str | None = None) -> None:
        """End the reply because its transport has failed. This does nothing if it has ended.

        A reply whose status is not a success still ends in `StatusError`, which says more.

        Args:
            kind: The class of the error, such as `ResponseCut`.
            message: The error's text.
            code: The error's `code`.
        """
        if self._succeeded or self.outcome:
            self._reader.fail(kind, message, code)
        else:
            self._read_error_body()

    def events(self) -> list[Event]:
        """Return the events since the last call."""
        return self._reader.events()

    def result(self) -> Response:
        """Return the response of a reply that has ended.

        Raises:
            ResponseError: The reply failed.
            LocalProtocolError: The reply has not ended.
        """
        return self._reader.result()

    def _add_to_body(self, data: bytes | memoryview) -> None:
        self._body += data
        if not self._succeeded:
            if len(self._body) > MAX_ERROR_BODY:
                self._read_error_body()
        elif not self._media_type and _STREAM_START(self._body):
            self._sse, start, self._body = SSEDecoder(self._limits), self._body, bytearray()
            self.receive_data(bytes(start))
        elif len(self._body) > self._limits.max_body_size:
            raise self._limits.exceeded("max_body_size")

    def _read_plain_body(self) -> None:
        body, reply = bytes(self._body).removeprefix(BOM_UTF8), self._operation.reply
        try:
            data = parse_object(body or b"{}", self._limits)
        except LimitExceeded as error:
            return self.fail(BadResponse, str(error), error.limit)
        if data is not None:
            status = member(data, "status", str) or ("completed" if "output" in data else "")
            if data.get("error"):
                judged = reply == "answer" or status not in _STATUSES
                return self._reader.read_whole(data, "failed" if judged else status, judged)
            if status in _STATUSES or reply == "object":
                return self._reader.read_whole(data, status or "completed", reply == "answer")
        seen = error_message(self._status, self._body[:MAX_ERROR_BODY], self._reader.secrets)
        self.fail(BadResponse, f"the reply is not a response ({seen})")

    def _read_error_body(self) -> None:
        advice = _NO_ENDPOINT if self._status == 404 and not self._operation.path else ""
        self._reader.read_refusal(self._status, bytes(self._body), advice)


def check_http_url(url: Url) -> None:
    """Raise LocalProtocolError if `url` is a WebSocket URL."""
    if url.scheme not in ("http", "https"):
        raise LocalProtocolError("a Responses URL must start with http:// or https://")
