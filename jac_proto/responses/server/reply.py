"""Turns what a model yields into one response.

A plain model's text and calls go into an `Assembly`, which the `Writer` turns into events. A
gateway's model yields another server's events, and those go through a `Relay` into the same
assembly. So both kinds of model produce the same well-formed stream.

The invariant is that a reply ends exactly once, by `finish`, `fail`, `cancel` or `abandon`, and
makes one access record then. Whatever the model yields after that is dropped. The last event is
written only when the response has been stored, so the client's next request finds it on any worker.
"""

from contextlib import suppress

from jac_proto._support.budget import Hold, OverBudget
from jac_proto._support.surrogates import Mender
from jac_proto.errors import LimitExceeded, ModelError
from jac_proto.limits import KIB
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
from jac_proto.model.meter import Meter, is_incomplete, text_size
from jac_proto.responses.assembly import ANSWER, SUMMARY, Assembly, Part, TextKind
from jac_proto.responses.events import Delta
from jac_proto.responses.relay import RELAYED, Relay, Relayed
from jac_proto.responses.response import JSONObject, Response, member, whole_number
from jac_proto.responses.server.background import BackgroundRun
from jac_proto.responses.server.compaction import compaction_output
from jac_proto.responses.server.framing import Framer, error_in_event
from jac_proto.responses.server.request import ParsedRequest
from jac_proto.responses.server.steps import Paced, Steps, StoreJob, shutting_down
from jac_proto.responses.server.writer import OUR_REASONING, Writer

_EVENT_SIZE = 200  # An event adds about this many bytes to its text.
_BATCH_SIZE = 128 * KIB
_CUT_REASONS = {"length": "max_output_tokens", "content_filter": "content_filter"}


