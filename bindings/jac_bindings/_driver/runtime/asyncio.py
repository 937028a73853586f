"""The runtime for asyncio and for compatible loops such as uvloop."""

import asyncio
import contextlib
import socket
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine, Generator
from time import monotonic
from types import CoroutineType, MethodType
from typing import Any, TypeVar, cast

from jac_bindings._driver.runtime.base import (
    SECOND_WAITER_POLL,
    AsyncFunction,
    Attach,
    Bell,
    Cancel,
    Event,
    Receiver,
    Runtime,
    TaskWatch,
    read_buffer,
)

T = TypeVar("T")


class AsyncioRuntime(Runtime):
    """Runs on the current loop. It uses transports, since not every loop can watch a socket."""

    def __init__(self) -> None:
        super().__init__()
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        # The loop refers to its tasks only weakly, so this set keeps them alive.
        self._tasks: set[asyncio.Task[None]] = set()

    def event(self) -> Event:
        return _AsyncioEvent(self._loop.create_future())

    def bell(self) -> Bell:
        return _AsyncioBell(self._loop)

    def _start(self, function: AsyncFunction[None], done: Callable[[], None]) -> Cancel:
        def finished(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            done()

        # `create_task` could use an eager factory, which would run the task under the caller's
        # lock.
        task = asyncio.Task(function(), loop=self._loop)
        self._tasks.add(task)
        task.add_done_callback(finished)
        return task.cancel

    def _schedule(self, callback: Callable[[], object]) -> None:
        # An abandoned thread may call this after the loop has closed.
        with contextlib.suppress(RuntimeError):
            if threading.get_ident() == self._thread:
                self._loop.call_soon(callback)
            else:
                self._loop.call_soon_threadsafe(callback)

    def shield(self) -> contextlib.AbstractContextManager[object]:
        # asyncio cancels one wait, but an anyio scope cancels every wait in it, even in clean-up.
        anyio = sys.modules.get("anyio")
        return anyio.CancelScope(shield=True) if anyio else super().shield()

    def watch_task(self) -> TaskWatch:
        task = asyncio.current_task(self._loop)
        return _AsyncioWatch(task) if task else TaskWatch()

    def if_never_started(
        self, coroutine: Coroutine[Any, Any, T], cancel: Cancel
    ) -> Coroutine[Any, Any, T]:
        return _CancelAwareCoroutine(coroutine, cancel)

    def is_failure(self, error: BaseException) -> bool:
        # Awaiting a cancelled future raises CancelledError too, though our task was not cancelled.
        if isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task(self._loop)):
            return not task.cancelling()
        return super().is_failure(error)

    def call_at(self, when: float, callback: Callable[[], object]) -> Cancel:
        return self._loop.call_later(when - monotonic(), callback).cancel

    async def checkpoint(self) -> None:
        await asyncio.sleep(0)

    async def accept(self, listener: socket.socket) -> socket.socket:
        return (await self._loop.sock_accept(listener))[0]

    async def open_stream(self, sock: socket.socket, receiver: Receiver, attach: Attach) -> None:
        # asyncio's own loops allocate 256 KiB for each read unless they are given a buffer.
        kind = _BufferedStream if isinstance(self._loop, asyncio.BaseEventLoop) else _Stream
        await self._loop.create_connection(lambda: kind(self, sock, receiver, attach), sock=sock)


class _AsyncioWatch(TaskWatch):
    """Counts the task's requests to cancel, which asyncio shows before it delivers them."""

    def __init__(self, task: "asyncio.Task[Any]") -> None:
        self._task = task
        self._before = task.cancelling()

    def cancelled(self) -> bool:
        return self._task.cancelling() > self._before

    def ended(self) -> bool:
        return self._task.done() and self.cancelled()

    def renew(self) -> None:
        if asyncio.current_task(self._task.get_loop()) is self._task:
            self._before = self._task.cancelling()


