"""The rules of a round of tool calls, for both protocols.

A driver only runs functions. It gives each call to `ToolRound.add`, and does this with each
`ToolRun` that `take` returns:

1. If the run has an `approver`, call the function from `question`, give the verdict to `decide`,
   and tell the round that the run has `started`.
2. Call the function from `bind`.
3. Give the run to `finish`.

A step that raises ToolError ends the call with that error, and `finish` must still follow.

The round keeps three promises. Once it is cancelled, neither a tool nor `approve` starts. While
the application reads the events, `approve` is not asked about a call until the application has
seen that call. A tool gets the arguments as the model wrote them or as `approve` left them, and
nobody else can change them.
"""

from collections import deque
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import attrs

from jac_proto.model import ToolCall
from jac_proto.tools.tool import Toolbox, ToolContext, ToolError


class ToolRun:
    """One call, with the tool that the model meant."""

    def __init__(
        self, round: "ToolRound", call: ToolCall, toolbox: Toolbox, context: ToolContext
    ) -> None:
        self.call = call
        self.tool = toolbox.tools.get(call.name)
        self.approver = toolbox.approver
        self.context = context
        self._round = round
        self._arguments = deepcopy(call.arguments)  # The application is given `call` as an event.
        self.approved = self.approver is None

    def question(self) -> Callable[[], object]:
        """Return the function that asks `approve`. Raises ToolError if the call could not run.

        `approve` sees the arguments in their right JSON types, and may change them in place.
        """
        assert self.approver
        self._check()
        shown = attrs.evolve(self.call, arguments=self._arguments)
        return self._unless_cancelled(self.approver.bind(shown, self.context))

    def decide(self, verdict: object) -> None:
        """Take what `approve` returned or raised. Raises ToolError unless that is True."""
        if isinstance(verdict, ToolError):
            raise verdict
        if isinstance(verdict, BaseException):  # Its text is the application's own business.
            raise ToolError(f"{self.call.name} was not run, because asking for approval failed")
        if verdict is not True:
            raise self._not_approved()
        # `approve` may keep the call that it was shown, so later changes must not reach the tool.
        self._arguments = deepcopy(self._arguments)
        self.approved = True

    def bind(self) -> Callable[[], Any]:
        """Check the arguments, and return the function that runs the tool. Raises ToolError."""
        if not self.approved:
            raise self._not_approved()
        return self._unless_cancelled(self._check())

    def _check(self) -> Callable[[], Any]:
        """Put the arguments into their right JSON types, and bind the tool to them."""
        if self.tool is None:
            raise ToolError(f"there is no tool named {self.call.name}")
        self._arguments = self.tool.fit(self._arguments)
        return self.tool.bind(self._arguments, self.context)

    def _unless_cancelled(self, function: Callable[[], Any]) -> Callable[[], Any]:
        """Check at the last moment, since the function may first have to wait for a thread."""

        def start() -> Any:
            if self._round.cancelled:
                raise turn_ended()
            return function()

        return start

    def _not_approved(self) -> ToolError:
        return ToolError(f"{self.call.name} was not run, because the call was not approved")


class ToolRound:
    """Says which calls may start: in order, one at a time, but concurrent neighbours together.

    Approval may be asked of a person, so the next call also waits until this one has `started`.
    """

    def __init__(self, send_file: Callable[..., Any]) -> None:
        self.cancelled = False
        self.being_read = False
        """Set it while the application reads the events, and report each call to `mark_seen`."""
        self.running: set[ToolRun] = set()
        """The calls that have been taken and have not finished."""
        self._send_file = send_file
        self._waiting: deque[ToolRun] = deque()
        self._unseen: dict[int, ToolRun] = {}  # By the call's identity, since calls can be equal.
        self._shared = False
        self._asking: ToolRun | None = None

    def add(self, call: ToolCall, toolbox: Toolbox) -> None:
        """Queue a call before the application gets it. `toolbox` is what the model was shown."""
        run = ToolRun(self, call, toolbox, ToolContext(call.call_id, self._send_file))
        self._waiting.append(run)
        if run.approver:
            self._unseen[id(call)] = run

    def mark_seen(self, call: ToolCall) -> None:
        """The application has taken the event of this call, and so all the text before it."""
        self._unseen.pop(id(call), None)

    def take(self) -> ToolRun | None:
        """Return the next call, if it may start now."""
        if self.cancelled or self._asking or not self._waiting:
            return None
        run = self._waiting[0]
        if self.being_read and id(run.call) in self._unseen:
            return None
        shared = run.tool is not None and run.tool.concurrent
        if self.running and not (shared and self._shared):
            return None
        self._shared = shared
        self.running.add(self._waiting.popleft())
        if run.approver:
            self.mark_seen(run.call)
            self._asking = run
        return run

    def started(self, run: ToolRun) -> None:
        """A call that was taken is past its approval."""
        if run is self._asking:
            self._asking = None

    def finish(self, run: ToolRun) -> None:
        """A call that was taken has ended."""
        self.started(run)
        self.running.remove(run)

    def cancel(self) -> None:
        """Start nothing more, and tell the functions that run that nobody waits for them.

        This only sets flags, so a driver may call it at any moment without taking its lock.
        """
        self.cancelled = True
        for run in tuple(self.running):
            run.context.cancelled = True


def turn_ended() -> ToolError:
    """Return the error for work that comes after its round was cancelled."""
    return ToolError("the tool's turn has ended")


def failure_text(error: BaseException) -> str:
    """What the model is told when a tool raises. Other errors' text may quote a secret."""
    if isinstance(error, ToolError):
        return str(error)
    return f"the tool failed with {type(error).__name__}"
