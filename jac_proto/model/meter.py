"""Counts the tokens of a turn or a response for its access record, even if the model does not.

A model reports its usage at the end, so a reply that is cancelled or cut off has none, although it
has been paid for. Such a reply is estimated at four bytes of UTF-8 to a token, and the record says
so. A client is never sent an estimate.
"""

from collections.abc import Iterable, Sequence

from jac_proto._support.access import AccessRecord
from jac_proto._support.jsontext import dumps, utf8
from jac_proto.errors import ModelError
from jac_proto.model.conversation import Item, Message, ToolCall, ToolResult
from jac_proto.model.output import Usage
from jac_proto.model.request import ModelRequest

_BYTES_PER_TOKEN = 4
_ATTACHMENT_SIZE = 1000 * _BYTES_PER_TOKEN
_INTERRUPTED = ("cancelled", "disconnected", "shutdown", "worker_lost")


class RunningSize:
    """Measures a conversation again and again. Each time, only its new items take any work."""

    __slots__ = ("_items", "_size")

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Let go of the items that have been measured."""
        self._items: Sequence[Item] = ()
        self._size = 0

    def measure(self, items: Sequence[Item]) -> int:
        """Return `size_of(items)`."""
        if items[: len(self._items)] != self._items:
            self.forget()
        self._items, self._size = items, self._size + size_of(items[len(self._items) :])
        return self._size


class Meter:
    """Adds up the replies of one turn or response. The turns of a session share `running_size`."""

    def __init__(self, running_size: RunningSize | None = None) -> None:
        self.model: str | None = None
        """The model that an upstream says has run, if one has said."""
        self._estimate = Usage()
        self._running_size = running_size or RunningSize()

    def estimate(
        self, request: ModelRequest, output_size: int, outcome: str, reported: Usage | None = None
    ) -> None:
        """Count what a reply has not `reported`, given that it has yielded `output_size` bytes.

        One that failed by itself before any output is taken to have cost nothing.
        """
        if output_size or outcome in _INTERRUPTED:
            input_size = 0 if reported and reported.input_tokens else self._input_size(request)
            self._estimate += Usage(_tokens(input_size), _tokens(output_size))

    def fill(self, record: AccessRecord, usage: Usage, offered: Sequence[str]) -> AccessRecord:
        """Return `record` with the reported `usage`, the estimates, and the model that has run.

        `record.model` is the name that the client asked for. It stays only if it is `offered`,
        since the server's one model answers to any name.
        """
        total, asked = usage + self._estimate, record.model
        listed = asked if asked in offered or not offered else offered[0]
        record.model = (self.model or listed or "")[:200] or None
        record.outcome, record.estimated = record.outcome[:200], total != usage
        record.input_tokens, record.output_tokens = total.input_tokens, total.output_tokens
        record.cached_tokens = total.cached_tokens
        return record

    def _input_size(self, request: ModelRequest) -> int:
        try:
            items, tools = request.conversation, request.tools
        except ModelError:  # The request is beyond a limit of the plain form.
            return 0
        context = text_size(request.instructions or "") + (len(dumps(tools)) if tools else 0)
        context += sum(text_size(module.content) for module in request.modules)
        return self._running_size.measure(items) + context


def is_incomplete(reported: Usage | None, outcome: str) -> bool:
    """Whether a reply needs an estimate. Some models report their input first, and output last."""
    return not reported or not (reported.output_tokens or outcome in ("completed", "incomplete"))


def estimate_usage(request: ModelRequest, answer: str = "") -> Usage:
    """Return a rough count of tokens, the same that an access record gets if a model reports none.

    Args:
        request: The request, whose instructions, tools and conversation are the input.
        answer: The text of the reply so far.
    """
    meter = Meter()
    meter.estimate(request, text_size(answer), "cancelled")
    record = meter.fill(AccessRecord("turn", None, ""), Usage(), ())
    return Usage(record.input_tokens, record.output_tokens)


def size_of(items: Iterable[Item]) -> int:
    """Return how many bytes of text these items stand for in a model's context."""
    size = 0
    for item in items:
        if isinstance(item, Message):
            for part in item.content:
                size += text_size(part) if isinstance(part, str) else _ATTACHMENT_SIZE
        elif isinstance(item, ToolResult):
            size += text_size(item.output) + _ATTACHMENT_SIZE * len(item.attachments)
        elif isinstance(item, ToolCall):
            size += len(item.name) + len(dumps(item.arguments))
    return size


def text_size(text: str) -> int:
    """Return the bytes of `text` as UTF-8."""
    return len(text) if text.isascii() else len(utf8(text))


def _tokens(size: int) -> int:
    return -(-size // _BYTES_PER_TOKEN)
