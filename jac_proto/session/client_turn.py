"""One turn on the client: the events that the server sends for it, and the result that they make.

`ClientTurn` is what the session fills, and `TurnResult` is what the application sees of it. However
a turn ends, its `ToolRunner` is cancelled in the same step, so no tool starts after its turn.
"""

from io import StringIO
from typing import Any

from jac_proto._support.surrogates import Mender
from jac_proto.errors import CodedError, JacError
from jac_proto.model import Image, StoredFile, ToolCall, Usage
from jac_proto.session.channel import Channel
from jac_proto.session.delivery import ACK_SIZE
from jac_proto.session.mailbox import EVENT_SIZE, Mailbox
from jac_proto.session.tool_messages import usage_with
from jac_proto.tools import Toolbox, ToolRunner
from jac_proto.transfer.transfer import Transfer
from jac_proto.wire.codes import RESTARTING_REASONS, TEMPORARY_REASONS, Code
from jac_proto.wire.messages import (
    AssistantChunk,
    AssistantDone,
    ErrorMessage,
    SessionCompact,
    UserMessage,
)

_RECORD_SIZE = 512  # Roughly the bytes that a result keeps for a call or a file, besides its text.


class TurnResult:
    """What has come of a turn so far. The session makes it, and fills it as events arrive.

    Args:
        text: The buffer to which the session writes the answer.
        thinking: The buffer to which the session writes the thinking.
    """

    def __init__(self, text: StringIO, thinking: StringIO) -> None:
        self.tool_calls: list[ToolCall] = []
        """Each call of the turn as the model wrote it, whether or not its tool ran."""
        self.transfers: list[Transfer] = []
        """A `Transfer` for each file that the model sent, with its `error` if it failed. A file's
        data may arrive after the turn has ended."""
        self.usage = Usage()
        """The tokens that the turn used, once it has ended."""
        self.round_usage: list[Usage] = []
        """The part of `usage` that each round of tools took, and at the end that of the last
        reply. The last `input_tokens` thus tell how large the conversation has become."""
        self.done: AssistantDone | None = None
        """The server's last message for the turn, if the turn reached its end."""
        self.error: JacError | None = None
        """Why the turn failed, or None. The bindings raise it. A turn that is `done` can still
        fail, if one of its files does."""
        self.cancelled = False
        """Whether this client has cancelled the turn, so that its tool calls need no answer."""
        self.request_id: str | None = None
        """The id under which the server logs the turn, or None if it was sent none."""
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
        """The model's answer so far."""
        return self._text.getvalue()

    @property
    def thinking(self) -> str:
        """As much of the model's thinking as the option `expose` let through."""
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
    """A turn, or one of its files, has failed. The session goes on.

    Args:
        code: The server's error code, or a word for a failure that the client found, such as
            `"timeout"`.
        message: What went wrong.
        partial: The turn's result up to the failure.
        model_code: The model's or the upstream's own code, if it gave one.
        status: The HTTP status that it gave.
        retry_after: The seconds that it asked us to wait.
    """

    def __init__(
        self,
        code: int | str,
        message: str,
        partial: TurnResult,
        model_code: str | None = None,
        status: int | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(code, message)
        self.partial = partial
        """The turn's result up to the failure."""
        self.model_code = model_code
        """The model's or the upstream's own code, if it gave one."""
        self.status = status
        """The HTTP status that the model or the upstream gave, such as 429, or None."""
        self.retry_after = retry_after
        """The seconds to wait before asking again, if the model or the upstream has said."""

    @property
    def request_id(self) -> str | None:
        """The id under which the server has logged the turn, if it was sent one."""
        return self.partial.request_id

    @property
    def overflowed(self) -> bool:
        """Whether the conversation is too long for the model or the server, so `compact` helps."""
        too_large = self.code == Code.LIMIT and "max_conversation_size" in self.message
        return too_large or self.model_code == "context_length_exceeded"


class ClientTurn:
    """A turn from `send_message` to its end. `ClientTurns` decides when it is sent and ended."""

    def __init__(
        self,
        channel: Channel,
        message: UserMessage | SessionCompact,
        text: bytes,
        attachments: tuple[Image | StoredFile, ...],
        mailbox: Mailbox | None,
        runner: ToolRunner | None,
    ) -> None:
        # A list of short strings would take up to thirty times the memory of their text.
        self._text, self._thinking = StringIO(), StringIO()
        self.result = TurnResult(self._text, self._thinking)
        self.result.request_id = message.request_id
        self.message, self.json = message, text
        self.attachments = attachments
        self.runner = runner
        self.abandoned = False
        """Whether a later turn may cancel this one instead of waiting for it."""
        self.has_mailbox = mailbox is not None
        self.whole = True
        """False while half of a surrogate pair waits for the next chunk. `add_chunk` joins them."""
        self._channel = channel
        self._mailbox = mailbox
        self._menders = Mender(), Mender()
        self._output_left = channel.limits.max_output_size
        self._text_taken = 0
        self._by_name: dict[str, list[Transfer]] = {}

    @property
    def has_reader(self) -> bool:
        """Whether anyone may yet read this turn's events."""
        return not self._mailbox or self._mailbox.wanted

    @property
    def settled(self) -> bool:
        """Whether the turn has failed, or is done and none of its files is still on the way."""
        result = self.result
        return bool(result.error or (result.done and all(t.ended for t in result.transfers)))

    def put(self, event: Any) -> None:
        """Give the application an event of this turn."""
        if self._mailbox:
            self._mailbox.put(event)
        else:
            self._channel.events.append(event)

    def add_chunks(self, chunks: list[AssistantChunk], now: float) -> bool:
        """Add chunks that hold no lone surrogate. Every token passes through here.

        Return False if a limit has been reached or an ack is due, so that the driver must do more
        than wake the reader. This repeats `put` and `_count`, to save two calls for each token.
        """
        channel, mailbox = self._channel, self._mailbox
        said, size = 0, EVENT_SIZE * len(chunks)
        channel.waiting_since = now
        for chunk in chunks:
            said += self._text.write(chunk.content)
            if chunk.thinking:
                said += self._thinking.write(chunk.thinking)
            size += len(chunk.raw or "")
        self._output_left -= said
        channel.delivery.unacknowledged = unacknowledged = channel.delivery.unacknowledged + size
        if mailbox is None:
            channel.events += chunks
        elif mailbox.wanted:
            mailbox.size = size = size + mailbox.size if mailbox.events else size
            mailbox.events.extend(chunks)
        if self._output_left < 0:
            channel.exceed("max_output_size", now)
            return False
        return size < channel.limits.event_queue_size and unacknowledged < ACK_SIZE

    def add_chunk(self, chunk: AssistantChunk, now: float) -> None:
        """Add a chunk whose text may begin or end in the middle of a surrogate pair."""
        content, thinking = self._menders
        chunk.content, chunk.thinking = content.mend(chunk.content), thinking.mend(chunk.thinking)
        self.whole = not (content.held or thinking.held)
        self._add_uncounted(chunk, now)

    def _add_uncounted(self, chunk: AssistantChunk, now: float) -> None:
        """Add a chunk that the dispatcher has counted for the next ack, or that never arrived."""
        delivery = self._channel.delivery
        unacknowledged = delivery.unacknowledged
        self.add_chunks([chunk], now)
        delivery.unacknowledged = unacknowledged

    def take_text(self) -> str:
        """Return the text that has come since the last call.

        The history copies the answer in this way, so that it costs nothing for each token.
        """
        start, self._text_taken = self._text_taken, self._text.tell()
        if start == self._text_taken:
            return ""
        self._text.seek(start)
        return self._text.read()

    def add_call(self, call: ToolCall, toolbox: Toolbox | None, now: float) -> None:
        """Add a call that the model has made after being shown `toolbox`."""
        self._release_halves(now)  # The text of a reply comes before its calls.
        if usage := usage_with(call):
            self.result.round_usage.append(usage)
            self.put(usage)
        # The runner queues and copies the call first, because a reader could change the event. It
        # declines a call to a bare `ToolSpec`, which the application must answer.
        runner = self.runner
        for_application = runner and toolbox and not runner.add(call, toolbox)
        if for_application and self._mailbox:
            self._mailbox.put_call_to_answer(call)
        else:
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

    def cancel(self) -> None:
        """Mark the turn as cancelled. It stays open until the server ends it."""
        self.result.cancelled = True
        self._stop_tools()

    def finish(self, done: AssistantDone, now: float) -> None:
        """End the turn as a success, unless one of its files has failed."""
        self._stop_tools()
        self._release_halves(now)
        self.put(done)
        self.result.done, self.result.usage = done, done.usage
        self.result.round_usage.append(done.usage - sum(self.result.round_usage, Usage()))
        if done.compacted and isinstance(self.message, SessionCompact):
            self._text.write(done.compacted.summary)
        for transfer in self.result.transfers:
            if transfer.ended:
                self.check_file(transfer)

    def fail(self, error: JacError, now: float, message: object = None) -> None:
        """End the turn with `error`.

        `message` becomes an event, unless there is a mailbox, whose reader looks at the result.
        """
        self._stop_tools()
        self._release_halves(now)
        self.result.error = error
        if message and not self._mailbox:
            self.put(message)

    def time_out(self, now: float) -> None:
        """End the turn because the `timeout` of `send_message` has run out."""
        error = ErrorMessage("timeout", "the turn did not end within its timeout", "turn")
        self.fail(TurnError(error.code, error.message, self.result), now, error)
        if self._mailbox and self._mailbox.on_timeout:
            self._mailbox.on_timeout()

    def check_file(self, transfer: Transfer) -> None:
        """Fail a finished turn if this file has failed, unless we refused or cancelled the file."""
        result, error = self.result, transfer.error
        if not result.done or result.error or transfer.file or transfer.declined or not error:
            return
        if not (result.cancelled and error.reason == "interrupted"):
            text = f"the file {transfer.name} did not arrive: {error.detail}"
            code = "file_timeout" if error.reason == "timeout" else error.reason
            result.error = TurnError(code, text, result)
            result.error.__cause__ = error

    def _stop_tools(self) -> None:
        if self.runner:
            self.runner.cancel()

    def _release_halves(self, now: float) -> None:
        """Stop waiting for the other half of a surrogate pair, and add a replacement character."""
        if not self.whole:
            self.whole = True
            content, thinking = self._menders
            self._add_uncounted(AssistantChunk(content.rest(), thinking.rest()), now)

    def _count(self, size: int, now: float) -> None:
        """Count a call or a file against `max_output_size`."""
        self._output_left -= size + _RECORD_SIZE
        if self._output_left < 0:
            self._channel.exceed("max_output_size", now)


def _will_be_retried(transfer: Transfer) -> bool:
    """Return True if the transfer has failed in a way after which its sender offers it again."""
    reason = transfer.error and transfer.error.reason
    return reason in TEMPORARY_REASONS or bool(transfer.resumed_at and reason in RESTARTING_REASONS)
