"""Tools made from typed functions, and the sets in which a model is offered them.

Everything that can be wrong with a function is found when its `Tool` is made, so a mistake shows
at set-up and not in the middle of a conversation.
"""

import inspect
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from itertools import takewhile
from typing import Any, TypeAlias

import attrs

from jac_proto.errors import JacError, LocalProtocolError
from jac_proto.model import ToolCall, ToolSpec
from jac_proto.tools.annotations import Field, describe, fitted, union_members
from jac_proto.tools.schema import Schema
from jac_proto.tools.signature import STARRED, Unwrapped, is_async, labels, split_docstring, unwrap


class ToolError(JacError):
    """Raise this in a tool or in `approve` to fail the call with a text that the model sees."""


@attrs.define
class ToolContext:
    """Given to a tool, or to `approve`, if it has a parameter of this type.

    The model does not see that parameter.
    """

    call_id: str
    """The id of the call that is being run."""
    send_file: Callable[..., Any]
    """`send_file(source, name=None)` uploads a file in a JAC session. An async tool awaits it."""
    cancelled: bool = False
    """Set once nobody waits for the result. A function that takes long should then return."""


class Tool:
    """A function that a model may call.

    Wherever tools are taken, a bare function will do. Wrap one in this class to set its options.

    Args:
        function: A plain or async callable. Its annotations give the JSON Schema, and the model's
            arguments are checked against them.
        name: Replaces the function's name. A lambda needs one.
        description: Replaces the function's docstring.
        parameters: An explicit JSON Schema. Arguments are then passed unchecked, as keywords.
        concurrent: Lets a call run at the same time as the calls next to it in a round, if their
            tools are concurrent too.

    Raises:
        LocalProtocolError: The function has no name, yields, or has a parameter that JSON Schema
            cannot describe.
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
        if not callable(function):
            raise LocalProtocolError(f"a tool must be callable, and {function!r:.80} is not")
        own_name, text = labels(function)
        if (name := name or own_name).startswith("<"):
            raise LocalProtocolError(f"{function!r} is not a named function; use Tool(f, name=...)")
        self.function = function
        """The function that the tool calls."""
        self.concurrent = concurrent
        """Whether its calls may overlap those of other concurrent tools."""
        self.is_async = is_async(function)
        """Whether the function is declared async."""
        self._checked = parameters is None
        self._contexts: list[str] = []
        # A JSON key maps to its parameter's name and field. An alias makes key and name differ.
        self._fields: dict[str, tuple[str, Field]] = {}
        self._definitions: Schema = {}
        try:
            if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
                raise TypeError("it yields, and a tool must return its result")
            found = unwrap(function)
            self._read_parameters(found)
        except (TypeError, ValueError) as error:
            raise LocalProtocolError(f"cannot describe the tool {name}: {error}") from None
        self._bound = found.bound
        self._positional = [each for each in found.parameters if each.kind is each.POSITIONAL_ONLY]
        if parameters is None:
            text, notes = split_docstring(text)
            parameters = self._schema(notes)
        self.spec = ToolSpec(name, text if description is None else description, parameters)
        """The tool as a model sees it."""

    def fit(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments in the JSON types that the schema names, such as 4 for `"4"`.

        Args:
            arguments: The arguments as the model wrote them.

        Raises:
            ToolError: An argument is unknown, or cannot be read as its type.
        """
        try:
            if not self._checked:
                if taken := arguments.keys() & self._bound:
                    raise ValueError(f"{min(taken)} cannot be set")
                return arguments
            fit = {}
            for key, value in arguments.items():
                if key not in self._fields:
                    raise ValueError(f"there is no parameter {key!r}")
                fit[key] = fitted(value, self._fields[key][1].schema, self._definitions, f"$.{key}")
            return fit
        except ValueError as error:
            raise self._invalid(error) from None

    def bind(self, arguments: dict[str, Any], context: ToolContext) -> Callable[[], Any]:
        """Check the arguments, and return a function that calls the tool with them.

        Args:
            arguments: What `fit` has returned.
            context: The value for any `ToolContext` parameter.

        Raises:
            ToolError: An argument is missing or invalid.
        """
        values = {} if self._checked else dict(arguments)
        try:
            for key, (name, field) in self._fields.items():
                if key in arguments:
                    values[name] = field.read(arguments[key])
                elif field.required:
                    raise ValueError(f"{key} is missing")
                elif field.make_default:
                    values[name] = field.make_default()
        except ValueError as error:
            raise self._invalid(error) from None
        for name in self._contexts:
            values[name] = context
        placed = []
        for parameter in self._positional:
            placed.append(value := values.pop(parameter.name, parameter.default))
            if value is parameter.empty:
                raise self._invalid(f"{parameter.name} is missing")
        return partial(self.function, *placed, **values)

    def _invalid(self, why: object) -> ToolError:
        return ToolError(f"invalid arguments for {self.spec.name}: {why}")

    def _read_parameters(self, found: Unwrapped) -> None:
        if self._checked and tuple(each.kind for each in found.parameters) == STARRED:
            raise TypeError("it names no parameters; use functools.wraps, or give `parameters`")
        for parameter in found.parameters:
            if parameter.kind in STARRED:
                continue
            name = parameter.name
            try:
                if _is_context(found, parameter):
                    self._contexts.append(name)
                elif self._checked:
                    hint = found.hint(parameter)
                    field = describe(name, hint, parameter.default, self._definitions)
                    self._fields[field.key] = name, field
            except Exception as error:  # Evaluating an annotation can raise anything.
                raise TypeError(f"its parameter {name}: {error}") from None

    def _schema(self, notes: dict[str, str]) -> Schema:
        fields = self._fields.values()
        for name, field in fields:
            if name in notes:
                field.schema.setdefault("description", notes[name])
        schema = {
            "type": "object",
            "properties": {field.key: field.schema for _, field in fields},
            "required": [field.key for _, field in fields if field.required],
            "additionalProperties": False,
        }
        return schema | {"$defs": self._definitions} if self._definitions else schema


