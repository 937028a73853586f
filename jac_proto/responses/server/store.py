"""The responses that a server keeps in its memory: bounded, and private to each user.

They are kept as JSON text. That holds every field, known or not, in little memory, and nothing that
a model does to its request can change it.

A response holds only the items that it added, and points to the response that it continued. Using
one marks its whole lineage as used, with each parent after its child. So the invariant is that the
least recently used response has no children, and evicting it really frees its memory.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any, NamedTuple

from jac_proto._support import jsontext
from jac_proto._support.budget import Budget
from jac_proto.limits import Limits
from jac_proto.model import ITEM_SIZE, Memo, weigh
from jac_proto.responses.response import JSONObject, filled, member
from jac_proto.responses.server.body import VALUES_IN_AN_ITEM
from jac_proto.responses.server.event_log import Batch, size_of
from jac_proto.responses.server.steps import Steps

DECLARATIONS = ("additional_tools", "tool_search_output")
"""The types of the items that declare tools."""
_HAVE_STATUS = (
    "message",
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
)
_PART_DEFAULTS: dict[str, dict[str, Any]] = {
    "output_text": {"annotations": []},
    "input_image": {"detail": "auto"},
}


class ResponseStore:
    """Every user's stored responses. `lock` guards them, where connections run on threads."""

    def __init__(
        self, limits: Limits, budget: Budget, lock: AbstractContextManager[object]
    ) -> None:
        self._budget = budget
        self._limits = limits
        # The store takes at most half of a user's memory, since requests need the rest.
        self.max_size = min(limits.max_stored_size, budget.share // 2)
        self._lock = lock
        self._users: OrderedDict[str, _UserResponses] = OrderedDict()

    def find(self, user: str, response_id: str, now: float) -> StoredResponse | None:
        """Return the response that `user` stored under this id, if it is still kept."""
        with self._lock:
            own = self._users.get(user)
            return _if_fetchable(own.responses.get(response_id) if own else None, now)

    def cached(self, user: str, response_id: str) -> StoredResponse | None:
        """Return a response if it is in memory at all, even only as history. This takes no lock."""
        own = self._users.get(user)
        return own.responses.get(response_id) if own else None

    def find_items(self, user: str, item_ids: Collection[str], now: float) -> dict[str, bytes]:
        """Return the JSON of those of these output items that the user's responses hold."""
        with self._lock:
            own = self._users.get(user)
            held = (
                {name: _if_fetchable(own.by_item.get(name), now) for name in item_ids}
                if own
                else {}
            )
        return {name: bytes(stored.named[name]) for name, stored in held.items() if stored}

    def keep(self, user: str, stored: StoredResponse, now: float) -> bool:
        """Store a response, evicting older ones. Return False if its conversation does not fit."""
        size = stored.conversation_size
        if size > self.max_size:
            return False
        with self._lock:
            self._forget_absent_users(now)
        # The budget is called outside the lock, because it may use the same lock.
        spare = self._budget.take_spare(user, size)
        while spare < size and self._evict_from_richer(user, stored, spare):
            spare += self._budget.take_spare(user, size - spare)
        with self._lock:
            own = self._users.get(user) or _UserResponses(user, self._budget)
            paid_for = own.size + spare
            if size > paid_for:
                self._budget.drop(user, spare)
                return False
            self._users[user] = own
            self._users.move_to_end(user)
            own.use(stored, now + self._limits.stored_lifetime)
            self._budget.drop(user, paid_for - own.size)
            own.trim(min(paid_for, self.max_size), now)
        return True

    def delete(self, user: str, stored: StoredResponse) -> None:
        """Forget a response. Its items stay for as long as another response continues it."""
        with self._lock:
            stored.fetchable = False
            own = self._users.get(user)
            for unused in stored.lineage():
                if not own or unused.id not in own.responses:
                    break
                if unused.fetchable or unused.children:
                    break
                own.remove(unused)

    def _evict_from_richer(self, user: str, stored: StoredResponse, spare: int) -> bool:
        """Evict a response of the user who holds most, if that is fair and `stored` needs it."""
        own_share_is_full = self._budget.held(user) >= self._budget.share
        with self._lock:
            own = self._users.get(user)
            kept = own.responses if own else {}
            needed = sum([each.size for each in stored.lineage() if each.id not in kept])
            richest = max(self._users.values(), key=attrgetter("size"), default=None)
            wanted = (own.size if own else 0) + needed
            if own_share_is_full or spare >= needed or not richest or richest.size <= wanted:
                return False
            richest.remove(next(iter(richest.responses.values())))
            return True

    def _forget_absent_users(self, now: float) -> None:
        while self._users:
            user, own = next(iter(self._users.items()))
            own.trim(self.max_size, now)
            if own.responses:
                return
            del self._users[user]


class StoredResponse:
    """One response that has ended, and what it added to its `parent`'s conversation.

    `fields` is the response's JSON without its output, or empty if it is kept only as history.
    A compaction's `summary` stands in for its output in later requests. A background response
    has its `events`, and is kept whatever its `status`.
    """

    def __init__(
        self,
        id: str,
        parent: StoredResponse | None,
        input: list[ItemList],
        output: list[JSONObject],
        memos: Iterable[tuple[int, Memo]],
        fields: bytes,
        summary: ItemList | None = None,
        status: str = "completed",
        events: list[Batch] | None = None,
    ) -> None:
        self.summary = summary
        self.status = status
        self.events = events
        self.id = id
        self.parent = parent
        self.input = input
        self.fields = fields
        self.fetchable = bool(fields)
        """A deletion clears this and leaves `fields`, which another request may be sending."""
        texts = list(map(jsontext.dumps, output))
        self.output = ItemList(output, False, text=b"[%b]" % b",".join(texts))
        self.output.memos = [(index, jsontext.dumps(memo.data)) for index, memo in memos]
        self.added = [*input, summary or self.output]
        """The items that it adds to the history of a request that continues it."""
        self.named: dict[str, memoryview] = {}
        """The JSON of each output item, by its id."""
        view, start = memoryview(self.output.text), 1
        for item, text in zip(output, texts, strict=True):
            self.named[item["id"]] = view[start : start + len(text)]
            start += len(text) + 1
        self.size = (8 + 2 * len(output)) * ITEM_SIZE + len(fields) + size_of(events or ())
        self.size += sum([ITEM_SIZE + weigh(text) for _, text in self.output.memos])
        for items in {*self.added, self.output}:
            items.keep_only_text()
            self.size += items.size
        self.conversation_size: int = self.size + (parent.conversation_size if parent else 0)
        """The size of this response and of all those before it."""
        self.expires = 0.0
        self.children = 0

    def json(self) -> tuple[bytes, ...]:
        """Return the whole response's JSON, in pieces."""
        return b'{"output":', self.output.text, b",", self.fields[1:]

    def lineage(self) -> list[StoredResponse]:
        """Return this response and those before it, latest first."""
        lineage, stored = [self], self.parent
        while stored is not None:
            lineage.append(stored)
            stored = stored.parent
        return lineage

    def history(self) -> list[ItemList]:
        """Return the whole conversation, oldest first. Nothing is parsed or copied for this."""
        lists: list[ItemList] = []
        for stored in reversed(self.lineage()):
            lists += stored.added
        return lists


class Forwarded(NamedTuple):
    """The JSON that a gateway made of some items, with commas and without brackets.

    It holds for the same `settings`, and the same state of the gateway's `Resender`.
    """

    settings: object
    dropped_before: bool
    text: memoryview
    dropped_after: bool


class ItemList:
    """Consecutive items of a conversation, which all came from a client or all from a model.

    The origin matters because the gateway checks only a client's items. `start` is the first item's
    index in its request, for error messages.
    """

    __slots__ = (
        "_ids",
        "_items",
        "_text",
        "all_usual",
        "count",
        "declares_tools",
        "forwarded",
        "from_client",
        "memos",
        "start",
        "values",
    )

    def __init__(
        self, items: list[Any], from_client: bool, start: int = 0, text: bytes = b""
    ) -> None:
        self.from_client = from_client
        self.start = start
        self.count = len(items)
        unusual = [item for item in items if type(item) is dict] if dict in map(type, items) else []
        self.all_usual = not unusual
        """Whether every item was parsed as one of the Structs of `body`."""
        self.values = VALUES_IN_AN_ITEM * (len(items) - len(unusual))
        """About how many JSON values it holds."""
        if unusual:
            self.values += jsontext.count_values(text or jsontext.dumps(unusual))
        self.declares_tools = any([item.get("type") in DECLARATIONS for item in unusual])
        self.memos: Sequence[tuple[int, bytes]] = ()
        """The JSON of each of a model's memos, and how many items come before it."""
        self.forwarded: Forwarded | None = None
        """What a gateway has sent upstream for these items, if it can send the same again."""
        self._ids: Sequence[str] | None = None
        self._items: list[Any] | None = items
        self._text = text

    @property
    def text(self) -> bytes:
        """The items as a JSON array."""
        self._text = self._text or jsontext.dumps(self._items)
        return self._text

    @property
    def size(self) -> int:
        """About the memory that the items take once they are parsed."""
        return len(self.text) + ITEM_SIZE // 2 * self.values

    def read(self) -> list[Any]:
        """Return the items, as dicts or as the Structs of `body`. Do not change them."""
        items = self._items
        return self.decoded() if items is None else items

    def read_plain(self) -> list[JSONObject]:
        """Return the items as plain JSON, copied only if need be. Do not change them."""
        items = self._items
        return items if items and all([type(item) is dict for item in items]) else self.decoded()

    def decoded(self) -> list[JSONObject]:
        """Return a copy of the items as plain JSON."""
        items: list[JSONObject] = jsontext.parse(self.text)
        return items

    def read_ids(self) -> Steps[Sequence[str]]:
        """Return the id of each item, which is empty if the item has none.

        Each page of a listing needs the ids of the whole conversation, so they are kept. They take
        the room that `size` counts for the parsed values, unless they are too long for it.
        """
        if self._ids is not None:
            return self._ids
        ids, room = [], self.size - len(self.text)
        yield len(self.text)
        for item in self.decoded():
            ids.append(item_id := member(item, "id", str))
            room -= ITEM_SIZE // 2 + weigh(item_id)
            yield ITEM_SIZE
        if room >= 0:
            self._ids = ids
        return ids

    def keep_only_text(self) -> None:
        """Drop the parsed items, which are views that keep their whole request in memory."""
        self._text, self._items = self.text, None


class _UserResponses:
    """One user's responses, least recently used first."""

    def __init__(self, user: str, budget: Budget) -> None:
        self._user = user
        self._budget = budget
        self.responses: OrderedDict[str, StoredResponse] = OrderedDict()
        self.by_item: dict[str, StoredResponse] = {}
        self.size = 0

    def use(self, latest: StoredResponse, expires: float) -> None:
        """Keep `latest` and its lineage. Children come before parents, as the invariant needs."""
        responses = self.responses
        stored: StoredResponse | None = responses.get(latest.id, latest)
        while stored:
            if stored.id not in responses:
                responses[stored.id] = stored
                self.size += stored.size
                self.by_item.update(dict.fromkeys(stored.named, stored))
                if stored.parent:
                    # Two requests may each have read the parent from a database. Only one copy is
                    # counted, so only that one may stay alive.
                    stored.parent = responses.get(stored.parent.id, stored.parent)
                    stored.parent.children += 1
            responses.move_to_end(stored.id)
            stored.expires = expires
            stored = stored.parent

    def remove(self, stored: StoredResponse) -> None:
        del self.responses[stored.id]
        self.size -= stored.size
        self._budget.drop(self._user, stored.size)
        for item_id in stored.named:
            # Some upstreams repeat an id, so a later response may own it by now.
            if self.by_item.get(item_id) is stored:
                del self.by_item[item_id]
        if stored.parent:
            stored.parent.children -= 1

    def trim(self, max_size: int, now: float) -> None:
        while self.responses:
            oldest = next(iter(self.responses.values()))
            if self.size <= max_size and now < oldest.expires:
                break
            self.remove(oldest)


def as_listed(item: dict[str, Any], item_id: str) -> dict[str, Any]:
    """Return an input item with the fields that a request may omit and a strict reader needs."""
    item = item | {"id": item_id, "type": item.get("type") or "message"}
    if item["type"] in _HAVE_STATUS:
        item["status"] = item.get("status") or "completed"
    if item["type"] == "message":
        content = item.get("content")
        if isinstance(content, str):
            kind = "output_text" if item.get("role") == "assistant" else "input_text"
            content = [{"type": kind, "text": content}]
        if isinstance(content, list):
            item["content"] = [*map(_whole_part, content)]
    return item


def _whole_part(part: Any) -> Any:
    if not isinstance(part, dict):
        return part
    return filled(part, _PART_DEFAULTS.get(str(part.get("type")), {}))


def _if_fetchable(stored: StoredResponse | None, now: float) -> StoredResponse | None:
    return stored if stored and stored.fetchable and now < stored.expires else None
