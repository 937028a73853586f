"""What our server sends in a turn, and what it remembers."""

import pytest

from jac_proto import (
    Finish,
    Memo,
    MemoryInbox,
    MemorySource,
    Message,
    ModelError,
    SendFile,
    Thinking,
    ToolCall,
    Usage,
)
from jac_proto.session.server_turn import ReplyWanted
from tests.responses.support import call, completed, delta, read
from tests.session.peers import refused, summary


def said(role, text):
    return Message(role, (text,))


def deltas(messages):
    return [message["delta"] for message in messages if "delta" in message]


def test_a_turn_streams_numbered_chunks_and_ends_with_usage_and_stats(client):
    raw = client().declare()
    raw.now = 1
    reply = raw.ask()
    reply.add("你", 1.25)
    raw.now = 3
    assert raw.model(reply, "", "好", Usage(10, 4, 1), Usage(0, 1)) == [
        {"type": "assistant.chunk", "seq": 1, "delta": {"content": "你"}},
        {"type": "assistant.chunk", "seq": 2, "delta": {"content": "好"}},
        {
            "type": "assistant.done",
            "usage": {"input_tokens": 10, "output_tokens": 5, "thinking_tokens": 1},
            "stats": {"duration_ms": 2000, "first_chunk_ms": 250, "chunks": 2, "tool_rounds": 0},
            "session_usage": {"total_tokens": 15},
            "finish_reason": "stop",
        },
    ]


def test_seq_restarts_in_each_turn_and_tokens_add_up_over_the_session(client):
    raw = client().declare()
    raw.model(raw.ask(), "a", "b", Usage(1, 2, 1))
    chunk, done = raw.model(raw.ask(), "c", Usage(10, 20))
    assert (chunk["seq"], done["session_usage"]) == (1, {"total_tokens": 33})


def test_the_conversation_lives_as_long_as_the_connection(client):
    raw = client().declare()
    raw.model(raw.ask("one"), "a\ud83e", "\udd96", Memo({"k": 1}), "b")
    assert raw.ask("two").request.conversation == (
        said("user", "one"),
        said("assistant", "a🦖"),
        Memo({"k": 1}),
        said("assistant", "b"),
        said("user", "two"),
    )


def test_a_message_during_a_turn_closes_with_4902_and_stops_the_model(client):
    raw = client().declare()
    reply = raw.ask()
    assert raw.broke(raw.send("user.message", content="again"), 4902, "during a turn")
    assert not reply.active


@pytest.mark.parametrize(
    ("expose", "expected"),
    [
        ("always", [{"thinking": "h"}, {"content": "a"}, {"thinking": "m"}]),
        ("on_done", [{"content": "a"}, {"thinking": "hm"}]),
        ("never", [{"content": "a"}]),
        (None, [{"content": "a"}]),
    ],
)
def test_expose_is_enforced_and_thinking_is_counted_in_every_mode(client, expose, expected):
    raw = client().declare(reasoning={"expose": expose})
    sent = raw.model(raw.ask(), Thinking("h"), Thinking(""), "a", Thinking("m"), Usage(1, 3, 2))
    assert deltas(sent) == expected
    assert sent[-1]["usage"]["thinking_tokens"] == 2


def test_on_done_thinking_waits_through_tool_rounds(client):
    raw = client().declare(reasoning={"expose": "on_done"})
    assert summary(raw.model(raw.ask(), Thinking("a"), ToolCall("dig", {}, "c"))) == ["tool.call"]
    raw.send("tool.output", call_id="c")
    assert deltas(raw.model(raw.reply(), Thinking("b"))) == [{"thinking": "ab"}]


@pytest.mark.parametrize("reason", ["length", "content_filter"])
def test_a_reply_that_was_cut_short_says_why_and_runs_no_tool(client, reason):
    raw = client().declare()
    (done,) = raw.model(raw.ask(), ToolCall("dig"), Finish(reason))
    assert done["finish_reason"] == reason


def test_cancel_stops_the_model_is_answered_by_done_and_keeps_what_was_said(client):
    raw = client().declare()
    reply = raw.ask("one")
    reply.add("so far", 0)
    reply.add(ToolCall("dig"), 0)
    assert raw.send("turn.cancel")[-1]["finish_reason"] == "cancelled"
    assert not reply.active
    reply.fail("late", 0)
    assert raw.model(reply, "late") == []
    assert raw.ask("two").request.conversation[1:-1] == (said("assistant", "so far"),)


def test_cancel_between_turns_is_ignored(client):
    raw = client().declare()
    assert raw.send("turn.cancel") == raw.events() == []


def test_a_failed_model_ends_the_turn_with_4906_and_no_done(client):
    raw = client().declare()
    reply = raw.ask()
    reply.add(Usage(3, 4), 0)
    reply.fail("out of fuel", 0)
    usage = {"input_tokens": 3, "output_tokens": 4, "thinking_tokens": 0}
    assert raw.read() == [
        {"type": "error", "code": 4906, "message": "out of fuel", "scope": "turn", "usage": usage}
    ]
    assert raw.model(raw.ask())[0]["session_usage"] == {"total_tokens": 7}


def test_a_clients_error_ends_the_turn_and_is_not_answered(client):
    raw = client().declare()
    reply = raw.ask()
    assert raw.send("error", code=1, message="give up") == []
    assert [event.message for event in raw.events()] == ["give up"]
    assert not reply.active
    assert raw.ask().active


