"""The stored form of a conversation: plain JSON, which `session.declare` carries back."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

import msgspec
from msgspec import Meta

from jac_proto.limits import Limits
from jac_proto.model import Item, Message, StoredFile, ToolCall, ToolResult
from jac_proto.session.tool_messages import attach, detach
from jac_proto.transfer.names import hashed, safe_name
from jac_proto.wire.codec import Malformed
from jac_proto.wire.messages import Attachment, Count

VERSION = 1
LONGEST_MIME = 255  # As in an offer.

_Label: TypeAlias = Annotated[str, Meta(max_length=1000)]


class _NamedUpload(msgspec.Struct, omit_defaults=True):
    name: _Label
    size: Count
    sha256: _Label
    mime: Annotated[str, Meta(max_length=LONGEST_MIME)] | None = None


class _SaidItem(msgspec.Struct, tag="message", omit_defaults=True):
    role: Literal["user", "assistant"]
    content: str
    attachments: list[_NamedUpload] | None = None


class _CallItem(msgspec.Struct, tag="tool_call"):
    call_id: Annotated[str, Meta(min_length=1, max_length=1000)]
    name: _Label
    arguments: dict[str, Any] | None = None


class _ResultItem(msgspec.Struct, tag="tool_result", omit_defaults=True):
    call_id: str
    output: str
    is_error: bool | None = None
    attachments: list[Attachment] | None = None


class _Stored(msgspec.Struct):
    version: Annotated[int, Meta(ge=1, le=VERSION)]
    items: list[_SaidItem | _CallItem | _ResultItem]
    owner: _Label | None = None


class History(NamedTuple):
    """A checked history. The files in its messages are only named, and are `owner`'s."""

    items: list[Item]
    owner: str | None


def owner_mark(user: str) -> str:
    """Stands for a user on every worker. It only explains a refusal, and grants nothing."""
    return hashed("owner", user)


def uploads_in(item: Item) -> list[StoredFile]:
    """The uploads that an item names."""
    parts = item.content if isinstance(item, Message) else ()
    return [part for part in parts if isinstance(part, StoredFile)]


def write(items: list[Item], owner: str | None) -> dict[str, Any]:
    """The JSON value for `items`. It shares nothing with them."""
    written = [_write_item(item) for item in items]
    mark = {"owner": owner} if owner and any(map(uploads_in, items)) else {}
    return {"version": VERSION, **mark, "items": written}


def read(value: object, limits: Limits) -> History:
    """Check a JSON value. Raises Malformed or LimitExceeded."""
    if not isinstance(value, Mapping):
        raise Malformed(
            f"the history must be the dict that `session.history` gave, not {type(value).__name__}"
        )
    if isinstance(version := value.get("version"), int | float) and version > VERSION:
        raise Malformed(
            f"the history has the newer version {version!s:.20}, and this jac-proto reads {VERSION}"
        )
    try:
        stored = msgspec.convert(value, _Stored, strict=False)  # Some stores make 1.0 of 1.
        items = [_read_item(item) for item in stored.items]
        _check_rounds(items, limits)
    except (msgspec.ValidationError, UnicodeError, Malformed) as error:
        raise Malformed(f"the history is malformed: {error!s:.300}") from None
    return History(items, stored.owner)


def _write_item(item: Item) -> Any:
    stored: _SaidItem | _CallItem | _ResultItem
    if isinstance(item, ToolCall):
        stored = _CallItem(item.call_id, item.name, item.arguments)
    elif isinstance(item, ToolResult):
        parts = list(map(attach, item.attachments))
        stored = _ResultItem(item.call_id, item.output, item.is_error or None, parts or None)
    else:
        assert isinstance(item, Message)  # A client never sees a memo.
        files = [_NamedUpload(f.name, f.size, f.sha256, f.mime) for f in uploads_in(item)]
        stored = _SaidItem("user" if item.role == "user" else "assistant", item.text, files or None)
    fields = msgspec.to_builtins(stored)
    if isinstance(item, ToolResult) and item.attachments:
        fields["attachments"] = [
            {name: v for name, v in part.items() if v is not None} for part in fields["attachments"]
        ]
    return fields


def _read_item(item: _SaidItem | _CallItem | _ResultItem) -> Item:
    if isinstance(item, _CallItem):
        return ToolCall(item.name, item.arguments or {}, item.call_id)
    if isinstance(item, _ResultItem):
        parts = tuple(map(detach, item.attachments or ()))
        return ToolResult(item.call_id, item.output, bool(item.is_error), parts)
    files = [StoredFile(f.name, f.size, f.sha256, f.mime) for f in item.attachments or ()]
    for file in files:
        if item.role != "user" or file.name != safe_name(file.name):
            raise Malformed(f"the attachment {file.name!r:.200} is not the name of a user's upload")
    return Message(item.role, (item.content, *files))


def _check_rounds(items: list[Item], limits: Limits) -> None:
    """Models refuse a conversation unless each round's calls are followed by their results."""
    used: set[str] = set()
    waiting: dict[str, None] = {}
    previous = None
    for item in [*items, None]:
        if isinstance(item, ToolResult):
            if item.call_id not in waiting:
                raise Malformed(f"no call {item.call_id!r:.100} waits for a result")
            del waiting[item.call_id]
        elif waiting and not (isinstance(item, ToolCall) and isinstance(previous, ToolCall)):
            raise Malformed(f"the call {next(iter(waiting))!r:.100} has no result")
        elif isinstance(item, ToolCall):
            if item.call_id in used:
                raise Malformed(f"two calls have the id {item.call_id!r:.100}")
            if len(waiting) >= limits.max_tools:
                raise limits.exceeded("max_tools")
            used.add(item.call_id)
            waiting[item.call_id] = None
        previous = item
