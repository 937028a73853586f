"""The lock around a machine, its timer, and the one way to wait for it."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from time import monotonic
from typing import Protocol

from jac_bindings._driver.runtime.base import SMALL_READ, Cancel, Event, Runtime

_LATE = 0.05
_TOKEN_SIZE = 4096


class Timed(Protocol):
    """The timer half of any machine."""

    def handle_timer(self, now: float) -> None:
        """Act on the deadlines that have passed."""

    def next_deadline(self) -> float | None:
        """When `handle_timer` is next needed."""


def ignore(now: float) -> None:
    """A `react` that does nothing."""


class Monitor(ABC):
    """Guards one machine. Whoever touches it holds `lock`, then calls `advance` or `soon`.

    The lock is never held across a wait, so cancellation falls between operations, not inside one.
    """

    def __init__(self, rt: Runtime, machine: Timed) -> None:
        self.rt = rt
        self.lock = threading.Lock()
        self.machine = machine
        self.react: Callable[[float], None] = ignore
        """The owner's turn to look at the machine. It runs on the runtime, under the lock."""
        self.stopped = False
        """The transport is gone."""
        self.read_size = SMALL_READ
        self._waiters: dict[Event, Callable[[], object]] = {}
        self._scheduled = self._excused = False
        self._alarm_at = math.inf
        self._cancel_alarm: Cancel | None = None

    @property
    @abstractmethod
    def busy(self) -> bool:
        """The peer has yet to take what was last sent."""

    @abstractmethod
    def _send(self, now: float) -> int:
        """Pass on some of the machine's output without waiting. Gives about how many bytes."""

    def advance(self, now: float) -> None:
        """React, send, set the timer and wake the waiters. Not for worker threads."""
        self.react(now)
        while self._send(now):
            self.react(now)
        deadline = self.machine.next_deadline()
        if deadline is not None and max(deadline, now) < self._alarm_at and not self._excused:
            self._set_alarm(max(deadline, now))  # A time long past does not make the alarm late.
        for event, ready in self._waiters.items():
            if ready():
                event.set()

    def flush(self, now: float) -> None:
        """Only send: enough after a change that adds nothing but output. Not for worker threads."""
        while self._send(now):
            pass

    def send_token(self, now: float) -> None:
        """`flush` when only one small piece waits, which then needs no second look."""
        if self._send(now) > _TOKEN_SIZE:
            self.flush(now)

    def soon(self) -> None:
        """Have `advance` called shortly, so that many changes share a write. For any thread."""
        if not self._scheduled:
            self._scheduled = True
            self.rt.call_soon(self.poke)

    def advance_by(self, when: float) -> None:
        """Have `advance` called at `when` or sooner. Not for worker threads."""
        if when < self._alarm_at and not self._scheduled:
            self._set_alarm(when)

    def poke(self) -> None:
        """Take the lock and advance."""
        with self.lock:
            self._scheduled = False
            self.advance(monotonic())

    async def wait(self, ready: Callable[[], object], deadline: float | None = None) -> bool:
        """Wait until `ready()`, which runs under the lock and changes nothing. False if late."""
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
        self.stopped = True
        self._set_alarm(math.inf)

    def _set_alarm(self, when: float) -> None:
        # Deadlines mostly move later. Such an alarm is left to ring early, which is harmless.
        if self._cancel_alarm:
            self._cancel_alarm()
        self._alarm_at, self._cancel_alarm = when, None
        if not self.stopped:
            self._cancel_alarm = self.rt.call_at(when, self._ring)

    def _ring(self) -> None:
        with self.lock:
            now, due, self._alarm_at = monotonic(), self._alarm_at, math.inf
            self._excused = now - due > _LATE and not self._excused
            if self._excused:
                # We were suspended or starved. Read what has arrived before blaming the peer.
                self._set_alarm(now + 2 * _LATE)
                self.flush(now)
            else:
                self._on_timer(now)

    def _on_timer(self, now: float) -> None:
        self.machine.handle_timer(now)
        self.advance(now)
