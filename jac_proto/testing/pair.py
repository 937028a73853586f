"""A client and a server, joined over a simulated link.

Each end is a real state machine with a small I/O loop, `_End`, which the link's clock steps.
Computing takes no virtual time, and all randomness comes from one seed, so the same calls always
give the same run.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable
from random import Random
from typing import Any, NamedTuple, cast

from jac_proto._support.machine import earliest
from jac_proto.errors import ConnectionLost, LocalProtocolError
from jac_proto.model import StoredFile, ToolCall
from jac_proto.session.channel import Closed
from jac_proto.session.client import Attachable, ClientEvent, ClientOptions
from jac_proto.session.client_turn import TurnResult
from jac_proto.session.connection import ClientConnection
from jac_proto.session.reconnect import ConnectionWanted
from jac_proto.session.resume import ResumeWanted, SessionTable
from jac_proto.session.server import ServerEvent, ServerOptions
from jac_proto.testing.files import Disk
from jac_proto.testing.hooks import Hook, HookFilter
from jac_proto.testing.network import Link, Network, Pipe
from jac_proto.testing.server import ScriptedServer, SimulatedHandler, SimulatedModel, parrot
from jac_proto.tools import StartCall, Toolbox, ToolLike, ToolRunner
from jac_proto.transfer.storage import MemoryInbox, Source
from jac_proto.transfer.transfer import FileDone, FileFailed, FileProgress, FileStarted, Transfer
from jac_proto.transfer.window import PolicyFault
from jac_proto.wire.codec import FrameCodec
from jac_proto.wire.messages import SessionDeclare

_DEFAULT_TIMEOUT = 3600.0
_ASYNC_TOOL = "the simulator has no event loop for an async tool"


class Pair:
    """A client and a server that have finished their handshake, on a virtual clock.

    Time passes only inside the pair's own calls. An assertion that fails in a model or a tool
    reaches your test.

    Args:
        model: A plain generator function, such as one from `script`. The default repeats the user's
            text.
        link: The link between the two ends. The default has no delay and no limit on its rate.
        tools: The client's tools, whose calls it answers itself. With none, calls are yours to
            answer.
        client: The client's options, such as `limits`, `window` and `inbox`. The default inbox is a
            `MemoryInbox`, and `reconnect` is True, as for `connect`, unless there is a hook.
        server: The server's options, likewise. `resumable` is True, as it is for `serve`.
        on_extension: The server's handler of extension messages, as for `serve`.
        from_client: A `Hook` on the messages that the client sends.
        from_server: A `Hook` on the messages that the server sends.
        job_time: The seconds that each read or write of a file takes.
        seed: The same calls with the same seed give exactly the same run.

    Raises:
        LocalProtocolError: The model, a tool, a hook or the handler is async. There is no event
            loop, so yield `Pause` to wait.
    """

    client: ClientConnection
    """The client's connection. Its commands take `pair.now`."""
    server: ScriptedServer
    """The server's end of the current session. Its commands take `pair.now`."""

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
        """The link, whose fields you may change at any time."""
        self.client_events: list[ClientEvent] = []
        """All of the client's events so far, over every connection."""
        self.server_events: list[ServerEvent] = []
        """All of the server's events so far, over every connection."""
        self._model = model
        self._on_extension = on_extension
        self._job_time = job_time
        self._hooks = from_client, from_server
        # The first counts the server's uploads, and the second the client's downloads.
        self._received_files = _ReceivedFiles(), _ReceivedFiles()
        self._network = network = self.link.network
        # Pairs that share a link and a seed must not lose the same segments.
        self._random = Random(f"{seed} {network.pairs}" if network.pairs else seed)
        network.pairs += 1
        self._toolbox = Toolbox(tools)
        if any(tool.is_async for tool in self._toolbox.tools.values()):
            raise LocalProtocolError(_ASYNC_TOOL)
        random = self._random.randbytes
        self._client_options: ClientOptions = {
            "inbox": MemoryInbox(random=random),
            # A hook may add or drop a message, after which the two ends' counts would disagree.
            "reconnect": not (from_client or from_server),
        }
        self._client_options |= {"tools": self._toolbox.specs, **(client or {})}
        self._server_options: ServerOptions = {"inbox": MemoryInbox(random=random)}
        self._server_options |= {"random": random, "resumable": True, **(server or {})}
        self._ends: list[_End] = []
        self._sessions: SessionTable[_End] = SessionTable()
        self._down_until = self._stalled_until = 0.0
        self._connect()

    @property
    def now(self) -> float:
        """The time on the link's clock, in seconds."""
        return self._network.now

    @property
    def uploads(self) -> list[StoredFile]:
        """The files that the server has confirmed."""
        return _confirmed_files(self.server_events)

    @property
    def downloads(self) -> list[StoredFile]:
        """The files that the client has confirmed."""
        return _confirmed_files(self.client_events)

    def ask(self, text: str, attachments: Iterable[Attachable] = ()) -> TurnResult:
        """Send a message, and run until its turn has ended.

        Args:
            text: The user's message.
            attachments: Transfers that `upload` has returned, their files, and images.

        Returns:
            The turn's result. A failure is in its `error`, and is not raised.

        Raises:
            TimeoutError: The turn has not ended after an hour of virtual time.
        """
        turn = self.client.send_message(text, self.now, attachments)
        self.run_until(lambda: turn.ended)
        return turn

    def upload(self, source: Source) -> Transfer:
        """Send the file `source` from the client, and run until its transfer has ended.

        Returns:
            The transfer. A failure is in its `error`, and is not raised.

        Raises:
            TimeoutError: The transfer has not ended after an hour of virtual time.
        """
        transfer = self.client.send_file(source, self.now)
        self.run_until(lambda: transfer.ended)
        return transfer

    def run(self, seconds: float = 0.0) -> None:
        """Let `seconds` pass, for every pair on the link.

        Raises:
            ValueError: The time is negative or infinite.
        """
        self._network.run(lambda: False, seconds)

    def run_until(self, condition: Callable[[], object], timeout: float = _DEFAULT_TIMEOUT) -> None:
        """Run until a condition is true.

        Args:
            condition: A function that is called after every step. It must give the sessions no
                commands.
            timeout: The most virtual seconds to run.

        Raises:
            TimeoutError: The condition is still false after `timeout`.
        """
        if not self._network.run(condition, timeout):
            raise TimeoutError(f"the condition is still false after {timeout:g} simulated seconds")

    def sample(self, every: float) -> list[dict[str, float]]:
        """Return a list that gains a row of measurements now, and each time `every` seconds pass.

        Sampling sends nothing and does not change the run. Each row is a dict with these keys:

        - `time` is the clock.
        - `bytes_up` and `bytes_down` are the file bytes that the server and the client have
          written.
        - `credit_up` and `credit_down` are the bytes that they have granted beyond those.
        - `queue_up` and `queue_down` are this pair's bytes in the send buffer or the link's queue.
        - `round_trip` is the seconds that a ping of the link would take.
        - `chat_delay` is the seconds beyond both delays that a short message and its answer would
          take. It is NaN until that answer would have come.

        Raises:
            ValueError: `every` is not positive and finite.
        """
        sampler = _Sampler(every, self._network, lambda: self._pipes, self._received_files)
        self._network.actors.append(sampler)
        return sampler.rows

    def stall(self, seconds: float) -> None:
        """Let nothing of this pair through for the next `seconds`. Nothing is lost."""
        self._stalled_until = max(self._stalled_until, self.now) + seconds
        for pipe in self._pipes:
            pipe.stall(seconds, self.now)

    def cut(self, *, silent: bool = False, down: float = 0.0) -> None:
        """Break the connection, and lose what is on the way. The client then resumes by itself.

        A model, a tool or a hook may call this too.

        Args:
            silent: Tell neither end, so that only their timers can notice.
            down: The seconds for which the client's attempts to connect are refused.
        """
        self._down_until = self.now + down
        self._cut(silent)
        self._network.settle()

    def restart_server(self, *, down: float = 0.0) -> None:
        """Break the connection and make the server forget its sessions, as a crash would.

        The client then restores its session from its history. The server's inbox stays.

        Args:
            down: The seconds for which the client's attempts to connect are refused.
        """
        self._down_until = self.now + down
        self._cut(silent=False)
        for end in self._ends:
            if isinstance(end.connection, ScriptedServer) and not end.connection.closed:
                end.connection.end(self.now, wait=False)
        self.run()

    def reconnect(self) -> None:
        """Drop the client, and open a new session with the same options and inboxes.

        The old session ends, unless the server has yet to notice a silent cut.
        """
        self.client.session.abort(self.now)
        self._cut(silent=not self._pipes[0].open)
        if self.server.session.detached:
            self.server.end(self.now)
        self.run()
        self._connect()

    def _cut(self, silent: bool) -> None:
        for pipe in self._pipes:
            pipe.cut()
        if not silent:
            self.client.receive_eof(self.now)
            self._server_end.connection.receive_eof(self.now)

    def _connect(self) -> None:
        self.client = ClientConnection("ws://127.0.0.1", self.now, **self._client_options)
        work = _ClientWork(self.client, self._toolbox, self._job_time)
        self._client_end = self._add_end(self.client, self._on_client_events, work)
        self._dial()
        self.server = cast(ScriptedServer, self._server_end.connection)
        self.run_until(lambda: self.client.session.ready or self.client.closed)

    def _dial(self, resumes: bool = False) -> None:
        """Join the client to a new connection of the server."""
        client_options, options = self._client_options, self._server_options.copy()
        if resumes:  # The session that is resumed has the recorder, and must not be disturbed.
            options["trace"] = None
        server = ScriptedServer(
            self._model,
            self.now,
            job_time=self._job_time,
            on_extension=self._on_extension,
            **options,
        )
        up = Pipe(self.link, self._network, self._random, up=True)
        down = Pipe(self.link, self._network, self._random, up=False)
        self._pipes = up, down
        for pipe in self._pipes if self.now < self._stalled_until else ():
            pipe.stall(self._stalled_until - self.now, self.now)
        filter_up = _hook_filter(self._hooks[0], client_options.get("frames"), client=True)
        filter_down = _hook_filter(self._hooks[1], options.get("frames"), client=False)
        self._client_end.plug(_Socket(down, up, filter_up))
        self._server_end = self._add_end(server, self._on_server_events)
        self._server_end.plug(_Socket(up, down, filter_down))

    def _add_end(
        self,
        connection: ClientConnection | ScriptedServer,
        report: Callable[[_End, list[Any]], None],
        work: _ClientWork | None = None,
    ) -> _End:
        for end in [end for end in self._ends if end.is_over]:
            self._ends.remove(end)
            self._network.actors.remove(end)
        self._ends.append(end := _End(connection, report, work))
        self._network.actors.append(end)
        return end

    def _on_client_events(self, end: _End, events: list[ClientEvent]) -> None:
        self.client_events += [each for each in events if not isinstance(each, ConnectionWanted)]
        self._received_files[1].follow(events)
        for event in events:
            if isinstance(event, ConnectionWanted) and self.now < self._down_until:
                self.client.dial_failed(ConnectionLost("the server is down"), self.now)
            elif isinstance(event, ConnectionWanted) and self.client.session.detached:
                self._pipes[0].put(b"", self.now)
                self.client.reconnect(self.now)
                self._dial(event.resumes)

    def _on_server_events(self, end: _End, events: list[ServerEvent]) -> None:
        self.server_events += events
        self._received_files[0].follow(events)
        server = cast(ScriptedServer, end.connection)
        for event in events:
            if isinstance(event, SessionDeclare):
                self.server = server
                if token := server.session.resume_token:
                    self._sessions.add(server.user, token, end)
            elif isinstance(event, Closed):
                self._sessions.remove(server.user, server.session.resume_token or "")
            elif isinstance(event, ResumeWanted):
                home = self._sessions.find(event)
                if home and cast(ScriptedServer, home.connection).take_over(
                    server, event, self.now
                ):
                    home.plug(end.unplug())
                    self._server_end = home
                else:
                    server.session.refuse_resume(self.now)


