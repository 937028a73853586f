"""One party's exchanges: each packet is taken in order, in time and once only.

The format of an endpoint's saved state: one JSON object, with a version and a checksum.
"""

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
    disorder,
    is_acceptance,
)
from jac_proto.uai.forms import Source, parse, to_document
from jac_proto.uai.issues import InvalidPacket, Issue, quote
from jac_proto.uai.jsontext import MAX_INTEGER
from jac_proto.uai.signing import Key, digest
from jac_proto.uai.validation import Report, validate

VERSION = 1


class InvalidState(JacError):
    """Saved state is damaged, another party's, or in a format that this release cannot read."""


class SeenPacket(Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    """A packet that must not be taken again. Times are seconds since 1970."""

    source: str
    message_id: str
    issued: float
    expires: float | None


class SavedExchange(Struct, forbid_unknown_fields=True):
    """The keyed request, then the acceptance if there is one, then any later, latest reply."""

    requester: str | None
    packets: Annotated[list[dict[str, Any]], Meta(min_length=1, max_length=3)]


class SavedState(Struct, forbid_unknown_fields=True):
    """All that an endpoint knows. The times are None if it has never been given one."""

    party: str
    clock: float | None
    forgotten: float | None
    """Packets issued up to this time may be missing from `seen`."""
    seen: list[SeenPacket]
    exchanges: list[SavedExchange]


class _SavedHead(Struct):
    version: int


class _File(_SavedHead, forbid_unknown_fields=True):
    checksum: str
    state: Raw


def dump(state: SavedState) -> bytes:
    """The bytes to store."""
    text = msgspec.json.encode(state)
    return msgspec.json.encode(_File(VERSION, digest(text), Raw(text)))


def load(data: bytes) -> SavedState:
    """What `dump` was given. Raises InvalidState."""
    try:
        if (version := msgspec.json.decode(data, type=_SavedHead).version) != VERSION:
            raise InvalidState(f"the saved state has version {version}; only {VERSION} is known")
        file = msgspec.json.decode(data, type=_File)
        if digest(bytes(file.state)) != file.checksum:
            raise damaged("its checksum does not match")
        return msgspec.json.decode(file.state, type=SavedState)
    except (ValueError, RecursionError):
        raise damaged("it is empty, cut short or not in the format") from None


def damaged(reason: str) -> InvalidState:
    """The refusal of state that cannot be trusted."""
    return InvalidState(f"the saved state is damaged: {reason}")


_Id = tuple[str, str]  # A packet's source id and message id.

_ERROR_CODES = {
    "limit_exceeded": "too_large",
    "expired": "expired",
    "missing_signature": "untrusted",
    "bad_signature": "untrusted",
}


@attrs.define
class _Entry:
    """What the window holds for one packet."""

    issued: float
    expires: float | None
    exchange: Exchange | None = None
    """Set while this is the latest packet of an exchange that we hold, whose end it then is."""
    lasting_size: int = 0
    """Of that exchange's request and acceptance."""
    reply_size: int = 0
    """Of this packet, if it is another reply, which the next will replace."""


class Endpoint:
    """One party's side of any number of exchanges. `now` is seconds since 1970.

    A packet lives until its `expires_at`, and at most `Limits.stored_lifetime` from its
    `issued_at`. Its id is remembered for just that long, so a replay is always either known or
    too old. An exchange lives as long as its latest packet. A finished one is let go at once,
    unless it is a task of ours, whose outcome the peer may yet ask for.

    With `keys` (party id: public key), only packets signed by their source are received.
    With `saved`, it goes on from what `save` returned, or raises InvalidState.
    """

    def __init__(
        self, author: Author, *, keys: Mapping[str, Key] | None = None, saved: bytes | None = None
    ) -> None:
        if keys is not None and not isinstance(keys, Mapping):
            raise TypeError("keys must be a mapping from a party's id to its Key")
        self.author = author
        self._keys = keys
        self._options: dict[str, Any] = {"registry": author.registry, "limits": author.limits}
        self._now = -math.inf
        self._forgotten = -math.inf  # Packets issued up to then may have left the window.
        self._window: dict[_Id, _Entry] = {}
        self._ends: list[tuple[float, _Id]] = []  # A heap over the window.
        self._exchanges: dict[_Id, Exchange] = {}  # By their requests.
        self._tasks: dict[str, Exchange] = {}  # Those that we accepted, by task reference.
        self._size = 0
        if saved is not None:
            self._load(load(saved))

    def send(self, packet: Packet[Any], now: float) -> Exchange | None:
        """Record one of our packets, which the caller then carries. Returns its exchange."""
        self.handle_timer(now)
        report = validate(packet, self._now, **self._options)
        if not self._is_ours(packet):
            raise LocalProtocolError("this packet's source is not this endpoint's party")
        outcome = self._take(report, None)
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
        """Take a peer's packet in any form. Never raises because of it.

        `requester` names the sender, if the transport has authenticated one. A signature is not
        enough for that, since whoever replays a packet can replay its signature.
        """
        if not isinstance(requester, str | None):  # True would make all users one.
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
        return self._take(report, requester or None)

    def task(self, task_ref: str, now: float) -> Exchange | None:
        """The exchange of a task that we accepted, for as long as it lives."""
        self.handle_timer(now)
        return self._tasks.get(task_ref)

    def exchange(self, request: Packet[Any], now: float) -> Exchange | None:
        """The exchange that this very request opened, for as long as we hold it."""
        self.handle_timer(now)
        exchange = self._exchanges.get(_id(request))
        return exchange if exchange and exchange.request == request else None

    def unfinished(self, now: float) -> list[Exchange]:
        """The exchanges that are not done, ours and our peers', oldest first."""
        self.handle_timer(now)
        return [exchange for exchange in self._exchanges.values() if not exchange.done]

    def handle_timer(self, now: float) -> None:
        """Expire and forget what has lived out its time. Every other call does this too."""
        self._now = max(self._now, now)  # A clock set back must not revive a forgotten packet.
        self._forgotten = max(self._forgotten, self._now - self.author.limits.stored_lifetime)
        while self._ends and self._ends[0][0] <= self._now:
            entry = self._window.pop(heapq.heappop(self._ends)[1])
            if exchange := entry.exchange:
                exchange.state = EXCHANGE.after(exchange.state, "expiry") or exchange.state
                self._release(exchange, entry)

    def next_deadline(self) -> float | None:
        """When `handle_timer` is next needed."""
        return self._ends[0][0] if self._ends else None

    def save(self) -> bytes:
        """The whole state, for `saved=`. It holds packets and status URLs, so keep it private."""
        seen = [SeenPacket(*id, it.issued, it.expires) for id, it in self._window.items()]
        exchanges = [
            SavedExchange(
                exchange.requester,
                [to_document(packet, **self._options) for packet in _packets(exchange)],
            )
            for exchange in self._exchanges.values()
        ]
        clock, forgotten = (None, None) if self._now == -math.inf else (self._now, self._forgotten)
        return dump(SavedState(self.author.party.id, clock, forgotten, seen, exchanges))

    def _load(self, state: SavedState) -> None:
        if state.party != self.author.party.id:
            raise InvalidState(f"the saved state is that of the party {quote(state.party)}")
        if state.clock is not None and state.forgotten is not None:
            self._now, self._forgotten = state.clock, state.forgotten
        for seen in state.seen:
            if (id := (seen.source, seen.message_id)) in self._window:
                raise damaged("it lists a packet twice")
            self._remember(id, _Entry(seen.issued, seen.expires))
        for exchange in state.exchanges:
            self._load_exchange(exchange)

    def _load_exchange(self, stored: SavedExchange) -> None:
        # These packets were within the limit as they came, and may be longer as we write them.
        limits = attrs.evolve(self.author.limits, max_packet_size=MAX_INTEGER)
        try:
            request, *replies = (
                parse(document, registry=self.author.registry, limits=limits)
                for document in stored.packets
            )
        except InvalidPacket as error:
            raise InvalidState(f"a saved packet cannot be read: {error}") from None
        latest = self._window.get(_id([request, *replies][-1]))
        is_new = isinstance(request.body, IntentRequest) and _id(request) not in self._exchanges
        if not is_new or latest is None or latest.exchange:
            raise damaged("an exchange has no request or no latest packet of its own")
        exchange = Exchange(request, request, requester=stored.requester)
        for packet in request, *replies:
            if packet is not request and self._disorder(exchange, packet):
                raise damaged("an exchange is out of order")
            latest.lasting_size, latest.reply_size = _sizes(packet, latest)
            self._advance(exchange, packet)
        latest.exchange = exchange
        self._size += latest.lasting_size + latest.reply_size

    def _take(self, report: Report, requester: str | None) -> Received | Refused:
        packet, limits = report.packet, self.author.limits
        if packet is None or not report.valid:
            return _invalid(report.errors, packet)
        issued, expires = parse_time(packet.provenance.issued_at), packet.delivery.expires_at
        if not self._forgotten < issued < self._now + limits.stored_lifetime:
            reason = f"it is too far from now: {limits.exceeded('stored_lifetime')}"
            return _refused("expired", "$.provenance.issued_at", reason, packet)
        if _id(packet) in self._window or _id(packet) in self._exchanges:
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
            if fault := self._disorder(exchange, packet):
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
        """Put a packet in the window, or name the limit. Evicting would let replays in."""
        exchange = entry.exchange
        # A peer that fills the window must not keep us from answering what we have taken.
        owed = exchange and self._is_ours(packet) and not self._is_ours(exchange.request)
        if not owed and len(self._window) >= self.author.limits.max_replay_entries:
            return "max_replay_entries"
        if exchange:
            before = self._window.get(_id(exchange.last)) or _Entry(0, None)
            sizes = entry.lasting_size, entry.reply_size = _sizes(packet, before)
            total = self._size + sum(sizes) - before.lasting_size - before.reply_size
            if not owed and total > self.author.limits.max_stored_size:
                return "max_stored_size"
            self._size, before.exchange = total, None
        self._remember(_id(packet), entry)
        return None

    def _remember(self, id: _Id, entry: _Entry) -> None:
        end = entry.issued + self.author.limits.stored_lifetime
        self._window[id] = entry
        heapq.heappush(self._ends, (end if entry.expires is None else min(end, entry.expires), id))

    def _disorder(self, exchange: Exchange, reply: Packet[Any]) -> tuple[str, str] | None:
        if fault := disorder(exchange, reply):
            return fault
        if is_acceptance(reply) and self._is_ours(reply) and reply.delivery.task_ref in self._tasks:
            return "$.delivery.task_ref", "another task has this reference"
        return None

    def _advance(self, exchange: Exchange, packet: Packet[Any]) -> None:
        if packet is exchange.request:
            self._exchanges[_id(packet)] = exchange
            return
        advance(exchange, packet)
        if packet is exchange.acceptance and self._is_ours(packet):
            self._tasks[exchange.task_ref or ""] = exchange

    def _release(self, exchange: Exchange, latest: _Entry) -> None:
        latest.exchange = None
        self._size -= latest.lasting_size + latest.reply_size
        del self._exchanges[_id(exchange.request)]
        if self._is_our_task(exchange):
            del self._tasks[exchange.task_ref or ""]

    def _is_ours(self, packet: Packet[Any]) -> bool:
        return packet.source.id == self.author.party.id

    def _is_our_task(self, exchange: Exchange) -> bool:
        return self._tasks.get(exchange.task_ref or "") is exchange


def _id(packet: Packet[Any]) -> _Id:
    return packet.source.id, packet.message_id


def _packets(exchange: Exchange) -> list[Packet[Any]]:
    """Those that an exchange holds, each once."""
    held = exchange.request, exchange.acceptance, exchange.last
    return list({id(packet): packet for packet in held if packet}.values())


def _sizes(packet: Packet[Any], before: _Entry) -> tuple[int, int]:
    """An exchange's `lasting_size` and `reply_size` once it has this packet too."""
    size = len(msgspec.json.encode(packet))
    if isinstance(packet.body, IntentRequest) or is_acceptance(packet):
        return before.lasting_size + size, 0
    return before.lasting_size, size


def _refused(code: str, path: str, reason: str, packet: Packet[Any]) -> Refused:
    return Refused(code, [Issue(path, code, reason)], packet)


def _invalid(issues: list[Issue], packet: Packet[Any] | None) -> Refused:
    return Refused(_ERROR_CODES.get(issues[0].code, "invalid_packet"), issues, packet)
