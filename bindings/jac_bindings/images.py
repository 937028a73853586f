"""Local images as input to a Responses request."""

import os

from jac_proto.errors import LocalProtocolError
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.model import Image
from jac_proto.responses import image_bytes


def image_file(
    path: str | os.PathLike[str], detail: str | None = None, limits: Limits = DEFAULT_LIMITS
) -> Image:
    """A PNG, JPEG, GIF or WebP file as an `Image`. Blocks to read, and may raise OSError."""
    with open(path, "rb") as file:
        data = file.read(limits.max_body_size + 1)
    try:
        if len(data) > limits.max_body_size:
            raise LocalProtocolError(limits.exceeded("max_body_size"))
        return image_bytes(data, detail=detail)
    except LocalProtocolError as error:
        raise LocalProtocolError(f"cannot attach {os.fspath(path)}: {error}") from None
