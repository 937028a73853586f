"""The Responses API's HTTP routes: which method and path lead where, and what each answers.

A request gets here only after its key has been checked. A route that has a body to read or a store
to ask goes through a `ResponseExchange`, which paces it.
Any other is answered from the head alone.
"""

import re
from collections.abc import Callable
from itertools import groupby
from typing import Any, TypeAlias
from urllib.parse import parse_qsl, unquote

import attrs

from jac_proto._support import jsontext
from jac_proto._support.budget import Hold
from jac_proto._support.request_ids import TRACEPARENT, RequestIds, valid_traceparent
from jac_proto._transport.http.admission import header_text
from jac_proto._transport.http.exchange import Answer, Exchange, Headers
from jac_proto.errors import ModelError
from jac_proto.model import ITEM_SIZE
from jac_proto.responses.server.background import BackgroundRun, not_found, unfinished_json
from jac_proto.responses.server.body import parse_body
from jac_proto.responses.server.compaction import CompactionFramer
from jac_proto.responses.server.database import Unfinished
from jac_proto.responses.server.exchange import ResponseExchange, Start
from jac_proto.responses.server.fields import BadField, choice, required
from jac_proto.responses.server.framing import JsonFramer, SseFramer
from jac_proto.responses.server.reply import ResponseReply
from jac_proto.responses.server.request import (
    ParsedRequest,
    Shared,
    find_previous,
    read_request,
    reserve_history,
)
from jac_proto.responses.server.steps import Steps
from jac_proto.responses.server.store import ItemList, StoredResponse, as_listed
from jac_proto.responses.server.writer import response_json
from jac_proto.wire.codes import PATH

_READ = ("GET", "HEAD")
# Only the end of a path counts, so any prefix or mount point works. The first match wins.
_ROUTES = [
    (name, re.compile(pattern + r"\Z"), methods)
    for name, pattern, methods in [
        ("health", "/health", _READ),
        ("responses", "/responses", ("POST",)),
        ("models", "/models", _READ),
        ("compact", "/responses/compact", ("POST",)),
        ("input_tokens", "/responses/input_tokens", ("POST",)),
        ("input_items", "/responses/([^/]+)/input_items", _READ),
        ("cancel", "/responses/([^/]+)/cancel", ("POST",)),
        ("response", "/responses/([^/]+)", (*_READ, "DELETE")),
        ("model", "/models/(.+)", _READ),
    ]
]
_EVENT_NUMBER = re.compile(r"-1|[0-9]{1,15}")
_PAGE_SIZES = {str(size): size for size in range(1, 101)}
_IDS_IN_A_STEP = 500

_Steps: TypeAlias = Steps[None]


def route(
    shared: Shared, method: str, path: str, query: str, user: str, headers: Headers, now: float
) -> Exchange[ResponseReply]:
    """Return the exchange for a request of `user`, from its head alone."""
    name, resource_id, methods = _find(path)
    name = "delete" if method == "DELETE" else name
    if method in methods and name in _HANDLERS:

        def handle(
            body: bytes, answer: Answer, reservation: Hold, start: Start, now: float
        ) -> _Steps:
            request = _Request(
                shared, user, headers, resource_id, query, answer, reservation, start, now
            )
            return _HANDLERS[name](request, body)

        return ResponseExchange(handle, headers, Hold(shared.budget, user), shared.limits, now)
    exchange: Exchange[ResponseReply] = Exchange(now)
    answer = exchange.answer
    try:
        if method in methods:
            answer.json(200, jsontext.dumps(_plain_answer(shared, name, resource_id)))
        elif methods:
            allowed = ", ".join(methods)
            message = f"this path takes only {allowed}"
            answer.error(405, message, "method_not_allowed", None, [(b"allow", allowed.encode())])
        elif path.rstrip("/").endswith(PATH):
            message = "a JAC session needs a WebSocket upgrade, which a proxy must pass on"
            answer.error(400, message, "upgrade_required")
        else:
            message = "no such path; this server has POST /v1/responses and GET /v1/models"
            answer.error(404, message, "not_found")
    except ModelError as error:
        answer.error(error.status or 400, str(error), error.code or "", error.param)
    return exchange


