"""What the connections of one server share: its routes, its keys and its stored responses."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

from jac_proto.budget import Budget
from jac_proto.errors import HandshakeError
from jac_proto.http.admission import identify, path_of
from jac_proto.http.auth import Authenticate
from jac_proto.http.exchange import Exchange, Headers
from jac_proto.http.server import HttpServer
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.responses.server.history import History
from jac_proto.responses.server.reply import ResponseReply
from jac_proto.responses.server.routes import route
from jac_proto.responses.server.shared import Shared


class Site:
    """A Responses server without the I/O.

    `wall_time` gives seconds since 1970. `model_name` is what `GET /v1/models` lists, and stands
    in when a request names no model; of several names, the first does. Pass a `lock` if several
    threads share the site.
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
        random: Callable[[int], bytes] = os.urandom,
    ) -> None:
        self.wall_time = wall_time
        self.limits = limits
        self.budget = budget or Budget(limits, lock)
        self._authenticate = authenticate
        history = History(limits, self.budget, lock or nullcontext())
        names = (model_name,) if isinstance(model_name, str) else tuple(model_name)
        self._shared = Shared(
            limits, history, self.budget, names, int(wall_time()), wall_time, random
        )

    def connection(self, now: float) -> HttpServer[ResponseReply]:
        """A byte-level machine for one client. Its events are replies to run, and `Upgrade`."""
        return HttpServer(self.route, self.limits, self.wall_time, now)

    def route(
        self, method: str, target: str, headers: Headers, now: float
    ) -> Exchange[ResponseReply]:
        """Begin one request, from its head alone. Header names must be in lower case."""
        path, query = path_of(target), target.partition("?")[2]
        try:
            is_open = path.rstrip("/").rpartition("/")[2] == "health"
            user = "" if is_open else identify(self._authenticate, headers)
        except HandshakeError as error:
            return _unidentified(error, now)
        return route(self._shared, method, path, query, user, headers, now)


def _unidentified(error: HandshakeError, now: float) -> Exchange[ResponseReply]:
    exchange: Exchange[ResponseReply] = Exchange(now)
    if error.status == 401:
        message = f"{error}; send it as Authorization: Bearer KEY"
        challenge = [(b"www-authenticate", b"Bearer")]
        exchange.answer.error(401, message, "invalid_api_key", headers=challenge)
    else:
        exchange.answer.error(500, str(error), "key_check_failed")
    return exchange
