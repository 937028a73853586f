"""The runtime for plain threads, on which a task is a thread and a wait blocks.

Python runs signal handlers on the main thread, between any two steps of whatever it is doing. A
KeyboardInterrupt could therefore leave a machine half changed, or a thread started but not counted.
So `protect` hands the main thread's calls to a worker, and the main thread only waits. If it is
interrupted, it cancels the call, which then unwinds from its next wait as any task does.
"""

import contextlib
import queue
import selectors
import socket
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextvars import copy_context
from time import monotonic
from typing import Any, Generic, TypeVar

from jac_bindings._driver.runtime.base import (
    AsyncFunction,
    Attach,
    Bell,
    Cancel,
    Event,
    Receiver,
    run_sync,
)
from jac_bindings._driver.runtime.polling import PollingRuntime
from jac_bindings._driver.runtime.shared_reading import SharedStream
from jac_bindings._driver.runtime.workers import Worker

T = TypeVar("T")

# poll has no ceiling on descriptor numbers and, unlike epoll, needs no descriptor of its own.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
# Only on Linux does shutting a listener down wake the thread that waits on it. Elsewhere that
# thread checks this often, in seconds, whether it has been cancelled.
_LISTENER_RECHECK = 1.0 if sys.platform == "linux" else 0.05
_CTRL_C_DELAY = 0.1  # The main thread checks this often, in seconds, for a Ctrl-C that it missed.


class ThreadsRuntime(PollingRuntime):
    """Runs the driver on threads. Its coroutines never suspend, so `run_sync` can run them."""

    blocking = True

    def __init__(self) -> None:
        super().__init__()
        self._callbacks = Worker(self)
        # Users' callbacks have a thread of their own, because they may wait for one of ours.
        self._user_callbacks = Worker(self)
        self._main_calls = Worker(self)
        self._main_call: _MainCall[Any] | None = None

    def event(self) -> Event:
        return _ThreadsEvent()

    def bell(self) -> Bell:
        return _ThreadsBell(self.check_process)

    def wake(self, event: Event) -> None:
        event.set()

    def _start(self, function: AsyncFunction[None], done: Callable[[], None]) -> Cancel:
        task = _Task()

        def main() -> None:
            _current.task = task
            done()  # The runtime now tracks the thread, so it need not track the task too.
            with contextlib.suppress(_Cancelled):
                run_sync(function())

        self.start_thread(main)
        return task.cancel

    def _schedule(self, callback: Callable[[], object]) -> None:
        # Starting a thread while the interpreter exits would block for ever.
        if not sys.is_finalizing():
            self._callbacks.submit(callback)

    def call_user(self, callback: Callable[[], object]) -> None:
        if not sys.is_finalizing():
            self._user_callbacks.submit(callback)

    def protected(self, function: Callable[[], T]) -> T:
        if threading.get_ident() != threading.main_thread().ident or sys.is_finalizing():
            return function()
        if self._main_call and not self._main_call.ended:
            # The caller is a signal handler, and the worker is busy with the call that it
            # interrupted.
            return function()
        self.check_process()
        call = _MainCall(function)
        try:
            self._main_call = call
            try:
                self._main_calls.submit(call.run)
            except RuntimeError:  # No thread can be started, as when the interpreter exits.
                call.cancel()
                return function()
            call.wait()
        except BaseException:
            call.cancel()
            raise
        return call.result()

    async def protect(self, function: AsyncFunction[T]) -> T:
        return self.protected(lambda: run_sync(function()))

    async def join(self, deadline: float) -> None:
        for worker in (self._main_calls, self._callbacks, self._user_callbacks):
            worker.close()
        await super().join(deadline)

    async def checkpoint(self) -> None:
        _current.task.check()

    @contextlib.contextmanager
    def shield(self) -> Iterator[None]:
        task = _current.task
        before, task.shielded = task.shielded, True
        try:
            yield
        finally:
            task.shielded = before

    async def accept(self, listener: socket.socket) -> socket.socket:
        while True:
            await self.ready(listener, False, _LISTENER_RECHECK)
            with contextlib.suppress(BlockingIOError):
                return listener.accept()[0]

    async def open_stream(self, sock: socket.socket, receiver: Receiver, attach: Attach) -> None:
        SharedStream(self, sock, receiver, attach)

    async def ready(self, sock: socket.socket, writing: bool, recheck: float = 1.0) -> None:
        selector = _Selector()
        selector.register(sock, selectors.EVENT_WRITE if writing else selectors.EVENT_READ)
        # Shutting the socket down wakes this wait. The timeout is for systems where it does not.
        while not selector.select(recheck):
            _current.task.check()
        _current.task.check()


