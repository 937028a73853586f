"""One party's exchanges, in which each packet is taken in order, in time and only once.

The endpoint remembers the id of every packet in a replay window, for exactly as long as that packet
could still be accepted. The invariant is that a replay is always either in the window or too old.
Three rules keep it so. A full window refuses new packets and evicts nothing. The endpoint's clock
never goes back. The window and the clock are both part of the saved state.

The saved state is one JSON object with a version and a checksum. Its format is at the end of this
module.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Mapping
from typing import Annotated, Any

import attrs
import msgspec
from msgspec import Meta, Raw, Struct

from jac_proto.errors import JacError, LocalProtocolError
from jac_proto.uai.author import Author, request_id
from jac_proto.uai.envelope import IntentRequest, Packet, TaskStatus, parse_time
from jac_proto.uai.exchange import (
    EXCHANGE,
    Exchange,
    Received,
    Refused,
    advance,
    is_acceptance,
    order_fault,
)
from jac_proto.uai.forms import Source, parse, to_document
from jac_proto.uai.issues import InvalidPacket, Issue, quote
from jac_proto.uai.signing import Key, digest
from jac_proto.uai.syntax import MAX_INTEGER
from jac_proto.uai.validation import Report, validate

_VERSION = 1

_PacketId = tuple[str, str]  # A packet is identified by its source's id and its message id.

# A refusal has the registered error code for its first issue, or else `invalid_packet`.
_ERROR_CODES = {
    "limit_exceeded": "too_large",
    "expired": "expired",
    "missing_signature": "untrusted",
    "bad_signature": "untrusted",
}


class InvalidState(JacError):
    """Saved state is damaged, is another party's, or has a version that is not known."""


