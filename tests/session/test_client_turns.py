"""How our client reads a turn and answers its calls."""

import json

import pytest

from jac_proto import (
    AssistantChunk,
    ConnectionLost,
    Mailbox,
    MemoryInbox,
    MemorySource,
    ToolCall,
    ToolSpec,
    TurnError,
    Usage,
)
from tests.session.peers import EMPTY_SHA256, RawServer, summary, tool


def test_a_turn_is_put_together_whatever_its_numbering(server):
    raw = server().accept()
    result = raw.turn()
    raw.send("assistant.chunk", seq=9, delta={"thinking": "hm"})
    raw.send("assistant.chunk", seq=0, delta={"content": "a\r\n\ud83e"})
    raw.say("\udd96")
    assert (result.ended, result.finish_reason, "open" in repr(result)) == (False, None, True)
    raw.send("assistant.done", usage={"input_tokens": 1, "output_tokens": 2})
    assert (result.text, result.thinking, result.usage) == ("a\r\n🦖", "hm", Usage(1, 2))
    assert (result.ended, result.finish_reason) == (True, "stop")
    events = raw.events()
    assert (events[0], events[-1]) == (AssistantChunk(thinking="hm", seq=9), result.done)


def test_messages_that_arrive_together_keep_their_order():
    raw = RawServer().accept()
    result = raw.turn()
    chunk = '{"type":"assistant.chunk","delta":{"content":"%s"}}'
    texts = [chunk % "a", chunk % "b", '{"type":"assistant.done"}', chunk % "stray"]
    raw.ours.receive_messages(texts, 0)
    assert [event.raw for event in raw.events()] == texts
    assert result.text == "ab"


def test_a_fragment_is_only_a_preview(server):
    raw = server().accept()
    result = raw.turn()
    fragments = [{"index": 0, "id": "a", "function": {"name": "dig", "arguments": "{}"}}]
    raw.send("assistant.chunk", delta={"tool_calls": fragments})
    assert raw.events() == [AssistantChunk(tool_calls=fragments)]
    assert result.tool_calls == []


def test_each_call_is_answered_with_any_json(server):
    raw = server().accept()
    result = raw.turn()
    raw.call("a")
    raw.call("b")
    assert raw.events() == result.tool_calls == [ToolCall("dig", {}, "a"), ToolCall("dig", {}, "b")]
    raw.ours.send_tool_output("b", None, 0)
    raw.ours.send_tool_output("a", {"x": [None]}, 0, is_error=True)
    assert raw.read() == [
        {"type": "tool.output", "call_id": "b", "output": None},
        {"type": "tool.output", "call_id": "a", "output": {"x": [None]}, "is_error": True},
    ]


def test_an_output_for_an_ended_turn_is_dropped_and_its_id_may_come_again(server):
    raw = server().accept()
    raw.turn()
    raw.call("a")
    raw.send("assistant.done")
    raw.ours.send_tool_output("a", "late", 0)
    raw.turn()
    raw.call("a")
    raw.ours.send_tool_output("a", "new", 0)
    assert [message["output"] for message in raw.read()] == ["new"]


def test_a_call_id_that_is_already_waiting_closes_with_4900(server):
    raw = server().accept()
    raw.turn()
    raw.call("a")
    assert raw.broke(raw.call("a"), 4900, "call_id")


def test_a_tool_update_is_sent_in_the_chat_api_form(server):
    raw = server().accept()
    raw.ours.update_tools(0, [ToolSpec("a", "A", {})], ["b"])
    added = tool("a", description="A", parameters={})
    assert raw.read() == [{"type": "tool.update", "add": [added], "remove": ["b"]}]


