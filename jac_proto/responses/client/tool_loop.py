"""Builds the requests of a conversation in which the model calls tools.

The loop neither sends nor runs anything. Its invariant is that `snapshot()` is always a history
that a server will accept: each call in it has an output, and nothing in it names an item that the
server may have forgotten.
"""

from jac_proto.errors import LocalProtocolError
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.model import ToolCall, ToolResult, Usage
from jac_proto.responses.errors import BadResponse, StatusError
from jac_proto.responses.events import ToolRan
from jac_proto.responses.request import (
    bad_arguments,
    blames_encrypted_reasoning,
    input_items,
    is_stored,
    resendable,
    with_encrypted_reasoning,
)
from jac_proto.responses.response import FunctionCall, JSONObject, Response, joined_name, member


class ToolLoop:
    """Answers each response's function calls with a new request, until a response has none.

    Send `request`, give the response to `receive`, run the calls that it returns, give their
    results to `answer`, and send `request` again. Each request carries the whole history, so the
    server need not store anything.

    Args:
        request: The first request, such as `build_request` gives.
        limits: Has `max_tool_rounds`, and `max_tools` for the calls of one response.
    """

    def __init__(self, request: JSONObject, limits: Limits = DEFAULT_LIMITS) -> None:
        self.request = with_encrypted_reasoning(request)
        """The request to send next."""
        self.continuation: JSONObject | None = None
        """`request` with only its new items, for a server that still has the last response."""
        self.history = input_items(request.get("input", ()))
        """The input and every item since. A later request can start with it."""
        self.usage = Usage()
        """The tokens of all the responses so far."""
        self._limits = limits
        self._rounds = 0
        self._include = request.get("include")
        self._asks_for_encrypted = True
        self._last: Response | None = None
        # These are the unanswered calls, each with the loop's own error if it is not to be run.
        self._open: list[tuple[FunctionCall, ToolResult | None]] = []

    def record(self, response: Response) -> None:
        """Add `response` to `history` and `usage`, without taking up its calls.

        Use this in place of `receive` if no tools are to run.
        """
        self.history += resendable(response.output, is_stored(self.request, response), self._limits)
        self.usage += response.usage or Usage()

    def receive(self, response: Response) -> list[ToolCall] | None:
        """Add `response` to `history` and `usage`, and take up its calls.

        The loop itself answers a call with an error if its arguments are not a JSON object, or if
        it is in a namespace and could be mistaken for a call to another tool.

        Returns:
            The calls for you to run, or None if the loop is over. An empty list still needs
                `answer`.

        Raises:
            BadResponse: A call is unfinished, or there are too many calls or rounds.
            LocalProtocolError: The previous response's calls have not been answered.
        """
        if self._open:
            raise LocalProtocolError("the last response's calls have not been answered")
        self.record(response)
        if response.status != "completed" or not (calls := response.calls):
            return None
        if not all(call.complete for call in calls):
            raise BadResponse("a function call was left unfinished", 200, response)
        too_many_rounds = self._rounds >= self._limits.max_tool_rounds
        if too_many_rounds or len(calls) > self._limits.max_tools:
            self._open = [(call, None) for call in calls]
            self.cancel()
            limit = "max_tool_rounds" if too_many_rounds else "max_tools"
            raise BadResponse(str(self._limits.exceeded(limit)), 200, response, limit)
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
        """Take the results of the calls, and prepare the next `request` and `continuation`.

        Args:
            results: One result for each call that `receive` returned, in the same order.

        Returns:
            An event for each of the response's calls, including those that the loop answered
                itself.

        Raises:
            LocalProtocolError: The results do not match the calls, or one cannot be sent.
        """
        expected = [call.call_id for call, refusal in self._open if refusal is None]
        if not (self._open and self._last) or [result.call_id for result in results] != expected:
            raise LocalProtocolError("the results do not match the calls")
        given = iter(results)
        ran = [ToolRan(call, refusal or next(given)) for call, refusal in self._open]
        # A continuation relies on the server's own copy of the calls. If one has bad arguments,
        # the server may refuse to read it, so the whole history must go, where it is repaired.
        can_continue = len(expected) == len(self._open) and "conversation" not in self.request
        outputs = input_items([each.result for each in ran])
        self._open = []
        self.history += outputs
        # A server keeps the history of a `conversation` itself, so it gets only the new items.
        items = outputs if "conversation" in self.request else list(self.history)
        self.request = {**self.request, "input": items}
        if self._asks_for_encrypted:
            self.request = with_encrypted_reasoning(self.request, self._last)
        # A choice that forces a call would never let the loop end.
        choice = self.request.get("tool_choice")
        if choice == "required" or member(choice, "type", str) == "function":
            del self.request["tool_choice"]
        elif isinstance(choice, dict) and choice.get("mode") == "required":
            self.request["tool_choice"] = {**choice, "mode": "auto"}
        self.continuation = None
        if can_continue and self._last.id:
            self.continuation = self.request | {
                "previous_response_id": self._last.id,
                "input": outputs,
            }
        return ran

    def refused(self, error: StatusError) -> bool:
        """Take the `error` with which the server refused `request`, and return True to resend.

        For a response that is not stored, the loop asks for `reasoning.encrypted_content`, which
        some servers refuse. In that case `request` no longer asks for it.
        """
        ours = self.request.get("include") != self._include
        if not (
            ours and error.status == 400 and blames_encrypted_reasoning(error.param, str(error))
        ):
            return False
        self._asks_for_encrypted, self.continuation = False, None
        self.request = {name: value for name, value in self.request.items() if name != "include"}
        if self._include is not None:
            self.request["include"] = self._include
        return True

    def cancel(self) -> None:
        """Give each unanswered call an output in `history` that says it was cancelled.

        A server refuses a history in which a call has no output.
        """
        if self._open:
            self.history, self._open = self.snapshot(), []

    def snapshot(self) -> list[JSONObject]:
        """Return a copy of `history` as `cancel` would leave it, which is always fit to send."""
        note = "the call was cancelled; the tool may or may not have run"
        results = [refusal or ToolResult(call.call_id, note, True) for call, refusal in self._open]
        return self.history + input_items(results)
