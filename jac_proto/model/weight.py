"""The one measure of a conversation, for `max_conversation_size` and `max_stored_size`."""

from jac_proto.jsontext import count_values, dumps
from jac_proto.model.conversation import Image, Message, StoredFile, ToolResult

ITEM_SIZE = 128
"""Roughly what one object costs beyond its text."""


def weigh(value: object) -> int:
    """Roughly the memory of an item, a tool or parsed JSON, which can be far above its text's.

    Bytes are taken for JSON text, and weigh what they would once parsed.
    """
    if isinstance(value, str):
        if value.isascii():
            return len(value)
        # One emoji makes every character of a Python string four bytes wide. It also takes two
        # units of UTF-16, and encoding finds that many times faster than a search does.
        narrow = len(value.encode("utf-16-le", "surrogatepass")) == 2 * len(value)
        return len(value) * (2 if narrow else 4)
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
