"""The responses that a server keeps: bounded, and private to each user.

They are kept as JSON text. That holds every field, known or not, in little memory, and nothing
that a model does to its request can change it.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from jac_proto._support import jsontext
from jac_proto._support.budget import Budget
from jac_proto.limits import Limits
from jac_proto.model import ITEM_SIZE, Memo, weigh
from jac_proto.responses.response import JSONObject
from jac_proto.responses.server.body import VALUES_IN_AN_ITEM

DECLARATIONS = ("additional_tools", "tool_search_output")
"""The types of the items that declare tools."""


class ItemList:
    """Items that stand together in a conversation, and that all came from a client or a model.

    The gateway judges only a client's items. `start` is the first one's index in the request.
    """

    __slots__ = (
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
        self.forwarded: tuple[object, bytes, bool] | None = None
        """A gateway's cache: its settings, what it sent for these items, and its state after."""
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
        """The items, as dicts or as the Structs of `body`. Do not change them."""
        items = self._items
        return self.decoded() if items is None else items

    def decoded(self) -> list[JSONObject]:
        """A copy of the items as plain JSON."""
        items: list[JSONObject] = jsontext.parse(self.text)
        return items

    def keep_only_text(self) -> None:
        """Let go of the parsed items, which keep their whole request in memory."""
        self._text, self._items = self.text, None


class StoredResponse:
    """One response that has ended, and what it added to its `parent`'s conversation.

    `fields` is the response's JSON without its output, or empty if its user may not fetch it.
    A compaction's `summary` stands in for its output in later requests.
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
    ) -> None:
        self.id = id
        self.parent = parent
        self.input = input
        self.fields = fields
        texts = list(map(jsontext.dumps, output))
        self.output = ItemList(output, False, text=b"[%b]" % b",".join(texts))
        self.output.memos = [(index, jsontext.dumps(memo.data)) for index, memo in memos]
        self.added = [*input, summary or self.output]
        """What a request that continues it has in its history, after that of `parent`."""
        self.named: dict[str, memoryview] = {}
        """The JSON of each output item, by its id."""
        view, start = memoryview(self.output.text), 1
        for item, text in zip(output, texts, strict=True):
            self.named[item["id"]] = view[start : start + len(text)]
            start += len(text) + 1
        self.size = (8 + 2 * len(output)) * ITEM_SIZE + len(fields)
        self.size += sum([ITEM_SIZE + weigh(text) for _, text in self.output.memos])
        for items in {*self.added, self.output}:
            items.keep_only_text()
            self.size += items.size
        self.conversation_size: int = self.size + (parent.conversation_size if parent else 0)
        """The size of the whole lineage."""
        self.expires = 0.0
        self.children = 0

    def lineage(self) -> Iterator[StoredResponse]:
        """This response and those before it, latest first."""
        stored: StoredResponse | None = self
        while stored:
            yield stored
            stored = stored.parent

    def history(self) -> list[ItemList]:
        """The whole conversation, oldest first. Nothing is parsed or copied for this."""
        return [items for stored in [*self.lineage()][::-1] for items in stored.added]


class _UserResponses:
    """One user's responses, least recently used first."""

    def __init__(self, user: str, budget: Budget) -> None:
        self._user = user
        self._budget = budget
        self.responses: OrderedDict[str, StoredResponse] = OrderedDict()
        self.by_item: dict[str, StoredResponse] = {}
        self.size = 0

    def use(self, lineage: Iterable[StoredResponse], expires: float) -> None:
        responses = self.responses
        for stored in lineage:
            if stored.id not in responses:
                responses[stored.id] = stored
                self.size += stored.size
                self.by_item.update(dict.fromkeys(stored.named, stored))
                if stored.parent:
                    stored.parent.children += 1
            responses.move_to_end(stored.id)
            stored.expires = expires

    def remove(self, stored: StoredResponse) -> None:
        del self.responses[stored.id]
        self.size -= stored.size
        self._budget.drop(self._user, stored.size)
        for item_id in stored.named:
            if self.by_item.get(item_id) is stored:  # Some servers use an id again.
                del self.by_item[item_id]
        if stored.parent:
            stored.parent.children -= 1

    def trim(self, max_size: int, now: float) -> None:
        while self.responses:
            oldest = next(iter(self.responses.values()))
            if self.size <= max_size and now < oldest.expires:
                break
            self.remove(oldest)


class ResponseStore:
    """Every user's stored responses. `lock` guards them, where connections run on threads."""

    def __init__(
        self, limits: Limits, budget: Budget, lock: AbstractContextManager[object]
    ) -> None:
        self._budget = budget
        self._limits = limits
        self._most = min(limits.max_stored_size, budget.share // 2)  # Requests need the rest.
        self._lock = lock
        self._shelves: OrderedDict[str, _UserResponses] = OrderedDict()

    def find(self, user: str, response_id: str, now: float) -> StoredResponse | None:
        """The response that `user` stored under this id, if it is still kept."""
        with self._lock:
            shelf = self._shelves.get(user)
            return _shown(shelf.responses.get(response_id) if shelf else None, now)

    def find_item(self, user: str, item_id: str, now: float) -> bytes | None:
        """The output item with this id in one of the user's responses."""
        with self._lock:
            shelf = self._shelves.get(user)
            stored = _shown(shelf.by_item.get(item_id) if shelf else None, now)
        return bytes(stored.named[item_id]) if stored else None

    def keep(self, user: str, stored: StoredResponse, now: float) -> bool:
        """Store a response, unless its conversation alone finds no room. Tells whether it did."""
        size = stored.conversation_size
        if size > self._most:
            return False
        with self._lock:
            self._forget_absent_users(now)
        spare = self._budget.take_spare(user, size)  # Not under the lock, which may be its too.
        with self._lock:
            shelf = self._shelves.get(user) or _UserResponses(user, self._budget)
            paid_for = shelf.size + spare
            if size > paid_for:
                self._budget.drop(user, spare)
                return False
            self._shelves[user] = shelf
            self._shelves.move_to_end(user)
            # A response holds on to its parent. With every parent younger than its children, the
            # one that goes first is never one that another still holds, and `size` is exact.
            shelf.use(stored.lineage(), now + self._limits.stored_lifetime)
            self._budget.drop(user, paid_for - shelf.size)
            shelf.trim(min(paid_for, self._most), now)
        return True

    def delete(self, user: str, stored: StoredResponse) -> None:
        """Forget a response. Its items stay for as long as another response continues it."""
        with self._lock:
            stored.fields = b""
            shelf = self._shelves.get(user)
            for unused in stored.lineage():
                if not shelf or unused.id not in shelf.responses:
                    break
                if unused.fields or unused.children:
                    break
                shelf.remove(unused)

    def _forget_absent_users(self, now: float) -> None:
        while self._shelves:
            user, shelf = next(iter(self._shelves.items()))
            shelf.trim(self._most, now)
            if shelf.responses:
                return
            del self._shelves[user]


def _shown(stored: StoredResponse | None, now: float) -> StoredResponse | None:
    return stored if stored and stored.fields and now < stored.expires else None
