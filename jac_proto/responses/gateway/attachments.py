"""Uploads and tools' files as parts of an upstream request, within the room that it has."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import TypeAlias

import attrs

from jac_proto import jsontext
from jac_proto.errors import ModelError
from jac_proto.limits import Limits
from jac_proto.model import Image, Item, Message, ModelRequest, StoredFile, ToolResult
from jac_proto.responses.request import image_bytes, image_type, message

ReadFile: TypeAlias = Callable[[StoredFile], bytes | None]
"""Gives an upload's bytes, or None if they are no longer to be had."""
Attachment: TypeAlias = str | Image | StoredFile


def files_in(items: Iterable[Item]) -> Iterator[StoredFile]:
    """The files of messages and of tools' results."""
    for item in items:
        if isinstance(item, Message | ToolResult):
            parts = item.content if isinstance(item, Message) else item.attachments
            yield from (part for part in parts if isinstance(part, StoredFile))


def attachments(
    request: ModelRequest, read: ReadFile, room: int, limits: Limits
) -> dict[int, Attachment]:
    """What to send for each file, by its `id`. The newest have first claim on the room.

    One that the user has just sent and that cannot go fails the reply. Any other becomes a note,
    or it would fail every reply from then on.
    """
    just_sent = [item for item in request.conversation[-1:] if isinstance(item, Message)]
    latest = {id(file) for file in files_in(just_sent)}
    files = list(files_in(reversed(request.conversation)))
    uses = Counter(map(id, files))
    parts: dict[int, Attachment] = {}
    for file in files:
        if id(file) in parts:
            continue
        try:
            size = file.size * uses[id(file)]
            if size <= room:  # Worth reading. Base64 or JSON's escapes will make it larger.
                parts[id(file)] = part = _attachment(file, read(file))
                size = len(jsontext.dumps(message("user", part))) * uses[id(file)]
            if size > room:
                raise ValueError(limits.exceeded("max_body_size"))
            room -= size
        except ValueError as error:
            problem = f"the attachment {file.name} cannot go to the model: {error}"
            if id(file) in latest:
                raise ModelError(problem, status=400, code="unusable_attachment") from None
            parts[id(file)] = f"[{problem}]"
    return parts


def tagged(tag: str, text: str, **attributes: str | None) -> str:
    """`text` between tags, which is how models are used to being shown a document."""
    shown = "".join(f" {k}={jsontext.dumps(v).decode()}" for k, v in attributes.items() if v)
    return f"<{tag}{shown}>\n{text}\n</{tag}>"


def _attachment(file: StoredFile, data: bytes | None) -> Attachment:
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
