"""Runs tool calls, for either protocol."""

import threading
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any, TypeAlias

from jac_bindings._driver.runtime.base import Cancel, Event, Runtime, log
from jac_bindings._driver.runtime.workers import Worker, run_from_thread
from jac_proto.errors import LocalProtocolError
from jac_proto.jsontext import as_text, dumps_exact
from jac_proto.model import ToolCall, ToolResult
from jac_proto.tools import Toolbox, ToolContext, ToolError, ToolQueue

SendFile: TypeAlias = Callable[..., Coroutine[Any, Any, Any]]


def check_tools(toolbox: Toolbox, blocking: bool) -> Toolbox:
    """Refuse at set-up the tools that this runtime cannot run."""
    for name, tool in toolbox.tools.items():
        if blocking and tool.is_async:
            raise LocalProtocolError(f"the async tool {name} needs the asyncio or trio binding")
    return toolbox


async def _no_files(*args: Any, **kwargs: Any) -> None:
    raise ToolError("files can be sent only in a JAC session")


class ToolRunner:
    """Runs one turn's calls as they come, and gives each outcome to `deliver`.

    `deliver(call, output, is_error)` runs on the runtime, with no lock held.
    """

    def __init__(
        self,
        rt: Runtime,
        toolbox: Toolbox,
        deliver: Callable[[ToolCall, Any, bool], None],
        send_file: SendFile = _no_files,
    ) -> None:
        self._rt = rt
        self._toolbox = toolbox
        self._deliver = deliver
        self._send_file = send_file
        self._lock = threading.Lock()
        self._queue = ToolQueue(toolbox)
        self._contexts: dict[int, ToolContext] = {}
        self._tasks: list[Cancel] = []
        self._idle: list[tuple[Event, list[ToolCall]]] = []
        self._closed = False

    def submit(self, call: ToolCall) -> None:
        """Queue a call."""
        with self._lock:
            self._queue.add(call)
            self._dispatch()

    def close(self) -> None:
        """Cancel what runs and drop what waits. A plain tool is flagged and abandoned."""
        with self._lock:
            self._closed = True
            for context in self._contexts.values():
                context.cancelled = True
            for cancel in self._tasks:
                cancel()

    def _dispatch(self) -> None:
        while not self._closed and (call := self._queue.take()):
            if self._idle:  # Waking a task costs less than starting one.
                event, slot = self._idle.pop()
                slot.append(call)
                event.set()
            else:
                self._tasks.append(self._rt.spawn(partial(self._serve, [call])))

    async def _serve(self, slot: list[ToolCall]) -> None:
        worker = Worker(self._rt)
        try:
            while not self._closed:
                call = slot.pop()
                self._deliver(call, *await self._run(call, worker))
                event = self._rt.event()
                with self._lock:
                    self._queue.finished()
                    self._idle.append((event, slot))
                    self._dispatch()
                await event.wait()
        finally:
            worker.close()

    async def _run(self, call: ToolCall, worker: Worker) -> tuple[Any, bool]:
        context = ToolContext(call.call_id, self._send_file)
        with self._lock:
            context.cancelled = self._closed
            self._contexts[id(call)] = context
        try:
            tool = self._toolbox.find(call.name)
            function = tool.bind(call.arguments, context)
            if tool.is_async:
                output = await function()
            else:
                context.send_file = self._send_from_thread
                output = await worker.run(function)
        except ToolError as error:
            return str(error), True
        except BaseException as error:
            if not self._rt.is_failure(error):
                raise
            log.info("the tool %r failed", call.name, exc_info=True)
            return f"{type(error).__name__}: {error}", True
        finally:
            with self._lock:
                del self._contexts[id(call)]
        return output, False

    def _send_from_thread(self, *args: Any, **kwargs: Any) -> Any:
        if self._closed:  # The runtime may be gone too, and would never answer.
            raise ToolError("the tool's turn has ended")
        return run_from_thread(self._rt, partial(self._send_file, *args, **kwargs))


async def run_round(rt: Runtime, toolbox: Toolbox, calls: Sequence[ToolCall]) -> list[ToolResult]:
    """Run these calls and return their results, in the same order."""
    results: dict[int, ToolResult] = {}
    done = rt.event()

    def deliver(call: ToolCall, output: Any, is_error: bool) -> None:
        try:
            dumps_exact(output)
        except ValueError as error:
            output, is_error = f"the output cannot be sent: {error}", True
        results[id(call)] = ToolResult(call.call_id, as_text(output), is_error)
        if len(results) == len(calls):
            done.set()

    runner = ToolRunner(rt, toolbox, deliver)
    try:
        for call in calls:
            runner.submit(call)
        if calls:
            await done.wait()
    finally:
        runner.close()
    return [results[id(call)] for call in calls]
