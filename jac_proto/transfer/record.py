"""What is stored so that a transfer can resume, and the rules for reading it after a crash.

Each stored value is one CBOR map with the format version under `v`. Times are seconds since
the Unix epoch, because they must outlast the process.
"""

import enum
import re
from typing import Any, TypeVar

import attrs
import cbor2

from jac_proto.errors import TransferError
from jac_proto.limits import Limits
from jac_proto.transfer.names import safe_name

VERSION = 1
MAX_STORED_SIZE = 4096
"""No stored value is longer, so a reader need not read more."""

_DIGEST = re.compile("[0-9a-f]{64}")


@attrs.frozen
class Record:
    """The receiver's note on one transfer. It is filed under a hash of the token."""

    user: str
    name: str
    size: int
    time: int
    offset: int = 0
    """How many bytes of the partial are durable."""
    sha256: str = ""
    """The digest of those bytes, if there are any."""
    stored: str = ""
    """The final name. It is set once the whole file is verified, just before it is published."""

    def __attrs_post_init__(self) -> None:
        if self.offset > self.size or (self.offset and not _DIGEST.fullmatch(self.sha256)):
            raise ValueError("the offset needs a digest and must lie within the file")
        if self.stored and (self.offset != self.size or safe_name(self.stored) != self.stored):
            raise ValueError("only a whole file has a final name, and that name is safe")


@attrs.frozen
class SavedToken:
    """The sender's note on one transfer."""

    token: bytes = attrs.field(repr=False)
    time: int


@attrs.frozen
class Tally:
    """What one folder holds, kept so that an offer does not have to count it again."""

    partials: int = 0
    partial_bytes: int = 0
    published_bytes: int = 0

    def plus(self, partials: int, partial_bytes: int, published_bytes: int = 0) -> "Tally":
        """The tally after a change."""
        return Tally(
            max(0, self.partials + partials),
            max(0, self.partial_bytes + partial_bytes),
            self.published_bytes + published_bytes,
        )

    def excess(self, limits: Limits, *, on_server: bool) -> str | None:
        """The field of `limits` that this tally exceeds. Partials count as published to be."""
        if self.partials > limits.max_partials:
            return "max_partials"
        if self.partial_bytes > limits.max_partial_bytes:
            return "max_partial_bytes"
        if on_server and self.published_bytes + self.partial_bytes > limits.max_published_bytes:
            return "max_published_bytes"
        return None


_Stored = TypeVar("_Stored", Record, SavedToken, Tally)


def encode(value: Record | SavedToken | Tally) -> bytes:
    """The bytes to store."""
    fields = {field.name: getattr(value, field.name) for field in attrs.fields(type(value))}
    return cbor2.dumps({"v": VERSION, **fields})


def decode(kind: type[_Stored], data: bytes) -> _Stored | None:
    """Read stored bytes. Damage, or a version that we do not know, gives None."""
    try:
        found = cbor2.loads(data[:MAX_STORED_SIZE], max_depth=4, value_sharing=False)
        if not isinstance(found, dict) or found.get("v") != VERSION:
            return None
        values: dict[str, Any] = {}
        for field in attrs.fields(kind):
            value = values[field.name] = found.get(field.name)
            if type(value) is not field.type or (type(value) is int and not 0 <= value < 2**64):
                return None
        return kind(**values)
    except (cbor2.CBORDecodeError, ValueError):
        return None


def expired(time: float, now: float, limits: Limits) -> bool:
    """Whether something last used at `time` is too old to keep."""
    return now - time > limits.resume_lifetime


def check_size(size: int, limits: Limits) -> None:
    """Reject a file that not even an empty folder could take."""
    for name in ("max_file_size", "max_partial_bytes"):
        if size > getattr(limits, name):
            raise TransferError("too_large", str(limits.exceeded(name)))


@attrs.frozen
class Found:
    """What is on the disk for a record. A size of None means that there is no such file."""

    partial_size: int | None
    partial_linked: bool
    """The partial has a second name, so it has been published."""
    stored_size: int | None
    """The size of the regular file under the record's final name."""


class Recovery(enum.Enum):
    """What to do with a record's files."""

    RESUME = "truncate the partial to the recorded offset and go on"
    CONFIRM = "remove any partial and confirm the published file again"
    DISCARD = "remove the partial and the record"


def recover(record: Record | None, found: Found, now: float, limits: Limits) -> Recovery:
    """Decide from sizes alone. The transfer hashes whatever is kept before trusting it."""
    if record is None or expired(record.time, now, limits):
        return Recovery.DISCARD
    if found.partial_size is None or found.partial_linked:
        # Truncating or appending to a linked partial would change the published file.
        return Recovery.CONFIRM if found.stored_size == record.size else Recovery.DISCARD
    return Recovery.RESUME if found.partial_size >= record.offset else Recovery.DISCARD
