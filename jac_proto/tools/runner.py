"""The state machine that runs tool calls, for both protocols.

`ToolRunner` decides which function to call next, and what the model is told afterwards. It never
calls a function itself. It hands out each one as an action, so that a driver can run it inline, on
a thread or as a task. A call goes through these states:

    waiting -> [being approved ->] running -> answered

The runner keeps these promises:

- Calls start in the order in which they were added, and one at a time. Only neighbours whose tools
  are all `concurrent` overlap, and even then `approve` is asked about one call at a time.
- A tool gets the arguments as the model wrote them or as `approve` left them. They are checked
  just before it starts, and nobody else can change them.
- Once the runner is cancelled, no function starts, not even one that was already handed out, and
  no call is answered.
"""

from collections import deque
from collections.abc import Callable
from copy import deepcopy
from typing import Any, TypeAlias

import attrs

from jac_proto.errors import LocalProtocolError
from jac_proto.model import ToolCall, ToolResult
from jac_proto.tools.output import SCALARS, tool_result
from jac_proto.tools.tool import Toolbox, ToolContext, ToolError

TURN_ENDED = "the tool's turn has ended"


@attrs.frozen(eq=False)
class _FunctionAction:
    call: ToolCall
    """The call, as the model wrote it."""
    context: ToolContext
    """What the function gets if it has a `ToolContext` parameter."""
    is_async: bool
    """Whether the function is declared async, so that `run` returns a coroutine to await."""
    bind: Callable[[], Callable[[], Any]] = attrs.field(repr=False)
    """The first half of `run`: it checks the arguments and returns the function, ready to call."""

    def run(self) -> Any:
        """Check the arguments and call the function. Any thread may do this, without your lock.

        Returns:
            What the function returns. Await it if it is awaitable, and give it to `finish`.

        Raises:
            ToolError: The tool is unknown, the arguments do not fit, or the runner has been
                cancelled. Give this to `finish`, like anything that the function raises.
        """
        return self.bind()()


class ApproveCall(_FunctionAction):
    """Ask `approve` about a call: call `run`, and give the result to `ToolRunner.finish`."""


class StartCall(_FunctionAction):
    """Run a call's tool: call `run`, and give the result to `ToolRunner.finish`."""


@attrs.frozen
class AbandonCall:
    """Stop waiting for an earlier action, because the runner has been cancelled.

    Cancel its task if it has one. A thread cannot be stopped, but its function sees
    `context.cancelled`. A driver that runs each action inline never gets this.
    """

    action: ApproveCall | StartCall
    """The action that has not finished. It no longer needs `finish`."""


ToolAction: TypeAlias = ApproveCall | StartCall | AbandonCall
"""What `ToolRunner.next_action` asks you to do."""


@attrs.frozen
class ToolOutcome:
    """The answer to a call. Give it to a JAC client's `answer_call`, or use its `result`."""

    call: ToolCall
    """The call that this answers."""
    output: Any
    """What the tool returned, or else the text that tells the model why the call failed."""
    is_error: bool = False
    """Whether the call failed or was refused."""

    def result(self) -> ToolResult:
        """Return the answer in the form that `ToolLoop.answer` takes.

        An output that JSON cannot carry becomes an error that says so.
        """
        return tool_result(self.call.call_id, self.output, self.is_error)


def refuse_files(*args: Any, **kwargs: Any) -> Any:
    """Stand in for `ToolContext.send_file` where there is no way to upload."""
    raise ToolError("files can be sent only in a JAC session")


