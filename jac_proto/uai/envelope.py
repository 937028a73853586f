"""The twelve-field envelope. Fields stand in their wire order, and None means absent.

Times stay the strings that the sender wrote, since respelling one would break the checksum.
"""

from typing import Annotated, Any, Generic, Literal, TypeAlias, TypeVar

import attrs
from msgspec import Meta

from jac_proto.uai.canonical import MAX_INTEGER

Name: TypeAlias = Annotated[str, Meta(min_length=1, max_length=2048)]
"""An id, a reference or a registered word."""
Count: TypeAlias = Annotated[int, Meta(ge=0, le=MAX_INTEGER)]
Fraction: TypeAlias = Annotated[int, Meta(ge=0, le=1)] | Annotated[float, Meta(ge=0, le=1)]
Mode: TypeAlias = Literal["sync", "async"]

Body = TypeVar("Body")


@attrs.define
class Party:
    """A sender or a receiver. `type` is a word such as `agent` or `service`."""

    type: Name
    id: Name
    uri: Name | None = None


@attrs.define(kw_only=True)
class Conversation:
    """Where a packet stands among others."""

    conversation_id: Name
    turn_id: Name | None = None
    traceparent: Name | None = None
    sequence: Count


@attrs.define
class Delivery:
    """How and until when a packet is to be handled."""

    mode: Mode
    priority: Name | None = None
    expires_at: Name | None = None
    reply_requested: bool | None = None
    ack_required: bool | None = None
    task_ref: Name | None = None


@attrs.define
class Trust:
    """What the sender declares about its channel and itself. Declaring proves nothing."""

    channel: Name
    auth_scheme: Name | None = None
    principal: Name | None = None
    credential_ref: Name | None = None
    signature_ref: Name | None = None
    replay_window_id: Name | None = None


@attrs.define(kw_only=True)
class Provenance:
    """Where a packet came from. A reply's `lineage` starts with its request's message id."""

    trace_id: Name | None = None
    issued_at: Name
    log_ref: Name | None = None
    agent_id: Name | None = None
    model_id: Name | None = None
    confidence: Fraction | None = None
    lineage: list[Name] | None = None


@attrs.define
class Integrity:
    """The checksum, and how it was made."""

    version: Count
    algorithm: Name
    canonicalization: Name
    checksum: Name


@attrs.define
class Packet(Generic[Body]):
    """One UAI-1 message. After changing one, `seal` it again."""

    uai_version: Literal["1.0"]
    profile: Name
    message_id: Name
    source: Party
    target: Party
    conversation: Conversation
    delivery: Delivery
    trust: Trust
    body: Body
    provenance: Provenance
    integrity: Integrity
    extensions: list[dict[str, Any]]
