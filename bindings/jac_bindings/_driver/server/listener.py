"""A listening server, written once for every runtime: accepting, admitting and shutting down.

One connection that a server has accepted.
"""

from __future__ import annotations

import contextlib
import errno
import math
import socket
import sys
import threading
from collections.abc import Callable
from functools import partial
from ssl import SSLContext
from time import monotonic
from typing import TYPE_CHECKING, ClassVar, Self, Unpack

from jac_bindings._driver.callbacks import delivered
from jac_bindings._driver.link import SocketLink, enable_keepalive
from jac_bindings._driver.runtime.base import Event, Runtime, log, run_sync
from jac_bindings._driver.server.jac import JacHandler, session_options
from jac_bindings._driver.server.responses import HttpHandler, HttpSite, SocketHandler
from jac_bindings._driver.tls import Tls
from jac_proto._transport.http.admission import AuthenticatedClient
from jac_proto._transport.http.credentials import Keys
from jac_proto._transport.http.lobby import POLL_INTERVAL, Lobby
from jac_proto._transport.http.server import Upgrade
from jac_proto._transport.http.url import Url
from jac_proto.errors import LocalProtocolError
from jac_proto.limits import KIB
from jac_proto.model import Model
from jac_proto.responses.server import SocketServer
from jac_proto.session.server import ServerConnection

if TYPE_CHECKING:
    from jac_bindings._driver.server.service import FixedKeys, ServiceOptions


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

    def __init__(self, rt: Runtime, site: HttpSite, on_close: Callable[[Accepted], None]) -> None:
        self.link = SocketLink(rt, site.service.limits)
        self._site = site
        self._on_close = on_close
        self._draining = self._stalled = False
        self._upgraded: ServerConnection | SocketServer | None = None
        self._guest: AuthenticatedClient | None = None
        self._handler: HttpHandler | JacHandler | SocketHandler | None = None

    @property
    def guest(self) -> AuthenticatedClient | None:
        """Who last showed a valid key here."""
        handler = self._handler
        return handler.http.client if isinstance(handler, HttpHandler) else self._guest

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


# The server's parts load when one is made, since a client should not pay for their imports.

_BACKLOG = 2048
_GRACEFUL_SHARE = 0.8  # Of `close_timeout`. The rest is for interrupting what has not finished.


