"""One HTTP request under an ASGI server."""

from time import monotonic
from urllib.parse import quote

from jac_bindings._driver.asgi.call import WRITE_SIZE, Call, Message, Scope
from jac_bindings._driver.responses.server import HttpSite
from jac_bindings._driver.runtime.base import Cancel, Runtime


class HttpCall(Call):
    """Feeds an exchange its body, runs the model and sends the answer."""

    def __init__(self, rt: Runtime, site: HttpSite, scope: Scope) -> None:
        target = quote(scope["path"], errors="replace")
        # ASGI promises neither a list nor lower case.
        headers = [(name.lower(), value) for name, value in scope["headers"]]
        self._exchange = site.core.route(scope["method"], target, headers, monotonic())
        super().__init__(rt, self._exchange, site.service.limits)
        self._site = site
        self._started = False
        self._stop_model: Cancel | None = None

    def _receive(self, message: Message, now: float) -> None:
        self._exchange.receive_body(message.get("body", b""), now)
        if not message.get("more_body") and (reply := self._exchange.end_body(now)):
            self._stop_model = self._site.start(self, reply)

    def _take(self) -> list[Message]:
        exchange = self._exchange
        if not exchange.pending:
            return []
        body = exchange.take(WRITE_SIZE)
        self._finished = done = exchange.done
        piece: Message = {"type": "http.response.body", "body": body, "more_body": not done}
        if self._started:
            return [piece]
        self._started = True
        status, headers = exchange.answer.status, exchange.answer.headers
        # A list of its own, since middleware adds to it in place.
        return [{"type": "http.response.start", "status": status, "headers": [*headers]}, piece]

    def _on_leave(self, now: float) -> None:
        self._exchange.abandon()
        if self._stop_model:
            self._stop_model()
