"""Serves one ASGI call, which is an HTTP request or a WebSocket of either protocol.

The ASGI server owns the socket, and does the framing and the pings. So each call drives one of the
core's machines that take whole messages: an `Exchange`, a JAC `ServerSession` or a Responses
`SocketSession`.

ASGI's `send` waits until the client has room, and the machine must go on reading meanwhile. So the
call's own task writes, and a second task reads. Output is taken from the machine only when the last
batch has been sent, which is how a slow client pauses its model.

A JAC session that can be resumed outlives its call. The call on which its client returns finds the
session's `_JacCall`, and runs that again with its own `receive` and `send`.
"""

import contextlib
import functools
from abc import abstractmethod
from collections.abc import Awaitable, Callable, MutableMapping
from time import monotonic
from typing import Any, TypeAlias
from urllib.parse import quote

from jac_bindings._driver.monitor import Monitor, Timed
from jac_bindings._driver.runtime.base import Bell, Runtime
from jac_bindings._driver.server.jac import JacHandler, session_options
from jac_bindings._driver.server.model_runs import ModelRunner
from jac_bindings._driver.server.service import Service, look_up
from jac_proto._support.budget import SMALL
from jac_proto._transport.http.admission import AuthenticatedClient, KeyLookup
from jac_proto._transport.http.exchange import Answer, Headers, StallTimer
from jac_proto.errors import ConnectionLost, HandshakeError
from jac_proto.limits import KIB, Limits
from jac_proto.responses.server import Exchange, ResponseReply, SocketSession
from jac_proto.responses.server.websocket import is_responses_path, subprotocol_for
from jac_proto.session.resume import ResumeWanted
from jac_proto.session.server import ServerSession
from jac_proto.wire.codes import PATH

Scope: TypeAlias = MutableMapping[str, Any]
AsgiEvent: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[AsgiEvent]]
Send: TypeAlias = Callable[[AsgiEvent], Awaitable[None]]

_WRITE_SIZE = 256 * KIB
# ASGI servers report a connection that ended without the client's Close with one of these codes.
_LOST_CODES = (None, 1005, 1006, 1011)
_SHUTDOWN = 1012  # uvicorn closes with this code as it shuts down. Other servers cancel the call.
_FAREWELL_TIMEOUT = 1.0
_PROTOCOLS = b"sec-websocket-protocol"


async def serve_request(
    rt: Runtime, service: Service, scope: Scope, receive: Receive, send: Send
) -> None:
    """Check the key, and answer the request to its end."""
    gate = service.site.gate
    query = scope.get("query_string", b"").decode("latin-1")
    head = scope["method"], f"{quote(scope['path'], errors='replace')}?{query}", _headers_of(scope)
    verdict = await _final_verdict(rt, gate.check(*head), service.limits)
    await _HttpCall(rt, service, *gate.open(*head, verdict, monotonic())).run(receive, send)


async def serve_websocket(
    rt: Runtime, service: Service, scope: Scope, receive: Receive, send: Send
) -> None:
    """Refuse the upgrade, or accept it and serve the session to its end."""
    if (await receive())["type"] != "websocket.connect":
        return
    gate, offered = service.site.gate, scope.get("subprotocols", ())
    # A server may keep the subprotocols, and with them a page's key, out of the headers.
    headers = [pair for pair in _headers_of(scope) if pair[0] != _PROTOCOLS]
    headers += [(_PROTOCOLS, name.encode(errors="replace")) for name in offered]
    verdict = await _final_verdict(rt, gate.check("GET", PATH, headers), service.limits)
    with contextlib.suppress(OSError):  # `send` raises this if the client has left.
        if not isinstance(client := gate.upgrade(headers, verdict), AuthenticatedClient):
            return await _refuse(client, scope, send)
        try:
            subprotocol = subprotocol_for(scope["path"], offered)
        except HandshakeError as error:
            return await _refuse(gate.refuse(client.user, error, headers), scope, send)
        await send({"type": "websocket.accept", "subprotocol": subprotocol})
        if is_responses_path(scope["path"]):
            await _ResponsesCall(rt, service, client, headers).run(receive, send)
        else:
            await _JacCall(rt, service, client, headers).run(receive, send)


def end_detached_sessions(rt: Runtime, service: Service) -> None:
    """End the JAC sessions on `rt` whose clients have yet to come back, and stop their models."""
    for call in service.sessions.owners():
        if isinstance(call, _JacCall) and call.rt is rt and call.stopped:
            call.shut_down()


