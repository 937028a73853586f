"""Reads one response, from the JSON of its events to typed events, whatever carried them.

Deltas go through `DeltaReader`'s fast path. Every other event is parsed here and given to an
`Assembly`, which builds the output. The invariant is that the events end in exactly one `Finished`
or `Failed`, whatever the server sends, and that later input changes nothing. Only `start` undoes a
failure, so that a background stream can go on from where it was cut.
"""

from collections import deque
from collections.abc import Iterable, Mapping

import attrs
import msgspec

from jac_proto._support import jsontext
from jac_proto._support.redaction import Redactor
from jac_proto._transport.http.errors import error_message, one_line
from jac_proto.errors import LimitExceeded, LocalProtocolError
from jac_proto.limits import DEFAULT_LIMITS, KIB, MIB, Limits
from jac_proto.model import Usage
from jac_proto.responses.assembly import Assembly, ending_of, output_index, status_of
from jac_proto.responses.deltas import DeltaReader, is_delta
from jac_proto.responses.errors import (
    BadResponse,
    ResponseCut,
    ResponseError,
    ResponseFailed,
    ResponseRefused,
    StatusError,
    event_headers,
)
from jac_proto.responses.events import (
    Event,
    Failed,
    Finished,
    ItemAdded,
    ItemDone,
    OtherEvent,
    is_output,
)
from jac_proto.responses.response import (
    ECHOED,
    JSONObject,
    Response,
    member,
    whole_number,
    with_echo_decoded,
)

MAX_ERROR_BODY = 64 * 1024
NOT_FOUND = "previous_response_not_found"
TOO_OLD = "websocket_connection_limit_reached"
# An event of these sizes is skimmed, which leaves the request that it echoes unparsed. A smaller
# one is quicker to parse whole. A larger one must first have its values counted against the limits.
_SIZES_TO_SKIM = range(4 * KIB, MIB)
_skim = msgspec.json.Decoder(dict[str, dict[str, msgspec.Raw] | str | int | float | None]).decode


