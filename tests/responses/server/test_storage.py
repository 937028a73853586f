"""Responses in a database, as two workers see them, also when it is slow, failing or full."""

import gc
import json

import pytest

from jac_proto.limits import KIB, MIB, Limits
from jac_proto.model import Memo, ToolCall, ToolResult
from jac_proto.model.summary import INTRODUCTION
from jac_proto.responses.server import Site
from jac_proto.responses.server.store import StoredResponse
from tests.gateway.support import THOUGHT, upstream_body, yielded
from tests.responses.server.support import Call, fetch, validate
from tests.responses.support import completed, said

UNAVAILABLE = (503, "store_unavailable")
GONE = (400, "previous_response_not_found")


def ask(worker, session, *outputs, **fields):
    """The reply and the last event of one request in WebSocket mode."""
    cluster = worker.cluster
    session.receive_message(json.dumps({"type": "response.create", **fields}), cluster.now)
    cluster.settle()
    for reply in (replies := session.events()):
        for output in outputs:
            reply.add(output, cluster.now)
        reply.finish(cluster.now)
    cluster.settle()
    return replies and replies[0], json.loads(session.messages_to_send()[-1])


def test_a_chain_goes_from_worker_to_worker_with_its_memos_and_calls(cluster):
    a, b = cluster.worker(), cluster.worker()
    first = a.turn(Memo({"n": 1}), "one", input="1")
    call = ToolCall("dig", {"at": 2}, "c")
    second = b.turn(call, Memo({"n": 2}), input="2", previous_response_id=first)
    output = [{"type": "function_call_output", "call_id": "c", "output": "bone"}]
    third = a.turn("three", input=output, previous_response_id=second)
    expected = ["1", Memo({"n": 1}), "one", "2", call, Memo({"n": 2}), ToolResult("c", "bone")]
    for worker in (a, b, cluster.worker()):
        assert worker.post(input="4", previous_response_id=third).said == [*expected, "three", "4"]


def test_every_worker_gives_the_same_response_and_input_items(pair, shared_data):
    a, b = pair()
    made = a.post(input="2", previous_response_id=a.turn("one", input="1")).answer("two").json
    assert b.get(made["id"]).json == made
    validate(shared_data, made)
    listed = b.get(f"{made['id']}/input_items?order=asc").json["data"]
    assert [item["content"][0]["text"] for item in listed] == ["1", "one", "2"]


def test_a_gateway_sends_the_same_history_upstream_from_every_worker(cluster):
    a, b = cluster.worker(), cluster.worker()
    outputs, _ = yielded(completed(THOUGHT, said("one")))
    first = a.turn(*outputs, input=[{"role": "user", "content": "1"}])
    ours, theirs = (
        upstream_body(worker.post(previous_response_id=first).reply.request) for worker in (a, b)
    )
    assert ours == theirs
    assert (len(ours["input"]), ours["input"][1]["encrypted_content"]) == (4, "opaque")


def test_a_link_stores_only_its_own_items(cluster):
    worker, last = cluster.worker(), None
    for _ in range(10):
        last = worker.turn(input="a" * 1000, previous_response_id=last)
    assert len(set(map(len, cluster.rows().values()))) == 1


def test_another_worker_continues_a_compaction_from_its_summary(cluster):
    a, b = cluster.worker(), cluster.worker()
    trigger = [{"type": "compaction_trigger"}]
    compacted = a.turn("short", input=trigger, previous_response_id=a.turn(input="long"))
    assert b.post(previous_response_id=compacted).said == [INTRODUCTION + "short", "hi"]


def test_a_reference_finds_an_item_on_any_worker_until_it_is_deleted(cluster):
    a, b = cluster.worker(), cluster.worker()
    first = a.post().answer("one", Memo({}), "two").json
    second = a.post(previous_response_id=first["id"]).answer("three").json
    references = [{"id": item["id"]} for item in second["output"] + first["output"]]
    for worker in (a, b):
        assert "".join(worker.post(input=references).said) == "threeonetwo"
        assert worker.post("bob", input=references).refusal == (400, "item_not_found")
    b.delete(second["id"])
    assert a.post(input=references).refusal == (400, "item_not_found")


