"""The server's side of the upgrade (RFC 6455, section 4.2)."""

import re
from http import HTTPStatus

import h11
from wsproto.utilities import generate_accept_token

from jac_proto.errors import HandshakeError, LimitExceeded
from jac_proto.http.admission import check_path, check_subprotocol, identify, path_of, refusal
from jac_proto.http.auth import Authenticate
from jac_proto.http.opening import (
    Opening,
    has_token,
    has_valid_host,
    header_lines,
    header_values,
    oversize_status,
)
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.websocket.connection import WebSocket

_NONCE = re.compile(rb"[A-Za-z0-9+/]{22}==")  # 16 bytes in base64
_TOKEN_CHAR = rb"[\w!#$%&'*+.^`|~-]"
_TOKEN = _TOKEN_CHAR + b"+"
_PARAMETER = rb'\s*;\s*%b(\s*=\s*(%b|"(\\?%b)+"))?' % (_TOKEN, _TOKEN, _TOKEN_CHAR)
# The form of each item in these lists (RFC 6455, section 4.3).
_OFFERS = {
    "Sec-WebSocket-Protocol": re.compile(_TOKEN),
    "Sec-WebSocket-Extensions": re.compile(b"%b(%b)*" % (_TOKEN, _PARAMETER)),
}


class ServerWebSocket(WebSocket):
    """A WebSocket for a client that `authenticate` accepts, at any path that ends with `path`."""

    def __init__(
        self,
        now: float,
        *,
        path: str | None,
        subprotocol: str | None,
        authenticate: Authenticate,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        super().__init__(now, limits, None)
        self.user = ""
        """Who connected, once `opened`."""
        self._path = path or ""
        self._subprotocol = subprotocol
        self._authenticate = authenticate
        self._opening = Opening(h11.SERVER, limits)

    def _read_upgrade(self, data: bytes | memoryview) -> bytes | None:
        request = None
        try:
            request = next(self._opening.read(data), None)
            if isinstance(request, h11.Request):
                user = identify(self._authenticate, request.headers)
                self._check(request)
                return self._accept(request, user)
        except h11.RemoteProtocolError:
            self._refuse(HandshakeError("the request is not valid HTTP", 400))
        except LimitExceeded as error:
            status = oversize_status(self._opening.rest(), self._limits)
            self._refuse(HandshakeError(str(error), status))
        except HandshakeError as error:
            self._refuse(error, with_body=getattr(request, "method", None) != b"HEAD")
        return None

    def _check(self, request: h11.Request) -> None:
        headers = request.headers
        if not has_valid_host(request):
            raise HandshakeError("the Host header is missing or malformed", 400)
        check_path(path_of(request.target.decode()), self._path)
        if request.method != b"GET":
            raise HandshakeError("a WebSocket upgrade must be a GET request", 405)
        if not (
            request.http_version >= b"1.1"
            and has_token(headers, b"upgrade", b"websocket")
            and has_token(headers, b"connection", b"upgrade")
            and header_lines(headers, b"sec-websocket-version") == [b"13"]
        ):
            raise HandshakeError("this path needs an HTTP/1.1 upgrade to WebSocket version 13", 426)
        if not _NONCE.fullmatch(_nonce(request)):
            raise HandshakeError("Sec-WebSocket-Key must be 16 bytes in base64", 400)
        if header_values(headers, b"transfer-encoding") or any(
            length.strip(b"0") for length in header_values(headers, b"content-length")
        ):
            raise HandshakeError("a WebSocket upgrade cannot have a body", 400)
        for header, form in _OFFERS.items():
            key = header.lower().encode()
            items = header_values(headers, key)
            if header_lines(headers, key) and not (items and all(map(form.fullmatch, items))):
                raise HandshakeError(f"the {header} header is malformed", 400)
        offered = header_values(headers, b"sec-websocket-protocol")
        check_subprotocol([name.decode("latin-1") for name in offered], self._subprotocol)

    def _accept(self, request: h11.Request, user: str) -> bytes:
        headers = [
            (b"Upgrade", b"websocket"),
            (b"Connection", b"Upgrade"),
            (b"Sec-WebSocket-Accept", generate_accept_token(_nonce(request))),
        ]
        if self._subprotocol:
            headers.append((b"Sec-WebSocket-Protocol", self._subprotocol.encode()))
        self._writer.urgent += self._opening.http.send(
            h11.InformationalResponse(
                status_code=101, headers=headers, reason="Switching Protocols"
            )
        )
        self.user = user
        rest = self._opening.rest()
        del self._opening  # An idle connection should be small.
        return rest

    def _refuse(self, error: HandshakeError, with_body: bool = True) -> None:
        status, headers, body = refusal(error)
        headers = [*headers, (b"connection", b"close")]
        response = h11.Response(
            status_code=status, headers=headers, reason=HTTPStatus(status).phrase
        )
        self._abort(error, self._opening.http.send(response) + (body if with_body else b""))


def _nonce(request: h11.Request) -> bytes:
    return b",".join(header_lines(request.headers, b"sec-websocket-key"))
