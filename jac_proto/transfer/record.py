"""What is stored so that a transfer can resume, and the rules for reading it after a crash.

The receiver keeps a file's bytes in a hidden file, the partial, with a `Record` beside it. The
record never claims more than is durable: the partial is synced before the record's offset moves.
After a crash the partial may therefore be longer than the record says, and is cut back to it.
`recover` decides what to do in each state that a crash can leave.

Each stored value is one CBOR map with the format version under `v`. Times are seconds since the
Unix epoch, because they must outlast the process.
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
    """What the receiver stores about one transfer, under a hash of the transfer's token."""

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
    """What the sender stores about one transfer."""

    token: bytes = attrs.field(repr=False)
    time: int


@attrs.frozen
class Tally:
    """The totals of one folder, which are stored so that an offer need not count its files."""

    partials: int = 0
    partial_bytes: int = 0
    published_bytes: int = 0

    def plus(self, partials: int, partial_bytes: int, published_bytes: int = 0) -> "Tally":
        """Return the tally with these amounts added."""
        return Tally(
            max(0, self.partials + partials),
            max(0, self.partial_bytes + partial_bytes),
            self.published_bytes + published_bytes,
        )

    def excess(self, limits: Limits, *, on_server: bool) -> str | None:
        """Return the name of a limit that is exceeded, if any.

        Partials count towards `max_published_bytes` too, since they will be published.
        """
        if self.partials > limits.max_partials:
            return "max_partials"
        if self.partial_bytes > limits.max_partial_bytes:
            return "max_partial_bytes"
        if on_server and self.published_bytes + self.partial_bytes > limits.max_published_bytes:
            return "max_published_bytes"
        return None


_Stored = TypeVar("_Stored", Record, SavedToken, Tally)


def encode(value: Record | SavedToken | Tally) -> bytes:
    """Return the bytes to store for `value`."""
    fields = {field.name: getattr(value, field.name) for field in attrs.fields(type(value))}
    return cbor2.dumps({"v": VERSION, **fields})


def decode(kind: type[_Stored], data: bytes) -> _Stored | None:
    """Read stored bytes. Return None if they are damaged or of an unknown version."""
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
    """Return True if something that was last used at `time` is too old to keep."""
    return now - time > limits.resume_lifetime


def check_size(size: int, limits: Limits) -> None:
    """Raise TransferError for a file that not even an empty folder could take."""
    if size > limits.max_file_size:
        raise TransferError("too_large", str(limits.exceeded("max_file_size")))
    if size > limits.max_partial_bytes:
        raise TransferError("too_large", str(limits.exceeded("max_partial_bytes")))


@attrs.frozen
class Found:
    """What is on the disk for a record. A size of None means that there is no such file."""

    partial_size: int | None
    partial_linked: bool
    """True if the partial has a second hard link, which means that it has been published."""
    stored_size: int | None
    """The size of the regular file under the record's final name."""


class Recovery(enum.Enum):
    """What to do with a record's files."""

    RESUME = "truncate the partial to the recorded offset and go on"
    CONFIRM = "remove any partial and confirm the published file again"
    DISCARD = "remove the partial and the record"


def recover(record: Record | None, found: Found, now: float, limits: Limits) -> Recovery:
    """Decide what to do with a record and its files.

    Sizes are enough to decide by, because the transfer hashes whatever is kept before it trusts it.
    """
    if record is None or expired(record.time, now, limits):
        return Recovery.DISCARD
    if found.partial_size is None or found.partial_linked:
        # Truncating or appending to a linked partial would change the published file.
        return Recovery.CONFIRM if found.stored_size == record.size else Recovery.DISCARD
    return Recovery.RESUME if found.partial_size >= record.offset else Recovery.DISCARD
