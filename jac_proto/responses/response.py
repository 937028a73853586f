"""A response, whole or partial, and the lenient readers of a server's JSON.

Items stay plain JSON, so that they can be sent back unchanged.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias, TypeVar

import attrs
from msgspec import Raw

from jac_proto._support import jsontext
from jac_proto._support.request_ids import REQUEST_ID
from jac_proto._support.surrogates import mended
from jac_proto.errors import LimitExceeded
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.model import ToolCall, Usage

JSONObject: TypeAlias = dict[str, Any]
T = TypeVar("T")

ECHOED = ("instructions", "tools")
"""A stream repeats these long fields of the request three times, and few programs read them.

They are therefore left as `msgspec.Raw` until someone asks for a response's `data`.
"""


def with_echo_decoded(response: JSONObject) -> JSONObject:
    """Decode in place the fields of `response` that its reader has left as `Raw`, and return it."""
    for name in ECHOED:
        if type(raw := response.get(name)) is Raw:
            try:
                response[name] = jsontext.loads(str(raw, "utf-8", "replace"), DEFAULT_LIMITS)
            except (ValueError, LimitExceeded):
                response[name] = None
    return response


@attrs.frozen
class FunctionCall:
    """A `function_call` item of a response."""

    call_id: str
    """The id that the call's result must have."""
    name: str
    """The tool's name. Check `namespace` before you act on it."""
    arguments: str
    """The arguments as JSON text."""
    complete: bool = True
    """Whether the model finished the call. If not, `arguments` may be cut short."""
    namespace: str | None = None
    """The namespace that holds the tool, if any. A tool outside it may have the same `name`."""

    def parse(self, limits: Limits = DEFAULT_LIMITS) -> ToolCall:
        """Return the call with its arguments decoded, within `limits`.

        A `ToolCall` has no namespace, so `delete` in the namespace `crm` is named `crm__delete`.

        Raises:
            ValueError: The arguments are not a JSON object, or pass a limit.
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
    """What the model produced for one request."""

    status: str = "in_progress"
    """`completed` or `incomplete` for an answer.

    A response that is retrieved, runs in the background or is an error's `partial` may also be
    `queued`, `in_progress`, `failed` or `cancelled`.
    """
    output: list[JSONObject] = attrs.Factory(list)
    """The output items as JSON."""
    undecoded: JSONObject = attrs.field(
        factory=dict, repr=False, eq=with_echo_decoded, alias="data"
    )
    """`data`, except that its `instructions` and `tools` may still be `msgspec.Raw`."""
    headers: Mapping[str, str] = attrs.field(factory=dict, repr=False, eq=False)
    """The reply's headers, with names in lower case."""
    out_of_tokens: bool = attrs.field(default=False, repr=False)
    """Whether it is `incomplete` for using all of `max_output_tokens`, though `data` denies it."""

    @property
    def request_id(self) -> str | None:
        """The server's id for the request, by which its operator can find it in the log."""
        return self.headers.get(REQUEST_ID)

    @property
    def data(self) -> JSONObject:
        """The server's own object, with every field that it sent."""
        return with_echo_decoded(self.undecoded)

    @property
    def id(self) -> str | None:
        """The server's id for it, which a later request may give as `previous_response_id`."""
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
            self.cached_tokens,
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


def member(value: Any, name: str, kind: type[T]) -> T:
    """Return a field of a server's JSON object, or an empty `kind` if it is absent or wrong."""
    found = value.get(name) if isinstance(value, dict) else None
    return found if isinstance(found, kind) else kind()


def filled(value: JSONObject, defaults: JSONObject) -> JSONObject:
    """Return `value`, with a default for each field that is absent or null."""
    return value | {name: each for name, each in defaults.items() if value.get(name) is None}


def whole_number(value: JSONObject, name: str) -> int:
    """Return a count or an index, written as an integer or a float. Anything else reads as 0."""
    found = value.get(name)
    return int(found) if isinstance(found, int | float) and 0 <= found < 2**63 else 0


def joined_name(namespace: str | None, name: str) -> str:
    """Return one name for a tool of a namespace, for code that knows tools by name alone."""
    return f"{namespace}__{name}" if namespace else name


def _joined(items: list[JSONObject], parts: str, field: str, between: str = "") -> str:
    texts = [member(part, field, str) for item in items for part in member(item, parts, list)]
    return mended(between.join(filter(None, texts)))


def _arguments(value: Any) -> str:
    # Some servers send an object in place of JSON text, which must not read as no arguments.
    return "" if value is None else jsontext.as_text(value)
