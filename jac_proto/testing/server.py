"""A server that runs its own model and file work, so that it needs only bytes and the time."""

import inspect
import math
from collections import deque
from collections.abc import AsyncIterable, Callable, Generator, Iterable, Iterator
from typing import TypeAlias, Unpack

import attrs
from attrs.validators import ge, lt

from jac_proto._support.machine import earliest
from jac_proto.errors import LocalProtocolError, ModelError
from jac_proto.model import ModelRequest, Output, Reply
from jac_proto.session.extensions import Peer
from jac_proto.session.server import ServerConnection, ServerEvent, ServerOptions
from jac_proto.session.server_turn import ReplyWanted
from jac_proto.testing.files import Disk
from jac_proto.tools.signature import is_async
from jac_proto.wire.messages import Unknown

_ASYNC_HANDLER = "the simulator has no event loop for an async on_extension"


@attrs.frozen
class Pause:
    """A simulated model, or a hook, yields this to take `seconds` on the virtual clock."""

    seconds: float = attrs.field(validator=[ge(0.0), lt(math.inf)])


Step: TypeAlias = Output | Pause
SimulatedModel: TypeAlias = Callable[[ModelRequest], Iterable[Step]]
SimulatedHandler: TypeAlias = Callable[[Unknown, Peer], object]


def require_plain(function: object, what: str) -> None:
    """Refuse at set-up what would need an event loop, and so a real clock."""
    if not callable(function):
        raise LocalProtocolError(f"a {what} must be a generator function, not {function!r:.80}")
    for each in function, type(function).__call__:
        if inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each):
            raise LocalProtocolError(
                f"the simulator has no event loop for an async {what}: "
                "write a plain generator, and yield Pause(seconds) to wait"
            )


def parrot(request: ModelRequest) -> Iterator[Step]:
    """The default model. It answers with the user's text."""
    yield request.message.text


def script(*replies: Step | ModelError | list[Step | ModelError]) -> SimulatedModel:
    """A model that gives these replies in order. Each is one step or a list of steps.

    A model is asked again after a round of tools. A `ModelError` fails the turn at that point.
    """
    waiting = deque(replies)

    def model(request: ModelRequest) -> Iterator[Step]:
        reply = waiting.popleft() if waiting else ModelError("the script has no more replies")
        for step in reply if isinstance(reply, list) else [reply]:
            if isinstance(step, ModelError):
                raise step
            yield step

    return model


class ScriptedServer(ServerConnection):
    """A `ServerConnection` that takes any key and answers with `model`.

    A model's exceptions other than `ModelError` reach the caller, so its assertions fail a test.
    """

    def __init__(
        self,
        model: SimulatedModel = parrot,
        now: float = 0.0,
        *,
        job_time: float = 0.0,
        on_extension: SimulatedHandler | None = None,
        **options: Unpack[ServerOptions],
    ) -> None:
        require_plain(model, "model")
        if on_extension and is_async(on_extension):
            raise LocalProtocolError(_ASYNC_HANDLER)
        super().__init__(lambda key: "default", now, **options)
        self.requests: list[ModelRequest] = []
        """What the model has been asked."""
        self._model = model
        self._on_extension = on_extension
        self._disk = Disk(self.session, job_time)
        self._seen: list[ServerEvent] = []
        self._running: tuple[Reply, Generator[Step, None, None]] | None = None
        self._paused_until: float | None = None

    def receive_data(self, data: bytes | memoryview, now: float) -> bool:
        """Take bytes from the client, and do all that they ask for."""
        super().receive_data(data, now)
        self._work(now)
        return False

    def receive_eof(self, now: float) -> None:
        """The transport has ended."""
        super().receive_eof(now)
        self._work(now)

    def handle_timer(self, now: float) -> None:
        """Act on the deadlines that have passed, and on commands such as `send_file`."""
        super().handle_timer(now)
        self._work(now)

    def next_deadline(self) -> float | None:
        """When `handle_timer` is next needed."""
        return earliest(super().next_deadline(), self._paused_until, self._disk.next_deadline())

    def events(self) -> list[ServerEvent]:
        """What has happened since the last call. `ReplyWanted` has been dealt with."""
        seen, self._seen = self._seen, []
        return seen + super().events()

    def _work(self, now: float) -> None:
        while True:
            self._run_model(now)
            self._disk.work(now)
            if not (events := super().events()):
                return
            self._seen += events
            for event in events:
                if isinstance(event, ReplyWanted) and event.reply.active:
                    self.requests.append(event.reply.request)
                    self._running = event.reply, self._steps(event.reply.request)
                elif isinstance(event, Unknown) and self._on_extension:
                    result = self._on_extension(event, self.session.peer(lambda act: act(now)))
                    if inspect.iscoroutine(result):  # A lambda or a decorator hid it at set-up.
                        result.close()
                        raise LocalProtocolError(_ASYNC_HANDLER)

    def _steps(self, request: ModelRequest) -> Generator[Step, None, None]:
        steps = self._model(request)
        # A lambda or a decorator has hidden it at set-up.
        if isinstance(steps, AsyncIterable) and not isinstance(steps, Iterable):
            raise LocalProtocolError("the simulator has no event loop for an async model")
        yield from steps

    def _run_model(self, now: float) -> None:
        if self._running is None:
            return
        reply, steps = self._running
        try:
            while reply.active:
                if self._paused_until is not None and now < self._paused_until:
                    return
                if isinstance(step := next(steps), Pause):
                    self._paused_until = now + step.seconds
                else:
                    reply.add(step, now)
        except StopIteration:
            reply.finish(now)
        except ModelError as error:
            reply.fail(error, now)
        self._running = self._paused_until = None
        steps.close()
