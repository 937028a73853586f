"""Carries out one call of a Responses client: it connects, sends, reads and sleeps.

The core's `ExchangeMachine` says which of those comes next. A call may be waiting in any of them
when it is closed, when its client is closed, or when its timeout passes. Each wait therefore goes
through the call's `Scope`, which ends it and raises the reason.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import Context
from functools import partial
from time import monotonic
from typing import TypeVar

from jac_bindings._driver import spans
from jac_bindings._driver.client.dial import current_key
from jac_bindings._driver.client.pool import Pool, PooledConnection, Tap
from jac_bindings._driver.runtime.base import AsyncFunction, Cancel, log
from jac_bindings._driver.runtime.workers import TaskCall
from jac_proto._support.request_ids import TRACEPARENT
from jac_proto.errors import ConnectionLost, LocalProtocolError
from jac_proto.responses import (
    Event,
    Finished,
    Operation,
    Response,
    ResponseError,
    ResponseTimedOut,
    ToolLoop,
)
from jac_proto.responses.client.exchange import ExchangeMachine

T = TypeVar("T")


class ClientExchange:
    """The requests of one call, one after another. Its owner must `close` it.

    `timeout` is for the whole call, and `context` has the parent of its spans. The other arguments
    are those of `ExchangeMachine`.
    """

    def __init__(
        self,
        pool: Pool,
        operation: Operation,
        timeout: float | None = None,
        loop: ToolLoop | None = None,
        runs_tools: bool = False,
        context: Context | None = None,
    ) -> None:
        self._context = context
        self._span: spans.Span | None = None
        self.machine = ExchangeMachine(operation, pool.remote.retry, loop, runs_tools)
        self.scope = Scope(pool)
        self.connection: PooledConnection | None = None
        self.rt = pool.rt
        self._pool = pool
        # The lock keeps the timer from closing a connection that has just gone back to the pool.
        self._lock = threading.Lock()
        self._cancel_timer: Cancel | None = None
        if timeout is not None:
            self._cancel_timer = pool.rt.call_at(
                monotonic() + timeout, partial(self._time_out, timeout)
            )

    @property
    def response(self) -> Response | None:
        """The last response, once the call has ended."""
        return self.machine.response

    async def receive(self, tap: Tap | None = None, being_read: bool = True) -> list[Event]:
        """Send and retry as needed, and return at least one event. A final failure is raised."""
        machine = self.machine
        try:
            while True:
                self.scope.check_open()
                if machine.state == "reading" and (connection := self.connection):
                    events = await connection.receive(tap)
                    self.scope.check_open()
                    events = machine.receive(events)
                    if not machine.needs_connection:
                        self._release()
                    if events:
                        if self._span and isinstance(last := events[-1], Finished):
                            self._end_span(last.response)
                        return events
                elif machine.state == "failed":
                    self.scope.check()
                    error, wait = machine.error, machine.retry(being_read)
                    log.info("%s; trying again in %.1f s", error, wait)
                    await self.scope.sleep(wait)
                else:
                    await self._send()
        except Exception as failure:
            self._end_span(None, failure)
            raise

    async def result(self) -> Response:
        """Skip the events, and return the response. This is for a call that runs no tools."""
        while not self.machine.response:
            await self.receive()
        return self.machine.response

    def close(self) -> None:
        """Stop the request, its retries and any other wait. Another task may be waiting."""
        if self._pool.rt.inherited:
            return
        self.scope.close()
        self._release()
        self._end_span(None, self.machine.error)
        if self._cancel_timer:
            self._cancel_timer()

    def close_soon(self) -> None:
        """Have the runtime call `close`. This takes no lock, so a finaliser may call it."""
        if (self.connection or self._cancel_timer or self._span) and not self.scope.closed:
            self._pool.rt.call_soon(self.close)  # In a forked child this does nothing.

    async def _send(self) -> None:
        pool, scope, key = self._pool, self.scope, self._pool.remote.api_key
        if callable(key):
            key = await scope.run(partial(current_key, pool.rt, key))
        operation = pool.remote.with_credentials(self.machine.operation, key)
        if spans.tracer and operation.body and not self._span:
            self._span = spans.tracer.response(pool.remote.url, operation.model, self._context)
        if (span := self._span) and (traceparent := span.traceparent):
            operation = operation.with_headers({**operation.headers, TRACEPARENT: traceparent})
        # The last round's WebSocket goes back to the pool, which picks it again if it still suits.
        self._release(keep=True)
        try:
            while True:
                scope.check()
                connection = self.connection = pool.reuse(operation) or await scope.run(
                    partial(pool.open, operation), pool.release
                )
                scope.check()
                if await connection.send(operation):
                    return self.machine.sent(connection.machine)
                self._release()
        except ConnectionLost as error:
            self.machine.fail(error)

    def _end_span(self, response: Response | None, error: Exception | None = None) -> None:
        span, self._span = self._span, None
        if span:
            span.end(error.partial if isinstance(error, ResponseError) else response, error)

    def _release(self, keep: bool = False) -> None:
        """Give the connection back to the pool, which closes it unless it can be used again."""
        with self._lock:
            connection, self.connection = self.connection, None
            if connection:
                self._pool.release(connection, keep or self.machine.can_reuse(connection.machine))

    def _time_out(self, timeout: float) -> None:
        self.scope.time_out(self.machine.time_out(timeout))
        with self._lock:
            if self.connection:
                self.connection.close()


class Scope:
    """Lets any task or thread end the wait that a call is in. A call has one wait at a time.

    A wait for a connection's events needs no scope, since closing the connection ends it.
    """

    def __init__(self, pool: Pool) -> None:
        self.closed = False
        self._pool = pool
        self._timed_out: ResponseTimedOut | None = None
        self._interrupt: Callable[[], object] | None = None

    def close(self) -> None:
        """End the current wait, and any later one, with LocalProtocolError."""
        self.closed = True
        if interrupt := self._interrupt:
            interrupt()

    def time_out(self, error: ResponseTimedOut) -> None:
        """End the current wait, and any later one, with `error`."""
        self._timed_out = error
        if interrupt := self._interrupt:
            interrupt()

    def check_open(self) -> None:
        """Raise if the call or its client has been closed."""
        self._pool.check_open()
        if self.closed:
            raise LocalProtocolError("the stream is closed")

    def check(self) -> None:
        """Raise if the call must start nothing more, because it is closed or has timed out."""
        self.check_open()
        if self._timed_out:
            raise self._timed_out

    @contextlib.contextmanager
    def ended_by(self, interrupt: Callable[[], object]) -> Iterator[None]:
        """Guard a wait that calling `interrupt` will end.

        If the interrupted wait raises LocalProtocolError, the real reason is raised in its place.
        """
        self._interrupt = interrupt
        self._pool.interrupts.add(interrupt)
        try:
            self.check()
            yield
        except LocalProtocolError:
            self.check()
            raise
        finally:
            self._interrupt = None
            self._pool.interrupts.discard(interrupt)

    async def sleep(self, seconds: float) -> None:
        """Wait for `seconds`, unless the call is closed or times out first."""
        signal = self._pool.rt.event()
        with self.ended_by(signal.set):
            await signal.wait(monotonic() + seconds)
        self.check()

    async def run(
        self, function: AsyncFunction[T], discard: Callable[[T], object] | None = None
    ) -> T:
        """Await `function` in a task of its own. A result that comes too late goes to `discard`."""
        call = TaskCall(self._pool.rt, function, discard)
        with self.ended_by(call.interrupt):
            return await call.run()
