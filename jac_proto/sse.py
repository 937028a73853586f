"""Server-sent events: a decoder from bytes to events, and an encoder for the way back.

A block is the lines of one event, up to a blank line. The decoder keeps bytes until their block is
complete, so each byte is parsed once and no character is cut in two. The invariant is that the
events do not depend on how the stream was split into reads.

In a stream of tokens, most blocks have the same event name as the one before and a single line of
data. One `split` finds a whole run of those, and any other block is read line by line.
"""

from codecs import BOM_UTF8
from io import BytesIO
from typing import Any

import attrs

from jac_proto.errors import LimitExceeded, LocalProtocolError
from jac_proto.limits import DEFAULT_LIMITS, MIB, Limits

__all__ = ["SSEDecoder", "SSEEvent", "encode_comment", "encode_event"]

_LF, _CR = b"\n\r"
_MAX_RETRY_DIGITS = 18
# More bytes than this in one read are most likely a single huge event, so searching them for a run
# of small events would waste time.
_LONGEST_RUN = MIB


@attrs.define
class SSEEvent:
    """One server-sent event."""

    event: str
    """The event's name, which is `message` if the stream gave none."""
    data: str
    """The event's lines of data, joined with line feeds."""
    id: str = ""
    """The stream's last event id, or an empty string if there has been none."""


