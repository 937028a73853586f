"""One connection that a server has accepted."""

import socket
from collections.abc import Callable
from functools import partial
from ssl import SSLContext
from time import monotonic

from jac_bindings._driver.jac.server import JacHandler, session_options
from jac_bindings._driver.net.link import SocketLink
from jac_bindings._driver.net.tls import Tls
from jac_bindings._driver.responses.server import HttpHandler, HttpSite, SocketHandler
from jac_bindings._driver.runtime.base import Runtime
from jac_proto.http.auth import Keys
from jac_proto.http.gate import Guest
from jac_proto.http.server import Upgrade
from jac_proto.limits import KIB
from jac_proto.responses.server import SocketServer
from jac_proto.session.server_connection import ServerConnection

_WRITE = 512 * KIB  # About the most that waits for a peer before its model and files are paused.


class Accepted:
    """It speaks HTTP, and once it has upgraded, JAC or the Responses API's WebSocket mode."""

    __slots__ = (
        "_draining",
        "_guest",
        "_handler",
        "_on_close",
        "_site",
        "_stalled",
        "_upgraded",
        "link",
    )

    def __init__(self, rt: Runtime, site: HttpSite, on_close: Callable[["Accepted"], None]) -> None:
        self.link = SocketLink(rt, site.service.limits)
        self._site = site
        self._on_close = on_close
        self._draining = self._stalled = False
        self._upgraded: ServerConnection | SocketServer | None = None
        self._guest: Guest | None = None
        self._handler: HttpHandler | JacHandler | SocketHandler | None = None

    @property
    def guest(self) -> Guest | None:
        """Who last showed a valid key here."""
        handler = self._handler
        return handler.http.guest if isinstance(handler, HttpHandler) else self._guest

    @property
    def known(self) -> bool:
        """Whether it has shown a valid key. The lobby reads this without the link's lock."""
        return self.guest is not None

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

    def check_again(self, keys: Keys) -> None:
        """End the connection unless its key still names its user."""
        with self.link.lock:
            now, guest = monotonic(), self.guest
            if isinstance(self._handler, HttpHandler) and self._handler.http.state == "key":
                self.link.abort(now)  # The old key function has yet to answer.
            elif guest and keys(guest.key) != guest.user and not self.link.stopped:
                self._site.core.gate.refused(guest.user, "key_revoked")
                if isinstance(self._handler, JacHandler):
                    self._handler.drain(now, wait=False, why="the API key is no longer valid")
                else:
                    self.link.abort(now)

    def _set_up(self, ssl: SSLContext | None, full: bool) -> None:
        link = self.link
        link.on_stop = self._closed
        if ssl:
            link.tls = Tls(ssl, None)
        self._handler = HttpHandler(link, self._site, self._upgrade)
        self._handler.http.full = full
        link.install(self._handler.http, self._react)
        if self._draining:
            link.close(monotonic())

    def _react(self, now: float) -> None:
        assert self._handler
        link = self.link
        self._handler.react(now)
        if self._upgraded and self._upgraded.finished:
            link.close(now)
        if link.busy != self._stalled and (guest := self.guest):
            self._stalled = not self._stalled
            if not guest.unsent(_WRITE * self._stalled):
                link.abort(now)

    def _closed(self) -> None:
        if guest := self.guest:
            guest.leave()
        self._on_close(self)

    def _upgrade(self, upgrade: Upgrade, now: float) -> None:
        service, link, self._guest = self._site.service, self.link, self.guest
        assert self._guest
        if server := self._site.core.websocket(upgrade, now):
            self._upgraded, self._handler = server, SocketHandler(link, self._site, server)
        else:
            options = session_options(service, service.recorder(link.rt, self._guest))
            self._upgraded = connection = ServerConnection(lambda key: upgrade.user, now, **options)
            self._handler = JacHandler(link, connection.session, service)
            connection.receive_data(upgrade.data, now)
        link.install(self._upgraded, self._react)
        self._react(now)
