"""The validator, which runs every check that it can on a packet and says which it could not.

The syntax and the schema are checked first. Each later check names the top-level fields that it
reads, and runs only if those fit the schema. So it can trust their types, and one broken field does
not hide the faults in the others. The invariant is that no packet makes `validate` raise.
"""

import contextlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import attrs
import msgspec

from jac_proto._support.request_ids import split_traceparent
from jac_proto.errors import LocalProtocolError
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.uai import envelope as profiles
from jac_proto.uai import syntax
from jac_proto.uai.envelope import (
    Artifact,
    ConformanceResult,
    Packet,
    Summary,
    format_time,
    parse_time,
)
from jac_proto.uai.forms import LANE_REFUSALS, Source, from_document, to_document
from jac_proto.uai.issues import InvalidPacket, Issue, Unchecked, capped, quote
from jac_proto.uai.registry import DEFAULT_REGISTRY, Registry
from jac_proto.uai.signing import Key, integrity_issues, signature_issues

_Document = dict[str, Any]

# After one of these, the list of schema issues does not tell which fields are sound.
_INCOMPLETE = ("limit_exceeded", "too_many_issues")

_absolute_uri = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:[^\s\x00-\x1f\x7f]+").fullmatch


@attrs.define
class Report:
    """What `validate` has found. It is true if the packet is valid."""

    issues: list[Issue] = attrs.Factory(list)
    """The errors and warnings."""
    unchecked: list[Unchecked] = attrs.Factory(list)
    """The claims that nothing here can confirm, and the checks that a broken field prevented."""
    passed: list[str] = attrs.Factory(list)
    """The names of the checks that ran and found no error."""
    level: str | None = None
    """The highest level in the registry whose checks all passed, or None.

    By default it is `well-formed` if the syntax and the schema pass, `sealed` if all checks but the
    signature do, and `signed` if a signature does too.
    """
    packet: Packet[Any] | None = None
    """The packet, if it fits the schema, even when it is invalid."""
    checked_at: float | None = None
    """The time against which expiry was checked, or None if it was not."""

    @property
    def errors(self) -> list[Issue]:
        """The issues that make the packet invalid."""
        return [issue for issue in self.issues if issue.severity == "error"]

    @property
    def valid(self) -> bool:
        """True if there is no error. Warnings and unchecked claims do not count."""
        return not self.errors

    def __bool__(self) -> bool:
        return self.valid  # Without this, `if validate(...)` would let every packet through.

    def as_result(self, *artifacts: Artifact) -> ConformanceResult:
        """Return this report as the body of a packet. `artifacts` say what was checked."""
        errors = len(self.errors)
        return ConformanceResult(
            status="fail" if errors else "pass",
            level=self.level,
            checked_at=None if self.checked_at is None else format_time(self.checked_at),
            artifacts=list(artifacts),
            passed=self.passed,
            issues=self.issues,
            unchecked=self.unchecked,
            summary=Summary(
                errors=errors, warnings=len(self.issues) - errors, unchecked=len(self.unchecked)
            ),
        )


def validate(
    source: Source,
    now: float | None,
    *,
    key: Key | None = None,
    signature: str | None = None,
    registry: Registry = DEFAULT_REGISTRY,
    limits: Limits = DEFAULT_LIMITS,
) -> Report:
    """Check a packet. Nothing in the packet makes this raise, or fetch anything.

    Args:
        source: The bytes or text of any form, a decoded JSON value, or a `Packet`.
        now: The seconds since 1970, or None to check an archived packet without its expiry.
        key: The sender's public key. With one, the packet is valid only if it is signed.
        signature: The packet's detached signature.
        registry: The profiles and other names to know.
        limits: The limits on the packet's size and depth.

    Raises:
        LocalProtocolError: There is a `signature` but no `key`.
    """
    if signature is not None and key is None:
        raise LocalProtocolError("a signature can only be checked with a key")
    report = Report(checked_at=now)
    try:
        document, report.packet = _read(source, registry, limits)
    except InvalidPacket as error:
        report.issues = error.issues
        report.unchecked.append(Unchecked("$", "the packet could not be read"))
        return report
    report.passed.append("syntax")
    try:
        report.packet = report.packet or from_document(document, registry, limits)
        report.passed.append("schema")
    except InvalidPacket as error:
        report.issues = error.issues
    sound = _sound_fields(document, report.issues)

    # The checks are generators, so that one runs only if the fields that it reads fit the schema.
    checks: list[tuple[str, set[str], Iterable[Issue]]] = [
        ("trace", {"conversation"}, _trace_issues(document)),
        ("times", {"delivery", "provenance"}, _time_issues(document, now)),
        ("trust", {"trust"}, _trust_issues(document, registry)),
        ("body", {"profile", "delivery", "body"}, _body_issues(document, registry)),
        ("integrity", {"integrity"}, integrity_issues(document)),
    ]
    if key is not None:
        checks.append(("signature", {"integrity"}, signature_issues(document, signature, key)))
    for name, needs, found in checks:
        if broken := needs - sound:
            reason = f"the {name} check needs this field to fit the schema"
            report.unchecked.append(Unchecked(f"$.{min(broken)}", reason))
            continue
        issues = capped(found)
        report.issues += issues
        if all(issue.severity != "error" for issue in issues):
            report.passed.append(name)
    if report.packet:
        report.unchecked += _unchecked_claims(report.packet, now, key)
    for level, needed in registry.levels.items():
        if not set(needed) <= set(report.passed):
            break
        report.level = level
    return report


