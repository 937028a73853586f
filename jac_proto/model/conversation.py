"""The one measure of a conversation, for `max_conversation_size` and `max_stored_size`.

What a conversation is made of.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

import attrs

from jac_proto._support.jsontext import FromJson, count_values, dumps

if TYPE_CHECKING:
    from pathlib import Path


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
    attachments: tuple[Image | StoredFile, ...] = ()
    """The images and files that it returned beside the text."""


@attrs.frozen
class Memo:
    """JSON that a model yields to find it in later requests, such as encrypted reasoning."""

    data: dict[str, Any]


@attrs.frozen
class RelayedMemo(Memo):
    """The memo in which a JAC session keeps the items of a relayed Responses reply.

    It is known by its type and its `data` is empty, so no model's own memo can be taken for it,
    and no model can take it for its own. It is not part of the public API.
    """

    data: dict[str, Any] = attrs.Factory(dict)
    items: list[dict[str, Any]] = attrs.Factory(list)
    answers: list[dict[str, Any]] = attrs.Factory(list)
    """A `function_call_output` item with the error, for each call whose arguments were broken."""


Item: TypeAlias = Message | ToolCall | ToolResult | Memo
"""One entry of a conversation."""


ITEM_SIZE = 128
"""Roughly what one object costs beyond its text."""


def weigh(value: object) -> int:
    """Roughly the memory of an item, a tool or parsed JSON, which can be far above its text's.

    Bytes are taken for JSON text, and weigh what they would once parsed.
    """
    if isinstance(value, str):
        if value.isascii():
            return len(value)
        # One emoji makes every character of a Python string four bytes wide. It also takes two
        # units of UTF-16, and encoding finds that many times faster than a search does.
        narrow = len(value.encode("utf-16-le", "surrogatepass")) == 2 * len(value)
        return len(value) * (2 if narrow else 4)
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
