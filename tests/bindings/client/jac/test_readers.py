"""Several callers that wait for one turn, and a caller that is interrupted while it waits."""

import asyncio
import contextlib
import signal
import sys
import threading
import time

import pytest
import trio

from jac_proto import LimitExceeded, Limits, LocalProtocolError, MemoryInbox
from jac_proto.transfer.storage import MemorySource
from tests.bindings.client.jac.foreign import foreign_server
from tests.bindings.support import KEY, answer, talk


class Gated:
    """Says a few words at a walking pace, and then waits to be let go."""

    def __init__(self, words=1):
        self.words = words
        self.gate = threading.Event()

    def __call__(self, request):
        if request.message.text == "go":
            for _ in range(self.words):
                time.sleep(0.005)
                yield "word "
            self.gate.wait(10)
        yield "end"


async def test_no_reader_ends_before_the_turn_does(rt):
    async def read():
        async for _ in turn:
            pass
        return model.gate.is_set()

    async def release():
        await rt.sleep(0.2)
        model.gate.set()

    async with talk(rt, model := Gated(10)) as session:
        turn = session.ask("go")
        assert await rt.gather(read, read, read, release) == [True, True, True, None]


@pytest.mark.parametrize("rt", ["threads"], indirect=True)
async def test_threads_that_share_one_iterator_all_reach_its_end(rt):
    async with talk(rt, model := Gated()) as session:
        events, seen = iter(session._value.ask("go")), []
        next(events)
        readers = [threading.Thread(target=seen.extend, args=[events], daemon=True) for _ in "1234"]
        for reader in readers:
            reader.start()
        time.sleep(0.1)
        model.gate.set()
        await rt.until(lambda: not any(reader.is_alive() for reader in readers), 5)
    assert len(seen) == 2


@pytest.mark.parametrize("rt", ["asyncio", "trio"], indirect=True)
async def test_so_do_tasks(rt):
    async def read():
        return len([event async for event in events])

    async def release():
        await rt.sleep(0.1)
        model.gate.set()
        return 0

    async with talk(rt, model := Gated(3)) as session:
        events = aiter(session.ask("go"))
        assert sum(await rt.gather(read, read, read, release)) == 5


async def test_a_reader_that_leaves_does_not_give_up_a_turn_whose_result_is_awaited(rt):
    async def leave():
        await rt.sleep(0.05)
        iter(turn._value) if rt.blocking else aiter(turn)
        following = session.ask("next")
        await rt.sleep(0.1)
        model.gate.set()
        await following.result()

    async def result():
        return await turn.result()

    async with talk(rt, model := Gated()) as session:
        turn = session.ask("go")
        assert (await rt.gather(result, leave))[0].text == "word end"


async def test_a_loop_that_is_interrupted_has_been_left_although_its_exception_lives(rt):
    async def read():
        async for _ in turn:
            pass

    if rt.blocking and sys.platform == "win32":
        pytest.skip("needs pthread_kill")
    async with talk(rt, model := Gated()) as session:
        turn = session.ask("go")
        with pytest.raises((TimeoutError, trio.TooSlowError)) as kept:
            if rt.name == "asyncio":
                async with asyncio.timeout(0.1):
                    await read()
            elif rt.name == "trio":
                with trio.fail_after(0.1):
                    await read()
            else:
                before = signal.signal(signal.SIGUSR1, time_out)
                main = threading.get_ident()
                threading.Timer(0.1, signal.pthread_kill, (main, signal.SIGUSR1)).start()
                try:
                    list(turn._value)
                finally:
                    signal.signal(signal.SIGUSR1, before)
        assert await answer(session, "next") == "end"
        model.gate.set()
        assert kept.value and (await turn.result()).finish_reason == "cancelled"


def time_out(*frame):
    raise TimeoutError


@pytest.mark.parametrize("rt", ["asyncio", "trio"], indirect=True)
async def test_a_result_is_never_given_early_when_another_reader_catches_up(rt):
    def reply(client, content):
        time.sleep(0.05)
        client.send("news", text="x" * 2000)
        time.sleep(0.05)
        client.say("whole")

    async def read():
        await anext(session.events())

    async def result():
        await rt.sleep(0.01)
        with contextlib.suppress(LimitExceeded):  # If it runs before the reader does.
            assert (await session.ask("hi").result()).text == "whole"

    with foreign_server(reply) as url:
        limits = Limits(max_event_queue_size=1000)
        async with rt.connect(url, api_key=KEY, limits=limits) as session:
            await rt.gather(read, result)


async def test_send_files_that_refuses_one_of_them_sends_none(rt):
    inbox, files = MemoryInbox(), [MemorySource("good", b"data"), MemorySource(7, b"")]
    async with talk(rt, server={"files": inbox}) as session:
        with pytest.raises(LocalProtocolError, match="name"):
            await session.send_files(files)
    assert inbox.files == []
