"""Reads local images and other files, as input to a Responses request."""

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
    """Read a PNG, JPEG, GIF or WebP file as an `Image`. This blocks while it reads.

    Args:
        path: The file. Its format is recognised by its first bytes.
        detail: How closely the model should look, such as `low` or `high`. The default is `auto`.
        limits: The file may be no larger than `max_body_size`.

    Raises:
        OSError: The file cannot be read.
        LocalProtocolError: The file is too large, or is in none of those formats.
    """
    data = _read(path, limits)
    try:
        return image_bytes(data, detail=detail)
    except LocalProtocolError as error:
        raise LocalProtocolError(f"cannot attach {os.fspath(path)}: {error}") from None


def input_file(
    path: str | os.PathLike[str], mime: str | None = None, limits: Limits = DEFAULT_LIMITS
) -> StoredFile:
    """Read any file, such as a PDF, to send as an `input_file` part. This blocks while it reads.

    Args:
        path: The file.
        mime: Its media type. The default is guessed from its name.
        limits: The file may be no larger than `max_body_size`.

    Raises:
        OSError: The file cannot be read.
        LocalProtocolError: The file is too large.
    """
    name = os.path.basename(path)
    return file_bytes(_read(path, limits), name, mime or mimetypes.guess_type(name)[0])


def _read(path: str | os.PathLike[str], limits: Limits) -> bytes:
    with open(path, "rb") as file:
        data = file.read(limits.max_body_size + 1)
    if len(data) > limits.max_body_size:
        too_large = limits.exceeded("max_body_size")
        raise LocalProtocolError(f"cannot attach {os.fspath(path)}: {too_large}")
    return data
