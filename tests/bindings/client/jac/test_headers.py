"""The headers of a JAC client's upgrade reach the model, and an upstream only if allowed."""

from jac_bindings.models import Upstream
from jac_bindings.threads import connect, serve
from tests.bindings.http_support import every_server

HEADERS = {"Session-Id": "s1", "X-Team": "fossils", "X-Api-Key": "key-ann"}


def ask(port):
    with connect(f"ws://127.0.0.1:{port}", api_key="key-ann", headers=HEADERS) as session:
        assert session.ask("hi").result().text == "ok"


def noting(seen):
    def model(request):
        seen.append({n: v for n, v in request.headers.items() if n != "user-agent"})
        yield "ok"

    return model


@every_server
def test_a_model_sees_them_without_the_key(visit):
    visit(ask, noting(seen := []))
    assert seen == [{"session-id": "s1", "x-team": "fossils"}]


@every_server
def test_a_gateway_passes_on_those_that_it_allows(visit):
    with serve(noting(seen := []), port=0) as upstream:
        allow = ["session-id", "x-api-key"]
        visit(ask, Upstream(upstream.url, api_key=upstream.key, model="m", allow=allow))
    assert seen == [{"session-id": "s1"}]
