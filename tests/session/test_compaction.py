"""`compact` puts a summary in the place of the older conversation, on both sides or on neither."""

import pytest

from jac_proto import (
    AssistantChunk,
    Budget,
    Finish,
    Image,
    Limits,
    LocalProtocolError,
    Memo,
    MemorySource,
    Message,
    ModelError,
    SendFile,
    Thinking,
    ToolCall,
    ToolResult,
    Usage,
)
from jac_proto.model.summary import INTRODUCTION, PROMPT
from jac_proto.testing import Link, Pair, Pause, script
from tests.session.peers import RawClient, assert_same_conversation, finish, seen, summary

OVERFLOW = ModelError("too long", status=400, code="context_length_exceeded")
LONG = "long " * 200


def compact(pair, **options):
    return finish(pair, pair.client.compact(pair.now, **options))


def contents(pair):
    return [item.get("content") for item in pair.client.history["items"]]


def summarizing(*steps):
    """A model that repeats the user, and takes these steps for a summary."""

    def model(request):
        yield from script(list(steps))(request) if request.compact else [request.message.text]

    return model


class Small:
    """A model with a context of `size` characters. Its summary lists the marks that it has read."""

    def __init__(self):
        self.size, self.parts = 10**9, []

    def __call__(self, request):
        items = request.conversation
        text = " ".join(getattr(item, "text", getattr(item, "output", "")) for item in items)
        if len(text) > self.size:
            raise OVERFLOW
        if request.compact:
            self.parts.append(items[-2].text.partition("\n\n")[2])
            yield "read " + "".join(sorted({mark for mark in text if mark in "①②③④"}))
        elif isinstance(items[-1], Message) and items[-1].text.startswith("dig"):
            yield ToolCall("dig", {"era": "Triassic"})
        else:
            yield "ok"


def dig(era: str) -> list:
    return ["②" + "x" * 9000 + "③" + "y" * 9000 + "④", Image("https://a.example/a.png")]


def test_the_older_part_is_replaced_and_a_short_latest_turn_is_kept(recorded):
    model = summarizing(Thinking("hm"), "the ", Memo({}), SendFile(b"", "a"), "gist", Usage(9, 2))
    options = {"temperature": 0.2, "text": {"format": {"type": "json_object"}}}
    pair = recorded(model, tools=[dig], client={"expose": "always", "options": options})
    pair.ask(LONG), pair.ask("latest")
    chunks, turn = len(seen(pair, AssistantChunk)), compact(pair)
    assert (turn.text, turn.usage, turn.error, turn.transfers) == (
        "the gist",
        Usage(9, 2),
        None,
        [],
    )
    assert len(seen(pair, AssistantChunk)) == chunks
    assert contents(pair) == [INTRODUCTION + "the gist", "latest", "latest"]
    request = pair.server.requests[-1]
    assert [item.text for item in request.conversation] == [LONG, LONG, PROMPT.text]
    assert (request.tools, request.options) == ((), {"temperature": 0.2})
    assert_same_conversation(pair)
    pair.restart_server()
    assert pair.ask("the memo went with the draft").error is None


def test_a_long_latest_turn_goes_into_the_summary_and_a_summary_can_be_summarised(recorded):
    pair = recorded(summarizing("gist"))
    pair.ask("first"), pair.ask(LONG)
    for _ in range(2):
        assert compact(pair).done.compacted.kept_turns == 0
        assert contents(pair) == [INTRODUCTION + "gist"]
    assert_same_conversation(pair)


def test_an_empty_conversation_needs_no_model(recorded):
    pair = recorded()
    assert (compact(pair).text, pair.server.requests, contents(pair)) == ("", [], [])


def test_a_history_in_which_the_user_has_said_nothing_can_be_compacted(recorded):
    past = {"version": 1, "items": [{"type": "message", "role": "assistant", "content": "Hello"}]}
    pair = recorded(summarizing("gist"), client={"history": past})
    assert (compact(pair).text, contents(pair)) == ("gist", [INTRODUCTION + "gist"])


def test_it_waits_for_earlier_turns_and_later_ones_wait_for_it(recorded):
    pair = recorded(summarizing(Pause(100), "gist"), Link(delay=0.1))
    pair.client.send_message(LONG, pair.now)
    pair.client.compact(pair.now)
    pair.ask("after")
    assert contents(pair) == [INTRODUCTION + "gist", "after", "after"]


def test_after_an_overflow_it_works_in_parts_even_inside_one_huge_output(recorded):
    pair = recorded(model := Small(), tools=[dig])
    pair.ask("dig ①", [pair.upload(MemorySource("map.txt", b"map"))])
    model.size = 4000
    error = pair.ask("more").error
    assert error.model_code == "context_length_exceeded" and "session.compact()" in str(error)
    assert compact(pair).text == "read ①②③④"
    transcript = "".join(model.parts)
    assert len(model.parts) > 4 and (transcript.count("x"), transcript.count("y")) == (9001, 9000)
    for note in "[the file map.txt]", 'dig {"era":"Triassic"}', "[an image]", "assistant: ok":
        assert note in transcript
    assert (pair.ask("more").text, len(contents(pair))) == ("ok", 3)
    assert_same_conversation(pair)


