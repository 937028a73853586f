"""A response, whole or partial. Items stay plain JSON, so that they can be sent back unchanged."""

from collections.abc import Mapping
from typing import Any, TypeAlias, TypeVar

import attrs
from msgspec import Raw

from jac_proto._support import jsontext
from jac_proto._support.surrogates import mended
from jac_proto.errors import LimitExceeded
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.model import ToolCall, Usage

JSONObject: TypeAlias = dict[str, Any]
T = TypeVar("T")

ECHOED = ("instructions", "tools")
"""The long fields of a request that a stream repeats three times, and that hardly anyone reads."""


def member(value: Any, name: str, kind: type[T]) -> T:
    """A field of a server's JSON object. One that is missing or of another type reads as empty."""
    found = value.get(name) if isinstance(value, dict) else None
    return found if isinstance(found, kind) else kind()


def filled(value: JSONObject, defaults: JSONObject) -> JSONObject:
    """`value`, with a default for each field that is absent or null."""
    return value | {name: each for name, each in defaults.items() if value.get(name) is None}


def whole_number(value: JSONObject, name: str) -> int:
    """A count or an index, whichever way the number is written. Anything else reads as 0."""
    found = value.get(name)
    return int(found) if isinstance(found, int | float) and 0 <= found < 2**63 else 0


def with_echo_decoded(response: JSONObject) -> JSONObject:
    """Decode in place the fields of `response` that its reader has left as `Raw`, and return it."""
    for name in ECHOED:
        if type(raw := response.get(name)) is Raw:
            try:
                response[name] = jsontext.loads(str(raw, "utf-8", "replace"), DEFAULT_LIMITS)
            except (ValueError, LimitExceeded):
                response[name] = None
    return response


def joined_name(namespace: str | None, name: str) -> str:
    """One name for a tool of a namespace, for code that knows tools by name alone."""
    return f"{namespace}__{name}" if namespace else name


@attrs.frozen
class FunctionCall:
    """A `function_call` item. `arguments` is JSON text, which may be cut if not `complete`."""

    call_id: str
    name: str
    arguments: str
    complete: bool = True
    namespace: str | None = None
    """The namespace that holds the tool. `name` alone may be that of another tool."""

    def parse(self, limits: Limits = DEFAULT_LIMITS) -> ToolCall:
        """The call with its arguments decoded. Raises ValueError unless they are an object.

        A `ToolCall` has no namespace, so `delete` in the namespace `crm` is named `crm__delete`.
        """
        try:
            arguments = jsontext.loads(self.arguments.strip() or "{}", limits)
        except LimitExceeded as error:
            raise ValueError(str(error)) from None
        if not isinstance(arguments, dict):
            raise ValueError("expected an object")
        return ToolCall(joined_name(self.namespace, self.name), arguments, self.call_id)


@attrs.frozen
class Response:
    """What the model produced."""

    status: str = "in_progress"
    output: list[JSONObject] = attrs.Factory(list)
    undecoded: JSONObject = attrs.field(
        factory=dict, repr=False, eq=with_echo_decoded, alias="data"
    )
    """`data`, except that its `instructions` and `tools` may still be `msgspec.Raw`."""
    headers: Mapping[str, str] = attrs.field(factory=dict, repr=False, eq=False)
    """The reply's headers, with names in lower case."""
    out_of_tokens: bool = attrs.field(default=False, repr=False)
    """It used all of `max_output_tokens`, and so is `incomplete`, though `data` says otherwise."""

    @property
    def data(self) -> JSONObject:
        """The server's own object, with every field that it sent."""
        return with_echo_decoded(self.undecoded)

    @property
    def id(self) -> str | None:
        """What a later request gives as `previous_response_id`."""
        return member(self.undecoded, "id", str) or None

    @property
    def text(self) -> str:
        """The final answer: the text of the model's messages, without its commentary."""
        return _joined(self._messages(commentary=False), "content", "text")

    @property
    def commentary(self) -> str:
        """What the model said on the way, in messages whose `phase` is `commentary`."""
        return _joined(self._messages(commentary=True), "content", "text", "\n\n")

    @property
    def running(self) -> bool:
        """Whether the server is still at work on it, as on a background response."""
        return self.status in ("queued", "in_progress")

    @property
    def refusal(self) -> str:
        """The model's words in declining to answer, if it did."""
        return _joined(self._of_type("message"), "content", "refusal")

    @property
    def reasoning(self) -> str:
        """The model's raw reasoning, or else its summary of it."""
        items = self._of_type("reasoning")
        return _joined(items, "content", "text") or _joined(items, "summary", "text", "\n\n")

    @property
    def calls(self) -> list[FunctionCall]:
        """The function calls, in order."""
        return [
            FunctionCall(
                member(item, "call_id", str) or member(item, "id", str),
                member(item, "name", str),
                _arguments(item.get("arguments")),
                (item.get("status") or self.status) == "completed",
                jsontext.as_text(item["namespace"]) if item.get("namespace") else None,
            )
            for item in self._of_type("function_call")
        ]

    @property
    def usage(self) -> Usage | None:
        """The token counts, if the server gave any."""
        if not (usage := member(self.undecoded, "usage", dict)):
            return None
        return Usage(
            whole_number(usage, "input_tokens"),
            whole_number(usage, "output_tokens"),
            whole_number(member(usage, "output_tokens_details", dict), "reasoning_tokens"),
        )

    @property
    def cached_tokens(self) -> int:
        """How many of the input tokens the server says that it had cached."""
        details = member(self.undecoded.get("usage"), "input_tokens_details", dict)
        return whole_number(details, "cached_tokens")

    @property
    def incomplete_reason(self) -> str | None:
        """Why an `incomplete` response stopped, such as `max_output_tokens`."""
        if self.out_of_tokens:
            return "max_output_tokens"
        return member(self.undecoded.get("incomplete_details"), "reason", str) or None

    def _of_type(self, item_type: str) -> list[JSONObject]:
        return [item for item in self.output if item.get("type") == item_type]

    def _messages(self, commentary: bool) -> list[JSONObject]:
        return [
            item
            for item in self._of_type("message")
            # A compaction's output holds the user's messages too.
            if item.get("role") not in ("user", "system", "developer")
            and (item.get("phase") == "commentary") == commentary
        ]


def _joined(items: list[JSONObject], parts: str, field: str, between: str = "") -> str:
    texts = [member(part, field, str) for item in items for part in member(item, parts, list)]
    return mended(between.join(filter(None, texts)))


def _arguments(value: Any) -> str:
    # An object in place of the string must not read as "no arguments".
    return "" if value is None else jsontext.as_text(value)