class _Call(Monitor):
    """Joins a machine to the `receive` and `send` of one ASGI call."""

    def __init__(
        self, rt: Runtime, machine: Timed, limits: Limits, client: AuthenticatedClient | None
    ) -> None:
        super().__init__(rt, machine, self._react)
        self._limits = limits
        self._client = client
        self._outgoing: list[AsgiEvent] = []
        self._bell = rt.bell()
        self._more = False  # The machine was asked for output while the last was being sent.
        self._sending = False
        self._has_reservation = False
        self._stall = StallTimer(limits.stall_timeout, monotonic())
        self._stall_timer_set = False
        self._finished = False  # The last message has been taken from the machine.

    @abstractmethod
    def _react(self, now: float) -> None:
        """Start and stop the work that the machine wants."""

    @abstractmethod
    def _receive(self, message: AsgiEvent, now: float) -> None:
        """Give the machine what the server has received."""

    @abstractmethod
    def _take(self) -> list[AsgiEvent]:
        """Return the machine's next output, and set `_finished` with the last of it."""

    @abstractmethod
    def _shut_down(self, now: float) -> None:
        """Have the machine cut its work short, because the server is shutting down."""

    @abstractmethod
    def _on_leave(self, now: float, code: int | None) -> None:
        """Tell the machine that the client is gone. `code` is a WebSocket's close code."""

    @property
    def busy(self) -> bool:
        return bool(self._outgoing) and not self.stopped

    async def run(self, receive: Receive, send: Send) -> None:
        """Return when all has been sent, or the client has left."""
        await self.serve(receive, send, self._bell)

    async def serve(self, receive: Receive, send: Send, bell: Bell) -> None:
        """Make the run that `bell` stands for. A resumed session gets a new bell for each run."""
        reader, code = None, None
        self.poke()
        try:
            await self._before_reading(send)
            reader = self.rt.spawn(functools.partial(self._read, receive, bell))
            await self._write(send, bell)
            await self._after_writing(bell)
        except OSError:
            pass  # `send` raises this if the client has left.
        except BaseException as error:
            if not self.rt.is_failure(error):
                code = _SHUTDOWN
                if not isinstance(error, GeneratorExit | KeyboardInterrupt):
                    await self._say_farewell(send, bell)
            raise
        finally:
            self.end_run(bell, code)
            if reader:
                reader()

    def end_run(self, bell: Bell, code: int | None) -> None:
        """Tell the machine that the client is gone, unless a later run has taken over."""
        with self.lock:
            if bell is self._bell:
                self._leave(monotonic(), code)

    async def _before_reading(self, send: Send) -> None:
        """Send what has to go out before the first `receive`."""

    async def _after_writing(self, bell: Bell) -> None:
        """Wait for whatever has to come in after the last `send`."""

    async def _say_farewell(self, send: Send, bell: Bell) -> None:
        """End a cancelled call in the protocol's own way, if the client takes that at once."""
        done = self.rt.event()

        async def write() -> None:
            try:
                # The server may already have closed the connection, and each says so differently.
                with contextlib.suppress(Exception):
                    await self._write(send, bell)
            finally:
                done.set()

        with self.lock:
            # Nothing can follow a `send` that was interrupted, since its message may be lost.
            if self._sending or self.stopped or bell is not self._bell:
                return
            self._shut_down(now := monotonic())
            self.advance(now)
        cancel = self.rt.spawn(write)
        try:
            with self.rt.shield():
                await done.wait(now + min(_FAREWELL_TIMEOUT, self._limits.close_timeout))
        finally:
            cancel()

    async def _read(self, receive: Receive, bell: Bell) -> None:
        code = None
        try:
            while bell is self._bell and not self.stopped:
                if (message := await receive())["type"].endswith(".disconnect"):
                    code = message.get("code")
                    break
                with self.lock:
                    if bell is self._bell:
                        now = monotonic()
                        self._receive(message, now)
                        self.advance(now)
        finally:
            self.end_run(bell, code)

    async def _write(self, send: Send, bell: Bell) -> None:
        # This runs for every token, so it uses a bell and not the slower `wait`. It needs no lock,
        # because no worker thread touches this state.
        while bell is self._bell and not self.stopped:
            if self._outgoing:
                self._sending = True
                for message in self._outgoing:
                    await send(message)
                    if self.stopped or bell is not self._bell:
                        return
                self._outgoing, self._sending = [], False
                if self._more or self._waiters:
                    self._more = False
                    with self.lock:
                        self.advance(monotonic())
            elif self._finished:
                return
            else:
                await bell.wait()

    def _send(self, now: float) -> int:
        if self._outgoing or self._finished or self.stopped:
            self._more = True
            return 0
        self._outgoing, size = self._take(), 0
        for message in self._outgoing:
            size += len(message.get("text") or message.get("body") or message.get("bytes") or " ")
        if self._client and (size > SMALL or self._has_reservation):
            self._reserve_unsent(self._client, size if size > SMALL else 0, now)
        if size:
            self._bell.ring()
            self._stall.since = now
            if not self._stall_timer_set:
                self._set_stall_timer()
        return size

    def _reserve_unsent(self, client: AuthenticatedClient, unsent: int, now: float) -> None:
        self._has_reservation = bool(unsent)
        if not client.unsent(unsent):
            self._leave(now)

    def _on_timer(self, now: float) -> None:
        # An ASGI server waits for ever for a client that does not read, and its model must not.
        self._stall_timer_set = False
        if self._stall.expired(now, self.busy):
            self._leave(now)
        elif self.busy:
            self._set_stall_timer()
        super()._on_timer(now)

    def _set_stall_timer(self) -> None:
        # If an earlier timer is set, `_on_timer` comes back here when that one fires.
        self._stall_timer_set = True
        if self._stall.deadline < self._timer_at:
            self._set_timer(self._stall.deadline)

    def _leave(self, now: float, code: int | None = None) -> None:
        if not self.stopped:
            self.stop()
            self._bell.ring()
            self._outgoing = []
            if code == _SHUTDOWN:
                self._shut_down(now)
            self._on_leave(now, code)
            self.advance(now)
            if self._client and self._detached:
                self._client.unsent(0)
            elif self._client:
                self._client.leave()


