"""An open JAC client, written once for every runtime.

`Client` joins the core's `ClientConnection` to a socket and to the application's calls. Each call
gives the core a command under the link's lock. After every change the link calls `react`, which
starts file jobs and tools, pauses or resumes reading, and wakes whoever is waiting. When the core
asks for a new connection, a task dials one, and the same link takes its socket.
"""

import contextlib
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any, TypeAlias

from jac_bindings._driver import spans
from jac_bindings._driver.callbacks import OnTransfer, delivered
from jac_bindings._driver.client.jac_turns import (
    Begin,
    SessionFeed,
    TurnFeed,
    Waits,
    new_request_id,
)
from jac_bindings._driver.client.tools import ToolExecutor
from jac_bindings._driver.file_jobs import FileJobs
from jac_bindings._driver.link import SocketLink
from jac_bindings._driver.runtime.base import Cancel, log
from jac_proto._transport.http.url import Url
from jac_proto.errors import (
    ConnectionLost,
    JacError,
    LimitExceeded,
    LocalProtocolError,
    TransferError,
)
from jac_proto.session.channel import Closed
from jac_proto.session.client_turn import TurnResult
from jac_proto.session.connection import ClientConnection
from jac_proto.session.mailbox import Mailbox
from jac_proto.session.reconnect import ConnectionWanted
from jac_proto.tools import ToolRunner
from jac_proto.transfer.storage import Source
from jac_proto.transfer.transfer import FileEvent, Transfer
from jac_proto.wire.messages import SessionReady

Redial: TypeAlias = Callable[[], Awaitable[tuple[SocketLink, str | None]]]
"""Opens a link to the server, and returns it with the key to use on it."""


