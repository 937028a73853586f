"""The one HTTP exchange that comes before a connection changes protocol: upgrade or CONNECT."""

import re
from collections.abc import Iterable, Iterator

import h11

from jac_proto._transport.http.heads import RequestHead
from jac_proto.errors import LocalProtocolError
from jac_proto.limits import Limits

Headers = Iterable[tuple[bytes, bytes]]

_HOST = re.compile(rb"(\[[\w:.%~-]+\]|([\w.~!$&'()*+,;=-]|%[0-9A-Fa-f]{2})*)(:\d*)?")


class Opening:
    """An h11 connection that reads `max_head_size` bytes at most, however they are split."""

    def __init__(self, role: type[h11.CLIENT] | type[h11.SERVER], limits: Limits) -> None:
        self.http = h11.Connection(role, max_incomplete_event_size=limits.max_head_size)
        self._limits = limits
        self._room = limits.max_head_size
        self._beyond = b""

    def request(self, method: str, target: str, headers: Headers) -> bytes:
        """The bytes of a request with no body."""
        head = request_head(method, target, headers)
        return self.http.send(head) + self.http.send(h11.EndOfMessage())

    def read(self, data: bytes | memoryview) -> Iterator[object]:
        """The h11 events in `data`. The caller stops at the one that ends the exchange.

        Raises LimitExceeded, or h11.RemoteProtocolError, whose text may quote the peer's key.
        """
        allowed, self._beyond = bytes(data[: self._room]), bytes(data[self._room :])
        self._room -= len(allowed)
        if allowed:  # To h11, no bytes mean the end of the stream.
            self.http.receive_data(allowed)
        yield from iter(self.http.next_event, h11.NEED_DATA)
        if not self._room:
            raise self._limits.exceeded("max_head_size")

    def rest(self) -> bytes:
        """What followed the last event: the first bytes of the next protocol."""
        return self.http.trailing_data[0] + self._beyond


def request_head(method: str, target: str, headers: Headers) -> h11.Request:
    """A request's head for h11. Raises LocalProtocolError."""
    try:
        return h11.Request(method=method, target=target, headers=list(headers))
    except (h11.LocalProtocolError, UnicodeError):
        # h11's own message would quote the header, and so perhaps a key.
        raise LocalProtocolError("the request's path or a header is not valid HTTP") from None


def has_valid_host(request: h11.Request | RequestHead) -> bool:
    """Whether Host is as RFC 9112 section 3.2 demands. h11 only counts its lines."""
    hosts = header_lines(request.headers, b"host")
    return bool(_HOST.fullmatch(hosts[0])) if hosts else request.http_version < b"1.1"


def oversize_status(head: bytes | bytearray, limits: Limits) -> int:
    """The status for a head past `max_head_size`: 414 if its first line alone is too long."""
    return 414 if head and b"\n" not in head[: limits.max_head_size] else 431


def header_lines(headers: Headers, name: bytes) -> list[bytes]:
    """The whole value of each line of the header `name` (lower case)."""
    return [value for key, value in headers if key == name]


def header_values(headers: Headers, name: bytes) -> list[bytes]:
    """The items of the comma-separated header `name` (lower case), from all its lines."""
    items = (item.strip() for line in header_lines(headers, name) for item in line.split(b","))
    return [item for item in items if item]


def has_token(headers: Headers, name: bytes, token: bytes) -> bool:
    """Whether the header `name` lists `token`, in any case."""
    return token in map(bytes.lower, header_values(headers, name))
