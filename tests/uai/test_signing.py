import base64
import importlib.util
import json

import pytest
import rfc8785
from jwcrypto import jwk, jws

from jac_proto import uai
from jac_proto.errors import LocalProtocolError
from tests.uai.support import NOW, TEXT, changed, found, resealed

PAYLOAD = rfc8785.dumps(json.loads(TEXT))
P256 = jwk.JWK.generate(kty="EC", crv="P-256")
RSA = jwk.JWK.generate(kty="RSA", size=2048)
KEYS = {
    "ES256": P256,
    "ES384": jwk.JWK.generate(kty="EC", crv="P-384"),
    "Ed25519": jwk.JWK.generate(kty="OKP", crv="Ed25519"),
    "PS256": RSA,
    "RS256": RSA,
}
PRIVATE, PUBLIC = uai.Key(P256.export_private()), uai.Key(P256.export_public())
REFUSED = [("$", "bad_signature")]

pytestmark = pytest.mark.filterwarnings("error")


def b64(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def their_signature(key, algorithm, payload=PAYLOAD, detached=True, **header):
    token = jws.JWS(payload)
    token.add_signature(key, protected={"alg": algorithm, **header})
    if detached:
        token.detach_payload()
    return token.serialize(compact=True)


@pytest.mark.parametrize("algorithm", uai.ALGORITHMS)
def test_jwcrypto_verifies_our_signatures_and_we_verify_its(algorithm):
    theirs = KEYS[algorithm]
    ours = uai.Key(theirs.export_private(as_dict=True) | {"alg": algorithm, "kid": "k1"})
    token = jws.JWS()
    token.deserialize(uai.sign(TEXT, ours))
    token.verify(jwk.JWK(**ours.public_jwk()), detached_payload=PAYLOAD)
    assert token.jose_header == {"alg": algorithm, "kid": "k1"}
    assert "d" not in ours.public_jwk()
    signature = their_signature(theirs, algorithm, note="ignored")
    assert found(TEXT, key=uai.Key(theirs.export_public()), signature=signature) == []


@pytest.mark.parametrize("form", uai.FORMS)
def test_one_signature_holds_for_every_form(form):
    signature = uai.sign(TEXT, PRIVATE)
    report = uai.validate(uai.encode(TEXT, form), NOW, key=PUBLIC, signature=signature)
    assert (report.issues, report.level) == ([], "signed")
    assert "$.source" not in [claim.path for claim in report.unchecked]


def test_a_signature_confirms_the_signed_envelope_channel_and_no_other():
    trust = {"channel": "signed-envelope", "principal": "alpha", "signature_ref": "urn:jws:1"}
    for packet, unchecked in (resealed(TEXT, {"trust": trust}), False), (TEXT, True):
        report = uai.validate(packet, NOW, key=PUBLIC, signature=uai.sign(packet, PRIVATE))
        assert ("$.trust.channel" in [claim.path for claim in report.unchecked]) == unchecked


def test_a_wrong_key_is_refused():
    other = uai.Key(jwk.JWK.generate(kty="EC", crv="P-256").export_public())
    assert found(TEXT, key=other, signature=uai.sign(TEXT, PRIVATE)) == REFUSED


def test_a_packet_that_was_changed_and_sealed_again_is_refused():
    forged = resealed(TEXT, {"body.intent": "delete"})
    assert found(forged, key=PUBLIC, signature=uai.sign(TEXT, PRIVATE)) == REFUSED


@pytest.mark.parametrize(
    "signature",
    [
        b64(b'{"alg":"none"}') + "..",
        their_signature(jwk.JWK(kty="oct", k=b64(P256.export_to_pem())), "HS256"),
        their_signature(RSA, "RS256", jwk=RSA.export_public(as_dict=True)),
        their_signature(P256, "ES256", b"other content", detached=False),
        b64(b'{"alg":"ES256","crit":["x"],"x":1}') + "..AAAA",
        b64(b'["alg"]') + "..AAAA",
        b64(b"[" * 300) + "..AAAA",
        "化石..石",
        "",
    ],
    ids=["none", "hmac", "own key", "attached", "crit", "array", "deep", "text", "empty"],
)
def test_a_signature_cannot_choose_its_own_algorithm_key_or_payload(signature):
    assert found(TEXT, key=PUBLIC, signature=signature) == REFUSED


def test_a_key_makes_the_signature_required_and_a_signature_needs_a_key():
    assert found(TEXT, key=PUBLIC) == [("$", "missing_signature")]
    with pytest.raises(LocalProtocolError, match="with a key"):
        uai.validate(TEXT, NOW, signature="a..b")


def test_only_a_sealed_packet_is_signed_and_only_with_a_key_for_signing():
    with pytest.raises(uai.InvalidPacket, match="checksum_mismatch"):
        uai.sign(changed(TEXT, {"body.intent": "delete"}), PRIVATE)
    with pytest.raises(LocalProtocolError, match="private key"):
        uai.sign(TEXT, PUBLIC)
    with pytest.raises(LocalProtocolError, match="may not sign"):
        uai.sign(TEXT, uai.Key(P256.export_private(as_dict=True) | {"use": "enc"}))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("algorithm", ["ES256", "Ed25519", "PS256"])
@pytest.mark.parametrize("kind", ["JWK", "PEM"])
def test_a_key_file_may_have_a_bom_crlf_and_blank_lines(kind, algorithm, encoding):
    key = KEYS[algorithm]
    text = key.export_private() if kind == "JWK" else key.export_to_pem(True, None).decode()
    saved = f"\n{text}\n\n".replace("\n", "\r\n").encode(encoding)
    signature = uai.sign(TEXT, uai.Key(saved))
    assert found(TEXT, key=uai.Key(key.export_to_pem()), signature=signature) == []


@pytest.mark.parametrize(
    ("material", "words"),
    [
        (b"", "neither a JWK nor"),
        (P256.export_private()[:-5], "not JSON at line 1"),
        (P256.export_to_pem(True, b"secret"), "it is encrypted"),
        ({"kty": "oct", "k": "c2VjcmV0"}, "P-256, P-384"),
        (jwk.JWK.generate(kty="OKP", crv="X25519").export_public(), "P-256, P-384"),
        (jwk.JWK.generate(kty="RSA", size=1024).export_public(), "2048 bits"),
        (P256.export_public(as_dict=True) | {"alg": "none"}, "must be ES256"),
    ],
    ids=["empty", "cut", "encrypted", "secret", "not for signing", "short", "alg"],
)
def test_an_unfit_key_is_refused_with_the_reason(material, words):
    with pytest.raises(LocalProtocolError, match=words):
        uai.Key(material)


def test_a_key_does_not_show_itself():
    assert repr(PRIVATE) == "<Key for ES256>"


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(LocalProtocolError, match="signing extra"):
        uai.Key(P256.export_public())