class BaseServer:
    """Serves JAC and the Responses API on one port. A subclass names its `runtime`."""

    runtime: ClassVar[type[Runtime]]

    def __init__(
        self,
        model: Model,
        host: str = "127.0.0.1",
        port: int = 0,
        *,
        ssl: SSLContext | None = None,
        **options: Unpack[ServiceOptions],
    ) -> None:
        from jac_bindings._driver.server.responses import HttpSite
        from jac_bindings._driver.server.service import Service

        self.service = Service(model, self.runtime.blocking, **options)
        self.host = host
        self.port = port
        """Once the server is open, the port that it got."""
        self.ssl = ssl
        """The TLS context for new connections. Replace it to change the certificate."""
        self._site = HttpSite(self.service)
        self._rt: Runtime | None = None
        self._stop_accepting: Callable[[], object] | None = None
        self._closing = self._closed = False
        self._lock = threading.Lock()
        self._lobby: Lobby[Accepted] = Lobby(self.service.limits)
        self._waiters: list[Event] = []

    def __repr__(self) -> str:
        return f"<Server {self.url}>"

    @property
    def key(self) -> str | None:
        """The API key, if there is just one. A server that was given none has made this one."""
        return self.service.keys.key

    @property
    def url(self) -> str:
        """The base URL for the Responses API."""
        return Url("https" if self.ssl else "http", self.host, self.port).origin

    @property
    def ws_url(self) -> str:
        """The base URL for JAC."""
        return "ws" + self.url.removeprefix("http")

    def replace_keys(self, keys: FixedKeys) -> None:
        """Take these keys from now on, and end each connection whose key has gone or changed hands.

        On asyncio or trio, call it from the server's loop. Bad keys raise, and change nothing.
        """
        fixed = self.service.keys.replace(keys)
        for client in self._snapshot():
            client.check_again(fixed)

    async def _open(self) -> Self:
        if self._rt or self._closing:
            raise LocalProtocolError("a server can be opened only once")
        self._listener = listener = _listen(self.host, self.port)
        self.port = listener.getsockname()[1]
        # The program may have raised its limit since it made the server.
        self._lobby = Lobby(self.service.limits, _descriptor_limit())
        self._rt = rt = self.runtime()
        self.service.records.run_on(rt)
        self._stop_accepting = rt.spawn(partial(self._accept, rt, listener))
        return self

    async def _accept(self, rt: Runtime, listener: socket.socket) -> None:
        with listener:  # Except on Linux, only closing it refuses new clients.
            while True:
                try:
                    await self._admit(rt, await rt.accept(listener))
                except (OSError, RuntimeError) as error:  # No descriptor, or no thread.
                    if getattr(error, "errno", None) != errno.ECONNABORTED and not self._closing:
                        log.warning("cannot accept a connection: %s", error)
                        await rt.sleep_until(monotonic() + 1)
                    await rt.checkpoint()

    async def _admit(self, rt: Runtime, sock: socket.socket) -> None:

        client = Accepted(rt, self._site, self._forget)
        try:
            enable_keepalive(sock)
            await self._make_room(rt)
            with self._lock:
                full = not self._lobby.enter(client, monotonic())
            rt.spawn(partial(client.open, sock, self.ssl, full))
        except BaseException:
            self._forget(client)
            sock.close()
            raise

    async def _make_room(self, rt: Runtime) -> None:
        """Wait until the lobby has room, and close the connections that it gives up on."""
        while True:
            with self._lock:
                oldest = self._lobby.make_room(now := monotonic())
                crowded, closed = self._lobby.crowded, self._lobby.report(now)
            if closed:
                log.warning("closed %d connections that showed no key, to let others in", closed)
            if oldest:
                oldest.link.drop()
            if not crowded:
                return
            if not oldest:
                await rt.sleep_until(monotonic() + POLL_INTERVAL)

    def _forget(self, client: Accepted) -> None:
        with self._lock:
            self._lobby.leave(client)
            if self._closing and not self._lobby.clients:
                self._wake_waiters()

    def _wake_waiters(self) -> None:
        while self._waiters:
            self._waiters.pop().set()

    async def _until(self, ready: Callable[[], bool], deadline: float | None = None) -> None:
        while self._rt and (deadline is None or monotonic() < deadline):
            with self._lock:
                if ready():
                    return
                self._waiters.append(event := self._rt.event())
            await event.wait(deadline)

    async def _close(self) -> None:
        if self._rt and self._rt.inherited:  # A forked child would shut its parent's sockets down.
            return
        await self._shut_down()
        if self._rt:
            await delivered(self._rt)

    async def _shut_down(self) -> None:
        with self._lock:
            rt, closing, self._closing = self._rt, self._closing, True
        if closing or not rt or not self._stop_accepting:
            return await self._until(lambda: self._closed)
        timeout, start = self.service.limits.close_timeout, monotonic()
        with contextlib.suppress(OSError):  # Refuses new clients at once, and wakes a thread.
            self._listener.shutdown(socket.SHUT_RDWR)
        self._stop_accepting()
        try:
            with rt.shield():
                for wait, share in ((True, _GRACEFUL_SHARE), (False, 1)):
                    for client in self._snapshot():
                        client.drain(wait)
                    await self._until(lambda: not self._lobby.clients, start + share * timeout)
        finally:
            for client in self._snapshot():
                client.link.drop()
            self.service.model.close(rt)
            try:
                await rt.join(monotonic() + timeout)
            finally:
                self._listener.close()
                with self._lock:
                    self._closed = True
                    self._wake_waiters()

    def _snapshot(self) -> list[Accepted]:
        with self._lock:
            return list(self._lobby.clients)


def _descriptor_limit() -> float:
    if sys.platform == "win32":
        return math.inf
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return math.inf if limit == resource.RLIM_INFINITY else limit


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError, UnicodeError) as error:
        why = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
        raise OSError(f"cannot listen on {host}:{port}: {why}") from None
    listener.setblocking(False)
    return listener


class AsyncServer(BaseServer):
    """A server for asyncio or trio. It listens inside `async with`, or from `open` to `close`."""

    async def open(self) -> Self:
        """Start to listen."""
        return await self._open()

    async def wait(self) -> None:
        """Serve until another task closes the server."""
        await self._until(lambda: self._closed)

    async def close(self) -> None:
        """Stop listening, give running work `close_timeout` to finish, and interrupt the rest."""
        await self._close()

    __aenter__ = open

    async def __aexit__(self, *error: object) -> None:
        await self._close()


class SyncServer(BaseServer):
    """A server on threads. It listens inside `with`, or from `open` to `close`."""

    def open(self) -> Self:
        """Start to listen."""
        return run_sync(self._open())

    def wait(self) -> None:
        """Serve until another thread closes the server."""
        run_sync(self._until(lambda: self._closed))

    def close(self) -> None:
        """Stop listening, give running work `close_timeout` to finish, and interrupt the rest."""
        run_sync(self._close())

    __enter__ = open

    def __exit__(self, *error: object) -> None:
        self.close()
