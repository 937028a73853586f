"""One JAC session under an ASGI server, which does the framing and the pings."""

import contextlib
from time import monotonic

from jac_bindings._driver.asgi.call import WRITE_SIZE, Call, Message, Receive, Scope, Send
from jac_bindings._driver.jac.server import JacHandler, session_options
from jac_bindings._driver.runtime.base import Runtime, log
from jac_bindings._driver.server.service import Service
from jac_proto.errors import ConnectionLost, HandshakeError
from jac_proto.http.admission import check_path, check_subprotocol, identify, refusal
from jac_proto.session.server import ServerOptions, ServerSession
from jac_proto.wire.codes import PATH, SUBPROTOCOL


async def serve_websocket(
    rt: Runtime, service: Service, scope: Scope, receive: Receive, send: Send
) -> None:
    """Refuse the upgrade, or accept it and serve the session to its end."""
    if (await receive())["type"] != "websocket.connect":
        return
    authenticate, trace = service.admit(rt)
    with contextlib.suppress(OSError):  # How `send` reports a client that has left.
        try:
            user = identify(authenticate, scope["headers"])
            check_path(scope["path"], PATH)
            check_subprotocol(scope.get("subprotocols", ()), SUBPROTOCOL)
        except HandshakeError as error:
            if error.__cause__:
                log.error("the key check failed", exc_info=error.__cause__)
            return await _refuse(error, scope, send)
        await send({"type": "websocket.accept", "subprotocol": SUBPROTOCOL})
        await _JacCall(rt, service, user, session_options(service, trace)).run(receive, send)


async def _refuse(error: HandshakeError, scope: Scope, send: Send) -> None:
    if "websocket.http.response" not in (scope.get("extensions") or ()):
        return await send({"type": "websocket.close"})  # The server makes a bare 403 of it.
    status, headers, body = refusal(error)
    await send({"type": "websocket.http.response.start", "status": status, "headers": headers})
    await send({"type": "websocket.http.response.body", "body": body})


class _JacCall(Call):
    def __init__(self, rt: Runtime, service: Service, user: str, options: ServerOptions) -> None:
        self._session = ServerSession(monotonic(), user, **options)
        super().__init__(rt, self._session, service.limits)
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
