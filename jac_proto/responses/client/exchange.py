"""The course of one call to a client: its requests, their retries, and its rounds of tools.

A call such as `run()` may send many requests, over more than one connection. `ExchangeMachine`
decides what comes next, and its `state` tells the driver what to do:

- `sending`: send `operation` on an idle connection, and call `sent`. If no connection can be
  opened, call `fail`.
- `reading`: give that connection's events to `receive`.
- `failed`: call `retry`, and wait for as long as it says.
- `calling`: run the calls that `tool_calls` gives, and give their results to `answer`.
- `done`: `response` is the result.

The invariant is that the user gets no output twice and no tool runs twice. A request is sent again
only if the user has had nothing that the new reply would repeat, and it then carries the results
of all the tools that have run.
"""

from typing import Literal

from jac_proto.errors import JacError
from jac_proto.model import ToolCall, ToolResult
from jac_proto.responses.client.connection import BaseConnection
from jac_proto.responses.client.operation import Operation
from jac_proto.responses.client.retry import Attempts, RetryPolicy, Shown
from jac_proto.responses.client.tool_loop import ToolLoop
from jac_proto.responses.errors import ResponseTimedOut, StatusError
from jac_proto.responses.events import Event, Failed, Finished, ToolRan
from jac_proto.responses.response import Response
from jac_proto.responses.stream import EventReader


class ExchangeMachine:
    """The decisions of one call, which begins with `operation`.

    `loop` keeps the history and the usage. With `runs_tools` it also makes the later requests.
    """

    state: Literal["sending", "reading", "failed", "calling", "done"]
    response: Response | None
    """The last response, once the state is `done`."""

    def __init__(
        self,
        operation: Operation,
        policy: RetryPolicy,
        loop: ToolLoop | None = None,
        runs_tools: bool = False,
    ) -> None:
        self.needs_connection = False
        """Whether the driver must keep its connection from other calls."""
        self._first = operation
        self._policy = policy
        self._loop = loop
        self._tool_loop = loop if runs_tools else None
        # A WebSocket holds the last response, so the next round need send only the tools' outputs.
        self._continues_on_websocket = runs_tools and operation.websocket
        self._reader: EventReader | None = None
        self._error: JacError | None = None
        self._with_calls = Response()  # In the state `calling`, this is the response to answer.
        self._timed_out: ResponseTimedOut | None = None
        self._begin(operation)

    @property
    def operation(self) -> Operation:
        """What to send next."""
        return self._attempts.operation

    @property
    def error(self) -> JacError | None:
        """Why the last try has failed, in the state `failed`."""
        return self._error

    def sent(self, connection: BaseConnection) -> None:
        """Note that `operation` has been given to `connection`."""
        self.state, self._reader, self.needs_connection = "reading", connection.reader, True

    def receive(self, events: list[Event]) -> list[Event]:
        """Take one or more events of the reply, and return those that are for the user.

        A `Failed` is left out, since `retry` either recovers from its error or raises it.
        """
        if isinstance(last := events[-1], Finished):
            self._finish(last.response)
        elif isinstance(last, Failed):
            if error := self._timed_out:
                error.status, error.partial = last.error.status, last.error.partial
            self.fail(last.error)
            return events[:-1]
        return events

    def fail(self, error: JacError) -> None:
        """Note that the current try has ended in `error`."""
        self.state, self._error, self.needs_connection = "failed", error, False

    def retry(self, being_read: bool) -> float:
        """Return the seconds to wait before sending again, or raise the error of the failed try.

        `being_read` says that the user takes the events, rather than waiting for the result alone.
        """
        error, loop = self._error, self._tool_loop
        assert error
        if (wait := self._attempts.wait(error, self._reader, self._shown(being_read))) is not None:
            self.state, self._reader, self._error = "sending", None, None
            return wait
        if not (loop and isinstance(error, StatusError) and loop.refused(error)):
            raise error
        self._begin(self._first.next_round(loop.request, None))
        return 0.0

    def tool_calls(self) -> list[ToolCall] | None:
        """Return the calls to run, or None if the state is now `done`. Raises BadResponse."""
        assert self._tool_loop
        if (calls := self._tool_loop.receive(self._with_calls)) is None:
            self.state, self.response = "done", self._with_calls
        return calls

    def answer(self, results: list[ToolResult]) -> list[ToolRan]:
        """Take the results of `tool_calls`, in order, and return their events."""
        loop = self._tool_loop
        assert loop
        events = loop.answer(results)
        self._begin(self._first.next_round(loop.request, loop.continuation))
        return events

    def follow_with(self, operation: Operation) -> None:
        """Go on from `done` to another operation, such as the next page, with the same headers."""
        self._begin(operation.with_headers(self._first.headers))

    def time_out(self, timeout: float) -> ResponseTimedOut:
        """Return the error for a call that has passed its `timeout`.

        The driver then ends the connection, and `receive` adds the output so far to this error.
        """
        self._timed_out = ResponseTimedOut(f"the call took more than {timeout} s", code="timeout")
        return self._timed_out

    def can_reuse(self, connection: BaseConnection) -> bool:
        """Return True if `connection` may serve another call. Otherwise it must be closed.

        Closing is the only way to stop a model, so a connection is kept only if the server has
        surely finished. After a failure, that means that the reply's body has ended too.
        """
        if self.state == "failed":
            return connection.state == "idle"
        return self.state in ("calling", "done")

    def _begin(self, operation: Operation) -> None:
        self.state, self.response = "sending", None
        self._attempts = Attempts(operation, self._policy)
        self._reader = self._error = None

    def _finish(self, response: Response) -> None:
        if self._tool_loop and response.calls:
            # The loop gets the response only in `tool_calls`. A user who stops reading here thus
            # starts no tool, and is left with a history that has no unanswered call.
            self.state, self._with_calls = "calling", response
            self.needs_connection = self._continues_on_websocket
        else:
            self.state, self.response, self.needs_connection = "done", response, False
            if self._loop:
                self._loop.record(response)

    def _shown(self, being_read: bool) -> Shown:
        if self._continues_on_websocket:
            # A WebSocket may be lost in any round. Starting the round again repeats events such
            # as `response.created`, which is better than failing the whole run.
            return "text" if being_read else "nothing"
        return "events" if self._first.streamed else "nothing"
