"""A client and a server, joined over a link."""

import math
from collections.abc import Callable, Iterable
from random import Random

from jac_proto.errors import LocalProtocolError
from jac_proto.model import StoredFile
from jac_proto.session.client import ClientEvent, ClientOptions
from jac_proto.session.connection import ClientConnection
from jac_proto.session.result import TurnResult
from jac_proto.session.server import ServerEvent, ServerOptions
from jac_proto.testing.ends import ClientWork, End
from jac_proto.testing.hooks import Hook, Tap
from jac_proto.testing.link import Link
from jac_proto.testing.pipe import Pipe
from jac_proto.testing.samples import Intake, Sampler
from jac_proto.testing.server import ScriptedServer, SimulatedHandler, SimulatedModel, parrot
from jac_proto.tools import Toolbox, ToolLike
from jac_proto.transfer.events import FileDone
from jac_proto.transfer.memory import MemoryInbox
from jac_proto.transfer.storage import Source
from jac_proto.transfer.transfer import Transfer
from jac_proto.wire.frames import FrameCodec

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
