"""A fast lane for the plain chunks of a response body.

Servers send one chunk for each event, and h11 takes some twenty times as long over a chunk as
this loop. The last chunk, and everything from the first unusual one, is left to h11.
"""

import re

# The end of one chunk and the size line of the next, which is not the last.
_BETWEEN = re.compile(rb"\r\n(0{0,8}[1-9a-fA-F][0-9a-fA-F]{0,7})\r\n").match
_UNFINISHED = re.compile(rb"\r?|\r\n[0-9a-fA-F]{0,16}\r?").fullmatch


class ChunkLane:
    """Reads one chunked body, from its first byte, for as long as its chunks are plain."""

    __slots__ = ("_held", "_missing")

    def __init__(self) -> None:
        self._held = b"\r\n"  # As if a chunk had just ended, so the first is like the others.
        self._missing = 0

    def feed(self, data: bytes) -> tuple[bytes, bytes | None]:
        """The content in `data`, and None; or, when the lane ends, the bytes for h11."""
        data = self._held + data
        at = self._missing
        pieces = [data[:at]] if at else []
        while between := _BETWEEN(data, at):
            start = between.end()
            at = start + int(between[1], 16)
            pieces.append(data[start:at])
        self._missing = at - len(data) if at > len(data) else 0
        self._held = rest = data[at:]
        if rest == b"\r\n" or _UNFINISHED(rest):
            return b"".join(pieces), None
        # h11 expects a size line next. If the last chunk ended wrongly, it gets an empty one,
        # which it refuses.
        return b"".join(pieces), rest[2:] if rest.startswith(b"\r\n") else b"\r\n"
