"""Calls between a runtime and plain threads, in both directions."""

import queue
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from jac_bindings._driver.runtime.base import AsyncFunction, Cancel, Runtime, run_sync
from jac_proto.errors import ConnectionLost

T = TypeVar("T")


class Worker:
    """One thread that runs blocking calls, one at a time. It starts on first use."""

    def __init__(self, rt: Runtime) -> None:
        self._rt = rt
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._abandon: Cancel | None = None

    async def run(self, function: Callable[[], T]) -> T:
        """Call `function` in the thread. Cancellation abandons both; later calls get another."""
        done = self._rt.event()
        values: list[T] = []
        errors: list[Exception] = []

        def call() -> None:
            try:
                values.append(function())
            except Exception as error:
                errors.append(error)
            except BaseException as error:  # Such as SystemExit. It must not end the caller too.
                errors.append(RuntimeError(repr(error)))
                errors[0].__cause__ = error
            self._rt.wake(done)

        if self._abandon is None:
            calls = self._calls
            self._abandon = self._rt.start_thread(lambda: _serve(calls))
        abandon = self._abandon
        self._calls.put(call)
        try:
            await done.wait()
        except BaseException:
            abandon()
            self.close()
            raise
        if errors:
            raise errors.pop()
        return values[0]

    def close(self) -> None:
        """Let the thread end."""
        self._calls.put(None)
        self._calls, self._abandon = queue.SimpleQueue(), None


def _serve(calls: "queue.SimpleQueue[Callable[[], None] | None]") -> None:
    while call := calls.get():
        call()


async def run_blocking(rt: Runtime, function: Callable[[], T]) -> T:
    """Call `function` in a thread of its own, which cancellation abandons."""
    worker = Worker(rt)
    try:
        return await worker.run(function)
    finally:
        worker.close()


def run_from_thread(rt: Runtime, function: AsyncFunction[T]) -> T:
    """From a worker thread, run `function` on the runtime and wait for it."""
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
