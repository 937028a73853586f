"""The values that a model yields, and the check that they pass before either protocol uses them.

A model is the user's code, so it may yield anything, and may change a value after yielding it. The
check returns a copy that a peer can read, or refuses the value with an error that names it.
"""

from __future__ import annotations

import re
from typing import Any, Literal, Protocol, TypeAlias

import attrs

from jac_proto._support.jsontext import dumps_exact, loads
from jac_proto._support.surrogates import mended
from jac_proto.errors import LocalProtocolError, ModelError
from jac_proto.limits import Limits
from jac_proto.model.conversation import ITEM_SIZE, Memo, RelayedMemo, ToolCall

_LARGEST_COUNT = 2**53  # JavaScript cannot read a larger integer exactly.
_LONGEST_NAME = 1000
_LONGEST_MESSAGE = 10_000
_LONGEST_WAIT = 366 * 86_400

# A type becomes a line of an event stream, so it must be short, printable ASCII.
_is_type = re.compile(r"[!-~]{1,200}").fullmatch


@attrs.define
class Thinking:
    """A model yields this for a piece of its reasoning."""

    text: str
    """The piece of text."""


@attrs.define
class ToolCallDelta:
    """A piece of a tool call that is still being written.

    It is only a preview for the client. Only a `ToolCall` runs a tool.
    """

    index: int
    """Which of the reply's calls this is a piece of, counted from 0."""
    arguments: str = ""
    """The next piece of the JSON text of the call's arguments."""
    name: str | None = None
    """The name of the tool, which usually comes only with a call's first piece."""
    call_id: str | None = None
    """The id of the call, if it is known already."""


@attrs.frozen
class SendFile:
    """A file to send, with its name.

    A model yields one to offer the client a file, if `ModelRequest.takes_files` is true.
    """

    source: Any
    """A path, bytes or a seekable binary file."""
    name: str | None = None
    """The name to offer it under. Bytes need one, and a path gives its own by default."""


@attrs.frozen
class Usage:
    """Token counts.

    The counts that a model yields are added up, as `+` does. If it yields none, usage is zero.
    """

    input_tokens: int = 0
    """The tokens that the model read."""
    output_tokens: int = 0
    """The tokens that the model wrote, including its thinking."""
    thinking_tokens: int = 0
    """The part of `output_tokens` that was thinking."""
    cached_tokens: int = 0
    """The part of `input_tokens` that the model had cached."""

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.thinking_tokens + other.thinking_tokens,
            self.cached_tokens + other.cached_tokens,
        )

    def __sub__(self, other: Usage) -> Usage:
        return Usage(
            max(0, self.input_tokens - other.input_tokens),
            max(0, self.output_tokens - other.output_tokens),
            max(0, self.thinking_tokens - other.thinking_tokens),
            max(0, self.cached_tokens - other.cached_tokens),
        )


@attrs.frozen
class Finish:
    """A model yields this to say why its reply ended."""

    reason: Literal["stop", "tool_calls", "length", "content_filter"]
    """`stop` and `tool_calls` both mean a whole reply.

    After `length` or `content_filter`, the reply's tool calls are not run.
    """


class ResponseEvent(Protocol):
    """An event of `jac_proto.responses`, as `Upstream` and the Responses client give them."""

    @property
    def type(self) -> str:
        """The event's type on the wire, such as `response.output_text.delta`."""

    @property
    def data(self) -> dict[str, Any]:
        """The event's JSON object."""


Output: TypeAlias = (
    str
    | Thinking
    | ToolCallDelta
    | ToolCall
    | SendFile
    | Memo
    | Usage
    | Finish
    | ResponseEvent
    | dict[str, Any]
)
"""Anything that a model may yield.

A `str` is a piece of the answer, and a `dict` is a Responses event or item. A reply may be as large
as `max_output_size` or `max_conversation_size`, whichever is less.
"""


def checked(output: object, limits: Limits) -> Output:
    """Return `output` in a form that a peer can read, and that the model can no longer change.

    `Finish("tool_calls")` becomes `Finish("stop")`. Raises LocalProtocolError or LimitExceeded.
    """
    # Previews come once for each token, and `match` would be too slow for them.
    if isinstance(output, ToolCallDelta) and _is_count(output.index):
        text, name, call_id = output.arguments, output.name or None, output.call_id or None
        # `str.__str__` gives a plain string even for a subclass, which msgspec would refuse.
        if isinstance(text, str) and _is_name(name or "") and _is_name(call_id or ""):
            return ToolCallDelta(output.index, str.__str__(text), name, call_id)
    match output:
        case str():
            return str.__str__(output)
        case Thinking(str() as text):
            return Thinking(str.__str__(text))
        case ToolCall(name, dict() as given, call_id) if _is_name(name) and _is_name(call_id):
            data = _exact(output, f"the arguments for {name}")
            if len(data) + ITEM_SIZE > limits.max_message_size:
                raise limits.exceeded("max_message_size")
            return ToolCall(name, loads(data, limits)["arguments"] if given else {}, call_id)
        case RelayedMemo():  # Its items are already checked copies.
            return output
        case Memo(dict() as data):
            return Memo(loads(_exact(data, "a Memo"), limits))
        case Usage(a, b, c, d) if all(map(_is_count, (a, b, c, d))):
            return output
        case Finish("stop" | "tool_calls"):
            return Finish("stop")
        case Finish("length" | "content_filter") | SendFile(_, str() | None):
            return output
    raise LocalProtocolError(f"a model cannot yield {output!r:.200}")


def checked_json(value: dict[str, Any], limits: Limits) -> dict[str, Any]:
    """Return a copy of a Responses event or item. Raises LocalProtocolError or LimitExceeded."""
    copy: dict[str, Any] = loads(_exact(value, check_type(value)), limits)
    return copy


def check_type(value: dict[str, Any]) -> str:
    """Return the `type` of a Responses event or item. Raises LocalProtocolError for a bad one."""
    kind = value.get("type")
    if not (isinstance(kind, str) and _is_type(kind)):
        raise LocalProtocolError(f"a Responses event or item cannot have the type {kind!r:.200}")
    return kind


def checked_error(error: str | ModelError) -> ModelError:
    """Return a copy of `error` that a peer can read. A field with an unusable value is None."""
    message = mended(str(error)[:_LONGEST_MESSAGE]) or "the model failed"
    if not isinstance(error, ModelError):
        return ModelError(message)
    status, wait, retry = error.status, error.retry_after, error.should_retry
    words = error.code, error.param, error.type
    code, param, kind = (
        mended(str(word)[:_LONGEST_NAME]) if isinstance(word, str | int) else None for word in words
    )
    return ModelError(
        message,
        status=int(status) if isinstance(status, int) and 400 <= status <= 599 else None,
        code=code,
        param=param,
        type=kind,
        retry_after=wait if isinstance(wait, int | float) and 0 <= wait <= _LONGEST_WAIT else None,
        should_retry=retry if isinstance(retry, bool) else None,
    )


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value <= _LARGEST_COUNT


def _is_name(value: object) -> bool:
    return type(value) is str and len(value) <= _LONGEST_NAME


def _exact(value: object, what: str) -> bytes:
    try:
        return dumps_exact(value)
    except ValueError as error:
        raise LocalProtocolError(f"{what}: {error}") from None
