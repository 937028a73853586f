"""The server's side of a WebSocket: its upgrade (RFC 6455, section 4.2) and its memory.

The upgrade request comes in one of two ways. A WebSocket that has the socket to itself parses and
authenticates it in `receive_data`. One that follows an `HttpServer` is given it in `accept`, with
both done already. The same checks follow in either case.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from sys import getsizeof
from typing import TYPE_CHECKING, NamedTuple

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
from jac_proto._transport.http.errors import PHRASES
from jac_proto._transport.http.exchange import Headers
from jac_proto._transport.http.handshake import Handshake
from jac_proto._transport.http.heads import (
    RequestHead,
    has_token,
    has_valid_host,
    header_lines,
    header_values,
    oversize_status,
    write_head,
)
from jac_proto._transport.websocket.connection import WebSocket
from jac_proto._transport.websocket.frames import POLICY_VIOLATION
from jac_proto._transport.websocket.lane import Payload
from jac_proto.errors import HandshakeError, JacError, LimitExceeded, RemoteProtocolError
from jac_proto.limits import DEFAULT_LIMITS, Limits

if TYPE_CHECKING:  # A client imports this package too, and has no use for the HTTP server.
    from jac_proto._transport.http.server import Upgrade

_NONCE = re.compile(rb"[A-Za-z0-9+/]{22}==")  # 16 bytes in base64
_TOKEN_CHAR = rb"[\w!#$%&'*+.^`|~-]"
_TOKEN = _TOKEN_CHAR + b"+"
_PARAMETER = rb'\s*;\s*%b(\s*=\s*(%b|"(\\?%b)+"))?' % (_TOKEN, _TOKEN, _TOKEN_CHAR)
# Each item in these headers must have this form (RFC 6455, section 4.3).
_OFFERS = {
    "Sec-WebSocket-Protocol": re.compile(_TOKEN),
    "Sec-WebSocket-Extensions": re.compile(b"%b(%b)*" % (_TOKEN, _PARAMETER)),
}


class _Terms(NamedTuple):
    """What an upgrade request must meet, and who is told of one that does."""

    path: str
    subprotocol: str | None
    optional: bool
    authenticate: Authenticate
    on_accept: Callable[[Headers], None] | None


class ServerWebSocket(WebSocket):
    """A WebSocket for a client that `authenticate` accepts, at any path that ends with `path`.

    The client must offer `subprotocol`, unless that is `optional`. `on_accept` gets the headers of
    an accepted request, which the WebSocket does not keep.

    A message counts against `budget` while it arrives. If there is no room, the WebSocket closes
    with `over_budget_code`.
    """

    def __init__(
        self,
        now: float,
        *,
        path: str | None,
        subprotocol: str | None,
        authenticate: Authenticate = lambda key: None,
        limits: Limits = DEFAULT_LIMITS,
        optional: bool = False,
        budget: Budget | None = None,
        over_budget_code: int = POLICY_VIOLATION,
        on_record: OnRecord | None = None,
        on_accept: Callable[[Headers], None] | None = None,
    ) -> None:
        super().__init__(now, limits, None)
        self.user = ""
        """The user whom the key names, once it has been checked."""
        self._budget = budget
        self._over_budget_code = over_budget_code
        self._reservation: Hold | None = None  # Only a large message needs a reservation.
        self._on_record = on_record
        self._terms = _Terms(path or "", subprotocol, optional, authenticate, on_accept)
        self._handshake: Handshake | None = None

    def accept(self, upgrade: Upgrade, now: float) -> None:
        """Answer a request that an `HttpServer` has read. Then pass on `upgrade.rest` as data."""
        self.user = upgrade.user
        head = RequestHead(upgrade.method, upgrade.path, upgrade.headers, upgrade.http_version)
        if self._answer_upgrade(head):
            self._open(now)

    def receive_data(self, data: bytes | memoryview, now: float) -> list[Payload]:
        """Return the messages that `data` completes. Act on them, and then call `digested`."""
        messages = super().receive_data(data, now)
        arriving = self._reader.unfinished + len(self._writer.urgent)
        if self._budget and (arriving > SMALL or self._reservation) and not self.closed:
            self._reservation = self._reservation or Hold(self._budget, self.user)
            # Three times the size is reserved, because decoding and parsing make copies, and a
            # string may be wider than its UTF-8.
            try:
                self._reservation.resize(3 * max(arriving, sum(map(getsizeof, messages))))
            except OverBudget as error:
                fault = RemoteProtocolError(self._over_budget_code, str(error))
                super()._end(fault, self._over_budget_code, fault.message)
                self._record(error.limit)
                return []
        return messages

    def digested(self) -> None:
        """Release the last messages' memory. The caller reserves its own for what it keeps."""
        if self._reservation and self._reader.unfinished + len(self._writer.urgent) <= SMALL:
            self._release()

    def _move(self, trigger: str) -> bool:
        self._release()  # If a message is still arriving, the next read reserves for it again.
        return super()._move(trigger)

    def _release(self) -> None:
        if self._reservation:
            self._reservation.release()
            self._reservation = None

    def _end(self, cause: JacError | None, code: int, reason: str) -> None:
        super()._end(cause, code, reason)
        if isinstance(cause, RemoteProtocolError):
            self._record(str(code))

    def _record(self, outcome: str) -> None:
        if self._on_record:
            self._on_record(AccessRecord("refusal", self.user or None, outcome))

    def _read_upgrade(self, data: bytes | memoryview) -> bytes | None:
        handshake = self._handshake = self._handshake or Handshake(h11.SERVER, self._limits)
        try:
            request = next(handshake.read(data), None)
        except h11.RemoteProtocolError:
            self._refuse(HandshakeError("the request is not valid HTTP", 400))
            return None
        except LimitExceeded as error:
            status = oversize_status(handshake.rest(), self._limits)
            self._refuse(HandshakeError(str(error), status))
            return None
        if not isinstance(request, h11.Request):
            return None
        method, target = request.method.decode(), request.target.decode()
        head = RequestHead(method, target, list(request.headers), request.http_version)
        return handshake.rest() if self._answer_upgrade(head) else None

    def _answer_upgrade(self, request: RequestHead) -> bool:
        """Accept or refuse `request`, and return whether it was accepted."""
        try:
            if not self.user:
                key = presented_key(request.headers)
                self.user = user_of(verdict_on(self._terms.authenticate, key))
            subprotocol = self._check(request)
        except HandshakeError as error:
            self._refuse(error, with_body=request.method != "HEAD")
            return False
        headers = [
            (b"Upgrade", b"websocket"),
            (b"Connection", b"Upgrade"),
            (b"Sec-WebSocket-Accept", generate_accept_token(_nonce(request))),
        ]
        if subprotocol:
            headers.append((b"Sec-WebSocket-Protocol", subprotocol.encode()))
        self._writer.urgent += write_head(b"HTTP/1.1 101 Switching Protocols", headers)
        if self._terms.on_accept:
            self._terms.on_accept(request.headers)
        del self._handshake, self._terms  # An idle connection should take little memory.
        return True

    def _check(self, request: RequestHead) -> str | None:
        """Return the subprotocol to answer with. Raises HandshakeError for a bad upgrade."""
        headers = request.headers
        if not has_valid_host(request):
            raise HandshakeError("the Host header is missing or malformed", 400)
        check_path(path_of(request.target), self._terms.path)
        if request.method != "GET":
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

    def _refuse(self, error: HandshakeError, with_body: bool = True) -> None:
        answer, status = refusal(error), error.status or 400
        answer.watch(self._record)
        headers, body = [*answer.headers, (b"connection", b"close")], answer.take(answer.size)
        head = write_head(f"HTTP/1.1 {status} {PHRASES[status]}".encode(), headers)
        self._abort(error, head + body if with_body else head)


def _nonce(request: RequestHead) -> bytes:
    return b",".join(header_lines(request.headers, b"sec-websocket-key"))
