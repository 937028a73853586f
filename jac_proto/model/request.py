"""The request that a server gives its model, and the interface that takes the model's reply.

A Responses request can hold megabytes of history that a gateway passes on without reading. So a
server may make a `ModelRequest` with most of its slots empty, and each is then decoded when it is
first read. A model cannot tell the difference.
"""

from __future__ import annotations

from collections.abc import AsyncIterable, Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

import attrs

from jac_proto._support.budget import Hold
from jac_proto.errors import ModelError
from jac_proto.model.conversation import Image, Item, Message, Module, StoredFile, ToolSpec
from jac_proto.model.output import Output

if TYPE_CHECKING:
    from pathlib import Path

Effort: TypeAlias = Literal["minimal", "low", "medium", "high"]
"""How hard a model should think."""
DEPTHS: Mapping[str, int] = {"minimal": 0, "low": 2, "medium": 5, "high": 8}
"""The thinking depth that each effort stands for."""
NOT_OPTIONS = frozenset(
    {"background", "include", "input", "instructions", "model", "previous_response_id"}
    | {"reasoning", "store", "stream", "stream_options", "tools", "top_logprobs"}
)
"""The fields of a Responses request that a server handles. Every other one is an option."""


class Source(Protocol):
    """Gives a request's fields by name. It may decode each one only when it is asked for."""

    def __getitem__(self, name: str, /) -> Any: ...


@attrs.frozen(kw_only=True)
class ModelRequest:
    """All that a model needs for one reply.

    It is frozen. A model that calls another can change it with `attrs.evolve`.
    """

    user: str
    """The name of the user whom the client's key stands for."""
    conversation: tuple[Item, ...]
    """Every `Message`, `ToolCall`, `ToolResult` and `Memo` so far, in order."""
    model: str | None = None
    """The name of the model that the client asked for, if it named one."""
    instructions: str | None = None
    """The client's system prompt, if it gave one."""
    tools: tuple[ToolSpec, ...] = ()
    """The tools that the client has declared, which the model may call."""
    environment: Mapping[str, Any] = attrs.Factory(dict)
    """The JSON object that a JAC client has declared as context."""
    modules: tuple[Module, ...] = ()
    """The source code that a JAC client has declared as context."""
    effort: str | None = None
    """The effort that the client asked for, or None if it left that to the server."""
    depth: int = DEPTHS["medium"]
    """How hard the model should think, as a number from 0 to 8."""
    options: Mapping[str, Any] = attrs.Factory(dict)
    """Settings such as `temperature`: a JAC client's `options`, or a Responses request's other
    fields."""
    session_id: str | None = None
    """The id of the JAC session, which stays the same when it resumes. It is None for Responses."""
    request_id: str | None = None
    """The id of the request or the turn, which its client and its access record have too."""
    traceparent: str | None = None
    """The client's W3C `traceparent`, if it sent a valid one. A gateway passes it on."""
    folder: Path | None = None
    """The folder of this user's uploads, or None if the server does not store files on disk."""
    takes_files: bool = False
    """True if the model may yield `SendFile`, which needs a JAC client that takes files."""
    shows_thinking: bool = True
    """True if the client is sent the `Thinking` that the model yields."""
    raw: dict[str, Any] | None = attrs.field(default=None, repr=False)
    """The JSON of a Responses request, with its history expanded into `input`.

    It is None for a JAC client.
    """
    compact: bool = False
    """True if the client asks for a summary that can replace the conversation.

    `conversation` then ends with a message that asks for one, which `raw` does not hold.
    """
    objection: ModelError | None = attrs.field(default=None, eq=False)
    """The error to return if the request uses features that only `raw` can represent.

    It is None for any other request. The server fails the reply with it at the model's first plain
    output, such as a string. A model that is costly to start can raise it at once.
    """
    headers: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    """The headers of the HTTP request or WebSocket upgrade, by their names in lower case.

    Credentials, cookies and the headers that only frame or route the request are left out.
    """
    as_read: Source = attrs.field(repr=False, eq=False)
    """The fields as the server read them, for the library's own use.

    `attrs.evolve` keeps this, which lets `changed` compare a copy with the original.
    """
    unread: Collection[str] = attrs.field(default=(), init=False, repr=False, eq=False)
    """The names of the fields that have not been decoded yet, for the library's own use."""

    @as_read.default
    def _fields_as_given(self) -> Source:
        return {
            "conversation": self.conversation,
            "instructions": self.instructions,
            "tools": self.tools,
            "effort": self.effort,
            "options": dict(self.options),
            "raw": self.raw,
        }

    @classmethod
    def reading(cls, source: Source, **fields: Any) -> ModelRequest:
        """Return a request that decodes its fields on first use, for the library's own use.

        Args:
            source: Gives each field that is not among `fields`, when that is first read.
            **fields: The fields that are known already.
        """
        request = object.__new__(cls)
        unread = _FIELDS - fields.keys()
        for name, value in {**fields, "as_read": source, "unread": unread}.items():
            object.__setattr__(request, name, value)
        return request

    # If a type checker saw `__getattr__`, it would accept any misspelt field.
    if not TYPE_CHECKING:

        def __getattr__(self, name):
            """Read a field whose slot `reading` has left empty."""
            if name not in _FIELDS:
                raise AttributeError(f"'ModelRequest' object has no attribute {name!r}")
            object.__setattr__(self, name, value := self.as_read[name])
            self.unread.discard(name)
            return value

    def changed(self, name: str) -> bool:
        """True if a model has given the field called `name` another value than the client sent."""
        if name in self.unread:
            return False
        value, read = getattr(self, name), self.as_read[name]
        # Even equal tools count, because replacing them drops those that `tools` cannot show.
        return value is not read and (name == "tools" or value != read)

    @property
    def over_jac(self) -> bool:
        """True if the client speaks JAC. Unlike `raw is None`, this does not decode `raw`."""
        return "raw" not in self.unread and self.raw is None

    @property
    def message(self) -> Message:
        """The user's latest message, or an empty message if there is none."""
        for item in reversed(self.conversation):
            if isinstance(item, Message) and item.role == "user":
                return item
        return Message("user", ())

    @property
    def attachments(self) -> list[Image | StoredFile]:
        """The images and files in the user's latest message."""
        return [part for part in self.message.content if not isinstance(part, str)]


