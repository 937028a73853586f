"""A request's tools once a model that wraps the upstream has changed them."""

from collections.abc import Collection
from typing import Any

import attrs

from jac_proto.model import ModelRequest
from jac_proto.responses.gateway.names import upstream_name
from jac_proto.responses.request import build_request
from jac_proto.responses.response import JSONObject, joined_name, member


def declarations(items: list[Any]) -> list[JSONObject]:
    """The items that do nothing but declare tools."""
    return [item for item in items if item.get("type") == "additional_tools"]


def with_tools(fields: JSONObject, request: ModelRequest) -> JSONObject:
    """`fields`, offering just `request.tools`.

    Those that the client declared keep their form, since its calls must come back in that form.
    """
    theirs = {tool.name: tool for tool in request.as_read["tools"]} if request.raw else {}
    kept = {tool.name for tool in request.tools if theirs.get(tool.name) == tool}
    added = [
        attrs.evolve(tool, name=upstream_name(tool.name))
        for tool in request.tools
        if tool.name not in kept
    ]
    fields = dict(fields)
    tools = _only(fields.pop("tools", None) or [], kept)
    if tools := tools + build_request(tools=added).get("tools", []):
        fields["tools"] = tools
    if items := member(fields, "input", list):
        fields["input"] = [
            item | {"tools": _only(item["tools"], kept)}
            if item.get("type") in ("additional_tools", "tool_search_output")
            else item
            for item in items
        ]
    return fields


def _only(tools: list[Any], names: Collection[str], namespace: str | None = None) -> list[Any]:
    kept = []
    for tool in tools:
        if tool["type"] == "namespace" and namespace is None:
            if inner := _only(tool["tools"], names, tool["name"]):
                kept.append(tool | {"tools": inner})
        elif (
            tool["type"] in ("function", "custom") and joined_name(namespace, tool["name"]) in names
        ):
            kept.append(tool)
    return kept
