import json

import pytest

from jac_proto import uai
from tests.uai.support import ABSENT, ALPHA, BETA, NOW, SAMPLES, TEXT, changed, found, resealed

TRACE, PARENT = "4" * 32, "7" * 16

# A sample, the field to change, its new value, and the one issue that must follow at that field.
RULES = [
    ("request", "conversation.traceparent", "trace-1", "bad_traceparent"),
    ("request", "conversation.traceparent", f"00-{'0' * 32}-{PARENT}-01", "bad_traceparent"),
    ("request", "conversation.traceparent", f"00-{TRACE}-{'0' * 16}-01", "bad_traceparent"),
    ("request", "conversation.traceparent", f"00-{'A' * 32}-{PARENT}-01", "bad_traceparent"),
    ("request", "conversation.traceparent", f"ff-{TRACE}-{PARENT}-01", "bad_traceparent"),
    ("request", "conversation.traceparent", f"00-{TRACE}-{PARENT}-01-x", "bad_traceparent"),
    ("request", "delivery.expires_at", "2027-01-15T09:00:00", "bad_time"),
    ("request", "delivery.expires_at", "2027-02-30T09:00:00Z", "bad_time"),
    ("request", "delivery.expires_at", "2020-01-01T00:00:00Z", "bad_time"),
    ("request", "delivery.expires_at", "2027-01-15T16:00:01+08:00", "expired"),
    ("request", "provenance.issued_at", "yesterday", "bad_time"),
    ("request", "trust.channel", "carrier-pigeon", "unknown_channel"),
    ("request", "trust.credential_ref", ABSENT, "missing_trust_ref"),
    ("request", "trust.credential_ref", "my credential", "bad_trust_ref"),
    ("request", "trust.signature_ref", "a.jws", "bad_trust_ref"),
    ("response", "delivery.task_ref", ABSENT, "missing_task_ref"),
    ("response", "body.result", {}, "bad_response"),
    ("status", "delivery.task_ref", ABSENT, "missing_task_ref"),
    ("status", "body.blocking_reasons", ["no photo"], "bad_progress"),
    ("error", "body.code", "oops", "unknown_error_code"),
    ("error", "body.status", 404, "wrong_error_status"),
    ("conformance", "body.summary.errors", 0, "bad_summary"),
    ("conformance", "body.summary.warnings", 1, "bad_summary"),
    ("conformance", "body.summary.unchecked", 0, "bad_summary"),
    ("conformance", "body.status", "pass", "bad_summary"),
    ("conformance", "body.level", "platinum", "unknown_level"),
    ("conformance", "body.checked_at", "noon", "bad_time"),
    ("capability", "body.operations", [], "bad_capability"),
]
SCHEMA = [
    ("request", "uai_version", "2.0", "bad_value"),
    ("request", "profile", "uai.poem.v1", "unknown_profile"),
    ("request", "profile", "intent.request", "unsupported_alias"),
    ("request", "profile", 7, "bad_value"),
    ("request", "message_id", ABSENT, "missing_field"),
    ("request", "message_id", "", "bad_value"),
    ("request", "source", "alpha", "bad_value"),
    ("request", "source.nickname", "al", "unknown_field"),
    ("request", "target.uri", None, "bad_value"),
    ("request", "conversation.sequence", True, "bad_value"),
    ("request", "conversation.sequence", -1, "bad_value"),
    ("request", "delivery.expiresAt", "2030-01-01T00:00:00Z", "unsupported_alias"),
    ("request", "provenance.confidence", 1.5, "bad_value"),
    ("request", "extensions", {}, "bad_value"),
    ("status", "body.progress", 101, "bad_value"),
    ("status", "body.state", "paused", "bad_value"),
    ("capability", "body.endpoints", "here", "bad_value"),
]
INTEGRITY = [
    ("integrity.algorithm", "md5", "unsupported_integrity"),
    ("integrity.version", 1, "unsupported_integrity"),
    ("integrity.canonicalization", "none", "unsupported_integrity"),
    ("integrity.checksum", "0" * 64, "bad_checksum"),
    ("integrity.checksum", "sha256:" + "0" * 64, "checksum_mismatch"),
]


def with_checksum(document):
    """Sealed even if it breaks the schema, so that the checksum does not fail too."""
    del document["integrity"]["checksum"]
    document["integrity"]["checksum"] = uai.digest(uai.canonical_json(document))
    return json.dumps(document).encode()


@pytest.mark.parametrize("name", SAMPLES)
def test_each_sample_is_valid_at_the_sealed_level(name):
    report = uai.validate(SAMPLES[name], NOW)
    assert (bool(report), report.issues, report.level) == (True, [], "sealed")


