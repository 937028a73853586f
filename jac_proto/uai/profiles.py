"""The bodies of the six profiles. Only `IntentRequest` has published key names."""

from typing import Annotated, Any, Literal, TypeAlias

import attrs
from msgspec import Meta

from jac_proto.uai.envelope import Count, Name
from jac_proto.uai.issues import Issue, Unchecked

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
