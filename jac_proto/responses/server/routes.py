"""What the connections of one server share: its routes, its keys and its stored responses.

Which path and method lead where, once a request's key has been checked.
"""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeAlias
from urllib.parse import parse_qsl, unquote

import attrs

from jac_proto._support import jsontext
from jac_proto._support.access import OnRecord
from jac_proto._support.budget import Budget, Hold
from jac_proto._transport.http.admission import Gate
from jac_proto._transport.http.credentials import Authenticate
from jac_proto._transport.http.exchange import Answer, Exchange, Headers
from jac_proto._transport.http.server import HttpServer, Upgrade
from jac_proto._transport.websocket import ServerWebSocket
from jac_proto.errors import ModelError
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.responses.server import stored_routes
from jac_proto.responses.server.body import parse_body
from jac_proto.responses.server.compaction import CompactionAnswer
from jac_proto.responses.server.exchange import ResponseExchange
from jac_proto.responses.server.fields import no_background, required
from jac_proto.responses.server.reply import ResponseReply
from jac_proto.responses.server.request import (
    ParsedRequest,
    Shared,
    charge_history,
    find_previous,
    read_request,
)
from jac_proto.responses.server.steps import Steps
from jac_proto.responses.server.store import ResponseStore, StoredResponse
from jac_proto.responses.server.websocket import (
    SUBPROTOCOL,
    SocketServer,
    SocketSession,
    is_responses_path,
)
from jac_proto.responses.server.writer import EventStream, WholeResponse
from jac_proto.wire.codes import PATH, Code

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

_Steps: TypeAlias = Steps[ResponseReply | None]


def route(
    shared: Shared, method: str, path: str, query: str, user: str, headers: Headers, now: float
) -> Exchange[ResponseReply]:
    """Begin a request of `user`, from its head alone."""
    name, key, methods = _find(path)
    if method in methods and method != "DELETE" and name in _HANDLERS:

        def handle(body: bytes, answer: Answer, hold: Hold, now: float) -> _Steps:
            return _HANDLERS[name](
                _Asked(shared, user, headers, key, query, answer, hold, now), body
            )

        return ResponseExchange(handle, headers, Hold(shared.budget, user), shared.limits, now)
    exchange: Exchange[ResponseReply] = Exchange(now)
    answer = exchange.answer
    try:
        if method in methods:
            asked = _Asked(
                shared, user, headers, key, query, answer, Hold(shared.budget, user), now
            )
            asked.answer_at_once(name)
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


def _find(path: str) -> tuple[str, str, tuple[str, ...]]:
    """The route's name, the id in the path and the methods that it takes."""
    path = "/" + path.rstrip("/")
    for name, pattern, methods in _ROUTES:
        if found := pattern.search(path):
            return name, unquote(found[found.lastindex or 0]), methods
    return "", "", ()


@attrs.frozen
class _Asked:
    """One request, and what each route does with it. A route refuses by raising ModelError."""

    _shared: Shared
    _user: str
    _headers: Headers
    _key: str
    _query: str
    _answer: Answer
    _hold: Hold
    _now: float

    def create(self, data: bytes) -> _Steps:
        body = yield from parse_body(data, self._hold, self._shared.limits)
        parsed = yield from self._read(body, compact=False)
        outlet = (EventStream if parsed.stream else WholeResponse)(self._answer)
        return ResponseReply(parsed, outlet, self._now)

    def compact(self, data: bytes) -> _Steps:
        body = yield from parse_body(data, self._hold, self._shared.limits)
        required(body, "model", str)
        parsed = yield from self._read(body | {"store": False, "stream": False}, compact=True)
        return ResponseReply(parsed, CompactionAnswer(self._answer), self._now)

    def retrieve(self, data: bytes) -> _Steps:
        stored = self._stored()
        self._hold.resize(stored.size)  # For the copy that waits until the client reads it.
        stored_routes.retrieve(stored, dict(parse_qsl(self._query)), self._answer)
        yield from ()
        return None

    def list_input(self, data: bytes) -> _Steps:
        stored = self._stored()
        charge_history(stored, self._hold)
        yield from stored_routes.list_input(stored, dict(parse_qsl(self._query)), self._answer)
        return None

    def answer_at_once(self, route: str) -> None:
        names = self._shared.model_names
        match route:
            case "health":
                self._send({"status": "ok"})
            case "models":
                self._send({"object": "list", "data": [*map(self._model, names)]})
            case "model" if self._key in names:
                self._send(self._model(self._key))
            case "model":
                message = "this server lists no model of that name"
                raise ModelError(message, status=404, code="model_not_found", param="model")
            case "input_tokens":
                message = "this server does not count tokens, so it has no /responses/input_tokens"
                raise ModelError(message, status=404, code="unsupported_endpoint")
            case "cancel":
                raise no_background()
            case _:
                self._shared.history.delete(self._user, self._stored())
                self._send({"id": self._key, "object": "response", "deleted": True})

    def _read(self, body: dict[str, Any], compact: bool) -> Steps[ParsedRequest]:
        shared, user, now = self._shared, self._user, self._now
        parent = find_previous(body, user, shared, now)
        return read_request(
            body, parent, user, self._headers, shared, self._hold, now, compact=compact
        )

    def _stored(self) -> StoredResponse:
        if stored := self._shared.history.find(self._user, self._key, self._now):
            return stored
        raise ModelError("this server has no response of that id", status=404, code="not_found")

    def _model(self, name: str) -> dict[str, Any]:
        created = self._shared.started_at
        return {"id": name, "object": "model", "created": created, "owned_by": "jac-proto"}

    def _send(self, value: object) -> None:
        self._answer.json(200, jsontext.dumps(value))


