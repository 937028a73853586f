"""Writes one turn's `assistant.chunk` messages."""

from io import StringIO

from jac_proto.jsontext import dumps
from jac_proto.mending import mended
from jac_proto.model import ITEM_SIZE, ToolCallDelta
from jac_proto.session.channel import Channel
from jac_proto.wire.chunk import TYPE, Chunk, Delta, fragment


class ChunkWriter:
    """Numbers the chunks, cuts long texts, and shows as much thinking as `expose` allows."""

    def __init__(self, channel: Channel, expose: str | None) -> None:
        self.count = 0
        self.first_at: float | None = None
        self._channel = channel
        self._expose = expose
        self._count_at_beat = 0
        self._withheld = StringIO()
        # JSON takes up to twelve bytes for a character, as two escaped surrogates.
        self._longest = max(1, (channel.limits.max_message_size - ITEM_SIZE) // 12)

    def text(self, text: str, now: float, thinking: bool = False) -> None:
        """Queue text, in several chunks if one message could not hold it."""
        if len(text) <= self._longest:
            return self._send(Delta(None, text) if thinking else Delta(text), now)
        for start in range(0, len(text), self._longest):
            self.text(text[start : start + self._longest], now, thinking)

    def preview(self, delta: ToolCallDelta, call_id: str | None, now: float) -> None:
        """Queue a fragment of a tool call, in several chunks if one could not hold it."""
        text, step = delta.arguments, self._longest
        self._send(fragment(delta.index, text[:step], delta.name, call_id), now)
        for start in range(step, len(text), step):
            self._send(fragment(delta.index, text[start : start + step]), now)

    def think(self, text: str, now: float) -> None:
        """Send, keep or drop reasoning. Raises LimitExceeded."""
        if self._expose == "always" and text:
            self.text(text, now, thinking=True)
        elif self._expose == "on_done":
            if self._withheld.tell() + len(text) > self._channel.limits.max_output_size:
                raise self._channel.limits.exceeded("max_output_size")
            self._withheld.write(text)

    def release(self, now: float) -> None:
        """Send the reasoning that was kept for the end."""
        if self._withheld.tell():
            self.text(mended(self._withheld.getvalue()), now, thinking=True)

    def beat(self) -> None:
        """If nothing has gone out since the last beat, send an empty chunk as a sign of life."""
        if self.count == self._count_at_beat and not self._channel.outbox:
            self.count += 1
            self._channel.outbox.append(dumps(Chunk(TYPE, self.count, Delta())))
        self._count_at_beat = self.count

    def _send(self, delta: Delta, now: float) -> None:
        if self.first_at is None:
            self.first_at = now
        self.count += 1
        self._channel.outbox.append(dumps(Chunk(TYPE, self.count, delta)))
