"""A client whose server has lost the session goes on from its history."""

import random

import pytest

from jac_proto import (
    ConnectionLost,
    Image,
    Limits,
    LocalProtocolError,
    Memo,
    MemorySource,
    ModelError,
    Reconnected,
    SendFile,
    ToolCall,
    ToolSpec,
    TurnError,
    Unknown,
    Usage,
)
from jac_proto.testing import Link, Pause, script
from tests.session.peers import (
    CAPS,
    RawServer,
    assert_same_conversation,
    finish,
    redial,
    resumable_server,
    seen,
    summary,
)
from tests.traces import DATA, dig

RESTORED = [Reconnected(resumed=False)]


def texts(pair):
    return [getattr(item, "text", None) for item in pair.server.requests[-1].conversation]


def restoring(raw):
    """Tell our client that its session is gone, and return what it sends to the next server."""
    redial(raw)
    raw.send("error", code=4907, scope="session")
    return redial(raw)


def test_between_turns_nothing_is_lost(recorded):
    context = {"instructions": "Be brief.", "model": "rex", "options": {"top_p": 1}, "depth": 3}
    pair = recorded(client=context | {"environment": {"os": "x"}})
    pair.ask("one")
    before, old = pair.server.requests[0], pair.client.session.ready
    pair.restart_server(down=10)
    assert pair.ask("two").text == "two"
    after = pair.server.requests[0]
    assert (texts(pair), seen(pair, Reconnected)) == (["one", "one", "two"], RESTORED)
    for name in *context, "environment":
        assert getattr(after, name) == getattr(before, name)
    assert after.session_id == pair.client.session.ready.session_id != old.session_id


def test_a_restored_session_can_resume_and_be_restored_again(recorded):
    pair = recorded(lambda request: ["a", Pause(1), "b"])
    for _ in range(2):
        pair.restart_server()
        turn = pair.client.send_message("go", pair.now)
        pair.run_until(lambda turn=turn: turn.text)
        pair.cut()
        assert finish(pair, turn).text == "ab"
    assert [event.resumed for event in seen(pair, Reconnected)] == [False, True] * 2


def test_a_session_that_has_lapsed_is_restored(recorded):
    pair = recorded()
    pair.ask("one")
    pair.cut(silent=True)
    pair.run(1000)
    pair.ask("two")
    assert (texts(pair), seen(pair, Reconnected)) == (["one", "one", "two"], RESTORED)


def test_an_open_turn_fails_with_what_had_come_and_the_queued_ones_go_on(recorded):
    pair = recorded(script(["so far", ToolCall("dig", {}, "c")], "two", "three", "four"))
    turns = [pair.client.send_message(text, pair.now) for text in ("1", "2", "3")]
    pair.run(1)
    pair.restart_server()
    finish(pair, turns[2])
    error = turns[0].error
    assert (type(error), error.code, error.partial.text) == (TurnError, "session_lost", "so far")
    assert texts(pair) == ["1", "so far", None, None, "2", "two", "3"]
    pair.client.send_tool_output("c", "too late", pair.now)
    assert_same_conversation(pair)


def test_a_turn_that_the_server_never_confirmed_is_asked_again_once(recorded):
    pair = recorded(link=Link(delay=1))
    pair.ask("one")
    turn = pair.client.send_message("two", pair.now)
    pair.run(0.5)
    pair.restart_server()
    assert (finish(pair, turn).text, texts(pair)) == ("two", ["one", "one", "two"])
    assert_same_conversation(pair)


def test_a_turn_that_waits_to_be_asked_again_can_be_cancelled(recorded):
    pair = recorded(link=Link(delay=1))
    turn = pair.client.send_message("never", pair.now)
    pair.restart_server()
    pair.run_until(lambda: pair.client.session.state == "idle")
    assert pair.client.cancel_turn(pair.now, turn)
    assert (pair.ask("next").text, texts(pair)) == ("next", ["next"])


def test_a_cancelled_turn_ends_as_cancelled(recorded):
    pair = recorded(script(["so far", Pause(100)], "next"), Link(delay=1))
    turn = pair.client.send_message("one", pair.now)
    pair.run_until(lambda: turn.text)
    pair.client.cancel_turn(pair.now)
    pair.restart_server()
    assert (finish(pair, turn).finish_reason, turn.error) == ("cancelled", None)
    assert (pair.ask("two").text, texts(pair)) == ("next", ["one", "so far", "two"])


def test_a_compaction_is_asked_again(recorded):
    pair = recorded(script("long " * 9, Pause(100), "short", "next"))
    pair.ask("one")
    turn = pair.client.compact(pair.now)
    pair.run(5)
    pair.restart_server()
    assert (finish(pair, turn).text, len(pair.client.history["items"])) == ("short", 1)
    assert_same_conversation(pair)


