"""Runs a server's `on_extension` handler on the messages of one session."""

import inspect
from collections import deque
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import TypeAlias

from jac_bindings._driver.monitor import Monitor
from jac_bindings._driver.runtime.base import awaited, log
from jac_bindings._driver.runtime.workers import Worker
from jac_proto._support.budget import Budget, Hold
from jac_proto.errors import LimitExceeded
from jac_proto.session.extensions import Peer
from jac_proto.session.mailbox import event_size
from jac_proto.session.server import ServerSession
from jac_proto.tools.signature import is_async
from jac_proto.wire.messages import Unknown

OnExtension: TypeAlias = Callable[[Unknown, Peer], object]


class Extensions:
    """Gives the handler one message at a time, in order, even after the session has ended.

    A message stays in the queue while it is handled, so a task runs exactly while the queue is not
    empty.
    """

    def __init__(
        self, monitor: Monitor, session: ServerSession, handler: OnExtension, budget: Budget
    ) -> None:
        self._monitor = monitor
        self._session = session
        self._handler = handler
        self._is_async = is_async(handler)
        self._peer = session.peer(self._command)
        self._waiting: deque[Unknown] = deque()
        self._reservation = Hold(budget, session.user)

    def put(self, message: Unknown, now: float) -> None:
        """Queue a message, or refuse it if too many bytes are waiting. The lock must be held."""
        size, limits = self._reservation.size + event_size(message), self._session.limits
        try:
            if size > limits.max_event_queue_size:
                raise limits.exceeded("max_event_queue_size")
            self._reservation.resize(size)
        except LimitExceeded as error:
            return self._session.refuse_extension(error, now)
        self._waiting.append(message)
        if len(self._waiting) == 1:
            self._monitor.rt.spawn(self._run)

    async def _run(self) -> None:
        monitor, worker, more = self._monitor, Worker(self._monitor.rt), True
        try:
            while more:
                await self._handle(self._waiting[0], worker)
                with monitor.lock:
                    monitor.advance(monotonic())
                # Wait until the answers are sent, or they would pile up if the client never read.
                await monitor.wait(lambda: not monitor.behind or self._session.closed)
                await monitor.rt.checkpoint()
                with monitor.lock:
                    size = event_size(self._waiting.popleft())
                    self._reservation.resize(self._reservation.size - size)
                    more = bool(self._waiting)
        finally:
            worker.close()

    async def _handle(self, message: Unknown, worker: Worker) -> None:
        rt, call = self._monitor.rt, partial(self._handler, message, self._peer)
        try:
            result = call() if self._is_async else await worker.run(call)
            if inspect.isawaitable(result):
                await awaited(rt, result)
        except BaseException as error:
            if not rt.is_failure(error):
                raise
            log.exception("on_extension failed")
            why = f"the handler of {message.type!r:.100} failed"
            self._command(partial(self._session.refuse_extension, why))

    def _command(self, action: Callable[[float], None]) -> None:
        """Run `action` on the session under its lock, and have its output sent."""
        with self._monitor.lock:
            action(monotonic())
            self._monitor.soon()
