"""Lets a built-in model be read from a user's model, whether that one is plain or async.

A built-in model is written once, as an async generator of batches of outputs. `Outputs` wraps it so
that both `for` and `async for` work. Async code reads the generator directly. For plain code, a
task reads it and hands each batch to the waiting thread.

The generator needs a runtime, and someone to close its connections. Inside a server it finds both
in the run's `RunScope`, through a context variable. Outside one, it gets a scope of its own.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Sequence
from contextlib import aclosing
from contextvars import ContextVar
from time import monotonic
from typing import Protocol, TypeAlias

from jac_bindings._driver.runtime.base import Cancel, Event, Runtime, run_sync
from jac_bindings._driver.runtime.loops import current_loop
from jac_bindings._driver.runtime.threads import ThreadsRuntime
from jac_proto.errors import LocalProtocolError
from jac_proto.limits import DEFAULT_LIMITS
from jac_proto.model import Output

current_scope: ContextVar[RunScope | None] = ContextVar("current_scope", default=None)
Batches: TypeAlias = Callable[["RunScope", "Tap | None"], AsyncGenerator[Iterable[Output], None]]


class Outputs:
    """The reply of `echo` or an `Upstream`, which can be read once.

    Read it with `for` or `yield from` in plain code, and with `async for` in async code. Nothing is
    sent until it is read. Cancelling an `async for` stops the reply and its upstream request.

    Reading raises ModelError if the model fails. It raises LocalProtocolError if an async model
    reads it with a plain `for`, which would block the event loop.
    """

    def __init__(self, batches: Batches) -> None:
        # The model makes this object, so a server that reads it directly can only set its tap
        # afterwards. What the tap takes is not yielded.
        self.tap: Tap | None = None
        self._batches = batches
        self._plain: Generator[Output, None, None] | None = None
        self._async: AsyncGenerator[Output, None] | None = None

    @property
    def read_plainly(self) -> bool:
        """True once plain code has begun to read this. `async for` would then start it again."""
        return self._plain is not None

    def __iter__(self) -> Generator[Output, None, None]:
        self._plain = self._plain or _read_plain(self._batches)
        return self._plain

    def __aiter__(self) -> AsyncGenerator[Output, None]:
        if self._async is None:
            scope = current_scope.get()
            if scope and scope.thread == threading.get_ident() and not scope.stopped:
                self._async = _read_async(self._batches, scope, self.tap)
                scope.generators.append(self._async)
            else:
                self._async = _read_async_outside_server(self._batches)
        return self._async

    def __next__(self) -> Output:
        return next(iter(self))

    async def __anext__(self) -> Output:
        return await anext(aiter(self))

    def close(self) -> None:
        """Stop a reply that plain code was reading. It is harmless if repeated."""
        if self._plain:
            self._plain.close()

    async def aclose(self) -> None:
        """Stop a reply that async code was reading. It is harmless if repeated."""
        if self._async:
            await self._async.aclose()


class RunScope:
    """What one run of a model offers to the built-in models that it calls.

    `keep_open` has a resource closed when the server is. `reserve` counts bytes against the user's
    memory until the run ends, or raises ModelError.
    """

    def __init__(
        self,
        rt: Runtime,
        keep_open: Callable[[Closable], object],
        reserve: Callable[[int], object] = lambda size: None,
    ) -> None:
        self.rt = rt
        self.keep_open = keep_open
        self.reserve = reserve
        self.thread = threading.get_ident()
        self.stopped = False
        self.on_stop: list[Cancel] = []
        self.generators: list[AsyncGenerator[Output, None]] = []

    async def close(self) -> None:
        """Stop the built-in models that the run started.

        Closing a user's generator does not close the generators that it was reading.
        """
        self.stopped = True
        for stop in self.on_stop.copy():
            stop()
        with self.rt.shield():
            for generator in self.generators:
                if not generator.ag_running:  # type: ignore[attr-defined]
                    await generator.aclose()


class Closable(Protocol):
    """Something that keeps connections open from one run to the next."""

    def close(self, rt: Runtime) -> None:
        """Close the connections that were opened on `rt`."""


class Tap(Protocol):
    """Takes a built-in model's outputs straight from the callback that has read them.

    Yielding them would cost two more turns of the event loop for each read.
    """

    @property
    def ready(self) -> bool:
        """False while outputs must be yielded, so that the model can be paused or stopped."""

    def take(self, outputs: Sequence[Output]) -> None:
        """Pass on these outputs."""


async def _read_async(
    batches: Batches, scope: RunScope, tap: Tap | None = None
) -> AsyncGenerator[Output, None]:
    async with aclosing(batches(scope, tap)) as source:
        async for batch in source:
            for output in batch:
                yield output


async def _read_async_outside_server(batches: Batches) -> AsyncGenerator[Output, None]:
    resources: list[Closable] = []
    scope = RunScope(current_loop()[1](), resources.append)
    try:
        async with aclosing(_read_async(batches, scope)) as outputs:
            async for output in outputs:
                yield output
    finally:
        await _close_resources(scope.rt, resources)


def _read_plain(batches: Batches) -> Generator[Output, None, None]:
    if scope := current_scope.get():
        if not scope.rt.blocking and scope.thread == threading.get_ident():
            raise LocalProtocolError("an async model must read another one with `async for`")
        yield from _ThreadBridge(batches, scope).read()
        return
    resources: list[Closable] = []
    scope = RunScope(ThreadsRuntime(), resources.append)
    try:
        yield from _ThreadBridge(batches, scope).read()
    finally:
        run_sync(_close_resources(scope.rt, resources))


async def _close_resources(rt: Runtime, resources: list[Closable]) -> None:
    """Close what a call outside any server has opened, since no server will."""
    for resource in resources:
        resource.close(rt)
    await rt.join(monotonic() + DEFAULT_LIMITS.close_timeout)


class _ThreadBridge:
    """Reads a built-in model in a task, and hands its outputs to a thread.

    A task can be cancelled while it waits for the upstream, and a thread cannot.
    """

    def __init__(self, batches: Batches, scope: RunScope) -> None:
        self._batches = batches
        self._scope = scope
        self._queue: queue.SimpleQueue[tuple[Iterable[Output], Event] | BaseException | None]
        self._queue = queue.SimpleQueue()
        self._cancel: Cancel | None = None
        self._stopped = False

    def read(self) -> Generator[Output, None, None]:
        scope = self._scope
        scope.on_stop.append(self._stop)
        try:
            if scope.stopped:
                raise GeneratorExit
            scope.rt.call_soon(self._start)
            while isinstance(message := self._queue.get(), tuple):
                yield from message[0]
                scope.rt.wake(message[1])
            if message:
                raise message
        finally:
            scope.on_stop.remove(self._stop)
            scope.rt.call_soon(self._stop)

    def _start(self) -> None:
        if not self._stopped:
            self._cancel = self._scope.rt.spawn(self._run)

    def _stop(self) -> None:
        self._stopped = True
        # This is not an `Exception`, because a user's fallback would take that for a failure of the
        # upstream and ask another.
        self._queue.put(GeneratorExit())
        if self._cancel:
            self._cancel()

    async def _run(self) -> None:
        try:
            async with aclosing(self._batches(self._scope, None)) as source:
                async for batch in source:
                    self._queue.put((batch, taken := self._scope.rt.event()))
                    await taken.wait()
        except Exception as error:
            self._queue.put(error)
        else:
            self._queue.put(None)
