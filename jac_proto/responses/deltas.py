"""The fast path for deltas, which are nearly all the events of a stream.

A delta in the usual form is decoded straight into a small struct. It nearly always goes to the same
part as the one before, so the `Assembly` is asked for the part only when that changes. Any other
delta takes the slow path, which gives the same events and the same text.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Literal, TypeAlias

import msgspec

from jac_proto._support.surrogates import Mender
from jac_proto.errors import LimitExceeded
from jac_proto.responses.assembly import BY_EVENT, Assembly, Part, output_index
from jac_proto.responses.events import (
    ArgumentsDelta,
    Event,
    ReasoningDelta,
    RefusalDelta,
    TextDelta,
)
from jac_proto.responses.response import JSONObject, Response, member, whole_number

_AnyDelta: TypeAlias = TextDelta | ReasoningDelta | RefusalDelta | ArgumentsDelta
_CLASSES: dict[str, type[_AnyDelta]] = {
    "response.output_text.delta": TextDelta,
    "response.refusal.delta": RefusalDelta,
    "response.reasoning.delta": ReasoningDelta,
    "response.reasoning_text.delta": ReasoningDelta,
    "response.reasoning_summary_text.delta": ReasoningDelta,
    "response.function_call_arguments.delta": ArgumentsDelta,
}

# Decoding into a Literal rejects every other type of event, but mypy cannot read a computed one.
if TYPE_CHECKING:
    _Type: TypeAlias = str
else:
    _Type = Literal[tuple(_CLASSES)]


class _Usual(msgspec.Struct, gc=False):
    """The fields that we need of a delta. msgspec decodes this in half the time of a dict."""

    type: _Type
    delta: str
    output_index: int = -1
    content_index: int = 0
    summary_index: int = 0


class _Named(msgspec.Struct, gc=False):
    """The id of a delta's item, which is decoded only for a delta that has no index."""

    item_id: str = ""


_new = object.__new__
_decode = msgspec.json.Decoder(_Usual).decode
_decode_id = msgspec.json.Decoder(_Named).decode


def is_delta(kind: str, data: JSONObject) -> bool:
    """Return True if a parsed event of the type `kind` is a delta, and so for `read_unusual`."""
    return kind in _CLASSES and isinstance(data.get("delta"), str)


class DeltaReader:
    """Adds each delta to `events` and its text to `assembly`. Raises LimitExceeded."""

    def __init__(self, assembly: Assembly, events: deque[Event]) -> None:
        self.events = events
        self.last = b""
        """The JSON of the last event that `read_usual` was given."""
        self._assembly = assembly
        self.seen: set[type[_AnyDelta]] = set()
        """The kinds of delta that have come."""
        self._mender = Mender()
        # These say where the last delta went. `_item_key` is the index or id by which the server
        # named the item, and `_place` is the delta's class, type, output index and part index.
        self._item_key: int | str | None = None
        self._place: tuple[type[_AnyDelta], str, int, int] = TextDelta, "", 0, 0
        self._part: Part | None = None

    def read_usual(self, texts: Iterator[bytes]) -> bytes | None:
        """Read events up to the first that is not a delta in the usual form, and return that."""
        make, kind, index, part = self._place
        item_key, events, raw = self._item_key, self.events, self.last
        run: list[str] = []  # Deltas for one part are added to it together.
        try:
            for raw in texts:
                try:
                    wire = _decode(raw)
                    item = wire.output_index if wire.output_index >= 0 else _decode_id(raw).item_id
                except (ValueError, RecursionError):
                    self._item_key = None
                    return raw
                number = wire.content_index or wire.summary_index
                if item != item_key or wire.type != kind or number != part:
                    self._append("".join(run))
                    run = []
                    self.flush_surrogate()
                    self._enter(wire.type, item, number)
                    make, kind, index, part = self._place
                    item_key = self._item_key = item
                # Setting the attributes here takes half as long as calling `__init__`.
                event = _new(make)
                event.delta = delta = wire.delta
                event.output_index = index
                event.part_index = part
                event.type = kind
                event.raw = raw
                events.append(event)
                run.append(delta)
            return None
        finally:
            self.last = raw
            self._append("".join(run))

    def read_unusual(self, data: JSONObject, raw: bytes) -> None:
        """Read a delta whose indexes are not integers, or whose text has a lone surrogate.

        JavaScript servers may cut an emoji between two deltas. The first half then waits for the
        second, so that each delta can be printed.
        """
        item = output_index(data)
        part = whole_number(data, "content_index") or whole_number(data, "summary_index")
        self._enter(data["type"], member(data, "item_id", str) if item is None else item, part)
        delta = self._mender.mend(data["delta"])
        self._append(delta)
        self._give(delta, raw)

    def flush_surrogate(self) -> None:
        """Give U+FFFD as a delta, if half an emoji is still waiting for its other half."""
        if self._mender.held:
            with suppress(LimitExceeded):  # The response may be failing for its size already.
                self._append(rest := self._mender.rest())
            self._give(rest, b"")

    def add_missing_deltas(self, response: Response) -> None:
        """Give text that was never streamed as one delta, so a loop over deltas misses nothing."""
        if ReasoningDelta not in self.seen and (text := response.reasoning):
            self.events.append(ReasoningDelta(text, 0, 0, "response.reasoning_text.delta", b""))
        if TextDelta not in self.seen and (text := response.text):
            self.events.append(TextDelta(text, 0, 0, "response.output_text.delta", b""))

    def _enter(self, kind: str, item: int | str, number: int) -> None:
        """Make part `number` of `item`, which is an index or an id, the one that deltas go to."""
        index, item_id = (None, item) if isinstance(item, str) else (item, "")
        part = self._assembly.part_for(
            BY_EVENT[kind.removesuffix(".delta")], index, item_id, number
        )
        if part is not self._part:
            self.flush_surrogate()
        self._part = part
        self._place = _CLASSES[kind], kind, part.item.position if index is None else index, number
        self.seen.add(_CLASSES[kind])

    def _append(self, text: str) -> None:
        if text and self._part:
            self._assembly.add_text(self._part, text)

    def _give(self, delta: str, raw: bytes) -> None:
        make, kind, index, part = self._place
        self.events.append(make(delta, index, part, kind, raw))
