"""The values that a conversation is made of, and the measure of their memory.

Both protocols give a model the same values. `weigh` is the one measure of them, for
`max_conversation_size`, `max_stored_size` and the memory budget.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

import attrs

from jac_proto._support.jsontext import FromJson, count_values, dumps

if TYPE_CHECKING:
    from pathlib import Path

_SLICE = 65_536
ITEM_SIZE = 128
"""Roughly the bytes that one Python object takes beyond its text."""


@attrs.frozen
class Message:
    """What someone has said in a conversation."""

    role: str
    """Who said it: `user`, `assistant`, `system` or `developer`."""
    content: tuple[str | Image | StoredFile, ...]
    """Its parts in order, which are strings, images and files."""

    @property
    def text(self) -> str:
        """The strings in `content`, joined."""
        return "".join([part for part in self.content if isinstance(part, str)])


@attrs.frozen
class Image:
    """An image, by its URL. Nothing in this library fetches it."""

    url: str
    """A `data:`, `http:` or `https:` URL."""
    detail: str | None = None
    """How closely the model should look, such as `low` or `high`."""


@attrs.frozen
class StoredFile:
    """A file that has been received and verified.

    Its receiver has it on disk at `path`, in memory as `data`, or in a sink of its own. Its sender
    sees neither `path` nor `data`.
    """

    name: str
    """The name under which the receiver has stored it."""
    size: int
    """Its size in bytes."""
    sha256: str
    """The SHA-256 of its content, in hex."""
    mime: str | None = None
    """Its media type, if the sender gave one."""
    path: Path | None = None
    """Where it is, if it was stored on disk."""
    data: bytes | None = attrs.field(default=None, repr=False)
    """Its content, if it was stored in memory."""


@attrs.frozen
class ToolCall(FromJson):
    """A model's request to run a tool.

    A model yields one to have a tool run. The call is sent after the reply's text when the model
    ends, unless the reply fails or is cut short.

    A client gets one as an event of its turn, as the model wrote it, whether or not the tool then
    runs. The bindings answer it, unless its tool is a `ToolSpec`.
    """

    name: str
    """The name of the tool."""
    arguments: dict[str, Any] = attrs.Factory(dict)
    """The arguments, as a JSON object."""
    call_id: str = ""
    """The id that the tool's output refers to. A server replaces an empty or used one."""


@attrs.frozen
class ToolResult:
    """A tool's answer to a `ToolCall`, as a model finds it in the conversation."""

    call_id: str
    """The id of the call that it answers."""
    output: str
    """The string that the tool returned, or any other value as JSON text."""
    is_error: bool = False
    """True if the tool failed. `output` then says why."""
    attachments: tuple[Image | StoredFile, ...] = ()
    """The images and files that the tool returned beside the text."""


@attrs.frozen
class Memo:
    """Data that a model yields in order to find it in the conversation of later requests.

    The client never sees it. Encrypted reasoning is an example.
    """

    data: dict[str, Any]
    """A JSON object."""


@attrs.frozen
class RelayedMemo(Memo):
    """The memo in which a JAC session keeps the items of a relayed Responses reply.

    It is known by its type and its `data` is empty, so no model's own memo can be taken for it,
    and no model can take it for its own. It is not part of the public API.
    """

    data: dict[str, Any] = attrs.Factory(dict)
    items: list[dict[str, Any]] = attrs.Factory(list)
    """The reply's output items, as the upstream made them."""
    answers: list[dict[str, Any]] = attrs.Factory(list)
    """A `function_call_output` item with the error, for each call whose arguments were broken."""


Item: TypeAlias = Message | ToolCall | ToolResult | Memo
"""One entry of a conversation: a `Message`, `ToolCall`, `ToolResult` or `Memo`."""


@attrs.frozen
class ToolSpec:
    """A tool as a model sees it."""

    name: str
    """The name by which the model calls it."""
    description: str = ""
    """What the tool does, for the model to read."""
    parameters: dict[str, Any] = attrs.Factory(lambda: {"type": "object", "properties": {}})
    """The JSON Schema of its arguments. By default it takes none."""


@attrs.frozen
class Module:
    """Source code that a client declares as context."""

    name: str
    """The module's name, such as its path."""
    content: str
    """The source code."""
    language: str | None = None
    """The programming language, if the client has named one."""


def weigh(value: object) -> int:
    """Estimate the memory of an item, a tool or parsed JSON, which can be far above its length.

    Bytes are taken to be JSON text, and weigh what they would once parsed.
    """
    if isinstance(value, str):
        if value.isascii():
            return len(value)
        # One emoji makes every character of a Python string four bytes wide.
        return len(value) * (4 if _has_wide(value) else 2)
    match value:
        case bytes():
            return len(value) + ITEM_SIZE // 2 * count_values(value)
        case Message():
            return 2 * ITEM_SIZE + sum(ITEM_SIZE // 2 + weigh(part) for part in value.content)
        case ToolResult():
            return ITEM_SIZE + sum(map(weigh, (value.call_id, value.output, *value.attachments)))
        case Image():
            return ITEM_SIZE + weigh(value.url)
        case StoredFile():
            return ITEM_SIZE + weigh(value.name) + len(value.data or b"")
    text = dumps(value)
    return weigh(text.decode()) + ITEM_SIZE // 2 * count_values(text)


def _has_wide(text: str) -> bool:
    """Whether a character takes two units of UTF-16. Encoding finds one faster than a search."""
    for start in range(0, len(text), _SLICE):  # A long text is not copied whole.
        part = text[start : start + _SLICE]
        if len(part.encode("utf-16-le", "surrogatepass")) > 2 * len(part):
            return True
    return False
