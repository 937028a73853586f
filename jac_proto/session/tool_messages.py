"""This library's additions to `tool.call` and `tool.output`.

A call's `more` field says that further calls of the same round follow, and the first call of a
round has the `usage` of the reply that made it. An output's `attachments` carry the images and
files that the tool returned.
"""

import json
from typing import Any

from jac_proto._support.jsontext import as_text, dumps
from jac_proto.model import Image, StoredFile, ToolCall, ToolResult, Usage
from jac_proto.session.attachments import from_tool
from jac_proto.wire.codec import as_fields, encode, read_usage
from jac_proto.wire.messages import ToolOutput


def encode_call(call: ToolCall, more: bool, usage: Usage | None) -> bytes:
    """Return the JSON of `call`, with any `usage`, and marked if `more` calls follow."""
    text = encode(call)
    if usage:
        text = b'%b,"usage":%b}' % (text[:-1], dumps(as_fields(usage)))
    return text[:-1] + b',"more":true}' if more else text


def usage_with(call: ToolCall) -> Usage | None:
    """Return the usage that the server sent with `call`, if any."""
    counts = read_usage(_added(call, "usage"))
    return Usage(**counts) if counts else None


def has_more(call: ToolCall) -> bool:
    """Return whether the server said that `call` is not the last of its round."""
    return _added(call, "more") is True


def _added(call: ToolCall, name: str) -> Any:
    """Return a field that `ToolCall` lacks. The decoder skipped it, so it may be unreadable."""
    try:
        return json.loads(call.raw).get(name) if call.raw and f'"{name}"' in call.raw else None
    except ValueError:
        return None


def attached(output: ToolOutput) -> tuple[Image | StoredFile, ...]:
    """Return the images and files of `output` as a model gets them. Raises Malformed."""
    return tuple(map(from_tool, output.attachments or ()))


def result_of(output: ToolOutput) -> ToolResult:
    """Return `output` as a model gets it. Raises Malformed."""
    text, is_error = as_text(output.output), bool(output.is_error)
    return ToolResult(output.call_id, text, is_error, attached(output))