class _CancelAwareCoroutine(Coroutine[Any, Any, T]):
    """Wraps a coroutine, and calls `cancel` if its task is cancelled before its first step.

    asyncio throws such a cancellation in before the coroutine's first line, where no `try` can
    catch it, so only an object with a `throw` method of its own can notice it. Advancing a real
    coroutine into a `try` beforehand does not work, because Python then refuses to await it.

    Users pass this object wherever they would pass a coroutine. Libraries that start tasks often
    check it with `inspect.iscoroutine`, which is why it reports a coroutine's class, as a proxy
    does.
    """

    def __init__(self, coroutine: Coroutine[Any, Any, T], cancel: Cancel) -> None:
        self._coroutine = coroutine
        self._cancel = cancel

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return CoroutineType

    def __await__(self) -> Generator[Any, Any, T]:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        self._cancel()
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()


class _AsyncioBell:
    __slots__ = ("_future", "_loop")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._future: asyncio.Future[None] | None = None

    def ring(self) -> None:
        if (future := self._future) is not None:
            self._future = None
            try:  # noqa: SIM105
                future.set_result(None)
            except asyncio.InvalidStateError:  # Its waiter has been cancelled.
                pass

    def wait(self) -> Awaitable[None]:
        if self._future is not None and not self._future.done():
            return asyncio.sleep(SECOND_WAITER_POLL)
        future = self._future = self._loop.create_future()
        return future


class _AsyncioEvent:
    __slots__ = ("_future",)

    def __init__(self, future: "asyncio.Future[None]") -> None:
        self._future = future

    def set(self) -> None:
        if not self._future.done():
            self._future.set_result(None)

    async def wait(self, deadline: float | None = None) -> None:
        if deadline is None:
            return await self._future
        timer = self._future.get_loop().call_later(deadline - monotonic(), self.set)
        try:
            await self._future
        finally:
            timer.cancel()


class _Stream(asyncio.Protocol):
    """An asyncio protocol that is also the `Stream` for its transport."""

    def __init__(
        self, rt: AsyncioRuntime, sock: socket.socket, receiver: Receiver, attach: Attach
    ) -> None:
        self.busy = False
        self._sock = sock
        self._buffer = read_buffer()
        self._rt = rt
        self._attach = attach
        self._set_receiver(receiver)

    def _set_receiver(self, receiver: Receiver) -> None:
        self._receiver = receiver
        # The transport calls the receiver directly, which saves a Python call for each read.
        self.data_received = MethodType(receiver.on_data, self)  # type: ignore[method-assign]

    def redirect(self, receiver: Receiver) -> None:
        self._set_receiver(receiver)
        if not self._transport.is_closing():
            self._transport.set_protocol(self)  # uvloop looks `data_received` up only here.

    def connection_made(self, transport: Any) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(0)
        # `join` must wait for the socket, which closes one turn of the loop after `abort`.
        self._rt.track(self)
        self._attach(self)
        del self._attach

    def eof_received(self) -> bool:
        self._receiver.on_eof(self)
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self.busy = False
        self._receiver.on_eof(self)
        self._rt.untrack(self)
        del self.data_received  # It refers to this object, which would make a cycle.

    def pause_writing(self) -> None:
        self.busy = True

    def resume_writing(self) -> None:
        self.busy = False
        # Closing from inside the transport's write callback would make it close twice.
        self._rt.call_soon(self._receiver.on_drained)

    def write(self, data: bytes | bytearray) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def write_eof(self) -> None:
        with contextlib.suppress(OSError):
            self._transport.write_eof()

    def pause(self, paused: bool) -> None:
        if paused:
            self._transport.pause_reading()
        else:
            self._transport.resume_reading()

    def abort(self) -> None:
        if not self._transport.is_closing():
            self._transport.abort()


class _BufferedStream(_Stream, asyncio.BufferedProtocol):
    """A stream that reads into the thread's shared buffer."""

    def connection_lost(self, exc: Exception | None) -> None:
        # asyncio stops reading after a failed write, but the peer may have sent its reason for
        # leaving, so read once more.
        with contextlib.suppress(OSError):
            if exc and (size := self._sock.recv_into(self._buffer)):
                self.buffer_updated(size)
        super().connection_lost(exc)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer[: self._receiver.read_size]

    def buffer_updated(self, nbytes: int) -> None:
        self._receiver.on_data(self, self._buffer[:nbytes])
