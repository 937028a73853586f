"""A model sees the same conversation live as it does after `connect(history=...)`."""

import json
from random import Random

import pytest

from jac_proto import (
    Finish,
    Image,
    Limits,
    Memo,
    MemoryInbox,
    MemorySource,
    Message,
    ModelError,
    SendFile,
    Thinking,
    ToolCall,
    ToolCallDelta,
    ToolResult,
)
from jac_proto.model import weigh
from jac_proto.session.conversation import Conversation
from jac_proto.testing import Link, Pair, Pause, script
from jac_proto.wire.messages import ErrorMessage

REJECTED = ModelError("too long", status=400)
LIMITS = Limits(max_tools=4, max_tool_rounds=3, max_output_size=8000, max_conversation_size=200_000)
BROKEN_CALL = {"type": "function_call", "call_id": "broken", "name": "dig", "arguments": "{"}


def user(text):
    return Message("user", (text,))


def assistant(text):
    return Message("assistant", (text,))


def dig():
    return "a bone"


def weigh_it():
    return {"grams": (1, 2.5), "of": "骨"}


def look():
    return ["A tooth.", Image("data:image/png;base64,AAAA"), SendFile(b"%PDF", "scan.pdf")]


def flood():
    return "x" * LIMITS.max_conversation_size


def open_pair(model, link=None):
    server = {"inbox": MemoryInbox(), "limits": LIMITS}
    return Pair(model, link, tools=[dig, weigh_it, look, flood], server=server), server


def live_and_restored(pair, server):
    """What the model is given before one more message: in this session, and in a new one."""
    pair.run(10)
    past, first = json.loads(json.dumps(pair.client.history)), len(pair.server.requests)
    later = Pair(client={"history": past}, server=server)
    pair.ask("next"), later.ask("next")
    live, restored = pair.server.requests[first], later.server.requests[0]
    return list(live.conversation[:-1]), list(restored.conversation[:-1])


def without_memos(items):
    """Leave out the memos and the broken calls that repeat one, and join the text around them."""
    kept = []
    for item in items:
        if isinstance(item, Memo) or getattr(item, "call_id", None) == "broken":
            continue
        if kept and getattr(item, "role", "") == getattr(kept[-1], "role", "") == "assistant":
            item = assistant(kept.pop().text + item.text)
        kept.append(item)
    return kept


def test_text_that_follows_a_call_stands_before_it_as_on_the_wire():
    pair, server = open_pair(script(["One. ", ToolCall("dig", {}, "c"), "Two."], "Three."))
    pair.ask("hi")
    live, restored = live_and_restored(pair, server)
    round_ = ToolCall("dig", {}, "c"), ToolResult("c", "a bone")
    assert live == restored == [user("hi"), assistant("One. Two."), *round_, assistant("Three.")]


def test_a_memo_keeps_its_place_in_the_text():
    pair, server = open_pair(script(["One. ", Memo({"n": 1}), "Two."]))
    pair.ask("hi")
    live, restored = live_and_restored(pair, server)
    assert live == [user("hi"), assistant("One. "), Memo({"n": 1}), assistant("Two.")]
    assert restored == [user("hi"), assistant("One. Two.")]


def test_a_reply_that_is_too_large_costs_neither_side_its_input():
    pair, server = open_pair(script("x" * 100, [ToolCall("dig")] * 5))
    pair.ask("first")
    assert pair.ask("second").error.code == 4904
    live, restored = live_and_restored(pair, server)
    assert live == restored == [user("first"), assistant("x" * 100), user("second")]


def test_an_output_that_is_too_large_takes_its_round_with_it():
    pair, server = open_pair(script([ToolCall("dig"), ToolCall("flood"), ToolCall("dig")]))
    assert pair.ask("hi").error.code == 4904
    live, restored = live_and_restored(pair, server)
    assert live == restored
    assert [("no room" in result.output, result.is_error) for result in live[4:]] == [(1, 1)] * 3


