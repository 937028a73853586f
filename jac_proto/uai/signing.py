"""Detached JWS (RFC 7515, appendix F) over a sealed packet's canonical JSON.

joserfc is the `signing` extra, so it is imported on first use.

The checksum: SHA-256 of the canonical JSON of the whole packet, less the checksum itself.
"""

import hashlib
import importlib.util
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any, cast

from jac_proto.errors import LocalProtocolError
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.uai.envelope import Packet
from jac_proto.uai.forms import Source, from_document, to_document
from jac_proto.uai.issues import InvalidPacket, Issue
from jac_proto.uai.jsontext import canonical_json
from jac_proto.uai.registry import DEFAULT_REGISTRY, Registry

_METHOD = {"version": 2, "algorithm": "sha256", "canonicalization": "jcs"}
_digits = re.compile("sha256:([0-9a-f]*)").fullmatch


def seal(
    source: Source, *, registry: Registry = DEFAULT_REGISTRY, limits: Limits = DEFAULT_LIMITS
) -> Packet[Any]:
    """A copy with a new `integrity`, which the source need not have. Raises InvalidPacket."""
    document = to_document(source, registry=registry, limits=limits)
    document = {**document, "integrity": {**_METHOD, "checksum": "none"}}
    packet = from_document(document, registry, limits)
    packet.integrity.checksum = checksum(document)
    return packet


def checksum(document: dict[str, Any]) -> str:
    """What `integrity.checksum` should be in this keyed document."""
    method = {key: value for key, value in document["integrity"].items() if key != "checksum"}
    return digest(canonical_json({**document, "integrity": method}))


def digest(data: bytes) -> str:
    """The SHA-256 of `data`, as UAI-1 writes one."""
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def integrity_issues(document: dict[str, Any]) -> Iterator[Issue]:
    """Why the checksum does not vouch for this document."""
    integrity = document["integrity"]
    others = [key for key, value in _METHOD.items() if integrity[key] != value]
    for key in others:
        message = f"only {_METHOD[key]} is supported"
        yield Issue(f"$.integrity.{key}", "unsupported_integrity", message)
    if others:
        return
    path = "$.integrity.checksum"
    found = _digits(integrity["checksum"])
    if not found:
        yield Issue(path, "bad_checksum", "expected sha256: and 64 lower-case hex digits")
    elif len(found[1]) != 64:
        yield Issue(path, "bad_checksum", f"it has {len(found[1])} hex digits; a SHA-256 has 64")
    elif (actual := checksum(document)) != integrity["checksum"]:
        message = f"the packet is not as it was sealed; its content gives {actual}"
        yield Issue(path, "checksum_mismatch", message)


_BY_KEY = {
    "P-256": ("ES256",),
    "P-384": ("ES384",),
    "Ed25519": ("Ed25519",),
    "RSA": ("PS256", "RS256"),
}
ALGORITHMS = tuple(name for names in _BY_KEY.values() for name in names)
"""All that are ever used. The key decides among them, never the signature's header."""

_MIN_RSA_BITS = 2048


class Key:
    """A private or public key, from a JWK (a dict or its JSON) or from unencrypted PEM."""

    def __init__(self, material: bytes | str | dict[str, Any]) -> None:
        require_extra()
        from joserfc import jwk

        try:
            with warnings.catch_warnings(action="ignore"):  # We refuse what it warns of.
                self.jwk: Any = cast(Any, jwk.import_key(_jwk_or_pem(material)))
            kind = self.jwk.key_type if self.jwk.key_type in ("RSA", "oct") else self.jwk["crv"]
        except Exception as error:  # The libraries raise many kinds, and may quote the key.
            cause = "it is encrypted, a key set, or has a missing or damaged part"
            if isinstance(error, json.JSONDecodeError):
                cause = f"it has no BEGIN line, and is not JSON at line {error.lineno}"
            message = f"the key is neither a JWK nor unencrypted PEM: {cause}"
            raise LocalProtocolError(message) from None
        if kind not in _BY_KEY:
            raise LocalProtocolError(f"the key must be a JWK or PEM for {', '.join(_BY_KEY)}")
        if kind == "RSA" and self.jwk.public_key.key_size < _MIN_RSA_BITS:
            raise LocalProtocolError(f"an RSA key must have at least {_MIN_RSA_BITS} bits")
        self.algorithms = [name for name in _BY_KEY[kind] if self.jwk.get("alg") in (name, None)]
        if not self.algorithms:
            raise LocalProtocolError(f"the key's alg must be {' or '.join(_BY_KEY[kind])}")

    def public_jwk(self) -> dict[str, Any]:
        """The half that verifies, to give to others."""
        return dict(self.jwk.as_dict(private=False))

    def __repr__(self) -> str:
        return f"<Key for {self.algorithms[0]}>"


def require_extra() -> None:
    """Raise LocalProtocolError unless joserfc is installed."""
    if importlib.util.find_spec("joserfc") is None:
        raise LocalProtocolError("signatures need the signing extra: pip install joserfc")


def _jwk_or_pem(material: bytes | str | dict[str, Any]) -> Any:
    if isinstance(material, dict):
        return material
    text = (
        material if isinstance(material, str) else material.decode(json.detect_encoding(material))
    )
    return text.strip() if "-----BEGIN" in text else dict(json.loads(text))


def sign(
    source: Source,
    key: Key,
    *,
    registry: Registry = DEFAULT_REGISTRY,
    limits: Limits = DEFAULT_LIMITS,
) -> str:
    """The signature of a sealed packet, as `header..signature`. It holds for every form."""
    from joserfc import errors, jws

    if not key.jwk.is_private:
        raise LocalProtocolError("signing takes a private key, and this is a public one")
    document = to_document(source, registry=registry, limits=limits)
    from_document(document, registry, limits)
    if issues := list(integrity_issues(document)):
        raise InvalidPacket(issues)
    header = {"alg": key.algorithms[0]} | ({"kid": key.jwk.kid} if key.jwk.kid else {})
    try:
        signed = jws.serialize_compact(header, canonical_json(document), key.jwk, key.algorithms)
    except errors.JoseError as error:
        raise LocalProtocolError(f"this key may not sign: {error.error}") from None
    return jws.detach_content(signed)


def signature_issues(document: dict[str, Any], signature: str | None, key: Key) -> Iterator[Issue]:
    """Why `signature` does not show that the holder of `key` signed this document."""
    from joserfc import errors, jws

    if signature is None:
        yield Issue("$", "missing_signature", "a signature is required, and none came")
        return
    # RFC 7515 has a reader ignore header parameters that it does not know, unless critical.
    rules = jws.JWSRegistry(algorithms=key.algorithms, strict_check_header=False)
    parts = signature.strip().split(".")
    reason = "it is not a detached JWS, which reads header..signature"
    try:
        # A JWS that brings a payload would be checked against that, and not against the packet.
        if len(parts) == 3 and not parts[1]:
            payload = canonical_json(document)
            jws.deserialize_compact(".".join(parts), key.jwk, registry=rules, payload=payload)
            return
    except errors.BadSignatureError:
        reason = "it was made with another key, or for other content"
    except errors.UnsupportedAlgorithmError:
        reason = f"its algorithm is not {' or '.join(key.algorithms)}, which this key is for"
    except errors.JoseError as error:
        reason = f"it cannot be checked: {error.error}"
    except (ValueError, TypeError, KeyError, AttributeError):  # A header that is no object.
        pass
    yield Issue("$", "bad_signature", f"the signature is refused: {reason}")
