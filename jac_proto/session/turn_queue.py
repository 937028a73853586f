"""The client's queue of turns: it sends each in order, and routes the server's messages to it.

JAC's messages do not say which turn they belong to. So only one turn is on the wire at a time, and
only the server ends it there, with `assistant.done` or an error. The application may be done with a
turn earlier, after a timeout for example. `open` is then None although the channel is still in a
turn, and what the server still sends goes only to the history. The next turn is not sent until the
server has ended the last, so one turn's answer can never be taken for another's.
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
from jac_proto.session.attachments import attach
from jac_proto.session.channel import Channel, Closed
from jac_proto.session.client_turn import ClientTurn, TurnError, TurnResult
from jac_proto.session.declaration import Declaration
from jac_proto.session.files import Files
from jac_proto.session.history import ClientHistory
from jac_proto.session.tool_messages import has_more
from jac_proto.tools import Toolbox
from jac_proto.transfer.transfer import FileEvent, Transfer
from jac_proto.wire.codec import Malformed, encode
from jac_proto.wire.codes import (
    CAP_CANCEL,
    CAP_COMPACT,
    CAP_FILES,
    CAP_MESSAGE_ATTACHMENTS,
    CAP_OPTIONS,
    CAP_RESUME,
    Code,
)
from jac_proto.wire.messages import (
    DECLARED,
    IDLE,
    TURN,
    AssistantChunk,
    AssistantDone,
    ErrorMessage,
    FromServer,
    SessionCompact,
    SessionEnd,
    SessionMemo,
    SessionReady,
    SessionResumed,
    ToolOutput,
    TurnCancel,
    Unknown,
    UserMessage,
    has_cap,
)


class ClientTurns:
    """The client's role in a session: its turns, their tool calls and their timers."""

    busy = False
    """A client's graceful end waits for its files, but not for its turn."""

    def __init__(
        self,
        channel: Channel,
        files: Files,
        declaration: Declaration,
        toolbox: Toolbox | None,
        past: ClientHistory | None,
    ) -> None:
        self.ready: SessionReady | None = None
        self.open: ClientTurn | None = None
        """The turn to which the server's messages go."""
        self.paused = False
        """Whether the application has stopped reading, which pauses the silence timer."""
        self.toolbox = toolbox
        """The tools after every update so far, if the session was given a `Toolbox`."""
        self._shown_toolbox = toolbox  # The tools from which the model is making its current calls.
        self.model_has_memo = False
        """Whether the server has said that its conversation holds more than our history can."""
        self._declaration = declaration
        self._channel = channel
        self._files = files
        # These two are made on first use, to keep an idle session small.
        self._past = past
        self._timeouts: _Timeouts | None = None
        self.queued: OrderedDict[TurnResult, ClientTurn] = OrderedDict()
        self._owners: dict[Transfer, ClientTurn] = {}
        self._calls: set[str] = set()  # The ids of the calls that wait for an output.
        self._expired: dict[str, None] = {}  # The latest ids whose turn ended first, in order.
        self._given_up = False  # We have cancelled the turn that is on the wire.
        self._compacting = False  # That turn is a compaction, which the history does not follow.
        self._number = 0  # The count at which the server has received that turn's message.

    @property
    def past(self) -> ClientHistory:
        """The history. It follows each turn to its end on the wire, as the server's does."""
        self._past = self._past or ClientHistory(self._channel.limits)
        return self._past

    def history(self) -> dict[str, Any]:
        """Return the conversation up to this moment. Raises LimitExceeded."""
        if self.open:
            self.past.say(self.open.take_text())
        return self.past.value(self.ready.owner if self.ready else None)

    @property
    def waits_for_tools(self) -> bool:
        """Whether it is our own tools that the open turn waits for, and not the server."""
        return bool(self._calls)

    # Commands

    def require_caps(self, message: UserMessage | SessionCompact) -> None:
        """Raise LocalProtocolError if the server would ignore or misread part of `message`."""
        if isinstance(message, SessionCompact):
            return self._require(CAP_COMPACT, "a request to compact")
        if message.options:
            self._require(CAP_OPTIONS, "options")
        if message.attachments and any(type(each) is not int for each in message.attachments):
            self._require(CAP_MESSAGE_ATTACHMENTS, "an image, or a file from another session")

    def _require(self, cap: str, what: str) -> None:
        if not self.server_has(cap):
            raise LocalProtocolError(f"the server cannot take {what}: it does not list {cap}")

    def add(self, turn: ClientTurn, now: float, timeout: float | None) -> None:
        """Send a turn's message now, or when the turns before it have ended."""
        if timeout is not None:
            self._timeouts = self._timeouts or _Timeouts()
            self._timeouts.add(turn, now + timeout)
        if not (self.open or self.queued):
            self._channel.waiting_since = now
        self.queued[turn.result] = turn
        self.settle(now)

    def cancel(self, result: TurnResult | None, now: float) -> bool:
        """Cancel a queued turn or the open one. Return False if nothing could be stopped."""
        if result and result in self.queued:
            result.cancelled = True
            error = LocalProtocolError("the turn was cancelled before it was sent")
            self.queued.pop(result).fail(error, now)
            return True
        if not self.open or result not in (None, self.open.result):
            return False
        if not self._given_up:
            self._channel.note("cancel", now)
            self._give_up(self.open, now)
        return self.server_has(CAP_CANCEL)

    def abandon(self, result: TurnResult, abandoned: bool, now: float) -> None:
        """Say whether a later turn may cancel this one."""
        turn = self.open if self.open and self.open.result is result else self.queued.get(result)
        if turn:
            turn.abandoned = abandoned
            self.settle(now)

    def awaits(self, call_id: str) -> bool:
        """Return True if a call waits for its output, or False if its turn is over.

        Raises LocalProtocolError for a call that is unknown or has been answered.
        """
        if call_id not in self._calls and call_id not in self._expired:
            raise LocalProtocolError(f"no tool call {call_id!r} waits for an output")
        return call_id in self._calls

    def answered(self, output: ToolOutput, text: bytes, now: float) -> None:
        """Note that a call's output has been sent, as the JSON `text`."""
        assert self.open
        self.past.add_output(text)
        self._calls.remove(output.call_id)
        # The server reads our messages in order, and asks the model again after a round's last
        # output. The model's next reply therefore uses every update that we have sent so far.
        updated = self._shown_toolbox is not self.toolbox
        if updated and not self._calls and not has_more(self.open.result.tool_calls[-1]):
            self._shown_toolbox = self.toolbox
        self._channel.waiting_since = now

    def settle(self, now: float) -> None:
        """Send the next turn if the wire is free, or cancel an abandoned turn that blocks it."""
        channel = self._channel
        while self.queued and not channel.ending:
            if channel.state is IDLE and not channel.delivery.suspended:
                self._send(self.queued.popitem(last=False)[1], now)
            elif self.open and self.open.abandoned and not self._given_up:
                self.cancel(None, now)
            else:
                return

    def _send(self, turn: ClientTurn, now: float) -> None:
        channel, message, first_id = self._channel, turn.message, self._files.transfers.first_id
        if first_id:  # The session has been restored, perhaps by a server that can do less.
            if isinstance(message, UserMessage) and any(
                type(each) is int and each < first_id for each in message.attachments or ()
            ):
                # These ids belong to a session that the server has lost, so name the files.
                message = attrs.evolve(message, attachments=tuple(map(attach, turn.attachments)))
                turn.json = encode(message)
            try:
                self.require_caps(message)
            except LocalProtocolError as error:
                return turn.fail(error, now)
        self.open, self._given_up, channel.waiting_since = turn, False, now
        self._shown_toolbox = self.toolbox
        self._compacting = isinstance(message, SessionCompact)
        if isinstance(message, UserMessage):
            self.past.ask(message.content, turn.attachments)
        channel.note("send", now, turn.json)
        channel.send(message, turn.json)
        self._number = channel.delivery.confirmed + len(channel.delivery.kept) + len(channel.outbox)

    # The server's messages

    def receive(self, message: FromServer | ErrorMessage | Unknown, now: float) -> None:
        """Act on a message that the dispatcher has checked against the message table."""
        match message:
            case ToolCall():
                self._on_call(message, now)
            case AssistantChunk():
                self._on_chunk(message, now)
            case AssistantDone():
                self._on_done(message, now)
            case SessionReady():
                self.on_ready(message, now)
            case SessionMemo():
                self.model_has_memo = True
            case SessionResumed():
                self._channel.fail(Code.OUT_OF_ORDER, "session.resumed came unasked", now)
            case ErrorMessage() if message.ends == "turn":
                self._on_error(message, now)
            case _:
                # mypy fails on this line if a message of the server has no case above.
                self._on_notice(message, now)

    def on_ready(self, ready: SessionReady, now: float) -> None:
        """Begin the session, unless the server lacks a capability that our declare needs."""
        channel, first = self._channel, not self.ready
        try:
            self.ready = ready = self._declaration.accepted(ready)
        except LocalProtocolError as error:
            return channel.end(SessionEnd(str(error)), error, now)
        self._files.peer_takes_files = self.server_has(CAP_FILES)
        channel.resume_token = ready.resume_token
        resumable = self._declaration.asks_to_resume and self.server_has(CAP_RESUME)
        enabled = resumable and bool(ready.resume_token)
        if first:
            channel.start_counting(enabled)
            channel.events.append(ready)
        else:  # What is queued now is meant for the restored session, so it counts.
            channel.delivery.start((), enabled)

    def server_has(self, cap: str) -> bool:
        """Return whether the server has listed this capability."""
        return bool(self.ready and has_cap(self.ready.server_caps, cap))

    def _on_chunk(self, chunk: AssistantChunk, now: float) -> None:
        """Take a chunk that the fast path in `ClientSession.receive_messages` did not."""
        if self.open:
            self.open.add_chunk(chunk, now)
        elif self._channel.state is IDLE:
            chunk.content, chunk.thinking = mended(chunk.content), mended(chunk.thinking)
            self._channel.events.append(chunk)
        else:
            self.past.say(chunk.content)

    def _on_call(self, call: ToolCall, now: float) -> None:
        """Take a tool call, and expect its output unless its turn has been cancelled."""
        channel = self._channel
        if channel.state is IDLE:
            return channel.events.append(call)
        if call.call_id in self._calls:
            raise Malformed("tool.call: this `call_id` is already waiting")
        if len(self._calls) >= channel.limits.max_tools:
            raise channel.limits.exceeded("max_tools")
        self._calls.add(call.call_id)
        if turn := self.open:
            turn.add_call(call, self._shown_toolbox, now)
            self.past.say(turn.take_text())
        self.past.add_call(call.raw or "")
        if self._given_up:
            self._decline_calls(now)

    def _on_done(self, done: AssistantDone, now: float) -> None:
        """End the turn that is on the wire."""
        if self._compacting and done.compacted:
            self.past.compact(done.compacted)
        if self.open:
            self.open.finish(done, now)
        elif not self._given_up:
            self._channel.events.append(done)
        self._forget_turn()

    def _on_error(self, error: ErrorMessage, now: float) -> None:
        """Fail the turn that is on the wire."""
        if self._channel.state is DECLARED:  # With no turn to end, it answers our declare.
            return self._channel.on_error(error, now)
        if turn := self.open:
            turn.result.usage = error.usage or turn.result.usage
            details = error.model_code, error.status, error.retry_after
            failure = TurnError(error.code, error.message, turn.result, *details)
            if failure.overflowed and self.server_has(CAP_COMPACT) and not self._compacting:
                failure.message += "; session.compact() makes room in the conversation"
            turn.fail(failure, now, error)
        elif error.scope != "turn":
            self._channel.events.append(error)
        self._forget_turn(error)

    def _on_notice(self, notice: ErrorMessage | Unknown, now: float) -> None:
        """Take a message that ends nothing. An error may report a file that will not come."""
        if not (turn := self.open):
            return self._channel.events.append(notice)
        turn.put(notice)
        if turn.has_mailbox and not getattr(notice, "file", None):
            # It may answer an extension, whose sender need not be this turn's reader.
            self._channel.events.append(notice)
        if isinstance(notice, ErrorMessage) and (file := notice.file) and self._files.has_inbox:
            # A file that was offered has its transfer already, among the most recent ones.
            last = turn.result.transfers[-4 * self._channel.limits.max_transfers :]
            if file.transfer_id is None or all(t.transfer_id != file.transfer_id for t in last):
                error = TransferError(file.reason[:100], "the server could not send it")
                turn.add_file(self._files.transfers.missed(file.name, error, now), now)

    def on_limit(self, error: LimitExceeded, name: str | None, now: float) -> None:
        """End the session, since a client has no way to refuse a single message."""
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
            turn.check_file(transfer)

    def on_session_lost(self, now: float) -> None:
        """End the turn that was on the wire, or queue it again if that can do no harm.

        A server confirms a turn's message before it runs the model. So if ours is unconfirmed, then
        nothing has come of it, and it was most likely sent to a server that had already gone.
        """
        channel, turn = self._channel, self.open
        unheard = channel.delivery.enabled and channel.delivery.confirmed < self._number
        if turn and self._given_up:
            turn.finish(AssistantDone(finish_reason="cancelled"), now)
        elif turn and (unheard or self._compacting):
            self.queued[turn.result] = turn
            self.queued.move_to_end(turn.result, last=False)
        elif turn:
            error = ErrorMessage("session_lost", "the server lost the session in mid-turn", "turn")
            turn.fail(TurnError(error.code, error.message, turn.result), now, error)
        self._forget_turn(ErrorMessage(Code.NOT_POSSIBLE.value) if unheard else None)
        channel.state = IDLE

    def on_close(self, closed: Closed, now: float) -> None:
        """Fail the open turn and those that are queued, since the session has closed."""
        why = f": {closed.reason}" if closed.reason else ""
        error = closed.cause or ConnectionLost(f"the session ended in mid-turn{why}")
        turn, queued = self.open, list(self.queued.values())
        self.queued.clear()
        for each in filter(None, (turn, *queued)):
            each.fail(error, now)
        self._forget_turn()
        self._timeouts = None

    # Waiting and giving up

    def deadline(self) -> float | None:
        """Return when a turn's `timeout`, or the wait for the server, next runs out."""
        if self._timeouts:
            return earliest(self._timeouts.deadline(), self._silence_deadline())
        return self._silence_deadline()

    def on_deadline(self, now: float) -> None:
        """Act on `deadline`."""
        while self._timeouts and (turn := self._timeouts.pop_late(now)):
            self._time_out(turn, now)
        if (deadline := self._silence_deadline()) is not None and now >= deadline:
            self._on_silence(now)

    def _time_out(self, turn: ClientTurn, now: float) -> None:
        """Fail a turn at once, since the server may be slow to confirm a cancel, or unable to."""
        result = turn.result
        if turn is self.open:
            self.cancel(None, now)
        result.cancelled = True
        self.queued.pop(result, None)
        turn.time_out(now)
        if turn is self.open:
            self._leave_turn()
        for transfer in result.transfers:
            self._files.cancel(transfer, now, keep=True)

    def _silence_deadline(self) -> float | None:
        """Return when the server has been silent too long, or None if it is waiting for us."""
        channel = self._channel
        if channel.state is DECLARED:
            return channel.waiting_since + channel.limits.ready_timeout
        if (
            channel.state is TURN
            and (self.open or self.queued)
            and not (self._calls or self.paused or channel.delivery.suspended)
        ):
            return channel.waiting_since + channel.limits.silence_timeout
        return None

    def _on_silence(self, now: float) -> None:
        """Fail only the turn, since the WebSocket's pings will show whether the server is gone."""
        channel = self._channel
        limit = "ready_timeout" if channel.state is DECLARED else "silence_timeout"
        text = f"the server is silent: {channel.limits.exceeded(limit)}"
        if channel.state is DECLARED:
            return channel.end(SessionEnd(text), ConnectionLost(text), now)
        # If no turn is open, the next one has been waiting for the server to end a cancelled one.
        turn = self.open or self.queued.popitem(last=False)[1]
        if not self._given_up:
            self._give_up(turn, now)
        channel.waiting_since = now
        error = ErrorMessage(Code.LIMIT.value, text, "turn")
        turn.fail(TurnError(error.code, text, turn.result), now, error)
        self._leave_turn()

    def _give_up(self, turn: ClientTurn, now: float) -> None:
        self._given_up = True
        turn.cancel()
        if self.server_has(CAP_CANCEL):
            self._channel.send(TurnCancel())
        self._decline_calls(now)

    def _decline_calls(self, now: float) -> None:
        """Expire the open calls. A server that cannot cancel still waits, so it is sent errors."""
        if not self.server_has(CAP_CANCEL):
            for call_id in sorted(self._calls):
                self._channel.send(ToolOutput(call_id, "the user has cancelled this turn", True))
        self._expire_calls()
        self._channel.waiting_since = now

    def _leave_turn(self) -> None:
        """Stop giving messages to the open turn, though it may still be on the wire."""
        if turn := self.open:
            self.open = None
            if not self._compacting:
                self.past.say(turn.take_text())

    def _forget_turn(self, error: ErrorMessage | None = None) -> None:
        """Clear the state of the turn that has just ended on the wire."""
        if self.open or self._given_up:
            self._leave_turn()
            if not self._compacting:
                self.past.end_turn(error)
        self._given_up = self._compacting = False
        self._expire_calls()

    def _expire_calls(self) -> None:
        """Remember the unanswered calls, so that a late output is dropped and is not an error."""
        self._expired.update(dict.fromkeys(self._calls))
        self._calls.clear()
        while len(self._expired) > self._channel.limits.max_tools:
            del self._expired[next(iter(self._expired))]


class _Timeouts:
    """The turns that have a `timeout`, in a heap, since thousands of them may be queued."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, ClientTurn]] = []
        self._order = count()

    def add(self, turn: ClientTurn, deadline: float) -> None:
        """Give `turn` until `deadline`."""
        heapq.heappush(self._heap, (deadline, next(self._order), turn))

    def deadline(self) -> float | None:
        """Return the earliest deadline of a turn that has not settled."""
        heap = self._heap
        while heap and heap[0][2].settled:
            heapq.heappop(heap)
        return heap[0][0] if heap else None

    def pop_late(self, now: float) -> ClientTurn | None:
        """Remove and return a turn whose time has run out, if there is one."""
        deadline = self.deadline()
        return None if deadline is None or now < deadline else heapq.heappop(self._heap)[2]
