"""A client and a server, the link between them, and the clock."""

import math
from collections.abc import Callable, Iterable
from random import Random
from typing import Any

from jac_proto.errors import LocalProtocolError
from jac_proto.model import StoredFile, ToolCall
from jac_proto.pacing import earliest
from jac_proto.session.client import ClientEvent, ClientOptions
from jac_proto.session.connection import ClientConnection, Connection
from jac_proto.session.result import TurnResult
from jac_proto.session.server import ServerEvent, ServerOptions
from jac_proto.testing.files import Disk
from jac_proto.testing.link import Link, Pipe
from jac_proto.testing.server import ScriptedServer, SimulatedModel, parrot
from jac_proto.tools import Toolbox, ToolContext, ToolError, ToolLike
from jac_proto.transfer.events import FileDone
from jac_proto.transfer.memory import MemoryInbox
from jac_proto.transfer.storage import Source
from jac_proto.transfer.transfer import Transfer

_PATIENCE = 3600.0


class Pair:
    """A session that is ready to use. Nothing happens, and no time passes, between calls.

    `client` and `server` are the options of each end; by default each has a `MemoryInbox`.
    The client answers calls to `tools` itself. With none, calls are yours to answer.
    Each file job takes `job_time`. The same calls and `seed` give the same run.
    """

    client: ClientConnection
    server: ScriptedServer

    def __init__(
        self,
        model: SimulatedModel = parrot,
        link: Link | None = None,
        *,
        tools: Iterable[ToolLike] = (),
        client: ClientOptions | None = None,
        server: ServerOptions | None = None,
        job_time: float = 0.0,
        seed: int = 0,
    ) -> None:
        self.now = 0.0
        self.link = link or Link()
        self.client_events: list[ClientEvent] = []
        """All of the client's events so far, over every connection."""
        self.server_events: list[ServerEvent] = []
        self._model = model
        self._job_time = job_time
        self._random = Random(seed)
        self._toolbox = Toolbox(tools)
        if any(tool.is_async for tool in self._toolbox.tools.values()):
            raise LocalProtocolError("the simulator has no event loop for an async tool")
        random = self._random.randbytes
        self._client_options: ClientOptions = {"inbox": MemoryInbox(random=random)}
        self._client_options |= {"tools": self._toolbox.specs, **(client or {})}
        self._server_options: ServerOptions = {"inbox": MemoryInbox(random=random)}
        self._server_options |= {"random": random, **(server or {})}
        self._ends: list[_End] = []
        self._connect()

    @property
    def uploads(self) -> list[StoredFile]:
        """The files that the server has confirmed."""
        return _received(self.server_events)

    @property
    def downloads(self) -> list[StoredFile]:
        """The files that the client has confirmed."""
        return _received(self.client_events)

    def ask(self, text: str, attachments: Iterable[Transfer] = ()) -> TurnResult:
        """Send a message, and run until its turn has ended, well or badly."""
        turn = self.client.send_message(text, self.now, attachments)
        self.run_until(lambda: turn.ended)
        return turn

    def upload(self, source: Source) -> Transfer:
        """Send a file from the client, and run until that has ended, well or badly."""
        transfer = self.client.send_file(source, self.now)
        self.run_until(lambda: transfer.ended)
        return transfer

    def run(self, seconds: float = 0.0) -> None:
        """Let `seconds` pass."""
        self._run(lambda: False, seconds)

    def run_until(self, condition: Callable[[], object], timeout: float = _PATIENCE) -> None:
        """Run until `condition()` is true. Raises TimeoutError after `timeout` virtual seconds.

        The condition is checked after every step, and must give the sessions no commands.
        """
        if not self._run(condition, timeout):
            raise TimeoutError(f"the condition is still false after {timeout:g} simulated seconds")

    def stall(self, seconds: float) -> None:
        """Let nothing through for the next `seconds`. Nothing is lost."""
        for end in self._ends:
            end.output.stall(seconds, self.now)

    def cut(self, *, silent: bool = False) -> None:
        """Break the link. After a `silent` cut, only their timers tell the two ends."""
        for end in self._current:
            end.output.cut()
            if not silent:
                end.connection.receive_eof(self.now)
        self.run()

    def reconnect(self) -> None:
        """Drop the connection and open another, with the same options and so the same inboxes.

        A server that has not noticed a silent cut lives on until it does.
        """
        self.client.receive_eof(self.now)
        self.cut(silent=not self._current[0].output.open)
        self._connect()

    def _connect(self) -> None:
        now, job_time = self.now, self._job_time
        self.client = ClientConnection("ws://127.0.0.1", now, **self._client_options)
        self.server = ScriptedServer(self._model, now, job_time=job_time, **self._server_options)
        up, down = Pipe(self.link, self._random), Pipe(self.link, self._random)
        self._current = (
            _ClientEnd(self.client, down, up, self.client_events, self._toolbox, job_time),
            _End(self.server, up, down, self.server_events),
        )
        self._ends = [end for end in self._ends if end.next_deadline() is not None]
        self._ends += self._current
        self.run_until(lambda: self.client.ready or self.client.closed)

    def _run(self, condition: Callable[[], object], seconds: float) -> bool:
        if not 0 <= seconds < math.inf:
            raise ValueError(f"cannot run for {seconds} seconds")
        limit = self.now + seconds
        for end in self._ends:
            end.wake_at = self.now  # It may have been given commands.
        while not condition():
            end = min(self._ends, key=_End.due)
            if (due := end.due()) > limit:
                self.now = limit
                return bool(condition())
            self.now = max(self.now, due)
            end.step(self.now)
        return True


