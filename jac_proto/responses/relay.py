"""Reads the Responses events and items that a model yields, for either protocol.

A model may mix them with plain outputs, and may relay one response after another, as when it falls
back to a second upstream. An `Assembly` reads each response. This module adds what is particular
to a model's reply: whose usage counts, whether the reply was cut short, and which calls must wait.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from jac_proto.limits import Limits
from jac_proto.model import Finish, Output, Usage, checked_json, weigh
from jac_proto.model.output import check_type
from jac_proto.responses.assembly import BY_EVENT, Assembly, Part, ending_of, output_index
from jac_proto.responses.errors import reported_error
from jac_proto.responses.events import Delta, Finished, ItemEvent, OtherEvent
from jac_proto.responses.response import JSONObject, Response, member
from jac_proto.responses.stream import parse_object

Relayed: TypeAlias = dict[str, Any] | Delta | ItemEvent | OtherEvent | Finished
RELAYED = dict, Delta, ItemEvent, OtherEvent, Finished

_PROGRESS = ("response.created", "response.queued", "response.in_progress")


class Relay:
    """Gives a model's events and items to `assembly`.

    `progress` is called with each event that holds a response which has not ended.
    """

    def __init__(
        self, assembly: Assembly, limits: Limits, progress: Callable[[JSONObject], None]
    ) -> None:
        self.ending: JSONObject = {}
        """The last event of the latest response, once that has ended."""
        self.model: str | None = None
        """The model that the latest response names."""
        self.cut_by_response = False
        """Whether the latest response was `incomplete`. A later one may still finish the reply."""
        self._assembly = assembly
        self._limits = limits
        self._progress = progress
        # Set once the model has yielded a `Usage` itself, so the response's is not counted too.
        self._counted = False
        self._waiting_calls: list[JSONObject] = []
        self._place: tuple[str, int, int] | None = None
        self._part: Part | None = None  # The last output's part, if that output was a delta.

    def continued(self, delta: Delta) -> Part | None:
        """Add `delta` to the part that the last one went to, if it belongs there, and return that.

        This is the fast path, which parses nothing. If it returns None, give the delta to `add`.
        """
        part = self._part
        if part and self._place == (delta.type, delta.output_index, delta.part_index) and delta.raw:
            self._assembly.add_text(part, delta.delta)
            return part
        return None

    def note(self, output: Output) -> None:
        """Take note of a plain output that the model has yielded among its events."""
        self._part = None
        self._counted |= isinstance(output, Usage)
        self.cut_by_response &= not isinstance(output, Finish)

    def add(self, output: Relayed) -> Response | None:
        """Take an event or an item, and return the response that it ends, if any.

        Raises ModelError if the event says that the response has failed.
        """
        self._part, raw = None, b""
        if isinstance(output, Delta):
            # A delta with no JSON is our client's copy of text that also comes in an item.
            if output.raw:
                self._add_delta(output)
            return None
        if isinstance(output, dict):
            data = checked_json(output, self._limits)
        else:
            data, raw = _event_json(output), output.raw
            check_type(data)
        if "response" in data:
            self.model = member(data["response"], "model", str) or self.model
        if status := ending_of(data):
            return self._end(data, status)
        if data["type"] in _PROGRESS:
            if data["type"] == "response.created":
                self._assembly.end("incomplete", {})
                self.ending, self._counted = {}, False
            self._progress(data)
        elif isinstance(output, dict) and not _is_event(data):
            self._add_item(data)
        else:
            self._assembly.read(data, raw)
        return None

    def summary(self, response: Response) -> list[Usage | Finish]:
        """Return the `Usage` and `Finish` that a response which has just ended stands for."""
        outputs: list[Usage | Finish] = []
        if not self._counted and (usage := response.usage):
            outputs.append(usage)
        if cut := response.status == "incomplete":
            filtered = response.incomplete_reason == "content_filter"
            outputs.append(Finish("content_filter" if filtered else "length"))
        elif self.cut_by_response:
            outputs.append(Finish("stop"))
        self._counted, self.cut_by_response = False, cut
        return outputs

    def finish(self, whole: bool) -> Response:
        """End the items that belong to no finished response, and return them as a response.

        The calls that have waited are added only if the model's reply is `whole`.
        """
        if whole:
            self._release_calls()
        status = "completed" if whole else "incomplete"
        return Response(status, self._assembly.end(status, {}))

    def _add_delta(self, delta: Delta) -> None:
        event = parse_object(delta.raw, self._limits) or {}
        event["delta"] = delta.delta
        check_type(event)
        self._assembly.read(event)
        if kind := BY_EVENT.get(event["type"].removesuffix(".delta")):
            item_id = member(event, "item_id", str)
            part = self._assembly.part_for(kind, output_index(event), item_id, delta.part_index)
            if not (part.item.done or part.text_done):
                self._part, self._place = part, (delta.type, delta.output_index, delta.part_index)

    def _add_item(self, data: JSONObject) -> None:
        """Add a whole item. A call waits, because the model may yet fail or be cut short."""
        if data["type"].endswith("_output"):
            self._release_calls()  # The model has run its calls itself, and they must come first.
        elif data["type"] == "function_call" or data.get("call_id"):
            if len(self._waiting_calls) >= self._limits.max_tools:
                raise self._limits.exceeded("max_tools")
            self._assembly.spend(weigh(data))
            self._waiting_calls.append(data)
            return
        self._assembly.read_whole(data)

    def _release_calls(self) -> None:
        calls, self._waiting_calls = self._waiting_calls, []
        for call in calls:
            self._assembly.spend(-weigh(call))
            self._assembly.read_whole(call)

    def _end(self, event: JSONObject, status: str) -> Response:
        if status in ("failed", "cancelled"):
            raise reported_error(event, None, {})
        data = member(event, "response", dict)
        if self._waiting_calls:
            # A waiting call that the response lists is sent with it, and must not be sent twice.
            listed = set(map(_call_id, member(data, "output", list)))
            self._waiting_calls = [
                call for call in self._waiting_calls if _call_id(call) not in listed
            ]
        self.ending = event
        return Response(status, self._assembly.end(status, data), data)


def _event_json(event: ItemEvent | OtherEvent | Finished) -> JSONObject:
    if isinstance(event, ItemEvent):
        return event.data
    if isinstance(event, Finished) and not event.undecoded:  # The reply was not streamed.
        return {"type": "response.completed", "response": event.response.undecoded}
    return event.undecoded


def _is_event(data: JSONObject) -> bool:
    return data["type"].startswith("response.") or "sequence_number" in data


def _call_id(item: Any) -> tuple[str, str]:
    return member(item, "type", str), member(item, "call_id", str) or member(item, "id", str)
