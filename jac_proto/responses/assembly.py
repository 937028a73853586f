"""Builds a response's output from its stream. Items are keyed by position, since ids change."""

from collections import defaultdict
from typing import Any

from jac_proto.limits import Limits
from jac_proto.responses.kinds import BY_EVENT
from jac_proto.responses.response import JSONObject, member

PLACES = {f"{event}.delta": kind for event, kind in BY_EVENT.items()}
# About what a part, or an array or object in an item, takes in memory when it is empty.
_PART_COST = 256
_CONTAINER_COST = 64


class Assembly:
    """The items of one response so far, within `max_output_size`."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._room = limits.max_output_size
        self._items: dict[int, tuple[JSONObject, int]] = {}
        self._done: set[int] = set()
        self._parts: defaultdict[int, dict[tuple[int, str], bytearray]] = defaultdict(dict)
        self._growing, self._counted = bytearray(), 0
        # These place the events of a server that sends no `output_index`, such as llama.cpp.
        self._count = 0
        self._by_id: dict[str, int] = {}
        self._unfinished: dict[str, int] = {}  # The latest item of each type.

    def position(self, item_type: str, *ids: str) -> int:
        """Where the item with one of these ids is. A new item follows the last."""
        known = [self._by_id[each] for each in ids if each in self._by_id]
        return known[0] if known else self._unfinished.get(item_type, self._count)

    def open_part(
        self, delta_type: str, output_index: int, part_index: int
    ) -> tuple[bytearray, int]:
        """A part's UTF-8, and the length to which it may grow until the next call of any method.

        The part need not have been announced.
        """
        self._spend(0)
        parts, key = self._parts[output_index], (part_index, delta_type)
        if key not in parts:
            self._spend(_PART_COST)
            parts[key] = bytearray()
            if output_index not in self._items:
                self._note(output_index, PLACES[delta_type].item)
        self._growing, self._counted = parts[key], len(parts[key])
        return self._growing, self._counted + self._room

    def add_item(self, output_index: int | None, item: JSONObject, size: int, done: bool) -> int:
        """Note an item's start, or its end, which replaces its pieces. Gives its position.

        `size` is that of its JSON.
        """
        item_type = member(item, "type", str)
        ids = [each for name in ("id", "call_id") if (each := member(item, name, str))]
        if output_index is None:
            output_index = self.position(item_type, *ids) if done else self._count
        if not item:
            return output_index
        cost = size + _CONTAINER_COST * _containers(item)
        freed = self._items.get(output_index, (None, 0))[1]
        if done:
            freed += sum(_PART_COST + len(part) for part in self._parts[output_index].values())
        self._spend(cost - freed)
        if output_index not in self._items:
            self._spend(len(item_type) + sum(map(len, ids)))  # These outlast a replaced item.
            self._note(output_index, item_type)
            self._by_id.update(dict.fromkeys(ids, output_index))
        self._items[output_index] = item, cost
        if done:
            self._done.add(output_index)
            del self._parts[output_index]
            if self._unfinished.get(item_type) == output_index:
                del self._unfinished[item_type]
        return output_index

    def output(self, final: list[JSONObject], completed: bool) -> list[JSONObject]:
        """The items, given those in the server's last word, which may be none."""
        streamed: list[JSONObject] = []
        for index in sorted(self._items.keys() | self._parts.keys()):
            if index in self._done:
                streamed.append(self._items[index][0])
            else:
                streamed += self._rebuild(index, completed)

        # Some servers give new ids at the end. The caller has seen the streamed ones.
        final = [dict(item) for item in final]
        finals = _by_type(final)
        done = _by_type([self._items[index][0] for index in sorted(self._done)])
        for item_type, items in finals.items():
            if len(items) == len(done[item_type]):
                for item, seen in zip(items, done[item_type], strict=True):
                    item.update({name: seen[name] for name in ("id", "call_id") if seen.get(name)})

        # Some leave items out at the end, or all of them. Reasoning goes before what it led to.
        missing = [item for item in streamed if member(item, "type", str) not in finals]
        if final and missing:
            return sorted(final + missing, key=lambda item: item.get("type") != "reasoning")
        return final or missing

    def _rebuild(self, index: int, completed: bool) -> list[JSONObject]:
        """The item at `index` from its pieces; several, if deltas of two kinds shared it."""
        announced = [dict(self._items[index][0])] if index in self._items else []
        items = {member(item, "type", str): item for item in announced}
        lists: defaultdict[tuple[str, str], list[JSONObject]] = defaultdict(list)
        for (_, delta_type), data in sorted(self._parts[index].items(), key=lambda p: p[0][0]):
            _, item_type, field, list_name, part_type = PLACES[delta_type]
            item = items.setdefault(item_type, {"type": item_type})
            text = data.decode()
            if list_name:
                item[list_name] = lists[item_type, list_name]
                item[list_name].append({"type": part_type, field: text})
            else:
                item[field] = text
        for item_type, item in items.items():
            if item_type == "message":
                item.setdefault("role", "assistant")
            # Only the server can say that a call is whole.
            whole = completed and item_type != "function_call"
            item["status"] = "completed" if whole else "incomplete"
        return list(items.values())

    def _note(self, index: int, item_type: str) -> None:
        self._count = max(self._count, index + 1)
        self._unfinished[item_type] = index

    def _spend(self, size: int) -> None:
        size += len(self._growing) - self._counted
        if size > self._room:
            raise self._limits.exceeded("max_output_size")
        self._room -= size
        self._counted = len(self._growing)


def _containers(value: JSONObject | list[Any]) -> int:
    members = value.values() if isinstance(value, dict) else value
    return 1 + sum([_containers(each) for each in members if type(each) in (dict, list)])


def _by_type(items: list[JSONObject]) -> defaultdict[str, list[JSONObject]]:
    groups = defaultdict(list)
    for item in items:
        groups[member(item, "type", str)].append(item)
    return groups
