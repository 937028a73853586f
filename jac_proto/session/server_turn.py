"""One turn on the server, from the user's message to the message that ends it.

A `ServerTurn` asks the application for a reply, with a `ReplyWanted` event. Its `JacReply` turns
what the model yields into chunks (through `ChunkWriter`), file offers (through `ModelFiles`) and
items of the conversation. If the reply has tool calls, they go out together as a round when the
model ends, and the last output of that round asks for the next reply.

An open turn waits for one thing at a time: the model, a round's outputs, or the client's answers to
its file offers. However it ends, it passes through `ServerTurn.stop` exactly once.

A compaction is a turn too. Its replies are not sent and do not join the conversation. They go to a
`Summarizer`, which says what to ask next.
"""

from __future__ import annotations

from collections.abc import Iterable
from io import StringIO

import attrs

from jac_proto._support.access import AccessRecord
from jac_proto._support.budget import Hold
from jac_proto._support.jsontext import dumps
from jac_proto._support.surrogates import mended
from jac_proto.errors import LimitExceeded, ModelError, TransferError
from jac_proto.gateway.translator import Translator, broken_calls
from jac_proto.model import (
    ITEM_SIZE,
    Finish,
    Memo,
    Message,
    ModelRequest,
    Output,
    Reply,
    SendFile,
    Thinking,
    ToolCall,
    ToolCallDelta,
    ToolSpec,
    Usage,
    checked,
    checked_error,
)
from jac_proto.model.conversation import RelayedMemo
from jac_proto.model.meter import Meter, is_incomplete, size_of, text_size
from jac_proto.model.summary import whole_summary
from jac_proto.responses.relay import RELAYED
from jac_proto.responses.response import JSONObject, Response
from jac_proto.session.account import outcome_of
from jac_proto.session.channel import Channel
from jac_proto.session.compaction import Summarizer
from jac_proto.session.conversation import Conversation
from jac_proto.session.files import Files, MakeSource
from jac_proto.session.tool_messages import encode_call, result_of
from jac_proto.transfer.transfer import Transfer, explained
from jac_proto.wire.chunk import TYPE, Chunk, Delta, fragment
from jac_proto.wire.codes import CAP_FILES, Code
from jac_proto.wire.messages import (
    AssistantDone,
    Compacted,
    ErrorMessage,
    SessionMemo,
    SessionUsage,
    ToolOutput,
    UnsentFile,
)

_OUTCOMES = {"stop": "completed", "cancelled": "cancelled"}
# A client that rejects a file for one of these reasons already knows that it will not come.
_CLIENTS_REASONS = ("refused", "too_large", "no_space")
# A reply passes this to itself when the model ends, so that the translator gives what it still has.
_END: JSONObject = {}
_DONE_SIZE = 512  # An `assistant.done` takes at most this many bytes beside a summary.


@attrs.frozen
class ReplyWanted:
    """A server's event that asks for a run of the model.

    Run the model on `reply.request`, pass what it yields to `reply.add`, and end with
    `reply.finish` or `reply.fail`. Stop the model once `reply.active` is false.
    """

    reply: Reply
    """The request, and the place for the model's output."""


