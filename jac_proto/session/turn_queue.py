"""The client's part in the conversation: the queue of turns, their tool calls and their timers.

The turns that have a time limit, soonest first.
"""

import heapq
from collections import OrderedDict
from itertools import count
from typing import Any

import attrs

from jac_proto._support.machine import earliest
from jac_proto._support.surrogates import mended
from jac_proto.errors import (
    ConnectionLost,
    LimitExceeded,
    LocalProtocolError,
    TransferError,
)
from jac_proto.model import ToolCall
from jac_proto.session.channel import Channel, Closed
from jac_proto.session.client_turn import ClientTurn, TurnError, TurnResult
from jac_proto.session.files import Files
from jac_proto.session.history import ClientHistory
from jac_proto.session.tool_messages import has_more
from jac_proto.transfer.transfer import FileEvent, Transfer
from jac_proto.wire.codec import Malformed
from jac_proto.wire.codes import CAP_CANCEL, CAP_FILES, Code
from jac_proto.wire.messages import (
    DECLARED,
    IDLE,
    TURN,
    AssistantChunk,
    AssistantDone,
    ErrorMessage,
    FromServer,
    SessionEnd,
    SessionReady,
    ToolOutput,
    TurnCancel,
    Unknown,
    has_cap,
)


class Timeouts:
    """Thousands of turns may queue, and the deadline is asked for after every step."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, ClientTurn]] = []
        self._order = count()

    def add(self, turn: ClientTurn, deadline: float) -> None:
        """Give `turn` until `deadline`."""
        heapq.heappush(self._heap, (deadline, next(self._order), turn))

    def deadline(self) -> float | None:
        """When the next turn that has not yet settled runs out of time."""
        heap = self._heap
        while heap and heap[0][2].settled:
            heapq.heappop(heap)
        return heap[0][0] if heap else None

    def pop_late(self, now: float) -> ClientTurn | None:
        """A turn whose time has run out."""
        deadline = self.deadline()
        return None if deadline is None or now < deadline else heapq.heappop(self._heap)[2]


class ClientTurns:
    """One turn is on the wire at a time, and only the server ends it there."""

    busy = False
    """A client's graceful end waits for its files, but not for its turn."""

    def __init__(self, channel: Channel, files: Files) -> None:
        self.ready: SessionReady | None = None
        self.open: ClientTurn | None = None
        """The turn that events land in. One that we have failed may still be on the wire."""
        self.held = False
        self.update_unseen = False
        """A `tool.update` has gone out since the model was last asked."""
        self.offered: tuple[str, ...] = ()
        """The names of the tools in our declare, until it is answered."""
        self.needs: tuple[str, ...] = ()
        """The capabilities without which a server would drop part of our declare in silence."""
        self._channel = channel
        self._past: ClientHistory | None = None  # An idle session should be small.
        self._timeouts: Timeouts | None = None
        self._files = files
        self._queued: OrderedDict[TurnResult, ClientTurn] = OrderedDict()
        self._owners: dict[Transfer, ClientTurn] = {}
        self._calls: set[str] = set()
        self._expired: dict[str, None] = {}
        self._given_up = False

    @property
    def past(self) -> ClientHistory:
        """The history. It follows each turn to its end on the wire, as the server's does."""
        self._past = self._past or ClientHistory(self._channel.limits)
        return self._past

    def history(self) -> dict[str, Any]:
        """The conversation up to this moment. Raises LimitExceeded."""
        if self.open:
            self.past.say(self.open.take_text())
        return self.past.value(self.ready.owner if self.ready else None)

    # Commands

    def add(self, turn: ClientTurn, now: float, timeout: float | None) -> None:
        """Send a turn's message now, or when the turns before it have ended."""
        if timeout is not None:
            self._timeouts = self._timeouts or Timeouts()
            self._timeouts.add(turn, now + timeout)
        if not (self.open or self._queued):
            self._channel.waiting_since = now
        self._queued[turn.result] = turn
        self.settle(now)

    def cancel(self, result: TurnResult | None, now: float) -> bool:
        """Give up a queued turn, or the open one. False if that will run its course."""
        if result and result in self._queued:
            result.cancelled = True
            error = LocalProtocolError("the turn was cancelled before it was sent")
            self._queued.pop(result).fail(error, now)
            return True
        if not self.open or result not in (None, self.open.result):
            return False
        if not self._given_up:
            self._channel.note("cancel", now)
            self._give_up(self.open, now)
        return self._may_cancel()

    def abandon(self, result: TurnResult, abandoned: bool, now: float) -> None:
        """Say whether a later turn may cancel this one."""
        turn = self.open if self.open and self.open.result is result else self._queued.get(result)
        if turn:
            turn.abandoned = abandoned
            self.settle(now)

    def awaits(self, call_id: str) -> bool:
        """Whether a call wants its output. False if its turn is over. Raises LocalProtocolError."""
        if call_id not in self._calls and call_id not in self._expired:
            raise LocalProtocolError(f"no tool call {call_id!r} waits for an output")
        return call_id in self._calls

    def answered(self, output: ToolOutput, text: bytes, now: float) -> None:
        """A call's output has been sent, as the JSON `text`."""
        assert self.open
        self.past.add_output(text)
        self._calls.remove(output.call_id)
        if self.update_unseen and not self._calls:
            # The server asks the model again on a round's last output, and reads in order.
            self.update_unseen = has_more(self.open.result.tool_calls[-1])
        self._channel.waiting_since = now

    def settle(self, now: float) -> None:
        """Cancel an abandoned turn that is in another's way, and send the next when it may go."""
        channel = self._channel
        while self._queued and not channel.ending:
            if channel.state is IDLE:
                self.open = turn = self._queued.popitem(last=False)[1]
                self._given_up, self.update_unseen, channel.waiting_since = False, False, now
                self.past.ask(turn.message.content, turn.files)
                channel.note("send", now, turn.json)
                channel.send(turn.message, turn.json)
            elif self.open and self.open.abandoned and not self._given_up:
                self.cancel(None, now)
            else:
                return

    # The server's messages

    def receive(self, message: FromServer | ErrorMessage | Unknown, now: float) -> None:
        """Act on a message that the dispatcher has checked against the message table."""
        match message:
            case AssistantChunk():
                self._on_chunk(message, now)
            case ToolCall():
                self._on_call(message, now)
            case AssistantDone():
                self._on_done(message, now)
            case SessionReady():
                self._on_ready(message, now)
            case ErrorMessage() if message.ends == "turn":
                self._on_error(message, now)
            case _:
                # mypy fails on this line if a message of the server has no case above.
                self._on_notice(message, now)

    def _on_ready(self, ready: SessionReady, now: float) -> None:
        """The session may begin, unless the server has not understood our declare."""
        if lacking := [cap for cap in self.needs if not has_cap(ready.server_caps, cap)]:
            what = " or ".join([cap.removeprefix("session.") for cap in lacking])
            text = f"the server cannot take the {what}: it does not list {' or '.join(lacking)}"
            return self._channel.end(SessionEnd(text), LocalProtocolError(text), now)
        if not ready.accepted_tools and 0 < len(self.offered) == ready.accepted_count:
            raw, ready = ready.raw, attrs.evolve(ready, accepted_tools=self.offered)
            object.__setattr__(ready, "_raw", raw)
        self.ready, self.offered = ready, ()
        self._files.peer_takes_files = has_cap(ready.server_caps, CAP_FILES)
        self._channel.events.append(ready)

    def _on_chunk(self, chunk: AssistantChunk, now: float) -> None:
        """A chunk that the short path has left alone."""
        if self.open:
            self.open.add_chunk(chunk, now)
        elif self._channel.state is IDLE:
            chunk.content, chunk.thinking = mended(chunk.content), mended(chunk.thinking)
            self._channel.events.append(chunk)
        else:
            self.past.say(chunk.content)
            self.past.check_size()  # No turn is left to bound what comes.

    def _on_call(self, call: ToolCall, now: float) -> None:
        """The model calls a tool."""
        channel = self._channel
        if channel.state is IDLE:
            return channel.events.append(call)
        if call.call_id in self._calls:
            raise Malformed("tool.call: this `call_id` is already waiting")
        if len(self._calls) >= channel.limits.max_tools:
            raise channel.limits.exceeded("max_tools")
        self._calls.add(call.call_id)
        if turn := self.open:
            turn.add_call(call, now)
            self.past.say(turn.take_text())
        self.past.add_call(call)
        if not self.open:
            self.past.check_size()
        if self._given_up:
            self._decline_calls(now)

    def _on_done(self, done: AssistantDone, now: float) -> None:
        """The turn is over."""
        if self.open:
            self.open.finish(done, now)
        elif not self._given_up:
            self._channel.events.append(done)
        self._forget_turn()

    def _on_error(self, error: ErrorMessage, now: float) -> None:
        """An error that ends the open turn."""
        if self._channel.state is DECLARED:  # With no turn to end, it answers our declare.
            return self._channel.on_error(error, now)
        if turn := self.open:
            turn.result.usage = error.usage or turn.result.usage
            failure = TurnError(error.code, error.message, turn.result, error.model_code)
            turn.fail(failure, now, error)
        elif error.scope != "turn":
            self._channel.events.append(error)
        self._forget_turn(error)

    def _on_notice(self, notice: ErrorMessage | Unknown, now: float) -> None:
        """A message that ends nothing. An error may stand for a file that will not come."""
        if not (turn := self.open):
            return self._channel.events.append(notice)
        turn.put(notice)
        if turn.has_mailbox and not getattr(notice, "file", None):
            self._channel.events.append(notice)  # It may answer an extension, sent by anyone.
        if isinstance(notice, ErrorMessage) and (file := notice.file) and self._files.has_inbox:
            last = turn.result.transfers[-4 * self._channel.limits.max_transfers :]
            if file.transfer_id is None or all(t.transfer_id != file.transfer_id for t in last):
                error = TransferError(file.reason[:100], "the server could not send it")
                turn.add_file(self._files.transfers.missed(file.name, error, now), now)

    def on_limit(self, error: LimitExceeded, name: str | None, now: float) -> None:
        """A client cannot refuse a message, so the session ends."""
        self._channel.fail(Code.LIMIT, str(error), now)

    def on_offer(self, transfer: Transfer, now: float) -> None:
        """Count an offered file as part of the open turn, if there is one."""
        if self.open:
            self._owners[transfer] = self.open
            self.open.add_file(transfer, now)

    def on_file_event(self, event: FileEvent) -> None:
        """Fail a finished turn if one of its files has now failed."""
        transfer = event.transfer
        turn = self._owners.pop(transfer, None) if transfer.ended else None
        if turn and turn.result.done and transfer.error and transfer in turn.result.transfers:
            turn.judge(transfer)

    def on_close(self, closed: Closed, now: float) -> None:
        """Fail the open turn and those that are queued, since the session has closed."""
        why = f": {closed.reason}" if closed.reason else ""
        error = closed.cause or ConnectionLost(f"the session ended in mid-turn{why}")
        turn, queued = self.open, list(self._queued.values())
        self._queued.clear()
        for each in filter(None, (turn, *queued)):
            each.fail(error, now)
        self._forget_turn()
        self._timeouts = None

    # Waiting and giving up

    def deadline(self) -> float | None:
        """When a turn's own time, or the wait for the server, runs out."""
        if self._timeouts:
            return earliest(self._timeouts.deadline(), self._patience())
        return self._patience()

    def on_deadline(self, now: float) -> None:
        """Act on `deadline`."""
        while self._timeouts and (turn := self._timeouts.pop_late(now)):
            self._time_out(turn, now)
        if (deadline := self._patience()) is not None and now >= deadline:
            self._on_silence(now)

    def _time_out(self, turn: ClientTurn, now: float) -> None:
        """It fails at once, since the server may be slow to confirm a cancel, or unable to."""
        result = turn.result
        if turn is self.open:
            self.cancel(None, now)
        result.cancelled = True
        self._queued.pop(result, None)
        turn.time_out(now)
        if turn is self.open:
            self._leave_turn()
        for transfer in result.transfers:
            self._files.cancel(transfer, now, keep=True)

    def _patience(self) -> float | None:
        """When the wait for the server runs out. It pauses for our own tools and reader."""
        channel = self._channel
        if channel.state is DECLARED:
            return channel.waiting_since + channel.limits.ready_timeout
        if channel.state is TURN and (self.open or self._queued) and not (self._calls or self.held):
            return channel.waiting_since + channel.limits.silence_timeout
        return None

    def _on_silence(self, now: float) -> None:
        """A silent turn fails alone, since the WebSocket's pings tell whether the server lives."""
        channel = self._channel
        limit = "ready_timeout" if channel.state is DECLARED else "silence_timeout"
        text = f"the server is silent: {channel.limits.exceeded(limit)}"
        if channel.state is DECLARED:
            return channel.end(SessionEnd(text), ConnectionLost(text), now)
        # With none open, the next turn has waited in vain for the end of one that we gave up.
        turn = self.open or self._queued.popitem(last=False)[1]
        if not self._given_up:
            self._give_up(turn, now)
        channel.waiting_since = now
        error = ErrorMessage(Code.LIMIT.value, text, "turn")
        turn.fail(TurnError(error.code, text, turn.result), now, error)
        self._leave_turn()

    def _may_cancel(self) -> bool:
        return bool(self.ready and has_cap(self.ready.server_caps, CAP_CANCEL))

    def _give_up(self, turn: ClientTurn, now: float) -> None:
        self._given_up = turn.result.cancelled = True
        if self._may_cancel():
            self._channel.send(TurnCancel())
        self._decline_calls(now)

    def _decline_calls(self, now: float) -> None:
        """A server that cannot cancel would wait for these outputs, so it gets errors."""
        if not self._may_cancel():
            for call_id in sorted(self._calls):
                self._channel.send(ToolOutput(call_id, "the user has cancelled this turn", True))
        self._expire_calls()
        self._channel.waiting_since = now

    def _leave_turn(self) -> None:
        if turn := self.open:
            self.open = None
            self.past.say(turn.take_text())

    def _forget_turn(self, error: ErrorMessage | None = None) -> None:
        if self.open or self._given_up:
            self._leave_turn()
            self.past.end_turn(error)
        self._given_up = False
        self._expire_calls()

    def _expire_calls(self) -> None:
        self._expired.update(dict.fromkeys(self._calls))
        self._calls.clear()
        while len(self._expired) > self._channel.limits.max_tools:
            del self._expired[next(iter(self._expired))]
