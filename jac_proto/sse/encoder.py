"""Events and comments to the bytes of an event stream."""

from jac_proto.errors import LocalProtocolError


def encode_event(
    data: str | bytes, event: str | None = None, id: str | None = None, retry: int | None = None
) -> bytes:
    """One whole event. `data` is text or its UTF-8, and `retry` is in milliseconds.

    The format has one kind of line break, so a CR or CRLF in `data` arrives as LF.
    """
    if isinstance(data, str):
        data = _utf8(data)
    if 10 in data or 13 in data:
        data = _prefix_lines(data, b"data: ")
    head = b"" if event is None else _field("event", event)
    if id is not None:
        if "\0" in id:
            raise LocalProtocolError("an SSE id cannot hold NUL")
        head += _field("id", id)
    if retry is not None:
        if retry < 0:
            raise LocalProtocolError("an SSE retry cannot be negative")
        head += b"retry: %d\n" % retry
    return b"%bdata: %b\n\n" % (head, data)


def encode_comment(text: str = "") -> bytes:
    """A comment, which keeps a connection busy and gives no event."""
    return b": %b\n\n" % _prefix_lines(_utf8(text), b": ")


def _field(name: str, value: str) -> bytes:
    if "\n" in value or "\r" in value:
        raise LocalProtocolError(f"an SSE {name} cannot hold a line break")
    return _utf8(f"{name}: {value}\n")


def _prefix_lines(text: bytes, prefix: bytes) -> bytes:
    return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n").replace(b"\n", b"\n" + prefix)


def _utf8(text: str) -> bytes:
    # UTF-8 has no lone surrogates. In JSON, which most streams carry, this escape means the same.
    return text.encode("utf-8", "backslashreplace")
