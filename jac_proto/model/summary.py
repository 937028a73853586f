"""The rule of compaction that both protocols share: how a summary is asked for, and used.

A summary comes back as a message of the user's. A client could forge one, and this way it gains
nothing that it could not have sent anyway.
"""

from jac_proto.errors import ModelError
from jac_proto.model.conversation import Message

PROMPT = Message(
    "user",
    (
        "Write a summary of this conversation for someone who will carry it on and can see nothing"
        " else of it. Keep the user's aims and wishes, what was decided and found, exact names and"
        " figures, and what is left to do. Reply with the summary alone.",
    ),
)
INTRODUCTION = "The conversation so far was replaced by this summary of it:\n\n"
NOT_FOR_A_SUMMARY = ("text", "tool_choice")
"""The options that could make a model answer with something other than a summary."""


def whole_summary(text: str, completed: bool) -> str:
    """Return the model's `text`, or raise ModelError if it is empty or was cut short.

    The conversation is about to be dropped, so half a summary would lose the rest.
    """
    if not (completed and text.strip()):
        raise ModelError("the model gave no whole summary", code="compaction_failed")
    return text
