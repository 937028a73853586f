"""Joins a message-level machine to the `receive` and `send` of one ASGI call."""

import functools
from abc import abstractmethod
from collections.abc import Awaitable, Callable, MutableMapping
from time import monotonic
from typing import Any, TypeAlias

from jac_bindings._driver.runtime.base import Runtime
from jac_bindings._driver.runtime.monitor import Monitor, Timed
from jac_bindings._driver.service.keys import look_up
from jac_proto.budget import SMALL
from jac_proto.http.exchange import Headers
from jac_proto.http.gate import Guest, KeyLookup
from jac_proto.limits import KIB, Limits

Scope: TypeAlias = MutableMapping[str, Any]
Message: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Send: TypeAlias = Callable[[Message], Awaitable[None]]

WRITE_SIZE = 256 * KIB


def headers_of(scope: Scope) -> Headers:
    """A request's headers. ASGI promises neither a list nor lower case."""
    return [(name.lower(), value) for name, value in scope["headers"]]


async def final_verdict(rt: Runtime, verdict: object, limits: Limits) -> object:
    """The verdict on a key, once any lookup has ended or run out of time."""
    if not isinstance(verdict, KeyLookup):
        return verdict
    done, verdicts = rt.event(), list[object]([limits.exceeded("head_timeout")])

    def then(verdict: object) -> None:
        verdicts.append(verdict)
        done.set()

    stop = look_up(rt, verdict, then)
    try:
        await done.wait(monotonic() + limits.head_timeout)
    finally:
        stop()
    return verdicts[-1]


class Call(Monitor):
    """ASGI's `send` waits, so the call's own task writes and another one reads."""

    def __init__(self, rt: Runtime, machine: Timed, limits: Limits, guest: Guest | None) -> None:
        super().__init__(rt, machine)
        self._limits = limits
        self._guest = guest
        self._outgoing: list[Message] = []
        self._bell = rt.bell()
        self._more = False  # The machine was asked for output while the last was being sent.
        self._charged = False
        self._taken_at = 0.0
        self._finished = False  # The last message has been taken from the machine.

    @abstractmethod
    def _receive(self, message: Message, now: float) -> None:
        """Give the machine what the server has received."""

    @abstractmethod
    def _take(self) -> list[Message]:
        """The machine's next output. Sets `_finished` with the last of it."""

    @abstractmethod
    def _on_leave(self, now: float) -> None:
        """Tell the machine that the client is gone."""

    @property
    def busy(self) -> bool:
        return bool(self._outgoing) and not self.stopped

    async def run(self, receive: Receive, send: Send) -> None:
        """Return when all has been sent, or the client has left."""
        self.poke()
        reader = None
        try:
            if self._outgoing:  # A refusal must begin before a `receive` invites the body.
                await send(self._outgoing.pop(0))
            reader = self.rt.spawn(functools.partial(self._read, receive))
            await self._write(send)
        except OSError:
            pass  # How `send` reports a client that has left.
        finally:
            with self.lock:
                self._leave(monotonic())
            if reader:
                reader()

    async def _read(self, receive: Receive) -> None:
        try:
            while not (message := await receive())["type"].endswith(".disconnect"):
                with self.lock:
                    now = monotonic()
                    self._receive(message, now)
                    self.advance(now)
        finally:
            with self.lock:
                self._leave(monotonic())

    async def _write(self, send: Send) -> None:
        # This runs for every token, so it does without `wait`. No worker thread touches its state.
        while not self.stopped:
            if self._outgoing:
                for message in self._outgoing:
                    await send(message)
                    if self.stopped:
                        return
                self._outgoing = []
                if self._more or self._waiters:
                    self._more = False
                    with self.lock:
                        self.advance(monotonic())
            elif self._finished:
                return
            else:
                await self._bell.wait()

    def _send(self, now: float) -> int:
        if self._outgoing or self._finished or self.stopped:
            self._more = True
            return 0
        self._outgoing, size = self._take(), 0
        for message in self._outgoing:
            size += len(message.get("text") or message.get("body") or message.get("bytes") or " ")
        if self._guest and (size > SMALL or self._charged):
            self._charge(self._guest, size if size > SMALL else 0, now)
        if size:
            self._bell.ring()
            self._taken_at = now
            if now + self._limits.stall_timeout < self._alarm_at:
                self._watch_for_stall(now)
        return size

    def _charge(self, guest: Guest, unsent: int, now: float) -> None:
        self._charged = bool(unsent)
        if not guest.unsent(unsent):
            self._leave(now)

    def _on_timer(self, now: float) -> None:
        if self.busy:
            self._watch_for_stall(now)
        super()._on_timer(now)

    def _watch_for_stall(self, now: float) -> None:
        # ASGI servers wait for ever on a client that does not read. Its model should not.
        deadline = self._taken_at + self._limits.stall_timeout
        if now >= deadline:
            self._leave(now)
        elif deadline < self._alarm_at:
            self._set_alarm(deadline)

    def _leave(self, now: float) -> None:
        if not self.stopped:
            self.stop()
            self._bell.ring()
            self._on_leave(now)
            if self._guest:
                self._guest.leave()
            self.advance(now)


class SocketCall(Call):
    """A call that is a WebSocket."""

    async def _write(self, send: Send) -> None:
        await super()._write(send)
        # Read on until the client's Close: hypercorn hangs on messages that nobody takes.
        await self.wait(lambda: self.stopped, monotonic() + self._limits.close_timeout)