_HANDLERS: dict[str, Callable[[_Asked, bytes], _Steps]] = {
    "responses": _Asked.create,
    "compact": _Asked.compact,
    "response": _Asked.retrieve,
    "input_items": _Asked.list_input,
}


class Site:
    """A Responses server without the I/O.

    `wall_time` gives seconds since 1970. `model_name` is what `GET /v1/models` lists, and stands
    in when a request names no model; of several names, the first does. Pass a `lock` if several
    threads share the site. `origins` and `on_record` are as for `serve`. `folder` gives a
    user's `ModelRequest.folder`.
    """

    def __init__(
        self,
        authenticate: Authenticate,
        wall_time: Callable[[], float],
        *,
        model_name: str | Sequence[str] = "default",
        limits: Limits = DEFAULT_LIMITS,
        lock: AbstractContextManager[object] | None = None,
        budget: Budget | None = None,
        origins: Iterable[str] = (),
        on_record: OnRecord | None = None,
        folder: Callable[[str], Any] = lambda user: None,
        random: Callable[[int], bytes] = os.urandom,
    ) -> None:
        self.wall_time = wall_time
        self.limits = limits
        self.budget = budget or Budget(limits, lock)
        history = ResponseStore(limits, self.budget, lock or nullcontext())
        names = (model_name,) if isinstance(model_name, str) else tuple(model_name)
        self._shared = Shared(
            limits,
            history,
            self.budget,
            names,
            int(wall_time()),
            wall_time,
            random,
            on_record,
            folder,
        )
        routes = partial(route, self._shared)
        self.gate = Gate(authenticate, routes, self.budget, origins, on_record)

    def connection(self, now: float, *, full: bool = False) -> HttpServer[ResponseReply]:
        """A byte-level machine for one client. Its events are replies to run, and `Upgrade`."""
        return HttpServer(self.gate, self.limits, self.wall_time, now, full)

    def route(
        self, method: str, target: str, headers: Headers, now: float
    ) -> Exchange[ResponseReply]:
        """Begin one request, from its head alone. Header names must be in lower case."""
        verdict = self.gate.check(method, target, headers)
        return self.gate.open(method, target, headers, verdict, now)[0]

    def websocket(self, upgrade: Upgrade, now: float) -> SocketServer | None:
        """The byte-level machine that takes over a connection, if it asks for WebSocket mode."""
        if not is_responses_path(upgrade.path):
            return None
        socket = ServerWebSocket(
            now,
            path=None,
            subprotocol=SUBPROTOCOL,
            optional=True,
            limits=self.limits,
            budget=self.budget,
            over_budget_code=Code.LIMIT.value,
            on_record=self._shared.on_record,
        )
        server = SocketServer(socket, self.session(upgrade.user, now, upgrade.headers))
        socket.accept(upgrade, now)
        server.receive_data(upgrade.rest, now)
        return server

    def session(self, user: str, now: float, headers: Headers = ()) -> SocketSession:
        """WebSocket mode for a connection of `user` that your own server has upgraded."""
        return SocketSession(self._shared, user, headers, partial(self.gate.refused, user), now)
