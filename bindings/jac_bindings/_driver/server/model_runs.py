"""Runs a model in the background, and feeds what it yields to a reply of either protocol.

An async model runs as a task, and a plain one in a worker thread. Each output goes to the reply
under the connection's lock. Three things keep that fast and fair. Outputs that come close together
share one write. The model is paused while the client has yet to take what was sent. And a model
that never waits is made to, so that other connections get their turn.
"""

import inspect
import threading
import weakref
from collections.abc import AsyncIterable, Sequence
from contextvars import Context, copy_context
from time import monotonic
from typing import Any

from jac_bindings._driver import spans
from jac_bindings._driver.monitor import Monitor
from jac_bindings._driver.runtime.base import Cancel, Runtime, log, needs_a_loop
from jac_bindings._driver.runtime.workers import run_blocking, run_from_thread
from jac_bindings._driver.server.outputs import Closable, Outputs, RunScope, current_scope
from jac_proto._support.budget import Hold, OverBudget
from jac_proto.errors import LocalProtocolError, ModelError
from jac_proto.model import Model, Output, Reply, Thinking, ToolCallDelta, checked_error
from jac_proto.model.runs import Run, RunLimiter
from jac_proto.responses.events import ArgumentsDelta, ReasoningDelta, TextDelta

# A model that never waits is paused after about this many bytes, so that they can be sent and other
# connections can run.
_PAUSE_AFTER = 64 * 1024
# A write costs several times what an output does, so outputs within this many seconds share one.
_WRITE_DELAY = 0.001
# These outputs cause no event and no new deadline, so only a write has to follow them.
_TOKENS = frozenset({str, Thinking, ToolCallDelta, TextDelta, ReasoningDelta, ArgumentsDelta})


class ServedModel:
    """A server's model, and what its runs share.

    Raises LocalProtocolError for a model that cannot work, so that it fails at start-up and not at
    the first request.
    """

    def __init__(self, model: Model, blocking: bool, limiter: RunLimiter) -> None:
        if not callable(model) or inspect.iscoroutinefunction(model):
            raise LocalProtocolError("a model must be a generator function that takes one request")
        call = type(model).__call__
        is_async = any(map(inspect.isasyncgenfunction, (model, call)))
        if blocking and is_async:
            raise needs_a_loop("an async model")
        self.function = model
        # A subclass of a built-in model that has a `__call__` of its own is the user's code.
        built_in = getattr(call, "__module__", "").startswith("jac_bindings.models.")
        self.may_block = not (is_async or built_in)
        """True if merely calling the model runs the user's code, which needs a worker thread."""
        self.limiter = limiter
        self._lock = threading.Lock()
        self._kept_open: weakref.WeakSet[Closable] = weakref.WeakSet()

    def keep_open(self, resource: Closable) -> None:
        """Have `resource` closed with the server, and not at the end of the run that used it."""
        with self._lock:
            self._kept_open.add(resource)

    def close(self, rt: Runtime) -> None:
        """Close what the runs have kept open on `rt`, because its server is shutting down."""
        with self._lock:
            resources = list(self._kept_open)
        for resource in resources:
            resource.close(rt)


class ModelRunner:
    """Runs the model for one connection, which has one reply at a time. Call it under the lock."""

    __slots__ = ("_model", "_monitor", "_running")

    def __init__(self, monitor: Monitor, model: ServedModel) -> None:
        self._monitor = monitor
        self._model = model
        self._running: tuple[Reply, Run, Cancel, bool] | None = None

    def start(self, reply: Reply, counted: bool = False) -> None:
        """Run the model for `reply` in a task, unless the reply has already ended.

        A reply that is `counted` has been counted among its user's runs by someone else.
        """
        if not reply.active:
            return
        limiter, user = self._model.limiter, reply.request.user
        try:
            if not counted:
                limiter.acquire(user)
        except ModelError as error:
            return reply.fail(error, monotonic())
        task = _ModelTask(self._monitor, self._model, reply, run := Run(limiter, user))
        try:
            self._running = reply, run, self._monitor.rt.spawn(task.run), counted
        except RuntimeError:  # No thread can be started.
            self._running = reply, run, lambda: None, counted
            reply.fail(ModelError("the server has no thread to spare", status=503), monotonic())
            self.stop_if_ended()

    def stop_if_ended(self) -> None:
        """Cancel the model if its reply has ended. Call this before each `start`."""
        if self._running and not self._running[0].active:
            (reply, run, cancel, counted), self._running = self._running, None
            if not counted:
                self._model.limiter.release(reply.request.user)
            run.abandon(reply.hold_request)
            cancel()


