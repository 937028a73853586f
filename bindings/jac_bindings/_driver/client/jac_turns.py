"""How an application waits on a JAC session: for a turn, or for the events outside turns.

Cancelling any wait on a turn cancels the turn. `TurnFeed.cancel` does that in two steps, because it
may be called on any thread or from a finaliser, where it cannot take the lock. It first cancels the
turn's `ToolRunner`, which only sets flags, and then has the runtime tell the server.

A cancellation that lands in the body of the application's loop does not pass through our code. So
the loop's task is watched, and is checked when the loop is left and just before each tool or
`approve` starts.
"""

import os
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from functools import partial
from time import monotonic
from typing import Any, TypeAlias, cast

from jac_bindings._driver import spans
from jac_bindings._driver.client.tools import ToolExecutor
from jac_bindings._driver.feed import Feed, FeedReader
from jac_bindings._driver.link import SocketLink
from jac_bindings._driver.runtime.base import Bell, Event, TaskWatch
from jac_proto.errors import JacError, LocalProtocolError
from jac_proto.model import ToolCall
from jac_proto.session.channel import Closed
from jac_proto.session.client import ClientSession, TurnEvent
from jac_proto.session.client_turn import TurnResult
from jac_proto.session.mailbox import Backpressure, Mailbox
from jac_proto.session.reconnect import Reconnected
from jac_proto.tools import ToolOutcome, ToolRunner
from jac_proto.transfer.transfer import FileEvent, Transfer

Subject: TypeAlias = TurnResult | Transfer
SessionEvent: TypeAlias = FileEvent | TurnEvent | Reconnected
Begin: TypeAlias = Callable[[float, Mailbox, ToolRunner, str | None], TurnResult]
"""Gives the core the command that starts a turn: the time, its mailbox, runner and traceparent."""

_CANCEL_GRACE = 1.0  # Seconds in which the body of a loop must show that it has handled a cancel.
_CANCEL_POLL = 0.01

_last_loop: ContextVar["weakref.ref[TurnFeed] | None"] = ContextVar("last_loop", default=None)
"""The turn with an `approve` over which the current task or thread last began a loop."""


def new_request_id() -> str:
    """Return an id for a turn whose caller has given none."""
    return f"req_{os.urandom(16).hex()}"


class Waits:
    """The callers that are waiting for something from the server.

    Thousands of turns or uploads may be queued, each with a waiting caller. To avoid checking them
    all after every read, a caller sleeps until its own turn or transfer starts or ends.
    """

    def __init__(self, link: SocketLink, session: ClientSession) -> None:
        self.link = link
        self.session = session
        self.backpressure = Backpressure(session.limits)
        self._current: TurnResult | None = None
        self._sleeping: dict[Subject, list[Event]] = {}

    async def until(self, ready: Callable[[], object], subject: Subject | None = None) -> None:
        """Wait until `ready()`, which cannot become true before `subject` starts or ends.

        Raises LimitExceeded if too many events go unread meanwhile.
        """
        link, backpressure, woken = self.link, self.backpressure, None
        link.rt.check_process()
        try:
            with link.lock:
                backpressure.waiters += 1
                if subject and not (ready() or subject.ended or subject is self._current):
                    self._sleeping.setdefault(subject, []).append(woken := link.rt.event())
                link.advance(monotonic())
            if woken:
                await woken.wait()
            while True:  # Another reader may take the events before this task runs again.
                await link.wait(lambda: ready() or backpressure.overflowing())
                with link.lock:
                    if ready():
                        return
                    if backpressure.overflowing():
                        raise self.session.limits.exceeded("max_event_queue_size")
        finally:
            with link.lock:
                backpressure.waiters -= 1
                if subject and woken in (sleeping := self._sleeping.get(subject, [])):
                    sleeping.remove(woken)

    async def for_transfers(self, transfers: Sequence[Transfer]) -> None:
        """Wait until all of these have ended."""
        running = deque(transfers)

        def ended() -> bool:
            while running and running[0].ended:
                running.popleft()
            return not running

        while running:
            await self.until(ended, running[0])

    def wake(self, subject: Subject) -> None:
        """Wake the callers that wait for `subject`. Call this under the lock."""
        for event in self._sleeping.pop(subject, ()):
            event.set()

    def update(self, current: TurnResult | None) -> None:
        """Note which turn is now the oldest, and wake the callers that may go on or must fail."""
        self._current = current
        if current:
            self.wake(current)
        if self._sleeping and self.backpressure.overflowing():
            for subject in list(self._sleeping):
                self.wake(subject)


