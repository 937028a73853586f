"""Opens a client's connection: TCP, then any proxy, then any TLS."""

import functools
import os
import socket
import ssl
from time import monotonic

from jac_bindings._driver.link import Link
from jac_bindings._driver.runtime import Runtime
from jac_bindings._driver.tls import Tls
from jac_bindings._driver.workers import run_blocking
from jac_proto.errors import ConnectionLost
from jac_proto.http.proxy import Tunnel, choose_proxy
from jac_proto.http.url import Url
from jac_proto.limits import Limits


async def dial(rt: Runtime, url: Url, context: ssl.SSLContext | None, limits: Limits) -> Link:
    """A link to `url`, ready for a machine. Raises ConnectionLost or HandshakeError."""
    proxy = choose_proxy(url, os.environ)
    host, port = (proxy.host, proxy.port) if proxy else (url.host, url.port)
    if url.secure and context is None:
        context = await run_blocking(rt, _default_context)
    deadline = monotonic() + limits.connect_timeout
    link = Link(rt, limits)
    try:
        await link.open(await _connect(rt, host, port, limits.connect_timeout))
    except (OSError, UnicodeError) as error:
        why = getattr(error, "strerror", None) or error
        whom = "the proxy " if proxy else ""
        raise ConnectionLost(f"cannot connect to {whom}{host}:{port}: {why}") from None
    try:
        if proxy:
            tunnel = Tunnel(proxy, url, monotonic(), limits)
            with link.lock:
                link.install(tunnel)
                link.advance(monotonic())
            await link.wait(lambda: tunnel.done or tunnel.cause)
            if tunnel.cause:
                raise tunnel.cause
        if url.secure and context:
            with link.lock:
                link.tls = tls = Tls(context, url.host)
                link.advance(monotonic())
            await link.wait(lambda: tls.ready or tls.ended or link.stopped, deadline)
            if not tls.ready:
                raise tls.error or ConnectionLost(f"{url.authority} did not complete TLS")
    except BaseException:
        with link.lock:
            link.abort(monotonic())
        raise
    return link


async def _connect(rt: Runtime, host: str, port: int, timeout: float) -> socket.socket:
    # Name lookup blocks on every runtime, so the whole call goes to a thread.
    holder = _Holder()
    try:
        await run_blocking(rt, lambda: holder.put(socket.create_connection((host, port), timeout)))
        return holder.sockets.pop()
    finally:
        holder.close()


class _Holder:
    """Closes a socket that arrives when its caller has been cancelled."""

    def __init__(self) -> None:
        self.sockets: list[socket.socket] = []
        self._closed = False

    def put(self, sock: socket.socket) -> None:
        self.sockets.append(sock)
        if self._closed:
            sock.close()

    def close(self) -> None:
        self._closed = True
        for sock in self.sockets:
            sock.close()


@functools.cache
def _default_context() -> ssl.SSLContext:
    return ssl.create_default_context()
