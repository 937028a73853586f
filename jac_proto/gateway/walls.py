"""Judges what a client sends, since the upstream sees every request under the operator's key.

The walls are closed by default: a field, tool or item passes only if `listed` has it or the
operator allows it by name. They give back a copy with just the keys that they have judged, and the
upstream request is encoded from that copy. So a key that is repeated, or spelled in another case,
cannot mean one thing here and another upstream.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from jac_proto.gateway.allowlist import (
    FIELDS,
    HOSTED_OUTPUTS,
    ITEMS,
    OUTPUTS,
    PARTS,
    TOOLS,
    Rule,
    Shape,
)
from jac_proto.responses.response import JSONObject
from jac_proto.responses.server.body import UsualTool
from jac_proto.responses.server.fields import BadField

# In the settings of an allowed tool, the last word of a key tells what its value can do.
_SETTINGS: dict[str, Shape] = {
    **dict.fromkeys(("id", "ids", "model", "models"), Rule.REFUSED),
    **dict.fromkeys(("url", "urls", "uri"), Rule.URL),
    **dict.fromkeys(("data", "image", "audio", "video"), Rule.MEDIA),
    **dict.fromkeys(("schema", "arguments", "action", "results", "annotations"), Rule.DATA),
    "container": {"type": frozenset({"auto"})},
    "tools": Rule.SETTINGS,
}
_OWN_IDS = {"type": Rule.SCALAR, "id": Rule.SCALAR, "call_id": Rule.SCALAR}
_NO_CONTENT = {"id", "type", "status", "internal_chat_message_metadata_passthrough"}
_NO_TEXT = {*_NO_CONTENT, "role", "phase"}
_LOOKED_UP = {*ITEMS, *OUTPUTS} - {"reasoning"}
_ROUTING_LABEL = "tags"  # LiteLLM chooses a deployment by it.
_VARIANT = re.compile(r"(_preview)?(_\d{4}_\d\d_\d\d)?$")
_has_scheme = re.compile(r"\s*[a-zA-Z][\w+.-]*:").match
_is_web_address = re.compile(r"(?i)https?://").match


def refusal(param: str, name: str, problem: str = "is not allowed") -> BadField:
    """The error for the value at `param`, which `name` in `allow` would let through."""
    advice = f"this gateway's operator can let it through with allow={name[:100]!r}"
    return BadField(param, f"{problem}; {advice}", "not_allowed")


def tool_family(tool_type: str) -> str:
    """A tool's type without its `_preview` or date, which is how its items' types begin."""
    return _VARIANT.sub("", tool_type)


class Allowed:
    """The names that the operator allows. Case does not count, and `*` is every name.

    `tool_types` are those of the operator's own tools, whose items a client must be able to resend.
    """

    def __init__(self, names: Iterable[str], tool_types: Iterable[str] = ()) -> None:
        self.names = frozenset(name.casefold() for name in names)
        self._families = [tool_family(name) for name in (*self.names, *tool_types)]

    def __contains__(self, name: str) -> bool:
        return "*" in self.names or name.casefold() in self.names

    def admits_item(self, item_type: str) -> bool:
        """Whether this type of item is allowed, by its own name or by its tool's."""
        if item_type in self:
            return True
        if item_type in HOSTED_OUTPUTS or item_type.endswith(("_call", "_call_output")):
            return any(_tool_of(item_type) == family for family in self._families)
        return item_type in self._families


def _tool_of(item_type: str) -> str:
    return "mcp" if item_type.startswith("mcp_") else re.sub(r"_call(_output)?$", "", item_type)


