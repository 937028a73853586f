"""Translates a model's Responses events and items into the plain outputs that JAC can carry.

The events are read by the same `Assembly` as on the Responses client, so both see the same
response. Text and previews are passed on as they come. Tool calls are passed on only when the
response is complete, after a `RelayedMemo` that keeps its items for the next upstream request.
"""

from collections.abc import Iterator

import attrs

from jac_proto.errors import ModelError
from jac_proto.gateway.conversation import upstream_name
from jac_proto.limits import Limits
from jac_proto.model import ModelRequest, Output, Thinking, ToolCall, ToolCallDelta, ToolResult
from jac_proto.model.conversation import RelayedMemo
from jac_proto.responses.assembly import Assembly, Item, Listener, Part
from jac_proto.responses.events import Delta, Finished
from jac_proto.responses.relay import RELAYED, Relay
from jac_proto.responses.request import bad_arguments, input_items
from jac_proto.responses.response import JSONObject, Response, joined_name, member


class Translator(Listener):
    """Translates one reply. Its methods raise ModelError for a refusal or a broken response."""

    def __init__(self, request: ModelRequest, limits: Limits) -> None:
        self._limits = limits
        self._names = {upstream_name(tool.name): tool.name for tool in request.tools}
        self._relay = Relay(Assembly(limits, self), limits, lambda event: None)
        self._outputs: list[Output] = []
        self._calls: dict[Item, int] = {}  # JAC identifies the preview of a call by this number.
        self._streamed: set[Item] = set()
        self._paragraph: Item | Part | None = None
        self._latest: Output | None = None

    @property
    def model(self) -> str | None:
        """The model that the latest response names."""
        return self._relay.model

    def token(self, output: Output) -> Output | None:
        """Translate a delta that continues the same text as the last one. This is the fast path.

        The result is None for any other output, which must then go to `outputs`.
        """
        latest = self._latest
        if latest is None or not (isinstance(output, Delta) and self._relay.continued(output)):
            return None
        if type(latest) is str:
            return output.delta
        if type(latest) is ToolCallDelta:
            return ToolCallDelta(latest.index, output.delta)
        return Thinking(output.delta)

    def outputs(self, output: Output) -> list[Output]:
        """Return the plain outputs for `output`. One that is already plain is returned as it is."""
        if not isinstance(output, RELAYED):
            self._relay.note(output)
            return [output]
        self._outputs, self._latest = [], None
        if response := self._relay.add(output):
            if isinstance(output, Finished) and output.response.out_of_tokens:
                response = attrs.evolve(response, status="incomplete")
            self._outputs += self._relay.summary(response)
            self._end(response)
        return self._outputs

    def finish(self, whole: bool) -> list[Output]:
        """Return the last outputs once the model has ended. They include calls only if `whole`."""
        self._outputs = []
        self._end(self._relay.finish(whole))
        return self._outputs

    def item_added(self, item: Item, event: JSONObject | None) -> None:
        """Begin the preview of a call."""
        if item.type == "function_call":
            number, call_id = len(self._calls), member(item.data, "call_id", str)
            self._calls[item] = number
            self._outputs.append(ToolCallDelta(number, "", self._name(item.data), call_id))

    def text_added(self, part: Part, text: str, event: JSONObject) -> None:
        """Pass on a piece of the answer, of the thinking or of a call."""
        item = part.item
        if item in self._calls:
            self._outputs.append(ToolCallDelta(self._calls[item], text))
        elif part.kind and part.kind.field == "text":
            self._streamed.add(item)
            self._add_text(item, text, part)
        else:
            return
        self._latest = self._outputs[-1]

    def item_done(self, item: Item, event: JSONObject | None) -> None:
        """Pass on the text of an item that had no deltas."""
        if item not in self._streamed:
            whole = Response(output=[item.data])
            if text := whole.text or whole.commentary or whole.reasoning:
                self._add_text(item, text, item)

    def whole_item(self, item: Item) -> None:
        """Pass on an item as if it had been streamed."""
        self.item_added(item, None)
        if item in self._calls and (arguments := member(item.data, "arguments", str)):
            self._outputs.append(ToolCallDelta(self._calls[item], arguments))
        self.item_done(item, None)

    def _add_text(self, item: Item, text: str, paragraph: Item | Part) -> None:
        """Pass `text` on as answer or as thinking. A blank line separates parts of the thinking."""
        if item.type == "message" and item.data.get("phase") != "commentary":
            self._outputs.append(text)
            return
        gap = "" if self._paragraph in (None, paragraph) else "\n\n"
        self._paragraph = paragraph
        self._outputs.append(Thinking(gap + text))

    def _end(self, response: Response) -> None:
        """Pass on the finished response's memo and its tool calls."""
        if response.refusal:
            raise ModelError(f"the model refused: {response.refusal}", code="refusal")
        # A call that came without an id needs one, so that its error can be told from another's.
        items = [
            item | {"call_id": member(item, "id", str) or f"call_at_{index}"}
            if item["type"] == "function_call" and not member(item, "call_id", str)
            else item
            for index, item in enumerate(response.output)
        ]
        calls, answers = [], []
        for item in items if response.status == "completed" else ():
            for call in Response("completed", [item]).calls:
                if not call.complete:
                    raise ModelError("the response left a tool call unfinished")
                try:
                    arguments = call.parse(self._limits).arguments
                    calls.append(ToolCall(self._name(item), arguments, call.call_id))
                except ValueError as error:
                    answers.append(bad_arguments(call, error))
        if items:
            self._outputs += (RelayedMemo(items=items, answers=input_items(answers)), *calls)

    def _name(self, call: JSONObject) -> str:
        """Return the name under which the client gets a call.

        JAC has no namespaces, so a call in one is for none of the client's tools. It gets a name
        that the client has not declared, and the client answers that it has no such tool.
        """
        name = member(call, "name", str)
        if not (namespace := call.get("namespace")):
            return self._names.get(name, name)
        name = joined_name(str(namespace), name)
        while name in self._names.values():
            name += "_"
        return name


def broken_calls(memo: RelayedMemo) -> Iterator[ToolCall | ToolResult]:
    """Yield each call with broken arguments, and then its error, for a plain model to read."""
    names = {call.call_id: call.name for call in Response(output=memo.items).calls}
    for answer in memo.answers:
        call_id = member(answer, "call_id", str)
        yield ToolCall(names.get(call_id, ""), {}, call_id)
        yield ToolResult(call_id, member(answer, "output", str), True)
