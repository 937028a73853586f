"""Decodes each message from the peer, checks it against the message table, and routes it.

A handler is called only if the message came from the right role in an allowed state, and the
session's state has already changed by then. A handler may raise Malformed or LimitExceeded, which
become an error for the peer here. So nothing that the peer sends raises to the caller.
"""

from typing import Any, Protocol, TypeAlias

import attrs

from jac_proto._support.jsontext import utf8
from jac_proto._support.redaction import Redactor
from jac_proto.errors import JacError, LimitExceeded
from jac_proto.session.channel import Channel, Closed
from jac_proto.session.delivery import UNCOUNTED
from jac_proto.session.files import Files
from jac_proto.transfer.transfer import FileEvent, Transfer
from jac_proto.wire.codec import Malformed, decode, encode, type_of
from jac_proto.wire.codes import Code
from jac_proto.wire.messages import (
    DECLARED,
    IDLE,
    NEW,
    READY,
    TURN,
    AssistantChunk,
    ErrorMessage,
    FileCancel,
    FileData,
    FileMessage,
    FileOffer,
    FileReject,
    SessionAck,
    SessionEnd,
    Unknown,
    WireMessage,
    rule_for,
)

_WHEN = {
    NEW: "before the session was ready",
    DECLARED: "before the session was ready",
    IDLE: "after the session was ready",
    TURN: "during a turn",
}
_LONGEST_EXPLANATION = 10_000  # A longer one is cut, and stays whole in the message's `raw`.
_Explaining: TypeAlias = ErrorMessage | SessionEnd | FileReject | FileCancel


class Turns(Protocol):
    """The part of a session that differs between the roles: `ClientTurns` or `ServerTurns`."""

    @property
    def busy(self) -> bool:
        """Whether a graceful end must wait for a turn."""

    def receive(self, message: Any, now: float) -> None:
        """Act on a message of the other role, an unknown one, or an error that is not fatal."""

    def on_limit(self, error: LimitExceeded, name: str | None, now: float) -> None:
        """Act on a message that has exceeded a limit. `name` is its type, if that is known."""

    def on_offer(self, transfer: Transfer, now: float) -> None:
        """Take note of a file that the peer has offered."""

    def on_file_event(self, event: FileEvent) -> None:
        """Take note of a transfer's event, which the application gets too."""

    def on_close(self, closed: Closed, now: float) -> None:
        """End every turn, since the session has closed."""

    def settle(self, now: float) -> None:
        """Do whatever was waiting for other work to finish. It is called after every input."""

    def deadline(self) -> float | None:
        """Return when `on_deadline` is next needed, or None."""

    def on_deadline(self, now: float) -> None:
        """Act on the deadline, which has passed."""


class Recovery(Protocol):
    """What a role does about a lost connection: `Reconnector` or `Detachment`."""

    def survives(self, cause: JacError | None) -> bool:
        """Return whether the session goes on after a connection that has ended for this cause."""

    def on_drop(self, cause: JacError | None, now: float) -> None:
        """Go on without a connection."""

    def on_goodbye(self, message: SessionEnd, now: float) -> bool:
        """Take the peer's `session.end` as a drop, or else return False."""

    def receive(self, message: WireMessage | Unknown, now: float) -> None:
        """Act on a message that comes while delivery is suspended."""

    def deadline(self) -> float | None:
        """Return when `on_deadline` is next needed. It is asked only while suspended."""

    def on_deadline(self, now: float) -> None:
        """Act on the deadline, which has passed."""


