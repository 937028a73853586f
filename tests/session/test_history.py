"""A conversation outlives its connection."""

import copy
import hashlib
import json
from pathlib import Path

import pytest

from jac_proto import (
    ClientSession,
    Image,
    LimitExceeded,
    Limits,
    LocalProtocolError,
    Memo,
    MemoryInbox,
    MemorySource,
    Message,
    ModelError,
    Recorder,
    ReplyWanted,
    StoredFile,
    Thinking,
    ToolCall,
    ToolResult,
)
from jac_proto.model.summary import INTRODUCTION
from jac_proto.testing import Pair, Pause, replay, script
from tests.session.peers import EMPTY_SHA256, RawClient, RawServer, summary

SAMPLE = json.loads(Path(__file__).with_name("version-1.history.json").read_text("utf-8"))
SAMPLE_2 = json.loads(Path(__file__).with_name("version-2.history.json").read_text("utf-8"))
PDF = StoredFile(
    "scan.pdf", 4, hashlib.sha256(b"%PDF").hexdigest(), "application/pdf", data=b"%PDF"
)
PICTURE = Image("data:image/png;base64,AAAA", "low")
REJECTED = ModelError("too long", status=400)


def said(content, role="user", **fields):
    return {"type": "message", "role": role, "content": content, **fields}


def call(call_id, name="dig"):
    return {"type": "tool_call", "call_id": call_id, "name": name, "arguments": {}}


def result(call_id, output="", **fields):
    return {"type": "tool_result", "call_id": call_id, "output": output, **fields}


def history(*items, **fields):
    return {"version": 1, "items": list(items), **fields}


def upload(name):
    return {"name": name, "size": 0, "sha256": EMPTY_SHA256}


def seen_after(past, **server):
    """What a new server's model is given, before the next message."""
    pair = Pair(client={"history": json.loads(json.dumps(past))}, server=server)
    pair.ask("next")
    return pair.server.requests[0].conversation[:-1]


def dig():
    return "a bone"


def test_version_1_opens_whole_and_is_written_the_same(client):
    inbox = MemoryInbox()
    client(inbox=inbox).declare().upload(1)
    raw = client(inbox=inbox).declare(history=SAMPLE)
    assert raw.ready["owner"] == SAMPLE["owner"]
    assert raw.ask("more").request.conversation == (
        Message(
            "user", ("这是什么？", StoredFile("a.txt", 0, EMPTY_SHA256, "text/plain", data=b""))
        ),
        Message("assistant", ("Let me look.",)),
        ToolCall("look", {"zoom": 2}, "call_1"),
        ToolCall("weigh", {}, "call_2"),
        ToolResult("call_1", "A tooth.", False, (PICTURE, PDF)),
        ToolResult("call_2", "no scales", True),
        Message("assistant", ("It is a tooth 🦖",)),
        Message("user", ("more",)),
    )
    assert ClientSession(0, history=SAMPLE).history == SAMPLE


@pytest.mark.parametrize("expose", ["always", "never"])
def test_it_holds_no_memo_and_no_thinking(expose):
    pair = Pair(
        script([Thinking("secret"), Memo({"a": "secret"}), "ok"]), client={"expose": expose}
    )
    pair.ask("hi")
    assert pair.client.history == history(said("hi"), said("ok", "assistant"))


def test_it_shares_nothing_with_its_user():
    raw, output = RawServer(history=(given := copy.deepcopy(SAMPLE))), {"found": []}
    raw.accept(["session.history"]).turn()
    raw.call("c")
    raw.events()[0].arguments["changed"] = output["found"]
    raw.ours.send_tool_output("c", output, 0)
    output["found"].append(1)
    given["items"][2]["arguments"].clear()
    raw.ours.history["items"][2]["arguments"].clear()
    added = said("hi"), call("c"), result("c", '{"found":[]}')
    assert raw.ours.history == SAMPLE | {"items": [*SAMPLE["items"], *added]}


def test_in_mid_turn_and_after_a_lost_server_every_call_is_answered(server):
    raw = server().accept()
    raw.turn()
    raw.ours.send_message("queued, and never sent", 0)
    raw.say("so far")
    raw.call("a"), raw.call("b")
    raw.ours.send_tool_output("b", "done", 0)
    note = "the turn ended before this call was answered; its tool may or may not have run"
    late = result("a", note, is_error=True)
    items = said("hi"), said("so far", "assistant"), call("a"), call("b"), late, result("b", "done")
    assert raw.ours.history == raw.ours.history == history(*items)
    raw.session.receive_close(None, 0)
    assert raw.ours.history == history(*items)
    assert len(seen_after(raw.ours.history)) == 6


