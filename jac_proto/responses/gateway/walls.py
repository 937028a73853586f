"""What a client may not ask of the upstream, which the gateway reaches with the operator's key."""

import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from jac_proto.errors import ModelError
from jac_proto.responses.response import JSONObject

_CHOICE = "would choose another model or price"
_OBJECT = "would name an object in the operator's account"
FETCH = "would have the upstream fetch from inside its own network"

_FIELDS = {
    **dict.fromkeys(("models", "provider", "service_tier", "route", "preset"), _CHOICE),
    **dict.fromkeys(("plugins", "fallbacks", "api_base", "base_url", "api_key"), _CHOICE),
    # A proxy such as LiteLLM merges these into its own request.
    **dict.fromkeys(("extra_body", "extra_headers", "custom_llm_provider"), _CHOICE),
    **dict.fromkeys(("conversation", "prompt", "previous_response_id", "background"), _OBJECT),
}
_NESTED = {
    "model": _CHOICE,
    **dict.fromkeys(("file_id", "file_ids", "vector_store_ids", "skill_id"), _OBJECT),
    **dict.fromkeys(("container_id", "connector_id", "comparison_response_id"), _OBJECT),
}
# Providers keep adding hosted tools, so in a tool the last word of a name is enough.
_IN_TOOLS = {"model": _CHOICE, "models": _CHOICE, "id": _OBJECT, "ids": _OBJECT}
# These ask other models, which a prompt can choose if the tool does not.
_DELEGATING = ("openrouter:advisor", "openrouter:subagent", "openrouter:fusion")
# The user's own data, and records of what a hosted tool did. No server acts on a name in them.
_INERT = frozenset(
    {"schema", "input_schema", "output_schema", "arguments", "format"}
    | {"metadata", "client_metadata", "annotations", "action", "results"}
)
_WITH_A_SCHEMA = ("function", "tool_search")  # Any other tool's `parameters` are its settings.
# These hold base64, which has no colon, but some servers take an address there too.
_MEDIA = ("file_data", "data", "image", "audio", "video")
_has_scheme = re.compile(r"\s*[a-zA-Z][\w+.-]*:").match


class Breach(NamedTuple):
    """A field that goes past a wall. `name` is what the operator would allow."""

    param: str
    name: str
    reason: str

    def error(self) -> ModelError:
        """The refusal."""
        message = f"{self.param} {self.reason}, and this gateway does not allow {self.name}"
        return ModelError(message, status=400, code="not_allowed", param=self.param)


def breaches(fields: JSONObject, allow: Collection[str]) -> Iterator[Breach]:
    """Every breach among a client's fields. `FETCH` matters only for a private upstream."""
    for key, value in fields.items():
        name = key.casefold()  # Servers written in Go read `Models` as `models`.
        if name in allow or key in _INERT:
            continue
        if name not in _FIELDS:
            yield from _inside(name, value, key, allow)
        elif value and not (name == "service_tier" and value in ("auto", "default")):
            yield Breach(key, name, _FIELDS[name])


def _inside(
    name: str, value: Any, param: str, allow: Collection[str], in_tool: bool = False
) -> Iterator[Breach]:
    in_tool = in_tool or name == "tools"
    if isinstance(value, list):
        for index, each in enumerate(value):
            yield from _inside(name, each, f"{param}[{index}]", allow, in_tool)
    elif isinstance(value, dict):
        if name == "input" and _is_reference(value) and "id" not in allow:
            yield Breach(f"{param}.id", "id", _OBJECT)
        for key, each in value.items():
            inner = key.casefold()
            if not each or inner in allow or key in _INERT:
                continue
            if key == "parameters" and all(kind in _WITH_A_SCHEMA for kind in _types(value)):
                continue
            if reason := _NESTED.get(inner) or (in_tool and _IN_TOOLS.get(inner.split("_")[-1])):
                yield Breach(f"{param}.{key}", inner, reason)
            else:
                yield from _inside(inner, each, f"{param}.{key}", allow, in_tool)
    elif isinstance(value, str):
        if name == "container":
            yield Breach(param, name, _OBJECT)
        elif in_tool and name == "type" and value in _DELEGATING and value not in allow:
            yield Breach(param, value, _CHOICE)
        elif _is_address(name, value):
            yield Breach(param, name, FETCH)


def _types(fields: JSONObject) -> list[Any]:
    return [value for key, value in fields.items() if key.casefold() == "type"]


def _is_reference(item: JSONObject) -> bool:
    """An item that has an id and no content stands for one that the server has stored."""
    filled = {key.casefold() for key, value in item.items() if value is not None}
    kinds = _types(item)
    if "image_generation_call" in kinds and not item.get("result"):
        return "id" in filled
    return "item_reference" in kinds or ("id" in filled and filled <= {"id", "type", "status"})


def _is_address(name: str, value: str) -> bool:
    named = name.endswith(("url", "urls", "uri")) or (name in _MEDIA and bool(_has_scheme(value)))
    return named and value[:5].lower() != "data:"
