"""Reads the fields of a request's JSON, and refuses a bad one by its name."""

from collections.abc import Collection
from typing import Any

from jac_proto.errors import JacError

NUMBER = (int, float)
_KINDS: dict[type, str] = {
    str: "a string",
    bool: "true or false",
    int: "an integer",
    float: "a number",
    list: "an array",
    dict: "an object",
}


class Refusal(JacError):
    """A request that we cannot honour, because of the field `param`."""

    def __init__(self, param: str, problem: str, code: str = "invalid_value") -> None:
        super().__init__(param, problem, code)
        self.param = param
        self.problem = problem
        self.code = code

    def __str__(self) -> str:
        return f"{self.param} {self.problem}"

    def inside(self, parent: str) -> "Refusal":
        """The same refusal, named from one level up. So good requests build no names."""
        return Refusal(f"{parent}.{self.param}" if self.param else parent, self.problem, self.code)


def unsupported(param: str) -> Refusal:
    """The refusal of a feature that this server lacks."""
    return Refusal(param, "is not supported by this server", "unsupported_parameter")


def required(fields: Any, name: str, *kinds: type) -> Any:
    """The value of `name` in the object `fields`, which must be of one of the `kinds`."""
    if type(fields) is not dict:
        raise Refusal("", "must be an object", "invalid_type")
    value = fields.get(name)
    if type(value) in kinds:
        return value
    if value is None:
        raise Refusal(name, "is required", "missing_required_parameter")
    words = "a number" if kinds == NUMBER else " or ".join(_KINDS[kind] for kind in kinds)
    raise Refusal(name, f"must be {words}", "invalid_type")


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


def none_of(name: str, allowed: Collection[str]) -> Refusal:
    """The refusal of a word that is not among those `allowed`."""
    return Refusal(name, f"must be one of: {', '.join(allowed)}", "unsupported_value")
