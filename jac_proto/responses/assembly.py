"""The one reader of a response's events: it builds the output, and decides how the response ended.

The client, the gateway and the JAC edge all read through an `Assembly`, so they cannot disagree
about a stream. Real servers are loose. They leave out indexes and announcements, give two items
one index, change ids between events, and end with an empty `output`. The assembly finds the item
and the part that each event is for, and opens or closes whatever the server skipped.

The invariant is what a `Listener` can rely on: each item and each part is added once and ended
once, in that order, and no text comes after its end. Items keep the fields that the server gave
them. Only a server that writes them out again makes up ids and fills other gaps.
"""

from collections import defaultdict
from typing import Any, NamedTuple

from jac_proto._support.budget import SMALL, Hold
from jac_proto._support.surrogates import mended
from jac_proto.limits import Limits
from jac_proto.model import weigh
from jac_proto.responses.response import JSONObject, member, whole_number


class TextKind(NamedTuple):
    """Where one kind of streamed text goes. A call's text has no part, and is in the item."""

    event: str
    """The type of its events, without `.delta` or `.done`."""
    item: str
    """The type of the item that holds it."""
    field: str
    """The field of the part, or for a call of the item, that has the text."""
    parts: str = ""
    """The item's list of parts that holds it: `content` or `summary`."""
    part: str = ""
    """The type of the part that holds it."""


ANSWER = TextKind("response.output_text", "message", "text", "content", "output_text")
SUMMARY = TextKind(
    "response.reasoning_summary_text", "reasoning", "text", "summary", "summary_text"
)
KINDS = (
    ANSWER,
    SUMMARY,
    TextKind("response.refusal", "message", "refusal", "content", "refusal"),
    TextKind("response.reasoning_text", "reasoning", "text", "content", "reasoning_text"),
    TextKind("response.function_call_arguments", "function_call", "arguments"),
    TextKind("response.custom_tool_call_input", "custom_tool_call", "input"),
)
BY_EVENT = {kind.event: kind for kind in KINDS}
BY_EVENT["response.reasoning"] = BY_EVENT["response.reasoning_text"]  # Open Responses' spelling.
BY_PLACE = {(kind.item, kind.parts, kind.part): kind for kind in KINDS}
PART_EVENTS = {"content": "response.content_part", "summary": "response.reasoning_summary_part"}

_PART_LISTS = {event: parts for parts, event in PART_EVENTS.items()}
_ENDINGS = {f"response.{status}": status for status in ("completed", "incomplete", "failed")}
_EMPTY_SIZE = 256  # An empty part or item takes about this many bytes of memory.


class Item:
    """An output item: as it was announced and, once it is `done`, as it ended."""

    __slots__ = (
        "data",
        "done",
        "index",
        "numbered",
        "parts",
        "position",
        "size",
        "status",
        "type",
    )

    def __init__(self, index: int, position: int, data: JSONObject) -> None:
        self.index = index
        """Its place among all the items that have been added."""
        self.position = position
        """The `output_index` that the server gave it, or else the next free one."""
        self.data = data
        self.type: str = data["type"]
        self.parts: dict[str, list[Part]] = {}
        self.numbered: dict[tuple[str, int], Part] = {}
        """Its parts, by their list and the index that the server gave them."""
        self.status = "in_progress"
        """What its `status` would be, for an item that has none."""
        self.done = False
        self.size = 0
        """The bytes that have been counted for it against the limit."""


class Part:
    """One streamed text of an item. `kind` is None for a part whose type we do not know."""

    __slots__ = ("data", "done", "index", "item", "kind", "list_name", "text", "text_done")

    def __init__(
        self, item: Item, kind: TextKind | None, list_name: str, index: int, data: JSONObject
    ) -> None:
        self.item = item
        self.kind = kind
        self.list_name = list_name
        self.index = index
        self.data = data
        self.text = bytearray()  # A list of short pieces would take many times their size.
        self.text_done = False
        self.done = not list_name


