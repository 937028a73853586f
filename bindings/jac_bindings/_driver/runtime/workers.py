"""Hands work to another thread or task, and brings the result back.

`Worker` is the one way to run calls in order on a thread, and `run_blocking` is its short form for
a single call. `TaskCall` is for async work that must be stopped from outside. `run_from_thread`
goes the other way, from a thread to the runtime.

Python cannot stop a thread. A caller that is cancelled therefore abandons its call, which runs on
with nobody waiting. If such a call still produces something that needs closing, such as a socket,
the caller's `discard` function gets it. Each result is either returned or discarded, never both.
"""

import contextvars
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Generic, TypeAlias, TypeVar

from jac_bindings._driver.runtime.base import AsyncFunction, Runtime, log, run_sync
from jac_proto.errors import ConnectionLost, LocalProtocolError

T = TypeVar("T")
Discard: TypeAlias = Callable[[T], object]

_IDLE_TIMEOUT = 1.0  # Seconds for which a worker's thread waits for another call before it ends.


class Worker:
    """Runs calls one at a time, in order, on a thread that starts when needed and ends when idle.

    Call `close` when no more calls will come, or `Runtime.join` waits for the idle thread. With
    `keep_thread`, the thread lasts until then, so that calls can share state that is tied to it.
    """

    def __init__(self, rt: Runtime, keep_thread: bool = False) -> None:
        self._rt = rt
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._serving = threading.Lock()  # The thread that has this lock is the one that serves.
        self._thread: threading.Thread | None = None
        self._idle_timeout = None if keep_thread else _IDLE_TIMEOUT
        self._abandoned = False

    def submit(self, function: Callable[[], object]) -> None:
        """Queue `function` and return at once. An exception from it is logged.

        This waits for no lock, so any thread may call it, and so may a finaliser. If no thread
        can be started it raises RuntimeError, and `function` stays queued for the next attempt.
        """
        self._calls.put(function)
        if not self._serving.locked():
            self._rt.start_thread(self._serve)

    async def run(
        self,
        function: Callable[[], T],
        deadline: float | None = None,
        discard: Discard[T] | None = None,
    ) -> T:
        """Queue `function`, wait for it, and return or raise what it does.

        TimeoutError is raised at `deadline`. That, like cancelling, abandons the worker.
        """
        done, outcome = self._rt.event(), _Outcome(discard)
        withdrawn = False

        def call() -> None:
            if withdrawn:
                return
            try:
                outcome.succeed(function())
            except Exception as error:
                outcome.fail(error)
            except BaseException as error:  # A SystemExit, say, must not end the caller too.
                failure = RuntimeError(repr(error))
                failure.__cause__ = error
                outcome.fail(failure)
            self._rt.wake(done)

        try:
            self.submit(call)
        except RuntimeError:
            withdrawn = True  # The caller sees a failure, so the call must not run later.
            raise
        try:
            await done.wait(deadline)
            if not outcome.ready:
                raise TimeoutError
        except BaseException:
            if not outcome.ready:
                self.abandon()
            outcome.abandon()
            raise
        return outcome.take()

    def close(self) -> None:
        """Let the thread end as soon as it has run the calls that are queued."""
        self._idle_timeout = 0.0
        self._calls.put(None)

    def abandon(self) -> None:
        """Close the worker, and stop `Runtime.join` from waiting for a call that may be stuck."""
        self._abandoned = True
        self._rt.untrack(self._thread)
        self.close()

    def _serve(self) -> None:
        # Checking the queue again after the release catches a call that came just before it.
        while not self._calls.empty() and self._serving.acquire(blocking=False):
            try:
                self._thread = threading.current_thread()
                if self._abandoned:
                    self._rt.untrack(self._thread)
                self._run_until_idle()
            finally:
                self._serving.release()

    def _run_until_idle(self) -> None:
        while True:
            try:
                function = self._calls.get(timeout=self._idle_timeout)
            except queue.Empty:
                return
            try:
                if function:
                    function()
            except Exception:
                log.exception("a callback failed")
            del function  # It may refer to a turn or a session that the user has dropped.


async def run_blocking(
    rt: Runtime,
    function: Callable[[], T],
    deadline: float | None = None,
    discard: Discard[T] | None = None,
) -> T:
    """Call `function` on a thread of its own, as `Worker.run` does."""
    worker = Worker(rt)
    try:
        return await worker.run(function, deadline, discard)
    finally:
        worker.close()


class TaskCall(Generic[T]):
    """One call of an async function, made in a task of its own so that it can be interrupted."""

    def __init__(
        self, rt: Runtime, function: AsyncFunction[T], discard: Discard[T] | None = None
    ) -> None:
        self._rt = rt
        self._function = function
        self._outcome = _Outcome(discard)
        self._done = rt.event()
        self._interrupted = False

    async def run(self, deadline: float | None = None) -> T:
        """Start the task, wait for it, and return or raise what the function does.

        LocalProtocolError is raised after `interrupt`, and TimeoutError at `deadline`. Either, like
        cancelling, cancels the task.
        """
        cancel = self._rt.spawn(partial(self._call, contextvars.copy_context()))
        try:
            await self._done.wait(deadline)
            if self._interrupted:
                raise LocalProtocolError("the call was interrupted")
            if not self._outcome.ready:
                raise TimeoutError
        except BaseException:
            cancel()
            self._outcome.abandon()
            raise
        return self._outcome.take()

    def interrupt(self) -> None:
        """End the wait in `run`. Call this on the runtime."""
        self._interrupted = True
        self._done.set()

    async def _call(self, context: contextvars.Context) -> None:
        # On trio a new task has the runtime's context variables rather than the caller's.
        for variable, value in context.items():
            variable.set(value)
        try:
            self._outcome.succeed(await self._function())
        except BaseException as error:
            if not self._rt.is_failure(error):
                raise
            self._outcome.fail(error)
        self._done.set()


def run_from_thread(rt: Runtime, function: AsyncFunction[T]) -> T:
    """From a worker's thread, run `function` on the runtime and block until it has ended."""
    if rt.blocking:
        return run_sync(function())
    future: Future[T] = Future()

    async def task() -> None:
        try:
            future.set_result(await function())
        except Exception as error:
            future.set_exception(error)
        finally:
            if not future.done():
                future.set_exception(ConnectionLost("the event loop is shutting down"))

    rt.call_soon(lambda: rt.spawn(task))
    return future.result()


class _Outcome(Generic[T]):
    """What a call has returned or raised, on its way to a waiter who may give up.

    The value is kept in a list because popping is atomic, so only one thread can take it. Popping
    the error avoids a reference cycle through its traceback.
    """

    def __init__(self, discard: Discard[T] | None) -> None:
        self.ready = False
        self._discard = discard
        self._abandoned = False
        self._values: list[T] = []
        self._errors: list[BaseException] = []

    def succeed(self, value: T) -> None:
        self._values.append(value)
        self.ready = True
        if self._abandoned:
            self.abandon()

    def fail(self, error: BaseException) -> None:
        self._errors.append(error)
        self.ready = True

    def take(self) -> T:
        if self._errors:
            raise self._errors.pop()
        return self._values.pop()

    def abandon(self) -> None:
        self._abandoned = True
        try:
            value = self._values.pop()
        except IndexError:
            return
        if self._discard:
            self._discard(value)
