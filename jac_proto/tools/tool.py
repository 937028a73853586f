"""Tools made from typed functions."""

import inspect
import sys
import typing
from collections.abc import Callable, Iterable
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeAlias

import attrs
import msgspec

from jac_proto.errors import JacError, LocalProtocolError
from jac_proto.model import ToolSpec

_STARRED = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_ARGUMENTS = "_ToolArguments"  # It shares `$defs` with the names of users' types.


class ToolError(JacError):
    """A call that cannot be run. The model sees the text as the tool's output."""


@attrs.define
class ToolContext:
    """Given to a tool that has a parameter of this type."""

    call_id: str
    send_file: Callable[..., Any]
    """`send_file(source, name=None)` uploads a file in a JAC session. An async tool awaits it."""
    cancelled: bool = False
    """Nobody waits for the result any more, so a long tool should return."""


class Tool:
    """A function that a model may call.

    The name, description and schema come from the function unless given. Arguments are checked
    against its annotations; with an explicit `parameters` schema they are passed as they come.
    A `concurrent` tool may run beside its concurrent neighbours in a round.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        parameters: dict[str, Any] | None = None,
        concurrent: bool = False,
    ) -> None:
        inner = function.func if isinstance(function, partial) else function
        name = name or getattr(inner, "__name__", "<unnamed>")
        if not callable(function) or name.startswith("<"):
            raise LocalProtocolError(f"{function!r} is not a named function; use Tool(f, name=...)")
        self.function = function
        self.concurrent = concurrent
        self.is_async = any(map(inspect.iscoroutinefunction, (inner, type(inner).__call__)))
        # What a partial has bound is its author's choice, not the model's.
        self._bound = function.keywords.keys() if isinstance(function, partial) else ()
        self._context: str | None = None
        self._arguments: type[msgspec.Struct] | None = None
        try:
            fields = self._fields(_globals(inner), checked=parameters is None)
            if parameters is None:
                self._arguments = msgspec.defstruct(
                    _ARGUMENTS, fields, kw_only=True, forbid_unknown_fields=True
                )
                parameters = _schema(self._arguments)
        except (TypeError, NameError, ValueError) as error:
            raise LocalProtocolError(f"cannot describe the tool {name}: {error}") from None
        if description is None:
            description = inspect.getdoc(inner) or ""
        self.spec = ToolSpec(name, description, parameters)

    def bind(self, arguments: dict[str, Any], context: ToolContext) -> Callable[[], Any]:
        """The call with these arguments. Raises ToolError if they do not fit."""
        if self._arguments is not None:
            try:
                checked = msgspec.convert(arguments, self._arguments)
            except (msgspec.ValidationError, UnicodeError) as error:
                raise ToolError(f"invalid arguments for {self.spec.name}: {error}") from None
            arguments = {name: getattr(checked, name) for name in arguments}
        elif taken := arguments.keys() & self._bound:
            raise ToolError(f"invalid arguments for {self.spec.name}: {min(taken)} cannot be set")
        if self._context:
            arguments = {**arguments, self._context: context}
        return partial(self.function, **arguments)

    def _fields(self, namespace: dict[str, Any], checked: bool) -> list[Any]:
        fields: list[Any] = []
        for name, parameter in inspect.signature(self.function).parameters.items():
            if parameter.kind is parameter.POSITIONAL_ONLY:
                raise TypeError(f"the parameter {name} is positional-only")
            if name in self._bound or parameter.kind in _STARRED:
                continue
            try:
                hint = _resolve(parameter, namespace)
            except NameError:  # It may name what only a type checker imports.
                if checked or "ToolContext" in str(parameter.annotation):
                    raise
                continue
            if hint is ToolContext:
                self._context = name
            elif parameter.default is parameter.empty:
                fields.append((name, hint))
            elif isinstance(parameter.default, str | int | float | None):
                fields.append((name, hint, parameter.default))
            else:
                fields.append((name, hint, msgspec.UNSET))
        return fields


ToolLike: TypeAlias = Tool | Callable[..., Any]


def _globals(function: Any) -> dict[str, Any]:
    function = inspect.unwrap(function)
    module = sys.modules.get(getattr(function, "__module__", ""))
    return getattr(function, "__globals__", None) or getattr(module, "__dict__", {})


def _resolve(parameter: inspect.Parameter, namespace: dict[str, Any]) -> Any:
    if parameter.annotation is parameter.empty:
        return Any
    holder = SimpleNamespace(__annotations__={"hint": parameter.annotation})
    return typing.get_type_hints(holder, namespace, include_extras=True)["hint"]


def _schema(arguments: type[msgspec.Struct]) -> dict[str, Any]:
    _, definitions = msgspec.json.schema_components([arguments], ref_template="#/$defs/{name}")
    schema: dict[str, Any] = definitions.pop(_ARGUMENTS)
    del schema["title"]
    return {**schema, "$defs": definitions} if definitions else schema


class Toolbox:
    """Tools by name."""

    def __init__(self, tools: Iterable[ToolLike] = ()) -> None:
        self.tools: dict[str, Tool] = {}
        for given in tools:
            tool = given if isinstance(given, Tool) else Tool(given)
            if self.tools.setdefault(tool.spec.name, tool) is not tool:
                raise LocalProtocolError(f"two tools are named {tool.spec.name}")

    @property
    def specs(self) -> list[ToolSpec]:
        """The tools as a model sees them."""
        return [tool.spec for tool in self.tools.values()]

    def find(self, name: str) -> Tool:
        """The tool of that name. Raises ToolError."""
        if name not in self.tools:
            raise ToolError(f"there is no tool named {name}")
        return self.tools[name]