class ServerTurn:
    """Runs a turn's replies and rounds of tools. `context` is what each request starts from."""

    def __init__(
        self,
        channel: Channel,
        conversation: Conversation,
        context: ModelRequest,
        headers: dict[str, str],
        chunks: ChunkWriter,
        files: ModelFiles,
        compacts: bool,
        now: float,
    ) -> None:
        self.conversation = conversation
        self.compacts = compacts
        self.chunks = chunks
        self.files = files
        self.usage = Usage()
        # A compaction's requests are not the conversation, so the session must not keep them.
        self._meter = Meter(None if compacts else conversation.running_size)
        self.ended = False
        self._channel = channel
        self._context = context
        self._headers = headers
        self._started_at = now
        self._reason = "stop"
        self._rounds = 0
        self._reply: JacReply | None = None
        self._asked = False
        self._usage_sent = self.usage  # The part of `usage` that earlier rounds have reported.
        self._summarizer: Summarizer | None = None
        self._draft: Conversation | None = None  # This takes a compaction's open reply.
        channel.waiting_since = now

    def on_reply(self, reason: str, now: float) -> None:
        """Act on the model's end: send its calls, ask it again, or prepare to end the turn."""
        channel, conversation, self._reason = self._channel, self.conversation, reason
        if self._summarizer and self._draft:
            return self._on_summary(self._summarizer, self._draft, now)
        # A reply that was cut short may lack some of its calls, so none of them is run.
        calls = conversation.calls if reason == "stop" else ()
        again = bool(self._reply and self._reply.needs_retry)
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
        usage = None if self.usage is self._usage_sent else self.usage - self._usage_sent
        self._usage_sent = self.usage
        for call in calls:
            channel.send(call, encode_call(call, call is not calls[-1], usage))
            usage = None
        self.settle(now)

    def answer(self, output: ToolOutput, now: float) -> None:
        """Take the output of a call that waits for one. Raises LimitExceeded."""
        self.conversation.answer(result_of(output))
        self._channel.waiting_since = now
        if all(self.conversation.round.values()):
            self.conversation.end_round()
            self._ask_model(now)

    def settle(self, now: float) -> None:
        """Ask the model if that has not happened yet, or end the turn if it waits for nothing."""
        if not self._asked:
            self._asked = True
            if self.compacts and not self.conversation.items:
                return self.done("stop", now)
            if self.compacts:
                self._summarizer = Summarizer(self.conversation.items)
            self._ask_model(now)
        elif not (self._reply or self.conversation.round) and self.files.settled():
            self.done(self._reason, now)

    def done(self, reason: str, now: float, compacted: Compacted | None = None) -> None:
        """End the turn with `assistant.done`."""
        self.chunks.send_withheld(now)
        first = self.chunks.first_at
        stats = {
            "duration_ms": round((now - self._started_at) * 1000),
            "first_chunk_ms": None if first is None else round((first - self._started_at) * 1000),
            "chunks": self.chunks.count,
            "tool_rounds": self._rounds,
        }
        self.stop(_OUTCOMES.get(reason, "incomplete"), now)
        total = SessionUsage(self.conversation.total_tokens)
        self._channel.send(AssistantDone(self.usage, stats, total, reason, compacted))
        self._channel.end_if_idle(now)

    def fail(self, code: Code, error: Exception | str, now: float) -> None:
        """End the turn with an `error`.

        If the model rejected its input, that input is withdrawn, since it would fail every later
        turn too. A compaction asks again with less instead.
        """
        rejected = isinstance(error, ModelError) and error.rejects_input
        if rejected and self._summarizer and self._summarizer.shrink():
            self._stop_model()
            return self._ask_model(now)
        message = ErrorMessage(code.value, str(error)[:2000], "turn", self.usage)
        if isinstance(error, ModelError):
            model_code = None if error.code is None else str(error.code)[:200]
            withdrawn = (rejected and not self.compacts) or None
            message = attrs.evolve(message, model_code=model_code, withdrawn=withdrawn)
            message = attrs.evolve(message, status=error.status, retry_after=error.retry_after)
        elif code is Code.LIMIT and self._reply:  # The reply is what was too large.
            message = attrs.evolve(message, withdrawn=False)
        self.stop(outcome_of(code, error), now, message)
        self._channel.send(message)
        self._channel.end_if_idle(now)

    def stop(self, outcome: str, now: float, error: ErrorMessage | None = None) -> None:
        """End the turn without telling the client. The conversation keeps its finished part."""
        self.ended = True
        self._stop_model(outcome)
        if not self.compacts:
            self.conversation.end_turn(error)
        self._channel.delivery.acknowledge()  # It shares a write with the turn's last message.
        self.conversation.total_tokens += self.usage.input_tokens + self.usage.output_tokens
        self.files.stop()
        seconds = now - self._started_at
        context = self._context
        record = AccessRecord(
            "turn", context.user, outcome, seconds, context.model, id=context.session_id
        )
        record.request_id = context.request_id
        self._channel.account.turn_ended(record, self._meter, self.usage)

    def _ask_model(self, now: float) -> None:
        channel, conversation, chunks = self._channel, self.conversation, self.chunks
        if self._summarizer:
            items, tools = self._summarizer.conversation(), tuple[ToolSpec, ...]()
            self._draft = conversation = Conversation(channel.limits, channel.account)
            chunks = _NoChunks(channel, None)
        else:
            items, tools = tuple(conversation.so_far()), tuple(conversation.tools.values())
        request = attrs.evolve(
            self._context, conversation=items, tools=tools, headers=self._headers
        )
        self._reply = JacReply(channel, self, request, conversation, chunks)
        channel.events.append(ReplyWanted(self._reply))
        channel.waiting_since = now

    def _on_summary(self, summarizer: Summarizer, draft: Conversation, now: float) -> None:
        """Ask for the next part's summary, or compact the conversation after the last."""
        text = "".join([item.text for item in draft.so_far() if isinstance(item, Message)])
        try:
            finished = summarizer.take(whole_summary(text, self._reason == "stop"))
            if finished:
                compacted = Compacted(text, summarizer.kept_turns)
                if len(dumps(text)) + _DONE_SIZE > self._channel.limits.max_message_size:
                    raise self._channel.limits.exceeded("max_message_size")
                self.conversation.compact(compacted)
        except ModelError as error:
            return self.fail(Code.MODEL_FAILED, error, now)
        except LimitExceeded as error:
            return self.fail(Code.LIMIT, error, now)
        if finished:
            return self.done("stop", now, compacted)
        self._stop_model()
        self._ask_model(now)

    def _stop_model(self, outcome: str = "completed") -> None:
        if self._reply:
            self._reply.count(self._meter, outcome)
            self._reply.active, self._reply = False, None
        if self._draft:
            self._draft.release()


