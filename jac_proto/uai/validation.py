"""The validator: runs every check that it can, and says which it could not."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import attrs
import msgspec

from jac_proto.errors import LocalProtocolError
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.uai import rules, syntax
from jac_proto.uai.envelope import Packet
from jac_proto.uai.forms import LANE_REFUSALS, Source, from_document, to_document
from jac_proto.uai.integrity import integrity_issues
from jac_proto.uai.issues import InvalidPacket, Issue, Unchecked, capped
from jac_proto.uai.profiles import Artifact, ConformanceResult, Summary
from jac_proto.uai.registry import DEFAULT_REGISTRY, Registry
from jac_proto.uai.signing import Key, signature_issues
from jac_proto.uai.times import format_time

# After one of these, the list of schema issues does not tell which fields are sound.
_INCOMPLETE = ("limit_exceeded", "too_many_issues")


@attrs.define
class Report:
    """What `validate` found."""

    issues: list[Issue] = attrs.Factory(list)
    unchecked: list[Unchecked] = attrs.Factory(list)
    passed: list[str] = attrs.Factory(list)
    """The checks that ran and found no error."""
    level: str | None = None
    """The highest level in the registry whose checks all passed."""
    packet: Packet[Any] | None = None
    """The packet, if it fits the schema. It may still be invalid."""
    checked_at: float | None = None

    @property
    def errors(self) -> list[Issue]:
        """The issues that make the packet invalid."""
        return [issue for issue in self.issues if issue.severity == "error"]

    @property
    def valid(self) -> bool:
        """Whether there is no error. Warnings and unchecked claims do not count."""
        return not self.errors

    def __bool__(self) -> bool:
        return self.valid  # Else `if validate(...)` would let everything through.

    def as_result(self, *artifacts: Artifact) -> ConformanceResult:
        """This report as the body of a packet. `artifacts` say what was checked."""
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
    """Check a packet in any form. Nothing in the packet makes this raise, or fetch anything.

    `now` is seconds since 1970, or None to leave expiry unchecked. With a `key`, the packet is
    valid only if `signature` is that key's.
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

    # Generators, so each runs only if the fields that it reads are sound.
    checks: list[tuple[str, set[str], Iterable[Issue]]] = [
        ("trace", {"conversation"}, rules.trace_issues(document)),
        ("times", {"delivery", "provenance"}, rules.time_issues(document, now)),
        ("trust", {"trust"}, rules.trust_issues(document, registry)),
        ("body", {"profile", "delivery", "body"}, rules.body_issues(document, registry)),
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
        report.unchecked += _claims(report.packet, now, key)
    for level, needed in registry.levels.items():
        if not set(needed) <= set(report.passed):
            break
        report.level = level
    return report


def _read(
    source: Source, registry: Registry, limits: Limits
) -> tuple[dict[str, Any], Packet[Any] | None]:
    """The document as it came, and the packet too if the lane takes it."""
    if type(source) is bytes:
        with contextlib.suppress(*LANE_REFUSALS):
            packet = registry.lane.read(source, limits)
            document: dict[str, Any] = msgspec.json.decode(source)
            if registry is not DEFAULT_REGISTRY:  # A user's float field hides a huge integer.
                syntax.check_values(document["body"], limits.max_json_depth)
            return document, packet
    document = to_document(source, registry=registry, limits=limits)
    if not isinstance(source, bytes | str):
        syntax.dump(document, limits)
    return document, None


def _sound_fields(document: dict[str, Any], issues: list[Issue]) -> set[str]:
    if any(issue.code in _INCOMPLETE for issue in issues):
        return set()
    broken = {issue.path[2:].replace("[", ".").partition(".")[0] for issue in issues}
    return document.keys() - broken


def _claims(packet: Packet[Any], now: float | None, key: Key | None) -> Iterator[Unchecked]:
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
