"""One connection that a server has accepted."""

import socket
from collections.abc import Callable
from functools import partial
from ssl import SSLContext
from time import monotonic

from jac_bindings._driver.jac.server import JacHandler, session_options
from jac_bindings._driver.net.link import Link
from jac_bindings._driver.net.tls import Tls
from jac_bindings._driver.responses.server import HttpHandler, HttpSite
from jac_bindings._driver.runtime.base import Runtime
from jac_proto.http.server import HttpServer
from jac_proto.session.connection import ServerConnection


class Accepted:
    """It speaks HTTP, and JAC once it has upgraded."""

    def __init__(self, rt: Runtime, site: HttpSite, on_close: Callable[["Accepted"], None]) -> None:
        self.link = Link(rt, site.service.limits)
        self._site = site
        self._on_close = on_close
        self._draining = False
        self._handler: HttpHandler | JacHandler | None = None

    @property
    def known(self) -> bool:
        """Whether it has shown a valid key and is being served."""
        machine = self.link.machine
        if isinstance(machine, HttpServer):
            return machine.state in ("body", "answering")
        return isinstance(machine, ServerConnection) and not machine.finished

    async def open(self, sock: socket.socket, ssl: SSLContext | None, full: bool) -> None:
        """Take over `sock`. If the server is `full`, only to say so."""
        try:
            await self.link.open(sock, partial(self._set_up, ssl, full))
        except OSError:  # It has left already.
            self._on_close(self)

    def drain(self, wait: bool) -> None:
        """Close once the work in hand is finished, or without `wait` at once."""
        with self.link.lock:
            now, self._draining = monotonic(), True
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

    def _set_up(self, ssl: SSLContext | None, full: bool) -> None:
        link = self.link
        link.on_stop = partial(self._on_close, self)
        if ssl:
            link.tls = Tls(ssl, None)
        self._handler = HttpHandler(link, self._site, self._upgrade)
        self._handler.http.full = full
        if self._draining:
            link.close(monotonic())

    def _upgrade(self, data: bytes, now: float) -> None:
        service, link = self._site.service, self.link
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
