"""Presents a request's tools to a plain model, and its calls in the form that the client declared.

A plain model knows only functions. So a custom tool becomes a function of one string, and a tool in
a namespace gets a longer name. A tool of any other type is left out.
"""

from functools import cached_property
from typing import Any, NamedTuple

from jac_proto._support import jsontext
from jac_proto.limits import Limits
from jac_proto.model import ToolCall, ToolSpec
from jac_proto.responses.response import joined_name
from jac_proto.responses.server.body import UsualTool
from jac_proto.responses.server.fields import (
    BadField,
    Unusable,
    choice,
    each,
    nested,
    optional,
    required,
)

_CALLABLE = ("function", "custom")
_MODES = ("auto", "none", "required")


class Toolset:
    """The tools that one request declares, in `tools` and in its input."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._tools: dict[str, _Declared] = {}
        self._left_out = False

    @cached_property
    def specs(self) -> tuple[ToolSpec, ...]:
        """The tools that a plain model can call."""
        return _Specs([tool.spec for tool in self._tools.values()])

    def declare(self, tools: list[Any]) -> None:
        """Add a list of tools, which replace any of the same name. Raises BadField."""
        self._declare(tools, None, "", set())

    def read_choice(self, body: dict[str, Any]) -> Any:
        """Return the request's `tool_choice`, with the names in `specs`. Raises BadField."""
        if isinstance(optional(body, "tool_choice", str, dict), dict):
            return nested(body, "tool_choice", self._choice)
        mode = choice(body, "tool_choice", _MODES, "auto")
        if mode == "required" and self._left_out and not self._tools:
            raise _forced("tool_choice")
        return mode

    def call_item(self, call: ToolCall) -> dict[str, Any]:
        """Return the output item for a model's call, without its `id` and `status`."""
        tool = self._tools.get(call.name)
        item = {"type": "function_call", "call_id": call.call_id, "name": call.name}
        if tool and tool.namespace:
            item |= {"name": tool.name, "namespace": tool.namespace}
        if tool and tool.custom:
            text = jsontext.as_text(call.arguments.get("input", call.arguments or ""))
            return item | {"type": "custom_tool_call", "input": text}
        return item | {"arguments": jsontext.dumps(call.arguments).decode()}

    def _declare(
        self, tools: list[Any], namespace: str | None, about: str, names: set[str]
    ) -> None:
        def read(tool: Any) -> None:
            kind = required(tool, "type", str)
            if kind in _CALLABLE:
                self._add(tool, namespace, about, names)
            elif kind == "namespace" and namespace is None:
                inner, name = required(tool, "tools", list), required(tool, "name", str)
                self._declare(inner, name, optional(tool, "description", str) or "", names)
            else:
                self._left_out = True

        self._check_count(tools)
        each(tools, "tools", read)
        self._check_count(self._tools)

    def _add(self, tool: Any, namespace: str | None, about: str, names: set[str]) -> None:
        name = required(tool, "name", str)
        full = joined_name(namespace, name)
        # A later list may replace a tool, but `a__b` must not replace `b` of the namespace `a`.
        earlier = self._tools.get(full)
        if not name or full in names or (earlier and earlier.name != name):
            raise BadField("name", "must be neither empty nor the name of another tool")
        names.add(full)
        description = optional(tool, "description", str) or ""
        if about and not description:
            # The namespace's description is cut short, because each of its many tools may get a
            # copy.
            description = about[:1000]
        custom = tool["type"] == "custom"
        schema = _text_schema(tool) if custom else optional(tool, "parameters", dict)
        spec = (
            ToolSpec(full, description) if schema is None else ToolSpec(full, description, schema)
        )
        self._tools[full] = _Declared(spec, name, namespace, custom)

    def _check_count(self, tools: list[Any] | dict[str, Any]) -> None:
        if len(tools) > self._limits.max_tools:
            problem = f"are too many: {self._limits.exceeded('max_tools')}"
            raise BadField("tools", problem, "max_tools")

    def _choice(self, fields: dict[str, Any]) -> dict[str, Any]:
        if fields.get("type") != "allowed_tools":
            if chosen := self._chosen(fields):
                return chosen
            raise _forced("type")
        mode = choice(fields, "mode", _MODES, "auto")
        allowed = [*filter(None, each(required(fields, "tools", list), "tools", self._chosen))]
        if mode == "required" and not allowed:
            raise _forced("tools")
        return {"type": "allowed_tools", "mode": mode, "tools": allowed}

    def _chosen(self, fields: Any) -> dict[str, Any] | None:
        if required(fields, "type", str) not in _CALLABLE:
            return None
        name = full_name(fields)
        if name not in self._tools:
            raise Unusable("name", "is not among the tools")
        return {"type": "function", "name": name}


def full_name(fields: Any) -> str:
    """Return the name by which a model knows the tool that a call or a choice names."""
    return joined_name(optional(fields, "namespace", str), required(fields, "name", str))


def echo_tools(tools: list[Any]) -> list[dict[str, Any]]:
    """Return checked `tools` as a response repeats them.

    Only functions are repeated, because Open Responses has no shape for other tools.
    """
    echoed = []
    for tool in tools:
        if type(tool) is UsualTool:
            name, description, parameters = tool.name, tool.description, tool.parameters or None
        elif tool["type"] == "function":
            name, description, parameters = map(tool.get, ("name", "description", "parameters"))
        else:
            continue
        # `strict` is always false, since this server does not make a model keep to the schema.
        function = {"type": "function", "name": name, "strict": False, "parameters": parameters}
        echoed.append(function | {"description": description or None})
    return echoed


class _Specs(tuple[ToolSpec, ...]):
    """A tuple that is never the object `()`, so that a model's `tools=()` is seen as a change."""


class _Declared(NamedTuple):
    spec: ToolSpec
    name: str
    namespace: str | None
    custom: bool


def _forced(param: str) -> Unusable:
    return Unusable(param, "forces a kind of tool that this model cannot use", "unsupported_value")


def _text_schema(tool: Any) -> dict[str, Any]:
    text = {"type": "string"}
    form = optional(tool, "format", dict) or {}
    if form.get("type") == "grammar":
        grammar = f"{form.get('syntax')} grammar:\n{form.get('definition')}"
        text["description"] = f"Text that follows this {grammar}"
    return {"type": "object", "properties": {"input": text}, "required": ["input"]}
