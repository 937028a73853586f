"""Who may open a WebSocket and what the others are told, whichever server does the upgrade."""

import re
from collections.abc import Collection

from jac_proto.errors import HandshakeError
from jac_proto.http.auth import Authenticate, bearer_key
from jac_proto.http.errors import error_body
from jac_proto.http.exchange import Headers

_ORIGIN = re.compile(r"\A[A-Za-z]+://[^/]*")
_TYPES = {401: "authentication_error", 500: "server_error"}
_HEADERS = {
    401: [(b"www-authenticate", b"Bearer")],
    405: [(b"allow", b"GET")],
    426: [
        (b"upgrade", b"websocket"),
        (b"connection", b"Upgrade"),
        (b"sec-websocket-version", b"13"),
    ],
}


def identify(authenticate: Authenticate, headers: Headers) -> str:
    """The user whose key is in `headers`. Raises HandshakeError."""
    try:
        user = authenticate(bearer_key(headers))
    except Exception as error:
        raise HandshakeError("the server could not check the API key", 500) from error
    if user is None:
        raise HandshakeError("the API key is missing or wrong", 401)
    return user


def path_of(target: str) -> str:
    """The path in a request's target, which may be a whole URL."""
    return _ORIGIN.sub("", target.partition("?")[0])


def check_path(path: str, wanted: str) -> None:
    """Raises HandshakeError unless `path` is `wanted`, under any prefix."""
    if not path.endswith(wanted):
        raise HandshakeError(f"nothing is here; the WebSocket is at {wanted}", 404)


def check_subprotocol(offered: Collection[str], wanted: str | None) -> None:
    """Raises HandshakeError unless the client has offered `wanted`."""
    if wanted and wanted not in offered:
        raise HandshakeError(f"the subprotocol {wanted} is required", 400)


def refusal(error: HandshakeError) -> tuple[int, Headers, bytes]:
    """The status, headers and JSON body that report `error`."""
    status = error.status or 400
    body = error_body(
        str(error),
        type=_TYPES.get(status, "invalid_request_error"),
        code="invalid_api_key" if status == 401 else None,
    )
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    return status, headers + _HEADERS.get(status, []), body
