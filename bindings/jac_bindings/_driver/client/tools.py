"""Calls tools and `approve` on tasks and threads, as the core's `ToolRunner` directs.

The runner decides what runs, in which order, and what the model is told. This module only gives
each of its actions a place to run, for both protocols. On an event loop an action is a task, which
hands a plain function on to a worker thread. On the threads runtime the action runs on the worker.
"""

import inspect
import logging
import threading
import weakref
from collections.abc import Callable, Sequence
from contextvars import Context, ContextVar
from functools import partial
from typing import Any, Protocol, TypeVar

from jac_bindings._driver import spans
from jac_bindings._driver.runtime.base import (
    Cancel,
    Runtime,
    awaited,
    in_context,
    log,
    needs_a_loop,
    run_sync,
)
from jac_bindings._driver.runtime.workers import Worker, run_from_thread
from jac_proto.errors import LimitExceeded, LocalProtocolError
from jac_proto.limits import Limits
from jac_proto.model import Image, SendFile, StoredFile, ToolCall, ToolResult
from jac_proto.tools import (
    AbandonCall,
    ApproveCall,
    StartCall,
    Toolbox,
    ToolError,
    ToolOutcome,
    ToolRunner,
)
from jac_proto.tools.output import SCALARS, Returned, file_bytes, take_apart, unsendable
from jac_proto.tools.runner import TURN_ENDED, refuse_files

T = TypeVar("T")

_POSTPONED = object()  # Stands for the result of a function that has not been started yet.

_enclosing: ContextVar[tuple[tuple[weakref.ref[ToolRunner], ToolCall], ...]] = ContextVar(
    "enclosing", default=()
)
"""The tool calls from which the current code was started, directly or through other turns."""


class Caller(Protocol):
    """Whoever waits for a turn's tools, and may have been cancelled without telling the runner."""

    def may_be_cancelled(self) -> bool:
        """Return True if no function should start for now. Any thread may call this."""

    async def confirm_cancel(self) -> None:
        """Wait until the caller turns out to go on, or else cancel the runner."""


class ToolExecutor:
    """Performs the actions of one `ToolRunner`, and gives each answer to `deliver`.

    `lock` guards the runner, and `deliver` runs under it. Each tool and each `approve` runs in its
    own copy of `context`. `caller` is consulted just before each of them starts.
    """

    def __init__(
        self,
        rt: Runtime,
        limits: Limits,
        lock: threading.Lock,
        deliver: Callable[[ToolOutcome], None],
        context: Context,
        send_file: Callable[..., Any] = refuse_files,
        caller: Caller | None = None,
    ) -> None:
        self.runner = ToolRunner(send_file)
        self._rt = rt
        self._limits = limits
        self._lock = lock
        self._deliver = deliver
        self._context = context
        self._send_file = send_file
        self._caller = caller
        self._cancels: dict[ApproveCall | StartCall, Cancel] = {}
        self._idle: list[Worker] = []  # Reusing a thread costs less than starting one.

    def advance(self) -> None:
        """Start or abandon whatever the runner asks for. Call this under the lock after any change.

        That includes cancelling the runner, after which this also lets the idle threads end.
        """
        while action := self.runner.next_action():
            if isinstance(action, AbandonCall):
                if cancel := self._cancels.pop(action.action, None):
                    cancel()
            else:
                self._cancels[action] = self._start(action)
        if self.runner.cancelled:
            self._caller = None  # The caller refers to this object, which would make a cycle.
            while self._idle:
                self._idle.pop().close()

    def encloses_caller(self) -> bool:
        """Return True if the calling code is part of a tool or `approve` that the runner waits for.

        This needs no lock.
        """
        runner = self.runner
        ours = [call for each, call in _enclosing.get() if each() is runner]
        return not runner.cancelled and any(a is b for a in ours for b in runner.pending)

    def _start(self, action: ApproveCall | StartCall) -> Cancel:
        worker = self._idle.pop() if self._idle else Worker(self._rt, keep_thread=True)
        perform = partial(self._perform, action, worker)
        if self._rt.blocking:
            worker.submit(lambda: run_sync(perform()))
            return worker.abandon
        cancel_task = self._rt.spawn(perform)

        def cancel() -> None:
            cancel_task()
            worker.close()

        return cancel

    async def _perform(self, action: ApproveCall | StartCall, worker: Worker) -> None:
        value, error, span, context = None, None, None, self._context.copy()
        if spans.tracer and isinstance(action, StartCall):
            span = spans.tracer.tool(action.call, context)
            context.run(span.enter)
        try:
            value = await self._call(action, worker, context)
            if isinstance(action, StartCall) and type(value) not in SCALARS:
                value = await self._load_files(value, worker)
        except BaseException as failure:
            if not (self._rt.blocking or self._rt.is_failure(failure)):
                raise
            _log_failure(action, error := failure)
        finally:
            if span:
                span.end(error=error)
        if isinstance(action, ApproveCall) and error is None and value is not True:
            log.info("the tool %r was not approved", action.call.name)
        with self._lock:
            if self._cancels.pop(action, None):  # Otherwise the action has been abandoned.
                self._idle.append(worker)
                if outcome := self.runner.finish(action, value, error):
                    self._deliver(outcome)
                self.advance()
            else:
                worker.close()
        del error  # Its traceback refers to this frame, which would make a cycle.

    async def _call(self, action: ApproveCall | StartCall, worker: Worker, context: Context) -> Any:
        """Call a tool or `approve` in a `context` of its own, and await what it returns."""
        function, runner = action.bind(), self.runner
        if outer := context.get(_enclosing, ()):
            outer = tuple([each for each in outer if _is_live(each[0]())])
        context.run(_enclosing.set, (*outer, (weakref.ref(runner), action.call)))

        def start() -> Any:
            if (caller := self._caller) and not runner.cancelled and caller.may_be_cancelled():
                return _POSTPONED
            return context.run(function)

        is_async = action.is_async
        action.context.send_file = self._send_file if is_async else self._send_from_thread
        while (value := start() if is_async else await self._block(worker, start)) is _POSTPONED:
            if caller := self._caller:
                await caller.confirm_cancel()
        # A lambda or a decorator can hide an async function, so a plain one may need this too.
        while type(value) not in SCALARS and inspect.isawaitable(value):
            if self._rt.blocking or runner.cancelled:
                if inspect.iscoroutine(value):
                    value.close()
                if runner.cancelled:
                    raise ToolError(TURN_ENDED)
                what = f"tool {action.call.name}" if isinstance(action, StartCall) else "`approve`"
                log.error("%s", error := needs_a_loop(f"the async {what}"))
                raise ToolError(error)
            action.context.send_file = self._send_file
            coroutine = value if inspect.iscoroutine(value) else awaited(self._rt, value)
            value = await in_context(context, coroutine)
        return value

    async def _load_files(self, output: Any, worker: Worker) -> Returned:
        """Read the files that a tool's output names, since the core cannot touch the disk."""
        try:
            if not (returned := take_apart(output)).media:
                return returned
            read = partial(_read, limits=self._limits)
            media = await self._block(worker, lambda: tuple(map(read, returned.media)))
            return Returned(returned.value, media)
        except (ValueError, LocalProtocolError, LimitExceeded) as error:
            raise ToolError(unsendable(error)) from error

    async def _block(self, worker: Worker, function: Callable[[], T]) -> T:
        """Call a function that may block. On the threads runtime we are on the worker already."""
        return function() if self._rt.blocking else await worker.run(function)

    def _send_from_thread(self, *args: Any, **kwargs: Any) -> Any:
        if self.runner.cancelled:  # The runtime may be gone too, and would never answer.
            raise ToolError(TURN_ENDED)
        return run_from_thread(self._rt, partial(self._send_file, *args, **kwargs))


