"""A listening server, written once for every runtime: accepting, admitting and shutting down."""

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

from jac_bindings._driver.net.keepalive import enable_keepalive
from jac_bindings._driver.runtime.base import Event, Runtime, log, run_sync
from jac_bindings._driver.work.callbacks import delivered
from jac_proto.errors import LocalProtocolError
from jac_proto.http.lobby import POLL_INTERVAL, Lobby
from jac_proto.http.url import Url
from jac_proto.model import Model

# The server's parts load when one is made, since a client should not pay for their imports.
if TYPE_CHECKING:
    from jac_bindings._driver.server.accepted import Accepted
    from jac_bindings._driver.service.keys import FixedKeys
    from jac_bindings._driver.service.settings import ServiceOptions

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
        from jac_bindings._driver.responses.server import HttpSite
        from jac_bindings._driver.service.settings import Service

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
        from jac_bindings._driver.server.accepted import Accepted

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
