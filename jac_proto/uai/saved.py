"""The format of an endpoint's saved state: one JSON object, with a version and a checksum."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from jac_proto.errors import JacError
from jac_proto.uai.integrity import digest

VERSION = 1


class InvalidState(JacError):
    """Saved state is damaged, another party's, or in a format that this release cannot read."""


class SeenPacket(Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    """A packet that must not be taken again. Times are seconds since 1970."""

    source: str
    message_id: str
    issued: float
    expires: float | None


class SavedExchange(Struct, forbid_unknown_fields=True):
    """The keyed request, then the acceptance if there is one, then any later, latest reply."""

    requester: str | None
    packets: Annotated[list[dict[str, Any]], Meta(min_length=1, max_length=3)]


class SavedState(Struct, forbid_unknown_fields=True):
    """All that an endpoint knows. The times are None if it has never been given one."""

    party: str
    clock: float | None
    forgotten: float | None
    """Packets issued up to this time may be missing from `seen`."""
    seen: list[SeenPacket]
    exchanges: list[SavedExchange]


class _SavedHead(Struct):
    version: int


class _File(_SavedHead, forbid_unknown_fields=True):
    checksum: str
    state: Raw


def dump(state: SavedState) -> bytes:
    """The bytes to store."""
    text = msgspec.json.encode(state)
    return msgspec.json.encode(_File(VERSION, digest(text), Raw(text)))


def load(data: bytes) -> SavedState:
    """What `dump` was given. Raises InvalidState."""
    try:
        if (version := msgspec.json.decode(data, type=_SavedHead).version) != VERSION:
            raise InvalidState(f"the saved state has version {version}; only {VERSION} is known")
        file = msgspec.json.decode(data, type=_File)
        if digest(bytes(file.state)) != file.checksum:
            raise damaged("its checksum does not match")
        return msgspec.json.decode(file.state, type=SavedState)
    except (ValueError, RecursionError):
        raise damaged("it is empty, cut short or not in the format") from None


def damaged(reason: str) -> InvalidState:
    """The refusal of state that cannot be trusted."""
    return InvalidState(f"the saved state is damaged: {reason}")
