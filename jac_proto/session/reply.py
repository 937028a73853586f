"""One run of the model: what it yields becomes chunks, calls and conversation items."""

from __future__ import annotations

from io import StringIO
from typing import TYPE_CHECKING

from jac_proto.errors import LimitExceeded, LocalProtocolError, ModelError
from jac_proto.jsontext import dumps_exact, join_text, loads
from jac_proto.model import (
    Finish,
    Item,
    Memo,
    Message,
    ModelRequest,
    Output,
    SendFile,
    Thinking,
    ToolCall,
    ToolCallDelta,
    Usage,
)
from jac_proto.session.conversation import ITEM_SIZE, weigh
from jac_proto.wire.codes import Code

if TYPE_CHECKING:
    from jac_proto.session.turn import Turn


class JacReply:
    """A `jac_proto.model.Reply` in a JAC turn."""

    def __init__(self, turn: Turn, request: ModelRequest) -> None:
        self.request = request
        self.active = True
        self._turn = turn
        self._conversation = turn.conversation
        self._trace = turn.trace
        self._text = StringIO()  # A list of short pieces would take many times their size.
        self._items: list[Item] = []
        self._calls: list[ToolCall] = []
        self._previewed: dict[str, str] = {}

    def add(self, output: Output, now: float) -> None:
        """Pass on one thing that the model yielded. Anything else raises LocalProtocolError."""
        if not self.active:
            return
        try:
            if not isinstance(output, str):
                self._add_other(output, now)
            elif output:
                if self._trace:
                    self._trace.extend("text", now, output)
                self._conversation.reserve(len(output))
                self._text.write(output)
                self._turn.send_text(output, False, now)
        except LimitExceeded as error:
            self._turn.fail(Code.LIMIT, str(error), now)

    def finish(self, now: float) -> None:
        """The model has ended. Its tool calls go out now, as one round."""
        if self.active:
            if self._trace:
                self._trace.add("finish", now)
            self._turn.reply_finished(self._calls, now)

    def fail(self, error: str | ModelError, now: float) -> None:
        """The model has failed. The client sees `error`."""
        message = str(error)
        if self.active:
            if self._trace:
                self._trace.add("fail", now, message)
            self._turn.fail(Code.MODEL_FAILED, message, now)

    def _add_other(self, output: Output, now: float) -> None:
        turn, conversation = self._turn, self._conversation
        if self._trace:
            self._trace.yielded(output, now)
        match output:
            case Thinking():
                turn.think(output.text, now)
            case ToolCallDelta():
                if (wanted := output.call_id) and wanted not in self._previewed:
                    self._previewed[wanted] = conversation.new_call_id(wanted)
                turn.send_preview(output, self._previewed.get(wanted or ""), now)
            case ToolCall():
                self._add_call(output)
            case Memo():
                conversation.reserve(weigh(output.data))
                self._end_text()
                self._items.append(output)
            case SendFile():
                turn.send_file(output, now)
            case Usage():
                turn.usage += output
            case Finish():
                turn.finish_reason = output.reason
            case _:
                raise LocalProtocolError(f"a model cannot yield {type(output).__name__}")

    def _add_call(self, call: ToolCall) -> None:
        limits, conversation = self._turn.limits, self._conversation
        if not isinstance(call.arguments, dict):
            raise LocalProtocolError(f"the arguments for {call.name} must be a dict")
        try:
            text = dumps_exact(call)
        except ValueError as error:
            raise LocalProtocolError(f"the arguments for {call.name}: {error}") from None
        if len(text) + ITEM_SIZE > limits.max_message_size:
            raise limits.exceeded("max_message_size")
        if len(self._calls) >= limits.max_tools:
            raise limits.exceeded("max_tools")
        arguments = loads(text, limits)["arguments"]  # A copy: the call goes out only later.
        conversation.reserve(weigh(call) + 2 * ITEM_SIZE)
        call_id = self._previewed.pop(call.call_id, None) or conversation.new_call_id(call.call_id)
        self._calls.append(ToolCall(call.name, arguments, call_id))
        self._end_text()
        self._items.append(self._calls[-1])

    def _end_text(self) -> None:
        if counted := self._text.tell():
            text, self._text = join_text([self._text.getvalue()]), StringIO()
            self._conversation.room -= weigh(text) - counted
            self._items.append(Message("assistant", (text,)))

    def _close(self, with_calls: bool) -> None:
        """Move what was said into the conversation. Calls that never went out are left out."""
        self.active = False
        self._end_text()
        self._conversation.items += [
            item for item in self._items if with_calls or not isinstance(item, ToolCall)
        ]
