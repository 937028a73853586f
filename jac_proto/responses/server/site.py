"""What the connections of one server share: its routes, its keys and its stored responses."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from jac_proto.access import OnRecord
from jac_proto.budget import Budget
from jac_proto.http.auth import Authenticate
from jac_proto.http.exchange import Exchange, Headers
from jac_proto.http.gate import Gate
from jac_proto.http.server import HttpServer, Upgrade
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.responses.server.history import ResponseStore
from jac_proto.responses.server.reply import ResponseReply
from jac_proto.responses.server.request import Shared
from jac_proto.responses.server.routes import route
from jac_proto.responses.server.session import SocketSession
from jac_proto.responses.server.socket import SUBPROTOCOL, SocketServer, is_its_path
from jac_proto.websocket import ServerWebSocket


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

    def connection(self, now: float) -> HttpServer[ResponseReply]:
        """A byte-level machine for one client. Its events are replies to run, and `Upgrade`."""
        return HttpServer(self.gate, self.limits, self.wall_time, now)

    def route(
        self, method: str, target: str, headers: Headers, now: float
    ) -> Exchange[ResponseReply]:
        """Begin one request, from its head alone. Header names must be in lower case."""
        verdict = self.gate.check(method, target, headers)
        return self.gate.open(method, target, headers, verdict, now)[0]

    def websocket(self, upgrade: Upgrade, now: float) -> SocketServer | None:
        """The byte-level machine that takes over a connection, if it asks for WebSocket mode."""
        if not is_its_path(upgrade.path):
            return None
        socket = ServerWebSocket(
            now,
            path=None,
            subprotocol=SUBPROTOCOL,
            optional=True,
            authenticate=lambda key: upgrade.user,
            limits=self.limits,
            budget=self.budget,
            on_record=self._shared.on_record,
        )
        server = SocketServer(socket, self.session(upgrade.user, now, upgrade.headers))
        server.receive_data(upgrade.data, now)
        return server

    def session(self, user: str, now: float, headers: Headers = ()) -> SocketSession:
        """WebSocket mode for a connection of `user` that your own server has upgraded."""
        return SocketSession(self._shared, user, headers, partial(self.gate.refused, user), now)
