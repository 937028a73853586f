"""A WebSocket upgrade under an ASGI server, for either protocol.

Joins a message-level machine to the `receive` and `send` of one ASGI call.

One HTTP request under an ASGI server.

One JAC session under an ASGI server, which does the framing and the pings.

One Responses WebSocket under an ASGI server, which does the framing and the pings.
"""

import contextlib
import functools
from abc import abstractmethod
from collections.abc import Awaitable, Callable, MutableMapping
from time import monotonic
from typing import Any, TypeAlias
from urllib.parse import quote

from jac_bindings._driver.monitor import Monitor, Timed
from jac_bindings._driver.runtime.base import Cancel, Runtime
from jac_bindings._driver.server.jac import JacHandler, session_options
from jac_bindings._driver.server.responses import HttpSite, Running
from jac_bindings._driver.server.service import Service, look_up
from jac_proto._support.budget import SMALL
from jac_proto._transport.http.admission import AuthenticatedClient, KeyLookup
from jac_proto._transport.http.exchange import Answer, Headers
from jac_proto.errors import ConnectionLost, HandshakeError
from jac_proto.limits import KIB, Limits
from jac_proto.responses.server import Exchange, ResponseReply
from jac_proto.responses.server.websocket import is_its_path, subprotocol_for
from jac_proto.session.server import ServerSession
from jac_proto.wire.codes import PATH

Scope: TypeAlias = MutableMapping[str, Any]
AsgiEvent: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[AsgiEvent]]
Send: TypeAlias = Callable[[AsgiEvent], Awaitable[None]]

WRITE_SIZE = 256 * KIB


def headers_of(scope: Scope) -> Headers:
    """A request's headers. ASGI promises neither a list nor lower case."""
    return [(name.lower(), value) for name, value in scope["headers"]]


async def final_verdict(rt: Runtime, verdict: object, limits: Limits) -> object:
    """The verdict on a key, once any lookup has ended or run out of time."""
    if not isinstance(verdict, KeyLookup):
        return verdict
    done, verdicts = rt.event(), list[object]([limits.exceeded("head_timeout")])

    def then(verdict: object) -> None:
        verdicts.append(verdict)
        done.set()

    stop = look_up(rt, verdict, then)
    try:
        await done.wait(monotonic() + limits.head_timeout)
    finally:
        stop()
    return verdicts[-1]


class Call(Monitor):
    """ASGI's `send` waits, so the call's own task writes and another one reads."""

    def __init__(
        self, rt: Runtime, machine: Timed, limits: Limits, guest: AuthenticatedClient | None
    ) -> None:
        super().__init__(rt, machine)
        self._limits = limits
        self._guest = guest
        self._outgoing: list[AsgiEvent] = []
        self._bell = rt.bell()
        self._more = False  # The machine was asked for output while the last was being sent.
        self._charged = False
        self._taken_at = 0.0
        self._finished = False  # The last message has been taken from the machine.

    @abstractmethod
    def _receive(self, message: AsgiEvent, now: float) -> None:
        """Give the machine what the server has received."""

    @abstractmethod
    def _take(self) -> list[AsgiEvent]:
        """The machine's next output. Sets `_finished` with the last of it."""

    @abstractmethod
    def _on_leave(self, now: float) -> None:
        """Tell the machine that the client is gone."""

    @property
    def busy(self) -> bool:
        return bool(self._outgoing) and not self.stopped

    async def run(self, receive: Receive, send: Send) -> None:
        """Return when all has been sent, or the client has left."""
        self.poke()
        reader = None
        try:
            if self._outgoing:  # A refusal must begin before a `receive` invites the body.
                await send(self._outgoing.pop(0))
            reader = self.rt.spawn(functools.partial(self._read, receive))
            await self._write(send)
        except OSError:
            pass  # How `send` reports a client that has left.
        finally:
            with self.lock:
                self._leave(monotonic())
            if reader:
                reader()

    async def _read(self, receive: Receive) -> None:
        try:
            while not (message := await receive())["type"].endswith(".disconnect"):
                with self.lock:
                    now = monotonic()
                    self._receive(message, now)
                    self.advance(now)
        finally:
            with self.lock:
                self._leave(monotonic())

    async def _write(self, send: Send) -> None:
        # This runs for every token, so it does without `wait`. No worker thread touches its state.
        while not self.stopped:
            if self._outgoing:
                for message in self._outgoing:
                    await send(message)
                    if self.stopped:
                        return
                self._outgoing = []
                if self._more or self._waiters:
                    self._more = False
                    with self.lock:
                        self.advance(monotonic())
            elif self._finished:
                return
            else:
                await self._bell.wait()

    def _send(self, now: float) -> int:
        if self._outgoing or self._finished or self.stopped:
            self._more = True
            return 0
        self._outgoing, size = self._take(), 0
        for message in self._outgoing:
            size += len(message.get("text") or message.get("body") or message.get("bytes") or " ")
        if self._guest and (size > SMALL or self._charged):
            self._charge(self._guest, size if size > SMALL else 0, now)
        if size:
            self._bell.ring()
            self._taken_at = now
            if now + self._limits.stall_timeout < self._alarm_at:
                self._watch_for_stall(now)
        return size

    def _charge(self, guest: AuthenticatedClient, unsent: int, now: float) -> None:
        self._charged = bool(unsent)
        if not guest.unsent(unsent):
            self._leave(now)

    def _on_timer(self, now: float) -> None:
        if self.busy:
            self._watch_for_stall(now)
        super()._on_timer(now)

    def _watch_for_stall(self, now: float) -> None:
        # ASGI servers wait for ever on a client that does not read. Its model should not.
        deadline = self._taken_at + self._limits.stall_timeout
        if now >= deadline:
            self._leave(now)
        elif deadline < self._alarm_at:
            self._set_alarm(deadline)

    def _leave(self, now: float) -> None:
        if not self.stopped:
            self.stop()
            self._bell.ring()
            self._on_leave(now)
            if self._guest:
                self._guest.leave()
            self.advance(now)


