"""Runs a model and feeds what it yields to a server machine, for either protocol.

Counts the runs of a model that nobody wants any more, but that have yet to end.
"""

import inspect
import threading
import weakref
from collections import Counter
from collections.abc import AsyncIterable, Callable, Sequence
from contextvars import Context, copy_context
from time import monotonic
from typing import Any

from jac_bindings._driver.monitor import Monitor
from jac_bindings._driver.runtime.base import Cancel, Runtime, log, needs_a_loop
from jac_bindings._driver.runtime.workers import run_blocking, run_from_thread
from jac_bindings._driver.server.outputs import Holder, Outputs, RunScope, current_scope
from jac_proto._support.budget import Hold, OverBudget
from jac_proto.errors import LocalProtocolError, ModelError
from jac_proto.limits import Limits
from jac_proto.model import Model, Output, Reply, Thinking, ToolCallDelta, checked_error
from jac_proto.responses.events import ArgumentsDelta, ReasoningDelta, TextDelta

# Most abandoned runs end at their next token, so a request waits this long before it is refused.
_PATIENCE = 1.0
_POLL = 0.05


class Abandoned:
    """One server's count. A thread cannot be killed, so the bound is on starting more."""

    def __init__(self, limits: Limits) -> None:
        self.lock = threading.Lock()
        self.counts: Counter[str] = Counter()
        self._limits = limits

    async def admit(self, rt: Runtime, user: str) -> None:
        """Return once `user` may start a run. Raises ModelError."""
        deadline = monotonic() + _PATIENCE
        while limit := self._exceeded(user):
            if monotonic() >= deadline:
                message = f"cancelled replies are still running: {self._limits.exceeded(limit)}"
                raise ModelError(message, status=429, code=limit, retry_after=_PATIENCE)
            await rt.sleep_until(monotonic() + _POLL)

    def _exceeded(self, user: str) -> str | None:
        with self.lock:
            # A user who has abandoned nothing is never kept out by those who have.
            if not (own := self.counts[user]):
                return None
            if own >= self._limits.max_user_abandoned_runs:
                return "max_user_abandoned_runs"
            full = self.counts.total() >= self._limits.max_abandoned_runs
            return "max_abandoned_runs" if full else None


class Occupancy:
    """The tasks and threads that are in the model for one run. Any thread may use it."""

    def __init__(self, abandoned: Abandoned, user: str) -> None:
        self._abandoned = abandoned
        self._user = user
        self._inside = 0
        self._unwanted = False
        self._hold: Hold | None = None

    def enter(self) -> bool:
        """False if the run has been abandoned. Otherwise `leave` must follow."""
        with self._abandoned.lock:
            self._inside += not self._unwanted
            return not self._unwanted

    def leave(self) -> None:
        """The model has given a task or thread back."""
        counts = self._abandoned.counts
        with self._abandoned.lock:
            self._inside -= 1
            if self._unwanted and not self._inside:
                if self._hold:
                    self._hold.release()
                counts[self._user] -= 1
                if not counts[self._user]:
                    del counts[self._user]

    def abandon(self, hold_request: Callable[[], Hold | None]) -> None:
        """Count the run, and the memory of its request, for as long as anything is inside."""
        with self._abandoned.lock:
            if self._inside and not self._unwanted:
                self._abandoned.counts[self._user] += 1
                self._hold = hold_request()
            self._unwanted = True


# A model that never waits is paused after about this many bytes, to let them and others through.
_SLICE = 64 * 1024
# A write costs several times what a piece does, so pieces this close together share one.
_GATHER = 0.001
# These add nothing but output, so a write is all that has to follow.
_TOKENS = frozenset({str, Thinking, ToolCallDelta, TextDelta, ReasoningDelta, ArgumentsDelta})


class ServedModel:
    """A model, and what its runs on one server share. Refuses one that could only fail later."""

    def __init__(
        self, model: Model, blocking: bool, limits: Limits, admit: Callable[[], None]
    ) -> None:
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
        self.admit = admit
        """Raises ModelError while the server starts no runs."""
        self.abandoned = Abandoned(limits)
        self.holders: weakref.WeakSet[Holder] = weakref.WeakSet()

    def close(self, rt: Runtime) -> None:
        """The server that owns `rt` is shutting down: close what its runs have kept open."""
        with self.abandoned.lock:
            holders = list(self.holders)
        for holder in holders:
            holder.close(rt)

    def hold(self, holder: Holder) -> None:
        """Have `holder` closed with the server."""
        with self.abandoned.lock:
            self.holders.add(holder)


