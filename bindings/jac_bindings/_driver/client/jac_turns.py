"""The two feeds of a client session: a turn, and what happens outside turns.

Cancelling any wait on a turn cancels the turn. `TurnFeed.cancel` does that in two steps, because it
may be called on any thread or from a finaliser, where it cannot take the lock. It first sets the
flag that keeps tools from starting, and then has the runtime tell the server.

A cancellation that lands in the body of a loop does not pass through us. So the loop's task is
watched, and is looked at when the loop is left and just before each tool or `approve` starts.

The calls that wait for a client's peer, and the unread events that may stand in their way.

A JAC session's tools, which may change while a model is replying.
"""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from functools import partial
from time import monotonic
from typing import Any, TypeAlias, cast

from jac_bindings._driver.client.tools import ToolRunner, Upload
from jac_bindings._driver.feed import Feed, FeedReader
from jac_bindings._driver.link import SocketLink
from jac_bindings._driver.runtime.base import Event, TaskWatch
from jac_proto.errors import JacError, LocalProtocolError
from jac_proto.limits import Limits
from jac_proto.model import ToolCall
from jac_proto.session.channel import Closed
from jac_proto.session.client import ClientSession, TurnEvent
from jac_proto.session.client_turn import Mailbox, TurnResult, event_size
from jac_proto.tools import Toolbox
from jac_proto.transfer.transfer import FileEvent, FileProgress, Transfer

Subject: TypeAlias = TurnResult | Transfer


class Waits:
    """Unread events stop the reading, unless a call is waiting. Then they have a higher limit."""

    def __init__(self, link: SocketLink, limits: Limits) -> None:
        self.link = link
        self.limits = limits
        self.mailboxes: list[Mailbox] = []
        """Those whose unread events count."""
        self.current: TurnResult | None = None
        """The oldest turn that has not ended."""
        self._count = 0
        self._parked: dict[Subject, list[Event]] = {}

    async def until(self, ready: Callable[[], object], subject: Subject | None = None) -> None:
        """Wait for the peer. Raises LimitExceeded if too much goes unread meanwhile.

        Thousands of calls may queue, so `ready` is not polled before `subject` starts or ends.
        """
        link, woken = self.link, None
        link.rt.check_process()
        try:
            with link.lock:
                self._count += 1
                if subject and not (ready() or subject.ended or subject is self.current):
                    self._parked.setdefault(subject, []).append(woken := link.rt.event())
                link.advance(monotonic())
            if woken:
                await woken.wait()
            while True:  # Before we run, a reader may undo what has woken us.
                await link.wait(lambda: ready() or self._overflowing())
                with link.lock:
                    if ready():
                        return
                    if self._overflowing():
                        raise self.limits.exceeded("max_event_queue_size")
        finally:
            with link.lock:
                self._count -= 1
                if subject and woken in (parked := self._parked.get(subject, [])):
                    parked.remove(woken)

    async def for_transfers(self, transfers: Sequence[Transfer]) -> None:
        """Wait until all of these have ended."""
        running = deque(transfers)

        def ended() -> bool:
            while running and running[0].ended:
                running.popleft()
            return not running

        while running:
            await self.until(ended, running[0])

    # Under the lock

    def wake(self, subject: Subject) -> None:
        """Have the calls that wait for `subject` look again."""
        for event in self._parked.pop(subject, ()):
            event.set()

    def should_pause(self) -> bool:
        """Whether to stop reading. Calls that can wait no longer are woken."""
        if not self._count:
            return self._unread() >= self.limits.event_queue_size
        if self._parked and self._overflowing():
            for subject in list(self._parked):
                self.wake(subject)
        return False

    def _unread(self) -> int:
        return sum([mailbox.size for mailbox in self.mailboxes if mailbox.events])

    def _overflowing(self) -> bool:
        most = self.limits.max_event_queue_size
        return self._unread() > most and sum(map(Mailbox.recount, self.mailboxes)) > most


