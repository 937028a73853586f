"""`assistant.chunk` on the wire.

It is the one hot message, so it is read and written through Structs, which msgspec builds about
twice as fast as attrs classes. Users see only the flat `AssistantChunk`.
"""

from collections.abc import Iterable
from typing import Any, Final, Literal

import msgspec

from jac_proto._support.jsontext import check_shape
from jac_proto.errors import LimitExceeded
from jac_proto.limits import Limits
from jac_proto.wire.messages import AssistantChunk

TYPE: Final = "assistant.chunk"
REFUSED = (msgspec.DecodeError, UnicodeError, RecursionError)
"""What msgspec raises for a text that it cannot read."""


class Delta(msgspec.Struct, gc=False, omit_defaults=True):
    """What a chunk adds to the reply."""

    content: str | None = None
    thinking: str | None = None
    tool_calls: list[dict[str, Any]] | None = None


class Chunk(msgspec.Struct, gc=False, omit_defaults=True):
    """A piece of the reply."""

    type: Literal["assistant.chunk"]
    seq: int | None = None
    delta: Delta | None = None


class _TextDelta(Delta):
    tool_calls: None = None


class _TextChunk(Chunk):
    delta: _TextDelta | None = None


_decode = msgspec.json.Decoder(Chunk).decode
_decode_text = msgspec.json.Decoder(_TextChunk).decode
_new = object.__new__
_NOTHING = Delta()


class ChunkReader:
    """The short path: it reads well-formed chunks, and leaves all else to `wire.codec`."""

    __slots__ = ("_limits", "_longest")

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._longest = min(limits.max_message_size // 4, limits.max_json_items)  # Within both.

    def read(self, messages: Iterable[Any]) -> list[AssistantChunk]:
        """The chunks up to the first message that needs a closer look."""
        chunks: list[AssistantChunk] = []
        try:
            for text in messages:
                if type(text) is not str or len(text) > self._longest:
                    break
                if not chunks and TYPE not in text:  # Quicker than a refusal from msgspec.
                    break
                wire = _decode(text)
                delta = wire.delta or _NOTHING
                # Filling the slots here is quicker than `__init__`.
                chunk = _new(AssistantChunk)
                chunk.content = delta.content or ""
                chunk.thinking = delta.thinking or ""
                chunk.tool_calls = calls = delta.tool_calls
                chunk.seq = wire.seq
                chunk.raw = text
                if calls and len(text) > 2 * self._limits.max_json_depth:
                    check_shape(text, self._limits)
                chunks.append(chunk)
        except (*REFUSED, LimitExceeded):
            pass
        return chunks


def read_text_chunk(text: str) -> AssistantChunk | None:
    """The chunk, if it is only text. That builds nothing that needs a limit, however long it is."""
    try:
        return flatten(_decode_text(text), text)
    except REFUSED:
        return None


def flatten(chunk: Chunk, raw: str) -> AssistantChunk:
    """The event for `chunk`."""
    delta = chunk.delta or _NOTHING
    return AssistantChunk(
        delta.content or "", delta.thinking or "", delta.tool_calls, chunk.seq, raw
    )


def fragment(index: int, text: str, name: str | None = None, call_id: str | None = None) -> Delta:
    """A preview of a tool call, in the Chat API form."""
    function = {"arguments": text} if name is None else {"arguments": text, "name": name}
    head = {"id": call_id, "type": "function"} if call_id else {}
    return Delta(tool_calls=[{"index": index, **head, "function": function}])
