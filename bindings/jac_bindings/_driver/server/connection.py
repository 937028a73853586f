"""One connection that a listening server has accepted.

It starts as HTTP. An upgrade replaces its machine with one for JAC, or for the Responses API's
WebSocket mode, and the socket stays the same. This module joins whichever machine is current to the
socket, the model and the key function.

A JAC session that can be resumed keeps its `AcceptedConnection` when the socket is lost, and takes
the socket of the one on which its client returns. Meanwhile it counts in its user's budget, but not
against `max_connections`, or on a full server it would keep its own client out.
"""

from __future__ import annotations

import socket
from collections.abc import Callable
from functools import partial
from ssl import SSLContext
from time import monotonic
from typing import TypeAlias

from jac_bindings._driver.link import SocketLink
from jac_bindings._driver.runtime.base import LARGE_READ, SMALL_READ, Cancel, Runtime
from jac_bindings._driver.server.jac import JacHandler, session_options
from jac_bindings._driver.server.model_runs import ModelRunner
from jac_bindings._driver.server.service import Service, look_up
from jac_bindings._driver.tls import Tls
from jac_proto._transport.http.admission import AuthenticatedClient
from jac_proto._transport.http.credentials import Keys
from jac_proto.limits import KIB
from jac_proto.responses.server import HttpServer, ResponseReply, SocketServer, Upgrade
from jac_proto.session.recorder import Recorder
from jac_proto.session.resume import ResumeWanted
from jac_proto.session.server import ServerConnection

# About this much waits for a client that is not reading, before its model and files are paused.
_MAX_UNSENT = 512 * KIB

OnClose: TypeAlias = Callable[["AcceptedConnection", "AcceptedConnection | None"], None]