def test_the_tools_are_declared_as_the_server_last_had_them(recorded):
    pair = recorded(
        client={"tools": [ToolSpec("a"), ToolSpec("b")]}, both={"limits": Limits(max_tools=4)}
    )
    pair.client.update_tools(pair.now, [ToolSpec("c")], ["a"])
    pair.client.update_tools(pair.now, [ToolSpec("refused")], ["unknown"])
    pair.client.update_tools(pair.now, [ToolSpec(f"too many {n}") for n in range(3)])
    pair.ask("one")
    assert [tool.name for tool in pair.server.requests[0].tools] == ["b", "c"]
    pair.restart_server(down=1)
    pair.client.update_tools(pair.now, [ToolSpec("d")], ["b"])
    errors = len(pair.client_events)
    pair.ask("two")
    assert [tool.name for tool in pair.server.requests[0].tools] == ["c", "d"]
    assert not [event for event in pair.client_events[errors:] if hasattr(event, "scope")]


def test_an_extension_is_never_sent_twice_and_an_unsent_one_is_kept(recorded):
    pair = recorded()
    pair.client.send_extension("x", {"n": 1}, pair.now)
    pair.run(0.5)
    pair.restart_server(down=1)
    pair.client.send_extension("x", {"n": 2}, pair.now)
    pair.run(5)
    got = [event.fields["n"] for event in pair.server_events if isinstance(event, Unknown)]
    assert (got, seen(pair, Reconnected)) == ([1, 2], RESTORED)


def test_uploads_from_before_stay_in_the_conversation_and_can_be_attached(recorded):
    pair = recorded()
    first, second = (pair.upload(MemorySource(name, name.encode())) for name in "ab")
    pair.ask("one", [first])
    pair.restart_server()
    pair.ask("two", [second, pair.upload(MemorySource("c", b"c"))])
    said = [item for item in pair.server.requests[0].conversation if item.role == "user"]
    assert [[part.data for part in item.content[1:]] for item in said] == [[b"a"], [b"b", b"c"]]
    assert_same_conversation(pair)


def test_a_long_history_gets_through_a_link_that_takes_minutes_for_it(recorded):
    link = Link()
    pair = recorded(lambda request: ["ok"], link)
    pair.ask("a" * 1_000_000)
    link.rate = 8000
    pair.restart_server()
    assert (pair.ask("two").error, seen(pair, Reconnected)) == (None, RESTORED)
    assert pair.now > 120 and len(texts(pair)[0]) == 1_000_000


def test_a_cut_while_it_is_restored_loses_nothing(recorded):
    pair = recorded(link=Link(delay=1))
    pair.ask("one")
    pair.restart_server()
    turn = pair.client.send_message("two", pair.now)
    old = pair.server
    pair.run_until(lambda: pair.server is not old)
    pair.restart_server()
    assert (finish(pair, turn).text, texts(pair)) == ("two", ["one", "one", "two"])


# A server's goodbye


@pytest.mark.parametrize("wait", [True, False])
def test_a_goodbye_at_shutdown_counts_as_a_drop(recorded, wait):
    pair = recorded(lambda request: ["a", Pause(1), "b"], Link(delay=0.1))
    turn, old = pair.client.send_message("one", pair.now), pair.server
    pair.run_until(lambda: turn.text)
    old.session.shut_down(pair.now, wait=wait)
    assert (finish(pair, turn).text, bool(turn.error)) == (("ab", False) if wait else ("a", True))
    assert pair.ask("two").text == "ab"
    assert (texts(pair), seen(pair, Reconnected)) == (["one", turn.text, "two"], RESTORED)
    assert old.session.close_code == 1001


def test_a_server_that_says_goodbye_and_keeps_the_socket_open_is_hung_up_on(recorded):
    def goodbye(message):
        yield message
        if message["type"] == "assistant.done" and message["stats"]["chunks"]:
            yield {"type": "session.end", "reconnect": True}

    pair = recorded(script("one", []), from_server=goodbye, client={"reconnect": True})
    pair.ask("one")
    assert (pair.ask("two").error, pair.now, seen(pair, Reconnected)) == (None, 0, RESTORED)


@pytest.mark.parametrize("reconnect", [True, False])
def test_a_plain_end_is_final_and_so_is_a_goodbye_to_a_client_that_does_not_reconnect(
    recorded, reconnect
):
    pair = recorded(client={"reconnect": reconnect})
    pair.server.end(pair.now) if reconnect else pair.server.session.shut_down(pair.now)
    pair.run(1)
    assert pair.client.closed and not pair.client.closed.cause


# When it cannot be done


def test_a_models_memo_makes_the_client_raise_instead(recorded):
    pair = recorded(lambda request: [Memo({"a": 1}), "a", Memo({"b": 2})])
    pair.ask("one")
    pair.cut()
    assert pair.ask("two").error is None
    assert pair.trace("server").count(b"session.memo") == 1
    pair.restart_server()
    error = pair.ask("three").error
    assert isinstance(error, ConnectionLost) and "Memo" in str(error)
    assert pair.client.closed and RESTORED[0] not in pair.client_events


def test_a_gateways_copy_of_the_upstreams_items_does_not(recorded):
    thought = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "opaque"}
    pair = recorded(lambda request: [thought, "a"])
    pair.ask("one"), pair.ask("two")
    assert any(isinstance(item, Memo) for item in pair.server.requests[-1].conversation)
    pair.restart_server()
    assert (pair.ask("three").text, seen(pair, Reconnected)) == ("a", RESTORED)


