"""One turn on the client: its events land here, and add up to its result.

A turn, as a client's application sees it.
"""

from collections import deque
from collections.abc import Callable
from io import StringIO
from typing import Any

from jac_proto._support.surrogates import Mender
from jac_proto.errors import CodedError, JacError
from jac_proto.model import StoredFile, ToolCall, Usage
from jac_proto.session.channel import Channel
from jac_proto.transfer.transfer import Transfer
from jac_proto.wire.codes import PASSING_REASONS, RESTARTING_REASONS
from jac_proto.wire.messages import AssistantChunk, AssistantDone, ErrorMessage, UserMessage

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


_RECORD_SIZE = 512  # Roughly what a result keeps for a call or a file, beyond its text.


class ClientTurn:
    """It waits behind earlier turns, is sent, and fills until the server ends it."""

    def __init__(
        self,
        channel: Channel,
        message: UserMessage,
        text: bytes,
        files: tuple[StoredFile, ...],
        mailbox: Mailbox | None,
    ) -> None:
        # A string for each piece would take up to thirty times `max_output_size`.
        self._text, self._thinking = StringIO(), StringIO()
        self.result = TurnResult(self._text, self._thinking)
        self.message, self.json = message, text
        self.files = files
        self.abandoned = False
        self.has_mailbox = mailbox is not None
        self.whole = True
        """No half of an emoji is waiting, so chunks may go straight to `add_chunks`."""
        self._channel = channel
        self._mailbox = mailbox
        self._menders = Mender(), Mender()
        self._room = channel.limits.max_output_size
        self._taken = 0
        self._by_name: dict[str, list[Transfer]] = {}

    @property
    def settled(self) -> bool:
        """Whether it has failed, or is done and none of its files is still on the way."""
        result = self.result
        return bool(result.error or (result.done and all(t.ended for t in result.transfers)))

    def put(self, event: Any) -> None:
        """Give the application an event of this turn."""
        if self._mailbox:
            self._mailbox.put(event)
        else:
            self._channel.events.append(event)

    def add_chunks(self, chunks: list[AssistantChunk], now: float) -> bool:
        """The short path, for printable chunks. True if that is all there is to do about them."""
        channel, mailbox = self._channel, self._mailbox
        said, size = 0, EVENT_SIZE * len(chunks)
        channel.waiting_since = now
        for chunk in chunks:
            said += self._text.write(chunk.content)
            if chunk.thinking:
                said += self._thinking.write(chunk.thinking)
            size += len(chunk.raw or "")
        self._room -= said
        if mailbox is None:
            channel.events += chunks
        elif mailbox.wanted:
            mailbox.size = size = size + mailbox.size if mailbox.events else size
            mailbox.events.extend(chunks)
        if self._room < 0:
            channel.exceed("max_output_size", now)
            return False
        return size < channel.limits.event_queue_size

    def add_chunk(self, chunk: AssistantChunk, now: float) -> None:
        """Add a chunk that may hold half an emoji."""
        content, thinking = self._menders
        chunk.content, chunk.thinking = content.mend(chunk.content), thinking.mend(chunk.thinking)
        self.whole = not (content.held or thinking.held)
        self.add_chunks([chunk], now)

    def take_text(self) -> str:
        """The text that is new since the last time. Taking it in bulk adds nothing to a token."""
        start, self._taken = self._taken, self._text.tell()
        if start == self._taken:
            return ""
        self._text.seek(start)
        return self._text.read()

    def add_call(self, call: ToolCall, now: float) -> None:
        """Add a tool call."""
        self._release_halves(now)  # The text of a reply comes before its calls.
        if self._mailbox and self._mailbox.on_call:
            self._mailbox.on_call(call)
        self.put(call)
        self.result.tool_calls.append(call)
        self._count(len(call.raw or ""), now)

    def add_file(self, transfer: Transfer, now: float) -> None:
        """Add a file, in place of any earlier attempt at it."""
        transfers = self.result.transfers
        namesakes = self._by_name.setdefault(transfer.name, [])
        if earlier := next(filter(_will_be_retried, namesakes), None):
            transfers.remove(earlier)
        # Only an attempt that is still running, or that will be retried, can be replaced later.
        namesakes[:] = [
            t for t in namesakes if t is not earlier and (_will_be_retried(t) or not t.ended)
        ]
        namesakes.append(transfer)
        transfers.append(transfer)
        self._count(0, now)

    def finish(self, done: AssistantDone, now: float) -> None:
        """End well, unless a file has failed."""
        self._release_halves(now)
        self.put(done)
        self.result.done, self.result.usage = done, done.usage
        for transfer in self.result.transfers:
            if transfer.ended:
                self.judge(transfer)

    def fail(self, error: JacError, now: float, message: object = None) -> None:
        """End with `error`. Its `message` is an event only where no mailbox stands in."""
        self._release_halves(now)
        self.result.error = error
        if message and not self._mailbox:
            self.put(message)

    def time_out(self, now: float) -> None:
        """End because the caller's time for it has run out."""
        error = ErrorMessage("timeout", "the turn did not end within its timeout", "turn")
        self.fail(TurnError(error.code, error.message, self.result), now, error)
        if self._mailbox and self._mailbox.on_timeout:
            self._mailbox.on_timeout()

    def judge(self, transfer: Transfer) -> None:
        """Fail a turn that is done, if this file of it has ended badly and not by our choice."""
        result, error = self.result, transfer.error
        if not result.done or result.error or transfer.file or transfer.declined or not error:
            return
        if not (result.cancelled and error.reason == "interrupted"):
            text = f"the file {transfer.name} did not arrive: {error.detail}"
            code = "file_timeout" if error.reason == "timeout" else error.reason
            result.error = TurnError(code, text, result)
            result.error.__cause__ = error

    def _release_halves(self, now: float) -> None:
        if not self.whole:
            self.whole = True
            content, thinking = self._menders
            self.add_chunks([AssistantChunk(content.rest(), thinking.rest())], now)

    def _count(self, size: int, now: float) -> None:
        self._room -= size + _RECORD_SIZE
        if self._room < 0:
            self._channel.exceed("max_output_size", now)


def _will_be_retried(transfer: Transfer) -> bool:
    reason = transfer.error and transfer.error.reason
    return reason in PASSING_REASONS or bool(transfer.resumed_at and reason in RESTARTING_REASONS)
