"""Reads one part of a message or of a tool's output: text, an image or a file."""

import binascii
from typing import Any, TypeAlias
from urllib.parse import unquote_to_bytes

from jac_proto import jsontext
from jac_proto.model import Image, StoredFile
from jac_proto.responses.server.fields import (
    BadField,
    Unusable,
    none_of,
    optional,
    required,
    unsupported,
)
from jac_proto.tools.output import file_bytes, is_image_url
from jac_proto.transfer.names import safe_name

Part: TypeAlias = str | Image | StoredFile

_TEXT_FIELDS = {"input_text": "text", "output_text": "text", "refusal": "refusal"}
_LONGEST_MEDIA_TYPE = 255


def read_part(part: Any) -> Part:
    """What a model sees of `part`. Raises BadField."""
    kind = required(part, "type", str)
    if kind in _TEXT_FIELDS:
        text: str = required(part, _TEXT_FIELDS[kind], str)
        return text
    if kind not in ("input_image", "input_file"):
        raise none_of("type", [*_TEXT_FIELDS, "input_image", "input_file"])
    if part.get("file_id") is not None:
        raise unsupported("file_id")
    if kind == "input_image":
        return Image(_url(part, "image_url"), optional(part, "detail", str))
    if part.get("file_url") is None:
        return _file(part, "file_data", required(part, "file_data", str))
    if not _is_data_url(url := _url(part, "file_url")):
        problem = "cannot be used, since this server fetches nothing; send file_data"
        raise Unusable("file_url", problem, "unsupported_parameter")
    return _file(part, "file_url", url)


def _url(part: Any, name: str) -> str:
    url: str = required(part, name, str)
    if not is_image_url(url):
        raise BadField(name, "must be an http, https or data URL")
    return url


def _is_data_url(text: str) -> bool:
    return text[:5].lower() == "data:"


def _file(part: Any, field: str, text: str) -> StoredFile:
    """Clients send a data URL (RFC 2397) or bare base64."""
    head, payload = ";base64", text
    if _is_data_url(text):
        head, comma, payload = text.partition(",")
        if not comma:
            raise BadField(field, "must have a comma before its data")
        head = head[5:].lower()
    if head.endswith(";base64"):
        try:
            data = binascii.a2b_base64("".join(payload.split()), strict_mode=True)
        except ValueError:
            raise BadField(field, "must be base64 or a data URL") from None
    else:
        data = unquote_to_bytes(jsontext.utf8(payload))
    name = safe_name(optional(part, "filename", str) or "")
    mime = head[:_LONGEST_MEDIA_TYPE].partition(";")[0] or None
    return file_bytes(data, name, mime)
