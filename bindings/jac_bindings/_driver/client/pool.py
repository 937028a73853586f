"""A Responses client's connections: opened on need, used by one request at a time, then kept.

The settings for reaching one Responses server.
"""

import os
import threading
from collections.abc import Callable, Mapping
from ssl import SSLContext
from time import monotonic
from typing import TypeAlias

import attrs

from jac_bindings._driver.client.dial import ApiKey, check_credentials, dial
from jac_bindings._driver.feed import Feed
from jac_bindings._driver.link import SocketLink
from jac_bindings._driver.runtime.base import Runtime
from jac_proto._transport.http.credentials import user_headers
from jac_proto._transport.http.proxy import Proxy, choose_proxy
from jac_proto._transport.http.url import Url, parse_url
from jac_proto.errors import LocalProtocolError
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.responses import (
    Event,
    Operation,
    ResponsesConnection,
    ResponsesWebSocket,
    RetryPolicy,
)
from jac_proto.responses.client.connection import BaseConnection
from jac_proto.responses.client.http import check_http_url
from jac_proto.responses.client.reuse import choose_connection


class Remote:
    """A bad URL, key or header is refused when this is made, not at a request."""

    def __init__(
        self,
        url: str | Url,
        *,
        api_key: ApiKey = None,
        headers: Mapping[str, str] | None = None,
        allow_cleartext: bool = False,
        ssl: SSLContext | None = None,
        retry: RetryPolicy | None = None,
        limits: Limits = DEFAULT_LIMITS,
        websocket: bool = False,
        blocking: bool = False,
    ) -> None:
        self.url = parse_url(url) if isinstance(url, str) else url
        if not websocket:
            check_http_url(self.url)
        check_credentials(self.url, api_key, headers, allow_cleartext, blocking)
        self.api_key = api_key
        self.ssl = ssl
        self.retry = retry or RetryPolicy()
        self.limits = limits
        self.websocket = websocket
        self._headers = dict(headers or {})
        self._allow_cleartext = allow_cleartext
        self._last_signed: tuple[object, dict[str, str]] = None, {}

    def check_headers(self, headers: Mapping[str, str] | None) -> dict[str, str]:
        """A copy of one call's headers. Raises LocalProtocolError if they cannot be sent."""
        user_headers(self.url, None, headers, self._allow_cleartext)
        return dict(headers or {})

    def signed(self, operation: Operation, key: str | None) -> Operation:
        """`operation` with the key and the client's headers, over which its own win."""
        given, (last, checked) = (key, dict(operation.headers)), self._last_signed
        if given != last:  # Nearly every request has the key and headers of the one before.
            lines = user_headers(self.url, key, self._headers | given[1], self._allow_cleartext)
            checked = {name.decode(): value.decode() for name, value in lines.items()}
            self._last_signed = given, checked
        return operation.with_headers(checked)

    def machine(
        self, operation: Operation, proxy: Proxy | None
    ) -> ResponsesConnection | ResponsesWebSocket:
        """The machine for a new connection that takes the signed `operation`."""
        url, cleartext, limits = self.url, self._allow_cleartext, self.limits
        if operation.websocket:
            return ResponsesWebSocket(
                url,
                monotonic(),
                headers=operation.headers,
                allow_cleartext=cleartext,
                limits=limits,
            )
        # A client in WebSocket mode has only `create` there, and may have been given a ws:// URL.
        url = attrs.evolve(url, scheme="https" if url.secure else "http")
        return ResponsesConnection(
            url, monotonic(), allow_cleartext=cleartext, limits=limits, proxy=proxy
        )


# The end of a body usually follows its last event at once. Past this, a new connection is quicker.
_DRAIN_WAIT = 0.1

Tap: TypeAlias = Callable[[list[Event]], bool]
"""Takes the events of one read, on an event loop, or declines them."""


