"""The images and files that go with a user's message or a tool's output, on and off the wire.

An image travels as its URL, and a tool's file with its bytes. A user's file has been uploaded
before, so only its name, size and digest travel.
"""

import attrs

from jac_proto.model import Image, StoredFile
from jac_proto.tools.output import file_bytes, is_image_url
from jac_proto.transfer.names import safe_name
from jac_proto.wire.codec import Malformed
from jac_proto.wire.messages import Attachment

_LONGEST_MIME = 255  # A file offer has the same limit.
_LONGEST_DIGEST = 1000


@attrs.frozen
class NamedUpload(StoredFile):
    """An upload as a client names it, which a server has yet to find among its files."""


def named(file: StoredFile) -> NamedUpload:
    """Return what names an uploaded `file`, in a form that a server takes."""
    mime = file.mime if len(file.mime or "") <= _LONGEST_MIME else None
    return NamedUpload(safe_name(file.name), file.size, file.sha256, mime)


def attach(part: Image | StoredFile) -> Attachment:
    """Return an image, a named upload, or a file that is in memory, in its form on the wire."""
    if isinstance(part, Image):
        return Attachment("image", part.url, part.detail)
    if isinstance(part, NamedUpload):
        name, mime = part.name, part.mime
        return Attachment("upload", name=name, mime=mime, size=part.size, sha256=part.sha256)
    return Attachment("file", name=safe_name(part.name), mime=part.mime, data=part.data)


def from_tool(part: Attachment) -> Image | StoredFile:
    """Return the image or file that came with a tool's output. Raises Malformed."""
    if part.type == "image" and part.url and is_image_url(part.url):
        return Image(part.url, part.detail)
    if part.type == "file" and part.name and part.data is not None:
        return file_bytes(part.data, safe_name(part.name), part.mime)
    raise Malformed(
        "each of a tool's `attachments` needs a data:, http: or https: `url` if it is an "
        "image, and a `name` and `data` if it is a file"
    )


def from_user(part: Attachment) -> Image | NamedUpload:
    """Return the image or upload that came with a user's message. Raises Malformed."""
    if part.type == "image":
        if not (part.url and is_image_url(part.url)):
            raise Malformed("an image needs a data:, http: or https: `url`")
        return Image(part.url, part.detail)
    if part.type != "upload" or part.name is None or part.size is None or part.sha256 is None:
        raise Malformed("an upload needs its `name`, `size` and `sha256`")
    file = NamedUpload(part.name, part.size, part.sha256, part.mime)
    if file != named(file) or len(file.sha256) > _LONGEST_DIGEST:
        raise Malformed(f"the attachment {file.name!r:.200} is not the name of a user's upload")
    return file
