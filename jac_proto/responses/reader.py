"""One reply, streamed or plain, from its status, headers and body to events."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import msgspec

from jac_proto import jsontext
from jac_proto.errors import LimitExceeded, LocalProtocolError
from jac_proto.http.errors import error_message, one_line
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.responses.assembly import Assembly
from jac_proto.responses.errors import (
    BadResponse,
    ResponseCut,
    ResponseError,
    ResponseFailed,
    ResponseRefused,
    StatusError,
    hide_key,
)
from jac_proto.responses.events import (
    ArgumentsDelta,
    Event,
    Failed,
    Finished,
    ItemAdded,
    ItemDone,
    OtherEvent,
    ReasoningDelta,
    RefusalDelta,
    TextDelta,
)
from jac_proto.responses.response import JSONObject, Response, member
from jac_proto.sse import SSEDecoder

_DELTAS: dict[str, type[TextDelta | ReasoningDelta | RefusalDelta | ArgumentsDelta]] = {
    "response.output_text.delta": TextDelta,
    "response.refusal.delta": RefusalDelta,
    "response.reasoning.delta": ReasoningDelta,
    "response.reasoning_text.delta": ReasoningDelta,
    "response.reasoning_summary_text.delta": ReasoningDelta,
    "response.function_call_arguments.delta": ArgumentsDelta,
}
_ENDINGS = {"response.completed", "response.incomplete", "response.failed"}
_MAX_ERROR_BODY = 64 * 1024

if TYPE_CHECKING:
    _DeltaType: TypeAlias = str
else:
    _DeltaType = Literal[tuple(_DELTAS)]


class _WireDelta(msgspec.Struct, gc=False):
    """Nearly every event is a delta, and a Struct decodes in half the time of a dict."""

    type: _DeltaType
    delta: str
    output_index: int = 0
    content_index: int = 0
    summary_index: int = 0


_decode_delta = msgspec.json.Decoder(_WireDelta).decode


class ResponseReader:
    """Gives events that end in exactly one `Finished` or `Failed`. The peer cannot make it raise.

    `api_key` is only kept out of error messages.
    """

    def __init__(
        self,
        status: int,
        headers: Mapping[str, str] | Iterable[tuple[bytes, bytes]],
        *,
        api_key: str | None = None,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        self.outcome: Finished | Failed | None = None
        """The last event, once it has come. Later input is ignored."""
        self._status = status
        self._headers = _header_dict(headers)
        self._api_key = api_key
        self._limits = limits
        self._events: list[Event] = []
        self._assembly = Assembly(limits)
        self._latest: JSONObject = {}
        self._body = bytearray()
        self._succeeded = 200 <= status < 300
        media_type = self._headers.get("content-type", "").partition(";")[0].strip().lower()
        streamed = self._succeeded and media_type == "text/event-stream"
        self._sse = SSEDecoder(limits) if streamed else None
        # Deltas for one part come in runs, which go to the assembly together.
        self._run: list[str] = []
        self._run_place = ("", 0, 0)
        self._delta_types: set[str] = set()
        self._half_character = ""

    def receive_data(self, data: bytes | memoryview) -> None:
        """Take the next bytes of the body."""
        if self.outcome:
            return
        try:
            if self._sse:
                if texts := self._sse.feed_data(data):
                    self._read_events(texts)
                if self._sse.error and not self.outcome:
                    raise self._sse.error
            else:
                self._body += data
                if not self._succeeded and len(self._body) > _MAX_ERROR_BODY:
                    self._read_error_body()
                elif len(self._body) > self._limits.max_body_size:
                    raise self._limits.exceeded("max_body_size")
        except LimitExceeded as error:
            self.fail(BadResponse, str(error), error.limit)

    def receive_eof(self) -> None:
        """The body has ended."""
        if self._succeeded and not self._sse and not self.outcome:
            self._read_plain_body()
        self.fail(ResponseCut, "the stream ended before the response was finished")

    def fail(self, kind: type[ResponseError], message: str, code: str | None = None) -> None:
        """End the reply, unless it has ended, because the transport failed."""
        if self.outcome:
            return
        if self._succeeded:
            self._end_in_error(kind, message, {"code": code})
        else:
            self._read_error_body()

    def events(self) -> list[Event]:
        """The events since the last call."""
        events, self._events = self._events, []
        return events

    def result(self) -> Response:
        """The response of a reply that has ended. Raises its ResponseError if it failed."""
        if self.outcome is None:
            raise LocalProtocolError("the reply has not ended")
        if isinstance(self.outcome, Failed):
            raise self.outcome.error
        return self.outcome.response

    def _read_events(self, texts: list[str]) -> None:
        run, emit = self._run, self._events.append
        for raw in texts:
            try:
                wire = _decode_delta(raw)
            except (ValueError, RecursionError):
                self._end_run()
                unusual = self._read_other(raw)
                if self.outcome:
                    return
                if unusual is None:
                    continue
                wire = unusual
            kind, index, part = (
                wire.type,
                wire.output_index,
                wire.content_index or wire.summary_index,
            )
            if (kind, index, part) != self._run_place:
                self._end_run()
                self._run_place = kind, index, part
                self._delta_types.add(kind)
            run.append(wire.delta)
            emit(_DELTAS[kind](wire.delta, index, part, kind, raw))
        self._end_run()

    def _end_run(self) -> None:
        if self._run:
            text = "".join(self._run)
            self._run.clear()
            self._assembly.add_text(*self._run_place, text)

    def _read_other(self, raw: str) -> _WireDelta | None:
        """Handle any event but a usual delta. An unusual delta is tidied and returned."""
        if raw.strip() in ("", "[DONE]"):
            if raw.strip():
                self.receive_eof()
            return None
        try:
            data = jsontext.loads(raw, self._limits)
        except ValueError:
            self.fail(BadResponse, f"an event is not JSON: {raw}")
            return None
        kind, index = member(data, "type", str), _index(data, "output_index")
        if not isinstance(data, dict):
            self.fail(BadResponse, f"an event is not a JSON object: {raw}")
        elif kind in _DELTAS and isinstance(data.get("delta"), str):
            part = _index(data, "content_index") or _index(data, "summary_index")
            return _WireDelta(kind, self._whole_characters(data["delta"]), index, part)
        elif kind in ("response.output_item.added", "response.output_item.done"):
            item, done = member(data, "item", dict), kind.endswith("done")
            if item:
                # With no index, each item follows the last.
                if "output_index" not in data:
                    index = self._assembly.items_done
                self._assembly.add_item(index, item, raw, done)
            self._events.append((ItemDone if done else ItemAdded)(item, index, kind, data))
        elif kind in _ENDINGS:
            self._finish(member(data, "response", dict), kind.removeprefix("response."))
        elif kind in ("error", "response.error") or (not kind and data.get("error")):
            self._end_in_server_error(data)
        else:
            self._latest = member(data, "response", dict) or self._latest
            self._events.append(OtherEvent(kind, data))
        return None

    def _whole_characters(self, delta: str) -> str:
        """Hold back half an emoji until its other half comes, so that each delta can be printed."""
        text = jsontext.join_text([self._half_character, delta])
        self._half_character = text[-1] if "\ud800" <= text[-1:] <= "\udbff" else ""
        return text.removesuffix(self._half_character)

    def _read_plain_body(self) -> None:
        try:
            data = jsontext.loads(self._body.decode("utf-8-sig", "replace"), self._limits)
        except LimitExceeded as error:
            return self.fail(BadResponse, str(error), error.limit)
        except ValueError:
            data = None
        if isinstance(data, dict) and (data.get("error") or "output" in data or "status" in data):
            status = member(data, "status", str) or ("output" in data and "completed")
            if data.get("error"):
                return self._finish(data, "failed")
            if status in (
                "completed",
                "incomplete",
                "failed",
                "cancelled",
                "queued",
                "in_progress",
            ):
                return self._finish(data, str(status))
        seen = error_message(self._status, self._body[:_MAX_ERROR_BODY])
        self.fail(BadResponse, f"the reply is not a response ({seen})")

    def _read_error_body(self) -> None:
        body, detail = self._body[:_MAX_ERROR_BODY], {}
        with suppress(ValueError, LimitExceeded):
            detail = member(jsontext.loads(bytes(body), self._limits), "error", dict)
        self._end_in_error(StatusError, error_message(self._status, body), detail)

    def _finish(self, data: JSONObject, status: str) -> None:
        self._latest = {**self._latest, **data}
        # A server may send `response.completed` whatever became of the response.
        if status == "completed" and data.get("status") in ("incomplete", "failed", "cancelled"):
            status = data["status"]
        response = self._response(status, member(data, "output", list))
        if status in ("failed", "cancelled") or data.get("error"):
            self._end_in_server_error({"error": data.get("error") or f"status {status}"}, response)
            return
        self._catch_up("response.reasoning_text.delta", response.reasoning)
        self._catch_up("response.output_text.delta", response.text)
        if response.refusal:
            self._end_in_error(
                ResponseRefused, f"the model refused: {response.refusal}", {}, response
            )
        elif response.incomplete_reason == "content_filter":
            message = "a content filter stopped the response"
            self._end_in_error(ResponseRefused, message, {"code": "content_filter"}, response)
        else:
            self._end(Finished(response, f"response.{status}"))

    def _catch_up(self, kind: str, text: str) -> None:
        """Give text that came with no deltas as one, so that a loop over deltas misses nothing."""
        event = _DELTAS[kind]
        if text and event not in map(_DELTAS.get, self._delta_types):
            raw = jsontext.dumps({"type": kind, "delta": text}).decode()
            self._events.append(event(text, 0, 0, kind, raw))

    def _response(self, status: str, final: list[Any]) -> Response:
        items = [item for item in final if isinstance(item, dict)]
        return Response(status, self._assembly.output(items, status == "completed"), self._latest)

    def _end_in_server_error(self, data: JSONObject, partial: Response | None = None) -> None:
        detail = member(data, "error", dict) or data
        message = member(detail, "message", str) or member(data, "error", str) or "no reason given"
        self._end_in_error(ResponseFailed, f"the response failed: {message}", detail, partial)

    def _end_in_error(
        self,
        kind: type[ResponseError],
        message: str,
        detail: JSONObject,
        partial: Response | None = None,
    ) -> None:
        code, param = (
            self._safe(str(value)) if isinstance(value, str | int) else None
            for value in (detail.get("code"), detail.get("param"))
        )
        partial = partial or self._response("failed", [])
        error = kind(self._safe(message), self._status, partial, code, param, self._headers)
        self._end(Failed(error))

    def _safe(self, text: str) -> str:
        return hide_key(one_line(text), self._api_key)

    def _end(self, outcome: Finished | Failed) -> None:
        self.outcome = outcome
        self._events.append(outcome)
        self._assembly, self._body = Assembly(self._limits), bytearray()


def _index(data: Any, name: str) -> int:
    value = data.get(name) if isinstance(data, dict) else None
    return int(value) if isinstance(value, int | float) and abs(value) < 2**63 else 0


def _header_dict(headers: Mapping[str, str] | Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    if isinstance(headers, Mapping):
        return {name.lower(): value for name, value in headers.items()}
    return {name.decode("latin-1").lower(): value.decode("latin-1") for name, value in headers}
