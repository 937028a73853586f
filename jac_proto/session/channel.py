"""What the parts of a session share: its state, outbox, events and trace, and its close."""

from collections.abc import Callable
from typing import Any, Literal

import attrs

from jac_proto._support.machine import RateMeter
from jac_proto.errors import (
    JacError,
    LimitExceeded,
    LocalProtocolError,
    RemoteProtocolError,
    SessionError,
)
from jac_proto.limits import Limits
from jac_proto.session.account import NO_ACCOUNT, outcome_of
from jac_proto.session.recorder import Recorder
from jac_proto.wire.codec import encode
from jac_proto.wire.codes import Code
from jac_proto.wire.messages import (
    CLOSED,
    NEW,
    READY,
    ErrorMessage,
    SessionEnd,
    WireMessage,
    rule_for,
)


@attrs.frozen
class Closed:
    """The last event. `cause` is None after a proper `session.end`, which may give a `reason`."""

    cause: JacError | None = None
    reason: str | None = None


class Channel:
    """One session's line to its peer and to its application."""

    def __init__(self, role: Literal["client", "server"], limits: Limits, now: float) -> None:
        self.role = role
        self.limits = limits
        self.state = NEW
        self.outbox: list[bytes] = []
        self.events: list[Any] = []
        self.trace: Recorder | None = None
        self.account = NO_ACCOUNT
        """A server's, which charges its user and records what happens."""
        self.waiting_since = now
        """When the present wait for the peer began."""
        self.ending: SessionEnd | None = None
        """What to send once the session is no longer `busy`."""
        self.busy: Callable[[], object] = bool
        self.closed: Closed | None = None
        self.close_code = 1000
        self.on_close: list[Callable[[Closed, float], None]] = []
        self._meter = RateMeter(limits.max_control_rate, now)

    def send(self, message: WireMessage, text: bytes | None = None) -> None:
        """Queue a message, whose JSON may be given, and move the state as its rule says."""
        if not self.closed:
            self.state = rule_for(message).moves[self.state]
            self.outbox.append(text or encode(message))

    def note(self, kind: str, now: float, *fields: Any) -> None:
        """Add a record to the trace, if there is one."""
        if self.trace:
            self.trace.add(kind, now, *fields)

    def require_ready(self) -> None:
        """Raise LocalProtocolError unless new work may start."""
        if self.state not in READY or self.ending:
            state = "ending" if self.state in READY else self.state
            raise LocalProtocolError(f"the session is {state}, not ready")

    def within_rate(self, now: float) -> bool:
        """Count a message that costs us work and brings none. A flood of them ends the session."""
        if not self._meter.allow(now):
            self.exceed("max_control_rate", now)
        return not self.closed

    def refuse(self, code: Code, why: str | LimitExceeded, scope: str, now: float) -> None:
        """Turn one message down, and go on."""
        if self.within_rate(now):
            self.send(ErrorMessage(code.value, str(why), scope))
            self.account.refused(outcome_of(code, why))

    # Closing

    def exceed(self, limit: str, now: float) -> None:
        """The peer has gone past a limit."""
        self.fail(Code.LIMIT, self.limits.exceeded(limit), now)

    def fail(self, code: Code, why: str | LimitExceeded, now: float) -> None:
        """The peer has broken a rule: tell it, and close."""
        if not self.closed:
            text = str(why)
            self.send(ErrorMessage(code.value, text, "session"))
            self.account.refused(outcome_of(code, why))
            self.close_code = code.value
            self.close(Closed(RemoteProtocolError(code.value, text)), now)

    def end_if_idle(self, now: float) -> None:
        """Carry out an `ending` that was only waiting for work to finish."""
        if self.ending and not self.busy():
            self.end(self.ending, None, now)

    def end(self, goodbye: SessionEnd, cause: JacError | None, now: float) -> None:
        """Say goodbye, and close."""
        self.send(goodbye)
        self.close(Closed(cause, None if cause else goodbye.reason), now)

    def on_end(self, goodbye: SessionEnd, now: float) -> None:
        """The peer has said goodbye."""
        self.close(Closed(None, goodbye.reason), now)

    def on_error(self, error: ErrorMessage, now: float) -> None:
        """The peer has ended the session with an error."""
        self.close(Closed(SessionError(error.code, error.message)), now)

    def close(self, closed: Closed, now: float) -> None:
        """Close, unless that has happened already."""
        if not self.closed:
            self.state, self.closed = CLOSED, closed
            self.note("closed", now, self.close_code, closed.cause and str(closed.cause))
            for listener in self.on_close:
                listener(closed, now)
