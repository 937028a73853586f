"""Reads and checks the fields of a request's JSON, and refuses a bad one by its name.

There are two kinds of refusal. `BadField` means that no model could honour the request, so it is
refused at once. `Unusable` means that only a model that reads the raw JSON could, such as a
gateway. It becomes the request's `objection`, and fails only the reply of a plain model.
"""

from collections.abc import Callable, Collection
from typing import Any, Self

from msgspec import Raw

from jac_proto.errors import ModelError
from jac_proto.model import DEPTHS

_NUMBER = (int, float)
_KINDS: dict[type, str] = {
    str: "a string",
    bool: "true or false",
    int: "an integer",
    float: "a number",
    list: "an array",
    dict: "an object",
}
_DEPTHS = {"none": 0, **DEPTHS, "xhigh": DEPTHS["high"], "max": DEPTHS["high"]}
_UNSUPPORTED = ("context_management", "conversation", "moderation", "prompt", "top_logprobs")
_TEXTS = ("instructions", "model", "previous_response_id", "prompt_cache_key", "safety_identifier")
_RANGES = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}
_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys((*_TEXTS, "reasoning", "max_output_tokens", "max_tool_calls")),
    "background": False,
    "frequency_penalty": 0,
    "metadata": {},
    "parallel_tool_calls": True,
    "presence_penalty": 0,
    "service_tier": "default",
    "temperature": 1,
    "text": {"format": {"type": "text"}},
    "top_logprobs": 0,
    "top_p": 1,
    "truncation": "disabled",
}


class BadField(ModelError):
    """A request that no model could honour, because of the field `param`."""

    def __init__(self, param: str, problem: str, code: str = "invalid_value") -> None:
        super().__init__(f"{param} {problem}", status=400, code=code, param=param)
        self._problem = problem

    def inside(self, parent: str) -> Self:
        """Return the same refusal with `parent` in front of its `param`.

        The name is built as the error passes outwards, so a good request never pays for building
        one.
        """
        param = f"{parent}.{self.param}" if self.param else parent
        return type(self)(param, self._problem, self.code or "")


class Unusable(BadField):
    """A field that only `ModelRequest.raw` can carry. A gateway may yet honour it."""


def read_settings(body: dict[str, Any], object_to: Callable[[Unusable], None]) -> dict[str, Any]:
    """Return the keys that a response repeats from its request, except `store` and the tools.

    Raises BadField. A field that only a plain model would fail on is passed to `object_to`.
    """
    for name in _UNSUPPORTED:
        if body.get(name):
            object_to(unsupported(name))
    # The other values of `include` ask for details of items that a plain model never makes, so they
    # can be ignored.
    if "message.output_text.logprobs" in (include := optional(body, "include", list) or []):
        object_to(unsupported(f"include[{include.index('message.output_text.logprobs')}]"))
    settings = dict(_DEFAULTS)
    for name, value in body.items():
        if value is not None and name in _DEFAULTS:
            try:
                settings[name] = _read_setting(body, name)
            except Unusable as error:
                object_to(error)
    return settings


def unsupported(param: str) -> Unusable:
    """Return the refusal of a feature that a plain model lacks."""
    return Unusable(param, "is not supported by this model", "unsupported_parameter")


def required(fields: Any, name: str, *kinds: type) -> Any:
    """Return the value of `name` in the object `fields`, which must be of one of the `kinds`."""
    if type(fields) is not dict:
        raise BadField("", "must be an object", "invalid_type")
    value = fields.get(name)
    if type(value) in kinds:
        return value
    if value is None:
        raise BadField(name, "is required", "missing_required_parameter")
    words = "a number" if kinds == _NUMBER else " or ".join(_KINDS[kind] for kind in kinds)
    raise BadField(name, f"must be {words}", "invalid_type")


def optional(fields: Any, name: str, *kinds: type) -> Any:
    """Like `required`, but a field that is absent or null gives None."""
    if type(fields) is dict and fields.get(name) is None:
        return None
    return required(fields, name, *kinds)


def choice(fields: Any, name: str, allowed: Collection[str], default: str | None = None) -> Any:
    """Return one of the `allowed` words, or `default` if the field is absent or null."""
    value = optional(fields, name, str)
    if value is None:
        return default
    if value not in allowed:
        raise none_of(name, allowed)
    return value


def none_of(name: str, allowed: Collection[str]) -> Unusable:
    """Return the refusal of a word that is not among those `allowed`."""
    return Unusable(name, f"must be one of: {', '.join(allowed)}", "unsupported_value")


def nested(fields: Any, name: str, read: Callable[[dict[str, Any]], Any]) -> Any:
    """Return what `read` makes of the object under `name`, or None if there is none."""
    value = optional(fields, name, dict)
    try:
        return None if value is None else read(value)
    except BadField as error:
        raise error.inside(name) from None


def each(items: list[Any], name: str, read: Callable[[Any], Any]) -> list[Any]:
    """Return what `read` makes of each of the `items`, which stand under `name`."""
    values: list[Any] = []
    try:
        for item in items:
            values.append(read(item))
    except BadField as error:
        raise error.inside(f"{name}[{len(values)}]") from None
    return values


def depth_of(effort: str | None) -> int:
    """Return the thinking depth for an effort. A word that we do not know counts as medium."""
    return _DEPTHS.get(effort or "", DEPTHS["medium"])


def _read_setting(body: dict[str, Any], name: str) -> Any:
    # `parse_body` leaves it raw only if it is a string.
    if name == "instructions" and type(body[name]) is Raw:
        return body[name]
    if name in _TEXTS:
        return required(body, name, str)
    if name in _RANGES:
        value, (least, most) = required(body, name, *_NUMBER), _RANGES[name]
        if not least <= value <= most:
            raise BadField(name, f"must be between {least} and {most}")
        return value
    match name:
        case "max_output_tokens" | "max_tool_calls":
            if required(body, name, int) < 1:
                raise BadField(name, "must be at least 1")
            return body[name]
        case "metadata":
            return required(body, name, dict)
        case "parallel_tool_calls" | "background":
            return required(body, name, bool)
        case "service_tier":
            return required(body, name, str) or "default"
        case "reasoning":
            return nested(body, name, _reasoning)
        case "text":
            return nested(body, name, _text)
        case "truncation":
            return choice(body, name, ("auto", "disabled"))
    return _DEFAULTS[name]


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