class Endpoint:
    """One party's side of any number of exchanges. It is not thread-safe.

    A packet lives until its `expires_at`, and at most `Limits.stored_lifetime` from its
    `issued_at`. Its id is remembered for just that long, so a replay is always either known or too
    old. An exchange lives as long as its latest packet. A finished exchange is forgotten at once,
    unless it is a task of ours, whose outcome the peer may still ask for. `now` is in seconds since
    1970.

    Args:
        author: Our party's `Author`, whose registry and limits the endpoint uses.
        keys: Each peer's public key, by its party id. With this, a packet is received only if its
            source has signed it. Without it, a packet's `source` is only a claim.
        saved: What `save` returned, to go on from there.

    Raises:
        InvalidState: `saved` is empty, damaged, another party's or of an unknown version.
        TypeError: `keys` is not a mapping.
    """

    def __init__(
        self, author: Author, *, keys: Mapping[str, Key] | None = None, saved: bytes | None = None
    ) -> None:
        if keys is not None and not isinstance(keys, Mapping):
            raise TypeError("keys must be a mapping from a party's id to its Key")
        self.author = author
        """Our party's `Author`."""
        self._keys = keys
        self._options: dict[str, Any] = {"registry": author.registry, "limits": author.limits}
        self._now = -math.inf
        # Packets issued up to this time may have left the window, so they are refused.
        self._too_old = -math.inf
        self._window: dict[_PacketId, _Entry] = {}
        # This is a heap of the times at which the packets in the window expire.
        self._ends: list[tuple[float, _PacketId]] = []
        self._exchanges: dict[_PacketId, Exchange] = {}  # Keyed by their requests.
        # These are the exchanges that we accepted as tasks, by their task references.
        self._tasks: dict[str, Exchange] = {}
        self._size = 0
        if saved is not None:
            self._load(_decode_state(saved))

    def send(self, packet: Packet[Any], now: float) -> Exchange | None:
        """Record one of our own packets, which the caller then carries to the peer.

        Args:
            packet: The packet.
            now: The current time.

        Returns:
            Its exchange, or None if it is not a request and answers none.

        Raises:
            LocalProtocolError: The packet is invalid, is not ours, or may not follow the latest
                packet of its exchange; or the endpoint is full.
        """
        self.handle_timer(now)
        report = validate(packet, self._now, **self._options)
        if not self._is_ours(packet):
            raise LocalProtocolError("this packet's source is not this endpoint's party")
        outcome = self._record(report, None)
        if isinstance(outcome, Refused):
            raise LocalProtocolError(f"this packet cannot be sent: {outcome}")
        return outcome.exchange

    def receive(
        self,
        source: Source,
        now: float,
        signature: str | None = None,
        *,
        requester: str | None = None,
    ) -> Received | Refused:
        """Validate a peer's packet and add it to its exchange. A bad packet never raises.

        Args:
            source: The packet, in any form.
            now: The current time.
            signature: The packet's detached signature, which is needed if the endpoint has `keys`.
            requester: The sender's name, if the transport has authenticated one. Only the same
                requester gets a task's acceptance again by repeating the request. A signature is
                not enough for that, since whoever replays a packet can replay its signature.

        Returns:
            `Received`, or else `Refused`, and then nothing has changed.

        Raises:
            TypeError: `requester` is neither a string nor None.
        """
        # A flag such as True would make all authenticated users the same requester.
        if not isinstance(requester, str | None):
            raise TypeError("requester must be the authenticated user's name, or None")
        self.handle_timer(now)
        if self._keys is None:
            report = validate(source, self._now, **self._options)
        else:
            try:
                packet = parse(source, **self._options)
            except InvalidPacket as error:
                return _invalid(error.issues, None)
            if not isinstance(key := self._keys.get(packet.source.id), Key):
                return _refused("untrusted", "$.source.id", "no Key is known for it", packet)
            report = validate(source, self._now, key=key, signature=signature, **self._options)
        if report.valid and (taken := report.packet):
            if taken.target.id != self.author.party.id:
                return _refused("wrong_target", "$.target.id", "it is for another party", taken)
            if self._is_ours(taken):
                return _refused("untrusted", "$.source.id", "it claims to be from us", taken)
        return self._record(report, requester or None)

    def task(self, task_ref: str, now: float) -> Exchange | None:
        """Return the exchange of our task `task_ref`, unless it is unknown or expired at `now`."""
        self.handle_timer(now)
        return self._tasks.get(task_ref)

    def exchange(self, request: Packet[Any], now: float) -> Exchange | None:
        """Return the exchange that exactly this `request` opened, if we still hold it at `now`."""
        self.handle_timer(now)
        exchange = self._exchanges.get(_packet_id(request))
        return exchange if exchange and exchange.request == request else None

    def unfinished(self, now: float) -> list[Exchange]:
        """Return the exchanges that are open at `now`, both ours and our peers', oldest first."""
        self.handle_timer(now)
        return [exchange for exchange in self._exchanges.values() if not exchange.done]

    def handle_timer(self, now: float) -> None:
        """Expire the packets and exchanges whose time is up.

        Every other method that takes `now` does this too.
        """
        self._now = max(self._now, now)  # A clock set back must not revive a forgotten packet.
        self._too_old = max(self._too_old, self._now - self.author.limits.stored_lifetime)
        while self._ends and self._ends[0][0] <= self._now:
            entry = self._window.pop(heapq.heappop(self._ends)[1])
            if exchange := entry.exchange:
                exchange.state = EXCHANGE.after(exchange.state, "expiry") or exchange.state
                self._release(exchange, entry)

    def next_deadline(self) -> float | None:
        """Return the time at which `handle_timer` is next needed, or None."""
        return self._ends[0][0] if self._ends else None

    def save(self) -> bytes:
        """Return the endpoint's whole state, for `Endpoint(author, saved=...)`.

        Save after you receive a request and before you act on it, and again before a reply leaves.
        The state holds packets and task references, so keep it private.
        """
        seen = [_SeenPacket(*id, it.issued, it.expires) for id, it in self._window.items()]
        exchanges = [
            _SavedExchange(
                exchange.requester,
                [to_document(packet, **self._options) for packet in _packets(exchange)],
            )
            for exchange in self._exchanges.values()
        ]
        clock, forgotten = (None, None) if self._now == -math.inf else (self._now, self._too_old)
        return _encode_state(_SavedState(self.author.party.id, clock, forgotten, seen, exchanges))

    def _load(self, state: _SavedState) -> None:
        if state.party != self.author.party.id:
            raise InvalidState(f"the saved state is that of the party {quote(state.party)}")
        if state.clock is not None and state.forgotten is not None:
            self._now, self._too_old = state.clock, state.forgotten
        for seen in state.seen:
            if (id := (seen.source, seen.message_id)) in self._window:
                raise _damaged("it lists a packet twice")
            self._remember(id, _Entry(seen.issued, seen.expires))
        for exchange in state.exchanges:
            self._load_exchange(exchange)

    def _load_exchange(self, stored: _SavedExchange) -> None:
        """Rebuild a saved exchange, under the same rules of order as when its packets came."""
        # These packets were within the limit as they came, and may be longer as we write them.
        limits = attrs.evolve(self.author.limits, max_packet_size=MAX_INTEGER)
        try:
            request, *replies = (
                parse(document, registry=self.author.registry, limits=limits)
                for document in stored.packets
            )
        except InvalidPacket as error:
            raise InvalidState(f"a saved packet cannot be read: {error}") from None
        latest = self._window.get(_packet_id([request, *replies][-1]))
        is_new = (
            isinstance(request.body, IntentRequest) and _packet_id(request) not in self._exchanges
        )
        if not is_new or latest is None or latest.exchange:
            raise _damaged("an exchange has no request or no latest packet of its own")
        exchange = Exchange(request, request, requester=stored.requester)
        for packet in request, *replies:
            if packet is not request and self._order_fault(exchange, packet):
                raise _damaged("an exchange is out of order")
            latest.opening_size, latest.reply_size = _sizes(packet, latest)
            self._advance(exchange, packet)
        latest.exchange = exchange
        self._size += latest.opening_size + latest.reply_size

    def _record(self, report: Report, requester: str | None) -> Received | Refused:
        """Add a validated packet, ours or a peer's, to the window and to its exchange."""
        packet, limits = report.packet, self.author.limits
        if packet is None or not report.valid:
            return _invalid(report.errors, packet)
        issued, expires = parse_time(packet.provenance.issued_at), packet.delivery.expires_at
        if not self._too_old < issued < self._now + limits.stored_lifetime:
            reason = f"it is too far from now: {limits.exceeded('stored_lifetime')}"
            return _refused("expired", "$.provenance.issued_at", reason, packet)
        if _packet_id(packet) in self._window or _packet_id(packet) in self._exchanges:
            return self._replayed(packet, requester)

        exchange = None
        if isinstance(packet.body, IntentRequest):
            if packet.conversation.sequence > MAX_INTEGER // 2:
                reason = "it leaves no room for replies"
                return _refused("out_of_order", "$.conversation.sequence", reason, packet)
            exchange = Exchange(packet, packet, requester=requester)
        elif (asked := request_id(packet)) is not None or isinstance(packet.body, TaskStatus):
            exchange = self._exchanges.get((packet.target.id, asked or ""))
            if exchange is None or exchange.request.target.id != packet.source.id:
                return _refused("not_found", "$", "it answers no living request", packet)
            if fault := self._order_fault(exchange, packet):
                return _refused("out_of_order", *fault, packet)

        entry = _Entry(issued, parse_time(expires) if expires else None, exchange)
        if full := self._admit(packet, entry):
            return _refused("busy", "$", str(limits.exceeded(full)), packet)
        if exchange:
            self._advance(exchange, packet)
            if exchange.done and not self._is_our_task(exchange):
                self._release(exchange, entry)
        return Received(packet, exchange, report)

    def _replayed(self, packet: Packet[Any], requester: str | None) -> Refused:
        refusal = _refused("replayed", "$.message_id", "this id was already used", packet)
        # The acceptance names the task, and whoever knows that name can read the outcome.
        exchange = self.exchange(packet, self._now)
        if requester and exchange and exchange.requester == requester:
            return attrs.evolve(refusal, acceptance=exchange.acceptance)
        return refusal

    def _admit(self, packet: Packet[Any], entry: _Entry) -> str | None:
        """Put a packet in the replay window, or else return the name of the limit that is reached.

        Nothing is evicted to make room, since that would let a replay in.
        """
        exchange = entry.exchange
        # A peer that fills the window must not keep us from answering what we have taken.
        is_our_reply = exchange and self._is_ours(packet) and not self._is_ours(exchange.request)
        if not is_our_reply and len(self._window) >= self.author.limits.max_replay_entries:
            return "max_replay_entries"
        if exchange:
            before = self._window.get(_packet_id(exchange.last)) or _Entry(0, None)
            sizes = entry.opening_size, entry.reply_size = _sizes(packet, before)
            total = self._size + sum(sizes) - before.opening_size - before.reply_size
            if not is_our_reply and total > self.author.limits.max_stored_size:
                return "max_stored_size"
            self._size, before.exchange = total, None
        self._remember(_packet_id(packet), entry)
        return None

    def _remember(self, id: _PacketId, entry: _Entry) -> None:
        end = entry.issued + self.author.limits.stored_lifetime
        self._window[id] = entry
        heapq.heappush(self._ends, (end if entry.expires is None else min(end, entry.expires), id))

    def _order_fault(self, exchange: Exchange, reply: Packet[Any]) -> tuple[str, str] | None:
        if fault := order_fault(exchange, reply):
            return fault
        if is_acceptance(reply) and self._is_ours(reply) and reply.delivery.task_ref in self._tasks:
            return "$.delivery.task_ref", "another task has this reference"
        return None

    def _advance(self, exchange: Exchange, packet: Packet[Any]) -> None:
        if packet is exchange.request:
            self._exchanges[_packet_id(packet)] = exchange
            return
        advance(exchange, packet)
        if packet is exchange.acceptance and self._is_ours(packet):
            self._tasks[exchange.task_ref or ""] = exchange

    def _release(self, exchange: Exchange, latest: _Entry) -> None:
        latest.exchange = None
        self._size -= latest.opening_size + latest.reply_size
        del self._exchanges[_packet_id(exchange.request)]
        if self._is_our_task(exchange):
            del self._tasks[exchange.task_ref or ""]

    def _is_ours(self, packet: Packet[Any]) -> bool:
        return packet.source.id == self.author.party.id

    def _is_our_task(self, exchange: Exchange) -> bool:
        return self._tasks.get(exchange.task_ref or "") is exchange


