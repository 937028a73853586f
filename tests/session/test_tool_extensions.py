"""What we add to `tool.call` and `tool.output`."""

import hashlib

import pytest

from jac_proto import (
    Image,
    LocalProtocolError,
    SendFile,
    StoredFile,
    ToolCall,
    ToolOutcome,
)
from tests.session.peers import CAPS

IMAGE = {"type": "image", "url": "data:image/gif;base64,R0lGODlh"}
FILE = {"type": "file", "name": "a.txt", "data": "YWJj"}


def asked(server, caps=CAPS):
    peer = server()
    peer.read()
    peer.send("session.ready", server_caps=caps)
    peer.session.send_message("hi", 0)
    peer.read()
    return peer


def test_each_call_but_a_rounds_last_says_that_more_follow(client):
    peer = client().declare()
    calls = peer.model(peer.ask(), *[ToolCall("dig")] * 3)
    assert [call.get("more") for call in calls] == [True, True, None]


def test_images_and_files_go_beside_the_output(server):
    peer = asked(server)
    peer.send("tool.call", call_id="a", name="dig")
    peer.session.send_tool_output("a", ["Two:", Image(IMAGE["url"]), SendFile(b"abc", "a.txt")], 0)
    assert peer.read() == [
        {"type": "tool.output", "call_id": "a", "output": "Two:", "attachments": [IMAGE, FILE]}
    ]


def test_a_server_without_the_capability_gets_an_error_in_their_place(server):
    peer = asked(server, ["file.transfer"])
    peer.send("tool.call", call_id="a", name="dig")
    with pytest.raises(LocalProtocolError, match="must be in memory"):
        peer.session.send_tool_output("a", SendFile("a.txt"), 0)
    peer.session.answer_call(ToolOutcome(ToolCall("dig", {}, "a"), Image(IMAGE["url"])), 0)
    [output] = peer.read()
    assert output["is_error"] and "attachments" not in output
    assert "the server does not list tool.attachments" in output["output"]


def test_a_model_gets_attachments_with_a_safe_name(client):
    peer = client().declare().in_round("a")
    peer.send("tool.output", call_id="a", attachments=[IMAGE, FILE | {"name": "../a.txt"}])
    file = StoredFile("a.txt", 3, hashlib.sha256(b"abc").hexdigest(), data=b"abc")
    assert peer.reply().request.conversation[-1].attachments == (Image(IMAGE["url"]), file)


@pytest.mark.parametrize(
    "part",
    [IMAGE | {"url": "file:///a.png"}, FILE | {"data": "!"}, {"type": "file"}, {"type": "song"}],
)
def test_a_malformed_attachment_is_named(client, part):
    peer = client().declare().in_round("a")
    assert peer.broke(
        peer.send("tool.output", call_id="a", attachments=[part]), 4900, "attachments"
    )
