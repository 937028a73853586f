"""Ends a call's waits from outside: by its `close`, by its client's, or by its timeout."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from time import monotonic
from typing import TypeVar

from jac_bindings._driver.responses.pool import Pool
from jac_bindings._driver.runtime.base import AsyncFunction
from jac_proto.errors import LocalProtocolError
from jac_proto.responses import ResponseTimedOut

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
