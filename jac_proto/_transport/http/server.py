"""The server's end of an HTTP/1.1 connection: framing, keep-alive, limits and timers.

A plain request is read by the lane in `heads`, and any other by h11.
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
from jac_proto._transport.http.exchange import Exchange, Headers, Work
from jac_proto._transport.http.handshake import has_token, has_valid_host, oversize_status
from jac_proto._transport.http.heads import RequestHead, plain_request, write_head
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


@attrs.frozen
class Upgrade:
    """A `user` asks for a WebSocket at `path`. `data` is the request and what followed it.

    The connection now belongs to whoever reads `data`; this machine does nothing more.
    """

    data: bytes = attrs.field(repr=False)
    path: str
    user: str
    headers: Headers = attrs.field(default=(), repr=False, eq=False)


class HttpServer(Generic[Work]):
    """Answers one request at a time, each with the exchange that `gate` makes from its head.

    `wall_time` gives seconds since 1970, for the Date header.

    Once `state` is "closed", close the transport's sending half and read on for a while: closing
    over unread bytes resets the connection, and the client may lose the answer.
    """

    def __init__(
        self,
        gate: Gate[Work],
        limits: Limits,
        wall_time: Callable[[], float],
        now: float,
    ) -> None:
        self.state: State = "head"
        self.full = False
        """Set it if the server has too many connections. The request is then refused."""
        self.guest: AuthenticatedClient | None = None
        """Who last showed a valid key here."""
        self.lookup: KeyLookup | None = None
        """A verdict to await and pass to `key_checked`. Take it, and stop reading meanwhile."""
        self._gate = gate
        self._head = _NO_HEAD
        self._limits = limits
        self._wall_time = wall_time
        self._h11: h11.Connection | None = None  # It reads a request that is not plain.
        self._missing = 0  # What is still to come of a plain request's body.
        self._exchange: Exchange[Work] = Exchange(now)
        self._events: list[Work | Upgrade] = []
        self._unread = bytearray()  # a head so far, or the requests that wait their turn
        self._interim = b""
        self._framing: Literal["chunks", "plain", "no body"] | None = None  # None before the head
        self._chunks = 0
        self._reusable = True
        self._closing = False  # The request has asked that the connection close after it.
        self._progress = False
        self._since = now  # when the wait that `next_deadline` bounds began

    @property
    def pending(self) -> int:
        """About how many bytes wait to be sent. Hold the model back while this is large."""
        return self._exchange.pending

    @property
    def expected(self) -> int:
        """How many more bytes of a body are sure to be taken. One large read of them is cheap."""
        return self._missing if self.state == "body" else 0

    def events(self) -> list[Work | Upgrade]:
        """What has happened since the last call."""
        events, self._events = self._events, []
        return events

    def receive_data(self, data: bytes | memoryview, now: float) -> None:
        """Take bytes from the client. Never raises because of them, and keeps no reference."""
        if not data:
            return
        if self.state == "answering" and self._reusable:
            self._hold(data)
        elif self.state in ("idle", "head", "key", "body"):
            self._read(data, now)

    def key_checked(self, verdict: object, now: float) -> None:
        """Go on with the request that `lookup` was for, unless it has been given up."""
        if self.state == "key":
            early = bytes(self._unread)
            self._admit(verdict, now)
            if self._h11:
                self._parse(self._h11, now)
            else:
                self._read_plain_body(early, now)

    def receive_eof(self, now: float) -> None:
        """The client has closed its side. An answer that is whole may still be sent."""
        self._reusable = False
        if not self._exchange.answer.ended:
            self._close()

    def drain(self, now: float) -> None:
        """Finish the request in hand, if there is one, and then close."""
        self._reusable = False
        if self.state in ("idle", "head"):
            self._close()

    def data_to_send(self, max_bytes: int = 256 * KIB) -> bytes:
        """The next bytes for the client: at most `max_bytes` of a body, as one chunk."""
        data, self._interim = self._interim, b""
        exchange = self._exchange
        answer = exchange.answer
        if answer.status is None or self.state not in ("answering", "refusing"):
            return data
        self._progress = True
        if self._framing is None:
            data += self._start_answer(answer.status)
        body = exchange.take(max_bytes)
        last = answer.ended and not answer.size
        if self._framing == "plain":
            data += body
        elif self._framing == "chunks":
            end = b"0\r\n\r\n" if last else b""
            data = b"%b%x\r\n%b\r\n%b" % (data, len(body), body, end) if body else data + end
        if last:
            self._end_answer()
        return data

    def next_deadline(self) -> float | None:
        """When `handle_timer` is next needed."""
        return earliest(self._own_deadline(), self._exchange.next_deadline())

    def handle_timer(self, now: float) -> None:
        """Act on the deadlines that have passed. Harmless when early or repeated."""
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
        elif self.state in ("answering", "refusing") and (self._progress or not self.pending):
            self._progress = False
            self._since = now
        else:
            self._close()

    def _own_deadline(self) -> float | None:
        match self.state:
            case "answering" | "refusing":
                return self._since + self._limits.stall_timeout
            case "idle":  # A request that waits its turn is due at once.
                return self._since + (0 if self._unread else self._limits.keepalive_timeout)
            case "head" | "key":
                return self._since + self._limits.head_timeout
            case _:
                return None

    def _move(self, trigger: str, now: float) -> None:
        self.state = CONNECTION.moves[self.state, trigger]
        if self.state != "key":  # The key is checked within the head's time.
            self._since = now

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
        if data:  # h11 would take no bytes for the end of the stream.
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
        self._chunks = 0
        self._closing = version < b"1.1" or has_token(headers, b"connection", b"close")
        # h11 applies its limit only to a head that is still incomplete.
        if len(self._unread) - following > self._limits.max_head_size:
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
        method, target, headers, _ = self._head
        if b"websocket" not in dict(headers).get(b"upgrade", b"").lower():
            self._move("key checked", now)
            self._exchange, guest = self._gate.open(method, target, headers, verdict, now)
            self._welcome(guest)
        elif isinstance(admitted := self._gate.upgrade(headers, verdict), AuthenticatedClient):
            self._move("upgrade", now)
            self._welcome(admitted)
            self._events.append(Upgrade(bytes(received), path_of(target), admitted.user, headers))
        else:
            self._move("refuse", now)
            self._exchange.answer = admitted

    def _welcome(self, guest: AuthenticatedClient | None) -> None:
        if guest and self.guest:
            self.guest.leave()
        self.guest = guest or self.guest

    def _read_body(self, piece: h11.Data, now: float) -> None:
        self._chunks += piece.chunk_end
        if self._chunks > self._limits.max_fragments:
            self._refuse_limit(413, "max_fragments", now)
        else:
            self._exchange.receive_body(piece.data, now)

    def _end_request(self, following: bytes | memoryview, now: float) -> None:
        self._move("body read", now)
        if following:
            self._hold(following)
        work = self._exchange.end_body(now, paced=True)
        if work is not None:
            self._events.append(work)

    def _hold(self, data: bytes | memoryview) -> None:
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
        self._gate.refused(self.guest.user if self.guest else None, code)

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
        # Sending tells no time, so the next wait counts from the last moment that we know of.
        self._move("answer sent", max(self._since, self._exchange.answer.written_at))
        self._replace_exchange()
        self._head, self._framing, self._h11 = _NO_HEAD, None, None

    def _replace_exchange(self) -> None:
        self._exchange.abandon()
        self._exchange = Exchange(self._since)

    def _close(self) -> None:
        self.state = CONNECTION.after(self.state, "close") or self.state
        self._replace_exchange()
        if self.guest and self.state == "closed":
            self.guest.leave()
        if self.lookup and inspect.iscoroutine(self.lookup.result):
            self.lookup.result.close()
        self.lookup = None
        # Our owner may be a cycle that waits long for the collector, so the buffers go now.
        self._unread, self._h11 = bytearray(), None


def _chunked_comes_last(received: bytearray) -> bool:
    # h11 gives no headers for a request that it refuses.
    head = re.split(rb"\n\r?\n", received, maxsplit=1)[0].lower()
    codings = b",".join(re.findall(rb"\ntransfer-encoding:(.*(?:\n[ \t].*)*)", head))
    return codings.replace(b",", b" ").split()[-1:] == [b"chunked"]


@lru_cache(maxsize=1)
def _http_date(seconds: int) -> bytes:
    # Unlike strftime, ctime keeps to English in every locale.
    weekday, month, day, clock, year = datetime.fromtimestamp(seconds, UTC).ctime().split()
    return f"{weekday}, {day:0>2} {month} {year} {clock} GMT".encode()
