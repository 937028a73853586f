"""`POST /v1/responses/compact`: a response whose text becomes the summary of its conversation."""

from typing import Any

import attrs

from jac_proto import jsontext
from jac_proto.errors import ModelError
from jac_proto.http.exchange import Answer
from jac_proto.model import Message
from jac_proto.responses.response import Response
from jac_proto.responses.server.order import Order
from jac_proto.responses.server.outlet import WholeResponse
from jac_proto.responses.server.reply import ResponseReply
from jac_proto.responses.server.stored import as_listed
from jac_proto.responses.server.summary import PROMPT, summary_item

FIXED = {"store": False, "stream": False}
"""The fields that a compaction has, whatever its request says."""

_NOT_FOR_A_SUMMARY = ("text", "tool_choice")


def compaction_reply(order: Order, answer: Answer, now: float) -> ResponseReply:
    """Make `order` ask for a summary, and return the reply that answers with it."""
    request = order.request
    raw = {name: value for name, value in (request.raw or {}).items() if name not in FIXED}
    order.request = attrs.evolve(
        request,
        conversation=(*request.conversation, Message("user", (PROMPT,))),
        tools=(),
        options={k: v for k, v in request.options.items() if k not in _NOT_FOR_A_SUMMARY},
        shows_thinking=False,
        raw=raw,
        compact=True,
    )
    return ResponseReply(
        order, _Compacted(answer, _standing(raw.get("input"), order.id), order), now
    )


def _standing(items: Any, response_id: str) -> list[dict[str, Any]]:
    """The items that a summary cannot replace, since it counts only as the user's words."""
    kept = [
        item
        for item in (items if isinstance(items, list) else ())
        if item.get("role") in ("system", "developer")
    ]
    prefix = f"item_{response_id.removeprefix('resp_')}"
    return [as_listed(item, f"{prefix}_{index}") for index, item in enumerate(kept)]


class _Compacted:
    """The outlet that turns a whole response into a compaction."""

    def __init__(self, answer: Answer, standing: list[dict[str, Any]], order: Order) -> None:
        self._whole = WholeResponse(answer)
        self._standing = standing
        self._id = order.id

    def event(self, name: bytes, *pieces: bytes) -> None: ...

    def events(self, name: bytes, texts: list[bytes]) -> None: ...

    def heartbeat(self) -> None: ...

    def refuse(self, error: ModelError) -> None:
        self._whole.refuse(error)

    def end(self, *response: bytes) -> None:
        fields = jsontext.parse(b"".join(response))
        output = fields["output"]
        if not any(item.get("type") == "compaction" for item in output):
            summary = Response(output=output).text
            # The client is about to drop its history, so half a summary would lose the rest.
            if fields["status"] != "completed" or not summary.strip():
                message = "the model gave no whole summary"
                return self.refuse(ModelError(message, code="compaction_failed"))
            item_id = "cmp_" + self._id.removeprefix("resp_")
            output = [*self._standing, summary_item(item_id, summary)]
        head = {"id": self._id, "object": "response.compaction", "created_at": fields["created_at"]}
        self._whole.end(jsontext.dumps(head | {"output": output, "usage": fields["usage"]}))
