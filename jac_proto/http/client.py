"""The client's end of an HTTP/1.1 connection: one request at a time, over h11."""

import re
from collections.abc import Iterator, Sequence

import attrs
import h11

from jac_proto.errors import ConnectionLost, JacError, LimitExceeded
from jac_proto.http.chunked import ChunkLane
from jac_proto.http.opening import request_head
from jac_proto.limits import Limits

_BLANK_LINE = re.compile(rb"\n\r?\n")


class BadHTTP(JacError):
    """The server's bytes are not HTTP/1.1."""


@attrs.frozen
class Head:
    """The start of a response. Header names are in lower case."""

    status: int
    headers: Sequence[tuple[bytes, bytes]] = attrs.field(repr=False)


@attrs.frozen
class ResponseEnd:
    """The end of a response. With an `error`, it is not whole and the connection is of no use."""

    error: BadHTTP | ConnectionLost | LimitExceeded | None = None


class HTTPClient:
    """Gives each response as a `Head`, its body in pieces of bytes, and a `ResponseEnd`."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._h11 = h11.Connection(h11.CLIENT, limits.max_head_size)
        self._outgoing: list[memoryview] = []
        self.lane: ChunkLane | None = None
        """What reads the body while its chunks are plain."""
        self._head_size = 0
        self._head_tail = b""

    @property
    def idle(self) -> bool:
        """Whether a request can be sent."""
        return self._h11.our_state is h11.IDLE

    def send_request(
        self, method: str, target: str, headers: list[tuple[bytes, bytes]], body: bytes
    ) -> None:
        """Queue a request. `headers` must hold Host; a POST gets its Content-Length."""
        if method == "POST":
            headers = [*headers, (b"Content-Length", b"%d" % len(body))]
        head = self._h11.send(request_head(method, target, headers))
        self._h11.send_with_data_passthrough(h11.Data(body))
        self._h11.send(h11.EndOfMessage())
        self._outgoing = [memoryview(head), memoryview(body)]
        self._head_size = 0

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

    def receive_data(self, data: bytes) -> list[Head | bytes | ResponseEnd]:
        """What `data` adds to the response. After its end, feed nothing until the next request."""
        parts: list[Head | bytes | ResponseEnd] = []
        if self.lane is None:
            while data and self._h11.their_state is h11.SEND_RESPONSE:
                head, data = self._cut_head(data)
                if self._head_size > self._limits.max_head_size:
                    return [ResponseEnd(self._limits.exceeded("max_head_size"))]
                parts += self._through_h11(head, more_follows=bool(data))
            if self.lane is None:
                if data and not (parts and isinstance(parts[-1], ResponseEnd)):
                    parts += self._through_h11(data)
                return parts
        content, rest = self.lane.feed(data)
        if content:
            parts.append(content)
        if rest is not None:
            self.lane = None
            parts += self._through_h11(rest)
        return parts

    def receive_eof(self) -> ResponseEnd:
        """The end of the response, which is whole only if nothing else marks its end."""
        self._h11.receive_data(b"")
        try:
            self._h11.next_event()
        except h11.RemoteProtocolError:
            return ResponseEnd(
                ConnectionLost("the connection closed before the reply was complete")
            )
        return ResponseEnd()

    def _cut_head(self, data: bytes) -> tuple[bytes, bytes]:
        """Split after the first blank line, so that h11 holds none of the body."""
        seen = self._head_tail + data
        blank = _BLANK_LINE.search(seen)
        cut = blank.end() - len(self._head_tail) if blank else len(data)
        self._head_tail = b"" if blank else seen[-2:]
        self._head_size += cut
        return data[:cut], data[cut:]

    def _through_h11(
        self, data: bytes, more_follows: bool = False
    ) -> Iterator[Head | bytes | ResponseEnd]:
        self._h11.receive_data(data)
        try:
            while (event := self._h11.next_event()) is not h11.NEED_DATA:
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
                    self.lane = None
                    # Bytes left over, in either direction, would be taken for the next exchange.
                    clean = not (more_follows or self._outgoing or self._h11.trailing_data[0])
                    if clean and self._h11.our_state is self._h11.their_state is h11.DONE:
                        self._h11.start_next_cycle()
                    self._outgoing = []
                    yield ResponseEnd()
                    return
        except h11.RemoteProtocolError as error:
            too_long = error.error_status_hint == 431
            yield ResponseEnd(
                self._limits.exceeded("max_head_size") if too_long else BadHTTP(error)
            )
