"""A turn, as a client puts it together."""

from io import StringIO

from jac_proto.errors import CodedError, JacError
from jac_proto.jsontext import join_text
from jac_proto.model import StoredFile, ToolCall, Usage
from jac_proto.transfer.transfer import Transfer
from jac_proto.wire.messages import AssistantChunk, AssistantDone, ErrorMessage


class TurnResult:
    """What has come of a turn so far. It ends with either `done` or `error`."""

    def __init__(self) -> None:
        self.tool_calls: list[ToolCall] = []
        self.transfers: list[Transfer] = []
        """The files that were offered during the turn. Their data may come after its end."""
        self.usage = Usage()
        self.done: AssistantDone | None = None
        self.error: JacError | None = None
        self.last_event: AssistantDone | ErrorMessage | None = None
        """The server's message that ended the turn, if one did."""
        # A string for each piece would take up to thirty times `max_output_size`.
        self._text = StringIO()
        self._thinking = StringIO()
        self._size = 0

    def __repr__(self) -> str:
        return f"<TurnResult {self.finish_reason or self.error or 'open'}: {self.text[:60]!r}>"

    @property
    def ended(self) -> bool:
        """Whether the turn is over."""
        return self.done is not None or self.error is not None

    @property
    def text(self) -> str:
        """The answer."""
        return join_text([self._text.getvalue()])

    @property
    def thinking(self) -> str:
        """As much of the reasoning as the server exposed."""
        return join_text([self._thinking.getvalue()])

    @property
    def finish_reason(self) -> str | None:
        """`stop`, `length`, `content_filter` or `cancelled`, once the turn is done."""
        return self.done.finish_reason if self.done else None

    @property
    def files(self) -> list[StoredFile]:
        """The turn's files that have arrived whole."""
        return [transfer.file for transfer in self.transfers if transfer.file]

    def _add_chunks(self, chunks: list[AssistantChunk]) -> None:
        self._size += self._text.write("".join([chunk.content for chunk in chunks]))
        self._size += self._thinking.write("".join([c.thinking for c in chunks if c.thinking]))


class TurnError(CodedError):
    """The server ended a turn with an `error`. The session goes on; `partial` is what came."""

    def __init__(self, code: int | str, message: str, partial: TurnResult) -> None:
        super().__init__(code, message)
        self.partial = partial
