"""The Responses client, written once for every runtime."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from ssl import SSLContext
from time import monotonic
from typing import Any, ClassVar, TypeAlias

from jac_bindings._driver.responses.pool import Channel, Pool, pool_factory
from jac_bindings._driver.runtime.base import Event as Signal
from jac_bindings._driver.runtime.base import Runtime
from jac_bindings._driver.work.tools import run_round
from jac_proto.errors import ConnectionLost, JacError, LocalProtocolError
from jac_proto.http.url import parse_url
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.model import ToolSpec, Usage
from jac_proto.responses import (
    Event,
    Failed,
    Finished,
    Input,
    Response,
    RetryPolicy,
    ToolLoop,
    build_request,
    encode_request,
)
from jac_proto.tools import Toolbox, ToolLike

AnyTool: TypeAlias = ToolLike | ToolSpec | Mapping[str, Any]
"""A function or `Tool`; or only the description of one, as a `ToolSpec` or the API's own JSON."""


class Exchange:
    """One request and its retries. `visible` says that the caller shows events as they come."""

    def __init__(self, pool: Pool, body: bytes, retry: RetryPolicy, visible: bool = True) -> None:
        self.response: Response | None = None
        self._pool = pool
        self._body = body
        self._retry = retry
        self._visible = visible
        self._channel: Channel | None = None
        self._attempt = 0
        self._delivered = False
        self._error: JacError | None = None
        self._closed = False
        self._sleep: Signal | None = None

    async def receive(self) -> list[Event]:
        """The next events: at least one. The last sets `response`; a failure is raised."""
        while True:
            self._check_open()
            if error := self._error:
                wait = self._retry.wait(error, self._attempt, self._delivered)
                if wait is None:
                    raise error
                self._attempt, self._error = self._attempt + 1, None
                self._sleep = self._pool.rt.event()
                self._check_open()
                await self._pool.sleep(self._sleep, wait)
            elif events := await self._receive():
                self._delivered = self._visible
                return events

    def close(self) -> None:
        """Stop the request and its retries. Another task may be waiting in `receive`."""
        self._closed = True
        self._release(keep=False)
        if self._sleep:
            self._sleep.set()

    def abandon(self) -> None:
        """Close soon. For a finaliser, which may run under any lock."""
        if self._channel and not self._pool.inherited:
            self._pool.rt.call_soon(self.close)

    def _check_open(self) -> None:
        self._pool.check_open()
        if self._closed:
            raise LocalProtocolError("the stream is closed")

    def _release(self, keep: bool) -> None:
        channel, self._channel = self._channel, None
        if channel:
            self._pool.release(channel, keep)

    async def _receive(self) -> list[Event]:
        try:
            channel = self._channel = self._channel or await self._pool.send(self._body)
        except ConnectionLost as error:
            self._error = error
            return []
        self._check_open()
        events = await channel.receive()
        if isinstance(last := events[-1], Finished):
            self.response = last.response
            self._release(keep=True)
        elif isinstance(last, Failed):
            self._error = last.error
            self._release(keep=channel.state == "idle")
            events.pop()
        return events


