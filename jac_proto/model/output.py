"""What a model yields."""

from __future__ import annotations

from typing import Any, Literal, Protocol, TypeAlias

import attrs

from jac_proto.model.conversation import Memo, ToolCall


@attrs.define
class Thinking:
    """A piece of the model's reasoning."""

    text: str


@attrs.define
class ToolCallDelta:
    """A preview of the reply's tool call number `index`. Only a `ToolCall` runs a tool."""

    index: int
    arguments: str = ""
    name: str | None = None
    call_id: str | None = None


@attrs.frozen
class SendFile:
    """A file for the client: a path, bytes or a seekable binary file."""

    source: Any
    name: str | None = None


@attrs.frozen
class Usage:
    """Token counts. `thinking_tokens` is part of `output_tokens`."""

    input_tokens: int = 0
    output_tokens: int = 0
    thinking_tokens: int = 0

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.thinking_tokens + other.thinking_tokens,
        )


@attrs.frozen
class Finish:
    """Says why the reply ended. After `length` or `content_filter` its calls are not run."""

    reason: Literal["stop", "tool_calls", "length", "content_filter"]


class ResponseEvent(Protocol):
    """An event of `jac_proto.responses`, as `Upstream` and the Responses client give them."""

    @property
    def type(self) -> str:
        """Its type on the wire."""

    @property
    def data(self) -> dict[str, Any]:
        """Its JSON."""


Output: TypeAlias = (
    str
    | Thinking
    | ToolCallDelta
    | ToolCall
    | SendFile
    | Memo
    | Usage
    | Finish
    | ResponseEvent
    | dict[str, Any]
)
"""What a model yields. A `str` is a piece of the answer, and a `dict` a Responses event or item."""
