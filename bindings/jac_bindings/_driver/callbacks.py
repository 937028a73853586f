"""Users' callbacks, plain or async: the inbox, `accept_file`, `on_transfer` and `on_record`."""

import inspect
import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from typing import Any, Generic, TypeAlias, TypeVar

from jac_bindings._driver.runtime.base import Event, Runtime, awaited, log, needs_a_loop, run_sync
from jac_bindings._driver.runtime.workers import run_from_thread
from jac_proto.errors import LocalProtocolError
from jac_proto.tools.signature import is_async
from jac_proto.transfer.storage import Inbox, Offer, Sink
from jac_proto.transfer.transfer import FileEvent, explained

T = TypeVar("T")
AcceptFile: TypeAlias = Callable[[Offer], bool | Awaitable[bool]]
AsyncInbox: TypeAlias = Callable[[Offer], Awaitable[Sink]]
OnTransfer: TypeAlias = Callable[[FileEvent], object]

job_runtime: ContextVar[Runtime] = ContextVar("job_runtime")
"""In a thread that runs file jobs, the runtime of their session."""

_called_back: ContextVar[Runtime | None] = ContextVar("called_back", default=None)
_lock = threading.Lock()
_busy: "dict[Reports[Any], list[Event]]" = {}  # With those who wait for each.


def check_callbacks(options: Mapping[str, object], blocking: bool) -> None:
    """Refuse at set-up the functions among `options` that could never run."""
    for name in ("files", "accept_file", "on_transfer", "on_record", "on_extension", "window"):
        function = options.get(name)
        if not callable(function):
            if function is not None and name not in ("files", "window"):
                raise LocalProtocolError(
                    f"{name} must be a function, not {type(function).__name__}"
                )
        elif is_async(function) and name == "window":
            raise LocalProtocolError("window must be a plain function, not an async one")
        elif is_async(function) and blocking:
            raise needs_a_loop(f"an async {name}")


def guarded(inbox: Inbox | AsyncInbox, accept: AcceptFile | None) -> Inbox:
    """`inbox`, for the offers to which `accept` says True. It runs in a file job."""

    def decide(offer: Offer) -> Sink:
        if accept and (answer := _resolved(accept(offer))) is not True:
            if answer is not False:
                log.error("accept_file must return True or False, not %s", type(answer).__name__)
            raise explained("refused")
        return _resolved(inbox(offer))

    return decide


def _resolved(value: T | Awaitable[T]) -> T:
    if not inspect.isawaitable(value):
        return value
    rt = job_runtime.get()
    return run_from_thread(rt, lambda: awaited(rt, value))


class Reports(Generic[T]):
    """Gives events to the callback that `name` names: in order, one at a time, with no lock."""

    def __init__(
        self, rt: Runtime, callback: Callable[[T], object], name: str = "on_transfer"
    ) -> None:
        self.rt = rt
        self._callback = callback
        self._name = name
        self._events: deque[T] = deque()

    @property
    def waiting(self) -> int:
        """How many events are queued."""
        return len(self._events)

    def put(self, event: T, on_runtime: bool = True) -> None:
        """Queue an event. Say so if the caller may not be `on_runtime`."""
        with _lock:
            self._events.append(event)
            if self in _busy:
                return
            _busy[self] = []
        if self.rt.blocking:
            self.rt.call_user(self._take_turn)
        elif on_runtime:
            self.rt.spawn(self._run)
        else:
            self.rt.call_soon(lambda: self.rt.spawn(self._run))

    def _take_turn(self) -> None:
        # A server's sessions share one thread for callbacks, so each goes to the back again.
        if run_sync(self._deliver()):
            self.rt.call_user(self._take_turn)

    async def _run(self) -> None:
        while await self._deliver():
            pass

    async def _deliver(self) -> bool:
        """Deliver one event, and say whether there are more."""
        outside = _called_back.set(self.rt)
        try:
            if inspect.isawaitable(result := self._callback(self._events.popleft())):
                await awaited(self.rt, result)
        except BaseException as error:
            if not self.rt.is_failure(error):
                self._events.clear()
                raise
            log.exception("%s failed", self._name)
        finally:
            _called_back.reset(outside)
            with _lock:
                more = bool(self._events)
                waiters = [] if more else _busy.pop(self)
            for waiter in waiters:
                self.rt.wake(waiter)
        return more


async def delivered(rt: Runtime) -> None:
    """Wait until every call from `Reports` has returned, unless the caller is one of them."""
    if not isinstance(sys.exception(), Exception | None):
        return  # A cancellation or Ctrl-C is on its way through, and should not be held up.
    while _called_back.get() is not rt:
        with _lock:
            waiters = next((each for reports, each in _busy.items() if reports.rt is rt), None)
            if waiters is None:
                return
            waiters.append(done := rt.event())
        await done.wait()
