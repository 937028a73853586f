"""Decides what a model is asked when a JAC client has its conversation compacted.

The model first gets the conversation as it is, with the request for a summary at its end. If it
rejects that, as it does when its context has overflowed, the conversation becomes a plain
transcript. That can be cut anywhere, even inside one huge tool output. Each part goes to the model
with the summary so far, and the parts are halved until it takes them.

Nothing here changes the conversation, so a compaction that fails or is cancelled leaves no trace.
"""

from itertools import accumulate

from jac_proto._support.jsontext import as_text
from jac_proto.model import Image, Item, Message, StoredFile, ToolCall, ToolResult
from jac_proto.model.summary import INTRODUCTION, PROMPT
from jac_proto.session.conversation import latest_turn

# The latest turn is kept only if it is at most this share of the whole. The rest has then fitted
# the model's context, so the turn leaves at least two thirds of that free.
_KEPT_SHARE = 1 / 4
_ATTACHMENT_LENGTH = 4000  # An image or a file counts as this many characters.
_SHORTEST_PART = 128
_TRANSCRIPT = "This is the next part of a transcript of the conversation:\n\n"


class Summarizer:
    """Gives the conversation for each run of the model, until `summary` covers all that goes."""

    def __init__(self, items: list[Item]) -> None:
        start = latest_turn(items)
        latest = sum(map(_length, items[start:]))
        # The running total only grows, so counting can stop as soon as it is large enough.
        small = any(latest <= _KEPT_SHARE * total for total in accumulate(map(_length, items)))
        self.kept_turns = int(small)
        self.summary = ""
        self._items = items
        self._older = items[:start] if small else items
        self._transcript = ""
        self._position = self._part_size = 0

    def conversation(self) -> tuple[Item, ...]:
        """Return what to give the model next."""
        if not self._transcript:
            return (*self._older, PROMPT)
        part = self._transcript[self._position : self._position + self._part_size]
        so_far = [Message("user", (INTRODUCTION + self.summary,))] if self.summary else []
        return (*so_far, Message("user", (_TRANSCRIPT + part,)), PROMPT)

    def take(self, summary: str) -> bool:
        """Take the model's answer, and return True if no part is left."""
        self.summary = summary
        self._position += self._part_size
        return self._position >= len(self._transcript)

    def shrink(self) -> bool:
        """Prepare a shorter request after a rejection. Return False if that is of no use."""
        if not self._transcript:
            self._transcript = "\n\n".join(filter(None, map(_as_text, self._items)))
            self._part_size, self.kept_turns = len(self._transcript), 0
        elif self._part_size <= _SHORTEST_PART:
            return False
        self._part_size = (min(self._part_size, len(self._transcript) - self._position) + 1) // 2
        return True


def _length(item: Item) -> int:
    """Return roughly how much of a model's context an item takes, in characters."""
    parts = item.content if isinstance(item, Message) else getattr(item, "attachments", ())
    return len(_as_text(item)) + _ATTACHMENT_LENGTH * sum(type(part) is not str for part in parts)


def _as_text(item: Item) -> str:
    """Return an item as a paragraph of the transcript. A memo means nothing there."""
    match item:
        case Message(role, content):
            return f"{role}: {' '.join(map(_part_as_text, content))}"
        case ToolCall(name, arguments, call_id):
            return f"assistant, in the tool call {call_id}: {name} {as_text(arguments)}"
        case ToolResult(call_id, output, is_error, attachments):
            text = " ".join(map(_part_as_text, (output, *attachments)))
            return f"the {'error' if is_error else 'result'} of {call_id}: {text}"
    return ""


def _part_as_text(part: str | Image | StoredFile) -> str:
    if isinstance(part, str):
        return part
    return "[an image]" if isinstance(part, Image) else f"[the file {part.name}]"
