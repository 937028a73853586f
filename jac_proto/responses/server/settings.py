"""Checks a request's settings, and gives them back as every response must repeat them."""

from collections.abc import Callable
from typing import Any

from jac_proto.limits import Limits
from jac_proto.model import DEPTHS
from jac_proto.responses.server.fields import (
    NUMBER,
    Refusal,
    choice,
    none_of,
    optional,
    required,
    unsupported,
)

EFFORTS = {"none": 0, **DEPTHS, "xhigh": DEPTHS["high"]}
"""The thinking depth of each effort that the Responses API knows."""

_MODES = ("auto", "none", "required")
_UNSUPPORTED = (
    "background",
    "context_management",
    "conversation",
    "moderation",
    "prompt",
    "top_logprobs",
)
_RANGES = {  # default, least, most
    "temperature": (1, 0, 2),
    "top_p": (1, 0, 1),
    "presence_penalty": (0, -2, 2),
    "frequency_penalty": (0, -2, 2),
}


def read_settings(body: dict[str, Any], limits: Limits) -> dict[str, Any]:
    """The keys of a response that come from its request, but for `store`. Raises Refusal."""
    for name in _UNSUPPORTED:
        if body.get(name):
            raise unsupported(name)
    for index, extra in enumerate(optional(body, "include", list) or ()):
        if extra != "reasoning.encrypted_content":  # Agents always ask; we never have any.
            raise unsupported(f"include[{index}]")
    settings = {
        "background": False,
        "top_logprobs": 0,
        "metadata": optional(body, "metadata", dict) or {},
        "parallel_tool_calls": optional(body, "parallel_tool_calls", bool) is not False,
        "service_tier": optional(body, "service_tier", str) or "default",
        "truncation": choice(body, "truncation", ("auto", "disabled"), "disabled"),
        "text": _nested(body, "text", _text) or {"format": {"type": "text"}},
        "reasoning": _nested(body, "reasoning", _reasoning),
        "tools": (tools := _tools(optional(body, "tools", list) or [], limits)),
        "tool_choice": _tool_choice(body, [tool["name"] for tool in tools]),
    }
    for name in (
        "model",
        "instructions",
        "previous_response_id",
        "prompt_cache_key",
        "safety_identifier",
    ):
        settings[name] = optional(body, name, str)
    for name, (default, least, most) in _RANGES.items():
        value = optional(body, name, *NUMBER)
        if value is not None and not least <= value <= most:
            raise Refusal(name, f"must be between {least} and {most}")
        settings[name] = default if value is None else value
    for name in ("max_output_tokens", "max_tool_calls"):
        settings[name] = count = optional(body, name, int)
        if count is not None and count < 1:
            raise Refusal(name, "must be at least 1")
    return settings


def _nested(fields: Any, name: str, read: Callable[[dict[str, Any]], Any]) -> Any:
    value = optional(fields, name, dict)
    try:
        return None if value is None else read(value)
    except Refusal as refusal:
        raise refusal.inside(name) from None


def _each(items: list[Any], name: str, read: Callable[[Any], Any]) -> list[Any]:
    values: list[Any] = []
    try:
        for item in items:
            values.append(read(item))
    except Refusal as refusal:
        raise refusal.inside(f"{name}[{len(values)}]") from None
    return values


def _reasoning(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        "effort": choice(fields, "effort", EFFORTS),
        "summary": choice(fields, "summary", ("auto", "concise", "detailed")),
    }


def _text(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        "format": _nested(fields, "format", _format) or {"type": "text"},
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


def _tools(tools: list[Any], limits: Limits) -> list[dict[str, Any]]:
    if len(tools) > limits.max_tools:
        raise Refusal("tools", f"are too many: {limits.exceeded('max_tools')}", "max_tools")
    names: set[str] = set()

    def read(tool: Any) -> dict[str, Any]:
        name = _function_name(tool)
        if not name or name in names:
            raise Refusal("name", "must be neither empty nor the name of another tool")
        names.add(name)
        return {
            "type": "function",
            "name": name,
            "description": optional(tool, "description", str),
            "parameters": optional(tool, "parameters", dict),
            "strict": False,  # Nothing here holds a model to the schema, whatever was asked.
        }

    return _each(tools, "tools", read)


def _function_name(fields: Any) -> str:
    if required(fields, "type", str) != "function":
        raise none_of("type", ["function"])
    name: str = required(fields, "name", str)
    return name


def _tool_choice(body: dict[str, Any], names: list[str]) -> Any:
    known = set(names)

    def function(fields: Any) -> dict[str, Any]:
        name = _function_name(fields)
        if name not in known:
            raise Refusal("name", "is not among the tools")
        return {"type": "function", "name": name}

    def read(fields: dict[str, Any]) -> dict[str, Any]:
        if choice(fields, "type", ("function", "allowed_tools")) != "allowed_tools":
            return function(fields)
        return {
            "type": "allowed_tools",
            "mode": choice(fields, "mode", _MODES, "auto"),
            "tools": _each(required(fields, "tools", list), "tools", function),
        }

    if isinstance(optional(body, "tool_choice", str, dict), dict):
        return _nested(body, "tool_choice", read)
    return choice(body, "tool_choice", _MODES, "auto")