@pytest.mark.parametrize("caps", [["turn.cancel"], {"turn.cancel": True}])
def test_a_turn_is_cancelled_once_and_only_the_server_ends_it(server, caps):
    raw = server().accept(caps)
    assert not raw.ours.cancel_turn(0)
    result = raw.turn()
    raw.call("a")
    assert raw.ours.cancel_turn(0) and raw.ours.cancel_turn(0)
    raw.ours.send_tool_output("a", "late", 0)
    assert raw.read() == [{"type": "turn.cancel"}]
    assert raw.call("crossed") == []
    assert not result.ended
    raw.send("assistant.done", finish_reason="cancelled")
    assert result.finish_reason == "cancelled"


@pytest.mark.parametrize("caps", [[], {"turn.cancel": False}])
def test_a_server_that_cannot_cancel_gets_errors_for_its_calls_instead(server, caps):
    raw = server().accept(caps)
    raw.turn()
    assert not raw.ours.cancel_turn(0)
    assert raw.read() == []
    (output,) = raw.call("a")
    assert (output["call_id"], output["is_error"]) == ("a", True)


@pytest.mark.parametrize("scope", ["turn", None, "a new scope"])
def test_an_error_ends_the_open_turn_and_is_not_answered(server, scope):
    raw = server().accept()
    result = raw.turn()
    raw.say("so far")
    assert (
        raw.send("error", code=4302, message="deep", scope=scope, usage={"input_tokens": 3}) == []
    )
    assert (type(result.error), result.error.code, result.usage) == (TurnError, 4302, Usage(3))
    assert result.error.partial.text == "so far"
    assert not raw.turn().ended


def test_an_error_of_scope_message_leaves_the_turn_open(server):
    raw = server().accept()
    result = raw.turn()
    raw.send("error", code="odd_code", scope="message")
    assert [event.code for event in raw.events()] == ["odd_code"]
    assert not result.ended


def test_between_turns_a_turn_error_is_ignored_and_other_strays_are_only_events(server):
    raw = server().accept()
    assert raw.send("error", code=4906, scope="turn") == raw.events() == []
    assert raw.send("error", code=4999) == raw.send("assistant.done") == raw.call("a") == []
    kinds = [json.loads(event.raw)["type"] for event in raw.events()]
    assert kinds == ["error", "assistant.done", "tool.call"]


def test_a_silent_turn_fails_alone_and_its_late_answer_reaches_no_other_turn(server):
    raw = server().accept()
    raw.now = 1000
    result = raw.turn()
    assert raw.wait(299) == raw.say("a") == raw.wait(299) == []
    assert summary(raw.wait(1)) == ["turn.cancel"]
    assert type(result.error) is TurnError and "silence_timeout" in str(result.error)
    assert (result.error.partial.text, raw.session.next_deadline()) == ("a", None)
    raw.events()
    later = raw.ours.send_message("again", raw.now)
    assert raw.say("late") == raw.call("late") == raw.events() == []
    assert summary(raw.send("assistant.done")) == ["user.message"]
    raw.say("b")
    assert (later.text, later.ended, raw.ours.closed) == ("b", False, None)


def test_a_turn_behind_one_that_never_ends_has_its_own_timeout(server):
    raw = server().accept(caps=[])
    first = raw.turn()
    assert raw.wait(300) == raw.wait(1000) == []
    second = raw.ours.send_message("again", raw.now)
    assert raw.wait(299) == [] and first.ended and not second.ended
    assert raw.wait(1) == [] and "silence_timeout" in str(second.error)


def test_messages_queue_and_each_event_lands_in_its_own_turn(server):
    raw = server().accept()
    boxes = Mailbox(), Mailbox(), Mailbox()
    one, two, three = (raw.ours.send_message(str(n), 0, mailbox=b) for n, b in enumerate(boxes))
    assert raw.ours.cancel_turn(0, two) and "before it was sent" in str(two.error)
    assert [message["content"] for message in raw.read()] == ["0"]
    raw.say("a")
    assert raw.send("error", code=4906, scope="turn")[0]["content"] == "2"
    raw.say("b")
    raw.send("x.note")
    raw.send("assistant.done")
    assert (one.text, one.error.code, three.text, three.error) == ("a", 4906, "b", None)
    assert [[type(event).__name__ for event in box.events] for box in boxes] == [
        ["AssistantChunk"],
        [],
        ["AssistantChunk", "Unknown", "AssistantDone"],
    ]
    assert raw.events() == [boxes[2].events[1]] and not raw.ours.cancel_turn(0, three)


