"""A listening server, written once for every runtime: accepting, making room and shutting down.

Each binding imports this module, even in a program that is only a client. So the rest of the server
is imported when one is made.
"""

from __future__ import annotations

import contextlib
import errno
import math
import os
import socket
import sys
import threading
from collections.abc import Callable
from functools import partial
from ssl import SSLContext
from time import monotonic
from typing import TYPE_CHECKING, ClassVar, Self, Unpack, cast

from jac_bindings._driver.callbacks import delivered
from jac_bindings._driver.link import enable_keepalive
from jac_bindings._driver.runtime.base import Event, Runtime, log, run_sync
from jac_bindings._driver.server.sockets import BACKLOG, listen_tcp, listen_unix
from jac_proto._transport.http.lobby import POLL_INTERVAL, Lobby
from jac_proto._transport.http.url import Url
from jac_proto.errors import LocalProtocolError
from jac_proto.model import Model

if TYPE_CHECKING:
    from jac_bindings._driver.server.connection import AcceptedConnection
    from jac_bindings._driver.server.service import FixedKeys, ServiceOptions


# Running work gets this share of `close_timeout` to finish. The rest of the time is for
# interrupting what has not.
_GRACEFUL_SHARE = 0.8
_LONGEST_DRAIN = 30 * 86_400.0  # A thread cannot be told to wait for `math.inf` seconds.
_LAST_ACCEPT = 0.2  # Seconds to wait for `accept` to fail, on systems where it never will.
_LAST_POLL = 0.1  # Within these seconds, the stream of a background response notices its end.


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
        unix: str | os.PathLike[str] | None = None,
        **options: Unpack[ServiceOptions],
    ) -> None:
        """Set up a server for JAC and the Responses API on one port.

        It listens inside `with` (`async with` on asyncio and trio), or from `open()` to `close()`.
        `jac_bindings.options.ServiceOptions` says more about each keyword.

        Args:
            model: A generator function that takes one `ModelRequest` and yields the reply. A plain
                one runs in a worker thread, and an async one needs asyncio or trio.
            host: The address to listen on. The default can be reached only from this machine.
            port: The port to listen on. With 0, the system chooses a free one.
            ssl: The `SSLContext` for TLS. Without it, connections are not encrypted.
            unix: The path of a Unix socket to listen on, in place of `host` and `port`. Only this
                account can connect to it, and it is removed when the server closes.

        Keyword Args:
            keys (str | Mapping | Callable): One key, each user's key or keys, or a plain or async
                function from a key to its user's name. Without it, the server makes `key`.
            origins (Iterable[str]): The origins whose web pages may use the server.
            on_record (Callable): Called with the `AccessRecord` of each turn, response, transfer
                and refusal.
            files (str | PathLike | Inbox): The folder that holds each user's uploads, or an inbox
                of your own. Without it, every upload is refused.
            accept_file (Callable): Decides on each upload's `Offer`. Only True accepts it.
            on_transfer (Callable): Called with each file event.
            window (Callable): Makes each session's flow-control policy for uploads.
            caps (Iterable[str]): JAC capabilities of your own.
            on_extension (Callable): Called with each JAC message of an unknown type, and its
                `Peer`.
            model_name (str | Sequence[str]): The name or names that `GET /v1/models` lists. By
                default they are the model's `names`, or else its name.
            store (str | PathLike): Where stored responses are kept: the path of a SQLite file, a
                `postgresql://` URL, or `memory` (the default).
            traces (str | PathLike): A folder in which to record each JAC session.
            trace_files (bool): Record the bytes of files in the traces too.
            limits (Limits): The server's sizes, counts and timeouts.

        Raises:
            LocalProtocolError: The model, a key, an origin or a callback is not usable, such as an
                async function on threads.
            StoreError: The `store` cannot be opened, is damaged or has a later version.
            TypeError: An option is unknown.
        """
        from jac_bindings._driver.server.service import Service

        self.service = Service(model, self.runtime.blocking, **options)
        self.unix = None if unix is None else os.fspath(unix)
        """The path of the Unix socket, if the server listens on one."""
        self.host = host
        """The address on which the server listens."""
        self.port = port
        """The port. Once the server is open, it is the one that the system gave."""
        self.ssl = ssl
        """The TLS context for new connections. Set it to change the certificate."""
        self._rt: Runtime | None = None
        self._stop_accepting: Callable[[], object] | None = None
        self._remove_path: Callable[[], None] | None = None
        self._closing = self._closed = False
        self._lock = threading.Lock()
        self._lobby: Lobby[AcceptedConnection] = Lobby(self.service.limits)
        self._waiters: list[Event] = []

    def __repr__(self) -> str:
        return f"<Server {self.url}>"

    @property
    def key(self) -> str | None:
        """The API key, if there is just one. A server that was given no `keys` has made it."""
        return self.service.keys.key

    @property
    def url(self) -> str:
        """The base URL for the Responses API, such as `http://127.0.0.1:8000`."""
        scheme = "https" if self.ssl else "http"
        return f"{scheme}://localhost" if self.unix else Url(scheme, self.host, self.port).origin

    @property
    def ws_url(self) -> str:
        """The base URL for JAC, such as `ws://127.0.0.1:8000`."""
        return "ws" + self.url.removeprefix("http")

    def replace_keys(self, keys: FixedKeys) -> None:
        """Use other keys from now on, and end each connection that they no longer admit.

        A connection ends if its key is gone or now names another user. On asyncio or trio, call
        this from the server's event loop.

        Args:
            keys: One key, or each user's key or keys.

        Raises:
            LocalProtocolError: A key or a user's name is not valid. Nothing is changed then.
        """
        fixed = self.service.keys.replace(keys)
        # A connection that has yet to be checked may resume a session that has been. The second
        # pass finds its key there.
        for _ in range(2):
            for client in self._snapshot():
                client.check_again(fixed)

    async def _open(self) -> Self:
        if self._rt or self._closing:
            raise LocalProtocolError("a server can be opened only once")
        if self.unix is None:
            self._listener = listener = listen_tcp(self.host, self.port)
            self.port = listener.getsockname()[1]
        else:
            listener, self._remove_path = listen_unix(self.unix)
            self._listener = listener
        # The program may have raised its limit since it made the server.
        self._lobby = Lobby(self.service.limits, _descriptor_limit())
        self._rt = rt = self.runtime()
        self.service.records.run_on(rt)
        if self.service.store_jobs:
            self.service.store_jobs.sweep_soon()
        self._stop_accepting = rt.spawn(partial(self._accept, rt, listener))
        return self

    async def _accept(self, rt: Runtime, listener: socket.socket) -> None:
        # Except on Linux, `shutdown` does not refuse new clients, and only closing the socket does.
        with listener:
            while True:
                try:
                    await self._admit(rt, await rt.accept(listener))
                # The process is out of descriptors or threads.
                except (OSError, RuntimeError) as error:
                    if self._closing:
                        break
                    if getattr(error, "errno", None) != errno.ECONNABORTED:
                        log.warning("cannot accept a connection: %s", error)
                        await rt.sleep_until(monotonic() + 1)
                    await rt.checkpoint()
        with self._lock:
            self._stop_accepting = None
            self._wake_waiters()

    async def _stop_listening(self, rt: Runtime) -> None:
        """Refuse new clients, and admit those that have already connected.

        Such a client may have sent its request, so neither it nor a proxy would dare to repeat it.
        """
        arrived: list[socket.socket] = []
        with contextlib.suppress(OSError):
            while len(arrived) < BACKLOG:
                arrived.append(self._listener.accept()[0])
        # This resets whoever is still in the queue. On Linux it also makes `accept` fail.
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        for sock in arrived:
            with contextlib.suppress(OSError, RuntimeError):
                await self._admit(rt, sock)
        # Cancelling `_accept` could lose a socket that it has just been given.
        await self._until(lambda: not self._stop_accepting, monotonic() + _LAST_ACCEPT)

    async def _admit(self, rt: Runtime, sock: socket.socket) -> None:
        from jac_bindings._driver.server.connection import AcceptedConnection

        client = AcceptedConnection(rt, self.service, self._forget)
        try:
            enable_keepalive(sock)
            if not self._closing:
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

    def _forget(self, client: AcceptedConnection, heir: AcceptedConnection | None = None) -> None:
        with self._lock:
            self._lobby.leave(client)
            if heir and heir not in self._lobby.clients:
                self._lobby.enter(heir, monotonic())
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

    async def _close(self, drain: float | None = None) -> None:
        if self._rt and self._rt.inherited:  # A forked child would shut its parent's sockets down.
            return
        await self._shut_down(drain)
        if self._rt:
            await delivered(self._rt)

    async def _shut_down(self, drain: float | None) -> None:
        with self._lock:
            rt, closing, self._closing = self._rt, self._closing, True
            stop_accepting = self._stop_accepting
        if closing or not rt or not stop_accepting:
            return await self._until(lambda: self._closed)
        service, timeout = self.service, self.service.limits.close_timeout
        drain = _GRACEFUL_SHARE * timeout if drain is None else min(drain, _LONGEST_DRAIN)
        finish_by = monotonic() + drain
        close_by = finish_by + (1 - _GRACEFUL_SHARE) * timeout
        if self._remove_path:
            self._remove_path()
        try:
            with rt.shield():
                try:
                    await self._stop_listening(rt)
                finally:
                    stop_accepting()
                await self._drain(True, finish_by)
                await service.background.wait(rt, finish_by)
                # Background responses fail first, so that their streams can still say so.
                if service.background.shut_down(rt):
                    halfway = (finish_by + close_by) / 2
                    await service.background.wait(rt, halfway)
                    await self._drain(True, min(halfway, monotonic() + _LAST_POLL))
                await self._drain(False, close_by)
        finally:
            for client in self._snapshot():
                client.drop()
            try:
                with rt.shield():
                    await service.close(rt, min(close_by, monotonic() + timeout))
                await rt.join(monotonic() + timeout)
            finally:
                self._listener.close()
                with self._lock:
                    self._closed = True
                    self._wake_waiters()

    async def _drain(self, wait: bool, deadline: float) -> None:
        """Ask each connection to close, and wait until all have, or until `deadline`."""
        for client in self._snapshot():
            client.drain(wait)
        await self._until(lambda: not self._lobby.clients, deadline)

    def _snapshot(self) -> list[AcceptedConnection]:
        """Return the open connections, and those whose JAC sessions wait for their clients."""
        with self._lock:
            owners = cast("list[AcceptedConnection]", self.service.sessions.owners())
            return list(self._lobby.clients.union(owners))