class _Cancelled(BaseException):
    """Unwinds a cancelled task from its next wait."""


class _Task:
    """The cancellation state of the work that one thread is doing."""

    def __init__(self) -> None:
        self.cancelled = False
        self.shielded = False
        self.waiting_on: _ThreadsEvent | None = None

    def cancel(self) -> None:
        self.cancelled = True
        if (event := self.waiting_on) and not self.shielded:
            event.set()

    def check(self) -> None:
        if self.cancelled and not self.shielded:
            raise _Cancelled


class _Current(threading.local):
    def __init__(self) -> None:
        self.task = _Task()  # A user's thread gets one that is never cancelled.


_current = _Current()


def _take(signals: "queue.SimpleQueue[None]", deadline: float | None) -> None:
    """Block until there is a signal to take. Raises queue.Empty at `deadline`."""
    if threading.get_ident() == threading.main_thread().ident:
        # Ctrl-C does not interrupt a wait on Windows, nor anywhere if it lands just before the
        # wait begins. Python then acts on it between two waits.
        while deadline is None or deadline - monotonic() > _CTRL_C_DELAY:
            with contextlib.suppress(queue.Empty):
                return signals.get(timeout=_CTRL_C_DELAY)
    signals.get(timeout=None if deadline is None else max(0, deadline - monotonic()))


class _ThreadsEvent:
    __slots__ = ("signals",)

    def __init__(self) -> None:
        self.signals: queue.SimpleQueue[None] = queue.SimpleQueue()

    def set(self) -> None:
        self.signals.put(None)

    async def wait(self, deadline: float | None = None) -> None:
        task = _current.task
        task.waiting_on = self
        task.check()
        try:
            _take(self.signals, deadline)
        except queue.Empty:
            pass
        finally:
            task.waiting_on = None
        task.check()


class _ThreadsBell:
    """A bell that remembers one ring, since another thread may ring just before the wait."""

    __slots__ = ("_check", "_event")

    def __init__(self, check: Callable[[], None]) -> None:
        self._check = check
        self._event = _ThreadsEvent()

    def ring(self) -> None:
        if self._event.signals.empty():
            self._event.set()

    def wait(self) -> Awaitable[object]:
        self._check()
        return self._event.wait()


class _MainCall(Generic[T]):
    """A call that the main thread has handed to a worker, and can cancel or withdraw."""

    def __init__(self, function: Callable[[], T]) -> None:
        self.ended = False
        # Popping from a list is atomic, so the call is either run or withdrawn, never both.
        self._unclaimed = [function]
        self._context = copy_context()
        self._task = _Task()
        self._signals: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._values: list[T] = []
        self._errors: list[BaseException] = []

    def run(self) -> None:
        """Make the call on this thread, unless it has been withdrawn."""
        if function := self._claim():
            _current.task = self._task
            try:
                self._values.append(self._context.run(function))
            except BaseException as error:
                self._errors.append(error)
            self.ended = True
            self._signals.put(None)

    def wait(self) -> None:
        while not self.ended:
            _take(self._signals, None)

    def cancel(self) -> None:
        """Withdraw the call, or cancel it and wait until it has unwound."""
        self._task.cancel()
        if self._claim():
            self.ended = True
        self.wait()

    def result(self) -> T:
        if self._errors:
            raise self._errors.pop()
        return self._values.pop()

    def _claim(self) -> Callable[[], T] | None:
        try:
            return self._unclaimed.pop()
        except IndexError:
            return None