class _HttpCall(_Call):
    """Feeds an exchange its body, runs the model and sends the answer."""

    def __init__(
        self,
        rt: Runtime,
        service: Service,
        exchange: Exchange[ResponseReply],
        client: AuthenticatedClient | None,
    ) -> None:
        super().__init__(rt, exchange, service.limits, client)
        self._exchange = exchange
        self._service = service
        self._runner = ModelRunner(self, service.model)
        self._started = False

    async def _before_reading(self, send: Send) -> None:
        # A refusal is started first, because `receive` makes the server send `100 Continue`.
        if self._outgoing:
            self._sending = True
            await send(self._outgoing.pop(0))
            self._sending = False

    def _react(self, now: float) -> None:
        self._runner.stop_if_ended()
        if reply := self._exchange.take_work():
            self._service.start(reply, self._runner, self.rt)
        if self._service.store_jobs:
            self._service.store_jobs.run_for(self._exchange, self)

    def _receive(self, message: AsgiEvent, now: float) -> None:
        self._exchange.receive_body(message.get("body", b""), now)
        if not message.get("more_body") and (reply := self._exchange.end_body(now, paced=True)):
            self._service.start(reply, self._runner, self.rt)

    def _take(self) -> list[AsgiEvent]:
        exchange = self._exchange
        if not exchange.pending:
            return []
        body = exchange.take(_WRITE_SIZE)
        self._finished = done = exchange.done
        piece: AsgiEvent = {"type": "http.response.body", "body": body, "more_body": not done}
        if self._started:
            return [piece]
        self._started = True
        status, headers = exchange.answer.status, exchange.answer.headers
        # The headers are copied, since middleware adds to the list in place.
        return [{"type": "http.response.start", "status": status, "headers": [*headers]}, piece]

    def _shut_down(self, now: float) -> None:
        self._exchange.shut_down(now)

    def _on_leave(self, now: float, code: int | None) -> None:
        self._exchange.abandon()


class _SocketCall(_Call):
    """A call that is a WebSocket, of either protocol."""

    _session: ServerSession | SocketSession

    def _receive(self, message: AsgiEvent, now: float) -> None:
        text = message.get("text")
        self._session.receive_message(message["bytes"] if text is None else text, now)

    async def _after_writing(self, bell: Bell) -> None:
        # Keep reading until the client's Close, because hypercorn hangs on unread messages.
        deadline = monotonic() + self._limits.close_timeout
        await self.wait(lambda: self.stopped or bell is not self._bell, deadline)


