"""Takes the Responses events and items that a model yields, as loosely as servers send them."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeAlias

import msgspec

from jac_proto.limits import Limits
from jac_proto.model import Usage, checked_json
from jac_proto.responses.events import Delta, Finished, ItemEvent, OtherEvent
from jac_proto.responses.failure import reported_error
from jac_proto.responses.kinds import BY_EVENT, TextKind
from jac_proto.responses.lifecycle import PART_EVENTS, Item, Lifecycle, Part, kind_of
from jac_proto.responses.response import JSONObject, Response, member, whole_number

Relayed: TypeAlias = dict[str, Any] | Delta | ItemEvent | OtherEvent | Finished
RELAYED = dict, Delta, ItemEvent, OtherEvent, Finished

_PARTS = {event: parts for parts, event in PART_EVENTS.items()}
_PROGRESS = ("response.created", "response.queued", "response.in_progress")
_ENDINGS = ("response.completed", "response.incomplete")
_FAILURES = ("error", "response.error", "response.failed")


class _Stamp(msgspec.Struct, gc=False):
    """The fields of a delta that may have to change though the last one's did not."""

    item_id: str
    sequence_number: int
    delta: str


_read_stamp = msgspec.json.Decoder(_Stamp).decode


class Relay:
    """Passes events on through `items`, which fills the gaps and keeps ids and indexes steady.

    One response may follow another, as when a model falls back. Their items add up.
    `progress` is given the events that hold a response which has not ended.

    Events are passed on at once, but a call that comes as a whole item waits for `release_calls`,
    because the model may yet fail or be cut short.
    """

    def __init__(
        self, items: Lifecycle, limits: Limits, progress: Callable[[JSONObject], None]
    ) -> None:
        self.ending: JSONObject = {}
        """The last event of the latest response, once that has ended."""
        self.counted = False
        """Set this for a `Usage`. Amid a response's events, it stands for that response's own."""
        self._items = items
        self._limits = limits
        self._progress = progress
        self._own: list[Item] = []
        self._held: list[JSONObject] = []
        self._known: dict[int | str, Item] = {}
        self._parts: dict[tuple[Item, str, object], Part] = {}
        self._place: tuple[str, int, int] | None = None
        self._part: Part | None = None  # Where the last output went, if that was a delta.
        self._unchanged = False  # That delta needed no change.

    def continued(self, delta: Delta) -> Part | None:
        """The short path: if `delta` goes where the last one did, note its text there."""
        part = self._part
        if part and self._place == (delta.type, delta.output_index, delta.part_index) and delta.raw:
            self._items.add_text(part, delta.delta)
            return part
        return None

    def as_it_came(self, delta: Delta, sequence_number: int) -> bool:
        """Like `continued`, but only if the delta's bytes say just what we would send next."""
        part, raw = self._part, delta.raw
        try:
            stamp = _read_stamp(raw)
        except (ValueError, RecursionError):
            return False
        if (
            part
            and self._unchanged
            and self._place == (delta.type, delta.output_index, delta.part_index)
            and stamp.sequence_number == sequence_number
            and stamp.item_id == part.address["item_id"]
            and stamp.delta == delta.delta
            and not (10 in raw or 13 in raw)  # Line breaks
        ):
            self._items.add_text(part, delta.delta)
            return True
        return False

    def interrupt(self) -> None:
        """Note that something else has been sent, so that the next delta takes the long path."""
        self._part = None

    def add(self, output: Relayed) -> Response | None:
        """Take an event or an item. Gives the response that it ends, or raises its ModelError."""
        self._part = None
        if isinstance(output, Delta):
            if output.raw:  # Otherwise the client made it up, from text that an item will bring.
                self._part = self._event(self._checked(output.data | {"delta": output.delta}))
                self._place = output.type, output.output_index, output.part_index
            return None
        data = self._checked(_data(output))
        if data["type"] in _ENDINGS:
            return self._end(data)
        if data["type"] in _FAILURES:
            raise reported_error(data, None, {})
        if data["type"] in _PROGRESS:
            if data["type"] == "response.created":
                self.rest()
                self.ending, self.counted = {}, False
            self._progress(data)
        elif isinstance(output, dict) and not _is_event(data):
            self._whole_item(data)
        else:
            self._event(data)
        return None

    def release_calls(self) -> None:
        """Pass on the calls that came as whole items."""
        held, self._held = self._held, []
        self._own += map(self._items.add_reserved, held)

    def rest(self, status: str = "incomplete") -> Response:
        """End the items since the last response, and give them as one."""
        own, self._own, self._known, self._parts, self._part = self._own, [], {}, {}, None
        self._items.close_all(own, status)
        return Response(status, [item.data for item in own])

    def uncounted(self, response: Response) -> Usage:
        """The usage of a response that has just ended, unless the model has yielded it."""
        counted, self.counted = self.counted, False
        return Usage() if counted else response.usage or Usage()

    def _checked(self, data: JSONObject) -> JSONObject:
        return checked_json(data, self._limits)

    def _whole_item(self, data: JSONObject) -> None:
        if data["type"].endswith("_output"):
            self.release_calls()  # The model has run its calls itself, and they must come first.
        elif data["type"] == "function_call" or data.get("call_id"):
            if len(self._held) >= self._limits.max_tools:
                raise self._limits.exceeded("max_tools")
            self._items.reserve(data)
            self._held.append(data)
            return
        self._own.append(self._items.add_whole(data))

    def _event(self, event: JSONObject) -> Part | None:
        name, _, stage = event["type"].rpartition(".")
        if name == "response.output_item" and stage in ("added", "done"):
            if member(event.get("item"), "type", str):
                self._item_event(event, stage)
        elif name in BY_EVENT and stage in ("delta", "done"):
            return self._text_event(event, BY_EVENT[name], stage)
        elif not (item := self._find(event, None)):
            self._items.emit(event)
        elif name in _PARTS and stage in ("added", "done") and not item.done:
            self._part_event(event, item, _PARTS[name], stage)
        else:
            self._items.emit(self._readdressed(event, item))
        return None

    def _item_event(self, event: JSONObject, stage: str) -> None:
        data = event["item"]
        if stage == "added":
            # llama.cpp gives a call no id, and its deltas name it by its `call_id`.
            named = data | {"id": data.get("id") or data.get("call_id")}
            self._note(self._items.open(named, event), event)
        elif item := self._find(event, member(data, "type", str)):
            self._items.close(item, "completed", event)
        else:
            self._note(self._items.add_whole(data), event)

    def _part_event(self, event: JSONObject, item: Item, parts: str, stage: str) -> None:
        kind = kind_of(item, parts, event.get("part"))
        part = self._part_for(event, item, kind, parts, event if stage == "added" else None)
        if stage == "done":
            self._items.end_part(part, event)

    def _text_event(self, event: JSONObject, kind: TextKind, stage: str) -> Part | None:
        if not (item := self._find(event, kind.item)):
            start = {"type": kind.item, "id": event.get("item_id")}
            self._note(item := self._items.open(start), event)
        if item.done:
            return None
        part = self._part_for(event, item, kind, kind.parts, None)
        part.kind = kind  # Some servers announce a part as one kind, and stream it as another.
        if stage == "done":
            self._items.end_text(part, event)
            return None
        self._items.add_text(part, text := member(event, "delta", str))
        self._items.emit(sent := self._items.delta(part, text, event))
        self._unchanged = sent == event
        return part

    def _part_for(
        self,
        event: JSONObject,
        item: Item,
        kind: TextKind | None,
        parts: str,
        announcement: JSONObject | None,
    ) -> Part:
        key = item, parts, whole_number(event, f"{parts}_index")
        if key not in self._parts or (announcement and self._parts[key].done):
            self._parts[key] = self._items.open_part(item, kind, parts, announcement)
        return self._parts[key]

    def _readdressed(self, event: JSONObject, item: Item) -> JSONObject:
        address = item.address
        for parts in PART_EVENTS:
            if part := self._parts.get((item, parts, whole_number(event, f"{parts}_index"))):
                address = part.address | address
        return event | {name: value for name, value in address.items() if name in event}

    def _note(self, item: Item, event: JSONObject) -> None:
        self._own.append(item)
        self._known.update(dict.fromkeys(_names(event), item))

    def _find(self, event: JSONObject, item_type: str | None) -> Item | None:
        """An item is known by its index, since ids may change; with no index, by an id."""
        names = _names(event)
        indexed = type(event.get("output_index")) is int
        hits = [
            self._known[name] for name in names[: 1 if indexed else None] if name in self._known
        ]
        for item in hits:
            if item_type in (None, item.data.get("type")):
                return item
        if indexed and not hits:
            return None
        fitting = (item for item in reversed(self._own) if not item.done)
        if item_type is None:
            return next(fitting, None) if "part" in event else None
        return next((item for item in fitting if item.data.get("type") == item_type), None)

    def _end(self, event: JSONObject) -> Response:
        data = member(event, "response", dict)
        # A server may send `response.completed` whatever became of the response.
        cut = event["type"] == "response.incomplete" or data.get("status") == "incomplete"
        status = "incomplete" if cut else "completed"
        finals = [item for item in member(data, "output", list) if member(item, "type", str)]
        # A held call that the response lists is sent as part of it, and must not be sent twice.
        listed = set(map(_call_id, finals))
        self._held = [call for call in self._held if _call_id(call) not in listed]
        ordered = []
        for final, item in zip(finals, _matches(finals, self._own), strict=True):
            if item is None:
                self._own.append(item := self._items.add_whole(final, status))
            elif item.done:
                # The client may have answered the call already.
                call_id = {"call_id": item.data["call_id"]} if "call_id" in item.data else {}
                self._items.replace(item, final | call_id, item.data.get("status") or status)
            else:
                self._items.close(item, status, {"item": final})
            ordered.append(item)
        if len(ordered) == len(self._own):
            self._own = self._items.reorder(ordered)
        self.ending = event
        return Response(status, self.rest(status).output, data)


