"""The client's machine for a lost connection: when to dial, what to ask for, and when to give up.

    connected -> [leaving ->] waiting -> dialling -> opening -> connected
                     ^           ^----------+----------+
                     +---------------------------------+

A session is `waiting` while it has no connection. Once it needs one, it asks the application with
a `ConnectionWanted` event, and is `dialling`. When the WebSocket opens it sends its request, and is
`opening` until the server answers. It is `leaving` while it closes a connection that is of no
further use. In each of these states its output is held back, and commands work as usual.

The request is a `session.resume`, after which nothing has been lost. If the server no longer has
the session, the next request is a new declare with the history. That *restores* the session, and
loses only an open turn and running downloads. It is never done if the history would be incomplete.
"""

from enum import Enum, auto

import attrs

from jac_proto._support.machine import backoff, earliest
from jac_proto.errors import ConnectionLost, HandshakeError, JacError
from jac_proto.limits import KIB
from jac_proto.session.channel import Channel, Closed
from jac_proto.session.declaration import Declaration
from jac_proto.session.extensions import is_extension
from jac_proto.session.turn_queue import ClientTurns
from jac_proto.transfer.manager import Transfers
from jac_proto.wire.codec import encode, type_of
from jac_proto.wire.codes import CAP_HISTORY_PARTS, Code
from jac_proto.wire.messages import (
    TURN,
    ErrorMessage,
    SessionAck,
    SessionEnd,
    SessionReady,
    SessionResume,
    SessionResumed,
    Unknown,
    WireMessage,
    rule_for,
)

_FIRST_WAIT, _LONGEST_WAIT = 0.1, 3.0
_TEMPORARY_STATUSES = (408, 429, *range(500, 600))
_TEMPORARY_CLOSE_CODES = (1011, 1012, 1013, 1014)  # The server or its proxy failed, or is busy.
# A server that cannot resume at all ignores the request, and then misses a declare.
_SESSION_IS_GONE = (Code.NO_SESSION, Code.NO_DECLARE)
_SLOW_TO_SEND = 64 * KIB


@attrs.frozen
class ConnectionWanted:
    """A client's event that asks for a new connection. The bindings act on it by themselves.

    Connect a socket and call `reconnect`, or call `dial_failed` if that cannot be done.
    """

    cause: JacError
    """Why the last connection was lost, or why the last attempt failed."""
    resumes: bool
    """True if the session will ask to resume, and False if it will start again from its history."""


@attrs.frozen
class Reconnected:
    """A client's event: its session goes on over a new connection."""

    resumed: bool
    """True if the server still had the session, so that nothing was lost. False if the session was
    restored from its history, which fails a turn that was open."""


class _Phase(Enum):
    CONNECTED = auto()
    LEAVING = auto()
    WAITING = auto()
    DIALLING = auto()
    OPENING = auto()


CONNECTED, LEAVING, WAITING, DIALLING, OPENING = _Phase


