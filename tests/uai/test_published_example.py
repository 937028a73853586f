import hashlib
import json

import jsonschema
import pytest
import rfc8785

from jac_proto import uai
from tests.uai.support import found

ISSUED = uai.parse_time("2026-04-22T16:00:00Z")
EXPIRES = uai.parse_time("2026-04-22T16:05:00Z")


@pytest.fixture
def example(shared_data):
    return (shared_data / "uai-1-example.json").read_bytes()


def test_it_parses_and_fits_the_exported_schema(example):
    packet = uai.parse(example)
    assert (packet.source.id, packet.body.intent) == ("agent.alpha", "resolve-profile")
    jsonschema.validate(json.loads(example), uai.DEFAULT_REGISTRY.json_schema(packet.profile))


@pytest.mark.parametrize("form", uai.FORMS)
def test_it_survives_every_form_with_its_key_order(example, form):
    back = uai.encode(uai.encode(example, form), "minified")
    assert back == json.dumps(json.loads(example), separators=(",", ":")).encode()


def test_its_checksum_alone_fails_with_the_reason(example):
    [issue] = uai.validate(example, ISSUED).issues
    assert issue == uai.Issue(
        "$.integrity.checksum", "bad_checksum", "it has 40 hex digits; a SHA-256 has 64"
    )


def test_once_sealed_it_is_valid_until_it_expires(example):
    sealed = uai.encode(uai.seal(example))
    assert found(sealed, EXPIRES - 1) == []
    assert found(sealed, EXPIRES) == [("$.delivery.expires_at", "expired")]


def test_the_checksum_covers_the_packet_less_the_checksum(example):
    document = json.loads(example)
    del document["integrity"]["checksum"]
    expected = hashlib.sha256(rfc8785.dumps(document)).hexdigest()
    assert uai.seal(example).integrity.checksum == f"sha256:{expected}"


def test_its_trust_claims_are_reported_as_unchecked(example):
    assert [claim.path for claim in uai.validate(example, None).unchecked] == [
        "$.delivery.expires_at",
        "$.source",
        "$.trust.channel",
        "$.trust.principal",
        "$.trust.credential_ref",
        "$.trust.signature_ref",
        "$.trust.replay_window_id",
    ]
