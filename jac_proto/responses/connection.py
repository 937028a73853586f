"""The client's end of an HTTP connection to a Responses server, from bytes to events."""

from collections.abc import Mapping

from jac_proto.errors import ConnectionLost, LimitExceeded, LocalProtocolError
from jac_proto.http.client import Head, HTTPClient, ResponseEnd
from jac_proto.http.headers import user_headers
from jac_proto.http.proxy import Proxy
from jac_proto.http.url import Url, parse_url
from jac_proto.limits import DEFAULT_LIMITS, MIB, Limits
from jac_proto.machine import Table
from jac_proto.redaction import Redactor
from jac_proto.responses.errors import BadResponse, ResponseCut, ResponseError, StatusError
from jac_proto.responses.events import Event
from jac_proto.responses.inbox import Inbox
from jac_proto.responses.operation import Operation
from jac_proto.responses.reader import ResponseReader

CLIENT = Table(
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
    b"accept-encoding": b"identity",  # A compressor would hold events back.
}


def check_http_url(url: Url) -> None:
    """Refuse a WebSocket URL."""
    if url.scheme not in ("http", "https"):
        raise LocalProtocolError("a Responses URL must start with http:// or https://")


class ResponsesConnection:
    """Carries one request at a time. Each one's events end in one `Finished` or `Failed`.

    `proxy` is what `choose_proxy` gave, if the transport goes through one.
    """

    def __init__(
        self,
        url: str | Url,
        *,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        allow_cleartext: bool = False,
        limits: Limits = DEFAULT_LIMITS,
        proxy: Proxy | None = None,
    ) -> None:
        self._url = parse_url(url) if isinstance(url, str) else url
        check_http_url(self._url)
        self.state = "idle"
        """A state of the table `CLIENT`."""
        self.inbox = Inbox(limits)
        self.holds_conversation = False
        """Always false, since a server ties nothing to an HTTP connection."""
        self._headers = user_headers(self._url, api_key, headers, allow_cleartext)
        self._allow_cleartext = allow_cleartext
        self._limits = limits
        self._proxy = proxy if proxy and proxy.forwards else None
        self._http = HTTPClient(limits)
        self._body: ResponseReader | None = None
        self._used = False
        self._prepare({})

    @property
    def finished(self) -> bool:
        """Whether the transport should be closed."""
        return self.state == "closed"

    def takes(self, operation: Operation) -> bool:
        """Whether `operation` is one for this connection, once it is idle."""
        return not operation.websocket

    def suits(self, operation: Operation) -> bool:
        """Always true, since one HTTP connection is as good as another."""
        return True

    def send_request(self, request: Operation | bytes, now: float) -> None:
        """Send an operation, or a body from `encode_request`. The connection must be `idle`."""
        operation = request if isinstance(request, Operation) else Operation(request)
        if not CLIENT.after(self.state, "request"):
            raise LocalProtocolError(f"cannot send a request while the connection is {self.state}")
        if not self.takes(operation):
            raise LocalProtocolError("this operation is for a WebSocket")
        if operation.headers != self._given:
            self._prepare(operation.headers)
        headers = self._lines if operation.body else self._lines_without_body
        target = self._url.responses_target(operation.path, operation.query)
        if self._proxy:
            target = self._url.absolute(target)
        self._http.send_request(operation.method, target, headers, operation.body)
        self.inbox.expect(operation, self._secrets, now)
        self._move("request")
        self._used = True

    def receive_data(self, data: bytes | memoryview, now: float) -> bool:
        """Take bytes from the server. True if they brought nothing but events."""
        data, body, lane = bytes(data), self._body, self._http.lane
        # A model's tokens come one to a read.
        if body and lane and (content := lane.whole_chunk(data)):
            room = self.inbox.count(len(data), now)
            body.receive_data(content)
            if not self.inbox.reader.outcome:
                return room
            self._see_outcome()
        elif self.state == "draining":
            self._receive(data)
        elif self.state not in ("idle", "closed"):
            room = self.inbox.count(len(data), now)
            self._receive(data)
            return room and self.state == "reading"
        elif data:
            self._move("close")
        return False

    def receive_eof(self, now: float) -> None:
        """The transport has ended."""
        if self.state in ("waiting", "reading"):
            self._end(self._http.receive_eof())
        self._move("close")

    def hold(self, held: bool, now: float) -> None:
        """Say whether the caller has stopped reading. Meanwhile silence is no fault."""
        self.inbox.hold(held, now)

    def close(self, now: float) -> None:
        """Give up the connection, failing any request."""
        self._close(ResponseCut, "the connection was closed")

    def next_deadline(self) -> float | None:
        """When the server will have been silent, or the connection unused, for too long."""
        if not self._used or self.inbox.held or self.state == "closed":
            return None
        if self.state == "idle":
            return self.inbox.heard_at + self._limits.keepalive_timeout
        if self.state == "draining":
            return self.inbox.heard_at + self._limits.close_timeout
        return self.inbox.silent_at()

    def handle_timer(self, now: float) -> None:
        """Close if the deadline has passed, failing any request."""
        deadline = self.next_deadline()
        if deadline is not None and now >= deadline:
            self._close(ResponseCut, *self.inbox.silence())

    def data_to_send(self, max_bytes: int = MIB) -> bytes:
        """The next bytes for the server. Empty when there are none."""
        return b"" if self.state == "closed" else self._http.data_to_send(max_bytes)

    def events(self) -> list[Event]:
        """The events since the last call."""
        return self.inbox.take()

    def _prepare(self, given: Mapping[str, str]) -> None:
        """Work out the headers for the requests that have `given` as their own."""
        url, proxy = self._url, self._proxy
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
        reader, operation = self.inbox.reader, self.inbox.operation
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
        if self.inbox.reader.outcome:
            self._body = None
            self._move("last event")

    def _close(self, kind: type[ResponseError], message: str, code: str | None = None) -> None:
        if self.state in ("waiting", "reading"):
            (self._body or self.inbox.reader).fail(kind, message, code)
        self._body = None
        self._move("close")

    def _move(self, trigger: str) -> None:
        self.state = CLIENT.after(self.state, trigger) or self.state