class _JacCall(_SocketCall):
    """Feeds a session its messages, and does the work that it asks for."""

    _session: ServerSession

    def __init__(
        self, rt: Runtime, service: Service, client: AuthenticatedClient, headers: Headers
    ) -> None:
        self._trace = service.recorder(rt, client)
        options = session_options(service, self._trace)
        self._session = ServerSession(monotonic(), client.user, **options)
        self._session.set_headers(headers)
        super().__init__(rt, self._session, service.limits, client)
        self._handler = JacHandler(self, self._session, service, self)
        # This is the call of the session that the client has resumed, and the bell of our run.
        self._resumed: tuple[_JacCall, Bell] | None = None

    async def run(self, receive: Receive, send: Send) -> None:
        """Serve this session, or the one that the client resumes, while it has this WebSocket."""
        try:
            await super().run(receive, send)
            if self._resumed:
                home, bell = self._resumed
                await home.serve(receive, send, bell)
        finally:
            if self._resumed:  # After a cancellation between the two runs, it would wait for ever.
                home, bell = self._resumed
                home.end_run(bell, _SHUTDOWN)

    async def serve(self, receive: Receive, send: Send, bell: Bell) -> None:
        try:
            await super().serve(receive, send, bell)
        finally:
            # The process may exit once we return, so let unfinished uploads reach the disk.
            if self._session.closed:
                with self.rt.shield():
                    deadline = monotonic() + self._limits.close_timeout
                    await self.wait(lambda: self._handler.done, deadline)

    def hand_over(self, home: object, wanted: ResumeWanted, now: float) -> bool:
        """End this run, so that `home` can be run on its WebSocket, or return False."""
        assert self._client
        # A session's tasks belong to its event loop, so another loop cannot serve it.
        if not isinstance(home, _JacCall) or home.rt is not self.rt or self._session.closed:
            return False
        if not (bell := home.take_over(self._client, wanted)):
            return False
        self._resumed, self._client = (home, bell), None
        self.stop()
        self._bell.ring()
        return True

    def take_over(self, client: AuthenticatedClient, wanted: ResumeWanted) -> Bell | None:
        """Resume the session, end any run that still serves it, and return the next run's bell."""
        with self.lock:
            if self._trace:
                self._trace.hide(client.key)
            if not self._session.take_over(wanted, monotonic()):
                return None
            assert self._client
            self._client.leave()
            self._bell.ring()
            self._client, self._bell, self._outgoing = client, self.rt.bell(), []
            self.stopped = self._sending = self._stall_timer_set = self._has_reservation = False
            return self._bell

    def shut_down(self) -> None:
        """End the session at once."""
        with self.lock:
            self._handler.shut_down(monotonic(), wait=False)

    def _react(self, now: float) -> None:
        self._handler.react(now)
        if self.stopped and self._client and not self._detached:
            self._client.leave()

    def _take(self) -> list[AsgiEvent]:
        session = self._session
        texts, frames = session.parts_to_send(_WRITE_SIZE)
        messages: list[AsgiEvent] = []
        for text in texts:
            messages.append({"type": "websocket.send", "text": text.decode()})
        for parts in frames:
            messages.append({"type": "websocket.send", "bytes": b"".join(parts)})
        if messages or not session.closed:
            return messages
        self._finished = True
        return [{"type": "websocket.close", "code": session.close_code}]

    def _shut_down(self, now: float) -> None:
        self._session.shut_down(now, wait=False)

    def _on_leave(self, now: float, code: int | None) -> None:
        # After a `session.end` this changes nothing.
        lost = code in _LOST_CODES
        self._session.receive_close(ConnectionLost("the WebSocket closed") if lost else None, now)


class _ResponsesCall(_SocketCall):
    """Feeds a session its requests, runs the model for each and sends the events."""

    _session: SocketSession

    def __init__(
        self, rt: Runtime, service: Service, client: AuthenticatedClient, headers: Headers
    ) -> None:
        self._session = service.site.session(client.user, monotonic(), headers)
        super().__init__(rt, self._session, service.limits, client)
        self._jobs = service.store_jobs
        self._runner = ModelRunner(self, service.model)

    def _react(self, now: float) -> None:
        self._runner.stop_if_ended()
        for reply in self._session.events():
            self._runner.start(reply)
        if self._jobs:
            self._jobs.run_for(self._session, self)

    def _take(self) -> list[AsgiEvent]:
        if messages := self._session.messages_to_send():
            return [{"type": "websocket.send", "text": data.decode()} for data in messages]
        if self._session.close_code is None:
            return []
        self._finished = True
        return [{"type": "websocket.close", "code": self._session.close_code}]

    def _shut_down(self, now: float) -> None:
        self._session.shut_down(now)

    def _on_leave(self, now: float, code: int | None) -> None:
        self._session.receive_close(now, lost=code in _LOST_CODES)


def _headers_of(scope: Scope) -> Headers:
    """Return a request's headers as a list with names in lower case. ASGI promises neither."""
    return [(name.lower(), value) for name, value in scope["headers"]]


async def _final_verdict(rt: Runtime, verdict: object, limits: Limits) -> object:
    """Return the verdict on a key, once any lookup has ended or run out of time."""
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


async def _refuse(answer: Answer, scope: Scope, send: Send) -> None:
    if "websocket.http.response" not in (scope.get("extensions") or ()):
        return await send({"type": "websocket.close"})  # The server makes a bare 403 of it.
    head = {"status": answer.status, "headers": [*answer.headers]}
    await send({"type": "websocket.http.response.start", **head})
    await send({"type": "websocket.http.response.body", "body": answer.take(answer.size)})
