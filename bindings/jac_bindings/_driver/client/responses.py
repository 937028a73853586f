"""What the async and the blocking Responses client share: settings, arguments and streams.

`BaseResponses` turns a call's arguments into its first operation, and keeps one pool of connections
for each process. `ResponseFeed` is what `create`, `stream` and `run` start. The public methods are
in `responses_async.py`, from which `responses_blocking.py` is generated.
"""

import contextlib
import math
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import copy_context
from ssl import SSLContext
from typing import Any, ClassVar, Literal, TypeAlias, TypedDict, cast

import attrs

from jac_bindings._driver import spans
from jac_bindings._driver.client.dial import ApiKey, Dial
from jac_bindings._driver.client.exchange import ClientExchange
from jac_bindings._driver.client.pool import Pool, Remote
from jac_bindings._driver.client.tools import AwaitedRound, check_tools
from jac_bindings._driver.feed import Feed
from jac_bindings._driver.runtime.base import Bell, Runtime
from jac_proto.errors import LocalProtocolError
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.model import ToolSpec
from jac_proto.responses import (
    Event,
    Input,
    Operation,
    Response,
    RetryPolicy,
    ToolLoop,
    build_request,
    encode_request,
)
from jac_proto.tools import Approve, Toolbox, ToolLike

AnyTool: TypeAlias = ToolLike | ToolSpec | Mapping[str, Any]
"""A function or `Tool`; or only the description of one, as a `ToolSpec` or the API's own JSON."""

# An unknown argument goes to the server as a field. These would then not do what was meant, and
# some would carry secrets, so each is refused with this advice.
_MISTAKES = {
    "stream": "call create() or stream()",
    "headers": "use extra_headers",
    "approve": "only run() runs tools",
    "max_tool_rounds": "only run() runs tools",
    "api_key": "give it to the client",
    "extra_query": "put the query in the client's URL",
}


class CallOptions(TypedDict, total=False):
    """The keyword arguments that every call of a `Responses` client takes."""

    timeout: float | None
    """Seconds for the whole call, with its retries and tools.

    Past them, the call raises `ResponseTimedOut`. A stream's time starts at its first use.
    """
    extra_headers: Mapping[str, str] | None
    """Headers for this call. They win over the client's."""
    extra_body: Mapping[str, Any] | None
    """Fields for the request's JSON. They win over other arguments, and None is sent as `null`."""


class ReasoningSettings(TypedDict, total=False):
    """The `reasoning` of a request."""

    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None
    """How hard the model thinks."""
    summary: Literal["auto", "concise", "detailed"] | None
    """Which summary of its reasoning the model gives."""


class RequestFields(CallOptions, total=False):
    """The keyword arguments of a call that asks for a response: the API's fields, by their names.

    They let a type checker catch a misspelt name. Any other field is still sent when the program
    runs, and `extra_body` takes one without a complaint from the checker.
    """

    background: bool | None
    context_management: Sequence[Mapping[str, Any]] | None
    conversation: str | Mapping[str, Any] | None
    frequency_penalty: float | None
    include: Sequence[str] | None
    instructions: str | None
    max_output_tokens: int | None
    max_tool_calls: int | None
    metadata: Mapping[str, str] | None
    parallel_tool_calls: bool | None
    presence_penalty: float | None
    previous_response_id: str | None
    prompt: Mapping[str, Any] | None
    prompt_cache_key: str | None
    prompt_cache_retention: str | None
    reasoning: ReasoningSettings | None
    safety_identifier: str | None
    service_tier: str | None
    store: bool | None
    stream_options: Mapping[str, Any] | None
    temperature: float | None
    text: Mapping[str, Any] | None
    tool_choice: str | Mapping[str, Any] | None
    top_logprobs: int | None
    top_p: float | None
    truncation: Literal["auto", "disabled"] | None
    user: str | None


