"""Turns the body of `POST /v1/responses` into what a model is asked."""

from codecs import BOM_UTF8
from typing import Any, NamedTuple

from jac_proto import jsontext
from jac_proto.limits import Limits
from jac_proto.model import Item, ModelRequest, ToolSpec, weigh
from jac_proto.responses.server.fields import Refusal, optional, required
from jac_proto.responses.server.history import Turn
from jac_proto.responses.server.items import read_input
from jac_proto.responses.server.settings import EFFORTS, read_settings
from jac_proto.responses.server.shared import Shared
from jac_proto.responses.server.writer import response_of

# The server sees to these itself. Every other field goes to the model, in `options`.
_OURS = frozenset(
    {"background", "include", "input", "instructions", "model", "previous_response_id"}
    | {"reasoning", "store", "stream", "stream_options", "tools", "top_logprobs"}
)


class Order(NamedTuple):
    """A request that we can honour: the model's part, and how to answer."""

    request: ModelRequest
    settings: dict[str, Any]
    turn: Turn
    stream: bool
    store: bool


def parse_body(data: bytes, limits: Limits) -> dict[str, Any]:
    """The JSON object in `data`. Raises ValueError or LimitExceeded."""
    body = jsontext.loads(data.removeprefix(BOM_UTF8), limits)
    if not isinstance(body, dict):
        raise ValueError("it is another kind of value")
    return body


def read_request(body: dict[str, Any], user: str, site: Shared, now: float) -> Order:
    """Check every field of `body`. Raises Refusal or LimitExceeded."""
    settings = read_settings(body, site.limits)
    stream, store = optional(body, "stream", bool), optional(body, "store", bool)
    turn, conversation = _read_turn(body, user, site, now)
    effort = (settings["reasoning"] or {}).get("effort")
    options = {k: v for k, v in body.items() if k not in _OURS and v is not None}
    if store is False:  # It binds the model too, and any server behind it.
        options["store"] = False
    request = ModelRequest(
        user=user,
        conversation=conversation,
        model=settings["model"],
        instructions=settings["instructions"],
        tools=tuple(map(_tool_spec, settings["tools"])),
        effort=effort,
        depth=EFFORTS[effort or "medium"],
        options=options,
    )
    settings["model"] = settings["model"] or site.model_name
    settings["created_at"] = int(site.wall_time())
    return Order(request, settings, turn, stream is True, store is not False)


def _read_turn(
    body: dict[str, Any], user: str, site: Shared, now: float
) -> tuple[Turn, tuple[Item, ...]]:
    room = site.limits.max_conversation_size

    def find(item_id: str) -> Item | None:
        nonlocal room
        turn = site.history.find(user, response_of(item_id), now)
        item = turn.outputs.get(item_id) if turn else None
        # A short id can name a large item many times, so the check cannot wait for the end.
        if item and (room := room - weigh(item)) < 0:
            raise site.limits.exceeded("max_conversation_size")
        return item

    previous = body.get("previous_response_id")
    if previous is None:
        parent, value = None, required(body, "input", str, list)
    else:
        parent, value = site.history.find(user, previous, now), optional(body, "input", str, list)
        if parent is None:
            problem = "names no response that this server still has"
            raise Refusal("previous_response_id", problem, "previous_response_not_found")
    earlier = parent.conversation() if parent else ()
    items = () if value is None else read_input(value, earlier, find, site.limits)
    if not items and not earlier:
        raise Refusal("input", "must not be empty")
    turn = Turn(site.new_id("resp"), parent, items)
    if turn.conversation_size() > site.limits.max_conversation_size:
        raise site.limits.exceeded("max_conversation_size")
    return turn, earlier + items


def _tool_spec(tool: dict[str, Any]) -> ToolSpec:
    if tool["parameters"] is None:
        return ToolSpec(tool["name"], tool["description"] or "")
    return ToolSpec(tool["name"], tool["description"] or "", tool["parameters"])