def _data(output: JSONObject | ItemEvent | OtherEvent | Finished) -> JSONObject:
    if isinstance(output, Finished) and not output.data:  # The reply was not streamed.
        return {"type": "response.completed", "response": output.response.data}
    return output if isinstance(output, dict) else output.data


def _is_event(data: JSONObject) -> bool:
    return data["type"].startswith("response.") or "sequence_number" in data


def _call_id(item: JSONObject) -> tuple[str, str]:
    return item["type"], member(item, "call_id", str) or member(item, "id", str)


def _names(event: JSONObject) -> list[int | str]:
    item = member(event, "item", dict)
    names = event.get("output_index"), event.get("item_id"), item.get("id"), item.get("call_id")
    return [name for name in names if type(name) is int or (type(name) is str and name)]


def _matches(finals: list[JSONObject], streamed: list[Item]) -> list[Item | None]:
    """The streamed item, if any, that each final one repeats. Some servers give new ids."""
    by_id = {item.data["id"]: item for item in streamed}
    matches = [by_id.pop(member(final, "id", str), None) for final in finals]
    matched = set(matches)
    left: defaultdict[str, list[Item]] = defaultdict(list)
    for item in reversed(streamed):
        if item not in matched:
            left[member(item.data, "type", str)].append(item)
    for index, final in enumerate(finals):
        if matches[index] is None and (same := left[member(final, "type", str)]):
            matches[index] = same.pop()
    return matches
