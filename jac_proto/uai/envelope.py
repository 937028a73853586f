"""The bodies of the six profiles. Only `IntentRequest` has published key names.

RFC 3339 times, and seconds since 1970.

The twelve-field envelope. Fields stand in their wire order, and None means absent.

Times stay the strings that the sender wrote, since respelling one would break the checksum.
"""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Generic, Literal, TypeAlias, TypeVar

import attrs
from msgspec import Meta

from jac_proto.uai.issues import Issue, Unchecked
from jac_proto.uai.jsontext import MAX_INTEGER

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_rfc3339 = re.compile(
    r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:[0-5]\d)", re.ASCII | re.IGNORECASE
).fullmatch


def parse_time(text: str) -> float:
    """Seconds since 1970. Raises ValueError, also for a time that names no zone."""
    try:
        if _rfc3339(text):
            return datetime.fromisoformat(text.upper()).timestamp()
    except ValueError:
        pass
    raise ValueError("expected a time with a zone, such as 2026-04-22T16:00:00Z")


def format_time(seconds: float) -> str:
    """The time in UTC, to the millisecond where that is needed."""
    moment = _EPOCH + timedelta(seconds=seconds)
    return moment.isoformat(timespec="milliseconds")[:-6].removesuffix(".000") + "Z"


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


TaskState: TypeAlias = Literal["queued", "running", "blocked", "completed", "failed", "cancelled"]


@attrs.define(kw_only=True)
class IntentRequest:
    """`uai.intent.request.v1`: asks for `intent` to be carried out on `subject`."""

    intent: Name
    subject: Name
    requested_profile: Name | None = None
    parameters: dict[str, Any] | None = None
    constraints: list[str] | None = None
    response_profile: Name | None = None


@attrs.define(kw_only=True)
class IntentResponse:
    """`uai.intent.response.v1`: answers the request whose message id is `request_ref`."""

    status: Literal["result", "acknowledged", "rejected", "accepted"]
    request_ref: Name
    result: dict[str, Any] | None = None
    notices: list[str] | None = None


@attrs.define
class Address:
    """Where a party takes packets over one transport binding."""

    binding: Name
    uri: Name


@attrs.define(kw_only=True)
class CapabilityStatement:
    """`uai.capability.statement.v1`: what a party says that it supports."""

    operations: list[Name]
    profiles: list[Name]
    endpoints: list[Address] | None = None
    security_schemes: list[Name] | None = None
    bindings: list[Name]
    channels: list[Name]
    levels: list[Name] | None = None


@attrs.define
class SubError:
    """One cause of a `Problem`."""

    code: Name
    detail: str
    path: str | None = None


@attrs.define(kw_only=True)
class Problem:
    """`uai.error.v1`: a failure, with an HTTP status and a registered code, after RFC 9457."""

    status: Annotated[int, Meta(ge=400, le=599)]
    code: Name
    detail: str
    errors: list[SubError] | None = None
    type: Name | None = None
    title: str | None = None
    instance: Name | None = None


@attrs.define
class Artifact:
    """Something outside the packet, and its digest as `sha256:HEX`. Nothing here fetches it."""

    ref: Name
    digest: Name | None = None


@attrs.define(kw_only=True)
class Summary:
    """The totals of a `ConformanceResult`."""

    errors: Count
    warnings: Count
    unchecked: Count


@attrs.define(kw_only=True)
class ConformanceResult:
    """`uai.conformance.result.v1`: what a validator found in the `artifacts`."""

    status: Literal["pass", "fail"]
    level: Name | None = None
    checked_at: Name | None = None
    artifacts: list[Artifact]
    passed: list[Name]
    issues: list[Issue]
    unchecked: list[Unchecked]
    summary: Summary


@attrs.define(kw_only=True)
class TaskStatus:
    """`uai.task.status.v1`: how the task `delivery.task_ref` stands. `progress` is a percentage."""

    state: TaskState
    progress: Annotated[int, Meta(ge=0, le=100)] | None = None
    result_refs: list[Artifact] | None = None
    notes: list[str] | None = None
    blocking_reasons: list[str] | None = None