class SSEDecoder:
    """An incremental decoder for one event stream.

    An event that the end of the stream cuts short is never returned.

    Args:
        limits: Its `max_event_size` bounds each event.
    """

    def __init__(self, limits: Limits = DEFAULT_LIMITS) -> None:
        self.last_id = ""
        """The value to send as `Last-Event-ID` when reconnecting."""
        self.retry: int | None = None
        """The milliseconds to wait before reconnecting, if a complete block has given them."""
        self.error: LimitExceeded | None = None
        """The error for an event that was too large. Once it is set, every call raises it."""
        self._limits = limits
        self._pending = BytesIO()  # Unlike a bytearray, it becomes bytes without a copy.
        self._pending_size = 0
        self._at_line_start = True
        self._after_cr = False
        self._at_start = True
        self._expect_name(b"")

    def feed(self, data: bytes | bytearray | memoryview) -> list[SSEEvent]:
        """Take the stream's next bytes, `data`, and return the events that they complete.

        Raises:
            LimitExceeded: An event is larger than `max_event_size`. If earlier events end in the
                same `data`, they are returned and the next call raises.
        """
        return self._parse(data, True)

    def feed_data(self, data: bytes | bytearray | memoryview) -> list[bytes]:
        """Like `feed`, but return only each event's data, as bytes for a JSON parser.

        Args:
            data: The stream's next bytes.

        Raises:
            LimitExceeded: An event is larger than `max_event_size`.
        """
        return self._parse(data, False)

    def _parse(self, data: bytes | bytearray | memoryview, as_events: bool) -> list[Any]:
        if self.error:
            raise self.error
        if type(data) is not bytes:
            data = bytes(data)
        if _CR in data or self._after_cr:
            data = self._unify_line_ends(data)
        # A read usually consists of complete blocks, and then needs no cutting.
        if self._pending_size or data[-2:] != b"\n\n":
            data = self._cut_blocks(data)
        if len(data) + self._pending_size > self._limits.max_event_size:
            data = self._within_limit(data)
        if not data:
            return []
        if self._at_start:
            data, self._at_start = data.removeprefix(BOM_UTF8), False

        name, head = self._name, self._head
        if data.startswith(head) and data.find(_LF, len(head)) == len(data) - 2:
            data = data[len(head) : -2]
            return [
                SSEEvent(name, data.decode("utf-8", "replace"), self.last_id) if as_events else data
            ]
        if len(data) > _LONGEST_RUN:
            return self._read_lines(data, as_events)
        first, *pieces = data.split(self._separator)
        events = self._read_lines(first + b"\n\n", as_events)
        for piece in pieces:
            if _LF in piece:
                events += self._read_lines(b"%b%b\n\n" % (head, piece), as_events)
            elif as_events:
                events.append(SSEEvent(name, piece.decode("utf-8", "replace"), self.last_id))
            else:
                events.append(piece)
        return events

    def _read_lines(self, blocks: bytes, as_events: bool) -> list[Any]:
        """Parse complete blocks line by line, which is the general path."""
        events = []
        name, last_name, shown = b"", self._raw_name, self._name
        values: list[bytes] = []
        for line in BytesIO(blocks):
            if line == b"\n":
                if values:
                    event: Any = b"\n".join(values)
                    if as_events:
                        if name != last_name:
                            shown = name.decode("utf-8", "replace") or "message"
                        event = SSEEvent(shown, event.decode("utf-8", "replace"), self.last_id)
                    events.append(event)
                    values, last_name = [], name
                name = b""
            # The two usual spellings come first, only for speed.
            elif line[:6] == b"data: ":
                values.append(line[6:-1])
            elif line[:7] == b"event: ":
                name = line[7:-1]
            else:
                field, _, value = line[:-1].partition(b":")
                value = value.removeprefix(b" ")
                if field == b"data":
                    values.append(value)
                elif field == b"event":
                    name = value
                elif field == b"id" and 0 not in value:
                    self.last_id = value.decode("utf-8", "replace")
                elif field == b"retry" and value.isdigit():
                    self.retry = int(value.lstrip(b"0")[:_MAX_RETRY_DIGITS] or 0)
        if last_name != self._raw_name:
            self._expect_name(last_name)
        return events

    def _expect_name(self, name: bytes) -> None:
        """Prepare the fast path for more events with this name."""
        self._raw_name = name
        self._name = name.decode("utf-8", "replace") or "message"
        self._head = b"event: %b\ndata: " % name if name else b"data: "
        self._separator = b"\n\n" + self._head

    def _unify_line_ends(self, data: bytes) -> bytes:
        # A CR ends its line at once, so an LF that follows in the next read is dropped.
        if not data:
            return data
        rest = data.removeprefix(b"\n") if self._after_cr else data
        self._after_cr = data[-1] == _CR
        # For bytes, splitlines knows exactly CR, LF and CRLF. The dot keeps the last line end.
        return b"\n".join((rest + b".").splitlines())[:-1]

    def _cut_blocks(self, data: bytes) -> bytes:
        """Return the blocks that `data` completes, and keep the start of the next one."""
        blocks = b""
        if _LF in data:  # Looking for one byte is many times quicker than looking for two.
            end = data.rfind(b"\n\n") + 2
            if end > 1 or (data[0] == _LF and self._at_line_start):
                self._pending.write(data[:end])
                blocks, data = self._pending.getvalue(), data[end:]
                self._pending, self._pending_size, self._at_line_start = BytesIO(), 0, True
        if data:
            self._pending_size += self._pending.write(data)
            self._at_line_start = data[-1] == _LF
        return blocks

    def _within_limit(self, blocks: bytes) -> bytes:
        """Return the blocks before the first that is too large. Its blank line does not count."""
        limit, start = self._limits.max_event_size, 0
        while start < len(blocks):
            if (end := blocks.rfind(b"\n\n", start, start + limit + 1)) >= 0:
                start = end + 2
            elif blocks[start] == _LF:
                start += 1
            else:
                break
        if start < len(blocks) or self._pending_size > limit:
            self.error = self._limits.exceeded("max_event_size")
            self._pending.close()
            if not start:
                raise self.error
        return blocks[:start]


def encode_event(
    data: str | bytes, event: str | None = None, id: str | None = None, retry: int | None = None
) -> bytes:
    """Return the bytes of one event.

    Args:
        data: Text or its UTF-8. The format has one kind of line break, so a CR or CRLF arrives as
            LF.
        event: The event's name. A reader takes an event without one for a `message`.
        id: The id that a reader sends back as `Last-Event-ID` when it reconnects.
        retry: The milliseconds that a reader should wait before reconnecting.

    Raises:
        LocalProtocolError: `event` or `id` has a line break, `id` has a NUL, or `retry` is
            negative.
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
    """Return the bytes of a comment with this `text`, which keeps a connection from going idle."""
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
