"""`echo`, a scripted stand-in for a model."""

import re
from collections.abc import AsyncGenerator, Iterable, Iterator
from functools import partial
from itertools import takewhile

from jac_bindings._driver.runtime.workers import run_blocking
from jac_bindings._driver.server.outputs import Outputs, RunScope, Tap
from jac_proto._support.jsontext import loads
from jac_proto.errors import LimitExceeded, ModelError
from jac_proto.limits import DEFAULT_LIMITS
from jac_proto.model import (
    Message,
    ModelRequest,
    Output,
    SendFile,
    Thinking,
    ToolCall,
    ToolCallDelta,
    ToolResult,
    Usage,
)
from jac_proto.transfer.names import safe_name

_WORD = re.compile(r"\S+\s*|\s+")
_CALL = re.compile(r"/call\s+(\S+)(.*)", re.DOTALL)
_LOOP = re.compile(r"/loop\s+([0-9]{1,9})\s+(\S+)(.*)", re.DOTALL)
_SEND = re.compile(r"/send\s+(\S.*)")
_THOUGHT = "The script says to repeat this.\n"


class Echo:
    """The class of `echo`."""

    name = "echo"

    def __call__(self, request: ModelRequest) -> Outputs:
        """Return the reply to `request`, to read with `yield from` or `async for`."""
        return Outputs(partial(_script, request))


async def _script(
    request: ModelRequest, scope: RunScope, tap: Tap | None
) -> AsyncGenerator[Iterable[Output], None]:
    text, results = request.message.text, _results(request)
    yield [Usage(sum(1 for _ in _WORD.finditer(text)))]
    if request.depth and not results:
        yield [Thinking(_THOUGHT), Usage(0, len(_THOUGHT.split()), len(_THOUGHT.split()))]
    if found := _LOOP.fullmatch(text) or _CALL.fullmatch(text):
        *rounds, name, arguments = found.groups()
        if len(results) < int(rounds[0] if rounds else 1):
            arguments = arguments.strip() or "{}"
            call = ToolCall(name, _object(arguments))
            yield [ToolCallDelta(0, arguments, name), call, Usage(0, 1)]
            return
        text = results[0].output if results else ""
    elif found := _SEND.fullmatch(text.strip()):
        name = found[1]
        path = request.folder / name if request.folder and name == safe_name(name) else None
        if path is None or not await run_blocking(scope.rt, path.is_file):
            raise ModelError(f"you have uploaded no file named {name[:200]!r}")
        yield [SendFile(path)]
        text = f"Here is {name}."
    yield _words(text)


def _words(text: str) -> Iterator[Output]:
    words = 0
    for words, word in enumerate(_WORD.finditer(text), 1):  # noqa: B007
        yield word[0]
    yield Usage(0, words)


def _results(request: ModelRequest) -> list[ToolResult]:
    """Return the tool outputs since the user last spoke, newest first."""
    since = takewhile(
        lambda item: not (isinstance(item, Message) and item.role == "user"),
        reversed(request.conversation),
    )
    return [item for item in since if isinstance(item, ToolResult)]


def _object(text: str) -> dict[str, object]:
    try:
        arguments = loads(text, DEFAULT_LIMITS)
    except (ValueError, LimitExceeded):
        arguments = None
    if not isinstance(arguments, dict):
        raise ModelError("a tool's arguments must be a JSON object")
    return arguments


echo = Echo()
"""A scripted model for trials and tests, which streams the user's text back word by word.

It first thinks one line if the request's depth is above 0, and it counts a word as a token. Three
commands exercise tools and files:

- `/call NAME JSON` calls a tool, and streams its output.
- `/loop N NAME` calls it for N rounds.
- `/send NAME` offers a file that the same user has uploaded.

Calling it with a `ModelRequest` returns `Outputs`, so a model of your own can wrap it.
"""