_FIELDS = set(attrs.fields_dict(ModelRequest)) - {"as_read", "unread"}

Model: TypeAlias = Callable[[ModelRequest], Iterable[Output] | AsyncIterable[Output]]
"""A generator function, plain or async, that takes a `ModelRequest` and yields `Output` values.

It is called for each reply, so again after each round of tools. It may also be a function that
returns another model's reply. A plain one runs in a worker thread, so it may block, and an async
one needs asyncio or trio. When the client cancels or leaves, the generator is closed. To fail the
reply in words that the client may see, it raises `ModelError`.
"""


class Reply(Protocol):
    """One reply that a server's machine wants from the model.

    Run the model on `request`, give each output to `add`, and then call `finish` or `fail`.
    """

    request: ModelRequest
    """The request to give to the model."""
    active: bool
    """False once the reply has ended or been cancelled.

    Stop the model then. Anything that it still yields is dropped.
    """

    def add(self, output: Output, now: float) -> None:
        """Pass on one output of the model.

        Args:
            output: What the model yielded.
            now: The current time.

        Raises:
            LocalProtocolError: A model may not yield such a value.
        """

    def finish(self, now: float) -> None:
        """End the reply at `now`, because the model has ended."""

    def fail(self, error: str | ModelError, now: float) -> None:
        """End the reply at `now` with `error`, which the client sees."""

    def hold_request(self) -> Hold | None:
        """Reserve the memory of `request` until the result is released or dropped.

        Use it for a model that keeps running after its reply has ended, and so keeps the request
        alive.

        Returns:
            The reservation, or None if the server has no budget.
        """
