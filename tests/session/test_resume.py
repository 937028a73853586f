"""A session outlives its connection: what the server keeps and grants, and what both confirm."""

import json

import pytest

from jac_proto import (
    Budget,
    Closed,
    ConnectionLost,
    MemorySource,
    Reconnected,
    Recorder,
    ResumeWanted,
    ServerConnection,
    SessionError,
    SessionTable,
    Thinking,
    ToolCall,
)
from jac_proto.limits import KIB, MIB
from jac_proto.testing import Link, Pair, Pause, replay, script
from jac_proto.wire.messages import SessionResume
from tests.session.peers import (
    TOKEN,
    ByteClient,
    RawClient,
    RawServer,
    finish,
    redial,
    resumable_client,
    resumable_server,
    seen,
    summary,
)
from tests.traces import records

CUT = ConnectionLost("cut")
NO_SESSION = {
    "type": "error",
    "code": 4907,
    "message": "there is no such session to resume",
    "scope": "session",
}


def counting(request):
    for number in range(60):
        yield from (f"{number} ", Pause(1))


COUNT = "".join(f"{number} " for number in range(60))


def wanted(raw, received=0, attempt=0):
    return ResumeWanted("ann", SessionResume(raw.ready["resume_token"], received, attempt))


def ask_to_resume(table, token, user="ann", **options):
    """Do what a server's loop does for a new connection, and return that connection's session."""
    new = RawClient(resumable=True, opened=False, **options)
    new.ours.open(0, user)
    new.put(json.dumps({"type": "session.resume", "resume_token": token, "received": 0}))
    (event,) = new.events()
    assert token not in repr(event) + repr(event.request)
    if not ((home := table.find(event)) and home.take_over(event, 0)):
        new.ours.refuse_resume(0)
    return new


# Going on


@pytest.mark.parametrize("silent", [False, True])
def test_an_answer_that_is_cut_arrives_whole_from_one_run_of_the_model(recorded, silent):
    pair = recorded(counting, Link(delay=0.05))
    session_id, turn = pair.client.session.ready.session_id, pair.client.send_message("", pair.now)
    for _ in range(3):
        pair.run(15)
        pair.cut(silent=silent)
    assert (finish(pair, turn).text, turn.error) == (COUNT, None)
    assert [request.session_id for request in pair.server.requests] == [session_id]
    assert seen(pair, Reconnected) == [Reconnected(resumed=True)] * 3


def test_a_tool_whose_output_was_lost_does_not_run_again(recorded):
    runs = []

    def dig() -> str:
        runs.append(1)
        return "a tooth"

    pair = recorded(script(ToolCall("dig"), "found"), Link(delay=1), tools=[dig])
    turn = pair.client.send_message("go", pair.now)
    pair.run_until(lambda: runs)
    pair.cut()
    assert (finish(pair, turn).text, runs) == ("found", [1])
    assert pair.server.requests[1].conversation[-1].output == "a tooth"


def test_a_cancel_that_is_given_with_no_connection_reaches_the_model(recorded):
    pair = recorded(counting)
    turn = pair.client.send_message("", pair.now)
    pair.run(1.5)
    pair.cut(down=5)
    assert pair.client.cancel_turn(pair.now)
    assert finish(pair, turn).finish_reason == "cancelled" and COUNT.startswith(turn.text)


def test_a_new_connection_takes_over_from_one_that_the_server_believes_alive(recorded):
    pair = recorded(counting)
    turn = pair.client.send_message("", pair.now)
    pair.run(1.5)
    old = pair.server.websocket
    pair.cut(silent=True)
    pair.run_until(lambda: seen(pair, Reconnected) or pair.server.session.detached)
    assert old.closed and not (pair.server.websocket.closed or pair.server.session.detached)
    assert finish(pair, turn).text == COUNT


@pytest.mark.parametrize(
    "lacking", [{"client": {"reconnect": False}}, {"server": {"resumable": 0}}]
)
def test_unless_both_sides_want_it_a_cut_ends_the_session_and_nothing_is_confirmed(
    recorded, lacking
):
    pair = recorded(counting, **lacking)
    turn = pair.client.send_message("", pair.now)
    pair.run(5)
    pair.cut()
    assert isinstance(turn.error, ConnectionLost) and pair.server.closed
    assert pair.client.session.ready.resume_token is None
    assert b"session.ack" not in pair.trace("client")


