"""One reply, streamed or plain, from its status, headers and body to events."""

from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from jac_proto import jsontext
from jac_proto.errors import LimitExceeded, LocalProtocolError
from jac_proto.http.auth import hide_key
from jac_proto.http.errors import error_message, one_line
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.responses.assembly import Assembly
from jac_proto.responses.deltas import DeltaReader, is_delta
from jac_proto.responses.errors import (
    BadResponse,
    ResponseCut,
    ResponseError,
    ResponseFailed,
    ResponseRefused,
    StatusError,
)
from jac_proto.responses.events import Event, Failed, Finished, ItemAdded, ItemDone, OtherEvent
from jac_proto.responses.response import JSONObject, Response, member, whole_number
from jac_proto.sse import SSEDecoder

_ENDINGS = {"response.completed", "response.incomplete", "response.failed"}
_STATUSES = {"completed", "incomplete", "failed", "cancelled", "queued", "in_progress"}
_MAX_ERROR_BODY = 64 * 1024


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
        self._deltas = DeltaReader(self._assembly, self._events)
        self._latest: JSONObject = {}
        self._body = bytearray()
        self._succeeded = 200 <= status < 300
        media_type = self._headers.get("content-type", "").partition(";")[0].strip().lower()
        streamed = self._succeeded and media_type == "text/event-stream"
        self._sse = SSEDecoder(limits) if streamed else None

    def receive_data(self, data: bytes | memoryview) -> None:
        """Take the next bytes of the body."""
        if self.outcome:
            return
        try:
            if self._sse:
                if texts := self._sse.feed_data(data):
                    self._read_events(iter(texts))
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
        events = self._events.copy()
        self._events.clear()
        return events

    def result(self) -> Response:
        """The response of a reply that has ended. Raises its ResponseError if it failed."""
        if self.outcome is None:
            raise LocalProtocolError("the reply has not ended")
        if isinstance(self.outcome, Failed):
            raise self.outcome.error
        return self.outcome.response

    def _read_events(self, texts: Iterator[bytes]) -> None:
        while not self.outcome and (raw := self._deltas.read_usual(texts)) is not None:
            if raw.strip() == b"[DONE]":
                self.receive_eof()
            elif raw.strip():
                self._read_event(raw)

    def _read_event(self, raw: bytes) -> None:
        try:
            data = self._parse(raw)
        except ValueError:
            data = None
        kind = member(data, "type", str)
        if not isinstance(data, dict):
            shown = raw[:_MAX_ERROR_BODY].decode("utf-8", "replace")
            self.fail(BadResponse, f"an event is not a JSON object: {shown}")
        elif is_delta(data):
            self._deltas.read_unusual(data, raw)
        elif kind in ("response.output_item.added", "response.output_item.done"):
            item, done = member(data, "item", dict), kind.endswith("done")
            # With no index, each item follows the last.
            indexed = "output_index" in data
            index = whole_number(data, "output_index") if indexed else self._assembly.items_done
            if item:
                self._assembly.add_item(index, item, len(raw), done)
            self._events.append((ItemDone if done else ItemAdded)(item, index, kind, data))
        elif kind in _ENDINGS:
            self._finish(member(data, "response", dict), kind.removeprefix("response."))
        elif kind in ("error", "response.error") or (not kind and data.get("error")):
            self._end_in_server_error(data)
        else:
            self._latest = member(data, "response", dict) or self._latest
            self._events.append(OtherEvent(kind, data))

    def _parse(self, raw: bytes) -> Any:
        try:
            return jsontext.loads(raw, self._limits)
        except UnicodeError:
            return jsontext.loads(raw.decode("utf-8", "replace"), self._limits)

    def _read_plain_body(self) -> None:
        try:
            data = self._parse(bytes(self._body).removeprefix(BOM_UTF8))
        except LimitExceeded as error:
            return self.fail(BadResponse, str(error), error.limit)
        except ValueError:
            data = None
        if isinstance(data, dict):
            status = member(data, "status", str) or ("completed" if "output" in data else "")
            if data.get("error") or status in _STATUSES:
                return self._finish(data, "failed" if data.get("error") else status)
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
        self._deltas.catch_up(response)
        if response.refusal:
            self._end_in_error(
                ResponseRefused, f"the model refused: {response.refusal}", {}, response
            )
        elif response.incomplete_reason == "content_filter":
            message = "a content filter stopped the response"
            self._end_in_error(ResponseRefused, message, {"code": "content_filter"}, response)
        else:
            self._end(Finished(response, f"response.{status}"))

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
        self._deltas.release_half()
        self._events.append(outcome)


def _header_dict(headers: Mapping[str, str] | Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    if isinstance(headers, Mapping):
        return {name.lower(): value for name, value in headers.items()}
    return {name.decode("latin-1").lower(): value.decode("latin-1") for name, value in headers}
