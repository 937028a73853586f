import pytest
from jwcrypto import jwk

from jac_proto import uai
from jac_proto.errors import LocalProtocolError
from tests.uai.support import ALPHA, BETA, NOW, SAMPLES, changed, found, request, resealed


class Call:
    """One POST, up to where the server has to answer."""

    def __init__(self, binding=None, signed=False, requester=None, **options):
        ours, theirs = (
            uai.Key(jwk.JWK.generate(kty="EC", crv="P-256").export()) if signed else None
            for _ in range(2)
        )
        alpha = uai.Endpoint(ALPHA, keys={"beta": theirs} if signed else None)
        self.beta = uai.Endpoint(BETA, keys={"alpha": ours} if signed else None)
        self.client = uai.HttpClient(alpha, binding=binding, key=ours)
        self.server = uai.HttpServer(self.beta, key=theirs)
        self.request = request(**options)
        self.exchange, self.post = self.client.post(self.request, NOW)
        self.headers = {name.title(): value for name, value in self.post.headers.items()}
        self.received = self.server.receive(self.headers, self.post.body, NOW, requester=requester)

    def answer(self, reply, now=NOW):
        return self.server.answer(self.received.exchange, reply, self.headers, now)

    def take(self, response):
        return self.client.receive(self.exchange, *response_parts(response), NOW)


def response_parts(response):
    return response.status, response.headers, response.body


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("binding", uai.DEFAULT_REGISTRY.bindings)
def test_a_result_comes_with_200_in_the_form_that_was_asked_for(binding, signed):
    call = Call(binding, signed, mode="sync")
    reply = BETA.result(call.request, {"age": 5}, NOW)
    response, chosen = call.answer(reply), uai.DEFAULT_REGISTRY.bindings[binding]
    assert (response.status, response.headers["content-type"]) == (200, chosen.media_type)
    assert response.body == uai.encode(reply, chosen.form)
    assert call.take(response).report.level == ("signed" if signed else "sealed")
    assert call.exchange.state == "completed"


def test_a_task_gives_202_and_a_status_url_until_it_ends():
    call = Call()
    response = call.answer(
        resealed(BETA.accept(call.request, NOW), {"delivery.task_ref": "a/\r石"})
    )
    path = call.client.status_path(response.headers)
    assert (response.status, path) == (202, "/uai/tasks/a%2F%0D%E7%9F%B3")
    assert call.take(response).exchange.state == "accepted"
    assert call.take(call.server.poll(path, {}, NOW)) is None
    for state, status, seen in ("running", 202, "working"), ("completed", 200, "completed"):
        call.beta.send(BETA.status(call.received.exchange.last, state, NOW), NOW)
        response = call.server.poll(path + "?t=1", {}, NOW)
        assert (response.status, call.take(response).exchange.state) == (status, seen)


def test_an_error_comes_with_its_registered_status():
    call = Call()
    response = call.answer(BETA.error(call.request, "unsupported_intent", "no", NOW))
    assert (response.status, call.take(response).exchange.state) == (422, "failed")


def test_an_answer_that_is_ready_after_the_request_expired_becomes_410():
    call = Call(expires_in=1)
    response = call.answer(BETA.result(call.request, {}, NOW + 1), NOW + 1)
    assert (response.status, call.take(response).packet.body.code) == (410, "expired")


def test_a_refused_request_fails_its_exchange_with_the_issues():
    call = Call(target=uai.Party("service", "gamma"))
    assert call.received.status == 421
    assert uai.parse(call.received.body).body.errors[0].path == "$.target.id"


def test_a_replayed_post_gets_409_and_does_not_end_the_exchange():
    call = Call()
    response = call.server.receive(call.headers, call.post.body, NOW)
    assert (response.status, call.take(response).code) == (409, "replayed")
    assert not call.exchange.done


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("since", [[], ["running"], ["running", "completed"]])
def test_a_requester_who_lost_the_202_gets_it_again_and_can_poll(signed, since):
    call = Call(signed=signed, requester="ann")
    lost = call.answer(BETA.accept(call.request, NOW))
    for state in since:
        call.beta.send(BETA.status(call.received.exchange.last, state, NOW), NOW)
    exchange, post = call.client.post(call.request, NOW)
    again = call.server.receive(post.headers, post.body, NOW, requester="ann")
    assert (again.status, again.body) == (202, lost.body)
    assert again.headers["location"] == lost.headers["location"]
    assert call.take(again).exchange is exchange is call.exchange
    call.take(call.server.poll(again.headers["location"], {}, NOW))
    assert exchange.last == call.received.exchange.last