@attrs.frozen
class _Request:
    """One request, and what each route does with it. A route refuses by raising ModelError."""

    _shared: Shared
    _user: str
    _headers: Headers
    _id: str
    _query: str
    _answer: Answer
    _reservation: Hold
    _start: Start
    _now: float

    def create(self, data: bytes) -> _Steps:
        body = yield from parse_body(data, self._reservation, self._shared.limits)
        parsed = yield from self._read(body, compact=False)
        if parsed.settings["background"]:
            stream = yield from self._begin_in_background(parsed)
            del data, body, parsed  # A slow client's stream can outlast the request's reservation.
            yield from stream or ()
        else:
            framer = (SseFramer if parsed.stream else JsonFramer)(self._answer)
            self._start(ResponseReply(parsed, framer, self._now))

    def compact(self, data: bytes) -> _Steps:
        body = yield from parse_body(data, self._reservation, self._shared.limits)
        required(body, "model", str)
        parsed = yield from self._read(body | {"store": False, "stream": False}, compact=True)
        self._start(ResponseReply(parsed, CompactionFramer(self._answer), self._now))

    def retrieve(self, data: bytes) -> _Steps:
        background, query = self._shared.background, dict(parse_qsl(self._query))
        found = yield from background.find(self._user, self._id, self._now)
        if not found or query.get("stream", "false").lower() == "false":
            return self._send_response(found)
        if isinstance(found, StoredResponse) and found.events is None:
            problem = "needs a response that was made with `background`"
            raise BadField("stream", problem, "unsupported_parameter")
        if not _EVENT_NUMBER.fullmatch(after := query.get("starting_after", "-1")):
            raise BadField("starting_after", "must be an event's sequence_number")
        del found  # A stream may last long, and this holds a whole conversation.
        return (yield from self._stream(self._id, int(after) + 1))

    def cancel(self, data: bytes) -> _Steps:
        found = yield from self._shared.background.cancel(self._user, self._id, self._now)
        if isinstance(found, StoredResponse) and found.events is None:
            problem = "only a response that was made with `background` can be cancelled"
            raise ModelError(problem, status=400, code="invalid_value", param="background")
        self._send_response(found)

    def delete(self, data: bytes) -> _Steps:
        if not (yield from self._shared.background.delete(self._user, self._id, self._now)):
            raise not_found()
        self._send({"id": self._id, "object": "response", "deleted": True})

    def list_input(self, data: bytes) -> _Steps:
        """Answer with one page of all the items that the model was given."""
        stored = yield from self._shared.background.find(self._user, self._id, self._now)
        if not stored:
            raise not_found()
        if isinstance(stored, Unfinished):
            problem = "a background response's input can be listed once it has ended and is stored"
            raise ModelError(problem, status=409, code="response_not_finished", should_retry=False)
        query = dict(parse_qsl(self._query))
        reserve_history(stored, self._reservation)
        size = _PAGE_SIZES.get(query.get("limit", "20"))
        if size is None:
            raise BadField("limit", "must be between 1 and 100")
        newest_first = choice(query, "order", ("asc", "desc"), "desc") == "desc"
        places = yield from _input_ids(stored)
        ids = [*reversed(places)] if newest_first else [*places]
        start = 0
        if "after" in query:
            if query["after"] not in places:
                raise BadField("after", "names no item in this list", "item_not_found")
            start = ids.index(query["after"]) + 1
        page = ids[start : start + size]
        listing = {
            "object": "list",
            "data": (yield from _listed(page, places)),
            "first_id": page[0] if page else "",
            "last_id": page[-1] if page else "",
            "has_more": start + size < len(ids),
        }
        self._send(listing)

    def _read(self, body: dict[str, Any], compact: bool) -> Steps[ParsedRequest]:
        shared, user, now = self._shared, self._user, self._now
        parent = yield from find_previous(body, user, shared, now)
        traceparent = valid_traceparent(header_text(self._headers, TRACEPARENT))
        ids = RequestIds(self._answer.request_id, traceparent)
        return (
            yield from read_request(
                body,
                parent,
                user,
                self._headers,
                ids,
                shared,
                self._reservation,
                now,
                compact=compact,
            )
        )

    def _begin_in_background(self, parsed: ParsedRequest) -> Steps[_Steps | None]:
        """Start a background response. Answer for it, or return the steps of its stream."""
        shared, user, now = self._shared, self._user, self._now
        # The request's memory is now needed until the response ends, and not until it is answered.
        parsed.reservation = Hold(shared.budget, user)
        parsed.reservation.force(self._reservation.size)
        self._reservation.release()
        run = BackgroundRun(shared.background, user, parsed.id, Hold(shared.budget, user), now)
        reply = ResponseReply(parsed, run, now)
        try:
            yield from shared.background.begin(run)
        except BaseException:
            parsed.reservation.release()
            parsed.source.release()
            raise
        run.start(reply)
        self._start(reply)
        if parsed.stream:
            return self._stream(parsed.id, 0)
        queued = {"status": "queued", "store": True, "output": []}
        self._answer.json(200, response_json(run.fields, queued))
        return None

    def _stream(self, response_id: str, first: int) -> _Steps:
        return self._shared.background.stream(
            self._user, response_id, first, self._answer, self._reservation, self._now
        )

    def _send_response(self, found: StoredResponse | Unfinished | None) -> None:
        if not found:
            raise not_found()
        pieces = (unfinished_json(found),) if isinstance(found, Unfinished) else found.json()
        self._reservation.resize(sum(map(len, pieces)))  # A copy waits until it is read.
        self._answer.json(200, *pieces)

    def _send(self, value: object) -> None:
        self._answer.json(200, jsontext.dumps(value))


