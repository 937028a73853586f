"""Serves HTTP on a link: the Responses API, until a client asks for a WebSocket."""

import threading
import time
from collections.abc import Callable

import attrs

from jac_bindings._driver.net.link import Link
from jac_bindings._driver.runtime.base import Cancel, log
from jac_bindings._driver.runtime.monitor import Monitor
from jac_bindings._driver.server.service import Service
from jac_bindings._driver.work.models import start_model
from jac_proto.responses.server import ResponseReply, Site, Upgrade


class HttpSite:
    """What one server's HTTP connections share."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.core = Site(
            self._authenticate,
            time.time,
            model_name=service.model_name,
            limits=service.limits,
            lock=threading.Lock(),
        )

    def start(self, monitor: Monitor, reply: ResponseReply) -> Cancel:
        """Run the model for `reply`. Call the result once the reply is no longer active."""
        if folder := self.service.folder(reply.request.user):
            reply.request = attrs.evolve(reply.request, folder=folder)
        return start_model(monitor, self.service.model, reply)

    def _authenticate(self, key: str | None) -> str | None:
        try:
            return self.service.authenticate(key)
        except Exception:
            log.exception("the key check failed")  # The core turns it into a 500.
            raise


class HttpHandler:
    """Runs the model for each request on one link. Every method is called under its lock."""

    def __init__(self, link: Link, site: HttpSite, upgrade: Callable[[bytes, float], None]) -> None:
        self._link = link
        self._site = site
        self._upgrade = upgrade
        self.http = site.core.connection(time.monotonic())
        self._running: tuple[ResponseReply, Cancel] | None = None
        link.install(self.http, self._react)

    def drain(self, now: float) -> None:
        """Finish the reply in hand, then close."""
        self.http.drain(now)
        self._link.advance(now)

    def _react(self, now: float) -> None:
        if self._running and not self._running[0].active:
            self._running[1]()
            self._running = None
        for event in self.http.events():
            if isinstance(event, Upgrade):
                self._upgrade(event.data, now)
            elif event.active:
                self._running = event, self._site.start(self._link, event)
        if self.http.state == "closed":
            self._link.close(now)
