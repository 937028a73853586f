"""When `approve` is asked, how it is called, and what a cancel stops."""

import functools

import pytest

from jac_proto import LocalProtocolError, Tool, ToolCall, ToolContext, ToolError
from jac_proto.tools import Toolbox
from jac_proto.tools.round import ToolRound

PAY = Tool(lambda: "paid", name="pay")


def round_of(call, approve):
    round = ToolRound(print)
    round.add(call, Toolbox([PAY], approve))
    return round


def test_a_reader_delays_only_a_call_that_needs_approval_and_only_until_it_is_seen():
    plain, asked = round_of(ToolCall("pay"), None), round_of(call := ToolCall("pay"), bool)
    plain.being_read = asked.being_read = True
    asked.mark_seen(ToolCall("pay"))  # An equal call is not the same call.
    assert plain.take() and not asked.take()
    asked.mark_seen(call)
    assert asked.take()


def test_a_tool_cannot_be_bound_before_its_approval():
    run = round_of(ToolCall("pay"), bool).take()
    with pytest.raises(ToolError, match="not approved"):
        run.bind()
    run.decide(run.question()())
    assert run.bind()() == "paid"


def test_functions_that_were_handed_out_do_not_start_after_a_cancel():
    run = (round := round_of(ToolCall("pay"), bool)).take()
    question = run.question()
    run.decide(True)
    tool = run.bind()
    round.cancel()
    for function in question, tool:
        with pytest.raises(ToolError, match="turn has ended"):
            function()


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
    run = round_of(ToolCall("pay"), approve).take()
    assert run.question()() == (ToolCall("pay"), run.context)


def test_a_context_annotation_that_cannot_be_read_is_refused_at_set_up():
    def approve(call, context: "missing.ToolContext"): ...  # noqa: F821

    with pytest.raises(LocalProtocolError, match="parameters of `approve`"):
        Toolbox([PAY], approve)
