"""Checks what a client sends, since the upstream sees every request under the operator's key.

The walls are closed by default: a field, tool or item passes only if `allowlist.py` has it or the
operator allows it by name. They return a copy with just the keys that they have checked, and the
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
_NON_CONTENT_KEYS = {"id", "type", "status", "internal_chat_message_metadata_passthrough"}
_NON_TEXT_KEYS = {*_NON_CONTENT_KEYS, "role", "phase"}
_LOOKED_UP_BY_ID = {*ITEMS, *OUTPUTS} - {"reasoning"}
_ROUTING_LABEL = "tags"  # LiteLLM chooses a deployment by this key of `metadata`.
_VARIANT = re.compile(r"(_preview)?(_\d{4}_\d\d_\d\d)?$")
_has_scheme = re.compile(r"\s*[a-zA-Z][\w+.-]*:").match
_is_web_address = re.compile(r"(?i)https?://").match


class Allowed:
    """The names that the operator allows. Letter case is ignored, and `*` allows every name.

    `tool_types` are the types of the operator's own tools. A client must be able to resend their
    items.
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


class Walls:
    """Checks the JSON of one request. Each method raises BadField for what may not pass."""

    def __init__(self, allowed: Allowed) -> None:
        self.url_refusals: list[BadField] = []
        """A refusal for each web address found, which applies only if the upstream is private."""
        self._allowed = allowed

    def fields(self, fields: JSONObject) -> JSONObject:
        """Return a request's fields, other than `input`, as they go upstream."""
        return self._object(fields, FIELDS, "", False)

    def item(self, item: Any, path: str) -> JSONObject | None:
        """Return one input item as it goes upstream, or None if it is left out."""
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
            raise _refusal(f"{path}.type", name, f"is {kind[:100]!r}, which is not allowed")
        elif kind in HOSTED_OUTPUTS:
            passed = self._object(item, HOSTED_OUTPUTS[kind], path, True)
        else:
            passed = self._settings(item, path, _OWN_IDS)
        if "id" in self._allowed:
            return passed
        if _names_a_stored_item(kind, passed):
            if kind == "web_search_call":  # Some servers make such items, and clients resend them.
                return None
            raise _refusal(f"{path}.id", "id", "would name an item in the operator's account")
        if kind in _LOOKED_UP_BY_ID and not any(
            v for key, v in passed.items() if key not in _NON_TEXT_KEYS
        ):
            passed.pop("id", None)  # A server might also look up an item whose content is empty.
        return passed

    def url(self, url: str, path: str, name: str) -> None:
        """Check an address that the upstream would fetch. `name` is the key that holds it."""
        if url[:5].lower() == "data:" or name in self._allowed:
            return
        # It could name a local file, or something that a proxy resolves.
        if not _is_web_address(url):
            raise _refusal(path, name, "is not a web address")
        problem = "would have the upstream fetch from inside its own network"
        self.url_refusals.append(_refusal(path, name, problem))

    def _object(
        self, value: JSONObject, keys: Mapping[str, Shape], path: str, past_output: bool
    ) -> JSONObject:
        """Return a copy of an object whose allowed keys are `keys`.

        An unknown key is refused, unless the object is part of a `past_output`. It is then dropped,
        so that a client can resend whatever a server has given it.
        """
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
                # The error advises the whole path, which allows less than the bare key does. A path
                # with an index cannot be allowed.
                raise _refusal(place, key if "[" in place else place)
        return passed

    def _value(self, value: Any, shape: Shape, path: str, key: str, past_output: bool) -> Any:
        """Return a copy of the value of `key`, which has to fit `shape`."""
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
                raise _refusal(path, name, f"may only be {' or '.join(sorted(shape))}")
        elif (shape is Rule.TOOL or key == "container") and key not in self._allowed:
            raise _refusal(path, key, "would name an object in the operator's account")

    def _typed(
        self, value: JSONObject, types: Mapping[str, JSONObject], path: str, past_output: bool
    ) -> JSONObject:
        """Return a copy of a tool or a content part, whose `type` decides its allowed keys."""
        kind = value.get("type")
        if type(kind) is not str:
            raise BadField(f"{path}.type", "must be a string", "invalid_type")
        if kind in types:
            return self._object(value, types[kind], path, past_output)
        if kind not in self._allowed:
            raise _refusal(f"{path}.type", kind, f"is {kind[:100]!r}, which is not allowed")
        return self._settings(value, path, {"type": Rule.SCALAR})

    def _settings(self, value: JSONObject, path: str, known: Mapping[str, Shape]) -> JSONObject:
        """Return a copy of an object that the operator has allowed, but whose keys we do not know.

        Every key passes, except one whose name suggests a stored object, a model or an address.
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


def tool_family(tool_type: str) -> str:
    """Return a tool's type without its `_preview` or date. Its items' types begin with that."""
    return _VARIANT.sub("", tool_type)


def _refusal(param: str, name: str, problem: str = "is not allowed") -> BadField:
    """Return the error for the value at `param`, which advises the operator to allow `name`."""
    advice = f"this gateway's operator can let it through with allow={name[:100]!r}"
    return BadField(param, f"{problem}; {advice}", "not_allowed")


def _tool_of(item_type: str) -> str:
    """Return the family of the tool that makes items of this type."""
    return "mcp" if item_type.startswith("mcp_") else re.sub(r"_call(_output)?$", "", item_type)


def _wrong_case(path: str) -> BadField:
    problem = "differs only in case from another field, and some servers would read it as that one"
    return BadField(path, problem, "not_allowed")


def _names_a_stored_item(kind: str, item: JSONObject) -> bool:
    """Whether an item has an id and no content, so that a server would look it up by that id."""
    # Reasoning with only an id is left out later, and is not refused.
    if kind == "reasoning" or not item.get("id"):
        return False
    if kind == "image_generation_call":
        return not item.get("result")
    return all(value is None or key in _NON_CONTENT_KEYS for key, value in item.items())
