"""The headers that a client's user supplies. Any of them may be a credential.

Bearer keys: sending one safely, and checking one in constant time.
"""

import hashlib
import hmac
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from jac_proto._transport.http.url import Url
from jac_proto.errors import LocalProtocolError

Authenticate = Callable[[str | None], str | None]
"""From a request's bearer key, or None if it has none, to the user's name. All else refuses."""

_KEY = re.compile(r"[!-~]+")
_KEY_RULE = "must be printable ASCII, with no space or line end"


def bearer_headers(
    url: Url, api_key: str | None, allow_cleartext: bool = False
) -> list[tuple[bytes, bytes]]:
    """The headers that carry `api_key` to `url`; none if there is no key."""
    if not api_key:
        return []
    if not _KEY.fullmatch(api_key):
        raise LocalProtocolError(f"the API key {_KEY_RULE}")
    check_private(url, "the API key", allow_cleartext)
    return [(b"Authorization", b"Bearer " + api_key.encode())]


def check_private(url: Url, what: str, allow_cleartext: bool) -> None:
    """Raise LocalProtocolError if others could read `what` on its way to `url`."""
    if not (url.secure or url.is_loopback or allow_cleartext):
        raise LocalProtocolError(
            f"{what} would go to {url.origin} unencrypted; use {url.scheme}s://,"
            " or pass --allow-cleartext (allow_cleartext=True)"
        )


def bearer_key(values: Sequence[bytes]) -> str | None:
    """The key in the values of a request's Authorization headers. Two count as none."""
    words = values[0].split() if len(values) == 1 else []
    if len(words) == 2 and words[0].lower() == b"bearer":
        return words[1].decode("latin-1")
    return None


class Keys:
    """An `Authenticate` over a fixed mapping from each user to that user's key, or keys."""

    def __init__(self, keys: Mapping[str, str | Iterable[str]]) -> None:
        # Digests have one length, so a comparison does not show a key's.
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
        """The user whose key this is."""
        offered = _digest(key or "")
        found = [user for known, user in self._users.items() if hmac.compare_digest(known, offered)]
        return found[0] if found else None


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode("utf-8", "surrogatepass")).digest()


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
