"""Each limit of a session, just under and just over. Times are tested with their rules."""

import json
import weakref

import pytest

from jac_proto import (
    LocalProtocolError,
    Memo,
    MemoryInbox,
    SendFile,
    Thinking,
    ToolCall,
    ToolCallDelta,
)
from tests.session.peers import ByteClient, RawClient, RawServer, nested, refused, summary, tool

SIZE = {"max_message_size": 1000}


def sized(size, type, field, letter="a", **fields):
    """A message of exactly `size` bytes."""
    text = json.dumps({"type": type, **fields, field: "@"})
    room, width = size - len(text) + 1, len(letter.encode())
    return text.replace("@", letter * (room // width) + "a" * (room % width))


@pytest.mark.parametrize("letter", ["a", "化", "🦖"])
def test_message_size_counts_bytes_and_a_refused_question_gets_scope_turn(letter):
    raw = RawClient(SIZE).declare()
    over = raw.send_raw(sized(1001, "user.message", "content", letter))
    assert refused(over, 4904, "turn", "max_message_size")
    assert raw.send_raw(sized(1000, "user.message", "content", letter)) == []
    assert raw.reply().active


def test_a_connection_closes_on_a_large_message_before_it_has_all_of_it():
    raw = ByteClient(SIZE).declare()
    assert raw.send_raw(sized(1000, "x", "a")) == raw.send_raw(sized(1001, "x", "a")) == []
    assert raw.close_code == 1009
    assert "max_message_size" in str(raw.events()[-1].cause)


def test_a_large_output_ends_its_turn_but_no_later_one():
    raw = RawClient(SIZE).declare().in_round("a")
    large = sized(1001, "tool.output", "output", call_id="a")
    assert refused(raw.send_raw(large), 4904, "turn", "max_message_size")
    reply = raw.ask()
    assert refused(raw.send_raw(large), 4904, "message", "max_message_size")
    assert reply.active


@pytest.mark.parametrize(
    "message", [sized(1001, "turn.cancel", "a"), "a" * 1001, bytes(1001)], ids=len
)
def test_any_other_large_message_ends_the_session(message):
    for raw in (RawClient(SIZE), RawClient(SIZE).declare(), RawServer(SIZE).accept()):
        assert raw.broke(raw.send_raw(message), 4904, "max_message_size")


def test_a_client_sends_nothing_larger_than_a_message():
    raw = RawServer(SIZE).accept()
    room = 1000 - len('{"type":"user.message","content":""}')
    with pytest.raises(LocalProtocolError, match="max_message_size"):
        raw.ours.send_message("a" * (room + 1), 0)
    raw.ours.send_message("a" * room, 0)
    assert list(map(len, raw.ours.messages_to_send())) == [1000]


def test_a_models_long_pieces_are_cut_to_fit():
    raw = RawClient(SIZE).declare(reasoning={"expose": "always"})
    reply, text = raw.ask(), "\ud800" + "🦖\0" * 500
    for output in (text, Thinking(text), ToolCallDelta(0, text, "dig", "a")):
        reply.add(output, 0)
    sent = raw.ours.messages_to_send()
    assert max(len(message.encode()) for message in sent) <= 1000
    deltas = [json.loads(message)["delta"] for message in sent]
    fragments = [delta["tool_calls"][0]["function"] for delta in deltas if "tool_calls" in delta]
    assert "".join(fragment["arguments"] for fragment in fragments) == text
    assert "".join(fragment.get("name", "") for fragment in fragments) == "dig"
    for field in ("content", "thinking"):
        assert "".join(delta.get(field, "") for delta in deltas) == text


@pytest.mark.parametrize(
    ("limits", "fits", "too_much"),
    [
        (SIZE, "a" * 800, "a" * 1000),
        ({"max_json_depth": 10}, nested(8), nested(9)),
    ],
)
def test_a_call_that_the_client_would_close_on_ends_only_the_turn(limits, fits, too_much):
    raw = RawClient(limits).declare()
    assert refused(raw.model(raw.ask(), ToolCall("f", {"a": too_much})), 4904, "turn", *limits)
    assert summary(raw.model(raw.ask(), ToolCall("f", {"a": fits}))) == ["tool.call"]


@pytest.mark.parametrize(
    ("limits", "fits", "too_much"),
    [
        ({"max_json_depth": 10}, nested(9), nested(10)),
        ({"max_json_items": 10}, [0] * 7, [0] * 8),
    ],
)
def test_the_shape_of_json(client, limits, fits, too_much):
    raw = client(limits).declare().in_round("a", "b")
    assert raw.send("tool.output", call_id="a", output=fits) == []
    assert refused(raw.send("tool.output", call_id="b", output=too_much), 4904, "turn", *limits)


def test_tools_in_a_session(client):
    raw = client({"max_tools": 2})
    three = [tool("a"), tool("b"), tool("c")]
    assert raw.broke(raw.send("session.declare", tools=three), 4904, "max_tools")
    raw = client({"max_tools": 2}).declare(tools=three[:2])
    assert refused(raw.send("tool.update", add=three[2:]), 4904, "message", "max_tools")
    assert raw.send("tool.update", add=three[1:], remove=["a"]) == []


def test_calls_in_a_round(client, server):
    raw = client({"max_tools": 2}).declare()
    assert refused(raw.model(raw.ask(), *[ToolCall("f")] * 3), 4904, "turn", "max_tools")
    assert len(raw.model(raw.ask(), *[ToolCall("f")] * 2)) == 2
    raw = server({"max_tools": 2}).accept()
    raw.turn()
    assert raw.call("a") == raw.call("b") == []
    assert raw.broke(raw.call("c"), 4904, "max_tools")


def test_a_client_remembers_only_so_many_calls_of_ended_turns():
    raw = RawServer({"max_tools": 1}).accept()
    for call_id in "ab":
        raw.turn()
        raw.call(call_id)
        raw.send("assistant.done")
    raw.ours.send_tool_output("b", 1, 0)
    with pytest.raises(LocalProtocolError):
        raw.ours.send_tool_output("a", 1, 0)


ROOM = {"max_conversation_size": 2000}
QUESTION = 320  # What a question costs beyond its text.


def test_a_conversation_fills_to_its_size_and_no_further(client):
    raw = client(ROOM).declare(environment={})
    room = 2000 - 66 - QUESTION
    assert refused(raw.send("user.message", content="a" * (room + 1)), 4904, "turn", *ROOM)
    reply = raw.ask("a" * (room - 1))
    assert summary(raw.model(reply, "b", "c")) == ["assistant.chunk", (4904, "turn")]


def test_text_with_an_emoji_counts_fourfold_whoever_said_it(client):
    raw = client(ROOM).declare()
    assert refused(raw.send("user.message", content="🦕" + "a" * 420), 4904, "turn", *ROOM)
    assert summary(raw.model(raw.ask(), "🦕", "a" * 300))[-1] == "assistant.done"
    assert refused(raw.send("user.message", content=""), 4904, "turn", *ROOM)


def test_a_closed_session_keeps_no_conversation(client):
    raw = client().declare()
    reply = raw.ask()
    said = weakref.ref(reply.request.message)
    del reply
    raw.send("session.end")
    assert said() is None


@pytest.mark.parametrize(
    "context",
    [
        {"environment": {"a": [[]] * 30}},
        {"modules": [{"name": "m", "content": "a" * 2000}]},
        {"tools": [tool("a", description="a" * 2000)]},
    ],
)
def test_the_declared_context_counts_in_the_conversation(context):
    raw = RawClient(ROOM)
    assert raw.broke(raw.send("session.declare", **context), 4904, *ROOM)


@pytest.mark.parametrize("output", [Memo({"a": "a" * 2000}), ToolCall("f", {"a": "a" * 2000})])
def test_all_that_a_model_leaves_counts_in_the_conversation(output):
    raw = RawClient(ROOM).declare()
    assert refused(raw.model(raw.ask(), output), 4904, "turn", *ROOM)


def test_a_model_cannot_queue_files_without_end():
    raw = RawClient(ROOM).declare()
    assert refused(raw.model(raw.ask(), *[SendFile(b"", "a")] * 4)[-1:], 4904, "turn", *ROOM)


@pytest.mark.parametrize("ending", ["", "\ud83e"])
def test_an_output_that_the_conversation_cannot_hold_ends_only_the_turn(ending):
    raw = RawClient(ROOM).declare().in_round("a")
    answers = raw.send("tool.output", call_id="a", output="a" * 2000 + ending)
    assert refused(answers, 4904, "turn", *ROOM)


def test_replacing_and_removing_tools_gives_their_room_back():
    raw = RawClient(ROOM).declare()
    for _ in range(10):
        for _ in range(2):
            assert raw.send("tool.update", add=[tool("a", description="a" * 1000)]) == []
        assert raw.send("tool.update", remove=["a"]) == []


def test_what_a_client_assembles_of_a_turn(server):
    raw = server({"max_output_size": 10}).accept()
    for _ in range(2):
        raw.send("assistant.done")
        raw.turn()
        assert raw.say("a" * 5) == raw.send("assistant.chunk", delta={"thinking": "a" * 5}) == []
    assert raw.broke(raw.say("a"), 4904, "max_output_size")


def test_calls_and_offers_count_in_a_turn_too():
    raw = RawServer({"max_output_size": 10}).accept()
    raw.turn()
    assert raw.broke(raw.call("a"), 4904, "max_output_size")
    raw = RawServer({"max_output_size": 10}, inbox=MemoryInbox()).accept()
    raw.turn()
    offer = raw.send("file.offer", transfer_id=2, name="a", size=0)
    assert raw.broke(offer, 4904, "max_output_size")


def test_what_a_model_says_in_one_reply():
    raw = RawClient({"max_output_size": 10}).declare()
    assert summary(raw.model(raw.ask(), "a" * 10))[-1] == "assistant.done"
    assert refused(raw.model(raw.ask(), "a" * 10, "b", "c")[2:], 4904, "turn", "max_output_size")


def test_thinking_that_is_kept_for_the_end():
    raw = RawClient({"max_output_size": 10}).declare(reasoning={"expose": "on_done"})
    assert len(raw.model(raw.ask(), Thinking("a" * 10))) == 2
    assert refused(raw.model(raw.ask(), Thinking("a" * 11)), 4904, "turn", "max_output_size")


@pytest.mark.parametrize("type", ["tool.update", "turn.cancel", "tool.output", "user.message"])
def test_a_flood_of_idle_or_refused_requests_ends_the_session(client, type):
    raw = client({"max_control_rate": 5}).declare()
    fields = {"content": "a", "attachments": [1]} if type == "user.message" else {"call_id": "a"}
    for _ in range(2):
        raw.wait(1)
        for _ in range(5):
            raw.send(type, **fields)
    assert not raw.ours.closed
    assert raw.broke(raw.send(type, **fields), 4904, "max_control_rate")


def test_a_flood_of_offers_ends_the_session():
    raw = RawClient({"max_control_rate": 2, "max_transfers": 1}, inbox=MemoryInbox()).declare()
    for transfer_id in (1, 3, 5):
        raw.send("file.offer", transfer_id=transfer_id, name="a", size=1)
    assert not raw.ours.closed
    answers = raw.send("file.offer", transfer_id=7, name="a", size=1)
    assert raw.broke(answers[1:], 4904, "max_control_rate")


def test_a_peer_that_provokes_replies_and_reads_none_is_closed():
    raw = RawClient({"max_unread_replies": 3}).declare()
    for _ in range(2):
        raw.read()
        for _ in range(3):
            raw.put('{"type":"tool.output","call_id":"a"}')
    assert not raw.ours.closed
    raw.put('{"type":"tool.output","call_id":"a"}')
    answers = raw.read()
    assert raw.broke(answers[-1:], 4904, "max_unread_replies")


def test_a_fault_at_the_limit_of_unread_replies_is_reported_once():
    raw = RawClient({"max_unread_replies": 1}).declare()
    raw.put('{"type":"tool.output","call_id":"a"}')
    assert raw.broke(raw.send("session.declare")[1:], 4002)


def test_a_session_forgets_its_oldest_uploads():
    raw = RawClient({"max_session_files": 2}, inbox=MemoryInbox()).declare()
    for transfer_id in (1, 3, 5):
        raw.upload(transfer_id)
    assert refused(raw.send("user.message", content="", attachments=[1]), 4903, "turn", "1")
    assert len(raw.ask(attachments=[3, 5]).request.attachments) == 2
