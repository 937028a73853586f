"""The JAC edge: turns a model's Responses events and items into its plain outputs."""

from collections.abc import Iterator

import attrs

from jac_proto.errors import ModelError
from jac_proto.limits import Limits
from jac_proto.model import (
    Finish,
    ModelRequest,
    Output,
    Thinking,
    ToolCall,
    ToolCallDelta,
    ToolResult,
    Usage,
)
from jac_proto.model.conversation import RelayedMemo
from jac_proto.responses.events import Delta, Finished
from jac_proto.responses.gateway.names import upstream_name
from jac_proto.responses.history import bad_arguments
from jac_proto.responses.lifecycle import Lifecycle
from jac_proto.responses.relay import RELAYED, Relay
from jac_proto.responses.request import input_items
from jac_proto.responses.response import JSONObject, Response, joined_name, member, whole_number

END: JSONObject = {}
"""Stands for the model's end, which ends the items that no response has."""
_TEXTS = {
    "response.output_text.delta",
    "response.reasoning.delta",
    "response.reasoning_text.delta",
    "response.reasoning_summary_text.delta",
}


class Translator:
    """Translates one reply. Its methods raise ModelError for a response that is of no use."""

    def __init__(self, request: ModelRequest, limits: Limits) -> None:
        self.cut_short = False
        """Set this before `END` if the reply was cut short, so that its last calls are dropped."""
        self._limits = limits
        self._names = {upstream_name(tool.name): tool.name for tool in request.tools}
        self._items = Lifecycle("jac", limits, self._on_event)
        self._relay = Relay(self._items, limits, lambda event: None)
        self._outputs: list[Output] = []
        self._calls: dict[int, int] = {}  # From an item's index to the call's number.
        self._streamed: set[int] = set()
        self._paragraph: object = None
        self._latest: Output | None = None
        self._cut_by_response = False  # A response gave the last `Finish`, so another may undo it.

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
            self._relay.counted |= isinstance(output, Usage)
            self._cut_by_response &= not isinstance(output, Finish)
            return [output]
        self._outputs, self._latest = [], None
        if output is END:
            if not self.cut_short:
                self._relay.release_calls()
            if (rest := self._relay.rest("completed")).output:
                self._end(rest)
        elif response := self._relay.add(output):
            cut = isinstance(output, Finished) and output.response.out_of_tokens
            response = attrs.evolve(response, status="incomplete") if cut else response
            if self._cut_by_response:
                self._outputs.append(Finish("stop"))
            self._cut_by_response = response.status == "incomplete"
            self._end(response)
        return self._outputs

    def _on_event(self, event: JSONObject) -> None:
        name, index = event["type"], whole_number(event, "output_index")
        item = member(event, "item", dict)
        if name == "response.output_item.added" and item.get("type") == "function_call":
            number = self._calls.setdefault(index, len(self._calls))
            call_id = member(item, "call_id", str)
            self._outputs.append(ToolCallDelta(number, "", self._name(item), call_id))
        elif name == "response.output_item.done" and item and index not in self._streamed:
            whole = Response(output=[item])
            if text := whole.text or whole.commentary or whole.reasoning:
                self._add_text(item, text, index)
        elif name == "response.function_call_arguments.delta":
            self._latest = ToolCallDelta(self._calls[index], event["delta"])
            self._outputs.append(self._latest)
        elif name in _TEXTS:
            self._streamed.add(index)
            paragraph = index, event.get("content_index"), event.get("summary_index")
            self._add_text(self._items.items[index].data, event["delta"], paragraph)
            self._latest = self._outputs[-1]

    def _add_text(self, item: JSONObject, text: str, paragraph: object) -> None:
        if item.get("type") == "message" and item.get("phase") != "commentary":
            self._outputs.append(text)
            return
        gap = "" if self._paragraph in (None, paragraph) else "\n\n"
        self._paragraph = paragraph
        self._outputs.append(Thinking(gap + text))

    def _end(self, response: Response) -> None:
        self._outputs.append(self._relay.uncounted(response))
        if response.refusal:
            raise ModelError(f"the model refused: {response.refusal}", code="refusal")
        calls, answers = [], []
        if response.status == "incomplete":
            filtered = response.incomplete_reason == "content_filter"
            self._outputs.append(Finish("content_filter" if filtered else "length"))
        elif not self.cut_short:
            items = [item for item in response.output if item["type"] == "function_call"]
            for item, call in zip(items, response.calls, strict=True):
                if not call.complete:
                    raise ModelError("the response left a tool call unfinished")
                try:
                    arguments = call.parse(self._limits).arguments
                    calls.append(ToolCall(self._name(item), arguments, call.call_id))
                except ValueError as error:
                    answers.append(bad_arguments(call, error))
        if response.output:
            memo = RelayedMemo(items=response.output, answers=input_items(answers))
            self._outputs += (memo, *calls)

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
