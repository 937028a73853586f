"""Builds sealed packets, filling in ids, sequence, trace context, times and links."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import attrs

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
from jac_proto.uai.validation import split_traceparent, validate


def request_id(packet: Packet[Any]) -> str | None:
    """The message id of the request that a packet is or answers. None if it stands alone."""
    if isinstance(packet.body, IntentRequest):
        return packet.message_id
    if isinstance(packet.body, IntentResponse):
        return packet.body.request_ref
    return packet.provenance.lineage[0] if packet.provenance.lineage else None


@attrs.frozen
class Author:
    """One party's builder. Each method returns a valid packet or raises InvalidPacket.

    `now` is seconds since 1970. A reply's `last` is the latest packet of its exchange, whoever
    sent it: first the request, then the previous reply.
    """

    party: Party
    trust: Trust = attrs.field(factory=lambda: Trust("public-web"), kw_only=True)
    model_id: str | None = attrs.field(default=None, kw_only=True)
    registry: Registry = attrs.field(default=DEFAULT_REGISTRY, kw_only=True, repr=False)
    limits: Limits = attrs.field(default=DEFAULT_LIMITS, kw_only=True, repr=False)
    random: Callable[[int], bytes] = attrs.field(default=os.urandom, kw_only=True, repr=False)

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
        """A packet that answers nothing. It opens a conversation, or the turn `after` a packet."""
        asks = isinstance(body, IntentRequest)
        delivery = Delivery(mode=mode, reply_requested=asks, ack_required=asks and mode == "async")
        conversation = self._follow(after, self._id("turn"))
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
        """The next packet of an exchange, with any body."""
        target = last.target if last.source.id == self.party.id else last.source
        delivery = Delivery(mode=last.delivery.mode, task_ref=last.delivery.task_ref)
        if isinstance(body, IntentResponse) and body.status == "accepted":
            delivery.task_ref = self._id("task")
        conversation = self._follow(last, last.conversation.turn_id)
        lineage = list(dict.fromkeys([_link(last), last.message_id]))
        return self._build(
            target, body, now, conversation, delivery, lineage, expires_in, extensions
        )

    def acknowledge(self, last: Packet[Any], now: float) -> Packet[IntentResponse]:
        """Say that the request has arrived."""
        return self.reply(last, IntentResponse(status="acknowledged", request_ref=_link(last)), now)

    def accept(self, last: Packet[Any], now: float) -> Packet[IntentResponse]:
        """Take an async request on as a task, under a new `delivery.task_ref`."""
        return self.reply(last, IntentResponse(status="accepted", request_ref=_link(last)), now)

    def reject(self, last: Packet[Any], reason: str, now: float) -> Packet[IntentResponse]:
        """Decline the request."""
        body = IntentResponse(status="rejected", request_ref=_link(last), notices=[reason])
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
        """Report on an accepted task. `completed`, `failed` and `cancelled` end the exchange."""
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
        """End the exchange with its result."""
        body = IntentResponse(status="result", request_ref=_link(last), result=result)
        return self.reply(last, body, now)

    def error(self, last: Packet[Any], code: str, detail: str, now: float) -> Packet[Problem]:
        """End the exchange with one of the registry's error codes."""
        return self.reply(last, self.problem(code, detail), now)

    def problem(self, code: str, detail: str, errors: list[SubError] | None = None) -> Problem:
        """The body of an error, with the status that the registry has for `code`."""
        codes = self.registry.error_codes
        if code not in codes:
            raise LocalProtocolError(f"no error code {code}; there are {', '.join(codes)}")
        return Problem(status=codes[code], code=code, detail=detail, errors=errors)

    def _id(self, prefix: str) -> str:
        return f"{prefix}-{self._random_hex(16)}"

    def _random_hex(self, size: int) -> str:
        data = self.random(size)
        if not isinstance(data, bytes | bytearray) or len(data) != size:
            # A task's reference is a secret, and a short one could be guessed.
            raise LocalProtocolError(f"random({size}) must return {size} bytes")
        return data.hex()

    def _follow(self, last: Packet[Any] | None, turn_id: str | None) -> Conversation:
        before = last.conversation if last else None
        inherited = split_traceparent(before.traceparent or "") if before else None
        trace, flags = inherited or (self._random_hex(16), "00")
        return Conversation(
            conversation_id=before.conversation_id if before else self._id("conv"),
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
            message_id=self._id("msg"),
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


def _link(last: Packet[Any]) -> str:
    return request_id(last) or last.message_id
