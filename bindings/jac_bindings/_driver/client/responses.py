"""The Responses client, written once for every runtime.

What `create`, `stream` and `run` start: one response or, given a toolbox, a loop of them.
"""

import contextlib
import itertools
import math
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import copy_context
from ssl import SSLContext
from time import monotonic
from typing import Any, ClassVar, TypeAlias, TypedDict, cast

import attrs

from jac_bindings._driver.client.dial import ApiKey
from jac_bindings._driver.client.exchange import ClientExchange
from jac_bindings._driver.client.pool import Pool, Remote
from jac_bindings._driver.client.tools import AwaitedRound, check_tools
from jac_bindings._driver.feed import Feed, FeedReader
from jac_bindings._driver.runtime.base import Bell, Runtime
from jac_proto.errors import LocalProtocolError
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.model import ToolSpec, Usage
from jac_proto.responses import (
    Event,
    Input,
    Operation,
    Response,
    RetryPolicy,
    StatusError,
    ToolLoop,
    build_request,
    encode_request,
)
from jac_proto.responses.client.operation import ItemPages
from jac_proto.responses.client.parsed import ParsedResponse, asking_for, parsed
from jac_proto.responses.response import JSONObject
from jac_proto.tools import Approve, Toolbox, ToolLike
from jac_proto.tools.annotations import AnswerType


class ResponseCall(Feed[Event]):
    """Sends nothing until its first `refill`."""

    def __init__(
        self,
        pool: Callable[[], Pool],
        loop: ToolLoop,
        first: Operation,
        timeout: float | None,
        toolbox: Toolbox | None = None,
    ) -> None:
        super().__init__(deque(), cast(Bell, None))  # A connection lends its own.
        self.loop = loop
        self._exchange: ClientExchange | None = None
        self._pool = pool
        self._operation = first
        self._timeout = timeout
        self._toolbox = toolbox
        self._context = copy_context()  # Tools see the variables of the call to `run`.
        self._watched = False
        self._response: Response | None = None
        self._error: Exception | None = None

    def left(self) -> None:
        # Leaving a loop early drops the last reference, and that must stop the model.
        if self._exchange:
            self._exchange.abandon()

    def interrupted(self) -> None:
        self.close()

    def close(self) -> None:
        """Stop the request or the tools, whichever is running."""
        self.events, self.calm = deque(), False
        if not self._response:
            self._error = self._error or LocalProtocolError("the stream is closed")
        if self._exchange:
            self._exchange.close()

    async def result(self) -> Response:
        """Skip the remaining events, and give the last response."""
        while not self._response:
            await self._step()
        self.events = deque()
        return self._response

    async def refill(self) -> bool:
        self._watched = True
        if self._response:
            return False
        exchange = self._exchange
        if exchange and (line := exchange.line) and not self._error:
            exchange.scope.check_open()
            if line.lend(self):
                return True
        await self._step()
        return True

    async def _step(self) -> None:
        """Put more in `events`, by the path that can send, retry, run tools and end."""
        if self._error:
            raise self._error
        self.calm = False
        try:
            self.events = deque(await self._next_events())
        except BaseException as error:
            if isinstance(error, Exception):
                self._error = self._error or error
            self.close()
            raise

    async def _next_events(self) -> Sequence[Event]:
        pool = self._pool()
        if not (exchange := self._exchange):
            exchange = self._exchange = ClientExchange(pool, self._operation, self._timeout)
            exchange.keeps_line = self._toolbox is not None and self._operation.websocket
            if self._error:  # Another thread has closed us meanwhile.
                raise self._error
        if exchange.response:
            return await self._run_tools(pool, exchange, exchange.response)
        if exchange.keeps_line:
            exchange.shown = "text" if self._watched else "nothing"
        try:
            events = await exchange.receive()
        except StatusError as error:
            if not (self._toolbox and self.loop.refused(error)):
                raise
            exchange.start(self._operation.next_round(self.loop.request, None))
            return ()
        # Tools wait until the caller asks for more. Anything else is over with its last event.
        if (response := exchange.response) and not (self._toolbox and response.calls):
            self.loop.record(response)
            self._finish(exchange, response)
        return events

    async def _run_tools(
        self, pool: Pool, exchange: ClientExchange, last: Response
    ) -> Sequence[Event]:
        loop = self.loop
        if self._toolbox is None or (calls := loop.receive(last)) is None:
            self._finish(exchange, last)
            return ()
        tools = AwaitedRound(pool.rt, self._toolbox, pool.remote.limits, self._context)
        try:
            with exchange.scope.ended_by(tools.close):
                ran = loop.answer(await tools.run(calls))
        finally:
            loop.cancel()
        exchange.start(self._operation.next_round(loop.request, loop.continuation))
        return ran

    def _finish(self, exchange: ClientExchange, response: Response) -> None:
        self._response = response
        exchange.close()


