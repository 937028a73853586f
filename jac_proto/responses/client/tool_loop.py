"""Asking again with the results of a response's function calls, until there are none."""

from jac_proto.errors import LocalProtocolError
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.model import ToolCall, ToolResult, Usage
from jac_proto.responses.errors import BadResponse, StatusError
from jac_proto.responses.events import ToolRan
from jac_proto.responses.request import (
    bad_arguments,
    blames_sealing,
    input_items,
    is_kept,
    resendable,
    with_sealed_reasoning,
)
from jac_proto.responses.response import FunctionCall, JSONObject, Response, joined_name, member


class ToolLoop:
    """Send `request`; give the response to `receive`; run the calls; give results to `answer`.

    Each request carries the whole history, so the server need not store anything.
    """

    def __init__(self, request: JSONObject, limits: Limits = DEFAULT_LIMITS) -> None:
        self.request = with_sealed_reasoning(request)
        """The request to send next."""
        self.continuation: JSONObject | None = None
        """The same with only the new items, for a server that still has the last response."""
        self.history = input_items(request.get("input", ()))
        """The input and every item since. A later request can start with it."""
        self.usage = Usage()
        """The sum over all responses."""
        self._limits = limits
        self._rounds = 0
        self._include = request.get("include")
        self._sealing = True
        self._last: Response | None = None
        self._open: list[tuple[FunctionCall, ToolResult | None]] = []

    def record(self, response: Response) -> None:
        """Add a response to `history` and `usage`, leaving its calls alone."""
        self.history += resendable(response.output, is_kept(self.request, response), self._limits)
        self.usage += response.usage or Usage()

    def receive(self, response: Response) -> list[ToolCall] | None:
        """Record a response. Gives the calls to run, or None if the loop is over.

        A call whose arguments are not a JSON object is left out, and answered with an error.
        So is a call into a namespace that could be mistaken for a call to another tool.
        """
        if self._open:
            raise LocalProtocolError("the last response's calls have not been answered")
        self.record(response)
        if response.status != "completed" or not (calls := response.calls):
            return None
        if not all(call.complete for call in calls):
            raise BadResponse("a function call was left unfinished", 200, response)
        for name, count in (("max_tool_rounds", self._rounds + 1), ("max_tools", len(calls))):
            if count > getattr(self._limits, name):
                self._open = [(call, None) for call in calls]
                self.cancel()
                raise BadResponse(str(self._limits.exceeded(name)), 200, response, name)
        self._rounds += 1
        self._last = response
        runnable = []
        names = {member(tool, "name", str) for tool in member(self.request, "tools", list)}
        for call in calls:
            if call.namespace and joined_name(call.namespace, call.name) in names:
                why = f"there is no tool named {call.name} in the namespace {call.namespace}"
                self._open.append((call, ToolResult(call.call_id, why, True)))
                continue
            try:
                runnable.append(call.parse(self._limits))
                self._open.append((call, None))
            except ValueError as error:
                self._open.append((call, bad_arguments(call, error)))
        return runnable

    def answer(self, results: list[ToolResult]) -> list[ToolRan]:
        """Take one result for each call that `receive` gave, in order, and renew `request`."""
        expected = [call.call_id for call, refusal in self._open if refusal is None]
        if not (self._open and self._last) or [result.call_id for result in results] != expected:
            raise LocalProtocolError("the results do not match the calls")
        given = iter(results)
        ran = [ToolRan(call, refusal or next(given)) for call, refusal in self._open]
        # The server's own copy of a call with bad arguments is one that it may refuse to read.
        sound = len(expected) == len(self._open) and "conversation" not in self.request
        outputs = input_items([each.result for each in ran])
        self._open = []
        self.history += outputs
        # A server adds to a `conversation` by itself.
        items = outputs if "conversation" in self.request else list(self.history)
        self.request = {**self.request, "input": items}
        if self._sealing:
            self.request = with_sealed_reasoning(self.request, self._last)
        # A choice that forces a call would never let the loop end.
        choice = self.request.get("tool_choice")
        if choice == "required" or member(choice, "type", str) == "function":
            del self.request["tool_choice"]
        elif isinstance(choice, dict) and choice.get("mode") == "required":
            self.request["tool_choice"] = {**choice, "mode": "auto"}
        self.continuation = None
        if sound and self._last.id:
            self.continuation = self.request | {
                "previous_response_id": self._last.id,
                "input": outputs,
            }
        return ran

    def refused(self, error: StatusError) -> bool:
        """Whether to send `request` again, now without the sealed reasoning that we asked for."""
        ours = self.request.get("include") != self._include
        if not (ours and error.status == 400 and blames_sealing(error.param, str(error))):
            return False
        self._sealing, self.continuation = False, None
        self.request = {name: value for name, value in self.request.items() if name != "include"}
        if self._include is not None:
            self.request["include"] = self._include
        return True

    def cancel(self) -> None:
        """Answer any open calls in `history`, since a server refuses a call with no output."""
        if self._open:
            self.history, self._open = self.snapshot(), []

    def snapshot(self) -> list[JSONObject]:
        """A copy of `history` as `cancel` would leave it, so fit to send even in mid-round."""
        note = "the call was cancelled; the tool may or may not have run"
        results = [refusal or ToolResult(call.call_id, note, True) for call, refusal in self._open]
        return self.history + input_items(results)
