"""The kinds of text that a response streams, for those who read it and those who write it."""

from typing import NamedTuple


class TextKind(NamedTuple):
    """Where one kind of streamed text goes. A call's text has no part, and is in the item."""

    event: str
    """The type of its events, less `.delta` or `.done`."""
    item: str
    field: str
    parts: str = ""
    part: str = ""


ANSWER = TextKind("response.output_text", "message", "text", "content", "output_text")
SUMMARY = TextKind(
    "response.reasoning_summary_text", "reasoning", "text", "summary", "summary_text"
)
KINDS = (
    ANSWER,
    SUMMARY,
    TextKind("response.refusal", "message", "refusal", "content", "refusal"),
    TextKind("response.reasoning_text", "reasoning", "text", "content", "reasoning_text"),
    TextKind("response.function_call_arguments", "function_call", "arguments"),
    TextKind("response.custom_tool_call_input", "custom_tool_call", "input"),
)
BY_EVENT = {kind.event: kind for kind in KINDS}
BY_EVENT["response.reasoning"] = BY_EVENT["response.reasoning_text"]  # Open Responses' spelling.
