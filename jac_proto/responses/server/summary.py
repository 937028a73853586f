"""The compaction item that holds a model's summary of a conversation.

The summary is encoded, not sealed. So one that comes back has the standing of the user's own
words, and no more: whoever can send it can send those too.
"""

import binascii
from typing import Any

from jac_proto import jsontext
from jac_proto.responses.server.fields import BadField, Unusable, required

PROMPT = (
    "Write a summary of this conversation for someone who will carry it on and can see nothing"
    " else of it. Keep the user's aims and wishes, what was decided and found, exact names and"
    " figures, and what is left to do. Reply with the summary alone."
)

_MARK = "jac-summary-1:"
_INTRODUCTION = "The conversation so far was replaced by this summary of it:\n\n"


def summary_item(item_id: str, summary: str) -> dict[str, Any]:
    """The item that a client sends in place of the conversation."""
    content = _MARK + binascii.b2a_base64(jsontext.utf8(summary), newline=False).decode()
    return {"type": "compaction", "id": item_id, "encrypted_content": content}


def summary_message(item: dict[str, Any]) -> dict[str, Any]:
    """The message that a compaction item stands for. Raises BadField."""
    content = required(item, "encrypted_content", str)
    if not content.startswith(_MARK):
        raise Unusable("encrypted_content", "was made by another server", "unsupported_value")
    try:
        data = binascii.a2b_base64(content.removeprefix(_MARK), strict_mode=True)
        summary = data.decode("utf-8", "surrogatepass")
    except ValueError:
        raise BadField("encrypted_content", "is damaged") from None
    return {"type": "message", "role": "user", "content": _INTRODUCTION + summary}