class Listener:
    """Is told of each step that an assembly takes. This base class ignores them, as a client may.

    `event` is the server's event that caused the step, or None if the server skipped that one.
    """

    def item_added(self, item: Item, event: JSONObject | None) -> None:
        """An item has begun."""

    def part_added(self, part: Part, event: JSONObject | None) -> None:
        """A part of a message or of reasoning has begun."""

    def text_added(self, part: Part, text: str, event: JSONObject) -> None:
        """A delta has been read."""

    def text_done(self, part: Part, text: str, event: JSONObject | None) -> None:
        """A part's text is whole."""

    def part_done(self, part: Part, event: JSONObject | None) -> None:
        """A part has ended."""

    def item_done(self, item: Item, event: JSONObject | None) -> None:
        """An item has ended."""

    def whole_item(self, item: Item) -> None:
        """An item has come in one piece. No other method is called for it."""

    def other_event(self, event: JSONObject, item: Item | None) -> None:
        """An event has changed nothing. `item` is the one that it names, if any."""


class Assembly:
    """Builds a response's output items from its events.

    A model may relay one response after another. `end` then starts on the next, and `output` has
    the items of them all.

    `limit` names the field of `limits` that bounds the output, past which any method raises
    LimitExceeded. A server also passes a `hold`, in which the output's memory is reserved.
    """

    def __init__(
        self,
        limits: Limits,
        listener: Listener | None = None,
        limit: str = "max_output_size",
        hold: Hold | None = None,
    ) -> None:
        self.output: list[Item] = []
        self._listener = listener or Listener()
        self._limits = limits
        self._limit = limit
        self._hold = hold
        self._room: int = getattr(limits, limit)
        # `_room` is what the limit still allows. It may fall this far before more is reserved.
        self._reserved_to = max(0, self._room - SMALL)
        # The rest is for the response that is being read. `_named` finds an item by its index or id
        # and its type, and `_unfinished` has each type's latest open item. None means any type.
        self._streamed: list[Item] = []
        self._named: dict[tuple[int | str, str | None], Item] = {}
        self._unfinished: dict[str | None, Item] = {}
        self._next_position = 0

    # Reading a server's events

    def read(self, event: JSONObject, raw: bytes = b"") -> Item | None:
        """Take an event that does not end the response, and return the item that it is for.

        `raw` is the event's JSON, if the caller has it. Its length is a quick measure of the item's
        size.
        """
        name, _, stage = member(event, "type", str).rpartition(".")
        if name == "response.output_item" and stage in ("added", "done"):
            return self._read_item(event, stage, raw)
        if name in BY_EVENT and stage in ("delta", "done"):
            return self._read_text(event, BY_EVENT[name], stage)
        item = self._find(output_index(event), (member(event, "item_id", str),), None)
        if name in _PART_LISTS and stage in ("added", "done"):
            item = item or self._unfinished.get(None)
            if item and not item.done:
                self._read_part(event, item, _PART_LISTS[name], stage, raw)
                return item
        self._listener.other_event(event, item)
        return item

    def part_for(self, kind: TextKind, index: int | None, item_id: str, number: int) -> Part:
        """Return the part that a text event with these fields is for, and open it if need be.

        If its item has ended, the part belongs to no item's output, so its text is dropped.
        """
        item = self._find(index, (item_id,), kind.item) or self._open(
            {"type": kind.item, "id": item_id} if item_id else {"type": kind.item}, index, None
        )
        if item.done:
            return Part(item, kind, kind.parts, number, {})
        part = item.numbered.get((kind.parts, number))
        if part and part.kind is not kind and not (part.text or part.text_done):
            part.kind = kind  # Some servers announce a part as one kind, and stream it as another.
        if part and part.kind is kind:
            return part
        part = item.numbered[kind.parts, number] = self.open_part(item, kind, kind.parts)
        return part

    def read_whole(self, data: JSONObject, status: str = "completed") -> Item:
        """Take an item that has come in one piece, as part of the response that is being read."""
        self._streamed.append(item := self.add_whole(data, status))
        return item

    def end(self, status: str, response: JSONObject) -> list[JSONObject]:
        """End the response that is being read, and return its output.

        `response` is the object in the server's last event. Its `output` may lack any or all of the
        items that were streamed, and may have others.
        """
        status = "completed" if status == "completed" else "incomplete"
        finals = [item for item in member(response, "output", list) if member(item, "type", str)]
        streamed, ordered = self._streamed[:], []
        for final, item in zip(finals, _matches(finals, streamed), strict=True):
            if item is None:
                item = self.read_whole(final, status)
            elif not item.done:
                self.close(item, status, {"item": final})
            elif final != item.data:
                # Some servers give new ids at the end, but the call may have been answered already.
                ids = {name: item.data[name] for name in ("id", "call_id") if item.data.get(name)}
                self._replace(item, final | ids, b"")
            ordered.append(item)
        items = self._streamed
        if len(ordered) < len(items):
            self.close_all(streamed, status)
            late = items[len(streamed) :]
            # Reasoning goes before what it led to, even if it comes only at the end.
            ordered = [item for item in late if item.type == "reasoning"]
            ordered += sorted(streamed, key=lambda item: item.position)
            ordered += [item for item in late if item.type != "reasoning"]
        if ordered != items:
            moved, new = set(ordered), iter(ordered)
            self.output = [next(new) if item in moved else item for item in self.output]
        self._streamed, self._named, self._unfinished, self._next_position = [], {}, {}, 0
        return [item.data for item in ordered]

    def so_far(self) -> list[JSONObject]:
        """Return the output of the response that is being read, as if it were cut off now."""
        items = sorted(self._streamed, key=lambda item: item.position)
        return [item.data if item.done else as_streamed(item, "incomplete") for item in items]

    def _read_item(self, event: JSONObject, stage: str, raw: bytes) -> Item | None:
        data, index = event.get("item"), output_index(event)
        if not (isinstance(data, dict) and member(data, "type", str)):
            return None
        if stage == "added":
            return self._open(data, index, event, raw)
        if item := self._find(index, _ids(data), data["type"]):
            self.close(item, "completed", event, raw)
            return item
        self._register(item := self.add_whole(data), index)
        return item

    def _read_part(self, event: JSONObject, item: Item, parts: str, stage: str, raw: bytes) -> None:
        key = parts, whole_number(event, f"{parts}_index")
        part = item.numbered.get(key)
        if part is None or (stage == "added" and part.done):
            kind = BY_PLACE.get((item.type, parts, member(event.get("part"), "type", str)))
            announcement = event if stage == "added" else None
            part = item.numbered[key] = self.open_part(item, kind, parts, announcement)
        if stage == "done" and not part.done:
            self._end_part(part, event, raw)

    def _read_text(self, event: JSONObject, kind: TextKind, stage: str) -> Item:
        item_id, number = member(event, "item_id", str), whole_number(event, f"{kind.parts}_index")
        part = self.part_for(kind, output_index(event), item_id, number)
        if part.item.done or part.text_done:
            pass
        elif stage == "done":
            self._end_text(part, event)
        else:
            self.add_text(part, text := member(event, "delta", str))
            self._listener.text_added(part, text, event)
        return part.item

    def _find(self, index: int | None, ids: tuple[str, ...], kind: str | None) -> Item | None:
        """Find the item of the type `kind` that an event is about, if it has been added.

        The index is trusted over the ids, since some servers change ids between events. If the
        event names nothing known, or the index of an item of another type, it is taken to be about
        the latest open item of its type. An index that has never been used means a new item.
        """
        named = self._named
        if index is None:
            for name in ids:
                if item := named.get((name, kind)):
                    return item
        elif (item := named.get((index, kind))) or (index, None) not in named:
            return item
        return self._unfinished.get(kind) if kind else None

    def _open(
        self, data: JSONObject, index: int | None, event: JSONObject | None, raw: bytes = b""
    ) -> Item:
        item = self._add(data, raw)
        self._register(item, index)
        self._unfinished[item.type] = self._unfinished[None] = item
        self._listener.item_added(item, event)
        return item

    def _register(self, item: Item, index: int | None) -> None:
        """Let later events of this response find `item`."""
        item.position = self._next_position if index is None else index
        self._next_position = max(self._next_position, item.position + 1)
        self._streamed.append(item)
        ids = _ids(item.data)
        # The keys stay even if the item's data is replaced, so they are not counted as the item's.
        self.spend(_EMPTY_SIZE + len(item.type) + len(ids[0]) + len(ids[1]))
        names: list[int | str] = [item.position, *[name for name in ids if name]]
        for name in names:
            self._named[name, item.type] = self._named[name, None] = item

    # Building items. A server also uses these methods for a plain model's text and calls.

    def open_item(self, data: JSONObject) -> Item:
        """Begin an item that no event will name."""
        self._listener.item_added(item := self._add(data, b""), None)
        return item

    def add_whole(self, data: JSONObject, status: str = "completed") -> Item:
        """Add an item that has ended, and that no event will name."""
        item = self._add(data, b"")
        item.done, item.status = True, status
        self._listener.whole_item(item)
        return item

    def open_part(
        self, item: Item, kind: TextKind | None, parts: str, event: JSONObject | None = None
    ) -> Part:
        """Begin a part in the item's list named `parts`. If that is empty, begin a call's text."""
        empty = {"type": kind.part, kind.field: ""} if kind else {}
        siblings = item.parts.setdefault(parts, [])
        part = Part(item, kind, parts, len(siblings), empty | member(event, "part", dict))
        self.spend(_EMPTY_SIZE + (weigh(part.data) if event else 0), item)
        siblings.append(part)
        if parts:
            self._listener.part_added(part, event)
        return part

    def add_text(self, part: Part, text: str) -> None:
        """Add to a part's text, without telling the listener. Every token comes this way."""
        data = text.encode("utf-8", "surrogatepass")
        if (room := self._room - len(data)) < self._reserved_to:
            self._reserve(room)
        self._room = room
        part.text += data

    def close(
        self, item: Item, status: str, event: JSONObject | None = None, raw: bytes = b""
    ) -> None:
        """End an item, unless it has ended.

        Its data becomes the item in `event`, or without an event, what was streamed for it.
        """
        if item.done:
            return
        for parts in item.parts.values():
            for part in parts:
                self._end_part(part, None, b"")
        if event:
            self._replace(item, event["item"], raw)
        else:
            item.data = as_streamed(item, status)
        for parts in item.parts.values():
            for part in parts:
                part.data = {}  # The item has the text now.
        item.done, item.status = True, status
        for key in (item.type, None):
            if self._unfinished.get(key) is item:
                del self._unfinished[key]
        self._listener.item_done(item, event)

    def close_all(self, items: list[Item], status: str) -> None:
        """End the `items` that are still open, with `status`.

        A call always ends as `incomplete`. Its arguments may be cut short, and it must not be run
        unless the server has said that they are whole.
        """
        for item in items:
            if not item.done:
                is_call = "call_id" in item.data or item.type.endswith("_call")
                self.close(item, "incomplete" if is_call else status)

    def spend(self, size: int, item: Item | None = None) -> None:
        """Count `size` more bytes against the limit, and as part of `item` if that is given."""
        if (room := self._room - size) < self._reserved_to:
            self._reserve(room)
        self._room = room
        if item:
            item.size += size

    def _add(self, data: JSONObject, raw: bytes) -> Item:
        item = Item(len(self.output), self._next_position, data)
        self.spend(weigh(raw or data), item)
        self.output.append(item)
        return item

    def _replace(self, item: Item, data: JSONObject, raw: bytes) -> None:
        self.spend(weigh(raw or data) - item.size, item)
        item.data = data

    def _end_text(self, part: Part, event: JSONObject | None) -> None:
        if part.text_done or not (kind := part.kind):
            return
        text = member(event, kind.field, str) or _text_of(part)
        self.spend(max(0, len(text) - len(part.text)), part.item)
        # `add_text` has counted the text against the limit, but to save time not as the item's.
        part.item.size += len(part.text)
        part.data, part.text, part.text_done = part.data | {kind.field: text}, bytearray(), True
        self._listener.text_done(part, text, event)

    def _end_part(self, part: Part, event: JSONObject | None, raw: bytes) -> None:
        self._end_text(part, None)
        if not part.done:
            final = member(event, "part", dict)
            if final and final != part.data:
                self.spend(max(0, weigh(raw or final) - weigh(part.data)), part.item)
                part.data = final
            part.done = True
            self._listener.part_done(part, event)

    def _reserve(self, room: int) -> None:
        """Check the limit, and reserve memory some way ahead so that most tokens skip this."""
        if room < 0:
            raise self._limits.exceeded(self._limit)
        reserved_to = max(0, room - SMALL)
        # A text ends up in memory three times: as bytes, as a string and as JSON.
        if self._hold:
            self._hold.resize(self._hold.size + 3 * (self._reserved_to - reserved_to))
        self._reserved_to = reserved_to


