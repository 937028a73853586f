"""What a model is given and what it yields. One model serves JAC and Responses alike."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

import attrs

from jac_proto.jsontext import FromJson

if TYPE_CHECKING:
    from pathlib import Path

Effort: TypeAlias = Literal["minimal", "low", "medium", "high"]
DEPTHS: Mapping[str, int] = {"minimal": 0, "low": 2, "medium": 5, "high": 8}
"""The thinking depth that each effort stands for."""


@attrs.frozen
class ToolSpec:
    """A tool as a model sees it. `parameters` is a JSON Schema."""

    name: str
    description: str = ""
    parameters: dict[str, Any] = attrs.Factory(lambda: {"type": "object", "properties": {}})


@attrs.frozen
class Module:
    """Source code that a client declares as context."""

    name: str
    content: str
    language: str | None = None


@attrs.frozen
class Image:
    """An image by `http(s):` or `data:` URL. Nothing in this library fetches it."""

    url: str
    detail: str | None = None


@attrs.frozen
class StoredFile:
    """A received, verified file: on disk at `path`, in memory as `data`, or in a user's sink."""

    name: str
    size: int
    sha256: str
    mime: str | None = None
    path: Path | None = None
    data: bytes | None = attrs.field(default=None, repr=False)


@attrs.frozen
class Message:
    """What the `user`, `assistant`, `system` or `developer` said."""

    role: str
    content: tuple[str | Image | StoredFile, ...]

    @property
    def text(self) -> str:
        """The text parts, joined."""
        return "".join([part for part in self.content if isinstance(part, str)])


@attrs.frozen
class ToolCall(FromJson):
    """A request to run a tool. A server replaces a `call_id` that is empty or already used."""

    name: str
    arguments: dict[str, Any] = attrs.Factory(dict)
    call_id: str = ""


@attrs.frozen
class ToolResult:
    """A tool's answer: the string that it returned, or any other value as JSON text."""

    call_id: str
    output: str
    is_error: bool = False


@attrs.frozen
class Memo:
    """JSON that a model yields to find it in later requests, such as encrypted reasoning."""

    data: dict[str, Any]


Item: TypeAlias = Message | ToolCall | ToolResult | Memo
"""One entry of a conversation."""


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
    """Says that the reply was cut short, and why."""

    reason: Literal["length", "content_filter"]


Output: TypeAlias = str | Thinking | ToolCallDelta | ToolCall | SendFile | Memo | Usage | Finish
"""What a model yields. A `str` is a piece of the answer; several `Usage` values add up."""


@attrs.frozen(kw_only=True)
class ModelRequest:
    """All that a model needs for one reply. After a round of tools it is asked again."""

    user: str
    conversation: tuple[Item, ...]
    model: str | None = None
    instructions: str | None = None
    tools: tuple[ToolSpec, ...] = ()
    environment: Mapping[str, Any] = attrs.Factory(dict)
    modules: tuple[Module, ...] = ()
    effort: str | None = None
    """The effort that the client asked for, or None if it left that to the server."""
    depth: int = DEPTHS["medium"]
    options: Mapping[str, Any] = attrs.Factory(dict)
    """Other fields of a Responses request, such as `temperature`, under their names there."""
    folder: Path | None = None
    """Where this user's uploads are, on a server that stores files."""
    takes_files: bool = False
    """Whether `SendFile` can be offered: over JAC, to a client that speaks file transfer."""

    @property
    def message(self) -> Message:
        """The user's latest message, or an empty one."""
        for item in reversed(self.conversation):
            if isinstance(item, Message) and item.role == "user":
                return item
        return Message("user", ())

    @property
    def attachments(self) -> list[Image | StoredFile]:
        """The images and files in the user's latest message."""
        return [part for part in self.message.content if not isinstance(part, str)]


Model: TypeAlias = Callable[[ModelRequest], Iterator[Output] | AsyncIterator[Output]]
"""A generator function, plain or async."""


class Reply(Protocol):
    """A server machine's wish for one model reply, and the place to put it.

    Once `active` is false the model should be stopped; whatever still comes is dropped.
    """

    request: ModelRequest
    active: bool

    def add(self, output: Output, now: float) -> None:
        """Pass on one thing that the model yielded. Anything else raises LocalProtocolError."""

    def finish(self, now: float) -> None:
        """The model has ended."""

    def fail(self, message: str, now: float) -> None:
        """The model has failed. The client sees `message`."""
