"""A model's request as a Responses request, and the events of its reply as a model's outputs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

from jac_proto import jsontext
from jac_proto.errors import JacError, ModelError
from jac_proto.limits import Limits
from jac_proto.model import (
    Finish,
    Image,
    Item,
    Memo,
    Message,
    ModelRequest,
    Output,
    StoredFile,
    Thinking,
    ToolCall,
    ToolCallDelta,
)
from jac_proto.responses.errors import ResponseError
from jac_proto.responses.events import (
    ArgumentsDelta,
    Event,
    Finished,
    ItemAdded,
    ReasoningDelta,
    TextDelta,
)
from jac_proto.responses.request import build_request, image_bytes, image_type, input_items, message
from jac_proto.responses.response import JSONObject, Response, member

ReadFile: TypeAlias = Callable[[StoredFile], bytes | None]
"""Gives an upload's bytes, or None if they are no longer to be had."""

_MEMO = "upstream_reasoning"


def has_files(request: ModelRequest) -> bool:
    """Whether `upstream_request` will call its `read`."""
    return any(_files(request.conversation))


def upstream_request(
    request: ModelRequest, fixed: Mapping[str, Any], read: ReadFile, limits: Limits
) -> JSONObject:
    """The streamed request for `request`, with the `fixed` fields. Raises ModelError."""
    reasoning = {"effort": request.effort} | ({"summary": "auto"} if request.depth else {})
    fields = {
        **request.options,
        "instructions": _instructions(request),
        "reasoning": reasoning if request.effort else None,
        **fixed,
        "input": _input(request.conversation, defaultdict(str)),
        "tools": request.tools,
        "stream": True,
    }
    bare = build_request(**fields)
    if not has_files(request):
        return bare
    parts = _attachments(request, read, limits.max_body_size - len(jsontext.dumps(bare)), limits)
    return bare | {"input": _input(request.conversation, parts)}


