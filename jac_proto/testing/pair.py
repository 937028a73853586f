"""A client and a server, joined over a link.

The I/O loops of a simulated client and server.

Measures a pair at regular times, without changing its run.
"""

import inspect
import math
from collections.abc import Callable, Iterable
from random import Random
from typing import Any

from jac_proto._support.machine import earliest
from jac_proto.errors import LocalProtocolError
from jac_proto.model import StoredFile, ToolCall
from jac_proto.session.client import ClientEvent, ClientOptions
from jac_proto.session.client_turn import TurnResult
from jac_proto.session.connection import ClientConnection
from jac_proto.session.server import ServerEvent, ServerOptions
from jac_proto.testing.files import Disk
from jac_proto.testing.hooks import Hook, Tap
from jac_proto.testing.network import Link, Network, Pipe
from jac_proto.testing.server import ScriptedServer, SimulatedHandler, SimulatedModel, parrot
from jac_proto.tools import Toolbox, ToolLike
from jac_proto.tools.round import ToolRound, failure_text
from jac_proto.transfer.storage import MemoryInbox, Source
from jac_proto.transfer.transfer import FileDone, FileFailed, FileProgress, FileStarted, Transfer
from jac_proto.transfer.window import PolicyFault
from jac_proto.wire.codec import FrameCodec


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


class Intake:
    """Follows the files that one end receives, over all of its connections."""

    def __init__(self) -> None:
        self.written = 0
        self._offsets: dict[Transfer, int] = {}

    @property
    def credit(self) -> int:
        """What the end has granted beyond the bytes that it has written."""
        return sum(transfer.credit for transfer in self._offsets)

    def follow(self, events: Iterable[object]) -> None:
        """Take the end's events."""
        for event in events:
            match event:
                case FileStarted(transfer, offset) if not transfer.sending:
                    self._offsets[transfer] = offset
                case FileProgress(transfer, offset) if not transfer.sending:
                    self.written += offset - self._offsets[transfer]
                    self._offsets[transfer] = offset
                case FileDone(transfer) | FileFailed(transfer):
                    self._offsets.pop(transfer, None)


class Sampler:
    """Adds to `rows` every so often. `pipes` gives the pair's current way up and way down."""

    def __init__(
        self,
        every: float,
        network: Network,
        pipes: Callable[[], tuple[Pipe, Pipe]],
        intakes: tuple[Intake, Intake],
    ) -> None:
        if not 0 < every < math.inf:
            raise ValueError(f"cannot sample every {every} seconds")
        self.rows: list[dict[str, float]] = []
        self._every = every
        self._network = network
        self._pipes = pipes
        self._intakes = intakes
        self._start = network.now
        self._count = 0

    def wake(self, now: float) -> None:
        """Commands change nothing here."""

    def due(self) -> float:
        """When the next row is due."""
        return self._start + self._count * self._every

    def step(self, now: float) -> None:
        """Add a row. Its chat delay is filled in when a marker has been there and back."""
        up, down = self._pipes()
        idle = up.delay + down.delay
        queues = self._network.up.wait(now) + self._network.down.wait(now)
        row = {"time": now}
        for name, pipe, intake in zip(("up", "down"), (up, down), self._intakes, strict=True):
            row[f"bytes_{name}"] = intake.written
            row[f"credit_{name}"] = intake.credit
            row[f"queue_{name}"] = pipe.backlog(now)
        row |= {"round_trip": idle + queues, "chat_delay": math.nan}
        self.rows.append(row)
        self._count += 1

        def answered(at: float) -> None:
            row["chat_delay"] = max(0.0, round(at - now - idle, 9))

        up.mark(lambda at: down.mark(answered, at), now)


_PATIENCE = 3600.0