class _Socket(NamedTuple):
    """The two pipes of one end, and the hook on its output."""

    source: Pipe
    output: Pipe
    hook_filter: HookFilter | None


class _End:
    """The I/O loop of one end. It joins a connection to its two pipes, and reports its events."""

    def __init__(
        self,
        connection: ClientConnection | ScriptedServer,
        report: Callable[[_End, list[Any]], None],
        work: _ClientWork | None,
    ) -> None:
        self.connection = connection
        self._report = report
        self._work = work
        self._plugged = False

    @property
    def is_over(self) -> bool:
        """Whether this end will never have work again."""
        return not self._plugged or (bool(self.connection.closed) and self.due() == math.inf)

    def plug(self, socket: _Socket) -> None:
        """Use `socket` from now on."""
        self._source, self.output, self._filter = socket
        self._plugged, self._blocked, self._wake_at = True, False, 0.0

    def unplug(self) -> _Socket:
        """Give up the socket to another end, and stop."""
        self._plugged = False
        return _Socket(self._source, self.output, self._filter)

    def wake(self, now: float) -> None:
        """Look for commands at the next step."""
        self._wake_at = now

    def due(self) -> float:
        """Return the time at which `step` next has work."""
        if not self._plugged:
            return math.inf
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
            self._report(self, events)
            _raise_policy_fault(events)
        if not self._plugged:
            return
        if self._write(now) or events:
            self._wake_at = now
        else:
            deadline = earliest(connection.next_deadline(), work.next_deadline() if work else None)
            self._wake_at = min(math.inf if deadline is None else deadline, self._filter_due())

    def _write(self, now: float) -> bool:
        output = self.output
        self._blocked = not output.room
        data = b"" if self._blocked else self.connection.data_to_send(output.room)
        if passed := self._filter.pass_on(data, now) if self._filter else data:
            output.put(passed, now)
        if self.connection.finished and not (
            data or self._blocked or self._filter_due() < math.inf
        ):
            output.put(b"", now)
        return bool(data)

    def _filter_due(self) -> float:
        return self._filter.next_deadline() if self._filter else math.inf