ToolLike: TypeAlias = Tool | Callable[..., Any]
"""A `Tool`, or a function from which to make one."""
Approve: TypeAlias = (
    Callable[[ToolCall], bool | Awaitable[bool]]
    | Callable[[ToolCall, ToolContext], bool | Awaitable[bool]]
)
"""A function that is asked before each tool runs. Only `True` lets the tool run."""


class Toolbox:
    """The tools that a model is offered, and the function that approves their calls.

    The bindings make one from their `tools` and `approve` options. Make your own for `ToolRunner`.

    Args:
        tools: Functions and `Tool` values to run, and `ToolSpec` values whose calls you answer.
        approve: Asked before each tool runs. Only True lets the tool run.

    Raises:
        LocalProtocolError: Two tools have one name, or a function cannot be used.
    """

    def __init__(
        self, tools: Iterable[ToolLike | ToolSpec] = (), approve: Approve | None = None
    ) -> None:
        if isinstance(tools, str) or not isinstance(tools, Iterable):
            raise LocalProtocolError(f"tools must be given as a list, not as {tools!r:.80}")
        self.approve = approve
        """The function that is asked before each tool runs, if there is one."""
        self.approver = None if approve is None else Approver(approve)
        self.tools: dict[str, Tool] = {}
        """The tools that have a function, by name."""
        self.specs: list[ToolSpec] = []
        """Every tool, as a model sees it."""
        self.names: set[str] = set()
        """The names of all the tools."""
        for given in tools:
            tool = given if isinstance(given, Tool | ToolSpec) else Tool(given)
            spec = tool.spec if isinstance(tool, Tool) else tool
            if spec.name in self.names:
                raise LocalProtocolError(f"two tools are named {spec.name}")
            self.names.add(spec.name)
            self.specs.append(spec)
            if isinstance(tool, Tool):
                self.tools[spec.name] = tool

    def updated(self, add: "Toolbox", remove: Iterable[str]) -> "Toolbox":
        """Return a changed copy with the same `approve`. Calls already made keep this toolbox.

        Args:
            add: Tools to add, or to put in the place of others with their names.
            remove: The names of tools to take away.

        Raises:
            LocalProtocolError: A name to remove is unknown.
        """
        gone = set(remove)
        if unknown := gone - self.names:
            raise LocalProtocolError(f"there is no tool {min(unknown)!r} to remove")
        specs = {spec.name: spec for spec in self.specs if spec.name not in gone}
        merged = {name: self.tools.get(name, spec) for name, spec in specs.items()}
        merged |= {spec.name: add.tools.get(spec.name, spec) for spec in add.specs}
        return Toolbox(merged.values(), self.approve)


class Approver:
    """Calls an `approve` function with a `ToolCall`, and with a `ToolContext` if it takes one."""

    def __init__(self, function: Approve) -> None:
        if not callable(function):
            raise LocalProtocolError("`approve` must be a function of a ToolCall")
        self.is_async = is_async(function)
        self._function: Callable[..., object] = function
        try:
            found = unwrap(function)
            named = [each for each in found.parameters if each.kind not in STARRED]
            contexts = [each for each in named if _is_context(found, each)]
        except Exception as error:  # Evaluating an annotation can raise anything.
            raise LocalProtocolError(f"cannot read the parameters of `approve`: {error}") from None
        # The call is passed by position, so any context that comes before it must be too.
        placed = [each for each in found.parameters if each.kind < each.VAR_POSITIONAL]
        self._before = len(list(takewhile(contexts.__contains__, placed)))
        self._after = sum(each.kind is each.POSITIONAL_ONLY for each in contexts[self._before :])
        self._keywords = [each.name for each in contexts[self._before + self._after :]]

    def bind(self, call: ToolCall, context: ToolContext) -> Callable[[], object]:
        """Return a function that asks about `call`."""
        placed = [*[context] * self._before, call, *[context] * self._after]
        return partial(self._function, *placed, **dict.fromkeys(self._keywords, context))


def _is_context(found: Unwrapped, parameter: inspect.Parameter) -> bool:
    """Return True if the parameter is annotated as a `ToolContext`."""
    try:
        return ToolContext in union_members(found.hint(parameter))
    except Exception:
        # Any other annotation may name something that only a type checker imports.
        if "ToolContext" in str(parameter.annotation):
            raise
        return False
