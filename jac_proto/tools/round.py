"""The rules of a round of tools, for both protocols. Whoever drives it only runs functions."""

from collections import deque
from collections.abc import Callable
from typing import Any

import attrs

from jac_proto.jsontext import dumps_exact
from jac_proto.model import ToolCall, ToolResult
from jac_proto.tools.tool import Tool, Toolbox, ToolContext, ToolError


@attrs.define(eq=False)
class ToolRun:
    """A call, and the tool that had its name when it came."""

    call: ToolCall
    tool: Tool | None
    context: ToolContext

    def bind(self) -> Callable[[], Any]:
        """The function to run. Raises ToolError."""
        if self.tool is None:
            raise ToolError(f"there is no tool named {self.call.name}")
        return self.tool.bind(self.call.arguments, self.context)


class ToolRound:
    """Says which calls may start: in order, one at a time, but concurrent neighbours together."""

    def __init__(self, toolbox: Toolbox, send_file: Callable[..., Any]) -> None:
        self.cancelled = False
        self._toolbox = toolbox
        self._send_file = send_file
        self._waiting: deque[ToolRun] = deque()
        self._running: set[ToolRun] = set()
        self._shared = False

    def add(self, call: ToolCall) -> None:
        """Queue a call."""
        context = ToolContext(call.call_id, self._send_file)
        self._waiting.append(ToolRun(call, self._toolbox.tools.get(call.name), context))

    def take(self) -> ToolRun | None:
        """The next call, if it may start now."""
        if self.cancelled or not self._waiting:
            return None
        tool = self._waiting[0].tool
        shared = tool is not None and tool.concurrent
        if self._running and not (shared and self._shared):
            return None
        self._shared = shared
        self._running.add(run := self._waiting.popleft())
        return run

    def finish(self, run: ToolRun) -> None:
        """A call that was taken has ended."""
        self._running.remove(run)

    def cancel(self) -> None:
        """Start nothing more, and tell the tools that run that nobody waits for them."""
        self.cancelled = True
        for run in self._running:
            run.context.cancelled = True


def failure_text(error: BaseException) -> str:
    """What the model is told when a tool raises `error`."""
    return str(error) if isinstance(error, ToolError) else f"{type(error).__name__}: {error}"


def tool_result(call_id: str, output: Any, is_error: bool = False) -> ToolResult:
    """What a model sees of a tool's return value."""
    try:
        text = output if isinstance(output, str) else dumps_exact(output).decode()
    except ValueError as error:
        text, is_error = f"the output cannot be sent: {error}", True
    return ToolResult(call_id, text, is_error)
