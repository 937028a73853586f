"""The client's end of a connection to a Responses server, from bytes to events."""

from jac_proto.errors import ConnectionLost, LimitExceeded, LocalProtocolError
from jac_proto.http.auth import bearer_headers, hide_key
from jac_proto.http.client import End, Head, HTTPClient
from jac_proto.http.errors import one_line
from jac_proto.http.url import Url, parse_url
from jac_proto.limits import DEFAULT_LIMITS, MIB, Limits
from jac_proto.machine import Table
from jac_proto.responses.errors import BadResponse, ResponseCut, ResponseError
from jac_proto.responses.events import Event, Failed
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


def request_headers(
    url: Url, api_key: str | None, allow_cleartext: bool = False
) -> list[tuple[bytes, bytes]]:
    """The headers of every request to `url`. Refuses a URL or a key that must not be used."""
    if url.scheme not in ("http", "https"):
        raise LocalProtocolError("a Responses URL must start with http:// or https://")
    return [
        (b"Host", url.authority.encode()),
        *bearer_headers(url, api_key, allow_cleartext),
        (b"User-Agent", b"jac-proto"),
        (b"Content-Type", b"application/json"),
        (b"Accept", b"application/json, text/event-stream"),
        (b"Accept-Encoding", b"identity"),  # A compressor would hold events back.
    ]


class ResponsesConnection:
    """Carries one request at a time. Each one's events end in one `Finished` or `Failed`."""

    def __init__(
        self,
        url: str | Url,
        *,
        api_key: str | None = None,
        allow_cleartext: bool = False,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        url = parse_url(url) if isinstance(url, str) else url
        self.state = "idle"
        """A state of the table `CLIENT`. Close the transport once it is `closed`."""
        self._target = url.target("/v1/responses")
        self._headers = request_headers(url, api_key, allow_cleartext)
        self._api_key = api_key
        self._limits = limits
        self._http = HTTPClient(limits)
        self._reader: ResponseReader | None = None
        self._events: list[Event] = []
        self._unread = 0
        self._paused = False
        self._since: float | None = None

    @property
    def has_events(self) -> bool:
        """Whether `events` would give any."""
        return bool(self._events)

    @property
    def backlogged(self) -> bool:
        """Whether so many events wait that the caller should `pause` until it has taken them."""
        return self._unread >= self._limits.event_queue_size and bool(self._events)

    def send_request(self, body: bytes, now: float) -> None:
        """Send what `encode_request` made. The connection must be `idle`."""
        if not CLIENT.after(self.state, "request"):
            raise LocalProtocolError(f"cannot send a request while the connection is {self.state}")
        self._http.send_request("POST", self._target, self._headers, body)
        self._move("request")
        self._since = now

    def receive_data(self, data: bytes | memoryview, now: float) -> None:
        """Take bytes from the server."""
        if self.state in ("idle", "closed"):
            if data:
                self._move("close")
            return
        if self.state != "draining":
            self._since = now
        self._unread += len(data)
        for part in self._http.receive_data(bytes(data)):
            if isinstance(part, bytes):
                if self._reader:
                    self._reader.receive_data(part)
                    self._collect(self._reader)
            elif isinstance(part, Head):
                self._begin(part)
            else:
                self._end(part)

    def receive_eof(self, now: float) -> None:
        """The transport has ended."""
        if self.state in ("waiting", "reading"):
            self._end(self._http.receive_eof())
        self._move("close")

    def pause(self, paused: bool, now: float) -> None:
        """Say that the caller has stopped or resumed reading. Our pause is not their silence."""
        if self._paused and not paused:
            self._since = now
        self._paused = paused

    def next_deadline(self) -> float | None:
        """When the server will have been silent, or the connection unused, for too long."""
        if self._since is None or self._paused or self.state == "closed":
            return None
        if self.state == "idle":
            return self._since + self._limits.keepalive_timeout
        if self.state == "draining":
            return self._since + self._limits.close_timeout
        return self._since + self._limits.silence_timeout

    def handle_timer(self, now: float) -> None:
        """Close if the deadline has passed, failing any request."""
        deadline = self.next_deadline()
        if deadline is not None and now >= deadline:
            error = self._limits.exceeded("silence_timeout")
            self._close(ResponseCut, f"the server went silent: {error}", error.limit)

    def data_to_send(self, max_bytes: int = MIB) -> bytes:
        """The next bytes for the server. Empty when there are none."""
        return b"" if self.state == "closed" else self._http.data_to_send(max_bytes)

    def events(self) -> list[Event]:
        """The events since the last call."""
        events, self._events, self._unread = self._events, [], 0
        return events

    def _begin(self, head: Head) -> None:
        self._move("head")
        self._reader = ResponseReader(
            head.status, head.headers, api_key=self._api_key, limits=self._limits
        )
        if dict(head.headers).get(b"content-encoding", b"").lower() not in (b"", b"identity"):
            self._close(BadResponse, "the reply is compressed, though we asked for it not to be")

    def _end(self, end: End) -> None:
        if isinstance(end.error, ConnectionLost):
            self._close(ResponseCut, str(end.error))
        elif isinstance(end.error, LimitExceeded):
            self._close(BadResponse, str(end.error), end.error.limit)
        elif end.error:
            self._close(BadResponse, f"the reply is not valid HTTP: {end.error}")
        else:
            if self._reader:
                self._reader.receive_eof()
                self._collect(self._reader)
            self._move("end of body" if self._http.idle else "close")

    def _collect(self, reader: ResponseReader) -> None:
        self._events += reader.events()
        if reader.outcome:
            self._reader = None
            self._move("last event")

    def _close(self, kind: type[ResponseError], message: str, code: str | None = None) -> None:
        if self._reader:
            self._reader.fail(kind, message, code)
            self._collect(self._reader)
        elif self.state == "waiting":
            self._events.append(Failed(kind(hide_key(one_line(message), self._api_key), code=code)))
        self._move("close")

    def _move(self, trigger: str) -> None:
        self.state = CLIENT.after(self.state, trigger) or self.state
