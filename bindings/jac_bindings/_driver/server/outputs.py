"""Lets a built-in model be called from a user's, whether that one is plain or async."""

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


class Holder(Protocol):
    """Something that keeps connections open from one run to the next."""

    def close(self, rt: Runtime) -> None:
        """Let go of what was opened on `rt`."""


class RunScope:
    """What one run of a model offers to the built-in models that it calls.

    `hold` has a holder closed when the server is. `charge` counts bytes against the user's
    memory until the run ends, or raises ModelError.
    """

    def __init__(
        self,
        rt: Runtime,
        hold: Callable[[Holder], object],
        charge: Callable[[int], object] = lambda size: None,
    ) -> None:
        self.rt = rt
        self.hold = hold
        self.charge = charge
        self.thread = threading.get_ident()
        self.stopped = False
        self.on_stop: list[Cancel] = []
        self.generators: list[AsyncGenerator[Output, None]] = []

    async def close(self) -> None:
        """Stop all that was started. Closing a user's generator does not close those within."""
        self.stopped = True
        for stop in self.on_stop.copy():
            stop()
        with self.rt.shield():
            for generator in self.generators:
                if not generator.ag_running:  # type: ignore[attr-defined]
                    await generator.aclose()


current_scope: ContextVar[RunScope | None] = ContextVar("current_scope", default=None)


class Tap(Protocol):
    """Takes a built-in model's outputs straight from the callback that has read them.

    Yielding them would cost two more turns of the event loop for each read.
    """

    @property
    def ready(self) -> bool:
        """False while outputs must be yielded, so that the model can be paused or stopped."""

    def take(self, outputs: Sequence[Output]) -> None:
        """Pass on these outputs."""


Batches: TypeAlias = Callable[[RunScope, Tap | None], AsyncGenerator[Iterable[Output], None]]


class Outputs:
    """A reply to read once, with `for` or `yield from` in plain code and `async for` in async."""

    def __init__(self, batches: Batches) -> None:
        self.tap: Tap | None = None
        """Set by a server that reads this directly. What it takes is not yielded."""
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
                self._async = _read_async_alone(self._batches)
        return self._async

    def __next__(self) -> Output:
        return next(iter(self))

    async def __anext__(self) -> Output:
        return await anext(aiter(self))

    def close(self) -> None:
        """Stop a reply that plain code was reading."""
        if self._plain:
            self._plain.close()

    async def aclose(self) -> None:
        """Stop a reply that async code was reading."""
        if self._async:
            await self._async.aclose()


async def _read_async(
    batches: Batches, scope: RunScope, tap: Tap | None = None
) -> AsyncGenerator[Output, None]:
    async with aclosing(batches(scope, tap)) as source:
        async for batch in source:
            for output in batch:
                yield output


async def _read_async_alone(batches: Batches) -> AsyncGenerator[Output, None]:
    holders: list[Holder] = []
    scope = RunScope(current_loop()[1](), holders.append)
    try:
        async with aclosing(_read_async(batches, scope)) as outputs:
            async for output in outputs:
                yield output
    finally:
        await _end_alone(scope.rt, holders)


def _read_plain(batches: Batches) -> Generator[Output, None, None]:
    if scope := current_scope.get():
        if not scope.rt.blocking and scope.thread == threading.get_ident():
            raise LocalProtocolError("an async model must read another one with `async for`")
        yield from _Pump(batches, scope).read()
        return
    holders: list[Holder] = []
    scope = RunScope(ThreadsRuntime(), holders.append)
    try:
        yield from _Pump(batches, scope).read()
    finally:
        run_sync(_end_alone(scope.rt, holders))


async def _end_alone(rt: Runtime, holders: list[Holder]) -> None:
    """No server will close what a call outside any server has opened."""
    for holder in holders:
        holder.close(rt)
    await rt.join(monotonic() + DEFAULT_LIMITS.close_timeout)


class _Pump:
    """Reads in a task, which can be cancelled, for a thread, which cannot."""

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
        # Not an `Exception`, or a fallback would take it for a failure and ask elsewhere.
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
