"""A request can be followed from its client to the model, the record and the upstream."""

import logging

import pytest

from jac_bindings.models import Upstream, echo
from jac_proto import LocalProtocolError, ModelError, TurnError
from jac_proto.responses import RetryPolicy, StatusError
from tests.bindings.support import KEY

TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
both_transports = pytest.mark.parametrize("websocket", [False, True])


class Watched:
    def __init__(self):
        self.requests, self.records = [], []

    def __call__(self, request):
        self.requests.append(request)
        if request.message.text == "fail":
            raise ModelError("no", status=400)
        yield "yes"

    def serve(self, rt):
        return rt.serve(self, port=0, keys=KEY, on_record=self.records.append)


@both_transports
async def test_a_response_its_error_the_model_and_the_record_share_an_id(rt, websocket):
    model, seen = Watched(), []
    async with (
        model.serve(rt) as server,
        rt.Responses(server.url, api_key=KEY, websocket=websocket) as client,
    ):
        for given in ("mine_1.a-b", "not valid", "x" * 65, None):
            headers = {"X-Request-Id": given} if given else {}
            seen.append((await client.create(input="hi", extra_headers=headers)).request_id)
        with pytest.raises(StatusError) as failure:
            await client.create(input="fail")
        seen.append(failure.value.request_id)
    assert seen[0] == "mine_1.a-b" and all(each.startswith("req_") for each in seen[1:])
    assert len(set(seen)) == 5
    assert [request.request_id for request in model.requests] == seen
    assert [record.request_id for record in model.records if record.kind == "response"] == seen


@both_transports
@pytest.mark.parametrize("key", [KEY, "a-wrong-key"])
async def test_a_refusal_has_an_id_too(rt, websocket, key):
    model = Watched()
    async with (
        model.serve(rt) as server,
        rt.Responses(server.url, api_key=key, websocket=websocket) as client,
    ):
        with pytest.raises(StatusError) as failure:
            await client.create(input="hi", temperature="hot")
    assert [record.request_id for record in model.records] == [failure.value.request_id]
    assert failure.value.request_id


async def test_ids_force_no_new_websocket_and_keep_the_callers_metadata(rt):
    model = Watched()
    async with (
        model.serve(rt) as server,
        rt.Responses(server.url, api_key=KEY, websocket=True) as client,
    ):
        first = await client.create(input="a", store=False, extra_headers={"x-request-id": "1"})
        # Only the first connection knows a response that was not stored.
        await client.create(
            input="b",
            previous_response_id=first.id,
            client_metadata={"mine": "kept"},
            extra_headers={"x-request-id": "2", "traceparent": TRACE},
        )
    one, two = model.requests
    assert "client_metadata" not in one.raw and "x-request-id" not in two.headers
    assert (two.request_id, two.traceparent) == ("2", TRACE)
    assert two.raw["client_metadata"] == {"mine": "kept"}


async def test_a_turn_its_error_the_model_and_the_record_share_an_id(rt):
    model = Watched()
    async with model.serve(rt) as server, rt.connect(server.url, api_key=KEY) as session:
        with pytest.raises(LocalProtocolError, match="request id"):
            session.ask("hi", request_id="not valid")
        seen = [(await session.ask("hi", request_id="mine").result()).request_id]
        with pytest.raises(TurnError) as failure:
            await session.ask("fail").result()
        seen += [failure.value.request_id, (await session.compact()).request_id]
    assert seen[0] == "mine" and len(set(seen)) == 3 and all(seen)
    assert [request.request_id for request in model.requests] == seen
    assert [record.request_id for record in model.records] == seen


@both_transports
@pytest.mark.parametrize(
    ("given", "passed"),
    [(TRACE, TRACE), ("00-my-secret-01", None), (f"01{TRACE[2:]}-any-text", TRACE)],
)
async def test_only_a_valid_traceparent_passes_the_gateway(rt, websocket, given, passed):
    model = Watched()
    async with (
        model.serve(rt) as far,
        rt.serve(Upstream(far.url, "m", KEY), port=0, keys=KEY) as near,
        rt.Responses(near.url, api_key=KEY, websocket=websocket) as client,
    ):
        await client.create(input="hi", extra_headers={"traceparent": given, "x-request-id": "1"})
    (request,) = model.requests
    assert request.headers.get("traceparent") == request.traceparent == passed
    assert request.request_id != "1" and "client_metadata" not in request.raw


async def test_a_retry_is_logged(rt, caplog):
    failures = [ModelError("busy", status=503)]

    def model(request):
        if failures:
            raise failures.pop()
        return echo(request)

    caplog.set_level(logging.INFO, "jac_proto")
    async with (
        rt.serve(model, port=0, keys=KEY) as server,
        rt.Responses(server.url, api_key=KEY, retry=RetryPolicy(first_wait=0.01)) as client,
    ):
        assert (await client.create(input="hi")).text == "hi"
    (line,) = [each.message for each in caplog.records if each.name == "jac_proto"]
    assert "busy" in line and "trying again" in line
