"""The one builder of a JAC conversation: for a server's model, and for a client's history.

Each side tells its `Conversation` what it has sent and received, and only this module decides
what becomes an item, in which order, and what it weighs. So once a turn has ended on both sides,
they hold the same items, and a model sees the same after `connect(history=...)` as it would have
seen live. The server also has the memos, which divide the text around them, and a gateway's
broken calls, which only repeat a memo. The client is never sent those.

A turn is the user's message, and then replies with a round of tool results between each two:

    ask -> say, add, add_call -> start_round -> answer -> end_round -> say ... -> end_turn

A reply's text stands before its calls, because that is the order on the wire. The latest reply
and round stay out of `items` until it is known how they end. `items` is therefore always a
conversation that a model accepts, apart from the open round's results. One other object edits
it: on a server, `UploadLookups` in `session.uploads` fills in the files that a client names.

`room` is the one size counter. It is `max_conversation_size` less the weight of all that is kept.
"""

import math
from collections.abc import Iterable
from io import StringIO

from jac_proto._support.budget import SMALL, Hold
from jac_proto._support.surrogates import mended
from jac_proto.errors import JacError
from jac_proto.limits import Limits
from jac_proto.model import ITEM_SIZE, Item, Message, ToolCall, ToolResult, ToolSpec, weigh
from jac_proto.model.meter import RunningSize
from jac_proto.model.summary import INTRODUCTION
from jac_proto.session.account import Account
from jac_proto.wire.codes import Code
from jac_proto.wire.messages import Compacted, ErrorMessage, ToolEntry

# Models expect a result for every call, so these notes stand in for the missing ones.
_UNANSWERED = "the turn ended before this call was answered; its tool may or may not have run"
_WITHDRAWN = "The tool ran, but its output was withdrawn because the model could not take it."
_REFUSED = "The outputs of these calls were withdrawn because the server had no room for them."
_REFUSALS = Code.LIMIT, Code.NOT_POSSIBLE


class BadUpdate(JacError):
    """A `tool.update` that cannot be applied."""


