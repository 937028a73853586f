"""A response, whole or partial. Items stay plain JSON, so that they can be sent back unchanged."""

from typing import Any, TypeAlias, TypeVar

import attrs

from jac_proto import jsontext
from jac_proto.errors import LimitExceeded
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.model import ToolCall, Usage

JSONObject: TypeAlias = dict[str, Any]
T = TypeVar("T")


def member(value: Any, name: str, kind: type[T]) -> T:
    """A field of a server's JSON object. One that is missing or of another type reads as empty."""
    found = value.get(name) if isinstance(value, dict) else None
    return found if isinstance(found, kind) else kind()


def whole_number(value: JSONObject, name: str) -> int:
    """A count or an index, whichever way the number is written. Anything else reads as 0."""
    found = value.get(name)
    return int(found) if isinstance(found, int | float) and 0 <= found < 2**63 else 0


@attrs.frozen
class FunctionCall:
    """A `function_call` item. `arguments` is JSON text, which may be cut if not `complete`."""

    call_id: str
    name: str
    arguments: str
    complete: bool = True

    def parse(self, limits: Limits = DEFAULT_LIMITS) -> ToolCall:
        """The call with its arguments decoded. Raises ValueError unless they are an object."""
        try:
            arguments = jsontext.loads(self.arguments.strip() or "{}", limits)
        except LimitExceeded as error:
            raise ValueError(str(error)) from None
        if not isinstance(arguments, dict):
            raise ValueError("expected an object")
        return ToolCall(self.name, arguments, self.call_id)


@attrs.frozen
class Response:
    """What the model produced. `data` is the server's own object, with every field it sent."""

    status: str = "in_progress"
    output: list[JSONObject] = attrs.Factory(list)
    data: JSONObject = attrs.field(factory=dict, repr=False)

    @property
    def id(self) -> str | None:
        """What a later request gives as `previous_response_id`."""
        return member(self.data, "id", str) or None

    @property
    def text(self) -> str:
        """The answer: all the text of all the messages."""
        return self._joined("message", "content", "text")

    @property
    def refusal(self) -> str:
        """The model's words in declining to answer, if it did."""
        return self._joined("message", "content", "refusal")

    @property
    def reasoning(self) -> str:
        """The model's raw reasoning, or else its summary of it."""
        raw = self._joined("reasoning", "content", "text")
        return raw or self._joined("reasoning", "summary", "text", "\n\n")

    @property
    def calls(self) -> list[FunctionCall]:
        """The function calls, in order."""
        return [
            FunctionCall(
                member(item, "call_id", str) or member(item, "id", str),
                member(item, "name", str),
                _arguments(item.get("arguments")),
                (item.get("status") or self.status) == "completed",
            )
            for item in self.output
            if item.get("type") == "function_call"
        ]

    @property
    def usage(self) -> Usage | None:
        """The token counts, if the server gave any."""
        if not (usage := member(self.data, "usage", dict)):
            return None
        return Usage(
            whole_number(usage, "input_tokens"),
            whole_number(usage, "output_tokens"),
            whole_number(member(usage, "output_tokens_details", dict), "reasoning_tokens"),
        )

    @property
    def incomplete_reason(self) -> str | None:
        """Why an `incomplete` response stopped, such as `max_output_tokens`."""
        return member(self.data.get("incomplete_details"), "reason", str) or None

    def _joined(self, item_type: str, parts: str, field: str, between: str = "") -> str:
        texts = [
            member(part, field, str)
            for item in self.output
            if item.get("type") == item_type
            for part in member(item, parts, list)
        ]
        return between.join(filter(None, texts))


def _arguments(value: Any) -> str:
    # An object in place of the string must not read as "no arguments".
    return (
        value if isinstance(value, str) else "" if value is None else jsontext.dumps(value).decode()
    )