class SessionTools:
    """Runs the open turn's calls, or keeps them for the caller. Use it under the link's lock."""

    def __init__(
        self, link: SocketLink, session: ClientSession, toolbox: Toolbox, upload: Upload
    ) -> None:
        self.needs_approval = toolbox.approver is not None
        self._link = link
        self._session = session
        self._upload = upload
        self._latest = self._shown = toolbox
        self._runner: ToolRunner | None = None
        self._running: dict[str, ToolCall] = {}

    def update(self, add: Toolbox, remove: list[str]) -> None:
        """Change the tools from the model's next reply on."""
        self._catch_up()
        changed = self._latest.updated(add, remove)
        self._session.update_tools(monotonic(), add.specs, remove)
        self._latest = changed

    def new_runner(self) -> ToolRunner:
        """Make the runner for one turn. Its tools get the caller's context variables."""
        rt, limits = self._link.rt, self._session.limits
        return ToolRunner(rt, limits, self._deliver, copy_context(), self._upload)

    def add(self, call: ToolCall, runner: ToolRunner) -> bool:
        """Queue a call with its turn's runner. Return False if the caller has to answer it."""
        self._catch_up()
        if self._shown.is_callers(call.name):
            return False
        self._runner = runner
        self._running[call.call_id] = call
        runner.add(call, self._shown)
        return True

    def encloses_caller(self) -> bool:
        """Return True if the session is waiting for the caller, as a tool or `approve`.

        This needs no lock.
        """
        runner = self._runner
        return runner is not None and runner.encloses_caller()

    def answer(self, call_id: str, output: Any, is_error: bool) -> None:
        """Send the caller's answer."""
        if call := self._running.get(call_id):
            raise LocalProtocolError(f"the session answers calls to {call.name} itself")
        self._session.send_tool_output(call_id, output, monotonic(), is_error=is_error)

    def stop(self, runner: ToolRunner) -> None:
        """Stop the tools of a turn that has ended or been cancelled."""
        runner.close()
        if runner is self._runner:
            self._runner = None
            self._running.clear()

    def _catch_up(self) -> None:
        if not self._session.update_unseen:
            self._shown = self._latest

    def _deliver(self, call: ToolCall, output: Any, is_error: bool) -> None:
        link, session = self._link, self._session
        with link.lock:
            if self._running.get(call.call_id) is not call:  # Its id may mean a later call by now.
                return
            del self._running[call.call_id]
            session.send_tool_outcome(call.call_id, output, is_error, now := monotonic())
            if session.transferring:
                return link.advance(now)
            link.send_token(now)  # Nothing needs a reaction, but the wait for the server resumes.
            if (deadline := session.next_deadline()) is not None:
                link.advance_by(deadline)


SessionEvent: TypeAlias = FileEvent | TurnEvent

_SETTLE_TIME = 1.0  # How long the body of a loop may take to show that it has handled a cancel.
_SETTLE_POLL = 0.01

_last_loop: ContextVar["weakref.ref[TurnFeed] | None"] = ContextVar("last_loop", default=None)
"""The turn with an `approve` over which the current task or thread last began a loop."""


