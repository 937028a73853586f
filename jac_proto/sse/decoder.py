"""The bytes of an event stream to events, however they are split.

Bytes wait until a blank line ends their block, so each is parsed once and no character is cut.
"""

from typing import Any

import attrs

from jac_proto.errors import LimitExceeded
from jac_proto.limits import DEFAULT_LIMITS, Limits

_LF, _CR = b"\n\r"
_MAX_RETRY_DIGITS = 18


@attrs.define
class SSEEvent:
    """One event. `id` is the stream's last event id, or "" if there has been none."""

    event: str
    data: str
    id: str = ""


class SSEDecoder:
    """An incremental decoder for one stream. An event that the stream's end cuts is never given."""

    __slots__ = ("_after_cr", "_at_start", "_limits", "_pending", "error", "last_id", "retry")

    def __init__(self, limits: Limits = DEFAULT_LIMITS) -> None:
        self.last_id = ""
        """What to send as `Last-Event-ID` on reconnecting."""
        self.retry: int | None = None
        """Milliseconds to wait before reconnecting, from the last whole block that gave them."""
        self.error: LimitExceeded | None = None
        """Set for good once an event is larger than `max_event_size`."""
        self._limits = limits
        self._pending = bytearray()
        self._after_cr = False
        self._at_start = True

    def feed(self, data: bytes | bytearray | memoryview) -> list[SSEEvent]:
        """The events that `data` completes.

        An event over `max_event_size` raises LimitExceeded. If earlier events end in the same
        `data`, they are returned and the next call raises.
        """
        return self._parse(data, True)

    def feed_data(self, data: bytes | bytearray | memoryview) -> list[str]:
        """Like `feed`, but gives only each event's data, which is quicker."""
        return self._parse(data, False)

    def _parse(self, data: bytes | bytearray | memoryview, whole_events: bool) -> list[Any]:
        if self.error:
            raise self.error
        if type(data) is not bytes:
            data = bytes(data)
        if _CR in data or self._after_cr:
            data = self._unify_line_ends(data)
        # Usually a read is whole blocks already.
        blocks = self._cut_blocks(data) if self._pending or data[-2:] != b"\n\n" else data
        if len(blocks) + len(self._pending) > self._limits.max_event_size:
            blocks = self._within_limit(blocks)
        if not blocks:
            return []
        text = blocks.decode("utf-8", "replace")
        del blocks  # Each copy of a huge event goes before the next is made.
        if self._at_start:
            text, self._at_start = text.removeprefix("\ufeff"), False
        all_lines = text.split("\n")
        del text

        events = []
        name = ""
        lines: list[str] = []
        for line in all_lines:
            if not line:
                if lines:
                    text = "\n".join(lines)
                    events.append(
                        SSEEvent(name or "message", text, self.last_id) if whole_events else text
                    )
                    lines = []
                name = ""
            # The two usual spellings come first, only for speed.
            elif (value := line.removeprefix("data: ")) != line:
                lines.append(value)
            elif (value := line.removeprefix("event: ")) != line:
                name = value
            else:
                field, _, value = line.partition(":")
                value = value.removeprefix(" ")
                if field == "data":
                    lines.append(value)
                elif field == "event":
                    name = value
                elif field == "id" and "\0" not in value:
                    self.last_id = value
                elif field == "retry" and value.isascii() and value.isdigit():
                    self.retry = int(value.lstrip("0")[:_MAX_RETRY_DIGITS] or 0)
        return events

    def _unify_line_ends(self, data: bytes) -> bytes:
        # A CR ends its line at once, so an LF that follows in the next read is dropped.
        if not data:
            return data
        rest = data.removeprefix(b"\n") if self._after_cr else data
        self._after_cr = data[-1] == _CR
        # For bytes, splitlines knows exactly CR, LF and CRLF. The dot keeps the last line end.
        return b"\n".join((rest + b".").splitlines())[:-1]

    def _cut_blocks(self, data: bytes) -> bytes | bytearray:
        """The blocks that `data` completes. The start of the next is kept."""
        pending = self._pending
        # Looking for one byte is many times quicker than looking for two.
        end = data.rfind(b"\n\n") + 2 if _LF in data else 0
        if end < 2 and not (end and data[0] == _LF and (not pending or pending[-1] == _LF)):
            pending += data
            return b""
        self._pending = bytearray(data[end:])
        pending += data[:end]
        return pending

    def _within_limit(self, blocks: bytes | bytearray) -> bytes | bytearray:
        """The blocks before the first one that is too large, not counting its blank line."""
        limit, start = self._limits.max_event_size, 0
        while start < len(blocks):
            if (end := blocks.rfind(b"\n\n", start, start + limit + 1)) >= 0:
                start = end + 2
            elif blocks[start] == _LF:
                start += 1
            else:
                break
        if start < len(blocks) or len(self._pending) > limit:
            self.error = self._limits.exceeded("max_event_size")
            self._pending.clear()
            if not start:
                raise self.error
        return blocks[:start]