class TurnFeed(Feed[TurnEvent]):
    """One call of `ask` or `compact`. It waits on the mailbox and runner that the core fills.

    `in_tool` says whether the calling code is part of a tool that the session is waiting for.
    """

    def __init__(
        self,
        waits: Waits,
        begin: Begin,
        timeout: float | None,
        *,
        needs_approval: bool,
        send_file: Callable[..., Any],
        in_tool: Callable[[], bool],
        span: spans.Span | None,
    ) -> None:
        link, session = waits.link, waits.session
        self.rt = link.rt
        self.mailbox = Mailbox()
        super().__init__(self.mailbox.events, link.rt.bell(), ToolCall if needs_approval else None)
        # The context is copied here, so that tools see the variables of the call to `ask`.
        deliver, context = (
            partial(_send_answer, link, session, self.events, self.bell),
            copy_context(),
        )
        self._span = span
        if span:
            context.run(span.enter)
        self.tools = ToolExecutor(
            link.rt, session.limits, link.lock, deliver, context, send_file, caller=self
        )
        self._runner = self.tools.runner
        self.result = begin(
            monotonic(), self.mailbox, self._runner, span.traceparent if span else None
        )
        if timeout is not None:
            self.mailbox.on_timeout = partial(waits.wake, self.result)
        self._waits = waits
        self.link = self._link = link
        self._session = session
        self._in_tool = in_tool
        self._asked_by_tool = in_tool()
        self._loop_is_blocked = False  # The body of the loop is waiting for another turn.
        self._loop_tasks: list[TaskWatch] = []
        self._misuse: LocalProtocolError | None = None
        # A finaliser sets the first flag, and `follow` passes it on to the core under the lock.
        self._abandoned = self._was_abandoned = False
        self._slow_waits = 0  # While there are any, every read must go through `follow`.

    # These are called under the lock.

    def follow(self, paused: bool, now: float) -> None:
        """Act on what has changed in this turn, which is the oldest one or has just ended."""
        result, runner = self.result, self._runner
        if self._abandoned or self._was_abandoned:
            self._was_abandoned = self._abandoned
            self._session.abandon_turn(result, now, self._abandoned)
        if self._loop_tasks and result.tool_calls and any(t.ended() for t in self._loop_tasks):
            runner.cancel()  # Otherwise `approve` would wait for that loop for ever.
        self._check_missed_call()
        if runner.cancelled and not (result.ended or result.cancelled):
            self.stop(now)  # Ctrl-C may have come between the two steps of `cancel`.
        if result.tool_calls or runner.cancelled:
            runner.being_read = (
                bool(self.readers) and self.mailbox.wanted and not self._loop_is_blocked
            )
            self.tools.advance()
        if self._span and result.ended:
            self._span.end(result, result.error)
        self.fast_path = not (result.ended or paused or self._slow_waits or len(self.readers) > 1)
        if self.events or not self.fast_path:
            self.bell.ring()

    def stop(self, now: float) -> None:
        """Cancel the turn, and tell the server."""
        self._runner.cancel()
        self._session.cancel_turn(now, self.result)
        self._waits.wake(self.result)

    def _check_missed_call(self) -> None:
        """Cancel the turn if it waits for an answer to a call that the application never saw."""
        if (call := self.mailbox.missed_call) and not self._runner.cancelled:
            text = f"result() skipped a call to {call.name}; read the turn's events and answer it"
            self._misuse = LocalProtocolError(text)
            self._runner.cancel()

    # These two make this class the executor's `Caller`.

    def may_be_cancelled(self) -> bool:
        """Return True if the task of a loop over this turn has a pending cancellation."""
        return bool(self._loop_tasks) and any(task.cancelled() for task in self._loop_tasks)

    async def confirm_cancel(self) -> None:
        """Cancel the turn, unless the loop's body handles its cancellation in a moment.

        To asyncio, a timeout inside the body is a cancellation of the task too. It differs only
        in what follows: the cancellation is withdrawn, or the loop asks for its next event.
        """
        deadline = monotonic() + _CANCEL_GRACE
        with self._link.lock:
            self._slow_waits += 1
            self._link.advance(monotonic())  # Leave the fast path, so the loop calls `refill`.
        try:
            while self.may_be_cancelled():
                if monotonic() >= deadline or any(task.ended() for task in self._loop_tasks):
                    return self.cancel()
                await self.rt.sleep_until(monotonic() + _CANCEL_POLL)
        finally:
            with self._link.lock:
                self._slow_waits -= 1

    # The application's own tasks and threads call the rest.

    def cancel(self, discard: bool = False) -> None:
        """Cancel from any thread. Once this returns, no tool or `approve` of the turn starts."""
        self._runner.cancel()
        if not self.result.ended:
            self.rt.call_soon(partial(self._cancel, discard))

    def drop(self) -> None:
        """Cancel the turn, because the application has dropped it. This runs in a finaliser."""
        self._abandoned = True
        self.cancel(discard=True)

    def begin_loop(self) -> None:
        """Prepare for a loop over the turn. Raises LocalProtocolError if it could never end."""
        self._begin_wait()
        self._loop_is_blocked = False
        self._loop_tasks.append(self.rt.watch_task())
        if self.reported:
            _last_loop.set(weakref.ref(self))

    def taken(self, event: TurnEvent) -> None:
        self._runner.mark_seen(cast(ToolCall, event))
        self.rt.call_soon(self._link.poke)

    def interrupted(self) -> None:
        self.cancel()

    def left(self) -> None:
        if not self.result.ended and self.may_be_cancelled():
            self.cancel()
        if not self.readers:
            self._loop_tasks = []
            if not self.result.ended:
                self._abandoned = True
                self.rt.call_soon(self._link.poke)

    def unblock_approval(self) -> None:
        """Let `approve` be asked without the loop, whose body is waiting for another turn."""
        self._loop_is_blocked = True
        if not self.result.ended:
            self.rt.call_soon(self._link.poke)

    async def refill(self) -> bool:
        for task in self._loop_tasks:
            task.renew()  # A loop that asks for more has handled any earlier cancellation.
        return await self.rt.protect(self._refill)

    async def finish(self) -> TurnResult:
        """Skip the events, and wait for the end of the turn and of its files."""
        try:
            self._begin_wait()
            await self.rt.protect(self._finish)
        except JacError:
            raise
        except BaseException:
            self.cancel()
            raise
        return self.result

    def _begin_wait(self) -> None:
        """Prevent the two deadlocks that a wait for this turn could cause.

        A tool may wait for a turn that is queued behind its own, which is an error. Or the body of
        a loop over an earlier turn may wait for this one, while that turn's `approve` waits for the
        loop. Then `approve` is asked without the loop.
        """
        if self.result.ended:
            return
        if self._in_tool():
            if self._asked_by_tool:  # The tool wanted this turn only for its answer.
                self.cancel()
            raise LocalProtocolError(
                "a tool or `approve` cannot wait for a turn of its own session, because the session"
                " is waiting for it; use another session, or wait after the current turn has ended"
            )
        outer = (last := _last_loop.get()) and last()
        if outer and outer is not self and outer.rt is self.rt:
            outer.unblock_approval()

    async def _refill(self) -> bool:
        self.rt.check_process()
        with self._link.lock:
            self._abandoned = False
            self._link.advance(monotonic())  # Reading resumes if our unread events had paused it.
            if self.events or self.fast_path:
                return True
            self.bell.ring()  # Threads that share one iterator may all be waiting for it.
            self._slow_waits += 1
        try:
            await self._waits.until(lambda: self.events or self.result.ended, self.result)
        finally:
            with self._link.lock:
                self._slow_waits -= 1
        if not self.result.ended or self.events:  # Another thread may have taken the events.
            return True
        await self._conclude()
        return False

    async def _finish(self) -> None:
        self.rt.check_process()
        with self._link.lock:
            self._abandoned = False
            self.mailbox.discard()
            self._check_missed_call()
            reader = FeedReader(self)  # This wait counts as a reader, so the turn is not abandoned.
        try:
            await self._waits.until(lambda: self.result.ended, self.result)
        finally:
            del reader
        await self._conclude()

    async def _conclude(self) -> None:
        """Wait for the files of a turn that has ended, and raise its error if it has one."""
        if self.result.done:
            await self._waits.for_transfers(self.result.transfers)
        if error := self._misuse or self.result.error:
            raise error

    def _cancel(self, discard: bool) -> None:
        with self._link.lock:
            if discard:
                self.mailbox.discard()
            self.stop(now := monotonic())
            self._link.advance(now)


