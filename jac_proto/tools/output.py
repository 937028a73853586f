"""Turns what a tool returns into what a model gets: JSON, with images and files beside it.

This takes two steps, because a tool may name a file on disk and the core cannot read one.
`take_apart` separates the media from the rest, a driver loads any files, and `tool_result` or a JAC
session then encodes the whole.
"""

import dataclasses
import hashlib
import os
from typing import Any, ClassVar

import attrs
import msgspec

from jac_proto._support.jsontext import dumps_exact
from jac_proto.model import Image, SendFile, StoredFile, ToolResult

SCALARS = {str, int, float, bool, type(None)}
"""The types of output that cannot hold media, and so need no taking apart."""
_IMAGE_URLS = ("data:", "http://", "https://")


@attrs.frozen
class Returned:
    """A tool's return value, with its images and files set apart in `media`."""

    value: Any
    media: tuple[Image | StoredFile | SendFile, ...] = ()

    def attachments(self) -> tuple[Image | StoredFile, ...]:
        """Return the media as a model gets them. Raises ValueError for a file not in memory."""
        return tuple(map(_attachment, self.media))


@attrs.define
class ToolRan:
    """The client has answered a tool call. It makes this event itself, on either protocol."""

    call: Any
    """The call as the model made it: a `ToolCall` in a JAC turn, and else a `FunctionCall`."""
    result: ToolResult
    """What the model is told."""
    type: ClassVar[str] = "jac.tool_ran"


def take_apart(output: Any) -> Returned:
    """Separate the media in `output` from the rest. Raises ValueError."""
    if isinstance(output, Returned):
        return output
    media: list[Any] = []
    try:
        if _is_media(output):
            return Returned("", (output,))
        if isinstance(output, list | tuple) and any(map(_is_media, output)):
            media += filter(_is_media, output)
            rest = [_plain(part, media) for part in output if not _is_media(part)]
            if all(isinstance(part, str) for part in rest):
                return Returned("\n".join(rest), tuple(media))
            return Returned(rest[0] if len(rest) == 1 else rest, tuple(media))
        return Returned(_plain(output, media), tuple(media))
    except RecursionError:
        raise ValueError("JSON cannot carry a value that holds itself") from None


def tool_result(call_id: str, output: Any, is_error: bool = False) -> ToolResult:
    """Return what a model sees of a tool's output, or an error if it cannot be sent."""
    try:
        value = (returned := take_apart(output)).value
        text = value if isinstance(value, str) else dumps_exact(value).decode()
        return ToolResult(call_id, text, is_error, returned.attachments())
    except ValueError as error:
        return ToolResult(call_id, unsendable(error), True)


def unsendable(error: Exception) -> str:
    """Return what a model is told in place of an output that cannot reach it."""
    return f"the output cannot be sent: {error}"


def file_bytes(data: bytes, name: str, mime: str | None = None) -> StoredFile:
    """Make a file, such as a PDF, that travels inside a request or a tool's output.

    Args:
        data: The file's content.
        name: The name that the model sees.
        mime: The file's media type, if you know it.
    """
    return StoredFile(name, len(data), hashlib.sha256(data).hexdigest(), mime, data=data)


def is_image_url(url: object) -> bool:
    """Return True if an `Image` may have this URL. Others could name the server's own files."""
    return isinstance(url, str) and url[:8].lower().startswith(_IMAGE_URLS)


def _is_media(value: Any) -> bool:
    if isinstance(value, StoredFile):  # An upload's record has no content, and is only data.
        return value.data is not None or value.path is not None
    return isinstance(value, Image | SendFile)


def _plain(value: Any, media: list[Any]) -> Any:
    """Return `value` as plain data for msgspec, moving its images and files into `media`."""
    if type(value) in SCALARS:
        return value
    if _is_media(value):
        media.append(value)
        return f"[attachment {len(media)}]"
    if isinstance(value, dict):
        return {_key(key): _plain(member, media) for key, member in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(item, media) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(type(value), "model_dump"):
        return value.model_dump(mode="json")
    if dataclasses.is_dataclass(type(value)):
        names = [field.name for field in dataclasses.fields(value)]
    elif attrs.has(type(value)):
        # Like msgspec, leave out the private fields of an attrs class but not of a dataclass.
        names = [name for name in attrs.fields_dict(type(value)) if not name.startswith("_")]
    else:
        return value
    members = {name: getattr(value, name) for name in names}
    return _plain({k: v for k, v in members.items() if v is not msgspec.UNSET}, media)


def _key(key: Any) -> Any:
    return os.fspath(key) if isinstance(key, os.PathLike) else key


def _attachment(part: Image | StoredFile | SendFile) -> Image | StoredFile:
    match part:
        case Image(url, str() | None) if is_image_url(url):
            return part
        case Image():
            raise ValueError("an Image needs a data:, http: or https: URL")
        case StoredFile(name=str(), mime=str() | None, data=bytes()):
            return part
        case SendFile(bytes() as data, str() as name):
            return file_bytes(data, name)
    raise ValueError("a file must be in memory here, with a name")
