"""A Responses client's connections, and the settings by which they are opened.

A connection is opened when a request finds none that it can use. It belongs to that request's call
until the call releases it, and the pool then keeps it for the next. The core chooses among the kept
ones, and says when each must stop reading or close.
"""

import os
import threading
from collections.abc import Callable, Mapping
from ssl import SSLContext
from time import monotonic
from typing import TypeAlias

import attrs

from jac_bindings._driver.client.dial import ApiKey, Dial, check_credentials, open_link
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

# The end of a body usually follows its last event at once. If it takes more seconds than this,
# opening another connection is quicker than waiting for it.
_DRAIN_WAIT = 0.1

Tap: TypeAlias = Callable[[list[Event]], bool]
"""Is offered the events of one read, on the runtime, and returns True if it has taken them."""


class Remote:
    """The settings for reaching one Responses server.

    A bad URL, key or header raises LocalProtocolError here, rather than at the first request.
    """

    def __init__(
        self,
        url: str | Url,
        *,
        api_key: ApiKey = None,
        headers: Mapping[str, str] | None = None,
        allow_cleartext: bool = False,
        ssl: SSLContext | None = None,
        dial: Dial | None = None,
        retry: RetryPolicy | None = None,
        limits: Limits = DEFAULT_LIMITS,
        websocket: bool = False,
        blocking: bool = False,
    ) -> None:
        self.url = parse_url(url) if isinstance(url, str) else url
        if not websocket:
            check_http_url(self.url)
        check_credentials(self.url, api_key, headers, allow_cleartext, blocking, dial)
        self.dial = dial
        self.api_key = api_key
        self.ssl = ssl
        self.retry = retry or RetryPolicy()
        self.limits = limits
        self.websocket = websocket
        self._headers = dict(headers or {})
        self._allow_cleartext = allow_cleartext
        self._last_headers: tuple[object, dict[str, str]] = None, {}

    def check_headers(self, headers: Mapping[str, str] | None) -> dict[str, str]:
        """Return a copy of one call's headers. Raises LocalProtocolError if they cannot be sent."""
        user_headers(self.url, None, headers, self._allow_cleartext)
        return dict(headers or {})

    def with_credentials(self, operation: Operation, key: str | None) -> Operation:
        """Return `operation` with the key and the client's headers. Its own headers win."""
        given, (last, checked) = (key, dict(operation.headers)), self._last_headers
        if given != last:  # Nearly every request has the key and headers of the one before.
            lines = user_headers(self.url, key, self._headers | given[1], self._allow_cleartext)
            checked = {name.decode(): value.decode() for name, value in lines.items()}
            self._last_headers = given, checked
        return operation.with_headers(checked)

    def new_machine(self, operation: Operation, proxy: Proxy | None) -> BaseConnection:
        """Return the machine for a new connection. `operation` must have its credentials."""
        url, cleartext, limits = self.url, self._allow_cleartext, self.limits
        if operation.websocket:
            return ResponsesWebSocket(
                url,
                monotonic(),
                headers=operation.headers,
                allow_cleartext=cleartext,
                limits=limits,
            )
        # A client in WebSocket mode may have a ws:// URL, but calls such as `retrieve` use HTTP.
        url = attrs.evolve(url, scheme="https" if url.secure else "http")
        return ResponsesConnection(
            url, monotonic(), allow_cleartext=cleartext, limits=limits, proxy=proxy
        )