AnyTool: TypeAlias = ToolLike | ToolSpec | Mapping[str, Any]
"""A function or `Tool`; or only the description of one, as a `ToolSpec` or the API's own JSON."""


class CallOptions(TypedDict, total=False):
    """What every call of a `Responses` client takes."""

    timeout: float | None
    """Seconds for the whole call, with its retries and tools."""
    extra_headers: Mapping[str, str] | None
    """Headers for this call. They win over the client's."""
    extra_body: Mapping[str, Any] | None
    """Fields for the request's JSON. They win over other arguments."""


class _Options:
    """One call's `CallOptions`, checked and taken out of its keyword arguments."""

    def __init__(self, remote: Remote, given: dict[str, Any]) -> None:
        self.timeout: float | None = given.pop("timeout", None)
        self.headers = remote.check_headers(given.pop("extra_headers", None))
        self.body = given.pop("extra_body", None) or {}
        timeout = self.timeout
        if not (timeout is None or (isinstance(timeout, int | float) and 0 < timeout < math.inf)):
            raise LocalProtocolError("timeout must be a positive number of seconds, or None")
        if not isinstance(self.body, Mapping):
            raise LocalProtocolError("extra_body must be a mapping")
        # As fields these would go to the server, secrets and all, and not do what was meant.
        for name, advice in _MISTAKES.items():
            if name in given:
                raise LocalProtocolError(f"there is no `{name}` argument; {advice}")
        if "stream" in self.body:
            raise LocalProtocolError("extra_body cannot set `stream`; call create() or stream()")

    def applied(self, operation: Operation) -> Operation:
        body = operation.body
        if self.body and not body:
            if operation.method != "POST":
                raise LocalProtocolError(f"a {operation.method} request cannot have extra_body")
            body = encode_request(dict(self.body))
        return attrs.evolve(operation, headers=self.headers, body=body)


_MISTAKES = {
    "stream": "call create() or stream()",
    "headers": "use extra_headers",
    "approve": "only run() runs tools",
    "max_tool_rounds": "only run() runs tools",
    "api_key": "give it to the client",
    "extra_query": "put the query in the client's URL",
}