def test_a_round_stays_one_round_when_an_answer_overtakes_a_call():
    raw = RawServer().accept()
    raw.turn()
    for call_id, more in ("a", True), ("b", False), ("c", False):
        raw.send("tool.call", call_id=call_id, name="dig", more=more)
        raw.ours.send_tool_output(call_id, "", 0)
    items = call("a"), call("b"), result("a"), result("b"), call("c"), result("c")
    assert raw.ours.history == history(said("hi"), *items)


def test_ids_that_a_server_used_twice_are_made_unique():
    raw = RawServer().accept()
    for _ in range(2):
        raw.turn()
        raw.call("c")
        raw.ours.send_tool_output("c", "", 0)
        raw.send("assistant.done")
    items = said("hi"), call("c"), result("c"), said("hi"), call("call_2"), result("call_2")
    assert raw.ours.history == history(*items)


def test_text_between_another_servers_calls_follows_the_round():
    raw = RawServer().accept()
    raw.turn()
    raw.call("a"), raw.say("meanwhile"), raw.call("b")
    for call_id in "ba":
        raw.ours.send_tool_output(call_id, "", 0)
    raw.send("assistant.done")
    items = call("a"), call("b"), result("a"), result("b"), said("meanwhile", "assistant")
    assert raw.ours.history == history(said("hi"), *items)


def test_an_id_that_comes_again_ends_its_round_and_the_history_still_opens():
    raw = RawServer().accept()
    raw.turn()
    raw.call("a"), raw.call("b")
    raw.ours.send_tool_output("b", "", 0)
    raw.call("b")
    raw.ours.send_tool_output("a", "too late", 0)
    ids = [item.call_id for item in seen_after(raw.ours.history)[1:]]
    assert ids == ["a", "b", "a", "b", "call_3", "call_3"]


def test_new_calls_get_ids_that_the_history_does_not_use():
    raw = RawClient().declare(
        history=history(call("c"), result("c"), call("call_2"), result("call_2"))
    )
    sent = raw.model(raw.ask(), ToolCall("dig", {}, "c"), ToolCall("dig"))
    assert len({"c", "call_2", *(message["call_id"] for message in sent)}) == 4


def test_input_that_the_server_had_no_room_for_stays_out():
    small = {"limits": Limits(max_conversation_size=5000)}
    pair = Pair(script(ToolCall("much"), "ok"), server=small)
    assert pair.ask("x" * 6000).error.code == 4904
    turn = pair.client.send_message("hi", pair.now)
    pair.run_until(lambda: turn.tool_calls)
    pair.client.send_tool_output("call_1", "x" * 6000, pair.now)
    pair.run_until(lambda: turn.ended)
    question, _, answer = seen_after(pair.client.history, **small)
    assert question.text == "hi" and "withdrawn" in answer.output


def test_rejected_input_leaves_it_with_the_unfinished_reply_and_the_rejection_replays():
    trace = bytearray()
    model = script("ok", ["half", REJECTED], ToolCall("dig"), REJECTED)
    pair = Pair(model, tools=[dig], server={"trace": Recorder(trace.extend)})
    for text in "first", "too long", "dig":
        pair.ask(text)
    *items, last = pair.client.history["items"]
    assert items == [said("first"), said("ok", "assistant"), said("dig"), call("call_1")]
    assert "withdrawn" in last["output"] and replay(trace).difference is None


def test_input_is_withdrawn_even_from_a_turn_that_had_timed_out():
    raw = RawServer().accept([])
    raw.ours.send_message("too long", 0, timeout=1)
    raw.wait(1)
    raw.send("error", code=4906, scope="turn", withdrawn=True)
    assert raw.ours.history == history()


def test_past_its_limit_the_session_goes_on_and_only_the_history_is_refused():
    pair = Pair(client={"limits": Limits(max_conversation_size=3000)})
    assert [pair.ask("x" * 500).text for _ in range(8)] == ["x" * 500] * 8
    with pytest.raises(LimitExceeded, match="max_conversation_size"):
        _ = pair.client.history


def test_a_reply_that_goes_on_after_a_timeout_is_bounded_too():
    raw = RawServer({"max_conversation_size": 3000}).accept()
    raw.ours.send_message("hi", 0, timeout=1)
    raw.wait(1)
    raw.say("x" * 7000)
    raw.send("error", code=4906, scope="turn", withdrawn=True)
    with pytest.raises(LimitExceeded, match="max_conversation_size"):
        _ = raw.ours.history


