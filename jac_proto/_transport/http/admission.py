"""What every request passes before it is served: its key, its origin and its user's budget.

Which web pages may use a server: CORS as the Fetch standard has it, and WebSocket origins.

Who is let in and what the others are told, whichever server reads the request.
"""

import inspect
import re
from collections.abc import Awaitable, Callable, Collection, Iterable
from functools import partial
from typing import Generic

import attrs

from jac_proto._support.access import AccessRecord, OnRecord
from jac_proto._support.budget import Budget, Hold, OverBudget
from jac_proto._transport.http.credentials import Authenticate, bearer_key
from jac_proto._transport.http.exchange import Answer, Exchange, Headers, Work
from jac_proto._transport.http.handshake import header_values
from jac_proto.errors import HandshakeError, LimitExceeded, LocalProtocolError
from jac_proto.limits import KIB

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:.]+\])(:[0-9]+)?|\*")
_DEFAULT_PORT = re.compile(r"(http://.*):80|(https://.*):443")
_NOT_LISTED = "pages of this origin may not use the server; list it in origins= or --origin"


class Origins:
    """The origins, such as `https://app.example`, whose pages may call. `*` is every origin."""

    def __init__(self, origins: str | Iterable[str] = ()) -> None:
        self._listed = set(map(_normal, [origins] if isinstance(origins, str) else origins))

    def headers_for(self, request: Headers) -> Headers:
        """What every answer to `request` carries, so that a listed page can read it."""
        if not self._listed:
            return ()
        origin = dict(request).get(b"origin")
        if origin is None or not self._lists(origin):
            return [(b"vary", b"Origin")]
        return [
            (b"vary", b"Origin"),
            (b"access-control-allow-origin", origin),
            (b"access-control-expose-headers", b"Retry-After, X-Should-Retry"),
        ]

    def preflight(self, request: Headers, now: float) -> Answer:
        """The answer to a browser that asks whether a page may call. It comes with no key."""
        fields, answer = dict(request), Answer(now)
        if self._lists(fields[b"origin"]):
            # Client libraries add headers of their own, and only the key grants anything.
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
        """Raises HandshakeError for another origin's page. Browsers leave that to the server."""
        fields = dict(request)
        origin = fields.get(b"origin")
        # Some libraries send an Origin too, but no page can give a WebSocket a header.
        if origin is None or b"authorization" in fields or self._lists(origin):
            return
        if origin.partition(b"://")[2] != fields.get(b"host"):
            raise HandshakeError(_NOT_LISTED, 403)

    def _lists(self, origin: bytes) -> bool:
        return origin in self._listed or b"*" in self._listed


def is_preflight(method: str, request: Headers) -> bool:
    """Whether this is a browser's question before a call, rather than the call."""
    return method == "OPTIONS" and {b"origin", b"access-control-request-method"} <= {*dict(request)}


def _normal(origin: str) -> bytes:
    """`origin` as a browser would send it."""
    text = str(origin).lower().removesuffix("/")
    if not _ORIGIN.fullmatch(text):
        raise LocalProtocolError(
            f"{origin!r} is not an origin: give a scheme, an ASCII host and any port,"
            " as in https://app.example or http://localhost:5173"
        )
    found = _DEFAULT_PORT.fullmatch(text)
    return (found[1] or found[2] if found else text).encode()


_SCHEME_AND_HOST = re.compile(r"\A[A-Za-z]+://[^/]*")
_BEARER = b"bearer."
_is_for_the_server = re.compile(
    rb"(proxy-)?(authorization|connection)|cookie|host|upgrade|keep-alive|expect|te|trailer"
    rb"|transfer-encoding|accept(-encoding)?|content-.*|sec-websocket-.*|.*[^!-~].*"
).fullmatch
_is_text = re.compile(rb"[!-~]([ -~]*[!-~])?").fullmatch
_CODES = {
    401: "invalid_api_key",
    403: "origin_not_allowed",
    404: "not_found",
    500: "key_check_failed",
}
_HEADERS = {
    401: [(b"www-authenticate", b"Bearer")],
    405: [(b"allow", b"GET")],
    426: [
        (b"upgrade", b"websocket"),
        (b"connection", b"Upgrade"),
        (b"sec-websocket-version", b"13"),
    ],
}
_HOW = (
    "it must return the user's name, or None to refuse, as in"
    ' `lambda key: "ann" if key == secret else None`'
)


