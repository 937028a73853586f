"""Joins a machine that reads and writes bytes to a socket, through TLS if there is any.

The socket's stream calls the link as soon as bytes arrive, and the link passes them straight to the
machine, so a message reaches its waiter in one task switch. Output is taken from the machine only
while the stream is not busy. Whatever a slow peer has not taken therefore stays in the machine,
which can count it and hold back its producers.

A JAC session outlives its socket. Its link, with the lock and the timer that all its tasks share,
then stays the same, and takes over the socket of another link that has done the connecting. Each
callback names its stream, so that a late one from the old socket is recognised and dropped.
"""

from __future__ import annotations

import contextlib
import socket
import sys
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, cast

from jac_bindings._driver.monitor import Monitor, ignore
from jac_bindings._driver.runtime.base import Runtime, Stream, log
from jac_proto._support.machine import Machine
from jac_proto.limits import Limits

if TYPE_CHECKING:
    from jac_bindings._driver.runtime.shared_reading import SharedStream
    from jac_bindings._driver.tls import Tls


_KEEPALIVE_IDLE = 30  # Seconds of silence before the first probe.
_KEEPALIVE_INTERVAL = 15  # Seconds between probes that get no answer.


class SocketLink(Monitor):
    """One connection. Its owner installs a machine, and may replace it later, as at an upgrade.

    `open`, `start`, `drop` and the stream's callbacks take the lock themselves. Call every other
    method under the lock. `on_stop` is called under the lock when the socket is closed.
    """

    machine: Machine
    _stream: Stream

    def __init__(
        self, rt: Runtime, limits: Limits, on_stop: Callable[[], object] | None = None
    ) -> None:
        super().__init__(rt, _NoMachine(self.pause))
        self._tls: Tls | None = None
        self._on_stop = on_stop
        self._on_events: Callable[[], object] | None = None
        self._limits = limits
        self._close_by: float | None = None  # This is set when closing begins.
        self._sent_eof = False
        self._got_eof = False
        self._reading: Stream | None = None  # This is the stream, until closing begins.
        self.shared: SharedStream | None = None
        """On threads, the stream that a waiting caller may read, while only tokens come."""
        self._heir: SocketLink | None = None  # This is the link that has taken our socket.

    async def open(self, sock: socket.socket, set_up: Callable[[], object] | None = None) -> None:
        """Take over `sock`. `set_up` runs under the lock, before anything is read."""

        def attach(stream: Stream) -> None:
            with self.lock:
                self._stream = self._reading = stream
                if set_up:
                    set_up()
                self.advance(monotonic())

        try:
            sock.setblocking(False)
            if sock.family in (socket.AF_INET, socket.AF_INET6):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self.rt.open_stream(sock, self, attach)
        except BaseException:
            if self.opened:
                self.drop()
            else:
                sock.close()
            raise

    def start(self, machine: Machine, react: Callable[[float], None] = ignore) -> None:
        """Take the lock, install the machine, and advance."""
        with self.lock:
            self.install(machine, react)
            self.advance(monotonic())

    def drop(self) -> None:
        """Take the lock, and close at once if there is a socket."""
        with self.lock:
            if self.opened:
                self.abort(monotonic())

    def install(self, machine: Machine, react: Callable[[float], None] = ignore) -> None:
        """Send all further input to `machine`. Call `advance` next, unless inside `react`."""
        before, self.machine = self.machine, machine
        self._on_change, self._on_events = react, None
        if isinstance(before, _NoMachine) and before.early:
            self.pause(False)
            machine.receive_data(before.early, monotonic())
        if self._got_eof:
            machine.receive_eof(monotonic())

    def take_socket(self, other: SocketLink, now: float) -> None:
        """Drop our socket without telling the machine, and go on with that of `other`.

        Hold the lock of `other` and then ours. Call `advance` next.
        """
        if not self.stopped:
            self._stream.abort()
        was_closed = other.stopped
        stream, self._tls, early, ended = other.give_socket(self)
        self._stream = self._reading = stream
        self._close_by, self._sent_eof, self._got_eof, self.stopped = None, False, False, False
        if not was_closed:
            stream.redirect(self)
            stream.pause(False)
        if early:
            self.machine.receive_data(early, now)
        if was_closed:  # The peer has hung up already, so the stream must not be used again.
            self.abort(now)
        elif ended:
            self._end_input(now)

    def give_socket(self, heir: SocketLink) -> tuple[Stream, Tls | None, bytes, bool]:
        """Stop, and return the stream, its TLS, the unread bytes and whether it has ended."""
        early = self.machine.early if isinstance(self.machine, _NoMachine) else b""
        self._heir, self._reading = heir, None
        self.machine, self._on_change = _NoMachine(self.pause), ignore
        self.stop()
        return self._stream, self._tls, early, self._got_eof

    def start_tls(self, tls: Tls) -> None:
        """Pass all further bytes through `tls`."""
        self._tls = tls

    def set_fast_path(self, on_events: Callable[[], object] | None) -> None:
        """Call `on_events` in place of `advance` after a read that has brought only events.

        This is the path of a streamed token, which needs nothing but to wake its reader. The owner
        sets it while such a reader is waiting. None turns it off, and so does `install`.
        """
        self._on_events = on_events

    @property
    def opened(self) -> bool:
        """True once the link has its socket."""
        return hasattr(self, "_stream")

    @property
    def busy(self) -> bool:
        return self._stream.busy and not self.stopped

    def pause(self, paused: bool) -> None:
        """Stop or resume reading from the socket."""
        if not self.stopped:
            self._stream.pause(paused)

    def close(self, now: float) -> None:
        """Send the machine's remaining output and then close, all within `close_timeout`.

        The link goes on reading until the peer closes too. Closing with bytes unread would reset
        the connection, which can destroy an error that we have just sent. A second call does
        nothing.
        """
        if self._close_by is None and not self.stopped:
            self._close_by, self._reading = now + self._limits.close_timeout, None
            self._stream.pause(False)
            if self._close_by < self._timer_at:
                self._set_timer(self._close_by)

    def abort(self, now: float) -> None:
        """Close at once. The machine gets an EOF, and the owner reacts to it shortly."""
        if not self.stopped:
            self.stop()
            self._reading = None
            self._stream.abort()
            self._end_input(now)
            self.soon()
            if self._on_stop:
                self._on_stop()

    def on_data(self, stream: Stream, data: bytes | memoryview) -> None:
        """Give the machine bytes that the stream has read."""
        with self.lock:
            if stream is self._reading:
                now = monotonic()
                try:
                    if tls := self._tls:
                        data = tls.decrypt(data)
                    only_events = data and self.machine.receive_data(data, now)
                    if tls and (tls.ended or tls.has_output):
                        only_events = False
                        if tls.ended:
                            self._end_input(now)
                    if only_events and self._on_events:
                        self._on_events()
                        if self.rt.blocking:
                            self.shared = cast("SharedStream", stream)
                            self.shared.offered = True
                    else:
                        self.advance(now)
                except Exception:  # This is a bug of ours, and it must not leave a caller waiting.
                    log.exception("reading from a connection failed")
                    self.abort(now)
                return
        if self._heir:  # The socket changed hands while this thread was waiting for the lock.
            self._heir.on_data(stream, data)

    def on_eof(self, stream: Stream) -> None:
        """Tell the machine that the stream has ended."""
        with self.lock:
            if stream is self._stream and not self._heir:
                now = monotonic()
                self._end_input(now)
                return self.advance(now)
        if self._heir:
            self._heir.on_eof(stream)

    def on_drained(self) -> None:
        """Send more, now that the stream can take it."""
        self.poke()

    def _end_input(self, now: float) -> None:
        if not self._got_eof:
            self._got_eof = True
            self.machine.receive_eof(now)
            self.close(now)

    def _send(self, now: float) -> int:
        if self.shared:  # Something other than a token has happened, and may need an answer read.
            shared, self.shared = self.shared, None
            shared.give_back()
        if self._stream.busy or self.stopped:
            return 0
        if not self._sent_eof:
            try:
                if tls := self._tls:
                    data: bytes | bytearray = tls.encrypt(
                        self.machine.data_to_send() if tls.ready else b""
                    )
                else:
                    data = self.machine.data_to_send()
                if data:
                    self._stream.write(data)
                    return len(data)
            # Ctrl-C has interrupted the write, so nobody knows how much was sent.
            except BaseException:
                self.abort(now)
                raise
        return self._close_by is not None and self._close_step(now)

    def _close_step(self, now: float) -> bool:
        """Take the next step in closing, now that all output is sent. Return True if it acted."""
        if not self._sent_eof:
            if self._tls:
                self._tls.close()
                if goodbye := self._tls.encrypt(b""):
                    self._stream.write(goodbye)
                    return True
            self._sent_eof = True
            self._stream.write_eof()
        if self._got_eof:
            self.abort(now)
        return self.stopped

    def _on_timer(self, now: float) -> None:
        if self._close_by is not None:
            if now >= self._close_by:
                self.abort(now)
            else:
                self._set_timer(self._close_by)
        super()._on_timer(now)


