"""A fast lane for the plain chunks of a response body.

Servers send one chunk for each event, and h11 takes dozens of times as long over a chunk as this
loop does. The lane never refuses anything. It leaves to h11 the last chunk, and everything from the
first unusual one.
"""

import re
from io import BytesIO

_LONGEST_LINE = 18
_USUAL_SIZES = {b"%x\r\n" % size: size for size in range(1024)}
_WITH_ENDING = {b"%x" % size: size + 2 for size in range(1, 1024)}
_SIZE_LINE = re.compile(rb"0*[0-9a-fA-F]{1,7}\r\n").fullmatch
_UNFINISHED = re.compile(rb"\r?|\r\n[0-9a-fA-F]{0,16}\r?").fullmatch


class ChunkLane:
    """Reads one chunked body, from its first byte, for as long as its chunks are plain."""

    __slots__ = ("_missing", "_unparsed")

    def __init__(self) -> None:
        # The lane starts as if a chunk had just ended, so the first needs no special case.
        self._unparsed = b"\r\n"
        self._missing = 0

    def whole_chunk(self, data: bytes) -> bytes | None:
        """Return the content if `data` is exactly one small chunk. Otherwise pass it to `feed`."""
        line, _, rest = data.partition(b"\r\n")
        if _WITH_ENDING.get(line) == len(rest) and self._unparsed == b"\r\n" == rest[-2:]:
            return rest[:-2]
        return None

    def feed(self, data: bytes) -> tuple[bytes, bytes | None]:
        """Return the content in `data`, and the bytes for h11 or None if the lane goes on."""
        size = self._missing
        if len(data) < size:
            self._missing -= len(data)
            return data, None
        source = BytesIO(self._unparsed + data)
        read, readline, usual = source.read, source.readline, _USUAL_SIZES.get
        pieces, line = [read(size)], b""
        while (ending := read(2)) == b"\r\n":
            line = readline(_LONGEST_LINE)
            if not (next_size := usual(line) or _size(line)):
                break
            pieces.append(read(size := next_size))
        self._missing = size - len(pieces[-1])
        self._unparsed = rest = ending + (line if ending == b"\r\n" else b"") + read()
        if rest == b"\r\n" or _UNFINISHED(rest):
            return b"".join(pieces), None
        # h11 expects a size line next. If the last chunk ended wrongly, it gets an empty one,
        # which it refuses.
        return b"".join(pieces), rest[2:] if ending == b"\r\n" else b"\r\n"


def _size(line: bytes) -> int:
    """The size in a chunk's first line, or 0 if the line is not whole and plain."""
    return int(line, 16) if _SIZE_LINE(line) else 0
