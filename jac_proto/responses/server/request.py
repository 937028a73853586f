"""Turns a request for a response, over either transport, into what a model is asked."""

from codecs import BOM_UTF8
from typing import Any

from jac_proto import jsontext
from jac_proto.budget import Hold
from jac_proto.errors import ModelError
from jac_proto.limits import Limits
from jac_proto.model import ITEM_SIZE, ModelRequest, weigh
from jac_proto.responses.server.fields import BadField, Unusable, optional, required
from jac_proto.responses.server.history import StoredResponse
from jac_proto.responses.server.items import InputReader
from jac_proto.responses.server.order import Order
from jac_proto.responses.server.settings import depth_of, read_settings
from jac_proto.responses.server.shared import Shared
from jac_proto.responses.server.steps import Steps
from jac_proto.responses.server.toolset import Toolset, echo_tools

# The server sees to these itself. Every other field goes to the model, in `options`.
_OURS = frozenset(
    {"background", "include", "input", "instructions", "model", "previous_response_id"}
    | {"reasoning", "store", "stream", "stream_options", "tools", "top_logprobs"}
)


def parse_body(data: bytes, hold: Hold, limits: Limits) -> Steps[dict[str, Any]]:
    """The JSON object in `data`. Raises ModelError or LimitExceeded."""
    data = data.removeprefix(BOM_UTF8)
    jsontext.check_shape(data, limits)
    yield len(data)
    # The text, the strings that come of it, a copy for the history, and the objects.
    objects = jsontext.count_values(data)
    hold.resize(len(data) * (3 if data.isascii() else 6) + objects * ITEM_SIZE)
    yield len(data)
    try:
        body = jsontext.parse(data)
        if not isinstance(body, dict):
            raise ValueError("it is another kind of value")
    except ValueError as error:
        message = f"the request must be a JSON object: {error}"
        raise ModelError(message, status=400, code="invalid_json") from None
    yield len(data)
    return body


def find_previous(
    body: dict[str, Any], user: str, shared: Shared, now: float
) -> StoredResponse | None:
    """The stored response that `body` continues. Raises BadField."""
    previous = optional(body, "previous_response_id", str)
    if previous is None:
        return None
    if parent := shared.history.find(user, previous, now):
        return parent
    problem = "names no response that this server still has"
    raise BadField("previous_response_id", problem, "previous_response_not_found")


def charge_history(stored: StoredResponse, hold: Hold) -> None:
    """Pay for parsing a stored conversation. Raises OverBudget."""
    hold.resize(hold.size + 2 * stored.conversation_size())


def read_order(
    body: dict[str, Any],
    parent: StoredResponse | None,
    user: str,
    shared: Shared,
    hold: Hold,
    now: float,
    *,
    remember: bool = False,
    may_be_empty: bool = False,
) -> Steps[Order]:
    """Check every field of `body`, which continues `parent`. Raises BadField or LimitExceeded.

    With `remember`, the order has a record even if the response is not to be stored.
    """
    objections: list[BadField] = []
    settings = read_settings(body, objections.append)
    stream, store = optional(body, "stream", bool), optional(body, "store", bool) is not False
    tools = Toolset(shared.limits)
    tools.declare(declared := optional(body, "tools", list) or [])

    def find(item_id: str) -> bytes | None:
        if text := shared.history.find_item(user, item_id, now):
            hold.resize(hold.size + 2 * weigh(text))
        return text

    reader = InputReader(tools, find, hold, shared.limits)
    if parent:
        charge_history(parent, hold)
        for stored in reversed([*parent.lineage()]):
            yield from reader.read_stored(stored)
    earlier = len(reader.raw)
    value = (optional if parent or may_be_empty else required)(body, "input", str, list)
    yield from reader.read_new([_said(value)] if isinstance(value, str) else value or [])
    if not (reader.raw or parent or may_be_empty):
        raise BadField("input", "must not be empty")
    reader.reserve(weigh(settings["instructions"] or "") + sum(map(weigh, tools.specs)))
    if reader.objection:
        objections.insert(0, reader.objection)
    if not (reader.conversation or may_be_empty):
        objections.append(Unusable("input", "must hold a message"))

    options = {name: v for name, v in body.items() if name not in _OURS and v is not None}
    if not store:  # It binds the model too, and any server behind it.
        options["store"] = False
    settings |= {"tools": echo_tools(declared), "tool_choice": "auto"}
    try:
        if "tool_choice" in options:
            settings["tool_choice"] = options["tool_choice"] = tools.read_choice(body)
    except Unusable as error:
        objections.append(error)

    response_id, record = shared.new_id("resp"), None
    if store or remember:
        text = jsontext.dumps(reader.raw[earlier:])
        yield len(text)
        record = StoredResponse(response_id, parent, text)
        yield len(text)

    raw = {name: v for name, v in body.items() if name != "previous_response_id"}
    if parent or not isinstance(value, str):
        raw["input"] = reader.raw
    effort = (settings["reasoning"] or {}).get("effort")
    request = ModelRequest(
        user=user,
        conversation=tuple(reader.conversation),
        model=settings["model"],
        instructions=settings["instructions"],
        tools=tools.specs,
        effort=effort,
        depth=depth_of(effort),
        options=options,
        shows_thinking=settings["reasoning"] is not None,
        raw=raw,
        objection=objections[0] if objections else None,
    )
    settings["model"] = settings["model"] or shared.model_names[0]
    settings["created_at"] = int(shared.wall_time())
    return Order(
        shared=shared,
        id=response_id,
        hold=hold,
        request=request,
        settings=settings,
        stream=stream is True,
        store=store,
        call_item=tools.call_item,
        record=record,
    )


def _said(text: str) -> dict[str, Any]:
    return {"type": "message", "role": "user", "content": text}
