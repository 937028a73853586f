"""A response's items in a form that its server will take back as input."""

from collections.abc import Iterable

import msgspec

from jac_proto import jsontext
from jac_proto.errors import LimitExceeded
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.model import ToolResult
from jac_proto.responses.response import FunctionCall, JSONObject, Response

SEALED = "reasoning.encrypted_content"
_LONGEST_QUOTE = 1000
_SHORT = 256  # A text no longer than this is within any usual limit on JSON.
_skip_object = msgspec.json.Decoder(msgspec.defstruct("AnyObject", ())).decode


def is_kept(request: JSONObject, response: Response | None = None) -> bool:
    """Whether the server stores the response. It does unless either side says otherwise."""
    return request.get("store") is not False and not (
        response and response.undecoded.get("store") is False
    )


def with_sealed_reasoning(request: JSONObject, last: Response | None = None) -> JSONObject:
    """`request`, asking for reasoning in a form that can be sent back if none will be stored."""
    include = request.get("include", [])
    if is_kept(request, last) or not isinstance(include, list | tuple) or SEALED in include:
        return request
    return {**request, "include": [*include, SEALED]}


def blames_sealing(param: str | None, message: str) -> bool:
    """Whether a 400 with this `param` and message may object to `with_sealed_reasoning`."""
    return (param or "").startswith("include") or "ncrypted" in message


class Resender:
    """Takes out of a run of items what a server would refuse. `kept` says that it stores them."""

    def __init__(self, kept: bool, limits: Limits) -> None:
        self.dropped = False
        """The last reasoning item was left out, so the items that it led to lose their ids."""
        self._kept = kept
        self._limits = limits

    def item(self, item: JSONObject) -> JSONObject | None:
        """The next item as it can be sent, or None if it cannot."""
        kind = item.get("type")
        if kind == "reasoning":
            # With neither of these, the item only names what the server no longer has.
            self.dropped = not (self._kept or item.get("encrypted_content") or item.get("content"))
            return None if self.dropped else item
        if self.dropped and kind in ("message", "function_call", "custom_tool_call"):
            # By its id, a server would see that the item's reasoning is missing.
            item = {name: value for name, value in item.items() if name != "id"}
        if kind == "function_call":
            # A server that fills a chat template parses past calls, and refuses broken arguments.
            arguments = jsontext.as_text(item.get("arguments"))
            arguments = arguments if is_object(arguments, self._limits) else "{}"
            if arguments != item.get("arguments"):
                item = item | {"arguments": arguments}
        return item


def resendable(
    output: Iterable[JSONObject], kept: bool, limits: Limits = DEFAULT_LIMITS
) -> list[JSONObject]:
    """`output` without what a server would refuse. `kept` says that it has stored the items."""
    return [item for item in map(Resender(kept, limits).item, output) if item is not None]


def is_object(text: str, limits: Limits) -> bool:
    """Whether `text` is a JSON object, as a call's arguments must be."""
    try:
        if len(text) <= _SHORT:
            return _skip_object(text) is not None
    except ValueError:
        pass  # It may only have a lone surrogate, which the ordinary parser takes.
    try:
        return isinstance(jsontext.loads(text, limits), dict)
    except (ValueError, LimitExceeded, RecursionError):
        return False


def bad_arguments(call: FunctionCall, error: ValueError) -> ToolResult:
    """The answer to a call that cannot be parsed. It quotes what `resendable` takes out."""
    quoted = call.arguments[:_LONGEST_QUOTE]
    return ToolResult(
        call.call_id, f"the arguments are not valid: {error}. They were: {quoted}", True
    )
