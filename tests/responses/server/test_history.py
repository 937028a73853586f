import gc
import tracemalloc

import pytest

from jac_proto.model import Finish, Memo, Message, Thinking, ToolCall, ToolResult
from tests.responses.server.support import Call, make_site


def turn(site, text, previous=None, user="ann", now=0, **fields):
    body = {"input": text, "previous_response_id": previous, **fields}
    return Call(body, site, user, now).answer("ok").json


def known(site, response, user="ann", now=0):
    call = Call({"previous_response_id": response["id"]}, site, user, now)
    assert call.reply or call.error["code"] == "previous_response_not_found"
    return call.reply is not None


def test_context_is_the_earlier_input_then_its_output_then_the_new_input():
    site = make_site()
    outputs = [Memo({"k": 1}), "let me see", ToolCall("f", {}, "c1")]
    first = Call({"input": "one", "instructions": "be brief"}, site).answer(*outputs).json
    result = {"type": "function_call_output", "call_id": "c1", "output": "3"}
    second = turn(site, [result], first["id"])
    request = Call({"input": "two", "previous_response_id": second["id"]}, site).reply.request
    assert request.conversation == (
        Message("user", ("one",)),
        Memo({"k": 1}),
        Message("assistant", ("let me see",)),
        ToolCall("f", {}, "c1"),
        ToolResult("c1", "3"),
        Message("assistant", ("ok",)),
        Message("user", ("two",)),
    )
    assert request.instructions is None
    assert second["previous_response_id"] == first["id"]


@pytest.mark.parametrize("reason", ["stop", "length"])
def test_memos_keep_their_places_among_calls_that_were_held(reason):
    site, memos = make_site(), [Memo({"n": n}) for n in range(3)]
    one, two = ToolCall("f", {}, "c1"), ToolCall("f", {}, "c2")
    outputs = [memos[0], "a", one, memos[1], "b", two, memos[2], Finish(reason)]
    first = Call({"input": "one"}, site).answer(*outputs).json
    request = Call({"previous_response_id": first["id"]}, site).reply.request
    rest = [one, memos[1], two, memos[2]] if reason == "stop" else memos[1:]
    assert request.conversation[1:] == (memos[0], Message("assistant", ("ab",)), *rest)


def test_two_branches_of_a_conversation_do_not_see_each_other():
    site = make_site()
    root = turn(site, "root")["id"]
    turn(site, "left", root)
    request = Call({"input": "right", "previous_response_id": root}, site).reply.request
    assert [message.text for message in request.conversation] == ["root", "ok", "right"]


def test_an_item_can_be_named_by_its_id():
    site = make_site()
    first = Call({"input": "one", "reasoning": {}}, site).answer(Thinking("hm"), "two").json
    body = {"input": [{"type": "item_reference", "id": item["id"]} for item in first["output"]]}
    assert Call(body, site).reply.request.conversation == (Message("assistant", ("two",)),)
    assert Call(body, site, "bob").error["param"] == "input[1].id"


def test_references_are_refused_as_soon_as_they_outgrow_a_conversation():
    """Weighing them all first takes as long as a large call times their number."""
    site = make_site(max_conversation_size=10_000)
    first = Call({"input": "one"}, site).answer(ToolCall("f", {"a": "x" * 4000})).json
    reference = {"id": first["output"][0]["id"]}
    assert Call({"input": [reference] * 2}, site).reply
    error = Call({"input": [*[reference] * 3, "never read"]}, site).error
    assert error["code"] == "max_conversation_size"


def test_a_response_is_private_to_its_user():
    site = make_site()
    turn(site, "mine", user="bob")
    response = turn(site, "secret")
    assert known(site, response)
    assert not known(site, response, "bob")


def test_store_false_keeps_nothing():
    site = make_site()
    response = turn(site, "a", store=False)
    assert response["store"] is False
    assert not known(site, response)


def test_a_failed_response_is_not_kept():
    site = make_site()
    call = Call({"input": "a", "stream": True}, site)
    call.reply.fail("no", 0)
    assert not known(site, call.events[-1]["response"])


def test_a_response_expires():
    site = make_site(stored_lifetime=100)
    response = turn(site, "a")
    assert known(site, response, now=99.9)
    assert not known(site, response, now=100)


def test_the_oldest_goes_first_and_only_for_that_user():
    site = make_site(max_stored_size=250_000)
    bobs = turn(site, "b" * 100_000, user="bob")
    anns = [turn(site, "a" * 100_000) for _ in range(3)]
    assert [known(site, response) for response in anns] == [False, True, True]
    assert known(site, bobs, "bob")


def test_turns_share_their_history_and_keep_it_alive():
    site = make_site(max_stored_size=450_000)
    last = first = turn(site, "a" * 100_000)
    other = turn(site, "b" * 100_000)
    for _ in range(10):
        last = turn(site, "more", last["id"])
    assert known(site, other)
    turn(site, "c" * 250_000)
    assert [known(site, response) for response in (first, last, other)] == [True, True, False]


def test_a_conversation_too_large_to_keep_says_so_and_evicts_nothing():
    site = make_site(max_stored_size=5000)
    small, large = turn(site, "a"), turn(site, "a" * 5000)
    assert (small["store"], large["store"]) == (True, False)
    assert (known(site, small), known(site, large)) == (True, False)


def test_a_conversation_that_never_ends_is_refused_by_name():
    site = make_site(max_conversation_size=10_000)
    first = turn(site, "a" * 5000)
    call = Call({"input": "a" * 5000, "previous_response_id": first["id"]}, site)
    assert call.error["code"] == "max_conversation_size"


def test_memory_stays_near_the_limit_and_an_absent_users_is_given_back():
    site = make_site(max_stored_size=500_000, stored_lifetime=100)
    arguments = '{"a":[' + ",".join(["{}"] * 500) + "]}"
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": arguments}
    # Coverage takes memory for each line that it sees first, so the lines are run once before.
    warm = make_site(stored_lifetime=100)
    turn(warm, [call, {"role": "user", "content": "ab"}])
    turn(warm, "hello", user="bob", now=100)
    tracemalloc.start()
    try:
        for _ in range(50):
            turn(site, [call, *[{"role": "user", "content": "ab"}] * 100])
        gc.collect()
        assert 50_000 < tracemalloc.get_traced_memory()[0] < 600_000
        turn(site, "hello", user="bob", now=100)
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 30_000
    finally:
        tracemalloc.stop()


def test_a_model_may_reuse_the_arguments_that_it_has_yielded():
    site, arguments = make_site(), {"n": [1]}
    first = Call({"input": "one"}, site).answer(ToolCall("f", arguments, "c1")).json
    arguments["n"].append(2)
    request = Call({"input": "two", "previous_response_id": first["id"]}, site).reply.request
    assert request.conversation[1] == ToolCall("f", {"n": [1]}, "c1")
