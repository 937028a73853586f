"""What requests and stored responses cost: the server's time in one piece, and its budget."""

import json
import tracemalloc

import pytest

from jac_proto._support.budget import Hold
from jac_proto.errors import ModelError
from tests.responses.server.support import Call, fetch, key_of, make_site
from tests.responses.support import call

MANY_PARTS = {"role": "user", "content": [{"type": "input_text", "text": "ab"}] * 8}
MANY = json.dumps({"input": [{"role": "user", "content": "a"}] * 10_000}).encode()


def paced(site, body):
    exchange = site.route("POST", "/v1/responses", key_of("ann"), 0)
    exchange.receive_body(body, 0)
    return exchange, exchange.end_body(0, paced=True)


def test_a_small_request_is_read_at_once():
    assert paced(make_site(), b'{"input":"hi"}')[1].request.message.text == "hi"


def test_a_large_one_is_read_in_slices_between_which_others_are_served():
    exchange, reply = paced(make_site(), MANY)
    slices = 1
    while reply is None:
        assert exchange.next_deadline() == 0
        exchange.handle_timer(0)
        reply, slices = exchange.take_work(), slices + 1
    assert slices > 10
    assert (len(reply.request.conversation), exchange.take_work()) == (10_000, None)


def test_without_pacing_the_reply_comes_from_end_body_whatever_the_size():
    assert len(Call(MANY).reply.request.conversation) == 10_000


def test_a_client_that_leaves_meanwhile_gets_no_model_and_holds_nothing():
    site = make_site()
    exchange, _ = paced(site, MANY)
    exchange.abandon()
    exchange.handle_timer(0)
    assert (exchange.next_deadline(), exchange.take_work(), site.budget.held()) == (None, None, 0)


def test_requests_count_against_their_users_share_until_they_are_answered():
    site = make_site(max_user_memory=500_000)
    body = {"input": "a" * 100_000, "store": False}
    first, second = Call(body, site), Call(body, site)
    assert (second.status, second.error["code"]) == (503, "max_user_memory")
    assert Call(body, site, "bob").reply
    assert first.answer("ok").json["status"] == "completed"
    assert Call(body, site).reply


def test_commas_cost_memory_only_where_they_separate_values():
    def status(arguments):
        made = {"type": "function_call", "call_id": "c", "name": "f"}
        body = {"input": [made | {"arguments": json.dumps({"a": arguments})}]}
        return Call(body, make_site(max_user_memory=1_000_000)).answer("ok").status

    assert (status("[]," * 20_000), status([[]] * 20_000)) == (200, 503)


@pytest.mark.parametrize(
    ("item", "field"),
    [
        (MANY_PARTS, "conversation"),
        (MANY_PARTS, "raw"),
        (call("f", json.dumps({"a": [{}] * 14})), "conversation"),
    ],
)
def test_what_a_model_has_decoded_counts_until_it_has_answered(item, field):
    site = make_site()
    asked = Call({"input": [item] * 500, "store": False}, site)
    tracemalloc.start()
    try:
        getattr(asked.reply.request, field)
        taken = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert taken < site.budget.held() < 10 * taken
    assert (asked.answer("ok").json["status"], site.budget.held()) == ("completed", 0)


def test_a_conversation_that_was_refused_is_not_read_and_charged_again():
    site = make_site(max_conversation_size=50_000)
    request = Call({"input": [call("f", json.dumps({"a": [0] * 1000}))]}, site).reply.request
    assert request.objection.code == "max_conversation_size"
    held = site.budget.held()
    with pytest.raises(ModelError, match="max_conversation_size"):
        _ = request.conversation
    assert site.budget.held() == held


def test_a_body_that_would_not_fit_is_refused_from_its_head():
    headers = [*key_of("ann"), (b"content-length", b"600000")]
    exchange = make_site(max_user_memory=500_000).route("POST", "/responses/compact", headers, 0)
    assert exchange.answer.status == 503


def test_a_short_request_pays_for_the_history_that_it_brings_back():
    site = make_site(max_user_memory=1_000_000)
    first = Call({"input": "hi"}, site).answer("a" * 200_000).json
    waiting = Call({"previous_response_id": first["id"]}, site)
    assert waiting.reply
    assert Call({"previous_response_id": first["id"]}, site).status == 503
    assert Call({"input": [{"id": first["output"][0]["id"]}]}, site).status == 503
    assert fetch(site, "GET", f"/v1/responses/{first['id']}/input_items")[0] == 503


def test_stored_responses_take_only_what_can_be_spared_and_the_oldest_gives_way():
    site = make_site(max_user_memory=1_000_000)
    responses = [Call({"input": "hi"}, site).answer("a" * 110_000).json for _ in range(6)]
    found = [fetch(site, "GET", f"/v1/responses/{response['id']}")[0] for response in responses]
    assert found == [404, 404, 200, 200, 200, 200]
    assert 400_000 < site.budget.held("ann") <= 500_000
    (busy := Hold(site.budget, "bob")).force(site.limits.max_memory * 3 // 4)
    assert Call({"input": "hi"}, site, "ann").answer("a" * 110_000).json["store"] is True
    busy.release()
    assert fetch(site, "GET", f"/v1/responses/{responses[2]['id']}")[0] == 404
    assert 400_000 < site.budget.held("ann") <= 500_000


def test_what_absent_users_stored_does_not_keep_out_the_next_once_it_has_expired():
    site = make_site(max_memory=1_000_000, stored_lifetime=100)
    others = Hold(site.budget, "others")
    others.force(580_000)
    for user, now, stored in [("ann", 0, True), ("bob", 99, False), ("bob", 100, True)]:
        assert Call({"input": "hi"}, site, user, now).answer("a" * 40_000).json["store"] is stored


def test_a_fetched_response_counts_until_its_client_has_read_it():
    site = make_site(max_user_memory=1_000_000)
    path = "/v1/responses/" + Call({"input": "hi"}, site).answer("a" * 200_000).json["id"]
    unread = [site.route("GET", path, key_of("ann"), 0) for _ in range(4)]
    for exchange in unread:
        exchange.end_body(0)
    assert [exchange.answer.status for exchange in unread] == [200, 200, 200, 503]
    unread[0].take(10**6)
    assert fetch(site, "GET", path)[0] == 200
