"""The bytes of an event stream to events, however they are split.

Bytes wait until a blank line ends their block, so each is parsed once and no character is ever cut.
"""

from codecs import BOM_UTF8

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
        """The wait before reconnecting that the server last asked for, in milliseconds."""
        self.error: LimitExceeded | None = None
        """Set for good once an event is larger than `max_event_size`."""
        self._limits = limits
        self._pending = bytearray()
        self._after_cr = False
        self._at_start = True

    def feed(self, data: bytes | bytearray | memoryview) -> list[SSEEvent]:
        """The events that `data` completes.

        Raises LimitExceeded for an event over `max_event_size`, once all before it are returned.
        """
        events = []
        name, first, more = "", None, None
        for line in self.feed_blocks(data).decode("utf-8", "replace").split("\n"):
            if not line:
                if first is not None:
                    text = first if more is None else "\n".join(more)
                    events.append(SSEEvent(name or "message", text, self.last_id))
                name, first, more = "", None, None
                continue
            field, _, value = line.partition(":")
            value = value.removeprefix(" ")
            if field == "data":
                if first is None:
                    first = value
                elif more is None:
                    more = [first, value]
                else:
                    more.append(value)
            elif field == "event":
                name = value
            elif field == "id":
                if "\0" not in value:
                    self.last_id = value
            elif field == "retry" and value.isascii() and value.isdigit():
                self.retry = int(value.lstrip("0")[:_MAX_RETRY_DIGITS] or 0)
        return events

    def feed_blocks(self, data: bytes | bytearray | memoryview) -> bytes:
        """The whole blocks that `data` completes, with LF for every line end."""
        if self.error:
            raise self.error
        if type(data) is not bytes:
            data = bytes(data)
        if _CR in data or self._after_cr:
            data = self._unify_line_ends(data)
        pending = self._pending
        end = data.rfind(b"\n\n") + 2
        if end == 1 and not (data[:1] == b"\n" and pending[-1:] in b"\n"):
            pending += data
            blocks = b""
        elif not pending and end == len(data):
            blocks = data
        else:
            blocks = b"".join((pending, memoryview(data)[:end]))
            pending[:] = memoryview(data)[end:]
        if len(blocks) + len(pending) > self._limits.max_event_size:
            blocks = self._within_limit(blocks)
        if self._at_start and blocks:
            self._at_start = False
            return blocks.removeprefix(BOM_UTF8)
        return blocks

    def _unify_line_ends(self, data: bytes) -> bytes:
        # A CR ends its line at once, so an LF that follows in the next read is dropped.
        if data:
            skip = self._after_cr and data[0] == _LF
            self._after_cr = data[-1] == _CR
            data = b"\n".join(data[skip:].splitlines()) + b"\n" * (
                data[skip:][-1:] in (b"\r", b"\n")
            )
        return data

    def _within_limit(self, blocks: bytes) -> bytes:
        """The blocks before the first that is too large. A block's size leaves its blank line out."""
        limit, start = self._limits.max_event_size, 0
        while (end := blocks.rfind(b"\n\n", start, start + limit + 1)) >= 0 or blocks.startswith(
            b"\n", start
        ):
            start = max(end + 2, start + 1)
        if start < len(blocks) or len(self._pending.lstrip(b"\n")) > limit:
            self.error = self._limits.exceeded("max_event_size")
            self._pending.clear()
            if not start:
                raise self.error
        return blocks[:start]
