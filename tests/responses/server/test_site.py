import json

import pytest

from jac_proto.responses.server import Site
from tests.responses.server.support import fetch, key_of, make_site

ANN = key_of("ann")


def answered(method, target, headers=ANN):
    exchange = make_site(max_body_size=100).route(method, target, headers, 0)
    answer = exchange.answer
    return answer.status, dict(answer.headers), json.loads(exchange.take(10_000))


@pytest.mark.parametrize(
    "target", ["/v1/responses", "/responses", "/ai/v1/responses/?a=/b", "http://h/v1/responses"]
)
def test_a_route_is_found_under_any_prefix(target):
    exchange = make_site().route("POST", target, ANN, 0)
    exchange.receive_body(b'{"input":"hi"}', 0)
    assert exchange.end_body(0).request.user == "ann"


@pytest.mark.parametrize("headers", [[], key_of("eve"), ANN + key_of("bob")])
@pytest.mark.parametrize(
    ("method", "target"),
    [("POST", "/v1/responses"), ("GET", "/v1/models"), ("GET", "/"), ("GET", "/models?/health")],
)
def test_a_bad_key_is_refused_from_the_head_alone(method, target, headers):
    status, fields, body = answered(method, target, headers)
    assert (status, fields[b"www-authenticate"]) == (401, b"Bearer")
    assert body["error"]["code"] == "invalid_api_key"
    assert "key-" not in str(body)


def test_health_needs_no_key():
    assert answered("GET", "/health", [])[::2] == (200, {"status": "ok"})


def test_models_are_listed():
    model = {"id": "echo", "object": "model", "created": 1_700_000_000, "owned_by": "jac-proto"}
    assert answered("GET", "/v1/models")[2] == {"object": "list", "data": [model]}


def test_each_of_several_models_is_listed_and_found_by_its_name():
    site = Site(lambda key: "ann", lambda: 0, model_name=["fast", "org/化石 2"])
    listed = fetch(site, "GET", "/v1/models")[1]["data"]
    assert [model["id"] for model in listed] == ["fast", "org/化石 2"]
    for slash in ("/", "%2F"):
        assert fetch(site, "GET", f"/v1/models/org{slash}%E5%8C%96%E7%9F%B3%202") == (
            200,
            listed[1],
        )
    status, body = fetch(site, "GET", "/v1/models/slow")
    assert (status, body["error"]["code"]) == (404, "model_not_found")


def test_a_wrong_path_or_method_says_what_would_work():
    status, _, body = answered("POST", "/v1/chat/completions")
    assert (status, "/v1/responses" in body["error"]["message"]) == (404, True)
    status, fields, _ = answered("GET", "/v1/responses")
    assert (status, fields[b"allow"]) == (405, b"POST")
    assert "WebSocket" in answered("GET", "/jac/v1/session")[2]["error"]["message"]


@pytest.mark.parametrize(
    ("header", "status"),
    [
        ((b"content-length", b"101"), 413),
        ((b"content-length", b"9" * 5000), 413),
        ((b"content-encoding", b"gzip"), 415),
    ],
)
def test_a_body_that_we_would_not_read_is_refused_before_it_comes(header, status):
    assert answered("POST", "/v1/responses", [*ANN, header])[0] == status


def test_a_slow_body_is_refused_however_steadily_it_drips():
    exchange = make_site(body_timeout=60).route("POST", "/v1/responses", ANN, 10)
    exchange.receive_body(b"{", 69)
    exchange.handle_timer(69.9)
    assert (exchange.answer.status, exchange.next_deadline()) == (None, 70)
    exchange.handle_timer(70)
    exchange.receive_body(b'"input":"a"}', 70)
    assert (exchange.end_body(70), exchange.answer.status) == (None, 408)
    assert b"body_timeout" in exchange.take(1000)


def test_a_key_check_that_raises_lets_nobody_in():
    exchange = Site(lambda key: {}[key], lambda: 0).route("POST", "/v1/responses", ANN, 0)
    body = exchange.take(1000)
    assert (exchange.answer.status, json.loads(body)["error"]["code"]) == (500, "key_check_failed")
    assert b"key-ann" not in body