class ResponseReply:
    """The `Reply` to one Responses request. Run the model on `request`, and feed it here.

    Give each output to `add`, and then call `finish` or `fail`. The bytes for the client come from
    the machine that gave you the reply.

    Nothing is written before the model's first output, so an early failure can still set the HTTP
    status. Tool calls are sent after the text, when the model has ended. Clients run a call as soon
    as they see it, so a reply that fails or is cut short sends none.
    """

    def __init__(self, parsed: ParsedRequest, framer: Framer | BackgroundRun, now: float) -> None:
        self.request: ModelRequest = parsed.request
        """The request to give to the model."""
        self.active = True
        """False once the reply has ended or its client has left. Stop the model then."""
        self.usage = Usage()
        """The sum of the token counts that the model has yielded."""
        self.unwritten = 0
        """About how many bytes `flush` will write."""
        self.written_at = now
        """When output was last added. The next heartbeat counts from then."""
        self.background = framer if isinstance(framer, BackgroundRun) else None
        """If the response is to outlive its request, the machine to drive for it."""
        self._parsed = parsed
        self._storing: Paced[None] | None = None
        self._request_size = parsed.reservation.size
        self._started_at = parsed.shared.wall_time()
        self._limits = parsed.shared.limits
        self._framer = framer
        head = {"id": parsed.id, "object": "response", **parsed.settings}
        self._streams = parsed.stream or bool(self.background)
        self._writer = Writer(framer, head, self._streams, parsed.store)
        # A compaction's text is not streamed, because its summary is sent as one item.
        self._writer.shows_items &= not parsed.compaction
        self._assembly = self._new_assembly()
        self._relay: Relay | None = None
        self._part: Part | None = None  # This is the part that the model's text is going into.
        self._answering = self._thinking = False
        self._deltas: list[str] = []
        self._mender = Mender()
        self._memos: list[tuple[int, Memo]] = []
        # The calls wait here for the end of the reply, with each memo that follows one.
        self._deferred: list[JSONObject | Memo] = []
        self._calls = 0
        self._call_ids: set[str] | None = None
        self._reason = "stop"
        self._has_usage = False
        self._unseen_size = 0  # The model has said this many bytes that are not in the assembly.
        if self.background:
            self._writer.start()
            self.background.fields = self._writer.head_json()

    @property
    def ended(self) -> bool:
        """Whether the last event has been written, or never will be."""
        return not (self.active or self._storing)

    def add(self, output: Output, now: float) -> None:
        """Pass on one output of the model. It is dropped if the reply is no longer active.

        An output that exceeds a limit fails the reply, and does not raise.

        Args:
            output: What the model yielded.
            now: The current time.

        Raises:
            LocalProtocolError: A model may not yield such a value.
        """
        if type(output) is str and self._answering:
            self._add_delta(output, now)
        elif type(output) is Thinking and self._thinking and type(output.text) is str:
            self._add_delta(output.text, now)
        elif self.active:
            writer, relay = self._writer, self._relay
            before = writer.sequence
            try:
                if relay and isinstance(output, Delta) and (part := relay.continued(output)):
                    writer.pass_on(part, output)
                elif isinstance(output, RELAYED):
                    self._add_relayed(output, now)
                else:
                    output = checked(output, self._limits)
                    if relay:
                        relay.note(output)
                    self._add(output, now)
            except LimitExceeded as error:
                self._exceed(error, now)
            except ModelError as error:  # A relayed response failed, or the request is unreadable.
                self.fail(error, now)
            if writer.sequence != before:
                self.written_at = now

    def finish(self, now: float) -> None:
        """End the reply because the model has ended, and store the response if that was asked.

        Args:
            now: The current time.
        """
        if not self._relay and (objection := self.request.objection):
            return self.fail(objection, now)
        status = "completed" if self._reason == "stop" else "incomplete"
        if not self._end_text(status):
            return
        try:
            self._end_output(status)
        except LimitExceeded as error:
            return self._exceed(error, now)
        except ModelError as error:
            return self.fail(error, now)
        relay, outcome = self._relay, self._outcome(status)
        theirs = member(relay and relay.ending, "response", dict)
        if status == "completed":
            when = theirs.get("completed_at")
            when = when if isinstance(when, int | float) else self._parsed.shared.wall_time()
            outcome["completed_at"] = int(when)
        elif relay and relay.cut_by_response:
            outcome["incomplete_details"] = member(theirs, "incomplete_details", dict) or None
        else:
            outcome["incomplete_details"] = {"reason": _CUT_REASONS[self._reason]}
        self._stop(status)
        self._end((relay.ending if relay else {}) | {"type": f"response.{status}"}, outcome, now)

    def fail(self, error: str | ModelError, now: float) -> None:
        """End the reply with an error. It does nothing if the reply has already ended.

        Args:
            error: What the client is told. The status of a `ModelError` becomes the HTTP status,
                unless the stream has begun.
            now: The current time.
        """
        self.flush()
        if self.active:
            self.written_at = now
            error = checked_error(error)
            # If items were left out of a plain model's conversation, that is the likely cause of
            # its failure, so the client is told the objection.
            blameless = error.status or self._relay
            self._fail(error if blameless else self.request.objection or error, now)

    def hold_request(self) -> Hold:
        """Reserve the memory of `request`, for a model that runs on after its reply has ended.

        Returns:
            The reservation. It lasts until it is released or dropped.
        """
        reservation = Hold(self._parsed.shared.budget, self.request.user)
        reservation.force(self._request_size)
        return reservation

    def shut_down(self, now: float) -> None:
        """Fail the reply at the time `now` with a 503, because the server cannot wait for it."""
        self.fail(shutting_down(), now)

    def cancel(self, now: float) -> None:
        """End a background response as cancelled, at the time `now`. Its machine calls this."""
        self.flush()
        if self.active:
            self._stop("cancelled")
            with suppress(LimitExceeded):
                self._assembly.close_all(self._assembly.output, "incomplete")
            self._end({"type": "response.incomplete"}, self._outcome("cancelled"), now)

    def abandon(self, outcome: str = "disconnected") -> None:
        """End the reply without an answer, because the client has left.

        A background response does not need its client, so it goes on.

        Args:
            outcome: The outcome for its access record.
        """
        if not self.background:
            self.flush()
            self._stop(outcome)
            self._storing = None

    def next_job(self) -> StoreJob | None:
        """Return the job that stores the response, once. The reply's machine calls this."""
        return self._storing.next_job() if self._storing else None

    def next_deadline(self) -> float | None:
        """Return when `handle_timer` is next needed. The reply's machine calls this."""
        if self.active:
            return self.written_at + self._limits.ping_interval if self._streams else None
        return self._storing.next_deadline() if self._storing else None

    def handle_timer(self, now: float, heartbeats: bool = True) -> None:
        """Write the last event, or show that a silent stream is alive. Its machine calls this.

        Args:
            now: The current time.
            heartbeats: False while output waits for the client, since heartbeats would only pile up
                behind it. The next one is then merely put off.
        """
        if storing := self._storing:
            storing.advance(now)
            if storing.done:
                self._storing, self.written_at = None, now
        elif (deadline := self.next_deadline()) is not None and now >= deadline:
            self.flush()
            if self.active and heartbeats:
                self._writer.heartbeat(self._assembly.output)
            self.written_at = now

    def flush(self) -> None:
        """Write the deltas that have gathered. The reply's machine calls this before it sends.

        Encoding many deltas at once costs far less than encoding each alone.
        """
        deltas, self._deltas, self.unwritten = self._deltas, [], 0
        if not (deltas and self._part):
            return
        text = "".join(deltas)
        if self._mender.held or not (text.isascii() or _is_whole(text)):
            deltas = list(filter(None, map(self._mender.mend, deltas)))
            text = "".join(deltas)
        try:
            self._assembly.add_text(self._part, text)
        except LimitExceeded as error:
            self._exceed(error, self.written_at)
        else:
            if deltas:
                self._writer.deltas(self._part, deltas)

    def _add_delta(self, text: str, now: float) -> None:
        if text:
            self._deltas.append(text)
            self.written_at = now
            self.unwritten += len(text) + _EVENT_SIZE
            if self.unwritten > _BATCH_SIZE:
                self.flush()

    def _add(self, output: Output, now: float) -> None:
        # A `ToolCallDelta` is dropped. Clients run any call that they are shown, and a preview may
        # never become a call.
        match output:
            case Usage():
                self.usage, self._has_usage = self.usage + output, True
            case _ if not self._relay and self.request.objection:
                self.fail(self.request.objection, now)
            case str():
                self._add_text(ANSWER, output, now)
            case Thinking() if self._parsed.settings["reasoning"] is not None:
                self._add_text(SUMMARY, output.text, now)
            case Thinking():
                self._unseen_size += text_size(output.text)
            case ToolCall():
                self._defer_call(output)
            case Memo() if self._deferred:
                self._assembly.spend(weigh(output.data))
                self._deferred.append(output)
            case Memo() if self._end_text():
                self._assembly.spend(weigh(output.data))
                self._memos.append((len(self._assembly.output), output))
            case Finish(reason):
                self._reason = reason
            case SendFile():
                message = "the model sent a file, which needs a JAC session"
                self.fail(ModelError(message, code="unsupported_output", should_retry=False), now)

    def _add_relayed(self, output: Relayed, now: float) -> None:
        if self._part and not self._end_text():
            return
        if not (relay := self._relay):
            relay = self._relay = Relay(self._assembly, self._limits, self._writer.progress)
        if response := relay.add(output):
            self._writer.adopt(response.undecoded)
            for plain in relay.summary(response):
                self._add(plain, now)

    def _add_text(self, kind: TextKind, text: str, now: float) -> None:
        if text and not (self._part and self._part.kind is kind):
            if not self._end_text():
                return
            start = {"type": kind.item, "status": "in_progress"}
            if kind is SUMMARY and self._parsed.seals_reasoning:
                start["encrypted_content"] = OUR_REASONING
            item = self._assembly.open_item(start)
            self._part = self._assembly.open_part(item, kind, kind.parts)
            self._answering, self._thinking = kind is ANSWER, kind is SUMMARY
        self._add_delta(text, now)

    def _defer_call(self, call: ToolCall) -> None:
        self._calls += 1
        if self._calls > self._limits.max_tools:
            raise self._limits.exceeded("max_tools")
        if self._call_ids is None:
            earlier = self.request.conversation
            self._call_ids = {item.call_id for item in earlier if isinstance(item, ToolCall)}
        if not call.call_id or call.call_id in self._call_ids:
            call = ToolCall(call.name, call.arguments, self._parsed.shared.new_id("call"))
        self._call_ids.add(call.call_id)
        item = self._parsed.source.toolset.call_item(call) | {"status": "completed"}
        self._assembly.spend(weigh(item))
        self._deferred.append(item)

    def _end_output(self, status: str) -> None:
        """End the open items, and send the calls unless the reply was cut short."""
        assembly = self._assembly
        assembly.close_all(assembly.output, status)
        for deferred in self._deferred:
            if isinstance(deferred, Memo):  # Each memo keeps its place among the calls.
                self._memos.append((len(assembly.output), deferred))
            elif status == "completed":
                assembly.spend(-weigh(deferred))
                assembly.add_whole(deferred)
        if status == "completed":
            self._deferred.clear()
        if self._relay:
            self._relay.finish(whole=status == "completed")
        if compaction := self._parsed.compaction:
            said = Response(status, [item.data for item in assembly.output])
            output = compaction_output(said, compaction, self._parsed.id)
            self._writer.shows_items, self._memos = self._streams, []
            self._unseen_size += _said_size(said.output) - _said_size(output)
            self._assembly = self._new_assembly()
            for item in output:
                self._assembly.add_whole(item)

    def _new_assembly(self) -> Assembly:
        limits = self._limits
        # The output becomes part of a conversation, as it does over JAC.
        smaller = limits.max_conversation_size < limits.max_output_size
        limit = "max_conversation_size" if smaller else "max_output_size"
        return Assembly(limits, self._writer, limit, self._parsed.reservation)

    def _end_text(self, status: str = "completed") -> bool:
        """End the open text, and return whether the reply is still active."""
        self.flush()
        if rest := self._mender.rest():
            self._deltas.append(rest)
            self.flush()
        if self._part:
            self._assembly.close(self._part.item, status)
        self._part, self._answering, self._thinking = None, False, False
        return self.active

    def _outcome(self, status: str) -> JSONObject:
        hidden = self._parsed.compaction and status in ("failed", "cancelled")
        output = [] if hidden else list(map(self._writer.item_json, self._assembly.output))
        theirs = member(self._relay and self._relay.ending.get("response"), "usage", dict)
        usage = _usage(self.usage, theirs)
        return {"status": status, "output": output, "usage": usage, "store": False}

    def _end(self, event: JSONObject, outcome: JSONObject, now: float) -> None:
        """Store the response if it is to be kept, and then write its last `event`."""
        parsed, run, self.written_at = self._parsed, self.background, now
        if run:
            run.ending(outcome["status"])
        elif outcome["status"] == "failed" or not (parsed.store or parsed.websocket):
            return self._writer.end(event, outcome)

        def store_and_write() -> Steps[None]:
            outcome["store"] = yield from parsed.keep(self._writer, outcome, self._memos, run, now)
            self._writer.end(event, outcome)
            if run:
                parsed.reservation.release()

        self._storing = Paced(store_and_write(), now)
        self.handle_timer(now)

    def _stop(self, outcome: str) -> None:
        if self.active:
            meter = Meter()
            meter.model = self._relay.model if self._relay else None
            reported = self.usage if self._has_usage else None
            if self._parsed.shared.on_record and is_incomplete(reported, outcome):
                items = [*map(self._writer.item_json, self._assembly.output)]
                items += [each for each in self._deferred if not isinstance(each, Memo)]
                size = _said_size(items) + self._unseen_size
                meter.estimate(self.request, size, outcome, reported)
            self._parsed.report(outcome, self.usage, meter, self._started_at)
            self._parsed.source.release()
        self.active = self._answering = self._thinking = False
        self._part = None
        self._deltas.clear()

    def _exceed(self, error: LimitExceeded, now: float) -> None:
        if isinstance(error, OverBudget):
            self.fail(error.refusal(), now)
        else:
            self.fail(ModelError(error, code=error.limit, should_retry=False), now)

    def _fail(self, error: ModelError, now: float) -> None:
        self._stop(error.code or "model_error")
        websocket = self._parsed.websocket
        # Clients repeat a request after a 500, and a stream should be repeated only if the model
        # asks for that by giving a status.
        if self._parsed.stream and not (
            error.status or self._assembly.output or error.should_retry
        ):
            error.should_retry = False
        refuses = not self._writer.sequence and (websocket or error.status or not self._streams)
        if refuses and not isinstance(self._framer, BackgroundRun):
            return self._framer.refuse(error)
        with suppress(LimitExceeded):
            self._assembly.close_all(self._assembly.output, "incomplete")
        detail = error_in_event(error)
        brief = {"code": detail["code"] or detail["type"], "message": str(error)}
        if websocket:  # A client would take a second final message for its next request's answer.
            brief = detail | brief
        else:
            self._writer.event({"type": "error", "error": detail})
        self._end({"type": "response.failed"}, self._outcome("failed") | {"error": brief}, now)


def _said_size(output: list[JSONObject]) -> int:
    """Return the bytes of the text, reasoning and calls in these output items."""
    said = Response(output=output)
    calls = [call.name + call.arguments for call in said.calls]
    return sum(map(text_size, (said.text, said.commentary, said.refusal, said.reasoning, *calls)))


def _is_whole(text: str) -> bool:
    """Whether `text` holds no half of a surrogate pair."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _usage(usage: Usage, theirs: JSONObject) -> JSONObject:
    """Return our token counts, with any other details from a relayed response's usage."""
    total = usage.input_tokens + usage.output_tokens
    said = theirs.get("input_tokens"), theirs.get("output_tokens")
    same = said == (usage.input_tokens, usage.output_tokens)
    cached = {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0}
    reasoning = {"reasoning_tokens": usage.thinking_tokens}
    return theirs | {
        "input_tokens": usage.input_tokens,
        "input_tokens_details": cached | member(theirs, "input_tokens_details", dict),
        "output_tokens": usage.output_tokens,
        "output_tokens_details": member(theirs, "output_tokens_details", dict) | reasoning,
        "total_tokens": (same and whole_number(theirs, "total_tokens")) or total,
    }