class ResponsesClient:
    """The calls of one client, and its connections in each process."""

    def __init__(
        self,
        remote: Remote,
        runtime: Callable[[], Runtime],
        event_loop: Callable[[], object] | None,
    ) -> None:
        """`event_loop` gives the one that is running. The threads runtime has none."""
        self._pools: dict[int, tuple[Pool, object]] = {}
        self._remote = remote
        self._runtime = runtime
        self._event_loop = event_loop
        self._closed = False

    def __del__(self) -> None:
        pool, _ = self._pools.get(os.getpid(), (None, None))
        if pool and not self._closed and pool.connected:
            pool.rt.call_soon(pool.close)
            message = f"a Responses client for {self._remote.url.origin} was not closed"
            warnings.warn(message, ResourceWarning, stacklevel=1)

    def start(
        self,
        model: str | None,
        input: Input | None,
        tools: Iterable[AnyTool],
        fields: dict[str, Any],
        *,
        stream: bool = True,
        run: bool = False,
        approve: Approve | None = None,
        max_tool_rounds: int | None = None,
    ) -> ResponseCall:
        """A call that asks for a response, and with `run` answers its tool calls."""
        options, limits = _Options(self._remote, fields), self._remote.limits
        if max_tool_rounds is not None:
            if type(max_tool_rounds) is not int or max_tool_rounds < 1:
                raise LocalProtocolError("max_tool_rounds must be a positive integer, or None")
            limits = attrs.evolve(limits, max_tool_rounds=max_tool_rounds)
        if isinstance(tools, str | Mapping) or not isinstance(tools, Iterable):
            raise LocalProtocolError("tools must be a list")
        tools = list(tools)
        toolbox = Toolbox((t for t in tools if not isinstance(t, ToolSpec | Mapping)), approve)
        specs = [*toolbox.specs, *(tool for tool in tools if isinstance(tool, ToolSpec | Mapping))]
        request = build_request(
            model=model, input=input, tools=specs, stream=stream or None, **fields
        )
        request.update(options.body)
        loop = ToolLoop(request, limits)
        if run:
            check_tools(toolbox, blocking=self._event_loop is None)
            request = loop.request
        first = options.applied(Operation.create(request, self._remote.websocket))
        return ResponseCall(
            self._current_pool, loop, first, options.timeout, toolbox if run else None
        )

    async def parse(
        self, hint: Any, model: str | None, input: Input | None, fields: JSONObject
    ) -> ParsedResponse[Any]:
        """A whole response, read as the type `hint`."""
        if fields.pop("tools", None):
            raise LocalProtocolError("parse() runs no tools; call run(), and parse its history")
        answer = AnswerType(hint)
        call = self.start(model, input, (), asking_for(answer, fields), stream=False)
        return parsed(answer, await call.result(), self._remote.limits)

    def resume(
        self, response_id: str, starting_after: int | None, given: CallOptions
    ) -> ResponseCall:
        """A call that reads a background response's events."""
        options = self._only_options(given)
        first = options.applied(Operation.resume(response_id, starting_after))
        return ResponseCall(
            self._current_pool, ToolLoop({}, self._remote.limits), first, options.timeout
        )

    async def ask(self, operation: Operation, given: CallOptions) -> Response:
        """The reply to one operation."""
        with self._exchange(operation, self._only_options(given)) as exchange:
            return await exchange.result()

    async def compact(self, model: str | None, input: Input | None, fields: JSONObject) -> Response:
        """A response whose `output` can stand in for `input`."""
        options = _Options(self._remote, fields)
        request = {**build_request(model=model, input=input, **fields), **options.body}
        with self._exchange(Operation.compact(request), options) as exchange:
            return await exchange.result()

    async def wait(self, response_id: str, given: CallOptions) -> Response:
        """A background response, once it has ended."""
        options, polls = self._only_options(given), itertools.count()
        poll = Operation.retrieve(response_id, judged=True)
        with self._exchange(poll, options) as exchange:
            while (response := await exchange.result()).running:
                await exchange.scope.sleep(self._remote.retry.poll_wait(next(polls)))
                exchange.start(options.applied(poll))
            return response

    async def input_items(self, response_id: str, given: CallOptions) -> list[JSONObject]:
        """Every page of a stored response's input."""
        options, pages = self._only_options(given), ItemPages(response_id, self._remote.limits)
        with self._exchange(Operation.input_items(response_id), options) as exchange:
            while following := pages.receive(await exchange.result()):
                exchange.start(options.applied(following))
        return pages.items

    async def close(self) -> None:
        """Close every connection, and stop the calls in progress."""
        self._closed = True
        if pool := self._own_pool():
            pool.close()
            await pool.rt.join(monotonic() + self._remote.limits.close_timeout)

    def _only_options(self, given: CallOptions) -> _Options:
        options = _Options(self._remote, rest := dict(given))
        if rest:
            raise LocalProtocolError(f"this call has no `{min(rest)}` argument")
        return options

    @contextlib.contextmanager
    def _exchange(self, operation: Operation, options: _Options) -> Iterator[ClientExchange]:
        exchange = ClientExchange(self._current_pool(), options.applied(operation), options.timeout)
        try:
            yield exchange
        finally:
            exchange.close()

    def _own_pool(self) -> Pool | None:
        """This process's pool, if it has one. A forked child leaves its parent's untouched."""
        pool, loop = self._pools.get(os.getpid(), (None, None))
        if pool and self._event_loop and loop is not self._event_loop():
            raise LocalProtocolError("the client belongs to another event loop; make one in each")
        return pool

    def _current_pool(self) -> Pool:
        if self._closed:
            raise LocalProtocolError("the client is closed")
        if pool := self._own_pool():
            return pool
        made = Pool(self._runtime(), self._remote), self._event_loop and self._event_loop()
        return self._pools.setdefault(os.getpid(), made)[0]


class BaseStream(FeedReader[Event]):
    """What a stream has on every runtime."""

    def __init__(self, call: ResponseCall) -> None:
        super().__init__(call)
        self._call = call

    @property
    def history(self) -> list[dict[str, Any]]:
        """The input and every finished item since, with which a later request can start."""
        return self._call.loop.snapshot()

    @property
    def usage(self) -> Usage:
        """The tokens of all the responses so far."""
        return self._call.loop.usage


class BaseResponses:
    """The settings of a client. A subclass names its `runtime`."""

    runtime: ClassVar[Callable[[], Runtime]]
    _event_loop: ClassVar[Callable[[], object] | None] = None

    def __init__(
        self,
        base_url: str,
        *,
        api_key: ApiKey = None,
        headers: Mapping[str, str] | None = None,
        websocket: bool = False,
        allow_cleartext: bool = False,
        ssl: SSLContext | None = None,
        retry: RetryPolicy | None = None,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        cls = type(self)
        remote = Remote(
            base_url,
            api_key=api_key,
            headers=headers,
            allow_cleartext=allow_cleartext,
            ssl=ssl,
            retry=retry,
            limits=limits,
            websocket=websocket,
            blocking=cls._event_loop is None,
        )
        self._origin = remote.url.origin
        self._client = ResponsesClient(remote, cls.runtime, cls._event_loop)

    def __repr__(self) -> str:
        return f"<Responses {self._origin}>"
