"""Takes what a model yields and makes one response of it."""

from copy import deepcopy
from typing import Any

from jac_proto import jsontext
from jac_proto.errors import LocalProtocolError, ModelError
from jac_proto.http.exchange import Answer, Headers
from jac_proto.limits import KIB
from jac_proto.model import (
    Finish,
    Memo,
    Message,
    ModelRequest,
    Output,
    SendFile,
    Thinking,
    ToolCall,
    ToolCallDelta,
    Usage,
    weigh,
)
from jac_proto.responses.server.request import Order
from jac_proto.responses.server.shared import Shared
from jac_proto.responses.server.writer import ANSWER, THINKING, TextKind, Writer

_EVENT_SIZE = 200  # About what an event adds to its text.
_BATCH_SIZE = 128 * KIB
_FINAL = ((b"x-should-retry", b"false"),)  # Clients repeat a request after a 500 unless told.


class ResponseReply:
    """The `jac_proto.model.Reply` to one request. Run the model on `request` and feed it here."""

    def __init__(self, site: Shared, order: Order, answer: Answer) -> None:
        self.request: ModelRequest = order.request
        self.active = True
        self.unwritten = 0
        """About how many bytes `flush` will write."""
        self._site = site
        self._answer = answer
        self._turn = order.turn
        self._store = order.store
        self._show_thinking = order.settings["reasoning"] is not None
        self._writer = Writer(answer, order.turn.id, order.settings, order.stream, order.store)
        self._open: TextKind | None = None
        self._text = bytearray()
        self._deltas: list[str] = []
        self._size = 0
        self._calls = 0
        self._call_ids: set[str] | None = None
        self._usage = Usage()
        self._cut_by: str | None = None

    def add(self, output: Output, now: float) -> None:
        """Pass on one thing that the model yielded. Anything else raises LocalProtocolError."""
        if type(output) is str and self._open is ANSWER:
            self._add_delta(output, now)
        elif self.active:
            self._add(output, now)

    def finish(self, now: float) -> None:
        """The model has ended."""
        self.flush()
        if not self.active:
            return
        self._close_text(b"incomplete" if self._cut_by else b"completed")
        site = self._site
        stored = self._store and site.history.keep(self.request.user, self._turn, now)
        self._writer.finish(self._usage, self._cut_by, stored, int(site.wall_time()))
        self._answer.written_at = now
        self.active = False

    def fail(self, error: str | ModelError, now: float) -> None:
        """The model has failed. The client sees `error`."""
        message = str(error)
        self.flush()
        if self.active:
            self._answer.written_at = now
            self._fail("model_error", message, ())

    def abandon(self) -> None:
        """The client has left."""
        self.active = False
        self._open = None
        self._deltas.clear()

    def heartbeat(self, now: float) -> None:
        """Show the client, and any proxy, that a silent stream is alive."""
        self._writer.heartbeat()
        self._answer.written_at = now

    def flush(self) -> None:
        """Write the deltas that have gathered. Many at once cost far less than each alone."""
        deltas = self._deltas
        if not deltas:
            return
        self._deltas = []
        self.unwritten = 0
        text = jsontext.utf8("".join(deltas))
        if self._fits(len(text)):
            self._text += text
            self._writer.deltas(deltas)

    def _add_delta(self, text: str, now: float) -> None:
        if text:
            self._deltas.append(text)
            self._answer.written_at = now
            self.unwritten += len(text) + _EVENT_SIZE
            if self.unwritten > _BATCH_SIZE:
                self.flush()

    def _add(self, output: Output, now: float) -> None:
        match output:
            case str():
                self._add_text(ANSWER, str.__str__(output), now)
            case Thinking(str() as text):
                if self._show_thinking:
                    self._add_text(THINKING, str.__str__(text), now)
            case ToolCall(str(), dict(), str()):
                self._add_call(output, now)
            case ToolCallDelta():
                pass  # Clients run the call that they are shown, and a preview may never come true.
            case Usage(int(), int(), int()):
                self._usage += output
            case Finish("length" | "content_filter" as reason):
                self._cut_by = "max_output_tokens" if reason == "length" else reason
            case Memo(data):
                _exact_json(data)
                if self._start_item(weigh(output)):
                    self._turn.add(output)
            case SendFile():
                self.flush()
                if self.active:
                    message = "the model sent a file, which needs a JAC session"
                    self._fail("unsupported_output", message, _FINAL)
            case _:
                raise LocalProtocolError(f"a model cannot yield this {type(output).__name__}")

    def _add_text(self, kind: TextKind, text: str, now: float) -> None:
        if text and self._open is not kind:
            if not self._start_item(0):
                return
            self._writer.open_text(kind)
            self._open = kind
        self._add_delta(text, now)

    def _add_call(self, call: ToolCall, now: float) -> None:
        arguments = _exact_json(call.arguments)
        if not self._start_item(len(call.name) + len(arguments)):
            return
        self._calls += 1
        if self._calls > self._site.limits.max_tools:
            self._exceed("max_tools")
            return
        if self._call_ids is None:
            earlier = self.request.conversation
            self._call_ids = {item.call_id for item in earlier if isinstance(item, ToolCall)}
        call_id = call.call_id
        if not call_id or call_id in self._call_ids:
            call_id = self._site.new_id("call")
        self._call_ids.add(call_id)
        item_id = self._writer.call(call_id, call.name, arguments.decode())
        self._turn.add(ToolCall(call.name, deepcopy(call.arguments), call_id), item_id)
        self._answer.written_at = now

    def _start_item(self, size: int) -> bool:
        """End the open text, and tell whether one more item of `size` bytes may follow."""
        self.flush()
        self._close_text(b"completed")
        return self.active and self._fits(size + _EVENT_SIZE)

    def _close_text(self, status: bytes) -> None:
        kind, self._open = self._open, None
        if kind is None:
            return
        text = jsontext.join_text([self._text.decode("utf-8", "surrogatepass")])
        self._text.clear()
        item_id = self._writer.close_text(kind, text, status)
        if kind is ANSWER:
            self._turn.add(Message("assistant", (text,)), item_id)

    def _fits(self, size: int) -> bool:
        self._size += size
        if self._size > self._site.limits.max_output_size:
            self._exceed("max_output_size")
        return self.active

    def _exceed(self, limit: str) -> None:
        self._fail(limit, str(self._site.limits.exceeded(limit)), _FINAL)

    def _fail(self, code: str, message: str, headers: Headers) -> None:
        self._close_text(b"incomplete")
        self._writer.fail(self._usage, code, message, headers)
        self.active = False


def _exact_json(value: Any) -> bytes:
    try:
        return jsontext.dumps_exact(value)
    except ValueError as error:
        raise LocalProtocolError(str(error)) from None
