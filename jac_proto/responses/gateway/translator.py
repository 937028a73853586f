"""The JAC edge: turns a model's Responses events and items into its plain outputs."""

from collections.abc import Sequence

import attrs

from jac_proto.errors import ModelError
from jac_proto.limits import Limits
from jac_proto.model import (
    Finish,
    Item,
    Memo,
    ModelRequest,
    Output,
    Thinking,
    ToolCall,
    ToolCallDelta,
    Usage,
)
from jac_proto.responses.events import Delta, Finished
from jac_proto.responses.gateway.names import upstream_name
from jac_proto.responses.history import bad_arguments
from jac_proto.responses.lifecycle import Lifecycle
from jac_proto.responses.relay import RELAYED, Relay
from jac_proto.responses.request import input_items
from jac_proto.responses.response import JSONObject, Response, member, whole_number

MEMO = "responses"
"""The key of the memo that holds a response's `items`, and the `answers` to its broken calls."""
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
        self._limits = limits
        self._names = {upstream_name(tool.name): tool.name for tool in request.tools}
        self._items = Lifecycle("jac", limits, self._on_event)
        self._relay = Relay(self._items, limits, lambda event: None)
        self._outputs: list[Output] = []
        self._calls: dict[int, int] = {}  # From an item's index to the call's number.
        self._streamed: set[int] = set()
        self._paragraph: object = None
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
            self._relay.counted |= isinstance(output, Usage)
            return [output]
        self._outputs, self._latest = [], None
        if output is END:
            if (rest := self._relay.rest("completed")).output:
                self._end(rest)
        elif response := self._relay.add(output):
            cut = isinstance(output, Finished) and output.response.out_of_tokens
            self._end(attrs.evolve(response, status="incomplete") if cut else response)
        return self._outputs

    def _on_event(self, event: JSONObject) -> None:
        name, index = event["type"], whole_number(event, "output_index")
        item = member(event, "item", dict)
        if name == "response.output_item.added" and item.get("type") == "function_call":
            number = self._calls.setdefault(index, len(self._calls))
            called, call_id = self._name(member(item, "name", str)), member(item, "call_id", str)
            self._outputs.append(ToolCallDelta(number, "", called, call_id))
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
        else:
            for call in response.calls:
                if not call.complete:
                    raise ModelError("the response left a tool call unfinished")
                try:
                    arguments = call.parse(self._limits).arguments
                    calls.append(ToolCall(self._name(call.name), arguments, call.call_id))
                except ValueError as error:
                    answers.append(bad_arguments(call, error))
        if response.output:
            memo = {"items": response.output, "answers": input_items(answers)}
            self._outputs += (Memo({MEMO: memo}), *calls)

    def _name(self, called: str) -> str:
        return self._names.get(called, called)


def owes_answers(items: Sequence[Item]) -> bool:
    """Whether the last of a reply's items holds errors that the model has yet to see."""
    memos = [item.data for item in items[-1:] if isinstance(item, Memo)]
    return any(member(data.get(MEMO), "answers", list) for data in memos)
