"""An open JAC client, written once for every runtime: routing, backpressure and closing."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from operator import attrgetter
from time import monotonic
from typing import TYPE_CHECKING, Any

from jac_bindings._driver.jac.turns import SessionFeed, TurnFeed
from jac_bindings._driver.net.link import Link
from jac_bindings._driver.runtime.base import Event
from jac_bindings._driver.runtime.feed import Feed
from jac_bindings._driver.work.files import FileJobs, OnTransfer
from jac_proto.errors import (
    ConnectionLost,
    JacError,
    LimitExceeded,
    LocalProtocolError,
    TransferError,
)
from jac_proto.model import ToolCall
from jac_proto.session.base import Closed
from jac_proto.session.connection import ClientConnection
from jac_proto.tools import Toolbox
from jac_proto.transfer.events import FileEvent, FileProgress
from jac_proto.transfer.transfer import Transfer
from jac_proto.wire.messages import AssistantChunk, SessionReady

if TYPE_CHECKING:
    from jac_proto.transfer.storage import Source

_EVENT_SIZE = 256  # Roughly what an event takes beyond its JSON.
_CHUNKS_ONLY = {AssistantChunk}
_raw = attrgetter("raw")


class Client:
    """Joins a `ClientConnection` on a link to the user's calls."""

    def __init__(
        self,
        link: Link,
        connection: ClientConnection,
        toolbox: Toolbox,
        as_source: Callable[[Any, str | None], Source],
        on_transfer: OnTransfer | None,
    ) -> None:
        self.link = link
        self.rt = link.rt
        self.connection = connection
        self.limits = connection.limits
        self.toolbox = toolbox
        self.as_source = as_source
        self.feed = SessionFeed(self)
        self.closed: Closed | None = None
        """Set once the session is over and its files are cleaned up."""
        self._files = FileJobs(link, connection, on_transfer)
        self._turn: TurnFeed | None = None
        self._later: deque[TurnFeed] = deque()
        self._waiting = 0  # Calls that need us to read on, whatever is unread.
        self._parked: dict[TurnFeed | Transfer, list[Event]] = {}
        self._paused = False

    # Commands

    def ask(self, content: str, attachments: Sequence[Transfer]) -> TurnFeed:
        """Send a message now, or when the turns before it have ended."""
        turn = TurnFeed(self, content, attachments)
        with self.link.lock:
            self.check_open()
            now = monotonic()
            if self._turn:
                self._later.append(turn)
            else:
                turn.send(now)
                self._turn = turn
            self.link.advance(now)
        return turn

    async def send_file(self, source: Any, name: str | None = None) -> Transfer:
        """Upload one file. Raises TransferError."""
        return check_sent(await self.send_files([self.as_source(source, name)]))[0]

    async def send_files(self, sources: Sequence[Source]) -> list[Transfer]:
        """Upload files until each has ended, well or not. Cancellation interrupts them."""
        transfers: list[Transfer] = []
        try:
            with self.link.lock:
                self.check_open()
                now = monotonic()
                transfers += [self.connection.send_file(source, now) for source in sources]
            await self.wait_for_transfers(transfers)
        except BaseException:
            with self.link.lock:
                now = monotonic()
                for transfer in transfers:
                    self.connection.cancel_transfer(transfer, now, keep=True)
                self.link.advance(now)
            raise
        return transfers

    async def close(self, graceful: bool) -> None:
        """End the session. If `graceful`, running transfers finish first."""
        link = self.link
        try:
            if graceful:
                self._end(wait=True)
                with contextlib.suppress(LimitExceeded):
                    await self.wait(lambda: self.connection.closed)
        finally:
            self._end(wait=False)
            deadline = monotonic() + self.limits.close_timeout
            try:
                with self.rt.shield():
                    await link.wait(lambda: link.stopped and self.closed, deadline)
            finally:
                with link.lock:
                    link.abort(monotonic())
                await self.rt.join(deadline + self.limits.close_timeout / 5)

    def check_open(self) -> None:
        """Raise the reason why the session is over, if it is."""
        if self.connection.closed:
            raise self._why_closed(self.connection.closed)

    # Waiting

    async def wait(
        self, ready: Callable[[], object], subject: TurnFeed | Transfer | None = None
    ) -> None:
        """Wait for the peer. Raises LimitExceeded if too much goes unread meanwhile.

        Thousands of calls may queue, so `ready` is not polled before `subject` starts or ends.
        """
        link, most, woken = self.link, self.limits.max_event_queue_size, None
        try:
            with link.lock:
                self._waiting += 1
                if subject and not subject.ended and subject is not self._turn:
                    self._parked.setdefault(subject, []).append(woken := self.rt.event())
                link.advance(monotonic())
            if woken:
                await woken.wait()
            await link.wait(lambda: ready() or self._unread() > most)
        finally:
            with link.lock:
                self._waiting -= 1
                if subject and woken in (parked := self._parked.get(subject, [])):
                    parked.remove(woken)
                done = ready()
        if not done and self._unread() > most:
            raise self.limits.exceeded("max_event_queue_size")

    async def wait_for_transfers(self, transfers: Sequence[Transfer]) -> None:
        """Wait until all of these have ended."""
        running = deque(transfers)

        def ended() -> bool:
            while running and running[0].ended:
                running.popleft()
            return not running

        while running:
            await self.wait(ended, running[0])

    async def read(self, feed: Feed[Any], ended: Callable[[], object]) -> bool:
        """Wait until `feed` has `pending` events. False once it has `ended` instead."""
        link = self.link

        def ready() -> object:
            return feed.batches or ended()

        while True:
            with link.lock:
                if feed.advance():
                    if self._paused:
                        link.advance(monotonic())
                    return True
                if ended():
                    return False
                # Only events that pile up in the other feed can stand in this one's way.
                alone = feed is self._turn and not self.feed.readers and not self._paused
            if alone:
                await link.wait(ready)
            else:
                await self.wait(ready, feed if isinstance(feed, TurnFeed) else None)

    # Under the lock

    def react(self, now: float) -> None:
        """Act on whatever the connection has for us."""
        connection = self.connection
        if connection.transferring:
            self._files.start(now)
        if events := connection.events():
            self._route(events)
        if self._later or connection.closed:
            self._next_turn(now)
        if self._parked and self._unread() > self.limits.max_event_queue_size:
            for subject in list(self._parked):
                self.wake(subject)
        paused = not self._waiting and self._unread() >= self.limits.event_queue_size
        if paused != self._paused or (paused and connection.closed):
            self._paused = paused and not connection.closed
            self.link.pause(self._paused)
            connection.hold(self._paused, now)
        if connection.finished:
            self.link.close(now)

    def wake(self, subject: TurnFeed | Transfer) -> None:
        """Have the calls that `wait` for `subject` look again."""
        for event in self._parked.pop(subject, ()):
            event.set()

    def _unread(self) -> int:
        return (self._turn.size if self._turn else 0) + (self.feed.size if self.feed.readers else 0)

    def _route(self, events: list[Any]) -> None:
        turn = self._turn
        if turn and set(map(type, events)) == _CHUNKS_ONLY:
            return _deliver(turn, events)
        run: list[Any] = []
        for event in events:
            if isinstance(event, FileEvent):
                self._files.report(event)
                if event.transfer.ended:
                    self.wake(event.transfer)
                if self.feed.readers or not isinstance(event, FileProgress):
                    self.feed.put([event], 4 * _EVENT_SIZE)
            elif isinstance(event, Closed):
                self.closed = event
            elif isinstance(event, SessionReady):
                pass
            elif not self._turn:
                self.feed.put([event], len(event.raw) + _EVENT_SIZE)
            elif self._note(self._turn, event):
                run.append(event)
        if turn and run:
            _deliver(turn, run)

    def _note(self, turn: TurnFeed, event: Any) -> bool:
        """Act on an event of the open turn. False for the error that is raised in its place."""
        result = turn.result
        assert result
        if isinstance(event, ToolCall) and not result.ended:
            turn.run_tool(event)
        elif event is result.last_event:
            self._end_turn(turn, result.error)
            return result.error is None
        return True

    def _end_turn(self, turn: TurnFeed, error: JacError | None) -> None:
        self._turn = None
        turn.end(error)

    def _next_turn(self, now: float) -> None:
        closed = self.connection.closed
        if (turn := self._turn) and turn.result:
            if closed:
                self._end_turn(turn, turn.result.error)
            elif turn.abandoned:
                turn.discard_events()
                turn.stop(now)
        while self._later and not self._turn:
            if not (turn := self._later.popleft()).ended:
                try:
                    self.check_open()
                    turn.send(now)
                    self._turn = turn
                except JacError as error:
                    turn.end(error)

    def _end(self, wait: bool) -> None:
        with self.link.lock:
            now = monotonic()
            for turn in (*self._later, self._turn):
                if turn and wait:
                    turn.stop(now)
            self.connection.end(now, wait=wait)
            self.link.advance(now)

    def _why_closed(self, closed: Closed) -> JacError:
        if closed.cause:
            return closed.cause
        if self.connection.ended_here:
            return LocalProtocolError("the session is closed")
        why = f": {closed.reason}" if closed.reason else ""
        return ConnectionLost(f"the server has ended the session{why}")


def _deliver(turn: TurnFeed, events: list[Any]) -> None:
    if turn.keep_events:
        turn.put(events, sum(map(len, map(_raw, events))) + _EVENT_SIZE * len(events))


def check_sent(transfers: list[Transfer]) -> list[Transfer]:
    """Raise the first failure among ended transfers, with its file's name."""
    for transfer in transfers:
        if (error := transfer.error) and not transfer.file:
            named = getattr(error.__cause__, "filename", None)
            detail = error.detail if named else f"{transfer.name}: {error.detail}"
            raise TransferError(error.reason, detail) from error.__cause__
    return transfers
