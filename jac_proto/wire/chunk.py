"""`assistant.chunk` on the wire.

It is the one hot message, so it is read and written through Structs, which msgspec builds about
twice as fast as attrs classes. Users see only the flat `AssistantChunk`.
"""

from typing import Any

import msgspec

from jac_proto.jsontext import dumps
from jac_proto.model import ToolCallDelta
from jac_proto.wire.messages import AssistantChunk

TYPE = "assistant.chunk"


class Delta(msgspec.Struct, gc=False, omit_defaults=True):
    """What a chunk adds to the reply."""

    content: str | None = None
    thinking: str | None = None
    tool_calls: list[dict[str, Any]] | None = None


class Chunk(msgspec.Struct, gc=False, omit_defaults=True):
    """A piece of the reply."""

    type: str
    seq: int | None = None
    delta: Delta | None = None


class _PlainDelta(msgspec.Struct, gc=False):
    content: str | None = ""
    thinking: str | None = ""
    tool_calls: None = None


class _Plain(msgspec.Struct, gc=False):
    """Fits any message but a chunk with tool calls, and builds nothing that needs a limit."""

    type: str
    seq: int | None = None
    delta: _PlainDelta = msgspec.field(default_factory=_PlainDelta)


glance = msgspec.json.Decoder(_Plain).decode
"""Reads any message's `type` and, in the same pass, all of a chunk of text or thinking."""


def flatten(chunk: Chunk, raw: str) -> AssistantChunk:
    """The event for `chunk`."""
    delta = chunk.delta or Delta()
    return AssistantChunk(
        delta.content or "", delta.thinking or "", delta.tool_calls, chunk.seq, raw
    )


def encode_chunk(seq: int | None, delta: Delta) -> bytes:
    """The JSON of a chunk."""
    return dumps(Chunk(TYPE, seq, delta))


def fragment(delta: ToolCallDelta, call_id: str | None) -> Delta:
    """A preview of a tool call, in the Chat API form."""
    function = {"arguments": delta.arguments}
    if delta.name is not None:
        function["name"] = delta.name
    head = {"id": call_id, "type": "function"} if call_id else {}
    return Delta(tool_calls=[{"index": delta.index, **head, "function": function}])
