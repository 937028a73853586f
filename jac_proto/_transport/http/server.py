"""The server's end of an HTTP/1.1 connection: framing, keep-alive, limits and timers.

The connection serves one request at a time, and passes through the states in `CONNECTION`:

- `head`: the request's head is arriving. The fast lane in `heads` reads a plain one, and h11 reads
  any other.
- `key`: the key is being checked. This lasts only if the key function is async.
- `body` and `answering`: an `Exchange` takes the body, and then gives the answer.
- `idle`: the connection waits for the next request.
- `refusing`: an answer is being sent before the whole request was read. The connection closes after
  it, since the next request's start is unknown.
- `upgraded` and `closed`: this machine has nothing more to do.

The invariant is that a client cannot hold anything without a bound. Every wait has a deadline, no
body is parsed before its key is accepted, and pipelined requests are kept only up to
`max_head_size`.
"""

import inspect
import re
from collections.abc import Callable
from datetime import UTC, datetime
from functools import lru_cache
from typing import Generic, Literal, TypeAlias

import attrs
import h11

from jac_proto._support.machine import Table, earliest
from jac_proto._transport.http.admission import AuthenticatedClient, Gate, KeyLookup, path_of
from jac_proto._transport.http.errors import PHRASES
from jac_proto._transport.http.exchange import Exchange, Headers, StallTimer, StoreJob, Work
from jac_proto._transport.http.heads import (
    RequestHead,
    has_token,
    has_valid_host,
    oversize_status,
    plain_request,
    write_head,
)
from jac_proto.limits import KIB, Limits

State: TypeAlias = Literal[
    "head", "key", "body", "answering", "idle", "refusing", "upgraded", "closed"
]

CONNECTION: Table[State] = Table(
    "HTTP server connection",
    {
        ("head", "head read"): "key",
        ("head", "refuse"): "refusing",
        ("head", "close"): "closed",
        ("key", "key checked"): "body",
        ("key", "upgrade"): "upgraded",
        ("key", "refuse"): "refusing",
        ("key", "close"): "closed",
        ("body", "body read"): "answering",
        ("body", "refuse"): "refusing",
        ("body", "close"): "closed",
        ("answering", "answer sent"): "idle",
        ("answering", "close"): "closed",
        ("idle", "first byte"): "head",
        ("idle", "close"): "closed",
        ("refusing", "close"): "closed",
    },
)

_CONTINUE = h11.InformationalResponse(status_code=100, headers=[], reason=b"Continue")
_NO_HEAD = RequestHead()
_FIRST_REQUEST_WAIT = 0.25  # A draining server waits this many seconds for a silent new connection.


@attrs.frozen
class Upgrade:
    """The event of an `HttpServer` whose client has shown a valid key and asks for a WebSocket.

    The `HttpServer` does nothing more. Pass the event to `Site.websocket`, and if that returns
    None, to a JAC `ServerConnection.accept`. The machine that takes it answers the request.
    """

    data: bytes = attrs.field(repr=False)
    """The bytes of the request and of all that followed it."""
    path: str
    """The request's path, without its query."""
    user: str
    """The user whom the key names."""
    headers: Headers = attrs.field(repr=False)
    """The request's headers, with names in lower case."""
    method: str
    """The request's method. The machine that takes over refuses any but GET."""
    http_version: bytes
    """The request's version of HTTP, such as `b"1.1"`."""
    rest: bytes = attrs.field(repr=False)
    """The end of `data` that followed the request's head."""


