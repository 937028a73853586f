"""Decides which requests are served: by their key, their origin and their user's budget.

Our own HTTP server, an ASGI server and a bare WebSocket all use these rules, so a client gets the
same refusal from each. The key is judged before the path, so a stranger cannot learn which paths
exist. Only the health check and a browser's preflight need no key.

A verdict is whatever the user's key function returned or raised. Only a name that is not empty
admits a request, so a faulty function refuses everyone.
"""

from __future__ import annotations

import enum
import inspect
import os
import re
from collections.abc import Awaitable, Callable, Collection, Iterable
from functools import partial
from typing import Generic

import attrs

from jac_proto._support.access import AccessRecord, OnRecord
from jac_proto._support.budget import Budget, Hold, OverBudget
from jac_proto._support.request_ids import REQUEST_ID, valid_request_id
from jac_proto._transport.http.cors import Origins, is_preflight
from jac_proto._transport.http.credentials import Authenticate, bearer_key
from jac_proto._transport.http.exchange import Answer, Exchange, Headers, Work
from jac_proto._transport.http.heads import header_values
from jac_proto.errors import HandshakeError, LimitExceeded
from jac_proto.limits import KIB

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
# An open connection counts for this much of its user's budget, which covers its small buffers.
_CONNECTION_SIZE = 20 * KIB


class Gate(Generic[Work]):
    """Passes admitted requests to `routes`, and records every refusal.

    `routes` is given the method, the path, the query, the user, the headers and the time. A request
    takes two steps, so that the caller can await a key lookup in between. The first is `check`, and
    the second is `open` or `upgrade`.
    """

    def __init__(
        self,
        authenticate: Authenticate,
        routes: Callable[[str, str, str, str, Headers, float], Exchange[Work]],
        budget: Budget,
        origins: str | Iterable[str] = (),
        on_record: OnRecord | None = None,
        random: Callable[[int], bytes] = os.urandom,
    ) -> None:
        self._random = random
        self._authenticate = authenticate
        self._routes = routes
        self._budget = budget
        self._origins = Origins(origins)
        self._on_record = on_record

    def check(self, method: str, target: str, headers: Headers) -> object:
        """Return the key function's verdict on a request, or a stand-in if it needs no key."""
        if is_preflight(method, headers):
            return _NoKey.PREFLIGHT
        # Only the end of the path counts, so any prefix or mount point works.
        if path_of(target).rstrip("/").rpartition("/")[2] == "health":
            return _NoKey.HEALTH
        return verdict_on(self._authenticate, presented_key(headers))

    def open(
        self, method: str, target: str, headers: Headers, verdict: object, now: float
    ) -> tuple[Exchange[Work], AuthenticatedClient | None]:
        """Return the exchange that answers a request, and its client if it showed a valid key."""
        client, user = None, ""
        if verdict is _NoKey.PREFLIGHT:
            exchange: Exchange[Work] = Exchange(now)
            exchange.answer = self._origins.preflight(headers, now)
        else:
            try:
                if verdict is not _NoKey.HEALTH:
                    user = user_of(verdict)
                    client = self._admit(user, headers)
                path, query = path_of(target), target.partition("?")[2]
                exchange = self._routes(method, path, query, user, headers, now)
            except HandshakeError as error:
                exchange = Exchange(now)
                exchange.answer = refusal(error, now)
        exchange.answer.cors = self._origins.headers_for(headers)
        self.label(exchange.answer, user or None, headers)
        return exchange, client

    def upgrade(self, headers: Headers, verdict: object) -> AuthenticatedClient | Answer:
        """Return the client that asks for a WebSocket, or the answer that refuses it."""
        user = None
        try:
            user = user_of(None if isinstance(verdict, _NoKey) else verdict)
            self._origins.check_upgrade(headers)
            return self._admit(user, headers)
        except HandshakeError as error:
            return self.refuse(user, error, headers)

    def refuse(self, user: str | None, error: HandshakeError, headers: Headers = ()) -> Answer:
        """Record a refusal, and return the answer that reports `error`."""
        self.label(answer := refusal(error), user, headers)
        return answer

    def label(self, answer: Answer, user: str | None, headers: Headers) -> None:
        """Give `answer` its request id, and have it recorded if it is or becomes a refusal."""
        given = valid_request_id(header_text(headers, REQUEST_ID))
        answer.request_id = given or f"req_{self._random(16).hex()}"
        answer.watch(partial(self.refused, user, request_id=answer.request_id))

    def refused(self, user: str | None, code: str, request_id: str | None = None) -> None:
        """Record a refusal."""
        if self._on_record:
            self._on_record(AccessRecord("refusal", user, code, request_id=request_id))

    def _admit(self, user: str, headers: Headers) -> AuthenticatedClient:
        try:
            return AuthenticatedClient(user, presented_key(headers), self._budget, self._on_record)
        except OverBudget as error:
            raise HandshakeError(str(error), 503) from error