@pytest.mark.parametrize(
    ("first", "second"), [("ann", "bob"), ("ann", None), (None, "ann"), (None, None), ("", "")]
)
def test_anyone_else_who_repeats_a_signed_request_learns_nothing(first, second):
    call = Call(signed=True, requester=first)
    call.answer(BETA.accept(call.request, NOW))
    response = call.server.receive(call.headers, call.post.body, NOW, requester=second)
    assert response.status == 409
    assert call.received.exchange.task_ref not in repr(response)


def test_another_request_under_the_same_id_is_not_taken_for_a_repeat():
    call = Call(requester="ann")
    call.answer(BETA.accept(call.request, NOW))
    other = resealed(call.request, {"body.intent": "delete"})
    assert call.server.receive({}, uai.encode(other), NOW, requester="ann").status == 409
    with pytest.raises(LocalProtocolError, match="already used"):
        call.client.post(other, NOW)


def test_a_repeat_that_comes_before_the_acceptance_gets_409():
    call = Call(requester="ann")
    assert call.server.receive({}, call.post.body, NOW, requester="ann").status == 409


@pytest.mark.parametrize("requester", [True, False, 7, b"ann"])
def test_a_requester_that_is_no_name_is_an_error(requester):
    with pytest.raises(TypeError, match="user's name"):
        Call(requester=requester)


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"<html>", 400),
        (uai.encode(changed(request(), {"body.intent": "delete"})), 400),
        (uai.encode(resealed(request(), {"conversation.sequence": 2**53 - 1})), 409),
        (uai.encode(ALPHA.result(request(BETA, ALPHA.party), {}, NOW)), 404),
    ],
    ids=["not json", "changed", "last sequence", "stray reply"],
)
def test_any_bad_post_gets_a_valid_error_packet(body, status):
    response = uai.HttpServer(uai.Endpoint(BETA)).receive({}, body, NOW)
    assert response.status == uai.parse(response.body).body.status == status
    assert found(response.body) == []


@pytest.mark.parametrize("path", ["/uai/tasks/none", "/elsewhere"])
def test_an_unknown_task_is_404(path):
    call = Call()
    response = call.server.poll(path, {}, NOW)
    assert response.status == 404
    assert "no such task" in str(call.take(response))


def test_the_client_refuses_a_proxys_page_an_echo_and_another_requests_answer():
    call = Call()
    assert "HTTP 502" in str(call.take(uai.HttpResponse(502, {}, b"<h1>Bad gateway</h1>")))
    assert call.take(uai.HttpResponse(200, {}, call.post.body)).code == "wrong_target"
    assert call.take(uai.HttpResponse(200, {}, uai.encode(SAMPLES["status"]))).code == "not_found"
    assert call.exchange.state == "requested"


@pytest.mark.parametrize(
    "location", ["https://other.example/t", "//other.example", "/\\other.example", "@other", "/a\n"]
)
def test_a_status_url_cannot_lead_to_another_server(location):
    assert uai.HttpClient.status_path({"Location": location}) is None


@pytest.mark.parametrize(
    ("accept", "media_type"),
    [
        ("*/*", "application/json"),
        ("text/html, Application/CBOR; q=0.5", "application/cbor"),
        ("application/cbor;q=0", "application/json"),
    ],
)
def test_keyed_json_is_the_answer_unless_another_form_is_accepted(accept, media_type):
    response = uai.HttpServer(uai.Endpoint(BETA)).poll("/", {"Accept": accept}, NOW)
    assert response.headers["content-type"] == media_type


def test_misuse_is_named():
    endpoint = uai.Endpoint(BETA)
    with pytest.raises(LocalProtocolError, match="there are http-keyed"):
        uai.HttpClient(endpoint, binding="smtp")
    with pytest.raises(LocalProtocolError, match="only an intent request"):
        uai.HttpClient(endpoint).post(SAMPLES["capability"], NOW)
    with pytest.raises(LocalProtocolError, match="must be a path"):
        uai.HttpServer(endpoint, task_path="tasks")