@attrs.define
class _Entry:
    """What the replay window holds for one packet."""

    issued: float
    expires: float | None
    exchange: Exchange | None = None
    """The exchange whose latest packet this is, if any. The exchange expires with the packet."""
    opening_size: int = 0
    """The bytes of that exchange's request and acceptance, which are kept until it ends."""
    reply_size: int = 0
    """The bytes of this packet if it is any other reply, which the next reply replaces."""


def _packet_id(packet: Packet[Any]) -> _PacketId:
    return packet.source.id, packet.message_id


def _packets(exchange: Exchange) -> list[Packet[Any]]:
    """Return the packets that an exchange holds, each once."""
    held = exchange.request, exchange.acceptance, exchange.last
    return list({id(packet): packet for packet in held if packet}.values())


def _sizes(packet: Packet[Any], before: _Entry) -> tuple[int, int]:
    """Return an exchange's `opening_size` and `reply_size` once it has this packet too."""
    size = len(msgspec.json.encode(packet))
    if isinstance(packet.body, IntentRequest) or is_acceptance(packet):
        return before.opening_size + size, 0
    return before.opening_size, size


def _refused(code: str, path: str, reason: str, packet: Packet[Any]) -> Refused:
    return Refused(code, [Issue(path, code, reason)], packet)