class Reconnector:
    """The client's `Recovery`. With `always` it restores even where the server cannot resume."""

    def __init__(
        self,
        channel: Channel,
        transfers: Transfers,
        turns: ClientTurns,
        declaration: Declaration,
        always: bool,
    ) -> None:
        self.phase = CONNECTED
        self.listening = False
        """Whether the application waits for events, which an idle session needs a link for."""
        self._channel = channel
        self._transfers = transfers
        self._turns = turns
        self._declaration = declaration
        self._always = always
        self._session_is_gone = False
        self._first_cause = self._last_cause = JacError()
        self._attempts = 0
        self._dialled_at = -_LONGEST_WAIT
        self._failures = 0  # The attempts since a connection last worked. They lengthen the waits.
        self._give_up_at: float | None = None
        # These tell whether anything has got through between one drop and the next.
        self._fruitless = 0
        self._counts: tuple[int, int] | None = None
        self._best_progress = 0
        self._slow_until = 0  # The number of the last message that was sent again after a drop.

    @property
    def patience(self) -> float | None:
        """The silence after which to give the connection up, or None for the usual, longer one.

        A ping cannot overtake a long message on a slow link. So if much had to be sent again, or a
        history, the usual time applies until it has arrived, or it might never get through.
        """
        channel, delivery = self._channel, self._channel.delivery
        waits = channel.state is TURN or self._transfers.started
        is_slow = self._session_is_gone or delivery.confirmed < self._slow_until
        if waits and delivery.enabled and not is_slow:
            return channel.limits.probe_timeout
        return None

    # Losing a connection

    def survives(self, cause: JacError | None) -> bool:
        """Return whether to dial again after a connection, or an attempt, has ended like this."""
        if self.phase is CONNECTED and not self._is_allowed():
            return False
        return (
            self.phase is LEAVING
            or cause is None
            or isinstance(cause, ConnectionLost)
            or (isinstance(cause, HandshakeError) and cause.status in _TEMPORARY_STATUSES)
            or getattr(cause, "code", None) in _TEMPORARY_CLOSE_CODES
        )

    def on_drop(self, cause: JacError | None, now: float) -> None:
        """Wait for the next attempt."""
        cause = cause or ConnectionLost("the server closed the connection")
        if self.phase is not LEAVING:
            self._suspend(cause, now)
            if not self._channel.delivery.enabled:
                self._lose_session(now)
        self.phase = WAITING

    def on_goodbye(self, message: SessionEnd, now: float) -> bool:
        """Return True if this `session.end` only counts as a drop, as at a server's shutdown."""
        invited = message.reconnect or not self._channel.delivery.enabled
        if not (invited and self._is_allowed()):
            return False
        # The goodbye of a server that we were only opening says nothing about our session.
        was_connected = self.phase is CONNECTED
        why = f": {message.reason}" if message.reason else ""
        self._leave(ConnectionLost(f"the server has ended the session{why}"), now)
        if was_connected:
            self._lose_session(now)
        return True

    def _is_allowed(self) -> bool:
        resumable = self._channel.delivery.enabled or (self._always and self._turns.ready)
        return bool(resumable) and not self._channel.ending

    def _leave(self, cause: JacError, now: float) -> None:
        self._suspend(cause, now)
        self.phase = LEAVING

    def _suspend(self, cause: JacError, now: float) -> None:
        channel, delivery, self._last_cause = self._channel, self._channel.delivery, cause
        delivery.suspend()
        if self.phase is not CONNECTED:
            return
        self._first_cause = cause
        self._transfers.on_drop(now)
        counts, progress = (delivery.received, delivery.confirmed), self._transfers.progress
        moved = counts != self._counts or progress > self._best_progress
        self._counts, self._best_progress = counts, max(progress, self._best_progress)
        if moved or now - self._dialled_at > _LONGEST_WAIT:
            self._failures = 0
        # While a tool runs, a connection may have had nothing to carry.
        was_needed = self._has_output() if self._turns.waits_for_tools else self._has_work()
        self._fruitless = self._fruitless + 1 if was_needed and not moved else 0
        if self._fruitless >= channel.limits.max_reconnects:
            self._give_up("max_reconnects", now)

    def _lose_session(self, now: float) -> None:
        """Prepare to restore the session, since the server no longer has it."""
        channel = self._channel
        if self._session_is_gone or channel.closed:
            return
        if self._turns.model_has_memo:
            text = "the server has lost the session, and a history cannot hold its model's Memo"
            return channel.close(Closed(ConnectionLost(f"{self._first_cause}; {text}")), now)
        self._session_is_gone, self._slow_until = True, 0
        self._turns.on_session_lost(now)
        self._transfers.on_session_lost()
        # An extension that was sent may have been acted on, so only the unsent ones are kept.
        channel.set_aside()
        channel.delivery.keep_only(lambda text: is_extension(type_of(text.decode())))

    # Dialling

    def deadline(self) -> float | None:
        """Return when to dial or to give up, or None while the session needs no connection."""
        if self.phase is not WAITING or not (self._give_up_at or self._needs_link()):
            return self._give_up_at
        wait = backoff(self._failures - 1, _FIRST_WAIT, _LONGEST_WAIT) if self._failures else 0
        return earliest(self._dialled_at + wait, self._give_up_at)

    def on_deadline(self, now: float) -> None:
        """Ask for a connection, or give up."""
        if self.phase is WAITING and not self._needs_link():
            self._give_up_at = None
        elif self._give_up_at is not None and now >= self._give_up_at:
            self._give_up("reconnect_timeout", now)
        else:
            self.phase, self._dialled_at = DIALLING, now
            self._failures += 1
            self._give_up_at = self._give_up_at or now + self._channel.limits.reconnect_timeout
            self._channel.events.append(
                ConnectionWanted(self._last_cause, not self._session_is_gone)
            )

    def _has_output(self) -> bool:
        return bool(self._channel.outbox or self._channel.delivery.kept or self._transfers.started)

    def _has_work(self) -> bool:
        return self._has_output() or self._channel.state is TURN or bool(self._turns.queued)

    def _needs_link(self) -> bool:
        return self.listening or self._has_work()

    def _give_up(self, limit: str, now: float) -> None:
        text = f"{self._first_cause}; reconnecting failed: {self._channel.limits.exceeded(limit)}"
        if self._last_cause is not self._first_cause:
            text += f", and the last attempt ended with: {self._last_cause}"
        self._channel.close(Closed(ConnectionLost(text)), now)

    # Opening

    def open(self, now: float) -> None:
        """Send the request, on a WebSocket that has just opened."""
        channel, delivery = self._channel, self._channel.delivery
        self.phase = OPENING
        if not self._session_is_gone:
            self._attempts += 1
            token, files = channel.resume_token or "", self._transfers.positions(now)
            request = SessionResume(token, delivery.received, self._attempts, files)
            return delivery.send_ahead([encode(request)])
        channel.set_aside()
        delivery.keep_only(lambda text: type_of(text.decode()) != "tool.update")  # It is declared.
        try:
            takes_parts = self._turns.server_has(CAP_HISTORY_PARTS)
            delivery.send_ahead(self._declaration.messages(self._turns.history(), takes_parts))
        except JacError as error:
            text = f"{self._first_cause}; the session cannot be restored: {error}"
            channel.close(Closed(ConnectionLost(text)), now)

    def receive(self, message: WireMessage | Unknown, now: float) -> None:
        """Act on the server's answer. What comes on a connection that we are leaving is dropped."""
        channel, restoring = self._channel, self._session_is_gone
        if self.phase is not OPENING:
            return
        match message:
            case SessionResumed() if not restoring:
                self._on_resumed(message, now)
            case SessionReady() if restoring:
                self._turns.on_ready(message, now)
                channel.resume(0, now)
                self._connected(now)
            case SessionAck() if restoring:  # A long history is arriving there.
                self._give_up_at = now + channel.limits.reconnect_timeout
            case ErrorMessage() if not restoring and message.code in _SESSION_IS_GONE:
                self._leave(self._last_cause, now)
                self._lose_session(now)
                self._failures = 0
            case ErrorMessage() if message.ends != "message":
                channel.on_error(message, now)
            case SessionEnd():
                if not self.on_goodbye(message, now):
                    channel.close(Closed(None, message.reason), now)
            case ErrorMessage() | Unknown():
                channel.events.append(message)
            case _:
                text = f"{rule_for(message).name} came before the session was ready"
                channel.fail(Code.OUT_OF_ORDER, text, now)

    def _on_resumed(self, answer: SessionResumed, now: float) -> None:
        channel, delivery = self._channel, self._channel.delivery
        if channel.resume(answer.received, now):
            self._transfers.rewind(answer.files)
            if sum(map(len, channel.outbox)) > _SLOW_TO_SEND:
                self._slow_until = delivery.confirmed + len(channel.outbox)
            self._connected(now)

    def _connected(self, now: float) -> None:
        if not self._channel.closed:
            self._channel.events.append(Reconnected(resumed=not self._session_is_gone))
            self.phase, self._session_is_gone, self._give_up_at = CONNECTED, False, None
            self._channel.waiting_since = now
            self._transfers.hold(self._turns.paused, now)
