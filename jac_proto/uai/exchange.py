"""One request and the replies that may follow it. One table serves both roles."""

from typing import Any, Literal, TypeAlias

import attrs

from jac_proto._support.machine import Table
from jac_proto.uai.envelope import IntentRequest, IntentResponse, Packet, Problem, TaskStatus
from jac_proto.uai.issues import InvalidPacket, Issue
from jac_proto.uai.validation import Report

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


@attrs.define(eq=False)
class Exchange:
    """One request and what has become of it. The endpoint keeps it up to date."""

    request: Packet[IntentRequest]
    last: Packet[Any]
    """The latest packet: the request until there is a reply."""
    state: State = "requested"
    task_ref: str | None = None
    acceptance: Packet[IntentResponse] | None = None
    """The reply that made the request a task."""
    requester: str | None = None
    """Who the transport said had sent the request, if it knew."""

    @property
    def done(self) -> bool:
        """Whether nothing more can follow."""
        return self.state not in _ASKED + _TAKEN


def disorder(exchange: Exchange, reply: Packet[Any]) -> tuple[str, str] | None:
    """Where and why a reply does not follow the exchange's latest packet."""
    trigger, before = _trigger(reply), exchange.last.conversation
    if reply.conversation.conversation_id != before.conversation_id:
        return "$.conversation.conversation_id", "it is not the request's"
    if reply.conversation.sequence <= before.sequence:
        return "$.conversation.sequence", f"it must be past {before.sequence}, the latest"
    if EXCHANGE.after(exchange.state, trigger) is None:
        return "$.body", f"no {trigger} can follow once the exchange is {exchange.state}"
    if exchange.task_ref and reply.delivery.task_ref != exchange.task_ref:
        return "$.delivery.task_ref", "it is not the accepted task"
    if trigger == "acceptance" and exchange.request.delivery.mode != "async":
        return "$.body.status", "only an async request can be accepted as a task"
    return None


def advance(exchange: Exchange, reply: Packet[Any]) -> None:
    """Add a reply that may follow."""
    exchange.last = reply
    exchange.state = EXCHANGE.moves[exchange.state, _trigger(reply)]
    if exchange.state == "accepted":
        exchange.acceptance, exchange.task_ref = reply, reply.delivery.task_ref


def is_acceptance(packet: Packet[Any]) -> bool:
    """Whether the packet takes a request on as a task."""
    return _trigger(packet) == "acceptance"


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
    acceptance: Packet[IntentResponse] | None = None
    """Our acceptance, to send again, if the same `requester` has repeated the same request."""

    def __str__(self) -> str:
        return str(InvalidPacket(self.issues))


def _trigger(packet: Packet[Any]) -> str:
    match packet.body:
        case IntentResponse(status=word) | TaskStatus(state=word):
            return _TRIGGERS.get(word, "task status")
        case Problem():
            return "error"
    return "result"  # A request may ask for any profile, such as a capability statement.