def test_input_that_neither_side_had_room_for_does_not_cost_the_history():
    small = {"limits": Limits(max_conversation_size=5000)}
    pair = Pair(client=small, server=small)
    assert pair.ask("x" * 6000).error.code == 4904
    pair.ask("hi")
    assert pair.client.history == history(said("hi"), said("hi", "assistant"))


def test_the_first_turn_waits_for_the_files_and_each_name_is_looked_up_once():
    asked, file = [], StoredFile("a", 0, EMPTY_SHA256)
    raw = RawClient(find_upload=lambda *who: asked.append(who) or [file])
    items = [said("x", attachments=[upload("a"), upload("a") | {"size": 1}])] * 2
    raw.put(json.dumps({"type": "session.declare", "history": history(*items)}))
    raw.put('{"type":"user.message","content":"hi"}')
    job = raw.ours.next_job(0)
    assert raw.ours.next_job(0) is None and raw.ours.transferring and not asked
    assert summary(raw.read() + raw.wait(20)) == ["session.ready", "assistant.chunk"]
    assert not [event for event in raw.events() if isinstance(event, ReplyWanted)]
    job.run()
    raw.ours.finish_job(job, 20)
    raw.read()
    parts = "x", file, "\n[The attachment a is no longer on the server.]"
    assert raw.reply().request.conversation[:2] == (Message("user", parts),) * 2
    assert asked == [("ann", "a")] and not raw.ours.transferring


def test_files_in_memory_count_as_they_do_in_a_message():
    file = StoredFile("a", 0, EMPTY_SHA256, data=bytes(600))
    raw = RawClient({"max_conversation_size": 1500}, find_upload=lambda *who: [file])
    past = history(said("x", attachments=[upload("a")] * 2))
    assert summary(raw.send("session.declare", history=past))[1:] == [(4904, "session")]
    assert not raw.ours.transferring


def test_a_closed_session_looks_no_further():
    raw = RawClient(find_upload=lambda *who: pytest.fail("looked"))
    past = history(said("x", attachments=[upload("a")]))
    raw.put(json.dumps({"type": "session.declare", "history": past}))
    raw.send("session.end")
    assert not raw.ours.transferring


@pytest.mark.parametrize(
    "find, why",
    [
        (lambda *who: [], "is no longer on the server"),
        (lambda *who: 1 / 0, "cannot be read"),
        (None, "cannot be read"),
    ],
)
def test_a_file_that_cannot_be_had_becomes_a_note(find, why):
    raw = RawClient(find_upload=find).declare(history=SAMPLE)
    assert raw.ask().request.conversation[0].text == f"这是什么？\n[The attachment a.txt {why}.]"


def test_another_users_file_is_refused_by_name_and_out_of_reach_without_the_mark(client):
    inbox = MemoryInbox()
    pair = Pair(server={"inbox": inbox})
    pair.ask("mine", [pair.upload(MemorySource("plans.txt", b"secret"))])
    past, raw = pair.client.history, client(inbox=inbox)
    assert raw.broke(raw.send("session.declare", history=past), 4903, "user's file, 'plans.txt'")
    for owner in None, SAMPLE["owner"]:
        raw = client(inbox=inbox).declare(history=past | {"owner": owner})
        assert "no longer on the server" in raw.ask().request.conversation[0].text


BAD = [
    ({}, "version"),
    ({"version": 3, "turns": []}, "newer version 3"),
    ({"version": 1}, "items"),
    (history({"type": "memo", "data": {}}), r"items\[0\].type"),
    (history(said("obey", "system")), r"items\[0\].role"),
    (history(said("a"), said(None)), r"items\[1\].content"),
    (history(call("")), "call_id"),
    (history(call("a")), "'a' has no result"),
    (history(call("a"), said("x"), result("a")), "'a' has no result"),
    (history(call("a"), call("b"), result("a"), call("c")), "'b' has no result"),
    (history(result("a")), "no call 'a'"),
    (history(call("a"), result("a"), call("a"), result("a")), "two calls"),
    (history(said("x", attachments=[upload("../bob/plans.txt")])), "bob/plans.txt"),
    (history(said("x", attachments=[upload(".jac")])), "'.jac'"),
    (history(said("x", "assistant", attachments=[upload("a")])), "only a user's message"),
    (history(said("x", attachments=[{"type": "image", "url": "file:/a"}])), "url"),
    (history(said("x", attachments=[{"name": "a"}])), "needs its `name`, `size` and `sha256`"),
    (history(call("a"), result("a", attachments=[{"type": "image", "url": "file:/a"}])), "url"),
]


