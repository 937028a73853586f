"""A JAC session's tools, which may change while a model is replying."""

from contextvars import copy_context
from time import monotonic
from typing import Any

from jac_bindings._driver.net.link import SocketLink
from jac_bindings._driver.work.tools import ToolRunner, Upload
from jac_proto.errors import LocalProtocolError
from jac_proto.model import ToolCall
from jac_proto.session.client import ClientSession
from jac_proto.tools import Toolbox


class SessionTools:
    """Runs the open turn's calls, or keeps them for the caller. Use it under the link's lock."""

    def __init__(
        self, link: SocketLink, session: ClientSession, toolbox: Toolbox, upload: Upload
    ) -> None:
        self.needs_approval = toolbox.approver is not None
        self._link = link
        self._session = session
        self._upload = upload
        self._latest = self._shown = toolbox
        self._runner: ToolRunner | None = None
        self._running: dict[str, ToolCall] = {}

    def update(self, add: Toolbox, remove: list[str]) -> None:
        """Change the tools from the model's next reply on."""
        self._catch_up()
        changed = self._latest.updated(add, remove)
        self._session.update_tools(monotonic(), add.specs, remove)
        self._latest = changed

    def new_runner(self) -> ToolRunner:
        """Make the runner for one turn. Its tools get the caller's context variables."""
        rt, limits = self._link.rt, self._session.limits
        return ToolRunner(rt, limits, self._deliver, copy_context(), self._upload)

    def add(self, call: ToolCall, runner: ToolRunner) -> bool:
        """Queue a call with its turn's runner. Return False if the caller has to answer it."""
        self._catch_up()
        if self._shown.is_callers(call.name):
            return False
        self._runner = runner
        self._running[call.call_id] = call
        runner.add(call, self._shown)
        return True

    def encloses_caller(self) -> bool:
        """Return True if the session is waiting for the caller, as a tool or `approve`.

        This needs no lock.
        """
        runner = self._runner
        return runner is not None and runner.encloses_caller()

    def answer(self, call_id: str, output: Any, is_error: bool) -> None:
        """Send the caller's answer."""
        if call := self._running.get(call_id):
            raise LocalProtocolError(f"the session answers calls to {call.name} itself")
        self._session.send_tool_output(call_id, output, monotonic(), is_error=is_error)

    def stop(self, runner: ToolRunner) -> None:
        """Stop the tools of a turn that has ended or been cancelled."""
        runner.close()
        if runner is self._runner:
            self._runner = None
            self._running.clear()

    def _catch_up(self) -> None:
        if not self._session.update_unseen:
            self._shown = self._latest

    def _deliver(self, call: ToolCall, output: Any, is_error: bool) -> None:
        link, session = self._link, self._session
        with link.lock:
            if self._running.get(call.call_id) is not call:  # Its id may mean a later call by now.
                return
            del self._running[call.call_id]
            session.send_tool_outcome(call.call_id, output, is_error, now := monotonic())
            if session.transferring:
                return link.advance(now)
            link.send_token(now)  # Nothing needs a reaction, but the wait for the server resumes.
            if (deadline := session.next_deadline()) is not None:
                link.advance_by(deadline)
