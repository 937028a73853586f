"""The lock around a machine, the machine's timer, and the one way to wait for the machine.

A machine in the core does nothing by itself. Whoever changes one takes its monitor's lock, makes
the change and calls `advance`. That lets the machine's owner react, sends the output, sets the
timer and wakes each waiter whose condition has come true. Code that is not on the runtime calls
`soon` instead.

The lock is never held across a wait, so a cancellation falls between operations on the machine and
never inside one.
"""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from time import monotonic
from typing import Protocol

from jac_bindings._driver.runtime.base import SMALL_READ, Cancel, Event, Runtime

_TIMER_SLACK = 0.05  # A timer that fires more seconds late than this shows that we were stalled.
_SMALL_WRITE = 4096  # After a write this small, we assume that nothing is left to send.


class Timed(Protocol):
    """The methods of a machine that its timer needs."""

    def handle_timer(self, now: float) -> None:
        """Act on the deadlines that have passed."""

    def next_deadline(self) -> float | None:
        """Return the time at which `handle_timer` is next needed, if any."""


def ignore(now: float) -> None:
    """Do nothing. This is the `react` of a machine that needs no owner."""


class Monitor(ABC):
    """Guards one machine. A subclass supplies the transport.

    `react` is how the owner takes the machine's events and acts on them. `advance` calls it on the
    runtime and under the lock, before sending and after each write.
    """

    def __init__(
        self, rt: Runtime, machine: Timed, react: Callable[[float], None] = ignore
    ) -> None:
        self.rt = rt
        self.lock = threading.Lock()
        self.machine = machine
        self._on_change = react
        self.stopped = False
        """True once the transport is gone, until the machine is given another."""
        self.backlogged = False
        """The owner sets this while the machine holds too much output that may be needed again."""
        self._detached = False
        self.read_size = SMALL_READ
        self._waiters: dict[Event, Callable[[], object]] = {}
        self._scheduled = self._postponed = False
        self._timer_at = math.inf
        self._cancel_timer: Cancel | None = None

    @property
    @abstractmethod
    def busy(self) -> bool:
        """True while the peer has yet to take what was last sent."""

    @property
    def behind(self) -> bool:
        """True while whatever produces output should wait for the peer."""
        return self.backlogged or self.busy

    @abstractmethod
    def _send(self, now: float) -> int:
        """Send some of the machine's output without waiting, and return roughly how many bytes."""

    def advance(self, now: float) -> None:
        """React, send, set the timer and wake waiters. Call it on the runtime, under the lock."""
        self._on_change(now)
        while self._send(now):
            self._on_change(now)
        deadline = self.machine.next_deadline()
        if deadline is not None and max(deadline, now) < self._timer_at and not self._postponed:
            # A deadline long past counts as now, or the timer would seem to fire late.
            self._set_timer(max(deadline, now))
        for event, ready in self._waiters.items():
            if ready():
                event.set()

    def flush(self, now: float) -> None:
        """Send without the rest of `advance`. That is enough if a change only added output."""
        while self._send(now):
            pass

    def flush_small(self, now: float) -> None:
        """Flush one small piece of output, without asking the machine again whether it has more."""
        if self._send(now) > _SMALL_WRITE:
            self.flush(now)

    def soon(self) -> None:
        """Have `advance` called shortly, so changes share a write. Any thread may call this."""
        if not self._scheduled:
            self._scheduled = True
            self.rt.call_soon(self.poke)

    def advance_by(self, when: float) -> None:
        """Have `advance` called at `when` or sooner. Call it on the runtime, under the lock."""
        if when < self._timer_at and not self._scheduled:
            self._set_timer(when)

    def poke(self) -> None:
        """Take the lock and advance."""
        with self.lock:
            self._scheduled = False
            self.advance(monotonic())

    def wake(self) -> None:
        """Take the lock and handle the machine's timer, as when a job of its store has run."""
        with self.lock:
            self.machine.handle_timer(now := monotonic())
            self.advance(now)

    async def wait(self, ready: Callable[[], object], deadline: float | None = None) -> bool:
        """Wait until `ready()` is true, and return False if `deadline` comes first.

        Call this without the lock. `ready` runs under the lock, and must change nothing.
        """
        with self.lock:
            if ready():
                return True
            event = self.rt.event()
            self._waiters[event] = ready
        try:
            await event.wait(deadline)
        finally:
            with self.lock:
                del self._waiters[event]
                result = deadline is None or bool(ready())
        return result

    def stop(self) -> None:
        """Note that the transport is gone, and drop the timer."""
        self.stopped, self._postponed = True, False
        self._set_timer(math.inf)

    def set_detached(self, detached: bool) -> None:
        """Say whether the machine is waiting for a new transport, and so still needs its timer."""
        was, self._detached = self._detached, detached
        if was and not detached and self.stopped:
            self.stop()

    def _set_timer(self, when: float) -> None:
        # A deadline usually moves later. The timer is then left to fire early, which is harmless
        # and costs less than setting it again for each message.
        if self._cancel_timer:
            self._cancel_timer()
        self._timer_at, self._cancel_timer = math.inf, None
        if when < math.inf and (self._detached or not self.stopped):
            self._timer_at, self._cancel_timer = when, self.rt.call_at(when, self._timer_fired)

    def _timer_fired(self) -> None:
        with self.lock:
            now, due, self._timer_at = monotonic(), self._timer_at, math.inf
            self._postponed = now - due > _TIMER_SLACK and not self._postponed
            if self._postponed:
                # The process was suspended or starved. Put off the timeouts once, so that what the
                # peer has sent meanwhile is read before it is blamed for silence.
                self._set_timer(now + 2 * _TIMER_SLACK)
                self.flush(now)
            else:
                self._on_timer(now)

    def _on_timer(self, now: float) -> None:
        self.machine.handle_timer(now)
        self.advance(now)