class CheckedOptions:
    """One call's `CallOptions`. Making this checks them, and removes them from `given`."""

    def __init__(self, remote: Remote, given: dict[str, Any]) -> None:
        self.timeout: float | None = given.pop("timeout", None)
        self.headers = remote.check_headers(given.pop("extra_headers", None))
        self.body = given.pop("extra_body", None) or {}
        timeout = self.timeout
        if not (timeout is None or (isinstance(timeout, int | float) and 0 < timeout < math.inf)):
            raise LocalProtocolError("timeout must be a positive number of seconds, or None")
        if not isinstance(self.body, Mapping):
            raise LocalProtocolError("extra_body must be a mapping")
        for name, advice in _MISTAKES.items():
            if name in given:
                raise LocalProtocolError(f"there is no `{name}` argument; {advice}")
        if "stream" in self.body:
            raise LocalProtocolError("extra_body cannot set `stream`; call create() or stream()")

    def apply_to(self, operation: Operation) -> Operation:
        """Return `operation` with the call's headers, and with `extra_body` if it has no body."""
        body = operation.body
        if self.body and not body:
            if operation.method != "POST":
                raise LocalProtocolError(f"a {operation.method} request cannot have extra_body")
            body = encode_request(dict(self.body))
        return attrs.evolve(operation, headers=self.headers, body=body)


class ResponseFeed(Feed[Event]):
    """The events of one call, on their way to the user. Nothing is sent until they are wanted.

    With a `toolbox`, the call runs the tools of each response and asks again.
    """

    def __init__(
        self,
        pool: Callable[[], Pool],
        loop: ToolLoop,
        first: Operation,
        timeout: float | None,
        toolbox: Toolbox | None = None,
    ) -> None:
        # A reader waits for the bell only after a connection has shared its own queue and bell.
        super().__init__(deque(), cast(Bell, None))
        self.loop = loop
        self._exchange: ClientExchange | None = None
        self._pool = pool
        self._first = first
        self._timeout = timeout
        self._toolbox = toolbox
        self._context = copy_context()  # Tools see the context variables of the call to `run`.
        self._span: spans.Span | None = None
        self._being_read = False
        self._response: Response | None = None
        self._error: Exception | None = None

    async def refill(self) -> bool:
        self._being_read = True
        if self._response:
            return False
        exchange = self._exchange
        if exchange and (connection := exchange.connection) and not self._error:
            exchange.scope.check_open()
            if connection.share_queue(self):
                return True
        await self._step()
        return True

    async def result(self) -> Response:
        """Skip the remaining events, and return the last response."""
        while not self._response:
            await self._step()
        self.events = deque()
        return self._response

    def close(self) -> None:
        """Stop the request or the tools, whichever is running."""
        self.events, self.fast_path = deque(), False
        if self._span:
            self._span.end(error=self._error)
        if not self._response:
            self._error = self._error or LocalProtocolError("the stream is closed")
        if self._exchange:
            self._exchange.close()

    def left(self) -> None:
        # Leaving a loop early drops the last reference to the stream, and that must stop the model.
        if self._exchange:
            self._exchange.close_soon()
            if self._span and not (self._response or self._error):
                self._exchange.rt.call_soon(self._span.end)

    def interrupted(self) -> None:
        self.close()

    async def _step(self) -> None:
        """Replace `events` with the next ones. Any failure or cancellation ends the call."""
        if self._error:
            raise self._error
        self.fast_path = False
        try:
            self.events = deque(await self._next_events())
        except BaseException as error:
            if isinstance(error, Exception):
                self._error = self._error or error
            self.close()
            raise

    async def _next_events(self) -> Sequence[Event]:
        pool, toolbox = self._pool(), self._toolbox
        if not (exchange := self._exchange):
            if spans.tracer and toolbox is not None:
                self._span = spans.tracer.run(self._context)
                self._context.run(self._span.enter)
            exchange = self._exchange = ClientExchange(
                pool, self._first, self._timeout, self.loop, toolbox is not None, self._context
            )
            if self._error:  # Another thread closed the stream before it had an exchange.
                raise self._error
        machine = exchange.machine
        events: Sequence[Event] = ()
        if machine.state != "calling":
            events = await exchange.receive(being_read=self._being_read)
        elif toolbox is not None and (calls := machine.tool_calls()) is not None:
            tools = AwaitedRound(pool.rt, toolbox, pool.remote.limits, self._context)
            with exchange.scope.ended_by(tools.close):
                events = machine.answer(await tools.run(calls))
        if machine.response:
            self._response = machine.response
            exchange.close()
            if self._span:
                self._span.end()
        return events