def test_a_reference_to_an_item_that_is_deleted_while_it_is_read_is_refused(cluster):
    a, b = cluster.worker(), cluster.worker()
    made = a.post().answer("one").json
    b.database.before["find"] = lambda: a.database.delete("ann", made["id"], 0)
    assert b.post(input=[{"id": made["output"][0]["id"]}]).refusal == (400, "item_not_found")


def test_references_read_no_more_than_a_conversation_can_hold(cluster):
    a, b = cluster.worker(), cluster.worker(max_conversation_size=15_000)
    references = [{"id": a.post().answer("a" * 10_000).json["output"][0]["id"]} for _ in "ab"]
    assert b.post(input=references).refusal == (400, "max_conversation_size")
    assert b.log == []


def test_a_stored_response_takes_its_unstored_websocket_parent_along_as_history(cluster):
    a, b = cluster.worker(), cluster.worker()
    session, last = a.session(), None
    for text in "12":
        _, event = ask(a, session, "ok", input=text, store=False, previous_response_id=last)
        last = event["response"]["id"]
    assert cluster.rows() == {}
    child = ask(a, session, "ok", input="3", previous_response_id=last)[1]["response"]["id"]
    reply, _ = ask(b, b.session(), "ok", input="4", previous_response_id=child, store=False)
    assert [item.text for item in reply.request.conversation[::2]] == ["1", "2", "3", "4"]
    assert (a.get(last).status, b.get(last).status) == (404, 404)


def test_a_deletion_is_seen_by_a_worker_that_has_the_response_in_its_cache(cluster):
    a, b = cluster.worker(), cluster.worker()
    made = a.turn()
    assert b.delete(made).json == {"id": made, "object": "response", "deleted": True}
    assert (a.get(made).status, a.get(f"{made}/input_items").status) == (404, 404)
    assert a.post(previous_response_id=made).refusal == GONE
    assert a.delete(made).status == 404


def test_items_stay_until_the_last_response_that_uses_them_is_deleted(cluster):
    a, b = cluster.worker(), cluster.worker()
    first = a.turn("one", input="1")
    second = a.turn("two", input="2", previous_response_id=first)
    b.delete(first)
    assert b.get(first).status == 404
    assert b.post(previous_response_id=second).said == ["1", "one", "2", "two", "hi"]
    b.delete(second)
    assert cluster.rows() == {}


def test_a_response_whose_parent_is_deleted_while_it_runs_can_be_continued(pair):
    a, b = pair()
    running = a.post(input="2", previous_response_id=(first := a.turn("one", input="1")))
    b.delete(first)
    second = running.answer("two").json["id"]
    assert b.post(previous_response_id=second).said == ["1", "one", "2", "two", "hi"]
    assert b.get(first).status == 404


def test_a_deletion_does_not_damage_a_response_that_has_just_been_read(cluster):
    worker = cluster.worker()
    made = worker.post().answer("ok").json
    worker.stalled = True
    deletion, reading = worker.delete(made["id"]), worker.get(made["id"])
    for job in reversed(worker.jobs):
        job.run()
    cluster.settle()
    assert (deletion.status, reading.json) == (200, made)


@pytest.mark.parametrize("background", [False, True])
def test_another_user_can_do_nothing_with_a_response(pair, background):
    a, b = pair()
    made = a.post(background=True).id if background else a.turn()
    attempts = [b.get(made + tail, "bob") for tail in ("", "/input_items", "?stream=true")]
    attempts += [b.cancel(made, "bob"), b.delete(made, "bob")]
    assert {each.refusal for each in attempts} == {(404, "not_found")}
    assert b.post("bob", previous_response_id=made).refusal == GONE
    a.cluster.wait(1)
    assert b.get(made).json["status"] == ("in_progress" if background else "completed")


def test_an_id_that_cannot_be_ours_does_not_reach_the_database(cluster):
    worker = cluster.worker()
    assert (worker.get("resp_%00").status, worker.delete("resp_%00").status) == (404, 404)
    assert worker.database.calls == []


