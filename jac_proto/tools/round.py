"""The rules of a round of tools, for both protocols. Whoever drives it only runs functions."""

from collections import deque
from collections.abc import Callable
from typing import Any

import attrs

from jac_proto.model import ToolCall
from jac_proto.tools.tool import Approve, Tool, Toolbox, ToolContext, ToolError


@attrs.define(eq=False)
class ToolRun:
    """A call, with the tool that the model meant."""

    call: ToolCall
    tool: Tool | None
    approve: Approve | None
    context: ToolContext

    def bind(self) -> Callable[[], Any]:
        """The function to run. Raises ToolError."""
        if self.tool is None:
            raise ToolError(f"there is no tool named {self.call.name}")
        return self.tool.bind(self.tool.fit(self.call.arguments), self.context)

    def question(self) -> ToolCall:
        """The call to approve. It shows `true` where the model wrote `"true"`, as the tool gets."""
        assert self.tool
        return attrs.evolve(self.call, arguments=self.tool.fit(self.call.arguments))

    def decide(self, verdict: object) -> None:
        """Take what `approve` returned or raised. Raises ToolError unless that is True."""
        if self.context.cancelled:  # While a person was thinking.
            raise ToolError("the tool's turn has ended")
        if isinstance(verdict, ToolError):
            raise verdict
        if isinstance(verdict, BaseException):  # Its text is the application's own business.
            raise ToolError(f"{self.call.name} was not run, because asking for approval failed")
        if verdict is not True:
            raise ToolError(f"{self.call.name} was not run, because the call was not approved")


class ToolRound:
    """Says which calls may start: in order, one at a time, but concurrent neighbours together.

    Approval may be asked of a person, so the next call also waits until this one has `started`.
    """

    def __init__(self, send_file: Callable[..., Any]) -> None:
        self.cancelled = False
        self._send_file = send_file
        self._waiting: deque[ToolRun] = deque()
        self._running: set[ToolRun] = set()
        self._shared = False
        self._asking: ToolRun | None = None

    def add(self, call: ToolCall, toolbox: Toolbox) -> None:
        """Queue a call. `toolbox` has the tools that the model was shown."""
        context = ToolContext(call.call_id, self._send_file)
        self._waiting.append(ToolRun(call, toolbox.tools.get(call.name), toolbox.approve, context))

    def take(self) -> ToolRun | None:
        """The next call, if it may start now."""
        if self.cancelled or self._asking or not self._waiting:
            return None
        tool = self._waiting[0].tool
        shared = tool is not None and tool.concurrent
        if self._running and not (shared and self._shared):
            return None
        self._shared = shared
        self._running.add(run := self._waiting.popleft())
        if run.approve:
            self._asking = run
        return run

    def started(self, run: ToolRun) -> None:
        """A call that was taken is past its approval."""
        if run is self._asking:
            self._asking = None

    def finish(self, run: ToolRun) -> None:
        """A call that was taken has ended."""
        self.started(run)
        self._running.remove(run)

    def cancel(self) -> None:
        """Start nothing more, and tell the tools that run that nobody waits for them."""
        self.cancelled = True
        for run in self._running:
            run.context.cancelled = True


def failure_text(error: BaseException) -> str:
    """What the model is told when a tool raises. Other errors' text may quote a secret."""
    if isinstance(error, ToolError):
        return str(error)
    return f"the tool failed with {type(error).__name__}"
