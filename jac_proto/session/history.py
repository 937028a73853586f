"""Carries a conversation from one session to the next, as plain JSON.

A client builds its history with `ClientHistory`, and sends it in a later `session.declare`. The
server checks it with `read`, since a client may have changed it. A history names an upload by its
name, size and digest, and `session.uploads` searches for it.

Version 2 adds images to a user's message. A history without one is still written as version 1, so
that an older server takes it.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Literal, TypeAlias, cast

import attrs
import msgspec
from msgspec import Meta

from jac_proto._support.jsontext import dumps_exact, parse
from jac_proto.errors import LimitExceeded, LocalProtocolError
from jac_proto.limits import Limits
from jac_proto.model import ITEM_SIZE, Image, Item, Message, StoredFile, ToolCall, ToolResult, weigh
from jac_proto.session.attachments import attach, from_tool, from_user
from jac_proto.session.conversation import Conversation
from jac_proto.session.tool_messages import has_more, result_of
from jac_proto.session.uploads import named_uploads
from jac_proto.transfer.names import hashed
from jac_proto.wire.codec import Malformed, decode
from jac_proto.wire.messages import Attachment, Compacted, ErrorMessage, ToolOutput

VERSION = 2

_Label: TypeAlias = Annotated[str, Meta(max_length=1000)]


class _MessageItem(msgspec.Struct, tag="message", omit_defaults=True):
    role: Literal["user", "assistant"]
    content: str
    attachments: list[dict[str, Any]] | None = None


class _CallItem(msgspec.Struct, tag="tool_call"):
    call_id: Annotated[str, Meta(min_length=1, max_length=1000)]
    name: _Label
    arguments: dict[str, Any] | None = None


class _ResultItem(msgspec.Struct, tag="tool_result", omit_defaults=True):
    call_id: str
    output: str
    is_error: bool | None = None
    attachments: list[Attachment] | None = None


_StoredItem: TypeAlias = _MessageItem | _CallItem | _ResultItem


class _Stored(msgspec.Struct):
    version: Annotated[int, Meta(ge=1, le=VERSION)]
    items: list[_StoredItem]
    owner: _Label | None = None


class ClientHistory:
    """Builds a client's history from what it sends and receives, with any server.

    Most programs never ask for their history, so each step is only noted, and the conversation is
    built from the notes when it is needed or when they grow large. It never fails a turn. A
    conversation that outgrows its limit is dropped, and `value` raises.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._conversation = Conversation(limits)
        self._owner: str | None = None
        # Another server may reuse a call's id, so this maps the round's ids to unique ones.
        self._ids: dict[str, str] = {}
        self._last_call: ToolCall | None = None
        self._steps: list[tuple[Callable[[Any], None], Any]] = []
        self._steps_size = 0
        self._lost = False

    def restore(self, value: object) -> dict[str, Any]:
        """Start from an earlier history, and return it in the form to send.

        It is checked as a server would check it. Raises LocalProtocolError.
        """
        limits = self._limits
        try:
            if isinstance(value, Mapping):
                value = parse(dumps_exact(dict(value)))  # The caller cannot change this copy.
            items, self._owner = read(value, limits)
            self._conversation.restore(items)
            return self.value(None)
        except LimitExceeded as error:
            raise LocalProtocolError(f"the history is too large: {error}") from None
        except ValueError as error:
            raise LocalProtocolError(f"the history is malformed: {error}") from None
        except Malformed as error:
            raise LocalProtocolError(str(error)) from None

    def value(self, owner: str | None) -> dict[str, Any]:
        """Return the history as if an open turn were cut off now. Raises LimitExceeded."""
        self._catch_up()
        if self._lost or self._conversation.room < 0:
            raise self._limits.exceeded("max_conversation_size")
        items, owner = self._conversation.so_far(), owner or self._owner
        mark = {"owner": owner} if owner and any(map(named_uploads, items)) else {}
        version = VERSION if any(map(_has_image, items)) else 1
        return {"version": version, **mark, "items": list(map(_write_item, items))}

    def ask(self, content: str, attachments: tuple[Image | StoredFile, ...]) -> None:
        """Add a `user.message` that has been sent."""
        message = Message("user", (content, *attachments))
        self._note(self._conversation.ask, message, weigh(message) if attachments else len(content))

    def compact(self, compacted: Compacted) -> None:
        """Replace the older part, as the server has."""
        self._catch_up()
        if self._lost and not compacted.kept_turns:  # Nothing that was dropped is needed now.
            self._conversation, self._lost = Conversation(self._limits), False
        self._conversation.compact(compacted)

    def say(self, text: str) -> None:
        """Add a piece of the answer."""
        if text:
            self._note(self._conversation.say, text, len(text))

    def add_call(self, text: str) -> None:
        """Add a `tool.call` that has arrived as the JSON `text`."""
        self._note(self._read_call, text, len(text))

    def add_output(self, text: bytes) -> None:
        """Add a `tool.output` that has been sent as the JSON `text`."""
        self._note(self._read_output, text, len(text))

    def end_turn(self, error: ErrorMessage | None) -> None:
        """End the turn, which the server has ended with `error` or without one."""
        self._note(self._end_turn, error, len(error.raw or "") if error else 0)

    def _note(self, step: Callable[[Any], None], value: object, size: int) -> None:
        self._steps.append((step, value))
        self._steps_size += size + ITEM_SIZE
        if self._steps_size > self._limits.max_conversation_size // 16:
            self._catch_up()

    def _catch_up(self) -> None:
        steps, self._steps, self._steps_size = self._steps, [], 0
        for step, value in steps:
            step(value)
        # The server may yet refuse an input that is too large, so an open turn gets some leeway.
        self._drop_below(-self._limits.max_conversation_size)

    def _read_call(self, text: str) -> None:
        call = cast(ToolCall, decode(text, self._limits))
        conversation, ids, last = self._conversation, self._ids, self._last_call
        # A call starts a new round if the last round was complete, or if it cannot join that one.
        if (
            (last and all(conversation.round.values()) and not has_more(last))
            or call.call_id in ids
            or len(ids) >= self._limits.max_tools
        ):
            conversation.end_round()
            ids.clear()
        self._last_call = call
        ids[call.call_id] = call_id = conversation.new_call_id(call.call_id[:1000])
        conversation.add_call(ToolCall(call.name[:1000], call.arguments, call_id))
        conversation.start_round()

    def _read_output(self, text: bytes) -> None:
        result = result_of(cast(ToolOutput, decode(text.decode(), self._limits)))
        if call_id := self._ids.get(result.call_id):
            if call_id != result.call_id:
                result = attrs.evolve(result, call_id=call_id)
            self._conversation.answer(result)

    def _end_turn(self, error: ErrorMessage | None) -> None:
        self._conversation.end_turn(error)
        self._ids, self._last_call = {}, None
        self._drop_below(0)

    def _drop_below(self, least_room: int) -> None:
        """Drop the whole conversation if it is too large, since one with a gap would mislead."""
        if self._lost or self._conversation.room < least_room:
            self._lost = True
            self._conversation.release()


