"""The values that a packet is made of: the twelve-field envelope, and the six profiles' bodies.

Fields stand in their wire order, which the keyless form depends on, and None means absent. Of the
bodies, only `IntentRequest` has published key names. Times stay the strings that the sender wrote,
since respelling one would break the checksum.
"""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Generic, Literal, TypeAlias, TypeVar

import attrs
from msgspec import Meta

from jac_proto.uai.issues import Issue, Unchecked
from jac_proto.uai.syntax import MAX_INTEGER

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_rfc3339 = re.compile(
    r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:[0-5]\d)", re.ASCII | re.IGNORECASE
).fullmatch

Name: TypeAlias = Annotated[str, Meta(min_length=1, max_length=2048)]
"""An id, a reference or a registered word."""
Count: TypeAlias = Annotated[int, Meta(ge=0, le=MAX_INTEGER)]
Fraction: TypeAlias = Annotated[int, Meta(ge=0, le=1)] | Annotated[float, Meta(ge=0, le=1)]
Mode: TypeAlias = Literal["sync", "async"]

TaskState: TypeAlias = Literal["queued", "running", "blocked", "completed", "failed", "cancelled"]

Body = TypeVar("Body")


@attrs.define
class Party:
    """A sender or a receiver of packets."""

    type: Name
    """What kind of party it is, such as `agent` or `service`."""
    id: Name
    """The name that identifies it."""
    uri: Name | None = None
    """Where it can be found. Nothing here fetches it."""


@attrs.define(kw_only=True)
class Conversation:
    """Where a packet stands among the others of its conversation."""

    conversation_id: Name
    """The id that all packets of the conversation share."""
    turn_id: Name | None = None
    """The id that a request and its replies share."""
    traceparent: Name | None = None
    """The packet's place in a distributed trace, in the format of W3C Trace Context."""
    sequence: Count
    """The packet's number in the conversation. A reply's is higher, and may leave a gap."""


@attrs.define
class Delivery:
    """How and until when a packet is to be handled."""

    mode: Mode
    """`async` if the target may take the request on as a task, and otherwise `sync`."""
    priority: Name | None = None
    """How urgent the sender says it is. Nothing here acts on it."""
    expires_at: Name | None = None
    """The RFC 3339 time from which the packet is no longer valid."""
    reply_requested: bool | None = None
    """Whether the sender wants a reply."""
    ack_required: bool | None = None
    """Whether the sender wants word that the packet has arrived."""
    task_ref: Name | None = None
    """The task that the packet is about. An acceptance and a task status need it."""


@attrs.define
class Trust:
    """What the sender declares about its channel and itself. A declaration proves nothing."""

    channel: Name
    """One of the registry's channels, which decides what other fields are required."""
    auth_scheme: Name | None = None
    """How the sender authenticates on that channel."""
    principal: Name | None = None
    """The identity that the sender acts under."""
    credential_ref: Name | None = None
    """The absolute URI of a credential. Nothing here fetches it."""
    signature_ref: Name | None = None
    """The absolute URI of a signature. Nothing here fetches it."""
    replay_window_id: Name | None = None
    """The name of the sender's replay window. Nothing here acts on it."""


@attrs.define(kw_only=True)
class Provenance:
    """Where a packet came from."""

    trace_id: Name | None = None
    """An id of the sender's for the work that led to the packet."""
    issued_at: Name
    """The RFC 3339 time at which the packet was made."""
    log_ref: Name | None = None
    """A reference to the sender's log of that work."""
    agent_id: Name | None = None
    """The agent that made the packet."""
    model_id: Name | None = None
    """The model that the agent used."""
    confidence: Fraction | None = None
    """How sure the sender is of the content, from 0 to 1."""
    lineage: list[Name] | None = None
    """The message ids of the packets that led to this one. A reply's request is first."""


@attrs.define
class Integrity:
    """A packet's checksum and how it was made. `seal` fills it in."""

    version: Count
    """The version of the method, of which only 2 is supported."""
    algorithm: Name
    """The hash, of which only `sha256` is supported."""
    canonicalization: Name
    """How the JSON was spelled for hashing. Only `jcs`, which is RFC 8785, is supported."""
    checksum: Name
    """The digest of the whole packet without this field, as `sha256:HEX`."""


@attrs.define
class Packet(Generic[Body]):
    """One UAI-1 message. After you change one, `seal` it again."""

    uai_version: Literal["1.0"]
    """The version of the standard."""
    profile: Name
    """The registered name of the kind of body, such as `uai.intent.request.v1`."""
    message_id: Name
    """An id that the source uses for no other packet."""
    source: Party
    """The party that claims to have sent it."""
    target: Party
    """The party that it is for."""
    conversation: Conversation
    """Where it stands among the other packets of its conversation."""
    delivery: Delivery
    """How and until when it is to be handled."""
    trust: Trust
    """What the sender declares about its channel and itself."""
    body: Body
    """The content, as an instance of the profile's class."""
    provenance: Provenance
    """Where it came from."""
    integrity: Integrity
    """Its checksum."""
    extensions: list[dict[str, Any]]
    """JSON objects of your own. No other part of a packet may have unknown fields."""