class Conversation:
    """The items, tools and call ids of one session.

    With a server's `account`, whatever adds to it raises LimitExceeded if there is no room. A
    client has none, and its `room` may fall below zero, since the server may yet refuse the input.
    """

    def __init__(self, limits: Limits, account: Account | None = None) -> None:
        self.items: list[Item] = []
        self.calls: tuple[ToolCall, ...] = ()
        """The calls of the open reply, which have yet to go out."""
        self.round: dict[str, ToolResult | None] = {}
        """The calls that have gone out, each with its result once that has come."""
        self.tools: dict[str, ToolSpec] = {}
        self.call_ids: dict[str, bool] = {}
        """Each id in use, and whether its `tool.call` has gone out."""
        self.total_tokens = 0
        self.running_size = RunningSize()
        """For a server's estimates of usage. It must not keep alive the items that are removed."""
        self.has_memo = False
        """Whether a server has told its client that the model keeps a memo of its own."""
        self.room = limits.max_conversation_size
        self._limits = limits
        self._account = account
        self._reservation: Hold | None = None
        # `room` may fall to this value before the budget is charged again.
        self._reserved_to = max(0, self.room - SMALL) if account else -math.inf
        # The open reply consists of these three parts, in this order.
        self._reply: list[Item] = []
        self._text: StringIO | None = None  # A list of tokens would take many times their size.
        self._after_text: list[Item] = []

    def so_far(self) -> list[Item]:
        """Return the items that there would be if the turn were cut off now."""
        return [*self.items, *self._results(), *self._reply, *self._text_item()]

    def reply_so_far(self) -> list[Item]:
        """Return the open reply's text and calls."""
        return [*self._reply, *self._text_item(), *self.calls]

    # A turn

    def ask(self, message: Message) -> None:
        """Begin a turn with the user's message."""
        self.reserve(weigh(message))
        self.items.append(message)

    def say(self, text: str) -> None:
        """Add a piece of the reply's text, which must not be empty."""
        room = self.room - len(text)  # This is `reserve`, without the cost of a call per token.
        if room < self._reserved_to:
            self._grow_reservation(room)
        self.room = room
        if self._text is None:
            self._text = StringIO()
        self._text.write(text)

    def add(self, item: Item, with_calls: bool = False) -> None:
        """Add an item to the reply.

        The reply's calls must stand after all of its text. So an item that belongs `with_calls`,
        and every item after that one, is kept behind any text that is still to come.
        """
        self.reserve(weigh(item))
        if with_calls or self._after_text:
            self._after_text.append(item)
        else:
            self._end_text()
            self._reply.append(item)

    def add_call(self, call: ToolCall) -> None:
        """Add a call to the reply. Its id must come from `new_call_id`."""
        self.add(call, with_calls=True)
        self.calls += (call,)

    def end_reply(self) -> None:
        """End a reply whose calls will not go out. Another reply may carry on from it."""
        self._end_text()
        if self._after_text:
            unsent = set(map(id, self.calls))
            self._reply += [item for item in self._after_text if id(item) not in unsent]
            self._recount(self.calls, ())
            self._after_text, self.calls = [], ()

    def start_round(self) -> None:
        """End a reply whose calls go out. If a round is open, they join it.

        Another server may send text between a round's calls. That text follows the results.
        """
        if not self.round:
            self._end_text()
        self.items += self._reply + self._after_text
        for call in self.calls:
            self.round[call.call_id], self.call_ids[call.call_id] = None, True
        self._reply, self._after_text, self.calls = [], [], ()

    def answer(self, result: ToolResult) -> None:
        """Take the result of a call in the round."""
        self.reserve(weigh(result))
        self.round[result.call_id] = result

    def end_round(self) -> None:
        """Keep the round's results, in the order of its calls."""
        if self.round:
            results = self._results()
            self._recount((), [result for result in results if not self.round[result.call_id]])
            self.items += results
            self.round = {}

    def end_turn(self, error: ErrorMessage | None = None) -> None:
        """Keep what the turn has come to, unless its `error` takes back the latest input.

        Input that the model has rejected, or that the server has refused, would fail again in
        every later turn or session. An error 4903 or 4904 straight after some input is such a
        refusal, unless its `withdrawn` is false.
        """
        self.end_reply()
        reply, self._reply = self._reply, []
        if error:
            self.running_size.forget()
        if error and error.withdrawn:
            self._recount(reply, ())
            self.end_round()
            return self._withdraw()
        if error and error.withdrawn is None and error.code in _REFUSALS and not reply:
            self._refuse()
        self.end_round()
        self.items += reply

    def _text_item(self) -> list[Item]:
        return [Message("assistant", (mended(self._text.getvalue()),))] if self._text else []

    def _end_text(self) -> None:
        if self._text:
            said = self._text_item()
            self.room += self._text.tell() - weigh(said[0])
            self._reply += said
            self._text = None

    def _results(self) -> list[ToolResult]:
        return [
            result or ToolResult(call_id, _UNANSWERED, True)
            for call_id, result in self.round.items()
        ]

    def _refuse(self) -> None:
        """Take back the input that the server refused: the user's message, or a round's outputs.

        All outputs of the round go, because a client cannot tell which of them the server kept.
        """
        if self.round:
            notes = {call_id: ToolResult(call_id, _REFUSED, True) for call_id in self.round}
            self._recount(filter(None, self.round.values()), notes.values())
            self.round.update(notes)
        else:
            self._recount(self.items[-1:], ())
            del self.items[-1:]

    def _withdraw(self) -> None:
        """Take back all the input since the last text or call that the client was sent."""
        taken: list[Item] = []
        while self.items and not self._is_reply(self.items[-1]):
            taken.append(self.items.pop())
        kept: list[Item] = []
        for item in reversed(taken):
            if isinstance(item, Message):
                break
            if isinstance(item, ToolResult) and self._is_output(item):
                item = ToolResult(item.call_id, _WITHDRAWN, item.is_error)
            kept.append(item)
        self._recount(taken, kept)
        self.items += kept

    def _is_reply(self, item: Item) -> bool:
        if isinstance(item, ToolCall):
            return self.call_ids.get(item.call_id, False)
        # A summary stands for replies too, and to withdraw it would lose the whole conversation.
        return isinstance(item, Message) and (item.role != "user" or _is_summary(item, self.items))

    def _is_output(self, result: ToolResult) -> bool:
        sent = self.call_ids.get(result.call_id, False)
        return sent and result.output not in (_UNANSWERED, _REFUSED)

    # Its size

    def _recount(self, old: Iterable[Item], new: Iterable[Item]) -> None:
        """Count `new` in place of `old`. It never raises, since a turn must be able to end."""
        self.room += sum(map(weigh, old)) - sum(map(weigh, new))

    def reserve(self, size: int) -> None:
        """Take room for something that is about to be kept. Raises LimitExceeded."""
        room = self.room - size
        if room < self._reserved_to:
            self._grow_reservation(room)
        self.room = room

    def _grow_reservation(self, room: int) -> None:
        """Charge the budget for `room` and somewhat more, so that most tokens need no charge."""
        if room < 0:
            raise self._limits.exceeded("max_conversation_size")
        reserved_to = max(0, room - SMALL)
        if self._account and not self._reservation:
            self._reservation = self._account.new_reservation()
        if self._reservation:
            self._reservation.resize(self._limits.max_conversation_size - reserved_to)
        self._reserved_to = reserved_to

    # The session

    def restore(self, items: list[Item]) -> None:
        """Begin with the items of a checked history. Raises LimitExceeded."""
        self.reserve(sum(map(weigh, items)))
        for item in items:
            if isinstance(item, ToolCall):
                self.call_ids[self.new_call_id(item.call_id)] = True
        self.items = list(items)

    def compact(self, compacted: Compacted) -> None:
        """Put a summary in the place of the older items, between turns. Raises LimitExceeded."""
        end = latest_turn(self.items) if compacted.kept_turns else len(self.items)
        summary = Message("user", (INTRODUCTION + compacted.summary,))
        self.reserve(weigh(summary) - sum(map(weigh, self.items[:end])))
        self.items[:end] = [summary]
        self.running_size.forget()
        # A server keeps the latest ids taken, since its client may still hold such a call.
        kept = {item.call_id for item in self.items if isinstance(item, ToolCall)}
        for call_id in list(self.call_ids)[: -self._limits.max_tools if self._account else None]:
            if call_id not in kept:
                del self.call_ids[call_id]
                self.room += weigh(call_id) + ITEM_SIZE
        if self._reservation and self.room - SMALL > self._reserved_to:
            self._grow_reservation(self.room)  # Here it shrinks.

    def release(self) -> None:
        """Free everything now. A closed session is a reference cycle, and is collected late."""
        self.items, self.round, self.tools, self.call_ids = [], {}, {}, {}
        self._reply, self._text, self._after_text, self.calls = [], None, [], ()
        self.running_size.forget()
        if self._reservation:
            self._reservation.release()

    def update_tools(self, add: Iterable[ToolEntry], remove: Iterable[str]) -> None:
        """Apply a change of tools whole, or not at all. Raises BadUpdate or LimitExceeded."""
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
        """Claim and return `wanted`, or a fresh id if that is taken. Raises LimitExceeded."""
        call_id, number = wanted, len(self.call_ids)
        while not call_id or call_id in self.call_ids:
            number += 1
            call_id = f"call_{number}"
        self.reserve(weigh(call_id) + ITEM_SIZE)
        self.call_ids[call_id] = False
        return call_id


def latest_turn(items: list[Item]) -> int:
    """Return the position of the user's latest message, or 0 if there is none."""
    for position in reversed(range(len(items))):
        if isinstance(item := items[position], Message) and item.role == "user":
            return position
    return 0


def _is_summary(message: Message, items: list[Item]) -> bool:
    return message is items[0] and message.text.startswith(INTRODUCTION)
