"""One JAC session under an ASGI server, which does the framing and the pings."""

from time import monotonic

from jac_bindings._driver.asgi.call import (
    WRITE_SIZE,
    Message,
    Receive,
    Send,
    SocketCall,
)
from jac_bindings._driver.jac.server import JacHandler, session_options
from jac_bindings._driver.runtime.base import Runtime
from jac_bindings._driver.service.settings import Service
from jac_proto.errors import ConnectionLost
from jac_proto.http.exchange import Headers
from jac_proto.http.gate import Guest
from jac_proto.session.server import ServerSession


class JacCall(SocketCall):
    """Feeds a session its messages, and does the work that it asks for."""

    def __init__(self, rt: Runtime, service: Service, guest: Guest, headers: Headers) -> None:
        options = session_options(service, service.recorder(rt, guest))
        self._session = ServerSession(monotonic(), guest.user, **options)
        self._session.set_headers(headers)
        super().__init__(rt, self._session, service.limits, guest)
        self._handler = JacHandler(self, self._session, service)
        self.react = self._handler.react

    async def run(self, receive: Receive, send: Send) -> None:
        """Serve the session to its end."""
        try:
            await super().run(receive, send)
        finally:
            # The process may exit once we return, so let unfinished uploads reach the disk.
            with self.rt.shield():
                await self.wait(
                    lambda: self._handler.done, monotonic() + self._limits.close_timeout
                )

    def _receive(self, message: Message, now: float) -> None:
        text = message.get("text")
        self._session.receive_message(message["bytes"] if text is None else text, now)

    def _take(self) -> list[Message]:
        session = self._session
        texts, frames = session.parts_to_send(WRITE_SIZE)
        messages: list[Message] = []
        for text in texts:
            messages.append({"type": "websocket.send", "text": text.decode()})
        for parts in frames:
            messages.append({"type": "websocket.send", "bytes": b"".join(parts)})
        if messages or not session.closed:
            return messages
        self._finished = True
        return [{"type": "websocket.close", "code": session.close_code}]

    def _on_leave(self, now: float) -> None:
        # After a `session.end` this changes nothing.
        self._session.receive_close(ConnectionLost("the WebSocket closed"), now)
