"""Who is let in and what the others are told, whichever server reads the request."""

import inspect
import re
from collections.abc import Collection

from jac_proto.errors import HandshakeError, LimitExceeded
from jac_proto.http.auth import Authenticate, bearer_key
from jac_proto.http.exchange import Answer, Headers
from jac_proto.http.opening import header_values

_ORIGIN = re.compile(r"\A[A-Za-z]+://[^/]*")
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
    return _ORIGIN.sub("", target.partition("?")[0])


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
