"""Any history that a session gives is taken whole, however many messages it needs."""

import json

import pytest

from jac_proto import (
    Budget,
    ClientSession,
    Image,
    Limits,
    LocalProtocolError,
    ReplyWanted,
    ServerSession,
    ToolCall,
    ToolResult,
)
from jac_proto.limits import MIB
from jac_proto.testing import Link, Pair, script
from tests.session.peers import CAPS, RawClient, RawServer, nested, summary
from tests.session.test_history import SAMPLE, call, history, result, said

HEAD = '{"version":1}\n'


def conversation_from(past, limits):
    """What our server's model gets when our client starts from the history `past`."""
    client, server = ClientSession(0, history=past, limits=limits), ServerSession(0, limits=limits)
    sent = client.messages_to_send()
    assert len(sent) > 1 and max(len(each.encode()) for each in sent) <= limits.max_message_size
    server.receive_messages(sent, 0)
    client.receive_messages(server.messages_to_send(), 0)
    assert client.history == past
    client.send_message("next", 0)
    server.receive_messages(client.messages_to_send(), 0)
    (wanted,) = [event for event in server.events() if isinstance(event, ReplyWanted)]
    return wanted.reply.request.conversation[:-1]


def announced(limits=None, **options):
    raw = RawClient(limits, **options)
    assert raw.send("session.declare", history_follows=True) == []
    return raw


def test_25_large_screenshots_are_taken_whole():
    shots = [Image(f"data:image/png;base64,{n:04}" + "A" * 700_000) for n in range(25)]
    left = iter(shots)

    def screenshot() -> Image:
        return next(left)

    pair = Pair(script([ToolCall("screenshot")] * 25, "seen"), tools=[screenshot])
    assert pair.ask("look").text == "seen"
    past = pair.client.history
    assert len(json.dumps(past)) > Limits().max_message_size
    items = conversation_from(past, Limits())
    assert [item.attachments[0] for item in items if isinstance(item, ToolResult)] == shots


@pytest.mark.parametrize("piece", ["a", '"\\\n\x01', "三🦖\u2028", "\ud83e"], ids=ascii)
def test_one_item_may_be_larger_than_a_message(piece):
    past = history(said("one"), said(piece * 3000, "assistant"))
    items = conversation_from(past, Limits(max_message_size=1000))
    assert [item.text for item in items] == ["one", piece * 3000]


def test_the_limits_on_json_apply_to_each_item_as_they_did_when_it_was_sent():
    limits = Limits(max_json_items=60)
    assert len(conversation_from(history(*[said("a")] * 100), limits)) == 100
    deep = call("c") | {"arguments": {"a": nested(126)}}
    assert conversation_from(history(deep, result("c")), limits=Limits())[0].arguments["a"]
    wide = call("c") | {"arguments": {"a": [0] * 100}}
    with pytest.raises(LocalProtocolError, match=r"history is too large.*max_json_items"):
        ClientSession(0, history=history(wide, result("c")), limits=limits)


def test_parts_give_the_model_what_one_message_would_and_are_traced(recorded):
    past = history(*SAMPLE["items"][1:], said("a" * 3000))
    whole = Pair(client={"history": past})
    parts = recorded(client={"history": past}, both={"limits": Limits(max_message_size=1000)})
    whole.ask("next"), parts.ask("next")
    assert b"history_follows" in parts.trace("server")
    assert parts.server.requests[0].conversation == whole.server.requests[0].conversation


def test_a_slow_link_may_take_longer_than_any_timeout():
    limits = {"limits": Limits(max_message_size=50_000)}
    client = {"history": history(said("a" * 500_000)), **limits}
    pair = Pair(link=Link(rate=4000), client=client, server=limits)
    assert pair.now > 120 and pair.ask("next").text == "next"


def test_a_server_that_cannot_take_parts_is_left():
    raw = RawServer({"max_message_size": 1000}, history=history(said("a" * 2000)))
    raw.read()
    assert summary(raw.send("session.ready", server_caps=[*CAPS, "session.history"])) == [
        "session.end"
    ]
    assert "does not list session.history.parts" in str(raw.ours.closed.cause)


def test_a_declare_that_is_too_large_by_itself_does_not_blame_the_history():
    with pytest.raises(LocalProtocolError, match="max_message_size") as caught:
        RawServer({"max_message_size": 1000}, history=SAMPLE, instructions="a" * 1000)
    assert "history" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "naming"),
    [
        ("", "malformed"),
        ("[]", "must be the dict"),
        ('{"version":3}', "newer version 3"),
        (HEAD, "malformed"),
        (HEAD + '{"type":"memo"}', "malformed"),
        (HEAD + json.dumps(call("a")), "'a' has no result"),
    ],
)
def test_malformed_parts_end_the_session(text, naming):
    raw = announced()
    assert raw.broke(raw.send("session.history", text=text), 4900, naming)


def test_parts_out_of_their_place_end_the_session():
    ready, resuming, waiting = RawClient().declare(), RawClient(resumable=True), announced()
    resuming.send("session.resume", resume_token="a", received=0)
    for raw in ready, resuming:
        assert raw.broke(raw.send("session.history", text=HEAD), 4902, "session.history came")
    assert waiting.broke(waiting.send("user.message", content="hi"), 4902)


def test_each_part_is_confirmed_and_the_next_must_come_in_time():
    raw = announced()
    raw.wait(59)
    assert summary(raw.send("session.history", text=HEAD, more=True)) == ["session.ack"]
    assert raw.wait(59) == []
    assert raw.broke(raw.wait(1), 4904, "body_timeout")


@pytest.mark.parametrize("text", ["", "a" * 900, json.dumps(said("a" * 500)) + "\n"], ids=len)
def test_a_history_without_end_is_refused_while_it_arrives(text):
    raw = announced({"max_conversation_size": 5000})
    raw.send("session.history", text=HEAD, more=True)
    for _ in range(500):
        raw.send("session.history", text=text, more=True)
    assert "max_conversation_size" in str(raw.ours.closed.cause)


def test_parts_count_in_the_users_budget_while_they_arrive():
    budget = Budget(Limits(max_user_memory=MIB))
    raw = announced(budget=budget)
    raw.send("session.history", text=HEAD + "a" * 600_000, more=True)
    assert budget.held("ann") > 600_000
    assert raw.broke(raw.send("session.history", text="a" * 600_000, more=True), 4904, "memory")
    assert budget.held() == 0
