"""Writes one response as events, from `response.created` to the last.

Strict clients need more than models and upstreams give: an id on every item, an announcement before
each item and part, and keys that may not be left out. The writer listens to the response's
`Assembly`, passes on each event that was given, and makes up each one that was skipped.

The invariant is that the events are numbered without a gap, and that an item has the same id and
index in every event.
"""

import re
from typing import Any

import msgspec

from jac_proto._support import jsontext
from jac_proto.responses.assembly import (
    ANSWER,
    BY_PLACE,
    KINDS,
    PART_EVENTS,
    Item,
    Listener,
    Part,
    as_streamed,
)
from jac_proto.responses.events import Delta
from jac_proto.responses.response import JSONObject, filled, member, whole_number
from jac_proto.responses.server.framing import EventSink

OUR_REASONING = "jac-reasoning-1"
"""The `encrypted_content` of a plain model's reasoning, which some clients insist on.

It holds nothing, because a plain model is never shown its past reasoning.
"""

is_our_id = re.compile(r"(msg|rs|fc|item)_[0-9a-f]{32}_\d+").fullmatch
"""Matches an item id that a server of ours has made up, and that no upstream could know."""

_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}
_LINE_SEPARATORS = [(mark.encode(), b"\\u%04x" % ord(mark)) for mark in "\x85\u2028\u2029"]
_SHORT_EVENT = 2048  # An event no longer than this is within any usual limit on JSON.
_UNKNOWN = dict.fromkeys(("completed_at", "incomplete_details", "error", "usage"))
# These keys are never taken from an upstream's response. They say how ours ends, or are facts that
# only this server knows.
_NOT_ADOPTED = {*_UNKNOWN, "status", "output", "id", "object", "store", "previous_response_id"}
_NOT_ADOPTED |= {"background"}
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode
_encode_lines = msgspec.json.Encoder().encode_lines


