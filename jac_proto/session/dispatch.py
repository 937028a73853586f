"""Reads each message from the peer, and does what its row of the dispatch table says."""

from typing import Any, Protocol

import attrs

from jac_proto._support.jsontext import utf8
from jac_proto._support.redaction import Redactor
from jac_proto.errors import LimitExceeded
from jac_proto.session.channel import Channel
from jac_proto.session.files import Files
from jac_proto.wire.codec import Malformed, decode, encode, type_of
from jac_proto.wire.codes import Code
from jac_proto.wire.messages import (
    DECLARED,
    IDLE,
    NEW,
    TURN,
    ErrorMessage,
    FileCancel,
    FileData,
    FileReject,
    SessionEnd,
    Unknown,
    WireMessage,
    rule_for,
)

_EXPLANATIONS = {
    ErrorMessage: "message",
    SessionEnd: "reason",
    FileReject: "reason",
    FileCancel: "reason",
}
_WHEN = {
    NEW: "before the session was ready",
    DECLARED: "before the session was ready",
    IDLE: "after the session was ready",
    TURN: "during a turn",
}
_LONGEST_EXPLANATION = 10_000  # The message's `raw` has the rest.


class Turns(Protocol):
    """One role's part in the conversation. It also has the handlers that the table names."""

    def on_limit(self, error: LimitExceeded, name: str | None, now: float) -> None:
        """A message, of the type `name` if that is known, has gone past a limit."""

    def settle(self, now: float) -> None:
        """Do what was only waiting for other work to finish."""

    def deadline(self) -> float | None:
        """When the wait for the peer runs out."""

    def on_deadline(self, now: float) -> None:
        """It has run out."""


class Dispatcher:
    """Hands messages to a session's parts: its `channel`, its `turns` and its `files`."""

    def __init__(self, channel: Channel, turns: Turns, files: Files) -> None:
        self.channel = channel
        self.turns = turns
        self.files = files
        self.secrets = Redactor()
        """Takes the key and the headers' values out of the peer's explanations."""
        self.unread = 0
        """Messages that have come while our answers lay untaken."""

    def receive(self, data: str | bytes | bytearray, now: float) -> None:
        """Act on one message. Never raises because of it."""
        channel, message = self.channel, None
        try:
            message = self._read(data, now)
            self._dispatch(message, now)
        except Malformed as error:
            channel.fail(Code.MALFORMED, str(error)[:500], now)
        except LimitExceeded as error:
            glimpsed = type_of(data) if isinstance(data, str) else None
            self.turns.on_limit(error, rule_for(message).name if message else glimpsed, now)
        if channel.outbox and message and type(message) not in (FileData, Unknown):
            self.unread += 1
            if self.unread > channel.limits.max_unread_replies:
                channel.exceed("max_unread_replies", now)

    def _dispatch(self, message: WireMessage | Unknown, now: float) -> None:
        channel, rule = self.channel, rule_for(message)
        if rule.sender == channel.role:
            channel.fail(
                Code.OUT_OF_ORDER, f"{rule.name} may come only from the {rule.sender}", now
            )
        elif channel.state not in rule.moves:
            channel.fail(rule.otherwise, f"{rule.name} came {_WHEN[channel.state]}", now)
        else:
            channel.state = rule.moves[channel.state]
            part, _, method = rule.handler.partition(".")
            getattr(getattr(self, part), method)(message, now)

    def _read(self, data: str | bytes | bytearray, now: float) -> WireMessage | Unknown:
        limits, trace = self.channel.limits, self.channel.trace
        most = limits.max_message_size
        message: Any = None
        try:
            if 4 * len(data) > most and _size(data) > most:  # A character takes up to four bytes.
                raise limits.exceeded("max_message_size")
            message = decode(data, limits) if isinstance(data, str) else self.files.decode(data)
            if type(message) in _EXPLANATIONS and self.secrets:
                message, data = self._without_secret(message, data)
            return message  # type: ignore[no-any-return]
        finally:
            if trace:
                trace.received(message, data, now)

    def _without_secret(self, message: Any, data: str | bytes | bytearray) -> tuple[Any, Any]:
        """A server may quote the key. The trace gets the changed text, so that it replays alike."""
        field, shown = _EXPLANATIONS[type(message)], {}
        if said := getattr(message, field):
            shown[field] = self.secrets.hide(said)[:_LONGEST_EXPLANATION]
        for name in ("code", "model_code"):
            if isinstance(code := getattr(message, name, None), str):
                shown[name] = self.secrets.hide_in_code(code)
        if all(getattr(message, name) == text for name, text in shown.items()):
            return message, data
        message = attrs.evolve(message, **shown)
        object.__setattr__(message, "_raw", data)
        return message, encode(message).decode()


def _size(data: str | bytes | bytearray) -> int:
    return len(utf8(data) if isinstance(data, str) and not data.isascii() else data)