def test_a_request_that_stores_nothing_does_not_reach_the_database(cluster):
    worker = cluster.worker()
    assert worker.post(store=False).answer("ok").json["store"] is False
    assert worker.database.calls == []


def test_simultaneous_readers_of_a_chain_leave_one_copy_of_it_in_memory(cluster):
    first = cluster.worker().turn()
    worker = cluster.worker()
    worker.stalled = True
    requests = [worker.post(previous_response_id=first) for _ in range(3)]
    worker.stalled = False
    cluster.settle()
    assert [request.answer("ok").json["store"] for request in requests] == [True] * 3
    del requests
    worker.requests.clear()
    worker.kill()
    gc.collect()
    copies = [each for each in gc.get_objects() if type(each) is StoredResponse]
    assert [each.id for each in copies].count(first) == 2  # Each worker has one.


@pytest.mark.parametrize("content", [b'"\\ud83e"', b'"\xff"', b'[{"type": "a", "n": 1e999}]'])
def test_odd_json_is_refused_or_else_can_be_read_on_every_worker(cluster, content):
    a, b = cluster.worker(), cluster.worker()
    item = b'{"type": "message", "role": "user", "content": %b}' % content
    made = a.send("POST", "", b'{"input": [%b]}' % item)
    if not made.reply:
        assert made.refusal == (400, "invalid_json")
        return
    made.answer({"type": "response.completed", "response": {"output": []}})
    for worker in (a, b):
        assert worker.get(made.json["id"]).json == made.json
        assert worker.post(previous_response_id=made.json["id"]).reply
        assert worker.get(f"{made.json['id']}/input_items").status in (200, 400)


# A store that is slow, failing or full


@pytest.mark.parametrize("stream", [False, True])
def test_the_end_of_an_answer_waits_until_it_is_stored(cluster, stream):
    worker = cluster.worker()
    worker.stalled = True
    request = worker.post(stream=stream).answer("ok")
    cluster.wait(9)
    request.exchange.shut_down(cluster.now)
    assert (request.ended, b"response.completed" in request.body) == (False, False)
    worker.stalled = False
    cluster.settle()
    response = request.events[-1]["response"] if stream else request.json
    assert (response["status"], response["store"]) == ("completed", True)
    assert [*cluster.rows()] == [response["id"]]


@pytest.mark.parametrize("error", [None, OSError("password=hunter2")])
def test_an_answer_that_cannot_be_stored_is_delivered_and_says_so(cluster, error):
    worker = cluster.worker()
    worker.database.failing, worker.database.error = ["keep"], error or worker.database.error
    response = worker.post(stream=True).answer("ok").events[-1]["response"]
    assert (response["status"], response["store"]) == ("completed", False)
    why = "OSError" if error else "the disk is on fire"
    assert worker.log == [f"{response['id']} was not stored: {why}"]
    assert worker.get(response["id"]).status == 404


def test_an_answer_waits_only_for_store_timeout_and_its_write_is_then_dropped(cluster):
    worker = cluster.worker(store_timeout=3)
    worker.stalled = True
    request = worker.post().answer("ok")
    cluster.wait(2.9)
    assert not request.ended
    cluster.wait(0.2)
    assert (request.json["store"], "store_timeout" in worker.log[0]) == (False, True)
    worker.stalled = False
    cluster.settle()
    assert (cluster.rows(), worker.site.budget.held()) == ({}, 0)


def test_a_websocket_continues_a_response_that_could_not_be_stored(cluster):
    worker = cluster.worker()
    session, worker.database.failing = worker.session(), ["keep", "find"]
    response = ask(worker, session, "one", input="1")[1]["response"]
    assert response["store"] is False
    reply, _ = ask(worker, session, "two", input="2", previous_response_id=response["id"])
    assert len(reply.request.conversation) == 3
    _, event = ask(worker, session, input="3", previous_response_id=response["id"])
    assert (event["status"], event["error"]["code"]) == UNAVAILABLE


