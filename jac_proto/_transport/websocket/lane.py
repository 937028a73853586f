"""The fast lane: frame headers, and runs of whole text frames (RFC 6455, section 5.2).

wsproto makes dozens of calls for each frame. The lane takes only well-formed messages of one
frame, and judges nothing: it stops at anything else, which is then wsproto's to read or refuse.
"""

from struct import Struct

from jac_proto._transport.websocket.masking import masked

Payload = str | bytes | bytearray
"""A whole message: `str` for text, and otherwise binary."""

# These are the first bytes of final frames that have no reserved bit set.
TEXT, BINARY, CLOSE, PING, PONG = 0x81, 0x82, 0x88, 0x89, 0x8A
MASKED = 0x80
LONGEST_HEADER = 14

_SHORT, _MEDIUM, _LONG = Struct("!BB"), Struct("!BBH"), Struct("!BBQ")


def write_header(first: int, size: int, mask_bit: int) -> bytes:
    """A frame's header, up to its masking key."""
    if size < 126:
        return _SHORT.pack(first, mask_bit | size)
    if size < 65536:
        return _MEDIUM.pack(first, mask_bit | 126, size)
    return _LONG.pack(first, mask_bit | 127, size)


def read_header(data: bytes, mask_bit: int) -> tuple[int, int, bool] | None:
    """Return the header's length, the payload's length and whether the lane can take the frame.

    Returns None if the header is not complete.
    """
    if len(data) < 2:
        return None
    size = data[1] & 127
    length, least = (2, 0) if size < 126 else (4, 126) if size == 126 else (10, 65536)
    if least:
        size = int.from_bytes(data[2:length])
    if data[1] & MASKED:
        length += 4
    if len(data) < length:
        return None
    plain = TEXT <= data[0] <= BINARY and data[1] & MASKED == mask_bit and least <= size < 1 << 63
    return length, size, plain


_TEXT_HEADERS = [write_header(TEXT, size, 0) for size in range(512)]


def write_texts(texts: list[bytes]) -> bytes:
    """Return a server's frames for these UTF-8 texts."""
    if len(texts) == 1 and len(text := texts[0]) < 512:  # Tokens often come one by one.
        return _TEXT_HEADERS[len(text)] + text
    parts = []
    for text in texts:
        size = len(text)
        parts.append(_TEXT_HEADERS[size] if size < 512 else write_header(TEXT, size, 0))
        parts.append(text)
    return b"".join(parts)


def read_texts(data: bytes, messages: list[Payload]) -> int:
    """Append the texts in a server's frames at the start of `data`, and return the bytes used."""
    at, total = 0, len(data)
    try:
        if data[1] == total - 2 < 126 and data[0] == 0x81:  # Tokens often come one by one.
            messages.append(data[2:].decode())
            return total
        while True:
            if at == total or data[at] != 0x81:
                return at
            size = data[at + 1]
            if size < 126:
                start = at + 2
            elif size == 126 and (size := data[at + 2] * 256 + data[at + 3]) >= 126:
                start = at + 4
            else:
                return at
            end = start + size
            if end > total:
                return at
            messages.append(data[start:end].decode())
            at = end
    except (IndexError, UnicodeDecodeError):
        return at


def read_masked_texts(data: bytes, messages: list[Payload]) -> int:
    """Like `read_texts`, for a client's frames."""
    at, total = 0, len(data)
    try:
        while True:
            if at == total or data[at] != 0x81:
                return at
            size = data[at + 1] - 128
            if 0 <= size < 126:
                start = at + 6
            elif size == 126 and (size := data[at + 2] * 256 + data[at + 3]) >= 126:
                start = at + 8
            else:
                return at
            end = start + size
            if end > total:
                return at
            messages.append(masked(data[start:end], data[start - 4 : start]).decode())
            at = end
    except (IndexError, UnicodeDecodeError):
        return at
