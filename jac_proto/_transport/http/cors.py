"""Decides which web pages may use a server.

For HTTP, the browser enforces the answer that CORS gives (see the Fetch standard). For a WebSocket
it enforces nothing, so the server has to check the page's origin itself.
"""

import re
from collections.abc import Iterable

from jac_proto._transport.http.exchange import Answer, Headers
from jac_proto.errors import HandshakeError, LocalProtocolError

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:.]+\])(:[0-9]+)?|\*")
_DEFAULT_PORT = re.compile(r"(http://.*):80|(https://.*):443")
_NOT_LISTED = "pages of this origin may not use the server; list it in origins= or --origin"


class Origins:
    """The origins, such as `https://app.example`, whose pages may call. `*` is every origin."""

    def __init__(self, origins: str | Iterable[str] = ()) -> None:
        self._listed = set(map(_normal, [origins] if isinstance(origins, str) else origins))

    def headers_for(self, request: Headers) -> Headers:
        """Return the headers that let a listed page read any answer to `request`."""
        if not self._listed:
            return ()
        origin = dict(request).get(b"origin")
        if origin is None or not self._lists(origin):
            return [(b"vary", b"Origin")]
        return [
            (b"vary", b"Origin"),
            (b"access-control-allow-origin", origin),
            (b"access-control-expose-headers", b"Retry-After, X-Should-Retry, X-Request-Id"),
        ]

    def preflight(self, request: Headers, now: float) -> Answer:
        """Answer a browser that asks whether a page may call. Such a request carries no key."""
        fields, answer = dict(request), Answer(now)
        if self._lists(fields[b"origin"]):
            # Any header is allowed. Client libraries add their own, and only the key grants access.
            wanted = fields.get(b"access-control-request-headers", b"Authorization")
            allowed = [
                (b"access-control-allow-methods", b"GET, POST, DELETE"),
                (b"access-control-allow-headers", wanted),
                (b"access-control-max-age", b"600"),
            ]
            answer.json(200, b"{}", headers=allowed)
        else:
            answer.error(403, _NOT_LISTED, "origin_not_allowed")
        return answer

    def check_upgrade(self, request: Headers) -> None:
        """Raise HandshakeError if an upgrade comes from a page of an origin that is not allowed."""
        fields = dict(request)
        origin = fields.get(b"origin")
        # Some libraries send an Origin too. A request with Authorization is not from a page,
        # because a page cannot set a WebSocket's headers.
        if origin is None or b"authorization" in fields or self._lists(origin):
            return
        if origin.partition(b"://")[2] != fields.get(b"host"):
            raise HandshakeError(_NOT_LISTED, 403)

    def _lists(self, origin: bytes) -> bool:
        return origin in self._listed or b"*" in self._listed


def is_preflight(method: str, request: Headers) -> bool:
    """Whether this is a CORS preflight, in which a browser asks before it makes a call."""
    return method == "OPTIONS" and {b"origin", b"access-control-request-method"} <= {*dict(request)}


def _normal(origin: str) -> bytes:
    """Return `origin` as a browser would send it. Raises LocalProtocolError if it is malformed."""
    text = str(origin).lower().removesuffix("/")
    if not _ORIGIN.fullmatch(text):
        raise LocalProtocolError(
            f"{origin!r} is not an origin: give a scheme, an ASCII host and any port,"
            " as in https://app.example or http://localhost:5173"
        )
    found = _DEFAULT_PORT.fullmatch(text)
    return (found[1] or found[2] if found else text).encode()
