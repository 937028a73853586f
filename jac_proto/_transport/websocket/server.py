"""The server's side of the upgrade (RFC 6455, section 4.2)."""

import re
from collections.abc import Callable
from http import HTTPStatus
from sys import getsizeof
from typing import NamedTuple

import h11
from wsproto.utilities import generate_accept_token

from jac_proto._support.access import AccessRecord, OnRecord
from jac_proto._support.budget import SMALL, Budget, Hold, OverBudget
from jac_proto._transport.http.admission import (
    check_path,
    choose_subprotocol,
    path_of,
    presented_key,
    refusal,
    user_of,
    verdict_on,
)
from jac_proto._transport.http.credentials import Authenticate
from jac_proto._transport.http.exchange import Headers
from jac_proto._transport.http.handshake import (
    Opening,
    has_token,
    has_valid_host,
    header_lines,
    header_values,
    oversize_status,
)
from jac_proto._transport.websocket.connection import WebSocket
from jac_proto._transport.websocket.lane import Payload
from jac_proto.errors import HandshakeError, JacError, LimitExceeded, RemoteProtocolError
from jac_proto.limits import DEFAULT_LIMITS, Limits

OVER_BUDGET = 4904  # Our code for a limit, from the range that RFC 6455 leaves to applications.

_NONCE = re.compile(rb"[A-Za-z0-9+/]{22}==")  # 16 bytes in base64
_TOKEN_CHAR = rb"[\w!#$%&'*+.^`|~-]"
_TOKEN = _TOKEN_CHAR + b"+"
_PARAMETER = rb'\s*;\s*%b(\s*=\s*(%b|"(\\?%b)+"))?' % (_TOKEN, _TOKEN, _TOKEN_CHAR)
# The form of each item in these lists (RFC 6455, section 4.3).
_OFFERS = {
    "Sec-WebSocket-Protocol": re.compile(_TOKEN),
    "Sec-WebSocket-Extensions": re.compile(b"%b(%b)*" % (_TOKEN, _PARAMETER)),
}


class _Terms(NamedTuple):
    path: str
    subprotocol: str | None
    optional: bool
    authenticate: Authenticate
    on_accept: Callable[[Headers], None] | None


class ServerWebSocket(WebSocket):
    """A WebSocket for a client that `authenticate` accepts, at any path that ends with `path`.

    The client must offer `subprotocol`, unless that is `optional`. A message counts against
    `budget` while it arrives. `on_accept` gets the headers of an accepted request, which the
    socket does not keep.
    """

    def __init__(
        self,
        now: float,
        *,
        path: str | None,
        subprotocol: str | None,
        authenticate: Authenticate,
        limits: Limits = DEFAULT_LIMITS,
        optional: bool = False,
        budget: Budget | None = None,
        on_record: OnRecord | None = None,
        on_accept: Callable[[Headers], None] | None = None,
    ) -> None:
        super().__init__(now, limits, None)
        self.user = ""
        """Who connected, once `opened`."""
        self._budget = budget
        self._hold: Hold | None = None  # An idle connection should be small.
        self._on_record = on_record
        self._terms = _Terms(path or "", subprotocol, optional, authenticate, on_accept)
        self._opening = Opening(h11.SERVER, limits)

    def receive_data(self, data: bytes | memoryview, now: float) -> list[Payload]:
        """The messages that these bytes complete. Call `digested` after them. Never raises."""
        messages = super().receive_data(data, now)
        arriving = self._reader.unfinished + len(self._writer.urgent)
        if self._budget and (arriving > SMALL or self._hold) and not self.closed:
            self._hold = self._hold or Hold(self._budget, self.user)
            try:  # Decoding and parsing make copies, and text may be wider than its bytes.
                self._hold.resize(3 * max(arriving, sum(map(getsizeof, messages))))
            except OverBudget as error:
                fault = RemoteProtocolError(OVER_BUDGET, str(error))
                super()._end(fault, OVER_BUDGET, fault.message)
                self._record(error.limit)
                return []
        return messages

    def digested(self) -> None:
        """The caller has acted on the messages, and pays for whatever it keeps of them."""
        if self._hold and self._reader.unfinished + len(self._writer.urgent) <= SMALL:
            self._release()

    def _move(self, trigger: str) -> bool:
        self._release()  # If the message still matters, the next read counts it again.
        return super()._move(trigger)

    def _release(self) -> None:
        if self._hold:
            self._hold.release()
            self._hold = None

    def _end(self, cause: JacError | None, code: int, reason: str) -> None:
        super()._end(cause, code, reason)
        if isinstance(cause, RemoteProtocolError):
            self._record(str(code))

    def _record(self, outcome: str) -> None:
        if self._on_record:
            self._on_record(AccessRecord("refusal", self.user or None, outcome))

    def _read_upgrade(self, data: bytes | memoryview) -> bytes | None:
        request = None
        try:
            request = next(self._opening.read(data), None)
            if isinstance(request, h11.Request):
                key = presented_key(request.headers)
                self.user = user_of(verdict_on(self._terms.authenticate, key))
                return self._accept(request, self._check(request))
        except h11.RemoteProtocolError:
            self._refuse(HandshakeError("the request is not valid HTTP", 400))
        except LimitExceeded as error:
            status = oversize_status(self._opening.rest(), self._limits)
            self._refuse(HandshakeError(str(error), status))
        except HandshakeError as error:
            self._refuse(error, with_body=getattr(request, "method", None) != b"HEAD")
        return None

    def _check(self, request: h11.Request) -> str | None:
        """The subprotocol to answer with."""
        headers = request.headers
        if not has_valid_host(request):
            raise HandshakeError("the Host header is missing or malformed", 400)
        check_path(path_of(request.target.decode()), self._terms.path)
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
        names = [name.decode("latin-1") for name in offered]
        return choose_subprotocol(names, self._terms.subprotocol, self._terms.optional)

    def _accept(self, request: h11.Request, subprotocol: str | None) -> bytes:
        headers = [
            (b"Upgrade", b"websocket"),
            (b"Connection", b"Upgrade"),
            (b"Sec-WebSocket-Accept", generate_accept_token(_nonce(request))),
        ]
        if subprotocol:
            headers.append((b"Sec-WebSocket-Protocol", subprotocol.encode()))
        self._writer.urgent += self._opening.http.send(
            h11.InformationalResponse(
                status_code=101, headers=headers, reason="Switching Protocols"
            )
        )
        if self._terms.on_accept:
            self._terms.on_accept(request.headers)
        rest = self._opening.rest()
        del self._opening, self._terms  # An idle connection should be small.
        return rest

    def _refuse(self, error: HandshakeError, with_body: bool = True) -> None:
        answer, status = refusal(error), error.status or 400
        answer.watch(self._record)
        headers, body = [*answer.headers, (b"connection", b"close")], answer.take(answer.size)
        response = h11.Response(
            status_code=status, headers=headers, reason=HTTPStatus(status).phrase
        )
        self._abort(error, self._opening.http.send(response) + (body if with_body else b""))


def _nonce(request: h11.Request) -> bytes:
    return b",".join(header_lines(request.headers, b"sec-websocket-key"))