class BaseResponses:
    """The settings and connections of a client. A subclass names its `runtime`."""

    runtime: ClassVar[type[Runtime]]
    _open = False  # It stays false if `__init__` raises, so `__del__` then does nothing.

    def __init__(
        self,
        base_url: str,
        *,
        api_key: ApiKey = None,
        headers: Mapping[str, str] | None = None,
        websocket: bool = False,
        allow_cleartext: bool = False,
        ssl: SSLContext | None = None,
        dial: Dial | None = None,
        retry: RetryPolicy | None = None,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        """Make a client for one server. It connects only when a call needs it to.

        Close the client, or use it as a context manager. One that is dropped unclosed closes its
        connections, with a `ResourceWarning`.

        Args:
            base_url: The server. `/v1/responses` is added to a path that has neither part, and
                `/responses` to one that ends in a version. A query goes with every request.
            api_key: Sent as a bearer key. A function is called for each try of each request, so it
                should cache its key. It may be async on asyncio and trio.
            headers: Sent with every request. Each is treated as a credential, as the key is.
            websocket: Use WebSocket mode for `create`, `stream`, `run` and `parse`. The URL may
                then also start with `ws` or `wss`.
            allow_cleartext: Also send the key and headers without TLS to a host that is not
                loopback.
            ssl: The TLS settings. The default verifies against the system's certificates.
            dial: A function from the URL's host and port to a connected socket, such as a Unix
                socket or one through SOCKS. It is called for each connection.
            retry: When to send a failed request again. The default is `RetryPolicy()`.
            limits: The sizes and timeouts.

        Raises:
            LocalProtocolError: The URL, the key or a header cannot be used.
        """
        self._remote = Remote(
            base_url,
            api_key=api_key,
            headers=headers,
            allow_cleartext=allow_cleartext,
            ssl=ssl,
            dial=dial,
            retry=retry,
            limits=limits,
            websocket=websocket,
            blocking=self.runtime.blocking,
        )
        self._pools: dict[int, tuple[Pool, object]] = {}  # Each process has a pool, and its loop.
        self._open = True

    def __repr__(self) -> str:
        return f"<Responses {self._remote.url.origin}>"

    def __del__(self) -> None:
        pool, _ = self._pools.get(os.getpid(), (None, None)) if self._open else (None, None)
        if pool and pool.connected:
            pool.rt.call_soon(pool.close)
            message = f"a Responses client for {self._remote.url.origin} was not closed"
            warnings.warn(message, ResourceWarning, stacklevel=1)

    def _start(
        self,
        model: str | None,
        input: Input | None,
        tools: Iterable[AnyTool],
        given: Mapping[str, Any],
        *,
        stream: bool = True,
        run: bool = False,
        approve: Approve | None = None,
        max_tool_rounds: int | None = None,
    ) -> ResponseFeed:
        """Prepare a call that asks for a response, and with `run` answers its tool calls."""
        fields, limits = dict(given), self._remote.limits
        options = CheckedOptions(self._remote, fields)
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
            check_tools(toolbox, blocking=self.runtime.blocking)
            request = loop.request
        first = options.apply_to(Operation.create(request, self._remote.websocket))
        return ResponseFeed(self._pool, loop, first, options.timeout, toolbox if run else None)

    def _only_options(self, given: CallOptions) -> CheckedOptions:
        """Check the keyword arguments of a call that takes no fields."""
        options = CheckedOptions(self._remote, rest := dict(given))
        if rest:
            raise LocalProtocolError(f"this call has no `{min(rest)}` argument")
        return options

    @contextlib.contextmanager
    def _exchange(self, operation: Operation, options: CheckedOptions) -> Iterator[ClientExchange]:
        exchange = ClientExchange(self._pool(), options.apply_to(operation), options.timeout)
        try:
            yield exchange
        finally:
            exchange.close()

    def _pool(self) -> Pool:
        """Return this process's pool, which is made on first use."""
        if not self._open:
            raise LocalProtocolError("the client is closed")
        if pool := self._existing_pool():
            return pool
        made = Pool(self.runtime(), self._remote), self._event_loop()
        return self._pools.setdefault(os.getpid(), made)[0]

    def _existing_pool(self) -> Pool | None:
        """Return this process's pool, if it has one. A forked child leaves its parent's alone."""
        pool, loop = self._pools.get(os.getpid(), (None, None))
        if pool and loop is not self._event_loop():
            raise LocalProtocolError("the client belongs to another event loop; make one in each")
        return pool

    def _event_loop(self) -> object:
        if self.runtime.blocking:
            return None
        # This imports asyncio, which a program on threads should not have to wait for.
        from jac_bindings._driver.runtime.loops import current_loop

        return current_loop()[0]
