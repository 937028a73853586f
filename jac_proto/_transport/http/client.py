"""The client's end of an HTTP/1.1 connection, which carries one request at a time.

A response is read by the fast lanes in `heads` and `chunks` for as long as it is plain. At the
first thing that is not, h11 is brought to the same state and reads the rest of that response. So
only h11 ever refuses a response's syntax.
"""

import re
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import attrs
import h11

from jac_proto._transport.http.chunks import ChunkLane
from jac_proto._transport.http.heads import plain_response, write_head
from jac_proto.errors import ConnectionLost, JacError, LimitExceeded
from jac_proto.limits import Limits

_BLANK_LINE = re.compile(rb"\n\r?\n")
_LAST_CHUNK = b"0\r\n\r\n"
_CHUNKED_HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


class BadHTTP(JacError):
    """The server's bytes are not HTTP/1.1."""


@attrs.define
class Head:
    """The start of a response. Header names are in lower case."""

    status: int
    headers: Sequence[tuple[bytes, bytes]] = attrs.field(repr=False)


@attrs.define
class ResponseEnd:
    """The end of a response. With an `error`, it is not whole and the connection is of no use."""

    error: BadHTTP | ConnectionLost | LimitExceeded | None = None


_Part: TypeAlias = Head | bytes | ResponseEnd


class HTTPClient:
    """Gives each response as a `Head`, its body in pieces of bytes, and a `ResponseEnd`."""

    def __init__(self, limits: Limits) -> None:
        self.idle = True
        """Whether a request can be sent."""
        self.lane: ChunkLane | None = None
        """The fast lane that reads the body, for as long as its chunks are plain."""
        self._limits = limits
        self._method = ""
        self._outgoing: list[memoryview] = []
        self._missing = 0  # This counts the bytes still to come of a plain body of known size.
        self._h11: h11.Connection | None = None
        self._head_size = 0
        self._head_tail = b""

    def send_request(
        self, method: str, target: str, headers: list[tuple[bytes, bytes]], body: bytes
    ) -> None:
        """Queue a request. `headers` must hold Host; a POST gets its Content-Length."""
        if method == "POST" or body:
            headers = [*headers, (b"Content-Length", b"%d" % len(body))]
        head = write_head(f"{method} {target} HTTP/1.1".encode(errors="surrogatepass"), headers)
        self._outgoing = [memoryview(head), memoryview(body)]
        self.idle, self._method, self._h11, self._head_size = False, method, None, 0

    def data_to_send(self, max_bytes: int) -> bytes:
        """The next bytes of the request, or none."""
        pieces = []
        while self._outgoing and max_bytes > 0:
            view = self._outgoing.pop(0)
            pieces.append(view[:max_bytes])
            if len(view) > max_bytes:
                self._outgoing.insert(0, view[max_bytes:])
            max_bytes -= len(view)
        return b"".join(pieces)

    def receive_data(self, data: bytes) -> list[_Part]:
        """Return the parts of the response in `data`. After its end, send a request before more."""
        if self.lane:
            return self._read_chunks(self.lane, data)
        if self._missing:
            return self._read_sized(data)
        at_start = self._h11 is None and self._method != "HEAD"
        if at_start and (plain := plain_response(data, self._limits.max_head_size)):
            headers, head_size, body_size = plain
            if body_size is None:
                self.lane = ChunkLane()
                return [Head(200, headers), *self._read_chunks(self.lane, data[head_size:])]
            self._missing = body_size
            return [Head(200, headers), *self._read_sized(data[head_size:])]
        return self._read_unusual(data) if data else []

    def receive_eof(self) -> ResponseEnd:
        """End the response. It is whole only if it had neither a length nor chunks to end it."""
        try:
            if self._h11:
                self._h11.receive_data(b"")
                self._h11.next_event()
                return ResponseEnd()
        except h11.RemoteProtocolError:
            pass
        return ResponseEnd(ConnectionLost("the connection closed before the reply was complete"))

    def _read_sized(self, data: bytes) -> list[_Part]:
        content = data[: self._missing]
        self._missing -= len(content)
        parts: list[_Part] = [content] if content else []
        return parts if self._missing else [*parts, self._end(len(content) == len(data))]

    def _read_chunks(self, lane: ChunkLane, data: bytes) -> list[_Part]:
        content, rest = lane.feed(data)
        parts: list[_Part] = [content] if content else []
        if rest is None:
            return parts
        self.lane = None
        if self._h11 is None:
            if rest == _LAST_CHUNK:
                return [*parts, self._end(True)]
            self._h11 = self._new_h11()
            self._h11.receive_data(_CHUNKED_HEAD)
            self._h11.next_event()
        return [*parts, *self._through_h11(self._h11, rest)]

    def _end(self, reusable: bool) -> ResponseEnd:
        # Bytes left over, in either direction, would be taken for the next exchange.
        self.idle = reusable and not self._outgoing
        self.lane, self._outgoing = None, []
        return ResponseEnd()

    def _new_h11(self) -> h11.Connection:
        """Return an h11 connection that has sent a request like ours and awaits the response."""
        connection = h11.Connection(h11.CLIENT, self._limits.max_head_size)
        connection.send(h11.Request(method=self._method, target="/", headers=[("Host", "")]))
        connection.send(h11.EndOfMessage())
        return connection

    def _read_unusual(self, data: bytes) -> list[_Part]:
        connection = self._h11 = self._h11 or self._new_h11()
        parts: list[_Part] = []
        while data and connection.their_state is h11.SEND_RESPONSE:
            head, data = self._cut_head(data)
            if self._head_size > self._limits.max_head_size:
                return [ResponseEnd(self._limits.exceeded("max_head_size"))]
            parts += self._through_h11(connection, head, more_follows=bool(data))
        if self.lane:
            parts += self._read_chunks(self.lane, data)
        elif data and not (parts and isinstance(parts[-1], ResponseEnd)):
            parts += self._through_h11(connection, data)
        return parts

    def _cut_head(self, data: bytes) -> tuple[bytes, bytes]:
        """Split `data` after the first blank line, so that the lane and not h11 gets the body."""
        seen = self._head_tail + data
        blank = _BLANK_LINE.search(seen)
        cut = blank.end() - len(self._head_tail) if blank else len(data)
        self._head_tail = b"" if blank else seen[-2:]
        self._head_size += cut
        return data[:cut], data[cut:]

    def _through_h11(
        self, connection: h11.Connection, data: bytes, more_follows: bool = False
    ) -> Iterator[_Part]:
        connection.receive_data(data)
        try:
            while (event := connection.next_event()) is not h11.NEED_DATA:
                if isinstance(event, h11.Data):
                    yield bytes(event.data)
                elif isinstance(event, h11.Response):
                    headers = list(event.headers)
                    if (b"transfer-encoding", b"chunked") in headers:
                        if event.http_version < b"1.1":  # RFC 9112 section 6.1
                            yield ResponseEnd(BadHTTP("HTTP/1.0 has no Transfer-Encoding"))
                            return
                        self.lane = ChunkLane()
                    yield Head(event.status_code, headers)
                elif isinstance(event, h11.EndOfMessage):
                    stays_open = connection.our_state is connection.their_state is h11.DONE
                    clean = not (more_follows or connection.trailing_data[0])
                    yield self._end(stays_open and clean)
                    return
        except h11.RemoteProtocolError as error:
            too_long = error.error_status_hint == 431
            yield ResponseEnd(
                self._limits.exceeded("max_head_size") if too_long else BadHTTP(error)
            )
