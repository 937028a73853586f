"""Simulated models, and a server that runs one, so that it needs only bytes and the time."""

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
    """A simulated model or a hook yields this to let time pass on the virtual clock."""

    seconds: float = attrs.field(validator=[ge(0.0), lt(math.inf)])
    """The time to wait. A negative or infinite time raises `ValueError`."""


Step: TypeAlias = Output | Pause
SimulatedModel: TypeAlias = Callable[[ModelRequest], Iterable[Step]]
"""A plain generator function of a `ModelRequest`. It may yield `Pause` as well as any `Output`."""
SimulatedHandler: TypeAlias = Callable[[Unknown, Peer], object]


def parrot(request: ModelRequest) -> Iterator[Step]:
    """Answer with the user's text. This is the default model."""
    yield request.message.text


def script(*replies: Step | ModelError | list[Step | ModelError]) -> SimulatedModel:
    """Return a model that gives these replies in order.

    A model is asked again after each round of tools. When the replies run out, the turn fails.

    Args:
        *replies: Each is one step or a list of steps. A step is anything that a model yields, a
            `Pause`, or a `ModelError` that fails the turn at that point.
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
    """A `ServerConnection` that takes any key, and runs its own model and file work.

    Use it as the peer of an I/O loop that you want to test. Give it bytes with `receive_data`, take
    its answer from `data_to_send`, and call `handle_timer` at `next_deadline`. An exception of the
    model other than `ModelError` reaches the caller, so the model's assertions fail your test.

    Args:
        model: A plain generator function. The default repeats the user's text.
        now: The time at which the connection opens.
        job_time: The seconds that each read or write of a file takes.
        on_extension: A plain function that takes each extension message and its `Peer`.
        **options: As for `ServerConnection`: `limits`, `caps`, `inbox`, `window`, `frames`,
            `text_data`, `new_hash`, `trace`, `folder`, `make_source`, `find_upload`, `budget`,
            `on_record`, `model_names`, `random` and `resumable`.

    Raises:
        LocalProtocolError: `model` or `on_extension` is async.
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
        """Each request that the model has been given, in order."""
        self._model = model
        self._on_extension = on_extension
        self._disk = Disk(self.session, job_time)
        self._seen: list[ServerEvent] = []
        self._running: tuple[Reply, Generator[Step, None, None]] | None = None
        self._paused_until: float | None = None

    def receive_data(self, data: bytes | memoryview, now: float) -> bool:
        """Take `data` from the client at `now`, and run the model and file jobs that follow."""
        super().receive_data(data, now)
        self._work(now)
        return False

    def receive_eof(self, now: float) -> None:
        """Take the news that the connection has ended at `now`."""
        super().receive_eof(now)
        self._work(now)

    def handle_timer(self, now: float) -> None:
        """Act on the deadlines up to `now`, and on commands such as `send_file`."""
        super().handle_timer(now)
        self._work(now)

    def next_deadline(self) -> float | None:
        """Return the time at which `handle_timer` is next needed, or None."""
        return earliest(super().next_deadline(), self._paused_until, self._disk.next_deadline())

    def events(self) -> list[ServerEvent]:
        """Return the events since the last call. Each `ReplyWanted` has already been dealt with."""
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
                    # A lambda or a decorator can hide that a handler is async until it is called.
                    if inspect.iscoroutine(result):
                        result.close()
                        raise LocalProtocolError(_ASYNC_HANDLER)

    def _steps(self, request: ModelRequest) -> Generator[Step, None, None]:
        steps = self._model(request)
        # A lambda or a decorator can hide that a model is async until it is called.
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
                self._paused_until = None
                if self.session.backlogged:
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


def require_plain(function: object, what: str) -> None:
    """Raise LocalProtocolError for an async `function`, which would need a real event loop."""
    if not callable(function):
        raise LocalProtocolError(f"a {what} must be a generator function, not {function!r:.80}")
    for each in function, type(function).__call__:
        if inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each):
            raise LocalProtocolError(
                f"the simulator has no event loop for an async {what}: "
                "write a plain generator, and yield Pause(seconds) to wait"
            )
