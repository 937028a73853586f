"""Builds sealed packets, and fills in their ids, sequence, trace context, times and links."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from jac_proto._support.request_ids import split_traceparent
from jac_proto.errors import LocalProtocolError
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.uai.envelope import (
    Artifact,
    Body,
    Conversation,
    Delivery,
    Integrity,
    IntentRequest,
    IntentResponse,
    Mode,
    Packet,
    Party,
    Problem,
    Provenance,
    SubError,
    TaskState,
    TaskStatus,
    Trust,
    format_time,
)
from jac_proto.uai.issues import InvalidPacket
from jac_proto.uai.registry import DEFAULT_REGISTRY, Registry
from jac_proto.uai.shapes import is_async
from jac_proto.uai.signing import seal
from jac_proto.uai.validation import validate


@attrs.frozen
class Author:
    """Builds one party's packets.

    Each method that builds a packet returns it sealed and valid, or raises `InvalidPacket`. A reply
    takes `last`, which is the latest packet of its exchange, whoever sent it: at first the request,
    and then the previous reply. `now` is in seconds since 1970.

    Raises:
        TypeError: `random` is not a plain function.
    """

    party: Party
    """The source of every packet."""
    trust: Trust = attrs.field(factory=lambda: Trust("public-web"), kw_only=True)
    """What each packet declares about its channel. The default is the channel `public-web`."""
    model_id: str | None = attrs.field(default=None, kw_only=True)
    """The model to name in each packet's provenance."""
    registry: Registry = attrs.field(default=DEFAULT_REGISTRY, kw_only=True, repr=False)
    """The profiles, error codes and other names that packets may use."""
    limits: Limits = attrs.field(default=DEFAULT_LIMITS, kw_only=True, repr=False)
    """The limits on a packet, which an `Endpoint` of this author uses too."""
    random: Callable[[int], bytes] = attrs.field(default=os.urandom, kw_only=True, repr=False)
    """A function like `os.urandom`, from which ids and task references are made."""

    def __attrs_post_init__(self) -> None:
        if not callable(self.random) or is_async(self.random):
            raise TypeError("random must be a plain function like os.urandom, and not async")

    def packet(
        self,
        target: Party,
        body: Body,
        now: float,
        *,
        mode: Mode = "sync",
        expires_in: float | None = None,
        after: Packet[Any] | None = None,
        extensions: Sequence[dict[str, Any]] = (),
    ) -> Packet[Body]:
        """Return a packet that answers nothing, such as a request.

        Args:
            target: The party that it is for.
            body: The body, whose class decides the profile.
            now: The time of issue.
            mode: `async` lets the target take a request on as a task.
            expires_in: The seconds after which the packet expires. By default it names no expiry.
            after: The latest packet of a conversation, to start that conversation's next turn. By
                default the packet starts a new conversation.
            extensions: JSON objects of your own.

        Raises:
            InvalidPacket: The packet would not be valid.
            LocalProtocolError: The registry has no profile for `body`.
        """
        asks = isinstance(body, IntentRequest)
        delivery = Delivery(mode=mode, reply_requested=asks, ack_required=asks and mode == "async")
        conversation = self._follow(after, self._new_id("turn"))
        return self._build(target, body, now, conversation, delivery, None, expires_in, extensions)

    def reply(
        self,
        last: Packet[Any],
        body: Body,
        now: float,
        *,
        expires_in: float | None = None,
        extensions: Sequence[dict[str, Any]] = (),
    ) -> Packet[Body]:
        """Return the next packet of an exchange, with any body.

        Args:
            last: The latest packet of the exchange.
            body: The body, whose class decides the profile.
            now: The time of issue.
            expires_in: The seconds after which the packet expires. By default it names no expiry.
            extensions: JSON objects of your own.

        Raises:
            InvalidPacket: The packet would not be valid.
            LocalProtocolError: The registry has no profile for `body`.
        """
        target = last.target if last.source.id == self.party.id else last.source
        delivery = Delivery(mode=last.delivery.mode, task_ref=last.delivery.task_ref)
        if isinstance(body, IntentResponse) and body.status == "accepted":
            delivery.task_ref = self._new_id("task")
        conversation = self._follow(last, last.conversation.turn_id)
        lineage = list(dict.fromkeys([_request_ref(last), last.message_id]))
        return self._build(
            target, body, now, conversation, delivery, lineage, expires_in, extensions
        )

    def acknowledge(self, last: Packet[Any], now: float) -> Packet[IntentResponse]:
        """Return a reply to `last`, issued at `now`, which says that the request has arrived."""
        return self.reply(
            last, IntentResponse(status="acknowledged", request_ref=_request_ref(last)), now
        )

    def accept(self, last: Packet[Any], now: float) -> Packet[IntentResponse]:
        """Return a reply to `last`, issued at `now`, that takes an async request on as a task.

        The packet has a new `delivery.task_ref`.
        """
        return self.reply(
            last, IntentResponse(status="accepted", request_ref=_request_ref(last)), now
        )

    def reject(self, last: Packet[Any], reason: str, now: float) -> Packet[IntentResponse]:
        """Return a reply to `last`, issued at `now`, that declines the request for a `reason`."""
        body = IntentResponse(status="rejected", request_ref=_request_ref(last), notices=[reason])
        return self.reply(last, body, now)

    def status(
        self,
        last: Packet[Any],
        state: TaskState,
        now: float,
        *,
        progress: int | None = None,
        result_refs: list[Artifact] | None = None,
        notes: list[str] | None = None,
        blocking_reasons: list[str] | None = None,
    ) -> Packet[TaskStatus]:
        """Return a report on an accepted task.

        Args:
            last: The latest packet of the exchange.
            state: The task's state. `completed`, `failed` and `cancelled` end the exchange.
            now: The time of issue.
            progress: A percentage. It must be 0 for a queued task and 100 for a completed one.
            result_refs: What the task has produced.
            notes: Remarks for the requester.
            blocking_reasons: Why the task is blocked. A blocked task needs them, and no other may
                have them.

        Raises:
            InvalidPacket: These values disagree, or `last` names no task.
        """
        body = TaskStatus(
            state=state,
            progress=progress,
            result_refs=result_refs,
            notes=notes,
            blocking_reasons=blocking_reasons,
        )
        return self.reply(last, body, now)

    def result(
        self, last: Packet[Any], result: dict[str, Any], now: float
    ) -> Packet[IntentResponse]:
        """Return a reply to `last`, issued at `now`, that ends the exchange with this `result`."""
        body = IntentResponse(status="result", request_ref=_request_ref(last), result=result)
        return self.reply(last, body, now)

    def error(self, last: Packet[Any], code: str, detail: str, now: float) -> Packet[Problem]:
        """Return the reply that ends an exchange with a failure.

        Args:
            last: The latest packet of the exchange.
            code: One of the registry's error codes.
            detail: What went wrong, for a person to read.
            now: The time of issue.

        Raises:
            LocalProtocolError: The registry has no such code.
        """
        return self.reply(last, self.problem(code, detail), now)

    def problem(self, code: str, detail: str, errors: list[SubError] | None = None) -> Problem:
        """Return the body of an error, with the HTTP status that the registry has for its code.

        Args:
            code: One of the registry's error codes.
            detail: What went wrong, for a person to read.
            errors: The separate causes.

        Raises:
            LocalProtocolError: The registry has no such code.
        """
        codes = self.registry.error_codes
        if code not in codes:
            raise LocalProtocolError(f"no error code {code}; there are {', '.join(codes)}")
        return Problem(status=codes[code], code=code, detail=detail, errors=errors)

    def _new_id(self, prefix: str) -> str:
        return f"{prefix}-{self._random_hex(16)}"

    def _random_hex(self, size: int) -> str:
        data = self.random(size)
        if not isinstance(data, bytes | bytearray) or len(data) != size:
            # A task's reference is a secret, and a short one could be guessed.
            raise LocalProtocolError(f"random({size}) must return {size} bytes")
        return data.hex()

    def _follow(self, last: Packet[Any] | None, turn_id: str | None) -> Conversation:
        """Return the `conversation` of the packet after `last`, or of a first packet."""
        before = last.conversation if last else None
        inherited = split_traceparent(before.traceparent or "") if before else None
        trace, flags = inherited or (self._random_hex(16), "00")
        return Conversation(
            conversation_id=before.conversation_id if before else self._new_id("conv"),
            turn_id=turn_id,
            traceparent=f"00-{trace}-{self._random_hex(8)}-{flags}",
            sequence=before.sequence + 1 if before else 1,
        )

    def _build(
        self,
        target: Party,
        body: Body,
        now: float,
        conversation: Conversation,
        delivery: Delivery,
        lineage: list[str] | None,
        expires_in: float | None,
        extensions: Sequence[dict[str, Any]],
    ) -> Packet[Body]:
        if expires_in is not None:
            delivery.expires_at = format_time(now + expires_in)
        draft = Packet(
            uai_version="1.0",
            profile=self.registry.profile_of(body),
            message_id=self._new_id("msg"),
            source=self.party,
            target=target,
            conversation=conversation,
            delivery=delivery,
            trust=self.trust,
            body=body,
            provenance=Provenance(
                issued_at=format_time(now),
                agent_id=self.party.id,
                model_id=self.model_id,
                lineage=lineage,
            ),
            integrity=Integrity(version=2, algorithm="", canonicalization="", checksum=""),
            extensions=list(extensions),
        )
        packet = seal(draft, registry=self.registry, limits=self.limits)
        if errors := validate(packet, None, registry=self.registry, limits=self.limits).errors:
            raise InvalidPacket(errors)
        return packet


def request_id(packet: Packet[Any]) -> str | None:
    """Return the message id of the request that a packet is or answers, or None if it has none."""
    if isinstance(packet.body, IntentRequest):
        return packet.message_id
    if isinstance(packet.body, IntentResponse):
        return packet.body.request_ref
    return packet.provenance.lineage[0] if packet.provenance.lineage else None


def _request_ref(last: Packet[Any]) -> str:
    """Return the message id by which a reply to `last` names its request."""
    return request_id(last) or last.message_id
