"""An exchange is one request and its replies. One table gives their order for both parties."""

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

_UNANSWERED: tuple[State, ...] = ("requested", "acknowledged")
_IN_PROGRESS: tuple[State, ...] = ("accepted", "working")
_MOVES: list[tuple[tuple[State, ...], str, State]] = [
    (("requested",), "acknowledgement", "acknowledged"),
    (_UNANSWERED, "acceptance", "accepted"),
    (_UNANSWERED, "rejection", "rejected"),
    (_IN_PROGRESS, "task status", "working"),
    (_IN_PROGRESS, "task completed", "completed"),
    (_IN_PROGRESS, "task failed", "failed"),
    (_IN_PROGRESS, "task cancelled", "cancelled"),
    (_UNANSWERED + _IN_PROGRESS, "result", "completed"),
    (_UNANSWERED + _IN_PROGRESS, "error", "failed"),
    (_UNANSWERED + _IN_PROGRESS, "expiry", "expired"),
]
EXCHANGE: Table[State] = Table(
    "UAI-1 exchange",
    {(state, trigger): after for states, trigger, after in _MOVES for state in states},
)
"""The transitions of an exchange. `EXCHANGE.moves` maps each `(state, trigger)` to a state."""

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
    """One request and what has become of it. An `Endpoint` makes it and keeps it up to date."""

    request: Packet[IntentRequest]
    """The packet that opened the exchange."""
    last: Packet[Any]
    """The latest packet, which is the request until there is a reply."""
    state: State = "requested"
    """How far the exchange has come.

    It is open while this is `requested`, `acknowledged`, `accepted` or `working`. It ends as
    `completed`, `rejected`, `failed`, `cancelled` or `expired`.
    """
    task_ref: str | None = None
    """The reference of the task, once the request has been accepted as one."""
    acceptance: Packet[IntentResponse] | None = None
    """The reply that made the request a task, if there has been one."""
    requester: str | None = None
    """The name of the request's sender, if the transport authenticated one."""

    @property
    def done(self) -> bool:
        """True if the exchange has ended, so that no reply can follow."""
        return self.state not in _UNANSWERED + _IN_PROGRESS


@attrs.frozen
class Received:
    """The outcome for a packet that an endpoint has taken."""

    packet: Packet[Any]
    """The packet, which is valid."""
    exchange: Exchange | None
    """Its exchange, or None if it is not a request and answers none."""
    report: Report
    """The report of its validation, with any warnings and unchecked claims."""


@attrs.frozen
class Refused:
    """The outcome for a packet that an endpoint has refused. Nothing has changed."""

    code: str
    """One of the registry's error codes, such as `replayed`."""
    issues: list[Issue]
    """The reasons for the refusal."""
    packet: Packet[Any] | None = None
    """The packet, if it could be read."""
    acceptance: Packet[IntentResponse] | None = None
    """Our acceptance, to send again, if the same `requester` has repeated the same request."""

    def __str__(self) -> str:
        return str(InvalidPacket(self.issues))


def order_fault(exchange: Exchange, reply: Packet[Any]) -> tuple[str, str] | None:
    """Return the path and the reason if `reply` may not follow the exchange's latest packet."""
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
    """Add a reply in which `order_fault` has found no fault."""
    exchange.last = reply
    exchange.state = EXCHANGE.moves[exchange.state, _trigger(reply)]
    if exchange.state == "accepted":
        exchange.acceptance, exchange.task_ref = reply, reply.delivery.task_ref


def is_acceptance(packet: Packet[Any]) -> bool:
    """True if the packet takes a request on as a task."""
    return _trigger(packet) == "acceptance"


def _trigger(packet: Packet[Any]) -> str:
    """Return the trigger in `EXCHANGE` that a reply stands for."""
    match packet.body:
        case IntentResponse(status=word) | TaskStatus(state=word):
            return _TRIGGERS.get(word, "task status")
        case Problem():
            return "error"
    return "result"  # A request may ask for any profile, such as a capability statement.