class Writer(Listener):
    """Gives `framer` the events, if the response is a `stream`, and then the whole response.

    `head` holds the keys of the response that do not depend on how it ends.
    """

    def __init__(self, framer: EventSink, head: JSONObject, stream: bool, store: bool) -> None:
        self.head = self._own_head = self._first_head = head
        self.sequence = 0
        """The next event's number. While it is 0, the response can still be refused."""
        self.shows_items = stream
        """Whether items get events. Clear it for output that the client is not to see."""
        self._framer = framer
        self._stream = stream
        self._store = store
        # `head` can be large and three events repeat it, so it is encoded only once.
        self._head_json = b""
        self._ids: dict[Item, str] = {}
        self._announced: set[str] = set()
        # These cache the part that deltas are going to, and what is the same in each of their
        # events.
        self._part: Part | None = None
        self._delta_name = self._template = b""
        self._delta_defaults: JSONObject = {}
        self._delta_address: JSONObject = {}

    # The response

    def start(self) -> None:
        """Begin the stream, unless it has begun."""
        if self._stream and not self.sequence:
            first = "queued" if self.head["background"] else "in_progress"
            self._progress({"type": "response.created"}, first)
            if self.head["background"]:
                self._progress({"type": "response.queued"}, first)
            self._progress({"type": "response.in_progress"}, "in_progress")

    def heartbeat(self, items: list[Item]) -> None:
        """Show that a silent stream is alive. Codex counts only events, not comments or pings."""
        if not self.sequence:
            return self.start()
        # Some clients replace their copy of the response with this one, so it has to be current.
        output = [self.item_json(item) for item in items] if self.shows_items else []
        self._with_response({"type": "response.in_progress"}, self._running("in_progress", output))

    def progress(self, event: JSONObject) -> None:
        """Pass on another server's event that holds a response with no output yet."""
        response, created = member(event, "response", dict), event["type"] == "response.created"
        self.adopt(response, created)
        if not (self.sequence or created):
            self._progress({"type": "response.created"}, "in_progress")
        self._progress(event, member(response, "status", str) or "in_progress")

    def adopt(self, response: JSONObject, created: bool = False) -> None:
        """Take the keys of an upstream's response into `head`, with ours for those that it lacks.

        The keys from its `response.created` event are kept for later events too. Keys from other
        events are not, since a stream of ever new keys would make `head` grow without a bound.
        """
        base = self._own_head if created else self._first_head
        head = base | {
            name: value
            for name, value in response.items()
            if name not in _NOT_ADOPTED and (value is not None or name not in base)
        }
        if isinstance(head.get("created_at"), float):
            head["created_at"] = int(head["created_at"])
        if created:
            self._first_head = head
        if head != self.head:
            self.head, self._head_json = head, b""

    def end(self, event: JSONObject, outcome: JSONObject) -> None:
        """Write the last event."""
        response = self.response(outcome)
        if self._stream:
            self.start()
            self._with_response(event, response)
        self._framer.end(*response)

    def response(self, outcome: JSONObject) -> tuple[bytes, ...]:
        """Return the response's JSON in pieces. `outcome` has its status, output and the like."""
        return self.head_json(), _one_line_json(_UNKNOWN | outcome)[1:]

    def head_json(self) -> bytes:
        """Return the start of the response's JSON, for `response_json` to complete."""
        if not self._head_json:
            # The head repeats raw JSON of an upstream's, which may span lines or not be UTF-8.
            text = _one_line_json(self.head).replace(b"\n", b" ").replace(b"\r", b" ")
            try:
                text.decode()
            except UnicodeDecodeError:
                text = text.decode(errors="replace").encode()
            self._head_json = text[:-1] + b","
        return self._head_json

    def event(self, event: JSONObject) -> None:
        """Write an event that holds no response. The writer adds its number to `event` in place."""
        if not self.sequence:
            self.start()
        if self._stream:
            event["sequence_number"] = self.sequence
            self._framer.event(event["type"].encode(), _one_line_json(event))
            self.sequence += 1

    def _progress(self, event: JSONObject, status: str) -> None:
        if self._stream and event["type"] not in self._announced:
            self._announced.add(event["type"])
            self._with_response(event, self._running(status, []))

    def _running(self, status: str, output: list[JSONObject]) -> tuple[bytes, ...]:
        return self.response({"status": status, "store": self._store, "output": output})

    def _with_response(self, event: JSONObject, response: tuple[bytes, ...]) -> None:
        event = event | {"sequence_number": self.sequence}
        event.pop("response", None)
        start = _one_line_json(event)[:-1] + b',"response":'
        self._framer.event(event["type"].encode(), start, *response, b"}")
        self.sequence += 1

    # Items and parts, as the assembly reports them

    def item_json(self, item: Item) -> JSONObject:
        """Return an item as it now stands, with the id by which the client knows it."""
        data = as_streamed(item, item.status) if item.parts and not item.done else item.data
        return _filled_item(data, self._id(item), item.status)

    def item_added(self, item: Item, event: JSONObject | None) -> None:
        """Announce an item."""
        self._id(item)
        self._item_event("response.output_item.added", item, event)

    def part_added(self, part: Part, event: JSONObject | None) -> None:
        """Announce a part."""
        self._part_event(".added", part, event)

    def text_added(self, part: Part, text: str, event: JSONObject) -> None:
        """Pass on a delta."""
        if self.shows_items:
            self._select_part(part)
            self.event({**self._delta_defaults, **event, **self._delta_address, "delta": text})

    def text_done(self, part: Part, text: str, event: JSONObject | None) -> None:
        """Give a part's whole text."""
        if self.shows_items and (kind := part.kind):
            gaps: JSONObject = {"type": kind.event + ".done"}
            if kind is ANSWER:
                gaps["logprobs"] = []
            elif kind.item == "function_call":
                gaps["name"] = part.item.data.get("name")
            self.event({**gaps, **(event or {}), **self._address_of(part), kind.field: text})

    def part_done(self, part: Part, event: JSONObject | None) -> None:
        """End a part."""
        self._part_event(".done", part, event)

    def item_done(self, item: Item, event: JSONObject | None) -> None:
        """End an item."""
        self._item_event("response.output_item.done", item, event)

    def whole_item(self, item: Item) -> None:
        """Stream an item that came in one piece, with each of its texts as one delta."""
        item_id, data = self._id(item), item.data
        if not self.shows_items:
            return
        kinds = [kind for kind in KINDS if kind.item == item.type]
        empty = {kind.parts or kind.field: [] if kind.parts else "" for kind in kinds}
        empty["status"] = "in_progress"
        start = {name: empty.get(name, value) for name, value in data.items()}
        added = {"type": "response.output_item.added", "output_index": item.index}
        self.event(added | {"item": _filled_item(start, item_id, "in_progress")})
        for parts in dict.fromkeys(kind.parts for kind in reversed(kinds)):
            for index, whole in enumerate(member(data, parts, list) if parts else [data]):
                self._whole_part(item, parts, index, whole)
        self.item_done(item, None)

    def other_event(self, event: JSONObject, item: Item | None) -> None:
        """Pass on an event that we do not know, with the id and indexes that we gave its item."""
        if not self.shows_items:
            return
        address: JSONObject = (
            {"item_id": self._id(item), "output_index": item.index} if item else {}
        )
        for parts in PART_EVENTS:
            key = f"{parts}_index"
            if item and (part := item.numbered.get((parts, whole_number(event, key)))):
                address[key] = part.index
        self.event(event | {name: value for name, value in address.items() if name in event})

    def _whole_part(self, item: Item, parts: str, index: int, whole: Any) -> None:
        kind = BY_PLACE.get((item.type, parts, member(whole, "type", str) if parts else ""))
        part = Part(
            item, kind, parts, index, {"type": kind.part, kind.field: ""} if kind else whole
        )
        if parts:
            self.part_added(part, None)
        if kind:
            if text := member(whole, kind.field, str):
                self.text_added(part, text, {})
            self.text_done(part, text, None)
        if parts:
            part.data = whole
            self.part_done(part, None)

    def _id(self, item: Item) -> str:
        if not (item_id := self._ids.get(item)):
            prefix = _ID_PREFIXES.get(item.type, "item")
            item_id = self._ids[item] = (
                member(item.data, "id", str)
                # llama.cpp gives a call no id, and its deltas name it by its `call_id`.
                or (not item.done and member(item.data, "call_id", str))
                or f"{prefix}_{self.head['id'].removeprefix('resp_')}_{item.index}"
            )
        return item_id

    def _address_of(self, part: Part) -> JSONObject:
        address = {"item_id": self._ids[part.item], "output_index": part.item.index}
        if part.list_name:
            address[f"{part.list_name}_index"] = part.index
        return address

    def _item_event(self, name: str, item: Item, event: JSONObject | None) -> None:
        if self.shows_items:
            data = _filled_item(item.data, self._ids[item], item.status)
            self.event({"type": name, **(event or {}), "output_index": item.index, "item": data})

    def _part_event(self, stage: str, part: Part, event: JSONObject | None) -> None:
        if self.shows_items:
            name, data = PART_EVENTS[part.list_name] + stage, _filled_part(part.data)
            self.event({"type": name, **(event or {}), **self._address_of(part), "part": data})

    # Tokens, which take shorter paths

    def pass_on(self, part: Part, delta: Delta) -> None:
        """Pass on an upstream's delta that belongs to the same part as its last one."""
        if not self.shows_items:
            return
        try:
            fields = _decode(delta.raw) if len(delta.raw) < _SHORT_EVENT else delta.data
        except (ValueError, RecursionError):
            fields = delta.data
        if part is not self._part:
            self._select_part(part)
        event = {**self._delta_defaults, **fields, **self._delta_address}
        event["delta"], event["sequence_number"] = delta.delta, self.sequence
        self._framer.events(delta.type.encode(), [_one_line_json(event)])
        self.sequence += 1

    def deltas(self, part: Part, pieces: list[str]) -> None:
        """Write one event for each piece of a plain model's text. None may hold a surrogate."""
        if not self.shows_items:
            return
        if part is not self._part or not self._template:
            self._select_part(part)
            start = _one_line_json(self._delta_defaults | self._delta_address)[:-1].replace(
                b"%", b"%%"
            )
            self._template = start + b',"sequence_number":%d,"delta":%b}'
        if len(pieces) == 1:  # Usual for a model that waits between tokens.
            text = _encode(pieces[0])
            texts = [self._template % (self.sequence, text if text.isascii() else one_line(text))]
        else:
            lines = one_line(_encode_lines(pieces)).splitlines()
            texts = list(map(self._template.__mod__, enumerate(lines, self.sequence)))
        self._framer.events(self._delta_name, texts)
        self.sequence += len(texts)

    def _select_part(self, part: Part) -> None:
        """Work out once what is the same in each delta event of `part`."""
        assert part.kind
        name = part.kind.event + ".delta"
        self._part, self._delta_name, self._template = part, name.encode(), b""
        self._delta_defaults = (
            {"type": name, "logprobs": []} if part.kind is ANSWER else {"type": name}
        )
        self._delta_address = self._address_of(part)