class SocketCall(Call):
    """A call that is a WebSocket."""

    async def _write(self, send: Send) -> None:
        await super()._write(send)
        # Read on until the client's Close: hypercorn hangs on messages that nobody takes.
        await self.wait(lambda: self.stopped, monotonic() + self._limits.close_timeout)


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
        self,
        rt: Runtime,
        site: HttpSite,
        exchange: Exchange[ResponseReply],
        guest: AuthenticatedClient | None,
    ) -> None:
        super().__init__(rt, exchange, site.service.limits, guest)
        self._exchange = exchange
        self._site = site
        self._started = False
        self._stop_model: Cancel | None = None

    def _receive(self, message: AsgiEvent, now: float) -> None:
        self._exchange.receive_body(message.get("body", b""), now)
        if not message.get("more_body"):
            self._start(self._exchange.end_body(now, paced=True))

    def _on_timer(self, now: float) -> None:
        super()._on_timer(now)
        self._start(self._exchange.take_work())

    def _start(self, reply: ResponseReply | None) -> None:
        if reply:
            self._stop_model = self._site.start(self, reply)

    def _take(self) -> list[AsgiEvent]:
        exchange = self._exchange
        if not exchange.pending:
            return []
        body = exchange.take(WRITE_SIZE)
        self._finished = done = exchange.done
        piece: AsgiEvent = {"type": "http.response.body", "body": body, "more_body": not done}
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


class JacCall(SocketCall):
    """Feeds a session its messages, and does the work that it asks for."""

    def __init__(
        self, rt: Runtime, service: Service, guest: AuthenticatedClient, headers: Headers
    ) -> None:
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

    def _receive(self, message: AsgiEvent, now: float) -> None:
        text = message.get("text")
        self._session.receive_message(message["bytes"] if text is None else text, now)

    def _take(self) -> list[AsgiEvent]:
        session = self._session
        texts, frames = session.parts_to_send(WRITE_SIZE)
        messages: list[AsgiEvent] = []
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


class ResponsesCall(SocketCall):
    """Feeds a session its requests, runs the model for each and sends the events."""

    def __init__(
        self, rt: Runtime, site: HttpSite, guest: AuthenticatedClient, headers: Headers
    ) -> None:
        self._session = site.core.session(guest.user, monotonic(), headers)
        super().__init__(rt, self._session, site.service.limits, guest)
        running = Running(self, site)
        self.react = lambda now: running.follow(self._session.events())

    def _receive(self, message: AsgiEvent, now: float) -> None:
        text = message.get("text")
        self._session.receive_message(message["bytes"] if text is None else text, now)

    def _take(self) -> list[AsgiEvent]:
        if messages := self._session.messages_to_send():
            return [{"type": "websocket.send", "text": data.decode()} for data in messages]
        if self._session.close_code is None:
            return []
        self._finished = True
        return [{"type": "websocket.close", "code": self._session.close_code}]

    def _on_leave(self, now: float) -> None:
        self._session.receive_close(now)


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
    verdict = await final_verdict(rt, gate.check("GET", PATH, headers), service.limits)
    with contextlib.suppress(OSError):  # How `send` reports a client that has left.
        if not isinstance(guest := gate.upgrade(headers, verdict), AuthenticatedClient):
            return await _refuse(guest, scope, send)
        try:
            subprotocol = subprotocol_for(scope["path"], offered)
        except HandshakeError as error:
            return await _refuse(gate.refuse(guest.user, error), scope, send)
        await send({"type": "websocket.accept", "subprotocol": subprotocol})
        if is_its_path(scope["path"]):
            await ResponsesCall(rt, site, guest, headers).run(receive, send)
        else:
            await JacCall(rt, service, guest, headers).run(receive, send)


async def _refuse(answer: Answer, scope: Scope, send: Send) -> None:
    if "websocket.http.response" not in (scope.get("extensions") or ()):
        return await send({"type": "websocket.close"})  # The server makes a bare 403 of it.
    head = {"status": answer.status, "headers": [*answer.headers]}
    await send({"type": "websocket.http.response.start", **head})
    await send({"type": "websocket.http.response.body", "body": answer.take(answer.size)})
