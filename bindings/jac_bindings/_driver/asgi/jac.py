"""One JAC session under an ASGI server, which does the framing and the pings."""

import contextlib
from time import monotonic

from jac_bindings._driver.asgi.call import (
    WRITE_SIZE,
    Call,
    Message,
    Receive,
    Scope,
    Send,
    awaited,
    headers_of,
)
from jac_bindings._driver.jac.server import JacHandler, session_options
from jac_bindings._driver.responses.server import HttpSite
from jac_bindings._driver.runtime.base import Runtime
from jac_bindings._driver.server.service import Service
from jac_proto.errors import ConnectionLost, HandshakeError
from jac_proto.http.admission import check_path, choose_subprotocol
from jac_proto.http.exchange import Answer
from jac_proto.http.gate import Guest
from jac_proto.session.server import ServerSession
from jac_proto.wire.codes import PATH, SUBPROTOCOL

_PROTOCOLS = b"sec-websocket-protocol"


async def serve_websocket(
    rt: Runtime, site: HttpSite, scope: Scope, receive: Receive, send: Send
) -> None:
    """Refuse the upgrade, or accept it and serve the session to its end."""
    if (await receive())["type"] != "websocket.connect":
        return
    service, gate, offered = site.service, site.core.gate, scope.get("subprotocols", ())
    # A server may keep the subprotocols, and with them a page's key, out of the headers.
    headers = [pair for pair in headers_of(scope) if pair[0] != _PROTOCOLS]
    headers += [(_PROTOCOLS, name.encode(errors="replace")) for name in offered]
    verdict = await awaited(rt, gate.check("GET", PATH, headers), service.limits)
    with contextlib.suppress(OSError):  # How `send` reports a client that has left.
        if not isinstance(guest := gate.upgrade(headers, verdict), Guest):
            return await _refuse(guest, scope, send)
        try:
            check_path(scope["path"], PATH)
            subprotocol = choose_subprotocol(offered, SUBPROTOCOL)
        except HandshakeError as error:
            return await _refuse(gate.refuse(guest.user, error), scope, send)
        await send({"type": "websocket.accept", "subprotocol": subprotocol})
        await _JacCall(rt, service, guest).run(receive, send)


async def _refuse(answer: Answer, scope: Scope, send: Send) -> None:
    if "websocket.http.response" not in (scope.get("extensions") or ()):
        return await send({"type": "websocket.close"})  # The server makes a bare 403 of it.
    head = {"status": answer.status, "headers": [*answer.headers]}
    await send({"type": "websocket.http.response.start", **head})
    await send({"type": "websocket.http.response.body", "body": answer.take(answer.size)})


class _JacCall(Call):
    def __init__(self, rt: Runtime, service: Service, guest: Guest) -> None:
        options = session_options(service, service.recorder(rt, guest))
        self._session = ServerSession(monotonic(), guest.user, **options)
        super().__init__(rt, self._session, service.limits, guest)
        self._handler = JacHandler(self, self._session, service)
        self.react = self._handler.react

    async def run(self, receive: Receive, send: Send) -> None:
        try:
            await super().run(receive, send)
        finally:
            # The process may exit once we return, so let unfinished uploads reach the disk.
            with self.rt.shield():
                await self.wait(
                    lambda: self._handler.done, monotonic() + self._limits.close_timeout
                )

    async def _write(self, send: Send) -> None:
        await super()._write(send)
        # Read on until the client's Close: hypercorn hangs on messages that nobody takes.
        await self.wait(lambda: self.stopped, monotonic() + self._limits.close_timeout)

    def _receive(self, message: Message, now: float) -> None:
        text = message.get("text")
        self._session.receive_message(message["bytes"] if text is None else text, now)

    def _take(self) -> list[Message]:
        session = self._session
        if messages := session.messages_to_send(WRITE_SIZE):
            return [
                {"type": "websocket.send", "text" if type(data) is str else "bytes": data}
                for data in messages
            ]
        if not session.closed:
            return []
        self._finished = True
        return [{"type": "websocket.close", "code": session.close_code}]

    def _on_leave(self, now: float) -> None:
        # After a `session.end` this changes nothing.
        self._session.receive_close(ConnectionLost("the WebSocket closed"), now)