def ending_of(event: JSONObject) -> str | None:
    """Return the status in which `event` ends its response, or None if the response goes on."""
    kind = event.get("type")
    if not (kind and isinstance(kind, str)):
        return "failed" if event.get("error") else None
    if kind in _ENDINGS:
        return status_of(member(event, "response", dict), _ENDINGS[kind])
    return "failed" if kind in ("error", "response.error") else None


def status_of(response: JSONObject, claimed: str) -> str:
    """Return how a response has really ended. Some servers claim `completed` whatever happened."""
    status = response.get("status")
    if status == "cancelled" or (claimed == "completed" and status in ("incomplete", "failed")):
        claimed = status
    return "failed" if response.get("error") and claimed != "cancelled" else claimed


def as_streamed(item: Item, status: str) -> JSONObject:
    """Return the JSON of an item that has not ended, with the text that has come for it."""
    data = item.data | {"status": status}
    if item.type == "message":
        data.setdefault("role", "assistant")
    numbers = {part: number for (_, number), part in item.numbered.items()}
    for list_name, parts in item.parts.items():
        if len(parts) > 1 and all(part in numbers for part in parts):
            parts = sorted(parts, key=numbers.__getitem__)  # They may have come in any order.
        texts = [
            part.data | {part.kind.field: _text_of(part)}
            if part.kind and not part.text_done
            else part.data
            for part in parts
        ]
        if list_name:
            data[list_name] = texts
        else:
            kind = parts[-1].kind
            assert kind  # Only a call's text is in no list.
            data[kind.field] = texts[-1][kind.field]
    return data