class EventReader:
    """Turns the JSON of a response's events into typed events, for use with any transport.

    The events end in exactly one `Finished` or `Failed`. Nothing that the server sends makes a
    method raise, apart from `result`.

    Args:
        limits: The sizes that the events and the output must keep to.
        max_output_tokens: The request's limit, if it has one. Some servers call a response
            `completed` when they have stopped it at this limit.
        partway: The stream starts after events that the caller has had, so text that comes only in
            the final response is not given as a delta.
    """

    def __init__(
        self, limits: Limits = DEFAULT_LIMITS, max_output_tokens: int = 0, partway: bool = False
    ) -> None:
        self.outcome: Finished | Failed | None = None
        """The last event, once it has come. Later input is ignored."""
        self.terminated = False
        """Whether the server has sent the response's terminal event. `error` is not one."""
        self.status: int | None = None
        """The reply's HTTP status, for errors to carry. The transport sets it."""
        self.headers: dict[str, str] = {}
        """The reply's headers, for the response or the error to carry. The transport sets them."""
        self.secrets = Redactor()
        """The keys and headers that errors must not show."""
        self._limits = limits
        self._max_output_tokens = max_output_tokens
        self._events: deque[Event] = deque()
        self._assembly = Assembly(limits)
        self._deltas = DeltaReader(self._assembly, self._events)
        self._latest: JSONObject = {}  # The response object as the server last sent it.
        self._bookmark: tuple[str, int] | None = None
        self._seen_up_to = -1
        self._partway = partway
        self._had_other_event = False
        self._had_output = False
        self._unread_outcome: Event | None = None

    @property
    def began(self) -> bool:
        """Whether the reply has had any event apart from its last."""
        return self._had_other_event or bool(self._deltas.seen)

    @property
    def had_output(self) -> bool:
        """Whether any of the model's output has come. `response.created` and its like are none."""
        return self._had_output or bool(self._deltas.seen)

    def start(self, events: deque[Event], secrets: Redactor) -> None:
        """Begin a reply, or after a failure go on from `bookmark`.

        Args:
            events: The queue in which to put every event but the last.
            secrets: The keys and headers that errors must not show.
        """
        self._seen_up_to = bookmark[1] if (bookmark := self.bookmark()) else -1
        self.outcome, self.status, self.headers, self.secrets = None, None, {}, secrets
        self._events = self._deltas.events = events

    def bookmark(self) -> tuple[str, int] | None:
        """Return the response's id and last `sequence_number`, if the server has given both."""
        number = self._sequence_number(last) if (last := self._deltas.last) else -1
        if number >= 0 and (response_id := member(self._latest, "id", str)):
            self._bookmark = response_id, number
        return self._bookmark

    def read(self, texts: Iterable[bytes]) -> None:
        """Take `texts`, each of which is the JSON of one event or the closing `[DONE]`."""
        if self._seen_up_to >= 0:
            texts = self._unseen(texts)
        rest = iter(texts)
        try:
            while not self.outcome and (raw := self._deltas.read_usual(rest)) is not None:
                if raw.strip() not in (b"", b"[DONE]"):
                    self._read_event(raw)
                elif raw.strip():
                    self.end()
        except LimitExceeded as error:
            self.fail(BadResponse, str(error), error.limit)

    def read_whole(self, data: JSONObject, status: str, judged: bool = True) -> None:
        """Take a response that was not streamed.

        Args:
            data: The server's response object.
            status: The status that it claims.
            judged: If False, the reply ends in `Finished` even if the response has failed.
        """
        if judged:
            self._finish(data, status_of(data, status), {}, b"")
        else:
            self._latest = data
            self._end(Finished(self._response(status, data), f"response.{status}"))

    def read_refusal(self, status: int, body: bytes, advice: str = "") -> None:
        """End the reply with a `StatusError`.

        Args:
            status: The HTTP status.
            body: The error's body, or over a WebSocket its `error` event.
            advice: A hint to add to the message, unless the body already says what is wrong.
        """
        self.status, body = status, body[:MAX_ERROR_BODY]
        data = self.parse(body) or {}
        detail, message = member(data, "error", dict), error_message(status, body, self.secrets)
        if detail.get("param") or detail.get("code") in ("model_not_found", NOT_FOUND):
            advice = ""
        self._end_in_error(StatusError, message, detail, data, advice=advice)

    def end(self) -> None:
        """Note that the stream has ended. A response that has not finished fails as cut."""
        self.fail(ResponseCut, "the stream ended before the response was finished")

    def fail(self, kind: type[ResponseError], message: str, code: str | None = None) -> None:
        """End the reply because its transport has failed. This does nothing if it has ended.

        Args:
            kind: The class of the error, such as `ResponseCut`.
            message: The error's text.
            code: The error's `code`.
        """
        if not self.outcome:
            self._end_in_error(kind, message, {"code": code}, {})

    def events(self) -> list[Event]:
        """Return the events since the last call."""
        events = list(self._events)
        self._events.clear()
        if self._unread_outcome:
            events.append(self._unread_outcome)
            self._unread_outcome = None
        return events

    def result(self) -> Response:
        """Return the response of a reply that has ended.

        Raises:
            ResponseError: The reply failed.
            LocalProtocolError: The reply has not ended.
        """
        if self.outcome is None:
            raise LocalProtocolError("the reply has not ended")
        if isinstance(self.outcome, Failed):
            raise self.outcome.error
        return self.outcome.response

    def parse(self, raw: bytes) -> JSONObject | None:
        """Return `raw` as a JSON object, or None if it is not one or passes a limit."""
        try:
            return parse_object(raw, self._limits)
        except LimitExceeded:
            return None

    def _sequence_number(self, raw: bytes) -> int:
        number = (self.parse(raw) or {}).get("sequence_number")
        return number if type(number) is int else -1

    def _unseen(self, texts: Iterable[bytes]) -> Iterable[bytes]:
        """Drop the events that were read before the cut, in case the server sends them again."""
        for raw in texts:
            if not 0 <= self._sequence_number(raw) <= self._seen_up_to:
                yield raw

    def _read_event(self, raw: bytes) -> None:
        data = _skimmed(raw, self._limits) if len(raw) in _SIZES_TO_SKIM else None
        if (data := data or parse_object(raw, self._limits)) is None:
            shown = raw.decode("utf-8", "replace")
            return self.fail(BadResponse, f"an event is not a JSON object: {shown}")
        kind = member(data, "type", str)
        if is_delta(kind, data):
            return self._deltas.read_unusual(data, raw)
        if kind.endswith(".done"):
            self._deltas.flush_surrogate()
        if status := ending_of(data):
            if kind.startswith("response.") and kind != "response.error":
                self._finish(member(data, "response", dict), status, data, raw)
                self.terminated = True
            else:
                self._end_in_server_error(data, data)
            return
        item = self._assembly.read(data, raw)
        event: Event
        if kind in ("response.output_item.added", "response.output_item.done"):
            index = output_index(data)
            index = item.position if item and index is None else index or 0
            make = ItemDone if kind.endswith("done") else ItemAdded
            event = make(member(data, "item", dict), index, kind, data, raw)
        else:
            if "response" in data:
                self._latest = member(data, "response", dict) or self._latest
            event = OtherEvent(kind, data, raw)
        self._had_other_event, self._had_output = True, self._had_output or is_output(event)
        self._events.append(event)

    def _finish(self, data: JSONObject, status: str, event: JSONObject, raw: bytes) -> None:
        self._latest = {**self._latest, **data}
        response, source = self._response(status, data), event or data
        if status in ("failed", "cancelled"):
            error = {"error": data.get("error") or f"status {status}"}
            return self._end_in_server_error(error, source, response)
        if not self._partway:
            self._deltas.add_missing_deltas(response)
        if response.refusal:
            message = f"the model refused: {response.refusal}"
            self._end_in_error(ResponseRefused, message, {}, source, response)
        elif response.incomplete_reason == "content_filter":
            message = "a content filter stopped the response"
            self._end_in_error(
                ResponseRefused, message, {"code": "content_filter"}, source, response
            )
        else:
            self._end(Finished(response, f"response.{response.status}", event, raw))

    def _response(self, status: str, data: JSONObject) -> Response:
        self._deltas.flush_surrogate()
        output = self._assembly.end(status, data)
        response = Response(status, output, self._latest, self.headers)
        allowed = self._max_output_tokens or whole_number(self._latest, "max_output_tokens")
        if allowed and status == "completed" and _stopped_at(allowed, response.usage):
            return attrs.evolve(response, status="incomplete", out_of_tokens=True)
        return response

    def _end_in_server_error(
        self, error: JSONObject, source: JSONObject, partial: Response | None = None
    ) -> None:
        self.headers = self.headers | event_headers(error)
        detail = member(error, "error", dict) or error
        why = member(detail, "message", str) or member(error, "error", str) or "no reason given"
        kind = ResponseCut if detail.get("code") == TOO_OLD else ResponseFailed
        self._end_in_error(kind, f"the response failed: {why}", detail, source, partial)

    def _end_in_error(
        self,
        kind: type[ResponseError],
        message: str,
        detail: JSONObject,
        source: JSONObject,
        partial: Response | None = None,
        advice: str = "",
    ) -> None:
        """Fail the reply. `detail` has the code and param, and `source` becomes the `data`."""
        # Secrets are hidden first, since `one_line` could cut one in two and leave its start.
        secrets = self.secrets
        self._deltas.flush_surrogate()
        code, param = (
            one_line(secrets.hide_in_code(str(value))) if isinstance(value, str | int) else None
            for value in (detail.get("code"), detail.get("param"))
        )
        # A cut stream may be resumed, so its items are left open.
        partial = partial or Response("failed", self._assembly.so_far(), self._latest, self.headers)
        with_echo_decoded(member(source, "response", dict))
        message, source = one_line(secrets.hide(message)) + advice, secrets.hide_in_error(source)
        self._end(Failed(kind(message, self.status, partial, code, param, self.headers, source)))

    def _end(self, outcome: Finished | Failed) -> None:
        self.outcome = self._unread_outcome = outcome


