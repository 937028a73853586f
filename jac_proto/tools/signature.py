"""Reads what a callable says about itself: its name, its parameters and their descriptions.

`inspect.signature` is not enough for a tool. It keeps the keywords that a partial has bound, which
the model must not set, and it does not say in which module an annotation should be evaluated.
"""

import contextlib
import inspect
import re
import sys
import typing
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import attrs

# These find the parameters' section in a Google, NumPy or Sphinx docstring. docstring_parser drops
# prose for which it has no place, so it is given only that section.
_INDENTED = r"(?:\n+[ \t].*)"
_NAMES = r"[*\w]+(?:, *[*\w]+)*"
_SECTIONS = {
    "GOOGLE": rf"^(?:Keyword )?(?:Args|Arguments|Parameters|Params):[ \t]*{_INDENTED}+",
    "NUMPYDOC": rf"^(?:Other )?Parameters\n-+(?:\n+{_NAMES} *(?::.*)?$(?!\n-){_INDENTED}*)+",
    "REST": rf"^:(?:param|parameter|arg|argument|key|keyword|type) .*{_INDENTED}*",
}
STARRED = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@attrs.frozen
class Unwrapped:
    """The parameters that a caller still has to fill, and the function that declares them."""

    inner: Any
    parameters: list[inspect.Parameter]
    bound: frozenset[str] = frozenset()
    """The keywords that a partial has bound. The model may not set them."""

    def hint(self, parameter: inspect.Parameter) -> Any:
        """Evaluate one parameter's annotation, leaving the others alone. Raises NameError."""
        if parameter.annotation is parameter.empty:
            return Any
        module = sys.modules.get(getattr(self.inner, "__module__", ""))
        namespace = getattr(self.inner, "__globals__", None) or getattr(module, "__dict__", {})
        holder = SimpleNamespace(__annotations__={"hint": parameter.annotation})
        return typing.get_type_hints(holder, namespace, include_extras=True)["hint"]


def unwrap(function: Callable[..., Any]) -> Unwrapped:
    """Find the parameters of `function`, looking through partials, methods and decorators."""
    if isinstance(function, partial):
        return _bind(unwrap(function.func), function.args, function.keywords)
    if inspect.ismethod(function):
        return _bind(unwrap(function.__func__), (function.__self__,), {})
    if hasattr(function, "__wrapped__") and _passes_on(function):
        return unwrap(function.__wrapped__)
    if inspect.isfunction(call := type(function).__call__) and not isinstance(function, type):
        return _bind(unwrap(call), (function,), {})
    try:
        signature = inspect.signature(function, follow_wrapped=isinstance(function, type))
    except ValueError:  # A function that is written in C may have no signature.
        signature = inspect.signature(lambda *args, **kwargs: None)
    return Unwrapped(function, list(signature.parameters.values()))


def labels(function: Callable[..., Any]) -> tuple[str, str]:
    """Return a callable's name and docstring."""
    while isinstance(function, partial) and not hasattr(function, "__name__"):
        function = function.func
    if name := getattr(function, "__name__", None):
        wrapped = getattr(function, "__wrapped__", None)
        # Wrapping a partial copies no name, and the docstring of the class `partial`.
        if isinstance(wrapped, partial) and function.__doc__ == partial.__doc__:
            return labels(wrapped)
        # A class would inherit a docstring, such as the manual of pydantic's `BaseModel`.
        text = function.__doc__ if isinstance(function, type) else inspect.getdoc(function)
        return name, inspect.cleandoc(text or "")
    kind = type(function)
    return kind.__name__, inspect.cleandoc(function.__doc__ or kind.__call__.__doc__ or "")


def split_docstring(text: str) -> tuple[str, dict[str, str]]:
    """Return a docstring without its sections on parameters, and each parameter's description."""
    for style, pattern in _SECTIONS.items():
        if sections := re.findall(pattern, text, re.MULTILINE):
            import docstring_parser as parser

            try:
                parsed = [
                    parser.parse("\n" + each.removeprefix("Keyword "), parser.DocstringStyle[style])
                    for each in sections
                ]
            except parser.ParseError:
                break
            described = {
                name.strip(): parameter.description
                for section in parsed
                for parameter in section.params
                for name in parameter.arg_name.split(",")
                if parameter.description
            }
            return re.sub(rf"{pattern}\n*", "", text, flags=re.MULTILINE).strip(), described
    return text, {}


def is_async(function: Callable[..., Any]) -> bool:
    """Return True if calling `function` only makes a coroutine, and so cannot block."""
    while isinstance(function, partial):
        function = function.func
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def _passes_on(wrapper: Callable[..., Any]) -> bool:
    """Return True if a wrapper passes its arguments on, and does not name its own parameters."""
    with contextlib.suppress(ValueError):
        own = inspect.signature(wrapper, follow_wrapped=False).parameters.values()
        return any(parameter.kind in STARRED for parameter in own)
    return True


def _bind(found: Unwrapped, args: tuple[Any, ...], keywords: dict[str, Any]) -> Unwrapped:
    places = [each.name for each in found.parameters if each.kind < each.VAR_POSITIONAL]
    taken = {*places[: len(args)], *keywords}
    left = [each for each in found.parameters if each.name not in taken]
    return Unwrapped(found.inner, left, found.bound.union(keywords))
