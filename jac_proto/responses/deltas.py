"""Nearly every event of a stream is a delta, so deltas have a short path of their own."""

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

if TYPE_CHECKING:
    _Type: TypeAlias = str
else:
    _Type = Literal[tuple(_CLASSES)]


class _Usual(msgspec.Struct, gc=False):
    """A Struct decodes in half the time of a dict."""

    type: _Type
    delta: str
    output_index: int = -1
    content_index: int = 0
    summary_index: int = 0


class _Named(msgspec.Struct, gc=False):
    """What places a delta that has no index. Other deltas are spared the decoding of their id."""

    item_id: str = ""


_new = object.__new__
_decode = msgspec.json.Decoder(_Usual).decode
_decode_id = msgspec.json.Decoder(_Named).decode


def is_delta(kind: str, data: JSONObject) -> bool:
    """Whether a parsed event of the type `kind` is for `read_unusual`."""
    return kind in _CLASSES and isinstance(data.get("delta"), str)


class DeltaReader:
    """Adds each delta to `events` and its text to `assembly`. Raises LimitExceeded."""

    def __init__(self, assembly: Assembly, events: deque[Event]) -> None:
        self.events = events
        self.last = b""
        """The JSON of the last event that `read_usual` was given."""
        self._assembly = assembly
        self.seen: set[type[_AnyDelta]] = set()
        self._mender = Mender()
        # The part that the last delta was for. `_said` is its item's index or id, as given.
        self._said: int | str | None = None
        self._place: tuple[type[_AnyDelta], str, int, int] = TextDelta, "", 0, 0
        self._part: Part | None = None

    def read_usual(self, texts: Iterator[bytes]) -> bytes | None:
        """Read events up to the first that is not a delta in the usual form, and return that."""
        make, kind, index, part = self._place
        said, events, raw = self._said, self.events, self.last
        run: list[str] = []  # Deltas for one part are added to it together.
        try:
            for raw in texts:
                try:
                    wire = _decode(raw)
                    item = wire.output_index if wire.output_index >= 0 else _decode_id(raw).item_id
                except (ValueError, RecursionError):
                    self._said = None
                    return raw
                number = wire.content_index or wire.summary_index
                if item != said or wire.type != kind or number != part:
                    self._append("".join(run))
                    run = []
                    self.release_half()
                    self._enter(wire.type, item, number)
                    make, kind, index, part = self._place
                    said = self._said = item
                # Filling the slots here takes half the time of `__init__`.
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
        """Read a delta with odd numbers or, as JavaScript servers send, half an emoji.

        A first half waits for its second, so that each delta can be printed.
        """
        item = output_index(data)
        part = whole_number(data, "content_index") or whole_number(data, "summary_index")
        self._enter(data["type"], member(data, "item_id", str) if item is None else item, part)
        delta = self._mender.mend(data["delta"])
        self._append(delta)
        self._give(delta, raw)

    def release_half(self) -> None:
        """Give U+FFFD for half an emoji whose other half has not come."""
        if self._mender.held:
            with suppress(LimitExceeded):  # The response may be failing for its size already.
                self._append(rest := self._mender.rest())
            self._give(rest, b"")

    def catch_up(self, response: Response) -> None:
        """Give text that came with no deltas as one, so that a loop over deltas misses nothing."""
        if ReasoningDelta not in self.seen and (text := response.reasoning):
            self.events.append(ReasoningDelta(text, 0, 0, "response.reasoning_text.delta", b""))
        if TextDelta not in self.seen and (text := response.text):
            self.events.append(TextDelta(text, 0, 0, "response.output_text.delta", b""))

    def _enter(self, kind: str, item: int | str, number: int) -> None:
        index, item_id = (None, item) if isinstance(item, str) else (item, "")
        part = self._assembly.part_for(
            BY_EVENT[kind.removesuffix(".delta")], index, item_id, number
        )
        if part is not self._part:
            self.release_half()
        self._part = part
        self._place = _CLASSES[kind], kind, part.item.position if index is None else index, number
        self.seen.add(_CLASSES[kind])

    def _append(self, text: str) -> None:
        if text and self._part:
            self._assembly.add_text(self._part, text)

    def _give(self, delta: str, raw: bytes) -> None:
        make, kind, index, part = self._place
        self.events.append(make(delta, index, part, kind, raw))