def start_model(monitor: Monitor, model: ServedModel, reply: Reply) -> Cancel:
    """Run `model` in the background. Call the result once `reply` is no longer active."""
    occupancy = Occupancy(model.abandoned, reply.request.user)
    cancel = monitor.rt.spawn(_Run(monitor, model, reply, occupancy).run)

    def stop() -> None:
        occupancy.abandon(reply.hold_request)
        cancel()

    return stop


class _Run:
    def __init__(
        self, monitor: Monitor, model: ServedModel, reply: Reply, occupancy: Occupancy
    ) -> None:
        self._monitor = monitor
        self._model = model
        self._reply = reply
        self._occupancy = occupancy
        self._fed = 0
        self._gather = 0.0  # A thread's pieces gather by themselves, while it holds the GIL.
        self._next_write = 0.0
        self._came_alone = False
        self._hold: Hold | None = None

    async def run(self) -> None:
        rt, failure = self._monitor.rt, None
        try:
            self._model.admit()
            await self._model.abandoned.admit(rt, self._reply.request.user)
            if self._occupancy.enter():
                await self._call_model(RunScope(rt, self._model.hold, self._charge))
        except ModelError as error:
            failure = checked_error(error)
        except BaseException as error:
            if not rt.is_failure(error):
                raise
            log.exception("the model failed")
            failure = ModelError("the model failed")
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
                for variable, value in context.items():  # The reply sees what the function set.
                    variable.set(value)
                await self._consume(outputs)
        finally:
            self._occupancy.leave()
            if self._hold:
                self._hold.release()
            await scope.close()

    def _charge(self, size: int) -> None:
        with self._monitor.lock:
            self._hold = self._hold or self._reply.hold_request()
            try:
                if self._hold:
                    self._hold.resize(size)
            except OverBudget as error:
                raise error.refusal() from None

    def _call_in_thread(self) -> tuple[AsyncIterable[Output], Context] | None:
        """Call the model, and read a plain reply here. An async one is returned for the runtime."""
        if not self._occupancy.enter():
            return None
        try:
            outputs = self._model.function(self._reply.request)
            begun = isinstance(outputs, Outputs) and outputs.read_plainly
            if isinstance(outputs, AsyncIterable) and not begun:
                return outputs, copy_context()
            self._consume_plain(outputs)
            return None
        finally:
            self._occupancy.leave()

    async def _consume(self, outputs: Any) -> None:
        feed = self._feed
        if not self._monitor.rt.blocking:
            self._gather = _GATHER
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
        """Pass `output` on, and tell whether it is time to pause."""
        monitor, reply, kind = self._monitor, self._reply, type(output)
        with monitor.lock:
            now = monotonic()
            reply.add(output, now)
            if now < self._next_write:
                self._came_alone = False
                monitor.advance_by(self._next_write)
            else:
                self._next_write = now + self._gather
                if self._came_alone and kind in _TOKENS:
                    monitor.send_token(now)  # This one is likely to be alone too, so why wait?
                else:
                    monitor.soon()
                    self._came_alone = bool(self._gather)
        if kind is str:
            self._fed += len(output) + 64
        elif kind in _TOKENS:
            self._fed += 256
        else:  # An event or an item can be of any size.
            self._fed += _SLICE if monitor.busy else 4096
        return self._fed >= _SLICE or not reply.active

    @property
    def ready(self) -> bool:
        """Whether `take` may be called. This makes the run a `Tap`."""
        return self._reply.active and not self._monitor.busy

    def take(self, outputs: Sequence[Output]) -> None:
        """Pass on the outputs of one read from an upstream, and send them."""
        monitor, reply = self._monitor, self._reply
        if len(outputs) == 1 and type(outputs[0]) in _TOKENS:
            self._feed(outputs[0])
            if not reply.active:
                monitor.soon()  # This has the run stopped.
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
        """Wait for the client to catch up, and tell whether it still wants more."""
        self._fed = 0
        monitor, reply = self._monitor, self._reply
        with monitor.lock:
            monitor.advance(monotonic())
        await monitor.wait(lambda: not (monitor.busy and reply.active))
        await monitor.rt.checkpoint()
        return reply.active
