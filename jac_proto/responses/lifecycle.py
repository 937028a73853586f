"""The items of one response, with every event that a strict client needs for each of them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jac_proto.budget import SMALL, Hold
from jac_proto.limits import Limits
from jac_proto.mending import mended
from jac_proto.model import weigh
from jac_proto.responses.kinds import ANSWER, KINDS, TextKind
from jac_proto.responses.response import JSONObject, filled, member

_PART_SIZE = 200  # About what an empty part takes.
PART_EVENTS = {"content": "response.content_part", "summary": "response.reasoning_summary_part"}
_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}


class Item:
    """An output item: as it was announced and, once it is `done`, as it ended."""

    def __init__(self, index: int, data: JSONObject) -> None:
        self.data = data
        self.address = {"item_id": data["id"], "output_index": index}
        self.parts: list[Part] = []
        self.done = False
        self.size = 0


class Part:
    """One streamed text of an item. `kind` is None for a part whose type we do not know."""

    def __init__(self, item: Item, kind: TextKind | None, parts: str, data: JSONObject) -> None:
        self.item = item
        self.kind = kind
        self.parts = parts
        self.data = data
        self.address = dict(item.address)
        if parts:
            self.address[f"{parts}_index"] = sum(other.parts == parts for other in item.parts)
        self.text = bytearray()
        self.text_done = False
        self.done = not parts


class Lifecycle:
    """Opens and closes items and parts. Past the limits on size it raises LimitExceeded.

    Where a method takes an `event`, that is the one to pass on, in place of one made here.
    """

    def __init__(
        self,
        response_id: str,
        limits: Limits,
        emit: Callable[[JSONObject], None],
        hold: Hold | None = None,
    ) -> None:
        self.items: list[Item] = []
        """By their `output_index`."""
        self.output: list[Item] = []
        self.emit = emit
        self._id = response_id.removeprefix("resp_")
        self._limits = limits
        # The output becomes part of a conversation, as it does over JAC.
        self._limit = min("max_output_size", "max_conversation_size", key=partial(getattr, limits))
        self._room: int = getattr(limits, self._limit)
        self._hold = hold
        self._paid_to = max(0, self._room - SMALL)  # `_room` may fall this far without asking.

    def open(self, data: JSONObject, event: JSONObject | None = None) -> Item:
        """Announce an item."""
        index, prefix = len(self.items), _ID_PREFIXES.get(member(data, "type", str), "item")
        item_id = member(data, "id", str) or f"{prefix}_{self._id}_{index}"
        item = Item(index, _filled_item(data | {"id": item_id}, "in_progress"))
        self.spend(weigh(data), item)
        self.items.append(item)
        self.output.append(item)
        self._emit("response.output_item.added", event, output_index=index, item=item.data)
        return item

    def open_part(
        self, item: Item, kind: TextKind | None, parts: str, event: JSONObject | None = None
    ) -> Part:
        """Announce one of the item's `parts`. For a call's text there is nothing to announce."""
        empty = {"type": kind.part, kind.field: ""} if kind else {}
        part = Part(item, kind, parts, _filled_part(empty | member(event, "part", dict)))
        self.spend(weigh(part.data) if event else _PART_SIZE, item)
        item.parts.append(part)
        if parts:
            self._emit(PART_EVENTS[parts] + ".added", event, **part.address, part=part.data)
        return part

    def add_text(self, part: Part, text: str) -> None:
        """Note text whose deltas the caller sends."""
        data = text.encode("utf-8", "surrogatepass")
        self.spend(len(data) if len(data) == len(text) else weigh(text), part.item)
        part.text += data

    def delta(self, part: Part, text: str, event: JSONObject | None = None) -> JSONObject:
        """The event for one piece of a part's text."""
        assert part.kind
        empty: JSONObject = {"logprobs": []} if part.kind is ANSWER else {}
        base = {"type": part.kind.event + ".delta", **empty, **(event or {})}
        return {**base, **part.address, "delta": text}

    def end_text(self, part: Part, event: JSONObject | None = None) -> None:
        """Give a part's whole text, once."""
        if part.text_done or not (kind := part.kind):
            return
        part.text_done = True
        text = member(event, kind.field, str) or mended(part.text.decode("utf-8", "surrogatepass"))
        if event:
            self.spend(max(0, len(text) - len(part.text)), part.item)
        part.data, part.text = part.data | {kind.field: text}, bytearray()
        gaps: JSONObject = {"logprobs": []} if kind is ANSWER else {}
        if kind.item == "function_call":
            gaps["name"] = part.item.data.get("name")
        self._emit(kind.event + ".done", gaps | (event or {}), **part.address, **{kind.field: text})

    def end_part(self, part: Part, event: JSONObject | None = None) -> None:
        """End a part, once."""
        self.end_text(part)
        if not part.done:
            part.done = True
            data = _filled_part(member(event, "part", dict) or part.data)
            self._emit(PART_EVENTS[part.parts] + ".done", event, **part.address, part=data)

    def close(self, item: Item, status: str, event: JSONObject | None = None) -> None:
        """End an item, once. Without an event it holds what was streamed."""
        if item.done:
            return
        for part in item.parts:
            self.end_part(part)
        if data := member(event, "item", dict):
            self.replace(item, data, status)
        else:
            item.data = item.data | _streamed(item.parts) | {"status": status}
        item.done = True
        index = item.address["output_index"]
        self._emit("response.output_item.done", event, output_index=index, item=item.data)

    def close_all(self, items: list[Item], status: str) -> None:
        """End those that are open. Only its maker can say that a call is whole."""
        for item in items:
            self.close(item, "incomplete" if "call_id" in item.data else status)

    def reorder(self, ordered: list[Item]) -> list[Item]:
        """Put these items, which are done, in this order in the response's `output`."""
        moved, new = set(ordered), iter(ordered)
        self.output = [next(new) if item in moved else item for item in self.output]
        return ordered

    def replace(self, item: Item, data: JSONObject, status: str) -> None:
        """Take a later form of an item. It keeps the id by which the client knows it."""
        self.spend(weigh(data) - item.size, item)
        item.data = _filled_item(data | {"id": item.data["id"]}, status)

    def add_whole(self, data: JSONObject, status: str = "completed") -> Item:
        """Stream an item that came in one piece, with each of its texts as one delta."""
        kinds = [kind for kind in KINDS if kind.item == data.get("type")]
        empty = {kind.parts or kind.field: [] if kind.parts else "" for kind in kinds}
        start = {name: empty.get(name, value) for name, value in data.items()}
        item = self.open(start | ({"status": "in_progress"} if "status" in data else {}))
        for parts in dict.fromkeys(kind.parts for kind in reversed(kinds)):
            for whole in member(data, parts, list) if parts else [data]:
                kind = kind_of(item, parts, whole)
                announcement = None if kind else {"part": whole}
                self._add_whole_part(self.open_part(item, kind, parts, announcement), whole)
        self.close(item, status, {"item": data})
        return item

    def reserve(self, data: JSONObject) -> None:
        """Count a call that is held back, so that `add_reserved` cannot exceed a limit later."""
        self.spend(_reserved_size(data))

    def add_reserved(self, data: JSONObject) -> Item:
        """Stream a call for which `reserve` has made room."""
        self.spend(-_reserved_size(data))
        return self.add_whole(data)

    def spend(self, size: int, item: Item | None = None) -> None:
        """Count `size` more bytes, which `item` holds."""
        room = self._room - size
        if room < self._paid_to:
            self._pay(room)
        self._room = room
        if item:
            item.size += size

    def _pay(self, room: int) -> None:
        """Charge the budget some way ahead, so that a token need not."""
        if room < 0:
            raise self._limits.exceeded(self._limit)
        paid_to = max(0, room - SMALL)
        if self._hold:  # In the end a text is there as bytes, as a string and as JSON.
            self._hold.resize(self._hold.size + 3 * (self._paid_to - paid_to))
        self._paid_to = paid_to

    def _add_whole_part(self, part: Part, whole: Any) -> None:
        if part.kind and (text := member(whole, part.kind.field, str)):
            self.add_text(part, text)
            self.emit(self.delta(part, text))
        self.end_part(part, {"part": whole})

    def _emit(self, name: str, event: JSONObject | None, /, **fields: Any) -> None:
        self.emit({"type": name, **(event or {}), **fields})


