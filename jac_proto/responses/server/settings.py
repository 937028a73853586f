"""Checks a request's settings, and gives them back as every response must repeat them."""

from collections.abc import Callable
from typing import Any

from msgspec import Raw

from jac_proto.model import DEPTHS
from jac_proto.responses.server.fields import (
    NUMBER,
    BadField,
    Unusable,
    choice,
    nested,
    optional,
    required,
    unsupported,
)

_DEPTHS = {"none": 0, **DEPTHS, "xhigh": DEPTHS["high"], "max": DEPTHS["high"]}
_UNSUPPORTED = ("context_management", "conversation", "moderation", "prompt", "top_logprobs")
_TEXTS = ("model", "previous_response_id", "prompt_cache_key", "safety_identifier")
_RANGES = {  # default, least, most
    "temperature": (1, 0, 2),
    "top_p": (1, 0, 1),
    "presence_penalty": (0, -2, 2),
    "frequency_penalty": (0, -2, 2),
}


def depth_of(effort: str | None) -> int:
    """The thinking depth for an effort. A word that we do not know counts as medium."""
    return _DEPTHS.get(effort or "", DEPTHS["medium"])


def no_background() -> BadField:
    """The refusal of a response that would outlive its request."""
    return BadField("background", "is not supported by this server", "unsupported_parameter")


def read_settings(body: dict[str, Any], object_to: Callable[[Unusable], None]) -> dict[str, Any]:
    """The keys of a response that come from its request, but for `store` and the tools.

    Raises BadField, and passes to `object_to` what only a plain model would fail on.
    """
    if body.get("background"):
        raise no_background()
    for name in _UNSUPPORTED:
        if body.get(name):
            object_to(unsupported(name))
    # The others ask for more of items that a plain model never makes.
    if "message.output_text.logprobs" in (include := optional(body, "include", list) or []):
        object_to(unsupported(f"include[{include.index('message.output_text.logprobs')}]"))
    settings = {
        "background": False,
        "top_logprobs": 0,
        "metadata": optional(body, "metadata", dict) or {},
        "parallel_tool_calls": optional(body, "parallel_tool_calls", bool) is not False,
        "service_tier": optional(body, "service_tier", str) or "default",
        "reasoning": nested(body, "reasoning", _reasoning),
        "truncation": "disabled",
        "text": {"format": {"type": "text"}},
    }
    try:
        settings["text"] = nested(body, "text", _text) or settings["text"]
        settings["truncation"] = choice(body, "truncation", ("auto", "disabled"), "disabled")
    except Unusable as error:
        object_to(error)
    instructions = body.get("instructions")  # A raw one has been seen to be a string.
    is_raw = type(instructions) is Raw
    settings["instructions"] = instructions if is_raw else optional(body, "instructions", str)
    for name in _TEXTS:
        settings[name] = optional(body, name, str)
    for name, (default, least, most) in _RANGES.items():
        value = optional(body, name, *NUMBER)
        if value is not None and not least <= value <= most:
            raise BadField(name, f"must be between {least} and {most}")
        settings[name] = default if value is None else value
    for name in ("max_output_tokens", "max_tool_calls"):
        settings[name] = count = optional(body, name, int)
        if count is not None and count < 1:
            raise BadField(name, "must be at least 1")
    return settings


def _reasoning(fields: dict[str, Any]) -> dict[str, Any]:
    return {"effort": optional(fields, "effort", str), "summary": optional(fields, "summary", str)}


def _text(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        "format": nested(fields, "format", _format) or {"type": "text"},
        "verbosity": choice(fields, "verbosity", ("low", "medium", "high"), "medium"),
    }


def _format(fields: dict[str, Any]) -> dict[str, Any]:
    kind = choice(fields, "type", ("text", "json_object", "json_schema"), "json_schema")
    if kind != "json_schema":
        return {"type": kind}
    return {
        "type": kind,
        "name": required(fields, "name", str),
        "description": optional(fields, "description", str),
        "schema": required(fields, "schema", dict),
        "strict": bool(optional(fields, "strict", bool)),
    }