class Translator:
    """Turns the events of one reply into what a model yields."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._calls: dict[int, int] = {}  # From an item's position to the call's number.
        self._summary_part: tuple[int, int] | None = None

    def outputs(self, events: Iterable[Event]) -> Iterator[Output]:
        """What `events` amount to. Raises ModelError for a call that cannot be run."""
        for event in events:
            if isinstance(event, TextDelta):
                yield event.delta
            elif isinstance(event, ReasoningDelta):
                # Each part of a summary is a paragraph.
                part = event.output_index, event.part_index
                gap = "" if self._summary_part in (None, part) else "\n\n"
                self._summary_part = part
                yield Thinking(gap + event.delta)
            elif isinstance(event, ItemAdded) and event.item.get("type") == "function_call":
                number = self._calls.setdefault(event.output_index, len(self._calls))
                name, call_id = member(event.item, "name", str), member(event.item, "call_id", str)
                yield ToolCallDelta(number, "", name or None, call_id or None)
            elif isinstance(event, ArgumentsDelta) and event.output_index in self._calls:
                yield ToolCallDelta(self._calls[event.output_index], event.delta)
            elif isinstance(event, Finished):
                yield from self._ending(event.response)

    def failure(self, error: JacError) -> Iterator[Output]:
        """What is left to yield after `error`. Ends by raising ModelError, fit for a client."""
        if not isinstance(error, ResponseError):
            # Its text would show where the upstream is.
            raise ModelError("the upstream server cannot be reached")
        if usage := error.partial.usage:
            yield usage
        if error.partial.incomplete_reason == "content_filter":
            yield Finish("content_filter")
        elif error.status in (401, 403):
            # Such messages quote the key, often in a masked form that we cannot recognise.
            raise ModelError(f"the upstream server refused the gateway (HTTP {error.status})")
        else:
            raise ModelError(f"upstream: {error}")

    def _ending(self, response: Response) -> Iterator[Output]:
        if usage := response.usage:
            yield usage
        if response.status == "incomplete":
            yield Finish("length")
            return
        if response.status != "completed" or not all(call.complete for call in response.calls):
            raise ModelError("upstream: the response was left unfinished")
        try:
            calls = [call.parse(self._limits) for call in response.calls]
        except ValueError:
            raise ModelError("upstream: a tool call's arguments are not a JSON object") from None
        if any(item.get("type") == "reasoning" for item in response.output):
            yield _memo(response)
        yield from calls


def _memo(response: Response) -> Memo:
    """Servers want reasoning back unchanged, in front of the very item that it led to."""
    steps, reasoning = [], []
    for item in response.output:
        if item.get("type") == "reasoning":
            reasoning.append(item)
            continue
        is_answer = Response(output=[item]).text
        if is_answer or item.get("type") == "function_call":
            steps.append({"type": item["type"], "id": item.get("id"), "reasoning": reasoning})
        reasoning = []
    return Memo({_MEMO: steps})


def _input(conversation: Iterable[Item], parts: Mapping[int, str | Image]) -> list[JSONObject]:
    """A reply stands in the conversation as its text, then its memo, then its calls."""
    items: list[JSONObject] = []
    call_steps: Iterator[JSONObject] = iter(())
    for item in conversation:
        if isinstance(item, Message):
            content = [parts[id(p)] if isinstance(p, StoredFile) else p for p in item.content]
            items.append(message(item.role, *content))
            call_steps = iter(())
        elif isinstance(item, Memo):
            steps = item.data.get(_MEMO, [])
            call_steps = (step for step in steps if step["type"] == "function_call")
            said = [step for step in steps if step["type"] == "message"]
            if said and items and items[-1].get("role") == "assistant":
                text = {"type": "output_text", "text": items.pop()["content"], "annotations": []}
                items += _after_reasoning(said[0], message("assistant", text))
        elif isinstance(item, ToolCall) and (step := next(call_steps, None)):
            items += _after_reasoning(step, *input_items([item]))
        else:
            items += input_items([item])
    return items


def _after_reasoning(step: JSONObject, item: JSONObject) -> list[JSONObject]:
    named = {"id": step["id"], "status": "completed"} if step["id"] else {}
    return [*step["reasoning"], item | named]


def _instructions(request: ModelRequest) -> str | None:
    """The API has no field for an environment or modules, so they join the instructions."""
    sections = [request.instructions] if request.instructions else []
    if request.environment:
        sections.append(_tagged("environment", jsontext.dumps(dict(request.environment)).decode()))
    for module in request.modules:
        sections.append(
            _tagged("module", module.content, name=module.name, language=module.language)
        )
    return "\n\n".join(sections) or None


def _tagged(tag: str, text: str, **attributes: str | None) -> str:
    shown = "".join(f" {k}={jsontext.dumps(v).decode()}" for k, v in attributes.items() if v)
    return f"<{tag}{shown}>\n{text}\n</{tag}>"


def _files(items: Iterable[Item]) -> Iterator[StoredFile]:
    for item in items:
        if isinstance(item, Message):
            yield from (part for part in item.content if isinstance(part, StoredFile))


def _attachments(
    request: ModelRequest, read: ReadFile, room: int, limits: Limits
) -> dict[int, str | Image]:
    """What to send for each upload, by its `id`. The newest have first claim on the room.

    One in the latest message that cannot go fails the reply. An earlier one becomes a note, or
    it would fail every reply from then on.
    """
    latest = {id(file) for file in _files([request.message])}
    files = list(_files(reversed(request.conversation)))
    uses = Counter(map(id, files))
    parts: dict[int, str | Image] = {}
    for file in files:
        if id(file) in parts:
            continue
        try:
            size = file.size * uses[id(file)]
            if size <= room:  # Worth reading. Base64 or JSON's escapes will make it larger.
                parts[id(file)] = part = _attachment(file.name, read(file))
                size = len(jsontext.dumps(message("user", part))) * uses[id(file)]
            if size > room:
                raise ValueError(limits.exceeded("max_body_size"))
            room -= size
        except ValueError as error:
            problem = f"the attachment {file.name} cannot go to the model: {error}"
            if id(file) in latest:
                raise ModelError(problem) from None
            parts[id(file)] = f"[{problem}]"
    return parts


def _attachment(name: str, data: bytes | None) -> str | Image:
    if data is None:
        raise ValueError("the server no longer has it as it was uploaded")
    if image_type(data):
        return image_bytes(data)
    with suppress(UnicodeError):
        if b"\0" not in data:
            return _tagged("file", data.decode("utf-8-sig"), name=name)
    raise ValueError("it is neither UTF-8 text nor a PNG, JPEG, GIF or WebP image")
