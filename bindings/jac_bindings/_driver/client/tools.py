"""Runs tool calls, for either protocol."""

import inspect
import logging
import threading
import weakref
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextvars import Context, ContextVar
from functools import partial
from typing import Any, Protocol, TypeAlias, TypeVar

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
from jac_proto.tools import Toolbox, ToolError
from jac_proto.tools.output import (
    SCALARS,
    Returned,
    file_bytes,
    take_apart,
    tool_result,
    unsendable,
)
from jac_proto.tools.round import ToolRound, ToolRun, failure_text, turn_ended

T = TypeVar("T")
Upload: TypeAlias = Callable[..., Coroutine[Any, Any, Any]]

_enclosing: ContextVar[tuple[weakref.ref[ToolRun], ...]] = ContextVar("enclosing", default=())
"""The tool calls from which the current code was started, directly or through other turns."""


_HELD = object()


class Caller(Protocol):
    """Whoever waits for a turn's tools, and may have been cancelled without telling the runner."""

    def may_be_cancelled(self) -> bool:
        """Whether nothing should start for now. For any thread."""

    async def settle(self) -> None:
        """Wait until the caller turns out to go on, or else cancel the runner."""


def check_tools(toolbox: Toolbox, blocking: bool) -> Toolbox:
    """Refuse at set-up the tools that this runtime cannot run."""
    for name, tool in toolbox.tools.items():
        if blocking and tool.is_async:
            raise needs_a_loop(f"the async tool {name}")
    if blocking and toolbox.approver and toolbox.approver.is_async:
        raise needs_a_loop("the async `approve`")
    return toolbox


def _read(part: Image | StoredFile | SendFile, limits: Limits) -> Image | StoredFile:
    """A tool's image or file, in memory. This blocks."""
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


async def _no_files(*args: Any, **kwargs: Any) -> None:
    raise ToolError("files can be sent only in a JAC session")


class _Lane:
    """A task that runs one call after another, since waking one costs less than starting one."""

    def __init__(self, rt: Runtime, run: ToolRun) -> None:
        self.run: ToolRun | None = run
        self.bell = rt.bell()
        self.cancel: Cancel = lambda: None
        self.worker = None if rt.blocking else Worker(rt)

    async def call(self, function: Callable[[], T]) -> T:
        """Call a function that may block. On the threads runtime the lane is a thread itself."""
        return await self.worker.run(function) if self.worker else function()