class SessionFeed(Feed[SessionEvent]):
    """The events that belong to no turn: those of files, and messages between turns."""

    def __init__(self, waits: Waits) -> None:
        super().__init__(waits.backpressure.session_mailbox.events, waits.link.rt.bell())
        self.closed: Closed | None = None
        """Set once the session is over and its files are cleaned up."""
        self._waits = waits

    def left(self) -> None:
        self._waits.backpressure.reader_left()
        if not self.closed:
            self._waits.link.rt.call_soon(self._waits.link.poke)

    async def refill(self) -> bool:
        waits = self._waits
        await waits.link.rt.protect(lambda: waits.until(lambda: self.events or self.closed))
        if not self.closed or self.events:
            return True
        if self.closed.cause:
            raise self.closed.cause
        return False


def _send_answer(
    link: SocketLink, session: ClientSession, events: deque[Any], bell: Bell, outcome: ToolOutcome
) -> None:
    """Send the answer to a tool call, and wake its reader. This runs under the link's lock."""
    session.answer_call(outcome, now := monotonic())
    if events:
        bell.ring()
    if session.transferring:
        return link.advance(now)
    # Nothing else has changed, so a write is enough. The answer does restart the silence timer.
    link.flush_small(now)
    if (deadline := session.next_deadline()) is not None:
        link.advance_by(deadline)
