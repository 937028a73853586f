"""The client's side of the upgrade (RFC 6455, section 4.1)."""

import base64
import os
from collections.abc import Callable

import h11
from wsproto.utilities import generate_accept_token

from jac_proto._support.redaction import Redactor
from jac_proto._transport.http.errors import error_message
from jac_proto._transport.http.handshake import Handshake
from jac_proto._transport.http.heads import (
    AnyHeaders,
    has_token,
    header_lines,
    header_values,
)
from jac_proto._transport.http.url import Url
from jac_proto._transport.websocket.connection import WebSocket
from jac_proto.errors import HandshakeError, LimitExceeded
from jac_proto.limits import DEFAULT_LIMITS, Limits


class ClientWebSocket(WebSocket):
    """A WebSocket that asks `url`'s host for `target`. It follows no redirect."""

    def __init__(
        self,
        url: Url,
        now: float,
        *,
        target: str,
        subprotocol: str | None,
        headers: AnyHeaders = (),
        limits: Limits = DEFAULT_LIMITS,
        random: Callable[[int], bytes] = os.urandom,
    ) -> None:
        super().__init__(now, limits, random)
        self.subprotocol_selected = False
        """True if the server's 101 named the subprotocol that we asked for. It may name none."""
        headers = list(headers)
        nonce = base64.b64encode(random(16))
        self._accept = generate_accept_token(nonce)
        self._subprotocols = [subprotocol.encode()] if subprotocol else []
        request = [
            (b"Host", url.authority.encode()),
            (b"Upgrade", b"websocket"),
            (b"Connection", b"Upgrade"),
            (b"Sec-WebSocket-Key", nonce),
            (b"Sec-WebSocket-Version", b"13"),
            *((b"Sec-WebSocket-Protocol", name) for name in self._subprotocols),
            *headers,
        ]
        self._redactor = Redactor(headers)
        self.answer_headers: AnyHeaders = ()
        """The headers of the server's answer, whether it agreed or refused."""
        self.refusal: int | None = None
        """The HTTP status, if the server refused."""
        self.refusal_body = bytearray()
        """As much of a refusal's body as has arrived."""
        self._handshake = Handshake(h11.CLIENT, limits)
        self._writer.urgent += self._handshake.request("GET", target, request)

    def _read_upgrade(self, data: bytes | memoryview) -> bytes | None:
        try:
            for event in self._handshake.read(data):
                if isinstance(event, h11.InformationalResponse) and event.status_code == 101:
                    self.answer_headers = list(event.headers)
                    return self._finish_upgrade(event.headers)
                if isinstance(event, h11.Response):
                    self.refusal, self.answer_headers = event.status_code, list(event.headers)
                elif isinstance(event, h11.Data):
                    self.refusal_body += event.data
                elif isinstance(event, h11.EndOfMessage):
                    self._refused("")
                    break
        except h11.RemoteProtocolError:
            self._refused("the server's answer is not HTTP; check the URL's scheme and port")
        except LimitExceeded as error:
            self._refused(f"the server's answer is too long: {error}")
        return None

    def _finish_upgrade(self, headers: AnyHeaders) -> bytes | None:
        if not has_token(headers, b"connection", b"upgrade"):
            wrong = "Connection"
        elif [value.lower() for value in header_values(headers, b"upgrade")] != [b"websocket"]:
            wrong = "Upgrade"
        elif header_lines(headers, b"sec-websocket-accept") != [self._accept]:
            wrong = "Sec-WebSocket-Accept"
        elif header_lines(headers, b"sec-websocket-extensions"):
            wrong = "Sec-WebSocket-Extensions"
        elif header_lines(headers, b"sec-websocket-protocol") not in ([], self._subprotocols):
            wrong = "Sec-WebSocket-Protocol"
        else:
            self.subprotocol_selected = bool(header_lines(headers, b"sec-websocket-protocol"))
            rest = self._handshake.rest()
            del self._handshake
            return rest
        self._abort(HandshakeError(f"the server's upgrade has a wrong {wrong} header", 101))
        return None

    def _refused(self, otherwise: str) -> None:
        """Fail with the server's refusal, or with the message `otherwise` if no status came."""
        if self.refusal is None:
            self._abort(HandshakeError(otherwise))
            return
        said = error_message(self.refusal, self.refusal_body, self._redactor)
        message = f"the server refused the WebSocket: {said}"
        self._abort(HandshakeError(message, self.refusal))

    def _lose(self, message: str) -> None:
        if self.refusal is None:
            super()._lose(message)
        else:
            self._refused(message)
