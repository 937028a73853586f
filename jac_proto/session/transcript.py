"""A client's copy of the conversation, made from what it has sent and seen.

So it holds no memo and no thinking. A turn only keeps the texts that it has anyway, and they
become items when the history is asked for.
"""

from collections.abc import Iterator, Mapping
from typing import Any, cast

import attrs

from jac_proto.errors import LimitExceeded, LocalProtocolError
from jac_proto.jsontext import dumps_exact, loads
from jac_proto.limits import Limits
from jac_proto.model import ITEM_SIZE, Item, Message, StoredFile, ToolCall, ToolResult, weigh
from jac_proto.session import history
from jac_proto.session.account import NO_ACCOUNT
from jac_proto.session.conversation import SessionMemory, unanswered
from jac_proto.session.tool_messages import has_more, result_of
from jac_proto.transfer.names import safe_name
from jac_proto.wire.codec import Malformed, decode
from jac_proto.wire.codes import Code
from jac_proto.wire.messages import ErrorMessage, ToolOutput


class TurnLog:
    """What one turn has sent and seen."""

    __slots__ = ("answer", "content", "error", "files", "size", "steps")

    def __init__(self, content: str, files: tuple[StoredFile, ...]) -> None:
        self.content = content
        self.files = files
        self.answer = ""
        self.error: ErrorMessage | None = None
        self.steps: list[tuple[int, str] | bytes] = []
        """Each call's JSON, after so much of the answer, and each output's. Users cannot reach in
        and change those."""
        self.size = len(content) + ITEM_SIZE * (2 + len(files))

    def add_call(self, text: str, said: int) -> None:
        """A `tool.call` has come, after `said` characters of the answer."""
        self.steps.append((said, text))
        self.size += len(text) + ITEM_SIZE

    def add_output(self, text: bytes) -> None:
        """A `tool.output` has gone out."""
        self.steps.append(text)
        self.size += len(text) + ITEM_SIZE


class Transcript:
    """The finished turns, within `max_conversation_size`."""

    def __init__(self, limits: Limits) -> None:
        self._owner: str | None = None
        self._limits = limits
        self._conversation = SessionMemory(limits, NO_ACCOUNT)
        self._unread: list[TurnLog] = []
        self._unread_size = 0
        self._overflow: LimitExceeded | None = None

    def restore(self, value: object) -> dict[str, Any]:
        """Start from a history, checked as a server will, and give it in the form to send."""
        limits = self._limits
        try:
            if isinstance(value, Mapping):
                if len(text := dumps_exact(dict(value))) > limits.max_message_size:
                    raise limits.exceeded("max_message_size")
                value = loads(text, limits)  # A copy, which later changes cannot reach.
            items, self._owner = history.read(value, limits)
            self._conversation.restore(items)
        except LimitExceeded as error:
            raise LocalProtocolError(f"the history is too large: {error}") from None
        except ValueError as error:
            raise LocalProtocolError(f"the history is malformed: {error}") from None
        except Malformed as error:
            raise LocalProtocolError(str(error)) from None
        return history.write(items, self._owner)

    def add(self, log: TurnLog) -> None:
        """Keep a turn that has ended."""
        self._unread.append(log)
        self._unread_size += log.size + len(log.answer)
        if self._unread_size > self._conversation.room:
            self._catch_up()

    def withdraw(self) -> None:
        """The model has rejected the input of a turn that we had already given up."""
        self._catch_up()
        self._conversation.withdraw()

    def history(self, running: TurnLog | None, owner: str | None) -> dict[str, Any]:
        """The JSON value, as if the `running` turn were cut off now. Raises LimitExceeded."""
        self._catch_up()
        if self._overflow:
            raise self._overflow
        conversation = self._conversation
        if running:
            conversation = SessionMemory(self._limits, NO_ACCOUNT)
            conversation.restore(self._conversation.items)
            _apply(running, conversation, self._limits)
        return history.write(conversation.items, owner or self._owner)

    def _catch_up(self) -> None:
        unread, self._unread, self._unread_size = self._unread, [], 0
        try:
            for log in () if self._overflow else unread:
                _apply(log, self._conversation, self._limits)
        except LimitExceeded as error:
            self._overflow = error.with_traceback(None)
            self._conversation.clear()  # A history with a hole in it would mislead.


def _apply(log: TurnLog, conversation: SessionMemory, limits: Limits) -> None:
    """Change `conversation` as the turn changed the server's."""
    items, error = list(_items(log, conversation, limits)), log.error
    withdrawn = bool(error and error.withdrawn)
    if withdrawn and isinstance(items[-1], Message) and items[-1].role != "user":
        items.pop()
    elif error and error.code in (Code.LIMIT, Code.NOT_POSSIBLE):
        # Input that the server had no room for would be refused again, with the whole history.
        if len(items) == 1:
            return
        withdrawn = isinstance(items[-1], ToolResult)
    conversation.items += items
    conversation.room -= sum(map(weigh, items))
    if withdrawn:
        conversation.withdraw()
    conversation.reserve(0)


def _items(log: TurnLog, conversation: SessionMemory, limits: Limits) -> Iterator[Item]:
    yield Message("user", (log.content, *map(_as_stored, log.files)))
    said = 0
    for at, calls, results in _rounds(log, limits):
        if at > said:
            yield Message("assistant", (log.answer[said:at],))
            said = at
        ids = [conversation.new_call_id(call.call_id[:1000]) for call in calls]
        for call_id, call in zip(ids, calls, strict=True):
            yield ToolCall(call.name[:1000], call.arguments, call_id)
        for call_id, call in zip(ids, calls, strict=True):
            result = results.get(call.call_id)
            yield attrs.evolve(result, call_id=call_id) if result else unanswered(call_id)
    if rest := log.answer[said:]:
        yield Message("assistant", (rest,))


def _as_stored(file: StoredFile) -> StoredFile:
    mime = file.mime if len(file.mime or "") <= history.LONGEST_MIME else None
    return StoredFile(safe_name(file.name), file.size, file.sha256, mime)


def _rounds(
    log: TurnLog, limits: Limits
) -> list[tuple[int, list[ToolCall], dict[str, ToolResult]]]:
    """Each round: how much had been said before it, its calls and their results."""
    rounds: list[tuple[int, list[ToolCall], dict[str, ToolResult]]] = []
    calls: list[ToolCall] = []
    results: dict[str, ToolResult] = {}
    for step in log.steps:
        if isinstance(step, bytes):
            output = cast(ToolOutput, decode(step.decode(), limits))
            results[output.call_id] = result_of(output)
            continue
        call = cast(ToolCall, decode(step[1], limits))
        answered = len(results) == len(calls) and not (calls and has_more(calls[-1]))
        if answered or call.call_id in results or len(calls) >= limits.max_tools:
            calls, results = [], {}
            rounds.append((step[0], calls, results))
        calls.append(call)
    return rounds