def _received(events: Iterable[object]) -> list[StoredFile]:
    return [e.file for e in events if isinstance(e, FileDone) and not e.transfer.sending]


class _End:
    """The I/O loop of one connection."""

    def __init__(
        self, connection: Connection[Any], source: Pipe, output: Pipe, events: list[Any]
    ) -> None:
        self.connection = connection
        self.output = output
        self._source = source
        self._events = events
        self._blocked = False
        self.wake_at = 0.0

    def due(self) -> float:
        """When `step` next has work. An idle end is left alone."""
        if self._blocked and self.output.room:
            return 0.0
        arrival = self._source.next_arrival()
        return self.wake_at if arrival is None else min(arrival, self.wake_at)

    def step(self, now: float) -> None:
        """Read, act and write once."""
        connection, output = self.connection, self.output
        for piece in self._source.take(now):
            if piece:
                connection.receive_data(piece, now)
            else:
                connection.receive_eof(now)
        if self.wake_at <= now:
            connection.handle_timer(now)
        self._events += (events := self._react(now))
        self._blocked = not output.room
        data = b"" if self._blocked else connection.data_to_send(output.room)
        if data or (connection.finished and not self._blocked):
            output.put(data, now)
        deadline = now if data or events else self.next_deadline()
        self.wake_at = math.inf if deadline is None else deadline

    def next_deadline(self) -> float | None:
        return earliest(self._source.next_arrival(), self.connection.next_deadline())

    def _react(self, now: float) -> list[Any]:
        return self.connection.events()


class _ClientEnd(_End):
    """Also runs the client's file jobs and tools."""

    connection: ClientConnection

    def __init__(
        self,
        connection: ClientConnection,
        source: Pipe,
        output: Pipe,
        events: list[ClientEvent],
        toolbox: Toolbox,
        job_time: float,
    ) -> None:
        super().__init__(connection, source, output, events)
        self._toolbox = toolbox
        self._disk = Disk(connection, job_time)

    def next_deadline(self) -> float | None:
        return earliest(super().next_deadline(), self._disk.next_deadline())

    def _react(self, now: float) -> list[Any]:
        self._disk.work(now)
        events = super()._react(now)
        for event in events:
            if isinstance(event, ToolCall) and self._toolbox.tools:
                self._answer(event, now)
        return events

    def _answer(self, call: ToolCall, now: float) -> None:
        client = self.connection
        context = ToolContext(call.call_id, lambda source: client.send_file(source, now))
        try:
            output = self._toolbox.find(call.name).bind(call.arguments, context)()
            client.send_tool_output(call.call_id, output, now)
        except AssertionError:
            raise  # A test's own check, not a tool's failure.
        except Exception as error:
            text = str(error) if isinstance(error, ToolError) else repr(error)
            client.send_tool_output(call.call_id, text, now, is_error=True)