def kind_of(item: Item, parts: str, part: Any) -> TextKind | None:
    """The kind of text in `part`, which is one of the item's `parts`."""
    place = item.data.get("type"), parts, member(part, "type", str) if parts else ""
    return next((kind for kind in KINDS if (kind.item, kind.parts, kind.part) == place), None)


def _reserved_size(call: JSONObject) -> int:
    """The most that `add_whole` counts for a call, including its part while that is streamed."""
    return weigh(call) + 2 * _PART_SIZE


def _streamed(parts: list[Part]) -> JSONObject:
    fields: JSONObject = {}
    for part in parts:
        if part.parts:
            fields.setdefault(part.parts, []).append(part.data)
        else:
            assert part.kind
            fields[part.kind.field] = part.data[part.kind.field]
    return fields


def _filled_item(data: JSONObject, status: str) -> JSONObject:
    """`data` with the fields that strict clients need and that some servers leave out."""
    gaps: JSONObject
    match data.get("type"):
        case "message":
            if not isinstance(data.get("content"), str):  # As in a compaction's output.
                data = data | {"content": list(map(_filled_part, member(data, "content", list)))}
            gaps = {"status": status, "role": "assistant"}
        case "function_call":
            data = data | {"call_id": member(data, "call_id", str) or data["id"]}
            gaps = {"status": status, "name": "", "arguments": ""}
        case "reasoning":
            gaps = {"summary": []}
        case _:
            gaps = {}
    return filled(data, gaps)


def _filled_part(part: Any) -> Any:
    if member(part, "type", str) != ANSWER.part:
        return part
    return filled(part, {"annotations": [], "logprobs": []})