def test_an_attachment_is_an_upload_of_this_session(client):
    raw = client(inbox=MemoryInbox()).declare()
    raw.upload(1, "fossil.png")
    request = raw.ask("what is it?", attachments=[1]).request
    assert request.message.text == "what is it?"
    assert [file.name for file in request.attachments] == ["fossil.png"]


def test_an_unknown_attachment_is_refused_with_scope_turn(client):
    raw = client().declare()
    assert refused(raw.send("user.message", content="hi", attachments=[7]), 4903, "turn", "7")
    assert len(raw.ask().request.conversation) == 1


def test_a_turn_is_not_done_before_each_of_its_files_is_accepted_or_refused(client):
    raw = client({"max_transfers": 1}).declare()
    files = SendFile(b"a", "a"), SendFile(MemorySource("b", b""))
    assert summary(raw.model(raw.ask(), *files)) == ["file.offer"]
    assert summary(raw.send("file.reject", transfer_id=2)) == ["file.offer"]
    assert raw.send("file.reject", transfer_id=4, reason="too_many") == []
    assert summary(raw.wait(1)) == ["file.offer"]
    assert "assistant.done" in summary(raw.send("file.accept", transfer_id=6, credit=1))


def test_a_cancelled_turn_reports_the_files_that_stay_behind(client):
    raw = client({"max_transfers": 2}).declare()
    raw.model(raw.ask(), SendFile(b"a", "a"), SendFile(b"b", "b"), SendFile(b"c", "c"))
    raw.send("file.accept", transfer_id=2, credit=1)
    sent = raw.send("turn.cancel")[:4]
    assert summary(sent) == ["file.cancel", (4903, "message"), (4903, "message"), "assistant.done"]
    assert [message["file"] for message in sent[1:3]] == [
        {"name": "b", "reason": "interrupted", "transfer_id": 4},
        {"name": "c", "reason": "interrupted"},
    ]
    assert "file.offer" not in summary(raw.wait(10))


def test_a_model_that_works_in_silence_gives_signs_of_life(client):
    raw = client({"ping_interval": 1e6, "silence_timeout": 40}).declare()
    reply = raw.ask()
    reply.add(Thinking("hidden"), 0)
    assert raw.wait(9) == []
    assert raw.wait(1) == [{"type": "assistant.chunk", "seq": 1, "delta": {}}]
    reply.add("a", raw.now)
    assert len(raw.wait(10)) == len(raw.wait(10)) == 1
    assert raw.model(reply)[0]["stats"]["first_chunk_ms"] == 10_000


@pytest.mark.parametrize(("status", "kept"), [(400, 0), (413, 0), (422, 0), (429, 2), (500, 2)])
def test_input_that_the_model_rejects_is_withdrawn(client, status, kept):
    raw = client().declare()
    raw.model(raw.ask("fine"), "yes")
    raw.ask("too long").fail("overloaded", 0)
    raw.read()
    raw.ask("innocent").fail(ModelError("no", status=status, code="its_code"), 0)
    (error,) = raw.read()
    assert (error["model_code"], error.get("withdrawn", False)) == ("its_code", not kept)
    texts = [item.text for item in raw.ask("next").request.conversation]
    assert texts == ["fine", "yes", *["too long", "innocent"][:kept], "next"]


def test_a_note_stands_in_for_a_tool_output_that_the_model_rejects(client):
    raw = client().declare().in_round("a")
    raw.send("tool.output", call_id="a", output="huge")
    raw.reply().fail(ModelError("no", status=400), 0)
    raw.read()
    asked, call, note, _ = raw.ask().request.conversation
    assert (asked.text, call.call_id, note.call_id) == ("hi", "a", "a")
    assert "tool ran" in note.output and "huge" not in note.output


def test_a_client_that_takes_no_files_is_told_what_it_missed(client):
    raw = client().declare(client_caps=[])
    sent = raw.model(raw.ask(), SendFile(b"a", "a.txt"))
    assert summary(sent) == [(4903, "message"), "assistant.done"]
    assert "a.txt" in sent[0]["message"]


def test_a_file_that_cannot_be_opened_is_reported_and_the_turn_still_ends(client):
    class Missing(MemorySource):
        def open(self):
            raise FileNotFoundError(2, "No such file", "/private/path")

    raw = client().declare()
    sent = raw.model(raw.ask(), SendFile(Missing("a.txt", b"")))
    assert summary(sent) == [(4903, "message"), "assistant.done"]
    assert "private" not in str(sent)


def test_a_responses_stream_is_translated(client):
    raw = client().declare()
    wire = delta("a"), delta("b"), completed(usage={"output_tokens": 2})
    *chunks, done = raw.model(raw.ask(), *read(*wire))
    assert deltas(chunks) == [{"content": "a"}, {"content": "b"}]
    assert done["usage"]["output_tokens"] == 2


def test_a_reply_that_has_failed_takes_nothing_more(client):
    raw = client().declare()
    reply = raw.ask()
    reply.add({"type": "error", "message": "first"}, 0)
    reply.fail("second", 0)
    assert [message["message"] for message in raw.model(reply)] == ["first"]


def test_broken_arguments_give_the_model_another_round(client):
    raw = client().declare()
    assert not [m for m in raw.model(raw.ask(), call("f", "[")) if m["type"] != "assistant.chunk"]
    [wanted] = [event for event in raw.events() if isinstance(event, ReplyWanted)]
    assert raw.model(wanted.reply, "ok")[-1]["stats"]["tool_rounds"] == 1