class PooledConnection:
    """One connection and its machine."""

    def __init__(self, link: SocketLink, machine: BaseConnection) -> None:
        self.link = link
        self.machine = machine
        self._bell = link.rt.bell()
        self._feed: Feed[Event] | None = None

    async def send(self, operation: Operation) -> bool:
        """Start a request. False if the connection cannot take one."""
        machine, link = self.machine, self.link
        await link.wait(lambda: machine.state != "draining", monotonic() + _DRAIN_WAIT)
        with link.lock:
            if machine.state != "idle":
                return False
            machine.send_request(operation, now := monotonic())
            self._advance(now)
            return True

    async def receive(self, tap: Tap | None = None) -> list[Event]:
        """The next events of the reply. At least one, unless its last has been taken.

        Meanwhile `tap` is offered the events of each earlier read, which saves waking this task.
        """
        machine, link = self.machine, self.link

        def offer() -> None:
            if not machine.queue:
                return
            if tap and tap(list(machine.queue)):
                machine.queue.clear()
            else:
                self._bell.ring()

        if tap:
            link.on_events = offer
        try:
            while not (machine.queue or machine.reader.outcome):
                await self._bell.wait()
        finally:
            link.on_events = self._bell.ring
        with self.link.lock:
            events = machine.events()
            if machine.held:
                self.link.advance(monotonic())
        return events

    def lend(self, feed: Feed[Event]) -> bool:
        """Let `feed`'s reader take events directly while it is `calm`. False if the reply is over.

        The last event is never among those, and is for `receive`.
        """
        with self.link.lock:
            if self.machine.reader.outcome:
                return False
            self._feed, feed.events, feed.bell, feed.calm = (
                feed,
                self.machine.queue,
                self._bell,
                True,
            )
            if self.machine.held:
                self.link.advance(monotonic())
            return True

    def close(self) -> None:
        """Close at once, which tells the server to stop."""
        with self.link.lock:
            self.machine.end(now := monotonic(), wait=False)
            self._advance(now)

    def _advance(self, now: float) -> None:
        # Not sooner, so that an answer which came before the first request is read as its own.
        if self.link.machine is not self.machine:
            self.link.install(self.machine, self._react)
            self.link.on_events = self._bell.ring
        self.link.advance(now)

    def _react(self, now: float) -> None:
        if self.machine.state == "closed":
            self.link.flush(now)  # A WebSocket says goodbye.
            self.link.abort(now)
        elif self.machine.held != self.machine.apply_backpressure(now):
            self.link.pause(self.machine.held)
        if self._feed and (self.machine.reader.outcome or self.machine.held):
            self._feed.calm, self._feed = False, None
        self._bell.ring()


class Pool:
    """The connections of one client in one process. Any task or thread may use it."""

    def __init__(self, rt: Runtime, remote: Remote) -> None:
        self.rt = rt
        self.remote = remote
        self.interrupts: set[Callable[[], object]] = set()
        """What `close` calls, to end the waits that are not for a connection's events."""
        self._lock = threading.Lock()
        self._idle: list[PooledConnection] = []
        self._in_use: set[PooledConnection] = set()
        self._closed = False

    @property
    def connected(self) -> bool:
        """Whether it has a connection open. This takes no lock, so a finaliser may ask."""
        return not all(line.link.stopped for line in [*self._idle, *self._in_use.copy()])

    def check_open(self) -> None:
        """Raise LocalProtocolError if the pool can no longer be used."""
        if self.rt.inherited:
            raise LocalProtocolError("this request was started before the process forked")
        if self._closed:
            raise LocalProtocolError("the client is closed")

    def reuse(self, operation: Operation) -> PooledConnection | None:
        """The kept connection that is best for `operation`, if there is one. `release` it."""
        with self._lock:
            idle = {line.machine: line for line in self._idle if line.machine.state != "closed"}
            use, close = choose_connection(
                operation, list(idle), [line.machine for line in self._in_use]
            )
            found, surplus = idle.pop(use) if use else None, idle.pop(close) if close else None
            self._idle = list(idle.values())
            if found:
                self._in_use.add(found)
        if surplus:
            surplus.close()
        return found

    async def open(self, operation: Operation) -> PooledConnection:
        """A new connection for `operation`. `release` it."""
        remote = self.remote
        proxy = choose_proxy(remote.url, os.environ, operation.websocket)
        line = PooledConnection(
            await dial(self.rt, remote.url, remote.ssl, remote.limits, proxy),
            remote.machine(operation, proxy),
        )
        with self._lock:
            self._in_use.add(line)
        return line

    def release(self, line: PooledConnection, keep: bool = False) -> None:
        """Keep `line` for another request, or close it."""
        if self.rt.inherited:
            return
        with self._lock:
            self._in_use.discard(line)
            if keep := keep and not (self._closed or line.link.stopped):
                self._idle.append(line)
        if not keep:
            line.close()

    def close(self) -> None:
        """Close every connection. Requests in progress fail, and their tools are stopped."""
        with self._lock:
            self._closed = True
            lines = [*self._idle, *self._in_use]
            self._idle.clear()
        for interrupt in self.interrupts.copy():
            interrupt()
        for line in lines:
            line.close()
