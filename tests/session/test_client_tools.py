"""A turn with a `ToolRunner`: the session gives it the calls, and cancels it with the turn."""

import pytest

from jac_proto import (
    AbandonCall,
    LocalProtocolError,
    Mailbox,
    Tool,
    Toolbox,
    ToolRunner,
    ToolSpec,
)


def digging_up(find):
    return Toolbox([Tool(lambda: find, name="dig")])


def asked(server, tools, **options):
    peer, runner = server(tools=tools).accept(), ToolRunner()
    peer.ours.send_message("hi", 0, runner=runner, **options)
    peer.read()
    return peer, runner


def answer(peer, runner):
    action = runner.next_action()
    peer.ours.answer_call(runner.finish(action, action.run()), 0)
    return [message["output"] for message in peer.read()]


def test_an_update_counts_only_after_the_last_output_of_the_round_that_it_crossed(server):
    peer, runner = asked(server, digging_up("old"))
    peer.ours.update_tools(0, digging_up("new"))
    outputs = []
    for call_id, fields in [("a", {"more": True}), ("b", {}), ("c", {})]:
        peer.send("tool.call", call_id=call_id, name="dig", **fields)
        outputs += answer(peer, runner)
    assert outputs == ["old", "old", "new"]


def test_the_application_answers_a_bare_spec_but_not_a_call_that_the_runner_has(server):
    peer, runner = asked(server, Toolbox([Tool(lambda: "", name="dig"), ToolSpec("ask")]))
    peer.call("a")
    peer.send("tool.call", call_id="b", name="ask")
    with pytest.raises(LocalProtocolError, match="answers calls to dig itself"):
        peer.ours.send_tool_output("a", "forged", 0)
    peer.ours.send_tool_output("b", "Triassic", 0)
    assert answer(peer, runner) == ["Triassic", ""]


@pytest.mark.parametrize(
    "end",
    [
        lambda peer: peer.ours.cancel_turn(0),
        lambda peer: peer.wait(5),
        lambda peer: peer.send("assistant.done"),
        lambda peer: peer.send("error", code=4302, message="no", scope="turn"),
        lambda peer: peer.send("session.end"),
    ],
)
def test_however_a_turn_ends_its_tools_are_abandoned(server, end):
    peer, runner = asked(server, digging_up("bone"), timeout=5)
    peer.call("a")
    peer.call("b")
    action = runner.next_action()
    end(peer)
    assert list(iter(runner.next_action, None)) == [AbandonCall(action)]


def test_an_answer_that_comes_after_its_turn_is_dropped(server):
    peer, runner = asked(server, digging_up("bone"))
    peer.call("a")
    outcome = runner.finish(runner.next_action(), "bone")
    peer.send("assistant.done")
    peer.ours.answer_call(outcome, 0)
    assert peer.read() == []


def test_a_runner_needs_a_toolbox_and_serves_one_turn(server):
    with pytest.raises(LocalProtocolError, match="are a Toolbox"):
        asked(server, [ToolSpec("dig")])
    peer, runner = asked(server, digging_up("bone"))
    peer.send("assistant.done")
    with pytest.raises(LocalProtocolError, match="one for each turn"):
        peer.ours.send_message("again", 0, runner=runner)


@pytest.mark.parametrize("discard_first", [False, True])
def test_a_mailbox_notes_a_dropped_call_that_only_its_reader_could_answer(server, discard_first):
    peer, _ = asked(server, Toolbox([ToolSpec("dig")]), mailbox=(mailbox := Mailbox()))
    if discard_first:
        mailbox.discard()
    assert mailbox.missed_call is None
    peer.call("a")
    if not discard_first:
        mailbox.discard()
    assert (mailbox.missed_call.call_id, len(mailbox.events)) == ("a", 0)