def test_an_ack_means_nothing_in_a_session_that_cannot_resume():
    for raw in RawClient().declare(), RawServer().accept():
        assert (raw.send("session.ack", received=99), raw.events()) == ([], [])


# Who may resume


def test_a_wrong_an_expired_and_another_users_token_get_the_same_answer():
    table, alive, lapsed = SessionTable(), resumable_client(), resumable_client()
    for raw in alive, lapsed:
        table.add("ann", raw.ours.resume_token, raw.ours)
        raw.ours.receive_close(CUT, 0)
    lapsed.wait(60)
    token, expired = alive.ours.resume_token, lapsed.ours.resume_token
    refused = [ask_to_resume(table, "0" * 48), ask_to_resume(table, token, "bob")]
    refused += [ask_to_resume(table, "\ud83e"), ask_to_resume(table, expired)]
    table.remove("ann", expired)
    refused.append(ask_to_resume(table, expired))
    assert [(new.read(), new.close_code) for new in refused] == [([NO_SESSION], 4907)] * 5
    assert table.owners() == [alive.ours] and alive.ours.detached
    assert not ask_to_resume(table, token).ours.closed
    assert alive.read() == [{"type": "session.resumed", "received": 0, "files": []}]


def test_a_table_finds_a_token_only_for_its_user():
    table, request = SessionTable(), SessionResume(TOKEN, 0)
    table.add("ann", TOKEN, "ann's session")
    assert table.find(ResumeWanted("bob", request)) is None
    table.remove("bob", TOKEN)
    assert table.find(ResumeWanted("ann", request)) == "ann's session"


def test_a_server_that_cannot_resume_gives_that_answer_too():
    assert RawClient().send("session.resume", resume_token="a", received=0) == [NO_SESSION]


def test_a_session_checks_the_user_and_the_token_itself():
    raw, plain = resumable_client(), RawClient().declare()
    assert not raw.ours.take_over(ResumeWanted("bob", wanted(raw).request), 0)
    assert not raw.ours.take_over(ResumeWanted("ann", SessionResume("wrong", 0)), 0)
    assert not plain.ours.take_over(ResumeWanted("ann", SessionResume("", 0)), 0)
    assert raw.read() == plain.read() == []


def test_an_attempt_that_was_delayed_cannot_displace_a_later_one():
    raw = resumable_client()
    assert raw.ours.take_over(wanted(raw, attempt=2), 0)
    assert summary(raw.read()) == ["session.resumed"]
    assert not raw.ours.take_over(wanted(raw, attempt=1), 0)
    assert not raw.ours.take_over(wanted(raw, attempt=2), 0)
    assert raw.read() == [] and not raw.ours.detached


@pytest.mark.parametrize("fault", ["wrong token", "gone"])
def test_a_connection_that_declines_keeps_its_own_socket(fault):
    home, new = ByteClient(resumable=True), ByteClient(resumable=True)
    token = home.declare(client_caps=["session.resume"]).ready["resume_token"]
    new.send("session.resume", resume_token=token if fault == "gone" else "x", received=0)
    (event,) = new.events()
    if fault == "gone":
        new.ours.receive_eof(0)
    assert not ServerConnection.take_over(home.ours, new.ours, event, 0)
    new.session.refuse_resume(0)
    assert new.read() == ([] if fault == "gone" else [NO_SESSION])
    assert summary(home.send("user.message", content="hi")) == ["session.ack"]


def test_a_refusal_is_traced_and_replayed_without_the_token():
    trace = bytearray()
    ask_to_resume(SessionTable(), TOKEN, trace=Recorder(trace.extend, files=True)).read()
    assert records(trace, "no_session") and replay(trace).difference is None
    assert TOKEN.encode() not in trace


@pytest.mark.parametrize("way", ["error", "session.end", "close"])
def test_a_token_that_the_server_quotes_is_hidden(way):
    trace = bytearray()
    raw = resumable_server(trace=Recorder(trace.extend))
    if way == "close":
        raw.ours.receive_close(SessionError(4000, f"bad {TOKEN}"), 0)
    else:
        raw.send(
            way,
            message=f"bad {TOKEN}" if way == "error" else "",
            scope="session",
            reason=f"bad {TOKEN}" if way != "error" else "",
        )
    assert "bad [key]" in repr(raw.ours.closed) and TOKEN.encode() not in trace
    assert replay(trace).difference is None


