"""Local images and other files as input to a Responses request."""

import mimetypes
import os

from jac_proto.errors import LocalProtocolError
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.model import Image, StoredFile
from jac_proto.responses import file_bytes, image_bytes

__all__ = ["image_file", "input_file"]


def image_file(
    path: str | os.PathLike[str], detail: str | None = None, limits: Limits = DEFAULT_LIMITS
) -> Image:
    """A PNG, JPEG, GIF or WebP file as an `Image`. Blocks to read, and may raise OSError."""
    data = _read(path, limits)
    try:
        return image_bytes(data, detail=detail)
    except LocalProtocolError as error:
        raise LocalProtocolError(f"cannot attach {os.fspath(path)}: {error}") from None


def input_file(
    path: str | os.PathLike[str], mime: str | None = None, limits: Limits = DEFAULT_LIMITS
) -> StoredFile:
    """Any file, such as a PDF. Its type goes by its name. Blocks to read, and may raise OSError."""
    name = os.path.basename(path)
    return file_bytes(_read(path, limits), name, mime or mimetypes.guess_type(name)[0])


def _read(path: str | os.PathLike[str], limits: Limits) -> bytes:
    with open(path, "rb") as file:
        data = file.read(limits.max_body_size + 1)
    if len(data) > limits.max_body_size:
        too_large = limits.exceeded("max_body_size")
        raise LocalProtocolError(f"cannot attach {os.fspath(path)}: {too_large}")
    return data
