"""Lets a blocking caller who waits for a token read the socket itself.

A token otherwise wakes the socket's thread and then the caller, and the second wake-up costs more
than all the parsing. So while only tokens are arriving, the caller borrows the reading and the
thread sleeps. The thread reads again as soon as anything else happens on the link, or soon after
the caller has stopped coming back.

Python runs signal handlers on the main thread, between any two steps. One that raised in the middle
of a read would leave the machine half changed, and one that used the session would wait for a lock
that its own thread has. So the main thread reads only if the sole handler is Python's own for
Ctrl-C, and a Ctrl-C that comes during a read is put off until the end of that read.
"""

import select
import signal
import socket
import sys
import threading
from collections.abc import Callable, Sized
from functools import partial
from time import monotonic
from types import FrameType

from jac_bindings._driver.runtime.base import Attach, Receiver, read_buffer
from jac_bindings._driver.runtime.polling import PollingRuntime, SocketStream

# Another thread cannot wake a caller who is reading, so the caller stops after this many seconds.
_SILENCE = 0.1
_LOAN = 0.2  # The thread looks this often, in seconds, whether the caller is still reading.
_SIGNALS = tuple(signal.valid_signals())


class SharedStream(SocketStream):
    """A stream that its thread reads, except while a caller does so in `read_here`."""

    def __init__(
        self, rt: PollingRuntime, sock: socket.socket, receiver: Receiver, attach: Attach
    ) -> None:
        self.offered = False
        """Set by the receiver while only tokens come, and cleared by `give_back`."""
        self._turn = threading.Lock()  # Whoever has this lock is the one who reads.
        self._lent = self._used = False
        self._returned = rt.event()
        self._wait = _waiter(sock)
        super().__init__(rt, sock, receiver, attach)

    def read_here(self, events: Sized) -> bool:
        """Wait for bytes and pass them on, unless `events` has some. False means wait as usual."""
        guard = _guard if threading.get_ident() == threading.main_thread().ident else _NO_GUARD
        if not (guard.installed or guard.install()) or self._turn.locked() or self._rt.inherited:
            return False
        self._lent = self._used = True
        with self._turn:
            # `offered` is read after `_lent` is set, so a `give_back` in between is never missed.
            if events and self.offered:  # The thread has just read them.
                return True
            if self.offered and self._wait():
                guard.reading = True
                try:
                    self._receive(read_buffer())
                except BaseException:  # A handler that was installed in mid-loop has raised.
                    self._receiver.on_eof(self)
                    raise
                finally:
                    guard.reading = False
                if guard.interrupted:
                    guard.interrupted = False
                    raise KeyboardInterrupt
                return True
        self.give_back()
        return False

    def give_back(self) -> None:
        """Have the thread read again."""
        self.offered = False
        if self._lent:
            self._lent = False
            self._returned.set()

    async def _read(self) -> None:
        try:
            await super()._read()
        finally:
            with self._turn:  # The socket closes after this, so no caller may be waiting on it.
                self._wait = lambda: False

    async def _read_once(self, buffer: memoryview) -> bool:
        while self._lent:
            self._used = False
            await self._returned.wait(monotonic() + _LOAN)
            if not self._used:
                self._lent = False
        await self._rt.ready(self._sock, False)
        if self._lent:
            return True
        with self._turn:
            return self._receive(buffer)


def _waiter(sock: socket.socket) -> Callable[[], object]:
    """Return a function that is true once `sock` can be read, and false after `_SILENCE`."""
    if sys.platform == "win32":
        return lambda: select.select([sock], [], [], _SILENCE)[0]
    poller = select.poll()  # A selector would add a tenth to the cost of a token.
    poller.register(sock, select.POLLIN)
    return partial(poller.poll, _SILENCE * 1000)


class _CtrlCGuard:
    """Stands in for Python's handler of Ctrl-C while the main thread is borrowing a socket."""

    def __init__(self, installed: bool) -> None:
        self.installed = installed
        self.reading = self.interrupted = False
        self._refused = False

    def install(self) -> bool:
        """Take over Ctrl-C, or return False if the program has a handler of its own."""
        if not self._refused:
            handlers = list(filter(callable, map(signal.getsignal, _SIGNALS)))
            self._refused = handlers != [signal.getsignal(signal.SIGINT)] or (
                handlers[0] not in (signal.default_int_handler, self._handle)
            )
        if not self._refused:
            try:
                signal.signal(signal.SIGINT, self._handle)
                self.installed = True
            except ValueError:  # Python is embedded, and this is not its real main thread.
                self._refused = True
        return self.installed

    def remove(self) -> None:
        """Give Ctrl-C back, unless the program has taken it meanwhile."""
        was, self.installed, self._refused = self.installed, False, False
        if was and signal.getsignal(signal.SIGINT) == self._handle:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self.reading:
            raise KeyboardInterrupt
        self.interrupted = True


_guard = _CtrlCGuard(installed=False)
_NO_GUARD = _CtrlCGuard(installed=True)  # No signal handler runs on another thread.


def stop_reading_here() -> None:
    """Undo what `read_here` has done to the process, since the caller's loop has ended or waits."""
    if threading.get_ident() == threading.main_thread().ident:
        _guard.remove()
