"""Runs a model and feeds what it yields to a server machine, for either protocol."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from time import monotonic

from jac_bindings._driver.runtime.base import Cancel, Runtime, log
from jac_bindings._driver.runtime.monitor import Monitor
from jac_bindings._driver.runtime.workers import run_blocking, run_from_thread
from jac_proto.errors import LocalProtocolError, ModelError
from jac_proto.model import Model, ModelRequest, Output, Reply, Thinking

# A model that never waits is paused after about this many bytes, to let them and others through.
_SLICE = 64 * 1024
# A write costs several times what a piece does, so pieces this close together share one.
_GATHER = 0.001


class BuiltinModel(ABC):
    """A model that waits only through a `Runtime`, and so works on all of them."""

    name: str

    @abstractmethod
    def reply(self, rt: Runtime, request: ModelRequest) -> AsyncIterator[Output]:
        """An async generator of the reply."""

    def close(self, rt: Runtime) -> None:  # noqa: B027
        """The server that owns `rt` is shutting down: let go of what was opened on it."""


def check_model(model: Model | BuiltinModel, blocking: bool) -> None:
    """Refuse at set-up a model that could only fail later."""
    if isinstance(model, BuiltinModel):
        return
    if not callable(model) or inspect.iscoroutinefunction(model):
        raise LocalProtocolError("a model must be a generator function that takes one request")
    if blocking and any(map(inspect.isasyncgenfunction, (model, type(model).__call__))):
        raise LocalProtocolError("an async model needs the asyncio or trio binding")


def start_model(monitor: Monitor, model: Model | BuiltinModel, reply: Reply) -> Cancel:
    """Run `model` in the background. Call the result once `reply` is no longer active."""
    return monitor.rt.spawn(_Run(monitor, model, reply).run)


class _Run:
    def __init__(self, monitor: Monitor, model: Model | BuiltinModel, reply: Reply) -> None:
        self._monitor = monitor
        self._model = model
        self._reply = reply
        self._fed = 0
        self._gather = 0.0  # A thread's pieces gather by themselves, while it holds the GIL.
        self._next_write = 0.0
        self._came_alone = False

    async def run(self) -> None:
        rt, model, request = self._monitor.rt, self._model, self._reply.request
        failure = None
        try:
            outputs = (
                model.reply(rt, request) if isinstance(model, BuiltinModel) else model(request)
            )
            if isinstance(outputs, AsyncIterator):
                await self._consume(outputs)
            else:
                await run_blocking(rt, lambda: self._consume_plain(outputs))
        except ModelError as error:
            failure = str(error)
        except BaseException as error:
            if not rt.is_failure(error):
                raise
            log.exception("the model failed")
            failure = "the model failed"
        with self._monitor.lock:
            now = monotonic()
            if failure is None:
                self._reply.finish(now)
            else:
                self._reply.fail(failure, now)
            self._monitor.advance(now)

    async def _consume(self, outputs: AsyncIterator[Output]) -> None:
        feed = self._feed
        if not self._monitor.rt.blocking:
            self._gather = _GATHER
        try:
            async for output in outputs:
                if feed(output) and not await self._pause():
                    break
        finally:
            if isinstance(outputs, AsyncGenerator):
                await outputs.aclose()

    def _consume_plain(self, outputs: Iterator[Output]) -> None:
        feed, reply = self._feed, self._reply
        try:
            for output in outputs:
                if feed(output) and not (
                    reply.active and run_from_thread(self._monitor.rt, self._pause)
                ):
                    break
        finally:
            if isinstance(outputs, Generator):
                outputs.close()

    def _feed(self, output: Output) -> bool:
        """Pass `output` on, and tell whether it is time to pause."""
        monitor = self._monitor
        with monitor.lock:
            now = monotonic()
            self._reply.add(output, now)
            if now < self._next_write:
                self._came_alone = False
                monitor.advance_by(self._next_write)
            else:
                self._next_write = now + self._gather
                if self._came_alone and type(output) in (str, Thinking):
                    monitor.flush(now)  # This one is likely to be alone too, so why wait?
                else:
                    monitor.soon()
                self._came_alone = bool(self._gather)
        self._fed += len(output) + 64 if type(output) is str else 256
        return self._fed >= _SLICE or not self._reply.active

    async def _pause(self) -> bool:
        """Wait for the client to catch up, and tell whether it still wants more."""
        self._fed = 0
        monitor, reply = self._monitor, self._reply
        with monitor.lock:
            monitor.advance(monotonic())
        await monitor.wait(lambda: not (monitor.busy and reply.active))
        await monitor.rt.checkpoint()
        return reply.active
