"""The two feeds of a client session: a turn, and what happens outside turns."""

from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import TypeAlias

from jac_bindings._driver.jac.tools import SessionTools
from jac_bindings._driver.jac.waits import Waits
from jac_bindings._driver.runtime.feed import Feed, FeedReader
from jac_proto.errors import LocalProtocolError
from jac_proto.model import ToolCall
from jac_proto.session.channel import Closed
from jac_proto.session.client import ClientSession, TurnEvent
from jac_proto.session.result import Mailbox, TurnResult, event_size
from jac_proto.transfer.events import FileEvent, FileProgress
from jac_proto.transfer.transfer import Transfer

SessionEvent: TypeAlias = FileEvent | TurnEvent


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
        super().__init__(self.mailbox.events, waits.link.rt.bell())
        self.result = session.send_message(
            content, monotonic(), attachments, mailbox=self.mailbox, timeout=timeout
        )
        if timeout is not None:
            self.mailbox.on_timeout = partial(waits.wake, self.result)
        self._waits = waits
        self._link = waits.link
        self._session = session
        self._tools = tools
        self._for_caller: list[ToolCall] = []
        self._misuse: LocalProtocolError | None = None
        self._submitted = 0
        self._abandoned = self._was_abandoned = False
        self._in_slow_wait = 0

    # Under the lock

    def follow(self, paused: bool, now: float) -> None:
        """Act on what has changed in the oldest turn."""
        result = self.result
        if self._abandoned or self._was_abandoned:
            self._was_abandoned = self._abandoned
            self._session.abandon_turn(result, now, self._abandoned)
        if result.ended or result.cancelled:
            self._tools.stop()
        elif calls := result.tool_calls[self._submitted :]:
            self._submitted += len(calls)
            for call in calls:
                if not self._tools.run(call):
                    self._for_caller.append(call)
                    if not self.mailbox.wanted:
                        self._skipped(call)
        self.calm = not (result.ended or paused or self._in_slow_wait or len(self.readers) > 1)
        if self.events or not self.calm:
            self.bell.ring()

    def stop(self, now: float) -> None:
        """Cancel the turn."""
        self._session.cancel_turn(now, self.result)
        self._waits.wake(self.result)

    # For the user

    def cancel(self) -> None:
        """Cancel from any thread."""
        if not self.result.ended:
            self._link.rt.call_soon(partial(self._cancel, discard=False))

    def drop(self) -> None:
        """The user has let go of the turn. This runs in a finaliser."""
        if not self.result.ended:
            self._abandoned = True
            self._link.rt.call_soon(partial(self._cancel, discard=True))

    def left(self) -> None:
        if not (self.result.ended or self.readers):
            self._abandoned = True
            self._link.rt.call_soon(self._link.poke)

    async def refill(self) -> bool:
        self._link.rt.check_process()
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

    async def finish(self) -> TurnResult:
        """Skip the events, and wait for the end of the turn and of its files."""
        self._link.rt.check_process()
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
        return self.result

    async def _conclude(self) -> None:
        if self.result.done:
            await self._waits.for_transfers(self.result.transfers)
        if error := self._misuse or self.result.error:
            raise error

    def _skipped(self, call: ToolCall) -> None:
        """Nobody has seen this call or ever will, so the turn would wait for it in vain."""
        if not (self.result.ended or self.result.cancelled):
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
        await self._waits.until(lambda: self.events or self.closed)
        if not self.closed or self.events:
            return True
        if self.closed.cause:
            raise self.closed.cause
        return False
