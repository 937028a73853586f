"""Calls the functions that users pass as options, whether they are plain or async.

There are two kinds. An inbox and `accept_file` give an answer that a transfer waits for, so they
are called inside its file job. `on_transfer` and `on_record` are only told of events, which wait in
a queue so that the callback runs in order and never under one of our locks.
"""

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
"""A plain or async function that decides on an offered file. Only True accepts it."""
AsyncInbox: TypeAlias = Callable[[Offer], Awaitable[Sink]]
"""An `Inbox` that is an async function."""
OnTransfer: TypeAlias = Callable[[FileEvent], object]
"""A plain or async function that is given each of a session's file events, in order."""

job_runtime: ContextVar[Runtime] = ContextVar("job_runtime")
"""In a thread that runs file jobs, the runtime of their session."""

_called_back: ContextVar[Runtime | None] = ContextVar("called_back", default=None)
"""Inside a callback, the runtime that has called it."""

_lock = threading.Lock()
# This has each queue with events to deliver, and those who wait for it to become empty.
_active: "dict[CallbackQueue[Any], list[Event]]" = {}


def check_callbacks(options: Mapping[str, object], blocking: bool) -> None:
    """Raise LocalProtocolError at set-up for a callback in `options` that could never run."""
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
    """Return an inbox that asks `accept` about each offer, and then passes it to `inbox`."""

    def decide(offer: Offer) -> Sink:
        if accept and (answer := _resolved(accept(offer))) is not True:
            if answer is not False:
                log.error("accept_file must return True or False, not %s", type(answer).__name__)
            raise explained("refused")
        return _resolved(inbox(offer))

    return decide


def _resolved(value: T | Awaitable[T]) -> T:
    """Return `value`, after awaiting it on the runtime if need be. Call this in a file job."""
    if not inspect.isawaitable(value):
        return value
    rt = job_runtime.get()
    return run_from_thread(rt, lambda: awaited(rt, value))


class CallbackQueue(Generic[T]):
    """Gives events to a user's callback in order, one at a time, with no lock held.

    On an event loop the callback runs in a task that lasts while events are queued. On threads it
    runs on the runtime's worker for users' callbacks. An exception is logged under `name`.
    """

    def __init__(
        self, rt: Runtime, callback: Callable[[T], object], name: str = "on_transfer"
    ) -> None:
        self.rt = rt
        self._callback = callback
        self._name = name
        self._events: deque[T] = deque()

    @property
    def waiting(self) -> int:
        """The number of events that are queued."""
        return len(self._events)

    def put(self, event: T, on_runtime: bool = True) -> None:
        """Queue an event. Pass `on_runtime=False` if the caller may be on another thread."""
        with _lock:
            self._events.append(event)
            if self in _active:
                return
            _active[self] = []
        if self.rt.blocking:
            self.rt.call_user(self._deliver_on_thread)
        elif on_runtime:
            self.rt.spawn(self._deliver_all)
        else:
            self.rt.call_soon(lambda: self.rt.spawn(self._deliver_all))

    def _deliver_on_thread(self) -> None:
        # A server's sessions share one thread for callbacks. Delivering one event and then queueing
        # again keeps a busy session from starving the others.
        if run_sync(self._deliver()):
            self.rt.call_user(self._deliver_on_thread)

    async def _deliver_all(self) -> None:
        while await self._deliver():
            pass

    async def _deliver(self) -> bool:
        """Deliver one event, and return True if there are more."""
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
                waiters = [] if more else _active.pop(self)
            for waiter in waiters:
                self.rt.wake(waiter)
        return more


async def delivered(rt: Runtime) -> None:
    """Wait until every queued event of `rt` has been delivered and its callback has returned.

    A callback that closes its own session would wait for itself, so inside one this returns at
    once.
    """
    if not isinstance(sys.exception(), Exception | None):
        return  # A cancellation or Ctrl-C is propagating, and should not be delayed.
    while _called_back.get() is not rt:
        with _lock:
            waiters = next((each for reports, each in _active.items() if reports.rt is rt), None)
            if waiters is None:
                return
            waiters.append(done := rt.event())
        await done.wait()
