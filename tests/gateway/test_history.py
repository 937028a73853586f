"""What goes upstream of the responses that the gateway has given before."""

import attrs
import pytest

from jac_proto.model import Thinking
from tests.gateway.support import THOUGHT, Served, answered, request_for, saying, upstream_body
from tests.responses.server.support import Call
from tests.responses.support import call, said

AGAIN = {"role": "user", "content": "again"}
RAN = {"type": "code_interpreter_call", "id": "ci_1", "status": "completed", "code": "1"}
RAN |= {"container_id": "cntr_1", "x": 1}


def after(response, *items):
    return {"input": list(items or [AGAIN]), "previous_response_id": response["id"]}


def test_a_chain_goes_on_after_a_code_interpreter_call():
    served = Served(allow=["code_interpreter"])
    response = served.post({"input": "hi"}, answered(RAN, said("2"))).json
    for _ in range(3):
        response = served.post(after(response)).json
        assert served.sent["input"][1] == RAN


def test_a_client_that_resends_our_container_still_needs_it_allowed():
    served = Served(allow=["code_interpreter"])
    response = served.post({"input": "hi"}, answered(RAN)).json
    assert served.post(after(response, AGAIN, RAN)).error["param"] == "input[1].container_id"


def test_history_stays_unjudged_when_a_wrapping_model_replaces_the_json():
    def adding(item):
        return lambda request: attrs.evolve(request, raw={"input": [*request.raw["input"], item]})

    served = Served(allow=["code_interpreter"])
    response = served.post({"input": "hi"}, answered(RAN)).json
    served.wrap = adding(said("more"))
    served.post(after(response))
    assert served.sent["input"][1:] == [RAN, AGAIN, said("more")]
    served.wrap = adding(RAN | {"container_id": "cntr_2"})
    assert served.post(after(response)).error["param"] == "input[3].container_id"


@pytest.mark.parametrize(
    "part",
    [
        {"type": "input_file", "file_id": "f"},
        {"type": "input_file", "file_url": "http://a.example"},
    ],
)
def test_a_clients_input_is_judged_even_if_it_was_stored_without_going_upstream(part):
    served = Served()
    stored = Call(saying(part), served.site).answer(said("a")).json
    for _ in range(2):
        assert served.post(after(stored)).error["code"] == "not_allowed"
    assert not served.attempts


def test_what_one_gateway_has_allowed_is_judged_again_by_another():
    lax, strict = Served(allow=["file_id"]), Served()
    strict.site = lax.site
    response = lax.post(saying({"type": "input_file", "file_id": "f"})).json
    assert [each.post(after(response)).status for each in (lax, strict)] == [200, 400]


@pytest.mark.parametrize("way", ["resent", "chained"])
def test_an_id_that_we_made_up_or_that_repeats_a_call_id_never_goes_upstream(way):
    served = Served()
    nameless = {name: value for name, value in THOUGHT.items() if name != "id"}
    calls = [
        call("f", "{}", "c1"),
        call("f", "{}", "c2", id="c2"),
        call("f", "{}", "c3", id="fc_3"),
    ]
    response = served.post({"input": "hi"}, answered(nameless, said("a"), *calls)).json
    assert all(item["id"] for item in response["output"])
    served.post(after(response) if way == "chained" else {"input": [AGAIN, *response["output"]]})
    assert [item.get("id") for item in served.sent["input"][1:6]] == [*[None] * 4, "fc_3"]


def test_the_reasoning_of_a_plain_model_does_not_go_upstream():
    body = {"input": "hi", "reasoning": {}, "include": ["reasoning.encrypted_content"]}
    thought, answer = Call(body).answer(Thinking("hm"), "a").json["output"]
    assert thought["encrypted_content"]
    del answer["id"]
    assert upstream_body(request_for({"input": [thought, answer]}))["input"] == [answer]
