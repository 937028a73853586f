"""The routes of a stored response: fetching it, deleting it and listing its input."""

from typing import Any

from jac_proto._support import jsontext
from jac_proto._transport.http.exchange import Answer
from jac_proto.model import ITEM_SIZE
from jac_proto.responses.response import filled
from jac_proto.responses.server.fields import BadField, choice
from jac_proto.responses.server.steps import Steps
from jac_proto.responses.server.store import StoredResponse

_PAGE_SIZES = {str(size): size for size in range(1, 101)}
_HAVE_STATUS = (
    "message",
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
)
_PART_DEFAULTS: dict[str, dict[str, Any]] = {
    "output_text": {"annotations": []},
    "input_image": {"detail": "auto"},
}


def retrieve(stored: StoredResponse, query: dict[str, str], answer: Answer) -> None:
    """Answer with the response as it ended. Raises BadField."""
    if query.get("stream", "false").lower() != "false":
        problem = "needs a background response, which this server does not make"
        raise BadField("stream", problem, "unsupported_parameter")
    answer.json(200, b'{"output":', stored.output.text, b",", stored.fields[1:])


def list_input(stored: StoredResponse, query: dict[str, str], answer: Answer) -> Steps[None]:
    """Answer with one page of all that the model was given. Raises BadField."""
    size = _PAGE_SIZES.get(query.get("limit", "20"))
    if size is None:
        raise BadField("limit", "must be between 1 and 100")
    newest_first = choice(query, "order", ("asc", "desc"), "desc") == "desc"
    items = yield from _input_by_id(stored)
    ids = [*reversed(items)] if newest_first else [*items]
    start = 0
    if "after" in query:
        if query["after"] not in items:
            raise BadField("after", "names no item in this list", "item_not_found")
        start = ids.index(query["after"]) + 1
    page = ids[start : start + size]
    listing = {
        "object": "list",
        "data": [as_listed(items[item_id], item_id) for item_id in page],
        "first_id": page[0] if page else "",
        "last_id": page[-1] if page else "",
        "has_more": start + size < len(ids),
    }
    answer.json(200, jsontext.dumps(listing))


def as_listed(item: dict[str, Any], item_id: str) -> dict[str, Any]:
    """An input item with what a request may leave out and a strict reader demands."""
    item = item | {"id": item_id, "type": item.get("type") or "message"}
    if item["type"] in _HAVE_STATUS:
        item["status"] = item.get("status") or "completed"
    if item["type"] == "message":
        content = item.get("content")
        if isinstance(content, str):
            kind = "output_text" if item.get("role") == "assistant" else "input_text"
            content = [{"type": kind, "text": content}]
        if isinstance(content, list):
            item["content"] = [*map(_whole_part, content)]
    return item


def _whole_part(part: Any) -> Any:
    if not isinstance(part, dict):
        return part
    return filled(part, _PART_DEFAULTS.get(str(part.get("type")), {}))


def _input_by_id(last: StoredResponse) -> Steps[dict[str, dict[str, Any]]]:
    """Pages are told apart by ids, so an item that has none of its own gets one."""
    items: dict[str, dict[str, Any]] = {}
    for stored in reversed([*last.lineage()]):
        for run in stored.input if stored is last else stored.added:
            yield len(run.text)
            for item in run.decoded():
                item_id = item.get("id")
                if not isinstance(item_id, str) or not item_id or item_id in items:
                    item_id = f"item_{stored.id.removeprefix('resp_')}_{len(items)}"
                items[item_id] = item
                yield ITEM_SIZE
    return items
