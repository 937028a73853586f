"""One turn on the server: replies, rounds of tools, and its one ending."""

from __future__ import annotations

from typing import TYPE_CHECKING

import attrs

from jac_proto.jsontext import as_text, join_text
from jac_proto.model import Reply, SendFile, ToolCall, ToolCallDelta, ToolResult, Usage
from jac_proto.session.conversation import ITEM_SIZE, weigh
from jac_proto.session.reply import JacReply
from jac_proto.transfer.transfer import Transfer
from jac_proto.wire.chunk import Delta, encode_chunk, fragment
from jac_proto.wire.codes import Code
from jac_proto.wire.messages import AssistantDone, ErrorMessage, SessionUsage, ToolOutput

if TYPE_CHECKING:
    from jac_proto.session.server import ServerSession


@attrs.frozen
class ReplyWanted:
    """Run the model on `reply.request`, and pass what it yields to `reply`."""

    reply: Reply


class Turn:
    """Lives from a `user.message` to the `assistant.done` or `error` that answers it."""

    def __init__(self, session: ServerSession, expose: str | None, now: float) -> None:
        self.limits = session.limits
        self.conversation = session._conversation
        self.trace = session._trace
        self.usage = Usage()
        self.finish_reason = "stop"
        self.round: dict[str, ToolResult | None] = {}
        self._session = session
        self._expose = expose
        self._started_at = now
        self._first_chunk_at: float | None = None
        self._seq = 0
        self._rounds = 0
        self._unanswered = 0
        self._withheld: list[str] = []
        self._withheld_size = 0
        self._unoffered: dict[Transfer, None] = {}
        # JSON takes up to twelve bytes for a character, as two escaped surrogates.
        self._longest_text = max(1, (self.limits.max_message_size - ITEM_SIZE) // 12)
        self._reply: JacReply | None = None

    def ask_model(self) -> None:
        """Want a reply to the conversation as it stands."""
        self._reply = JacReply(self, self._session._request())
        self._session._events.append(ReplyWanted(self._reply))

    # From the reply

    def send_chunk(self, delta: Delta, now: float) -> None:
        """Number a chunk and queue it."""
        if not self._seq:
            self._first_chunk_at = now
        self._seq += 1
        self._session._outbox.append(encode_chunk(self._seq, delta))

    def send_text(self, text: str, thinking: bool, now: float) -> None:
        """Queue text, in several chunks if one message could not hold it."""
        if len(text) <= self._longest_text:
            return self.send_chunk(Delta(None, text) if thinking else Delta(text), now)
        for start in range(0, len(text), self._longest_text):
            self.send_text(text[start : start + self._longest_text], thinking, now)

    def send_preview(self, delta: ToolCallDelta, call_id: str | None, now: float) -> None:
        """Queue a fragment of a tool call, in several chunks if one could not hold it."""
        text, step = delta.arguments, self._longest_text
        self.send_chunk(fragment(attrs.evolve(delta, arguments=text[:step]), call_id), now)
        for start in range(step, len(text), step):
            more = ToolCallDelta(delta.index, text[start : start + step])
            self.send_chunk(fragment(more, None), now)

    def think(self, text: str, now: float) -> None:
        """Send, keep or drop reasoning, as `expose` says. Raises LimitExceeded."""
        if self._expose == "always" and text:
            self.send_text(text, True, now)
        elif self._expose == "on_done" and text:
            self._withheld_size += len(text)
            if self._withheld_size > self.limits.max_output_size:
                raise self.limits.exceeded("max_output_size")
            self._withheld.append(text)

    def send_file(self, file: SendFile, now: float) -> None:
        """Queue a file. The turn will not be done before its last offer."""
        if transfer := self._session._send_model_file(file, now):
            self._unoffered[transfer] = None

    def reply_finished(self, calls: list[ToolCall], now: float) -> None:
        """Start a round of tools, or head for the end."""
        if self.finish_reason != "stop":
            calls = []  # A reply that was cut short may have meant more of them.
        if calls and self._rounds >= (most := self.limits.max_tool_rounds):
            return self.fail(Code.TOOL_LOOP_TOO_DEEP, f"the tool loop went past {most} rounds", now)
        self._close_reply(with_calls=bool(calls))
        self._rounds += bool(calls)
        self._unanswered = len(calls)
        self._session._waiting_since = now
        for call in calls:
            self.round[call.call_id] = None
            self.conversation.call_ids[call.call_id] = True
            self._session._move_turn("tool.call")
            self._session._send(call)
        self._session._settle(now)

    # From the session

    def answer(self, output: ToolOutput, now: float) -> None:
        """Take the output of a call that waits for one. Raises LimitExceeded."""
        text = as_text(output.output)
        self.conversation.reserve(weigh(text))
        self.round[output.call_id] = ToolResult(output.call_id, text, bool(output.is_error))
        self._session._waiting_since = now
        self._unanswered -= 1
        if not self._unanswered:
            self._session._move_turn("last tool.output")
            self._close_round()
            self.ask_model()

    def waits_for(self, transfer: Transfer) -> bool:
        """Whether `transfer` is a file of this turn that was never offered."""
        return transfer.transfer_id is None and transfer in self._unoffered

    def settle(self, now: float) -> None:
        """Be done, if the model has ended and nothing is left to wait for."""
        files = self._unoffered
        while files and ((last := next(reversed(files)))._offer_stands or last.ended):
            files.popitem()
        if not (self._reply or self.round or files):
            self.done(self.finish_reason, now)

    def done(self, reason: str, now: float) -> None:
        """End with `assistant.done`."""
        if self._withheld:
            self.send_text(join_text(self._withheld), True, now)
        first = self._first_chunk_at
        stats = {
            "duration_ms": round((now - self._started_at) * 1000),
            "first_chunk_ms": None if first is None else round((first - self._started_at) * 1000),
            "chunks": self._seq,
            "tool_rounds": self._rounds,
        }
        self._session._move_turn("assistant.done")
        total = self.stop(now)
        self._session._send(AssistantDone(self.usage, stats, SessionUsage(total), reason))

    def fail(self, code: Code, text: str, now: float) -> None:
        """End with an `error`."""
        self._session._move_turn("error")
        self.stop(now)
        self._session._send(ErrorMessage(code.value, text[:2000], "turn", self.usage))
        self._session._settle(now)

    def stop(self, now: float) -> int:
        """Keep the finished part, drop the rest, and return the session's tokens."""
        self._close_reply(with_calls=False)
        self._close_round()
        for transfer in self._unoffered:
            if transfer.transfer_id is None:
                self._session._files.stop(transfer, "interrupted")
        return self._session._forget_turn(self.usage)

    def _close_reply(self, with_calls: bool) -> None:
        if self._reply:
            self._reply._close(with_calls)
            self._reply = None

    def _close_round(self) -> None:
        # Models expect an answer to every call, so one that got none is marked as such.
        self.conversation.items += [
            result or ToolResult(call_id, "the turn ended before this call was answered", True)
            for call_id, result in self.round.items()
        ]
        self.round = {}
