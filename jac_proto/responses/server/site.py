"""`Site`, the entry to the Responses server, which makes a machine for each client."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from jac_proto._support.access import OnRecord
from jac_proto._support.budget import Budget
from jac_proto._transport.http.admission import Gate
from jac_proto._transport.http.credentials import Authenticate
from jac_proto._transport.http.exchange import Exchange, Headers
from jac_proto._transport.http.server import HttpServer, Upgrade
from jac_proto._transport.websocket import ServerWebSocket
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.model.runs import RunLimiter
from jac_proto.responses.server.background import BackgroundRuns
from jac_proto.responses.server.database import Database
from jac_proto.responses.server.reply import ResponseReply
from jac_proto.responses.server.request import Shared
from jac_proto.responses.server.routes import route
from jac_proto.responses.server.storage import Storage
from jac_proto.responses.server.store import ResponseStore
from jac_proto.responses.server.websocket import (
    SUBPROTOCOL,
    SocketServer,
    SocketSession,
    is_responses_path,
)
from jac_proto.wire.codes import Code


class Site:
    """A Responses server without the I/O. It holds the keys and the stored responses.

    Each `now` is in seconds, on any clock that does not go back.

    Args:
        authenticate: A function from a request's key, or None if it has none, to the user's name,
            such as `Keys`. Any other result refuses the request.
        wall_time: Gives the seconds since 1970, for timestamps and the Date header.
        model_name: The name or names that `GET /v1/models` lists. The first stands in when a
            request names no model.
        limits: The sizes, counts and timeouts.
        lock: A lock for the shared state. Pass one if several threads use the site.
        budget: The memory to share with other servers or JAC sessions. By default the site has its
            own.
        origins: The origins whose web pages may use the server. `*` allows all.
        on_record: Called with the `AccessRecord` of each response and refusal. It must not raise or
            call the machine back.
        folder: Gives a user's `ModelRequest.folder`.
        random: Gives the random bytes for ids.
        database: Keeps responses beyond the process. Run each machine's `next_job` then.
        on_store_error: Called with a line for the log whenever the database fails, on any thread.
        limiter: Pass a `RunLimiter` to offer background responses, each of which it counts. Drive
            the `background` of each reply that has one then.

    Raises:
        LocalProtocolError: An origin is malformed.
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
        database: Database | None = None,
        on_store_error: Callable[[str], object] = lambda line: None,
        limiter: RunLimiter | None = None,
    ) -> None:
        self.wall_time = wall_time
        """The function that gives the seconds since 1970."""
        self.limits = limits
        """The limits of every machine that the site makes."""
        self.budget = budget or Budget(limits, lock)
        """The count of the memory that the site holds for each user."""
        memory = ResponseStore(limits, self.budget, lock := lock or nullcontext())
        storage = Storage(memory, database, limits, wall_time, on_store_error)
        names = (model_name,) if isinstance(model_name, str) else tuple(model_name)
        self._shared = Shared(
            limits,
            storage,
            BackgroundRuns(storage, limits, wall_time, lock, limiter),
            self.budget,
            names,
            int(wall_time()),
            wall_time,
            random,
            on_record,
            folder,
        )
        routes = partial(route, self._shared)
        self.gate = Gate(authenticate, routes, self.budget, origins, on_record, random)

    def connection(self, now: float, *, full: bool = False) -> HttpServer[ResponseReply]:
        """Return the machine for one client's socket.

        Args:
            now: The time at which the socket was accepted.
            full: True if you have too many connections. The request is then refused with 503.
        """
        return HttpServer(self.gate, self.limits, self.wall_time, now, full)

    def route(
        self, method: str, target: str, headers: Headers, now: float
    ) -> Exchange[ResponseReply]:
        """Begin a request whose head your own HTTP server has parsed.

        Args:
            method: The method, in upper case.
            target: The path, with any query.
            headers: The headers as pairs of bytes, with names in lower case.
            now: The current time.

        Returns:
            The exchange to feed the body to. If the request is refused, as for a wrong key, its
                answer is already complete.
        """
        verdict = self.gate.check(method, target, headers)
        return self.gate.open(method, target, headers, verdict, now)[0]

    def websocket(self, upgrade: Upgrade, now: float) -> SocketServer | None:
        """Return the machine that takes over a socket for WebSocket mode.

        Args:
            upgrade: The event from the socket's `HttpServer`.
            now: The current time.

        Returns:
            The machine, which has its answer to the upgrade ready to send. It is None if the path
                does not end in `/responses`, and the upgrade then belongs to a JAC machine.
        """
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
        """Return the machine for a WebSocket that your own server has upgraded and will frame.

        Args:
            user: The user, whom you have authenticated.
            now: The current time.
            headers: The upgrade's headers, with names in lower case, for `ModelRequest.headers`.
        """
        return SocketSession(self._shared, user, headers, partial(self.gate.refused, user), now)