# Counts


def answered():
    """Our server has sent three chunks, of which the client has confirmed one."""
    raw = resumable_client()
    assert raw.send("user.message", content="hi") == [{"type": "session.ack", "received": 1}]
    raw.open_reply = raw.reply()
    for text in "abc":
        raw.open_reply.add(text, 0)
    assert len(raw.read()) == 3
    assert raw.send("session.ack", received=1) == []
    return raw


@pytest.mark.parametrize(("received", "again"), [(1, "bcd"), (2, "cd"), (3, "d")])
def test_the_server_sends_exactly_what_the_client_lacks(received, again):
    raw = answered()
    raw.ours.receive_close(CUT, 0)
    raw.open_reply.add("d", 0)
    assert raw.send("turn.cancel") == []  # It was late, so the client has to send it again.
    raw.ours.receive_close(CUT, 0)
    assert raw.ours.take_over(wanted(raw, received), 0)
    resumed, *chunks = raw.read()
    assert resumed["received"] == 1 and raw.open_reply.active
    assert "".join(chunk["delta"]["content"] for chunk in chunks) == again


@pytest.mark.parametrize("received", [0, 4])
@pytest.mark.parametrize("way", ["ack", "resume"])
def test_a_clients_impossible_count_ends_the_session(way, received):
    raw = answered()
    if way == "ack":
        answers = raw.send("session.ack", received=received)
    else:
        raw.ours.receive_close(CUT, 0)
        raw.open_reply.add("this one was never sent", 0)
        assert raw.read() == [] and raw.ours.take_over(wanted(raw, received), 0)
        answers = raw.read()
    assert raw.broke(answers, 4902, f"cannot have received {received} messages")
    assert not raw.open_reply.active


@pytest.mark.parametrize("received", [0, 3])
@pytest.mark.parametrize("way", ["session.ack", "session.resumed"])
def test_a_servers_impossible_count_ends_the_session(way, received):
    raw = resumable_server()
    turn = raw.turn()
    raw.ours.send_extension("x", {}, 0)
    raw.read(), raw.send("session.ack", received=1)
    if way == "session.resumed":
        redial(raw)
    assert raw.broke(raw.send(way, received=received), 4902, "cannot have received")
    assert turn.error is raw.ours.closed.cause


def test_a_message_that_is_refused_for_its_size_is_counted_all_the_same():
    raw = resumable_client({"max_json_items": 20})
    assert summary(raw.send("x", many=[0] * 50)) == [(4904, "message")]
    assert raw.wait(1) == [{"type": "session.ack", "received": 1}]


def test_chunks_are_confirmed_by_their_size_and_anything_else_within_a_second():
    raw = resumable_server()
    raw.turn()
    assert raw.say("a") == raw.wait(5) == []
    assert raw.say("a" * 128 * KIB) == [{"type": "session.ack", "received": 2}]
    assert raw.send("assistant.done") == raw.wait(0.9) == []
    assert raw.wait(0.1) == [{"type": "session.ack", "received": 3}]
    assert raw.ours.next_deadline() is None


def test_an_ack_covers_all_that_came_before_it_was_sent_so_no_second_one_follows():
    raw = resumable_server()
    raw.turn()
    raw.put(json.dumps({"type": "assistant.chunk", "delta": {"content": "a" * 128 * KIB}}))
    assert raw.send("assistant.done") == [{"type": "session.ack", "received": 2}]
    assert raw.wait(5) == []


@pytest.mark.parametrize("timeout", [None, 0.5])
def test_the_acks_of_a_long_answer_are_replayed_even_after_its_turn_has_timed_out(
    recorded, timeout
):
    steps = [
        step for n in range(300) for step in ("\ud83e" if n % 7 else "", "a" * 900, Pause(0.01))
    ]
    pair = recorded(script(steps), Link(delay=1))
    pair.client.send_message("", pair.now, timeout=timeout and 2 + timeout)
    pair.run(10)
    assert pair.trace("server").count(b"session.ack") > 3


