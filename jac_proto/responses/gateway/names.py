"""Tool names as the strictest servers want them."""

import hashlib
import re

from jac_proto.jsontext import utf8

_USUAL = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_UNUSUAL = re.compile(r"[^a-zA-Z0-9_-]+")


def upstream_name(name: str) -> str:
    """`name` if any server takes it. Otherwise one that is the same in every request."""
    if _USUAL.fullmatch(name):
        return name
    readable = _UNUSUAL.sub("_", name).strip("_")[:50] or "tool"
    return f"{readable}_{hashlib.sha256(utf8(name)).hexdigest()[:12]}"
