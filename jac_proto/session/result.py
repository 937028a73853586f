"""A turn, as a client's application sees it."""

from collections import deque
from collections.abc import Callable
from io import StringIO
from typing import Any

from jac_proto.errors import CodedError, JacError
from jac_proto.model import StoredFile, ToolCall, Usage
from jac_proto.transfer.transfer import Transfer
from jac_proto.wire.messages import AssistantDone

EVENT_SIZE = 256
"""Roughly what an event takes beyond its JSON."""


def event_size(event: object) -> int:
    """Roughly the memory of an unread event."""
    raw = getattr(event, "raw", None)
    return len(raw) + EVENT_SIZE if raw else 4 * EVENT_SIZE  # A file event holds its transfer.


class Mailbox:
    """Takes one turn's events, in place of the session's `events()`. Pop them from the left."""

    __slots__ = ("events", "on_call", "on_timeout", "size", "wanted")

    def __init__(self) -> None:
        self.events: deque[Any] = deque()
        self.size = 0
        """What has come since it was last empty, so no less than what is unread."""
        self.wanted = True
        """Set it to False when nobody will read on. The turn's result still fills."""
        self.on_call: Callable[[ToolCall], None] | None = None
        """Called with each tool call before it becomes an event, which a reader could change."""
        self.on_timeout: Callable[[], None] | None = None
        """Called if the turn runs out of time, which it can do while it waits behind others."""

    def put(self, event: object) -> None:
        """Add an event."""
        if self.wanted:
            self.size = (self.size if self.events else 0) + event_size(event)
            self.events.append(event)

    def recount(self) -> int:
        """Make `size` that of the unread events alone, and return it."""
        self.size = sum(map(event_size, self.events.copy()))
        return self.size


class TurnResult:
    """What has come of a turn so far."""

    def __init__(self, text: StringIO, thinking: StringIO) -> None:
        self.tool_calls: list[ToolCall] = []
        self.transfers: list[Transfer] = []
        """Every file of the turn, arrived or not. Their data may come after its end."""
        self.usage = Usage()
        self.done: AssistantDone | None = None
        self.error: JacError | None = None
        """Why the turn failed. One that is `done` can still fail, if one of its files does."""
        self.cancelled = False
        """It was given up here, so its tool calls need no answer."""
        self._text = text
        self._thinking = thinking

    def __repr__(self) -> str:
        return f"<TurnResult {self.error or self.finish_reason or 'open'}: {self.text[:60]!r}>"

    @property
    def ended(self) -> bool:
        """Whether the turn is over, though its files may still be on their way."""
        return self.done is not None or self.error is not None

    @property
    def text(self) -> str:
        """The answer."""
        return self._text.getvalue()

    @property
    def thinking(self) -> str:
        """As much of the reasoning as the server exposed."""
        return self._thinking.getvalue()

    @property
    def finish_reason(self) -> str | None:
        """`stop`, `length`, `content_filter` or `cancelled`, once the turn is done."""
        return self.done.finish_reason if self.done else None

    @property
    def files(self) -> list[StoredFile]:
        """The turn's files that have arrived whole."""
        return [transfer.file for transfer in self.transfers if transfer.file]


class TurnError(CodedError):
    """A turn, or one of its files, has failed. The session goes on; `partial` is what came.

    `model_code` is the model's or the upstream's own code, if it gave one.
    """

    def __init__(
        self, code: int | str, message: str, partial: TurnResult, model_code: str | None = None
    ) -> None:
        super().__init__(code, message)
        self.partial = partial
        self.model_code = model_code
