"""The one measure of a conversation, for `max_conversation_size` and `max_stored_size`."""

import re

from jac_proto.jsontext import count_values, dumps
from jac_proto.model.conversation import Image, Message, StoredFile, ToolResult

ITEM_SIZE = 128
"""Roughly what one object costs beyond its text."""

_has_wide = re.compile("[\U00010000-\U0010ffff]").search


def weigh(value: object) -> int:
    """Roughly the memory of an item, a tool or parsed JSON, which can be far above its text's.

    Bytes are taken for JSON text, and weigh what they would once parsed.
    """
    if isinstance(value, str):
        # One emoji makes every character of a Python string four bytes wide.
        return len(value) * (1 if value.isascii() else 4 if _has_wide(value) else 2)
    match value:
        case bytes():
            return len(value) + ITEM_SIZE // 2 * count_values(value)
        case Message():
            return 2 * ITEM_SIZE + sum(ITEM_SIZE // 2 + weigh(part) for part in value.content)
        case ToolResult():
            return ITEM_SIZE + sum(map(weigh, (value.call_id, value.output, *value.attachments)))
        case Image():
            return ITEM_SIZE + weigh(value.url)
        case StoredFile():
            return ITEM_SIZE + weigh(value.name) + len(value.data or b"")
    text = dumps(value)
    return weigh(text.decode()) + ITEM_SIZE // 2 * count_values(text)
