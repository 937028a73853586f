"""What a server remembers of a session, within `max_conversation_size`."""

from collections.abc import Iterable

from jac_proto.budget import SMALL, Hold
from jac_proto.errors import JacError
from jac_proto.limits import Limits
from jac_proto.model import ITEM_SIZE, Item, Message, ToolCall, ToolResult, ToolSpec, weigh
from jac_proto.session.account import Account
from jac_proto.wire.messages import ToolEntry

_WITHDRAWN = "The tool ran, but its output was withdrawn because the model could not take it."


def unanswered(call_id: str) -> ToolResult:
    """Models expect an answer to every call, so one that got none is marked as such."""
    return ToolResult(call_id, "the turn ended before this call was answered", True)


class BadUpdate(JacError):
    """A `tool.update` that cannot be applied."""


class SessionMemory:
    """The items, tools and call ids of one session."""

    __slots__ = (
        "_account",
        "_hold",
        "_limits",
        "_paid_to",
        "call_ids",
        "items",
        "room",
        "tools",
        "total_tokens",
    )

    def __init__(self, limits: Limits, account: Account) -> None:
        self.items: list[Item] = []
        self.tools: dict[str, ToolSpec] = {}
        self.call_ids: dict[str, bool] = {}
        """Each id in use, and whether its `tool.call` has gone out."""
        self.total_tokens = 0
        self.room = limits.max_conversation_size
        self._limits = limits
        self._account = account
        self._hold: Hold | None = None
        self._paid_to = max(0, self.room - SMALL)  # `room` may fall this far without asking.

    def reserve(self, size: int) -> None:
        """Take room for something that is about to be kept. Raises LimitExceeded."""
        room = self.room - size
        if room < self._paid_to:
            self._pay(room)
        self.room = room

    def _pay(self, room: int) -> None:
        """Charge the budget some way ahead, so that a token need not."""
        if room < 0:
            raise self._limits.exceeded("max_conversation_size")
        paid_to = max(0, room - SMALL)
        self._hold = self._hold or self._account.hold()
        if self._hold:
            self._hold.resize(self._limits.max_conversation_size - paid_to)
        self._paid_to = paid_to

    def restore(self, items: list[Item]) -> None:
        """Begin with the items of a checked history. Raises LimitExceeded."""
        self.reserve(sum(map(weigh, items)))
        for item in items:
            if isinstance(item, ToolCall):
                self.call_ids[self.new_call_id(item.call_id)] = True
        self.items = list(items)

    def withdraw(self) -> None:
        """Take back the input that no reply has followed. A note stands in for a tool's output."""
        notes: list[Item] = []
        while self.items:
            item = self.items[-1]
            if isinstance(item, ToolResult):
                notes.append(ToolResult(item.call_id, _WITHDRAWN, item.is_error))
            elif not (isinstance(item, Message) and item.role == "user"):
                break
            self.room += weigh(self.items.pop())
        self.items += reversed(notes)
        self.room -= sum(map(weigh, notes))

    def clear(self) -> None:
        """Let go of everything now. A session is a cycle, and may wait long for the collector."""
        self.items, self.tools, self.call_ids = [], {}, {}
        if self._hold:
            self._hold.release()

    def update_tools(self, add: Iterable[ToolEntry], remove: Iterable[str]) -> None:
        """Apply all of the change or none. Raises BadUpdate or LimitExceeded."""
        tools, size = dict(self.tools), 0
        for name in dict.fromkeys(remove):
            if name not in tools:
                raise BadUpdate(f"there is no tool {name[:100]!r} to remove")
            size -= weigh(tools.pop(name))
        for spec in filter(None, (entry.spec for entry in add)):
            size += weigh(spec) - (weigh(tools[spec.name]) if spec.name in tools else 0)
            tools[spec.name] = spec
            if len(tools) > self._limits.max_tools:
                raise self._limits.exceeded("max_tools")
        self.reserve(size)
        self.tools = tools

    def new_call_id(self, wanted: str | None) -> str:
        """`wanted` if it is free, else an id that is. Raises LimitExceeded."""
        call_id, number = wanted, len(self.call_ids)
        while not call_id or call_id in self.call_ids:
            number += 1
            call_id = f"call_{number}"
        self.reserve(weigh(call_id) + ITEM_SIZE)
        self.call_ids[call_id] = False
        return call_id