class Pair:
    """A session that is ready to use. Nothing happens, and no time passes, between calls.

    `client` and `server` are the options of each end; by default each has a `MemoryInbox`.
    The client answers calls to `tools` itself. With none, calls are yours to answer.
    The server gives each extension to `on_extension`, as `serve` does.
    `from_client` and `from_server` are hooks on the messages that each end sends.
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
        on_extension: SimulatedHandler | None = None,
        from_client: Hook | None = None,
        from_server: Hook | None = None,
        job_time: float = 0.0,
        seed: int = 0,
    ) -> None:
        self.link = link or Link()
        self.client_events: list[ClientEvent] = []
        """All of the client's events so far, over every connection."""
        self.server_events: list[ServerEvent] = []
        self._model = model
        self._on_extension = on_extension
        self._job_time = job_time
        self._hooks = from_client, from_server
        self._intakes = Intake(), Intake()  # up and down
        self._network = network = self.link.network
        # Neighbours with one seed must not lose the same segments.
        self._random = Random(f"{seed} {network.pairs}" if network.pairs else seed)
        network.pairs += 1
        self._toolbox = Toolbox(tools)
        if any(tool.is_async for tool in self._toolbox.tools.values()):
            raise LocalProtocolError("the simulator has no event loop for an async tool")
        random = self._random.randbytes
        self._client_options: ClientOptions = {"inbox": MemoryInbox(random=random)}
        self._client_options |= {"tools": self._toolbox.specs, **(client or {})}
        self._server_options: ServerOptions = {"inbox": MemoryInbox(random=random)}
        self._server_options |= {"random": random, **(server or {})}
        self._ends: list[End] = []
        self._connect()

    @property
    def now(self) -> float:
        """The link's clock."""
        return self._network.now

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
        self._network.run(lambda: False, seconds)

    def run_until(self, condition: Callable[[], object], timeout: float = _PATIENCE) -> None:
        """Run until `condition()` is true. Raises TimeoutError after `timeout` virtual seconds.

        The condition is checked after every step, and must give the sessions no commands.
        """
        if not self._network.run(condition, timeout):
            raise TimeoutError(f"the condition is still false after {timeout:g} simulated seconds")

    def sample(self, every: float) -> list[dict[str, float]]:
        """A list that gains a row of measurements now, and each time `every` seconds pass."""
        sampler = Sampler(every, self._network, lambda: self._pipes, self._intakes)
        self._network.actors.append(sampler)
        return sampler.rows

    def stall(self, seconds: float) -> None:
        """Let nothing of this pair through for the next `seconds`. Nothing is lost."""
        for end in self._ends:
            end.output.stall(seconds, self.now)

    def cut(self, *, silent: bool = False) -> None:
        """Break the connection. After a `silent` cut, only their timers tell the two ends."""
        for end in self._ends[-2:]:
            end.output.cut()
            if not silent:
                end.connection.receive_eof(self.now)
        self.run()

    def reconnect(self) -> None:
        """Drop the connection and open another, with the same options and so the same inboxes.

        A server that has not noticed a silent cut lives on until it does.
        """
        self.client.receive_eof(self.now)
        self.cut(silent=not self._pipes[0].open)
        self._connect()

    def _connect(self) -> None:
        now, job_time, actors = self.now, self._job_time, self._network.actors
        client_options, server_options = self._client_options, self._server_options
        self.client = ClientConnection("ws://127.0.0.1", now, **client_options)
        self.server = ScriptedServer(
            self._model, now, job_time=job_time, on_extension=self._on_extension, **server_options
        )
        tap_up = _tap(self._hooks[0], client_options.get("frames"), client=True)
        tap_down = _tap(self._hooks[1], server_options.get("frames"), client=False)
        up = Pipe(self.link, self._network, self._random, up=True)
        down = Pipe(self.link, self._network, self._random, up=False)
        self._pipes = up, down
        for end in [end for end in self._ends if end.due() == math.inf]:
            self._ends.remove(end)
            actors.remove(end)
        work = ClientWork(self.client, self._toolbox, job_time)
        self._ends += [
            End(self.client, down, up, self._client_did, tap_up, work),
            End(self.server, up, down, self._server_did, tap_down),
        ]
        actors += self._ends[-2:]
        self.run_until(lambda: self.client.ready or self.client.closed)

    def _client_did(self, events: list[ClientEvent]) -> None:
        self.client_events += events
        self._intakes[1].follow(events)

    def _server_did(self, events: list[ServerEvent]) -> None:
        self.server_events += events
        self._intakes[0].follow(events)


def _tap(hook: Hook | None, frames: FrameCodec | None, client: bool) -> Tap | None:
    return None if hook is None else Tap(hook, frames or FrameCodec(), client=client)


def _received(events: Iterable[object]) -> list[StoredFile]:
    return [e.file for e in events if isinstance(e, FileDone) and not e.transfer.sending]
