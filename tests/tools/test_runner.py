"""Which call a `ToolRunner` approves, starts or abandons, and what the model is told."""

import functools
import threading

import pytest

from jac_proto import (
    AbandonCall,
    ApproveCall,
    LocalProtocolError,
    StartCall,
    Tool,
    Toolbox,
    ToolCall,
    ToolContext,
    ToolError,
    ToolResult,
    ToolRunner,
    ToolSpec,
)

PAY = Tool(lambda: "paid", name="pay")
READ = Tool(lambda: "read", name="r", concurrent=True)


def refund(euros: int):
    return {"paid": euros}


def runner_of(call, approve=None, tools=(PAY, refund)):
    runner = ToolRunner()
    assert runner.add(call, Toolbox(tools, approve))
    return runner


def results(runner):
    """Perform every action inline, as the simplest driver does."""
    found = []
    while action := runner.next_action():
        try:
            outcome = runner.finish(action, action.run())
        except Exception as error:
            outcome = runner.finish(action, error=error)
        found += [outcome.result()] if outcome else []
    return found


def raises(error):
    def function(*args):
        raise error

    return function


def test_calls_run_in_order_and_only_concurrent_neighbours_together():
    toolbox, runner = Toolbox([READ, Tool(lambda: "", name="w")]), ToolRunner()
    for name in "rrww?r":
        runner.add(ToolCall(name), toolbox)
    groups = []
    while group := list(iter(runner.next_action, None)):
        groups.append("".join(action.call.name for action in group))
        for action in group:
            runner.finish(action)
    assert (groups, runner.pending) == (["rr", "w", "w", "?", "r"], [])


def test_concurrent_calls_are_approved_one_at_a_time_while_earlier_ones_run():
    toolbox, runner = Toolbox([READ], bool), ToolRunner()
    for call_id in "ab":
        runner.add(ToolCall("r", {}, call_id), toolbox)
    [first] = iter(runner.next_action, None)
    assert runner.finish(first, True) is None
    actions = [(type(action), action.call.call_id) for action in iter(runner.next_action, None)]
    assert actions == [(StartCall, "a"), (ApproveCall, "b")]


@pytest.mark.parametrize(
    "name, arguments, approve, text",
    [
        ("dig", {}, raises(SystemError), "there is no tool named dig"),
        ("refund", {}, raises(SystemError), "invalid arguments for refund: euros is missing"),
        ("pay", {}, lambda call: 1, "pay was not run, because the call was not approved"),
        ("pay", {}, raises(ToolError("ask Ann")), "ask Ann"),
        ("pay", {}, raises(OSError("key")), "pay was not run, because asking for approval failed"),
        ("fail", {}, bool, "the tool failed with ZeroDivisionError"),
    ],
)
def test_the_model_is_told_why_a_call_failed_but_no_secret(name, arguments, approve, text):
    tools = PAY, refund, Tool(lambda: 1 / 0, name="fail")
    runner = runner_of(ToolCall(name, arguments, "a"), approve, tools)
    assert results(runner) == [ToolResult("a", text, True)]


def test_a_tool_gets_the_arguments_as_approve_left_them_and_nobody_else_can_change_them():
    def approve(shown):
        shown.arguments["euros"] = min(shown.arguments["euros"], 50)
        return not kept.append(shown)

    kept, runner = [], runner_of(call := ToolCall("refund", {"euros": "900"}, "a"), approve)
    call.arguments["euros"] = 1
    verdict = (question := runner.next_action()).run()
    kept[0].arguments["euros"] = 900
    runner.finish(question, verdict)
    assert results(runner) == [ToolResult("a", '{"paid":50}')]


def test_an_argument_that_approve_leaves_and_that_cannot_be_copied_stops_the_call():
    runner = runner_of(ToolCall("pay"), lambda call: call.arguments.update(x=threading.Lock()))
    (question := runner.next_action()).run()
    assert runner.finish(question, True).output.endswith("asking for approval failed")


def test_a_tool_cannot_upload_unless_the_runner_was_given_a_way():
    def export(context: ToolContext):
        context.send_file(b"", "a.txt")

    [result] = results(runner_of(ToolCall("export"), tools=[export]))
    assert (result.output, result.is_error) == ("files can be sent only in a JAC session", True)


def test_a_call_to_a_bare_spec_is_left_to_the_caller():
    runner = ToolRunner()
    assert not runner.add(ToolCall("ask"), Toolbox([ToolSpec("ask")], bool))
    assert runner.next_action() is None


def test_a_reader_delays_only_a_call_that_needs_approval_and_only_until_it_is_seen():
    plain, asked = runner_of(ToolCall("pay")), runner_of(call := ToolCall("pay"), bool)
    plain.being_read = asked.being_read = True
    asked.mark_seen(ToolCall("pay"))  # An equal call is not the same call.
    assert plain.next_action() and not asked.next_action()
    asked.mark_seen(call)
    assert isinstance(asked.next_action(), ApproveCall)


@pytest.mark.parametrize("approve", [None, bool])
def test_a_cancel_abandons_what_was_handed_out_and_nothing_starts_afterwards(approve):
    runner = runner_of(ToolCall("pay"), approve)
    runner.add(ToolCall("pay"), Toolbox([PAY]))
    function = (action := runner.next_action()).bind()
    runner.cancel()
    runner.add(ToolCall("pay"), Toolbox([PAY]))
    assert action.context.cancelled
    assert list(iter(runner.next_action, None)) == [AbandonCall(action)]
    with pytest.raises(ToolError, match="turn has ended"):
        function()
    assert (runner.finish(action, True), runner.pending) == (None, [])


def test_a_call_that_is_cancelled_just_after_its_approval_never_starts():
    runner = runner_of(ToolCall("pay"), bool)
    runner.finish(runner.next_action(), True)
    runner.cancel()
    assert runner.next_action() is None


def test_an_action_finishes_only_once():
    runner = runner_of(ToolCall("pay"), bool)
    runner.finish(question := runner.next_action(), True)
    with pytest.raises(LocalProtocolError, match="not waiting for that action"):
        runner.finish(question, True)


def after(call, context: ToolContext):
    return call, context


def before(context: ToolContext, call):
    return call, context


def by_place(call, context: "ToolContext", /):
    return call, context


def by_keyword(*calls: "OnlyForTypeCheckers", context: ToolContext | None = None):  # noqa: F821
    return *calls, context


def bound(limit, call: "OnlyForTypeCheckers", context: ToolContext):  # noqa: F821
    return call, context


@pytest.mark.parametrize(
    "approve", [after, before, by_place, by_keyword, functools.partial(bound, 50)]
)
def test_approve_gets_the_context_wherever_its_parameter_is(approve):
    question = runner_of(ToolCall("pay"), approve).next_action()
    assert question.run() == (ToolCall("pay"), question.context)


def test_a_context_annotation_that_cannot_be_read_is_refused_at_set_up():
    def approve(call, context: "missing.ToolContext"): ...  # noqa: F821

    with pytest.raises(LocalProtocolError, match="parameters of `approve`"):
        Toolbox([PAY], approve)
