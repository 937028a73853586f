"""Nearly every event of a stream is a delta, so deltas have a short path of their own."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, TypeAlias

import attrs
import msgspec

from jac_proto import jsontext
from jac_proto.responses.assembly import Assembly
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
_NOWHERE = "", 0, 0, TextDelta

if TYPE_CHECKING:
    _Type: TypeAlias = str
else:
    _Type = Literal[tuple(_CLASSES)]


class _Usual(msgspec.Struct, gc=False):
    """A Struct decodes in half the time of a dict."""

    type: _Type
    delta: str
    output_index: int = 0
    content_index: int = 0
    summary_index: int = 0


_new = object.__new__
_decode = msgspec.json.Decoder(_Usual).decode


def is_delta(data: JSONObject) -> bool:
    """Whether a parsed event is for `read_unusual`."""
    return member(data, "type", str) in _CLASSES and isinstance(data.get("delta"), str)


class DeltaReader:
    """Adds each delta to `events` and its text to `assembly`, which may raise LimitExceeded."""

    def __init__(self, assembly: Assembly, events: list[Event]) -> None:
        self._assembly = assembly
        self._events = events
        self._place: tuple[str, int, int, type[_AnyDelta]] = _NOWHERE
        self._seen: set[type[_AnyDelta]] = set()
        self._half: _AnyDelta | None = None

    def read_usual(self, texts: Iterator[bytes]) -> bytes | None:
        """Read events up to the first that is not a delta in the usual form, and return that."""
        kind, index, part, make = self._place
        events, other = self._events, None
        run: list[str] = []  # Deltas for one part go to the assembly together.
        for raw in texts:
            try:
                wire = _decode(raw)
            except (ValueError, RecursionError):
                other = raw
                break
            if (
                wire.type != kind
                or wire.output_index != index
                or (wire.content_index or wire.summary_index) != part
            ):
                if run:
                    self._assembly.add_text(kind, index, part, "".join(run))
                    run = []
                self.release_half()
                kind, index, make = wire.type, wire.output_index, _CLASSES[wire.type]
                part = wire.content_index or wire.summary_index
                self._place = kind, index, part, make
                self._seen.add(make)
            # Filling the slots here takes half the time of `__init__`.
            event = _new(make)
            event.delta = text = wire.delta
            event.output_index = index
            event.part_index = part
            event.type = kind
            event.raw = raw
            events.append(event)
            run.append(text)
        if run:
            self._assembly.add_text(kind, index, part, "".join(run))
        return other

    def read_unusual(self, data: JSONObject, raw: bytes) -> None:
        """Read a delta with odd numbers or, as JavaScript servers send, half an emoji.

        A first half waits for its second, so that each delta can be printed.
        """
        kind, text, index = data["type"], data["delta"], whole_number(data, "output_index")
        part = whole_number(data, "content_index") or whole_number(data, "summary_index")
        self._assembly.add_text(kind, index, part, text)
        half = self._half
        if half and (half.type, half.output_index, half.part_index) == (kind, index, part):
            text, self._half = jsontext.join_text([half.delta, text]), None
        self.release_half()
        event = _CLASSES[kind](text, index, part, kind, raw)
        if "\ud800" <= text[-1:] <= "\udbff":
            self._half, event.delta = attrs.evolve(event, delta=text[-1]), text[:-1]
        self._events.append(event)
        self._seen.add(type(event))
        self._place = _NOWHERE  # So that the next usual delta releases the half.

    def release_half(self) -> None:
        """Pass on half an emoji whose other half has not come."""
        if self._half:
            self._events.append(self._half)
            self._half = None

    def catch_up(self, response: Response) -> None:
        """Give text that came with no deltas as one, so that a loop over deltas misses nothing."""
        for kind, text in (
            ("response.reasoning_text.delta", response.reasoning),
            ("response.output_text.delta", response.text),
        ):
            if text and _CLASSES[kind] not in self._seen:
                raw = jsontext.dumps({"type": kind, "delta": text})
                self._events.append(_CLASSES[kind](text, 0, 0, kind, raw))
