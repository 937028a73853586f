"""One Responses WebSocket under an ASGI server, which does the framing and the pings."""

from time import monotonic

from jac_bindings._driver.asgi.call import Message, SocketCall
from jac_bindings._driver.responses.server import HttpSite, Running
from jac_bindings._driver.runtime.base import Runtime
from jac_proto.http.exchange import Headers
from jac_proto.http.gate import Guest


class ResponsesCall(SocketCall):
    """Feeds a session its requests, runs the model for each and sends the events."""

    def __init__(self, rt: Runtime, site: HttpSite, guest: Guest, headers: Headers) -> None:
        self._session = site.core.session(guest.user, monotonic(), headers)
        super().__init__(rt, self._session, site.service.limits, guest)
        running = Running(self, site)
        self.react = lambda now: running.follow(self._session.events())

    def _receive(self, message: Message, now: float) -> None:
        text = message.get("text")
        self._session.receive_message(message["bytes"] if text is None else text, now)

    def _take(self) -> list[Message]:
        if messages := self._session.messages_to_send():
            return [{"type": "websocket.send", "text": data.decode()} for data in messages]
        if self._session.close_code is None:
            return []
        self._finished = True
        return [{"type": "websocket.close", "code": self._session.close_code}]

    def _on_leave(self, now: float) -> None:
        self._session.receive_close(now)
