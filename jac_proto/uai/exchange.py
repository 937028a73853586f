"""Requests and their replies, in order, in time and once only. One table serves both roles."""

import heapq
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import attrs
import msgspec

from jac_proto.errors import LocalProtocolError
from jac_proto.machine import Table
from jac_proto.uai.author import Author, request_id
from jac_proto.uai.canonical import MAX_INTEGER
from jac_proto.uai.envelope import Packet
from jac_proto.uai.forms import Source, parse
from jac_proto.uai.issues import InvalidPacket, Issue
from jac_proto.uai.profiles import IntentRequest, IntentResponse, Problem, TaskStatus
from jac_proto.uai.signing import Key
from jac_proto.uai.times import parse_time
from jac_proto.uai.validation import Report, validate

State: TypeAlias = Literal[
    "requested",
    "acknowledged",
    "accepted",
    "working",
    "completed",
    "rejected",
    "failed",
    "cancelled",
    "expired",
]

_ASKED: tuple[State, ...] = ("requested", "acknowledged")
_TAKEN: tuple[State, ...] = ("accepted", "working")
_MOVES: list[tuple[tuple[State, ...], str, State]] = [
    (("requested",), "acknowledgement", "acknowledged"),
    (_ASKED, "acceptance", "accepted"),
    (_ASKED, "rejection", "rejected"),
    (_TAKEN, "task status", "working"),
    (_TAKEN, "task completed", "completed"),
    (_TAKEN, "task failed", "failed"),
    (_TAKEN, "task cancelled", "cancelled"),
    (_ASKED + _TAKEN, "result", "completed"),
    (_ASKED + _TAKEN, "error", "failed"),
    (_ASKED + _TAKEN, "expiry", "expired"),
]
EXCHANGE: Table[State] = Table(
    "UAI-1 exchange",
    {(state, trigger): after for states, trigger, after in _MOVES for state in states},
)

_TRIGGERS = {
    "acknowledged": "acknowledgement",
    "accepted": "acceptance",
    "rejected": "rejection",
    "result": "result",
    "completed": "task completed",
    "failed": "task failed",
    "cancelled": "task cancelled",
}
_ERROR_CODES = {
    "limit_exceeded": "too_large",
    "expired": "expired",
    "missing_signature": "untrusted",
    "bad_signature": "untrusted",
}


@attrs.define(eq=False)
class Exchange:
    """One request and what has become of it. The endpoint keeps it up to date."""

    request: Packet[IntentRequest]
    last: Packet[Any]
    """The latest packet: the request until there is a reply."""
    state: State = "requested"
    task_ref: str | None = None

    @property
    def done(self) -> bool:
        """Whether nothing more can follow."""
        return self.state not in _ASKED + _TAKEN


@attrs.frozen
class Received:
    """A packet was taken. `exchange` is None for one that is no request and answers none."""

    packet: Packet[Any]
    exchange: Exchange | None
    report: Report


@attrs.frozen
class Refused:
    """A packet was turned away, and nothing changed. `code` is a registered error code."""

    code: str
    issues: list[Issue]
    packet: Packet[Any] | None = None

    def __str__(self) -> str:
        return str(InvalidPacket(self.issues))


@attrs.define
class _Entry:
    """What the window holds for one packet."""

    exchange: Exchange | None = None
    """Set while this is the latest packet of an exchange that we hold, whose end it then is."""
    request_size: int = 0
    reply_size: int = 0