class AuthenticatedClient:
    """A connection that has shown a valid key. It counts in its user's budget until `leave`."""

    __slots__ = ("_on_record", "_reservation", "key", "user")

    def __init__(
        self, user: str, key: str | None, budget: Budget, on_record: OnRecord | None
    ) -> None:
        self._on_record = on_record
        self.user = user
        self.key = key
        self._reservation = Hold(budget, user)
        self._reservation.resize(_CONNECTION_SIZE)

    def unsent(self, size: int) -> bool:
        """Reserve memory for `size` bytes that the transport holds and the peer has yet to read.

        Returns False if there is no room. Close the connection then, since a peer that does not
        read cannot be sent an error.
        """
        try:
            if self._reservation.size:
                self._reservation.resize(_CONNECTION_SIZE + size, overdraft=True)
        except OverBudget as error:
            if self._on_record:
                self._on_record(AccessRecord("refusal", self.user, error.limit))
            return False
        return True

    def leave(self) -> None:
        """Release the connection's memory, because it has closed."""
        self._reservation.release()


@attrs.frozen
class KeyLookup:
    """The verdict of an async key function, whose `result` a binding will await.

    An awaitable that is not wrapped in this refuses the key, because nothing would await it.
    """

    result: Awaitable[object]
    key: str | None = attrs.field(repr=False)


def presented_key(headers: Headers) -> str | None:
    """Return the key in Authorization, or else in the subprotocol `bearer.<key>`.

    A request that shows two keys counts as showing none.
    """
    if values := [value for name, value in headers if name.lower() == b"authorization"]:
        return bearer_key(values)
    offered = header_values(headers, b"sec-websocket-protocol")
    keys = [name.removeprefix(_BEARER) for name in offered if name.startswith(_BEARER)]
    return keys[0].decode("latin-1") if len(keys) == 1 and keys[0] else None


def header_text(headers: Headers, name: str) -> str:
    """Return the value of the header called `name`. Those of a repeated header are joined."""
    wanted = name.encode()
    return b",".join([value for each, value in headers if each == wanted]).decode("latin-1")


def headers_for_model(headers: Headers) -> dict[str, str]:
    """Return a request's headers, without its credentials and those that only frame or route it."""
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
    """Return what `authenticate` returns for `key`, or the exception that it raises."""
    try:
        return authenticate(key)
    except Exception as error:
        return error


def key_fault(verdict: object) -> Exception | None:
    """Return the error to log if `verdict` shows that the key function is faulty."""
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
    """Return the user whom `verdict` names. Raises HandshakeError for any other verdict."""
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
    """Return `ours` if the client offered it. Otherwise raise HandshakeError, unless `optional`."""
    if ours in offered:
        return ours
    if ours and not optional:
        raise HandshakeError(f"the subprotocol {ours} is required", 400)
    return None


def refusal(error: HandshakeError, now: float = 0.0) -> Answer:
    """Return the whole HTTP answer that reports `error`."""
    status, cause = error.status or 400, error.__cause__
    code = cause.limit if isinstance(cause, LimitExceeded) else _CODES.get(status, "bad_upgrade")
    answer = Answer(now)
    answer.error(status, str(error), code, headers=_HEADERS.get(status, ()))
    return answer


class _NoKey(enum.Enum):
    """The verdicts of `Gate.check` on the requests that need no key."""

    PREFLIGHT = enum.auto()
    HEALTH = enum.auto()