def presented_key(headers: Headers) -> str | None:
    """The key in Authorization, or else in the subprotocol `bearer.<key>`. Two count as none."""
    if values := [value for name, value in headers if name.lower() == b"authorization"]:
        return bearer_key(values)
    offered = header_values(headers, b"sec-websocket-protocol")
    keys = [name.removeprefix(_BEARER) for name in offered if name.startswith(_BEARER)]
    return keys[0].decode("latin-1") if len(keys) == 1 and keys[0] else None


def headers_for_model(headers: Headers) -> dict[str, str]:
    """A request's headers, without its credentials and those that only frame or route it."""
    shown: dict[str, str] = {}
    api_key = presented_key(headers)
    for name, value in headers:
        if not _is_for_the_server(name) and _is_text(value):
            key, text = name.decode(), value.decode()
            if api_key in text.split():  # Some clients repeat the key in a header of their own.
                continue
            shown[key] = f"{shown[key]}, {text}" if key in shown else text
    return shown


def verdict_on(authenticate: Authenticate, key: str | None) -> object:
    """What `authenticate` returns for `key`, or the exception that it raises."""
    try:
        return authenticate(key)
    except Exception as error:
        return error


def key_fault(verdict: object) -> Exception | None:
    """What is wrong with a key function that gave `verdict`, for the operator to read."""
    if verdict is None or isinstance(verdict, str):
        return None
    if isinstance(verdict, Exception):
        return verdict
    if inspect.isawaitable(verdict):
        if inspect.iscoroutine(verdict):
            verdict.close()
        return TypeError(f"the key function's result cannot be awaited here; {_HOW}")
    return TypeError(f"the key function returned a {type(verdict).__name__}; {_HOW}")


def user_of(verdict: object) -> str:
    """The user whom a key function has named. For anything else it raises HandshakeError."""
    if isinstance(verdict, str) and verdict:
        return verdict
    if isinstance(verdict, LimitExceeded):
        raise HandshakeError(f"the server could not check the API key: {verdict}", 503) from verdict
    if isinstance(verdict, Exception):
        raise HandshakeError("the server could not check the API key", 500) from verdict
    message = "the API key is missing or wrong; send it as Authorization: Bearer KEY"
    raise HandshakeError(message, 401) from key_fault(verdict)


def path_of(target: str) -> str:
    """The path in a request's target, which may be a whole URL."""
    return _SCHEME_AND_HOST.sub("", target.partition("?")[0])


def check_path(path: str, wanted: str) -> None:
    """Raises HandshakeError unless `path` is `wanted`, under any prefix."""
    if not path.endswith(wanted):
        raise HandshakeError(f"nothing is here; the WebSocket is at {wanted}", 404)


def choose_subprotocol(
    offered: Collection[str], ours: str | None, optional: bool = False
) -> str | None:
    """`ours` if the client has offered it. Otherwise HandshakeError, unless it is `optional`."""
    if ours in offered:
        return ours
    if ours and not optional:
        raise HandshakeError(f"the subprotocol {ours} is required", 400)
    return None


def refusal(error: HandshakeError) -> Answer:
    """The whole answer that reports `error`."""
    status, cause = error.status or 400, error.__cause__
    code = cause.limit if isinstance(cause, LimitExceeded) else _CODES.get(status, "bad_upgrade")
    answer = Answer(0.0)
    answer.error(status, str(error), code, headers=_HEADERS.get(status, ()))
    return answer


_CONNECTION_SIZE = 20 * KIB  # What an open connection counts for, its small buffers included.


@attrs.frozen
class KeyLookup:
    """The verdict of a binding that will await `result`. Any other awaitable refuses the key."""

    result: Awaitable[object]
    key: str | None = attrs.field(repr=False)