def _read(
    source: Source, registry: Registry, limits: Limits
) -> tuple[dict[str, Any], Packet[Any] | None]:
    """Return the document as it came, and the packet too if the fast path could read it."""
    if type(source) is bytes:
        with contextlib.suppress(*LANE_REFUSALS):
            packet = registry.lane.read(source, limits)
            document: dict[str, Any] = msgspec.json.decode(source)
            # A float field of a user's profile accepts an integer that is too large.
            if registry is not DEFAULT_REGISTRY:
                syntax.check_values(document["body"], limits.max_json_depth)
            return document, packet
    document = to_document(source, registry=registry, limits=limits)
    if not isinstance(source, bytes | str):
        syntax.dump(document, limits)
    return document, None


def _sound_fields(document: dict[str, Any], issues: list[Issue]) -> set[str]:
    """Return the names of the top-level fields in which the schema check found no issue."""
    if any(issue.code in _INCOMPLETE for issue in issues):
        return set()
    broken = {issue.path[2:].replace("[", ".").partition(".")[0] for issue in issues}
    return document.keys() - broken


def _unchecked_claims(
    packet: Packet[Any], now: float | None, key: Key | None
) -> Iterator[Unchecked]:
    """Yield the claims of a packet that cannot be confirmed from the packet alone."""
    trust = packet.trust
    if now is None and packet.delivery.expires_at:
        yield Unchecked("$.delivery.expires_at", "no time was given")
    if key is None:
        yield Unchecked("$.source", "anyone can seal a packet; only a key shows who sent it")
    if key is None or trust.channel != "signed-envelope":
        yield Unchecked("$.trust.channel", "a packet cannot show how it travelled")
    if trust.principal:
        yield Unchecked("$.trust.principal", "identities are not resolved")
    if trust.credential_ref:
        yield Unchecked("$.trust.credential_ref", "references are never fetched")
    if trust.signature_ref and key is None:
        yield Unchecked("$.trust.signature_ref", "no key and signature were given")
    if trust.replay_window_id:
        yield Unchecked("$.trust.replay_window_id", "one packet cannot show a replay")
    for name in "artifacts", "result_refs":
        if getattr(packet.body, name, None):
            yield Unchecked(f"$.body.{name}", "references are never fetched")


def _trace_issues(document: _Document) -> Iterator[Issue]:
    """Check that `conversation.traceparent` follows W3C Trace Context."""
    text = document["conversation"].get("traceparent")
    if text is not None and not split_traceparent(text):
        message = "expected 00-TRACE-PARENT-FLAGS: 32, 16 and 2 lower-case hex digits, no id zero"
        yield Issue("$.conversation.traceparent", "bad_traceparent", message)


def _time_issues(document: _Document, now: float | None) -> Iterator[Issue]:
    """Check that the times are well-formed, in order, and on either side of `now`."""
    times = {}
    for part, name in ("provenance", "issued_at"), ("delivery", "expires_at"):
        if name in document[part]:
            try:
                times[name] = parse_time(document[part][name])
            except ValueError as error:
                yield Issue(f"$.{part}.{name}", "bad_time", str(error))
    issued, expires = times.get("issued_at"), times.get("expires_at")
    if issued is not None and expires is not None and expires <= issued:
        yield Issue("$.delivery.expires_at", "bad_time", "it is not after provenance.issued_at")
    elif now is not None and expires is not None and now >= expires:
        message = f"it expired at {document['delivery']['expires_at']}"
        yield Issue("$.delivery.expires_at", "expired", f"{message}; it is {format_time(now)}")
    if now is not None and issued is not None and issued > now:
        message = f"this is later than {format_time(now)}"
        yield Issue("$.provenance.issued_at", "issued_in_future", message, "warning")


def _trust_issues(document: _Document, registry: Registry) -> Iterator[Issue]:
    """Check that the channel is registered and has the references that it needs."""
    trust = document["trust"]
    channel = trust["channel"]
    yield from _unregistered(channel, registry.channels, "$.trust.channel", "unknown_channel")
    for name in registry.channels.get(channel, ()):
        if name not in trust:
            yield Issue(f"$.trust.{name}", "missing_trust_ref", f"the channel {channel} needs it")
    for name in "credential_ref", "signature_ref":
        if name in trust and not _absolute_uri(trust[name]):
            yield Issue(f"$.trust.{name}", "bad_trust_ref", "expected an absolute URI")


