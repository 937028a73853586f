"""A model's conversation as the `input` of a Responses request, which is how JAC goes upstream.

The whole conversation is sent each time, so an attachment that cannot go would fail every later
turn too. Such an attachment becomes a one-line note, unless the user has only just sent it.
"""

import hashlib
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TypeAlias

import attrs

from jac_proto._support import jsontext
from jac_proto.errors import ModelError
from jac_proto.limits import Limits
from jac_proto.model import Image, Item, Message, ModelRequest, StoredFile, ToolCall, ToolResult
from jac_proto.model.conversation import RelayedMemo
from jac_proto.responses.request import image_bytes, image_type, input_items, message
from jac_proto.responses.response import JSONObject, Response

ReadFile: TypeAlias = Callable[[StoredFile], bytes | None]
"""Gives an upload's bytes, or None if they are no longer to be had."""

_Attachment: TypeAlias = str | Image | StoredFile
_USUAL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_UNUSUAL = re.compile(r"[^a-zA-Z0-9_-]+")
_NOTE_SIZE = 150  # The most that a note takes, apart from the name of its file.


def in_memory(file: StoredFile) -> bytes | None:
    """The `ReadFile` for a gateway that keeps no uploads on disk."""
    return file.data


def upstream_name(name: str) -> str:
    """A tool's name if any server takes it. Otherwise one that is the same in every request."""
    if _USUAL_NAME.fullmatch(name):
        return name
    readable = _UNUSUAL.sub("_", name).strip("_")[:50] or "tool"
    return f"{readable}_{hashlib.sha256(jsontext.utf8(name)).hexdigest()[:12]}"


def tagged(tag: str, text: str, **attributes: str | None) -> str:
    """`text` between tags, which is how models are used to being shown a document."""
    shown = "".join(f" {k}={jsontext.dumps(v).decode()}" for k, v in attributes.items() if v)
    return f"<{tag}{shown}>\n{text}\n</{tag}>"


def attachments_in(items: Iterable[Item]) -> Iterator[Image | StoredFile]:
    """The images and files of messages and of tools' results."""
    for item in items:
        if isinstance(item, Message | ToolResult):
            for part in item.content if isinstance(item, Message) else item.attachments:
                if not isinstance(part, str):
                    yield part


def to_translate(request: ModelRequest) -> tuple[Item, ...]:
    """The conversation that goes upstream in place of the client's own items, if any does."""
    if not (request.over_jac or request.changed("conversation")):
        return ()
    return request.conversation[:-1] if request.compact else request.conversation


def as_input(
    conversation: Sequence[Item], read: ReadFile, room: int, limits: Limits
) -> list[JSONObject]:
    """The items for `conversation`, with those attachments that fit in `room` bytes of JSON."""
    attachments = list(attachments_in(reversed(conversation)))
    bare = _items(conversation, dict.fromkeys(map(id, attachments), ""))
    if not attachments:
        return bare
    room -= len(jsontext.dumps(bare))
    just_sent = [item for item in conversation[-1:] if isinstance(item, Message)]
    latest = set(map(id, attachments_in(just_sent)))
    uses = Counter(map(id, attachments))
    parts: dict[int, _Attachment] = {}
    for_notes = sum(map(_note_size, attachments))  # Each one that is still to come may need this.
    for attachment in attachments:  # The newest have first claim on the room.
        if (key := id(attachment)) in parts:
            continue
        size = _note_size(attachment)
        for_notes -= size * uses[key]
        share = (room if key in latest else room - for_notes) // uses[key]
        try:
            parts[key], size = _fitted(attachment, read, share, limits)
        except ValueError as error:
            what = (
                "an image" if isinstance(attachment, Image) else f"the attachment {attachment.name}"
            )
            problem = f"{what} cannot go to the model: {error}"
            if key in latest:
                raise ModelError(problem, status=400, code="unusable_attachment") from None
            parts[key] = f"[{problem}]"
        room -= size * uses[key]
    return _items(conversation, parts)


