"""The two feeds of a client session: a turn, and what happens outside turns."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeAlias

from jac_bindings._driver.runtime.feed import Feed
from jac_bindings._driver.work.tools import ToolRunner
from jac_proto.errors import JacError, LocalProtocolError
from jac_proto.model import ToolCall
from jac_proto.session.client import TurnEvent
from jac_proto.session.result import TurnResult
from jac_proto.transfer.events import FileEvent
from jac_proto.transfer.transfer import Transfer

if TYPE_CHECKING:
    from jac_bindings._driver.jac.client import Client

SessionEvent: TypeAlias = FileEvent | TurnEvent


class TurnFeed(Feed[TurnEvent]):
    """One `ask`. It waits its turn, is sent, and fills until the server ends it."""

    def __init__(self, client: Client, content: str, attachments: Sequence[Transfer]) -> None:
        super().__init__()
        self.result: TurnResult | None = None
        """Set once the message has been sent."""
        self.ended = False
        self.abandoned = False
        """Its reader has left, so a later `ask` may cancel it."""
        self.keep_events = True
        self._client = client
        self._message = content, attachments
        self._error: JacError | None = None
        self._tools: ToolRunner | None = None
        self._cancelled = False

    # Under the lock

    def send(self, now: float) -> None:
        """Open the turn. Raises LocalProtocolError."""
        content, attachments = self._message
        self.result = self._client.connection.send_message(content, now, attachments)
        self._client.wake(self)

    def run_tool(self, call: ToolCall) -> None:
        """Have a call answered."""
        client = self._client
        if not self._cancelled:
            if self._tools is None:
                self._tools = ToolRunner(client.rt, client.toolbox, self._answer, client.send_file)
            self._tools.submit(call)

    def end(self, error: JacError | None) -> None:
        """No more events will come."""
        self.ended, self._error = True, error
        self._client.wake(self)
        self._stop_tools()

    def stop(self, now: float) -> None:
        """Cancel the turn. One that was not sent yet never will be."""
        if self.ended or self._cancelled:
            return
        self._cancelled = True
        if self.result:
            self._client.connection.cancel_turn(now)
            self._stop_tools()
        else:
            self.end(LocalProtocolError("the turn was cancelled before it was sent"))

    def discard_events(self) -> None:
        """Nobody will read them. The result still fills."""
        self.keep_events, self.pending, self.size = False, iter(()), 0
        self.batches.clear()

    # For the user

    def cancel(self) -> None:
        """Cancel from any thread."""
        link = self._client.link
        if not self.ended:
            link.rt.call_soon(partial(self._cancel, discard=False))

    def drop(self) -> None:
        """The user has let go of the turn. This runs in a finaliser."""
        self.abandoned = True
        if not self.ended:
            self._client.rt.call_soon(partial(self._cancel, discard=True))

    def left(self) -> None:
        if not (self.ended or self.readers):
            self.abandoned = True
            self._client.rt.call_soon(self._client.link.poke)

    async def refill(self) -> bool:
        self.abandoned = False
        more = await self._client.read(self, lambda: self.ended)
        if not more and self._error:
            raise self._error
        return more

    async def finish(self) -> TurnResult:
        """Skip the events, and wait for the end of the turn and of its files."""
        with self._client.link.lock:
            self.abandoned = False
            self.discard_events()
        try:
            await self._client.wait(lambda: self.ended, self)
        finally:
            self.left()
        if self._error:
            raise self._error
        assert self.result
        await self._client.wait_for_transfers(self.result.transfers)
        return self.result

    def _cancel(self, discard: bool) -> None:
        link = self._client.link
        with link.lock:
            if discard:
                self.discard_events()
            self.stop(now := monotonic())
            link.advance(now)

    def _stop_tools(self) -> None:
        if self._tools:
            self._tools.close()
            self._tools = None

    def _answer(self, call: ToolCall, output: Any, is_error: bool) -> None:
        link, send = self._client.link, self._client.connection.send_tool_output
        with link.lock:
            if self._tools is None:  # Too late; the same id may by now mean another call.
                return
            now = monotonic()
            try:
                send(call.call_id, output, now, is_error=is_error)
            except LocalProtocolError as error:
                send(call.call_id, f"the output cannot be sent: {error}", now, is_error=True)
            link.advance(now)


class SessionFeed(Feed[SessionEvent]):
    """Files, and messages that belong to no turn. While nobody reads, it keeps the newest."""

    def __init__(self, client: Client) -> None:
        super().__init__()
        self._client = client

    def put(self, events: list[Any], size: int) -> None:
        super().put(events, size)
        while not self.readers and self.size > self._client.limits.event_queue_size:
            self.take()

    def left(self) -> None:
        if not self._client.closed:
            self._client.rt.call_soon(self._client.link.poke)

    async def refill(self) -> bool:
        client = self._client
        more = await client.read(self, lambda: client.closed)
        if not more and client.closed and client.closed.cause:
            raise client.closed.cause
        return more
