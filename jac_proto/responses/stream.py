"""One response, from the JSON of its events to typed events, whatever carried them."""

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
# A smaller event is quicker to parse whole. A larger one needs its values counted first.
_SIZES_TO_SKIM = range(4 * KIB, MIB)
_skim = msgspec.json.Decoder(dict[str, dict[str, msgspec.Raw] | str | int | float | None]).decode


class EventReader:
    """Gives events that end in exactly one `Finished` or `Failed`. The peer cannot make it raise.

    `max_output_tokens` is the request's, by which a reply that was cut short can be told.
    `partway` says that the caller has had the stream's start, so no text is given again.
    """

    def __init__(
        self, limits: Limits = DEFAULT_LIMITS, max_output_tokens: int = 0, partway: bool = False
    ) -> None:
        self.outcome: Finished | Failed | None = None
        """The last event, once it has come. Later input is ignored."""
        self.terminated = False
        """The server has sent the response's terminal event. An `error` event is not one."""
        self.status: int | None = None
        """The HTTP status, for errors to carry. The transport sets it, and `headers`."""
        self.headers: dict[str, str] = {}
        self.secrets = Redactor()
        """What is kept out of errors."""
        self._limits = limits
        self._max_output_tokens = max_output_tokens
        self._events: deque[Event] = deque()
        self._assembly = Assembly(limits)
        self._deltas = DeltaReader(self._assembly, self._events)
        self._latest: JSONObject = {}
        self._bookmark: tuple[str, int] | None = None
        self._seen_up_to = -1
        self._partway = partway
        self._had_other = False
        self._had_output = False
        self._untaken: Event | None = None

    @property
    def began(self) -> bool:
        """Whether it has given any event before its last."""
        return self._had_other or bool(self._deltas.seen)

    @property
    def had_output(self) -> bool:
        """Whether any of the model's output has come. `response.created` and its like are none."""
        return self._had_output or bool(self._deltas.seen)

    def start(self, events: deque[Event], secrets: Redactor) -> None:
        """Put all but the last event in `events`. After a failure, go on from `bookmark`."""
        self._seen_up_to = bookmark[1] if (bookmark := self.bookmark()) else -1
        self.outcome, self.status, self.headers, self.secrets = None, None, {}, secrets
        self._events = self._deltas.events = events

    def bookmark(self) -> tuple[str, int] | None:
        """The response's id and its last `sequence_number`, if the server has given both."""
        number = self._sequence_number(last) if (last := self._deltas.last) else -1
        if number >= 0 and (response_id := member(self._latest, "id", str)):
            self._bookmark = response_id, number
        return self._bookmark

    def read(self, texts: Iterable[bytes]) -> None:
        """Take the JSON of the next events."""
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
        """Take a response that was not streamed. Unless `judged`, even a failed one is given."""
        if judged:
            self._finish(data, status_of(data, status), {}, b"")
        else:
            self._latest = data
            self._end(Finished(self._response(status, data), f"response.{status}"))

    def read_refusal(self, status: int, body: bytes, advice: str = "") -> None:
        """Take an HTTP error's body, or its like. `advice` is added if the body blames nothing."""
        self.status, body = status, body[:MAX_ERROR_BODY]
        data = self.parse(body) or {}
        detail, message = member(data, "error", dict), error_message(status, body, self.secrets)
        if detail.get("param") or detail.get("code") in ("model_not_found", NOT_FOUND):
            advice = ""
        self._end_in_error(StatusError, message, detail, data, advice=advice)

    def end(self) -> None:
        """There will be no more events."""
        self.fail(ResponseCut, "the stream ended before the response was finished")

    def fail(self, kind: type[ResponseError], message: str, code: str | None = None) -> None:
        """End the reply, unless it has ended, because the transport failed."""
        if not self.outcome:
            self._end_in_error(kind, message, {"code": code}, {})

    def events(self) -> list[Event]:
        """The events since the last call."""
        events = list(self._events)
        self._events.clear()
        if self._untaken:
            events.append(self._untaken)
            self._untaken = None
        return events

    def result(self) -> Response:
        """The response of a reply that has ended. Raises its ResponseError if it failed."""
        if self.outcome is None:
            raise LocalProtocolError("the reply has not ended")
        if isinstance(self.outcome, Failed):
            raise self.outcome.error
        return self.outcome.response

    def parse(self, raw: bytes) -> JSONObject | None:
        """`raw` as a JSON object, if it is one within the limits."""
        try:
            return parse_object(raw, self._limits)
        except LimitExceeded:
            return None

    def _sequence_number(self, raw: bytes) -> int:
        number = (self.parse(raw) or {}).get("sequence_number")
        return number if type(number) is int else -1

    def _unseen(self, texts: Iterable[bytes]) -> Iterable[bytes]:
        """A server that ignored `starting_after` must not double the text."""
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
            self._deltas.release_half()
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
        self._had_other, self._had_output = True, self._had_output or is_output(event)
        self._events.append(event)

    def _finish(self, data: JSONObject, status: str, event: JSONObject, raw: bytes) -> None:
        self._latest = {**self._latest, **data}
        response, said = self._response(status, data), event or data
        if status in ("failed", "cancelled"):
            error = {"error": data.get("error") or f"status {status}"}
            return self._end_in_server_error(error, said, response)
        if not self._partway:
            self._deltas.catch_up(response)
        if response.refusal:
            message = f"the model refused: {response.refusal}"
            self._end_in_error(ResponseRefused, message, {}, said, response)
        elif response.incomplete_reason == "content_filter":
            message = "a content filter stopped the response"
            self._end_in_error(ResponseRefused, message, {"code": "content_filter"}, said, response)
        else:
            self._end(Finished(response, f"response.{response.status}", event, raw))

    def _response(self, status: str, data: JSONObject) -> Response:
        self._deltas.release_half()
        output = self._assembly.end(status, data)
        response = Response(status, output, self._latest, self.headers)
        allowed = self._max_output_tokens or whole_number(self._latest, "max_output_tokens")
        if allowed and status == "completed" and _stopped_at(allowed, response.usage):
            return attrs.evolve(response, status="incomplete", out_of_tokens=True)
        return response

    def _end_in_server_error(
        self, error: JSONObject, said: JSONObject, partial: Response | None = None
    ) -> None:
        self.headers = self.headers | event_headers(error)
        detail = member(error, "error", dict) or error
        why = member(detail, "message", str) or member(error, "error", str) or "no reason given"
        kind = ResponseCut if detail.get("code") == TOO_OLD else ResponseFailed
        self._end_in_error(kind, f"the response failed: {why}", detail, said, partial)

    def _end_in_error(
        self,
        kind: type[ResponseError],
        message: str,
        detail: JSONObject,
        said: JSONObject,
        partial: Response | None = None,
        advice: str = "",
    ) -> None:
        # Secrets are hidden first, since `one_line` could cut one in two and leave its start.
        secrets = self.secrets
        self._deltas.release_half()
        code, param = (
            one_line(secrets.hide_in_code(str(value))) if isinstance(value, str | int) else None
            for value in (detail.get("code"), detail.get("param"))
        )
        # A cut stream may be resumed, so its items are left open.
        partial = partial or Response("failed", self._assembly.so_far(), self._latest, self.headers)
        with_echo_decoded(member(said, "response", dict))
        message, said = one_line(secrets.hide(message)) + advice, secrets.hide_in_error(said)
        self._end(Failed(kind(message, self.status, partial, code, param, self.headers, said)))

    def _end(self, outcome: Finished | Failed) -> None:
        self.outcome = self._untaken = outcome