def _invalid(issues: list[Issue], packet: Packet[Any] | None) -> Refused:
    return Refused(_ERROR_CODES.get(issues[0].code, "invalid_packet"), issues, packet)


class _SeenPacket(Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    """A packet in the replay window. Times are seconds since 1970."""

    source: str
    message_id: str
    issued: float
    expires: float | None


class _SavedExchange(Struct, forbid_unknown_fields=True):
    """An exchange's keyed packets: the request, any acceptance, and any later reply."""

    requester: str | None
    packets: Annotated[list[dict[str, Any]], Meta(min_length=1, max_length=3)]


class _SavedState(Struct, forbid_unknown_fields=True):
    """All that an endpoint knows. The times are None if it has never been given one."""

    party: str
    clock: float | None
    forgotten: float | None
    """Packets issued up to this time may be missing from `seen`, so they are refused."""
    seen: list[_SeenPacket]
    exchanges: list[_SavedExchange]


class _SavedHead(Struct):
    version: int


class _SavedFile(_SavedHead, forbid_unknown_fields=True):
    checksum: str
    state: Raw


def _encode_state(state: _SavedState) -> bytes:
    text = msgspec.json.encode(state)
    return msgspec.json.encode(_SavedFile(_VERSION, digest(text), Raw(text)))


def _decode_state(data: bytes) -> _SavedState:
    """Return the state in `data`. Raises InvalidState."""
    try:
        if (version := msgspec.json.decode(data, type=_SavedHead).version) != _VERSION:
            raise InvalidState(f"the saved state has version {version}; only {_VERSION} is known")
        file = msgspec.json.decode(data, type=_SavedFile)
        if digest(bytes(file.state)) != file.checksum:
            raise _damaged("its checksum does not match")
        return msgspec.json.decode(file.state, type=_SavedState)
    except (ValueError, RecursionError):
        raise _damaged("it is empty, cut short or not in the format") from None


def _damaged(reason: str) -> InvalidState:
    return InvalidState(f"the saved state is damaged: {reason}")