def test_a_conversation_at_the_servers_limit_names_it_and_frees_its_budget(recorded):
    budget, limits = Budget(), Limits(max_conversation_size=100_000)
    pair = recorded(summarizing("gist"), server={"limits": limits, "budget": budget})
    pair.ask("a" * 45_000)
    assert "session.compact()" in str(pair.ask("b" * 20_000).error)
    pair.run(2)
    assert budget.held() > 90_000
    compact(pair)
    pair.run(2)
    assert budget.held() < 10_000 and pair.ask("b" * 20_000).error is None


def test_a_conversation_with_tools_can_go_on_for_ever():
    def model(request):
        if request.compact or isinstance(request.conversation[-1], ToolResult):
            return ["ok"]
        return [ToolCall("nothing"), ToolCall("nothing")]

    def nothing() -> None:
        pass

    limits = {"limits": Limits(max_conversation_size=8000, max_tools=3)}
    pair = Pair(model, tools=[nothing], client=limits, server=limits)
    for _ in range(50):
        assert (pair.ask("go").error, compact(pair).error) == (None, None)
    assert_same_conversation(pair)


def test_the_calls_of_a_kept_turn_keep_their_ids(recorded):
    model = script(LONG * 9, ToolCall("a", {}, "c"), "ok", "gist", ToolCall("a", {}, "c"), "ok", "")
    pair = recorded(model, tools=[dig])
    pair.ask("one"), pair.ask("two")
    assert compact(pair).done.compacted.kept_turns == 1
    assert pair.ask("three").tool_calls[0].call_id != "c"
    assert_same_conversation(pair)


def test_a_client_whose_history_had_grown_too_large_has_one_again(recorded):
    pair = recorded(summarizing("gist"), client={"limits": Limits(max_conversation_size=2000)})
    pair.ask(LONG * 2)
    compact(pair)
    assert contents(pair) == [INTRODUCTION + "gist"]


FAILURES = {
    "error": (["half", ModelError("busy", status=503)], 4906),
    "cut short": (["half", Finish("length")], 4906),
    "empty": ([" "], 4906),
    "only a call": ([ToolCall("dig")], 4906),
    "always rejected": ([OVERFLOW], 4906),
    "larger than a message": (["a" * 4000], 4904),
    "larger than a conversation": (["a" * 3000, "a" * 30_000], 4904),
}


@pytest.mark.parametrize(("steps", "code"), FAILURES.values(), ids=FAILURES)
def test_a_failure_changes_nothing(recorded, steps, code):
    limits = Limits(max_message_size=4000, max_conversation_size=20_000)
    pair = recorded(summarizing(*steps), server={"limits": limits})
    pair.ask(LONG), pair.ask("latest")
    error = compact(pair).error
    assert error.code == code and "compact()" not in str(error)
    assert contents(pair) == [LONG, LONG, "latest", "latest"]
    assert_same_conversation(pair)


def test_a_failure_in_a_later_part_changes_nothing(recorded):
    pair = recorded(script([Memo({}), LONG], OVERFLOW, "half of it", ModelError("down"), "next"))
    pair.ask("one")
    assert (compact(pair).error.code, contents(pair)) == (4906, ["one", LONG])
    pair.ask("two")
    kept = [item for item in pair.server.requests[-1].conversation if isinstance(item, Message)]
    assert [item.text for item in kept] == ["one", LONG, "two"]


@pytest.mark.parametrize("way", ["cancel", "timeout"])
def test_a_cancel_or_a_timeout_changes_nothing(recorded, way):
    pair = recorded(summarizing("half", Pause(100), "gist"), Link(delay=0.1))
    pair.ask(LONG)
    turn = pair.client.compact(pair.now, timeout=50)
    pair.run(45)
    if way == "cancel":
        pair.client.cancel_turn(pair.now)
    assert (finish(pair, turn).text, turn.cancelled, contents(pair)) == ("", True, [LONG, LONG])
    assert_same_conversation(pair)


def test_a_timeout_that_crosses_the_summary_leaves_both_sides_compacted(recorded):
    pair = recorded(summarizing("gist"), Link(delay=1))
    pair.ask(LONG)
    assert compact(pair, timeout=1.5).error.code == "timeout"
    pair.run(5)
    assert contents(pair) == [INTRODUCTION + "gist"]
    assert_same_conversation(pair)


def test_a_summary_is_never_withdrawn_with_the_input_after_it(recorded):
    pair = recorded(script(LONG, "gist", OVERFLOW, "next"))
    pair.ask("one"), compact(pair)
    assert pair.ask("rejected").error and contents(pair) == [INTRODUCTION + "gist"]
    assert_same_conversation(pair)


def test_a_server_that_cannot_compact_is_not_asked_and_its_error_gives_no_such_advice(server):
    raw = server().accept()
    with pytest.raises(LocalProtocolError, match=r"does not list session\.compact"):
        raw.ours.compact(0)
    turn = raw.turn()
    raw.send("error", message="too long", model_code="context_length_exceeded")
    assert turn.error.message == "too long"


def test_only_the_compaction_that_was_asked_for_changes_the_history(server):
    raw = server().accept(["session.compact"])
    raw.turn(), raw.send("assistant.done", compacted={"summary": "unasked"})
    raw.ours.compact(0), raw.send("assistant.done")
    raw.send("assistant.done", compacted={"summary": "unasked"})
    assert [item["content"] for item in raw.ours.history["items"]] == ["hi"]


def test_it_cannot_start_during_a_turn():
    raw = RawClient().declare()
    raw.ask()
    assert summary(raw.send("session.compact")) == [(4902, "session")]
