"""Sends operations, and tries each again as the core's `Attempts` says.

Ends a call's waits from outside: by its `close`, by its client's, or by its timeout.
"""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from time import monotonic
from typing import TypeVar

from jac_bindings._driver.client.dial import current_key
from jac_bindings._driver.client.pool import Pool, PooledConnection, Tap
from jac_bindings._driver.runtime.base import AsyncFunction, Cancel
from jac_proto.errors import ConnectionLost, JacError, LocalProtocolError
from jac_proto.responses import (
    Event,
    EventReader,
    Failed,
    Finished,
    Operation,
    Response,
    ResponseTimedOut,
    RetryPolicy,
)
from jac_proto.responses.client.retry import Attempts, Shown

T = TypeVar("T")


class Scope:
    """The waits of one call, of which there is one at a time."""

    def __init__(self, pool: Pool) -> None:
        self.closed = False
        self.late: ResponseTimedOut | None = None
        self._pool = pool
        self._interrupt: Callable[[], object] | None = None

    def check_open(self) -> None:
        """Raise if the call or its client has been closed."""
        self._pool.check_open()
        if self.closed:
            raise LocalProtocolError("the stream is closed")

    def check(self) -> None:
        """Raise if the call must start nothing more."""
        self.check_open()
        if self.late:
            raise self.late

    def interrupt(self) -> None:
        """End the current wait, once `closed` or `late` has been set."""
        if interrupt := self._interrupt:
            interrupt()

    @contextlib.contextmanager
    def ended_by(self, interrupt: Callable[[], object]) -> Iterator[None]:
        """Guards a wait that `interrupt` ends. If it does, the reason is raised."""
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
        """Wait for that long."""
        signal = self._pool.rt.event()
        with self.ended_by(signal.set):
            await signal.wait(monotonic() + seconds)
        self.check()

    async def run(self, function: AsyncFunction[T], discard: Callable[[T], object]) -> T:
        """Await `function` in a task, which can be cancelled. A late result goes to `discard`."""
        rt, context = self._pool.rt, contextvars.copy_context()
        done = rt.event()
        outcome: Future[T] = Future()

        async def task() -> None:
            for variable, value in context.items():  # On trio it has the runtime's, not ours.
                variable.set(value)
            try:
                outcome.set_result(await function())
            except BaseException as error:
                if not rt.is_failure(error):
                    raise
                outcome.set_exception(error)
            done.set()

        with self.ended_by(done.set):
            cancel = rt.spawn(task)
            try:
                await done.wait()
                self.check()
            except BaseException:
                cancel()
                outcome.add_done_callback(
                    lambda _: outcome.exception() or discard(outcome.result())
                )
                raise
        return outcome.result()


class ClientExchange:
    """The requests of one call, one after another. `timeout` is for them all. Always `close` it."""

    def __init__(
        self,
        pool: Pool,
        operation: Operation,
        timeout: float | None = None,
        retry: RetryPolicy | None = None,
    ) -> None:
        self.scope = Scope(pool)
        self.shown: Shown = "events" if operation.streamed else "nothing"
        self.keeps_line = False
        """More requests may follow, and the connection is kept for them until `close`."""
        self.line: PooledConnection | None = None
        self._pool = pool
        self._retry = retry or pool.remote.retry
        self._lock = threading.Lock()  # So that a line is not closed after it has been given back.
        self._cancel_timer: Cancel | None = None
        self.start(operation)
        if timeout is not None:
            self._cancel_timer = pool.rt.call_at(
                monotonic() + timeout, partial(self._expire, timeout)
            )

    def start(self, operation: Operation) -> None:
        """Go on to another operation. It is sent by the next `receive`."""
        self.response: Response | None = None
        self._attempts = Attempts(operation, self._retry)
        self._reader: EventReader | None = None
        self._error: JacError | None = None

    async def receive(self, tap: Tap | None = None) -> list[Event]:
        """The next events: at least one. The last sets `response`; a failure is raised."""
        while True:
            self.scope.check_open()
            if error := self._error:
                await self._wait_to_retry(error)
            elif not (self._reader and (line := self.line)):
                await self._send()
            elif events := self._sift(await line.receive(tap)):
                return events

    async def result(self) -> Response:
        """Skip the events, and give the response."""
        while not self.response:
            await self.receive()
        return self.response

    def close(self) -> None:
        """Stop the request, its retries and any other wait. Another task may be waiting."""
        if self._pool.rt.inherited:
            return
        self.scope.closed = True
        self.scope.interrupt()
        self._release()
        if self._cancel_timer:
            self._cancel_timer()

    def abandon(self) -> None:
        """Close soon. For a finaliser, which may run under any lock."""
        if (self.line or self._cancel_timer) and not self.scope.closed:
            self._pool.rt.call_soon(self.close)  # In a forked child this does nothing.

    def _expire(self, timeout: float) -> None:
        self.scope.late = ResponseTimedOut(f"the call took more than {timeout} s", code="timeout")
        self.scope.interrupt()
        with self._lock:
            if self.line:
                self.line.close()

    def _release(self) -> None:
        with self._lock:
            line, self.line = self.line, None
            if line:
                self._pool.release(line, keep=bool(self.response or self._error))

    async def _send(self) -> None:
        pool, scope, key = self._pool, self.scope, self._pool.remote.api_key
        if callable(key):
            key = await scope.run(partial(current_key, pool.rt, key), lambda key: None)
        operation = pool.remote.signed(self._attempts.operation, key)
        with self._lock:  # The last round's connection, which `reuse` prefers if it is of use.
            last, self.line = self.line, None
            if last:
                pool.release(last, keep=True)
        try:
            while True:
                scope.check()
                line = self.line = pool.reuse(operation) or await scope.run(
                    partial(pool.open, operation), pool.release
                )
                scope.check()
                if await line.send(operation):
                    self._reader = line.machine.reader
                    return
                self._release()
        except ConnectionLost as error:
            self._error = error

    def _sift(self, events: list[Event]) -> list[Event]:
        """Act on the last event, and take it away if it is a failure."""
        self.scope.check_open()
        if isinstance(last := events[-1], Finished):
            self.response = last.response
            if not self.keeps_line:
                self._release()
        elif isinstance(last, Failed):
            self._error = last.error
            if self.line and self.line.machine.state != "idle":  # The model may still be at work.
                self.line.close()
            self._release()
            if late := self.scope.late:
                late.status, late.partial = last.error.status, last.error.partial
            events.pop()
        return events

    async def _wait_to_retry(self, error: JacError) -> None:
        self.scope.check()
        wait = self._attempts.wait(error, self._reader, self.shown)
        if wait is None:
            raise error
        await self.scope.sleep(wait)
        self._reader = self._error = None