class TurnFeed(Feed[TurnEvent]):
    """One `ask`. The core queues the turn and fills its mailbox; this runs its tools and waits."""

    def __init__(
        self,
        waits: Waits,
        session: ClientSession,
        tools: SessionTools,
        content: str,
        attachments: Sequence[Transfer],
        timeout: float | None,
    ) -> None:
        self.mailbox = Mailbox()
        self.rt = waits.link.rt
        super().__init__(self.mailbox.events, self.rt.bell())
        self.result = session.send_message(
            content, monotonic(), attachments, mailbox=self.mailbox, timeout=timeout
        )
        self.mailbox.on_call = self._on_call
        if timeout is not None:
            self.mailbox.on_timeout = partial(waits.wake, self.result)
        if tools.needs_approval:
            self.reported = ToolCall
        self._waits = waits
        self._link = waits.link
        self._session = session
        self._tools = tools
        self._runner = tools.new_runner()
        self._asked_by_tool = tools.encloses_caller()
        self._seen: deque[ToolCall] = deque()  # A loop has taken these; the runner does not know.
        self._loop_is_blocked = False
        self._loop_tasks: list[TaskWatch] = []
        self._for_caller: list[ToolCall] = []
        self._misuse: LocalProtocolError | None = None
        self._abandoned = self._was_abandoned = False
        self._in_slow_wait = 0

    # Under the lock

    def follow(self, paused: bool, now: float) -> None:
        """Act on what has changed in the oldest turn."""
        result = self.result
        if self._abandoned or self._was_abandoned:
            self._was_abandoned = self._abandoned
            self._session.abandon_turn(result, now, self._abandoned)
        if result.tool_calls and any(task.ended() for task in self._loop_tasks):
            self._runner.cancel()  # Otherwise `approve` would wait for that loop for ever.
        if self._runner.cancelled and not (result.ended or result.cancelled):
            self.stop(now)  # Ctrl-C may have come between the two steps of `cancel`.
        if result.ended or result.cancelled:
            self._tools.stop(self._runner)
            self.mailbox.on_call = None
        elif result.tool_calls:
            being_read = bool(self.readers) and self.mailbox.wanted and not self._loop_is_blocked
            self._runner.start(being_read, [self._seen.popleft() for _ in range(len(self._seen))])
        self.calm = not (result.ended or paused or self._in_slow_wait or len(self.readers) > 1)
        if self.events or not self.calm:
            self.bell.ring()

    def stop(self, now: float) -> None:
        """Cancel the turn."""
        self._runner.cancel()
        self._session.cancel_turn(now, self.result)
        self._waits.wake(self.result)

    def _on_call(self, call: ToolCall) -> None:
        if not self._tools.add(call, self._runner):
            self._for_caller.append(call)
            if not self.mailbox.wanted:
                self._skipped(call)

    # For the runner

    def may_be_cancelled(self) -> bool:
        """Whether the task of a loop over this turn has a cancellation that stands."""
        return any(task.cancelled() for task in self._loop_tasks)

    async def settle(self) -> None:
        """Cancel the turn, unless the loop's body handles its cancellation in a moment.

        To asyncio, a timeout inside the body is a cancellation of the task too. It differs only
        in what follows: the cancellation is withdrawn, or the loop asks for its next event.
        """
        deadline = monotonic() + _SETTLE_TIME
        with self._link.lock:
            self._in_slow_wait += 1
            self._link.advance(monotonic())  # A loop that goes on now comes to `refill`.
        try:
            while self.may_be_cancelled():
                if monotonic() >= deadline or any(task.ended() for task in self._loop_tasks):
                    return self.cancel()
                await self.rt.sleep_until(monotonic() + _SETTLE_POLL)
        finally:
            with self._link.lock:
                self._in_slow_wait -= 1

    # For the user

    def cancel(self, discard: bool = False) -> None:
        """Cancel from any thread. Once this returns, no tool or `approve` of the turn starts."""
        self._runner.cancel()
        if not self.result.ended:
            self.rt.call_soon(partial(self._cancel, discard))

    def drop(self) -> None:
        """The user has let go of the turn. This runs in a finaliser."""
        self._abandoned = True
        self.cancel(discard=True)

    def begin_loop(self) -> None:
        """The caller is about to iterate. Raises LocalProtocolError if that could never end."""
        self._begin_wait()
        self._loop_is_blocked = False
        self._loop_tasks.append(self.rt.watch_task())
        if not self._runner.cancelled:
            self._runner.caller = self
        if self.reported:
            _last_loop.set(weakref.ref(self))

    def taken(self, event: TurnEvent) -> None:
        self._seen.append(cast(ToolCall, event))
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
            task.renew()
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
        """Deal with the two ways in which a wait for this turn could be waiting for itself."""
        if self.result.ended:
            return
        if self._tools.encloses_caller():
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
            self._link.advance(monotonic())  # This resumes reading, if we were in its way.
            if self.events or self.calm:
                return True
            self.bell.ring()  # Threads that share one iterator may all be waiting for it.
            self._in_slow_wait += 1
        try:
            await self._waits.until(lambda: self.events or self.result.ended, self.result)
        finally:
            with self._link.lock:
                self._in_slow_wait -= 1
        if not self.result.ended or self.events:  # Another thread may have taken them.
            return True
        await self._conclude()
        return False

    async def _finish(self) -> None:
        self.rt.check_process()
        with self._link.lock:
            self._abandoned = False
            for call in self._for_caller:
                if call in self.events:
                    self._skipped(call)
            self._discard_events()
            reader = FeedReader(self)  # While we wait, the turn has not been left.
        try:
            await self._waits.until(lambda: self.result.ended, self.result)
        finally:
            del reader
        await self._conclude()

    async def _conclude(self) -> None:
        if self.result.done:
            await self._waits.for_transfers(self.result.transfers)
        if error := self._misuse or self.result.error:
            raise error

    def _skipped(self, call: ToolCall) -> None:
        """Nobody has seen this call or ever will, so the turn would wait for it in vain."""
        if not (self.result.ended or self.result.cancelled or self._runner.cancelled):
            text = f"result() skipped a call to {call.name}; read the turn's events and answer it"
            self._misuse = LocalProtocolError(text)
            self.cancel()

    def _discard_events(self) -> None:
        self.mailbox.wanted = False
        self.events.clear()

    def _cancel(self, discard: bool) -> None:
        with self._link.lock:
            if discard:
                self._discard_events()
            self.stop(now := monotonic())
            self._link.advance(now)


class SessionFeed(Feed[SessionEvent]):
    """Files, and messages that belong to no turn. While nobody reads, it keeps the newest."""

    def __init__(self, waits: Waits) -> None:
        self.mailbox = Mailbox()
        super().__init__(self.mailbox.events, waits.link.rt.bell())
        self.closed: Closed | None = None
        """Set once the session is over and its files are cleaned up."""
        self._waits = waits
        self._was_read = False

    def put(self, event: SessionEvent) -> None:
        """Add an event, under the lock."""
        mailbox, most = self.mailbox, self._waits.limits.event_queue_size
        if self.readers:
            self._was_read = True
            mailbox.put(event)
        elif not isinstance(event, FileProgress):
            mailbox.put(event)
            if self._was_read:
                self._was_read = False
                mailbox.recount()
            while mailbox.size > most and len(mailbox.events) > 1:
                mailbox.size -= event_size(mailbox.events.popleft())

    def left(self) -> None:
        self._was_read = True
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
