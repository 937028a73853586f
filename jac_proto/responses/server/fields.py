"""Reads the fields of a request's JSON, and refuses a bad one by its name."""

from collections.abc import Callable, Collection
from typing import Any, Self

from jac_proto.errors import ModelError

NUMBER = (int, float)
_KINDS: dict[type, str] = {
    str: "a string",
    bool: "true or false",
    int: "an integer",
    float: "a number",
    list: "an array",
    dict: "an object",
}


class BadField(ModelError):
    """A request that no model could honour, because of the field `param`."""

    def __init__(self, param: str, problem: str, code: str = "invalid_value") -> None:
        super().__init__(f"{param} {problem}", status=400, code=code, param=param)
        self._problem = problem

    def inside(self, parent: str) -> Self:
        """The same refusal, named from one level up. So good requests build no names."""
        param = f"{parent}.{self.param}" if self.param else parent
        return type(self)(param, self._problem, self.code or "")


class Unusable(BadField):
    """A field that only `ModelRequest.raw` can carry. A gateway may yet honour it."""


def unsupported(param: str) -> Unusable:
    """The refusal of a feature that a plain model lacks."""
    return Unusable(param, "is not supported by this model", "unsupported_parameter")


def required(fields: Any, name: str, *kinds: type) -> Any:
    """The value of `name` in the object `fields`, which must be of one of the `kinds`."""
    if type(fields) is not dict:
        raise BadField("", "must be an object", "invalid_type")
    value = fields.get(name)
    if type(value) in kinds:
        return value
    if value is None:
        raise BadField(name, "is required", "missing_required_parameter")
    words = "a number" if kinds == NUMBER else " or ".join(_KINDS[kind] for kind in kinds)
    raise BadField(name, f"must be {words}", "invalid_type")


def optional(fields: Any, name: str, *kinds: type) -> Any:
    """Like `required`, but a field that is absent or null gives None."""
    if type(fields) is dict and fields.get(name) is None:
        return None
    return required(fields, name, *kinds)


def choice(fields: Any, name: str, allowed: Collection[str], default: str | None = None) -> Any:
    """One of the `allowed` words, or `default` if the field is absent or null."""
    value = optional(fields, name, str)
    if value is None:
        return default
    if value not in allowed:
        raise none_of(name, allowed)
    return value


def none_of(name: str, allowed: Collection[str]) -> Unusable:
    """The refusal of a word that is not among those `allowed`."""
    return Unusable(name, f"must be one of: {', '.join(allowed)}", "unsupported_value")


def nested(fields: Any, name: str, read: Callable[[dict[str, Any]], Any]) -> Any:
    """What `read` makes of the object under `name`, or None if there is none."""
    value = optional(fields, name, dict)
    try:
        return None if value is None else read(value)
    except BadField as error:
        raise error.inside(name) from None


def each(items: list[Any], name: str, read: Callable[[Any], Any]) -> list[Any]:
    """What `read` makes of each of the `items`, which stand under `name`."""
    values: list[Any] = []
    try:
        for item in items:
            values.append(read(item))
    except BadField as error:
        raise error.inside(f"{name}[{len(values)}]") from None
    return values
