"""One connection that a server has accepted."""

from __future__ import annotations

import socket
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from jac_bindings._driver.jac.server import JacHandler, session_options
from jac_bindings._driver.net.link import Link
from jac_bindings._driver.net.tls import Tls
from jac_bindings._driver.responses.server import HttpHandler
from jac_bindings._driver.runtime.base import Runtime
from jac_proto.http.refusal import Refusal
from jac_proto.http.server import HttpServer
from jac_proto.session.connection import ServerConnection

if TYPE_CHECKING:
    from jac_bindings._driver.server.listener import BaseServer


class Accepted:
    """It speaks HTTP, and JAC once it has upgraded."""

    def __init__(self, server: BaseServer, rt: Runtime) -> None:
        self.link = Link(rt, server.service.limits)
        self.accepted_at = monotonic()
        self._server = server
        self._handler: HttpHandler | JacHandler | None = None

    @property
    def known(self) -> bool:
        """Whether it has shown a valid key and is being served."""
        machine = self.link.machine
        if isinstance(machine, HttpServer):
            return machine.state in ("body", "answering")
        return isinstance(machine, ServerConnection) and not machine.finished

    async def open(self, sock: socket.socket, refuse: bool) -> None:
        """Take over `sock`."""
        try:
            await self.link.open(sock, partial(self._set_up, refuse))
        except OSError:  # It has left already.
            self._server._forget(self)

    def drain(self, wait: bool) -> None:
        """Close once the work in hand is finished, or without `wait` at once."""
        with self.link.lock:
            now = monotonic()
            if isinstance(self._handler, JacHandler):
                self._handler.drain(now, wait=wait)
            elif self._handler and wait:
                self._handler.drain(now)
            elif self._handler:
                self.link.abort(now)

    def abort(self) -> None:
        """Close the socket."""
        with self.link.lock:
            if self.link.opened:
                self.link.abort(monotonic())

    def _set_up(self, refuse: bool) -> None:
        server, link, now = self._server, self.link, monotonic()
        link.on_stop = partial(server._forget, self)
        if server._ssl:
            link.tls = Tls(server._ssl, None)
        if refuse:
            refusal = Refusal(server.service.limits, now)
            link.install(refusal, lambda now: link.close(now) if refusal.done else None)
        else:
            self._handler = server._site.handle(link, self._upgrade)
        if server._closing:
            link.close(now)

    def _upgrade(self, data: bytes, now: float) -> None:
        service, link = self._server.service, self.link
        authenticate, trace = service.admit(link.rt)
        connection = ServerConnection(authenticate, now, **session_options(service, trace))
        self._handler = handler = JacHandler(link, connection, service)

        def react(now: float) -> None:
            handler.react(now)
            if connection.finished:
                link.close(now)

        connection.receive_data(data, now)
        link.install(connection, react)
        react(now)