class HttpServer(Generic[Work]):
    """The machine for one client's HTTP/1.1 connection. `Site.connection` makes it.

    Feed it the socket's bytes, send what `data_to_send` gives, and call `handle_timer` at
    `next_deadline()`. Its `events` are replies to run a model for, and `Upgrade`. Each `now` is in
    seconds, on a clock that does not go back.
    """

    def __init__(
        self,
        gate: Gate[Work],
        limits: Limits,
        wall_time: Callable[[], float],
        now: float,
        full: bool = False,
    ) -> None:
        self.state: State = "head"
        """The stage of the current request, such as `"head"`, `"answering"` or `"closed"`."""
        self.finished = False
        """True once nothing more will be read or sent, so the transport should be closed.

        Close its sending half first, and read on for a while. Closing a socket that has unread
        bytes resets the connection, and the client may then lose the answer.
        """
        self.full = full
        """True if the server has too many connections. The request is then refused with 503."""
        self.client: AuthenticatedClient | None = None
        """The client that last showed a valid key on this connection, if any has."""
        self.lookup: KeyLookup | None = None
        """The pending result of a binding's async key function.

        The binding clears this, stops reading, awaits the result and passes it to `key_checked`.
        """
        self._gate = gate
        self._head = _NO_HEAD
        self._head_size = 0
        self._limits = limits
        self._wall_time = wall_time
        self._h11: h11.Connection | None = None  # h11 reads a request that is not plain.
        self._missing = 0  # This counts the bytes still to come of a plain request's body.
        self._exchange: Exchange[Work] = Exchange(now)
        self._events: list[Work | Upgrade] = []
        # This holds the head so far, or the pipelined requests that wait their turn.
        self._unread = bytearray()
        self._interim = b""
        # The framing is None until the answer's head has been sent.
        self._framing: Literal["chunks", "plain", "no body"] | None = None
        self._chunks = 0
        self._reusable = True
        self._closing = False  # The request has asked that the connection close after it.
        self._stall = StallTimer(limits.stall_timeout, now)
        self._since = now  # The current state's timeout counts from this moment.

    @property
    def pending(self) -> int:
        """About how many bytes wait to be sent. Pause the model while this is large."""
        return self._exchange.pending

    @property
    def expected(self) -> int:
        """How many bytes of a request's body are still due. One large read can take them all."""
        return self._missing if self.state == "body" else 0

    def events(self) -> list[Work | Upgrade]:
        """Return the replies to run a model for, and any `Upgrade`, since the last call."""
        events, self._events = self._events, []
        return events

    def receive_data(self, data: bytes | memoryview, now: float) -> None:
        """Take bytes from the client. Bad ones are answered with an error, and never raise.

        Args:
            data: The bytes. No reference to them is kept.
            now: The current time.
        """
        if not data:
            return
        if self.state == "answering" and self._reusable:
            self._keep_pipelined(data)
        elif self.state in ("idle", "head", "key", "body"):
            self._read(data, now)

    def key_checked(self, verdict: object, now: float) -> None:
        """Go on with the request that `lookup` was for, unless it has timed out.

        Args:
            verdict: What the key function returned or raised.
            now: The current time.
        """
        if self.state == "key":
            early = bytes(self._unread)
            self._admit(verdict, now)
            if self._h11:
                self._parse(self._h11, now)
            else:
                self._read_plain_body(early, now)

    def receive_eof(self, now: float) -> None:
        """Say that the client has closed its side. An answer that is complete is still sent.

        Args:
            now: The current time.
        """
        self._reusable = False
        if not self._exchange.answer.ended:
            self._close()

    def drain(self, now: float) -> None:
        """Finish the current request, if there is one, and then close.

        Args:
            now: The current time.
        """
        self._reusable = False
        # The first request of a new connection is on its way, and its client would not repeat it.
        if self.state == "idle" and not self._unread:
            self._close()
        elif self.state == "head" and not self._unread:
            self._since = min(self._since, now + _FIRST_REQUEST_WAIT - self._limits.head_timeout)

    def shut_down(self, now: float) -> None:
        """End the current request with a 503 or an error event, and then close.

        Args:
            now: The current time.
        """
        self._reusable = False
        if self.state in ("body", "answering"):
            self._exchange.shut_down(now)
            self._notice_early_answer(now)
        elif self.state != "refusing":
            self._close()

    def next_job(self) -> StoreJob | None:
        """Return a job to run, if one is due. Only a site that has a `database` gives any."""
        return self._exchange.next_job()

    def data_to_send(self, max_bytes: int = 256 * KIB) -> bytes:
        """Return the next bytes for the client, which are empty if none wait.

        Args:
            max_bytes: The most of an answer's body to include. Its head and framing come on top.
        """
        data, self._interim = self._interim, b""
        exchange = self._exchange
        answer = exchange.answer
        if answer.status is None or self.state not in ("answering", "refusing"):
            return data
        self._stall.progressed = True
        if self._framing is None:
            data += self._start_answer(answer.status)
        body = exchange.take(max_bytes)
        if self._framing == "chunks":
            if body:
                data += b"%x\r\n%b\r\n" % (len(body), body)
        elif self._framing == "plain":
            data += body
        if answer.ended and not answer.size:
            if self._framing == "chunks":
                data += b"0\r\n\r\n"
            self._end_answer()
        return data

    def next_deadline(self) -> float | None:
        """Return when `handle_timer` is next needed. A time that has passed means at once."""
        return earliest(self._own_deadline(), self._exchange.next_deadline())

    def handle_timer(self, now: float) -> None:
        """Act on the deadlines that have passed by `now`. It is harmless when early or repeated."""
        self._exchange.handle_timer(now)
        if (work := self._exchange.take_work()) is not None:
            self._events.append(work)
        self._notice_early_answer(now)
        deadline = self._own_deadline()
        if deadline is None or now < deadline:
            return
        if self.state == "idle" and self._unread:
            self._read(b"", now)
        elif self.state == "head" and self._unread:
            self._refuse_limit(408, "head_timeout", now)
        elif self.state == "key":
            self.key_checked(self._limits.exceeded("head_timeout"), now)
        elif self.state in ("idle", "head") or self._stall.expired(now, self.pending > 0):
            self._close()

    def _own_deadline(self) -> float | None:
        match self.state:
            case "answering" | "refusing":
                return self._stall.deadline
            case "idle":  # A pipelined request is due at once.
                return self._since + (0 if self._unread else self._limits.keepalive_timeout)
            case "head" | "key":
                return self._since + self._limits.head_timeout
            case _:
                return None

    def _move(self, trigger: str, now: float) -> None:
        self.state = CONNECTION.moves[self.state, trigger]
        if self.state != "key":  # The head and the key check share one `head_timeout`.
            self._since = self._stall.since = now

    def _read(self, data: bytes | memoryview, now: float) -> None:
        if self.state == "idle":
            self._move("first byte", now)
            if self._unread:
                data = bytes(self._unread + data)
                self._unread.clear()
        if self._h11 is None:
            if self.state != "head":
                return self._read_plain_body(data, now)
            if plain := plain_request(data, self._limits.max_head_size):
                head, head_size, self._missing = plain
                self._read_head(head, now)
                return self._read_plain_body(memoryview(data)[head_size:], now)
            self._h11 = h11.Connection(h11.SERVER, self._limits.max_head_size)
        data = bytes(data)
        if self.state in ("head", "key"):
            if not self._unread:
                data = data.lstrip(b"\r\n")  # RFC 9112 section 2.2
            self._unread += data
        if data:  # h11 would take empty data for the end of the stream.
            self._h11.receive_data(data)
            self._parse(self._h11, now)

    def _read_plain_body(self, data: bytes | memoryview, now: float) -> None:
        if self.state == "key":
            self._unread += data
        elif self.state == "body":
            piece = data[: self._missing]
            self._missing -= len(piece)
            self._exchange.receive_body(piece, now)
            if not self._missing:
                self._end_request(data[len(piece) :], now)
            self._notice_early_answer(now)

    def _parse(self, connection: h11.Connection, now: float) -> None:
        try:
            while self.state in ("head", "body"):
                event = connection.next_event()
                if isinstance(event, h11.Request):
                    self._read_unusual_head(event, len(connection.trailing_data[0]), now)
                elif isinstance(event, h11.Data):
                    self._read_body(event, now)
                elif isinstance(event, h11.EndOfMessage):
                    self._end_request(connection.trailing_data[0], now)
                else:
                    break
        except h11.RemoteProtocolError as error:
            # h11's own words quote the offending line, which may hold a key.
            if error.error_status_hint == 431:
                self._refuse_head_size(now)
            elif error.error_status_hint == 501:
                status = 501 if _chunked_comes_last(self._unread) else 400  # RFC 9112 section 6.3
                self._refuse(status, "Transfer-Encoding may only be chunked", "bad_http", now)
            else:
                self._refuse(400, "the request is not valid HTTP/1.1", "bad_http", now)
        self._notice_early_answer(now)
        if self.state == "body" and connection.they_are_waiting_for_100_continue:
            self._interim = connection.send(_CONTINUE)

    def _read_unusual_head(self, request: h11.Request, following: int, now: float) -> None:
        headers, version = list(request.headers), request.http_version
        fields = dict(headers)
        head = RequestHead(request.method.decode(), request.target.decode(), headers, version)
        self._head = head
        self._head_size = len(self._unread) - following
        self._chunks = 0
        self._closing = version < b"1.1" or has_token(headers, b"connection", b"close")
        # h11 applies its limit only to a head that is still incomplete.
        if self._head_size > self._limits.max_head_size:
            self._refuse_head_size(now)
        elif not version.startswith(b"1."):
            self._refuse(505, "this server speaks HTTP/1.1", "bad_http", now)
        elif b"transfer-encoding" in fields and (b"content-length" in fields or version == b"1.0"):
            # RFC 9112 section 6.1: a proxy may have framed this request differently.
            self._refuse(400, "the request's length is ambiguous", "bad_http", now)
        elif head.method == "CONNECT":
            self._refuse(501, "this server is not a proxy", "bad_http", now)
        else:
            self._read_head(head, now)

    def _read_head(self, head: RequestHead, now: float) -> None:
        self._head = head
        if self.full:
            self._refuse_limit(503, "max_connections", now)
        elif not has_valid_host(head):
            self._refuse(400, "the Host header is missing or malformed", "bad_http", now)
        else:
            self._move("head read", now)
            verdict = self._gate.check(head.method, head.target, head.headers)
            if isinstance(verdict, KeyLookup):
                self.lookup = verdict
            else:
                self._admit(verdict, now)

    def _admit(self, verdict: object, now: float) -> None:
        received, self._unread = self._unread, bytearray()
        method, target, headers, version = self._head
        if b"websocket" not in dict(headers).get(b"upgrade", b"").lower():
            self._move("key checked", now)
            self._exchange, client = self._gate.open(method, target, headers, verdict, now)
            self._set_client(client)
        elif isinstance(admitted := self._gate.upgrade(headers, verdict), AuthenticatedClient):
            self._move("upgrade", now)
            self._set_client(admitted)
            data, path = bytes(received), path_of(target)
            rest = data[self._head_size :]
            self._events.append(Upgrade(data, path, admitted.user, headers, method, version, rest))
        else:
            self._move("refuse", now)
            self._exchange.answer = admitted

    def _set_client(self, client: AuthenticatedClient | None) -> None:
        if client and self.client:
            self.client.leave()
        self.client = client or self.client

    def _read_body(self, piece: h11.Data, now: float) -> None:
        self._chunks += piece.chunk_end
        if self._chunks > self._limits.max_fragments:
            self._refuse_limit(413, "max_fragments", now)
        else:
            self._exchange.receive_body(piece.data, now)

    def _end_request(self, following: bytes | memoryview, now: float) -> None:
        self._move("body read", now)
        if following:
            self._keep_pipelined(following)
        work = self._exchange.end_body(now, paced=True)
        if work is not None:
            self._events.append(work)

    def _keep_pipelined(self, data: bytes | memoryview) -> None:
        """Keep pipelined requests. A client that sends too many has to repeat them elsewhere."""
        self._unread += data
        if len(self._unread) > self._limits.max_head_size:
            self._unread.clear()
            self._reusable = False

    def _notice_early_answer(self, now: float) -> None:
        if self.state == "body" and self._exchange.answer.status is not None:
            self._move("refuse", now)

    def _refuse(self, status: int, message: str, code: str, now: float) -> None:
        self._move("refuse", now)
        self._replace_exchange()
        self._exchange.answer.error(status, message, code)
        self._gate.label(self._exchange.answer, self.client.user if self.client else None, ())

    def _refuse_limit(self, status: int, limit: str, now: float) -> None:
        self._refuse(status, str(self._limits.exceeded(limit)), limit, now)

    def _refuse_head_size(self, now: float) -> None:
        self._refuse_limit(oversize_status(self._unread, self._limits), "max_head_size", now)

    def _start_answer(self, status: int) -> bytes:
        answer, head = self._exchange.answer, self._head
        headers = [(b"date", _http_date(int(self._wall_time()))), *answer.headers]
        if self.state == "refusing" or self._closing or not self._reusable:
            headers.append((b"connection", b"close"))
        if head.method == "HEAD":
            self._framing = "no body"
        elif b"content-length" in dict(headers) or head.http_version == b"1.0":
            self._framing = "plain"
        else:
            self._framing = "chunks"
            headers.append((b"transfer-encoding", b"chunked"))
        reason = PHRASES.get(status, "")  # An upstream may have a status of its own, like 529.
        return write_head(f"HTTP/1.1 {status:d} {reason}".encode(), headers)

    def _end_answer(self) -> None:
        if self.state == "refusing" or self._closing or not self._reusable:
            self._close()
            return
        # `data_to_send` is not given the time, so the keep-alive wait counts from the latest moment
        # that we know of.
        self._move("answer sent", max(self._stall.since, self._exchange.answer.written_at))
        self._replace_exchange()
        self._head, self._framing, self._h11 = _NO_HEAD, None, None

    def _replace_exchange(self) -> None:
        self._exchange.abandon()
        self._exchange = Exchange(self._since)

    def _close(self) -> None:
        self.state = CONNECTION.after(self.state, "close") or self.state
        self.finished = self.state == "closed"
        self._replace_exchange()
        if self.client and self.finished:
            self.client.leave()
        if self.lookup and inspect.iscoroutine(self.lookup.result):
            self.lookup.result.close()
        self.lookup = None
        # Free the buffers now. Our owner may be in a reference cycle, which would keep them until
        # the garbage collector runs.
        self._unread, self._h11 = bytearray(), None


def _chunked_comes_last(received: bytearray) -> bool:
    """Whether the last transfer coding is `chunked`. h11 gives no headers when it refuses one."""
    head = re.split(rb"\n\r?\n", received, maxsplit=1)[0].lower()
    codings = b",".join(re.findall(rb"\ntransfer-encoding:(.*(?:\n[ \t].*)*)", head))
    return codings.replace(b",", b" ").split()[-1:] == [b"chunked"]


@lru_cache(maxsize=1)
def _http_date(seconds: int) -> bytes:
    # Unlike strftime, ctime keeps to English in every locale.
    weekday, month, day, clock, year = datetime.fromtimestamp(seconds, UTC).ctime().split()
    return f"{weekday}, {day:0>2} {month} {year} {clock} GMT".encode()