class _ClientWork:
    """Runs a client's file jobs and tools, as `ScriptedServer` does a server's work."""

    def __init__(self, client: ClientConnection, toolbox: Toolbox, job_time: float) -> None:
        self._client = client
        self._toolbox = toolbox
        self._disk = Disk(client.session, job_time)

    def next_deadline(self) -> float | None:
        """Return the time at which the next file job ends, or None."""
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
        runner = ToolRunner(lambda source: client.send_file(source, now))
        for call in calls:
            runner.add(call, self._toolbox)
        # No call needs approval here, and none is still running when its turn is cancelled.
        while isinstance(action := runner.next_action(), StartCall):
            value, error = None, None
            try:
                value = action.run()
            except AssertionError:
                raise  # This is a check of the user's test, so it must not become a tool's output.
            except Exception as failure:
                error = failure
            # A lambda or a decorator can hide that a tool is async until it is called.
            if inspect.iscoroutine(value):
                value.close()
                raise LocalProtocolError(_ASYNC_TOOL)
            if outcome := runner.finish(action, value, error):
                client.session.answer_call(outcome, now)


class _Sampler:
    """Adds a row of measurements to `rows` at regular times, without changing the run.

    `pipes` returns the pair's current pipes up and down, which a reconnect replaces.
    """

    def __init__(
        self,
        every: float,
        network: Network,
        pipes: Callable[[], tuple[Pipe, Pipe]],
        received_files: tuple[_ReceivedFiles, _ReceivedFiles],
    ) -> None:
        if not 0 < every < math.inf:
            raise ValueError(f"cannot sample every {every} seconds")
        self.rows: list[dict[str, float]] = []
        self._every = every
        self._network = network
        self._pipes = pipes
        self._received_files = received_files
        self._start = network.now
        self._count = 0

    def wake(self, now: float) -> None:
        """Do nothing, since commands do not change when a row is due."""

    def due(self) -> float:
        """Return the time at which the next row is due."""
        return self._start + self._count * self._every

    def step(self, now: float) -> None:
        """Add a row. Its chat delay is filled in when a marker has been there and back."""
        up, down = self._pipes()
        idle = up.delay + down.delay
        queues = self._network.up.wait(now) + self._network.down.wait(now)
        row = {"time": now}
        for name, pipe, received in zip(
            ("up", "down"), (up, down), self._received_files, strict=True
        ):
            row[f"bytes_{name}"] = received.written
            row[f"credit_{name}"] = received.credit
            row[f"queue_{name}"] = pipe.backlog(now)
        row |= {"round_trip": idle + queues, "chat_delay": math.nan}
        self.rows.append(row)
        self._count += 1

        def answered(at: float) -> None:
            row["chat_delay"] = max(0.0, round(at - now - idle, 9))

        up.mark(lambda at: down.mark(answered, at), now)


class _ReceivedFiles:
    """Counts the file bytes that one end receives, over all of its connections."""

    def __init__(self) -> None:
        self.written = 0
        self._offsets: dict[Transfer, int] = {}

    @property
    def credit(self) -> int:
        """The bytes that the end has granted beyond those that it has written."""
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


def _raise_policy_fault(events: Iterable[object]) -> None:
    """Raise the exception of a faulty window policy, which a real session would only report.

    A real session loses one file and goes on. Someone who studies a policy wants the traceback.
    """
    for event in events:
        if isinstance(event, FileFailed) and isinstance(event.error, PolicyFault):
            raise event.error.__cause__ or event.error


def _hook_filter(hook: Hook | None, frames: FrameCodec | None, client: bool) -> HookFilter | None:
    return None if hook is None else HookFilter(hook, frames or FrameCodec(), client=client)


def _confirmed_files(events: Iterable[object]) -> list[StoredFile]:
    return [e.file for e in events if isinstance(e, FileDone) and not e.transfer.sending]