class AcceptedConnection:
    """Serves one socket.

    `on_close` is called with a connection that no longer has its socket, and with the connection
    that has taken that socket, if one has. It may be called more than once.
    """

    __slots__ = (
        "_cancel_lookup",
        "_client",
        "_draining",
        "_jac",
        "_machine",
        "_on_close",
        "_runner",
        "_service",
        "_trace",
        "_was_busy",
        "link",
    )

    def __init__(self, rt: Runtime, service: Service, on_close: OnClose) -> None:
        self.link = SocketLink(rt, service.limits, on_stop=self._closed)
        self._service = service
        self._on_close = on_close
        self._runner = ModelRunner(self.link, service.model)
        self._machine: HttpServer[ResponseReply] | SocketServer | ServerConnection | None = None
        self._jac: JacHandler | None = None
        self._trace: Recorder | None = None
        self._client: AuthenticatedClient | None = None
        self._cancel_lookup: Cancel | None = None
        self._draining = self._was_busy = False

    @property
    def client(self) -> AuthenticatedClient | None:
        """The client that last showed a valid key on this connection, if any has."""
        machine = self._machine
        return machine.client if isinstance(machine, HttpServer) else self._client

    @property
    def known(self) -> bool:
        """Whether it has shown a valid key. The lobby reads this without the link's lock."""
        return self.client is not None

    async def open(self, sock: socket.socket, ssl: SSLContext | None, full: bool) -> None:
        """Start to serve `sock`. If the server is `full`, its request is refused."""
        try:
            await self.link.open(sock, partial(self._set_up, ssl, full))
        except OSError:  # The client has left already.
            self._on_close(self, None)

    def drain(self, wait: bool) -> None:
        """Close once the current work has finished, or cut that short if `wait` is false."""
        with self.link.lock:
            now, self._draining = monotonic(), True
            if self._jac:
                self._jac.shut_down(now, wait)
            elif isinstance(self._machine, HttpServer | SocketServer):
                (self._machine.drain if wait else self._machine.shut_down)(now)
                self.link.advance(now)

    def check_again(self, keys: Keys) -> None:
        """End the connection unless its key still names its user among these new `keys`."""
        with self.link.lock:
            now, client = monotonic(), self.client
            if isinstance(self._machine, HttpServer) and self._machine.state == "key":
                self.link.abort(now)  # The old key function has yet to answer, and may say yes.
            elif client and keys(client.key) != client.user and self._live:
                self._service.site.gate.refused(client.user, "key_revoked")
                if isinstance(self._machine, ServerConnection):
                    self._machine.end(now, "the API key is no longer valid", wait=False)
                    self.link.advance(now)
                else:
                    self.link.abort(now)

    def drop(self) -> None:
        """Close at once. A JAC session is ended first, or it would wait for its client."""
        if self._jac:
            self.drain(wait=False)
        self.link.drop()

    def take_over(
        self,
        other: AcceptedConnection,
        new: ServerConnection,
        client: AuthenticatedClient,
        wanted: ResumeWanted,
    ) -> bool:
        """Resume our session on the socket of `other`, if it agrees. Hold the lock of `other`."""
        with self.link.lock:
            now, machine = monotonic(), self._machine
            assert isinstance(machine, ServerConnection)
            assert self._client
            if self._trace:
                self._trace.hide(client.key)
            if not machine.take_over(new, wanted, now):
                return False
            self._client.leave()
            self._client, self._was_busy = client, False
            self._on_close(other, self)
            self.link.take_socket(other.link, now)
            self.link.advance(now)
        return True

    # The methods below run under the link's lock, except for `_key_checked`, which takes it.

    def hand_over(self, home: object, wanted: ResumeWanted, now: float) -> bool:
        """Give our socket to the connection `home`, and end this one, or return False."""
        new, client = self._machine, self._client
        assert isinstance(new, ServerConnection)
        assert client
        if not (isinstance(home, AcceptedConnection) and home.take_over(self, new, client, wanted)):
            return False
        self._machine = self._jac = self._client = None
        return True

    @property
    def _live(self) -> bool:
        """Whether there is still something to serve, which a JAC session is without its socket."""
        if isinstance(self._machine, ServerConnection):
            return not self._machine.closed
        return not self.link.stopped

    def _set_up(self, ssl: SSLContext | None, full: bool) -> None:
        if ssl:
            self.link.start_tls(Tls(ssl, None))
        self._machine = self._service.site.connection(monotonic(), full=full)
        self.link.install(self._machine, self._react)
        if self._draining:
            self._machine.drain(monotonic())

    def _react(self, now: float) -> None:
        link, machine = self.link, self._machine
        assert machine
        if self._jac:
            self._jac.react(now)
            if link.stopped:  # A detached session may have ended, or we have handed over.
                return self._closed()
        else:
            self._runner.stop_if_ended()
            if isinstance(machine, HttpServer):
                link.read_size = LARGE_READ if machine.expected > SMALL_READ else SMALL_READ
                if machine.lookup or self._cancel_lookup:
                    self._follow_lookup(machine)
            for event in machine.events():
                if isinstance(event, ResponseReply):
                    self._service.start(event, self._runner, link.rt)
                elif isinstance(event, Upgrade):
                    self._upgrade(event, now)
            if self._service.store_jobs and not isinstance(machine, ServerConnection):
                self._service.store_jobs.run_for(machine, link)
        if machine.finished:
            link.close(now)
        if link.busy != self._was_busy and (client := self.client):
            self._was_busy = not self._was_busy
            if not client.unsent(_MAX_UNSENT if self._was_busy else 0):
                link.abort(now)

    def _follow_lookup(self, http: HttpServer[ResponseReply]) -> None:
        """Start the key lookup that `http` asks for, and cancel one that it has given up on."""
        if self._cancel_lookup and http.state != "key":
            self._cancel_lookup()
            self._cancel_lookup = None
            self.link.pause(False)
        if http.lookup:
            lookup, http.lookup = http.lookup, None
            self.link.pause(True)  # A client with no valid key must not fill our memory meanwhile.
            self._cancel_lookup = look_up(self.link.rt, lookup, partial(self._key_checked, http))

    def _key_checked(self, http: HttpServer[ResponseReply], verdict: object) -> None:
        with self.link.lock:
            now, self._cancel_lookup = monotonic(), None
            self.link.pause(False)
            http.key_checked(verdict, now)
            self.link.advance(now)

    def _upgrade(self, upgrade: Upgrade, now: float) -> None:
        service, link, self._client = self._service, self.link, self.client
        assert self._client
        if server := service.site.websocket(upgrade, now):
            self._machine = server
        else:
            self._trace = service.recorder(link.rt, self._client)
            options = session_options(service, self._trace)
            self._machine = connection = ServerConnection(lambda key: upgrade.user, now, **options)
            self._jac = JacHandler(link, connection.session, service, self)
            connection.accept(upgrade, now)
        link.install(self._machine, self._react)
        if self._draining and self._jac:
            self._jac.shut_down(now, wait=True)
        elif self._draining and server:
            server.drain(now)
        self._react(now)

    def _closed(self) -> None:
        if client := self.client:
            if self._live:
                client.unsent(0)
            else:
                client.leave()
        self._on_close(self, None)
