"""The built-in models are ordinary callables, inside a plain model or an async one."""

import contextlib
import contextvars
import gc
import select
import threading

import attrs
import pytest

from jac_bindings.models import Upstream, echo
from jac_proto.errors import JacError, LocalProtocolError, ModelError
from jac_proto.limits import Limits
from jac_proto.model import Message, ModelRequest, Usage
from jac_proto.responses import RetryPolicy, TextDelta
from tests.bindings.scripted import Scripted
from tests.bindings.support import talk
from tests.gateway.support import THOUGHT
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


@pytest.mark.parametrize("protocol", ["jac", "responses"])
async def test_a_function_that_blocks_before_it_returns_a_reply_stalls_nobody(rt, served, protocol):
    blocked, release, waits = threading.Event(), threading.Event(), []

    def model(request):
        if request.message.text == "slow":
            blocked.set()
            waits.append(release.wait(5))
        return echo(request)

    async def ask(text):
        if protocol == "jac":
            async with rt.connect(server.ws_url, api_key="key-ann") as session:
                return (await session.ask(text).result()).text
        async with rt.Responses(f"http://127.0.0.1:{server.port}", api_key="key-ann") as client:
            return (await client.create(input=text)).text

    async def overtake():
        await rt.until(blocked.is_set)
        text = await ask("quick")
        release.set()
        return text

    async with served(model, keys={"ann": "key-ann"}) as server:
        assert await rt.gather(lambda: ask("slow"), overtake) == ["slow", "quick"]
    assert waits == [True]


@pytest.mark.parametrize("inner", [lambda model: model, in_plain], ids=["returned", "generator"])
async def test_a_blocked_function_counts_as_abandoned_and_its_reply_never_starts(rt, inner):
    blocked, release, threads = threading.Event(), threading.Event(), []

    def model(request):
        threads.append(threading.current_thread())
        blocked.set()
        release.wait(10)
        return inner(upstream(behind))(request)

    with Scripted(answer("late")) as behind:
        async with (
            rt.serve(model, limits=Limits(max_user_abandoned_runs=1)) as server,
            rt.connect(server.ws_url, api_key=server.key) as session,
        ):
            turn = session.ask("go")
            await rt.until(blocked.is_set)
            turn.cancel()
            with pytest.raises(JacError, match="max_user_abandoned_runs"):
                await session.ask("again").result()
            release.set()
            await rt.until(lambda: not threads[0].is_alive())
    assert not behind.accepted


async def test_async_and_built_in_models_start_no_thread(rt, monkeypatch):
    if rt.blocking:
        pytest.skip("threads run no async model")
    started, start = [], threading.Thread.start

    def noted_start(thread):
        started.append(thread)
        start(thread)

    with Scripted(answer("hi")) as behind:
        for model in (echo, in_async(echo), upstream(behind)):
            async with talk(rt, model) as session:
                await session.ask("hi").result()  # This opens the connection to the upstream.
                with monkeypatch.context() as patch:
                    patch.setattr(threading.Thread, "start", noted_start)
                    assert (await session.ask("hi").result()).text == "hi"
    assert not started


async def test_a_returned_reply_sees_the_context_variables_that_its_function_set(rt):
    tenant, seen = contextvars.ContextVar("tenant", default=None), []

    def model(request):
        tenant.set("ann")
        return inner(request)

    with Scripted(answer("hi")) as behind:
        inner = Upstream(behind.url, "m", api_key=lambda: seen.append(tenant.get()) or "key")
        async with talk(rt, model) as session:
            await session.ask("q").result()
    assert seen == ["ann"]


async def test_a_function_may_read_the_start_of_a_reply_and_return_the_rest(rt):
    def model(request):
        next(outputs := upstream(behind)(request))  # A fallback would catch a failure here.
        return outputs

    with Scripted(answer("hi")) as behind:
        async with talk(rt, model) as session:
            assert (await session.ask("q").result()).text == "hi"
    assert len(behind.requests) == 1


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