class PooledConnection:
    """One socket, and the core's connection machine that it feeds."""

    def __init__(self, link: SocketLink, machine: BaseConnection) -> None:
        self.link = link
        self.machine = machine
        self._bell = link.rt.bell()
        self._feed: Feed[Event] | None = None

    async def send(self, operation: Operation) -> bool:
        """Start a request. Return False if the connection turns out to be unable to take one."""
        machine, link = self.machine, self.link
        await link.wait(lambda: machine.state != "draining", monotonic() + _DRAIN_WAIT)
        with link.lock:
            if machine.state != "idle":
                return False
            machine.send_request(operation, now := monotonic())
            self._advance(now)
            return True

    async def receive(self, tap: Tap | None = None) -> list[Event]:
        """Wait for the next events of the reply. There are none only after its last was taken.

        During the wait, `tap` is offered the events of each read. A gateway passes tokens on that
        way without waking this task for each one.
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
            link.set_fast_path(offer)
        try:
            while not (machine.queue or machine.reader.outcome):
                await self._bell.wait()
        finally:
            if tap:
                link.set_fast_path(self._bell.ring)
        with link.lock:
            events = machine.events()
            if machine.held:
                link.advance(monotonic())  # The queue is empty now, so reading can resume.
        return events

    def share_queue(self, feed: Feed[Event]) -> bool:
        """Let `feed`'s reader pop events straight from the machine's queue, without the lock.

        That lasts until the reply ends or reading pauses. Return False if the reply has ended
        already, in which case its last events must be taken with `receive`.
        """
        with self.link.lock:
            if self.machine.reader.outcome:
                return False
            self._feed, feed.events, feed.bell = feed, self.machine.queue, self._bell
            feed.fast_path, feed.link = True, self.link
            if self.machine.held:
                self.link.advance(monotonic())
            return True

    def close(self) -> None:
        """Close at once, which tells the server to stop."""
        with self.link.lock:
            self.machine.end(now := monotonic(), wait=False)
            self._advance(now)

    def _advance(self, now: float) -> None:
        # The machine is installed only once it has a request. A server may refuse us before we
        # have spoken, and the link keeps those bytes until then, so they are read as the reply.
        if self.link.machine is not self.machine:
            self.link.install(self.machine, self._react)
            self.link.set_fast_path(self._bell.ring)
        self.link.advance(now)

    def _react(self, now: float) -> None:
        machine, was_held = self.machine, self.machine.held
        if machine.state == "closed":
            self.link.flush(now)  # A WebSocket still has its close frame to send.
            self.link.abort(now)
        elif machine.apply_backpressure(now) != was_held:
            self.link.pause(machine.held)
        if self._feed and (machine.reader.outcome or machine.held):
            self._feed.fast_path, self._feed = False, None
        self._bell.ring()


class Pool:
    """The connections of one client in one process. Any task or thread may use it."""

    def __init__(self, rt: Runtime, remote: Remote) -> None:
        self.rt = rt
        self.remote = remote
        self.interrupts: set[Callable[[], object]] = set()
        """`close` calls each of these, to end waits such as a retry's or a round of tools."""
        self._lock = threading.Lock()
        self._idle: list[PooledConnection] = []
        self._in_use: set[PooledConnection] = set()
        self._closed = False

    @property
    def connected(self) -> bool:
        """Whether a connection is open. This takes no lock, so a finaliser may ask."""
        return not all(each.link.stopped for each in [*self._idle, *self._in_use.copy()])

    def check_open(self) -> None:
        """Raise LocalProtocolError if the pool can no longer be used."""
        if self.rt.inherited:
            raise LocalProtocolError("this request was started before the process forked")
        if self._closed:
            raise LocalProtocolError("the client is closed")

    def reuse(self, operation: Operation) -> PooledConnection | None:
        """Take the kept connection that is best for `operation`, if any. You must `release` it."""
        with self._lock:
            idle = {each.machine: each for each in self._idle if each.machine.state != "closed"}
            busy = [each.machine for each in self._in_use]
            use, close = choose_connection(operation, list(idle), busy)
            found, surplus = idle.pop(use) if use else None, idle.pop(close) if close else None
            self._idle = list(idle.values())
            if found:
                self._in_use.add(found)
        if surplus:
            surplus.close()
        return found

    async def open(self, operation: Operation) -> PooledConnection:
        """Open a new connection for `operation`. You must `release` it."""
        remote = self.remote
        proxy = None if remote.dial else choose_proxy(remote.url, os.environ, operation.websocket)
        connection = PooledConnection(
            await open_link(self.rt, remote.url, remote.ssl, remote.limits, proxy, remote.dial),
            remote.new_machine(operation, proxy),
        )
        with self._lock:
            self._in_use.add(connection)
        return connection

    def release(self, connection: PooledConnection, keep: bool = False) -> None:
        """Take back a connection, and either `keep` it for another request or close it."""
        if self.rt.inherited:
            return
        with self._lock:
            self._in_use.discard(connection)
            if keep := keep and not (self._closed or connection.link.stopped):
                self._idle.append(connection)
        if not keep:
            connection.close()

    def close(self) -> None:
        """Close every connection. Requests in progress fail, and their tools are stopped."""
        with self._lock:
            self._closed = True
            connections = [*self._idle, *self._in_use]
            self._idle.clear()
        for interrupt in self.interrupts.copy():
            interrupt()
        for connection in connections:
            connection.close()
