"""What the connections of one server share: its routes, its keys and its stored responses."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from jac_proto import jsontext
from jac_proto.errors import HandshakeError
from jac_proto.http.admission import identify, path_of
from jac_proto.http.auth import Authenticate
from jac_proto.http.exchange import Exchange, Headers
from jac_proto.http.server import HttpServer
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.responses.server.exchange import ResponseExchange
from jac_proto.responses.server.history import History
from jac_proto.responses.server.reply import ResponseReply
from jac_proto.responses.server.shared import Shared
from jac_proto.wire.codes import PATH

_METHODS = {"responses": ("POST",), "models": ("GET", "HEAD"), "health": ("GET", "HEAD")}


class Site:
    """A Responses server without the I/O.

    `wall_time` gives seconds since 1970. `model_name` is what `GET /v1/models` lists, and stands
    in when a request names no model. Pass a `lock` if several threads share the site.
    """

    def __init__(
        self,
        authenticate: Authenticate,
        wall_time: Callable[[], float],
        *,
        model_name: str = "default",
        limits: Limits = DEFAULT_LIMITS,
        lock: AbstractContextManager[object] | None = None,
        random: Callable[[int], bytes] = os.urandom,
    ) -> None:
        self.wall_time = wall_time
        self.model_name = model_name
        self.limits = limits
        history = History(limits, lock or nullcontext())
        self._shared = Shared(limits, history, model_name, wall_time, random)
        self._authenticate = authenticate
        self._created = int(wall_time())

    def connection(self, now: float) -> HttpServer[ResponseReply]:
        """A byte-level machine for one client. Its events are replies to run, and `Upgrade`."""
        return HttpServer(self.route, self.limits, self.wall_time, now)

    def route(
        self, method: str, target: str, headers: Headers, now: float
    ) -> Exchange[ResponseReply]:
        """Begin one request, from its head alone. Header names must be in lower case."""
        # Only the end of the path counts, so any prefix or mount point works.
        path = path_of(target).rstrip("/")
        endpoint = path.rpartition("/")[2]
        try:
            user = "" if endpoint == "health" else identify(self._authenticate, headers)
        except HandshakeError as error:
            return _unidentified(error, now)
        if (method, endpoint) == ("POST", "responses"):
            return ResponseExchange(self._shared, user, headers, now)
        exchange: Exchange[ResponseReply] = Exchange(now)
        answer = exchange.answer
        if path.endswith(PATH):
            message = "a JAC session needs a WebSocket upgrade, which a proxy must pass on"
            answer.error(400, message, "upgrade_required")
        elif endpoint not in _METHODS:
            message = "no such path; this server has POST /v1/responses and GET /v1/models"
            answer.error(404, message, "not_found")
        elif method not in _METHODS[endpoint]:
            allowed = ", ".join(_METHODS[endpoint])
            message = f"this path takes only {allowed}"
            answer.error(405, message, "method_not_allowed", None, [(b"allow", allowed.encode())])
        elif endpoint == "models":
            entry = {"object": "model", "created": self._created, "owned_by": "jac-proto"}
            entries = [{"id": self.model_name, **entry}]
            answer.json(200, jsontext.dumps({"object": "list", "data": entries}))
        else:
            answer.json(200, b'{"status":"ok"}')
        return exchange


def _unidentified(error: HandshakeError, now: float) -> Exchange[ResponseReply]:
    exchange: Exchange[ResponseReply] = Exchange(now)
    if error.status == 401:
        message = f"{error}; send it as Authorization: Bearer KEY"
        challenge = [(b"www-authenticate", b"Bearer")]
        exchange.answer.error(401, message, "invalid_api_key", headers=challenge)
    else:
        exchange.answer.error(500, str(error), "key_check_failed")
    return exchange