def response_json(head_json: bytes, outcome: JSONObject) -> bytes:
    """Return the JSON of the response that has this start and this `outcome`."""
    return head_json + _one_line_json(_UNKNOWN | outcome)[1:]


def _one_line_json(value: Any) -> bytes:
    """Return JSON that stays one line even for a reader that splits lines as Unicode does."""
    text = jsontext.dumps(value)
    return text if text.isascii() else one_line(text)


def one_line(text: bytes) -> bytes:
    """Return this JSON with Unicode's line separators escaped."""
    for separator, escape in _LINE_SEPARATORS:
        if separator[-1] in text:  # Looking for one byte is far quicker than `replace`.
            text = text.replace(separator, escape)
    return text


def _filled_item(data: JSONObject, item_id: str, status: str) -> JSONObject:
    """Return `data` with its id, and the fields that strict clients need and some servers omit."""
    data = data | {"id": item_id}
    match data["type"]:
        case "message":
            if not isinstance(data.get("content"), str):  # As in a compaction's output.
                data["content"] = list(map(_filled_part, member(data, "content", list)))
            return filled(data, {"status": status, "role": "assistant"})
        case "function_call":
            data["call_id"] = member(data, "call_id", str) or item_id
            return filled(data, {"status": status, "name": "", "arguments": ""})
        case "reasoning":
            return filled(data, {"summary": []})
    return data


def _filled_part(part: Any) -> Any:
    if member(part, "type", str) != ANSWER.part:
        return part
    return filled(part, {"annotations": [], "logprobs": []})
