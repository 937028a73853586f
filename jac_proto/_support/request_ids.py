"""The ids by which one request can be followed: its request id, and W3C's `traceparent`.

Over HTTP each is a header. A WebSocket has headers only once, so there they travel in each message.
Neither is a secret. A value that is not well formed is ignored, so no other text of a client can
reach a header or a log by this way.
"""

import re
from typing import NamedTuple

REQUEST_ID, TRACEPARENT = "x-request-id", "traceparent"
LABELS = {
    REQUEST_ID: "ws_request_header_x_request_id",
    TRACEPARENT: "ws_request_header_traceparent",
}
"""The key in `client_metadata` under which each header travels in the Responses API's WebSocket
mode. Codex sends `traceparent` in this way."""

_is_request_id = re.compile(r"[A-Za-z0-9._-]{1,64}").fullmatch
_traceparent = re.compile(
    "(?!ff)([0-9a-f]{2})-(?!0{32})([0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-([0-9a-f]{2})(-.*)?"
).fullmatch


class RequestIds(NamedTuple):
    """The ids of a request that a server has taken."""

    request_id: str | None
    traceparent: str | None


def valid_request_id(value: object) -> str | None:
    """Return `value` if it can be a request id, and otherwise None."""
    return value if isinstance(value, str) and _is_request_id(value) else None


def valid_traceparent(value: object) -> str | None:
    """Return the parts of a `traceparent` that version 00 has, or None if it is not valid."""
    return f"00{value[2:55]}" if isinstance(value, str) and split_traceparent(value) else None


def split_traceparent(text: str) -> tuple[str, str] | None:
    """Return the trace id and flags of a `traceparent`, or None if it is not valid."""
    found = _traceparent(text)
    # Only a version after 00 may have more parts after the flags.
    return (found[2], found[3]) if found and not (found[1] == "00" and found[4]) else None