class JacReply:
    """The `jac_proto.model.Reply` for one run of the model, into `conversation` and `chunks`."""

    def __init__(
        self,
        channel: Channel,
        turn: ServerTurn,
        request: ModelRequest,
        conversation: Conversation,
        chunks: ChunkWriter,
    ) -> None:
        self.request = request
        self.active = True
        self._turn = turn
        self._channel = channel
        self._limits = channel.limits
        self._trace = channel.trace
        self._conversation = conversation
        self._chunks = chunks
        self._has_broken_calls = False
        # This maps the model's id for a previewed call to the id that the client was shown.
        self._previewed: dict[str, str] = {}
        self._reason = "stop"
        # The reply has reached `max_output_size` when the conversation's room falls below this.
        self._least_room = conversation.room - channel.limits.max_output_size
        self._translator: Translator | None = None
        self._usage: Usage | None = None
        self._thinking_size = 0
        # A reply whose calls were unreadable stays open, and the next one carries on from it.
        self._earlier_size = size_of(conversation.reply_so_far())

    @property
    def needs_retry(self) -> bool:
        """Whether all of the model's calls were unreadable, so that it should be asked again."""
        return self._reason == "stop" and self._has_broken_calls and not self._conversation.calls

    def add(self, output: Output, now: float) -> None:
        """Pass on one thing that the model yielded. Raises LocalProtocolError for a wrong type.

        Text and thinking are handled here and not in `_add_other`, to save a call for each token.
        """
        if not self.active:
            return
        try:
            if self._translator and (token := self._translator.token(output)) is not None:
                output = token
            if type(output) is Thinking and type(output.text) is str:
                if self._trace:
                    self._trace.yielded(output, now)
                self._thinking_size += text_size(output.text)
                self._chunks.think(output.text, now)
            elif type(output) is ToolCallDelta and not self._translator:
                self._add_other(output, now)
            elif type(output) is not str:
                for plain in self._translated(output):
                    self._add_other(plain, now)
            elif output:
                if self._trace:
                    self._trace.extend("text", now, output)
                self._conversation.say(output)
                self._chunks.text(output, now)
            if self._conversation.room < self._least_room and self.active:
                raise self._limits.exceeded("max_output_size")
        except LimitExceeded as error:
            self._turn.fail(Code.LIMIT, error, now)
        except ModelError as error:
            self.fail(error, now)

    def finish(self, now: float) -> None:
        """End the reply. Its tool calls go out now, as one round."""
        if self._translator:
            self.add(_END, now)
        if self.active:
            if self._trace:
                self._trace.add("finish", now)
            self._turn.on_reply(self._reason, now)

    def fail(self, error: str | ModelError, now: float) -> None:
        """End the turn because the model has failed. The client sees `error`."""
        if self.active:
            error = checked_error(error)
            if self._trace:
                self._trace.failed(error, now)
            self._turn.fail(Code.MODEL_FAILED, error, now)

    def hold_request(self) -> Hold | None:
        """Reserve memory for `request`, which a model that has not stopped keeps alive."""
        if reservation := self._channel.account.new_reservation():
            reservation.force(self._limits.max_conversation_size - self._turn.conversation.room)
        return reservation

    def count(self, meter: Meter, outcome: str) -> None:
        """Tell `meter` which model ran, and have it estimate this reply if no usage has come."""
        meter.model = (self._translator and self._translator.model) or meter.model
        if is_incomplete(self._usage, outcome):
            said = size_of(self._conversation.reply_so_far()) - self._earlier_size
            meter.estimate(self.request, said + self._thinking_size, outcome, self._usage)

    def _translated(self, output: Output) -> Iterable[Output]:
        """Return `output` as plain outputs. A Responses event or item may give several or none."""
        if not self._translator:
            if not isinstance(output, RELAYED):
                return [output]
            self._translator = Translator(self.request, self._limits)
        if output is _END:
            return self._translator.finish(whole=self._reason == "stop")
        return self._translator.outputs(output)

    def _add_other(self, output: Output, now: float) -> None:
        output = checked(output, self._limits)
        if type(output) in (str, Thinking) or not self.active:
            return self.add(output, now)
        conversation = self._conversation
        if self._trace:
            self._trace.yielded(output, now)
        if type(output) is ToolCallDelta:
            if (wanted := output.call_id) and wanted not in self._previewed:
                self._previewed[wanted] = conversation.new_call_id(wanted)
            return self._chunks.preview(output, self._previewed[wanted] if wanted else None, now)
        match output:
            case ToolCall():
                self._add_call(output)
            case RelayedMemo():
                # The gateway looks for a relayed reply's calls straight after its memo.
                conversation.add(output, with_calls=bool(Response(output=output.items).calls))
                for item in broken_calls(output):
                    conversation.add(item)
                self._has_broken_calls = bool(output.answers)
            case Memo():
                conversation.add(output)
                if self._channel.delivery.enabled and not (
                    conversation.has_memo or self._turn.compacts
                ):
                    conversation.has_memo = True
                    self._channel.send(SessionMemo())
            case SendFile() if self._turn.compacts:
                pass  # A compaction's replies are not sent.
            case SendFile():
                # A queued file takes room, so that a model cannot queue files without end.
                conversation.reserve(4 * ITEM_SIZE)
                self._turn.files.add(output, now)
            case Usage():
                self._turn.usage += output
                self._usage = self._usage + output if self._usage else output
            case Finish():  # pragma: no branch
                self._reason = output.reason

    def _add_call(self, call: ToolCall) -> None:
        conversation = self._conversation
        if len(conversation.calls) >= self._limits.max_tools:
            raise self._limits.exceeded("max_tools")
        call_id = self._previewed.pop(call.call_id, None) or conversation.new_call_id(call.call_id)
        conversation.add_call(ToolCall(call.name, call.arguments, call_id))


