"""Reads and writes the heads of HTTP/1.1 messages, with a fast lane for the plain ones.

h11 spends about as long on the four heads of a gateway's request as the gateway does on the rest.
So we write heads here, and read one here if it has arrived whole and is plain: it has only one way
to be read, and it leaves the connection open. h11 reads or refuses every other head.

The invariant is that the lane accepts only what h11 accepts, and reads it the same way. A property
test checks that.
"""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from jac_proto.errors import LocalProtocolError
from jac_proto.limits import Limits

AnyHeaders: TypeAlias = Iterable[tuple[bytes, bytes]]
_Headers: TypeAlias = list[tuple[bytes, bytes]]

_NAME = rb"[!#$%&'*+.^_`|~0-9A-Za-z-]+"
_PLAIN_FIELDS = rb"\r\n((?:%b: [!-~][ -~]*(?<! )\r\n)+)\r\n" % _NAME
_match_request = re.compile(rb"(GET|POST|DELETE) (/[!-~]*) HTTP/1\.1" + _PLAIN_FIELDS).match
_match_response = re.compile(rb"HTTP/1\.1 200 [ -~]*" + _PLAIN_FIELDS).match
_fields = re.compile(rb"([^:]+): ([^\r]+)\r\n").findall
_is_length = re.compile(rb"[0-9]{1,15}").fullmatch
_is_writable = re.compile(
    rb"(?:%b [!-~]+ HTTP/1\.1|HTTP/1\.1 [0-9]{3} [ -~]*)\r\n(?:%b: [^\0\r\n]*\r\n)*\r\n"
    % (_NAME, _NAME)
).fullmatch
_UNUSUAL = frozenset({b"expect", b"upgrade"})
_SINGLE = frozenset({b"connection", b"content-length", b"host", b"transfer-encoding"})
_HOST = re.compile(rb"(\[[\w:.%~-]+\]|([\w.~!$&'()*+,;=-]|%[0-9A-Fa-f]{2})*)(:\d*)?")


class RequestHead(NamedTuple):
    """The start of a request. Header names are in lower case."""

    method: str = ""
    target: str = ""
    headers: Sequence[tuple[bytes, bytes]] = ()
    http_version: bytes = b"1.1"


def plain_request(data: bytes | memoryview, max_size: int) -> tuple[RequestHead, int, int] | None:
    """Return the head, its size and its body's size, if `data` starts with a plain request."""
    if found := _match_request(data, 0, max_size):
        headers, fields = _read_fields(found[3])
        length = fields.get(b"content-length", b"0")
        if b"host" in fields and b"transfer-encoding" not in fields and _is_length(length):
            head = RequestHead(found[1].decode(), found[2].decode(), headers)
            return head, found.end(), int(length)
    return None


def plain_response(data: bytes, max_size: int) -> tuple[_Headers, int, int | None] | None:
    """Return the headers, the head's size and the body's size, if `data` starts with a plain 200.

    The body's size is None if it comes in chunks.
    """
    if found := _match_response(data, 0, max_size):
        headers, fields = _read_fields(found[1])
        length, coding = fields.get(b"content-length"), fields.get(b"transfer-encoding")
        if length is None and coding == b"chunked":
            return headers, found.end(), None
        if length and coding is None and _is_length(length):
            return headers, found.end(), int(length)
    return None


def write_head(start_line: bytes, headers: Sequence[tuple[bytes, bytes]]) -> bytes:
    """Return a head's bytes. Raises LocalProtocolError if a peer could misread them."""
    head = b"\r\n".join([start_line, *map(b": ".join, headers), b"\r\n"])
    if head.count(b"\n") != len(headers) + 2 or not _is_writable(head):
        # The message quotes nothing, since a header may hold a key.
        raise LocalProtocolError("the request's path or a header is not valid HTTP")
    return head


def has_valid_host(request: RequestHead) -> bool:
    """Whether Host is as RFC 9112 section 3.2 demands. h11 only counts its lines."""
    hosts = header_lines(request.headers, b"host")
    return bool(_HOST.fullmatch(hosts[0])) if hosts else request.http_version < b"1.1"


def oversize_status(head: bytes | bytearray, limits: Limits) -> int:
    """The status for a head past `max_head_size`: 414 if its first line alone is too long."""
    return 414 if head and b"\n" not in head[: limits.max_head_size] else 431


def header_lines(headers: AnyHeaders, name: bytes) -> list[bytes]:
    """The whole value of each line of the header `name` (lower case)."""
    return [value for key, value in headers if key == name]


def header_values(headers: AnyHeaders, name: bytes) -> list[bytes]:
    """The items of the comma-separated header `name` (lower case), from all its lines."""
    items = (item.strip() for line in header_lines(headers, name) for item in line.split(b","))
    return [item for item in items if item]


def has_token(headers: AnyHeaders, name: bytes, token: bytes) -> bool:
    """Whether the header `name` lists `token`, in any case."""
    return token in map(bytes.lower, header_values(headers, name))


def _read_fields(lines: bytes) -> tuple[_Headers, dict[bytes, bytes]]:
    """Return the headers as a list and as a dict. The dict is empty if they are not plain."""
    headers = [(name.lower(), value) for name, value in _fields(lines)]
    fields = dict(headers)
    if len(fields) < len(headers):
        framing = [name for name, _ in headers if name in _SINGLE]
        if len(set(framing)) < len(framing):
            return headers, {}
    stays_open = fields.get(b"connection", b"keep-alive").lower() == b"keep-alive"
    return headers, fields if stays_open and _UNUSUAL.isdisjoint(fields) else {}
