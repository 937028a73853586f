"""One turn on the client: its events land here, and add up to its result."""

from io import StringIO
from typing import Any

from jac_proto.errors import JacError
from jac_proto.mending import Mender
from jac_proto.model import StoredFile, ToolCall
from jac_proto.session.channel import Channel
from jac_proto.session.result import EVENT_SIZE, Mailbox, TurnError, TurnResult
from jac_proto.transfer.transfer import Transfer
from jac_proto.wire.codes import PASSING_REASONS, RESTARTING_REASONS
from jac_proto.wire.messages import AssistantChunk, AssistantDone, ErrorMessage, UserMessage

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