class ToolRunner:
    """Runs one turn's calls as they come, and gives each outcome to `deliver`.

    `deliver(call, output, is_error)` runs on the runtime, with no lock held. Each tool and
    each `approve` runs in its own copy of `context`.
    """

    def __init__(
        self,
        rt: Runtime,
        limits: Limits,
        deliver: Callable[[ToolCall, Any, bool], None],
        context: Context,
        send_file: Upload = _no_files,
    ) -> None:
        self.caller: Caller | None = None
        """If set, it is consulted just before each tool or `approve` starts."""
        self._rt = rt
        self._limits = limits
        self._deliver = deliver
        self._context = context
        self._send_file = send_file
        self._lock = threading.Lock()
        self._round = ToolRound(send_file)
        self._lanes: list[_Lane] = []
        self._idle: list[_Lane] = []

    @property
    def cancelled(self) -> bool:
        """Whether `cancel` or `close` has been called."""
        return self._round.cancelled

    def add(self, call: ToolCall, toolbox: Toolbox) -> None:
        """Queue a call to one of these tools. Call `start` next."""
        with self._lock:
            self._round.add(call, toolbox)

    def start(self, being_read: bool = False, seen: Iterable[ToolCall] = ()) -> None:
        """Start what may start. If a loop is reading the events, say which calls it has `seen`."""
        with self._lock:
            self._round.being_read = being_read
            for call in seen:
                self._round.mark_seen(call)
            self._dispatch()

    def encloses_caller(self) -> bool:
        """Return True if the caller is part of a tool or `approve` that this runner waits for."""
        return not self.cancelled and any(run() in self._round.running for run in _enclosing.get())

    def cancel(self) -> None:
        """Let nothing more start. This is safe on any thread and in a finaliser. `close` it too."""
        self._round.cancel()

    def close(self) -> None:
        """Cancel what runs and drop what waits. A plain tool is flagged and abandoned."""
        with self._lock:
            self._round.cancel()
            self.caller = None
            for lane in self._lanes:
                lane.bell.ring()
                if lane.run:
                    lane.cancel()

    def _dispatch(self) -> None:
        rt = self._rt
        while run := self._round.take():
            if self._idle:
                lane = self._idle.pop()
                lane.run = run
                lane.bell.ring()
            else:
                self._lanes.append(lane := _Lane(rt, run))
                if rt.blocking:  # Unlike a task, a thread can be abandoned.
                    lane.cancel = rt.start_thread(partial(run_sync, self._serve(lane)))
                else:
                    lane.cancel = rt.spawn(partial(self._serve, lane))

    async def _serve(self, lane: _Lane) -> None:
        rt, round = self._rt, self._round
        try:
            while (run := lane.run) and not round.cancelled:
                try:
                    output, is_error = await self._run(run, lane), False
                except BaseException as error:
                    if not (rt.blocking or rt.is_failure(error)):
                        raise
                    level = logging.INFO if isinstance(error, ToolError) else logging.WARNING
                    log.log(level, "the tool %r failed", run.call.name, exc_info=True)
                    output, is_error = failure_text(error), True
                lane.run = None
                if not round.cancelled:
                    self._deliver(run.call, output, is_error)
                with self._lock:
                    if round.cancelled:
                        return
                    round.finish(run)
                    self._idle.append(lane)
                    self._dispatch()
                while not (lane.run or round.cancelled):
                    await lane.bell.wait()
        finally:
            if lane.worker:
                lane.worker.close()

    async def _run(self, run: ToolRun, lane: _Lane) -> Any:
        if run.approver:
            await self._approve(run, run.approver.is_async, lane)
        function = run.bind()
        assert run.tool
        output = await self._call(function, run.tool.is_async, run, lane, f"tool {run.call.name}")
        if type(output) in SCALARS:
            return output
        try:
            if (returned := take_apart(output)).media:
                media = await lane.call(lambda: [_read(m, self._limits) for m in returned.media])
                return Returned(returned.value, tuple(media))
        except (ValueError, LocalProtocolError, LimitExceeded) as error:
            raise ToolError(unsendable(error)) from error
        return returned

    async def _approve(self, run: ToolRun, is_async: bool, lane: _Lane) -> None:
        question = run.question()

        def ask() -> object:
            # Decide at once, before code on another thread has time to change the call.
            if not inspect.isawaitable(verdict := question()):
                run.decide(verdict)
            return verdict

        try:
            verdict = await self._call(ask, is_async, run, lane, "`approve`")
            if not run.approved:
                run.decide(verdict)
        except ToolError:
            raise
        except Exception as error:
            log.exception("`approve` failed, so the tool %r was not run", run.call.name)
            run.decide(error)
        with self._lock:
            self._round.started(run)
            self._dispatch()

    async def _call(
        self, function: Callable[[], Any], is_async: bool, run: ToolRun, lane: _Lane, what: str
    ) -> Any:
        """Call a tool or `approve` in a new copy of the context, and await what it returns."""
        context = self._context.copy()
        outer = [each for each in context.get(_enclosing, ()) if each()]
        context.run(_enclosing.set, (*outer, weakref.ref(run)))

        def start() -> Any:
            held = (caller := self.caller) and not self.cancelled and caller.may_be_cancelled()
            return _HELD if held else context.run(function)

        if not is_async:
            run.context.send_file = self._send_from_thread
        while (value := start() if is_async else await lane.call(start)) is _HELD:
            if caller := self.caller:
                await caller.settle()
        # A lambda or a decorator can hide an async function, so a plain one may need this too.
        while inspect.isawaitable(value):
            if self._rt.blocking or self.cancelled:
                if inspect.iscoroutine(value):
                    value.close()
                if self.cancelled:
                    raise turn_ended()
                log.error("%s", error := needs_a_loop(f"the async {what}"))
                raise ToolError(error)
            run.context.send_file = self._send_file
            value = await in_context(context, awaited(self._rt, value))
        return value

    def _send_from_thread(self, *args: Any, **kwargs: Any) -> Any:
        if self._round.cancelled:  # The runtime may be gone too, and would never answer.
            raise turn_ended()
        return run_from_thread(self._rt, partial(self._send_file, *args, **kwargs))


class AwaitedRound:
    """One round whose calls are all known, and whose results are wanted together."""

    def __init__(self, rt: Runtime, toolbox: Toolbox, limits: Limits, context: Context) -> None:
        """Each tool gets a copy of `context`."""
        self._runner = ToolRunner(rt, limits, self._deliver, context)
        self._toolbox = toolbox
        self._results: dict[int, ToolResult] = {}
        self._calls: Sequence[ToolCall] = ()
        self._done = rt.event()

    async def run(self, calls: Sequence[ToolCall]) -> list[ToolResult]:
        """The results, in the order of the calls. Raises LocalProtocolError once closed."""
        self._calls = calls
        try:
            for call in calls:
                self._runner.add(call, self._toolbox)
            self._runner.start()
            if calls:
                await self._done.wait()
        finally:
            self._runner.close()
        if len(self._results) < len(calls):
            raise LocalProtocolError("the stream is closed")
        return [self._results[id(call)] for call in calls]

    def close(self) -> None:
        """Stop the tools, before or during `run`."""
        self._runner.close()
        self._done.set()

    def _deliver(self, call: ToolCall, output: Any, is_error: bool) -> None:
        self._results[id(call)] = tool_result(call.call_id, output, is_error)
        if len(self._results) == len(self._calls):
            self._done.set()