def parse_object(raw: bytes, limits: Limits) -> JSONObject | None:
    """Return a server's JSON object, or None for anything else. Raises LimitExceeded."""
    try:
        try:
            data = jsontext.loads(raw, limits)
        except UnicodeError:
            data = jsontext.loads(raw.decode("utf-8", "replace"), limits)
    except ValueError:
        return None
    return data if isinstance(data, dict) else None


def header_dict(headers: Mapping[str, str] | Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    """Return headers as a dict, with their names in lower case."""
    if isinstance(headers, Mapping):
        return {name.lower(): value for name, value in headers.items()}
    return {name.decode("latin-1").lower(): value.decode("latin-1") for name, value in headers}


def _stopped_at(limit: int, usage: Usage | None) -> bool:
    """Return True if a response that claims `completed` was really cut at `max_output_tokens`.

    llama.cpp and Ollama stop exactly at the limit, say `completed`, and report no reasoning tokens.
    xAI counts reasoning in `output_tokens` but not against the limit, so its total can pass the
    limit or equal it by chance. A total that is part reasoning and part answer thus proves nothing.
    """
    if not (usage and usage.output_tokens == limit):
        return False
    return not 0 < usage.thinking_tokens < limit


def _skimmed(raw: bytes, limits: Limits) -> JSONObject | None:
    """Parse a long event that holds a response, leaving the fields in `ECHOED` as `Raw`.

    Return None for any other event, which must then be parsed whole.
    """
    if raw.find(b'"response":', 0, 200) < 0:
        return None
    try:
        event = _skim(raw)
    except (ValueError, RecursionError):
        return None
    response = member(event, "response", dict)
    echo = {name: response[name] for name in ECHOED if len(response.get(name, b"")) > KIB}
    response.update(dict.fromkeys(echo))
    data = parse_object(jsontext.dumps(event), limits)
    member(data, "response", dict).update(echo)
    return data