def enable_keepalive(sock: socket.socket) -> None:
    """Have the system probe `sock` while it is silent, if the system allows that.

    An unstreamed request sends nothing while the model works, and a NAT or a firewall forgets a
    connection that is silent for minutes. By default a system first probes after two hours.
    """
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if sys.platform == "win32":  # Windows has the options below only in its later versions.
            sock.ioctl(
                socket.SIO_KEEPALIVE_VALS, (1, _KEEPALIVE_IDLE * 1000, _KEEPALIVE_INTERVAL * 1000)
            )
        else:
            idle = "TCP_KEEPALIVE" if sys.platform == "darwin" else "TCP_KEEPIDLE"
            for name, seconds in ((idle, _KEEPALIVE_IDLE), ("TCP_KEEPINTVL", _KEEPALIVE_INTERVAL)):
                if hasattr(socket, name):  # OpenBSD has neither.
                    sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), seconds)


class _NoMachine:
    """Keeps what arrives before a machine is installed, since a server may refuse us at once."""

    def __init__(self, pause: Callable[[bool], None]) -> None:
        self.early = b""
        self._pause = pause

    def receive_data(self, data: bytes | memoryview, now: float) -> None:
        self.early += data
        self._pause(True)

    def receive_eof(self, now: float) -> None: ...

    def handle_timer(self, now: float) -> None: ...

    def data_to_send(self, max_bytes: int = 0) -> bytes:
        return b""

    def next_deadline(self) -> None:
        return None