def _stopped_at(limit: int, usage: Usage | None) -> bool:
    """Whether a response that is said to be `completed` was really cut at `max_output_tokens`.

    llama.cpp and Ollama stop exactly at the limit, say `completed`, and report no reasoning tokens.
    xAI counts reasoning in `output_tokens` but not against the limit, so its total can pass the
    limit or equal it by chance. A total that is part reasoning and part answer thus proves nothing.
    """
    if not (usage and usage.output_tokens == limit):
        return False
    return not 0 < usage.thinking_tokens < limit


def _skimmed(raw: bytes, limits: Limits) -> JSONObject | None:
    """A long event that holds a response, parsed but for the fields that repeat the request."""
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


def parse_object(raw: bytes, limits: Limits) -> JSONObject | None:
    """A server's JSON object, or None for anything else. Raises LimitExceeded."""
    try:
        try:
            data = jsontext.loads(raw, limits)
        except UnicodeError:
            data = jsontext.loads(raw.decode("utf-8", "replace"), limits)
    except ValueError:
        return None
    return data if isinstance(data, dict) else None


def header_dict(headers: Mapping[str, str] | Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    """Headers by their names in lower case."""
    if isinstance(headers, Mapping):
        return {name.lower(): value for name, value in headers.items()}
    return {name.decode("latin-1").lower(): value.decode("latin-1") for name, value in headers}