_HANDLERS: dict[str, Callable[[_Request, bytes], _Steps]] = {
    "responses": _Request.create,
    "compact": _Request.compact,
    "response": _Request.retrieve,
    "delete": _Request.delete,
    "cancel": _Request.cancel,
    "input_items": _Request.list_input,
}


def _plain_answer(shared: Shared, route: str, name: str) -> dict[str, Any]:
    """Return the answer of a route that needs only the request's head. Raises ModelError."""

    def model(name: str) -> dict[str, Any]:
        created = shared.started_at
        return {"id": name, "object": "model", "created": created, "owned_by": "jac-proto"}

    match route:
        case "health":
            return {"status": "ok"}
        case "models":
            return {"object": "list", "data": [*map(model, shared.model_names)]}
        case "model" if name in shared.model_names:
            return model(name)
        case "model":
            message = "this server lists no model of that name"
            raise ModelError(message, status=404, code="model_not_found", param="model")
    message = "this server does not count tokens, so it has no /responses/input_tokens"
    raise ModelError(message, status=404, code="unsupported_endpoint")


def _find(path: str) -> tuple[str, str, tuple[str, ...]]:
    """Return the route's name, the id in the path and the methods that the route takes."""
    path = "/" + path.rstrip("/")
    for name, pattern, methods in _ROUTES:
        if found := pattern.search(path):
            return name, unquote(found[found.lastindex or 0]), methods
    return "", "", ()


def _input_ids(last: StoredResponse) -> Steps[dict[str, tuple[ItemList, int]]]:
    """Return where each item of the input of `last` is, by id, in order.

    Paging needs ids, so an item is given one if it has none, or has that of an earlier item.
    """
    places: dict[str, tuple[ItemList, int]] = {}
    for stored in reversed(last.lineage()):
        prefix = f"item_{stored.id.removeprefix('resp_')}_"
        for items in stored.input if stored is last else stored.added:
            for index, item_id in enumerate((yield from items.read_ids())):
                if not item_id or item_id in places:
                    item_id = f"{prefix}{len(places)}"
                places[item_id] = items, index
                if not len(places) % _IDS_IN_A_STEP:
                    yield ITEM_SIZE * _IDS_IN_A_STEP
    return places


def _listed(page: list[str], places: dict[str, tuple[ItemList, int]]) -> Steps[list[Any]]:
    """Return the items with the ids in `page`. Only the lists that hold them are decoded."""
    listed = []
    for items, ids in groupby(page, lambda item_id: places[item_id][0]):
        yield len(items.text)
        decoded = items.decoded()
        listed += [as_listed(decoded[places[item_id][1]], item_id) for item_id in ids]
    return listed