class Call:
    """What `create`, `stream` and `run` start: one exchange or, given a toolbox, a loop of them."""

    def __init__(
        self, client: "BaseResponses", request: dict[str, Any], toolbox: Toolbox | None
    ) -> None:
        self._exchange: Exchange | None = None
        self._client = client
        self._toolbox = toolbox
        self._loop = ToolLoop(request, client.limits)
        self._body = encode_request(request)
        self._pending: Iterator[Event] = iter(())
        self._response: Response | None = None
        self._error: Exception | None = None

    @property
    def history(self) -> list[dict[str, Any]]:
        """The input and every finished item since, with which a later request can start."""
        return self._loop.history

    @property
    def usage(self) -> Usage:
        """The tokens of all the responses so far."""
        return self._loop.usage

    def __del__(self) -> None:
        # Leaving a loop early drops the last reference, and that must stop the model.
        if self._exchange:
            self._exchange.abandon()

    def _close(self) -> None:
        self._pending = iter(())
        if not self._response:
            self._error = self._error or LocalProtocolError("the stream is closed")
        if self._exchange:
            self._exchange.close()

    async def _result(self) -> Response:
        while not self._response:
            await self._refill()
        self._pending = iter(())
        return self._response

    async def _refill(self) -> bool:
        """Put more events in `_pending`. False at the end."""
        if self._response:
            return False
        if self._error:
            raise self._error
        try:
            self._pending = iter(await self._next_events())
        except BaseException as error:
            if isinstance(error, Exception):
                self._error = self._error or error
            self._close()
            raise
        return True

    async def _next_events(self) -> Sequence[Event]:
        pool, loop = self._client._current_pool(), self._loop
        if self._exchange is None:
            visible = bool(loop.request.get("stream"))
            self._exchange = Exchange(pool, self._body, self._client.retry, visible)
        if (response := self._exchange.response) is None:
            events = await self._exchange.receive()
            # Tools wait until the caller asks for more. Anything else is over with its last event.
            if (response := self._exchange.response) and not (self._toolbox and response.calls):
                loop.record(response)
                self._response = response
            return events
        if self._toolbox is None or (calls := loop.receive(response)) is None:
            self._response = response
            return ()
        ran = loop.answer(await run_round(pool.rt, self._toolbox, calls))
        self._exchange, self._body = None, encode_request(loop.request)
        return ran


class BaseResponses:
    """The settings and connections of a client. A subclass names its `runtime`."""

    runtime: ClassVar[Callable[[], Runtime]]

    def __init__(
        self,
        base_url: str,
        *,
        api_key: str | None = None,
        allow_cleartext: bool = False,
        ssl: SSLContext | None = None,
        retry: RetryPolicy | None = None,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        self.limits = limits
        self.retry = retry or RetryPolicy()
        self._url = parse_url(base_url)
        self._new_pool = pool_factory(self._url, api_key, allow_cleartext, ssl, limits)
        self._pools: dict[int, tuple[Pool, object]] = {}
        self._closed = False

    def __repr__(self) -> str:
        return f"<Responses {self._url.origin}>"

    def _event_loop(self) -> object:
        """The one that is running, if the runtime has any."""
        return None

    def _own_pool(self) -> Pool | None:
        """This process's pool, if it has one. A forked child leaves its parent's untouched."""
        pool, loop = self._pools.get(os.getpid(), (None, None))
        if pool and loop is not self._event_loop():
            raise LocalProtocolError("the client belongs to another event loop; make one in each")
        return pool

    def _current_pool(self) -> Pool:
        if self._closed:
            raise LocalProtocolError("the client is closed")
        if pool := self._own_pool():
            return pool
        made = self._new_pool(type(self).runtime()), self._event_loop()
        return self._pools.setdefault(os.getpid(), made)[0]

    def _prepare(
        self,
        model: str | None,
        input: Input | None,
        tools: Iterable[AnyTool],
        fields: dict[str, Any],
        stream: bool | None,
    ) -> tuple[dict[str, Any], Toolbox]:
        if "stream" in fields:
            raise LocalProtocolError("there is no `stream` argument; call create() or stream()")
        tools = list(tools)
        toolbox = Toolbox(tool for tool in tools if not isinstance(tool, ToolSpec | Mapping))
        specs = [*toolbox.specs, *(tool for tool in tools if isinstance(tool, ToolSpec | Mapping))]
        request = build_request(model=model, input=input, tools=specs, stream=stream, **fields)
        return request, toolbox

    async def _close(self) -> None:
        self._closed = True
        if pool := self._own_pool():
            pool.close()
            await pool.rt.join(monotonic() + self.limits.close_timeout)
