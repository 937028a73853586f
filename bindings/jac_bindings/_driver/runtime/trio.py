"""The runtime for trio."""

import contextlib
import contextvars
import math
import socket
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import TypeVar

from jac_bindings._driver.runtime.base import (
    SECOND_WAITER_POLL,
    AsyncFunction,
    Bell,
    Cancel,
    Event,
    TaskWatch,
)
from jac_bindings._driver.runtime.polling import PollingRuntime

try:
    import trio
    from trio.lowlevel import current_task, reschedule, wait_task_rescheduled
except ModuleNotFoundError as error:
    error.add_note("jac_bindings.trio needs the trio extra: pip install trio")
    raise

T = TypeVar("T")


class TrioRuntime(PollingRuntime):
    """Runs tasks as trio's system tasks, since a nursery would wrap users' exceptions in groups."""

    def __init__(self) -> None:
        super().__init__()
        self._token = trio.lowlevel.current_trio_token()
        self._context = contextvars.copy_context()

    def event(self) -> Event:
        return _TrioEvent()

    def bell(self) -> Bell:
        return _TrioBell()

    def _start(self, function: AsyncFunction[None], done: Callable[[], None]) -> Cancel:
        scope = trio.CancelScope()

        async def main() -> None:
            try:
                with scope:
                    await function()
            finally:
                done()

        trio.lowlevel.spawn_system_task(main, name="jac-proto", context=self._context.copy())
        return scope.cancel

    def _schedule(self, callback: Callable[[], object]) -> None:
        # An abandoned thread may call this after trio has finished.
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(callback)

    async def checkpoint(self) -> None:
        await trio.lowlevel.checkpoint()

    def shield(self) -> trio.CancelScope:
        return trio.CancelScope(shield=True)

    @trio.lowlevel.enable_ki_protection
    def protected(self, function: Callable[[], T]) -> T:
        return function()

    @trio.lowlevel.enable_ki_protection
    async def protect(self, function: AsyncFunction[T]) -> T:
        return await function()

    def watch_task(self) -> TaskWatch:
        return _TrioWatch()

    async def ready(self, sock: socket.socket, writing: bool) -> None:
        await (trio.lowlevel.wait_writable if writing else trio.lowlevel.wait_readable)(sock)


class _TrioWatch(TaskWatch):
    """trio shows a cancellation only to the task itself, and only until its scope exits."""

    def __init__(self) -> None:
        self._task = current_task()

    def cancelled(self) -> bool:
        try:
            return current_task() is self._task and trio.current_effective_deadline() == -math.inf
        except RuntimeError:  # A finaliser or a worker thread may ask from outside any task.
            return False


class _TrioBell:
    __slots__ = ("_task",)

    def __init__(self) -> None:
        self._task: trio.lowlevel.Task | None = None

    def ring(self) -> None:
        if task := self._task:
            self._task = None
            reschedule(task)

    def wait(self) -> Awaitable[object]:
        if self._task is not None:
            return trio.sleep(SECOND_WAITER_POLL)
        self._task = current_task()
        return wait_task_rescheduled(self._abort)

    def _abort(self, raise_cancel: object) -> trio.lowlevel.Abort:
        self._task = None
        return trio.lowlevel.Abort.SUCCEEDED


class _TrioEvent:
    __slots__ = ("_event", "set")

    def __init__(self) -> None:
        self._event = trio.Event()
        self.set = self._event.set

    async def wait(self, deadline: float | None = None) -> None:
        if deadline is None:
            return await self._event.wait()
        with trio.move_on_after(max(0.0, deadline - monotonic())):
            await self._event.wait()
