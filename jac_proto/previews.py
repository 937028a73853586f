"""Shows tool calls while a model is still writing them, from the events of either protocol."""

from collections.abc import Iterator
from io import StringIO
from typing import Any

import jiter

from jac_proto._support.surrogates import Mender
from jac_proto.model import ToolCall, ToolCallDelta
from jac_proto.responses.events import ArgumentsDelta, Finished, ItemAdded, ItemDone
from jac_proto.responses.response import member, whole_number
from jac_proto.wire.messages import AssistantChunk, AssistantDone, ErrorMessage

__all__ = ["CallPreview", "Previews"]


class Previews:
    """Puts the fragments of calls together. Give it every event of a turn or a response."""

    def __init__(self) -> None:
        self._calls: dict[int, CallPreview] = {}

    def add(self, event: object) -> list["CallPreview"]:
        """Return the calls that an event has begun or made longer.

        Args:
            event: The next event of a JAC turn or a Responses stream, whatever its type.
        """
        if isinstance(event, ToolCall | AssistantDone | Finished) or (
            isinstance(event, ErrorMessage) and event.ends != "message"
        ):
            self._calls.clear()  # The next reply counts its calls from the start.
        changed = {}
        for delta in self._fragments(event):
            changed[delta.index] = call = self._calls.setdefault(delta.index, CallPreview())
            call.extend(delta)
        return list(changed.values())

    def _fragments(self, event: object) -> Iterator[ToolCallDelta]:
        match event:
            case AssistantChunk(tool_calls=list() as parts):
                for part in parts:
                    function = member(part, "function", dict)
                    text, name = member(function, "arguments", str), member(function, "name", str)
                    yield ToolCallDelta(
                        whole_number(part, "index"), text, name, member(part, "id", str)
                    )
            case ItemAdded(item={"type": "function_call"} as item):
                name, call_id = member(item, "name", str), member(item, "call_id", str)
                yield ToolCallDelta(event.output_index, "", name, call_id)
            case ArgumentsDelta():
                yield ToolCallDelta(event.output_index, event.delta)
            case ItemDone(item={"type": "function_call", "arguments": str() as text}):
                # Some servers send no fragments.
                if (call := self._calls.get(event.output_index)) and not call.text:
                    yield ToolCallDelta(event.output_index, text)


class CallPreview:
    """As much of one call as has come. It is unchecked, and the call may never be made."""

    def __init__(self) -> None:
        self.name = ""
        """The tool's name, or an empty string until it has come."""
        self.call_id = ""
        """The call's id, or an empty string until it has come."""
        self._text = StringIO()
        self._mender = Mender()
        self._arguments: dict[str, Any] = {}

    def __repr__(self) -> str:
        return f"<CallPreview {self.name}: {self.text[:60]!r}>"

    @property
    def text(self) -> str:
        """The arguments' JSON so far."""
        return self._text.getvalue()

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments so far, including the start of an unfinished string.

        Each use parses all of `text`. If that cannot be the start of an object, the arguments stay
        as they were last read.
        """
        try:
            found = jiter.from_json(self.text.encode(), partial_mode="trailing-strings")
        except ValueError:
            found = None
        if isinstance(found, dict):
            self._arguments = found
        return self._arguments

    def extend(self, delta: ToolCallDelta) -> None:
        """Add a fragment.

        Args:
            delta: The next piece of this call.
        """
        self.name = delta.name or self.name
        self.call_id = delta.call_id or self.call_id
        self._text.write(self._mender.mend(delta.arguments))