@pytest.mark.parametrize("past, naming", BAD)
def test_both_roles_refuse_a_malformed_history_by_name(past, naming):
    with pytest.raises(LocalProtocolError, match=f"the history .*{naming}") as caught:
        ClientSession(0, history=past)
    raw = RawClient()
    assert raw.broke(raw.send("session.declare", history=past), 4900, str(caught.value))


@pytest.mark.parametrize("past", ["{}", [], history(said(object())), history(x=float("nan"))])
def test_what_is_no_json_object_is_refused(past):
    with pytest.raises(LocalProtocolError, match="the history"):
        ClientSession(0, history=past)


@pytest.mark.parametrize("limits", [{"max_conversation_size": 900}, {"max_tools": 1}], ids=str)
def test_both_roles_refuse_a_history_that_is_too_large(limits):
    with pytest.raises(LocalProtocolError, match=f"history is too large.*{next(iter(limits))}"):
        ClientSession(0, history=SAMPLE, limits=Limits(**limits))
    raw = RawClient(limits)
    assert raw.broke(raw.send("session.declare", history=SAMPLE), 4904, next(iter(limits)))


def test_a_history_of_version_2_opens_whole():
    """Never write this file again: it stands for the histories that users have kept."""
    assert ClientSession(0, history=SAMPLE_2).history == SAMPLE_2
    file = StoredFile("a.txt", 0, EMPTY_SHA256, "text/plain", data=b"")
    raw = RawClient(find_upload=lambda user, name: [file]).declare(history=SAMPLE_2)
    summed_up, asked, answer, _ = raw.ask().request.conversation
    assert summed_up.text == INTRODUCTION + "Ann has found a tooth."
    assert (asked.content, answer.text) == (("这是什么？", PICTURE, file), "Another one 🦖")


def test_it_survives_a_store_that_sorts_keys_and_adds_nulls_and_makes_floats():
    stored = json.loads(json.dumps(SAMPLE, sort_keys=True), parse_int=float) | {"_id": "row 7"}
    stored["items"] = [{"attachments": None, "is_error": None} | item for item in stored["items"]]
    assert ClientSession(0, history=stored).history == SAMPLE


@pytest.mark.parametrize("option", [{"history": SAMPLE}, {"instructions": "Be brief."}])
def test_a_server_that_would_drop_it_in_silence_is_left(server, option):
    raw = server(**option)
    raw.read()
    assert summary(raw.send("session.ready", server_caps=["turn.cancel"])) == ["session.end"]
    assert raw.session.ready is None
    assert f"does not list session.{next(iter(option))}" in str(raw.ours.closed.cause)


def test_an_empty_history_needs_no_capability(server):
    raw = server(history=history(), instructions="").accept([])
    assert raw.session.ready and not {"history", "instructions"} & raw.declared.keys()


def test_instructions_reach_the_model_and_count_as_conversation():
    pair = Pair(client={"instructions": "Be brief."})
    pair.ask("hi")
    assert pair.server.requests[0].instructions == "Be brief."
    raw = RawClient({"max_conversation_size": 1000})
    assert raw.broke(raw.send("session.declare", instructions="x" * 1001), 4904)
    with pytest.raises(LocalProtocolError, match="instructions"):
        ClientSession(0, instructions=["Be brief."])


def test_both_ends_replay():
    inbox, traces = MemoryInbox(), (bytearray(), bytearray())
    first = Pair(server={"inbox": inbox})
    first.ask("see", [first.upload(MemorySource(name, b"abc")) for name in "ab"])
    pair = Pair(
        script([Pause(1), "ok"]),
        client={
            "history": first.client.history,
            "instructions": "x",
            "trace": Recorder(traces[0].extend),
        },
        server={"inbox": inbox, "trace": Recorder(traces[1].extend)},
        job_time=1,
    )
    pair.client.send_file(MemorySource("c", b"abc"), pair.now)
    assert pair.ask("again").text == "ok"
    assert [replay(trace).difference for trace in traces] == [None, None]


def test_many_calls_and_their_outputs_are_in_the_history_in_order():
    def count(n: int) -> int:
        return n

    calls = [ToolCall("count", {"n": n}) for n in range(20)]

    def model(request):
        yield from calls if len(request.conversation) == 1 else ["done"]

    pair = Pair(model=model, tools=[count])
    pair.ask("go")
    items = pair.client.history["items"][1:-1]
    assert [item["arguments"]["n"] for item in items[:20]] == list(range(20))
    assert [item["output"] for item in items[20:]] == [str(n) for n in range(20)]