def _note_size(attachment: Image | StoredFile) -> int:
    name = "" if isinstance(attachment, Image) else attachment.name
    return _NOTE_SIZE + len(jsontext.dumps(name))


def _fitted(
    attachment: Image | StoredFile, read: ReadFile, room: int, limits: Limits
) -> tuple[_Attachment, int]:
    """What to send for an attachment, and the size of that. Raises ValueError if it cannot go."""
    part: _Attachment = attachment
    if (len(attachment.url) if isinstance(attachment, Image) else attachment.size) <= room:
        # It is worth reading, though base64 or JSON's escapes will make a file larger.
        if isinstance(attachment, StoredFile):
            part = _from_file(attachment, read(attachment))
        if (size := len(jsontext.dumps(message("user", part)))) <= room:
            return part, size
    raise ValueError(limits.exceeded("max_body_size"))


def _from_file(file: StoredFile, data: bytes | None) -> _Attachment:
    if data is None:
        raise ValueError("the server no longer has it as it was uploaded")
    if image_type(data):
        return image_bytes(data)
    if data.startswith(b"%PDF-"):
        return attrs.evolve(file, mime="application/pdf", data=data)
    with suppress(UnicodeError):
        if b"\0" not in data:
            return tagged("file", data.decode("utf-8-sig"), name=file.name)
    raise ValueError("it is neither UTF-8 text, a PDF, nor a PNG, JPEG, GIF or WebP image")


def _items(conversation: Iterable[Item], files: Mapping[int, _Attachment]) -> list[JSONObject]:
    """A relayed reply stands in a conversation as its text, then its memo, then its calls."""
    items: list[JSONObject] = []
    rest = deque(conversation)
    while rest:
        match item := rest.popleft():
            case Message(role, content):
                if role == "assistant" and rest and (memo := _memo_of(item.text, rest[0])):
                    rest.popleft()
                    items += _as_they_came(memo, rest, with_text=True)
                else:
                    items.append(message(role, *[files.get(id(part), part) for part in content]))
            case RelayedMemo():
                items += _as_they_came(item, rest, with_text=False)
            case ToolCall(name):
                items += input_items([attrs.evolve(item, name=upstream_name(name))])
            case ToolResult():
                items += input_items([_with_files(item, files)])
    return items


def _memo_of(text: str, item: Item) -> RelayedMemo | None:
    """`item`, if it is a memo of all of `text`. A model that relays may have added to the text."""
    if isinstance(item, RelayedMemo) and Response(output=item.items).text == text:
        return item
    return None


def _as_they_came(memo: RelayedMemo, rest: deque[Item], with_text: bool) -> list[JSONObject]:
    """The memo's items. They take their calls from `rest`, and leave out those that never ran."""
    answered = {answer["call_id"] for answer in memo.answers}
    while rest and isinstance(rest[0], ToolCall | ToolResult) and rest[0].call_id in answered:
        rest.popleft()  # These only repeat the memo's broken calls and answers for a plain model.
    items = []
    for item in memo.items:
        if item["type"] == "function_call" and item["call_id"] not in answered:
            if rest and isinstance(call := rest[0], ToolCall):
                rest.popleft()
                items.append(item | {"call_id": call.call_id})
        elif with_text or not Response(output=[item]).text:
            items.append(item)
    while items and items[-1]["type"] == "reasoning":  # Servers want what it led to.
        items.pop()
    return [*items, *memo.answers]


def _with_files(result: ToolResult, files: Mapping[int, _Attachment]) -> ToolResult:
    if not result.attachments:
        return result
    parts = [files.get(id(part), part) for part in result.attachments]
    texts = [text for text in (result.output, *parts) if isinstance(text, str) and text]
    others = tuple(part for part in parts if not isinstance(part, str))
    return attrs.evolve(result, output="\n\n".join(texts), attachments=others)