class AuthenticatedClient:
    """A connection that has shown a valid key, and its part of that user's budget."""

    __slots__ = ("_hold", "_on_record", "key", "user")

    def __init__(
        self, user: str, key: str | None, budget: Budget, on_record: OnRecord | None
    ) -> None:
        self._on_record = on_record
        self.user = user
        self.key = key
        self._hold = Hold(budget, user)
        self._hold.resize(_CONNECTION_SIZE)

    def unsent(self, size: int) -> bool:
        """The transport holds `size` bytes that the peer has yet to read.

        False if there is no room for them. Close the connection then, since it cannot be told.
        """
        try:
            if self._hold.size:
                self._hold.resize(_CONNECTION_SIZE + size, overdraft=True)
        except OverBudget as error:
            if self._on_record:
                self._on_record(AccessRecord("refusal", self.user, error.limit))
            return False
        return True

    def leave(self) -> None:
        """The connection has closed."""
        self._hold.release()


class Gate(Generic[Work]):
    """Lets requests through to `routes`, and records every refusal.

    `routes` is given the method, the path, the query, the user, the headers and the time. A
    request takes two steps, so that a key can be looked up in between: `check`, and then
    `open` or `upgrade`.
    """

    def __init__(
        self,
        authenticate: Authenticate,
        routes: Callable[[str, str, str, str, Headers, float], Exchange[Work]],
        budget: Budget,
        origins: str | Iterable[str] = (),
        on_record: OnRecord | None = None,
    ) -> None:
        self._authenticate = authenticate
        self._routes = routes
        self._budget = budget
        self._origins = Origins(origins)
        self._on_record = on_record

    def check(self, method: str, target: str, headers: Headers) -> object:
        """The key function's verdict on a request. It is not asked where no key is needed."""
        if _is_health(target) or is_preflight(method, headers):
            return None
        return verdict_on(self._authenticate, presented_key(headers))

    def open(
        self, method: str, target: str, headers: Headers, verdict: object, now: float
    ) -> tuple[Exchange[Work], AuthenticatedClient | None]:
        """The exchange that answers a request, and who asked if that took a key."""
        exchange: Exchange[Work] = Exchange(now)
        guest, user = None, ""
        try:
            if is_preflight(method, headers):
                exchange.answer = self._origins.preflight(headers, now)
            else:
                if not _is_health(target):
                    user = user_of(verdict)
                    guest = self._admit(user, headers)
                path, query = path_of(target), target.partition("?")[2]
                exchange = self._routes(method, path, query, user, headers, now)
        except HandshakeError as error:
            exchange.answer = refusal(error)
            exchange.answer.written_at = now
        exchange.answer.cors = self._origins.headers_for(headers)
        exchange.answer.watch(partial(self.refused, user or None))
        return exchange, guest

    def upgrade(self, headers: Headers, verdict: object) -> AuthenticatedClient | Answer:
        """Who asks for a WebSocket, or the answer that refuses it."""
        user = None
        try:
            user = user_of(verdict)
            self._origins.check_upgrade(headers)
            return self._admit(user, headers)
        except HandshakeError as error:
            return self.refuse(user, error)

    def refuse(self, user: str | None, error: HandshakeError) -> Answer:
        """The answer that reports `error`, which is recorded."""
        answer = refusal(error)
        answer.watch(partial(self.refused, user))
        return answer

    def refused(self, user: str | None, code: str) -> None:
        """Record a refusal."""
        if self._on_record:
            self._on_record(AccessRecord("refusal", user, code))

    def _admit(self, user: str, headers: Headers) -> AuthenticatedClient:
        try:
            return AuthenticatedClient(user, presented_key(headers), self._budget, self._on_record)
        except OverBudget as error:
            raise HandshakeError(str(error), 503) from error


def _is_health(target: str) -> bool:
    # Only the end of the path counts, so any prefix or mount point works.
    return path_of(target).rstrip("/").rpartition("/")[2] == "health"
