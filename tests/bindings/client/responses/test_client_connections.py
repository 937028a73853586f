"""Reuse, sharing, forking, cancelling and closing. `rt` checks that nothing is left running."""

import asyncio
import itertools
import os
import sys
import threading
import types
from functools import partial

import pytest
import trio

import jac_bindings.threads
from jac_bindings._driver.runtime import threads as threads_runtime
from jac_proto.errors import ConnectionLost, JacError, LocalProtocolError
from jac_proto.limits import Limits
from jac_proto.responses import RetryPolicy, StatusError
from tests.bindings.runtimes import RUNTIMES
from tests.bindings.scripted import Scripted
from tests.responses.support import (
    SSE_HEAD,
    answer,
    call,
    chunk,
    completed,
    delta,
    plain,
    said,
    streamed,
)

NEVER = RetryPolicy(retries=0)
ENDLESS = SSE_HEAD + chunk(delta("and on"))


def repeat(sock, request):
    sock.sendall(answer(request["input"]))


async def text(client, question):
    return (await client.stream(input=question).result()).text


async def test_requests_share_one_connection_past_done_and_past_an_error(rt):
    with Scripted(repeat, plain(400, b""), repeat) as server:
        async with rt.Responses(server.url) as client:
            assert await text(client, "a") == "a"
            with pytest.raises(JacError):
                await text(client, "b")
            assert await text(client, "c") == "c"
    assert server.accepted == 1


@pytest.mark.parametrize(
    "first",
    [plain(200, {"output": []}, "Connection: close"), SSE_HEAD + chunk(completed())],
    ids=["closing", "body never ends"],
)
async def test_a_connection_that_cannot_be_used_again_is_replaced(rt, first):
    with Scripted(first, repeat) as server:
        async with rt.Responses(server.url, retry=NEVER) as client:
            await text(client, "a")
            assert await text(client, "b") == "b"
    assert server.accepted == 2


async def test_a_kept_connection_that_the_server_closes_as_we_ask_is_replaced(rt):
    with Scripted(repeat, lambda sock, _: sock.shutdown(2), repeat) as server:
        async with rt.Responses(server.url, retry=RetryPolicy(first_wait=0.001)) as client:
            await text(client, "a")
            assert await text(client, "b") == "b"


async def test_a_server_that_hangs_up_at_once_is_a_lost_connection(rt):
    with Scripted(b"") as server:
        server.talk = lambda sock: None
        async with rt.Responses(server.url, retry=RetryPolicy(first_wait=0.001)) as client:
            with pytest.raises(ConnectionLost):
                await text(client, "a")
    assert server.accepted == 3


async def test_an_unused_connection_is_closed_in_time(rt):
    with Scripted(repeat) as server:
        async with rt.Responses(server.url, limits=Limits(keepalive_timeout=0.05)) as client:
            await text(client, "a")
            await rt.until(lambda: not server.open)
            assert await text(client, "b") == "b"


async def test_concurrent_requests_over_tls_each_get_their_own_answer(rt, tls):
    together = threading.Barrier(8, timeout=30)

    def when_all_have_asked(sock, request):
        together.wait()
        repeat(sock, request)

    async def ask(client, name):
        return [await text(client, f"{name} {n}") for n in range(4)]

    with Scripted(when_all_have_asked, tls=tls[0]) as server:
        async with rt.Responses(server.url, ssl=tls[1]) as client:
            answers = await rt.gather(*(partial(ask, client, name) for name in range(8)))
    assert answers == [[f"{name} {n}" for n in range(4)] for name in range(8)]
    assert server.accepted == 8


async def test_leaving_a_loop_or_a_with_block_early_closes_the_connection(rt):
    with Scripted(ENDLESS) as server:
        async with rt.Responses(server.url) as client:
            async for _ in client.stream(input="q"):
                break
            await rt.until(lambda: not server.open)
            async with client.stream(input="q") as stream:
                async for _ in stream:
                    break
                assert server.open
            await rt.until(lambda: not server.open)
            with pytest.raises(LocalProtocolError, match="closed"):
                await stream.result()


@pytest.mark.parametrize(
    "step", [ENDLESS, plain(429, b"", "Retry-After: 119")], ids=["read", "wait"]
)
@pytest.mark.parametrize("target", ["client", "stream"])
async def test_closing_from_another_task_ends_a_request_at_once(rt, step, target):
    with Scripted(step) as server:
        client = rt.Responses(server.url)
        stream = client.stream(input="q")

        async def ask():
            with pytest.raises(LocalProtocolError, match="closed"):
                await stream.result()

        async def close():
            await rt.until(lambda: server.requests)
            await rt.sleep(0.03)
            await (client if target == "client" else stream).close()

        await rt.gather(ask, close)
        await client.close()
    assert len(server.requests) == 1