@pytest.mark.parametrize(("name", "field", "value", "code"), RULES + SCHEMA)
def test_each_check_has_a_packet_that_fails_it_alone(name, field, value, code):
    data = with_checksum(changed(SAMPLES[name], {field: value}))
    assert found(data, NOW + 1) == [(f"$.{field}", code)]
    assert not uai.validate(data, NOW + 1)


@pytest.mark.parametrize(("field", "value", "code"), INTEGRITY)
def test_each_integrity_check_fails_alone(field, value, code):
    assert found(changed(TEXT, {field: value})) == [(f"$.{field}", code)]


@pytest.mark.parametrize(
    ("name", "change", "path", "code"),
    [
        ("status", {"body.state": "completed"}, "progress", "bad_progress"),
        ("status", {"body.state": "queued"}, "progress", "bad_progress"),
        ("status", {"body.state": "blocked"}, "blocking_reasons", "bad_progress"),
        ("status", {"body.notes": ["a", 1]}, "notes[1]", "bad_value"),
        ("status", {"body.result_refs": [{}]}, "result_refs[0].ref", "missing_field"),
        ("capability", {"body.profiles": ["uai.poem.v1"]}, "profiles[0]", "bad_capability"),
        ("capability", {"body.levels": ["platinum"]}, "levels[0]", "bad_capability"),
        ("capability", {"body.bindings": ["http-cbor"]}, "endpoints[0].binding", "bad_capability"),
    ],
)
def test_an_issue_points_into_the_body(name, change, path, code):
    assert found(with_checksum(changed(SAMPLES[name], change))) == [(f"$.body.{path}", code)]


@pytest.mark.parametrize(
    ("at", "value", "path", "code"),
    [
        (slice(12, None), ["more"], "$", "keyless_overflow"),
        (4, ["service", "beta", None, None], "$.target", "keyless_overflow"),
        (4, {"type": "service", "id": "beta"}, "$.target", "keyless_shape"),
        (1, "uai.poem.v1", "$.profile", "unknown_profile"),
    ],
)
def test_each_keyless_check_fails_alone(at, value, path, code):
    values = json.loads(uai.encode(TEXT, "keyless"))
    values[at] = value
    assert found(json.dumps(values)) == [(path, code)]


def test_a_later_traceparent_version_may_have_more_parts():
    assert found(resealed(TEXT, {"conversation.traceparent": f"01-{TRACE}-{PARENT}-01-x"})) == []


def test_every_issue_is_reported_and_a_broken_field_leaves_its_checks_unchecked():
    change = {"trust": 1, "conversation.traceparent": "x", "message_id": ABSENT, "messageId": "m"}
    report = uai.validate(changed(TEXT, change), NOW + 999)
    assert [issue.code for issue in report.issues] == [
        "bad_value",
        "unsupported_alias",
        "bad_traceparent",
        "expired",
        "checksum_mismatch",
    ]
    assert [claim.path for claim in report.unchecked] == ["$.trust"]
    assert (report.passed, report.level, report.packet) == (["syntax", "body"], None, None)


def test_no_check_runs_on_fields_that_a_cut_list_of_issues_cannot_vouch_for():
    document = {f"x{number}": 1 for number in range(2000)} | changed(TEXT, {"trust": 1})
    assert uai.validate(document, NOW).passed == ["syntax"]


def test_warnings_leave_a_packet_valid():
    report = uai.validate(resealed(TEXT, {"body.response_profile": "acme.poem.v1"}), NOW - 1)
    assert [issue.code for issue in report.issues] == ["issued_in_future", "unknown_profile"]
    assert report.valid


def test_references_in_a_body_are_unchecked():
    done = BETA.status(SAMPLES["response"], "completed", NOW, result_refs=[uai.Artifact("urn:a")])
    assert uai.validate(done, NOW).unchecked[-1].path == "$.body.result_refs"


@pytest.mark.parametrize(("source", "status"), [(TEXT, "pass"), (b"{}", "fail"), (b"?", "fail")])
@pytest.mark.parametrize("now", [NOW, None])
def test_a_report_becomes_a_valid_conformance_result(source, status, now):
    report = uai.validate(source, now)
    artifact = uai.Artifact("packet.json", uai.digest(source))
    evidence = uai.encode(BETA.packet(ALPHA.party, report.as_result(artifact), NOW))
    assert found(evidence) == []
    body = uai.parse(evidence).body
    assert (body.status, body.issues, body.artifacts) == (status, report.issues, [artifact])


@pytest.mark.parametrize(
    ("seconds", "text"), [(0, "1970-01-01T00:00:00Z"), (NOW + 0.25, "2027-01-15T08:00:00.250Z")]
)
def test_times_are_rfc_3339(seconds, text):
    assert (uai.format_time(seconds), uai.parse_time(text.lower())) == (text, seconds)
