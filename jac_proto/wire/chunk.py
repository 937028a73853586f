"""Reads and writes `assistant.chunk`, the message that carries each token.

Its speed matters more than any other message's, so its shape on the wire is given as msgspec
Structs, which are built about twice as fast as attrs classes. Users see only the flat
`AssistantChunk`.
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
"""The exceptions that msgspec raises for a text that it cannot read."""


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
    """The fast path for a run of well-formed chunks.

    It never reports an error. It stops at any message that it is unsure of, and the caller gives
    that one to `wire.codec.decode`, which would have read the earlier ones in the same way.
    """

    __slots__ = ("_limits", "_longest")

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        # A text this short cannot exceed either limit, even at four bytes to a character.
        self._longest = min(limits.max_message_size // 4, limits.max_json_items)

    def read(self, messages: Iterable[Any]) -> list[AssistantChunk]:
        """Return the leading chunks of `messages`, up to one that needs the full decoder."""
        chunks: list[AssistantChunk] = []
        try:
            for text in messages:
                if type(text) is not str or len(text) > self._longest:
                    break
                # This search is quicker than an exception from msgspec for another message.
                if not chunks and TYPE not in text:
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
    """Return the chunk in `text` if it holds only text, and otherwise None.

    Such a chunk builds no lists or objects, so the limits on JSON need not be checked for it.
    """
    try:
        return flatten(_decode_text(text), text)
    except REFUSED:
        return None


def flatten(chunk: Chunk, raw: str) -> AssistantChunk:
    """Return the event for `chunk`, which was read from the JSON text `raw`."""
    delta = chunk.delta or _NOTHING
    return AssistantChunk(
        delta.content or "", delta.thinking or "", delta.tool_calls, chunk.seq, raw
    )


def fragment(index: int, text: str, name: str | None = None, call_id: str | None = None) -> Delta:
    """Return a piece of a tool call's preview, in the Chat API's form."""
    function = {"arguments": text} if name is None else {"arguments": text, "name": name}
    head = {"id": call_id, "type": "function"} if call_id else {}
    return Delta(tool_calls=[{"index": index, **head, "function": function}])
