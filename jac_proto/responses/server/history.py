"""What a server keeps for `previous_response_id`: bounded, and private to each user."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager

from jac_proto.limits import Limits
from jac_proto.model import ITEM_SIZE, Item, weigh


class Turn:
    """What one response added to a conversation: its input, then its output."""

    __slots__ = ("expires", "id", "items", "outputs", "parent", "size")

    def __init__(self, id: str, parent: Turn | None, items: Iterable[Item]) -> None:
        self.id = id
        self.parent = parent
        self.items = list(items)
        self.outputs: dict[str, Item] = {}
        self.size = ITEM_SIZE + sum(map(weigh, self.items))
        self.expires = 0.0

    def add(self, item: Item, item_id: str | None = None) -> None:
        """Append an output, under the id by which the client knows it."""
        self.items.append(item)
        self.size += weigh(item)
        if item_id:
            self.outputs[item_id] = item

    def lineage(self) -> Iterator[Turn]:
        """This turn and those before it, latest first."""
        turn: Turn | None = self
        while turn:
            yield turn
            turn = turn.parent

    def conversation(self) -> tuple[Item, ...]:
        """Every item up to the end of this turn."""
        return tuple([item for turn in reversed(list(self.lineage())) for item in turn.items])

    def conversation_size(self) -> int:
        """The weight of `conversation()`."""
        return sum([turn.size for turn in self.lineage()])


class _Shelf:
    """One user's turns, least recently used first."""

    def __init__(self) -> None:
        self.turns: OrderedDict[str, Turn] = OrderedDict()
        self.size = 0

    def trim(self, max_size: int, now: float) -> None:
        while self.turns:
            oldest = next(iter(self.turns.values()))
            if self.size <= max_size and now < oldest.expires:
                break
            self.size -= self.turns.pop(oldest.id).size


class History:
    """Every user's stored turns. `lock` guards them, where connections run on several threads."""

    def __init__(self, limits: Limits, lock: AbstractContextManager[object]) -> None:
        self._limits = limits
        self._lock = lock
        self._shelves: OrderedDict[str, _Shelf] = OrderedDict()

    def find(self, user: str, response_id: str, now: float) -> Turn | None:
        """The turn that `user` stored under this id, if it is still kept."""
        with self._lock:
            shelf = self._shelves.get(user)
            turn = shelf.turns.get(response_id) if shelf else None
        return turn if turn and now < turn.expires else None

    def keep(self, user: str, turn: Turn, now: float) -> bool:
        """Store `turn`, unless its conversation alone is over the limit. Tells whether it did."""
        max_size = self._limits.max_stored_size
        if turn.conversation_size() > max_size:
            return False
        with self._lock:
            shelf = self._shelves.setdefault(user, _Shelf())
            self._shelves.move_to_end(user)
            # A turn holds on to its parent. With every parent younger than its children, the turn
            # that goes first is never one that another still holds, and `size` is exact.
            for used in turn.lineage():
                if used.id not in shelf.turns:
                    shelf.turns[used.id] = used
                    shelf.size += used.size
                shelf.turns.move_to_end(used.id)
                used.expires = now + self._limits.stored_lifetime
            shelf.trim(max_size, now)
            self._forget_absent_users(now)
        return True

    def _forget_absent_users(self, now: float) -> None:
        while True:  # It ends at the user who has just stored a turn, if not before.
            user, shelf = next(iter(self._shelves.items()))
            shelf.trim(self._limits.max_stored_size, now)
            if shelf.turns:
                return
            del self._shelves[user]
