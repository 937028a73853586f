"""Silence, a suspended client and a model's mistakes cost a turn at most, never the session."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from jac_proto import AssistantChunk, FixedWindow, Limits, MemoryInbox, ModelError, TurnError, Usage
from tests.bindings.client.jac.foreign import foreign_server
from tests.bindings.runtimes import RUNTIMES
from tests.bindings.support import KEY, answer, talk


async def test_a_model_may_think_for_longer_than_the_silence_timeout(rt):
    def model(request):
        time.sleep(0.9)
        yield "42"

    limits = Limits(silence_timeout=0.6)
    async with talk(rt, model, {"limits": limits}, limits=limits) as session:
        assert await answer(session, "think") == "42"


async def test_a_silent_server_that_answers_pings_fails_only_the_turn(rt):
    failed = threading.Event()

    def reply(client, content):
        client.say(content)
        if content == "first":
            failed.wait(30)
            client.say("late")

    limits = Limits(silence_timeout=0.4, ping_interval=0.05)
    with foreign_server(reply) as url:
        async with rt.connect(url, api_key=KEY, limits=limits) as session:
            try:
                with pytest.raises(TurnError, match="silence_timeout") as caught:
                    await answer(session, "first")
            finally:
                failed.set()
            assert await answer(session, "second") == "second"
    assert caught.value.partial.text == "first"


SUSPENDED = """
import sys
from jac_proto import Limits
from tests.bindings.runtimes import RUNTIMES

async def main():
    limits = Limits(silence_timeout=0.5, ping_interval=0.1, ping_timeout=0.4)
    async with rt.connect(sys.argv[2], api_key="key", limits=limits) as session:
        for question in "asleep", "awake":
            print((await session.ask(question).result()).text)

rt = RUNTIMES[sys.argv[1]]()
rt.run(main)
"""


@pytest.mark.skipif(not hasattr(signal, "SIGSTOP"), reason="needs SIGSTOP")
@pytest.mark.parametrize("name", RUNTIMES)
def test_a_client_that_was_suspended_reads_its_answer_before_it_blames_the_server(name):
    def reply(client, content):
        if content == "asleep":
            time.sleep(0.05)  # By now it waits, with its timer set.
            os.kill(child.pid, signal.SIGSTOP)
            time.sleep(0.05)
            threading.Timer(0.6, os.kill, (child.pid, signal.SIGCONT)).start()
        client.say(content)

    with foreign_server(reply) as url:
        command = [sys.executable, "-c", SUSPENDED, name, url]
        child = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        assert child.communicate(timeout=60)[0].split() == ["asleep", "awake"]


async def test_a_fraction_of_a_token_fails_only_its_turn(rt):
    def model(request):
        yield request.message.text
        yield Usage(2.5 if request.message.text == "odd" else 2, 3)

    async with talk(rt, model) as session:
        with pytest.raises(TurnError, match="the model failed") as caught:
            await answer(session, "odd")
        assert (await session.ask("even").result()).usage == Usage(2, 3)
    assert caught.value.partial.text == "odd"


async def test_a_window_whose_size_is_a_float_moves_a_file(rt):
    class Halved(FixedWindow):
        def on_written(self, size, now):
            self.size = 5001 / 2

    inbox = MemoryInbox()
    async with talk(rt, server={"files": inbox, "window": lambda: Halved(1000)}) as session:
        await session.send_file(bytes(10_000), "zeros")
    assert inbox.files[0].data == bytes(10_000)


@pytest.mark.parametrize(("status", "stays"), [(400, 0), (413, 0), (422, 0), (429, 1), (500, 1)])
async def test_only_input_that_the_model_rejects_is_withdrawn(rt, status, stays):
    def model(request):
        if request.message.text == "bad":
            raise ModelError("no", status=status)
        yield str(len(request.conversation) - 1)

    async with talk(rt, model) as session:
        with pytest.raises(TurnError, match="no"):
            await answer(session, "bad")
        assert await answer(session, "good") == str(stays)


@pytest.mark.parametrize(
    ("pieces", "printed"),
    [(["a\ud83e", "\udd96b"], "a🦖b"), (["\udd96", "a\ud83e"], "\ufffda\ufffd")],
    ids=["both halves", "strays"],
)
async def test_every_chunk_prints_although_an_emoji_was_cut_in_two(rt, pieces, printed):
    with foreign_server(lambda client, content: client.say(*pieces)) as url:
        async with rt.connect(url, api_key=KEY) as session:
            chunks = [each async for each in session.ask("hi") if isinstance(each, AssistantChunk)]
    assert b"".join(chunk.content.encode() for chunk in chunks) == printed.encode()
