"""A model's conversation as the `input` of a Responses request."""

from collections import deque
from collections.abc import Iterable, Mapping

import attrs

from jac_proto.model import Item, Message, StoredFile, ToolCall, ToolResult
from jac_proto.model.conversation import RelayedMemo
from jac_proto.responses.gateway.attachments import Attachment
from jac_proto.responses.gateway.names import upstream_name
from jac_proto.responses.request import input_items, message
from jac_proto.responses.response import JSONObject, Response


def as_input(conversation: Iterable[Item], files: Mapping[int, Attachment]) -> list[JSONObject]:
    """A relayed reply stands in a conversation as its text, then its memo, then its calls."""
    items: list[JSONObject] = []
    rest = deque(conversation)
    while rest:
        match item := rest.popleft():
            case Message(role, content):
                parts = [files[id(p)] if isinstance(p, StoredFile) else p for p in content]
                if role != "assistant" or not (rest and _replaces(rest[0], item.text)):
                    items.append(message(role, *parts))
                elif isinstance(memo := rest.popleft(), RelayedMemo):
                    items += _as_they_came(memo, rest, with_text=True)
            case RelayedMemo():
                items += _as_they_came(item, rest, with_text=False)
            case ToolCall(name):
                items += input_items([attrs.evolve(item, name=upstream_name(name))])
            case ToolResult():
                items += input_items([_with_files(item, files)])
    return items


def _replaces(item: Item, text: str) -> bool:
    """Whether `item` is a memo of all of `text`. A model that relays may have added to it."""
    return isinstance(item, RelayedMemo) and Response(output=item.items).text == text


def _as_they_came(memo: RelayedMemo, rest: deque[Item], with_text: bool) -> list[JSONObject]:
    """The memo's items. They take their calls from `rest`, and leave out those that never ran."""
    answered = {answer["call_id"] for answer in memo.answers}
    while rest and isinstance(rest[0], ToolCall | ToolResult) and rest[0].call_id in answered:
        rest.popleft()  # These only repeat the memo's broken calls and answers for a plain model.
    items = []
    for item in memo.items:
        if item["type"] == "function_call" and item["call_id"] not in answered:
            if rest and isinstance(call := rest[0], ToolCall):
                rest.popleft()
                items.append(item | {"call_id": call.call_id})
        elif with_text or not Response(output=[item]).text:
            items.append(item)
    while items and items[-1]["type"] == "reasoning":  # Servers want what it led to.
        items.pop()
    return [*items, *memo.answers]


def _with_files(result: ToolResult, files: Mapping[int, Attachment]) -> ToolResult:
    parts = [files[id(p)] if isinstance(p, StoredFile) else p for p in result.attachments]
    texts = [text for text in (result.output, *parts) if isinstance(text, str) and text]
    others = tuple(part for part in parts if not isinstance(part, str))
    return attrs.evolve(result, output="\n\n".join(texts), attachments=others)
