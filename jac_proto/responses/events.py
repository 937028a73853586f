"""What a reply is read as. Each event has the `type` that it had on the wire."""

import json
from typing import ClassVar, TypeAlias

import attrs

from jac_proto.model import ToolResult
from jac_proto.responses.errors import ResponseError
from jac_proto.responses.response import (
    FunctionCall,
    JSONObject,
    Response,
    member,
    with_echo_decoded,
)


@attrs.define(weakref_slot=False)
class Delta:
    """A piece of part `part_index` of the item at `output_index`.

    `raw` is the event's JSON as it came. It is empty for text that had no delta of its own.
    """

    delta: str
    output_index: int
    part_index: int
    type: str
    raw: bytes = attrs.field(repr=False)

    @property
    def data(self) -> JSONObject:
        """Every field of the event, such as `item_id` and `logprobs`, parsed at each use."""
        if not self.raw:
            return {"type": self.type, "delta": self.delta}
        data: JSONObject = json.loads(self.raw.decode("utf-8", "replace"))
        return data


class TextDelta(Delta):
    """A piece of the answer."""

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
    """News of one whole output item."""

    item: JSONObject
    output_index: int
    type: str
    data: JSONObject = attrs.field(repr=False)
    raw: bytes = attrs.field(default=b"", repr=False, eq=False)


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
    undecoded: JSONObject = attrs.field(repr=False, eq=_decoded, alias="data")
    """`data`, except that its response's `instructions` and `tools` may still be `msgspec.Raw`."""
    raw: bytes = attrs.field(default=b"", repr=False, eq=False)

    @property
    def data(self) -> JSONObject:
        """Every field of the event."""
        return _decoded(self.undecoded)


@attrs.define(match_args=False)
class Finished:
    """The last event of a reply that gave an answer, `completed` or `incomplete`.

    `data` and `raw` are the server's own last event, and are empty if the reply was not streamed.
    """

    __match_args__ = ("response", "type", "data", "raw")

    response: Response
    type: str
    undecoded: JSONObject = attrs.field(factory=dict, repr=False, eq=False, alias="data")
    """`data`, except that its response's `instructions` and `tools` may still be `msgspec.Raw`."""
    raw: bytes = attrs.field(default=b"", repr=False, eq=False)

    @property
    def data(self) -> JSONObject:
        """Every field of the event."""
        return _decoded(self.undecoded)


@attrs.define
class Failed:
    """The last event of any other reply. The bindings raise `error` in its place."""

    error: ResponseError
    type: ClassVar[str] = "error"


@attrs.define
class ToolRan:
    """A tool loop has answered `call`. This event is ours, not the server's."""

    call: FunctionCall
    result: ToolResult
    type: ClassVar[str] = "jac.tool_ran"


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
"""Anything that a reply, or a tool loop, gives."""


# An event of an unknown type is taken for output if it has one of these fields.
_OUTPUT_FIELDS = frozenset({"output_index", "item_id", "delta"})


def is_output(event: Event) -> bool:
    """Whether `event` carries some of the model's output, as `response.created` does not."""
    return not isinstance(event, OtherEvent) or not _OUTPUT_FIELDS.isdisjoint(event.undecoded)