STORE_REQUESTS = {
    "retrieve": lambda worker, made: worker.get(made["id"]),
    "list": lambda worker, made: worker.get(f"{made['id']}/input_items"),
    "delete": lambda worker, made: worker.delete(made["id"]),
    "cancel": lambda worker, made: worker.cancel(made["id"]),
    "continue": lambda worker, made: worker.post(previous_response_id=made["id"]),
    "refer": lambda worker, made: worker.post(input=[{"id": made["output"][0]["id"]}]),
    "background": lambda worker, made: worker.post(background=True),
}


@pytest.mark.parametrize("trouble", ["fails", "hangs", "client leaves", "shutdown"])
def test_a_request_that_needs_the_store_gets_503_and_leaves_nothing_behind(cluster, trouble):
    made = cluster.worker().post().answer("ok").json
    worker = cluster.worker(max_user_runs=1)
    for name, send in STORE_REQUESTS.items():
        worker.stalled = trouble != "fails"
        worker.database.failing = ["find", "find_items", "delete", "begin"]
        request = send(worker, made)
        if trouble == "client leaves":
            request.exchange.abandon()
        elif trouble == "shutdown":
            request.exchange.shut_down(cluster.now)
            assert request.refusal == (503, "shutdown"), name
        else:
            cluster.wait(10)
            assert request.refusal == UNAVAILABLE, name
        worker.stalled = False
        cluster.settle()
        assert (request.reply, worker.site.budget.held()) == (None, 0), name
    assert bool(worker.database.calls) == (trouble == "fails")
    worker.limiter.acquire("ann")


@pytest.mark.parametrize("websocket", [False, True])
def test_a_client_that_leaves_while_its_answer_is_stored_holds_nothing(cluster, websocket):
    worker = cluster.worker()
    worker.stalled = True
    if websocket:
        ask(worker, session := worker.session(), "ok", input="hi")
        session.receive_close(0)
    else:
        worker.post().answer("ok").exchange.abandon()
    worker.stalled = False
    cluster.settle()
    assert (worker.site.budget.held(), cluster.rows()) == (0, {})
    assert [record.outcome for record in worker.records] == ["completed"]


def test_the_oldest_conversations_make_room_within_max_user_database_size(cluster):
    worker = cluster.worker(max_user_database_size=40 * KIB)
    bobs, ids = worker.turn(user="bob"), []
    for _ in range(4):
        ids.append(worker.turn(input="a" * 10 * KIB))
        cluster.wait(1)
    assert [worker.get(each).status for each in ids] == [404, 200, 200, 200]
    assert worker.get(bobs, "bob").status == 200


@pytest.mark.parametrize("limit", ["max_user_database_size", "max_stored_size"])
def test_an_answer_that_can_never_fit_says_so_and_evicts_nothing(cluster, limit):
    worker = cluster.worker(**{limit: 40 * KIB})
    kept = worker.turn()
    assert worker.post(input="a" * 50 * KIB).answer("ok").json["store"] is False
    assert (limit in worker.log[0], [*cluster.rows()]) == (True, [kept])


def test_a_response_lasts_for_database_lifetime_whatever_the_cache_does(cluster):
    worker = cluster.worker(stored_lifetime=10, database_lifetime=100)
    made = worker.turn()
    cluster.wait(99)
    worker.turn()
    assert worker.get(made).status == 200
    cluster.wait(1)
    assert worker.get(made).status == 404


def test_idle_users_give_way_to_a_new_users_chain_and_the_largest_go_first():
    site = Site(lambda key: key, lambda: 0, limits=Limits(max_memory=32 * MIB, max_stored_size=MIB))

    def turn(user, **fields):
        return Call({"input": "a" * 100 * KIB} | fields, site, user).answer("ok").json

    modest = turn("modest")["id"]
    for number in range(26):
        for _ in range(10):
            turn(f"idle-{number}")
    assert site.budget.held() > 23 * MIB
    last = None
    for _ in range(6):
        response = turn("new", previous_response_id=last)
        assert response["store"] is True
        last = response["id"]
    assert fetch(site, "GET", f"/v1/responses/{modest}", "modest")[0] == 200
    assert site.budget.held() <= 24 * MIB