@attrs.define(kw_only=True)
class IntentRequest:
    """The body of `uai.intent.request.v1`, which asks for something to be done."""

    intent: Name
    """What is to be done."""
    subject: Name
    """What it is to be done to."""
    requested_profile: Name | None = None
    """A profile that the request asks about or for."""
    parameters: dict[str, Any] | None = None
    """Any JSON object, with the details."""
    constraints: list[str] | None = None
    """Conditions that the target should meet."""
    response_profile: Name | None = None
    """The profile in which the sender wants the answer."""


@attrs.define(kw_only=True)
class IntentResponse:
    """The body of `uai.intent.response.v1`, which answers a request."""

    status: Literal["result", "acknowledged", "rejected", "accepted"]
    """What kind of answer it is. `accepted` makes the request a task."""
    request_ref: Name
    """The message id of the request."""
    result: dict[str, Any] | None = None
    """Any JSON object. Only the status `result` may have one."""
    notices: list[str] | None = None
    """Remarks for the requester, such as the reason for a rejection."""


@attrs.define
class Address:
    """Where a party takes packets over one transport binding."""

    binding: Name
    """The name of the binding, such as `http-keyed`."""
    uri: Name
    """Where to send the packets."""


@attrs.define(kw_only=True)
class CapabilityStatement:
    """The body of `uai.capability.statement.v1`, in which a party says what it supports."""

    operations: list[Name]
    """The intents that it carries out."""
    profiles: list[Name]
    """The registered profiles that it understands."""
    endpoints: list[Address] | None = None
    """Where it takes packets. Each names one of `bindings`."""
    security_schemes: list[Name] | None = None
    """The ways to authenticate to it."""
    bindings: list[Name]
    """The registered transport bindings that it speaks."""
    channels: list[Name]
    """The registered trust channels that it accepts."""
    levels: list[Name] | None = None
    """The registered levels of conformance that it claims."""


@attrs.define
class SubError:
    """One cause of a `Problem`."""

    code: Name
    """A word for the cause, such as the code of an `Issue`."""
    detail: str
    """What is wrong, for a person to read."""
    path: str | None = None
    """The JSONPath of the field at fault."""


@attrs.define(kw_only=True)
class Problem:
    """The body of `uai.error.v1`, which reports a failure in the manner of RFC 9457."""

    status: Annotated[int, Meta(ge=400, le=599)]
    """The HTTP status that the registry has for `code`."""
    code: Name
    """One of the registry's error codes."""
    detail: str
    """What went wrong this time, for a person to read."""
    errors: list[SubError] | None = None
    """The separate causes."""
    type: Name | None = None
    """A URI that identifies this kind of problem."""
    title: str | None = None
    """A short summary of this kind of problem."""
    instance: Name | None = None
    """A URI that identifies this occurrence of it."""


@attrs.define
class Artifact:
    """A reference to something outside the packet. Nothing here fetches it."""

    ref: Name
    """Its name or URI."""
    digest: Name | None = None
    """The digest of its content, as `digest` writes one."""


@attrs.define(kw_only=True)
class Summary:
    """The totals of a `ConformanceResult`."""

    errors: Count
    """The number of issues that are errors."""
    warnings: Count
    """The number of issues that are warnings."""
    unchecked: Count
    """The number of claims that were not checked."""


@attrs.define(kw_only=True)
class ConformanceResult:
    """The body of `uai.conformance.result.v1`, which says what a validator found."""

    status: Literal["pass", "fail"]
    """`fail` if any issue is an error, and otherwise `pass`."""
    level: Name | None = None
    """The highest registered level whose checks all passed."""
    checked_at: Name | None = None
    """The RFC 3339 time against which expiry was checked."""
    artifacts: list[Artifact]
    """What was checked."""
    passed: list[Name]
    """The names of the checks that found no error."""
    issues: list[Issue]
    """The errors and warnings."""
    unchecked: list[Unchecked]
    """The claims that were neither confirmed nor refuted."""
    summary: Summary
    """The totals, which must agree with the lists."""


@attrs.define(kw_only=True)
class TaskStatus:
    """The body of `uai.task.status.v1`, which reports on the task in `delivery.task_ref`."""

    state: TaskState
    """The task's state. `completed`, `failed` and `cancelled` end the exchange."""
    progress: Annotated[int, Meta(ge=0, le=100)] | None = None
    """A percentage, which is 0 for a queued task and 100 for a completed one."""
    result_refs: list[Artifact] | None = None
    """What the task has produced."""
    notes: list[str] | None = None
    """Remarks for the requester."""
    blocking_reasons: list[str] | None = None
    """Why the task is blocked. A blocked task needs them, and no other may have them."""


def parse_time(text: str) -> float:
    """Return the seconds since 1970 for `text`, a time in the format of RFC 3339.

    Raises:
        ValueError: It is not such a time, or names no zone.
    """
    try:
        if _rfc3339(text):
            return datetime.fromisoformat(text.upper()).timestamp()
    except ValueError:
        pass
    raise ValueError("expected a time with a zone, such as 2026-04-22T16:00:00Z")


def format_time(seconds: float) -> str:
    """Return `seconds` since 1970 as an RFC 3339 time in UTC, with milliseconds if it has any."""
    moment = _EPOCH + timedelta(seconds=seconds)
    return moment.isoformat(timespec="milliseconds")[:-6].removesuffix(".000") + "Z"
