import json

import pytest

from jac_proto.limits import Limits
from jac_proto.model import Memo, Message, ToolCall
from jac_proto.responses.server import Site
from jac_proto.responses.server.steps import Paced
from jac_proto.responses.server.store import ItemList
from tests.responses.server.support import Call, fetch, make_site, validate_as


def said(text, **fields):
    return {"role": "user", "content": text, **fields}


def turn(site, input, previous=None, **fields):
    body = {"input": input, "previous_response_id": previous, **fields}
    return Call(body, site).answer(Memo({"secret": 1}), "ok").json


def texts(listing):
    return [item["content"][0]["text"] for item in listing["data"]]


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_is_fetched_as_it_ended(stream):
    site = make_site()
    call = Call({"input": "hi", "stream": stream, "metadata": {"a": "化石"}}, site)
    call.answer("one", Memo({"secret": 1}), ToolCall("f"))
    response = call.events[-1]["response"] if stream else call.json
    assert fetch(site, "GET", f"/v1/responses/{response['id']}?stream=false") == (200, response)


@pytest.mark.parametrize(("method", "tail"), [("GET", ""), ("DELETE", ""), ("GET", "/input_items")])
def test_another_users_response_looks_like_one_that_never_was(method, tail):
    site = make_site(stored_lifetime=100)
    path = f"/v1/responses/{turn(site, 'mine')['id']}{tail}"
    missing = fetch(site, method, f"/v1/responses/resp_0{tail}")
    assert missing[0] == 404
    assert fetch(site, method, path, user="bob") == missing
    assert fetch(site, method, path, user="eve")[0] == 401
    assert fetch(site, method, path)[0] == 200
    expired = f"/v1/responses/{turn(site, 'mine')['id']}{tail}"
    assert fetch(site, method, expired, now=100) == missing


def test_a_deleted_response_cannot_be_reached_in_any_way_and_its_memory_is_free():
    site = make_site()
    response = turn(site, "hi")
    path = f"/v1/responses/{response['id']}"
    done = {"id": response["id"], "object": "response", "deleted": True}
    assert fetch(site, "DELETE", path) == (200, done)
    assert {fetch(site, method, path)[0] for method in ("GET", "DELETE")} == {404}
    assert Call({"previous_response_id": response["id"]}, site).status == 400
    assert Call({"input": [{"id": response["output"][0]["id"]}]}, site).status == 400
    assert site.budget.held() == 0


def test_a_deleted_response_lives_on_only_inside_those_that_continue_it():
    site = make_site()
    first = turn(site, "one")
    second = turn(site, "two", first["id"])
    fetch(site, "DELETE", f"/v1/responses/{first['id']}")
    third = turn(site, "three", second["id"])
    assert fetch(site, "GET", f"/v1/responses/{first['id']}")[0] == 404
    assert Call({"input": [{"id": first["output"][0]["id"]}]}, site).status == 400
    assert texts(fetch(site, "GET", f"/v1/responses/{third['id']}/input_items")[1])[-1] == "one"
    for response in (second, third):
        fetch(site, "DELETE", f"/v1/responses/{response['id']}")
    assert site.budget.held() == 0


def test_the_input_is_listed_newest_first_with_its_history_and_no_memo():
    site = make_site()
    second = turn(site, "two", turn(site, "one")["id"])
    _, listing = fetch(site, "GET", f"/v1/responses/{second['id']}/input_items")
    assert texts(listing) == ["two", "ok", "one"]
    ids = [item["id"] for item in listing["data"]]
    assert (listing["first_id"], listing["last_id"], listing["has_more"]) == (ids[0], ids[2], False)


@pytest.mark.parametrize("order", ["asc", "desc"])
def test_pages_give_each_item_once_even_if_the_client_repeats_an_id(order):
    site = make_site()
    response = turn(site, [said(str(n), id="same" if n % 2 else None) for n in range(7)])
    path, seen, after = f"/v1/responses/{response['id']}/input_items?limit=3&order={order}", [], ""
    for more in (True, True, False):
        _, page = fetch(site, "GET", path + after)
        seen, after = seen + texts(page), f"&after={page['last_id']}"
        assert page["has_more"] is more
    assert seen == sorted("0123456", reverse=order == "desc")
    assert fetch(site, "GET", path + after)[1]["data"] == []


