"""The state that all parts of one session share, and the ways in which a session closes."""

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
from jac_proto.session.account import Account, outcome_of
from jac_proto.session.delivery import Delivery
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
    """The last event of a session. It comes exactly once, after the last file job."""

    cause: JacError | None = None
    """Why the session failed, or None if it ended properly with `session.end`."""
    reason: str | None = None
    """The reason that a proper `session.end` gave, if any."""


class Channel:
    """Holds a session's state, its messages for the peer and its events for the application.

    `busy` says whether there is work that a graceful end must wait for. `on_close` is called once,
    from inside the call that closes the session.
    """

    def __init__(
        self,
        role: Literal["client", "server"],
        limits: Limits,
        account: Account,
        now: float,
        *,
        busy: Callable[[], bool],
        on_close: Callable[[Closed, float], None],
    ) -> None:
        self.role = role
        self.limits = limits
        self.account = account
        self.state = NEW
        self.outbox: list[bytes] = []
        """The JSON of each message that waits to be sent."""
        self.delivery = Delivery()
        """The counts and the unconfirmed messages, with which the session can be resumed."""
        self.resume_token: str | None = None
        """The secret from `session.ready`, if the server has given one."""
        self.events: list[Any] = []
        """The events that the application has not taken yet."""
        self.trace: Recorder | None = None
        """The recorder, from the moment that the session opens."""
        self.waiting_since = now
        """When the present wait for the peer began. Each role's deadlines count from it."""
        self.ending: SessionEnd | None = None
        """The `session.end` to send when running work has finished, once `end` has been called."""
        self.closed: Closed | None = None
        self.close_code = 1000
        self._busy = busy
        self._on_close = on_close
        self._meter = RateMeter(limits.max_control_rate, now)

    def send(self, message: WireMessage, text: bytes | None = None) -> None:
        """Queue `message`, and change the state as its rule says. `text` is its JSON, if known."""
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
        """Count a control message, and return whether the session is still open.

        Such messages are cheap for the peer to send, so a flood of them ends the session.
        """
        if not self._meter.allow(now):
            self.exceed("max_control_rate", now)
        return not self.closed

    def refuse(self, code: Code, why: str | LimitExceeded, scope: str, now: float) -> None:
        """Answer one message with an error of this `scope`, and keep the session open."""
        if self.within_rate(now):
            self.send(ErrorMessage(code.value, str(why), scope))
            self.account.refused(outcome_of(code, why))

    # Resuming

    def start_counting(self, enabled: bool) -> None:
        """Note that the session is ready. What is queued so far has opened it, and is uncounted."""
        self.delivery.start(self.outbox, enabled)
        self.outbox = []

    def confirm(self, received: int, now: float) -> bool:
        """Take the peer's count. Return False if it was impossible, which closes the session."""
        if not self.delivery.confirm(received):
            self.delivery.resume()  # The error has to go out, even in the middle of a resume.
            self.outbox = []
            self.fail(Code.OUT_OF_ORDER, f"the peer cannot have received {received} messages", now)
        return not self.closed

    def resume(self, received: int, now: float) -> bool:
        """Take the peer's count on a new connection, as `confirm` does, and send the rest again."""
        if self.confirm(received, now):
            self.outbox[:0] = self.delivery.resume()
        return not self.closed

    def set_aside(self) -> None:
        """Move the outbox to the kept messages, while the session has no connection."""
        self.delivery.kept += self.outbox
        self.outbox = []

    # Closing

    def exceed(self, limit: str, now: float) -> None:
        """Close the session because the peer has exceeded the limit of this name."""
        self.fail(Code.LIMIT, self.limits.exceeded(limit), now)

    def fail(self, code: Code, why: str | LimitExceeded, now: float) -> None:
        """Tell the peer which rule it has broken, and close the session."""
        if not self.closed:
            text = str(why)
            self.send(ErrorMessage(code.value, text, "session"))
            self.account.refused(outcome_of(code, why))
            self.close_code = code.value
            self.close(Closed(RemoteProtocolError(code.value, text)), now)

    def end_if_idle(self, now: float) -> None:
        """End the session if `end` has been called and no running work is left."""
        if self.ending and not self._busy():
            self.end(self.ending, None, now)

    def end(self, message: SessionEnd, cause: JacError | None, now: float) -> None:
        """Send `session.end`, and close the session."""
        self.send(message)
        if message.reconnect and not self.closed:
            self.close_code = 1001  # Going away.
        self.close(Closed(cause, None if cause else message.reason), now)

    def on_error(self, error: ErrorMessage, now: float) -> None:
        """Close the session because the peer has ended it with `error`."""
        self.close(Closed(SessionError(error.code, error.message)), now)

    def close(self, closed: Closed, now: float) -> None:
        """Close the session, unless it is closed already."""
        if not self.closed:
            self.state, self.closed = CLOSED, closed
            self.note("closed", now, self.close_code, closed.cause and str(closed.cause))
            self._on_close(closed, now)
