"""A response's items in a form that its server will take back as input."""

from collections.abc import Iterable

from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.model import ToolResult
from jac_proto.responses.response import FunctionCall, JSONObject, Response, member

SEALED = "reasoning.encrypted_content"
_LONGEST_QUOTE = 1000


def is_kept(request: JSONObject, response: Response | None = None) -> bool:
    """Whether the server stores the response. It does unless either side says otherwise."""
    return request.get("store") is not False and not (
        response and response.data.get("store") is False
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


def resendable(
    output: Iterable[JSONObject], kept: bool, limits: Limits = DEFAULT_LIMITS
) -> list[JSONObject]:
    """`output` without what a server would refuse. `kept` says that it has stored the items."""
    items, dropped = [], False
    for item in output:
        if item.get("type") == "reasoning":
            # With neither of these, the item only names what the server no longer has.
            dropped = not (kept or item.get("encrypted_content") or item.get("content"))
            if dropped:
                continue
        elif dropped and item.get("type") in ("message", "function_call", "custom_tool_call"):
            # By its id, a server would see that the item's reasoning is missing.
            item = {name: value for name, value in item.items() if name != "id"}
        items.append(_readable(item, limits) if item.get("type") == "function_call" else item)
    return items


def bad_arguments(call: FunctionCall, error: ValueError) -> ToolResult:
    """The answer to a call that cannot be parsed. It quotes what `resendable` takes out."""
    quoted = call.arguments[:_LONGEST_QUOTE]
    return ToolResult(
        call.call_id, f"the arguments are not valid: {error}. They were: {quoted}", True
    )


def _readable(item: JSONObject, limits: Limits) -> JSONObject:
    """A server that fills a chat template parses past calls, and refuses broken arguments."""
    [call] = Response(output=[item]).calls
    try:
        call.parse(limits)
        arguments = call.arguments if call.arguments.strip() else "{}"
    except ValueError:
        arguments = "{}"
    return item if arguments == member(item, "arguments", str) else item | {"arguments": arguments}