class Client:
    """The state of one open session, which the async and blocking `Session` classes share."""

    def __init__(
        self,
        link: SocketLink,
        connection: ClientConnection,
        needs_approval: bool,
        as_source: Callable[[Any, str | None], Source],
        on_transfer: OnTransfer | None,
        dial: Redial,
        url: Url,
        model: str | None,
    ) -> None:
        self._url, self._model = url, model
        self.link = link
        self.rt = link.rt
        self.connection = connection
        self.session = connection.session
        self.limits = connection.limits
        self._needs_approval = needs_approval
        self._as_source = as_source
        self._waits = Waits(link, self.session)
        self.feed = SessionFeed(self._waits)
        self._files = FileJobs(link, self.session, on_transfer)
        self._turns: deque[TurnFeed] = deque()  # The turns that have not ended, oldest first.
        self._tools: ToolExecutor | None = None  # The oldest turn's, which alone can have calls.
        self._paused = self._listening = False
        self._dial = dial
        self._cancel_dial: Cancel | None = None

    def ask(self, begin: Begin, timeout: float | None) -> TurnFeed:
        """Start a turn, after any earlier ones."""
        span = self._start_span(spans.tracer) if spans.tracer else None
        try:
            with self.link.lock:
                self.check_open()
                turn = TurnFeed(
                    self._waits,
                    begin,
                    timeout,
                    needs_approval=self._needs_approval,
                    send_file=self.send_file,
                    in_tool=self._in_tool,
                    span=span,
                )
                self._turns.append(turn)
                self.link.advance(monotonic())
        except BaseException as error:
            if span:
                span.end(error=error)
            raise
        return turn

    def _start_span(self, tracer: spans.Tracer) -> spans.Span:
        ready = self.session.ready
        return tracer.turn(self._url, self._model, ready.session_id if ready else None)

    async def compact(self, timeout: float | None) -> TurnResult:
        """Run a compaction to its end. Cancelling cancels it."""

        def begin(
            now: float, mailbox: Mailbox, runner: ToolRunner, trace: str | None
        ) -> TurnResult:
            return self.session.compact(
                now,
                mailbox=mailbox,
                timeout=timeout,
                request_id=new_request_id(),
                traceparent=trace,
            )

        return await self.rt.protect(lambda: self.ask(begin, timeout).finish())

    def command(self, function: Callable[[], object]) -> None:
        """Call `function` under the lock, and send its output shortly."""

        def locked() -> None:
            with self.link.lock:
                function()
                self.link.soon()

        self.rt.protected(locked)

    async def send_file(self, source: Any, name: str | None = None) -> Transfer:
        """Upload one file. Raises TransferError."""
        return check_sent(await self.send_files([self._as_source(source, name)]))[0]

    async def send_files(self, sources: Sequence[Source]) -> list[Transfer]:
        """Upload files, and wait until each has succeeded or failed. Cancelling interrupts them."""
        return await self.rt.protect(partial(self._send_files, sources))

    async def _send_files(self, sources: Sequence[Source]) -> list[Transfer]:
        transfers: list[Transfer] = []
        try:
            with self.link.lock:
                self.check_open()
                now = monotonic()
                for source in sources:
                    transfers.append(self.session.send_file(source, now))
            await self._waits.for_transfers(transfers)
        except BaseException:
            with self.link.lock:
                now = monotonic()
                for transfer in transfers:
                    self.session.cancel_transfer(transfer, now, keep=True)
                self.link.advance(now)
            raise
        return transfers

    async def close(self, graceful: bool) -> None:
        """End the session. If `graceful`, running transfers finish first."""
        link = self.link
        if not self.rt.blocking and self._in_tool():
            # Closing cancels the tool's task and waits for it, so the tool cannot wait in turn.
            return self.end(wait=graceful)
        try:
            if graceful:
                await self.rt.protect(self._finish_transfers)
        finally:
            deadline = monotonic() + self.limits.close_timeout
            try:
                self.rt.protected(partial(self.end, wait=False))
                with self.rt.shield():
                    await link.wait(lambda: link.stopped and self.feed.closed, deadline)
            finally:
                link.drop()
                await self.rt.join(deadline + self.limits.close_timeout / 5)
            await delivered(self.rt)

    async def _finish_transfers(self) -> None:
        self.end(wait=True)
        with contextlib.suppress(LimitExceeded):
            await self._waits.until(lambda: self.session.closed)

    def end(self, wait: bool) -> None:
        """Begin to close. With `wait`, cancel the turns but let running transfers finish."""
        with self.link.lock:
            now = monotonic()
            if wait:
                # The newest goes first, so that no queued turn is sent as an earlier one ends.
                for turn in reversed(self._turns):
                    turn.stop(now)
            detached = self.session.detached
            self.session.end(now, wait=wait)
            self.link.advance(now)
            if detached:  # Any socket is dead or untried, so its peer may never answer our Close.
                self.link.abort(now)

    def abort(self) -> None:
        """Drop the connection without a word, and do not dial again."""
        with self.link.lock:
            self.session.abort(now := monotonic())
            self.link.abort(now)
            self.link.advance(now)

    def check_open(self) -> None:
        """Raise the reason why the session is over, if it is."""
        if not (closed := self.session.closed):
            return
        if closed.cause:
            raise closed.cause
        if self.session.ended_here:
            raise LocalProtocolError("the session is closed")
        why = f": {closed.reason}" if closed.reason else ""
        raise ConnectionLost(f"the server has ended the session{why}")

    def react(self, now: float) -> None:
        """Act on every change in the connection. The link calls this under its lock."""
        session, turns, waits = self.session, self._turns, self._waits
        if session.transferring:
            self._files.start(now)
        for event in session.events():
            self._on_event(event)
        while turns and turns[0].result.ended:
            waits.wake(turns[0].result)
            turns.popleft().follow(self._paused, now)
        turn = turns[0] if turns else None
        self._tools = turn.tools if turn else None
        mailbox, has_reader = turn.mailbox if turn else None, bool(self.feed.readers)
        if has_reader != self._listening:
            self._listening = has_reader
            session.listen(has_reader, now)
        # The answer to a resume must be read, however many events are waiting.
        paused = waits.backpressure.should_pause(mailbox, has_reader)
        paused = paused and not (session.closed or session.detached)
        waits.update(turn.result if turn else None)
        if paused != self._paused:
            self._paused = paused
            self.link.pause(paused)
            self.connection.hold(paused, now)
        if turn:
            turn.follow(paused, now)
        self.link.set_fast_path(turn.bell.ring if turn and turn.fast_path else None)
        if self.connection.finished:
            self.link.close(now)
        self.link.set_detached(session.detached)
        if self._cancel_dial and session.closed:
            self._cancel_dial()
            self._cancel_dial = None

    async def _reconnect(self) -> None:
        """Dial once. The core decides whether and when to try again."""
        link, connection, dialled = self.link, self.connection, None
        try:
            dialled, key = await self._dial()
            with dialled.lock, link.lock:
                now, self._cancel_dial = monotonic(), None
                connection.reconnect(now, key)
                link.take_socket(dialled, now)
                link.advance(now)
        except BaseException as error:
            if dialled:
                dialled.drop()
            if not self.rt.is_failure(error):
                raise
            # A key function often needs the network too. Its error's text might quote a secret.
            lost = ConnectionLost(f"connecting failed with {type(error).__name__}")
            with link.lock:
                now, self._cancel_dial = monotonic(), None
                connection.dial_failed(error if isinstance(error, JacError) else lost, now)
                link.advance(now)

    def _on_event(self, event: Any) -> None:
        if isinstance(event, FileEvent):
            self._files.report(event)
            if event.transfer.ended:
                self._waits.wake(event.transfer)
        if isinstance(event, Closed):
            self.feed.closed = event
        elif isinstance(event, ConnectionWanted):
            log.info("%s; connecting again", event.cause)
            self._cancel_dial = self.rt.spawn(self._reconnect)
        elif not isinstance(event, SessionReady):
            self._waits.backpressure.put(event, bool(self.feed.readers))

    def _in_tool(self) -> bool:
        """Return True if the session is waiting for the calling code. This needs no lock."""
        tools = self._tools
        return tools is not None and tools.encloses_caller()


def check_sent(transfers: list[Transfer]) -> list[Transfer]:
    """Return these ended transfers, or raise the first one's failure with its file's name."""
    for transfer in transfers:
        if (error := transfer.error) and not transfer.file:
            named = getattr(error.__cause__, "filename", None)
            detail = error.detail if named else f"{transfer.name}: {error.detail}"
            raise TransferError(error.reason, detail) from error.__cause__
    return transfers
