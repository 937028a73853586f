"""The headers that a client's user supplies. Any of them may be a credential."""

import re
from collections.abc import Mapping

from jac_proto.errors import LocalProtocolError
from jac_proto.http.auth import bearer_headers, check_private
from jac_proto.http.url import Url

_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")  # RFC 9110 section 5.6.2
_VALUE = re.compile(r"([!-~]+([ \t]+[!-~]+)*)?")
_OURS = re.compile(
    r"host|connection|upgrade|content-length|transfer-encoding|accept-encoding|sec-websocket-.*"
)


def user_headers(
    url: Url, api_key: str | None, headers: Mapping[str, str] | None, allow_cleartext: bool
) -> dict[bytes, bytes]:
    """The key and `headers`, checked for `url`, by their names in lower case. Later ones win."""
    if not isinstance(api_key, str | None):
        raise LocalProtocolError(f"an API key must be a str, not {type(api_key).__name__}")
    if not isinstance(headers, Mapping | None):
        raise LocalProtocolError("headers must be a mapping of names to values")
    lines = {name.lower(): value for name, value in bearer_headers(url, api_key, allow_cleartext)}
    for name, value in (headers or {}).items():
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            # It is not quoted, since it may be a whole line with its secret.
            raise LocalProtocolError("a header's name must be one word, with no colon")
        if _OURS.fullmatch(name.lower()):
            raise LocalProtocolError(f"the header {name} is the client's own, and cannot be set")
        if not (isinstance(value, str) and _VALUE.fullmatch(value)):
            raise LocalProtocolError(
                f"the header {name} must be a str of printable ASCII, with no space at either end"
            )
        check_private(url, f"the header {name}", allow_cleartext)
        lines[name.lower().encode()] = value.encode()
    return lines
