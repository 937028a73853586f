"""Takes what a model yields and makes one response of it."""

from jac_proto.budget import Hold, OverBudget
from jac_proto.errors import LimitExceeded, ModelError
from jac_proto.limits import KIB
from jac_proto.mending import Mender
from jac_proto.model import (
    Finish,
    Memo,
    ModelRequest,
    Output,
    SendFile,
    Thinking,
    ToolCall,
    Usage,
    checked,
    checked_error,
    weigh,
)
from jac_proto.responses.events import Delta
from jac_proto.responses.kinds import ANSWER, SUMMARY, TextKind
from jac_proto.responses.lifecycle import Lifecycle, Part
from jac_proto.responses.relay import RELAYED, Relay, Relayed
from jac_proto.responses.response import JSONObject, Response, member, whole_number
from jac_proto.responses.server.order import Order
from jac_proto.responses.server.outlet import Outlet, error_in_event
from jac_proto.responses.server.writer import Writer

_EVENT_SIZE = 200  # About what an event adds to its text.
_BATCH_SIZE = 128 * KIB
_CUTS = {
    "stop": None,
    "length": {"reason": "max_output_tokens"},
    "content_filter": {"reason": "content_filter"},
}


class ResponseReply:
    """The `jac_proto.model.Reply` to one request. Run the model on `request` and feed it here.

    Nothing is written before the model's first output, so its failure can still set the status.
    Calls are held until the model has ended, and are sent after its text. Clients run a call as
    soon as they see it, so a reply that fails or is cut short sends none.
    """

    def __init__(self, order: Order, outlet: Outlet, now: float) -> None:
        self.request: ModelRequest = order.request
        self.active = True
        self.usage = Usage()
        self.unwritten = 0
        """About how many bytes `flush` will write."""
        self.written_at = now
        self._order = order
        self._request_size = order.hold.size
        self._started_at = order.shared.wall_time()
        self._limits = order.shared.limits
        self._outlet = outlet
        head = {"id": order.id, "object": "response", **order.settings}
        self._writer = Writer(outlet, head, order.stream, order.store)
        self._items = Lifecycle(order.id, self._limits, self._writer.event, order.hold)
        self._relay: Relay | None = None
        self._part: Part | None = None  # Where the model's text is going.
        self._answering = self._thinking = False
        self._deltas: list[str] = []
        self._mender = Mender()
        self._memos: list[tuple[int, Memo]] = []
        self._held: list[JSONObject | Memo] = []  # The calls, and each memo that follows one.
        self._calls = 0
        self._call_ids: set[str] | None = None
        self._cut: JSONObject | None = None  # The `incomplete_details` of a reply cut short.
        self._cut_by_response = False  # A relayed response set `_cut`, so a later one may clear it.

    def add(self, output: Output, now: float) -> None:
        """Pass on one thing that the model yielded. Anything else raises LocalProtocolError."""
        if type(output) is str and self._answering:
            self._add_delta(output, now)
        elif type(output) is Thinking and self._thinking and type(output.text) is str:
            self._add_delta(output.text, now)
        elif self.active:
            writer, relay = self._writer, self._relay
            before = writer.sequence
            try:
                if isinstance(output, Delta) and relay and relay.as_it_came(output, before):
                    writer.pass_on(output.type, output.raw)
                elif isinstance(output, RELAYED):
                    self._add_relayed(output, now)
                else:
                    self._add(checked(output, self._limits), now)
            except LimitExceeded as error:
                self._exceed(error, now)
            if writer.sequence != before:
                self.written_at = now

    def finish(self, now: float) -> None:
        """The model has ended."""
        if self.request.objection and not self._relay:
            return self.fail(self.request.objection, now)
        status = "completed" if self._cut is None else "incomplete"
        if not self._end_text(status):
            return
        self._items.close_all(self._items.items, status)
        self._release_held()
        outcome, ending = self._outcome(status), self._relay.ending if self._relay else {}
        if self._cut is None:
            when = member(ending, "response", dict).get("completed_at")
            when = when if isinstance(when, int | float) else self._order.shared.wall_time()
            outcome["completed_at"] = int(when)
        else:
            outcome["incomplete_details"] = self._cut or None
        kept: list[JSONObject | Memo] = list(outcome["output"])
        for index, memo in reversed(self._memos):
            kept.insert(index, memo)
        outcome["store"] = self._order.keep(self._writer.whole(outcome), kept, now)
        event = {name: value for name, value in ending.items() if name != "response"}
        self._writer.end(event | {"type": f"response.{status}"}, outcome)
        self.written_at = now
        self._stop(status)

    def fail(self, error: str | ModelError, now: float) -> None:
        """The model has failed. The client sees `error`."""
        self.flush()
        if self.active:
            self.written_at = now
            error = checked_error(error)
            # A plain model may have failed on a conversation from which items were left out.
            blameless = error.status or self._relay
            self._fail(error if blameless else self.request.objection or error)

    def hold_request(self) -> Hold:
        """Count `request` against the budget, for a model that has not stopped."""
        hold = Hold(self._order.shared.budget, self.request.user)
        hold.force(self._request_size)
        return hold

    def abandon(self) -> None:
        """Take no more, as when the client has left."""
        self._stop("cancelled")

    def _stop(self, outcome: str) -> None:
        if self.active:
            self._order.report(outcome, self.usage, self._started_at)
        self.active = self._answering = self._thinking = False
        self._part = None
        self._deltas.clear()

    def next_deadline(self) -> float | None:
        """When a silent stream needs a `heartbeat`."""
        if self.active and self._order.stream:
            return self.written_at + self._limits.ping_interval
        return None

    def heartbeat(self, now: float) -> None:
        """Show the client, and any proxy, that a silent stream is alive."""
        self._writer.start()
        self._outlet.heartbeat()
        self.written_at = now

    def flush(self) -> None:
        """Write the deltas that have gathered. Many at once cost far less than each alone."""
        deltas, self._deltas, self.unwritten = self._deltas, [], 0
        if not (deltas and self._part):
            return
        text = "".join(deltas)
        if self._mender.held or not (text.isascii() or _is_whole(text)):
            deltas = list(filter(None, map(self._mender.mend, deltas)))
            text = "".join(deltas)
        try:
            self._items.add_text(self._part, text)
        except LimitExceeded as error:
            self._exceed(error, self.written_at)
        else:
            if deltas:
                self._writer.deltas(deltas)

    def _add_delta(self, text: str, now: float) -> None:
        if text:
            self._deltas.append(text)
            self.written_at = now
            self.unwritten += len(text) + _EVENT_SIZE
            if self.unwritten > _BATCH_SIZE:
                self.flush()

    def _add(self, output: Output, now: float) -> None:
        # A `ToolCallDelta` gives nothing: clients run the call that they are shown, and a preview
        # may never come true.
        match output:
            case Usage():
                self.usage += output
                if self._relay:
                    self._relay.counted = True
            case _ if self.request.objection and not self._relay:
                self.fail(self.request.objection, now)
            case str():
                self._add_text(ANSWER, output, now)
            case Thinking() if self._order.settings["reasoning"] is not None:
                self._add_text(SUMMARY, output.text, now)
            case ToolCall():
                self._hold_call(output)
            case Memo() if self._held:
                self._items.spend(weigh(output.data))
                self._held.append(output)
            case Memo() if self._end_text():
                self._items.spend(weigh(output.data))
                self._memos.append((len(self._items.items), output))
            case Finish(reason):
                self._cut, self._cut_by_response = _CUTS[reason], False
            case SendFile():
                message = "the model sent a file, which needs a JAC session"
                self.fail(ModelError(message, code="unsupported_output", should_retry=False), now)

    def _add_relayed(self, output: Relayed, now: float) -> None:
        if not self._end_text():
            return
        relay = self._relay = self._relay or Relay(self._items, self._limits, self._writer.progress)
        try:
            response = relay.add(output)
        except ModelError as error:
            return self.fail(error, now)
        if response:
            self._writer.adopt(response.data)
            self.usage += relay.uncounted(response)
            if response.status == "incomplete":
                self._cut = member(response.data, "incomplete_details", dict)
                self._cut_by_response = True
            elif self._cut_by_response:
                self._cut = None

    def _add_text(self, kind: TextKind, text: str, now: float) -> None:
        if text and not (self._part and self._part.kind is kind):
            if not self._end_text():
                return
            if self._relay:
                self._relay.interrupt()
            item = self._items.open({"type": kind.item, "status": "in_progress"})
            self._part = self._items.open_part(item, kind, kind.parts)
            self._writer.begin_deltas(self._items.delta(self._part, ""))
            self._answering, self._thinking = kind is ANSWER, kind is SUMMARY
        self._add_delta(text, now)

    def _hold_call(self, call: ToolCall) -> None:
        self._calls += 1
        if self._calls > self._limits.max_tools:
            raise self._limits.exceeded("max_tools")
        if self._call_ids is None:
            earlier = self.request.conversation
            self._call_ids = {item.call_id for item in earlier if isinstance(item, ToolCall)}
        if not call.call_id or call.call_id in self._call_ids:
            call = ToolCall(call.name, call.arguments, self._order.shared.new_id("call"))
        self._call_ids.add(call.call_id)
        item = self._order.call_item(call) | {"status": "completed"}
        self._items.reserve(item)
        self._held.append(item)

    def _release_held(self) -> None:
        """Send the calls, unless the reply was cut short. Each memo keeps its place among them."""
        for held in self._held:
            if isinstance(held, Memo):
                self._memos.append((len(self._items.items), held))
            elif self._cut is None:
                self._items.add_reserved(held)
        if self._relay and self._cut is None:
            self._relay.release_calls()

    def _end_text(self, status: str = "completed") -> bool:
        """End the open text, and tell whether the reply can go on."""
        self.flush()
        if rest := self._mender.rest():
            self._deltas.append(rest)
            self.flush()
        if self._part:
            self._items.close(self._part.item, status)
        self._part, self._answering, self._thinking = None, False, False
        return self.active

    def _outcome(self, status: str) -> JSONObject:
        output = [item.data for item in self._items.output]
        theirs = member(self._relay and self._relay.ending.get("response"), "usage", dict)
        usage = _usage(self.usage, theirs)
        return {"status": status, "output": output, "usage": usage, "store": False}

    def _exceed(self, error: LimitExceeded, now: float) -> None:
        if isinstance(error, OverBudget):
            self.fail(error.refusal(), now)
        else:
            self.fail(ModelError(error, code=error.limit, should_retry=False), now)

    def _fail(self, error: ModelError) -> None:
        self._stop(error.code or "model_error")
        websocket = self._order.websocket
        # Clients repeat a request after a 500, and a stream should be repeated only if the model
        # asks for that by giving a status.
        if self._order.stream and not (error.status or self._items.items or error.should_retry):
            error.should_retry = False
        if not self._writer.sequence and (websocket or error.status or not self._order.stream):
            return self._outlet.refuse(error)
        self._items.close_all(self._items.items, "incomplete")
        detail = error_in_event(error)
        brief = {"code": detail["code"] or detail["type"], "message": str(error)}
        if websocket:  # A client would take a second final message for its next request's answer.
            brief = detail | brief
        else:
            self._writer.event({"type": "error", "error": detail})
        self._writer.end({"type": "response.failed"}, self._outcome("failed") | {"error": brief})


def _is_whole(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _usage(usage: Usage, theirs: JSONObject) -> JSONObject:
    """Our counts, with whatever else a relayed response said of its own."""
    total = usage.input_tokens + usage.output_tokens
    same = Response(data={"usage": theirs}).usage == usage
    cached = {"cached_tokens": 0, "cache_write_tokens": 0}
    reasoning = {"reasoning_tokens": usage.thinking_tokens}
    return theirs | {
        "input_tokens": usage.input_tokens,
        "input_tokens_details": cached | member(theirs, "input_tokens_details", dict),
        "output_tokens": usage.output_tokens,
        "output_tokens_details": member(theirs, "output_tokens_details", dict) | reasoning,
        "total_tokens": (same and whole_number(theirs, "total_tokens")) or total,
    }
