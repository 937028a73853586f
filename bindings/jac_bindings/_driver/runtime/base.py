"""The interface through which the driver waits, whether on asyncio, trio or plain threads.

The driver is written once, as ordinary `async def` code, and every wait in it goes through a
`Runtime`. On asyncio and trio a wait suspends the task. On the threads runtime it blocks instead,
so a driver coroutine never suspends and `run_sync` takes it to its end in one step.

Code that runs "on the runtime" runs on the event loop's thread, or on any thread if the runtime is
threads. A method may be called only there, unless it says that any thread may call it. Deadlines
are `time.monotonic()` values on every runtime.

A runtime also tracks every task and thread that it starts, so that closing a client or a server can
wait in `join` until nothing is left running.
"""

import contextlib
import contextvars
import inspect
import logging
import mmap
import os
import socket
import threading
import types
import weakref
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any, ClassVar, Protocol, TypeAlias, TypeVar

from jac_proto.errors import LocalProtocolError

T = TypeVar("T")
Cancel: TypeAlias = Callable[[], object]
AsyncFunction: TypeAlias = Callable[[], Coroutine[Any, Any, T]]
Attach: TypeAlias = Callable[["Stream"], object]

SMALL_READ = 64 * 1024  # The events from a read this small stay in the processor's cache.
LARGE_READ = 512 * 1024  # While files move, it matters more to make few reads.
# A bell wakes only one task, so a second task that shares the same iterator polls this often.
SECOND_WAITER_POLL = 0.01
log = logging.getLogger("jac_proto")
_local = threading.local()


class Event(Protocol):
    """A signal that fires once, for one waiter."""

    def set(self) -> None:
        """Wake the waiter. Code that is not on the runtime uses `Runtime.wake` instead."""

    async def wait(self, deadline: float | None = None) -> None:
        """Return when set, or at `deadline`."""


class Bell(Protocol):
    """A reusable signal for one waiter. It costs less than a new `Event` for each token."""

    def ring(self) -> None:
        """Wake the waiter, if there is one. Call this on the runtime."""

    def wait(self) -> Awaitable[object]:
        """Wait for the next ring. This may return early, so check your condition in a loop."""


class Receiver(Protocol):
    """The callbacks of a `Stream`, which never calls them from inside one of its own methods."""

    read_size: int
    """The largest number of bytes that the next read should take."""

    def on_data(self, stream: "Stream", data: bytes | memoryview) -> None:
        """Take bytes that have arrived. The next read may overwrite their buffer."""

    def on_eof(self, stream: "Stream") -> None:
        """Note that nothing more will arrive."""

    def on_drained(self) -> None:
        """Note that the stream is no longer busy, and can take another write."""


class Stream(Protocol):
    """A connected socket. None of its methods waits."""

    busy: bool
    """True while part of the last write has yet to reach the kernel."""

    def write(self, data: bytes | bytearray) -> None:
        """Send `data`. The stream must not be busy."""

    def write_eof(self) -> None:
        """Close the sending half."""

    def pause(self, paused: bool) -> None:
        """Stop or resume reading."""

    def redirect(self, receiver: Receiver) -> None:
        """Call `receiver` from now on. On threads, one more call may reach the old one."""

    def abort(self) -> None:
        """Close at once."""


class TaskWatch:
    """Tells whether one task has been cancelled, before that task has had time to react.

    A client asks this before it starts a tool. The base class stands for a caller that is not a
    task, and so is never cancelled. Any thread may call `cancelled` and `ended`.
    """

    def cancelled(self) -> bool:
        """Return True if a cancellation has come since the watch began and is still in force."""
        return False

    def ended(self) -> bool:
        """Return True if the task has ended with such a cancellation."""
        return False

    def renew(self) -> None:
        """If the watched task is the caller, disregard the cancellations that it has had."""


