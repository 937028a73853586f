"""The responses that a server keeps: bounded, and private to each user.

They are kept as JSON text. That holds every field, known or not, in little memory, and nothing
that a model does to its request can change it.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from jac_proto import jsontext
from jac_proto.budget import Budget
from jac_proto.limits import Limits
from jac_proto.model import ITEM_SIZE, Memo, weigh


class StoredResponse:
    """One response, and what it added to its `parent`'s conversation."""

    def __init__(self, id: str, parent: StoredResponse | None, input: bytes) -> None:
        self.id = id
        self.parent = parent
        self.input = input
        """An array of the request's own items."""
        self.output: list[bytes] = []
        """Each item. A Memo stands in an array of one, which no client can send as an item."""
        self.named: dict[str, bytes] = {}
        """The output items by id."""
        self.fields = b""
        """The response without its output. Empty if it is kept only for those that continue it."""
        self.size = 8 * ITEM_SIZE + weigh(input)
        self.expires = 0.0
        self.children = 0

    def end(self, response: dict[str, Any] | None, output: Iterable[dict[str, Any] | Memo]) -> None:
        """Add the output, and the `response` if its user may fetch it."""
        for item in output:
            text = jsontext.dumps([item.data] if isinstance(item, Memo) else item)
            self.output.append(text)
            self.size += ITEM_SIZE + weigh(text)
            if isinstance(item, dict) and isinstance(item_id := item.get("id"), str):
                self.named[item_id] = text
        if response is not None:
            rest = {name: value for name, value in response.items() if name != "output"}
            self.fields = jsontext.dumps(rest | {"store": True})
            self.size += len(self.fields)  # It is never parsed again.

    def items(self) -> list[bytes]:
        """The output as the client saw it."""
        return [text for text in self.output if text.startswith(b"{")]

    def lineage(self) -> Iterator[StoredResponse]:
        """This response and those before it, latest first."""
        stored: StoredResponse | None = self
        while stored:
            yield stored
            stored = stored.parent

    def conversation_size(self) -> int:
        """The size of the whole lineage."""
        return sum([stored.size for stored in self.lineage()])


class _UserResponses:
    """One user's responses, least recently used first."""

    def __init__(self, user: str, budget: Budget) -> None:
        self._user = user
        self._budget = budget
        self.responses: OrderedDict[str, StoredResponse] = OrderedDict()
        self.by_item: dict[str, StoredResponse] = {}
        self.size = 0

    def use(self, stored: StoredResponse) -> None:
        if stored.id not in self.responses:
            self.responses[stored.id] = stored
            self.size += stored.size
            self.by_item.update(dict.fromkeys(stored.named, stored))
            if stored.parent:
                stored.parent.children += 1
        self.responses.move_to_end(stored.id)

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
        return stored.named[item_id] if stored else None

    def keep(self, user: str, stored: StoredResponse, now: float) -> bool:
        """Store a response, unless its conversation alone finds no room. Tells whether it did."""
        size = stored.conversation_size()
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
            for used in stored.lineage():
                shelf.use(used)
                used.expires = now + self._limits.stored_lifetime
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