class Walls:
    """Judges the JSON of one request. Each method raises BadField for what may not pass."""

    def __init__(self, allowed: Allowed) -> None:
        self.fetches: list[BadField] = []
        """A refusal for each web address, which applies only if the upstream is private."""
        self._allowed = allowed

    def fields(self, fields: JSONObject) -> JSONObject:
        """A request's fields, other than `input`, as they go upstream."""
        return self._object(fields, FIELDS, "", False)

    def item(self, item: Any, path: str) -> JSONObject | None:
        """One input item as it goes upstream, or None if it is left out."""
        if type(item) is not dict:
            raise BadField(path, "must be an object", "invalid_type")
        kind = item.get("type") or "message"
        if type(kind) is not str:
            raise BadField(f"{path}.type", "must be a string", "invalid_type")
        if kind in ITEMS:
            passed = self._object(item, ITEMS[kind], path, item.get("role") == "assistant")
        elif kind in OUTPUTS:
            passed = self._object(item, OUTPUTS[kind], path, True)
        elif not self._allowed.admits_item(kind):
            name = _tool_of(kind) if kind in HOSTED_OUTPUTS else kind
            raise refusal(f"{path}.type", name, f"is {kind[:100]!r}, which is not allowed")
        elif kind in HOSTED_OUTPUTS:
            passed = self._object(item, HOSTED_OUTPUTS[kind], path, True)
        else:
            passed = self._settings(item, path, _OWN_IDS)
        if "id" in self._allowed:
            return passed
        if _names_a_stored_item(kind, passed):
            if kind == "web_search_call":  # Some servers make such items, and clients resend them.
                return None
            raise refusal(f"{path}.id", "id", "would name an item in the operator's account")
        if kind in _LOOKED_UP and not any(v for key, v in passed.items() if key not in _NO_TEXT):
            passed.pop("id", None)  # With only empty content, a server might look it up too.
        return passed

    def url(self, url: str, path: str, name: str) -> None:
        """Judge an address that the upstream would fetch. `name` is its key."""
        if url[:5].lower() == "data:" or name in self._allowed:
            return
        if not _is_web_address(url):  # Such as a local file, or a name that a proxy resolves.
            raise refusal(path, name, "is not a web address")
        problem = "would have the upstream fetch from inside its own network"
        self.fetches.append(refusal(path, name, problem))

    def _object(
        self, value: JSONObject, keys: Mapping[str, Shape], path: str, past_output: bool
    ) -> JSONObject:
        passed = {}
        for key, member in value.items():
            shape = keys.get(key)
            if shape is Rule.SCALAR and type(member) not in (dict, list):
                passed[key] = member
                continue
            place = f"{path}.{key}" if path else key
            if shape is not None and shape is not Rule.REFUSED:
                passed[key] = self._value(member, shape, place, key, past_output)
            elif member is None:
                continue  # SDKs write null for a field that is not set.
            elif shape is None and key.casefold() in keys:
                raise _wrong_case(place)
            elif self._allows(key, place):
                passed[key] = member
            elif shape is Rule.REFUSED or not past_output:
                # A path allows less than a bare name does, so advise it where it has no index.
                raise refusal(place, key if "[" in place else place)
        return passed

    def _value(self, value: Any, shape: Shape, path: str, key: str, past_output: bool) -> Any:
        if shape is Rule.DATA or type(value) is UsualTool:
            return value
        if type(value) is list:
            return [
                self._value(each, shape, f"{path}[{index}]", key, past_output)
                for index, each in enumerate(value)
            ]
        if type(value) is not dict:
            self._scalar(value, shape, path, key)
            return value
        if shape is Rule.TOOL:
            return self._typed(value, TOOLS, path, False)
        if shape is Rule.PART:
            return self._typed(value, PARTS, path, past_output)
        if shape is Rule.SETTINGS:
            return self._settings(value, path, {})
        if self._allows(key, path):
            return value
        if shape is Rule.LABELS:
            labels = {
                name: Rule.SCALAR
                for name, label in value.items()
                if type(label) not in (dict, list) and name.casefold() != _ROUTING_LABEL
            }
            return self._object(value, labels, path, False)
        return self._object(value, shape if isinstance(shape, Mapping) else {}, path, past_output)

    def _scalar(self, value: Any, shape: Shape, path: str, key: str) -> None:
        if type(value) is not str:
            return
        if shape is Rule.URL or (shape is Rule.MEDIA and _has_scheme(value)):
            self.url(value, path, key)
        elif isinstance(shape, frozenset):
            name = value if key == "type" else key
            if value not in shape and not self._allows(name, path):
                raise refusal(path, name, f"may only be {' or '.join(sorted(shape))}")
        elif (shape is Rule.TOOL or key == "container") and key not in self._allowed:
            raise refusal(path, key, "would name an object in the operator's account")

    def _typed(
        self, value: JSONObject, types: Mapping[str, JSONObject], path: str, past_output: bool
    ) -> JSONObject:
        kind = value.get("type")
        if type(kind) is not str:
            raise BadField(f"{path}.type", "must be a string", "invalid_type")
        if kind in types:
            return self._object(value, types[kind], path, past_output)
        if kind not in self._allowed:
            raise refusal(f"{path}.type", kind, f"is {kind[:100]!r}, which is not allowed")
        return self._settings(value, path, {"type": Rule.SCALAR})

    def _settings(self, value: JSONObject, path: str, known: Mapping[str, Shape]) -> JSONObject:
        """Judge an object that the operator has allowed, but whose keys we do not know.

        It passes, but for the keys that still name an object, a model or an address.
        """
        keys = {
            key: _SETTINGS.get(key.casefold().rpartition("_")[2], Rule.SETTINGS)
            for key in value
            if key.casefold() not in known
        }
        return self._object(value, {**keys, **known}, path, False)

    def _allows(self, key: str, path: str) -> bool:
        """Whether `allow` has a field's own name, or its path, such as `reasoning.mode`."""
        return key in self._allowed or path in self._allowed


def _wrong_case(path: str) -> BadField:
    problem = "differs only in case from another field, and some servers would read it as that one"
    return BadField(path, problem, "not_allowed")


def _names_a_stored_item(kind: str, item: JSONObject) -> bool:
    """Whether an item has an id and no content, so that a server would look it up by that id."""
    if kind == "reasoning" or not item.get("id"):  # Such reasoning is left out, not refused.
        return False
    if kind == "image_generation_call":
        return not item.get("result")
    return all(value is None or key in _NO_CONTENT for key, value in item.items())
