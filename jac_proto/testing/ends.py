"""The I/O loops of a simulated client and server."""

import inspect
import math
from collections.abc import Callable, Iterable
from typing import Any

from jac_proto.errors import LocalProtocolError
from jac_proto.model import ToolCall
from jac_proto.pacing import earliest
from jac_proto.session.client import ClientEvent
from jac_proto.session.connection import ClientConnection
from jac_proto.testing.files import Disk
from jac_proto.testing.hooks import Tap
from jac_proto.testing.pipe import Pipe
from jac_proto.testing.server import ScriptedServer
from jac_proto.tools import Toolbox
from jac_proto.tools.round import ToolRound, failure_text
from jac_proto.transfer.events import FileFailed
from jac_proto.transfer.window import PolicyFault


class ClientWork:
    """Runs a client's file jobs and tools, as `ScriptedServer` does a server's work."""

    def __init__(self, client: ClientConnection, toolbox: Toolbox, job_time: float) -> None:
        self._client = client
        self._toolbox = toolbox
        self._disk = Disk(client.session, job_time)

    def next_deadline(self) -> float | None:
        """When a job ends."""
        return self._disk.next_deadline()

    def do(self, now: float) -> list[ClientEvent]:
        """Do what is due, and return the client's events."""
        self._disk.work(now)
        events = self._client.events()
        calls = [event for event in events if isinstance(event, ToolCall)]
        if calls and self._toolbox.tools:
            self._answer(calls, now)
        return events

    def _answer(self, calls: list[ToolCall], now: float) -> None:
        client = self._client
        tools = ToolRound(lambda source: client.send_file(source, now))
        for call in calls:
            tools.add(call, self._toolbox)
        while run := tools.take():
            try:
                output, is_error = run.bind()(), False
            except AssertionError:
                raise  # A test's own check, not a tool's failure.
            except Exception as error:
                output, is_error = failure_text(error), True
            if inspect.iscoroutine(output):  # A lambda or a decorator hid it at set-up.
                output.close()
                raise LocalProtocolError("the simulator has no event loop for an async tool")
            client.session.send_tool_outcome(run.call.call_id, output, is_error, now)
            tools.finish(run)


class End:
    """Joins a connection to its two pipes, and gives its events to `report`."""

    def __init__(
        self,
        connection: ClientConnection | ScriptedServer,
        source: Pipe,
        output: Pipe,
        report: Callable[[list[Any]], None],
        tap: Tap | None,
        work: ClientWork | None = None,
    ) -> None:
        self.connection = connection
        self.output = output
        self._source = source
        self._report = report
        self._tap = tap
        self._work = work
        self._blocked = False
        self._wake_at = 0.0

    def wake(self, now: float) -> None:
        """Look for commands at the next step."""
        self._wake_at = now

    def due(self) -> float:
        """When `step` next has work. An idle end is left alone."""
        if self._blocked and self.output.room:
            return 0.0
        return min(self._wake_at, self._source.next_arrival(), self.output.next_transmit())

    def step(self, now: float) -> None:
        """Read, act and write once."""
        connection, work = self.connection, self._work
        self.output.transmit(now)
        acts = self._blocked
        for piece in self._source.take(now):
            acts = True
            if piece:
                connection.receive_data(memoryview(piece), now)
            else:
                connection.receive_eof(now)
        if self._wake_at <= now:
            connection.handle_timer(now)
        elif not acts:
            return
        if events := work.do(now) if work else connection.events():
            self._report(events)
            _raise_policy_fault(events)
        if self._write(now) or events:
            self._wake_at = now
        else:
            deadline = earliest(connection.next_deadline(), work.next_deadline() if work else None)
            self._wake_at = min(math.inf if deadline is None else deadline, self._tap_due())

    def _write(self, now: float) -> bool:
        output = self.output
        self._blocked = not output.room
        data = b"" if self._blocked else self.connection.data_to_send(output.room)
        if passed := self._tap.pass_on(data, now) if self._tap else data:
            output.put(passed, now)
        if self.connection.finished and not (data or self._blocked or self._tap_due() < math.inf):
            output.put(b"", now)
        return bool(data)

    def _tap_due(self) -> float:
        return self._tap.next_deadline() if self._tap else math.inf


def _raise_policy_fault(events: Iterable[object]) -> None:
    """A real session would lose one file and go on. A study should stop, and show the bug."""
    for event in events:
        if isinstance(event, FileFailed) and isinstance(event.error, PolicyFault):
            raise event.error.__cause__ or event.error
