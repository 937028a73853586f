"""What `create`, `stream` and `run` start: one response or, given a toolbox, a loop of them."""

from collections import deque
from collections.abc import Callable, Sequence
from contextvars import copy_context
from typing import cast

from jac_bindings._driver.responses.exchange import ClientExchange
from jac_bindings._driver.responses.pool import Pool
from jac_bindings._driver.runtime.base import Bell
from jac_bindings._driver.runtime.feed import Feed
from jac_bindings._driver.work.tools import AwaitedRound
from jac_proto.errors import LocalProtocolError
from jac_proto.responses import Event, Operation, Response, StatusError, ToolLoop
from jac_proto.tools import Toolbox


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
