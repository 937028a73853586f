"""Misuse raises and changes nothing."""

import pytest

from jac_proto import (
    ClientSession,
    LocalProtocolError,
    MemorySource,
    SendFile,
    ServerSession,
    ToolCall,
    ToolSpec,
)
from tests.session.peers import RawClient, RawServer, nested, summary

FILE = MemorySource("a", b"")
COMMANDS = [
    lambda ours: ours.send_message("hi", 0),
    lambda ours: ours.update_tools(0, remove=["a"]),
    lambda ours: ours.send_file(FILE, 0),
]


def unchanged(raw, command, naming):
    raw.read()
    raw.events()
    before = raw.session.state, raw.ours.next_deadline(), raw.session.ended_here
    with pytest.raises(LocalProtocolError, match=naming):
        command(raw.ours)
    after = raw.session.state, raw.ours.next_deadline(), raw.session.ended_here
    return after == before and raw.read() == raw.events() == []


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_need_a_session_that_is_ready(command):
    assert unchanged(RawServer(), command, "declared, not ready")
    raw = RawServer().accept()
    raw.ours.send_file(FILE, 0)
    raw.ours.end(0)
    assert unchanged(raw, command, "ending, not ready")
    raw.ours.end(0, wait=False)
    assert unchanged(raw, command, "closed, not ready")


@pytest.mark.parametrize(
    ("command", "naming"),
    [
        (lambda ours: ours.send_message(b"hi", 0), "must be a str"),
        (lambda ours: ours.send_message("hi", 0, [1]), "not an upload"),
        (lambda ours: ours.send_tool_output("a", 1, 0), "no tool call 'a'"),
        (lambda ours: ours.update_tools(0, [len]), r"Tool\(function\).spec"),
        (lambda ours: ours.update_tools(0, [ToolSpec("")]), "named"),
        (lambda ours: ours.update_tools(0, remove="dig"), "list of names"),
        (lambda ours: ours.update_tools(0, remove=[1]), "remove"),
        (lambda ours: ours.send_file("a.txt", 0), "must be a Source"),
        (lambda ours: ours.end(0, 1000), "must be a str"),
    ],
)
def test_a_wrong_argument_is_named(command, naming):
    raw = RawServer().accept()
    assert unchanged(raw, command, naming)
    assert not raw.turn().ended


@pytest.mark.parametrize("output", [object(), float("nan"), {(1, 2): 3}, nested(128)])
def test_an_output_that_the_server_could_not_read_leaves_the_call_waiting(output):
    raw = RawServer().accept()
    raw.turn()
    raw.call("a")
    assert unchanged(raw, lambda ours: ours.send_tool_output("a", output, 0), "JSON|json_depth")
    raw.ours.send_tool_output("a", "failed", 0, is_error=True)
    assert summary(raw.read()) == ["tool.output"]
    assert unchanged(raw, lambda ours: ours.send_tool_output("a", 1, 0), "no tool call")


def test_an_unfinished_or_foreign_transfer_is_no_attachment():
    raw, other = RawServer().accept(), RawServer().accept()
    upload = raw.ours.send_file(FILE, 0)
    for each in (raw, other):
        assert unchanged(each, lambda ours: ours.send_message("hi", 0, [upload]), "not an upload")
    assert unchanged(other, lambda ours: ours.cancel_transfer(upload, 0), "another session")


def test_no_file_goes_to_a_peer_that_does_not_list_transfers():
    assert unchanged(RawServer().accept([]), COMMANDS[2], "file.transfer")
    assert unchanged(RawClient().declare(client_caps={}), COMMANDS[2], "file.transfer")


@pytest.mark.parametrize(
    "options",
    [{"effort": "vast"}, {"depth": True}, {"model": 5}, {"environment": {"a": float("inf")}}],
)
def test_a_client_refuses_a_context_that_a_server_would_close_on(options):
    with pytest.raises(LocalProtocolError):
        ClientSession(0, **options)


@pytest.mark.parametrize("make", [ClientSession, ServerSession])
def test_an_unknown_option_is_named(make):
    with pytest.raises(TypeError, match="inbx"):
        make(0, inbx=None)


@pytest.mark.parametrize(
    "output",
    [5, None, ToolCall("dig", {"a": object()}), ToolCall("dig", "{}"), SendFile("a/path")],
)
def test_a_model_that_yields_nonsense_is_told_and_can_go_on(output):
    raw = RawClient().declare()
    reply = raw.ask()
    assert unchanged(raw, lambda _: reply.add(output, 0), ".")
    assert summary(raw.model(reply, "ok")) == ["assistant.chunk", "assistant.done"]