def test_a_history_that_was_too_large_to_keep_is_never_replaced_by_an_empty_one(recorded):
    pair = recorded(client={"limits": Limits(max_conversation_size=2000)})
    pair.ask("a" * 2000)
    pair.restart_server()
    error = pair.ask("two").error
    assert "cannot be restored" in str(error) and "max_conversation_size" in str(error)


def test_a_new_server_that_would_ignore_the_history_is_left():
    raw = resumable_server()
    raw.turn(), raw.send("assistant.done")
    turn = raw.ours.send_message("two", 0)
    (declare,) = restoring(raw)
    assert len(declare["history"]["items"]) == 1
    assert "user.message" not in summary(raw.send("session.ready", server_caps=CAPS))
    assert "does not list session.history" in str(turn.error)


def test_waiting_turns_fail_clearly_if_the_new_server_can_do_less():
    raw = resumable_server()
    turns = [
        raw.ours.compact(0),
        raw.ours.send_message("a", 0, options={"top_p": 1}),
        raw.ours.send_message("b", 0, [Image("https://a.example/a.png")]),
    ]
    raw.ours.send_message("plain", 0)
    restoring(raw)
    assert raw.send("session.ready", server_caps=CAPS) == [
        {"type": "user.message", "content": "plain"}
    ]
    assert {type(turn.error) for turn in turns} == {LocalProtocolError}
    lacking = [str(turn.error).rpartition(" ")[2] for turn in turns]
    assert lacking == ["session.compact", "session.options", "message.attachments"]


def test_an_older_server_that_ignores_the_request_is_given_the_history():
    raw = resumable_server()
    raw.turn(), redial(raw)
    raw.send("error", code=4901, scope="session")
    assert summary(redial(raw)) == ["session.declare"]


# A server that cannot resume


@pytest.mark.parametrize("way", ["cut", "end"])
def test_always_restores_with_a_server_that_cannot_resume(recorded, way):
    pair = recorded(client={"reconnect": "always"}, server={"resumable": False})
    pair.ask("one")
    pair.cut() if way == "cut" else pair.server.end(pair.now)
    pair.run(1)
    pair.ask("two")
    assert (texts(pair), seen(pair, Reconnected)) == (["one", "one", "two"], RESTORED)


def test_always_never_asks_again_what_such_a_server_may_have_heard():
    raw = RawServer(reconnect="always").accept()
    turn = raw.turn()
    raw.ours.listen(True, 0)
    assert [summary(redial(raw)), summary(redial(raw))] == [["session.declare"]] * 2
    assert turn.error.code == "session_lost"


def test_a_session_that_was_never_ready_is_not_restored():
    raw = RawServer(reconnect="always")
    raw.ours.receive_close(cause := ConnectionLost("cut"), 0)
    assert raw.ours.closed.cause is cause


# Anything at all


@pytest.mark.parametrize("seed", range(25))
def test_through_any_cuts_and_restarts_all_work_ends_and_the_sides_agree(recorded, seed):
    rng = random.Random(seed)

    def model(request):
        for _ in range(rng.randrange(1, 6)):
            step = rng.choice(steps)
            if isinstance(step, ModelError):
                raise step
            yield step

    steps = ["a", "化", Pause(0.05), Pause(0.3), ToolCall("dig", {"era": "x"}), Usage(1, 2)]
    steps += [SendFile(DATA[:9000], "down"), ModelError("no", status=400)]
    link = Link(rate=300_000, delay=0.02)
    pair = recorded(model, link, tools=[dig], job_time=rng.choice([0, 0.004]), seed=seed)
    client, turns, files = pair.client, [], []
    for number in range(40):
        now, dice, timeout = pair.now, rng.randrange(12), rng.choice([None, None, 0.2])
        if dice < 3:
            done = [file for file in files if file.file][-1:]
            turns.append(client.send_message(f"{number}", now, done, timeout=timeout))
        elif dice == 3:
            turns.append(client.compact(now, timeout=timeout))
        elif dice == 4:
            files.append(client.send_file(MemorySource(f"{number}", DATA[:30_000]), now))
        elif dice == 5 and turns:
            client.cancel_turn(now, rng.choice(turns[-2:]))
        elif dice == 6:
            client.update_tools(now, [ToolSpec(f"tool {number}")])
        elif dice == 7:
            client.send_extension("x", {"n": number}, now)
        elif dice == 8:
            pair.cut(silent=rng.random() < 0.2, down=rng.choice([0, 0.3, 4]))
        elif dice == 9:
            pair.restart_server(down=rng.choice([0, 0.3]))
        pair.run(rng.choice([0.01, 0.1, 1]) * rng.random())
    pair.run_until(lambda: all(each.ended for each in turns + files))
    assert not client.closed and all(file.file for file in files)
    got = [event.fields["n"] for event in pair.server_events if isinstance(event, Unknown)]
    assert got == sorted(set(got))
    client.listen(True, pair.now)
    pair.run(60)
    assert_same_conversation(pair)
