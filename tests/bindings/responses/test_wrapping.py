"""The built-in models are ordinary callables, inside a plain model or an async one."""

import contextlib
import gc
import select

import attrs
import pytest

from jac_bindings.models import Upstream, echo
from jac_proto.errors import LocalProtocolError, ModelError
from jac_proto.model import Message, ModelRequest, Usage
from jac_proto.responses import RetryPolicy, TextDelta
from tests.bindings.scripted import Scripted
from tests.bindings.support import talk
from tests.responses.gateway.support import THOUGHT
from tests.responses.support import SSE_HEAD, answer, chunk, completed, delta, plain, said, streamed

HELLO = ModelRequest(user="ann", conversation=(Message("user", ("hello there",)),), depth=0)


def in_plain(*models):
    def model(request):
        for inner in models:
            with contextlib.suppress(Exception):
                return (yield from inner(request))

    return model


def in_async(*models):
    async def model(request):
        for inner in models:
            with contextlib.suppress(Exception):
                async for output in inner(request):
                    yield output
                return

    return model


def returned(*models):
    return lambda request: models[0](request)


@pytest.fixture(params=[in_plain, in_async, returned], ids=lambda wrap: wrap.__name__)
def wrap(request, rt):
    if rt.blocking and request.param is in_async:
        pytest.skip("threads run no async model")
    return request.param


def upstream(server):
    return Upstream(server.url, "m", retry=RetryPolicy(retries=0))


async def test_echo_can_be_wrapped(rt, wrap):
    async with talk(rt, wrap(echo)) as session:
        assert (await session.ask("one two").result()).text == "one two"


async def test_a_wrapped_upstream_loses_nothing_and_keeps_its_connection(rt, wrap):
    with Scripted(streamed(delta("hi"), completed(THOUGHT, said("hi")))) as behind:
        async with (
            rt.serve(wrap(upstream(behind))) as front,
            rt.Responses(front.url, api_key=front.key) as client,
            rt.connect(front.ws_url, api_key=front.key) as session,
        ):
            assert (await client.create(input="q", top_k=3)).output[0] == THOUGHT
            assert [(await session.ask("q").result()).text for _ in range(2)] == ["hi", "hi"]
        await rt.until(lambda: not behind.open)
    assert (behind.requests[0]["top_k"], behind.requests[2]["input"][1]) == (3, THOUGHT)
    assert behind.accepted == 1


@pytest.mark.parametrize("step", [b"", SSE_HEAD + chunk(delta("and on"))], ids=["head", "stream"])
async def test_cancelling_reaches_a_silent_upstream_and_is_no_failure(rt, wrap, step):
    with Scripted(step) as behind, Scripted(answer("spare")) as spare:
        async with talk(rt, wrap(upstream(behind), upstream(spare))) as session:
            turn = session.ask("go")
            await rt.until(lambda: behind.requests)
            turn.cancel()
            assert (await turn.result()).finish_reason == "cancelled"
            await rt.until(lambda: not behind.open)
    assert not spare.requests


async def test_cancelling_reaches_an_upstream_that_never_pauses(rt, wrap):
    def endless(sock, request):
        sock.sendall(SSE_HEAD)
        while not select.select([sock], [sock], [])[0]:  # All that can come is the end.
            sock.sendall(chunk(delta("on ")) * 20)

    with Scripted(endless) as behind:
        async with talk(rt, wrap(upstream(behind))) as session:
            turn = session.ask("go")
            async for _ in turn:
                turn.cancel()
            await rt.until(lambda: not behind.open)


async def test_a_failure_can_be_caught_for_a_fallback(rt, wrap):
    if wrap is returned:
        pytest.skip("it catches nothing")
    with Scripted(plain(503, b"")) as behind, Scripted(answer("spare")) as spare:
        async with talk(rt, wrap(upstream(behind), upstream(spare))) as session:
            result = await session.ask("q").result()
    assert (result.text, result.usage) == ("spare", Usage(12, 356))


async def test_a_change_to_the_request_reaches_the_upstream(rt):
    with Scripted(answer("ok")) as behind:
        inner = upstream(behind)
        async with (
            rt.serve(lambda request: inner(attrs.evolve(request, instructions="Brief."))) as front,
            rt.Responses(front.url, api_key=front.key) as client,
        ):
            await client.create(input="q", instructions="Long.")
    assert behind.requests[0]["instructions"] == "Brief."


async def test_an_upstream_that_is_made_for_one_request_closes_when_it_is_dropped(rt):
    with Scripted(answer("ok")) as behind:
        async with talk(rt, lambda request: upstream(behind)(request)) as session:
            await session.ask("q").result()
            await rt.until(lambda: gc.collect() is None or not behind.open)


async def test_they_can_be_called_outside_a_server(rt):
    with Scripted(answer("hi"), plain(429, b"")) as behind:
        model = upstream(behind)
        if rt.blocking:
            outputs, first = list(model(HELLO)), next(words := echo(HELLO))
            words.close()
        else:
            outputs, first = (
                [each async for each in model(HELLO)],
                await anext(words := echo(HELLO)),
            )
            await words.aclose()
        assert [each.delta for each in outputs if isinstance(each, TextDelta)] == ["hi"]
        assert first == Usage(2)
        with pytest.raises(ModelError) as caught:
            list(model(attrs.evolve(HELLO, raw={"input": "hi"})))
        assert caught.value.status == 429
        await rt.until(lambda: not behind.open)


async def test_a_plain_loop_inside_an_async_model_is_refused_rather_than_left_to_hang(rt):
    if rt.blocking:
        pytest.skip("threads run no async model")

    async def model(request):
        with pytest.raises(LocalProtocolError, match="async for"):
            list(echo(request))
        yield "refused"

    async with talk(rt, model) as session:
        assert (await session.ask("q").result()).text == "refused"
