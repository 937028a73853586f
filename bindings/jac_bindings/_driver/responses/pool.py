"""A Responses client's connections: opened on need, used by one request at a time, then kept."""

import os
import threading
from collections.abc import Callable
from functools import partial
from ssl import SSLContext
from time import monotonic

from jac_bindings._driver.net.dial import dial
from jac_bindings._driver.net.link import Link
from jac_bindings._driver.runtime.base import Event as Signal
from jac_bindings._driver.runtime.base import Runtime
from jac_proto.errors import ConnectionLost, LocalProtocolError
from jac_proto.http.url import Url
from jac_proto.limits import Limits
from jac_proto.responses import Event, ResponsesConnection

# The end of a body usually follows its last event at once. Past this, a new connection is quicker.
_DRAIN_WAIT = 0.1


class Channel:
    """One connection and its machine."""

    def __init__(self, link: Link, connection: ResponsesConnection) -> None:
        self._link = link
        self._connection = connection
        self._paused = False
        with link.lock:
            link.install(connection, self._react)

    @property
    def state(self) -> str:
        """The machine's state."""
        return self._connection.state

    def send(self, body: bytes) -> bool:
        """Start a request. False if the connection cannot take one."""
        with self._link.lock:
            if self.state != "idle":
                return False
            self._connection.send_request(body, now := monotonic())
            self._link.advance(now)
            return True

    async def receive(self) -> list[Event]:
        """The next events of the reply: at least one."""
        await self._link.wait(lambda: self._connection.has_events)
        with self._link.lock:
            events = self._connection.events()
            if self._paused:
                self._link.advance(monotonic())
        return events

    async def drain(self) -> None:
        """Give the last reply's body a moment to end."""
        await self._link.wait(lambda: self.state != "draining", monotonic() + _DRAIN_WAIT)

    def abort(self) -> None:
        """Close at once, which tells the server to stop."""
        with self._link.lock:
            self._link.abort(monotonic())

    def _react(self, now: float) -> None:
        if self.state == "closed":
            self._link.abort(now)
        elif self._connection.backlogged != self._paused:
            self._paused = not self._paused
            self._connection.pause(self._paused, now)
            self._link.pause(self._paused)


class Pool:
    """The connections of one client in one process. Any task or thread may use it."""

    def __init__(
        self,
        rt: Runtime,
        url: Url,
        ssl: SSLContext | None,
        limits: Limits,
        connection: Callable[[], ResponsesConnection],
    ) -> None:
        self.rt = rt
        self._dial = partial(dial, rt, url, ssl, limits)
        self._connection = connection
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._idle: list[Channel] = []
        self._in_use: set[Channel] = set()
        self._sleepers: set[Signal] = set()
        self._closed = False

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy. Its sockets and locks are the parent's."""
        return self._pid != os.getpid()

    def check_open(self) -> None:
        """Raise LocalProtocolError if the pool can no longer be used."""
        if self.inherited:
            raise LocalProtocolError("this request was started before the process forked")
        if self._closed:
            raise LocalProtocolError("the client is closed")

    async def send(self, body: bytes) -> Channel:
        """Send a request on a kept connection, or else a new one. `release` the result."""
        while True:
            self.check_open()
            with self._lock:
                if kept := self._idle.pop() if self._idle else None:
                    self._in_use.add(kept)
            channel = kept or Channel(await self._dial(), self._connection())
            try:
                with self._lock:
                    self._in_use.add(channel)
                self.check_open()
                await channel.drain()
                if channel.send(body):
                    return channel
                if not kept:
                    raise ConnectionLost("the server closed the connection at once")
            except BaseException:
                self.release(channel, keep=False)
                raise
            self.release(channel, keep=False)

    def release(self, channel: Channel, keep: bool) -> None:
        """Keep `channel` for another request, or close it."""
        if self.inherited:
            return
        with self._lock:
            self._in_use.discard(channel)
            if keep := keep and not self._closed:
                self._idle.append(channel)
        if not keep:
            channel.abort()

    async def sleep(self, signal: Signal, seconds: float) -> None:
        """Wait, but not past `signal`, which `close` sets too."""
        self._sleepers.add(signal)
        try:
            self.check_open()
            await signal.wait(monotonic() + seconds)
        finally:
            self._sleepers.discard(signal)

    def close(self) -> None:
        """Close every connection. Requests in progress fail."""
        with self._lock:
            self._closed = True
            channels = [*self._idle, *self._in_use]
            self._idle.clear()
        for channel in channels:
            channel.abort()
        for signal in self._sleepers.copy():
            signal.set()


def pool_factory(
    url: Url, api_key: str | None, allow_cleartext: bool, ssl: SSLContext | None, limits: Limits
) -> Callable[[Runtime], Pool]:
    """What makes pools with these settings. A bad URL or key is refused now, not at a request."""
    connection = partial(
        ResponsesConnection, url, api_key=api_key, allow_cleartext=allow_cleartext, limits=limits
    )
    connection()
    return lambda rt: Pool(rt, url, ssl, limits, connection)
