"""The JAC edge: turns a model's Responses events and items into its plain outputs."""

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
    """Translates one reply. Its methods raise ModelError for a response that is of no use."""

    def __init__(self, request: ModelRequest, limits: Limits) -> None:
        self._limits = limits
        self._names = {upstream_name(tool.name): tool.name for tool in request.tools}
        self._relay = Relay(Assembly(limits, self), limits, lambda event: None)
        self._outputs: list[Output] = []
        self._calls: dict[Item, int] = {}  # Each call's number, by which JAC previews it.
        self._streamed: set[Item] = set()
        self._paragraph: Item | Part | None = None
        self._latest: Output | None = None

    def token(self, output: Output) -> Output | None:
        """The short path: what a delta amounts to if it goes where the last one did."""
        latest = self._latest
        if latest is None or not (isinstance(output, Delta) and self._relay.continued(output)):
            return None
        if type(latest) is str:
            return output.delta
        if type(latest) is ToolCallDelta:
            return ToolCallDelta(latest.index, output.delta)
        return Thinking(output.delta)

    def outputs(self, output: Output) -> list[Output]:
        """What `output` amounts to. A plain one stays as it is."""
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
        """What is left when the model has ended. Unless its reply is `whole`, no call is run."""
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
        if item.type == "message" and item.data.get("phase") != "commentary":
            self._outputs.append(text)
            return
        gap = "" if self._paragraph in (None, paragraph) else "\n\n"
        self._paragraph = paragraph
        self._outputs.append(Thinking(gap + text))

    def _end(self, response: Response) -> None:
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
        """The name under which the client gets a call.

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
    """Each call whose arguments were broken, and then its error, for a plain model to read."""
    names = {call.call_id: call.name for call in Response(output=memo.items).calls}
    for answer in memo.answers:
        call_id = member(answer, "call_id", str)
        yield ToolCall(names.get(call_id, ""), {}, call_id)
        yield ToolResult(call_id, member(answer, "output", str), True)
