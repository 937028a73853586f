"""Translates a model's conversation into the `input` of a Responses request.

This is how a JAC session goes upstream, and `translator.py` translates the reply back.

The whole conversation is sent each time, so an attachment that cannot be sent would fail every
later turn too. Such an attachment becomes a one-line note, unless the user has only just sent it.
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
from jac_proto.responses.request import image_bytes, image_type, input_item, message
from jac_proto.responses.response import JSONObject, Response

ReadFile: TypeAlias = Callable[[StoredFile], bytes | None]
"""A function that returns an upload's bytes, or None if they are no longer available."""

_Attachment: TypeAlias = str | Image | StoredFile
_PORTABLE_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_NOT_PORTABLE = re.compile(r"[^a-zA-Z0-9_-]+")
_NOTE_SIZE = 150  # A note takes at most this many bytes, apart from the name of its file.


def to_translate(request: ModelRequest) -> tuple[Item, ...]:
    """Return the items to translate. There are none if the client's own JSON goes upstream."""
    if not (request.over_jac or request.changed("conversation")):
        return ()
    return request.conversation[:-1] if request.compact else request.conversation


def as_input(
    conversation: Sequence[Item], read: ReadFile, room: int, limits: Limits
) -> list[JSONObject]:
    """Return the Responses items for `conversation`, in at most about `room` bytes of JSON.

    The newest attachments get the room first. Raises ModelError if one that the user has just sent
    cannot be included.
    """
    attachments = list(attachments_in(reversed(conversation)))
    bare = _to_items(conversation, dict.fromkeys(map(id, attachments), ""))
    if not attachments:
        return bare
    room -= len(jsontext.dumps(bare))
    just_sent = [item for item in conversation[-1:] if isinstance(item, Message)]
    latest = set(map(id, attachments_in(just_sent)))
    uses = Counter(map(id, attachments))
    parts: dict[int, _Attachment] = {}
    # Room is set aside for a note in place of each attachment that is yet to be fitted.
    for_notes = sum(map(_note_size, attachments))
    for attachment in attachments:
        if (key := id(attachment)) in parts:
            continue
        size = _note_size(attachment)
        for_notes -= size * uses[key]
        share = (room if key in latest else room - for_notes) // uses[key]
        try:
            parts[key], size = _fit_attachment(attachment, read, share, limits)
        except ValueError as error:
            what = (
                "an image" if isinstance(attachment, Image) else f"the attachment {attachment.name}"
            )
            problem = f"{what} cannot go to the model: {error}"
            if key in latest:
                raise ModelError(problem, status=400, code="unusable_attachment") from None
            parts[key] = f"[{problem}]"
        room -= size * uses[key]
    return _to_items(conversation, parts)


def attachments_in(items: Iterable[Item]) -> Iterator[Image | StoredFile]:
    """Yield the images and files of messages and of tools' results."""
    for item in items:
        if isinstance(item, Message):
            for part in item.content:
                if not isinstance(part, str):
                    yield part
        elif isinstance(item, ToolResult) and item.attachments:
            yield from item.attachments


def in_memory(file: StoredFile) -> bytes | None:
    """Return an upload's bytes, for a gateway that keeps no uploads on disk."""
    return file.data


def upstream_name(name: str) -> str:
    """Return a name for a tool that every server accepts, and that is the same in every request."""
    if _PORTABLE_NAME.fullmatch(name):
        return name
    readable = _NOT_PORTABLE.sub("_", name).strip("_")[:50] or "tool"
    return f"{readable}_{hashlib.sha256(jsontext.utf8(name)).hexdigest()[:12]}"


def tagged(tag: str, text: str, **attributes: str | None) -> str:
    """Return `text` between tags, which is how models are used to being shown a document."""
    shown = "".join(f" {k}={jsontext.dumps(v).decode()}" for k, v in attributes.items() if v)
    return f"<{tag}{shown}>\n{text}\n</{tag}>"


def _note_size(attachment: Image | StoredFile) -> int:
    name = "" if isinstance(attachment, Image) else attachment.name
    return _NOTE_SIZE + len(jsontext.dumps(name))


def _fit_attachment(
    attachment: Image | StoredFile, read: ReadFile, room: int, limits: Limits
) -> tuple[_Attachment, int]:
    """Return what to send for an attachment, and its size. Raises ValueError if nothing fits."""
    part: _Attachment = attachment
    if (len(attachment.url) if isinstance(attachment, Image) else attachment.size) <= room:
        # The file may fit, so it is read. Base64 or JSON's escapes can still make it too large.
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


def _to_items(conversation: Iterable[Item], files: Mapping[int, _Attachment]) -> list[JSONObject]:
    """Return the Responses items, with `files[id(attachment)]` in place of each attachment.

    A reply that was relayed from an upstream stands in a conversation as its text, then its memo,
    then its calls. The items in the memo replace all three.
    """
    items: list[JSONObject] = []
    rest = deque(conversation)
    # This runs over the whole conversation for each request, and `match` would take twice as long.
    while rest:
        item = rest.popleft()
        if isinstance(item, Message):
            if item.role == "assistant" and rest and (memo := _memo_of(item, rest[0])):
                rest.popleft()
                items += _relayed_items(memo, rest, with_text=True)
            else:
                parts = [files.get(id(p), p) for p in item.content] if files else item.content
                items.append(message(item.role, *parts))
        elif isinstance(item, ToolResult):
            items.append(input_item(_with_files(item, files)))
        elif isinstance(item, ToolCall):
            items.append(input_item(item) | {"name": upstream_name(item.name)})
        elif isinstance(item, RelayedMemo):
            items += _relayed_items(item, rest, with_text=False)
    return items


def _memo_of(reply: Message, item: Item) -> RelayedMemo | None:
    """Return `item` if it is the memo of a reply that has the whole text of `reply`.

    The two differ if a wrapping model has added to the text or changed it.
    """
    if isinstance(item, RelayedMemo) and Response(output=item.items).text == reply.text:
        return item
    return None


def _relayed_items(memo: RelayedMemo, rest: deque[Item], with_text: bool) -> list[JSONObject]:
    """Return the items of a relayed reply as the upstream made them.

    The reply's calls are removed from the front of `rest`, which is the remaining conversation. A
    call that is not there never ran, so it is left out.
    """
    answered = {answer["call_id"] for answer in memo.answers}
    while rest and isinstance(rest[0], (ToolCall, ToolResult)) and rest[0].call_id in answered:
        # These repeat the memo's broken calls and their errors, for a model that cannot read it.
        rest.popleft()
    items = []
    for item in memo.items:
        if item["type"] == "function_call" and item["call_id"] not in answered:
            if rest and isinstance(call := rest[0], ToolCall):
                rest.popleft()
                items.append(item | {"call_id": call.call_id})
        elif with_text or not Response(output=[item]).text:
            items.append(item)
    # Servers refuse a reasoning item that is not followed by the item that it led to.
    while items and items[-1]["type"] == "reasoning":
        items.pop()
    return [*items, *memo.answers]


def _with_files(result: ToolResult, files: Mapping[int, _Attachment]) -> ToolResult:
    """Return `result` with its text files and notes joined to its output."""
    if not result.attachments:
        return result
    parts = [files.get(id(part), part) for part in result.attachments]
    texts = [text for text in (result.output, *parts) if isinstance(text, str) and text]
    others = tuple(part for part in parts if not isinstance(part, str))
    return attrs.evolve(result, output="\n\n".join(texts), attachments=others)