@pytest.mark.parametrize("order", ["asc", "desc"])
@pytest.mark.parametrize("repeated", ["same", "long" * 1000], ids=["short", "long"])
def test_pages_across_a_chain_give_the_same_ids_and_items_as_one_page(order, repeated):
    site, latest = make_site(), None
    for link in "abc":
        latest = turn(site, [said(link, id=repeated), said(link.upper())], latest)["id"]
    path, seen, after = f"/v1/responses/{latest}/input_items?order={order}", [], ""
    for _ in range(4):
        _, page = fetch(site, "GET", f"{path}&limit=2{after}")
        seen, after = seen + page["data"], f"&after={page['last_id']}"
    _, whole = fetch(site, "GET", path)
    assert seen == whole["data"]
    step = 1 if order == "asc" else -1
    assert texts(whole)[::step] == ["a", "A", "ok", "b", "B", "ok", "c", "C"]
    assert [item["id"] == repeated for item in seen[::step]] == [True] + [False] * 7


@pytest.mark.parametrize(("item_id", "kept"), [("id", True), ("id" * 1000, False)], ids=[1, 1000])
def test_a_list_keeps_its_ids_only_if_the_store_has_counted_room_for_them(item_id, kept):
    items = ItemList([said("hi", id=item_id)], True)
    first, second = Paced(items.read_ids(), 0), Paced(items.read_ids(), 0)
    first.advance(0)
    second.advance(0)
    assert first.result == second.result == [item_id]
    assert (first.result is second.result) is kept


def test_the_last_page_of_a_long_input_is_found():
    site = make_site()
    response = turn(site, [said(str(n), id=f"m{n}") for n in range(1200)])
    _, page = fetch(site, "GET", f"/v1/responses/{response['id']}/input_items?after=m2")
    assert (texts(page), page["has_more"]) == (["1", "0"], False)


def test_listed_items_fit_the_schema_and_keep_their_unknown_fields(shared_data):
    site = make_site()
    items = [
        said([{"type": "input_image", "image_url": "data:,"}], vendor=1),
        {"role": "assistant", "content": "let me see", "phase": "commentary"},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "3"},
        {"type": "reasoning", "id": "rs_1", "summary": []},
    ]
    path = f"/v1/responses/{turn(site, items)['id']}/input_items?order=asc"
    listed = fetch(site, "GET", path)[1]["data"]
    for item in listed:
        validate_as(shared_data, "ItemField", item)
    assert (listed[0]["vendor"], listed[1]["phase"], listed[4]) == (1, "commentary", items[4])


@pytest.mark.parametrize(
    ("method", "tail", "param"),
    [
        ("GET", "?stream=true", "stream"),
        ("POST", "/cancel", "background"),
        ("GET", "/input_items?limit=0", "limit"),
        ("GET", "/input_items?limit=101", "limit"),
        ("GET", "/input_items?order=up", "order"),
        ("GET", "/input_items?after=msg_0", "after"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(method, tail, param):
    site = make_site()
    status, body = fetch(site, method, f"/v1/responses/{turn(site, 'hi')['id']}{tail}")
    assert (status, body["error"]["param"]) == (400, param)


def test_nothing_that_a_model_does_to_its_request_changes_the_history():
    site = make_site()
    call = Call({"input": [said("one")]}, site)
    call.reply.request.raw["input"][0]["content"] = "changed"
    again = Call({"previous_response_id": call.answer("ok").json["id"]}, site)
    assert again.reply.request.conversation[0] == Message("user", ("one",))


def test_a_client_cannot_send_a_memo():
    call = Call(json.dumps({"input": [[{"secret": 1}]]}).encode())
    assert (call.status, call.error["param"]) == (400, "input[0]")


def test_a_response_that_the_memory_cannot_keep_is_logged():
    lines, limits = [], Limits(max_stored_size=10_000)
    site = Site(lambda key: "ann", lambda: 0, limits=limits, on_store_error=lines.append)
    response = turn(site, "x" * 20_000)
    assert response["store"] is False
    assert [line.partition(":")[0] for line in lines] == [f"{response['id']} was not stored"]
