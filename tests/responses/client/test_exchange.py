"""The course of a whole call, decided with no I/O."""

import json

import pytest

from jac_proto.errors import ConnectionLost
from jac_proto.model import ToolResult
from jac_proto.responses import (
    Operation,
    ResponseCut,
    ResponsesConnection,
    RetryPolicy,
    StatusError,
    TextDelta,
    ToolLoop,
)
from jac_proto.responses.client.exchange import ExchangeMachine
from tests.responses.support import (
    SSE_HEAD,
    answer,
    call,
    chunk,
    completed,
    delta,
    event,
    plain,
    streamed,
)

POLICY = RetryPolicy(random=bytes)


def running_tools(**fields):
    loop = ToolLoop({"input": "q", "stream": True, **fields})
    return ExchangeMachine(Operation.create(loop.request), POLICY, loop, runs_tools=True), loop


def replied(machine, reply, eof=False):
    """Send the machine's operation. Return the connection, and the events for the user."""
    connection = ResponsesConnection("http://127.0.0.1", 0)
    connection.send_request(machine.operation, 0)
    connection.data_to_send()
    machine.sent(connection)
    connection.receive_data(reply, 0)
    if eof:
        connection.receive_eof(0)
    return connection, machine.receive(connection.events())


def test_a_round_of_tools_leads_to_a_request_with_their_results():
    machine, loop = running_tools()
    connection, _ = replied(machine, streamed(completed(call("add", '{"a": 1}'))))
    assert (machine.state, machine.response, len(loop.snapshot())) == ("calling", None, 1)
    assert machine.can_reuse(connection) and not machine.needs_connection
    assert [each.arguments for each in machine.tool_calls()] == [{"a": 1}]
    [ran] = machine.answer([ToolResult("call_1", "2")])
    assert (ran.call.name, machine.state) == ("add", "sending")
    assert json.loads(machine.operation.body)["input"][-1]["output"] == "2"
    replied(machine, answer("two"))
    assert (machine.state, machine.response.text, len(loop.history)) == ("done", "two", 4)


def test_the_calls_of_an_incomplete_response_end_the_run():
    machine, _ = running_tools()
    replied(machine, streamed(event("incomplete", response={"output": [call("add", "{")]})))
    assert machine.tool_calls() is None
    assert (machine.state, machine.response.status) == ("done", "incomplete")


def test_a_request_that_could_not_be_sent_is_retried_until_the_policy_gives_up():
    machine = ExchangeMachine(Operation.create({}), POLICY)
    for wait in (0.5, 1.0):
        machine.fail(ConnectionLost("refused"))
        assert (machine.retry(being_read=True), machine.state) == (wait, "sending")
    machine.fail(ConnectionLost("refused"))
    with pytest.raises(ConnectionLost, match="refused"):
        machine.retry(being_read=True)


def test_text_that_the_user_has_had_is_not_asked_for_again():
    machine, _ = running_tools()
    _, events = replied(machine, SSE_HEAD + chunk(delta("a")), eof=True)
    assert [type(each) for each in events] == [TextDelta]
    with pytest.raises(ResponseCut):
        machine.retry(being_read=True)


def test_a_refusal_of_encrypted_reasoning_is_resent_once_without_it():
    machine, _ = running_tools(store=False)
    refusal = plain(400, {"error": {"message": "no", "param": "include"}})
    assert json.loads(machine.operation.body)["include"] == ["reasoning.encrypted_content"]
    replied(machine, refusal)
    assert machine.retry(being_read=True) == 0
    assert "include" not in json.loads(machine.operation.body)
    replied(machine, refusal)
    with pytest.raises(StatusError):
        machine.retry(being_read=True)


@pytest.mark.parametrize(
    "reply, reusable",
    [
        (answer("a"), True),
        (plain(429, {}), True),
        (SSE_HEAD + chunk(delta("a")), False),
        (SSE_HEAD + chunk(event("error", message="no")), False),
    ],
)
def test_a_connection_is_kept_only_if_the_server_has_surely_finished(reply, reusable):
    machine = ExchangeMachine(Operation.create({"stream": True}), POLICY)
    connection, _ = replied(machine, reply)
    assert machine.can_reuse(connection) is reusable


def test_a_timeout_carries_the_output_so_far():
    machine = ExchangeMachine(Operation.create({"stream": True}), POLICY)
    connection, _ = replied(machine, SSE_HEAD + chunk(delta("half")))
    error = machine.time_out(3)
    connection.end(3, wait=False)
    assert machine.receive(connection.events()) == []
    assert (error.code, error.status, error.partial.text) == ("timeout", 200, "half")


def test_a_further_operation_has_the_headers_of_the_first():
    machine = ExchangeMachine(Operation.retrieve("r").with_headers({"x-team": "a"}), POLICY)
    replied(machine, plain(200, {"status": "queued"}))
    machine.follow_with(Operation.cancel("r"))
    assert (machine.state, machine.operation.path) == ("sending", "/r/cancel")
    assert machine.operation.headers == {"x-team": "a"}
