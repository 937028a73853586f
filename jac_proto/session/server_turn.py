"""One turn on the server: replies, rounds of tools, and its one ending."""

import attrs

from jac_proto.errors import ModelError
from jac_proto.model import ModelRequest, Reply, Usage
from jac_proto.session.account import outcome_of
from jac_proto.session.channel import Channel
from jac_proto.session.chunks import ChunkWriter
from jac_proto.session.conversation import Conversation
from jac_proto.session.model_files import ModelFiles
from jac_proto.session.reply import JacReply
from jac_proto.session.tool_messages import encode_call, result_of
from jac_proto.wire.codes import Code
from jac_proto.wire.messages import AssistantDone, ErrorMessage, SessionUsage, ToolOutput

_OUTCOMES = {"stop": "completed", "cancelled": "cancelled"}


@attrs.frozen
class ReplyWanted:
    """Run the model on `reply.request`, and pass what it yields to `reply`."""

    reply: Reply


class ServerTurn:
    """Lives from a `user.message` to the `assistant.done` or `error` that answers it."""

    def __init__(
        self,
        channel: Channel,
        conversation: Conversation,
        context: ModelRequest,
        headers: dict[str, str],
        chunks: ChunkWriter,
        files: ModelFiles,
        now: float,
    ) -> None:
        self.conversation = conversation
        self.chunks = chunks
        self.files = files
        self.usage = Usage()
        self.ended = False
        self._channel = channel
        self._context = context
        self._headers = headers
        self._started_at = now
        self._reason = "stop"
        self._rounds = 0
        self._reply: JacReply | None = None
        self._asked = False
        channel.waiting_since = now

    def on_reply(self, reason: str, now: float) -> None:
        """The model has ended: start a round of tools, or head for the end."""
        channel, conversation, self._reason = self._channel, self.conversation, reason
        # A reply that was cut short may have meant more calls than it made.
        calls = conversation.calls if reason == "stop" else ()
        again = bool(self._reply and self._reply.again)
        if (calls or again) and self._rounds >= (most := channel.limits.max_tool_rounds):
            return self.fail(Code.TOOL_LOOP_TOO_DEEP, f"the tool loop went past {most} rounds", now)
        self._stop_model()
        if calls:
            conversation.start_round()
        else:
            conversation.end_reply()
        self._rounds += bool(calls) or again
        if again:
            return self._ask_model(now)
        channel.waiting_since = now
        for call in calls:
            channel.send(call, encode_call(call, more=call is not calls[-1]))
        self.settle(now)

    def answer(self, output: ToolOutput, now: float) -> None:
        """Take the output of a call that waits for one. Raises LimitExceeded."""
        self.conversation.answer(result_of(output))
        self._channel.waiting_since = now
        if all(self.conversation.round.values()):
            self.conversation.end_round()
            self._ask_model(now)

    def settle(self, now: float) -> None:
        """Ask the model for the first time, or be done if nothing is left to wait for."""
        if not self._asked:
            self._asked = True
            self._ask_model(now)
        elif not (self._reply or self.conversation.round) and self.files.settled():
            self.done(self._reason, now)

    def done(self, reason: str, now: float) -> None:
        """End with `assistant.done`."""
        self.chunks.release(now)
        first = self.chunks.first_at
        stats = {
            "duration_ms": round((now - self._started_at) * 1000),
            "first_chunk_ms": None if first is None else round((first - self._started_at) * 1000),
            "chunks": self.chunks.count,
            "tool_rounds": self._rounds,
        }
        self.stop(_OUTCOMES.get(reason, "incomplete"), now)
        total = SessionUsage(self.conversation.total_tokens)
        self._channel.send(AssistantDone(self.usage, stats, total, reason))
        self._channel.end_if_idle(now)

    def fail(self, code: Code, error: Exception | str, now: float) -> None:
        """End with an `error`. Input that the model rejects would fail every later turn too."""
        message = ErrorMessage(code.value, str(error)[:2000], "turn", self.usage)
        if isinstance(error, ModelError):
            model_code = None if error.code is None else str(error.code)[:200]
            withdrawn = error.rejects_input or None
            message = attrs.evolve(message, model_code=model_code, withdrawn=withdrawn)
        elif code is Code.LIMIT and self._reply:  # The reply is what was too large.
            message = attrs.evolve(message, withdrawn=False)
        self.stop(outcome_of(code, error), now, message)
        self._channel.send(message)
        self._channel.end_if_idle(now)

    def stop(self, outcome: str, now: float, error: ErrorMessage | None = None) -> None:
        """Keep the finished part, and drop the rest."""
        self.ended = True
        self._stop_model()
        self.conversation.end_turn(error)
        self.conversation.total_tokens += self.usage.input_tokens + self.usage.output_tokens
        self.files.stop()
        seconds = now - self._started_at
        self._channel.account.turn_ended(outcome, seconds, self._context.model, self.usage)

    def _ask_model(self, now: float) -> None:
        items, tools = tuple(self.conversation.so_far()), tuple(self.conversation.tools.values())
        request = attrs.evolve(
            self._context, conversation=items, tools=tools, headers=self._headers
        )
        self._reply = JacReply(self._channel, self, request)
        self._channel.events.append(ReplyWanted(self._reply))
        self._channel.waiting_since = now

    def _stop_model(self) -> None:
        if self._reply:
            self._reply.active, self._reply = False, None
