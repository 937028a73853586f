"""The events that a reply is read as. Each has the `type` that it had on the wire."""

import json
from typing import ClassVar, TypeAlias

import attrs

from jac_proto.responses.errors import ResponseError
from jac_proto.responses.response import (
    JSONObject,
    Response,
    member,
    with_echo_decoded,
)
from jac_proto.tools.output import ToolRan as ToolRan

# An event of an unknown type is taken for output if it has one of these fields.
_OUTPUT_FIELDS = frozenset({"output_index", "item_id", "delta"})


@attrs.define(weakref_slot=False)
class Delta:
    """A piece of an item's text. This is the base class of the four kinds of delta."""

    delta: str
    """The new text."""
    output_index: int
    """The item's position in the response's output."""
    part_index: int
    """The position of the part, in the item's `content` or `summary`, that the text belongs to."""
    type: str
    """The event's type on the wire, such as `response.output_text.delta`."""
    raw: bytes = attrs.field(repr=False)
    """The event's JSON as it came. It is empty for text that the server sent with no delta."""

    @property
    def data(self) -> JSONObject:
        """Every field of the event, such as `item_id` and `logprobs`. Each use parses `raw`."""
        if not self.raw:
            return {"type": self.type, "delta": self.delta}
        data: JSONObject = json.loads(self.raw.decode("utf-8", "replace"))
        return data


class TextDelta(Delta):
    """A piece of the answer, or of commentary. The item's `ItemAdded` has its `phase`."""

    __slots__ = ()


class ReasoningDelta(Delta):
    """A piece of the model's reasoning, raw or summarised."""

    __slots__ = ()


class RefusalDelta(Delta):
    """A piece of a refusal. The reply will end in `ResponseRefused`."""

    __slots__ = ()


class ArgumentsDelta(Delta):
    """A piece of a function call's arguments."""

    __slots__ = ()


@attrs.define
class ItemEvent:
    """The start or the end of an output item."""

    item: JSONObject
    """The item's JSON."""
    output_index: int
    """The item's position in the response's output."""
    type: str
    """The event's type on the wire."""
    data: JSONObject = attrs.field(repr=False)
    """Every field of the event."""
    raw: bytes = attrs.field(default=b"", repr=False, eq=False)
    """The event's JSON as it came."""


class ItemAdded(ItemEvent):
    """An item has begun. A function call has its `name` and `call_id` from here on."""

    __slots__ = ()


class ItemDone(ItemEvent):
    """An item has ended. Its `status` says whether it is complete."""

    __slots__ = ()


def _decoded(event: JSONObject) -> JSONObject:
    with_echo_decoded(member(event, "response", dict))
    return event


@attrs.define(match_args=False)
class OtherEvent:
    """Any other event, known or not, such as `response.created`."""

    __match_args__ = ("type", "data", "raw")

    type: str
    """The event's type on the wire."""
    undecoded: JSONObject = attrs.field(repr=False, eq=_decoded, alias="data")
    """`data`, except that its response's `instructions` and `tools` may still be `msgspec.Raw`."""
    raw: bytes = attrs.field(default=b"", repr=False, eq=False)
    """The event's JSON as it came."""

    @property
    def data(self) -> JSONObject:
        """Every field of the event."""
        return _decoded(self.undecoded)


@attrs.define(match_args=False)
class Finished:
    """The last event of a reply that gave an answer, whether `completed` or `incomplete`."""

    __match_args__ = ("response", "type", "data", "raw")

    response: Response
    """The whole response."""
    type: str
    """`response.` followed by the response's status."""
    undecoded: JSONObject = attrs.field(factory=dict, repr=False, eq=False, alias="data")
    """`data`, except that its response's `instructions` and `tools` may still be `msgspec.Raw`."""
    raw: bytes = attrs.field(default=b"", repr=False, eq=False)
    """The JSON of the server's own last event. It is empty if the reply was not streamed."""

    @property
    def data(self) -> JSONObject:
        """Every field of the server's own last event. It is empty if the reply was not streamed."""
        return _decoded(self.undecoded)


@attrs.define
class Failed:
    """The last event of a reply that gave no answer. The bindings raise `error` in its place."""

    error: ResponseError
    """What went wrong, with the output so far in its `partial`."""
    type: ClassVar[str] = "error"


Event: TypeAlias = (
    TextDelta
    | ReasoningDelta
    | RefusalDelta
    | ArgumentsDelta
    | ItemAdded
    | ItemDone
    | OtherEvent
    | Finished
    | Failed
    | ToolRan
)
"""Any event of a reply or of a tool loop."""


def is_output(event: Event) -> bool:
    """Return True if `event` has some of the model's output. `response.created` has none."""
    return not isinstance(event, OtherEvent) or not _OUTPUT_FIELDS.isdisjoint(event.undecoded)