class _ModelTask:
    """One run of the model, from its admission to the end of its reply. It is also a `Tap`."""

    def __init__(self, monitor: Monitor, model: ServedModel, reply: Reply, run: Run) -> None:
        self._monitor = monitor
        self._model = model
        self._reply = reply
        self._run = run
        self._bytes_since_pause = 0
        # A thread needs no delay, since its outputs pile up while it holds the GIL.
        self._write_delay = 0.0
        self._next_write = 0.0
        self._one_by_one = False  # True if the last output shared its write with no other.
        self._reservation: Hold | None = None

    async def run(self) -> None:
        rt, failure = self._monitor.rt, None
        if span := spans.tracer and spans.tracer.reply(self._reply.request):
            span.enter()
        try:
            limiter, user, asked_at = self._model.limiter, self._reply.request.user, monotonic()
            while retry_at := limiter.admit(user, asked_at, monotonic()):
                await rt.sleep_until(retry_at)
            if self._run.enter():
                await self._call_model(RunScope(rt, self._model.keep_open, self._reserve))
        except ModelError as error:
            failure = checked_error(error)
        except BaseException as error:
            if not rt.is_failure(error):
                raise
            log.exception("the model failed")
            failure = ModelError("the model failed")
        finally:
            if span:
                span.end(error=failure)
        with self._monitor.lock:
            now = monotonic()
            if failure is None:
                self._reply.finish(now)
            else:
                self._reply.fail(failure, now)
            self._monitor.advance(now)

    async def _call_model(self, scope: RunScope) -> None:
        try:
            current_scope.set(scope)
            if not self._model.may_block:
                await self._consume(self._model.function(self._reply.request))
            elif returned := await run_blocking(scope.rt, self._call_in_thread):
                outputs, context = returned
                # The generator must see the context variables that the function set in its thread.
                for variable, value in context.items():
                    variable.set(value)
                await self._consume(outputs)
        finally:
            self._run.leave()
            if self._reservation:
                self._reservation.release()
            await scope.close()

    def _reserve(self, size: int) -> None:
        with self._monitor.lock:
            self._reservation = self._reservation or self._reply.hold_request()
            try:
                if self._reservation:
                    self._reservation.resize(size)
            except OverBudget as error:
                raise error.refusal() from None

    def _call_in_thread(self) -> tuple[AsyncIterable[Output], Context] | None:
        """Call the model, and read its outputs in this thread if they are plain.

        An async iterable is returned instead, with this thread's context, for the runtime to read.
        """
        if not self._run.enter():
            return None
        try:
            outputs = self._model.function(self._reply.request)
            begun = isinstance(outputs, Outputs) and outputs.read_plainly
            if isinstance(outputs, AsyncIterable) and not begun:
                return outputs, copy_context()
            self._consume_plain(outputs)
            return None
        finally:
            self._run.leave()

    async def _consume(self, outputs: Any) -> None:
        feed = self._feed
        if not self._monitor.rt.blocking:
            self._write_delay = _WRITE_DELAY
            if isinstance(outputs, Outputs):
                outputs.tap = self
        try:
            async for output in outputs:
                if feed(output) and not await self._pause():
                    break
        finally:
            if aclose := getattr(outputs, "aclose", None):
                await aclose()

    def _consume_plain(self, outputs: Any) -> None:
        feed, reply = self._feed, self._reply
        try:
            # The client may have given up while the function was blocked.
            for output in outputs if reply.active else ():
                if feed(output) and not (
                    reply.active and run_from_thread(self._monitor.rt, self._pause)
                ):
                    break
        finally:
            if close := getattr(outputs, "close", None):
                close()

    def _feed(self, output: Any) -> bool:
        """Pass `output` to the reply, and return whether it is time to pause."""
        monitor, reply, kind = self._monitor, self._reply, type(output)
        with monitor.lock:
            now = monotonic()
            reply.add(output, now)
            if now < self._next_write:
                self._one_by_one = False
                monitor.advance_by(self._next_write)
            else:
                self._next_write = now + self._write_delay
                if self._one_by_one and kind in _TOKENS:
                    # The last output came alone, so this one probably does too. Waiting for more
                    # would only delay it.
                    monitor.flush_small(now)
                else:
                    monitor.soon()
                    self._one_by_one = bool(self._write_delay)
        if kind is str:
            self._bytes_since_pause += len(output) + 64
        elif kind in _TOKENS:
            self._bytes_since_pause += 256
        else:  # An event or an item can be of any size.
            self._bytes_since_pause += _PAUSE_AFTER if monitor.behind else 4096
        return self._bytes_since_pause >= _PAUSE_AFTER or not reply.active

    @property
    def ready(self) -> bool:
        """Whether `take` may be called, which is while the client is keeping up."""
        return self._reply.active and not self._monitor.behind

    def take(self, outputs: Sequence[Output]) -> None:
        """Pass on the outputs of one read from an upstream, and send them."""
        monitor, reply = self._monitor, self._reply
        if len(outputs) == 1 and type(outputs[0]) in _TOKENS:
            if self._feed(outputs[0]):
                # The connection then sees whether the reply has ended or the client is behind.
                self._bytes_since_pause = 0
                monitor.soon()
            return
        with monitor.lock:
            now = monotonic()
            try:
                for output in outputs:
                    reply.add(output, now)
            except LocalProtocolError:
                log.exception("the model failed")
                reply.fail("the model failed", now)
            monitor.advance(now)

    async def _pause(self) -> bool:
        """Wait for the client to catch up, and return whether it still wants more."""
        self._bytes_since_pause = 0
        monitor, reply = self._monitor, self._reply
        with monitor.lock:
            monitor.advance(monotonic())
        await monitor.wait(lambda: not (monitor.behind and reply.active))
        await monitor.rt.checkpoint()
        return reply.active