def test_a_large_message_that_was_confirmed_leaves_no_backlog_behind():
    raw = resumable_server({"max_unread_replies": 5})
    raw.ours.send_file(MemorySource("a", b"abc"), 0)
    raw.ours.send_extension("x", {"text": "a" * 2 * MIB}, 0)
    raw.read(), raw.send("file.accept", transfer_id=1, credit=0)
    raw.send("session.ack", received=2)
    for _ in range(10):
        raw.send("file.ack", transfer_id=1, offset=0, credit=0)
    assert not raw.ours.closed


# While the client is away


class Flood:
    """A model that thinks without end, as fast as it is let."""

    def __init__(self):
        self.size, self.stopped = 0, False

    def __call__(self, request):
        try:
            yield Pause(1)
            while True:
                self.size += 50 * KIB
                yield from (Thinking("a" * 50 * KIB), Pause(0.1))
        finally:
            self.stopped = True


def test_the_model_pauses_while_much_is_unsent_and_goes_on_with_the_client():
    pair = Pair(model := Flood(), client={"expose": "always"})
    turn = pair.client.send_message("", pair.now)
    pair.run(0.5)
    pair.cut(down=30)
    pair.run(29)
    assert MIB <= model.size <= MIB + 50 * KIB and not model.stopped
    pair.run_until(lambda: model.size > 2 * MIB, 10)
    assert len(turn.thinking) >= model.size - 50 * KIB


def test_a_detached_session_counts_in_its_users_budget_until_it_lapses_and_stops_its_model():
    budget = Budget()
    pair = Pair(model := Flood(), client={"expose": "always"}, server={"budget": budget})
    pair.client.send_message("a" * MIB, pair.now)
    pair.run(0.5)
    pair.cut(down=100)
    assert MIB < budget.held("default") < 1.1 * MIB
    pair.run(2.9)
    assert 1.9 * MIB < budget.held("default") < 2.2 * MIB
    pair.run(57)
    assert not (pair.server.closed or model.stopped)
    pair.run(0.2)
    assert "detached_lifetime" in str(pair.server.closed.cause)
    assert (model.stopped, budget.held()) == (True, 0)


@pytest.mark.parametrize("detached", [True, False])
def test_a_backlog_is_charged_without_waiting_for_an_input(detached):
    raw = resumable_client(budget=(budget := Budget()))
    if detached:
        raw.ours.receive_close(CUT, 0)
    raw.ours.send_extension("x", {"text": "a" * MIB}, 0)
    raw.ours.messages_to_send()
    assert raw.ours.backlogged and budget.held("ann") > 0.95 * MIB


def test_a_client_that_reads_and_never_confirms_pauses_the_model_and_pays_for_the_backlog():
    def no_acks(message):
        if message["type"] != "session.ack":
            yield message

    budget, model = Budget(), Flood()
    client = {"expose": "always", "reconnect": True}
    pair = Pair(model, client=client, server={"budget": budget}, from_client=no_acks)
    pair.client.send_message("", pair.now)
    pair.run(4)
    assert budget.held() > 0.95 * MIB
    pair.run(60)
    assert model.size <= MIB + 50 * KIB


def test_a_client_that_never_confirms_cannot_have_answers_pile_up():
    raw = resumable_client({"max_unread_replies": 5})
    raw.ours.send_extension("x", {"text": "a" * MIB}, 0)
    raw.read()
    assert raw.ours.backlogged
    answers = [raw.send("tool.output", call_id="none") for _ in range(7)]
    assert "max_unread_replies" in str(raw.ours.closed.cause) and answers[-1] == []


@pytest.mark.parametrize("way", ["end", "close"])
def test_a_close_that_reaches_the_server_stops_the_model_at_once(way):
    raw = answered()
    raw.send("session.end") if way == "end" else raw.ours.receive_close(None, 0)
    assert raw.events() == [Closed()] and not raw.open_reply.active


def test_a_server_that_is_ending_does_not_wait_for_its_client():
    before, after = answered(), answered()
    before.ours.shut_down(0)
    before.ours.receive_close(CUT, 0)
    after.ours.receive_close(CUT, 0)
    after.ours.shut_down(0)
    assert before.ours.closed and after.ours.closed