def _body_issues(document: _Document, registry: Registry) -> Iterator[Issue]:
    """Check the rules of the packet's own profile."""
    body = registry.profiles[document["profile"]]
    for cls, rule in _BODY_RULES.items():
        if issubclass(body, cls):
            yield from rule(document, registry)


def _request_issues(document: _Document, registry: Registry) -> Iterator[Issue]:
    # This is only a warning, since the receiver may know a profile that we do not.
    for name in "requested_profile", "response_profile":
        profile = document["body"].get(name)
        if profile is not None and profile not in registry.profiles:
            message = f"{quote(profile)} is not registered here"
            yield Issue(f"$.body.{name}", "unknown_profile", message, "warning")


def _response_issues(document: _Document, registry: Registry) -> Iterator[Issue]:
    body = document["body"]
    if body["status"] == "accepted":
        yield from _task_ref_issues(document, "an acceptance")
    if "result" in body and body["status"] != "result":
        yield Issue("$.body.result", "bad_response", f"the status {body['status']} has no result")


def _task_ref_issues(document: _Document, what: str) -> Iterator[Issue]:
    if "task_ref" not in document["delivery"]:
        yield Issue("$.delivery.task_ref", "missing_task_ref", f"{what} must name its task")


def _task_status_issues(document: _Document, registry: Registry) -> Iterator[Issue]:
    body = document["body"]
    yield from _task_ref_issues(document, "a task status")
    expected = {"queued": 0, "completed": 100}.get(body["state"])
    if expected is not None and body.get("progress", expected) != expected:
        yield Issue("$.body.progress", "bad_progress", f"a {body['state']} task is at {expected}")
    if (body["state"] == "blocked") != bool(body.get("blocking_reasons")):
        message = "a blocked task, and no other, has blocking reasons"
        yield Issue("$.body.blocking_reasons", "bad_progress", message)


def _problem_issues(document: _Document, registry: Registry) -> Iterator[Issue]:
    code = document["body"]["code"]
    yield from _unregistered(code, registry.error_codes, "$.body.code", "unknown_error_code")
    if code in registry.error_codes and document["body"]["status"] != registry.error_codes[code]:
        message = f"the code {code} goes with {registry.error_codes[code]}"
        yield Issue("$.body.status", "wrong_error_status", message)


def _conformance_issues(document: _Document, registry: Registry) -> Iterator[Issue]:
    body = document["body"]
    errors = sum(issue["severity"] == "error" for issue in body["issues"])
    warnings = len(body["issues"]) - errors
    totals = {"errors": errors, "warnings": warnings, "unchecked": len(body["unchecked"])}
    for name, total in totals.items():
        if body["summary"][name] != total:
            yield Issue(f"$.body.summary.{name}", "bad_summary", f"the body lists {total}")
    if (body["status"] == "fail") != bool(errors):
        yield Issue("$.body.status", "bad_summary", "a result fails if and only if it has errors")
    if "level" in body:
        yield from _unregistered(body["level"], registry.levels, "$.body.level", "unknown_level")
    if "checked_at" in body:
        try:
            parse_time(body["checked_at"])
        except ValueError as error:
            yield Issue("$.body.checked_at", "bad_time", str(error))


def _capability_issues(document: _Document, registry: Registry) -> Iterator[Issue]:
    body = document["body"]
    for name in "operations", "profiles", "bindings", "channels":
        if not body[name]:
            yield Issue(f"$.body.{name}", "bad_capability", "name at least one")
    registered: dict[str, Collection[str]] = {
        "profiles": registry.profiles,
        "bindings": registry.bindings,
        "channels": registry.channels,
        "levels": registry.levels,
    }
    for name, known in registered.items():
        for index, word in enumerate(body.get(name, ())):
            yield from _unregistered(word, known, f"$.body.{name}[{index}]", "bad_capability")
    bindings = set(body["bindings"])
    for index, endpoint in enumerate(body.get("endpoints", ())):
        if endpoint["binding"] not in bindings:
            path = f"$.body.endpoints[{index}].binding"
            yield Issue(path, "bad_capability", "it is not among this statement's bindings")


def _unregistered(word: str, known: Collection[str], path: str, code: str) -> Iterator[Issue]:
    if word not in known:
        yield Issue(path, code, f"{quote(word)} is not one of {', '.join(known)}")


_BODY_RULES: Mapping[type, Callable[[_Document, Registry], Iterator[Issue]]] = {
    profiles.IntentRequest: _request_issues,
    profiles.IntentResponse: _response_issues,
    profiles.TaskStatus: _task_status_issues,
    profiles.Problem: _problem_issues,
    profiles.ConformanceResult: _conformance_issues,
    profiles.CapabilityStatement: _capability_issues,
}
