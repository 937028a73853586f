"""What the gateway makes of empty items and unfinished replies."""

import json

import pytest

from tests.gateway.support import Served, answered, replied, request_for, upstream_body
from tests.responses.server.support import Call

HI = {"role": "user", "content": "hi"}
TRIGGER = {"input": [HI, {"type": "compaction_trigger"}]}
EMPTY = {"type": "compaction", "encrypted_content": None}


def test_an_empty_compaction_from_the_upstream_is_replaced_by_a_summary():
    served = Served()
    client = served.post(TRIGGER, replied(200, {"output": [EMPTY]}), answered())
    assert [attempt.operation.path for attempt in served.attempts] == ["/compact", ""]
    assert json.loads(client.body)["output"][0]["encrypted_content"]


def test_an_empty_compaction_from_a_model_fails_the_request():
    client = Call(TRIGGER)
    client.add(EMPTY)
    client.reply.finish(0)
    assert json.loads(client.body)["error"]["code"] == "compaction_failed"


def test_a_reply_that_has_not_finished_is_no_answer():
    client = Served().post({"input": "hi"}, replied(200, {"status": "queued", "output": []}))
    assert client.status == 502


def test_a_call_loses_its_id_with_the_reasoning_that_a_reference_named():
    call = {"type": "function_call", "id": "fc_up", "call_id": "c", "name": "f", "arguments": "{}"}
    items = [HI, {"type": "item_reference", "id": "rs_up"}, call]
    del (expected := dict(call))["id"]
    assert upstream_body(request_for({"input": items}))["input"] == [HI, expected]


@pytest.mark.parametrize(
    "item",
    [
        {"type": "message", "role": "assistant", "content": []},
        {"type": "compaction", "encrypted_content": ""},
        {"type": "web_search_call", "action": {}},
    ],
)
def test_an_empty_item_cannot_name_a_stored_one(item):
    body = upstream_body(request_for({"input": [item | {"id": "theirs"}, HI]}))
    assert body["input"] == [item, HI]