class Endpoint:
    """One party's side of any number of exchanges. `now` is seconds since 1970.

    A packet lives until its `expires_at`, and at most `Limits.stored_lifetime` from its
    `issued_at`. Its id is remembered for just that long, so a replay is always either known or
    too old. An exchange lives as long as its latest packet. A finished one is let go at once,
    unless it is a task of ours, whose outcome the peer may yet ask for.

    With `keys` (party id: public key), only packets signed by their source are received.
    """

    def __init__(self, author: Author, *, keys: Mapping[str, Key] | None = None) -> None:
        self.author = author
        self._keys = keys
        self._options: dict[str, Any] = {"registry": author.registry, "limits": author.limits}
        self._now = float("-inf")
        self._window: dict[tuple[str, str], _Entry] = {}  # By source id and message id.
        self._ends: list[tuple[float, tuple[str, str]]] = []  # A heap over the window.
        self._exchanges: dict[tuple[str, str], Exchange] = {}  # By the request's window key.
        self._tasks: dict[str, Exchange] = {}  # Those that we accepted, by task reference.
        self._size = 0

    def send(self, packet: Packet[Any], now: float) -> Exchange | None:
        """Record one of our packets, which the caller then carries. Returns its exchange."""
        self.handle_timer(now)
        report = validate(packet, self._now, **self._options)
        if packet.source.id != self.author.party.id:
            raise LocalProtocolError("this packet's source is not this endpoint's party")
        outcome = self._take(report)
        if isinstance(outcome, Refused):
            raise LocalProtocolError(f"this packet cannot be sent: {outcome}")
        return outcome.exchange

    def receive(
        self, source: Source, now: float, signature: str | None = None
    ) -> Received | Refused:
        """Take a peer's packet in any form. Never raises because of it."""
        self.handle_timer(now)
        if self._keys is None:
            report = validate(source, self._now, **self._options)
        else:
            try:
                packet = parse(source, **self._options)
            except InvalidPacket as error:
                return _invalid(error.issues, None)
            if (key := self._keys.get(packet.source.id)) is None:
                return _refused("untrusted", "$.source.id", "no key is known for it", packet)
            report = validate(source, self._now, key=key, signature=signature, **self._options)
        if report.valid and (taken := report.packet):
            if taken.target.id != self.author.party.id:
                return _refused("wrong_target", "$.target.id", "it is for another party", taken)
            if taken.source.id == self.author.party.id:
                return _refused("untrusted", "$.source.id", "it claims to be from us", taken)
        return self._take(report)

    def task(self, task_ref: str, now: float) -> Exchange | None:
        """The exchange of a task that we accepted, for as long as it lives."""
        self.handle_timer(now)
        return self._tasks.get(task_ref)

    def handle_timer(self, now: float) -> None:
        """Expire and forget what has lived out its time. Every other call does this too."""
        self._now = max(self._now, now)  # A clock set back must not revive a forgotten packet.
        while self._ends and self._ends[0][0] <= self._now:
            entry = self._window.pop(heapq.heappop(self._ends)[1])
            if exchange := entry.exchange:
                exchange.state = EXCHANGE.after(exchange.state, "expiry") or exchange.state
                self._release(exchange, entry)

    def next_deadline(self) -> float | None:
        """When `handle_timer` is next needed."""
        return self._ends[0][0] if self._ends else None

    def _take(self, report: Report) -> Received | Refused:
        packet, limits = report.packet, self.author.limits
        if packet is None or not report.valid:
            return _invalid(report.errors, packet)
        issued = parse_time(packet.provenance.issued_at)
        if abs(self._now - issued) >= limits.stored_lifetime:
            reason = f"it is too far from now: {limits.exceeded('stored_lifetime')}"
            return _refused("expired", "$.provenance.issued_at", reason, packet)
        key = _key(packet)
        if key in self._window or key in self._exchanges:
            return _refused("replayed", "$.message_id", "this id was already used", packet)

        exchange = None
        if isinstance(packet.body, IntentRequest):
            if packet.conversation.sequence > MAX_INTEGER // 2:
                reason = "it leaves no room for replies"
                return _refused("out_of_order", "$.conversation.sequence", reason, packet)
            exchange = Exchange(packet, packet)
        elif (asked := request_id(packet)) is not None or isinstance(packet.body, TaskStatus):
            exchange = self._exchanges.get((packet.target.id, asked or ""))
            if exchange is None or exchange.request.target.id != packet.source.id:
                return _refused("not_found", "$", "it answers no living request", packet)
            if fault := self._disorder(exchange, packet):
                return _refused("out_of_order", *fault, packet)

        end = issued + limits.stored_lifetime
        if packet.delivery.expires_at:
            end = min(end, parse_time(packet.delivery.expires_at))
        if full := self._remember(packet, exchange, end):
            return _refused("busy", "$", str(limits.exceeded(full)), packet)
        if exchange:
            self._advance(exchange, packet)
            if exchange.done and not self._is_our_task(exchange):
                self._release(exchange, self._window[key])
        return Received(packet, exchange, report)

    def _remember(self, packet: Packet[Any], exchange: Exchange | None, end: float) -> str | None:
        """Put a packet in the window, or name the limit. Evicting would let replays in."""
        # A peer that fills the window must not keep us from answering what we have taken.
        owed = exchange and exchange.request.source.id != packet.source.id == self.author.party.id
        if not owed and len(self._window) >= self.author.limits.max_replay_entries:
            return "max_replay_entries"
        entry = _Entry(exchange)
        if exchange:
            size = len(msgspec.json.encode(packet))
            before = self._window.get(_key(exchange.last))
            total = self._size + size - (before.reply_size if before else 0)
            if not owed and total > self.author.limits.max_stored_size:
                return "max_stored_size"
            self._size = total
            if before:
                entry.request_size, entry.reply_size = before.request_size, size
                before.exchange = None
            else:
                entry.request_size = size
        self._window[_key(packet)] = entry
        heapq.heappush(self._ends, (end, _key(packet)))
        return None

    def _advance(self, exchange: Exchange, packet: Packet[Any]) -> None:
        if packet is exchange.request:
            self._exchanges[_key(packet)] = exchange
            return
        exchange.last = packet
        exchange.state = EXCHANGE.moves[exchange.state, _trigger(packet)]
        if exchange.state == "accepted":
            exchange.task_ref = packet.delivery.task_ref
            if packet.source.id == self.author.party.id:
                self._tasks[exchange.task_ref or ""] = exchange

    def _is_our_task(self, exchange: Exchange) -> bool:
        return self._tasks.get(exchange.task_ref or "") is exchange

    def _release(self, exchange: Exchange, latest: _Entry) -> None:
        latest.exchange = None
        self._size -= latest.request_size + latest.reply_size
        del self._exchanges[_key(exchange.request)]
        if self._is_our_task(exchange):
            del self._tasks[exchange.task_ref or ""]

    def _disorder(self, exchange: Exchange, packet: Packet[Any]) -> tuple[str, str] | None:
        """Where and why a reply does not follow the exchange's latest packet."""
        trigger, before = _trigger(packet), exchange.last.conversation
        task_ref = packet.delivery.task_ref
        if packet.conversation.conversation_id != before.conversation_id:
            return "$.conversation.conversation_id", "it is not the request's"
        if packet.conversation.sequence <= before.sequence:
            return "$.conversation.sequence", f"it must be past {before.sequence}, the latest"
        if EXCHANGE.after(exchange.state, trigger) is None:
            return "$.body", f"no {trigger} can follow once the exchange is {exchange.state}"
        if exchange.task_ref and task_ref != exchange.task_ref:
            return "$.delivery.task_ref", "it is not the accepted task"
        if trigger == "acceptance" and exchange.request.delivery.mode != "async":
            return "$.body.status", "only an async request can be accepted as a task"
        ours = packet.source.id == self.author.party.id
        if trigger == "acceptance" and ours and task_ref in self._tasks:
            return "$.delivery.task_ref", "another task has this reference"
        return None


def _key(packet: Packet[Any]) -> tuple[str, str]:
    return packet.source.id, packet.message_id


def _trigger(packet: Packet[Any]) -> str:
    match packet.body:
        case IntentResponse(status=word) | TaskStatus(state=word):
            return _TRIGGERS.get(word, "task status")
        case Problem():
            return "error"
    return "result"  # A request may ask for any profile, such as a capability statement.


def _refused(code: str, path: str, reason: str, packet: Packet[Any]) -> Refused:
    return Refused(code, [Issue(path, code, reason)], packet)


def _invalid(issues: list[Issue], packet: Packet[Any] | None) -> Refused:
    return Refused(_ERROR_CODES.get(issues[0].code, "invalid_packet"), issues, packet)