def owner_mark(user: str) -> str:
    """Return a mark that stands for `user` on every worker.

    It only lets a server explain why it refuses a history, and grants no access.
    """
    return hashed("owner", user)


def read(value: object, limits: Limits) -> tuple[list[Item], str | None]:
    """Return the items of a history, and the mark of the user whose files they name.

    Raises Malformed or LimitExceeded.
    """
    if not isinstance(value, Mapping):
        raise Malformed(
            f"the history must be the dict that `session.history` gave, not {type(value).__name__}"
        )
    if isinstance(version := value.get("version"), int | float) and version > VERSION:
        raise Malformed(
            f"the history has the newer version {version!s:.20}, and this jac-proto reads {VERSION}"
        )
    with _reading():
        stored = msgspec.convert(value, _Stored, strict=False)  # Some stores turn 1 into 1.0.
        items = [_read_item(item) for item in stored.items]
    check_rounds(items, limits)
    return items, stored.owner


def read_item(value: object) -> Item:
    """Return one of a history's items. Raises Malformed."""
    with _reading():
        return _read_item(msgspec.convert(value, _StoredItem, strict=False))


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (msgspec.ValidationError, UnicodeError, Malformed) as error:
        raise Malformed(f"the history is malformed: {error!s:.300}") from None


def _has_image(item: Item) -> bool:
    return isinstance(item, Message) and any(isinstance(part, Image) for part in item.content)


def _write_item(item: Item) -> Any:
    stored: _StoredItem
    if isinstance(item, ToolCall):
        return msgspec.to_builtins(_CallItem(item.call_id, item.name, item.arguments))
    if isinstance(item, ToolResult):
        stored, parts = (
            _ResultItem(item.call_id, item.output, item.is_error or None),
            item.attachments,
        )
    else:
        assert isinstance(item, Message)  # A client never sees a memo.
        stored = _MessageItem("user" if item.role == "user" else "assistant", item.text)
        parts = tuple([part for part in item.content if not isinstance(part, str)])
    fields = msgspec.to_builtins(stored)
    if parts:
        fields["attachments"] = list(map(_write_attachment, parts))
    return fields


def _write_attachment(part: Image | StoredFile) -> dict[str, Any]:
    fields = msgspec.to_builtins(attach(part)).items()
    return {name: v for name, v in fields if v is not None and (name, v) != ("type", "upload")}


def _read_item(item: _StoredItem) -> Item:
    if isinstance(item, _CallItem):
        return ToolCall(item.name, item.arguments or {}, item.call_id)
    if isinstance(item, _ResultItem):
        parts = tuple(map(from_tool, item.attachments or ()))
        return ToolResult(item.call_id, item.output, bool(item.is_error), parts)
    given = [{"type": "upload", **fields} for fields in item.attachments or ()]
    if given and item.role != "user":
        raise Malformed("only a user's message can have `attachments`")
    attachments = msgspec.convert(given, list[Attachment], strict=False) if given else ()
    return Message(item.role, (item.content, *map(from_user, attachments)))


def check_rounds(items: list[Item], limits: Limits) -> None:
    """Raise Malformed unless each round's calls are followed by their results, as models need."""
    with _reading():
        _check_rounds(items, limits)


def _check_rounds(items: list[Item], limits: Limits) -> None:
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
