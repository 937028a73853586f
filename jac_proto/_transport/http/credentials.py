"""API keys and other credentials: sending them safely, and checking a key in constant time.

Any header that a client's user supplies may be a credential. So all of them are treated as the key
is: they travel only over TLS or to loopback, and no error quotes their values.
"""

import hashlib
import hmac
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from jac_proto._support.request_ids import LABELS
from jac_proto._transport.http.url import Url
from jac_proto.errors import LocalProtocolError

Authenticate = Callable[[str | None], str | None]
"""A function from a request's key, or None if it has none, to the name of its user.

Any other result than a name refuses the request.
"""

_KEY = re.compile(r"[!-~]+")
_KEY_RULE = "must be printable ASCII, with no space or line end"
_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")  # RFC 9110 section 5.6.2
_VALUE = re.compile(r"([!-~]+([ \t]+[!-~]+)*)?")
_OURS = re.compile(
    r"host|connection|upgrade|content-length|transfer-encoding|accept-encoding|sec-websocket-.*"
)


class Keys:
    """A fixed set of API keys, to pass wherever a function from a key to its user is wanted.

    Keys are compared in constant time.

    Args:
        keys: Each user's name, mapped to that user's key or keys.

    Raises:
        LocalProtocolError: A name or key is empty, a key is not printable ASCII without spaces, or
            two users have the same key.
    """

    def __init__(self, keys: Mapping[str, str | Iterable[str]]) -> None:
        # All digests have the same length, so comparing them does not reveal a key's length.
        self._users: dict[bytes, str] = {}
        for user, given in keys.items():
            if not (isinstance(user, str) and user):
                raise LocalProtocolError("a user's name must be a str, and cannot be empty")
            several = isinstance(given, Iterable) and not isinstance(given, str)
            for key in given if several else [given]:
                if not (isinstance(key, str) and _KEY.fullmatch(key)):
                    raise LocalProtocolError(f"an API key {_KEY_RULE}, and cannot be empty")
                if self._users.setdefault(_digest(key), user) != user:
                    raise LocalProtocolError("two users have the same API key")

    def __call__(self, key: str | None) -> str | None:
        """Return the user whose key this is, or None if the key is missing or unknown."""
        offered = _digest(key or "")
        found = [user for known, user in self._users.items() if hmac.compare_digest(known, offered)]
        return found[0] if found else None


def user_headers(
    url: Url, api_key: str | None, headers: Mapping[str, str] | None, allow_cleartext: bool
) -> dict[bytes, bytes]:
    """Check a client's key and `headers`, and return them by their names in lower case.

    Of two headers with one name, the later wins. Raises LocalProtocolError if one is malformed, is
    the client's own to set, or would travel to `url` unencrypted.
    """
    if not isinstance(api_key, str | None):
        raise LocalProtocolError(f"an API key must be a str, not {type(api_key).__name__}")
    if not isinstance(headers, Mapping | None):
        raise LocalProtocolError("headers must be a mapping of names to values")
    lines = {name.lower(): value for name, value in bearer_headers(url, api_key, allow_cleartext)}
    for name, value in (headers or {}).items():
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            # The name is not quoted, since it may be a whole header line with its secret.
            raise LocalProtocolError("a header's name must be one word, with no colon")
        if _OURS.fullmatch(name.lower()):
            raise LocalProtocolError(f"the header {name} is the client's own, and cannot be set")
        if not (isinstance(value, str) and _VALUE.fullmatch(value)):
            raise LocalProtocolError(
                f"the header {name} must be a str of printable ASCII, with no space at either end"
            )
        if name.lower() not in LABELS:
            _require_private(url, f"the header {name}", allow_cleartext)
        lines[name.lower().encode()] = value.encode()
    return lines


def bearer_headers(
    url: Url, api_key: str | None, allow_cleartext: bool = False
) -> list[tuple[bytes, bytes]]:
    """Return the headers that carry `api_key` to `url`, or none if there is no key."""
    if not api_key:
        return []
    if not _KEY.fullmatch(api_key):
        raise LocalProtocolError(f"the API key {_KEY_RULE}")
    _require_private(url, "the API key", allow_cleartext)
    return [(b"Authorization", b"Bearer " + api_key.encode())]


def bearer_key(values: Sequence[bytes]) -> str | None:
    """Return the key in a request's Authorization values, or None unless there is exactly one."""
    words = values[0].split() if len(values) == 1 else []
    if len(words) == 2 and words[0].lower() == b"bearer":
        return words[1].decode("latin-1")
    return None


def _require_private(url: Url, what: str, allow_cleartext: bool) -> None:
    """Raise LocalProtocolError if others could read `what` on its way to `url`."""
    if not (url.secure or url.is_loopback or allow_cleartext):
        raise LocalProtocolError(
            f"{what} would go to {url.origin} unencrypted; use {url.scheme}s://,"
            " or pass --allow-cleartext (allow_cleartext=True)"
        )


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode("utf-8", "surrogatepass")).digest()