def output_index(event: JSONObject) -> int | None:
    """Return the position that an event gives for its item, if it gives one."""
    index = event.get("output_index")
    if index is None or (type(index) is int and 0 <= index < 2**63):
        return index
    return whole_number(event, "output_index")


def _text_of(part: Part) -> str:
    return mended(part.text.decode("utf-8", "surrogatepass"))


def _ids(data: Any) -> tuple[str, str]:
    # llama.cpp gives a call no id, and its deltas name it by its `call_id`.
    return member(data, "id", str), member(data, "call_id", str)


def _matches(finals: list[JSONObject], streamed: list[Item]) -> list[Item | None]:
    """Return, for each final item, the streamed item that it repeats, or None.

    Items are matched by id. Some servers give new ids at the end, so those that are left are
    matched by their type and order.
    """
    by_id = {(item.type, member(item.data, "id", str) or item): item for item in streamed}
    matches = [by_id.pop((final["type"], member(final, "id", str)), None) for final in finals]
    if None in matches:
        matched = set(matches)
        left: defaultdict[str, list[Item]] = defaultdict(list)
        for item in sorted(streamed, key=lambda item: item.position)[::-1]:
            if item not in matched:
                left[item.type].append(item)
        for index, final in enumerate(finals):
            if matches[index] is None and left[final["type"]]:
                matches[index] = left[final["type"]].pop()
    return matches