class ToolRunner:
    """Says which tool call to approve, start or abandon, and turns each result into an answer.

    Use one runner for each JAC turn, or for each run of a `ToolLoop`. After any change, call
    `next_action` until it returns None. Like every machine it needs one thread or one lock, except
    where a member says otherwise.

    Args:
        send_file: What a tool finds in `ToolContext.send_file`. By default it raises `ToolError`.
    """

    def __init__(self, send_file: Callable[..., Any] = refuse_files) -> None:
        self.cancelled = False
        """Whether `cancel` has been called."""
        self.being_read = False
        """Set this while someone shows the events to a person. `approve` is then asked about a
        call only after `mark_seen`, so that the text which explains the call comes first."""
        self._send_file = send_file
        self._waiting: deque[_Call] = deque()
        self._running: list[_Call] = []  # This includes a call that is being approved.
        self._unseen: set[int] = set()  # Two calls can be equal, so this holds their identities.

    @property
    def pending(self) -> list[ToolCall]:
        """The calls that have been added and not answered or abandoned. This needs no lock."""
        return [each.call for each in (*self._running, *self._waiting)]

    def add(self, call: ToolCall, toolbox: Toolbox) -> bool:
        """Queue a call. Its arguments are copied, so later changes to `call` have no effect.

        Args:
            call: The model's call. If its tool is unknown, it is answered with an error.
            toolbox: The tools that the model had been shown when it made the call.

        Returns:
            False if the tool is a bare `ToolSpec`. The call is then yours to answer.
        """
        if call.name in toolbox.names and call.name not in toolbox.tools:
            return False
        if not self.cancelled:
            context = ToolContext(call.call_id, self._send_file)
            self._waiting.append(_Call(self, call, toolbox, context))
            if toolbox.approver:
                self._unseen.add(id(call))
        return True

    def mark_seen(self, call: ToolCall) -> None:
        """Note that the reader has taken a call's event; see `being_read`. This needs no lock.

        Args:
            call: The very object that was given to `add`.
        """
        self._unseen.discard(id(call))

    def next_action(self) -> ToolAction | None:
        """Return the next thing to do, or None if nothing can happen until something changes."""
        if self.cancelled:
            return self._next_to_abandon()
        if self._running:
            # A call that is being approved holds up all later ones, so it is always the last.
            last = self._running[-1]
            if not last.action:
                return last.next_action()
            if isinstance(last.action, ApproveCall):
                return None
        if not self._waiting:
            return None
        first = self._waiting[0]
        if self.being_read and id(first.call) in self._unseen:
            return None
        if self._running and not (first.concurrent and self._running[-1].concurrent):
            return None
        self.mark_seen(first.call)
        self._running.append(first)
        self._waiting.popleft()
        return first.next_action()

    def finish(
        self,
        action: ApproveCall | StartCall,
        value: Any = None,
        error: BaseException | None = None,
    ) -> ToolOutcome | None:
        """Take what an action's function has returned or raised.

        The model sees the text of a `ToolError`. It never sees the text of another exception,
        which may quote a secret, so log that one yourself.

        Args:
            action: An action from `next_action`.
            value: What `run` returned, awaited if need be. Only True approves a call.
            error: What `run` raised, if it failed.

        Returns:
            The answer to send. It is None if the call has been approved and has yet to run, or if
            the runner has been cancelled.

        Raises:
            LocalProtocolError: The action has already finished, or belongs to another runner.
        """
        if self.cancelled:
            self._running = [each for each in self._running if each.action is not action]
            return None
        for running in self._running:
            if running.action is action:
                if outcome := running.finish(value, error):
                    self._running.remove(running)
                return outcome
        raise LocalProtocolError("this runner is not waiting for that action")

    def cancel(self) -> None:
        """Let no more functions start, and set `cancelled` in the contexts of those that run.

        This only sets flags, so it needs no lock and is safe in a signal handler or a finaliser.
        `next_action` then gives an `AbandonCall` for each action that has not finished.
        """
        self.cancelled = True
        for running in tuple(self._running):
            running.context.cancelled = True

    def _next_to_abandon(self) -> AbandonCall | None:
        self._waiting.clear()
        while self._running:
            running = self._running.pop(0)
            action, running.action = running.action, None
            if action:
                return AbandonCall(action)
        return None


class _Call:
    """One call on its way through the runner, with a private copy of its arguments."""

    def __init__(
        self, runner: ToolRunner, call: ToolCall, toolbox: Toolbox, context: ToolContext
    ) -> None:
        self.call = call
        self.context = context
        self.action: ApproveCall | StartCall | None = None
        """The action that has been handed out and has not finished."""
        self._tool = toolbox.tools.get(call.name)
        self.concurrent = self._tool is not None and self._tool.concurrent
        self._approver = toolbox.approver
        self._runner = runner
        self._arguments = _copy(call.arguments)
        self._asked = False
        self._approved = self._approver is None

    def next_action(self) -> ApproveCall | StartCall:
        if self._approver and not self._approved:
            is_async = self._approver.is_async
            self.action = ApproveCall(self.call, self.context, is_async, self._bind_approve)
        else:
            is_async = self._tool is not None and self._tool.is_async
            self.action = StartCall(self.call, self.context, is_async, self._bind_tool)
        return self.action

    def finish(self, value: Any, error: BaseException | None) -> ToolOutcome | None:
        """Return the call's answer, or None if it has just been approved."""
        name, approving = self.call.name, isinstance(self.action, ApproveCall)
        self.action = None
        if approving and error is None and value is True:
            try:
                self._approve()
                return None
            except Exception as failure:  # `approve` has left an argument that cannot be copied.
                error = failure
        if isinstance(error, ToolError):
            text = str(error)
        elif error is not None and approving and self._asked:
            text = f"{name} was not run, because asking for approval failed"
        elif error is not None:
            text = f"the tool failed with {type(error).__name__}"
        elif approving:
            text = f"{name} was not run, because the call was not approved"
        else:
            return ToolOutcome(self.call, value)
        return ToolOutcome(self.call, text, is_error=True)

    def _approve(self) -> None:
        """Copy the arguments again, since `approve` may keep the call and change it later."""
        if not self._approved:
            self._arguments = _copy(self._arguments)
            self._approved = True

    def _bind_approve(self) -> Callable[[], Any]:
        assert self._approver
        self._bind_tool()  # Nobody is asked about a call that could not run.
        shown = attrs.evolve(self.call, arguments=self._arguments)
        approve = self._unless_cancelled(self._approver.bind(shown, self.context))

        def ask() -> Any:
            self._asked = True
            # `finish` may run on another thread, and the call could be changed before it does.
            if (verdict := approve()) is True:
                self._approve()
            return verdict

        return ask

    def _bind_tool(self) -> Callable[[], Any]:
        if self._tool is None:
            raise ToolError(f"there is no tool named {self.call.name}")
        self._arguments = self._tool.fit(self._arguments)
        return self._unless_cancelled(self._tool.bind(self._arguments, self.context))

    def _unless_cancelled(self, function: Callable[[], Any]) -> Callable[[], Any]:
        """Check for a cancel at the last moment, since `function` may have to wait for a thread."""

        def start() -> Any:
            if self._runner.cancelled:
                raise ToolError(TURN_ENDED)
            return function()

        return start


def _copy(arguments: dict[str, Any]) -> dict[str, Any]:
    """Copy a call's arguments. Most are flat, and `deepcopy` is slow."""
    flat = SCALARS.issuperset(map(type, arguments.values()))
    return dict(arguments) if flat else deepcopy(arguments)