def test_an_abandoned_turn_runs_on_until_another_waits(server):
    raw = server().accept()
    first = raw.turn()
    raw.session.abandon_turn(first, 0)
    assert raw.read() == []
    second = raw.ours.send_message("second", 0)
    raw.session.abandon_turn(second, 0)
    raw.session.abandon_turn(second, 0, abandoned=False)
    third = raw.ours.send_message("third", 0)
    assert summary(raw.read()) == ["turn.cancel"]
    assert summary(raw.send("assistant.done")) == ["user.message"]
    raw.session.abandon_turn(first, 0)
    raw.send("session.end")
    assert type(second.error) is type(third.error) is ConnectionLost


def test_an_unwanted_mailbox_stays_empty_while_the_result_fills(server):
    raw, box = server().accept(), Mailbox()
    result = raw.ours.send_message("hi", 0, mailbox=box)
    raw.say("a")
    raw.say("b")
    box.events.popleft()
    assert box.size == 2 * box.recount()
    box.wanted = False
    raw.say("c")
    raw.send("assistant.done")
    assert (len(box.events), result.text) == (1, "abc")


def test_an_emoji_that_is_cut_in_two_is_mended_so_that_every_chunk_prints(server):
    raw = server().accept()
    result = raw.turn()
    for piece in ("a\ud83e", "\udd95b", "\ud83e", "c", "\udd95", "\ud83e"):
        raw.say(piece)
    raw.send("assistant.done")
    raw.say("\ud83e")
    pieces = [event.content for event in raw.events() if isinstance(event, AssistantChunk)]
    assert pieces == ["a", "🦕b", "", "\ufffdc", "\ufffd", "", "\ufffd", "\ufffd"]
    assert result.text == "a🦕b\ufffdc\ufffd\ufffd"


@pytest.mark.parametrize("message", ['{"type":"x.busy"}', b"\1" + bytes(15)])
def test_any_message_ends_a_silence(server, message):
    raw = server().accept()
    raw.turn()
    assert raw.wait(299) == raw.send_raw(message) == raw.wait(299) == []


def test_silence_does_not_count_while_a_tool_runs(server):
    raw = server().accept()
    raw.turn()
    raw.call("a")
    assert raw.wait(10_000) == []
    raw.ours.send_tool_output("a", 1, raw.now)
    assert raw.ours.next_deadline() == 10_300


def test_silence_does_not_count_while_the_caller_does_not_read(server):
    raw = server().accept()
    raw.turn()
    raw.ours.hold(True, 0)
    assert raw.wait(10_000) == []
    raw.ours.hold(False, raw.now)
    assert raw.ours.next_deadline() == 10_300


def test_a_finished_upload_is_attached_by_its_id(server):
    raw = server().accept()
    upload = raw.ours.send_file(MemorySource("a", b""), 0)
    raw.read()
    raw.send("file.accept", transfer_id=1, credit=1)
    raw.send("file.complete", transfer_id=1, sha256=EMPTY_SHA256)
    raw.ours.send_message("look", 0, [upload])
    assert raw.read() == [{"type": "user.message", "content": "look", "attachments": [1]}]


def test_a_turn_owns_the_files_offered_in_it_even_if_they_arrive_later(server):
    raw = server(inbox=MemoryInbox()).accept()
    raw.send("file.offer", transfer_id=2, name="before", size=0)
    result = raw.turn()
    raw.send("file.offer", transfer_id=4, name="during", size=0)
    raw.send("assistant.done")
    assert result.files == []
    for transfer_id in (2, 4):
        raw.send("file.complete", transfer_id=transfer_id, sha256=EMPTY_SHA256)
    assert [file.name for file in result.files] == ["during"]