class AwaitedRound:
    """Runs the calls of one response, whose results are all sent in the next request."""

    def __init__(self, rt: Runtime, toolbox: Toolbox, limits: Limits, context: Context) -> None:
        self._toolbox = toolbox
        self._results: dict[int, ToolResult] = {}  # The key is the identity of the call.
        self._done = rt.event()
        self._lock = threading.Lock()
        self._executor = ToolExecutor(rt, limits, self._lock, self._deliver, context)
        self._calls: Sequence[ToolCall] = ()

    async def run(self, calls: Sequence[ToolCall]) -> list[ToolResult]:
        """Return the results in the order of the calls. Raises LocalProtocolError after `close`."""
        self._calls = calls
        try:
            with self._lock:
                for call in calls:
                    self._executor.runner.add(call, self._toolbox)
                self._executor.advance()
            if calls:
                await self._done.wait()
        finally:
            self.close()
        if len(self._results) < len(calls):
            raise LocalProtocolError("the stream is closed")
        return [self._results[id(call)] for call in calls]

    def close(self) -> None:
        """Stop the tools, before or during `run`."""
        self._executor.runner.cancel()
        with self._lock:
            self._executor.advance()
        self._done.set()

    def _deliver(self, outcome: ToolOutcome) -> None:
        self._results[id(outcome.call)] = outcome.result()
        if len(self._results) == len(self._calls):
            self._done.set()


def check_tools(toolbox: Toolbox, blocking: bool) -> Toolbox:
    """Return `toolbox`, or raise LocalProtocolError if it needs an event loop and there is none."""
    for name, tool in toolbox.tools.items():
        if blocking and tool.is_async:
            raise needs_a_loop(f"the async tool {name}")
    if blocking and toolbox.approver and toolbox.approver.is_async:
        raise needs_a_loop("the async `approve`")
    return toolbox


def _is_live(runner: ToolRunner | None) -> bool:
    return runner is not None and not runner.cancelled


def _log_failure(action: ApproveCall | StartCall, error: BaseException) -> None:
    """Log what the model is not told. A ToolError is meant for the model, so it is routine."""
    name = action.call.name
    if isinstance(action, ApproveCall) and not isinstance(error, ToolError):
        log.error("`approve` failed, so the tool %r was not run", name, exc_info=error)
    else:
        level = logging.INFO if isinstance(error, ToolError) else logging.WARNING
        log.log(level, "the tool %r failed", name, exc_info=error)


def _read(part: Image | StoredFile | SendFile, limits: Limits) -> Image | StoredFile:
    """Return a tool's image or file with its content in memory. This blocks."""
    from jac_bindings.store import Tokens, as_source

    if isinstance(part, StoredFile) and part.path and part.data is None:
        part = SendFile(part.path, part.name)
    if not isinstance(part, SendFile):
        return part
    source = as_source(part.source, part.name, Tokens(None, "", limits))
    try:
        if (size := source.open()) > limits.max_body_size:
            raise limits.exceeded("max_body_size")
        data = bytes(source.read(0, size))
        if len(data) != size or source.changed():
            raise ToolError(f"{source.name} changed while it was read")
    finally:
        source.close()
    return file_bytes(data, source.name, source.mime)