def test_a_rejection_takes_back_a_message_that_only_a_memo_has_followed():
    pair, server = open_pair(script(["ok", Memo({"n": 1})], Memo({"n": 2}), REJECTED))
    for text in "first", "second", "third":
        pair.ask(text)
    live, restored = live_and_restored(pair, server)
    assert live == [*restored, Memo({"n": 1})] == [user("first"), assistant("ok"), Memo({"n": 1})]


def test_a_rejection_does_not_say_that_an_unanswered_call_ran():
    pair = Pair(script(ToolCall("dig"), REJECTED))
    turn = pair.client.send_message("hi", pair.now)
    pair.run_until(lambda: turn.tool_calls)
    pair.client.cancel_turn(pair.now)
    pair.ask("too long")
    live, restored = live_and_restored(pair, {})
    assert live == restored and "before this call was answered" in live[-1].output


def test_text_that_crosses_a_timeout_is_in_both():
    pair, server = open_pair(script(["late", Pause(5), "never"]), Link(delay=0.1))
    turn = pair.client.send_message("hi", pair.now, timeout=0.15)
    live, restored = live_and_restored(pair, server)
    assert turn.text == "" and live == restored == [user("hi"), assistant("late")]


def any_output(rng):
    name = rng.choice(["dig", "dig", "weigh_it", "look", "lost", "flood"])
    call = ToolCall(name, {}, rng.choice(["", "c"]))
    message = {"type": "message", "content": [{"type": "output_text", "text": "relayed"}]}
    usual = ["a", "霸", "🦖", Thinking("hm"), Memo({"a": 1}), Pause(0.1), call, call]
    rare = [
        ToolCallDelta(0, "{", name, "c"),
        SendFile(b"bone", "a.txt"),
        Finish("length"),
        "x" * 9000,
        message,
        BROKEN_CALL,
        REJECTED,
        REJECTED,
        ModelError("down"),
    ]
    return rng.choice(usual if rng.random() < 0.75 else rare)


@pytest.mark.parametrize("seed", range(100))
def test_whatever_a_model_yields_and_however_turns_end(seed):
    rng = Random(seed)

    def model(request):
        yield from script([any_output(rng) for _ in range(rng.randrange(6))])(request)

    pair, server = open_pair(model, Link(delay=0.03))
    for number in range(rng.randrange(1, 8)):
        files = [pair.upload(MemorySource("f", bytes(number)))] if rng.random() < 0.2 else []
        text = flood() if rng.random() < 0.05 else f"turn {number}"
        ending, after = rng.choice(["cancel", "timeout", None, None]), rng.uniform(0.01, 0.3)
        pair.client.send_message(text, pair.now, files, timeout=after if ending == "timeout" else 5)
        if ending == "cancel":
            pair.run(after)
            pair.client.cancel_turn(pair.now)
        pair.run(6)
    live, restored = live_and_restored(pair, server)
    assert without_memos(live) == restored


@pytest.mark.parametrize("seed", range(20))
def test_its_size_is_the_weight_of_what_it_keeps(seed):
    rng, conversation, ids = Random(seed), Conversation(LIMITS), 0
    errors = [None, ErrorMessage(4904), ErrorMessage(4906, withdrawn=True)]
    for _ in range(10):
        conversation.ask(user("问" * rng.randrange(50)))
        for _ in range(rng.randrange(3)):
            conversation.end_round()
            for _ in range(rng.randrange(3)):
                conversation.say(rng.choice(["a", "霸", "\ud83e", "\udd96"]))
                conversation.add(Memo({"a": 1}))
                room, call_id = conversation.room, conversation.new_call_id(None)
                ids += room - conversation.room
                conversation.add_call(ToolCall("dig", {}, call_id))
            rng.choice([conversation.start_round, conversation.end_reply])()
            for call_id in list(conversation.round)[rng.randrange(2) :]:
                conversation.answer(ToolResult(call_id, "a bone"))
        conversation.end_turn(rng.choice(errors))
        kept = ids + sum(map(weigh, conversation.items))
        assert conversation.room == LIMITS.max_conversation_size - kept