class AsyncServer(BaseServer):
    """A server for asyncio or trio. It listens inside `async with`, or from `open` to `close`."""

    async def open(self) -> Self:
        """Start to listen, and return this server.

        Raises:
            OSError: The address cannot be listened on.
            LocalProtocolError: The server has been opened or closed before.
        """
        return await self._open()

    async def wait(self) -> None:
        """Wait until another task closes the server. Cancelling this leaves the server open."""
        await self._until(lambda: self._closed)

    async def close(self, drain: float | None = None) -> None:
        """Stop listening, give running work up to `close_timeout`, and interrupt the rest.

        It is harmless if repeated. The server closes even if this call is cancelled, but running
        work may then be interrupted sooner.

        Args:
            drain: The seconds to give running work in place of `close_timeout`.
        """
        await self._close(drain)

    __aenter__ = open

    async def __aexit__(self, *error: object) -> None:
        await self._close()


class SyncServer(BaseServer):
    """A server on threads. It listens inside `with`, or from `open` to `close`."""

    def open(self) -> Self:
        """Start to listen, and return this server.

        Raises:
            OSError: The address cannot be listened on.
            LocalProtocolError: The server has been opened or closed before.
        """
        return run_sync(self._open())

    def wait(self) -> None:
        """Wait until another thread closes the server. Ctrl-C ends the wait, and leaves it open."""
        run_sync(self._until(lambda: self._closed))

    def close(self, drain: float | None = None) -> None:
        """Stop listening, give running work up to `close_timeout`, and interrupt the rest.

        It is harmless if repeated. After Ctrl-C the server still closes, but running work is
        interrupted at once.

        Args:
            drain: The seconds to give running work in place of `close_timeout`.
        """
        run_sync(self._close(drain))

    __enter__ = open

    def __exit__(self, *error: object) -> None:
        self.close()


def _descriptor_limit() -> float:
    if sys.platform == "win32":
        return math.inf
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return math.inf if limit == resource.RLIM_INFINITY else limit
