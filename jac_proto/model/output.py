"""The one check of what a model yields, before either protocol acts on it.

What a model yields.
"""

from __future__ import annotations

import re
from operator import attrgetter
from typing import Any, Literal, Protocol, TypeAlias

import attrs

from jac_proto._support.jsontext import dumps_exact, loads
from jac_proto._support.surrogates import mended
from jac_proto.errors import LocalProtocolError, ModelError
from jac_proto.limits import Limits
from jac_proto.model.conversation import ITEM_SIZE, Memo, RelayedMemo, ToolCall


@attrs.define
class Thinking:
    """A piece of the model's reasoning."""

    text: str


@attrs.define
class ToolCallDelta:
    """A preview of the reply's tool call number `index`. Only a `ToolCall` runs a tool."""

    index: int
    arguments: str = ""
    name: str | None = None
    call_id: str | None = None


@attrs.frozen
class SendFile:
    """A file for the client: a path, bytes or a seekable binary file."""

    source: Any
    name: str | None = None


@attrs.frozen
class Usage:
    """Token counts. `thinking_tokens` is part of `output_tokens`."""

    input_tokens: int = 0
    output_tokens: int = 0
    thinking_tokens: int = 0

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.thinking_tokens + other.thinking_tokens,
        )


@attrs.frozen
class Finish:
    """Says why the reply ended. After `length` or `content_filter` its calls are not run."""

    reason: Literal["stop", "tool_calls", "length", "content_filter"]


class ResponseEvent(Protocol):
    """An event of `jac_proto.responses`, as `Upstream` and the Responses client give them."""

    @property
    def type(self) -> str:
        """Its type on the wire."""

    @property
    def data(self) -> dict[str, Any]:
        """Its JSON."""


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
"""What a model yields. A `str` is a piece of the answer, and a `dict` a Responses event or item."""


_LARGEST_COUNT = 2**53  # Past this, JavaScript reads another number.
_LONGEST_NAME = 1000
_is_type = re.compile(r"[!-~]{1,200}").fullmatch  # It becomes a line of an event stream.
_counts = attrgetter(*attrs.fields_dict(Usage))
_LONGEST_MESSAGE = 10_000
_LONGEST_WAIT = 366 * 86_400


def checked(output: object, limits: Limits) -> Output:
    """`output` in a form that a peer can read, and that later changes to it cannot reach.

    Both words for a whole reply become `stop`. Raises LocalProtocolError or LimitExceeded.
    """
    if isinstance(output, ToolCallDelta) and _is_count(output.index):  # Too many for a `match`.
        text, name, call_id = output.arguments, output.name or None, output.call_id or None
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
        case Usage() if all(map(_is_count, _counts(output))):
            return output
        case Finish("stop" | "tool_calls"):
            return Finish("stop")
        case Finish("length" | "content_filter") | SendFile(_, str() | None):
            return output
    raise LocalProtocolError(f"a model cannot yield {output!r:.200}")


def checked_json(value: dict[str, Any], limits: Limits) -> dict[str, Any]:
    """A copy of a Responses event or item. Raises LocalProtocolError or LimitExceeded."""
    copy: dict[str, Any] = loads(_exact(value, check_type(value)), limits)
    return copy


def check_type(value: dict[str, Any]) -> str:
    """The `type` of a Responses event or item. Raises LocalProtocolError if it cannot be sent."""
    kind = value.get("type")
    if not (isinstance(kind, str) and _is_type(kind)):
        raise LocalProtocolError(f"a Responses event or item cannot have the type {kind!r:.200}")
    return kind


def checked_error(error: str | ModelError) -> ModelError:
    """`error` with only what a peer can read. A field that is of no use is left out."""
    message = mended(str(error)[:_LONGEST_MESSAGE]) or "the model failed"
    if not isinstance(error, ModelError):
        return ModelError(message)
    # A subclass may have skipped our `__init__`.
    status, wait, retry, *words = (
        getattr(error, name, None)
        for name in ("status", "retry_after", "should_retry", "code", "param", "type")
    )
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
