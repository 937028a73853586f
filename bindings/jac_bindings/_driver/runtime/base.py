"""What the driver needs from asyncio, trio or threads.

The driver is ordinary `async def` code. Its every wait goes through a `Runtime`, so on the threads
runtime, which blocks instead of suspending, `run_sync` takes a coroutine to its end in one step.
Times are `time.monotonic()` on every runtime.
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

SMALL_READ = 64 * 1024  # The events of one read should stay in the processor's cache.
LARGE_READ = 512 * 1024  # While files move, fewer reads matter more.
SECOND_WAITER_POLL = 0.01  # Tasks that share an iterator share its bell, which wakes only one.
log = logging.getLogger("jac_proto")
_local = threading.local()


class Event(Protocol):
    """A signal that fires once, for one waiter."""

    def set(self) -> None:
        """Wake the waiter. A worker thread uses `Runtime.wake` instead."""

    async def wait(self, deadline: float | None = None) -> None:
        """Return when set, or at `deadline`."""


class Bell(Protocol):
    """Wakes one waiter, again and again, at the least cost that the runtime allows."""

    def ring(self) -> None:
        """Wake the waiter, if there is one. Not for worker threads."""

    def wait(self) -> Awaitable[object]:
        """Wait for the next ring. It may return early, so look again at what you wait for."""


class Receiver(Protocol):
    """What a stream reports to. A stream never calls it from inside one of its own methods."""

    read_size: int
    """The most that the next read should take."""

    def on_data(self, data: bytes | memoryview) -> None:
        """Bytes arrived, perhaps in a buffer that the next read reuses."""

    def on_eof(self) -> None:
        """Nothing more will arrive."""

    def on_drained(self) -> None:
        """The stream has stopped being busy."""


class Stream(Protocol):
    """A connected socket. No method waits."""

    busy: bool
    """Part of the last write has yet to reach the kernel."""

    def write(self, data: bytes | bytearray) -> None:
        """Send `data`. Only allowed when not busy."""

    def write_eof(self) -> None:
        """Close the sending half."""

    def pause(self, paused: bool) -> None:
        """Stop or resume reading."""

    def abort(self) -> None:
        """Close at once."""


class TaskWatch:
    """Looks for a cancellation of one task. This base class is for a caller that is no task."""

    def cancelled(self) -> bool:
        """Whether a cancellation has come since the watch began, and stands. For any thread."""
        return False

    def ended(self) -> bool:
        """Whether the task has ended with such a cancellation. For any thread."""
        return False

    def renew(self) -> None:
        """If the watched task is the caller, disregard the cancellations that it has had."""


Attach: TypeAlias = Callable[[Stream], object]


class Runtime(ABC):
    """A runtime's primitives, and the group of tasks and threads that one client or server owns."""

    blocking: ClassVar[bool] = False
    """Waits block the thread, so users' async functions cannot run."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # A finaliser may call in while it is held.
        self._running: set[object] = set()
        self._exiting: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._idle: list[Event] = []
        self._pid = os.getpid()

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy. Its sockets and locks are the parent's."""
        return self._pid != os.getpid()

    def check_process(self) -> None:
        """Raise in a forked child, which has none of the threads that a wait would need."""
        if self.inherited:
            raise LocalProtocolError("this was opened before the process forked; open another")

    @abstractmethod
    def bell(self) -> Bell:
        """A new bell."""

    @abstractmethod
    def event(self) -> Event:
        """A new event."""

    @abstractmethod
    def _start(self, function: AsyncFunction[None], done: Callable[[], None]) -> Cancel:
        """Run `function` as a task, and call `done` however it ends."""

    @abstractmethod
    def _schedule(self, callback: Callable[[], object]) -> None:
        """Queue `callback` from any thread."""

    def call_soon(self, callback: Callable[[], object]) -> None:
        """Run `callback` on the runtime, never inline. For any thread, and for finalisers."""
        if self._pid == os.getpid():  # A child's finaliser must not touch its parent's session.
            self._schedule(callback)

    @abstractmethod
    async def checkpoint(self) -> None:
        """Let other tasks run, and notice cancellation."""

    @abstractmethod
    async def accept(self, listener: socket.socket) -> socket.socket:
        """The next connection on a non-blocking listener."""

    @abstractmethod
    async def open_stream(self, sock: socket.socket, receiver: Receiver, attach: Attach) -> None:
        """Take over a connected socket. `attach` gets the stream before `receiver` hears of it."""

    def shield(self) -> contextlib.AbstractContextManager[object]:
        """Lets clean-up wait although its task has been cancelled."""
        return contextlib.nullcontext()

    def protected(self, function: Callable[[], T]) -> T:
        """Call `function` so that Ctrl-C cannot land inside it and leave its work half done."""
        return function()

    async def protect(self, function: AsyncFunction[T]) -> T:
        """Await `function` so that Ctrl-C reaches it only at a wait, as a cancellation does."""
        return await function()

    def watch_task(self) -> TaskWatch:
        """Begin to watch the current task."""
        return TaskWatch()

    def if_never_started(
        self, coroutine: Coroutine[Any, Any, T], cancel: Cancel
    ) -> Coroutine[Any, Any, T]:
        """Have `cancel` called if `coroutine` becomes a task that is cancelled before it starts."""
        return coroutine

    def call_user(self, callback: Callable[[], object]) -> None:
        """Like `call_soon`, for a user's callback, which on threads may block."""
        self.call_soon(callback)

    def is_failure(self, error: BaseException) -> bool:
        """Whether a user's function has failed with `error`, rather than been interrupted."""
        return isinstance(error, Exception | SystemExit)

    def wake(self, event: Event) -> None:
        """Set `event` from any thread."""
        self.call_soon(event.set)

    async def sleep_until(self, deadline: float) -> None:
        """Wait until `deadline`."""
        await self.event().wait(deadline)

    def call_at(self, when: float, callback: Callable[[], object]) -> Cancel:
        """Run `callback` on the runtime at `when`. Cancelling may come too late to stop it."""

        async def timer() -> None:
            await self.sleep_until(when)
            callback()

        return self.spawn(timer)

    def spawn(self, function: AsyncFunction[None]) -> Cancel:
        """Start a task. On asyncio, one that is cancelled at once may never run at all."""

        async def guarded() -> None:
            try:
                await function()
            except Exception:
                log.exception("a background task failed")

        self._running.add(guarded)
        try:
            return self._start(guarded, lambda: self.release(guarded))
        except BaseException:
            self.release(guarded)
            raise

    def start_thread(self, function: Callable[[], object]) -> Cancel:
        """Start a thread. Calling the result abandons it: `join` no longer waits for it."""
        context = contextvars.copy_context()

        def main() -> None:
            try:
                context.run(function)
            finally:
                with self._lock:
                    if threading.current_thread() in self._running:
                        self._exiting.add(threading.current_thread())
                    self.release(threading.current_thread())

        # No lock here: a finaliser may be the caller, or run on the new thread as it starts.
        thread = threading.Thread(target=main, name="jac-proto", daemon=True)
        try:
            self._running.add(thread)
            thread.start()
        except BaseException:
            self.release(thread)
            raise
        return lambda: self.release(thread)

    async def join(self, deadline: float) -> None:
        """Wait until every task and thread has ended, or until `deadline`."""
        idle = self.event()
        with self._lock:
            # A callback that closes its own session must not wait for itself.
            self._running.discard(threading.current_thread())
            if waiting := bool(self._running):
                self._idle.append(idle)
        if waiting:
            with self.shield():
                await idle.wait(deadline)
        with self._lock:
            exiting = set(self._exiting) - {threading.current_thread()}
        for thread in exiting:
            thread.join()

    def hold(self, member: object) -> None:
        """Have `join` wait until `member` is released."""
        self._running.add(member)

    def release(self, member: object) -> None:
        """A task, a thread or something that was held has ended."""
        with self._lock:
            self._running.discard(member)
            while self._idle and not self._running:
                self.wake(self._idle.pop())


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a driver coroutine on the threads runtime."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    coroutine.close()
    raise RuntimeError("async code cannot run on the threads runtime")


def needs_a_loop(what: str) -> LocalProtocolError:
    """The refusal of `what`, which is async, by the threads runtime."""
    return LocalProtocolError(f"{what} needs the asyncio or trio binding")


async def awaited(rt: Runtime, value: Awaitable[T], what: str = "an async function") -> T:
    """Await what a user's function has returned, if the runtime can.

    A lambda or a decorator can hide an async function from the checks at set-up.
    """
    if rt.blocking:
        if inspect.iscoroutine(value):
            value.close()  # Or Python would warn that it was never awaited.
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
    """This thread's buffer for socket reads. Its pages take memory only once they are used."""
    try:
        buffer: memoryview = _local.buffer
    except AttributeError:
        buffer = _local.buffer = memoryview(mmap.mmap(-1, LARGE_READ, access=mmap.ACCESS_COPY))
    return buffer
