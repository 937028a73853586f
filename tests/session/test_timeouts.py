"""A turn's own time limit."""

import math

import pytest

from jac_proto import LocalProtocolError, Recorder, SendFile, TurnError
from jac_proto.session.mailbox import Mailbox
from jac_proto.testing import Link, Pair, Pause, replay, script
from tests.session.peers import summary


def timed_out(turn):
    return isinstance(turn.error, TurnError) and turn.error.code == "timeout" and turn.cancelled


def test_a_turn_that_keeps_talking_fails_alone_and_on_time(server):
    raw = server().accept()
    late, after = raw.ours.send_message("a", 0, timeout=5), raw.ours.send_message("b", 0)
    raw.wait(4)
    raw.say("so far")
    assert raw.ours.next_deadline() == 5
    assert summary(raw.wait(1)) == ["turn.cancel"]
    assert timed_out(late) and late.error.partial.text == "so far"
    assert raw.events()[-1].code == "timeout"
    raw.say("too late")
    assert summary(raw.send("assistant.done", finish_reason="cancelled")) == ["user.message"]
    assert (late.text, after.text, after.ended, raw.events()) == ("so far", "", False, [])


def test_it_runs_while_a_tool_does_and_needs_no_server_that_can_cancel(server):
    raw = server().accept([])
    turn = raw.ours.send_message("a", 0, timeout=5)
    raw.call("c")
    assert summary(raw.wait(5)) == ["tool.output"] and timed_out(turn)
    raw.ours.send_tool_output("c", "late", 5)
    assert raw.read() == []


def test_time_in_the_queue_counts(server):
    raw = server().accept()
    first, second = raw.turn(), raw.ours.send_message("b", 0, timeout=1)
    assert raw.wait(1) == [] and timed_out(second)
    assert raw.send("assistant.done") == [] and not first.error


@pytest.mark.parametrize("timeout", [5, math.inf])
def test_a_turn_that_ends_in_time_leaves_no_deadline(server, timeout):
    raw = server().accept()
    turn = raw.ours.send_message("a", 0, timeout=timeout)
    raw.send("assistant.done")
    assert raw.session.next_deadline() is None
    assert raw.wait(10) == [] and not turn.error


@pytest.mark.parametrize("timeout", [0, -1, math.nan, "5"])
def test_an_impossible_timeout_is_refused(server, timeout):
    raw = server().accept()
    with pytest.raises(LocalProtocolError, match="timeout"):
        raw.ours.send_message("a", 0, timeout=timeout)
    assert raw.read() == []


@pytest.mark.parametrize(
    "reply", [["a", Pause(60)], SendFile(bytes(10**6), "big")], ids=["talk", "file"]
)
def test_it_covers_the_turns_files_and_replays(reply):
    trace = bytearray()
    pair = Pair(script(reply, "next"), Link(rate=100_000), client={"trace": Recorder(trace.extend)})
    turn, start = pair.client.send_message("a", pair.now, timeout=2), pair.now
    pair.run_until(lambda: turn.error and all(each.ended for each in turn.transfers))
    assert timed_out(turn) and pair.now == pytest.approx(start + 2)
    assert pair.ask("b").text == "next"
    assert replay(trace).difference is None


def test_a_mailbox_hears_that_its_turn_has_run_out_of_time_in_the_queue(server):
    raw, mailbox, heard = server().accept(), Mailbox(), []
    mailbox.on_timeout = lambda: heard.append(timed_out(queued))
    raw.turn()
    queued = raw.ours.send_message("b", 0, mailbox=mailbox, timeout=1)
    raw.wait(1)
    assert (heard, raw.events()) == ([True], [])
