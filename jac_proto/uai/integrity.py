"""The checksum: SHA-256 of the canonical JSON of the whole packet, less the checksum itself."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.uai.canonical import canonical_json
from jac_proto.uai.envelope import Packet
from jac_proto.uai.forms import Source, from_document, to_document
from jac_proto.uai.issues import Issue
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
