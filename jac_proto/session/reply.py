"""One run of the model: what it yields becomes chunks, calls and conversation items."""

from collections.abc import Iterable
from typing import Protocol

from jac_proto.budget import Hold
from jac_proto.errors import LimitExceeded, ModelError
from jac_proto.gateway.translator import Translator, broken_calls
from jac_proto.model import (
    ITEM_SIZE,
    Finish,
    Memo,
    ModelRequest,
    Output,
    SendFile,
    Thinking,
    ToolCall,
    ToolCallDelta,
    Usage,
    checked,
    checked_error,
)
from jac_proto.model.conversation import RelayedMemo
from jac_proto.responses.relay import RELAYED
from jac_proto.responses.response import JSONObject, Response
from jac_proto.session.channel import Channel
from jac_proto.session.chunks import ChunkWriter
from jac_proto.session.conversation import Conversation
from jac_proto.session.model_files import ModelFiles
from jac_proto.wire.codes import Code

_END: JSONObject = {}  # Stands for the model's end, which ends the items that no response has.


class Asker(Protocol):
    """The turn that wants a reply."""

    conversation: Conversation
    chunks: ChunkWriter
    files: ModelFiles
    usage: Usage

    def on_reply(self, reason: str, now: float) -> None:
        """The model has ended."""

    def fail(self, code: Code, error: Exception | str, now: float) -> None:
        """End with an `error`."""


class JacReply:
    """A `jac_proto.model.Reply` in a JAC turn."""

    def __init__(self, channel: Channel, turn: Asker, request: ModelRequest) -> None:
        self.request = request
        self.active = True
        self._turn = turn
        self._account = channel.account
        self._limits = channel.limits
        self._trace = channel.trace
        self._conversation = turn.conversation
        self._chunks = turn.chunks
        self._has_broken_calls = False
        self._previewed: dict[str, str] = {}
        self._reason = "stop"
        self._least_room = turn.conversation.room - channel.limits.max_output_size
        self._translator: Translator | None = None

    @property
    def again(self) -> bool:
        """Whether the model made only calls that cannot be read, and so is owed another try."""
        return self._reason == "stop" and self._has_broken_calls and not self._conversation.calls

    def add(self, output: Output, now: float) -> None:
        """Pass on one thing that the model yielded. Anything else raises LocalProtocolError."""
        if not self.active:
            return
        try:
            if self._translator and (token := self._translator.token(output)) is not None:
                output = token
            if type(output) is Thinking and type(output.text) is str:
                if self._trace:
                    self._trace.yielded(output, now)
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
        """The model has ended. Its tool calls go out now, as one round."""
        if self._translator:
            self.add(_END, now)
        if self.active:
            if self._trace:
                self._trace.add("finish", now)
            self._turn.on_reply(self._reason, now)

    def fail(self, error: str | ModelError, now: float) -> None:
        """The model has failed. The client sees `error`."""
        if self.active:
            error = checked_error(error)
            if self._trace:
                self._trace.failed(error, now)
            self._turn.fail(Code.MODEL_FAILED, error, now)

    def hold_request(self) -> Hold | None:
        """Count `request` against the budget, for a model that has not stopped."""
        if hold := self._account.hold():
            hold.force(self._limits.max_conversation_size - self._conversation.room)
        return hold

    def _translated(self, output: Output) -> Iterable[Output]:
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
            case SendFile():
                conversation.reserve(4 * ITEM_SIZE)  # Bounds the queue of a model that never stops.
                self._turn.files.add(output, now)
            case Usage():
                self._turn.usage += output
            case Finish():  # pragma: no branch
                self._reason = output.reason

    def _add_call(self, call: ToolCall) -> None:
        conversation = self._conversation
        if len(conversation.calls) >= self._limits.max_tools:
            raise self._limits.exceeded("max_tools")
        call_id = self._previewed.pop(call.call_id, None) or conversation.new_call_id(call.call_id)
        conversation.add_call(ToolCall(call.name, call.arguments, call_id))
