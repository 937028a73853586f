"""Background responses, from memory, from their own worker and from another."""

import json
import random

import pytest

from jac_proto.errors import ModelError
from jac_proto.limits import KIB
from jac_proto.model import Finish, Thinking, ToolCall, Usage
from tests.gateway.support import body_of, start, yielded
from tests.responses.server.support import Call, validate
from tests.responses.support import USAGE, completed, delta, event, said

PLAIN = [Thinking("hm"), "a", "b\u2028", "c", ToolCall("f"), Usage(12, 356)]
UPSTREAM = [
    event("created", response={"id": "r", "model": "theirs", "background": False}),
    *map(delta, ["a", "b\u2028", "c"]),
    completed(said("ab\u2028c"), usage=USAGE),
]


def noise(size, seed=0):
    """Text that compression cannot shrink by more than half."""
    return random.Random(seed).randbytes(size // 2).hex()


def types(events):
    return [each["type"].removeprefix("response.") for each in events]


def outcomes(worker):
    return [record.outcome for record in worker.records if record.kind == "response"]


def read_to_end(stream):
    """The events of a stream whose client keeps up with it."""
    for _ in range(200):
        if stream.body.endswith(b"data: [DONE]\n\n"):
            return stream.events
        stream.cluster.wait(0.1)
    raise AssertionError("the stream has not ended")


def test_a_response_is_queued_then_in_progress_and_then_as_any_other(pair, shared_data):
    a, b = pair()
    run = a.post(background=True)
    running = b.get(run.add("one").id).json
    assert b.post(previous_response_id=run.id).refusal == (400, "invalid_value")
    assert b.get(f"{run.id}/input_items").refusal == (409, "response_not_finished")
    done = b.get(run.answer().id).json
    for response, status in ((run.json, "queued"), (running, "in_progress"), (done, "completed")):
        validate(shared_data, response)
        assert (response["id"], response["status"]) == (run.id, status)
        assert (response["background"], response["store"]) == (True, True)
    assert b.post(previous_response_id=run.id).said == ["hi", "one", "hi"]
    run.reply.background.handle_timer(100)
    assert (run.reply.background.finished, outcomes(a)) == (True, ["completed"])


@pytest.mark.parametrize("gateway", [False, True], ids=["plain", "gateway"])
def test_a_stream_resumes_after_any_event_while_it_runs_and_afterwards(pair, shared_data, gateway):
    a, b = pair()
    outputs = yielded(*UPSTREAM)[0] if gateway else PLAIN
    run = a.post(background=True, stream=True, reasoning={})
    streams = [(after, b.follow(run.id, after)) for after in range(-1, 24)]
    for output in outputs:
        run.add(output).cluster.wait(0.15)
    a.cluster.wait(0.3)
    assert streams[0][1].events == run.events
    streams += [(after, b.follow(run.id, after)) for after in range(-1, 24)]
    run.answer().cluster.wait(0.3)
    streams += [(after, b.follow(run.id, after)) for after in range(-1, 24)]
    events = run.events
    assert types(events[:3] + events[-1:]) == ["created", "queued", "in_progress", "completed"]
    assert (events[0]["sequence_number"], len(events) < 24) == (0, True)
    assert [e["delta"] for e in events if e["type"].endswith("output_text.delta")] == PLAIN[1:4]
    for each in events:
        validate(shared_data, each)
        assert each.get("response", {"background": True})["background"] is True
    for after, stream in streams:
        assert stream.events == events[after + 1 :]
        assert stream.body.count(b"data: [DONE]") == 1
    assert b.get(run.id).json == events[-1]["response"]


def test_a_gateway_does_not_ask_its_upstream_for_a_background_response(cluster):
    request = cluster.worker().post(background=True).reply.request
    assert "background" not in body_of(start(request).next_attempt())


def test_a_long_stream_waits_for_a_slow_client_and_loses_nothing(pair):
    a, b = pair()
    run, pieces = a.post(background=True), [f"{n:0100}" for n in range(3000)]
    stream = b.follow(run.id)
    run.add(*pieces).cluster.wait(1)
    assert 200 * KIB < stream.exchange.pending < 600 * KIB
    assert b.site.budget.held() > stream.exchange.pending
    run.answer()
    assert [each["delta"] for each in read_to_end(stream) if "delta" in each] == pieces


def test_streams_that_are_not_read_cannot_exceed_their_users_memory(pair):
    a, b = pair(max_user_memory=2048 * KIB)
    run = a.post(background=True).answer(noise(100 * KIB))
    streams = [b.follow(run.id) for _ in range(10)]
    assert sum(each.exchange.pending for each in streams) < 2560 * KIB
    assert streams[-1].refusal == (503, "max_user_memory")
    for each in streams:
        each.exchange.abandon()
    assert types(read_to_end(b.follow(run.id)))[-1] == "completed"


def test_a_response_goes_on_when_its_client_leaves(pair):
    a, b = pair()
    run = a.post(background=True, stream=True).add("one")
    run.exchange.abandon()
    run.reply.abandon()
    assert b.get(run.answer("two").id).json["output"][0]["content"][0]["text"] == "onetwo"


def test_a_response_that_has_begun_is_handed_over_even_if_its_client_has_left(cluster):
    worker = cluster.worker()
    worker.stalled = True
    exchange = worker.post(background=True).exchange
    worker.jobs.pop().run()
    exchange.handle_timer(0)
    exchange.abandon()
    assert exchange.take_work().active


def test_a_silent_response_has_heartbeats(pair):
    a, b = pair(ping_interval=1)
    stream = b.follow(a.post(background=True).id)
    a.cluster.wait(2.5)
    assert types(stream.events) == ["created", "queued", *["in_progress"] * 3]


def test_a_cancel_keeps_what_was_said_and_ends_the_streams(pair, shared_data):
    a, b = pair()
    run = a.post(background=True).add("so far", ToolCall("f"))
    stream, cancel = b.follow(run.id), b.cancel(run.id)
    a.cluster.wait(0.5)
    validate(shared_data, response := cancel.json)
    assert (response["status"], run.reply.active) == ("cancelled", False)
    assert [(item["type"], item["status"]) for item in response["output"]] == [
        ("message", "incomplete")
    ]
    validate(shared_data, last := stream.events[-1])
    assert (last["type"], last["response"]) == ("response.incomplete", response)
    assert b.cancel(run.answer("late").id).json == b.get(run.id).json == response
    assert b.post(previous_response_id=run.id).refusal == (400, "invalid_value")
    assert outcomes(a) == ["cancelled"]


def test_a_cancel_that_comes_too_late_changes_nothing(cluster):
    worker = cluster.worker()
    run = worker.post(background=True)
    worker.stalled = True
    cancel = worker.cancel(run.answer("ok").id)
    cluster.wait(0.5)
    worker.stalled = False
    cluster.wait(0.5)
    assert (cancel.json["status"], outcomes(worker)) == ("completed", ["completed"])


def test_a_cancel_that_its_worker_does_not_answer_returns_after_five_seconds(cluster):
    a, b = cluster.worker(), cluster.worker()
    run = a.post(background=True)
    a.kill()
    cancel = b.cancel(run.id)
    cluster.wait(5.1)
    assert cancel.json["status"] == "in_progress"


def test_a_deletion_stops_a_response_and_nothing_of_it_is_kept(pair):
    a, b = pair()
    run = a.post(background=True).add("so far")
    stream = b.follow(run.id)
    assert b.delete(run.id).status == 200
    assert (a.get(run.id).status, b.get(run.id).status) == (404, 404)
    a.cluster.wait(0.5)
    assert (run.reply.active, stream.ended, b.get(run.id).status) == (False, True, 404)
    for request in a.requests:
        request.exchange.abandon()
    assert (a.site.budget.held(), a.log) == (0, [])
    assert not (a.cluster.path and a.cluster.rows())


def test_a_deletion_while_another_thread_stores_the_end_is_not_undone(cluster):
    class Interrupting:
        """A lock that lets a deletion in just before the response enters the store."""

        def __enter__(self):
            if worker and run.reply.background.status and not deletions:
                deletions.append(None)
                deletions.append(worker.delete(run.id))

        def __exit__(self, *error): ...

    cluster.path, worker, deletions = None, None, []
    made = cluster.worker(lock=Interrupting())
    run, worker = made.post(background=True), made
    worker.machines.remove(run.reply.background)
    run.answer("ok").cluster.wait(0.1)
    assert (deletions[1].status, worker.get(run.id).status) == (200, 404)


@pytest.mark.parametrize("how", ["failure", "shutdown", "max_output_size", "max_user_memory"])
def test_a_failure_ends_the_streams_and_can_be_fetched(pair, shared_data, how):
    a, b = pair(**{how: 200 * KIB} if how.startswith("max") else {})
    run = a.post(background=True)
    stream = b.follow(run.id, after=2)
    if how == "failure":
        run.reply.fail(ModelError("no", status=429, code=how), 0)
    elif how == "shutdown":
        run.reply.shut_down(0)
    elif how == "max_output_size":
        run.add("a" * 201 * KIB)
    else:  # Events take memory even if they add nothing to the output.
        stream.exchange.abandon()
        for n in range(50):
            run.add({"type": "response.acme", "n": noise(10 * KIB, n)})
    a.cluster.wait(0.5)
    assert outcomes(a) == [how]
    validate(shared_data, response := b.get(run.id).json)
    assert response["status"] == "failed"
    if how != "max_user_memory":
        assert response["error"]["code"] == how
        assert types(stream.events[-2:]) == ["error", "failed"]
        assert stream.events[-1]["response"] == response


def test_a_response_that_is_cut_short_can_be_continued(pair):
    a, b = pair()
    run = a.post(background=True).answer("one", Finish("length"))
    assert types(b.follow(run.id).events)[-1] == "incomplete"
    assert b.post(previous_response_id=run.id).said == ["hi", "one", "hi"]


def test_a_response_that_is_too_large_to_store_is_failed_for_a_client_that_polls(pair):
    a, b = pair(max_stored_size=50 * KIB)
    run = a.post(background=True, stream=True).answer("a" * 60 * KIB)
    last = read_to_end(run)[-1]["response"]
    assert (last["status"], last["store"]) == ("completed", False)
    assert b.get(run.id).json["error"]["code"] == "store_full"
    assert types(b.follow(run.id, after=3).events) == ["failed"]


def test_what_cannot_be_done_in_the_background_is_refused(cluster):
    worker = cluster.worker()
    unsupported, invalid = (400, "unsupported_parameter"), (400, "invalid_value")
    assert Call({"input": "hi", "background": True}).error["code"] == "unsupported_parameter"
    assert worker.post(background=True, store=False).refusal == invalid
    body = {"input": "hi", "model": "m", "background": True}
    assert worker.send("POST", "/compact", body).refusal == unsupported
    (session := worker.session()).receive_message(json.dumps(body | {"type": "response.create"}), 0)
    assert json.loads(*session.messages_to_send())["error"]["param"] == "background"
    plain = worker.turn()
    assert (worker.follow(plain).refusal, worker.cancel(plain).refusal) == (unsupported, invalid)
    assert worker.follow(worker.post(background=True).id, "x").refusal == invalid


def test_max_user_runs_counts_a_response_until_it_ends(pair):
    worker, _ = pair(max_user_runs=2)
    first, _ = worker.post(background=True), worker.post(background=True)
    assert worker.post(background=True).refusal == (429, "max_user_runs")
    assert worker.post("bob", background=True).status == 200
    first.answer("ok")
    assert [worker.post(background=True).status for _ in "ab"] == [200, 429]


def test_a_shutdown_ends_a_local_stream_with_the_failure_and_cuts_any_other(cluster):
    a, b = cluster.worker(), cluster.worker()
    run = a.post(background=True, stream=True).add("so far")
    remote = b.follow(run.id)
    cluster.wait(0.5)
    for machine in (remote.exchange, run.exchange, run.reply):
        machine.shut_down(cluster.now)
    assert (remote.ended, types(remote.events)[-1]) == (True, "output_text.delta")
    assert types(read_to_end(run)[-2:]) == ["error", "failed"]
    resumed = b.follow(run.id, remote.events[-1]["sequence_number"])
    assert remote.events + resumed.events == run.events


# The lease, and a store that fails


def test_a_live_worker_keeps_its_lease(cluster):
    a, b = cluster.worker(background_lease=2), cluster.worker()
    run = a.post(background=True)
    cluster.wait(7)
    assert b.get(run.id).json["status"] == "in_progress"
    assert b.get(run.answer("ok").id).json["status"] == "completed"


def test_a_dead_workers_response_has_failed_within_30_seconds(cluster, shared_data):
    a, b = cluster.worker(), cluster.worker()
    run = a.post(background=True).add("so far")
    cluster.wait(0.3)
    a.kill()
    cluster.wait(19)
    stream = b.follow(run.id)
    assert b.get(run.id).json["status"] == "in_progress"
    cluster.wait(2)
    validate(shared_data, last := stream.events[-1])
    assert types(stream.events[-2:]) == ["output_text.delta", "failed"]
    assert last["response"] == b.get(run.id).json == b.cancel(run.id).json
    assert last["response"]["error"]["code"] == "worker_lost"
    assert b.follow(run.id).events == stream.events


@pytest.mark.parametrize("finishes", [False, True])
def test_a_response_that_was_reported_as_failed_stays_so_when_its_worker_wakes(cluster, finishes):
    a, b = cluster.worker(background_lease=2), cluster.worker()
    run = a.post(background=True, stream=True)
    asleep = a.kill()
    cluster.wait(3)
    assert b.get(run.id).json["status"] == a.get(run.id).json["status"] == "failed"
    a.machines += asleep
    if finishes:
        run.answer("ok")
    assert read_to_end(run)[-1]["response"]["store"] is False
    assert outcomes(a) == ["completed" if finishes else "worker_lost"]
    assert {worker.get(run.id).json["error"]["code"] for worker in (a, b)} == {"worker_lost"}


def test_a_worker_does_not_take_the_lease_from_itself(cluster):
    worker = cluster.worker(background_lease=2)
    run, worker.database.failing = worker.post(background=True), ["renew"]
    cluster.wait(3)
    assert worker.get(run.id).json["status"] == "in_progress"
    assert worker.get(run.answer("ok").id).json["status"] == "completed"


def test_the_events_that_a_failing_store_has_missed_are_copied_later(cluster):
    a, b = cluster.worker(), cluster.worker()
    run = a.post(background=True, stream=True)
    stream, a.database.failing = b.follow(run.id), ["renew", "find"]
    for text in "abc":
        run.add(text).cluster.wait(0.5)
    assert a.log == ["background responses cannot be updated: the disk is on fire"]
    assert a.get(run.id).json["status"] == "in_progress"
    a.database.failing = []
    cluster.wait(0.5)
    assert stream.events == run.events


def test_a_copy_that_hangs_does_not_cost_the_lease(cluster):
    a, b = cluster.worker(store_timeout=1, background_lease=3), cluster.worker()
    run, a.stalled = a.post(background=True, stream=True), True
    run.add("a").cluster.wait(0.5)
    (hung,), a.jobs, a.stalled = a.jobs, [], False
    cluster.wait(4)
    hung.run()
    run.add("b").cluster.wait(0.5)
    assert b.follow(run.id).events == run.events


def test_all_runs_of_a_worker_share_each_copy(cluster):
    worker = cluster.worker()
    for _ in range(5):
        worker.post(background=True)
    cluster.wait(1.1)
    assert worker.database.calls.count("renew") == 5


@pytest.mark.parametrize(("outage", "stored"), [(2, True), (5, False)])
def test_the_end_is_stored_again_for_as_long_as_a_lease_lasts(cluster, outage, stored):
    a, b = cluster.worker(background_lease=3), cluster.worker()
    run, a.database.failing = a.post(background=True, stream=True), ["keep"]
    run.answer("ok").cluster.wait(outage)
    a.database.failing = []
    cluster.wait(3)
    last = run.events[-1]["response"]
    assert (last["status"], last["store"]) == ("completed", stored)
    assert b.get(run.id).json["status"] == ("completed" if stored else "failed")


def test_a_response_that_ends_while_it_is_read_is_found(cluster):
    a, b = cluster.worker(), cluster.worker()
    run, a.stalled = a.post(background=True), True
    run.answer("ok")
    b.database.before["follow"] = a.jobs.pop().run
    assert b.get(run.id).json["status"] == "completed"


def test_a_response_can_be_continued_on_its_worker_as_soon_as_any_has_shown_its_end(cluster):
    a, b = cluster.worker(), cluster.worker()
    run, a.stalled = a.post(background=True), True
    run.answer("ok")
    a.kill()  # The run has yet to learn that its end is stored.
    a.stalled = False
    assert b.get(run.id).json["status"] == "completed"
    assert a.post(previous_response_id=run.id).said == ["hi", "ok", "hi"]


def test_a_stream_stops_without_an_end_if_the_store_fails(cluster):
    a, b = cluster.worker(), cluster.worker()
    run = a.post(background=True)
    stream = b.follow(run.id)
    cluster.wait(0.5)
    b.database.failing = ["find"]
    cluster.wait(0.5)
    assert (stream.ended, types(stream.events)[-1]) == (True, "in_progress")
    assert b.follow(run.id, 2).refusal == (503, "store_unavailable")