class Runtime(ABC):
    """A runtime's primitives, and the group of tasks and threads that one client or server owns."""

    blocking: ClassVar[bool] = False
    """True if waits block the thread, in which case users' async functions cannot run."""

    def __init__(self) -> None:
        # The lock is reentrant because a finaliser may run on a thread that already has it.
        self._lock = threading.RLock()
        self._running: set[object] = set()
        # These threads have finished their work but may not have exited yet.
        self._exiting: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._joiners: list[Event] = []
        self._pid = os.getpid()

    @property
    def inherited(self) -> bool:
        """True in a forked child, where the runtime's sockets and locks belong to the parent."""
        return self._pid != os.getpid()

    def check_process(self) -> None:
        """Raise in a forked child, which has none of the threads that a wait would need."""
        if self.inherited:
            raise LocalProtocolError("this was opened before the process forked; open another")

    @abstractmethod
    def bell(self) -> Bell:
        """Make a new bell."""

    @abstractmethod
    def event(self) -> Event:
        """Make a new event."""

    def call_soon(self, callback: Callable[[], object]) -> None:
        """Run `callback` on the runtime later. Any thread may call this, and so may a finaliser."""
        # A finaliser in a forked child must not touch the parent's session.
        if self._pid == os.getpid():
            self._schedule(callback)

    @abstractmethod
    async def checkpoint(self) -> None:
        """Let other tasks run, and notice cancellation."""

    @abstractmethod
    async def accept(self, listener: socket.socket) -> socket.socket:
        """Wait for the next connection on a non-blocking listener."""

    @abstractmethod
    async def open_stream(self, sock: socket.socket, receiver: Receiver, attach: Attach) -> None:
        """Take over a connected socket. `attach` gets the stream before `receiver` hears of it."""

    def shield(self) -> contextlib.AbstractContextManager[object]:
        """Return a context in which clean-up can wait although its task has been cancelled."""
        return contextlib.nullcontext()

    def protected(self, function: Callable[[], T]) -> T:
        """Call `function` so that Ctrl-C cannot land inside it and leave its work half done."""
        return function()

    async def protect(self, function: AsyncFunction[T]) -> T:
        """Await `function` so that Ctrl-C reaches it only at a wait, as a cancellation does."""
        return await function()

    def watch_task(self) -> TaskWatch:
        """Begin to watch the current task for a cancellation."""
        return TaskWatch()

    def if_never_started(
        self, coroutine: Coroutine[Any, Any, T], cancel: Cancel
    ) -> Coroutine[Any, Any, T]:
        """Have `cancel` called if `coroutine` becomes a task that is cancelled before it starts."""
        return coroutine

    def call_user(self, callback: Callable[[], object]) -> None:
        """Run a user's callback as `call_soon` does. On threads the callback may block."""
        self.call_soon(callback)

    def is_failure(self, error: BaseException) -> bool:
        """Return True if `error` is a failure of a user's function, and not a cancellation."""
        return isinstance(error, Exception | SystemExit)

    def wake(self, event: Event) -> None:
        """Set `event` from any thread."""
        self.call_soon(event.set)

    async def sleep_until(self, deadline: float) -> None:
        """Wait until `deadline`."""
        await self.event().wait(deadline)

    def call_at(self, when: float, callback: Callable[[], object]) -> Cancel:
        """Run `callback` on the runtime at `when`, and return a function that cancels the timer.

        The callback may still run if it was about to when the timer was cancelled.
        """

        async def timer() -> None:
            await self.sleep_until(when)
            callback()

        return self.spawn(timer)

    def spawn(self, function: AsyncFunction[None]) -> Cancel:
        """Start a task, and return a function that cancels it. An exception from it is logged.

        On asyncio, a task that is cancelled at once may never run, not even its `finally` blocks.
        """

        async def logged() -> None:
            try:
                await function()
            except Exception:
                log.exception("a background task failed")

        self._running.add(logged)
        try:
            return self._start(logged, lambda: self.untrack(logged))
        except BaseException:
            self.untrack(logged)
            raise

    def start_thread(self, function: Callable[[], object]) -> Cancel:
        """Start a thread, and return a function that stops `join` from waiting for it."""
        context = contextvars.copy_context()

        def main() -> None:
            try:
                context.run(function)
            finally:
                with self._lock:
                    if threading.current_thread() in self._running:
                        self._exiting.add(threading.current_thread())
                    self.untrack(threading.current_thread())

        # This takes no lock, because a finaliser may be the caller, or may run on the new thread
        # while `start` waits for that thread.
        thread = threading.Thread(target=main, name="jac-proto", daemon=True)
        try:
            self._running.add(thread)
            thread.start()
        except BaseException:
            self.untrack(thread)
            raise
        return lambda: self.untrack(thread)

    async def join(self, deadline: float) -> None:
        """Wait until everything that the runtime tracks has ended, or until `deadline`."""
        idle = self.event()
        with self._lock:
            # A callback that closes its own session must not wait for itself.
            self._running.discard(threading.current_thread())
            if waiting := bool(self._running):
                self._joiners.append(idle)
        if waiting:
            with self.shield():
                await idle.wait(deadline)
        with self._lock:
            exiting = set(self._exiting) - {threading.current_thread()}
        for thread in exiting:
            thread.join()

    def track(self, member: object) -> None:
        """Make `join` wait until `member` is passed to `untrack`."""
        self._running.add(member)

    def untrack(self, member: object) -> None:
        """Stop `join` from waiting for `member`. Any thread may call this, more than once."""
        with self._lock:
            self._running.discard(member)
            while self._joiners and not self._running:
                self.wake(self._joiners.pop())

    @abstractmethod
    def _start(self, function: AsyncFunction[None], done: Callable[[], None]) -> Cancel:
        """Run `function` as a task, and call `done` however it ends."""

    @abstractmethod
    def _schedule(self, callback: Callable[[], object]) -> None:
        """Queue `callback` from any thread."""


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a driver coroutine to its end on the threads runtime, where it never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    coroutine.close()
    raise RuntimeError("async code cannot run on the threads runtime")


def needs_a_loop(what: str) -> LocalProtocolError:
    """Return the error with which the threads runtime refuses `what`, which is async."""
    return LocalProtocolError(f"{what} needs the asyncio or trio binding")


async def awaited(rt: Runtime, value: Awaitable[T], what: str = "an async function") -> T:
    """Await what a user's function has returned, or raise LocalProtocolError on threads.

    The checks at set-up are not enough, since a lambda or a decorator can hide an async function.
    """
    if rt.blocking:
        if inspect.iscoroutine(value):
            value.close()  # Python would otherwise warn that it was never awaited.
        raise needs_a_loop(what)
    return await value


@types.coroutine
def in_context(
    context: contextvars.Context, coroutine: Coroutine[Any, Any, T]
) -> Generator[Any, Any, T]:
    """Await `coroutine` with the variables of `context`, without the cost of a new task."""
    resume: Callable[[Any], Any] = coroutine.send
    value = None
    while True:
        try:
            request = context.run(resume, value)
        except StopIteration as stop:
            result: T = stop.value
            return result
        try:
            resume, value = coroutine.send, (yield request)
        except BaseException as error:
            resume, value = coroutine.throw, error


def read_buffer() -> memoryview:
    """Return this thread's buffer for socket reads. Its pages take memory only once used."""
    try:
        buffer: memoryview = _local.buffer
    except AttributeError:
        buffer = _local.buffer = memoryview(mmap.mmap(-1, LARGE_READ, access=mmap.ACCESS_COPY))
    return buffer