class ChunkWriter:
    """Numbers a turn's chunks, splits long texts, and sends the thinking that `expose` allows."""

    def __init__(self, channel: Channel, expose: str | None) -> None:
        self.count = 0
        self.first_at: float | None = None
        self._channel = channel
        self._expose = expose
        self._count_at_last_check = 0
        self._withheld = StringIO()
        # JSON takes up to twelve bytes for a character, as two escaped surrogates.
        self._longest = max(1, (channel.limits.max_message_size - ITEM_SIZE) // 12)

    def text(self, text: str, now: float, thinking: bool = False) -> None:
        """Queue text, in several chunks if one message could not hold it."""
        if len(text) <= self._longest:
            return self._send(Delta(None, text) if thinking else Delta(text), now)
        for start in range(0, len(text), self._longest):
            self.text(text[start : start + self._longest], now, thinking)

    def preview(self, delta: ToolCallDelta, call_id: str | None, now: float) -> None:
        """Queue a fragment of a tool call, in several chunks if one could not hold it."""
        text, step = delta.arguments, self._longest
        self._send(fragment(delta.index, text[:step], delta.name, call_id), now)
        for start in range(step, len(text), step):
            self._send(fragment(delta.index, text[start : start + step]), now)

    def think(self, text: str, now: float) -> None:
        """Send thinking, withhold it or drop it, as `expose` says. Raises LimitExceeded."""
        if self._expose == "always" and text:
            self.text(text, now, thinking=True)
        elif self._expose == "on_done":
            if self._withheld.tell() + len(text) > self._channel.limits.max_output_size:
                raise self._channel.limits.exceeded("max_output_size")
            self._withheld.write(text)

    def send_withheld(self, now: float) -> None:
        """Send the thinking that was withheld until the end of the turn."""
        if self._withheld.tell():
            self.text(mended(self._withheld.getvalue()), now, thinking=True)

    def keep_alive(self) -> None:
        """Send an empty chunk if none has gone out since the last call, so the client waits on."""
        waiting = self._channel.outbox or self._channel.delivery.suspended
        if self.count == self._count_at_last_check and not waiting:
            self.count += 1
            self._channel.outbox.append(dumps(Chunk(TYPE, self.count, Delta())))
        self._count_at_last_check = self.count

    def _send(self, delta: Delta, now: float) -> None:
        if self.first_at is None:
            self.first_at = now
        self.count += 1
        self._channel.outbox.append(dumps(Chunk(TYPE, self.count, delta)))


class _NoChunks(ChunkWriter):
    """Takes the replies of a compaction, which the client is not sent."""

    def _send(self, delta: Delta, now: float) -> None:
        pass


class ModelFiles:
    """The files that a model sends in one turn.

    A client counts a file as part of a turn only if its last offer comes within that turn. So the
    turn stays open until each file has been accepted or has failed, and no file is offered again
    afterwards.
    """

    def __init__(self, channel: Channel, files: Files, make_source: MakeSource) -> None:
        self._channel = channel
        self._files = files
        self._make_source = make_source
        self._waiting: dict[Transfer, None] = {}

    def add(self, file: SendFile, now: float) -> None:
        """Queue a file, or report it as undelivered if the client takes no files."""
        source = self._make_source(self._channel.account.user, file)
        self._channel.note("file", now, source.name, source.mime, True)
        if self._files.peer_takes_files:
            self._waiting[self._files.add(source, now)] = None
        else:
            why = TransferError("refused", f"the client does not list {CAP_FILES}")
            self._report(source.name, None, why)

    def settled(self) -> bool:
        """Return whether every file has been accepted or has failed, so that the turn may end."""
        transfers, waiting = self._files.transfers, self._waiting
        while waiting and transfers.offer_stands(last := next(reversed(waiting))):
            transfers.no_retry(last)
            del waiting[last]
        return not waiting

    def on_failed(self, transfer: Transfer, error: TransferError) -> None:
        """Report a failed file to the client, which may never have seen an offer of it."""
        rejected = transfer.transfer_id is not None and error.reason in _CLIENTS_REASONS
        if transfer in self._waiting and not rejected:
            self._report(transfer.name, transfer.transfer_id, error)

    def stop(self) -> None:
        """Interrupt and report each file that is not yet accepted, since the turn is over."""
        transfers, waiting, self._waiting = self._files.transfers, self._waiting, {}
        for transfer in waiting:
            if transfers.offer_stands(transfer):
                transfers.no_retry(transfer)
            else:
                transfers.stop(transfer, "interrupted")
                self._report(transfer.name, transfer.transfer_id, explained("interrupted"))

    def _report(self, name: str, transfer_id: int | None, error: TransferError) -> None:
        # Other details may name a path on the server, which the client must not learn.
        why = error.detail if error.reason == "refused" else error.reason
        text = f"the file {name[:200]!r} could not be offered: {why}"
        file = UnsentFile(name[:1000], error.reason, transfer_id)
        self._channel.send(ErrorMessage(Code.NOT_POSSIBLE.value, text, "message", file=file))
