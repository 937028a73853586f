"""The records by which a server tells its operator who used it, for what, and how that ended."""

from collections.abc import Callable
from typing import Literal, TypeAlias

import attrs


@attrs.define(weakref_slot=False)
class AccessRecord:
    """The record of one turn, response, transfer or refusal.

    It holds no content, file name or key, so it is safe to log.
    """

    kind: Literal["turn", "response", "upload", "download", "refusal"]
    """What the record is about."""
    user: str | None
    """The user's name, or None for a refusal that came before a valid key."""
    outcome: str
    """`completed` or `incomplete`; `cancelled` by the client, `disconnected` from it or cut short
    by a `shutdown`; or else the code or reason of what went wrong."""
    seconds: float = 0.0
    """The time from the request or the offer to its end."""
    model: str | None = None
    """The model that ran: the one that an upstream has named, or else one that the server lists."""
    input_tokens: int = 0
    """The input tokens."""
    output_tokens: int = 0
    """The output tokens."""
    size: int = 0
    """The bytes of a file that moved in this transfer."""
    cached_tokens: int = 0
    """The part of `input_tokens` that the model had cached."""
    estimated: bool = False
    """True if the counts include an estimate, for a reply whose usage never came."""
    id: str | None = None
    """The id of the response, or of the JAC session."""
    request_id: str | None = None
    """The id of the request or the turn, as its client knows it too."""


OnRecord: TypeAlias = Callable[[AccessRecord], object]
"""A function that takes each `AccessRecord` as it is made.

A machine calls it in the middle of its work, so it must neither raise nor call that machine.
"""
