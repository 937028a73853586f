"""What a model is asked, and where its reply goes."""

from __future__ import annotations

from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

import attrs

from jac_proto._support.budget import Hold
from jac_proto.errors import ModelError
from jac_proto.model.conversation import Image, Item, Message, Module, StoredFile, ToolSpec
from jac_proto.model.output import Output

if TYPE_CHECKING:
    from pathlib import Path

Effort: TypeAlias = Literal["minimal", "low", "medium", "high"]
DEPTHS: Mapping[str, int] = {"minimal": 0, "low": 2, "medium": 5, "high": 8}
"""The thinking depth that each effort stands for."""


class Source(Protocol):
    """A request's fields by name, which may be worked out only when they are asked for."""

    def __getitem__(self, name: str, /) -> Any: ...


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
    shows_thinking: bool = True
    """Whether the client is sent `Thinking`."""
    raw: dict[str, Any] | None = attrs.field(default=None, repr=False)
    """A Responses request as it came, with its history expanded into `input`. None over JAC."""
    compact: bool = False
    """The client wants the conversation made shorter.

    `conversation` then ends with a request for a summary, which `raw` does not hold.
    """
    objection: ModelError | None = attrs.field(default=None, eq=False)
    """Why only `raw` can honour this request. A plain model's first output gets this refusal.

    A model whose start costs something can raise it at once.
    """
    headers: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    """The client's HTTP headers, by their names in lower case, without its credentials."""
    as_read: Source = attrs.field(repr=False, eq=False)
    """The fields as the server read them. `attrs.evolve` keeps this, so `changed` can compare."""
    unread: set[str] = attrs.field(factory=set, init=False, repr=False, eq=False)
    """The fields that nobody has asked for yet."""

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
        """A request with these `fields`, which asks `source` for each other one on first use.

        A gateway reads few of them, and so never pays for decoding a long history.
        """
        request = object.__new__(cls)
        unread = _FIELDS - fields.keys()
        for name, value in {**fields, "as_read": source, "unread": unread}.items():
            object.__setattr__(request, name, value)
        return request

    if not TYPE_CHECKING:  # A type checker would take any name for a field.

        def __getattr__(self, name):
            """Read a field whose slot `reading` has left empty."""
            if name not in _FIELDS:
                raise AttributeError(f"'ModelRequest' object has no attribute {name!r}")
            object.__setattr__(self, name, value := self.as_read[name])
            self.unread.discard(name)
            return value

    def changed(self, name: str) -> bool:
        """Whether a model has given the field `name` another value than the server read."""
        if name in self.unread:
            return False
        value, read = getattr(self, name), self.as_read[name]
        # Even equal tools count, because replacing them drops those that `tools` cannot show.
        return value is not read and (name == "tools" or value != read)

    @property
    def over_jac(self) -> bool:
        """Whether `raw` is None. Asking this does not decode it."""
        return "raw" not in self.unread and self.raw is None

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


_FIELDS = set(attrs.fields_dict(ModelRequest)) - {"as_read", "unread"}

Model: TypeAlias = Callable[[ModelRequest], Iterable[Output] | AsyncIterable[Output]]
"""A generator function, plain or async, or a function that returns another model's reply."""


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

    def fail(self, error: str | ModelError, now: float) -> None:
        """The model has failed. The client sees `error`."""

    def hold_request(self) -> Hold | None:
        """Count `request` against the budget until the result is released, or dropped.

        It is for a model that goes on after its reply has ended, and so keeps the request alive.
        """
