"""The gateway as a model, which passes each request on to another Responses server.

`jac_proto.gateway.Gateway` makes every decision. This module connects, sends and waits.
"""

import hashlib
import socket
import weakref
from collections.abc import AsyncGenerator, Collection, Iterable, Mapping, Sequence
from functools import partial
from ssl import SSLContext
from typing import Any

from jac_bindings._driver.client.dial import ApiKey, Dial
from jac_bindings._driver.client.exchange import ClientExchange
from jac_bindings._driver.client.pool import Pool, Remote
from jac_bindings._driver.runtime.base import Runtime, log
from jac_bindings._driver.runtime.workers import run_blocking
from jac_bindings._driver.server.outputs import Outputs, RunScope, Tap
from jac_proto.errors import JacError
from jac_proto.gateway import Gateway, UpstreamCall
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.model import ModelRequest, Output, StoredFile
from jac_proto.responses import Event, RetryPolicy

_NO_RETRIES = RetryPolicy(retries=0)  # The gateway decides on retries, so the client makes none.
# Checking more JSON values than this would block an event loop for some milliseconds.
_MANY_VALUES = 40_000
_VALUES_PER_ITEM = 20  # Translating one item takes about as long as checking this many values.


class Upstream:
    """A model that passes each request on to another Responses server.

    Serve it to make a gateway, or call it from a model of your own. It works on every runtime, and
    inside a server it keeps its connections open from one request to the next.

    Args:
        url: The upstream's base URL.
        model: The upstream's name for its model. It may be several names, or a mapping from the
            names that clients use to the upstream's.
        api_key: The upstream's key, or a function that gives it. A client's key is never passed on.
        allow_cleartext: Send the key and headers over `http://` to any host. Otherwise they go only
            over TLS or to loopback.
        options: Fields for every upstream request. They win over a client's, and None drops one.
        headers: Headers for every upstream request.
        allow: The fields, tool types, item types and request headers that clients may pass to the
            upstream, beyond those that are always allowed.
        ssl: The `SSLContext` for the upstream. The default verifies against the system's
            certificates.
        dial: A function from the URL's host and port to a connected socket. The upstream then
            counts as private, since its address is unknown.
        retry: When to send a failed request again.
        limits: The sizes and timeouts for the upstream's connections and replies.

    Raises:
        LocalProtocolError: An argument is not valid, or the key would travel unencrypted.
    """

    def __init__(
        self,
        url: str,
        model: str | Sequence[str] | Mapping[str, str],
        api_key: ApiKey = None,
        allow_cleartext: bool = False,
        *,
        options: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        allow: Collection[str] = (),
        ssl: SSLContext | None = None,
        dial: Dial | None = None,
        retry: RetryPolicy | None = None,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        self._remote = Remote(
            url,
            api_key=api_key,
            headers=headers,
            allow_cleartext=allow_cleartext,
            ssl=ssl,
            dial=dial,
            retry=_NO_RETRIES,
            limits=limits,
        )
        self._gateway = Gateway(
            model, options=options, headers=headers, allow=allow, retry=retry, limits=limits
        )
        self.names = self._gateway.names
        """The names of the models that clients may ask for."""
        self.name = self.names[0]
        """The first of `names`."""
        self._pools: dict[Runtime, Pool] = {}
        weakref.finalize(self, _close_soon, self._pools).atexit = False

    def __call__(self, request: ModelRequest) -> Outputs:
        """Return the upstream's reply, to read with `yield from` or `async for`.

        Reading it raises ModelError if the request is refused or the upstream fails.

        Args:
            request: The request that your model was given, or a changed copy of it.
        """
        return Outputs(partial(self._reply, request))

    def close(self, rt: Runtime) -> None:
        """Close the connections that were opened on one runtime. A server calls this as it stops.

        Args:
            rt: That server's runtime.
        """
        if pool := self._pools.pop(rt, None):
            pool.close()

    async def _reply(
        self, request: ModelRequest, scope: RunScope, tap: Tap | None
    ) -> AsyncGenerator[Iterable[Output], None]:
        rt, call = scope.rt, await self._start(request, scope)
        scope.keep_open(self)
        pool = self._pools.get(rt) or self._pools.setdefault(rt, Pool(rt, self._remote))
        offer = partial(_offer, tap, call) if tap else None
        while attempt := call.next_attempt():
            operation, delay = attempt
            exchange = ClientExchange(pool, operation)
            try:
                if delay:
                    log.info("asking the upstream again in %.1f s", delay)
                    await exchange.scope.sleep(delay)
                while exchange.response is None:
                    yield call.receive(await exchange.receive(offer))
            except JacError as error:
                yield call.fail(error)
                if call.cause:
                    log.warning("the upstream request failed: %s", error)
            finally:
                exchange.close()

    async def _start(self, request: ModelRequest, scope: RunScope) -> UpstreamCall:
        rt, start = scope.rt, partial(self._gateway.start, request, _read)
        size = self._gateway.measure(request)
        if size.file_bytes:
            # The files are in memory three times: as they are read, as base64 and in the body.
            scope.reserve(3 * size.file_bytes)
        slow = size.file_bytes or size.json_values + _VALUES_PER_ITEM * size.items > _MANY_VALUES
        call = await run_blocking(rt, start) if slow else start()
        if call.needs_addresses and not self._remote.dial:
            call.resolved(await run_blocking(rt, partial(_addresses, self._remote.url.host)))
        return call


def _offer(tap: Tap, call: UpstreamCall, events: list[Event]) -> bool:
    """Give `events` straight to `tap` if it is ready, and return whether it took them."""
    if ready := tap.ready:
        tap.take(call.receive(events))
    return ready


def _close_soon(pools: dict[Runtime, Pool]) -> None:
    for rt, pool in pools.items():
        rt.call_soon(pool.close)


def _addresses(host: str) -> list[str]:
    try:
        return [str(each[4][0]) for each in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except OSError:
        return []


def _read(file: StoredFile) -> bytes | None:
    """Return the bytes that were uploaded, or None if they are gone or have been changed."""
    if file.path is None:
        return file.data
    try:
        with file.path.open("rb") as opened:
            data = opened.read(file.size + 1)
    except OSError:
        return None
    return data if hashlib.sha256(data).hexdigest() == file.sha256 else None