@types.coroutine
def interrupted(coroutine, at, cancel):
    """Runs `coroutine`, and calls `cancel` as it suspends for the `at`th time."""
    resume = partial(coroutine.send, None)
    for count in itertools.count():
        try:
            signal = resume()
        except StopIteration:
            return
        if count == at:
            cancel()
        try:
            resume = partial(coroutine.send, (yield signal))
        except BaseException as error:
            resume = partial(coroutine.throw, error)


async def cancelled_at(rt, at, function):
    """Whether `function` had as many waits, and so was cancelled."""
    if rt.name == "trio":
        with trio.CancelScope() as scope:
            await interrupted(function(), at, scope.cancel)
        return scope.cancel_called
    if rt.name == "asyncio":
        task = asyncio.current_task()
        try:
            await interrupted(function(), at, task.cancel)
        except asyncio.CancelledError:
            return task.uncancel() == 0
        return False
    waits, wait, thread = (
        itertools.count(),
        threads_runtime._ThreadsEvent.wait,
        threading.current_thread(),
    )

    def wait_or_ctrl_c(*args):
        if threading.current_thread() is thread and next(waits) == at:
            raise KeyboardInterrupt
        return wait(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threads_runtime._ThreadsEvent, "wait", wait_or_ctrl_c)
        try:
            await function()
        except KeyboardInterrupt:
            return True
    return False


async def test_cancelling_a_loops_wait_for_the_next_token_closes_the_connection(rt):
    with Scripted(ENDLESS) as server:
        async with rt.Responses(server.url) as client:
            stream = client.stream(input="q")

            async def read():
                async for _ in stream:
                    pass

            async for _ in stream:
                break
            assert await cancelled_at(rt, 0, read)
            await rt.until(lambda: not server.open)


async def test_cancelling_at_any_wait_leaves_the_client_sound(rt, tls):
    busy = set()

    def step(sock, request):
        """A refusal, then a call, then an answer; and any plain question is repeated."""
        if "tools" not in request:
            repeat(sock, request)
        elif not isinstance(request["input"], str):
            sock.sendall(streamed(completed(said("done"))))
        elif request["input"] in busy:
            sock.sendall(streamed(completed(call("tool", ""))))
        else:
            busy.add(request["input"])
            sock.sendall(plain(503, b"", "Retry-After: 0"))

    def tool() -> None: ...

    with Scripted(step, tls=tls[0]) as server:
        for at in itertools.count():
            async with rt.Responses(server.url, ssl=tls[1]) as client:

                async def run(client=client, at=at):
                    assert (await client.run(input=str(at), tools=[tool]).result()).text == "done"

                cancelled = await cancelled_at(rt, at, run)
                assert await text(client, "mine") == "mine"
            if not cancelled:
                break
    assert at >= 3


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_leaves_its_parents_connections_alone(tls):
    with (
        Scripted(ENDLESS, repeat, tls=tls[0]) as server,
        jac_bindings.threads.Responses(server.url, ssl=tls[1], retry=NEVER) as client,
    ):
        begun = client.stream(input="before")
        next(begun)
        assert client.create(input="parent").text == "parent"
        if not (child := os.fork()):
            try:
                assert client.create(input="child").text == "child"
                with pytest.raises(LocalProtocolError, match="forked"):
                    next(begun)
                begun.close()
                client.close()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert client.create(input="parent").text == "parent"
        assert server.accepted == 3


@pytest.mark.parametrize("name", ["asyncio", "trio"])
def test_a_client_is_refused_on_a_second_event_loop(name):
    async def use():
        assert (await client.create(input="q")).text == "hi"

    with Scripted(plain(200, {"output": [said("hi")]}, "Connection: close")) as server:
        client = RUNTIMES[name]().Responses(server.url)
        # The client stays open, so `Binding.run` could still find its connection's task.
        run = trio.run if name == "trio" else lambda main: asyncio.run(main())
        run(use)
        with pytest.raises(LocalProtocolError, match="another event loop"):
            run(use)


class Hasty(Scripted):
    """Answers after `heard` bytes of a request, and hangs up on the rest."""

    heard = 0

    def talk(self, sock):
        if self.heard:
            sock.recv(self.heard)
        sock.sendall(plain(413, b"too much"))
        sock.close()


@pytest.mark.skipif(sys.platform == "win32", reason="a reset discards what has arrived")
@pytest.mark.parametrize("websocket", [False, True])
@pytest.mark.parametrize("heard", [0, 50])
async def test_an_answer_that_comes_before_the_request_has_gone_shows_as_its_status(
    rt, heard, websocket
):
    with Hasty() as server:
        server.heard = heard
        async with rt.Responses(server.url, websocket=websocket) as client:
            for _ in range(5):
                with pytest.raises(StatusError, match="413"):
                    await client.create(input="x" * 500_000)
    assert server.accepted == 5
