"""What either client does before it can speak: open a connection, and get the current API key.

A connection is built in layers. TCP comes first, then the tunnel through any proxy, and then any
TLS. All three share one deadline, `connect_timeout`.
"""

import contextlib
import inspect
import os
import socket
import ssl
import threading
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from time import monotonic
from typing import TypeAlias

from jac_bindings._driver.link import SocketLink, enable_keepalive
from jac_bindings._driver.runtime.base import Runtime, awaited, needs_a_loop
from jac_bindings._driver.runtime.workers import TaskCall, run_blocking
from jac_bindings._driver.tls import Tls
from jac_proto._transport.http.credentials import user_headers
from jac_proto._transport.http.proxy import Proxy, Tunnel
from jac_proto._transport.http.url import Url
from jac_proto.errors import ConnectionLost, LocalProtocolError
from jac_proto.limits import Limits
from jac_proto.tools.signature import is_async

ApiKey: TypeAlias = str | Callable[[], str | Awaitable[str]] | None
"""An API key, or a plain or async function that returns the current one.

A function is called for each JAC connection and each Responses request, so it can return a key that
changes. A plain function may block, since on an event loop it is called in a thread.
"""

Dial: TypeAlias = Callable[[str, int], socket.socket | Awaitable[socket.socket]]
"""A plain or async function from the URL's host and port to a connected socket, which we close.

It takes the place of name lookup, connecting and any proxy. TLS still follows if the URL asks for
it. A plain function is called in a thread, so it may block.
"""

_ASYNC_DIAL = "an async dial function"
_ASYNC_KEY = "an async api_key function"


async def open_link(
    rt: Runtime,
    url: Url,
    context: ssl.SSLContext | None,
    limits: Limits,
    proxy: Proxy | None,
    dial: Dial | None,
) -> SocketLink:
    """Open a link to `url` that is ready for a machine.

    The link is tunnelled through any `proxy`. If that forwards requests instead, the link ends at
    the proxy, and the machine must be given it too.

    Raises:
        ConnectionLost: The server or the proxy could not be reached in time.
        HandshakeError: The proxy refused the tunnel, or TLS failed.
    """
    host, port = (proxy.host, proxy.port) if proxy else (url.host, url.port)
    if url.secure and context is None:
        context = _default_tls.context or await run_blocking(rt, _default_tls.load)
    started = monotonic()
    deadline = started + limits.connect_timeout
    late = limits.exceeded("connect_timeout")
    link = SocketLink(rt, limits)
    try:
        await link.open(await _socket(rt, dial, host, port, deadline))
    except (OSError, UnicodeError) as error:
        why = getattr(error, "strerror", None) or (late if type(error) is TimeoutError else error)
        whom = "the proxy " if proxy else ""
        raise ConnectionLost(f"cannot connect to {whom}{host}:{port}: {why}") from None
    try:
        if proxy and not proxy.forwards:
            tunnel = Tunnel(proxy, url, started, limits)
            link.start(tunnel)
            await link.wait(lambda: tunnel.done or tunnel.cause)
            if tunnel.cause:
                raise tunnel.cause
        if url.secure and context:
            with link.lock:
                link.start_tls(tls := Tls(context, url.host))
                link.advance(monotonic())
            if not await link.wait(lambda: tls.ready or tls.ended or link.stopped, deadline):
                raise ConnectionLost(f"{url.authority} did not complete TLS: {late}")
            if not tls.ready:
                raise tls.error or ConnectionLost(f"{url.authority} did not complete TLS")
    except BaseException:
        link.drop()
        raise
    return link


def check_credentials(
    url: Url,
    api_key: ApiKey,
    headers: Mapping[str, str] | None,
    allow_cleartext: bool,
    blocking: bool = False,
    dial: Dial | None = None,
) -> None:
    """Raise at set-up if the key or headers cannot go to `url`, or a function cannot be called."""
    if blocking and callable(api_key) and is_async(api_key):
        raise needs_a_loop(_ASYNC_KEY)
    if dial is not None and not callable(dial):
        raise LocalProtocolError(f"dial must be a function, not {type(dial).__name__}")
    if blocking and dial and is_async(dial):
        raise needs_a_loop(_ASYNC_DIAL)
    user_headers(url, "any" if callable(api_key) else api_key, headers, allow_cleartext)


async def current_key(rt: Runtime, api_key: ApiKey, background: bool = False) -> str | None:
    """Return the key to use now.

    A plain function may block, so on a loop it gets a thread. It also gets one if the caller is a
    `background` task, which must end when it is cancelled.
    """
    if not callable(api_key):
        return api_key
    here = is_async(api_key) or (rt.blocking and not background)
    key = api_key() if here else await run_blocking(rt, api_key)
    if inspect.isawaitable(key):
        key = await awaited(rt, key, _ASYNC_KEY)
    if not (isinstance(key, str) and key):
        raise LocalProtocolError("the api_key function must return a str that is not empty")
    return key


async def _socket(
    rt: Runtime, dial: Dial | None, host: str, port: int, deadline: float
) -> socket.socket:
    """Return a connected socket. Raises OSError, which is a TimeoutError at `deadline`."""
    made: object
    if dial and is_async(dial):
        made = dial(host, port)
    else:  # Name lookup blocks on every runtime and takes no timeout, so connecting gets a thread.
        connect = partial(dial, host, port) if dial else partial(_connect, host, port, deadline)
        made = await run_blocking(rt, connect, deadline, _discard)
    if inspect.isawaitable(pending := made):
        made = await TaskCall(rt, lambda: awaited(rt, pending, _ASYNC_DIAL), _discard).run(deadline)
    if not isinstance(made, socket.socket) or isinstance(made, ssl.SSLSocket):
        _discard(made)
        raise LocalProtocolError(f"dial must return a plain socket, not {type(made).__name__}")
    return made


def _discard(made: object) -> None:
    if isinstance(made, socket.socket) or inspect.iscoroutine(made):
        made.close()


def _connect(host: str, port: int, deadline: float) -> socket.socket:
    """Try each of the host's addresses in turn. This blocks.

    Each address but the last gets half the time that is left, so a dead IPv6 route cannot use it
    all.
    """
    *others, last = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    for family, _, _, _, address in others:
        with contextlib.suppress(OSError):
            return _open(family, address, (deadline - monotonic()) / 2)
    return _open(last[0], last[4], deadline - monotonic())


def _open(family: int, address: tuple[object, ...], timeout: float) -> socket.socket:
    if timeout <= 0:
        raise TimeoutError
    sock = socket.socket(family)
    try:
        sock.settimeout(timeout)
        sock.connect(address)
        enable_keepalive(sock)
    except BaseException:
        sock.close()
        raise
    return sock


class _DefaultTls:
    """The default TLS context. Reading the system's certificates is slow, so it is made once."""

    def __init__(self) -> None:
        self.context: ssl.SSLContext | None = None
        # Each process has its own lock, since a forked child could inherit one that is held.
        self._locks: dict[int, threading.Lock] = {}

    def load(self) -> ssl.SSLContext:
        """Make the context, or wait for the thread that is making it. This blocks."""
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            self.context = self.context or ssl.create_default_context()
            return self.context


_default_tls = _DefaultTls()
