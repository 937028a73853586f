"""One HTTP request under an ASGI server."""

from time import monotonic
from urllib.parse import quote

from jac_bindings._driver.asgi.call import (
    WRITE_SIZE,
    Call,
    Message,
    Receive,
    Scope,
    Send,
    final_verdict,
    headers_of,
)
from jac_bindings._driver.responses.server import HttpSite
from jac_bindings._driver.runtime.base import Cancel, Runtime
from jac_proto.http.gate import Guest
from jac_proto.responses.server import Exchange, ResponseReply


async def serve_request(
    rt: Runtime, site: HttpSite, scope: Scope, receive: Receive, send: Send
) -> None:
    """Check the key, and answer the request to its end."""
    gate = site.core.gate
    query = scope.get("query_string", b"").decode("latin-1")
    head = scope["method"], f"{quote(scope['path'], errors='replace')}?{query}", headers_of(scope)
    verdict = await final_verdict(rt, gate.check(*head), site.service.limits)
    await _HttpCall(rt, site, *gate.open(*head, verdict, monotonic())).run(receive, send)


class _HttpCall(Call):
    """Feeds an exchange its body, runs the model and sends the answer."""

    def __init__(
        self, rt: Runtime, site: HttpSite, exchange: Exchange[ResponseReply], guest: Guest | None
    ) -> None:
        super().__init__(rt, exchange, site.service.limits, guest)
        self._exchange = exchange
        self._site = site
        self._started = False
        self._stop_model: Cancel | None = None

    def _receive(self, message: Message, now: float) -> None:
        self._exchange.receive_body(message.get("body", b""), now)
        if not message.get("more_body"):
            self._start(self._exchange.end_body(now, paced=True))

    def _on_timer(self, now: float) -> None:
        super()._on_timer(now)
        self._start(self._exchange.take_work())

    def _start(self, reply: ResponseReply | None) -> None:
        if reply:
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
