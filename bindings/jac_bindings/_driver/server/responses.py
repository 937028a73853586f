"""Serves the Responses API on a link, over HTTP or a WebSocket."""

import threading
import time
from collections.abc import Callable, Iterable
from typing import cast

from jac_bindings._driver.link import SocketLink
from jac_bindings._driver.monitor import Monitor
from jac_bindings._driver.runtime.base import LARGE_READ, SMALL_READ, Cancel
from jac_bindings._driver.server.model_runs import start_model
from jac_bindings._driver.server.service import Service, look_up
from jac_proto._transport.http.credentials import Authenticate
from jac_proto.responses.server import ResponseReply, Site, SocketServer, Upgrade


class HttpSite:
    """What one server's HTTP connections share."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.core = Site(
            cast(Authenticate, service.keys.check),
            time.time,
            model_name=service.model_name,
            limits=service.limits,
            lock=threading.Lock(),
            budget=service.budget,
            origins=service.origins,
            on_record=service.records.add,
            folder=service.folder,
        )

    def start(self, monitor: Monitor, reply: ResponseReply) -> Cancel:
        """Run the model for `reply`. Call the result once the reply is no longer active."""
        return start_model(monitor, self.service.model, reply)


class Running:
    """The model that runs for a connection's one reply in flight."""

    def __init__(self, monitor: Monitor, site: HttpSite) -> None:
        self._monitor = monitor
        self._site = site
        self._running: tuple[ResponseReply, Cancel] | None = None

    def follow(self, replies: Iterable[ResponseReply]) -> None:
        """Stop a model whose reply has ended, and start one for a new reply. Under the lock."""
        if self._running and not self._running[0].active:
            self._running[1]()
            self._running = None
        for reply in replies:
            if reply.active:
                self._running = reply, self._site.start(self._monitor, reply)


class SocketHandler:
    """Runs the model for each request on one WebSocket. It is called under the lock."""

    def __init__(self, link: SocketLink, site: HttpSite, socket: SocketServer) -> None:
        self._link = link
        self._socket = socket
        self._running = Running(link, site)

    def drain(self, now: float) -> None:
        """Finish the reply in hand, then close."""
        self._socket.drain(now)
        self._link.advance(now)

    def react(self, now: float) -> None:
        """Start and stop what the connection wants. Make it part of the link's `react`."""
        self._running.follow(self._socket.events())


class HttpHandler:
    """Runs the model for each request on one link. It is called under the lock."""

    def __init__(
        self, link: SocketLink, site: HttpSite, upgrade: Callable[[Upgrade, float], None]
    ) -> None:
        self._link = link
        self._upgrade = upgrade
        self.http = site.core.connection(time.monotonic())
        self._running = Running(link, site)
        self._stop_lookup: Cancel | None = None

    def drain(self, now: float) -> None:
        """Finish the reply in hand, then close."""
        self.http.drain(now)
        self._link.advance(now)

    def _key_checked(self, verdict: object) -> None:
        with self._link.lock:
            now, self._stop_lookup = time.monotonic(), None
            self._link.pause(False)
            self.http.key_checked(verdict, now)
            self._link.advance(now)

    def react(self, now: float) -> None:
        """Start and stop what the connection wants. Make it part of the link's `react`."""
        self._running.follow(())
        self._link.read_size = LARGE_READ if self.http.expected > SMALL_READ else SMALL_READ
        if self._stop_lookup and self.http.state != "key":
            self._stop_lookup()
            self._stop_lookup = None
            self._link.pause(False)
        if self.http.lookup:
            lookup, self.http.lookup = self.http.lookup, None
            self._link.pause(True)
            self._stop_lookup = look_up(self._link.rt, lookup, self._key_checked)
        for event in self.http.events():
            if isinstance(event, Upgrade):
                self._upgrade(event, now)
            else:
                self._running.follow([event])
        if self.http.state == "closed":
            self._link.close(now)
