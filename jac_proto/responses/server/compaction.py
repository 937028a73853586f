"""Compaction, which is a response whose output replaces the conversation that it was given.

A client asks for one at `/responses/compact`, or by ending its input with a `compaction_trigger`
item. Either way the model is asked for a summary, which becomes a `compaction` item. The summary is
only encoded, and `model.summary` has the rule for one that comes back.
"""

import binascii
from collections.abc import Iterable
from typing import NamedTuple

from jac_proto._support import jsontext
from jac_proto.errors import ModelError
from jac_proto.model.summary import INTRODUCTION, whole_summary
from jac_proto.responses.response import JSONObject, Response, member
from jac_proto.responses.server.fields import BadField, required
from jac_proto.responses.server.framing import JsonFramer
from jac_proto.responses.server.store import ItemList, as_listed

_MARK = "jac-summary-1:"


class Compaction(NamedTuple):
    """How a compaction was asked for, and what it must keep."""

    by_trigger: bool
    """True after a `compaction_trigger`. That client wants only the `compaction` item back."""
    preserved: list[JSONObject]
    """The system and developer items. A summary counts as the user's, so cannot replace them."""


def preserved_items(lists: Iterable[ItemList]) -> list[JSONObject]:
    """Return the system's and the developer's items in a conversation."""
    items = (item for each in lists for item in each.decoded())
    return [item for item in items if item.get("role") in ("system", "developer")]


def compaction_output(
    response: Response, compaction: Compaction, response_id: str
) -> list[JSONObject]:
    """Return a compaction's output, given the model's `response`. Raises ModelError."""
    if theirs := [item for item in response.output if item["type"] == "compaction"]:
        for item in theirs:
            if not member(item, "encrypted_content", str):
                raise ModelError("the model gave an empty compaction", code="compaction_failed")
            # Storing the response expands the summary, so a damaged one must be refused before
            # that.
            expand_summary(item)
        return theirs[-1:] if compaction.by_trigger else response.output
    text = whole_summary(response.text, response.status == "completed")
    digits = response_id.removeprefix("resp_")
    content = _MARK + binascii.b2a_base64(jsontext.utf8(text), newline=False).decode()
    summary = {"type": "compaction", "id": f"cmp_{digits}", "encrypted_content": content}
    kept = [] if compaction.by_trigger else compaction.preserved
    return [*(as_listed(item, f"item_{digits}_{n}") for n, item in enumerate(kept)), summary]


def expand_summary(item: JSONObject) -> JSONObject:
    """Return the message that a summary of ours stands for, or else `item`. Raises BadField."""
    if item.get("type") != "compaction":
        return item
    content = required(item, "encrypted_content", str)
    if not content.startswith(_MARK):
        return item
    try:
        data = binascii.a2b_base64(content.removeprefix(_MARK), strict_mode=True)
        summary = data.decode("utf-8", "surrogatepass")
    except ValueError:
        raise BadField("encrypted_content", "is damaged") from None
    return {"type": "message", "role": "user", "content": INTRODUCTION + summary}


class CompactionFramer(JsonFramer):
    """Answers `/responses/compact`, whose body has only a few of a response's keys."""

    def end(self, *response: bytes) -> None:
        """Send the compaction."""
        fields = jsontext.parse(b"".join(response))
        answer = {name: fields[name] for name in ("id", "created_at", "output", "usage")}
        super().end(jsontext.dumps(answer | {"object": "response.compaction"}))
