"""Seals and signs packets, and checks both.

A seal is the SHA-256 of the packet's canonical JSON, with only the checksum left out. Anyone can
make one, so it shows damage and not authorship. A signature is a detached JWS (RFC 7515, appendix
F) over the canonical JSON of the whole sealed packet, so it holds for every form.

Signatures need joserfc, which is in the `signing` extra and so is imported on first use.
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
from jac_proto.uai.registry import DEFAULT_REGISTRY, Registry
from jac_proto.uai.syntax import canonical_json

_METHOD = {"version": 2, "algorithm": "sha256", "canonicalization": "jcs"}
_digits = re.compile("sha256:([0-9a-f]*)").fullmatch

_ALGORITHMS_BY_KEY = {
    "P-256": ("ES256",),
    "P-384": ("ES384",),
    "Ed25519": ("Ed25519",),
    "RSA": ("PS256", "RS256"),
}
ALGORITHMS = tuple(name for names in _ALGORITHMS_BY_KEY.values() for name in names)
"""The JWS algorithms in use. The key decides among them, and never a signature's header."""

_MIN_RSA_BITS = 2048


def seal(
    source: Source, *, registry: Registry = DEFAULT_REGISTRY, limits: Limits = DEFAULT_LIMITS
) -> Packet[Any]:
    """Return a copy of a packet with a new checksum.

    Args:
        source: A `Packet`, the bytes or text of any form, or a decoded JSON value. It need not have
            an `integrity`.
        registry: The profiles to know.
        limits: The limits on the packet's size and depth.

    Raises:
        InvalidPacket: The packet cannot be read, or does not fit its profile.
    """
    document = to_document(source, registry=registry, limits=limits)
    document = {**document, "integrity": {**_METHOD, "checksum": "none"}}
    packet = from_document(document, registry, limits)
    packet.integrity.checksum = _checksum(document)
    return packet


def digest(data: bytes) -> str:
    """Return the SHA-256 of `data` as UAI-1 writes one, which is `sha256:` and 64 hex digits."""
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def integrity_issues(document: dict[str, Any]) -> Iterator[Issue]:
    """Yield the reasons, if any, why the checksum does not match this document."""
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
    elif (actual := _checksum(document)) != integrity["checksum"]:
        message = f"the packet is not as it was sealed; its content gives {actual}"
        yield Issue(path, "checksum_mismatch", message)


class Key:
    """A private key for signing packets, or a public key for checking them.

    It may be for P-256, P-384, Ed25519, or RSA with at least 2048 bits.

    Args:
        material: One JWK, as a dict or as its JSON, or unencrypted PEM.

    Raises:
        LocalProtocolError: The key cannot be read or is of another kind, or the `signing` extra is
            not installed.
    """

    def __init__(self, material: bytes | str | dict[str, Any]) -> None:
        require_extra()
        from joserfc import jwk

        try:
            # joserfc warns of weak keys, which are refused below.
            with warnings.catch_warnings(action="ignore"):
                self.jwk: Any = cast(Any, jwk.import_key(_jwk_or_pem(material)))
            kind = self.jwk.key_type if self.jwk.key_type in ("RSA", "oct") else self.jwk["crv"]
        except Exception as error:  # The libraries raise many kinds, and may quote the key.
            cause = "it is encrypted, a key set, or has a missing or damaged part"
            if isinstance(error, json.JSONDecodeError):
                cause = f"it has no BEGIN line, and is not JSON at line {error.lineno}"
            message = f"the key is neither a JWK nor unencrypted PEM: {cause}"
            raise LocalProtocolError(message) from None
        if kind not in _ALGORITHMS_BY_KEY:
            raise LocalProtocolError(
                f"the key must be a JWK or PEM for {', '.join(_ALGORITHMS_BY_KEY)}"
            )
        if kind == "RSA" and self.jwk.public_key.key_size < _MIN_RSA_BITS:
            raise LocalProtocolError(f"an RSA key must have at least {_MIN_RSA_BITS} bits")
        self.algorithms = [
            name for name in _ALGORITHMS_BY_KEY[kind] if self.jwk.get("alg") in (name, None)
        ]
        """The algorithms that this key accepts. It signs with the first."""
        if not self.algorithms:
            raise LocalProtocolError(
                f"the key's alg must be {' or '.join(_ALGORITHMS_BY_KEY[kind])}"
            )

    def public_jwk(self) -> dict[str, Any]:
        """Return the public half of the key as a JWK, to give to those who check your packets."""
        return dict(self.jwk.as_dict(private=False))

    def __repr__(self) -> str:
        return f"<Key for {self.algorithms[0]}>"


def sign(
    source: Source,
    key: Key,
    *,
    registry: Registry = DEFAULT_REGISTRY,
    limits: Limits = DEFAULT_LIMITS,
) -> str:
    """Return the detached signature of a sealed packet, which holds for every form.

    Args:
        source: A `Packet`, the bytes or text of any form, or a decoded JSON value.
        key: A private key.
        registry: The profiles to know.
        limits: The limits on the packet's size and depth.

    Returns:
        A compact JWS without its payload, which reads `header..signature`.

    Raises:
        InvalidPacket: The packet does not fit its profile, or its checksum does not match.
        LocalProtocolError: The key is public, or may not sign.
    """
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
    """Yield an issue unless `signature` shows that the holder of `key` signed this document."""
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
    # joserfc raises these for a header that is not a JSON object.
    except (ValueError, TypeError, KeyError, AttributeError):
        pass
    yield Issue("$", "bad_signature", f"the signature is refused: {reason}")


def require_extra() -> None:
    """Raise LocalProtocolError unless joserfc is installed."""
    if importlib.util.find_spec("joserfc") is None:
        raise LocalProtocolError("signatures need the signing extra: pip install joserfc")


def _checksum(document: dict[str, Any]) -> str:
    """Return what `integrity.checksum` should be in this keyed document."""
    method = {key: value for key, value in document["integrity"].items() if key != "checksum"}
    return digest(canonical_json({**document, "integrity": method}))


def _jwk_or_pem(material: bytes | str | dict[str, Any]) -> Any:
    if isinstance(material, dict):
        return material
    text = (
        material if isinstance(material, str) else material.decode(json.detect_encoding(material))
    )
    return text.strip() if "-----BEGIN" in text else dict(json.loads(text))
