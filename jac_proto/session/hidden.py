"""Says where in a trace's records a short secret may be replaced with stars.

A short secret could also be a word of the format, such as `turn`, and a trace in which that was
replaced would not replay. So it is replaced only in texts that a session does not act on.
"""

import re
from typing import Any

from jac_proto.redaction import Redactor
from jac_proto.trace import START

_JSON_KINDS = ("in", "out", "send")
_PROSE_KINDS = ("text", "thinking", "fail", "end", "transport", "closed", "refuse")
_STRING = r'"(?:[^"\\]|\\.)*+"?'  # One that never ends is read once, not from each quote in it.
_FORMAT = "type|version|scope|role|name|mime|token|data|sha256|owner|session_id|id|call_id"
# What a session acts on must stay as it is: those fields, lists of names, and the names of fields.
_VALUES = re.compile(
    rf'"(?:{_FORMAT})"\s*:\s*{_STRING}|"(?:\w+_caps|accepted_tools|remove)"\s*:\s*\[[^\]]*+'
    rf"|{_STRING}\s*:|({_STRING})"
)


def without_short_secrets(redactor: Redactor, kind: str, value: Any) -> Any:
    """Return `value`, the fields of a record of this `kind`, with stars for the short secrets."""
    if isinstance(value, list | tuple):
        return [without_short_secrets(redactor, kind, each) for each in value]
    if isinstance(value, dict) and kind == START and "declare" in value:
        return {**value, "declare": without_short_secrets(redactor, kind, value["declare"])}
    if isinstance(value, bytes):
        return without_short_secrets(redactor, "in", value.decode()).encode()
    if isinstance(value, str) and kind in _JSON_KINDS:
        return _VALUES.sub(lambda it: redactor.star_short_in_json(it[1]) if it[1] else it[0], value)
    if isinstance(value, str) and kind in _PROSE_KINDS:
        return redactor.star_short(value)
    return value