class Dispatcher:
    """Hands each incoming message to the part of the session that acts on it."""

    def __init__(self, channel: Channel, turns: Turns, files: Files, recovery: Recovery) -> None:
        self.secrets = Redactor()
        """Hides a client's key and header values where the server quotes them."""
        self.unread = 0
        """How many messages have come while output was waiting. Taking the output resets it.

        This bounds the replies that pile up for a peer that sends and never reads or confirms.
        """
        self._channel = channel
        self._turns = turns
        self._files = files
        self._recovery = recovery

    def all_secrets(self) -> Redactor:
        """Return `secrets` with the resume token, which is added this late to save memory."""
        self.secrets.add(self._channel.resume_token)
        return self.secrets

    def receive(self, data: str | bytes | bytearray, now: float) -> None:
        """Act on one message. A fault in it becomes an error for the peer, and never raises."""
        channel, message = self._channel, None
        delivery = channel.delivery
        try:
            try:
                message = self._read(data, now)
            finally:  # A message that is refused for its size has arrived all the same.
                if channel.state in READY and not (
                    delivery.suspended or type(message) in UNCOUNTED
                ):
                    delivery.count(len(data), type(message) is AssistantChunk, now)
            if delivery.suspended:
                return self._recovery.receive(message, now)
            self._dispatch(message, now)
        except Malformed as error:
            channel.fail(Code.MALFORMED, str(error)[:500], now)
        except LimitExceeded as error:
            name = type_of(data) if isinstance(data, str) else None
            self._turns.on_limit(error, rule_for(message).name if message else name, now)
        if (
            (channel.outbox or delivery.full)
            and message
            and type(message) not in (FileData, Unknown)
        ):
            self.unread += 1
            if self.unread > channel.limits.max_unread_replies:
                channel.exceed("max_unread_replies", now)

    def _dispatch(self, message: WireMessage | Unknown, now: float) -> None:
        channel, rule = self._channel, rule_for(message)
        if rule.sender == channel.role:
            text = f"{rule.name} may come only from the {rule.sender}"
            return channel.fail(Code.OUT_OF_ORDER, text, now)
        if channel.state not in rule.moves:
            return channel.fail(rule.otherwise, f"{rule.name} came {_WHEN[channel.state]}", now)
        channel.state = rule.moves[channel.state]
        if isinstance(message, FileOffer):
            self._files.receive_offer(message, now)
        elif isinstance(message, FileMessage):
            self._files.transfers.receive(message, now)
        elif isinstance(message, SessionEnd):
            if not self._recovery.on_goodbye(message, now):
                channel.close(Closed(None, message.reason), now)
        elif isinstance(message, SessionAck):
            if channel.delivery.enabled:
                channel.confirm(message.received, now)
        elif isinstance(message, ErrorMessage) and message.ends == "session":
            channel.on_error(message, now)
        else:
            self._turns.receive(message, now)

    def _read(self, data: str | bytes | bytearray, now: float) -> WireMessage | Unknown:
        limits, trace = self._channel.limits, self._channel.trace
        most = limits.max_message_size
        message: WireMessage | Unknown | None = None
        try:
            if 4 * len(data) > most and _size(data) > most:  # A character takes up to four bytes.
                raise limits.exceeded("max_message_size")
            message = decode(data, limits) if isinstance(data, str) else self._files.decode(data)
            if isinstance(message, _Explaining) and self.all_secrets():
                message, data = self._redact(message, data)
            return message
        finally:
            if trace:
                trace.received(message, data, now)

    def _redact(
        self, message: _Explaining, data: str | bytes | bytearray
    ) -> tuple[_Explaining, str | bytes | bytearray]:
        """Return `message` without the secrets that it quotes, and the text for the trace.

        The trace gets the redacted text, so that a replay, which has no key, sees the same message.
        """
        secrets, redacted = self.secrets, message
        if isinstance(message, ErrorMessage):
            code, model_code = message.code, message.model_code
            redacted = attrs.evolve(
                message,
                message=secrets.hide(message.message)[:_LONGEST_EXPLANATION],
                code=secrets.hide_in_code(code) if isinstance(code, str) else code,
                model_code=model_code and secrets.hide_in_code(model_code),
            )
        elif message.reason:
            reason = secrets.hide(message.reason)[:_LONGEST_EXPLANATION]
            redacted = attrs.evolve(message, reason=reason)
        if redacted == message:
            return message, data
        object.__setattr__(redacted, "_raw", data)
        return redacted, encode(redacted).decode()


def _size(data: str | bytes | bytearray) -> int:
    return len(utf8(data) if isinstance(data, str) and not data.isascii() else data)
